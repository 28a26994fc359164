"""Telling a backward pass that trains from one that only wants gradients, and gets no step.

Saliency maps, Grad-CAM, adversarial examples and Fisher information run the model in eval mode, or
ask for the gradient of an input. Such a pass updates nothing, which is always right: if `step()`
follows after all, it finds the gradients.

Some loops train that way. So a kind of pass that `step()` has followed counts as training.
"""

from __future__ import annotations

import weakref
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from memfit._torch import optim_hooks
from memfit.optimizers.discovery import instances_of
from memfit.optimizers.partial_step import parameters_of


class _Kind(NamedTuple):
    """Of a pass, as one parameter sees it."""

    parameter: int
    is_in_eval_mode: bool
    has_inputs: bool


class Purposes:
    def __init__(self) -> None:
        self._modules: dict[int, list[weakref.ref[nn.Module]]] = {}
        """By the id of a parameter, those that have it."""
        self._stepped: set[_Kind] = set()
        self._last: dict[int, _Kind | None] = {}
        """By the parameter's id, since the last step. None if it has had several gradients."""

    def is_training(self, optimizer: Optimizer, parameter: Tensor, has_inputs: bool) -> bool:
        return self._trains(self._kind(optimizer, parameter, has_inputs))

    def note_gradient(self, optimizer: Optimizer, parameter: Tensor, has_inputs: bool) -> bool:
        """Returns whether the pass is taken to be followed by a step."""
        kind = self._kind(optimizer, parameter, has_inputs)
        self._last[id(parameter)] = None if id(parameter) in self._last else kind
        return self._trains(kind)

    def note_step(self) -> None:
        self._stepped.update(kind for kind in self._last.values() if kind)

    def forget_passes(self) -> None:
        self._last = {}

    def _trains(self, kind: _Kind) -> bool:
        return not (kind.is_in_eval_mode or kind.has_inputs) or kind in self._stepped

    def _kind(self, optimizer: Optimizer, parameter: Tensor, has_inputs: bool) -> _Kind:
        modes = [module.training for module in self.modules_of(optimizer, parameter)]
        return _Kind(id(parameter), bool(modes) and not any(modes), has_inputs)

    def modules_of(self, optimizer: Optimizer, parameter: Tensor) -> list[nn.Module]:
        if id(parameter) not in self._modules:
            self._find_modules([parameter, *parameters_of(optimizer)])
        modules = [reference() for reference in self._modules[id(parameter)]]
        return [module for module in modules if module is not None]

    def _find_modules(self, parameters: list[Tensor]) -> None:
        """A parameter does not know its modules, but the cycle collector knows every object."""
        found: dict[int, list[weakref.ref[nn.Module]]] = {id(p): [] for p in parameters}
        for module in instances_of(nn.Module):
            for weight in optim_hooks.parameters_held_by(module):
                if id(weight) in found:
                    found[id(weight)].append(weakref.ref(module))
        self._modules.update(found)

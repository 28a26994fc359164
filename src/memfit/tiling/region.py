"""What the deferred values share that stem from the products of one width in one call."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit._torch.subclasses import below_autograd
from memfit.ops.overloads import writing_overload
from memfit.tape import marks
from memfit.tiling import nodes, operands
from memfit.tiling.expressions import Leaf, Step
from memfit.tiling.foresight import UnforeseeableError
from memfit.tiling.program import TILED, arguments_for, run_sweep
from memfit.tiling.snapshots import snapshot
from memfit.tiling.sweep import Sweep
from memfit.tiling.values import DeferredStorage


class Region:
    def __init__(self, name: str, scale: float, exact: bool, device: torch.device) -> None:
        self.name, self.scale, self.exact, self.device = name, scale, exact, device
        self.living: weakref.WeakKeyDictionary[DeferredStorage, None] | None
        self.living = weakref.WeakKeyDictionary()
        """Its values in order, for as long as the forward pass runs and all writes are seen."""
        self.obstacles: dict[int, str] = {}
        """By their number of elements, the values that an op of this name has needed whole."""

    def track(self, storage: DeferredStorage) -> None:
        if self.living is not None:
            self.living[storage] = None
            # Inside `cross_entropy` and a node's formula, no code of the user's runs.
            if storage.whole is None and not (self.exact or storage.wide):
                operands.watch(storage.tensors)

    def hook(self, node: Any, wide: int, accepts: bool) -> None:
        nodes.hook(node, self, wide, accepts)

    def operand(self, tensor: Tensor) -> Tensor:
        """What a new expression holds for a real tensor."""
        is_formula = _torch.in_backward() and not torch.is_grad_enabled()
        if self.living is None and not is_formula:
            return snapshot(tensor)
        if type(tensor) is nn.Parameter and not is_formula:  # its `.data` may be swapped
            with _torch.without_dispatch_modes(), _torch.sharing_versions():
                return tensor.view(tensor.shape)
        return tensor

    def for_looking_ahead(self) -> Region:
        return _ForeseenRegion(self.name, self.scale, self.exact, self.device)

    def snapshot(self, tensor: Tensor) -> Tensor:
        return snapshot(tensor)

    def evaluate(
        self, roots: Sequence[Step], tensors: Mapping[Leaf, Tensor], into: Tensor | None = None
    ) -> list[Tensor]:
        """`into` is a leaf's tensor that the one result may be written over."""
        operands.check(tensors, self.name)
        tiled = [root for root in roots if not _is_single_op(root)]
        swept = iter(self.sweep(tiled, tensors, into) if tiled else ())
        return [next(swept) if root in tiled else _run(root, tensors, into) for root in roots]

    def sweep(
        self, roots: Sequence[Step], tensors: Mapping[Leaf, Tensor], into: Tensor | None
    ) -> list[Tensor]:
        if into is not None:
            marks.unmark(into.untyped_storage())
            return run_sweep(Sweep(roots, self.scale), tensors, into)
        leaves, arguments = arguments_for(roots, self.name, self.scale)
        with below_autograd():
            results: list[Tensor] = TILED([tensors[leaf] for leaf in leaves], *arguments)
        return results


class _ForeseenRegion(Region):
    """For formulas that run before their time. They may only build expressions."""

    def __init__(self, name: str, scale: float, exact: bool, device: torch.device) -> None:
        super().__init__(name, scale, exact, device)
        self.living = None

    def operand(self, tensor: Tensor) -> Tensor:
        return tensor

    def evaluate(
        self, roots: Sequence[Step], tensors: Mapping[Leaf, Tensor], into: Tensor | None = None
    ) -> list[Tensor]:
        raise UnforeseeableError


def can_overwrite(step: Step) -> bool:
    return not _is_single_op(step) or writing_overload(step.call.info) is not None


def _is_single_op(step: Step) -> bool:
    """Tiles would save it nothing, and might change its bits."""
    return step.call.info.is_pointwise and all(isinstance(each, Leaf) for each in step.operands)


def _run(step: Step, tensors: Mapping[Leaf, Tensor], into: Tensor | None) -> Tensor:
    call = step.call.mapped(tensors.__getitem__)
    with below_autograd(), _torch.without_autocast():
        if into is not None and (writing := writing_overload(call.info)):
            marks.unmark(into.untyped_storage())
            call = call._replace(func=writing[0], kwargs=call.kwargs | {writing[1]: into})
        result = call.run()
    return result if isinstance(result, Tensor) else result[step.output]

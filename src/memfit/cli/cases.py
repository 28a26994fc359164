"""The choices of what to differentiate."""

from __future__ import annotations

import enum
from collections.abc import Iterator

from torch import nn

_CONVOLUTIONS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


class Case(enum.StrEnum):
    PARAMS = "params"
    ALL = "all"
    NO_CONV = "no-conv"
    NORM = "norm"
    INPUT = "input"
    NO_GRAD = "no_grad"

    @property
    def includes_input(self) -> bool:
        return self in (Case.ALL, Case.NO_CONV, Case.INPUT)

    def parameters(self, model: nn.Module) -> Iterator[nn.Parameter]:
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if self._includes(module, name):
                    yield parameter

    def _includes(self, module: nn.Module, name: str) -> bool:
        if self is Case.NO_CONV:
            return not (isinstance(module, _CONVOLUTIONS) and name == "weight")
        if self is Case.NORM:
            return any("Norm" in kind.__name__ for kind in type(module).__mro__)
        return self in (Case.PARAMS, Case.ALL)

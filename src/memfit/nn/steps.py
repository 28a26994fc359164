"""The steps that a sequence of blocks comes down to, each of which can be inverted.

Between two couplings the halves stay apart, and each branch is a step of its own. So one more run
of a branch gives both the half from before it and the tensors that its backward pass needs:

    forward    y1 = x1 + f(x2)
    invert     x1 = y1 - f(x2)    # and this run of `f` saves what the first one would have
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from memfit.nn import branches, fixed_point
from memfit.nn.fixed_point import Activation, FixedPoint, value_of
from memfit.nn.layers import Coupling

Activations = tuple[Activation, ...]
"""What passes from one step to the next: a block's outputs, or a coupling's two halves."""
Part = TypeVar("Part")


class Caller(Protocol):
    """Calls a step's module: for the first time, or as a replay of that."""

    log_dets: list[Tensor] | None
    """Where log-determinants go, if they are asked for."""

    def __call__(self, function: Callable[..., Any], *inputs: Tensor) -> Any: ...

    def on_donated(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        """For inputs that nothing else will read after a replay, so that they need no copy."""

    def without_graph(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        """With the modules as the call had them, but under `no_grad`."""

    def match_forward(self, tensor: Tensor) -> Tensor:
        """For one other tensor in the step's graph: a replay gets it as the first call had it."""

    def will_overwrite(self) -> None:
        """From here on, a step that fails leaves the activations corrupt."""


@dataclass
class InvertibleStep:
    name: str
    module: Any = None
    """What it calls."""
    is_exact: bool = False
    keeps_input: bool = False
    """Whether the activations that it replaces are kept. It may set this as it runs."""

    @property
    def may_drift(self) -> bool:
        """Whether its inverse may be off."""
        return False

    @property
    def starts_block(self) -> bool:
        return True

    def changed(self, state: tuple[Part, ...]) -> tuple[Part, ...]:
        """The activations that it replaces, or the like of anything that goes with them."""
        return state

    def with_changed(self, state: tuple[Part, ...], parts: tuple[Part, ...]) -> tuple[Part, ...]:
        return parts

    def forward(self, state: Activations, call: Caller) -> Activations:
        """The replacements for the activations that it changes."""
        raise NotImplementedError

    def invert(self, state: Activations, call: Caller, kept: Activations | None) -> Activations:
        """What it replaced, rebuilt. It saves what `forward` saved. Only exact steps get `kept`."""
        raise NotImplementedError


@dataclass
class Split(InvertibleStep):
    dim: int = 1

    def forward(self, state: Activations, call: Caller) -> Activations:
        return branches.halves_of(state[0] if len(state) == 1 else state, self.dim, self.name)

    def invert(self, state: Activations, call: Caller, kept: Activations | None) -> Activations:
        return (torch.cat(list(map(value_of, state)), self.dim),)


@dataclass
class Concat(InvertibleStep):
    dim: int = 1

    def forward(self, state: Activations, call: Caller) -> Activations:
        return (torch.cat(list(map(value_of, state)), self.dim),)

    def invert(self, state: Activations, call: Caller, kept: Activations | None) -> Activations:
        return value_of(state[0]).tensor_split(2, self.dim)


@dataclass
class Branch(InvertibleStep):
    """Half of a coupling: changes half number `target` by a function of the other."""

    kind: type[Coupling] = Coupling
    target: int = 0

    @property
    def may_drift(self) -> bool:
        return not self.is_exact

    @property
    def starts_block(self) -> bool:
        return self.target == 0

    def changed(self, state: tuple[Part, ...]) -> tuple[Part, ...]:
        return (state[self.target],)

    def with_changed(self, state: tuple[Part, ...], parts: tuple[Part, ...]) -> tuple[Part, ...]:
        return (state[0], parts[0]) if self.target else (parts[0], state[1])

    def forward(self, state: Activations, call: Caller) -> Activations:
        terms, half = self._terms(state, call), state[self.target]
        if self.is_exact:
            half, is_undoable = fixed_point.add(half, terms[0])
            self.keeps_input = self.keeps_input or not is_undoable
            return (half,)
        if call.log_dets is not None:
            call.log_dets += map(branches.per_sample_sum, terms[:-1])
        return (self.kind.change(call.match_forward(value_of(half)), terms),)

    def invert(self, state: Activations, call: Caller, kept: Activations | None) -> Activations:
        terms, half = self._terms(state, call), state[self.target]
        if isinstance(half, FixedPoint):
            call.will_overwrite()
            return (fixed_point.subtract(half, terms[0]),)
        if kept:
            return tuple(map(value_of, kept))
        with torch.no_grad():
            before = self.kind.undo(half, terms)
        if len(terms) > 1:  # a sum saves nothing
            self.kind.change(call.match_forward(before), terms)
        return (before,)

    def _terms(self, state: Activations, call: Caller) -> tuple[Tensor, ...]:
        part = state[1 - self.target]
        run = call.on_donated if isinstance(part, FixedPoint) and part.view is not None else call
        other = value_of(part)
        return self.kind.terms(run(self.module, other), other, self.name)


@dataclass
class Shuffle(InvertibleStep):
    """`SpaceToChannel` leaves each channel in its half, and so works on the halves as they are."""

    def forward(self, state: Activations, call: Caller) -> Activations:
        try:
            return tuple(_moved(part, self.module.forward) for part in state)
        except ValueError as error:
            raise ValueError(f"In {self.name}: {error}") from None

    def invert(self, state: Activations, call: Caller, kept: Activations | None) -> Activations:
        return tuple(_moved(part, self.module.inverse) for part in state)


def _moved(part: Activation, move: Callable[[Tensor], Tensor]) -> Activation:
    if isinstance(part, Tensor):
        return move(part)
    return part._replace(data=move(part.data), view=None if part.view is None else move(part.view))


@dataclass
class Block(InvertibleStep):
    """Anything with an inverse."""

    skips_hooks: bool = False
    """Whether the module's own hooks fire around this step, and so not in it."""

    @property
    def may_drift(self) -> bool:
        return True

    def forward(self, state: Activations, call: Caller) -> Activations:
        inputs = map(value_of, state)
        if call.log_dets is None:
            result = call(self.module.forward if self.skips_hooks else self.module, *inputs)
        else:
            result, log_det = call(self.module.forward_with_log_det, *inputs)
            call.log_dets.append(log_det)
        return branches.as_tensors(result, f"The result of {self.name}")

    def invert(self, state: Activations, call: Caller, kept: Activations | None) -> Activations:
        inverse = call.without_graph(self.module.inverse, *map(value_of, state))
        before = branches.as_tensors(inverse, f"The inverse of {self.name}")
        self.forward(before, call)
        return before

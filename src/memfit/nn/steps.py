"""What a sequence of blocks comes down to: steps that can each be taken back.

Between two couplings the halves stay apart, and each branch is a step of its own. So one more run
of it gives both the half from before and what its backward pass needs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from memfit.nn import branches, streams
from memfit.nn.layers import Coupling
from memfit.nn.streams import Part, Stream, value_of

State = tuple[Part, ...]


class Caller(Protocol):
    """Makes a step's call: the first time, or again as it was."""

    log_dets: list[Tensor] | None
    """Where log-determinants go, if they are asked for."""

    def __call__(self, function: Callable[..., Any], *inputs: Tensor) -> Any: ...

    def on_spare(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        """When it runs again, nothing else has a use for the inputs, so they need no copy."""

    def aside(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        """Under the call's conditions, but with no graph."""

    def as_before(self, tensor: Tensor) -> Tensor:
        """For one more tensor that the step's graph depends on."""

    def will_overwrite(self) -> None:
        """From here on, a step that fails leaves the state of no use."""


@dataclass
class Step:
    name: str
    module: Any = None
    """What it calls."""
    is_exact: bool = False
    keeps: bool = False
    """Whether what it changes is kept. It may find that necessary as it runs."""

    def changed(self, state: State) -> State:
        """Those of the parts that it replaces."""
        return state

    def with_changed(self, state: State, parts: State) -> State:
        return parts

    def take(self, state: State, call: Caller) -> State:
        raise NotImplementedError

    def take_back(self, state: State, call: Caller, kept: State | None) -> State:
        """What it changed, rebuilt. It saves just what `take` did, from `kept` if that is there."""
        raise NotImplementedError


@dataclass
class Halve(Step):
    dim: int = 1

    def take(self, state: State, call: Caller) -> State:
        return branches.halves_of(state[0] if len(state) == 1 else state, self.dim, self.name)

    def take_back(self, state: State, call: Caller, kept: State | None) -> State:
        return (torch.cat(list(map(value_of, state)), self.dim),)


@dataclass
class Join(Step):
    dim: int = 1

    def take(self, state: State, call: Caller) -> State:
        return (torch.cat(list(map(value_of, state)), self.dim),)

    def take_back(self, state: State, call: Caller, kept: State | None) -> State:
        return value_of(state[0]).tensor_split(2, self.dim)


@dataclass
class Branch(Step):
    kind: type[Coupling] = Coupling
    target: int = 0

    def changed(self, state: State) -> State:
        return (state[self.target],)

    def with_changed(self, state: State, parts: State) -> State:
        return (state[0], parts[0]) if self.target else (parts[0], state[1])

    def take(self, state: State, call: Caller) -> State:
        terms, half = self._terms(state, call), state[self.target]
        if self.is_exact:
            half, is_undoable = streams.add(half, terms[0])
            self.keeps = self.keeps or not is_undoable
            return (half,)
        if call.log_dets is not None:
            call.log_dets += map(branches.per_sample_sum, terms[:-1])
        return (self.kind.change(call.as_before(value_of(half)), terms),)

    def take_back(self, state: State, call: Caller, kept: State | None) -> State:
        terms, half = self._terms(state, call), state[self.target]
        if isinstance(half, Stream):
            call.will_overwrite()
            return (streams.subtract(half, terms[0]),)
        if self.is_exact and kept:
            return tuple(map(value_of, kept))
        with torch.no_grad():
            before = self.kind.undo(half, terms)
        if len(terms) > 1:  # a sum saves nothing
            self.kind.change(call.as_before(value_of(kept[0]) if kept else before), terms)
        return (before,)

    def _terms(self, state: State, call: Caller) -> tuple[Tensor, ...]:
        part = state[1 - self.target]
        run = call.on_spare if isinstance(part, Stream) and part.view is not None else call
        other = value_of(part)
        return self.kind.terms(run(self.module, other), other, self.name)


@dataclass
class Shuffle(Step):
    """`SpaceToChannel` leaves each channel in its half, and so can work on the streams."""

    def take(self, state: State, call: Caller) -> State:
        try:
            return tuple(_moved(part, self.module) for part in state)
        except ValueError as error:
            raise ValueError(f"In {self.name}: {error}") from None

    def take_back(self, state: State, call: Caller, kept: State | None) -> State:
        return tuple(_moved(part, self.module.inverse) for part in state)


def _moved(part: Part, move: Callable[[Tensor], Tensor]) -> Part:
    if isinstance(part, Tensor):
        return move(part)
    return part._replace(data=move(part.data), view=None if part.view is None else move(part.view))


@dataclass
class Block(Step):
    """Anything with an inverse."""

    def take(self, state: State, call: Caller) -> State:
        inputs = map(value_of, state)
        if call.log_dets is None:
            result = call(self.module, *inputs)
        else:
            result, log_det = call(self.module.forward_with_log_det, *inputs)
            call.log_dets.append(log_det)
        return branches.as_tensors(result, f"The result of {self.name}")

    def take_back(self, state: State, call: Caller, kept: State | None) -> State:
        inverse = call.aside(self.module.inverse, *map(value_of, state))
        before = branches.as_tensors(inverse, f"The inverse of {self.name}")
        self.take(kept or before, call)
        return before

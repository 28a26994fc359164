"""One forward pass through the blocks of a sequence, with or without frames.

A hook on a block gets whole tensors, as it would in `nn.Sequential`, and the graph goes through
them. What follows depends on whether they come back with the same values:

    the same     the steps go on in the same frame, and the halves stay in fixed point
    changed      the frame ends there, since a hook has no inverse, and a new one begins
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from memfit.errors import MemfitError
from memfit.nn import branches, hooks
from memfit.nn.branches import Keywords
from memfit.nn.callers import PlainCaller
from memfit.nn.fixed_point import FixedPoint, value_of
from memfit.nn.frame import ReversibleFrame
from memfit.nn.lowering import Lowered, Run
from memfit.nn.steps import Activations, Concat, InvertibleStep, Split
from memfit.nn.witnesses import has_same_values


class Walk:
    def __init__(
        self,
        inputs: tuple[Tensor, ...],
        log_dets: list[Tensor] | None,
        new_frame: Callable[[], ReversibleFrame] | None,
        is_traced: bool,
    ) -> None:
        """Without `new_frame` the activations are stored. A trace has no values to compare."""
        self._log_dets, self._new_frame, self._is_traced = log_dets, new_frame, is_traced
        self._frame: ReversibleFrame | None = None
        self._state: Activations = inputs
        self._run: Run | None = None
        """The run whose two halves `_state` is, if it is not whole."""

    def through(self, blocks: Sequence[Lowered], kwargs: Keywords) -> None:
        for block in blocks:
            if hooks.run_apart(block.module):
                self._call_with_hooks(block, kwargs)
            else:
                self._forward(block, kwargs)

    def finish(self) -> Any:
        # The frame holds the halves in place of their `cat`, which rounds away the fixed point.
        self._end_frame()
        return branches.single_or_tuple(self._whole())

    def _forward(self, block: Lowered, kwargs: Keywords) -> None:
        self.through(block.inner, kwargs)
        caller = PlainCaller(kwargs, self._log_dets)
        if block.steps and block.run != self._run:
            # Fixed point ends and begins here, and no inverse could give those bits back.
            if old := self._run:
                self._step(Concat(block.name, keeps_input=old.is_exact, dim=old.dim), caller)
            if new := block.run:
                self._step(Split(block.name, keeps_input=new.is_exact, dim=new.dim), caller)
            self._run = block.run
        for step in block.steps:
            self._step(step, caller)

    def _step(self, step: InvertibleStep, caller: PlainCaller) -> None:
        if self._new_frame is None:
            self._state = step.with_changed(self._state, step.forward(self._state, caller))
            return
        if self._frame is None or self._frame.has_ended:
            self._frame = self._new_frame()
        self._state = self._frame.run_step(step, self._state, caller)

    def _end_frame(self) -> None:
        if self._frame and not self._frame.has_ended:
            self._frame.end(self._state)

    def _whole(self) -> tuple[Tensor, ...]:
        values = tuple(map(value_of, self._state))
        return (torch.cat(values, self._run.dim),) if self._run else values

    def _call_with_hooks(self, block: Lowered, kwargs: Keywords) -> None:
        def forward(*inputs: Any, **keywords: Any) -> Any:
            self._take_from_hooks(inputs, f"The input of {block.name}")
            self._forward(block, keywords)
            return branches.single_or_tuple(self._give_to_hooks())

        own = block.keywords(kwargs)
        result = hooks.call_with_forward(block.module, forward, self._give_to_hooks(), own)
        self._take_from_hooks(result, f"The result of {block.name}")

    def _give_to_hooks(self) -> tuple[Tensor, ...]:
        """New tensors, so that a hook's write in place shows against the state."""
        if self._frame and not self._frame.has_ended:
            self._frame.pause(self._state)
        return self._whole() if self._run else tuple(map(torch.clone, self._whole()))

    def _take_from_hooks(self, result: Any, name: str) -> None:
        tensors = branches.as_tensors(result, name)
        if self._is_traced:
            self._state, self._run = tensors, None
        elif same := self._as_state(tensors):
            self._state = same
        elif self._log_dets is not None:
            raise MemfitError(
                f"{name} was changed by a hook, whose log-determinant is unknown. Make that "
                "change in a block with a forward_with_log_det of its own."
            )
        else:
            self._end_frame()
            self._state, self._run = tensors, None

    def _as_state(self, tensors: tuple[Tensor, ...]) -> Activations | None:
        """The state with these tensors' graph, if they have its values."""
        if self._run:
            if len(tensors) != 1 or tensors[0].dim() != self._state[0].data.dim():
                return None
            tensors = tensors[0].tensor_split(2, self._run.dim)
        if len(tensors) != len(self._state):
            return None
        if not all(map(has_same_values, tensors, map(value_of, self._state))):
            return None
        return tuple(
            part._replace(view=tensor) if isinstance(part, FixedPoint) else tensor
            for part, tensor in zip(self._state, tensors, strict=True)
        )

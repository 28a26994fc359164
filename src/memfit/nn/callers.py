"""Making a step's call: plainly, or so that it can be made again."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memfit import _torch
from memfit.errors import MemfitError
from memfit.layout import Layout
from memfit.nn.branches import Keywords, keywords_for
from memfit.nn.conditions import Conditions
from memfit.nn.holds import Watches
from memfit.nn.steps import Block, Branch, Step
from memfit.ops.settings import Undo, with_undo

SAMPLED_BYTES = 48
_BYTE_POINTER = ctypes.POINTER(ctypes.c_char)
RULE = (
    "A branch must depend on nothing but its inputs, its modules' own state, and torch's settings "
    "and random state."
)


class PlainCaller:
    def __init__(self, kwargs: Keywords, log_dets: list[Tensor] | None) -> None:
        self.kwargs, self.log_dets = kwargs, log_dets

    def __call__(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        """On copies, since a branch may start with an op in place."""
        return self._call(function, [each.clone() for each in inputs])

    aside = on_spare = __call__

    def as_before(self, tensor: Tensor) -> Tensor:
        return tensor

    def will_overwrite(self) -> None:
        pass

    def _call(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        return function(*inputs, **keywords_for(function, self.kwargs))


class RepeatingCaller(PlainCaller):
    """For one step. Each call but the first runs as the first did, and leaves no trace."""

    def __init__(
        self, step: Step, plain: PlainCaller, watches: Watches, last: RepeatingCaller | None
    ) -> None:
        """`last` is the caller of the step before."""
        is_branch = isinstance(step, Branch)
        kwargs = keywords_for(step.module, plain.kwargs) if is_branch else plain.kwargs
        super().__init__(kwargs, plain.log_dets)
        self.step, self._watches = step, watches
        self.conditions: Conditions | None = None
        self._last_conditions: Conditions | None = last.conditions if last else None
        self.runs_backward = False
        """Whether the first call has run a backward pass of its own."""
        self.has_overwritten = False
        """Whether the step has begun to take the state back in place, and is not yet done."""
        self._inputs: list[tuple[Layout, bool]] = []
        self._other: tuple[Layout, bool] | None = None
        self._sample = b""
        self._writes_input = True
        """Until the first call has shown otherwise."""

    def __call__(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        if self.conditions:
            copies = list(map(_like, inputs, self._inputs))
            return with_undo(partial(self._repeat, function, copies))
        step, copies = self.step, [each.clone() for each in inputs]
        self._inputs = [(Layout.of(each), each.requires_grad) for each in copies]
        devices = [layout.device for layout, _ in self._inputs]
        self.conditions = Conditions(
            step.module, self.kwargs, devices, step.name, self._watches, self._last_conditions
        )
        versions = list(map(_torch.version_of, copies))
        result = self._call(function, copies)
        self.conditions.has_run(isinstance(step, Block), self.runs_backward)
        self._sample = self._sample_of(result)
        self._writes_input = list(map(_torch.version_of, copies)) != versions
        return result

    def on_spare(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        if self._writes_input or list(map(Layout.of, inputs)) != [each for each, _ in self._inputs]:
            return self(function, *inputs)
        pairs = zip(inputs, self._inputs, strict=True)
        leaves = [each.detach().requires_grad_(required) for each, (_, required) in pairs]
        return with_undo(partial(self._repeat, function, leaves))

    def _repeat(self, function: Callable[..., Any], inputs: Sequence[Tensor], undo: Undo) -> Any:
        assert self.conditions
        self.conditions.restore(undo)
        result = self._call(function, inputs)
        if self._sample != self._sample_of(result):
            raise another_result_error(f"{self.step.name} gave another result when it ran again.")
        return result

    def _sample_of(self, result: Any) -> bytes:
        """Shows a branch that does not repeat itself before any gradient has come from it."""
        if not (self.step.is_exact and type(result) is Tensor and _torch.is_ordinary(result)):
            return b""
        is_dense = result.is_contiguous() or Layout.of(result).is_dense
        if not (is_dense and repeats_on(result.device) and result.numel()):
            return b""
        start = _torch.address_to_read(result) + int(result.storage_offset()) * result.itemsize
        # Ops would take many times as long. An odd step comes to each byte of a number in turn.
        memory: Any = ctypes.cast(start, _BYTE_POINTER)
        return bytes(memory[0 : result.nbytes : result.nbytes // SAMPLED_BYTES | 1])

    def aside(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        def run(undo: Undo) -> Any:
            assert self.conditions
            self.conditions.restore(undo, for_inverse=True)
            with torch.no_grad():
                return PlainCaller.__call__(self, function, *inputs)

        return with_undo(run)

    def as_before(self, tensor: Tensor) -> Tensor:
        if self._other:
            return _like(tensor, self._other)
        self._other = Layout.of(tensor), tensor.requires_grad
        return tensor

    def will_overwrite(self) -> None:
        self.has_overwritten = True


def repeats_on(device: torch.device) -> bool:
    """Many of an accelerator's kernels add in no fixed order."""
    return device.type == "cpu"


def another_result_error(what: str) -> MemfitError:
    return MemfitError(f"{what} {RULE} If its kernels are not deterministic, pass exact=False.")


def _like(tensor: Tensor, model: tuple[Layout, bool]) -> Tensor:
    """A copy with the same strides and dtype, by which kernels are chosen."""
    layout, requires_grad = model
    if tensor.shape != layout.size:
        raise ValueError(
            f"An inverse gave shape {tuple(tensor.shape)} for an input of {tuple(layout.size)}. "
            "Check the block with memfit.nn.is_invertible."
        )
    stride = (
        layout.stride if layout.is_dense else Layout.contiguous(layout.size, *layout[2:4]).stride
    )
    copy = torch.empty_strided(layout.size, stride, dtype=layout.dtype, device=layout.device)
    return copy.copy_(tensor.detach().requires_grad_(requires_grad))

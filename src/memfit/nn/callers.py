"""Calling a step's module: plainly, or so that the call can be replayed in backward.

A replay must give the first call's result, and must not change the model a second time:

    call = ReplayingCaller(step, ...)
    y = call(branch, x)    # snapshots the branch, and runs it
    y = call(branch, x)    # the same dropout mask, and batch norm's statistics don't move again
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memfit import _torch
from memfit.device import backend_of
from memfit.errors import MemfitError
from memfit.layout import Layout
from memfit.nn.branches import Keywords, keywords_for
from memfit.nn.module_snapshot import ModuleSnapshot
from memfit.nn.steps import Block, Branch, InvertibleStep
from memfit.nn.tensor_snapshot import MutationGuards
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

    without_graph = on_donated = __call__

    def match_forward(self, tensor: Tensor) -> Tensor:
        return tensor

    def will_overwrite(self) -> None:
        pass

    def _call(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        return function(*inputs, **keywords_for(function, self.kwargs))


class ReplayingCaller(PlainCaller):
    """For one step. Each call after the first is a replay of it, and has no side effects."""

    def __init__(
        self,
        step: InvertibleStep,
        plain: PlainCaller,
        guards: MutationGuards,
        last: ReplayingCaller | None,
    ) -> None:
        """`last` is the caller of the step before."""
        is_branch = isinstance(step, Branch)
        kwargs = keywords_for(step.module, plain.kwargs) if is_branch else plain.kwargs
        super().__init__(kwargs, plain.log_dets)
        self.step, self._guards = step, guards
        self.snapshot: ModuleSnapshot | None = None
        self._last_snapshot: ModuleSnapshot | None = last.snapshot if last else None
        self.runs_backward = False
        """Whether the first call has run a backward pass of its own."""
        self.has_overwritten = False
        """Whether the step has begun to invert an activation in place, and is not yet done."""
        self._inputs: list[tuple[Layout, bool]] = []
        """Their layouts in the first call, and whether they required gradients."""
        self._other: tuple[Layout, bool] | None = None
        self._sample = b""
        self._writes_input = True
        """Until the first call has shown otherwise."""

    def __call__(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        if self.snapshot:
            copies = list(map(_like, inputs, self._inputs))
            return with_undo(partial(self._replay, function, copies))
        step, copies = self.step, [each.clone() for each in inputs]
        self._inputs = [(Layout.of(each), each.requires_grad) for each in copies]
        devices = [layout.device for layout, _ in self._inputs]
        self.snapshot = ModuleSnapshot(
            step.module, self.kwargs, devices, step.name, self._guards, self._last_snapshot
        )
        versions = list(map(_torch.version_of, copies))
        result = self._call(function, copies)
        self.snapshot.after_call(isinstance(step, Block), self.runs_backward)
        self._sample = self._sample_of(result)
        self._writes_input = list(map(_torch.version_of, copies)) != versions
        return result

    def on_donated(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        if self._writes_input or list(map(Layout.of, inputs)) != [each for each, _ in self._inputs]:
            return self(function, *inputs)
        pairs = zip(inputs, self._inputs, strict=True)
        leaves = [each.detach().requires_grad_(required) for each, (_, required) in pairs]
        return with_undo(partial(self._replay, function, leaves))

    def _replay(self, function: Callable[..., Any], inputs: Sequence[Tensor], undo: Undo) -> Any:
        assert self.snapshot
        self.snapshot.restore(undo)
        result = self._call(function, inputs)
        if self._sample != self._sample_of(result):
            raise another_result_error(f"{self.step.name} gave another result when it ran again.")
        return result

    def _sample_of(self, result: Any) -> bytes:
        """A few of its bytes. They show a replay that differs, before any gradient is wrong."""
        if not (self.step.is_exact and type(result) is Tensor and _torch.is_ordinary(result)):
            return b""
        is_dense = result.is_contiguous() or Layout.of(result).is_dense
        if not (is_dense and repeats_on(result.device) and result.numel()):
            return b""
        start = _torch.address_to_read(result) + int(result.storage_offset()) * result.itemsize
        # Ops would take many times as long. An odd stride comes to each byte of a number in turn.
        memory: Any = ctypes.cast(start, _BYTE_POINTER)
        return bytes(memory[0 : result.nbytes : result.nbytes // SAMPLED_BYTES | 1])

    def without_graph(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        def run(undo: Undo) -> Any:
            assert self.snapshot
            self.snapshot.restore(undo, for_inverse=True)
            with torch.no_grad():
                return PlainCaller.__call__(self, function, *inputs)

        return with_undo(run)

    def match_forward(self, tensor: Tensor) -> Tensor:
        if self._other:
            return _like(tensor, self._other)
        self._other = Layout.of(tensor), tensor.requires_grad
        return tensor

    def will_overwrite(self) -> None:
        self.has_overwritten = True


def repeats_on(device: torch.device) -> bool:
    """Whether a replay can be held to the same bits. Many GPU kernels add in no fixed order."""
    return backend_of(device).is_host


def another_result_error(what: str) -> MemfitError:
    return MemfitError(f"{what} {RULE} If its kernels are not deterministic, pass exact=False.")


def _like(tensor: Tensor, original: tuple[Layout, bool]) -> Tensor:
    """A copy with the same strides and dtype, by which kernels are chosen."""
    layout, requires_grad = original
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

"""Calling a step's module: plainly, or so that the call can be replayed in backward.

A replay must give the first call's result, and must not change the model a second time:

    call = ReplayingCaller(step, ...)
    y = call(branch, x)    # snapshots the branch, and runs it
    y = call(branch, x)    # the same dropout mask, and batch norm's statistics don't move again
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memfit import _torch
from memfit.device.fingerprint import Fingerprint, fingerprint_of
from memfit.errors import MemfitError
from memfit.layout import Layout
from memfit.nn.branches import Keywords, keywords_for
from memfit.nn.module_snapshot import ModuleSnapshot
from memfit.nn.steps import Block, Branch, InvertibleStep
from memfit.nn.tensor_snapshot import MutationGuards
from memfit.nn.witnesses import Digest, repeats_on
from memfit.ops.settings import Undo, with_undo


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

    digest: Digest
    """Of the run that is under way. The results go into it."""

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
        self._fingerprint: Fingerprint | None = None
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
        self._fingerprint = self._witness(result)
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
        if self._fingerprint != self._witness(result):
            raise another_result_error(f"{self.step.name} gave another result when it ran again.")
        return result

    def _witness(self, result: Any) -> Fingerprint | None:
        """Digests the result. One that an exact step must repeat bit for bit is also hashed."""
        for each in result if isinstance(result, tuple | list) else (result,):
            self.digest.add(each)
        is_readable = isinstance(result, Tensor) and _torch.is_ordinary(result)
        if self.step.is_exact and is_readable and repeats_on(result.device):
            return fingerprint_of(result, Layout.of(result), int(result.storage_offset()))
        return None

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


def another_result_error(what: str) -> MemfitError:
    return MemfitError(
        f"{what} A branch must depend on nothing but its inputs, its modules' own state, and "
        "torch's settings and random state. If its kernels are not deterministic, pass "
        "exact=False, which allows for rounding. With enabled = False it runs only once."
    )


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

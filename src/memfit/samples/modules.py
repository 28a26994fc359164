"""Watches the model's modules: for the batch that goes in, and for layers that need care."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit.samples.errors import BATCH_NORM_ADVICE, SampleError
from memfit.samples.recurrent import OwnedFirstState


class Modules:
    def __init__(
        self,
        model: nn.Module,
        on_inputs: Callable[[Any, bool], bool],
        on_outputs: Callable[[list[Tensor]], None],
    ) -> None:
        """The two are told of outermost calls.

        `on_inputs` also hears whether the call is of the model itself, and says if it has a batch.
        """
        self._model = model
        self._on_inputs, self._on_outputs = on_inputs, on_outputs
        self._running: list[_Running] = []
        self.group: Any = None
        """The processes over which DDP averages the gradients."""

    def watch(self, undo: ExitStack) -> None:
        for name, module in self._model.named_modules():
            label = f"{name or 'the model'} ({type(module).__name__})"
            _check(label, module)
            if not isinstance(module, torch.jit.ScriptModule):  # those take no hooks
                enter = functools.partial(self._enter, label)
                undo.push(module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
                undo.push(module.register_forward_hook(self._leave, always_call=True))
        undo.callback(self._unwind, 0)

    def innermost(self) -> str | None:
        return self._running[-1].label if self._running else None

    @property
    def has_batch(self) -> bool:
        """Whether a module that was given the batch is running."""
        return any(each.has_batch for each in self._running)

    def _enter(self, label: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        is_outermost = not self.has_batch
        self._running.append(running := _Running(label, module))
        self.group = self.group or _torch.synchronizing_group(module)
        _check(label, module)
        if isinstance(module, nn.RNNBase):
            running.enter_context(_torch.without_fused_rnns())
            if module.bidirectional:
                running.enter_context(OwnedFirstState())
        if is_outermost:
            with _torch.without_dispatch_modes():
                running.has_batch = self._on_inputs((args, kwargs), module is self._model)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        depths = [depth for depth, each in enumerate(self._running) if each.module is module]
        if depths and self._running[depths[-1]].has_batch:
            tensors = [x for x in _torch.flatten(output)[0] if isinstance(x, Tensor)]
            self._unwind(depths[-1])
            self._on_outputs(tensors)
        elif depths:
            self._unwind(depths[-1])

    def _unwind(self, depth: int) -> None:
        while len(self._running) > depth:
            self._running.pop().close()


class _Running(ExitStack):
    def __init__(self, label: str, module: nn.Module) -> None:
        super().__init__()
        self.label, self.module, self.has_batch = label, module, False


def _check(label: str, module: nn.Module) -> None:
    if isinstance(module, _torch.BatchNorm) and (module.training or module.running_mean is None):
        raise SampleError(
            f"{label} is batch norm with the batch's statistics, as in train mode, which mixes "
            f"samples. {BATCH_NORM_ADVICE}"
        )

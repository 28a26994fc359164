"""Watches the model's modules: for the batch that goes in, and for layers that need care."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit.samples.errors import BATCH_NORM_ADVICE, SampleError
from memfit.samples.recurrent import OwnedFirstState


class Listener(Protocol):
    def take_inputs(self, arguments: Any, is_model: bool) -> bool:
        """Of an outermost call. Says whether they have a batch."""

    def take_outputs(self, outputs: list[Tensor]) -> None:
        """Of a call that had the batch."""

    def enter_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Gives the keyword arguments with which to call it."""

    def leave_module(self, output: Any) -> None: ...


class Modules:
    def __init__(
        self,
        model: nn.Module,
        listener: Listener,
    ) -> None:
        self.model, self._listener = model, listener
        self._has_started = False
        self._running: list[_Running] = []
        self.group: Any = None
        """The processes over which DDP averages the gradients."""

    def watch(self, undo: ExitStack) -> None:
        for name, module in self.model.named_modules():
            label = f"{name or 'the model'} ({type(module).__name__})"
            _check(label, module)
            if not isinstance(module, torch.jit.ScriptModule):  # those take no hooks
                enter = functools.partial(self._enter, label)
                undo.push(module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
                undo.push(module.register_forward_hook(self._leave, always_call=True))
        undo.callback(self._unwind, 0)

    def innermost(self) -> str | None:
        return self._running[-1].label if self._running else None

    def place(self) -> str:
        """Where the program is, for a message."""
        if label := self.innermost():
            return f"in {label}"
        return "in the loss" if self._has_started else "before the model"

    @property
    def has_batch(self) -> bool:
        """Whether a module that was given the batch is running."""
        return any(each.has_batch for each in self._running)

    def _enter(self, label: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        is_outermost = not self.has_batch
        self._running.append(running := _Running(label, module))
        self.group = self.group or _torch.synchronizing_group(module)
        _check(label, module)
        if isinstance(module, nn.RNNBase):
            running.enter_context(_torch.without_fused_rnns())
            if module.bidirectional:
                running.enter_context(OwnedFirstState())
        with _torch.without_dispatch_modes(), _torch.without_torch_function():
            if is_outermost:
                is_model = module is self.model
                running.has_batch = self._listener.take_inputs((args, kwargs), is_model)
                self._has_started |= running.has_batch
            changed = self._listener.enter_module(module, args, kwargs)
        return None if changed is kwargs else (args, changed)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        depths = [depth for depth, each in enumerate(self._running) if each.module is module]
        if depths:
            self._listener.leave_module(output)
        if depths and self._running[depths[-1]].has_batch:
            tensors = [x for x in _torch.flatten(output)[0] if isinstance(x, Tensor)]
            self._unwind(depths[-1])
            with _torch.without_torch_function():
                self._listener.take_outputs(tensors)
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

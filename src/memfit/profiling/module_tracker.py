"""Tracking which module is running, with no change to the model."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module

from memfit import _torch
from memfit.inference.program import ProgramOp
from memfit.inference.routine import Observer, observed_by
from memfit.runner.module_names import ModuleNames

LOSS = "(loss)"
"""Stands for a module's name, for what the loss does."""


class ModuleTracker(Observer):
    def __init__(self, root: nn.Module | None, on_module: Callable[[nn.Module], object]) -> None:
        """`on_module` is told of each module before it runs."""
        self.names, self._on_module = ModuleNames(root), on_module
        self.calls: list[tuple[str, int]] = []
        """The running modules from the outermost in, each with a number for this call of it."""
        self._count = 0
        self._thread = 0
        self._on_switch: Callable[[], object] = lambda: None
        if root is not None:
            self.names.name_of(root)

    @property
    def name(self) -> str:
        return self.calls[-1][0] if self.calls else ""

    @contextmanager
    def tracking(self, on_switch: Callable[[], object] = lambda: None) -> Iterator[None]:
        """By global hooks. Those on a module would turn off fast paths, as the transformer's."""
        self._on_switch, self.calls, self._thread = on_switch, [], threading.get_ident()
        with (
            every_module.register_module_forward_pre_hook(self._enter),
            every_module.register_module_forward_hook(self._leave, always_call=True),
            observed_by(self),
        ):
            yield

    def starts(self, op: ProgramOp) -> None:
        """Optimized inference calls no modules, but knows which each op came from."""
        outer = [call for call in self.calls if call[1] > 0]
        prefix = f"{outer[-1][0]}." if outer and outer[-1][0] else ""
        self.calls = outer + [(prefix + path, number) for path, number in op.modules]
        self._on_switch()

    def _is_ours(self) -> bool:
        """Global hooks fire on all threads. Autograd's own may recompute a checkpoint of ours."""
        if torch.compiler.is_compiling():
            return False
        return threading.get_ident() == self._thread or _torch.backward_pass_id() != -1

    @_torch.never_compiled
    def _enter(self, module: nn.Module, args: Any) -> None:
        if self._is_ours():
            self._count += 1
            self.calls.append((self.names.name_of(module), self._count))
            self._on_module(module)
            self._on_switch()

    @_torch.never_compiled
    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._is_ours() and self.calls:
            self.calls = [call for call in self.calls if call[1] > 0][:-1]
            self._on_switch()

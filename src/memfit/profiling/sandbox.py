"""Running steps that leave no trace: in gradients, buffers, weights, modes or random state.

A deep copy of the model would double its memory, and would miss what a function closes over. So the
step runs on the real model, and what it touches is put back:

    with Sandbox(step) as sandbox:
        with sandbox.guard():    # backs up each outside tensor just before an op writes to it
            step.target(x)
        sandbox.reset()          # ready for another run
"""

from __future__ import annotations

import random
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn

from memfit import _torch
from memfit.device import HOST, META, backend_of
from memfit.device.random_restorers import device_restorer, generator_restorer
from memfit.errors import MemfitError
from memfit.ops import WRITES, op_info
from memfit.optimizers.in_backward import dry_runs_of
from memfit.profiling.module_tracker import ModuleTracker
from memfit.profiling.step import ProfiledStep
from memfit.python_state.containers import refill
from memfit.python_state.snapshot import Snapshot
from memfit.tape.replay import returned_tensors


class Sandbox:
    """Modules run on copies of their buffers, and get their attributes back afterwards.

    Whatever else a step touches shows in its first forward pass, which runs under `guard`.
    """

    def __init__(self, step: ProfiledStep) -> None:
        self.step = step
        self.tracker = ModuleTracker(step.root, self._protect_modules)
        self.leaves: dict[int, Tensor] = {}
        """All that gets a gradient."""
        self._undo = ExitStack()
        self._seen: dict[int, object] = {}
        self._devices: list[torch.device] = []
        self._copies: dict[int, Tensor] = {}
        self._own: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._backups: dict[UntypedStorage, UntypedStorage] = {}

    def __enter__(self) -> Self:
        with self._undo:
            self._undo.callback(random.setstate, random.getstate())
            self._undo.callback(np.random.set_state, np.random.get_state())
            self._undo.callback(device_restorer(HOST))
            self._undo.callback(self._write_back)
            self._undo.enter_context(torch.set_grad_enabled(self.step.has_gradients))
            for tensor in self.step.inputs:
                self._protect_tensor(tensor)
            if self.step.root is not None:
                self._protect_modules(self.step.root)
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    @property
    def device(self) -> torch.device:
        """The accelerator, if the step uses one."""
        return self._devices[0] if self._devices else HOST

    def reset(self) -> None:
        """Between two steps."""
        self._write_back()
        for leaf in self.leaves.values():
            leaf.grad = None

    @contextmanager
    def guard(self, on_op: Callable[..., object] = lambda *_: None) -> Iterator[None]:
        """`on_op` is given each op's `OpInfo`, its tensor arguments and its results."""
        first_node = _torch.next_sequence_number()

        def run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            info = op_info(func)
            roles, read = info.roles_for(args, kwargs), []
            places: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
            for place, arg in places:
                if isinstance(arg, torch.Generator) and self._is_new(arg):
                    self._undo.callback(generator_restorer(arg))
                for tensor in returned_tensors(arg):
                    read.append(tensor)
                    if _torch.is_ordinary(tensor) and tensor.untyped_storage() in self._own:
                        continue
                    if torch.is_grad_enabled():
                        _refuse_if_older(tensor, first_node)
                    self._protect_tensor(tensor)
                    if roles.get(place) in WRITES and not info.is_view:
                        self._back_up(tensor)
            result = func(*args, **kwargs)
            results = returned_tensors(result)
            if not info.is_view:
                self.own([each for each in results if not any(each is old for old in read)])
            on_op(info, read, results)
            return result

        with _Guard(run):
            yield

    def own(self, tensors: list[Tensor]) -> None:
        """These were made for the step, and need no protection."""
        self._own.update(t.untyped_storage() for t in tensors if _torch.is_ordinary(t))

    def _is_new(self, thing: object) -> bool:
        if id(thing) in self._seen:
            return False
        self._seen[id(thing)] = thing
        return True

    def _protect_modules(self, root: nn.Module) -> None:
        if id(root) in self._seen:
            return
        self._undo.callback(Snapshot(root).restore)
        for module in filter(self._is_new, root.modules()):
            for name, tensor in (*module.named_parameters("", False), *_buffers(module)):
                _refuse_if_unfinished(tensor, f"{type(module).__name__}.{name}")
                self._protect_tensor(tensor)
            for name, buffer in _buffers(module):
                if not buffer.requires_grad:
                    buffers = _torch.buffers_of(module)
                    self._undo.callback(buffers.__setitem__, name, buffer)
                    buffers[name] = self._copy_of(buffer)

    def _copy_of(self, buffer: Tensor) -> Tensor:
        if id(buffer) not in self._copies:
            with _torch.without_dispatch_modes():
                self._copies[id(buffer)] = buffer.clone()
            self.own([self._copies[id(buffer)]])
        return self._copies[id(buffer)]

    def _protect_tensor(self, tensor: Tensor) -> None:
        device = tensor.device
        if device != META and not backend_of(device).is_host and device not in self._devices:
            self._devices.append(device)
            self._undo.callback(device_restorer(device))
        if tensor.requires_grad and tensor.is_leaf and id(tensor) not in self.leaves:
            self.leaves[id(tensor)] = tensor
            self._undo.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
            # Such a hook may be an optimizer's step.
            hooks = _torch.accumulation_hooks(tensor)
            self._undo.callback(refill, hooks, hooks.copy())
            refill(hooks, dry_runs_of(hooks))

    def _back_up(self, tensor: Tensor) -> None:
        if _torch.is_ordinary(tensor) and tensor.untyped_storage() not in self._backups:
            with _torch.without_dispatch_modes():
                self._backups[tensor.untyped_storage()] = tensor.untyped_storage().clone()

    def _write_back(self) -> None:
        for storage, backup in self._backups.items():
            storage[: backup.nbytes()].copy_(backup)


class _Guard(_torch.DispatchMode):
    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self._run = run

    @_torch.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return self._run(func, args, kwargs or {})


def _buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    return list(module.named_buffers(recurse=False, remove_duplicate=False))


def _refuse_if_unfinished(tensor: Tensor, name: str) -> None:
    if nn.parameter.is_lazy(tensor):
        raise MemfitError(f"{name} has no size yet, and a step would set it. Call the model once.")
    if tensor.device == META:
        raise MemfitError(f"{name} is on the meta device. Move the model to a real one.")
    if type(tensor).__name__ == "DTensor":
        raise MemfitError(f"{name} is sharded. Ask about the model before it is sharded.")


def _refuse_if_older(tensor: Tensor, first_node: int) -> None:
    if tensor.is_leaf or _torch.base_of(tensor) is not None or not _torch.is_ordinary(tensor):
        return
    if _torch.sequence_number(tensor.grad_fn) < first_node:
        raise MemfitError(
            f"The step reads a tensor of shape {tuple(tensor.shape)} that belongs to an earlier "
            "graph, which its backward pass would free. Detach it, or pass it as an argument."
        )

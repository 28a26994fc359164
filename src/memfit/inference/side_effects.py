"""What a forward pass changes in Python: variables, and the lists and dicts that it is given.

A graph holds none of that. So the variables become arguments, the new tensors become outputs, and
each call ends by putting them where the model's own Python would have:

    self.last = x.mean()    # the graph also returns the mean, and `SideEffects.apply` sets `last`

A variable is an attribute of the model or of a class, a global, or one in a closure.
"""

from __future__ import annotations

import contextlib
import functools
import re
import threading
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from memfit import _torch
from memfit.errors import MemfitError
from memfit.inference.arguments import (
    Arguments,
    Form,
    Parts,
    Rebuilt,
    built,
    built_contents,
    can_be_refilled,
)
from memfit.inference.hooks import Hooks, global_hooks
from memfit.python_state.attributes import ABSENT, Attribute, root_of, spelled
from memfit.python_state.containers import contents, is_same, refill
from memfit.python_state.origins import Origin
from memfit.python_state.running_code import CodeWatcher
from memfit.python_state.snapshot import Change, Snapshot, tensors_in

_DATA_READS = frozenset(
    ["item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__index__", "__int__"]
)
_IN_PLACE_ARITHMETIC = re.compile(r"(__i)?(true_?|floor_?)?(add|sub|mul|div)[a-z]*__?(\.\w+)?")
_FUNCTIONS = types.FunctionType, functools.partial
_WAY_OUT = (
    "Keep only tensors and plain values there, also in lists, tuples and dicts; call the model "
    "once if this only sets it up"
)


def _refusal(what: str, way_out: str) -> MemfitError:
    return MemfitError(
        f"The forward pass {what}, which optimize_inference can't repeat at each call. "
        f"{way_out}, or optimize the submodules one by one."
    )


class NewState(Exception):
    """The model sets these attributes, so it must be traced again with them as arguments."""

    def __init__(self, attributes: list[Attribute]) -> None:
        self.attributes = attributes


@dataclass(frozen=True)
class SideEffects:
    contents: dict[int, Form]
    """By the number of a list or a dict among the arguments' holders."""
    attributes: dict[Attribute, Form | None]
    """None for one that is deleted."""

    def apply(self, model: nn.Module, arguments: Arguments, tensors: Sequence[Any]) -> None:
        holders = list(arguments.parts.holders)
        for number, form in self.contents.items():
            refill(holders[number], built_contents(form, tensors, holders))
        for attribute, new in self.attributes.items():
            attribute.set(model, ABSENT if new is None else built(new, tensors, holders))


class SideEffectTracker:
    """Watches one traced call of a copy of the model."""

    def __init__(
        self, model: nn.Module, call: Rebuilt, state: Sequence[Attribute], names: Sequence[str]
    ) -> None:
        """`names` are those of the call's holders."""
        self._model, self._call, self._state, self._names = model, call, state, names
        self.thread_locals: list[threading.local] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Leaves the model and the arguments as they were, since they are traced again."""
        holders = self._call.holders
        with contextlib.ExitStack() as undo:
            for attribute, value in self._call.state.items():
                undo.callback(attribute.set, self._model, attribute.get(self._model))
                attribute.set(self._model, value)
            # A function among the arguments is part of the forward pass, and its closure too.
            data = [each for each in holders if not isinstance(each, _FUNCTIONS)]
            self._own = Snapshot(self._model, skipped=data)
            self.watcher = CodeWatcher(self._own)
            self.thread_locals = self._own.thread_locals
            undo.callback(self._own.restore)
            undo.callback(self.watcher.clear_spoiled_caches)
            for hook in global_hooks().values():
                self._own.add("(a global hook)", hook)
            self._lists: dict[int, Any] = {}
            self._objects: dict[str, Snapshot] = {}
            for number, (holder, name) in enumerate(zip(holders, self._names, strict=True)):
                if can_be_refilled(holder):
                    self._lists[number] = contents(holder)
                elif isinstance(holder, _FUNCTIONS):
                    self._own.add(name, holder)
                else:
                    others = [each for each in holders if each is not holder]
                    self._objects[name] = Snapshot(holder, skipped=others)
                    undo.callback(self._objects[name].restore)
            self._undo = undo
            yield

    def run(self, hooks: Hooks) -> Any:
        """The forward pass, within `watching`."""
        self.accesses = _Accesses(self._undo)
        with hooks.trying(self._own, self.watcher), self.accesses, self.watcher.watching():
            return self._model(*self._call.args, **self._call.kwargs)

    def side_effects(self) -> tuple[SideEffects, list[Any]]:
        """With the tensors that they need."""
        for name, snapshot in self._objects.items():
            for change in snapshot.changes():
                if root_of(change.path):  # its class, which the model's snapshot sees to
                    continue
                raise _refusal(
                    f"changes {spelled(name, change.path)}",
                    "Pass it in a list or a dict, or have the model return the new value",
                )
        if new := [each for each in dict.fromkeys(self._changed()) if each not in self._state]:
            raise NewState(new)
        holders, parts = self._call.holders, Parts(self._call.holders)
        lists, attributes = {}, dict[Attribute, Form | None]()
        for number, before in self._lists.items():
            if not is_same(before, contents(holders[number])):
                with _keepable(self._names[number], parts):
                    lists[number] = parts.contents_of(holders[number], self._names[number])
        for attribute in self._state:
            if (value := attribute.get(self._model)) is not self._call.state.get(attribute, ABSENT):
                with _keepable(str(attribute), parts):
                    form = None if value is ABSENT else parts.form_of(value, str(attribute))
                attributes[attribute] = form
        return SideEffects(lists, attributes), parts.tensors

    def _changed(self) -> Iterator[Attribute]:
        changes = list(self._own.changes())
        # Hooks stay with the copy, and so must the flag which says that they are there.
        sets_hooks_up = any(change.role == "hooks" for change in changes)
        for change in changes:
            if change.role == "hooks" or (sets_hooks_up and isinstance(change.value, bool)):
                continue
            if self._sets_python_up(change):
                self._own.accept(change)
            elif not (change.attribute and self._is_derived(change.attribute)):
                yield self._to_keep(change)

    def _sets_python_up(self, change: Change) -> bool:
        """Whether it is an import, or a package's note to itself. Those may just stay."""
        if (root := root_of(change.path)) is None:
            return False
        is_new = change.role == "variables" and change.record.before[change.path[-1]] is ABSENT
        if is_new and isinstance(change.value, types.ModuleType | type | types.FunctionType):
            return True
        if root.origin is not Origin.PACKAGE or tensors_in(change.value):
            return False
        try:
            self._to_keep(change)
        except MemfitError:
            return True
        return False

    def _is_derived(self, attribute: Attribute) -> bool:
        owner = attribute.owner(self._model)
        return isinstance(owner, nn.Module) and _torch.is_derived(owner, attribute.name)

    def _to_keep(self, change: Change) -> Attribute:
        name = spelled("model", change.path)
        if change.role == "structure":
            raise _refusal(
                f"replaces the parameter or submodule {name}",
                "Write into it with copy_, make it a buffer, or call the model once if this only "
                "sets it up",
            )
        if change.attribute is None:
            raise _refusal(f"changes {name}", _WAY_OUT)
        with _keepable(name, parts := Parts(self._call.holders)):
            if (value := change.attribute.get(self._model)) is not ABSENT:
                parts.form_of(value, str(change.attribute))
        return change.attribute


@contextlib.contextmanager
def _keepable(name: str, parts: Parts) -> Iterator[None]:
    """An object that the trace has made or copied is of no use to the real model."""
    known = len(parts.holders)
    try:
        yield
    except TypeError as error:
        raise _refusal(f"changes {name}", _WAY_OUT) from error
    for holder in parts.holders[known:]:
        if not can_be_refilled(holder):
            kind = type(holder).__name__
            raise _refusal(f"puts a {kind} in {parts.names[id(holder)]}", _WAY_OUT)


class _Accesses(torch.overrides.TorchFunctionMode):
    """Sees to the reads and writes that tracing gets wrong."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        super().__init__()
        self._undo = undo
        self._real: dict[int, Tensor] = {}
        self._has_read_data = False

    def built_in(self) -> list[Tensor]:
        """The real tensors, such as a closure's, whose data may be in the graph as numbers."""
        return list(self._real.values()) if self._has_read_data else []

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # `.data` is no op, so a graph would go on without it.
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise _refusal("assigns to a tensor's .data", "Write into it with copy_")
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        if torch.compiler.is_dynamo_compiling():  # for a branch of `cond`, where no data is read
            return func(*args, **(kwargs or {}))
        self._has_read_data |= getattr(func, "__name__", "") in _DATA_READS
        with _torch.without_torch_function():
            for each in _torch.flatten((args, kwargs))[0]:
                if isinstance(each, Tensor) and _torch.is_ordinary(each):
                    self._real[id(each)] = each
        if func is Tensor.tolist and id(args[0]) in self._real:
            with _torch.without_dispatch_modes():  # or its copy to the host would be a fake
                return func(*args)
        # A fake mode really does such arithmetic if no operand is fake, as in `self.steps += 1`.
        if _IN_PLACE_ARITHMETIC.fullmatch(getattr(func, "__name__", "")):
            with _torch.without_torch_function(), _torch.without_dispatch_modes():
                if isinstance(args[0], Tensor) and _torch.is_ordinary(args[0]):
                    storage = args[0].untyped_storage()
                    self._undo.callback(_write_back, storage, storage.clone())
        return func(*args, **(kwargs or {}))


def _write_back(storage: UntypedStorage, backup: UntypedStorage) -> None:
    with _torch.without_torch_function(), _torch.without_dispatch_modes():
        storage.copy_(backup)

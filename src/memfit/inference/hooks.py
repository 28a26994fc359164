"""Forward hooks: which of them are part of the model, and running the others at each call.

Each hook is first tried within the trace, and all that it did is undone. Then:

1. A hook that only computes stays in the graph, like the rest of the forward pass. So does one that
   sets the model's attributes, as `weight_norm`'s does, or that changes the shape of a result.
2. Any other is *live*: it stores something outside the model, prints, looks at a tensor's data, or
   is global. The graph gets an op in its place, which calls it with real tensors.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit._torch import nn_modules
from memfit.errors import MemfitError
from memfit.inference.arguments import SYMBOLIC
from memfit.inference.routine import observer
from memfit.python_state.running_code import CodeWatcher, ReachesOut
from memfit.python_state.snapshot import Snapshot, tensors_in

NAME = "call_hook"
_calls: weakref.WeakValueDictionary[int, _HookCall] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class NewLiveHooks(Exception):
    """Some hooks have turned out to be live, so the model must be traced again."""


def global_hooks() -> dict[int, Any]:
    """Without those of memfit's profiler, which is told of each op's module in another way."""
    return {
        key: hook.__wrapped__ if isinstance(hook, _Intercepted) else hook
        for hooks in nn_modules.global_hooks()
        for key, hook in list(hooks.items())
        if not _is_ours(hook.__wrapped__ if isinstance(hook, _Intercepted) else hook)
    }


def _is_ours(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("memfit.profiling")


@dataclass(frozen=True)
class _Intercepted:
    """Stands in a module's registry for a hook."""

    __wrapped__: Callable[..., Any]
    original: Callable[..., Any]
    """The hook of the model itself, of which `__wrapped__` is the copy."""
    is_pre_hook: bool
    handle: Callable[..., Any]

    def __call__(self, module: nn.Module, *given: Any) -> Any:
        return self.handle(self, module, given)


class Hooks:
    """Those of one replica."""

    def __init__(self, model: nn.Module, replica: nn.Module) -> None:
        self.live: dict[int, Any] = {}
        self.calls: list[_HookCall] = []
        """The graph refers to these by number, and they last as long as this list."""
        self.is_exporting = True
        """Any later trace only counts the model's own memory."""
        self._found: dict[int, Any] = {}
        self._of_the_model: set[int] = set()
        self._tried: set[int] = set()
        self._trace: tuple[Snapshot, CodeWatcher] | None = None
        self._thread = 0
        # By `__dict__`, which the proxy that export may put around a module shares with it.
        self._originals: dict[int, tuple[str, nn.Module]] = {}
        for copy, (name, module) in zip(replica.modules(), model.named_modules(), strict=True):
            self._originals[id(vars(copy))] = f"model.{name}".rstrip("."), module
            registries = zip(*map(nn_modules.hooks_of, (copy, module)), strict=True)
            for is_pre_hook, (copies, originals) in zip((True, False), registries, strict=True):
                for key, hook in copies.items():
                    # torch finds the hooks of `weight_norm` and `prune` by their type.
                    if not type(hook).__module__.startswith("torch.nn.utils"):
                        copies[key] = _Intercepted(hook, originals[key], is_pre_hook, self._handle)

    @contextlib.contextmanager
    def intercepting_global_hooks(self) -> Iterator[None]:
        """They go on working for other threads."""
        self._thread = threading.get_ident()
        registries = nn_modules.global_hooks()
        try:
            for is_pre_hook, hooks in zip((True, False), registries, strict=True):
                for key, hook in list(hooks.items()):
                    hooks[key] = _Intercepted(hook, hook, is_pre_hook, self._handle)
                    # It tells modules apart by identity, and a trace has only their copies.
                    if not _is_ours(hook):
                        self.live[id(hook)] = hook
            yield
        finally:
            for hooks in registries:
                for key, hook in list(hooks.items()):
                    hooks[key] = hook.original if isinstance(hook, _Intercepted) else hook

    @contextlib.contextmanager
    def trying(self, snapshot: Snapshot, watcher: CodeWatcher) -> Iterator[None]:
        """Around the forward pass."""
        self._trace, self._found = (snapshot, watcher), {}
        self._tried.clear()
        try:
            yield
        finally:  # also if the forward pass failed, for a live hook may have been the cause
            self._trace = None
            new = {key: hook for key, hook in self._found.items() if key not in self._of_the_model}
            if new and self.is_exporting:
                self.live |= new
                raise NewLiveHooks

    def _handle(self, hook: _Intercepted, module: nn.Module, given: tuple[Any, ...]) -> Any:
        if threading.get_ident() != self._thread:
            return hook.original(module, *given)
        # Outside the forward pass, a global hook is being shown export's own modules.
        if self._trace is None or _is_ours(hook.original):
            return None
        if id(hook.original) in self.live:
            return self._as_op(hook, module, given) if self.is_exporting else None
        return self._try(hook, module, given, *self._trace)

    def _try(
        self,
        hook: _Intercepted,
        module: nn.Module,
        given: tuple[Any, ...],
        snapshot: Snapshot,
        watcher: CodeWatcher,
    ) -> Any:
        key = id(hook.original)
        with watcher.paused():
            changed_outside = snapshot.watcher(outside=True)
            # Only at its first call, since a global hook runs for each module of a large model.
            changed_model = None if key in self._tried else snapshot.watcher(outside=False)
            self._tried.add(key)
            try:
                with watcher.watching(sealed=True):
                    result = hook.__wrapped__(module, *given)
            except (Exception, ReachesOut):
                self._found[key] = hook.original
                self._of_the_model.discard(key)
                return None
            # One that can see the model's own modules may compare them with the copy that it gets.
            originals = (module for _, module in self._originals.values())
            if changed_outside() or any(map(snapshot.reaches, originals)):
                old = _replaceable(hook.is_pre_hook, given)
                new = _replacement(hook.is_pre_hook, given, result)
                if _kinds(old) != _kinds(new) or (changed_model and changed_model()):
                    self._of_the_model.add(key)
                self._found[key] = hook.original
        return result

    def _as_op(self, hook: _Intercepted, module: nn.Module, given: tuple[Any, ...]) -> Any:
        name, original = self._originals.get(id(vars(module)), (type(module).__name__, module))
        leaves, form = _torch.flatten(given)
        tensors = list({id(each): each for each in leaves if isinstance(each, Tensor)}.values())
        sizes = [each for each in leaves if isinstance(each, torch.SymInt)]
        slots = {id(each): _Slot(place) for place, each in enumerate([*tensors, *sizes])}
        template = [slots.get(id(each), each) for each in leaves]
        call = _HookCall(hook.original, hook.is_pre_hook, original, name, template, form)
        for each in template:
            if isinstance(each, SYMBOLIC) or any(map(_is_fake, tensors_in(each))):
                raise call.refusal(f"is given a {type(each).__name__}, which the trace has made")
        self.calls.append(call)
        _calls[number := next(_numbers)] = call
        results = iter(_op()(tensors, sizes, number))
        old, old_form = _torch.flatten(_replaceable(hook.is_pre_hook, given))
        new = {key: next(results) for key in _distinct_tensors(old)}
        return _torch.unflatten([new.get(id(each), each) for each in old], old_form)


@dataclass(frozen=True)
class _Slot:
    """Stands for one of the op's tensors, or after those for one of its sizes."""

    place: int


@dataclass(eq=False)
class _HookCall:
    hook: Callable[..., Any]
    is_pre_hook: bool
    module: nn.Module
    module_name: str
    template: list[Any]
    form: Any

    def given(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        leaves = [operands[x.place] if isinstance(x, _Slot) else x for x in self.template]
        return _torch.unflatten(leaves, self.form)  # type: ignore[no-any-return]

    def __call__(self, operands: Sequence[Any]) -> list[Tensor]:
        """The tensors with which the forward pass goes on."""
        given = self.given(operands)
        old = _replaceable(self.is_pre_hook, given)
        kinds, leaves = _kinds(old), _torch.flatten(old)[0]
        watcher = observer.get()
        result = None if watcher and watcher.is_dry_run else self.hook(self.module, *given)
        new = _replacement(self.is_pre_hook, given, result)
        if _kinds(new) != kinds:
            raise self.refusal("returns other shapes, dtypes or values than it was given")
        chosen: dict[int, Tensor] = {}
        for before, after in zip(leaves, _torch.flatten(new)[0], strict=True):
            if isinstance(before, Tensor) and chosen.setdefault(id(before), after) is not after:
                raise self.refusal("replaces one of two arguments that were the same tensor")
        pairs = zip(_distinct_tensors(leaves).values(), chosen.values(), strict=True)
        return [_laid_out_as(before, after) for before, after in pairs]

    def refusal(self, what: str) -> MemfitError:
        name = getattr(self.hook, "__qualname__", type(self.hook).__name__)
        return MemfitError(
            f"The hook {name} on {self.module_name} has to run on real tensors, and it {what}. "
            "optimize_inference can't follow that. Move what it computes to a hook of its own, "
            "remove it, or call the model itself."
        )


def _replaceable(is_pre_hook: bool, given: tuple[Any, ...]) -> Any:
    """What a hook's result stands for: the output, the arguments, or those with the keywords."""
    return given if is_pre_hook and len(given) == 2 else given[-1]


def _replacement(is_pre_hook: bool, given: tuple[Any, ...], result: Any) -> Any:
    if result is None:
        return _replaceable(is_pre_hook, given)
    return (result,) if is_pre_hook and not isinstance(result, tuple) else result


def _kinds(nested: Any) -> Any:
    """All about it but its tensors' data. Sizes go as text, since comparing symbols fixes them."""

    def kind(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return str(leaf.shape), leaf.dtype, leaf.device
        return repr(leaf) if isinstance(leaf, (int, float, str, *SYMBOLIC)) else id(leaf)

    leaves, form = _torch.flatten(nested)
    return form, list(map(kind, leaves))


def _distinct_tensors(leaves: Sequence[Any]) -> dict[int, Tensor]:
    return {id(each): each for each in leaves if isinstance(each, Tensor)}


def _laid_out_as(old: Tensor, new: Tensor) -> Tensor:
    """The ops that follow were traced for the strides of `old`."""
    return new if new.stride() == old.stride() else torch.empty_like(old).copy_(new)


def _is_fake(tensor: Tensor) -> bool:
    return hasattr(tensor, "fake_mode")


@functools.cache
def _op() -> Callable[..., list[Tensor]]:
    """It may write to its operands and return them, which `torch.library.custom_op` forbids."""

    def run(tensors: list[Tensor], sizes: list[int], number: int) -> list[Tensor]:
        return _calls[number]([*tensors, *sizes])

    def shapes(tensors: list[Tensor], sizes: list[int], number: int) -> list[Tensor]:
        call = _calls[number]
        old = _torch.flatten(_replaceable(call.is_pre_hook, call.given([*tensors, *sizes])))[0]
        return [t.new_empty_strided(t.shape, t.stride()) for t in _distinct_tensors(old).values()]

    name = f"memfit::{NAME}"
    torch.library.define(name, "(Tensor(a!)[] tensors, SymInt[] sizes, int number) -> Tensor[]")
    torch.library.impl(name, "default", run)
    torch.library.register_fake(name, shapes)
    return getattr(torch.ops.memfit, NAME).default  # type: ignore[no-any-return]

"""What `optimize` puts in place of a module's `forward`, or around a function."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from memfit import _torch
from memfit._torch.dynamo import choose_entry_again, inside_of, skipped
from memfit.compile.calls.entry import run_call
from memfit.compile.calls.runner import CompilingRunner
from memfit.errors import MemfitError, check_version
from memfit.runner.settings import Settings
from memfit.training.entries import Entries, MethodEntry
from memfit.training.owners import REDUCE, Bound, CopyHook, Owner, rebind
from memfit.training.ways_in import methods_of, parts_of

PICKLE_VERSION, CALLABLE_PICKLE_VERSION = 2, 2
"""A model's version 2 also lists the submodules and methods that are covered. In both, the
settings of version 2 may include `offload` and `host_memory`."""
MARK = "__memfit__"


class OptimizedForward(Bound):
    """An object and not a closure or a method, so that models still pickle and deep-copy.

    Pickles name this class and `Replicator`, so both must stay where they are.
    """

    __slots__ = ("_owner", "entries", "replaced", "runner")

    def __init__(self, module: nn.Module, runner: CompilingRunner, replaced: Any) -> None:
        self._owner, self.runner = Owner(module), runner
        self.replaced = replaced
        """The `forward` that the instance had of its own, if any."""
        self.entries: Entries | None = None

    @skipped
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and self.replaced is None:
            # The compiler of torch 2.11 can't follow `__get__`.
            return run_call(
                self.runner, type(self.module).forward, None, (self.module, *args), kwargs
            )
        return run_call(self.runner, self.__wrapped__, self.module, args, kwargs)

    def cover(self) -> None:
        """Have the model's other methods and its submodules start calls too."""
        module = self.module
        if self.entries:
            self.entries.remove()
        self.entries = Entries(module, parts_of(module), methods_of(module), _runner_of_model)

    @property
    def owner(self) -> Owner:
        return self._owner

    @property
    @skipped
    def module(self) -> nn.Module:
        module: nn.Module = self._owner()
        return module

    def bound_to(self, twin: nn.Module) -> Self:
        replaced = self.replaced
        if isinstance(replaced, Bound) and replaced.owner and replaced.owner.is_(self.module):
            replaced = replaced.bound_to(twin)
        forward = type(self)(twin, self.runner, replaced)
        forward.entries = self.entries and Entries(twin, (), self.entries.methods, _runner_of_model)
        return forward

    @property
    @skipped
    def __wrapped__(self) -> Any:
        if self.replaced is not None:
            return self.replaced
        return type(self.module).forward.__get__(self.module)

    @property
    def __code__(self) -> CodeType:
        code: CodeType = self.__wrapped__.__code__
        return code

    @property
    def __name__(self) -> str:
        return "forward"

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": PICKLE_VERSION,
            "module": self.module,
            "replaced": self.replaced,
            "parts": self.entries.parts() if self.entries else [],
            "methods": self.entries.methods if self.entries else [],
            "settings": dict(vars(self.runner.settings)),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state["version"], PICKLE_VERSION)
        self._owner, self.replaced = Owner(state["module"]), state["replaced"]
        self.runner = CompilingRunner(Settings(**state["settings"]))
        CopyHook.install(state["module"])
        # The module does not have its own state yet, so it can't be asked for its submodules.
        parts, methods = state.get("parts", []), state.get("methods", [])
        self.entries = Entries(state["module"], parts, methods, _runner_of_model)
        if state["version"] == 1:
            self.runner.on_first_call = functools.partial(_cover, weakref.ref(state["module"]))


class Replicator(Bound):
    """Gives each of `nn.DataParallel`'s replicas a `forward` that runs it and not the original."""

    def __init__(self, forward: OptimizedForward) -> None:
        self.forward = forward

    @property
    def owner(self) -> Owner:
        return self.forward.owner

    def bound_to(self, twin: nn.Module) -> Self:
        own = vars(twin).get("forward")  # it stands before this in the module's `__dict__`
        is_ours = isinstance(own, OptimizedForward) and own.owner.is_(twin)
        return type(self)(own) if own and is_ours else self

    def __call__(self) -> nn.Module:
        module = self.forward.module
        return rebind(_torch.replicate(module), module)


def forward_of(module: nn.Module) -> OptimizedForward | None:
    """Found also when another library has since put a wrapper of its own around it."""
    replicator = vars(module).get(_torch.REPLICATE)
    return replicator.forward if isinstance(replicator, Replicator) else None


def _runner_of_model(module: nn.Module) -> CompilingRunner | None:
    forward = forward_of(module)
    return forward.runner if forward else None


def _cover(reference: weakref.ref[nn.Module]) -> None:
    if (module := reference()) is not None and (forward := forward_of(module)):
        forward.cover()


def wrap_module(module: nn.Module, settings: Settings) -> None:
    forward, runner = forward_of(module), CompilingRunner(settings)
    if forward and forward.module is not module:  # its `__dict__` was copied
        unwrap_module(module)
        forward = None
    if forward:
        runner.learn_from(forward.runner)
        forward.runner = runner
    else:
        forward = OptimizedForward(module, runner, vars(module).get("forward"))
        vars(module).update({"forward": forward, _torch.REPLICATE: Replicator(forward)})
        CopyHook.install(module)
    forward.cover()
    assert forward.entries
    forward.entries.watch(module)
    runner.on_first_call = forward.entries.stop_watching


def unwrap_module(module: nn.Module) -> None:
    forward = forward_of(module)
    if forward is None:
        if (inside := inside_of(module)) is not None:
            unwrap_module(inside)
            choose_entry_again(module)
        return
    replaced = forward.replaced
    entries = forward.entries if forward.module is module else None
    if vars(module).get("forward") is not forward:
        raise MemfitError(
            f"Something has replaced {type(module).__name__}.forward since it was optimized. "
            "Undo that first, then call memfit.restore."
        )
    if entries:
        entries.remove()
    del vars(module)["forward"], vars(module)[_torch.REPLICATE]
    if replaced is not None:
        vars(module)["forward"] = replaced
    _remove_idle_hook(module)


def _remove_idle_hook(module: object, leaving: object = None) -> None:
    state = vars(module) if isinstance(module, nn.Module) else {}
    wrappers = [item for item in state.values() if isinstance(item, Bound) and item is not leaving]
    if wrappers == [state.get(REDUCE)]:
        del state[REDUCE]


class Mark(NamedTuple):
    """On a function's wrapper. Decorators that go around the wrapper copy it."""

    function: Callable[..., Any] | None
    runner: CompilingRunner


class OptimizedCallable(Bound):
    """For a bound method or a callable object, which is copied along with what it belongs to.

    Pickles name this class, so it must stay where it is.
    """

    __slots__ = ("__dict__", "__weakref__", "_function", "_method", "_owner", "_runner")

    def __init__(self, target: Callable[..., Any], runner: CompilingRunner) -> None:
        if isinstance(target, MethodType):
            self._set_up(target.__func__, target.__self__, runner)
            self._method: Callable[[], MethodType | None] = weakref.ref(target)
        else:
            self._set_up(target, None, runner)

    def _set_up(self, function: Callable[..., Any], owner: object, runner: CompilingRunner) -> None:
        self._function, self._runner, self._method = function, runner, lambda: None
        self._owner = None if owner is None else Owner(owner)
        CopyHook.install(owner)
        for name in functools.WRAPPER_ASSIGNMENTS:
            if hasattr(function, name):
                vars(self)[name] = getattr(function, name)
        vars(self)[MARK] = Mark(None, runner)

    @skipped
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._owner is not None:
            args = self._owner(), *args
            if not torch.compiler.is_compiling():
                _note_call_of(args[0])
        return run_call(self._runner, self._function, _leading_module(args), args, kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        if self._owner is None:
            return self._function
        return self._method() or MethodType(self._function, self._owner())

    @property
    def owner(self) -> Owner | None:
        return self._owner

    def bound_to(self, twin: nn.Module) -> Self:
        return type(self)(MethodType(self._function, twin), self._runner)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": CALLABLE_PICKLE_VERSION,
            "function": self._function,
            "owner": self._owner and self._owner(),
            "settings": dict(vars(self._runner.settings)),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state["version"], CALLABLE_PICKLE_VERSION)
        self._set_up(
            state["function"], state["owner"], CompilingRunner(Settings(**state["settings"]))
        )


@_torch.never_compiled
def _note_call_of(owner: object) -> None:
    """A method with settings of its own covers the model's parameters too."""
    if isinstance(owner, nn.Module) and (runner := _runner_of_model(owner)):
        runner.note_call()


@skipped
def _leading_module(args: tuple[Any, ...]) -> nn.Module | None:
    return args[0] if args and isinstance(args[0], nn.Module) else None


def wrap_function(target: Callable[..., Any], settings: Settings) -> Callable[..., Any]:
    runner, function = CompilingRunner(settings), unwrap_function(target)
    if function is not target and (earlier := runner_of(target)):
        runner.learn_from(earlier)
    # What a class would bind as a method stays a function, so that it still is bound.
    if isinstance(function, MethodType | functools.partial) or not hasattr(function, "__get__"):
        return OptimizedCallable(function, runner)

    @functools.wraps(function, updated=())
    @skipped
    def optimized(*args: Any, **kwargs: Any) -> Any:
        return run_call(runner, function, _leading_module(args), args, kwargs)

    setattr(optimized, MARK, Mark(function, runner))
    return optimized


def runner_of(target: Callable[..., Any]) -> CompilingRunner | None:
    """That of an optimized module or function, also if that has been compiled since."""
    found = forward_of(target) if isinstance(target, nn.Module) else getattr(target, MARK, None)
    if found is None and (inside := inside_of(target)) is not None:
        return runner_of(inside)
    return found.runner if found else None


def unwrap_function(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(wrapper, MethodEntry):
        return wrapper.__wrapped__
    if isinstance(wrapper, OptimizedCallable):
        _remove_idle_hook(wrapper.owner and wrapper.owner(), leaving=wrapper)
        return wrapper.__wrapped__
    mark: Mark | None = getattr(wrapper, MARK, None)
    if mark is None or mark.function is None:
        return wrapper
    function = mark.function
    if getattr(wrapper, "__wrapped__", None) is not function:
        return wrapper
    owner = getattr(wrapper, "__self__", None)
    return function if owner is None else MethodType(function, owner)

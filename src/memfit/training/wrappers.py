"""What `optimize` puts in place of a module's `forward`, or around a function."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from memfit import _torch
from memfit.errors import MemfitError, check_version
from memfit.training.runner import Runner
from memfit.training.settings import Settings

PICKLE_VERSION = 1
MARK = "__memfit__"


class OptimizedForward:
    """An object and not a closure or a method, so that models still pickle and deep-copy.

    Pickles name this class and `Replicator`, so both must stay where they are.
    """

    __slots__ = ("module", "replaced", "runner")

    def __init__(self, module: nn.Module, runner: Runner, replaced: Any) -> None:
        self.module, self.runner = module, runner
        self.replaced = replaced
        """The `forward` that the instance had of its own, if any."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and self.replaced is None:
            # The compiler of torch 2.11 can't follow `__get__`.
            return _run(self.runner, type(self.module).forward, None, (self.module, *args), kwargs)
        return _run(self.runner, self.__wrapped__, self.module, args, kwargs)

    @property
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
            "settings": dict(vars(self.runner.settings)),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state["version"], PICKLE_VERSION)
        self.module, self.replaced = state["module"], state["replaced"]
        self.runner = Runner(Settings(**state["settings"]))


class Replicator:
    """Gives each of `nn.DataParallel`'s replicas a `forward` that runs it and not the original."""

    def __init__(self, forward: OptimizedForward) -> None:
        self.forward = forward

    def __call__(self) -> nn.Module:
        replica = _torch.replicate(self.forward.module)
        if vars(replica).get("forward") is self.forward:
            own = OptimizedForward(replica, self.forward.runner, self.forward.replaced)
            vars(replica).update({"forward": own, _torch.REPLICATE: Replicator(own)})
        return replica


def forward_of(module: nn.Module) -> OptimizedForward | None:
    """Found also when another library has since put a wrapper of its own around it."""
    replicator = vars(module).get(_torch.REPLICATE)
    return replicator.forward if isinstance(replicator, Replicator) else None


def wrap_module(module: nn.Module, settings: Settings) -> None:
    forward = forward_of(module)
    if forward and forward.module is not module:  # a shallow copy
        unwrap_module(module)
    elif forward:
        forward.runner = Runner(settings)
        return
    forward = OptimizedForward(module, Runner(settings), vars(module).get("forward"))
    vars(module).update({"forward": forward, _torch.REPLICATE: Replicator(forward)})


def unwrap_module(module: nn.Module) -> None:
    forward = forward_of(module)
    if forward is None:
        return
    replaced = forward.replaced
    if vars(module).get("forward") is not forward:
        raise MemfitError(
            f"Something has replaced {type(module).__name__}.forward since it was optimized. "
            "Undo that first, then call memfit.restore."
        )
    del vars(module)["forward"], vars(module)[_torch.REPLICATE]
    if replaced is not None:
        vars(module)["forward"] = replaced


class Mark(NamedTuple):
    """On a function's wrapper. Decorators that go around the wrapper copy it."""

    function: Callable[..., Any]
    runner: Runner


def wrap_function(function: Callable[..., Any], settings: Settings) -> Callable[..., Any]:
    runner, owner = Runner(settings), getattr(function, "__self__", None)
    module = owner if isinstance(owner, nn.Module) else None

    @functools.wraps(function, updated=())
    def optimized(*args: Any, **kwargs: Any) -> Any:
        root = args[0] if module is None and args and isinstance(args[0], nn.Module) else module
        return _run(runner, function, root, args, kwargs)

    setattr(optimized, MARK, Mark(function, runner))
    return optimized


def runner_of(target: Callable[..., Any]) -> Runner | None:
    """That of an optimized module or function."""
    found = forward_of(target) if isinstance(target, nn.Module) else getattr(target, MARK, None)
    return found.runner if found else None


def unwrap_function(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    mark: Mark | None = getattr(wrapper, MARK, None)
    if mark is None:
        return wrapper
    function = mark.function
    if getattr(wrapper, "__wrapped__", None) is not function:
        return wrapper
    owner = getattr(wrapper, "__self__", None)
    return function if owner is None else MethodType(function, owner)


def _run(
    runner: Runner,
    function: Callable[..., Any],
    module: nn.Module | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if torch.compiler.is_compiling():
        if torch.is_grad_enabled():
            _warn_of_compile()
        return function(*args, **kwargs)
    return runner.run(function, module, args, kwargs)


_warned_of_compile = False


@_torch.runs_while_compiling
def _warn_of_compile() -> None:
    global _warned_of_compile
    # Asked here, because traced code on torch 2.11 is always told that it is being exported.
    if not _warned_of_compile and not torch.compiler.is_exporting():
        _warned_of_compile = True
        warnings.warn(
            "memfit: no budget applies inside torch.compile. Compile parts of the model, and "
            "optimize the whole.",
            stacklevel=1,
        )

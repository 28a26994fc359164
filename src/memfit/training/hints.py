"""`keep` and `drop`, and the call on this thread that they speak to."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit.tape.tape import Tape
from memfit.tape.values import Hint
from memfit.training.graph import tensors_in

Hinted = TypeVar("Hinted", bound=Tensor | nn.Module)
_thread = threading.local()


class Listener(Protocol):
    tape: Tape

    def hint(self, tensor: Tensor, hint: Hint) -> None: ...


def run_call(
    listener: Listener | None,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Marks an optimized call. One that runs without a tape has no listener."""
    try:
        _thread.listener = listener
        return function(*args, **kwargs)
    finally:
        del _thread.listener


def inside_a_call() -> bool:
    return hasattr(_thread, "listener")


def running_tape() -> Tape | None:
    listener: Listener | None = getattr(_thread, "listener", None)
    return listener.tape if listener else None


def keep(x: Hinted) -> Hinted:
    """Never rebuild this tensor, or this module's outputs. Returns `x`."""
    return _apply(x, "keep")


def drop(x: Hinted) -> Hinted:
    """Always rebuild this tensor, or this module's outputs, where that is possible. Returns `x`."""
    return _apply(x, "drop")


class OutputHint:
    """A forward hook. Pickled models name this class, so it must stay where it is."""

    def __init__(self, hint: Hint) -> None:
        self.hint = hint

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        for tensor in tensors_in(output):
            _apply(tensor, self.hint)


def _apply(x: Hinted, hint: Hint) -> Hinted:
    if not isinstance(x, Tensor | nn.Module):
        raise TypeError(f"memfit.{hint} takes a tensor or a module, not {type(x).__name__}.")
    if torch.compiler.is_compiling():
        return x
    if isinstance(x, nn.Module):
        hooks = [hook for hook in _torch.forward_hooks(x) if isinstance(hook, OutputHint)]
        if hooks:
            hooks[0].hint = hint
        else:
            x.register_forward_hook(OutputHint(hint))
    elif listener := getattr(_thread, "listener", None):
        listener.hint(x, hint)
    return x

"""The private names of torch that concern custom ops and custom `Function`s."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from memfit import _torch

_C: Any = torch._C
_BELOW_MODES = _C._dispatch_keyset_full_after(_C.DispatchKey.Python)

at_entry_to_the_dispatcher = _C._RestorePythonTLSSnapshot
"""In a mode's handler: brings back the thread's state, such as autocast, that the op met."""


def before_each_forward(handler: Callable[[Any, Any], object]) -> None:
    """From now on `handler(function, ctx)` runs whenever a custom `Function` is applied.

    `apply` is written in C, and libraries bind it early, so it can't be wrapped. But it makes the
    `ctx` from a Python class, and only after that does it look `forward` up.
    """

    @_torch.never_compiled
    def __init__(ctx: Any) -> None:
        handler(ctx._forward_cls, ctx)

    BackwardCFunction.__init__ = __init__  # type: ignore[method-assign, assignment]


def replace_next_forward(function: Any, run: Callable[..., Any]) -> None:
    """The next call of `function.forward` is `run(forward, args)`. The class is then as it was."""
    own, forward = vars(function).get("forward"), function.forward

    @_torch.never_compiled
    def once(*args: Any) -> Any:
        if own is not None:
            function.forward = own
        elif "forward" in vars(function):
            del function.forward
        return run(forward, args)

    # It is left over from an `apply` that has failed early, or another thread is about to call it.
    if getattr(forward, "__code__", None) is not once.__code__:
        function.forward = staticmethod(once)


def has_declared_effect(op: Any) -> bool:
    from torch._higher_order_ops.effects import _get_effect

    marked = torch.fx.node._side_effectful_functions
    return _get_effect(op) is not None or op in marked or op.overloadpacket in marked


def has_autocast_rule(op: Any, device_type: str) -> bool:
    """Such a rule switches autocast off around the kernel."""
    key = _C._dispatch_key_parse(f"Autocast{_C._dispatch_key_for_device(device_type)}")
    return key is not None and bool(op.has_kernel_for_dispatch_key(key))


def call_below_modes(op: Any, tensors: Sequence[Tensor], args: Any, kwargs: Any) -> Any:
    """No dispatch mode sees the op itself, but they all see the ops that its kernel calls."""
    keys = functools.reduce(operator.or_, map(_C._dispatch_keys, tensors))
    return op.redispatch(keys & _BELOW_MODES, *args, **kwargs)


def collectives_so_far() -> int:
    """How many this process has started, from Python or from C++."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 0
    count, groups = 0, list[Any](torch.distributed.distributed_c10d._world.pg_map)
    for group in groups:
        with suppress(RuntimeError):  # some backends keep no count
            count += group._get_sequence_number_for_group()
    return count

"""Running a function of memfit's in front of an op's kernel, whoever calls that op.

The dispatcher passes each op through the key `BackendSelect`, last before the device's kernel, and
only factory functions have a kernel there. So one can be added without replacing any.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from memfit import _torch

_C: Any = torch._C
_library = torch.library.Library("aten", "IMPL")


def overloads(is_wanted: Callable[[str], bool]) -> Iterator[Any]:
    """Those of ATen's ops that `is_wanted` accepts by name."""
    for qualified in _C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten" and is_wanted(name):
            yield getattr(getattr(torch.ops.aten, name), overload or "default")


def intercept(op: Any, handler: Callable[..., Any], key: str = "BackendSelect") -> None:
    """From now on `handler(kernel, args, kwargs)` runs for this op, and has to call the kernel."""
    below = _C._dispatch_keyset_full_after(getattr(_C.DispatchKey, key))

    @_torch.never_compiled
    def run(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with _torch.without_torch_function():
            return handler(partial(op.redispatch, keys & below), args, kwargs)

    _library.impl(op, run, key, with_keyset=True)


def before_set_data(handler: Callable[[Any, Any], bool]) -> None:
    """Call `handler(taker, giver)` when `taker.data = giver` involves a tensor subclass.

    The assignment itself is no op, but it first asks one whether the two are compatible. The
    handler returns True if it has made them so. torch would refuse that on a third party's device.
    """

    def ask(kernel: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return handler(*args) or kernel(*args, **kwargs)

    intercept(torch.ops.aten._has_compatible_shallow_copy_type.default, ask, "PythonTLSSnapshot")


# The key on which the native follower listens


_LISTENING_KEY = _C._dispatch_key_parse("Fake")


def listening_key_is_free() -> bool:
    return not _C._dispatch_has_backend_fallback(_LISTENING_KEY)


def let_higher_order_ops_pass() -> None:
    """Ops such as `cond` are dispatched in Python, and fail at a key that they don't know."""
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_LISTENING_KEY)
    for op in torch._ops._higher_order_ops.values():
        op.fallthrough(_LISTENING_KEY)


def leave_listening_key() -> None:
    """For this thread, until whoever has switched it on ends."""
    _C._dispatch_tls_set_dispatch_key_included(_LISTENING_KEY, False)


def without_listening() -> Any:
    return _C._SetExcludeDispatchKeyGuard(_LISTENING_KEY, True)


@contextmanager
def without_modes() -> Iterator[None]:
    """Unlike `_torch.without_dispatch_modes`, this leaves tensor subclasses their handlers."""
    with _disable_current_modes(), without_listening():
        yield

"""Saved-tensor hooks that give way to `torch.func`.

`torch.func.grad` switches such hooks off, and raises if any are set. torch can switch them off
without raising, but offers no way to ask for that. So while memfit's hooks are set on some thread,
torch's switch is wrapped. What a transform saves is then held as in plain PyTorch.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")
_autograd: Any = torch._C._autograd
_disable = _autograd._saved_tensors_hooks_disable
_pack_hooks: list[Callable[[Tensor], Any]] = []
_lock = threading.RLock()


def _disable_leniently(error_message: str, fail_if_non_empty: bool = True) -> None:
    hooks = _autograd._top_saved_tensors_default_hooks(True)
    _disable(error_message, fail_if_non_empty and not (hooks and hooks[0] in _pack_hooks))


def call_with_hooks(
    pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor], work: Callable[[], Result]
) -> Result:
    """Not a context manager, since an interrupt can strike between the halves of one.

    `pack` must be an object that no other running call uses.
    """
    try:
        try:
            with _lock:
                _pack_hooks.append(pack)
                _autograd._saved_tensors_hooks_disable = _disable_leniently
            _autograd._push_saved_tensors_default_hooks(pack, unpack)
            return work()
        finally:
            remove_hooks(pack)
    except BaseException:
        remove_hooks(pack)  # the interrupt may have struck in the first attempt
        raise


def call_without_hooks(pack: Callable[[Tensor], Any], work: Callable[[], Result]) -> Result:
    """If these hooks are the innermost, they are off meanwhile."""
    hooks = _autograd._top_saved_tensors_default_hooks(True)
    if not hooks or hooks[0] is not pack:
        return work()
    try:
        _autograd._pop_saved_tensors_default_hooks()
        return work()
    finally:
        if not is_innermost(pack):
            _autograd._push_saved_tensors_default_hooks(*hooks)


def is_innermost(pack: Callable[[Tensor], Any]) -> bool:
    return bool((hooks := _autograd._top_saved_tensors_default_hooks(True)) and hooks[0] is pack)


def remove_hooks(pack: Callable[[Tensor], Any]) -> None:
    if is_innermost(pack):
        _autograd._pop_saved_tensors_default_hooks()
    with _lock:
        if pack in _pack_hooks:
            _pack_hooks.remove(pack)
        if not _pack_hooks:
            _autograd._saved_tensors_hooks_disable = _disable

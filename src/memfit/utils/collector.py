"""Keeping Python's cycle collector out of work that makes many objects and no garbage."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")
_NEVER = 2**30


def without_collecting(work: Callable[..., Result], *args: Any) -> Result:
    """Each full pass visits all of torch's modules and all of a tape, in a good part of a second.

    It is no context manager, since an interrupt can strike between the halves of one in Python.
    """
    if not gc.isenabled():
        return work(*args)
    try:
        gc.disable()
        return work(*args)
    finally:
        gc.enable()


def without_full_passes(work: Callable[..., Result], *args: Any) -> Result:
    """For work that runs the user's code, whose young cycles may hold tensors."""
    young, middle, old = gc.get_threshold()
    if old == _NEVER:  # another thread has done this, and will undo it
        return work(*args)
    try:
        gc.set_threshold(young, middle, _NEVER)
        return work(*args)
    finally:
        if gc.get_threshold() == (young, middle, _NEVER):
            gc.set_threshold(young, middle, old)

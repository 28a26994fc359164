"""Keeping Python's cycle collector out of work that makes many objects and no garbage."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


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

"""The counters and the capacity of the card that this process runs on."""

from __future__ import annotations

import ctypes
import functools
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from nullcard.build import COSTS, RUNTIME
from nullcard.launch import FOLDER_VARIABLE, IS_ACTIVE

GIB = 2**30


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    if not IS_ACTIVE:
        raise RuntimeError("This process is not on the null card. Use `python -m nullcard ARGS`.")
    return ctypes.CDLL(Path(os.environ[FOLDER_VARIABLE], name))


def count(name: str) -> int:
    """A running total: of launches, waits, events or failures (to allocate), or of bytes uploaded
    or downloaded. Or a present number of bytes: pinned_bytes, pinnable or capacity.
    """
    counter = getattr(_library(RUNTIME), f"nullcard_{name}")
    counter.restype = ctypes.c_long
    return counter()


@contextmanager
def card(gib: float, pinnable_gib: float = 2**20) -> Iterator[None]:
    """A card of this size with an empty cache, on a host that can pin so much more."""
    before = count("capacity"), count("pinnable")
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    _set_limits(int(gib * GIB), count("pinned_bytes") + int(pinnable_gib * GIB))
    try:
        yield
    finally:
        _set_limits(*before)


def _set_limits(capacity: int, pinnable: int) -> None:
    _library(RUNTIME).nullcard_set_capacity(ctypes.c_long(capacity))
    _library(RUNTIME).nullcard_set_pinnable(ctypes.c_long(pinnable))


if IS_ACTIVE:
    _library(COSTS).nullcard_start_costs()

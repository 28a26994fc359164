"""The compiled follower, if this machine can have it."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from typing import Any

import xxhash

from memfit._torch import dispatcher
from memfit.ops.info import misleading_schemas
from memfit.runtime import handles
from memfit.runtime.native import build
from memfit.tape import marks
from memfit.utils.log import logger

SWITCH = "MEMFIT_NATIVE"
"""With this variable set to 0, nothing is compiled or loaded."""
_lock = threading.Lock()


def extension() -> Any:
    """The module, or None if all calls have to go through Python."""
    with _lock:  # the fallback can be registered only once
        return _load()


@functools.cache
def _load() -> Any:
    if os.environ.get(SWITCH) == "0":
        return None
    if not dispatcher.listening_key_is_free():
        return _go_without("another library uses the dispatch key that it needs")
    try:
        module = build.load()
    except (build.BuildError, OSError, ImportError) as error:
        logger.info("The follower could not be built or loaded:\n%s", error)
        return _go_without("it could not be compiled, which takes a C++20 compiler such as g++")
    dispatcher.let_higher_order_ops_pass()
    module.install(
        handles.Handle,
        handles.Passthrough,
        handles.unpack,
        xxhash.xxh3_64_intdigest,
        marks.NOTES,
        misleading_schemas(),
    )
    return module


def _go_without(reason: str) -> None:
    warnings.warn(
        f"memfit: going on without the native follower, since {reason}. Results are the same, but "
        f"each op costs the host more time. The logger 'memfit' has the details at INFO, and "
        f"{SWITCH}=0 turns this warning off.",
        stacklevel=2,
    )

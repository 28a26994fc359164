"""Compiling loops over arrays.

Numba's compiler takes about 100 MiB, so `optimize` runs it and a step never does. Later processes
load the code from disk without starting it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

# Compiled code allocates nothing, so it can do without Numba's reference counting.
_OPTIONS: dict[str, Any] = {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}


def compiled(function: Function) -> Function:
    """Compile with Numba, and keep the result on disk where there is a folder to write to.

    It may use functions and constants from the files in its own folder.
    """
    # Numba watches only the function's own file, but it names the cache after the function.
    function.__qualname__ += f"_{_digest(Path(function.__code__.co_filename).parent)}"
    try:
        dispatcher = numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        return cast(Function, numba.njit(**_OPTIONS)(function))
    _load_without_the_compiler(getattr(dispatcher, "_cache", None))
    return cast(Function, dispatcher)


def compiled_helper(function: Function) -> Function:
    """For a function that only compiled code calls. It is compiled once, whatever the literals."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


def _load_without_the_compiler(cache: Any) -> None:
    """Before it reads its cache, Numba imports all that it could compile, SciPy included.

    That takes ten times as long as the reading, and only code that allocates has need of it.
    """
    if not hasattr(cache, "_load_overload"):
        return
    usual = cache.load_overload

    def load(signature: Any, context: Any) -> Any:
        try:
            return cache._load_overload(signature, context)
        except Exception:
            return usual(signature, context)

    cache.load_overload = load


def _digest(folder: Path) -> str:
    digest = hashlib.sha256(Path(__file__).read_bytes())
    for path in sorted(folder.glob("[!.]*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]

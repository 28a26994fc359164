"""Compiling loops over arrays."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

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
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:
        return cast(Function, numba.njit(**_OPTIONS)(function))


def compiled_helper(function: Function) -> Function:
    """For a function that only compiled code calls. With no entry point it compiles faster."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def _digest(folder: Path) -> str:
    digest = hashlib.sha256(repr(_OPTIONS).encode())
    for path in sorted(folder.glob("[!.]*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]

"""Whose code a file holds, and which names a piece of code can look up."""

from __future__ import annotations

import dis
import enum
import functools
import sys
import sysconfig
from pathlib import Path
from types import CodeType

import numpy as np
import torch

_TORCH, _MEMFIT = Path(torch.__file__).parent, Path(__file__).parents[1]
_NUMPY, _STANDARD = Path(np.__file__).parent, Path(sysconfig.get_path("stdlib"))
_TRACING_PARTS_OF_TORCH = ("_", "export", "fx", "utils", "overrides", "library", "compiler")
_COMPUTED_LOOKUPS = frozenset(
    ["getattr", "hasattr", "vars", "__dict__", "__getattribute__", "attrgetter", "asdict"]
)


class Origin(enum.Enum):
    TRACER = enum.auto()
    """What runs only because the model is being exported."""
    PLATFORM = enum.auto()
    """The rest of torch, NumPy and Python's own library. Their state is theirs to manage."""
    PACKAGE = enum.auto()
    """Any other installed package."""
    USER = enum.auto()

    @property
    def is_model_code(self) -> bool:
        return self in (Origin.PACKAGE, Origin.USER)


@functools.cache
def origin_of_file(filename: str) -> Origin:
    path = Path(filename)
    if path.is_relative_to(_TORCH):
        is_tracing = path.relative_to(_TORCH).parts[0].startswith(_TRACING_PARTS_OF_TORCH)
        return Origin.TRACER if is_tracing and path != Path(torch.__file__) else Origin.PLATFORM
    if path.is_relative_to(_MEMFIT):
        is_layer = path.relative_to(_MEMFIT).parts[0] in ("models", "nn")
        return Origin.PLATFORM if is_layer else Origin.TRACER
    if path.is_relative_to(_NUMPY) or filename.startswith("<frozen"):
        return Origin.PLATFORM
    if {"site-packages", "dist-packages"}.intersection(path.parts):
        is_tracing = not {"sympy", "mpmath", "torchgen"}.isdisjoint(path.parts)
        return Origin.TRACER if is_tracing else Origin.PACKAGE
    return Origin.PLATFORM if path.is_relative_to(_STANDARD) else Origin.USER


def origin_of_module(name: object) -> Origin:
    """By the `__name__` of a Python module, or the `__module__` of a class or a function."""
    if not isinstance(name, str) or name == "__main__":
        return Origin.USER
    for each in (name, name.partition(".")[0]):  # a compiled submodule has no file of its own
        if filename := getattr(sys.modules.get(each), "__dict__", {}).get("__file__"):
            return origin_of_file(filename)
    return Origin.PLATFORM if name.partition(".")[0] in sys.stdlib_module_names else Origin.USER


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> frozenset[str]:
    instructions = dis.get_instructions(code)
    names = {each.argval for each in instructions if each.opname.endswith(("_GLOBAL", "_NAME"))}
    return attribute_names(code) if "globals" in names else frozenset(names)


def attribute_names(code: CodeType) -> frozenset[str]:
    """With its strings, which it may pass to `getattr`."""
    strings = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
    return frozenset([*code.co_names, *strings])


def computes_names(code: CodeType) -> bool:
    """Whether it may read an attribute that it doesn't name, as in `getattr(self, f"scale{i}")`."""
    return not _COMPUTED_LOOKUPS.isdisjoint(code.co_names)

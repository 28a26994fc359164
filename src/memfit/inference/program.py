"""A forward pass for inputs of one size, as a list of ops on numbered values."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch.fx.node import map_aggregate

from memfit import _torch
from memfit.device import allocated_bytes
from memfit.layout import Layout
from memfit.ops.info import OpInfo, defaults_of, op_info

Direction = Literal["batch", "rows"]
"""What a segment of ops is cut along."""


@dataclass(frozen=True)
class Operand:
    """In an op's arguments, stands for one of the values that it reads."""

    position: int


class BoundOp:
    """A function with all its arguments but the operands."""

    def __init__(self, function: Any, args: Iterable[Any], kwargs: Mapping[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, tuple(args), dict(kwargs)
        self.info = op_info(function) if _torch.is_aten(function) else None
        self._kernel = self.info.kernel if self.info else function
        self._holes = [(place, arg) for place, arg in enumerate(self.args) if operands_in(arg)]
        self._named_holes = {name: arg for name, arg in self.kwargs.items() if operands_in(arg)}

    def __call__(self, *operands: Any, **more: Any) -> Any:
        args = list(self.args)
        for place, arg in self._holes:
            args[place] = _filled(arg, operands)
        for name, arg in self._named_holes.items():
            more[name] = _filled(arg, operands)
        return self._kernel(*args, **(self.kwargs | more))

    @functools.cached_property
    def named(self) -> dict[str, Any]:
        """Every argument by its name in the schema, defaults included."""
        if not self.info:
            return {}
        given = dict(zip(self.info.positions, self.args, strict=False))
        return defaults_of(self.function) | given | self.kwargs


def operands_in(arg: Any) -> list[int]:
    found: list[int] = []
    map_aggregate(arg, lambda a: found.append(a.position) if isinstance(a, Operand) else None)
    return found


def _filled(arg: Any, operands: tuple[Any, ...]) -> Any:
    if type(arg) is Operand:
        return operands[arg.position]
    if isinstance(arg, list | tuple):
        return [_filled(each, operands) for each in arg]
    return arg


class Cut(NamedTuple):
    """How an op runs on a part of its operands."""

    dim: int | None
    """That of its results. None if it runs whole."""
    needs: tuple[int | None, ...]
    """For each operand, the dimension along which it must be cut, or None if it must be whole."""


@dataclass(frozen=True, eq=False)
class ProgramOp:
    name: str
    """Without the underscore of an in-place op."""
    call: Callable[..., Any]
    reads: tuple[int, ...]
    results: tuple[int, ...]
    origin: int = -1
    """Its place in the model's own order. Ops that memfit adds have none."""
    modules: tuple[tuple[str, int], ...] = ()
    """The module calls that it is in, from the outermost, each with a number below zero."""
    returns_many: bool = False
    base: int | None = None
    """The operand in whose storage its results are expected to lie."""
    may_alias: bool = False
    """Whether its results might lie in any operand's storage."""
    writes: tuple[int, ...] = ()
    """Operands that it changes, where others may see that."""
    consumes: bool = False
    """Whether it overwrites `base`, which nothing reads later."""
    is_ordered: bool = False
    """Whether it must run just once and in its place, as a random op must."""
    keeps_operands: bool = False
    """Whether others may hold its operands from now on, as a hook may."""
    note: str = ""
    """For the report: how it gets its storage, if not anew."""
    cuts: Mapping[Direction, Cut] = field(default_factory=dict)
    share: float = 1.0
    """The most of its work that one run of it does."""

    @property
    def info(self) -> OpInfo | None:
        """If it calls an ATen op."""
        return self.call.info if isinstance(self.call, BoundOp) else None

    @property
    def named(self) -> dict[str, Any]:
        return self.call.named if isinstance(self.call, BoundOp) else {}


class DataSized(NamedTuple):
    """A tensor whose shape depends on the data, or with an `itemsize` of 0 such a number."""

    shape: tuple[Any, ...]
    """SymPy expressions."""
    itemsize: int

    def nbytes(self, sizes: Mapping[Any, int]) -> int:
        dims = (each.xreplace(sizes) for each in self.shape) if self.itemsize else ()
        return self.itemsize * math.prod(map(int, dims))


@dataclass
class Program:
    layouts: list[Layout | None]
    """For each value. None if it is no ordinary tensor, or if its size depends on the data."""
    ops: list[ProgramOp]
    inputs: int
    """The first values are given: the weights, and then the call's tensors."""
    weights: int
    outputs: tuple[int, ...]
    batch: int
    written_inputs: Collection[int] = ()
    data_sized: dict[int, DataSized] = field(default_factory=dict)
    hidden_size: str = ""
    """An op that makes a tensor whose size depends on the data in a way that can't be followed."""

    def add(self, layout: Layout | None) -> int:
        self.layouts.append(layout)
        return len(self.layouts) - 1

    def has_layouts(self, op: ProgramOp) -> bool:
        return all(self.layouts[value] for value in op.reads + op.results)

    def shape(self, value: int) -> tuple[int, ...]:
        layout = self.layouts[value]
        return layout.size if layout else ()

    def nbytes(self, value: int) -> int:
        layout = self.layouts[value]
        return allocated_bytes(layout.nbytes, layout.device) if layout else 0

    def elements(self, value: int) -> int:
        return math.prod(self.shape(value))

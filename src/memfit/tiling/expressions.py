"""What a deferred value consists of. An expression holds no tensor.

Its leaves stand for real tensors, and each step for one op. A step makes any box of its result from
the boxes of its operands that it asks for:

    log_softmax(mm(x, w)), rows 16 to 32    asks for those rows of mm(x, w),
                                            which asks for those rows of x, and for all of w
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memfit.layout import Layout
from memfit.ops import OpInfo, op_info
from memfit.ops.cuts import Needs, operand_dims
from memfit.ops.info import defaults_of
from memfit.tiling.boxes import Box, all_of, part_of, reshape_groups, reshaped, shape_of


class Expression:
    operands: tuple[Expression, ...] = ()
    cuttable: frozenset[int] = frozenset()
    """The dimensions along which a part takes only that part of the work and the memory."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.size, self.numel = layout, layout.size, math.prod(layout.size)
        self.whole = all_of(self.size)

    def _cut_along(self, dims: Iterable[int]) -> None:
        self.cuttable = frozenset(dim for dim in dims if self.size[dim] > 1)

    def allows(self, dim: int) -> bool:
        return dim in self.cuttable or self.size[dim] == 1


Fetch = Callable[[Expression, Box], Tensor]


class Leaf(Expression):
    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._cut_along(range(len(self.size)))


class Call(NamedTuple):
    """An op, with expressions in place of its tensors."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def info(self) -> OpInfo:
        return op_info(self.func)

    @property
    def named(self) -> dict[str, Any]:
        defaults = defaults_of(self.func)
        return defaults | dict(zip(defaults, self.args, strict=False)) | self.kwargs

    def items(self) -> Iterator[Any]:
        """Its arguments, with the lists spread out."""
        for arg in (*self.args, *self.kwargs.values()):
            yield from arg if isinstance(arg, list | tuple) else (arg,)

    def mapped(self, change: Callable[[Any], Any], kind: Any = Expression) -> Call:
        """With each argument of this kind changed, in the order of `items`."""
        kwargs = self.kwargs.items()
        args = tuple([_mapped(arg, change, kind) for arg in self.args])
        return Call(self.func, args, {key: _mapped(arg, change, kind) for key, arg in kwargs})

    def replacing(self, old: Any, new: Any) -> Call:
        return self.mapped(lambda arg: new if arg is old else arg, type(old))

    def run(self) -> Any:
        return self.info.kernel(*self.args, **self.kwargs)


class Step(Expression):
    """One result of one op."""

    def __init__(self, call: Call, output: int, layout: Layout) -> None:
        super().__init__(layout)
        self.call, self.output = call, output
        self.operands = tuple(item for item in call.items() if isinstance(item, Expression))
        self._set_up()

    def _set_up(self) -> None:
        pass

    def tile(self, box: Box, fetch: Fetch) -> Tensor:
        """The box is whole along all dimensions that are not cuttable."""
        raise NotImplementedError


class Cut(Step):
    """An op that runs as it is on parts of its operands, by its rule in `ops/cuts.py`."""

    def _set_up(self) -> None:
        self._kernel, self._boxes = self.call.info.kernel, dict[Box, list[Box]]()
        self.needs = {}
        for dim, size in enumerate(self.size):
            needs = self._operand_dims(dim) if size > 1 else None
            if needs is not None and all(map(self._can_give, self.operands, needs)):
                self.needs[dim] = needs
        self._cut_along(self.needs)

    def _operand_dims(self, dim: int) -> Needs:
        shapes = [operand.size for operand in self.operands]
        return operand_dims(self.call.info, self.call.named, shapes, self.size, dim)

    def _can_give(self, operand: Expression, dim: int | None) -> bool:
        if dim is None:  # each tile computes it anew
            return isinstance(operand, Leaf) or operand.numel < self.numel
        return operand.allows(dim)

    @functools.cached_property
    def _places(self) -> list[int] | None:
        """Where its operands stand among the arguments, if they are all there and in no list."""
        places = [place for place, arg in enumerate(self.call.args) if isinstance(arg, Expression)]
        return places if len(places) == len(self.operands) else None

    def _boxes_for(self, box: Box) -> list[Box]:
        boxes = [list(operand.whole) for operand in self.operands]
        for dim, needs in self.needs.items():
            for own, its_dim in zip(boxes, needs, strict=True):
                if its_dim is not None:
                    own[its_dim] = box[dim]
        return list(map(tuple, boxes))

    def tile(self, box: Box, fetch: Fetch) -> Tensor:
        # A sweep runs again in each step, and small tiles spend much of their time in here.
        if (boxes := self._boxes.get(box)) is None:
            boxes = self._boxes[box] = self._boxes_for(box)
        if self._places is None:
            remaining = iter(boxes)
            result = self.call.mapped(lambda operand: fetch(operand, next(remaining))).run()
        else:
            args = list(self.call.args)
            for place, own in zip(self._places, boxes):  # noqa: B905
                args[place] = fetch(args[place], own)
            result = self._kernel(*args, **self.call.kwargs)
        tile: Tensor = result if isinstance(result, Tensor) else result[self.output]
        return tile


class FirstProduct(Cut):
    """Of two real tensors. It can also go by columns, as a loss over those asks for."""

    def _operand_dims(self, dim: int) -> Needs:
        if dim < len(self.size) - 1:
            return super()._operand_dims(dim)
        added = [each.size for each in self.operands[:-2]]
        return (
            *[len(size) - 1 if size[-1:] == self.size[-1:] else None for size in added],
            None,
            dim,
        )


class Reshape(Step):
    """The same elements in the same order."""

    def _set_up(self) -> None:
        (operand,) = self.operands
        self.groups = reshape_groups(operand.size, self.size)
        dims: list[int] = []
        for old, new in self.groups:
            if all(map(operand.allows, range(old.start, old.stop))):
                dims += range(new.start, new.stop)
        self._cut_along(dims)

    @property
    def merges(self) -> bool:
        """Whether a tile may lie across several rows of the operand, and be made of pieces."""
        sizes = self.operands[0].size
        return any(sum(size > 1 for size in sizes[old]) > 1 for old, _ in self.groups)

    def tile(self, box: Box, fetch: Fetch) -> Tensor:
        old_size = self.operands[0].size
        pieces = [reshaped(box[new], self.size[new], old_size[old]) for old, new in self.groups]
        return self._joined(pieces, (), fetch).reshape(shape_of(box))

    def _joined(self, pieces: list[list[Box]], chosen: tuple[Box, ...], fetch: Fetch) -> Tensor:
        """With one dimension for each group."""
        if (group := len(chosen)) == len(pieces):
            lengths = [math.prod(shape_of(box)) for box in chosen]
            return fetch(self.operands[0], sum(chosen, ())).reshape(lengths)
        parts = [self._joined(pieces, (*chosen, box), fetch) for box in pieces[group]]
        return parts[0] if len(parts) == 1 else torch.cat(parts, group)


class Slice(Step):
    """`slice` with a step of one, or `select`."""

    def _set_up(self) -> None:
        (operand,) = self.operands
        self.dim, self.span, self.drops = _span_of(self.call, operand.size)
        dims = [dim for dim in range(len(operand.size)) if not (self.drops and dim == self.dim)]
        self._cut_along(own for own, its in enumerate(dims) if operand.allows(its))

    def tile(self, box: Box, fetch: Fetch) -> Tensor:
        dim, span = self.dim, self.span
        part = span if self.drops else span[box[dim].start : box[dim].stop]
        wanted = *box[:dim], part, *box[dim + (not self.drops) :]
        return fetch(self.operands[0], wanted).reshape(shape_of(box))


class Pad(Step):
    """The backward of those two: zeros around the operand."""

    def _set_up(self) -> None:
        (operand,) = self.operands
        self.dim, self.span, self.drops = _span_of(self.call, self.size)
        dims = [dim for dim in range(len(self.size)) if not (self.drops and dim == self.dim)]
        allowed = [own for its, own in enumerate(dims) if operand.allows(its)]
        self._cut_along([*allowed, self.dim] if self.drops else allowed)

    def tile(self, box: Box, fetch: Fetch) -> Tensor:
        dim, span = self.dim, self.span
        shared = range(max(box[dim].start, span.start), min(box[dim].stop, span.stop))
        inner = *box[:dim], shared, *box[dim + 1 :]
        if not shared:
            return _zeros(self.layout, box)
        own = () if self.drops else (range(shared.start - span.start, shared.stop - span.start),)
        part = fetch(self.operands[0], (*box[:dim], *own, *box[dim + 1 :]))
        if inner == box:
            return part.reshape(shape_of(box))
        tile = part.new_zeros(shape_of(box))
        part_of(tile, inner, within=box).copy_(part.reshape(shape_of(inner)))
        return tile


class Expand(Step):
    def _set_up(self) -> None:
        (operand,) = self.operands
        self.added = len(self.size) - len(operand.size)
        dims = range(len(self.size))
        self._cut_along(dim for dim in dims if dim < self.added or operand.allows(dim - self.added))

    def tile(self, box: Box, fetch: Fetch) -> Tensor:
        (operand,) = self.operands
        pairs = zip(box[self.added :], operand.size, strict=True)
        wanted = tuple(part if size > 1 else range(1) for part, size in pairs)
        return fetch(operand, wanted).expand(shape_of(box))


class Zeros(Step):
    def _set_up(self) -> None:
        self._cut_along(range(len(self.size)))

    def tile(self, box: Box, fetch: Fetch) -> Tensor:
        return _zeros(self.layout, box)


class Reduction(Step):
    """A step that adds up its tiles. It is only ever the last of an expression."""

    @property
    def driver(self) -> Expression:
        """The operand whose tiles the sweep goes through."""
        return self.operands[0]


class Sum(Reduction):
    """`sum` or `mean`."""


class Product(Reduction):
    """`mm` or `bmm`."""

    @functools.cached_property
    def driver(self) -> Expression:
        return max(self.operands, key=lambda operand: (isinstance(operand, Step), operand.numel))


def walk(*roots: Expression, skipping: Container[Expression] = ()) -> list[Expression]:
    """All that they consist of, each after its operands."""
    found: dict[Expression, None] = {}
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        expression, is_ready = pending.pop()
        if is_ready:
            found[expression] = None
        elif expression not in found and expression not in skipping:
            pending += [(expression, True), *((each, False) for each in expression.operands[::-1])]
    return list(found)


def _mapped(arg: Any, change: Callable[[Any], Any], kind: Any) -> Any:
    """As a closure it would be a cycle, and hold tensors until the collector runs."""
    if isinstance(arg, kind):
        return change(arg)
    return [_mapped(each, change, kind) for each in arg] if type(arg) in (list, tuple) else arg


def _span_of(call: Call, size: tuple[int, ...]) -> tuple[int, range, bool]:
    """The dimension that is sliced, the indices taken, and whether the dimension is dropped."""
    named = call.named
    dim = named["dim"] % len(size)
    if "index" in named:
        index = named["index"] % size[dim]
        return dim, range(index, index + 1), True
    return dim, range(size[dim])[named["start"] : named["end"]], False


def _zeros(layout: Layout, box: Box) -> Tensor:
    return torch.zeros((), dtype=layout.dtype, device=layout.device).expand(shape_of(box))

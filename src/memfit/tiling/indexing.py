"""The steps that move rows about: joining, looking up, selecting by a mask, and scattering.

A graph network's layer starts and ends with one:

    messages = x[sources] * weights      a `Lookup`: each tile reads its own edges' rows of `x`
    out.index_add(0, targets, messages)  a `Scatter`: each tile is added to all of `out`
"""

from __future__ import annotations

import bisect
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from memfit.ops.cuts import Needs
from memfit.tiling.boxes import Box, all_of
from memfit.tiling.expressions import Call, Cut, Expression, Fetch, Leaf, Reduction, Step, Zeros

_INDEX_DTYPES = torch.int32, torch.int64

_library = torch.library.Library("memfit", "FRAGMENT")
_library.define("sorted_rows(Tensor self, Tensor index) -> Tensor")
_library.impl("sorted_rows", lambda rows, at: rows.index_select(0, at), "CompositeExplicitAutograd")
SORTED_ROWS = torch.ops.memfit.sorted_rows.default
"""`index_select`, with the promise that the indices never fall."""


class Join(Step):
    """`cat` or `stack`. A tile is made of only those parts that it lies in."""

    def _set_up(self) -> None:
        self.dim, self.stacks = (
            self.call.named["dim"] % len(self.size),
            self.call.info.name == "stack",
        )
        lengths = [1 if self.stacks else part.size[self.dim] for part in self.operands]
        self.starts = [0, *accumulate(lengths)]
        dims = [dim for dim in range(len(self.size)) if not (self.stacks and dim == self.dim)]
        allowed = [own for its, own in enumerate(dims) if all(p.allows(its) for p in self.operands)]
        self._cut_along([*allowed, self.dim] if self.stacks else allowed)

    def tile(self, box: Box, fetch: Fetch) -> Tensor:
        dim, wanted, pieces = self.dim, box[self.dim], []
        first = bisect.bisect_right(self.starts, wanted.start) - 1
        for index in range(first, bisect.bisect_left(self.starts, wanted.stop)):
            start, stop = self.starts[index : index + 2]
            own = range(max(wanted.start, start) - start, min(wanted.stop, stop) - start)
            place = *box[:dim], *(() if self.stacks else (own,)), *box[dim + 1 :]
            piece = fetch(self.operands[index], place).to(self.layout.dtype)
            pieces.append(piece.unsqueeze(dim) if self.stacks else piece)
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


class Lookup(Cut):
    """`index_select`, `gather` or `index` on a real tensor. It goes by parts of the indices."""

    def _operand_dims(self, dim: int) -> Needs:
        name, indices = self.call.info.name, self.operands[1]
        if name == "index":
            return (None, dim) if dim < len(indices.size) else None
        if dim == self.call.named["dim"] % len(self.size):
            return None, dim if name == "gather" else 0
        is_beside = name == "gather" and self.operands[0].size[dim] == self.size[dim]
        return (dim, dim) if is_beside else None


class SortedRows(Step):
    """The rows that a mask selects. The host has to read the indices, as it has to for any mask."""

    def _set_up(self) -> None:
        self._cut_along(self.operands[0].cuttable if self.operands[0].allows(0) else ())

    def tile(self, box: Box, fetch: Fetch) -> Tensor:
        (rows, _), at = self.operands, fetch(self.operands[1], box[:1])
        listed, pieces, done = at.tolist(), [], 0
        # Measuring makes up equal indices, and has to see the most that real ones could take.
        end = rows.size[0] if listed[0] == listed[-1] else listed[-1] + 1
        while done < len(listed):
            span = range(listed[done], min(listed[done] + len(listed), end))
            until = bisect.bisect_left(listed, span.stop)
            pieces.append(
                fetch(rows, (span, *box[1:])).index_select(0, at[done:until] - span.start)
            )
            done = until
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


class Scatter(Reduction):
    """`scatter_add`, `index_add` and the like, of a deferred value into a real one."""

    def _set_up(self) -> None:
        self.dim = (self.call.named.get("dim") or 0) % len(self.size)
        is_by_index = self.call.info.name == "index_put"
        self.dims = frozenset(range(len(self.operands[1].size)) if is_by_index else [self.dim])
        """Those of the driver along which its tiles are cut."""

    @property
    def driver(self) -> Expression:
        return self.operands[2]

    def add_to(self, total: Tensor, box: Box, fetch: Fetch, is_first: bool) -> None:
        start, indices, values = self.operands
        if is_first and not isinstance(start, Zeros):
            total += fetch(start, all_of(start.size))
        name, tile = self.call.info.name, fetch(values, box).to(total.dtype)
        if name == "index_add":
            total.index_add_(self.dim, fetch(indices, (box[self.dim],)), tile)
        elif name == "index_put":
            total.index_put_((fetch(indices, box[: len(indices.size)]),), tile, accumulate=True)
        else:
            total.scatter_add_(self.dim, fetch(indices, box), tile)


def is_lookup(call: Call, operands: list[Expression]) -> bool:
    if len(operands) != 2 or not all(isinstance(each, Leaf) for each in operands):
        return False
    if call.info.name == "index":
        return _is_one_index(call.args[1])
    return call.info.name == "gather" or len(operands[1].size) == 1


def is_scatter(call: Call, operands: list[Expression]) -> bool:
    name, named = call.info.name, call.named
    if len(operands) != 3 or not isinstance(operands[2], Step) or not operands[0].size:
        return False
    start, indices, values = operands
    if not (isinstance(start, Leaf | Zeros) and isinstance(indices, Leaf) and indices.size):
        return False
    if name == "index_put":
        is_whole_rows = values.size == (*indices.size, *start.size[1:])
        return is_whole_rows and named["accumulate"] and _is_one_index(call.args[1])
    if name == "index_add":
        return bool(named["alpha"] == 1)
    is_sum = name == "scatter_add" or (named["reduce"] == "sum" and named["include_self"])
    return is_sum and indices.size == values.size


def _is_one_index(indices: Any) -> bool:
    return len(indices) == 1 and indices[0].layout.dtype in _INDEX_DTYPES

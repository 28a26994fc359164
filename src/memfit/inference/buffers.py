"""Giving results a place to be written to: their part of a concatenation, or a dead buffer.

The first saves holding the parts beside the whole, and the second saves an allocation:

    cat([a.relu(), b.relu()])    # each relu writes into its half of the result
    y = mm(x, w)                 # becomes mm(x, w, out=dead), if holding `dead` is within the peak
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from memfit.inference.aliasing import Groups
from memfit.inference.lifetimes import Array
from memfit.inference.program import Program, ProgramOp
from memfit.inference.segment import empty_as
from memfit.inference.variants import writing_form
from memfit.layout import Layout


@dataclass
class _Placing:
    """Writes one part of a concatenation. For all but the first, operand 0 is the result."""

    layout: Layout
    dim: int
    start: int
    write: Callable[..., Any]
    is_first: bool

    def __call__(self, *operands: Tensor) -> Tensor:
        if self.is_first:
            shape = list(operands[0].shape)
            shape[self.dim] = self.layout.size[self.dim]
            operands = empty_as(self.layout, shape), *operands
        whole, first, *_ = operands
        self.write(*operands[1:], out=whole.narrow(self.dim, self.start, first.shape[self.dim]))
        return whole


def _copy(part: Tensor, out: Tensor) -> None:
    out.copy_(part)


def concatenating_early(
    program: Program,
    ops: list[ProgramOp],
    kept: Collection[int],
    peak: Callable[[list[ProgramOp]], float],
) -> list[ProgramOp]:
    """Each part goes into the result as it is made, unless that raises the peak."""
    groups = Groups(ops, kept)
    cats = [op for op in ops if op.name == "cat" and _is_simple(program, op)]
    best = peak(ops) if cats else 0
    for cat in cats:
        if groups.written.isdisjoint(map(groups.of, cat.reads)):
            other = _placed(program, ops, kept, cat)
            if other and (found := peak(other)) <= best:
                ops, best = other, found
    return ops


def _is_simple(program: Program, cat: ProgramOp) -> bool:
    result, parts = program.layouts[cat.results[0]], [program.layouts[v] for v in cat.reads]
    if result is None or len(set(cat.reads)) < len(parts) or not result.nbytes:
        return False
    return all(p and p.dtype == result.dtype and len(p.size) == len(result.size) for p in parts)


def _placed(
    program: Program, ops: list[ProgramOp], kept: Collection[int], cat: ProgramOp
) -> list[ProgramOp] | None:
    end, layout = ops.index(cat), program.layouts[cat.results[0]]
    assert layout
    readers = Counter([*kept, *(value for op in ops for value in op.reads)])
    makers = {op.results[0]: i for i, op in enumerate(ops[:end]) if op.base is None or op.consumes}
    dim, start = cat.named["dim"] % len(layout.size), 0
    places = defaultdict(list)
    for value in cat.reads:
        is_early = readers[value] == 1 and value in makers
        places[makers[value] if is_early else end].append((value, start))
        start += program.shape(value)[dim]
    if set(places) == {end}:
        return None

    result: list[ProgramOp] = []
    whole: tuple[int, ...] = ()
    for index, op in enumerate(ops):
        write = index in places and index != end and writing_form(program, op, any_strides=True)
        if write and program.shape(op.reads[0]) != program.shape(op.results[0]):
            write = None
        if not write and index != end:
            result.append(op)
        for value, start in places.get(index, ()):
            is_last = (index, value) == (max(places), places[index][-1][0])
            made = cat.results[0] if is_last else program.add(layout)
            result.append(
                replace(
                    op if write else replace(cat, origin=-1),
                    call=_Placing(layout, dim, start, write or _copy, not whole),
                    reads=(*whole, *(op.reads if write else (value,))),
                    results=(made,),
                    base=0 if whole else None,
                    consumes=bool(whole),
                    note="concatenated",
                )
            )
            whole = (made,)
    return result


def reusing(
    program: Program, ops: list[ProgramOp], kept: Collection[int], levels: Array
) -> list[ProgramOp]:
    """An op writes into a dead buffer of its size, where holding that does not raise the peak."""
    groups, peak, levels = Groups(ops, kept), levels.max(initial=0), levels.copy()
    consumed = {groups.of(op.reads[op.base or 0]) for op in ops if op.consumes}
    spare: defaultdict[object, list[int]] = defaultdict(list)
    result = []
    for index, op in enumerate(ops):
        value = op.results[0]
        layout = program.layouts[value]
        kind = layout and (layout.nbytes, op.share, layout.dtype, layout.device)
        write = op.base is None and writing_form(program, op)
        dead = [each for each in spare[kind] if groups.last_read(each) < index] if write else []
        if write and dead:
            donor = max(dead, key=groups.last_read)
            idle, size = slice(groups.last_read(donor) + 1, index), program.nbytes(value) * op.share
            if levels[idle].max(initial=0) + size <= peak:
                levels[idle] += size
                spare[kind].remove(donor)
                changes: dict[str, Any] = {"reads": (*op.reads, donor), "base": len(op.reads)}
                op = replace(op, call=_into_last(write), consumes=True, note="reused", **changes)
        result.append(op)
        is_own = not op.may_alias and not op.returns_many and (op.base is None or op.consumes)
        if is_own and kind and groups.of(value) not in consumed and not groups.is_foreign(value):
            spare[kind].append(value)
    return result


def _into_last(write: Callable[..., Any]) -> Callable[..., Any]:
    def call(*operands: Tensor) -> Any:
        # Given no elements, the kernel picks the strides as usual, in the storage that is there.
        return write(*operands[:-1], out=operands[-1].resize_(0))

    return call

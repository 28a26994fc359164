"""Which values may share a storage, and so what an op may overwrite.

Overwriting an operand saves a tensor, but is right only if no alias of it is read later. So values
that may share a storage form a group, which is dead once all of them are:

    a = conv(x)
    b = a.view(-1)    # one group with `a`
    c = a.relu()      # makes a new tensor, since `b` is read later
    d = b.neg()       # runs in place
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch

from memfit.inference.program import Program, ProgramOp
from memfit.inference.variants import in_place_form


class Groups:
    """Sets of values that may share a storage. What an op consumes is dead, and shares nothing."""

    def __init__(self, ops: Sequence[ProgramOp], kept: Collection[int]) -> None:
        self._parents: dict[int, int] = {}
        for op in ops:
            for value in (*shared_reads(op), *op.results[1:]):
                self._parents[self.of(value)] = self.of(op.results[0])
        self._last = {self.of(v): i for i, op in enumerate(ops) for v in op.reads + op.results}
        self._last |= {self.of(value): len(ops) for value in kept}
        self._last |= {self.of(v): len(ops) for op in ops if op.keeps_operands for v in op.reads}
        made = {value for op in ops for value in op.results}
        self._foreign = {self.of(value) for op in ops for value in op.reads if value not in made}
        self.written = {self.of(op.reads[position]) for op in ops for position in op.writes}

    def of(self, value: int) -> int:
        while (parent := self._parents.get(value, value)) != value:
            self._parents[value] = self._parents.get(parent, parent)
            value = parent
        return value

    def last_read(self, value: int) -> int:
        return self._last.get(self.of(value), -1)

    def is_foreign(self, value: int) -> bool:
        """Whether it may lie in a storage that these ops were given."""
        return self.of(value) in self._foreign

    def dies_at(self, index: int, op: ProgramOp, position: int) -> bool:
        """Whether nothing reads an operand's storage later, nor this op in another way."""
        value = op.reads[position]
        others = (other for other in op.reads if other != value)
        return self.last_read(value) == index and self.of(value) not in map(self.of, others)


def shared_reads(op: ProgramOp) -> tuple[int, ...]:
    if op.consumes:
        return ()
    if op.base is not None:
        return (op.reads[op.base],) if op.writes or not op.may_alias else op.reads
    return op.reads if op.may_alias else ()


def settle_writes(program: Program) -> None:
    """Tell the model's in-place ops that merely reuse a dead tensor from those that others see."""
    optimistic = [
        replace(op, writes=(), consumes=True, may_alias=False, note="in place")
        if op.writes == (0,) and op.base == 0 and _is_whole(program, op.reads[0])
        else op
        for op in program.ops
    ]
    ops = None
    while ops != optimistic:  # each op that turns out to be seen joins two groups
        ops, groups = optimistic, Groups(optimistic, program.outputs)
        optimistic = [
            original
            if op.consumes and (not groups.dies_at(i, op, 0) or groups.is_foreign(op.reads[0]))
            else op
            for i, (op, original) in enumerate(zip(ops, program.ops, strict=True))
        ]
    program.ops = optimistic
    program.written_inputs = [v for v in range(program.inputs) if groups.of(v) in groups.written]


def overwriting(
    program: Program, ops: Sequence[ProgramOp], kept: Collection[int], inplace: bool
) -> Iterator[ProgramOp]:
    """Ops write over a dead operand where they can, and never over one that was given."""
    groups = Groups(ops, kept)
    for index, op in enumerate(ops):
        free = [
            position
            for position, value in enumerate(op.reads)
            if not groups.is_foreign(value) and groups.dies_at(index, op, position)
        ]
        if op.consumes and 0 not in free:
            copy = program.add(program.layouts[op.reads[0]])
            yield replace(_clone(op.reads[0], copy), modules=op.modules, share=op.share)
            yield replace(op, reads=(copy, *op.reads[1:]), note="")
        elif inplace and not op.consumes and (form := in_place_form(program, op, free)):
            yield replace(op, call=form[0], base=form[1], consumes=True, note="in place")
        else:
            yield op


def _clone(value: int, copy: int) -> ProgramOp:
    return ProgramOp("clone", torch.clone, (value,), (copy,))


def _is_whole(program: Program, value: int) -> bool:
    layout = program.layouts[value]
    return layout is not None and layout.is_dense

"""Following the batch through a program, to find where its samples stay apart.

Only there may ops run on a slice of it. Views move the batch about and merge it with other
dimensions, so each value gets an `Axis`. With a batch of 8:

    x                  (8, 5, 16)    Axis(0)
    .transpose(0, 1)   (5, 8, 16)    Axis(1)
    .reshape(40, 16)   (40, 16)      Axis(0, outer=5): interleaved, so no segment may end here
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import torch

from memfit.inference.fused import FusedCall
from memfit.inference.program import BoundOp, Cut, Operand, Program, ProgramOp
from memfit.ops import cuts, kinds


class Axis(NamedTuple):
    """The dimension holds `outer` runs of all samples, each sample's elements side by side."""

    dim: int
    outer: int = 1


def operand_dims(program: Program, op: ProgramOp, dim: int) -> cuts.Needs:
    """How the operands must be cut for a part of the results along `dim`, if they can be."""
    if op.writes or op.is_ordered or not program.has_layouts(op):
        return None
    shapes, result = list(map(program.shape, op.reads)), program.shape(op.results[0])
    if isinstance(op.call, FusedCall):
        return op.call.batch_dims(list(map(len, shapes))) if dim == 0 else None
    return cuts.operand_dims(op.info, op.named, shapes, result, dim) if op.info else None


def follow_batch(program: Program, frozen: Collection[int]) -> set[int]:
    """Give the ops their cuts. Returns the values that no plain slice can be taken of.

    `frozen` values are never cut, because their storage or their strides matter.
    """
    axes: dict[int, Axis] = {}
    from_inputs = set(range(program.weights, program.inputs))
    for index, op in enumerate(program.ops):
        if program.batch < 2 or from_inputs.isdisjoint(op.reads):
            continue
        if op.name not in kinds.NEW:
            from_inputs.update(op.results)
        if op.name in kinds.RESHAPES_AS and program.layouts[op.results[0]]:
            call = BoundOp(
                torch.ops.aten.reshape.default, (Operand(0), program.shape(op.results[0])), {}
            )
            op = replace(op, name="reshape", call=call, reads=op.reads[:1])
        found = _cut_of(program, op, axes) if op.results else None
        if found and not any(value in frozen for value in op.results):
            axes |= dict.fromkeys(op.results, found[0])
            program.ops[index] = replace(op, cuts={**op.cuts, "batch": found[1]})
    return {value for value, axis in axes.items() if axis.outer > 1}


def _cut_of(program: Program, op: ProgramOp, axes: dict[int, Axis]) -> tuple[Axis, Cut] | None:
    if not program.has_layouts(op):
        return None
    result, batch = program.shape(op.results[0]), program.batch
    known = [axes.get(value) for value in op.reads]
    if op.name in kinds.EXPORTED_RESHAPES and len(op.reads) == 1 and "dtype" not in op.named:
        shape = program.shape(op.reads[0])
        source = known[0] or (Axis(0) if shape[:1] == (batch,) else None)
        axis = source and _after_reshape(
            math.prod(shape[: source.dim]) * source.outer, result, batch
        )
        return (axis, Cut(axis.dim, (source.dim,))) if source and axis else None

    candidates = []
    for dim, size in enumerate(result):
        needs = operand_dims(program, op, dim) if size and size % batch == 0 else None
        if needs is None or all(need is None for need in needs):
            continue
        pairs = [(need, axis) for need, axis in zip(needs, known, strict=True) if need is not None]
        agreeing = [axis for need, axis in pairs if axis and axis.dim == need]
        outer = agreeing[0].outer if agreeing else 1
        if all((axis.outer if axis else 1) == outer for _, axis in pairs) and (
            agreeing or size == batch
        ):
            candidates.append((-len(agreeing), Axis(dim, outer), Cut(dim, needs)))
    return min(candidates, key=lambda each: each[:2])[1:] if candidates else None


def _after_reshape(runs: int, shape: tuple[int, ...], batch: int) -> Axis | None:
    """`runs` is how often the samples go by, in the order of the elements."""
    for dim, size in enumerate(shape if 0 not in shape else ()):
        outer, rest = divmod(runs, math.prod(shape[:dim]))
        if outer and not rest and size % (outer * batch) == 0:
            return Axis(dim, outer)
    return None


def for_a_slice(program: Program, op: ProgramOp) -> ProgramOp:
    """The op with the batch's size taken out of its arguments."""
    dim, shape = op.cuts["batch"].dim, program.shape(op.results[0])
    sizes = [-1 if each == dim else size for each, size in enumerate(shape)]
    if op.name in kinds.EXPORTED_RESHAPES:
        return replace(op, call=BoundOp(torch.ops.aten.reshape.default, (Operand(0), sizes), {}))
    if op.name == "expand":
        return replace(op, call=BoundOp(torch.ops.aten.expand.default, (Operand(0), sizes), {}))
    return op

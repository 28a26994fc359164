"""Following an image's rows through a program, and the halo that bands of them need.

One large image has no batch to slice, so it is cut into bands. A band runs the ops unchanged, as a
smaller image would. Padding then invalidates a margin of rows at each edge that is not the image's
own, so a band takes a *halo* of more rows, and their results are thrown away. After two padded 3x3
convolutions, the band that delivers rows 32 to 63 has read rows 30 to 65.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from memfit.inference.program import BoundOp, Cut, Program, ProgramOp
from memfit.inference.segment import Band
from memfit.inference.slices import operand_dims
from memfit.ops.neighbors import ROWS, ReceptiveField, receptive_field


def field_of(program: Program, op: ProgramOp) -> ReceptiveField | None:
    if not op.named or not op.reads or not op.results or not program.has_layouts(op):
        return None
    shapes = list(map(program.shape, op.reads))
    return receptive_field(op.name, op.named, shapes, program.shape(op.results[0]))


def follow_rows(program: Program, frozen: Collection[int]) -> dict[int, Fraction]:
    """Give the ops their cuts. Returns for each value how many rows it has to one of the image."""
    dims: dict[int, int] = {}
    rates: dict[int, Fraction] = {}
    image_rows = 0
    for index, op in enumerate(program.ops):
        if not op.results or any(value in frozen for value in op.results):
            continue
        field = field_of(program, op)
        cut = (
            Cut(ROWS, (ROWS, *[None] * (len(op.reads) - 1)))
            if field
            else _cut_of(program, op, dims)
        )
        if cut is None or cut.dim is None:
            continue
        cut_reads = [
            (v, need) for v, need in zip(op.reads, cut.needs, strict=True) if need is not None
        ]
        rows = program.shape(cut_reads[0][0])[cut_reads[0][1]]
        image_rows = image_rows or rows
        known = {rates[value] for value, _ in cut_reads if value in rates}
        if len(known) > 1:
            continue
        rate = known.pop() if known else Fraction(rows, image_rows)
        rates |= {value: rate for value, _ in cut_reads}
        rates |= dict.fromkeys(op.results, rate * field.scale / field.stride if field else rate)
        dims |= dict.fromkeys(op.results, cut.dim)
        program.ops[index] = replace(op, cuts={**op.cuts, "rows": cut})
    return rates


def _cut_of(program: Program, op: ProgramOp, dims: dict[int, int]) -> Cut | None:
    if op.name in ("expand", "expand_as", "slice") and op.named.get("dim", ROWS) == ROWS:
        return None  # its arguments may hold the number of rows
    shape = program.shape(op.results[0])
    for dim in range(1, len(shape)):
        needs = operand_dims(program, op, dim) if shape[dim] > 1 else None
        pairs = zip(op.reads, needs or (), strict=False)
        if needs and any(need is not None and dims.get(value) == need for value, need in pairs):
            return Cut(dim, needs)
    return None


def for_a_band(program: Program, op: ProgramOp) -> ProgramOp:
    """The op with the image's size taken out of its arguments."""
    if "scale_factors" not in op.named or not isinstance(op.call, BoundOp):
        return op
    pairs = zip(program.shape(op.results[0]), program.shape(op.reads[0]), strict=True)
    scales = [new / old for new, old in pairs][ROWS:]
    named = op.named | {"output_size": None, "scale_factors": scales}
    return replace(op, call=BoundOp(op.call.function, named.values(), {}))


class Halo(NamedTuple):
    """For one segment, in units that are a whole number of rows of each of its tensors."""

    unit: Fraction
    """In rows of the image."""
    units: int
    above: int
    below: int

    def bands(self, count: int) -> Iterator[Band]:
        bounds = [band * self.units // count for band in range(count + 1)]
        for start, end in itertools.pairwise(bounds):
            above, below = max(start - self.above, 0), max(self.units - end - self.below, 0)
            yield Band(above, below, start, end if end < self.units else None)

    def share(self, count: int) -> float:
        """That of the largest band."""
        most = -(-self.units // count) + min(self.above + self.below, (count - 1) * max(self[2:]))
        return min(most / self.units, 1.0)


class Margins:
    """Grows a segment op by op."""

    def __init__(
        self, program: Program, rates: dict[int, Fraction], fields: dict[int, ReceptiveField | None]
    ) -> None:
        """`fields` goes by an op's first result."""
        self._program, self._rates, self._fields = program, rates, fields
        self._invalid: dict[int, tuple[int, int]] = {}
        self._rows: dict[int, int] = {}
        self._extents: dict[Fraction, int] = {}
        """By rate, the fewest rows that a tensor has."""

    def add(self, op: ProgramOp) -> None:
        cut = op.cuts.get("rows")
        if cut is None or cut.dim is None:
            return
        pairs = [(v, need) for v, need in zip(op.reads, cut.needs, strict=True) if need is not None]
        for value, dim in (*pairs, *((value, cut.dim) for value in op.results)):
            rows = self._rows[value] = self._program.shape(value)[dim]
            rate = self._rates[value]
            self._extents[rate] = min(self._extents.get(rate, rows), rows)
        top, bottom = map(max, zip(*(self._invalid.get(v, (0, 0)) for v, _ in pairs), strict=True))
        if field := self._fields[op.results[0]]:
            top, bottom = field.margins(
                top, bottom, *(self._rows[v[0]] for v in (op.reads, op.results))
            )
        self._invalid |= dict.fromkeys(op.results, (top, bottom))

    def halo(self, outputs: Sequence[int]) -> Halo | None:
        cut = [value for value in outputs if value in self._invalid]
        if not cut:
            return None
        rates = list(self._extents)
        unit = Fraction(
            math.lcm(*(r.denominator for r in rates)), math.gcd(*(r.numerator for r in rates))
        )
        units = min(int(rows / (rate * unit)) for rate, rows in self._extents.items())
        above, below = (
            max(
                math.ceil(self._invalid[value][side] / (self._rates[value] * unit)) for value in cut
            )
            for side in (0, 1)
        )
        return Halo(unit, units, above, below) if units > 1 else None

"""The loop over tiles that turns expressions into real tensors.

Several results are made in one loop, so that they share the tiles of what they have in common:

    for each tile of the logits' gradient g:
        grad_hidden[rows] = g @ head
        grad_head += g.T @ hidden[rows]

A tile is let go of as soon as all steps that read it have done so.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from memfit.device import backend_of
from memfit.layout import Layout, dense
from memfit.ops.cuts import named_dims
from memfit.ops.kinds import MATRIX_PRODUCTS
from memfit.tiling.boxes import ALIGNMENT, Box, overlap, part_of, shape_of, tiles_of
from memfit.tiling.cross_entropy import (
    cross_entropy_backward,
    is_cross_entropy_backward,
    needless_casts,
)
from memfit.tiling.expressions import (
    Expression,
    Fetch,
    Leaf,
    Product,
    Reduction,
    Slice,
    Step,
    Sum,
    walk,
)
from memfit.tiling.grids import Grid, steps_with_grids
from memfit.tiling.indexing import Scatter

TILE_BYTES, FEWEST_TILES = 2**20, 32
"""At scale 1, a tile has this size or this part of the whole, but `ALIGNMENT` rows or more."""
QUEUED_TILE_BYTES, FEWEST_QUEUED_TILES = 2**25, 16
"""The same on an accelerator, where each of a smaller tile's kernels takes less than its launch."""
FEW_SUMS = 16
LARGE_TILE = 2**23
"""Where `ALIGNMENT` rows take more, a product's tile has half as many. Its bits change anyway."""


def tile_bytes(layout: Layout) -> int:
    """At a scale of 1."""
    if backend_of(layout.device).is_asynchronous:
        usual = min(QUEUED_TILE_BYTES, layout.nbytes // FEWEST_QUEUED_TILES)
    else:
        usual = min(TILE_BYTES, layout.nbytes // FEWEST_TILES)
    return max(_aligned_rows_bytes(layout), usual)


def _aligned_rows_bytes(layout: Layout) -> int:
    rows = [(step, size) for step, size in zip(layout.stride, layout.size, strict=True) if step]
    width = min((row for row in rows if row[1] > 1), default=(1, 1))[1]
    return ALIGNMENT * width * layout.dtype.itemsize


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """That in which tiles are added up."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


class Sweep:
    """It holds no tensor, and may run any number of times."""

    def __init__(self, roots: Sequence[Step], scale: float) -> None:
        self.roots, self.expressions = roots, walk(*roots)
        self.steps = [each for each in self.expressions if isinstance(each, Step)]
        drivers = [root.driver if isinstance(root, Reduction) else root for root in roots]
        inner = [each for root in roots for each in root.operands if isinstance(each, Step)]
        computed = [each for each in walk(*inner, *drivers) if isinstance(each, Step)]
        self.widest = max(computed, key=lambda step: step.layout.nbytes).layout
        is_inexact = any(step.call.info.name in MATRIX_PRODUCTS for step in self.steps)
        shares = {step: _share_of_cells(step, scale) for step in steps_with_grids(roots)}
        self.grids = {step: Grid(step, share) for step, share in shares.items()}
        # Where the tiles are cells, nothing has to be put together.
        self._read = _share_that_is_read(self.expressions, self.widest)
        self.share = min([_share(self.widest, scale, is_inexact), *shares.values()]) / self._read
        self.share = min(self.share, 1.0)
        self.boxes = [
            tiles_of(driver.layout, _dims_to_cut(root, driver), self.share)
            for root, driver in zip(roots, drivers, strict=True)
        ]
        self.rounds = max(map(len, self.boxes))
        self._readers = Counter(each for step in self.steps for each in step.operands)
        self._readers.update(roots)
        fusible = self.steps if is_inexact else ()
        self._fused = {s for s in fusible if is_cross_entropy_backward(s, self._readers)}
        self._fused = {s for s in self._fused if self.grids.keys().isdisjoint([s, *s.operands])}
        casts = (
            needless_casts(s, self.steps, self._readers) for s in self._fused if not self.grids
        )
        self._skipped = {cast for pair in casts for cast in pair}

    @property
    def tile_bytes(self) -> int:
        return int(self.share * self._read * self.widest.nbytes)

    def run(self, tensors: Mapping[Leaf, Tensor], into: Tensor | None = None) -> list[Tensor]:
        """`into` takes the one result. It may be a leaf that each tile reads only in its place."""
        results = [allocate(root) for root in self.roots] if into is None else [into]
        self.run_rounds(range(self.rounds), tensors, dict.fromkeys(range(self.rounds), results))
        return [finished(root, result) for root, result in zip(self.roots, results, strict=True)]

    def run_rounds(
        self,
        rounds: Iterable[int],
        tensors: Mapping[Leaf, Tensor],
        results: Mapping[int, Sequence[Tensor]],
    ) -> None:
        """`results` has the tensors into which each round writes."""
        tiles = _Tiles(tensors, self._readers, self._fused, self._skipped, self.grids)
        for index in rounds:
            self._run_round(index, tiles.fetch, results[index])
            tiles.end_round()

    def _run_round(self, index: int, fetch: Fetch, results: Sequence[Tensor]) -> None:
        for root, boxes, result in zip(self.roots, self.boxes, results, strict=True):
            if index >= len(boxes):
                continue
            if isinstance(root, Product):
                _add_product(root, boxes[index], fetch, result)
            elif isinstance(root, Sum):
                _add_sum(root, boxes[index], fetch, result)
            elif isinstance(root, Scatter):
                root.add_to(result, boxes[index], fetch, is_first=not index)
            else:
                part_of(result, boxes[index]).copy_(fetch(root, boxes[index]))


class _Tiles:
    """One that is asked for more often in a round than expected is made again."""

    def __init__(
        self,
        tensors: Mapping[Leaf, Tensor],
        readers: Mapping[Expression, int],
        fused: Collection[Step],
        skipped: Collection[Step],
        grids: Mapping[Step, Grid],
    ) -> None:
        self._skipped = skipped
        self._tensors, self._readers, self._fused, self._grids = tensors, readers, fused, grids
        self._waiting: dict[tuple[Expression, Box], tuple[Tensor, int]] = {}
        self._last_cells: dict[Step, tuple[Box, Tensor]] = {}
        """Of each step, a cell of which the next tile will need the rest."""

    def end_round(self) -> None:
        self._waiting.clear()

    def fetch(self, expression: Expression, box: Box) -> Tensor:
        if isinstance(expression, Leaf):
            tensor = self._tensors[expression]
            return tensor if box == expression.whole else part_of(tensor, box)
        assert isinstance(expression, Step)
        cuttable, whole = expression.cuttable, expression.whole
        made = tuple([part if dim in cuttable else whole[dim] for dim, part in enumerate(box)])
        key = expression, made
        if key in self._waiting:
            tile, readers = self._waiting.pop(key)
        elif expression in self._fused:
            tile = cross_entropy_backward(expression, made, self.fetch)
            readers = self._readers[expression]
        elif expression in self._skipped:
            tile, readers = self.fetch(expression.operands[0], made), self._readers[expression]
            tile = tile.to(torch.bfloat16)  # the zeros around a slice's gradient are not yet
        elif expression in self._grids:
            tile, readers = self._from_cells(expression, made), self._readers[expression]
        else:
            tile, readers = expression.tile(made, self.fetch), self._readers[expression]
        if readers > 1:
            self._waiting[key] = tile, readers - 1
        return tile if made == box else part_of(tile, box, within=made)

    def _from_cells(self, step: Step, box: Box) -> Tensor:
        cells = self._grids[step].cells_under(box)
        if cells == [box]:
            return step.tile(box, self.fetch)
        tile = torch.empty(shape_of(box), dtype=step.layout.dtype, device=step.layout.device)
        for cell in cells:
            if self._last_cells.get(step, [None])[0] != cell:
                self._last_cells.pop(step, None)
                self._last_cells[step] = cell, step.tile(cell, self.fetch)
            shared = overlap(box, cell)
            part_of(tile, shared, box).copy_(part_of(self._last_cells[step][1], shared, cell))
        return tile


def _share(layout: Layout, scale: float, is_inexact: bool) -> float:
    """The part of such a tensor that one tile is."""
    tile = tile_bytes(layout)
    if is_inexact and tile == _aligned_rows_bytes(layout) > LARGE_TILE:
        tile //= 2
    return min(scale * tile / layout.nbytes, 1.0)


def _share_that_is_read(expressions: Sequence[Expression], widest: Layout) -> float:
    """Of the widest value. A loss of one sequence need not cut that into as many tiles as all."""
    shares: dict[Expression, float] = {}
    for expression in reversed(expressions):
        share = min(shares.setdefault(expression, 1.0), 1.0)
        if isinstance(expression, Slice) and expression.dim in expression.operands[0].cuttable:
            share *= expression.numel / expression.operands[0].numel
        for operand in expression.operands:
            shares[operand] = max(shares.get(operand, 0.0), share)
    read = (each.layout.nbytes * shares[each] for each in expressions if isinstance(each, Step))
    return min(max(read) / widest.nbytes, 1.0)


def _share_of_cells(step: Step, scale: float) -> float:
    """The same in any dtype, so that a value and its cast have the same cells."""
    return _share(step.layout._replace(dtype=torch.float32), scale, is_inexact=True)


def allocate(root: Step) -> Tensor:
    size, stride, dtype, device = dense(root.layout)[:4]
    if isinstance(root, Sum) and dtype.is_floating_point and root.numel <= FEW_SUMS:
        # torch adds in pairs, and loses less than one addition for each tile would.
        widest = backend_of(device).widest_float
        return torch.empty_strided(size, stride, dtype=widest, device=device).zero_()
    if isinstance(root, Reduction):
        return torch.empty_strided(size, stride, dtype=sum_dtype(dtype), device=device).zero_()
    return torch.empty_strided(size, stride, dtype=dtype, device=device)


def finished(root: Step, result: Tensor) -> Tensor:
    if root.call.info.name == "mean" and isinstance(root, Sum):
        result /= root.driver.numel // root.numel
    return result.to(root.layout.dtype)


def _dims_to_cut(root: Step, driver: Expression) -> frozenset[int]:
    if isinstance(root, Scatter):
        return driver.cuttable & root.dims
    if isinstance(root, Product) and all(isinstance(each, Step) for each in root.operands):
        own = len(driver.size) - (2 if driver is root.operands[0] else 1)
        return driver.cuttable - {own}  # the other would be computed again for each such cut
    return driver.cuttable


def _add_product(root: Product, box: Box, fetch: Fetch, total: Tensor) -> None:
    left, right = root.operands
    if root.driver is left:
        (*batch, rows, inner), columns = box, range(root.size[-1])
    else:
        (*batch, inner, columns), rows = box, range(root.size[-2])
    factors = fetch(left, (*batch, rows, inner)), fetch(right, (*batch, inner, columns))
    part = part_of(total, (*batch, rows, columns))
    dtype = factors[0].dtype
    if dtype == total.dtype or backend_of(total.device).is_host:
        (part.baddbmm_ if batch else part.addmm_)(*(each.to(total.dtype) for each in factors))
    elif not batch and _adds_products_in_float32(dtype, total.device):
        torch.addmm(part, *factors, out_dtype=total.dtype, out=part)
    else:  # on an accelerator a product of float32 factors takes many times as long
        part += torch.matmul(*factors)


@functools.cache
def _adds_products_in_float32(dtype: torch.dtype, device: torch.device) -> bool:
    """cuBLAS can, from some hardware on. That spares a temporary as large as the weight."""
    ones, total = (torch.ones(16, 16, dtype=each, device=device) for each in (dtype, torch.float32))
    try:
        torch.addmm(total, ones, ones, out_dtype=total.dtype, out=total)
    except RuntimeError:
        return False
    return bool((total == 17).all())


def _add_sum(root: Sum, box: Box, fetch: Fetch, total: Tensor) -> None:
    dims = named_dims(root.call.named.get("dim"), len(box))
    size = [1 if dim in dims else length for dim, length in enumerate(root.driver.size)]
    place = tuple(range(1) if dim in dims else part for dim, part in enumerate(box))
    tile = fetch(root.driver, box).to(root.layout.dtype)
    part_of(total.view(size), place).add_(tile.sum(dims, keepdim=True, dtype=sum_dtype(tile.dtype)))

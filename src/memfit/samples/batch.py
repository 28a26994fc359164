"""The samples that are worked on, how many at a time, and picking their rows out of a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from memfit.budgets import AUTO_SHARE, Budget
from memfit.device import HOST, available_bytes, backend_of
from memfit.ownership.owners import NOBODY, varying

Pick = slice | list[int]
"""Places among the samples that are worked on."""
CACHE_BYTES, DEVICE_BYTES = 2**22, 2**28
"""A slice's temporaries. A CPU is quickest within its caches, an accelerator with few kernels."""


class Batch:
    def __init__(
        self, size: int, chosen: list[int] | None, budget: Budget | None, method: str, whole: int
    ) -> None:
        """`whole` is the bytes of one sample's gradients."""
        self.size, self.method, self._chosen = size, method, chosen
        self.count = size if chosen is None else len(chosen)
        self._budget = max(int(budget * whole * size), 1) if isinstance(budget, float) else budget
        self.needed = 0
        """If some work has not fitted the budget, the least one that all of it would fit."""

    def numbers(self, pick: Pick) -> Pick:
        """In the batch."""
        if self._chosen is None:
            return pick
        return self._chosen[pick] if isinstance(pick, slice) else [self._chosen[i] for i in pick]

    def listed(self, pick: Pick) -> Sequence[int]:
        numbers = self.numbers(pick)
        return range(self.size)[numbers] if isinstance(numbers, slice) else numbers

    def fits(self, nbytes: int) -> bool:
        if isinstance(self._budget, int):
            return nbytes <= self._budget
        return self._budget != "min"

    def slices(
        self, bytes_each: int, device: torch.device, places: list[int] | None = None
    ) -> Iterator[tuple[slice, Pick]]:
        """Where in the results each goes, and its samples. None, once the budget is broken."""
        if isinstance(self._budget, int) and bytes_each > self._budget:
            self.needed = max(self.needed, bytes_each)
        step = max(self._room(device) // max(bytes_each, 1), 1)
        count = self.count if places is None else len(places)
        for start in range(0, 0 if self.needed else count, step):
            part = slice(start, min(start + step, count))
            yield part, part if places is None else places[part]

    def _room(self, device: torch.device) -> int:
        is_cache_bound = backend_of(device).is_cache_bound
        usual = CACHE_BYTES if is_cache_bound else DEVICE_BYTES
        if self._budget == "auto":
            self._budget = int(AUTO_SHARE * available_bytes(device))
        if isinstance(self._budget, int):
            return min(self._budget, usual) if is_cache_bound else self._budget
        return 0 if self._budget == "min" else usual


class Rows:
    """Groups a tensor's rows by sample. They are its elements along where the owners change."""

    def __init__(self, owners: Tensor, batch: Batch, dims: list[int] | None = None) -> None:
        self.dims, self._batch = varying(owners) if dims is None else dims, batch
        flat, size = owners.flatten().long(), batch.size
        self._table: Tensor | None = None
        self._run = max(int((flat != flat[0]).int().argmax()), 1)
        self.each = len(flat) // size
        """How many a sample has, or the most that one has."""
        regular = torch.arange(len(flat), device=HOST) // self._run % size
        if len(flat) % (self._run * size) or not torch.equal(flat, regular):
            counts = (flat + 1).bincount(minlength=size + 1)
            self.each = max(int(counts[1:].max()), 1)
            slots = torch.arange(self.each, device=HOST)
            ranks = (counts.cumsum(0)[:-1, None] + slots).clamp_max(len(flat) - 1)
            self._table = flat.argsort(stable=True)[ranks].where(slots < counts[1:, None], NOBODY)

    def take(self, tensor: Tensor, pick: Pick, dims: list[int] | None = None) -> Tensor:
        """Samples, their rows padded with zeros, and then the other dimensions."""
        dims, numbers = self.dims if dims is None else dims, self._batch.numbers(pick)
        rows = tensor.movedim(dims, list(range(len(dims))))
        if self._table is None and len(dims) == 1:
            blocks: Tensor = rows.unflatten(0, (-1, self._batch.size, self._run)).transpose(0, 1)
            return blocks[numbers].flatten(1, 2)
        table = self._full_table()[numbers].to(tensor.device)
        taken = rows[torch.unravel_index(table.clamp_min(0), rows.shape[: len(dims)])]
        return taken.masked_fill_((table < 0).view(*table.shape, *[1] * (taken.dim() - 2)), 0)

    def bytes_each(self, tensor: Tensor, dims: list[int] | None = None) -> int:
        """Of one sample's rows, in float32 at least."""
        count = math.prod(tensor.shape[dim] for dim in (self.dims if dims is None else dims))
        return tensor.numel() // count * self.each * max(tensor.itemsize, 4)

    def _full_table(self) -> Tensor:
        if self._table is not None:
            return self._table
        rows = torch.arange(self.each * self._batch.size, device=HOST)
        return rows.view(-1, self._batch.size, self._run).transpose(0, 1).flatten(1)

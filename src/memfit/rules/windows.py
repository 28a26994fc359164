"""Max-pool indices as positions in their windows: one or two bytes in place of eight.

torch saves an index into the input's plane, although a window has only a few places. In a plane
that is 8 wide, the 2x2 window at index 18 covers 18, 19, 26 and 27, so 26 is stored as 2.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.device import backend_of
from memfit.layout import Layout
from memfit.rules import bits
from memfit.rules.codec import Codec, chunk_length

_STRAY = "memfit: a max-pool index lies outside its window. Leave max_pool out of `rules`."


@dataclass(frozen=True)
class WindowPositions(Codec):
    exact = True
    layout: Layout
    """That of the indices."""
    plane: tuple[int, ...]
    """The input's size along each pooled dimension."""
    starts: tuple[Sequence[int], ...]
    """Along each, where the windows begin."""
    taps: tuple[range, ...]
    """Along each, how far from its beginning a window's elements lie."""

    @property
    def window(self) -> int:
        return math.prod(map(len, self.taps))

    @property
    def _dtype(self) -> torch.dtype:
        return torch.uint8 if self.window < 256 else torch.int16

    def code_bytes(self, nbytes: int) -> int:
        return nbytes // 8 * self._dtype.itemsize

    def encode(self, storage: UntypedStorage) -> Tensor | None:
        indices = self.layout.view(storage)
        origins, offsets = self._flat(self.starts), self._flat(self.taps).flatten()
        # Offsets are looked up one place on. All that no window has gives `window`.
        reach = 1 + sum(taps[-1] * step for taps, step in zip(self.taps, self._steps, strict=True))
        table = indices.new_full((reach + 2,), self.window, dtype=self._dtype)
        table[offsets + 1] = torch.arange(self.window, dtype=self._dtype, device=table.device)
        origins = origins - 1
        code = indices.new_empty(indices.shape, dtype=self._dtype)
        is_asynchronous = backend_of(self.layout.device).is_asynchronous
        for chunk, positions in self._chunks(indices, code):
            places = (chunk - origins).clamp_(0, reach + 1)
            positions.copy_(table.take(places))
            if is_asynchronous:
                # Looking would mean waiting for the device. The one index outside its window that
                # kernels are known to give is 0, for a window of -inf, and that decodes.
                _torch.assert_on_device(((positions < self.window) | (chunk == 0)).all(), _STRAY)
        if not is_asynchronous and code.amax() == self.window:
            return None
        return code.view(-1).view(torch.uint8)

    def decode(self, code: Tensor, nbytes: int) -> UntypedStorage:
        storage = UntypedStorage(nbytes, device=code.device)
        indices = self.layout.view(storage)
        origins, offsets = self._flat(self.starts), self._flat(self.taps).flatten()
        offsets = torch.nn.functional.pad(offsets, (0, 1), value=-(2**30))
        for chunk, positions in self._chunks(indices, code.view(self._dtype).view(indices.shape)):
            chunk.copy_(positions)
            torch.add(offsets.take(chunk), origins, out=chunk).clamp_(min=0)
        return storage

    @property
    def _steps(self) -> list[int]:
        return [math.prod(self.plane[dim + 1 :]) for dim in range(len(self.plane))]

    def _flat(self, coordinates: tuple[Sequence[int], ...]) -> Tensor:
        """The index in the input's plane of every combination of these coordinates."""
        total = torch.zeros((), dtype=torch.int64, device=self.layout.device)
        for along, step in zip(coordinates, self._steps, strict=True):
            places = bits.constant(tuple(along), torch.int64, total.device)
            total = total[..., None] + places * step
        return total

    def _chunks(self, indices: Tensor, code: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        length = chunk_length(indices.numel(), indices.device)
        rows = length // indices[0].numel()
        if rows or indices.dim() == len(self.plane) + 1:
            yield from zip(indices.split(max(rows, 1)), code.split(max(rows, 1)), strict=True)
            return
        planes = max(length // indices[0, 0].numel(), 1)
        for sample, positions in zip(indices, code, strict=True):
            yield from zip(sample.split(planes), positions.split(planes), strict=True)

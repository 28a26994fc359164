"""Codecs of one bit an element: for the ReLU family, and for dropout."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf, nan
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.device import HOST, backend_of
from memfit.layout import flat
from memfit.rules import bits
from memfit.rules.codec import Codec


@dataclass(frozen=True)
class Gate(Codec):
    """Whether each element lies within limits: all that such a backward asks."""

    exact = False
    dtype: torch.dtype
    limits: bits.Limits

    def _pair(self, device: torch.device) -> Tensor:
        """An element that shuts the gate and one that opens it."""
        low, high = self.limits.low, self.limits.high
        inside = abs(low) * 2 + 1 if high is None else (low + high) / 2
        return bits.constant((low, inside), self.dtype, device)

    @property
    def is_sound(self) -> bool:
        """False where rounding could put an element on another side than the kernel does."""
        limits = self.limits.low, self.limits.high or 0.0
        rounded = tuple(bits.constant(limits, self.dtype, HOST).tolist())
        representable = self.dtype.itemsize > 2 or rounded == limits
        return representable and self.limits(self._pair(HOST)).tolist() == [False, True]

    def suits_kernels_of(self, device: torch.device) -> bool:
        """Which side a kernel takes at the limits and at NaN is up to its backend, so try it."""
        if backend_of(device).is_host:
            return True
        low, high = self.limits.low, self.limits.high
        with _torch.without_dispatch_modes(), _torch.without_torch_function(), torch.no_grad():
            edges = bits.constant((low, high or 0.0, -0.0, inf, -inf), self.dtype, HOST)
            sides = [edges.nextafter(torch.full_like(edges, end)) for end in (inf, -inf)]
            nans = torch.full_like(edges, nan)
            # Long enough for a vector loop, and with NaN in the remainder too.
            data = torch.cat([edges, *sides, nans] * 7).to(device)
            code = self.encode(data.untyped_storage())
            assert code is not None
            decoded = flat(self.decode(code, data.nbytes), self.dtype)
            return torch.equal(self._backward(data), self._backward(decoded))

    def _backward(self, saved: Tensor) -> Any:
        aten, gradient, limits = torch.ops.aten, torch.ones_like(saved), self.limits
        if limits.high is not None:
            return aten.hardtanh_backward(gradient, saved, limits.low, limits.high)
        if limits.nan_passes:
            return aten.threshold_backward(gradient, saved, limits.low)
        return aten.leaky_relu_backward(gradient, saved, 0.5, False)

    def code_bytes(self, nbytes: int) -> int:
        return bits.packed_bytes(nbytes, self.dtype)

    def encode(self, storage: UntypedStorage) -> Tensor | None:
        data = flat(storage, self.dtype)
        is_uneven = self.limits.high is not None and backend_of(data.device).gates_nan_unevenly
        if is_uneven and data.amax().isnan():
            return None
        code = data.new_empty(self.code_bytes(storage.nbytes()), dtype=torch.uint8)
        bits.pack(data, self.limits, code)
        return code

    def decode(self, code: Tensor, nbytes: int) -> UntypedStorage:
        return bits.unpacked(code, self._pair(code.device), nbytes)


_HEADER = 16


@dataclass(frozen=True)
class DropoutMask(Codec):
    """For a tensor of zeros and one positive value. The code starts with those two."""

    exact = True
    dtype: torch.dtype

    def code_bytes(self, nbytes: int) -> int:
        return _HEADER + bits.packed_bytes(nbytes, self.dtype)

    def encode(self, storage: UntypedStorage) -> Tensor:
        data = flat(storage, self.dtype)
        code = data.new_zeros(self.code_bytes(storage.nbytes()), dtype=torch.uint8)
        # The first few elements nearly always tell, but looking would mean waiting for a device.
        positive, may_look = data[:256].amax(), not backend_of(data.device).is_asynchronous
        code[:_HEADER].view(self.dtype)[1] = positive if may_look and positive else data.amax()
        bits.pack(data, bits.Limits(0.0, nan_passes=False), code[_HEADER:])
        return code

    def decode(self, code: Tensor, nbytes: int) -> UntypedStorage:
        return bits.unpacked(code[_HEADER:], code[:_HEADER].view(self.dtype)[:2], nbytes)

"""A few numbers from the forward pass, by which backward checks what it has rebuilt.

An inverse in floating point drifts, a user's inverse may be wrong, and a branch may read something
that has changed. No gradient is computed from a rebuilt tensor before two things agree:

    a `Sketch` of each activation    an error in any element shows, relative to that element
    the `Digest` of each step        of all that it saves and returns, since a branch may magnify
                                     an error, or hide it behind a last layer of zeros

Taking them makes the host wait for no accelerator. Comparing them does.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from memfit import _torch
from memfit.device import backend_of

LARGE_ERROR = 1e-3
"""More than kernels that add in no fixed order account for."""
SAMPLED_ELEMENTS = 32
DIGESTED_DTYPES = frozenset({torch.float64, torch.float32, torch.float16, torch.bfloat16})
COLUMNS = 61
"""A prime, so that rows or channels which trade places land in other columns."""
PIECES, SMALLEST_PIECE = 8, 2**15
"""A sketch is taken in pieces, since it comes at the backward pass's peak."""


def repeats_on(device: torch.device) -> bool:
    """Whether a replay can be held to the same bits. Many GPU kernels add in no fixed order."""
    return backend_of(device).is_host


def has_same_values(one: Tensor, other: Tensor) -> bool:
    """NaN counts as equal to itself."""
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    with _torch.without_dispatch_modes(), _torch.without_torch_function(), torch.no_grad():
        return torch.equal(one, other) or torch.allclose(one, other, 0, 0, equal_nan=True)


class Sketch:
    """Column sums of a tensor, which is read as rows of `COLUMNS` elements.

    Rounding errors have random signs, so their sums have about the norm that they have themselves.
    What is summed is `sign(x) * log(1 + |x| / typical)`. So a large element counts with its
    relative error, and one wild sample of a batch does not hide the errors of the others.
    """

    __slots__ = ("_shape", "_sums", "_typical", "tolerance")

    def __init__(self, tensor: Tensor) -> None:
        self._shape = tensor.shape
        self.tolerance = _tolerance_for(tensor.dtype)
        with _torch.without_dispatch_modes(), _torch.without_torch_function():
            elements = _real_elements(tensor)
            typical = _typical_magnitude(elements)
            self._typical = typical.item() if backend_of(tensor.device).is_host else typical
            self._sums = _set_aside(self._column_sums(elements))

    def error_of(self, tensor: Tensor) -> float:
        """An estimate of the root mean square of its elements' relative errors."""
        if tensor.shape != self._shape:
            return math.inf
        with _torch.without_dispatch_modes(), _torch.without_torch_function():
            gaps = _fetched(self._column_sums(_real_elements(tensor))) - _fetched(self._sums)
        return float(np.linalg.norm(gaps)) / math.sqrt(max(tensor.numel(), 1))

    def _column_sums(self, elements: Tensor) -> Tensor:
        wide = backend_of(elements.device).widest_float
        sums = elements.new_zeros(COLUMNS, dtype=wide)
        rows = math.ceil(max(len(elements) / PIECES, SMALLEST_PIECE) / COLUMNS)
        for piece in elements.split(rows * COLUMNS):
            values = _at_least_float32(piece)
            terms = values.abs().div_(self._typical).log1p_().copysign_(values)
            # Any three numbers would do that no finite element comes to.
            terms.nan_to_num_(nan=1000, posinf=2000, neginf=-3000)
            if missing := -len(terms) % COLUMNS:
                terms = F.pad(terms, (0, missing))
            sums += terms.view(-1, COLUMNS).sum(0, dtype=wide)
        return sums


def _tolerance_for(dtype: torch.dtype) -> float:
    """Two thirds of the digits must be right: 2e-5 in float32, and 4e-11 in float64."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    return min(math.pow(torch.finfo(dtype).eps, 2 / 3), LARGE_ERROR)


def _real_elements(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.reshape(-1)


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _typical_magnitude(elements: Tensor) -> Tensor:
    """The median of some that are finite and not zero. If there are none, any error counts."""
    sizes = _at_least_float32(_sample_of(elements)).abs()
    usable = sizes.where(sizes.isfinite() & (sizes > 0), math.nan)
    return usable.nanmedian().nan_to_num_(nan=1e-20)


class Digest:
    """Of each tensor that one run of a step saves or returns. Call `close` after the last.

    An exact step gets its input back bit for bit, so only a change of state can make it differ, and
    a few elements of each tensor show that. For other steps, all elements are summed in columns.
    """

    __slots__ = ("_device", "_is_exact", "_kinds", "_pieces", "_values")

    def __init__(self, device: torch.device, is_exact: bool) -> None:
        self._device, self._is_exact = device, is_exact
        self._pieces: list[Tensor] = []
        self._kinds: list[tuple[int, torch.dtype]] = []
        """The length of each piece, and its tensor's dtype."""
        self._values: Any = None
        """All pieces, end to end."""

    def add(self, tensor: Any) -> None:
        if not isinstance(tensor, Tensor):
            return
        with _torch.without_dispatch_modes(), _torch.without_torch_function():
            is_readable = tensor.device == self._device and _torch.is_ordinary(tensor)
            if is_readable and tensor.dtype in DIGESTED_DTYPES and tensor.numel():
                piece = (_sample_of if self._is_exact else _sums_and_norm)(tensor.detach())
                self._pieces.append(piece)
                self._kinds.append((len(piece), tensor.dtype))

    def close(self) -> None:
        if self._pieces:
            with _torch.without_dispatch_modes(), _torch.without_torch_function():
                self._values = _set_aside(torch.cat(self._pieces))
            self._pieces = []

    def agrees_with(self, replay: Digest, from_true_input: bool) -> bool:
        if self._kinds != replay._kinds:
            return False
        if not self._kinds:
            return True
        with _torch.without_dispatch_modes(), _torch.without_torch_function():
            ours, theirs = _fetched(self._values), _fetched(replay._values)
        if np.array_equal(ours, theirs, equal_nan=True):
            return True
        if self._is_exact and repeats_on(self._device):
            return False
        # From a true input, a difference ends in an error. So it must be more than the kernels'.
        is_lenient = from_true_input and not repeats_on(self._device)
        start = 0
        for length, dtype in self._kinds:
            piece = slice(start, start + length)
            start += length
            if is_lenient:
                tolerance = max(LARGE_ERROR, 2 * torch.finfo(dtype).eps)
            else:
                tolerance = _tolerance_for(dtype)
            if not self._is_close(ours[piece], theirs[piece], tolerance, dtype):
                return False
        return True

    def _is_close(self, expected: Any, found: Any, tolerance: float, dtype: torch.dtype) -> bool:
        is_finite = np.isfinite(expected)
        if not np.array_equal(expected[~is_finite], found[~is_finite], equal_nan=True):
            return False
        size = math.hypot(*expected[is_finite])
        gap = math.hypot(*(found[is_finite] - expected[is_finite]))
        if self._is_exact or not is_finite[-1]:
            return gap <= tolerance * size
        # Sums of like signs outgrow the tensor's norm, and so does their own rounding.
        rounding = 2 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps * size
        return bool(gap <= tolerance * expected[-1] + rounding)


def _sums_and_norm(tensor: Tensor) -> Tensor:
    """The column sums, the elements that fill no row, and last the norm."""
    # In the order of memory and with no expanded dimension, so that few tensors need a copy.
    dims = sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True)
    sizes = [size if stride else 1 for stride, size in dims]
    elements = tensor.as_strided(sizes, [stride for stride, _ in dims]).reshape(-1)
    wide = torch.promote_types(tensor.dtype, torch.float32)
    end = len(elements) // COLUMNS * COLUMNS
    sums = elements[:end].view(-1, COLUMNS).sum(0, dtype=wide)
    norm = torch.linalg.vector_norm(elements, dtype=wide)
    return torch.cat([sums, elements[end:].to(wide), norm[None]])


def _sample_of(tensor: Tensor) -> Tensor:
    """The same elements whatever the strides. An odd step comes to each channel and place."""
    count = tensor.numel()
    return tensor.take(torch.arange(0, count, count // SAMPLED_ELEMENTS | 1, device=tensor.device))


def _set_aside(tensor: Tensor) -> Any:
    """On the host an array takes a fraction of a tensor's memory. From a device it would wait."""
    return _fetched(tensor) if backend_of(tensor.device).is_host else tensor


def _fetched(numbers: Any) -> Any:
    return np.array(numbers.tolist()) if isinstance(numbers, Tensor) else numbers

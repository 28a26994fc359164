"""Telling the bytes of a call's values from the shapes of its inputs, before it runs.

Most values are a product of input dimensions and constants, so their logarithms are linear in those
of the dimensions. One call at a second size shows the exponents:

    tokens        300       450       then 512
    [L, 256]      76,800    115,200   131,072, exactly
    [L, L]        90,000    202,500   262,144, exactly
    [L + 1, 256]  77,056    115,456   131,300, give or take 0.1 %

A value that is no such product, because it is rounded or depends on the data, gets a margin from
how far it has strayed. The bounds are a guess: a call that exceeds them abandons its plan.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from memfit.plan.tables import Array

SAMPLES = 48
"""How many calls are remembered."""
EXACT = 1e-7
"""A smaller error in a logarithm is the arithmetic's."""
HIGHEST_POWER = 4
"""That of attention over the patches of an image, in the image's side."""
FAR = 3
"""The samples' weights add up to this at twice the distance that the samples span."""
VAGUE = 1.5
"""Upper bounds that are in sum so many times the lower ones are of no use."""


class Bounds(NamedTuple):
    """On the raw bytes of each value."""

    lower: Array
    upper: Array

    def contain(self, sizes: Array) -> bool:
        return bool((self.lower <= sizes).all() and (sizes <= self.upper).all())


class Forecast:
    """For calls that differ in their sizes alone."""

    def __init__(self) -> None:
        self._samples: deque[tuple[tuple[int, ...], Array]] = deque(maxlen=SAMPLES)
        self._line: _Line | None = None
        self.depends_on_data = False
        """Whether equal dimensions have led to different sizes."""

    def add(self, dims: tuple[int, ...], sizes: Array) -> None:
        if (known := self._seen(dims)) is not None:
            if np.array_equal(known, sizes):
                return
            self.depends_on_data = True
        elif self._line and self._line.is_exact:
            bounds = self._line.bounds(dims)
            if bounds and all(np.array_equal(bound, sizes) for bound in bounds):
                return
        self._samples.append((dims, sizes))
        self._line = None

    def bounds(self, dims: tuple[int, ...]) -> Bounds | None:
        """None if the calls so far do not tell."""
        if not self.depends_on_data and (known := self._seen(dims)) is not None:
            return Bounds(known, known)
        if self._line is None:
            self._line = _Line(*map(np.array, zip(*self._samples, strict=True)))
        return self._line.bounds(dims)

    def _seen(self, dims: tuple[int, ...]) -> Array | None:
        return next((sizes for own, sizes in reversed(self._samples) if own == dims), None)


class _Line:
    """The least-squares fit of the logarithms."""

    def __init__(self, dims: Array, sizes: Array) -> None:
        self._first, self._is_empty = dims[0], ~sizes.any(axis=0)
        # Dimensions that have always been equal, as those of tokens and labels, are one variable.
        varying = np.flatnonzero((dims != dims[0]).any(axis=0))
        leaders = {dims[:, place].tobytes(): place for place in varying}
        self._varying, self._variables = varying, np.array([*leaders.values()], np.intp)
        self._leaders = np.array([leaders[dims[:, place].tobytes()] for place in varying], np.intp)

        self._points, logs = self._point(dims), _log(sizes)
        self._inverse = np.linalg.pinv(self._points, 1e-10)
        self._powers = self._inverse @ logs
        self._spare = len(dims) - round(float(np.trace(self._inverse @ self._points)))
        self._scatter = np.abs(logs - self._points @ self._powers).max(axis=0)
        powers = self._powers[1:]
        self._oddness = np.abs(powers - np.clip(np.round(powers), 0, HIGHEST_POWER)).sum(axis=0)
        self._is_inexact = self._scatter + self._oddness > EXACT
        self._is_steady = (sizes == sizes[0]).all(axis=0)
        self.is_exact = not self._is_inexact.any()

    def _point(self, dims: Array) -> Array:
        logs = _log(dims[..., self._variables]) - _log(self._first[self._variables])
        return np.concatenate([np.ones((*logs.shape[:-1], 1)), logs], axis=-1)

    def bounds(self, given: tuple[int, ...]) -> Bounds | None:
        dims, expected = np.array(given), self._first.copy()
        expected[self._varying] = dims[self._leaders]
        point = self._point(dims)
        weights = point @ self._inverse
        if (dims != expected).any() or np.abs(weights @ self._points - point).max() > EXACT:
            return None
        middle = point @ self._powers
        distance = np.abs(self._points - point).max(axis=1).min()
        margin = 2 * self._scatter + self._oddness * distance / (1 + self._spare)
        margin = np.minimum(margin, 10) * self._is_inexact
        lower, upper = middle - margin, middle + margin
        if np.abs(weights).sum() > FAR or (not self.is_exact and self._spare < 3):
            # A map of 7x7 is that for images of 200 and of 224, and is still not a constant.
            change = middle - self._powers[0]
            lower += self._is_steady * min(change.min(), 0)
            upper += self._is_steady * max(change.max(), 0)
        least, most = np.floor(np.exp(lower) + 0.01), np.ceil(np.exp(upper) - 0.01)
        if not most.sum() <= VAGUE * least.sum():
            return None
        return Bounds(*(np.where(self._is_empty, 0, b).astype(np.int64) for b in (least, most)))


def _log(counts: Array) -> Array:
    logs: Array = np.log(np.maximum(counts, 1))
    return logs

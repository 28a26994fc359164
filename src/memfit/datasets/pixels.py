"""From an image file to bytes in RGB, also where it has 16 or 32 bits or floats.

Grey images of that kind are scaled all by one range: 0 to 65,536 for integers, and 0 to 1 for
floats. If the values leave that range or fill under an eighth of it, it is from their least to
their greatest. NaN pixels are refused, and so are outliers that would leave many images blank. Of
16-bit colours the upper 8 bits are read, and the images are refused if those are nearly black.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps, TiffImagePlugin
from torch import Tensor

from memfit.datasets.splits import DataError, Ranges, reading

USUAL_RANGES = {"integer": (0.0, 65536.0), "float": (0.0, 1.0)}
LEAST_SHARE = 1 / 8
"""Values that fill less of the usual range would be left with too few of a byte's levels."""
_DARK = 16
_TIFF = ".tif", ".tiff"
_MAY_BE_DEEP = *_TIFF, ".png", ".pgm", ".ppm"


class _Extent(NamedTuple):
    kind: str
    low: float
    high: float
    path: Path


def ranges_of(paths: Sequence[Path]) -> Ranges:
    """One for all files of a kind, so that a darker image stays darker. The usual are left out."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        deep = (path for path in paths if path.suffix.lower() in _MAY_BE_DEEP)
        found = list(filter(None, pool.map(_extent, deep)))
    if (colour := [e for e in found if e.kind == "colour"]) and max(e.high for e in colour) < _DARK:
        raise DataError(
            f"{colour[0].path} and its like have 16 bits for each colour. Only the upper 8 can be "
            "read, and those are nearly black. Scale the images to 8 bits, or to the whole range."
        )
    ranges = {}
    for kind, usual in USUAL_RANGES.items():
        if extents := [each for each in found if each.kind == kind]:
            ranges[kind] = _range(extents, *usual)
    return {kind: each for kind, each in ranges.items() if each != USUAL_RANGES[kind]}


def _range(extents: list[_Extent], black: float, white: float) -> tuple[float, float]:
    low, high = min(each.low for each in extents), max(each.high for each in extents)
    is_unusual = low < black or high > white or 0 < high - low < LEAST_SHARE * (white - black)
    if is_unusual:
        black, white = (low, high) if low < high else (min(low, 0), max(high, 0))
    varied = [each for each in extents if each.high > each.low]
    flat = [each for each in varied if each.high - each.low < (white - black) / 128]
    if len(flat) > len(varied) / (4 if is_unusual else 2):  # empty scenes may be a class
        widest = max(extents, key=lambda each: max(abs(each.low), abs(each.high)))
        raise DataError(
            f"{flat[0].path} has values from {flat[0].low:g} to {flat[0].high:g}, and would be "
            f"blank beside {widest.path}, which has {widest.low:g} to {widest.high:g}. Bring the "
            "images to one range."
        )
    return black, white


def _extent(path: Path) -> _Extent | None:
    with _opened(path) as file:
        if kind := _kind(file):
            values = _values(file, file)
            if not np.isfinite(values).all():
                raise DataError(f"{path} has pixels that are NaN or infinite. Fill them in.")
            return _Extent(kind, float(values.min()), float(values.max()), path)
        if any(";16" in str(tile[3]) for tile in file.tile):  # Pillow drops their lower bytes
            return _Extent("colour", 0, float(np.asarray(file.convert("RGB")).max()), path)
    return None


def decode(path: Path, side: int, ranges: Ranges) -> Tensor:
    """The central square, upright, in RGB, on white where it is transparent."""
    with _opened(path) as file:
        file.draft(None, (2 * side, 2 * side))
        image = ImageOps.exif_transpose(file)
        if kind := _kind(image):  # which `convert` would clip
            black, white = ranges.get(kind, USUAL_RANGES[kind])
            levels = (_values(image, file) - black) * (256 / (white - black))
            image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(background, image.convert("RGBA"))
        square = ImageOps.fit(image.convert("RGB"), (side, side))
        return torch.from_numpy(np.array(square)).permute(2, 0, 1)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    limits = " (a TIFF of 32-bit values must have one channel)" * (path.suffix.lower() in _TIFF)
    with reading(path, f"an image{limits}"), Image.open(path) as file:
        yield file


def _kind(image: Image.Image) -> str | None:
    return {"I": "integer", "F": "float"}.get(image.mode[0])


def _values(image: Image.Image, file: Image.Image) -> np.ndarray[Any, Any]:
    values = np.asarray(image)
    if isinstance(file, TiffImagePlugin.TiffImageFile) and values.dtype == np.int32:
        is_unsigned = file.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == 1
        values = values.view(np.uint32) if is_unsigned else values
    return values.astype(np.float64)

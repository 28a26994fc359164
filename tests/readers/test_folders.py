"""Which folders are splits, and what becomes of more than 8 bits."""

import struct
import zlib

import image_files as files
import numpy as np
import pytest
import torch
from PIL import Image

from memfit import datasets
from memfit.datasets import DataError

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def read(folder):
    return datasets.read(folder, 8)


@pytest.mark.parametrize(
    ("splits", "sizes"),
    [
        ("training_set test_set", [11, 1, 4]),
        ("Train Valid", [12, 4, 0]),
        ("TrainImages val2017 testset", [12, 4, 4]),
        ("seg_train/seg_train seg_test/seg_test seg_pred", [11, 1, 4]),
        ("pets-train other_test", [11, 1, 4]),
        ("train val val_old", [12, 4, 0]),
    ],
)
def test_splits_by_many_names(splits, sizes, tmp_path):
    for place, split in enumerate(splits.split()):
        files.write_classes(tmp_path / split, count=2 if place else 6)
    data = read(tmp_path)
    assert (data.classes, data.sizes) == (["cat", "dog"], sizes)


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        ("train val", "no folder for each class"),
        ("training_set test_set", "no folder for each class"),
        ("val/cat val/dog test/cat test/dog", "no train beside"),
        ("lernen/cat lernen/dog probe/cat probe/dog", "either level"),
        ("cat/train cat/test dog/train dog/test", "either level"),
        ("train/cat train/dog test_a/cat test_b/cat", "could each be the test split"),
    ],
)
def test_a_layout_that_is_in_doubt_is_named(folders, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        read(files.write_classes(tmp_path, folders.split(), count=2))


@pytest.mark.parametrize(
    "folders",
    [
        "test_tube train_station",
        "invalid valid",
        "cat/images dog/images",
        "freight_train/long freight_train/short ship/ferry ship/tanker",
    ],
)
def test_classes_that_resemble_splits(folders, tmp_path):
    data = read(files.write_classes(tmp_path, folders.split(), count=2))
    assert data.classes == sorted({folder.split("/")[0] for folder in folders.split()})


def write_pair(root, bright, dim, suffix="tif"):
    for split in ("train", "val"):
        for name, pixels in ("bright", bright), ("dim", dim):
            (root / split / name).mkdir(parents=True)
            Image.fromarray(pixels).save(root / split / name / f"0.{suffix}")
    return root


@pytest.mark.parametrize(
    ("dtype", "low", "high", "suffix"),
    [
        (np.float32, 0, 1, "tif"),
        (np.float32, 0, 255, "tif"),
        (np.float32, -1e-3, 1e-3, "tif"),
        (np.uint16, 0, 65535, "png"),
        (np.uint16, 0, 255, "png"),
        (np.uint16, 30000, 34095, "tif"),
        (np.int32, -1000, 2**30, "tif"),
    ],
)
def test_deep_images_fill_a_byte_and_keep_their_brightness(dtype, low, high, suffix, tmp_path):
    pair = [(low + share * RAMP * (high - low)).astype(dtype) for share in (1, 0.5)]
    images = read(write_pair(tmp_path, *pair, suffix)).train.images(torch.arange(2))
    assert np.abs(images[:, 0].numpy() - 255 * np.stack([RAMP, RAMP / 2])).max() < 2


@pytest.mark.parametrize(
    ("corner", "cause"), [(np.nan, "NaN or infinite"), (-3e38, "would be blank beside")]
)
def test_values_that_would_spoil_the_rest_are_named(corner, cause, tmp_path):
    spoilt = np.where(RAMP == 0, corner, RAMP).astype(np.float32)
    with pytest.raises(DataError, match=cause):
        read(write_pair(tmp_path, spoilt, RAMP.astype(np.float32)))


def test_colours_in_the_lower_of_two_bytes_are_refused(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)  # Pillow writes no such PNG
    pixel = b"IDAT" + zlib.compress(struct.pack(">BHHH", 0, 200, 100, 50))
    png = b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, pixel, b"IEND")))
    (files.write_classes(tmp_path) / "cat" / "deep.png").write_bytes(png)
    with pytest.raises(DataError, match=r"deep\.png .* 16 bits for each colour"):
        read(tmp_path)

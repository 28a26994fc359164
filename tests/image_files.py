"""Small data sets on disk, in each format."""

import gzip
import pickle

import numpy as np
from PIL import Image


def stripes(count, side, seed=0):
    """Noisy images that are striped across or down, and their labels."""
    labels, across = np.arange(count) % 2, np.tile(np.arange(side) // 2 % 2 * 180, (side, 1))
    noise = np.random.RandomState(seed).randint(60, size=(count, side, side))
    return (np.stack([across, across.T])[labels] + noise).astype(np.uint8), labels


def idx_bytes(array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return header + array.astype(np.uint8).tobytes()


def write_idx(folder, count=80, side=12, suffix=".gz"):
    folder.mkdir(parents=True, exist_ok=True)
    pack = gzip.compress if suffix else bytes
    for split, size in ("train", count), ("t10k", count // 4):
        images, labels = stripes(size, side, seed=size)
        (folder / f"{split}-images-idx3-ubyte{suffix}").write_bytes(pack(idx_bytes(images)))
        (folder / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx_bytes(labels)))
    return folder


def coloured(count=20):
    """Each image's first red pixel is its label, and the one to the right of it is 200."""
    images = np.random.RandomState(0).randint(100, size=(count, 3, 32, 32)).astype(np.uint8)
    labels = np.arange(count) % 10
    images[:, 0, 0, 0], images[:, 0, 0, 1] = labels, 200
    return images, labels


def write_cifar(folder, names, key=b"labels"):
    images, labels = coloured()
    for name in names:
        batch = {b"data": images.reshape(len(images), -1), key: labels.tolist()}
        (folder / name).write_bytes(pickle.dumps(batch, protocol=2))


def write_cifar_records(folder, names, label_bytes):
    images, labels = coloured()
    heads = [np.ones_like(labels), labels][-label_bytes:]
    for name in names:
        np.column_stack([*heads, images.reshape(len(images), -1)]).astype(np.uint8).tofile(
            folder / name
        )


def write_svhn(folder):
    from scipy.io import savemat

    images, labels = coloured()
    for split in ("train", "test"):
        stored = {"X": images.transpose(2, 3, 1, 0), "y": np.where(labels, labels, 10)[:, None]}
        savemat(folder / f"{split}_32x32.mat", stored)


def write_classes(folder, names=("cat", "dog"), count=6):
    for label, name in enumerate(names):
        (folder / name).mkdir(parents=True)
        for place in range(count):
            image = Image.new("RGB", (20 + place, 17), (100 * label, 0, place))
            image.save(folder / name / f"{place}.png")
    return folder

import gzip
import pickle
import re
import unicodedata
from functools import partial

import image_files as files
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from memfit import datasets
from memfit.datasets import DataError
from memfit.datasets.batches import InputFormat, augmented

BATCHES = *(f"data_batch_{number}" for number in range(1, 6)), "test_batch"
PACKED = {
    "CIFAR-10": partial(files.write_cifar, names=BATCHES),
    "CIFAR-100": partial(files.write_cifar, names=["train", "test"], key=b"fine_labels"),
    "CIFAR-10 binary": partial(
        files.write_cifar_records, names=[f"{name}.bin" for name in BATCHES], label_bytes=1
    ),
    "CIFAR-100 binary": partial(
        files.write_cifar_records, names=["train.bin", "test.bin"], label_bytes=2
    ),
    "SVHN": files.write_svhn,
}
WRITERS = PACKED | {"IDX": files.write_idx, "plain IDX": partial(files.write_idx, suffix="")}


def read(folder, **options):
    return datasets.read(folder, 8, **options)


def images_of(split):
    return split.images(torch.arange(len(split)))


def refused(folder, culprit, cause):
    with pytest.raises(DataError, match=f"{re.escape(str(culprit))}.*{cause}"):
        read(folder)


@pytest.mark.parametrize("kind", PACKED)
def test_packed_formats_are_told_apart_in_a_folder_of_their_own(kind, tmp_path):
    (inner := tmp_path / "download").mkdir()
    PACKED[kind](inner)
    data = read(tmp_path)
    assert data.kind == kind.split()[0]
    assert len(data.classes) == (100 if "100" in kind else 10)
    assert data.sizes == ([90, 10, 20] if data.kind == "CIFAR-10" else [18, 2, 20])
    assert data.may_flip == (kind != "SVHN")
    assert np.array_equal(images_of(data.test), files.coloured()[0])
    for split in data.train, data.validation, data.test:
        assert torch.equal(images_of(split)[:, 0, 0, 0].long(), split.labels)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_where_torchvision_puts_it(suffix, tmp_path):
    files.write_idx(tmp_path / "FashionMNIST" / "raw", suffix=suffix)
    data = read(tmp_path)
    assert (data.classes, data.shape, data.sizes) == (["0", "1"], (1, 12, 12), [72, 8, 20])
    assert np.array_equal(images_of(data.test)[:, 0], files.stripes(20, 12, seed=20)[0])
    seen = torch.cat([images_of(data.train), images_of(data.validation)])
    assert len(seen.unique(dim=0)) == 80


def test_an_idx_file_that_was_unzipped_under_its_old_name(tmp_path):
    path = files.write_idx(tmp_path) / "train-images-idx3-ubyte.gz"
    path.write_bytes(gzip.decompress(path.read_bytes()))
    assert read(tmp_path).sizes == [72, 8, 20]


@pytest.mark.parametrize("kind", WRITERS)
def test_every_truncated_file_is_named(kind, tmp_path):
    WRITERS[kind](tmp_path)
    for path in list(tmp_path.iterdir()):
        whole = path.read_bytes()
        for length in 0, 3, len(whole) // 2 + 1, len(whole) - 9:
            path.write_bytes(whole[:length])
            refused(tmp_path, path, "truncated or corrupt")
        path.write_bytes(whole)


@pytest.mark.parametrize("kind", ["CIFAR-10", "IDX", "plain IDX"])
@settings(max_examples=40)
@given(place=st.integers(0, 120), value=st.integers(0, 255))
def test_a_changed_byte_is_read_or_named(kind, tmp_path_factory, place, value):
    WRITERS[kind](folder := tmp_path_factory.mktemp("data"))
    path = min(folder.iterdir())
    damaged = bytearray(path.read_bytes())
    damaged[place] = value
    path.write_bytes(damaged)
    try:
        outcome = read(folder).kind
    except DataError as error:
        outcome = str(error)
    assert outcome == kind.split()[-1] or path.name in outcome


@pytest.mark.parametrize("kind", [kind for kind in PACKED if "CIFAR" in kind])
def test_a_missing_cifar_file_is_named(kind, tmp_path):
    PACKED[kind](tmp_path)
    for path in [path for path in tmp_path.iterdir() if path.stem != "train"]:
        moved = path.rename(tmp_path / "elsewhere")
        refused(tmp_path, tmp_path, f"without {path.name}")
        moved.rename(path)


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps(Trap()))
    refused(tmp_path, "data_batch_1", "not an array")
    assert not (tmp_path / "sprung").exists()


def test_idx_files_that_do_not_belong_together(tmp_path):
    labels = files.write_idx(tmp_path, suffix="") / "train-labels-idx1-ubyte"
    labels.write_bytes(files.idx_bytes(np.zeros(7)))
    refused(tmp_path, labels, "has 7 labels")
    labels.unlink()
    refused(tmp_path, "train-images-idx3-ubyte", "no file of labels")


def test_folders_that_hold_no_data_set(tmp_path):
    refused(tmp_path / "typo", "typo", "does not exist")
    refused(tmp_path, tmp_path, "is empty")
    Image.new("L", (4, 4)).save(tmp_path / "loose.png")
    refused(tmp_path, tmp_path, "have no classes")
    (tmp_path / "cifar-10-python.tar.gz").touch()
    refused(tmp_path, "python.tar.gz", "Unpack")
    files.write_idx(tmp_path / "digits"), files.write_idx(tmp_path / "clothes")
    refused(tmp_path, tmp_path, "several data sets")


def test_images_as_people_have_them(tmp_path):
    grey, folder = (128, 128, 128), tmp_path / "test" / unicodedata.normalize("NFD", "café noir")
    files.write_classes(tmp_path / "train", ["café noir", "train"])
    (folder / "more").mkdir(parents=True)
    made = {
        "IMG 1.JPG": Image.new("RGB", (90, 31), grey),
        "grey.jpeg": Image.new("L", (5, 400), 128),
        "print.jpg": Image.new("RGB", (9, 9), grey).convert("CMYK"),
        "half clear.png": Image.new("RGBA", (9, 9), (0, 0, 0, 127)),
        "grey and clear.png": Image.new("LA", (9, 9), (0, 127)),
        "deep.png": Image.fromarray(np.full((9, 9), 2**15, np.uint16)),
        "more/été.gif": Image.new("L", (1, 1), 128).convert("P"),
        "web.webp": Image.new("RGB", (9, 9), grey),
    }
    for name, image in made.items():
        image.save(folder / name)
    for litter in ".DS_Store", "._IMG 1.JPG", "Thumbs.db", "notes.txt":
        (folder / litter).write_text("litter"), (tmp_path / "train" / litter).write_text("litter")
    files.write_classes(tmp_path / "train", [".ipynb_checkpoints", "__MACOSX"])
    (folder / "more" / "loop").symlink_to(folder)
    data = read(tmp_path)
    assert (data.classes, data.sizes) == (["café noir", "train"], [11, 1, len(made)])
    assert images_of(data.test).shape == (len(made), 3, 8, 8)
    assert (images_of(data.test).int() - 128).abs().max() <= 2


def test_a_photo_is_turned_upright(tmp_path):
    files.write_classes(tmp_path / "train")
    (tmp_path / "val" / "cat").mkdir(parents=True)
    image = Image.linear_gradient("L")
    (exif := image.getexif())[0x0112] = 3  # upside down
    image.save(tmp_path / "val" / "cat" / "photo.jpg", exif=exif)
    [turned] = images_of(read(tmp_path).validation)
    assert turned[0, 0, 0] > 200 > 50 > turned[0, -1, 0]


def test_train_may_be_a_class_and_the_run_may_be_saved_among_them(tmp_path):
    files.write_classes(tmp_path, ["ship", "test", "train"])
    (tmp_path / "runs" / "first").mkdir(parents=True)
    assert read(tmp_path, output=tmp_path / "runs" / "first").classes == ["ship", "test", "train"]


def test_faults_in_image_folders_are_named(tmp_path):
    train = files.write_classes(tmp_path / "train", ["cat"])
    refused(tmp_path, train / "cat", "only class")
    (train / "dog").mkdir()
    refused(tmp_path, train / "dog", "is empty")
    Image.effect_noise((64, 64), 50).save(photo := train / "dog" / "rex.jpg")
    photo.write_bytes(photo.read_bytes()[:900])
    refused(tmp_path, photo, "truncated")
    Image.new("L", (4, 4)).save(photo)
    files.write_classes(tmp_path / "val", ["bird"])
    refused(tmp_path, "bird", "no training images")


def test_a_limit_draws_from_all_classes_whether_or_not_images_stay_on_disk(tmp_path, monkeypatch):
    files.write_classes(tmp_path, count=30)
    held = read(tmp_path, limit=10)
    monkeypatch.setattr("memfit.datasets.survey.MOST_DECODED", 0)
    streamed = read(tmp_path, limit=10)
    assert held.sizes == [10, 6, 0]
    assert held.train.labels.unique().tolist() == [0, 1]
    assert torch.equal(images_of(held.train), images_of(streamed.train))
    assert torch.equal(images_of(held.train)[:, 0, 0, 0] // 100, held.train.labels)


@pytest.mark.parametrize("may_flip", [False, True])
def test_augmentation_moves_and_mirrors(may_flip):
    images = torch.zeros(400, 1, 16, 16, dtype=torch.uint8)
    images[:, 0, 8, 3] = 1
    _, _, rows, columns = augmented(images, may_flip).nonzero().T
    assert rows.unique().tolist() == [6, 7, 8, 9, 10]
    assert columns.unique().tolist() == [1, 2, 3, 4, 5] + [10, 11, 12, 13, 14] * may_flip


def test_inputs_are_normalized_and_shaped_for_the_model(tmp_path):
    train = read(files.write_idx(tmp_path)).train
    batch = InputFormat.of(train, (1, 12, 12))(images_of(train), "cpu")
    assert torch.std_mean(batch) == pytest.approx((1, 0), abs=1e-3)
    assert InputFormat.of(train, (3, 20, 20))(images_of(train), "cpu").shape == (72, 3, 20, 20)

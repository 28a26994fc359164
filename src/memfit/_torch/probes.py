"""Trying out the behaviour of torch on which right results rest. It takes about a millisecond.

A private name that has gone shows at import. But a name may stay and come to mean something else,
and memfit would then compute wrong gradients in silence. So each such assumption is tried once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from memfit import _torch
from memfit.errors import UnsupportedTorchError

Findings = Iterator[tuple[str, bool]]
"""Each assumption in words, and whether it holds."""


def check_marks(device: torch.device) -> None:
    _require(functools.partial(_marks, device), f" on {device}")


@functools.cache
def check_tensors() -> None:
    _require(_storages)
    _require(_versions)


def _require(probe: Callable[[], Findings], where: str = "") -> None:
    with (
        _torch.without_dispatch_modes(),
        _torch.without_torch_function(),
        _torch.outside_transforms(),
        _torch.sharing_versions(),
        torch.inference_mode(False),
    ):
        for assumption, holds in probe():
            if not holds:
                raise UnsupportedTorchError(f"breaks what memfit relies on{where}: {assumption}")


def _marks(device: torch.device) -> Findings:
    routes: dict[str, Callable[[Tensor], object]] = {
        "data_ptr()": lambda tensor: tensor.data_ptr(),
        "a storage's data_ptr()": lambda tensor: tensor.untyped_storage().data_ptr(),
        "a write through .data": lambda tensor: tensor.data.fill_(1),
    }
    if device.type == "cpu":
        routes["numpy()"] = lambda tensor: tensor.numpy()
        routes["DLPack"] = lambda tensor: tensor.__dlpack__()
    for route, take_pointer in routes.items():
        tensor = torch.empty(4, dtype=torch.float32, device=device)
        address = _torch.address_to_read(tensor)
        if not _torch.set_copy_on_write(tensor) and device.type != "cpu":
            return  # without marks everything is saved, which is safe
        yield "a lazy clone leaves its source copy-on-write", _torch.is_copy_on_write(tensor)
        take_pointer(tensor)
        yield f"{route} ends copy-on-write", not _torch.is_copy_on_write(tensor)
        yield f"{route} copies nothing that is unshared", _torch.address_to_read(tensor) == address


def _storages() -> Findings:
    tensor = torch.arange(4, dtype=torch.float32, device="cpu")
    storage, view = tensor.untyped_storage(), tensor[1:]
    yield "a storage has one Python object", view.untyped_storage() is storage
    yield "a storage counts its tensors", _torch.tensor_count(storage) == 2
    moved = _torch.restrided(view, (1,), (1,), 1)
    yield "an unchecked view adds its offset to its base's", int(moved.storage_offset()) == 2
    view.numpy()
    yield "a storage that NumPy shares can't be resized", not storage.resizable()


def _versions() -> Findings:
    tensor = torch.zeros(4, dtype=torch.float32, device="cpu")
    counter = _torch.version_counter_of(tensor)
    tensor[1:].add_(1)
    yield "aliases share their count of writes", _torch.version_of(counter) == 1

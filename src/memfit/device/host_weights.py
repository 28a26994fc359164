"""The bytes of a weight that lives on the host, and the op that fetches them.

On the tape a fetch is an op like any other, with no input. So a plan may keep its result, or drop
it and replay the op. Its arguments are the weight's name, and the version that was read:

    memfit::fetch("7", 0)    all of weight 7, which has never been written to

A *resident* weight also has a copy on the device, and a fetch then gives a lazy clone of that. So
the tape is the same whichever weights a plan lets stay.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.device.backends import HOST, backend_of
from memfit.device.link import HostCopy
from memfit.errors import OverwrittenError
from memfit.layout import flat

LEAST_WEIGHT_BYTES = 2**20
"""A smaller weight stays on the device."""
_parts: weakref.WeakValueDictionary[str, WeightPart] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_FETCHED = "_memfit_fetched"


class WeightPart:
    """What one fetch brings: all of a weight, or one of its experts."""

    def __init__(self, name: str, copy: HostCopy, version: int) -> None:
        self.name, self.copy, self.version = name, copy, version
        self.may_stay = False
        self.resident: Tensor | None = None
        _parts[name] = self

    def fetch(self) -> Tensor:
        """Its bytes, which nobody may write to."""
        with _torch.without_dispatch_modes(), _torch.without_torch_function():
            if (resident := self.resident) is not None:
                return resident
            # A resident that is first fetched in inference mode also has to serve training.
            with torch.inference_mode(False):
                data = flat(self.copy.fetch(), torch.uint8)
        self.resident = data if self.may_stay else None
        return data

    def evict(self) -> None:
        self.resident = None
        self.copy.forget_fetch()


class HostWeight:
    """One storage of a model's. Its tensors own it."""

    def __init__(self, copy: HostCopy, replacing: HostWeight | None = None) -> None:
        """One that replaces another of its size takes over that one's name, and so its plans."""
        self.copy, self.name, self.version = copy, str(next(_numbers)), 0
        self._parts: dict[tuple[int, int], WeightPart] = {}
        if replacing and replacing.copy.storage.nbytes() == copy.storage.nbytes():
            self.name, replacing.name = replacing.name, self.name
            self.version = replacing.version + 1
            replacing.evict()
            replacing._parts.clear()
        self.whole = self.part(0, copy.storage.nbytes())

    def part(self, start: int, end: int) -> WeightPart:
        if (start, end) not in self._parts:
            name, copy = self.name, self.copy
            if end - start < copy.storage.nbytes():
                name = f"{name}[{start}:{end}]"
                copy = HostCopy(copy.link, copy.storage[start:end], copy.is_pinned)
            self._parts[start, end] = WeightPart(name, copy, self.version)
        return self._parts[start, end]

    def evict(self) -> None:
        for part in self._parts.values():
            part.evict()

    def open_for_writing(self) -> UntypedStorage:
        """The host's bytes, once no copy reads them and none stands for them."""
        device = self.copy.link.device
        backend_of(device).synchronize(device)
        self.evict()
        self.version += 1
        for part in self._parts.values():
            part.version = self.version
        return self.copy.storage


def any_exist() -> bool:
    return bool(_parts)


def part_named(name: str) -> WeightPart | None:
    return _parts.get(name)


def parts_in(tensor: Tensor) -> Iterator[WeightPart]:
    """Its own if it is offloaded, or those of the tensors that a quantized one holds."""
    if type(tensor) is Tensor:
        return
    if hasattr(type(tensor), "offloaded_part"):
        yield tensor.offloaded_part  # type: ignore[attr-defined]
    elif hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from parts_in(inner)


def is_fetched(storage: UntypedStorage) -> bool:
    """Nothing ever writes to such a one. It may share its memory with a resident."""
    return _FETCHED in vars(storage)


def _unchanged_part(name: str, version: int) -> WeightPart:
    part = part_named(name)
    if part is None or part.version != version:
        raise OverwrittenError(
            "Backward needs an offloaded weight that has been modified or freed since the forward "
            "pass read it. Change it after the backward pass."
        )
    return part


@_torch.never_compiled
def _fetch(name: str, version: int, *, device: torch.device) -> Tensor:
    part = _unchanged_part(name, version)
    data = part.fetch()
    # The tape takes each result for a new tensor.
    result: Tensor = data if part.resident is None else _torch.lazy_clone(data)
    vars(result.untyped_storage())[_FETCHED] = True
    return result


@_torch.never_compiled
def _fetch_rows(name: str, version: int, indices: Tensor, dtype: torch.dtype, width: int) -> Tensor:
    """An embedding needs few of its rows, so those are gathered on the host."""
    part = _unchanged_part(name, version)
    with _torch.without_dispatch_modes(), _torch.without_torch_function():
        if part.resident is not None:
            return torch.embedding(part.resident.view(dtype).view(-1, width), indices)
        table = flat(part.copy.storage, dtype).view(-1, width)
        return torch.embedding(table, indices.to(HOST)).to(indices.device)


_library = torch.library.Library("memfit", "FRAGMENT")
_library.define("fetch(str name, int version, *, Device device) -> Tensor")
_library.impl("fetch", _fetch, "CompositeExplicitAutograd")
_library.define(
    "fetch_rows(str name, int version, Tensor indices, ScalarType dtype, int width) -> Tensor"
)
_library.impl("fetch_rows", _fetch_rows, "CompositeExplicitAutograd")
FETCH_WEIGHT, FETCH_ROWS = torch.ops.memfit.fetch.default, torch.ops.memfit.fetch_rows.default

"""The owners of what is looked up or written by index.

Indices are read only where they pick among samples, since that waits for the device:

    table[tokens]    # has the owners of `tokens`, whatever their values
    x[order]         # has the owners of `x`, in that order
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from memfit.device import HOST
from memfit.ops import kinds
from memfit.ownership.calls import OpCall, holds_whole_numbers, tensors_in
from memfit.ownership.owners import NOBODY, Mixing, across, compact, merged, nobody, placed

Lookup = Callable[[Tensor], Tensor | None]


def in_full(lookup: Lookup) -> Callable[[Tensor], Tensor]:
    """Gives an owner for each element."""
    return lambda x: (nobody(()) if (found := lookup(x)) is None else found).expand(x.shape)


def _indices(call: OpCall) -> list[Tensor | None]:
    """As `Tensor.__getitem__` takes them."""
    if call.has("index"):
        return [None] * (call["dim"] % max(call.tensors[0].dim(), 1)) + [call["index"]]
    given = call["indices"]
    return [given] if isinstance(given, Tensor) else list(given)


def indices_in(call: OpCall) -> list[Tensor]:
    """Of an op that reads or writes by index, also by mask."""
    if call.name in kinds.EMBEDDING_BAGS:
        return [call["offsets"]]
    if not call.info.is_aten or not (call.has("index") or call.has("indices")):
        return []
    return tensors_in(call["index"] if call.has("index") else call["indices"])


def moving_samples(call: OpCall, lookup: Lookup) -> list[Tensor]:
    """The indices that pick among the samples' rows, or say where those are written."""
    if not (indices := indices_in(call)) or call.name in kinds.EMBEDDING_BAGS:
        return []
    written = tensors_in([call[name] for name in ("values", "source", "src")])
    if any(lookup(each) is not None for each in written):
        return indices
    if (found := lookup(call.tensors[0])) is None or not found.dim():
        return []
    picking, dim = [], 0
    for index in _indices(call):
        count = index.dim() if index is not None and _is_mask(index) else 1
        if index is not None and any(size > 1 for size in found.shape[dim : dim + count]):
            picking.append(index)
        dim += count
    return picking


def is_permutation(index: Tensor, size: int) -> bool:
    """Of so many rows. For `gather`, it is repeated along the other dimensions."""
    if _is_mask(index):
        return False
    counts = index.flatten().remainder(size).bincount(minlength=size)
    return bool((counts == counts[0]).all())


def _on_the_host(indices: list[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index.to(HOST) for index in indices)


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def read(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    source, indices = call.tensors[0], _indices(call)
    dims: list[int] = []
    skipped = 0
    for index in indices:
        if index is None:
            skipped += 1
        else:
            start = skipped + len(dims)
            dims += range(start, start + (index.dim() if _is_mask(index) else 1))
    found, rank = lookup(source), result.dim() - source.dim() + len(dims)
    if not source.dim():
        return found
    first = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    parts = []
    if found is not None and any(found.shape[dim] > 1 for dim in dims):
        sizes = [size if dim in dims else -1 for dim, size in enumerate(source.shape)]
        key = [i.reshape(-1) if call.has("index") and i is not None else i for i in indices]
        parts.append(compact(found.expand(sizes)[_on_the_host(key)]))
    elif found is not None:
        rest = [size for dim, size in enumerate(found.shape) if dim not in dims]
        parts.append(found.reshape(*rest[:first], *[1] * rank, *rest[first:]))
    for index in indices:
        if index is not None and (own := lookup(index)) is not None:
            own = own.expand(index.shape)[index.to(HOST)] if _is_mask(index) else own
            parts.append(placed(own, first + rank - own.dim(), result.dim()))
    return merged(parts)


def write(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    values = call["source"] if call.has("source") else call["values"]
    old, new = lookup(call["self"]), lookup(values)
    if new is None and old is None and any(lookup(x) is not None for x in indices_in(call)):
        # A constant is written where the samples say, as in a one-hot row or a histogram.
        shape = torch.empty(result.shape, device=HOST, dtype=torch.bool)
        new = read(call, lookup, shape[_on_the_host(_indices(call))])
    if new is None:
        return old
    key, written = _on_the_host(_indices(call)), nobody(result.shape)
    written[key] = new
    if ((written[key] != new) & (new != NOBODY)).any():
        raise Mixing(is_total=True)
    if old is None or call.name == "index_add" or call["accumulate"]:
        return merged([old, compact(written)])
    return compact(written.where(written != NOBODY, old))


def gather(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    found, index, dim = lookup(call["self"]), call["index"], call["dim"]
    if found is None:
        return lookup(index)
    sizes = list(index.shape)
    sizes[dim] = found.shape[dim]
    found = found[tuple(map(slice, sizes))]
    if found.shape[dim] == 1:
        return merged([found, lookup(index)])
    return merged([compact(found.expand(sizes).gather(dim, index.to(HOST))), lookup(index)])


def sort(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    """Whole numbers, such as lengths, are sorted to put the samples in order."""
    values, dim = call["self"], call["dim"]
    if (found := lookup(values)) is None or not found.dim():
        return found
    if found.shape[dim] == 1 or values.dim() > 1 or not holds_whole_numbers(values):
        return across(found, [dim])
    return compact(found[call.run()[1].to(HOST)])


def nonzero(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    """An element's place belongs to its owner."""
    mask = call["self"]
    return compact(in_full(lookup)(mask)[mask.to(HOST).bool()])[:, None]


def repeated_places(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    """The indices with which `repeat_interleave` then reads its input."""
    return compact(in_full(lookup)(call["repeats"])[result.to(HOST)])


def masked(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    full, mask = in_full(lookup), call["mask"]
    return compact(call.with_tensors(lambda x: x.to(HOST) if x is mask else full(x)).run())


def pack(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    padded = call["input"]
    if (found := lookup(padded)) is None:
        return None
    rows = across(found, range(2, found.dim())).expand(*padded.shape[:2], *[1] * (found.dim() - 2))
    return compact(call.with_arguments(input=rows).run()[0])


def bag(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    """A bag belongs to the owner of its offset, and to that of its indices."""
    indices, by_offset = call["indices"], lookup(call["offsets"])
    if by_offset is not None:
        by_offset = by_offset[: len(result), None]
    if (found := lookup(indices)) is None:
        return by_offset
    places, found = torch.arange(len(indices), device=HOST), found.expand(indices.shape)
    bags = torch.bucketize(places, call["offsets"].to(HOST)[: len(result)], right=True) - 1
    by_bag = nobody(result.shape[:1]).index_put_((bags,), found)
    if not torch.equal(by_bag[bags], found):
        raise Mixing
    return merged([by_bag[:, None], by_offset])

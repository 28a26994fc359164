"""The owners of an op's result, from those of its operands.

A rule raises `Mixing` where samples meet, and gives None where the result is nobody's. If `x` has
three samples in its rows, its owners are `[[0], [1], [2]]`:

    x @ weight    # [[0], [1], [2]]
    x.T           # [[0, 1, 2]]
    x.sum(0)      # raises `Mixing`
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from memfit.ops import kinds
from memfit.ops.cuts import named_dims
from memfit.ownership import indexing, owners
from memfit.ownership.calls import OpCall, Place, read_through_storage, tensors_in
from memfit.ownership.indexing import Lookup
from memfit.ownership.owners import NOBODY, Mixing, across, merged, placed

Rule = Callable[[OpCall, Lookup, Tensor], Tensor | None]
"""Takes the call, a way to look up an operand's owners, and one of the results."""


def owners_of(call: OpCall, lookup: Lookup, results: list[Tensor], is_backward: bool) -> list[Any]:
    """For each result. In backward nothing is guessed, since a slow way always exists there."""
    if call.info.reads_shape_only:
        return [None] * len(results)
    if call.info.is_view:
        return _views(call, lookup, results)
    if not (rule := _rule_for(call, is_backward)):
        raise Mixing
    has_statistics = call.name in kinds.WITH_STATISTICS or "attention" in call.name
    count = 1 if has_statistics and not is_backward else len(results)
    found = [
        _fitted(rule(call, lookup, each), each) if each.numel() else None
        for each in results[:count]
    ]
    return found + [None] * (len(results) - count)


def after_write(
    base: Tensor, old: Tensor | None, view: Tensor, new: Tensor | None
) -> Tensor | None:
    """A tensor's owners, once a view of it has got new ones."""
    values = [owners.nobody(()) if each is None else each for each in (old, new)]
    found = read_through_storage(Place.of(base), [Place.of(base), Place.of(view)], values, NOBODY)
    return owners.compact(found) if found.max() != NOBODY else None


def _rule_for(call: OpCall, is_backward: bool) -> Rule | None:
    if call.is_aligned:
        return _broadcast
    if rule := _EXACT.get(call.name):
        return rule
    if kinds.is_attention(call.name) and not is_backward:
        return _attention
    if call.info.is_aten and kinds.SPATIAL.search(call.name):
        return _leading(2)
    if is_backward:
        return None
    if call.info.is_aten and call.has("reduction") and kinds.LOSSES.fullmatch(call.name):
        return _loss
    has_dim = call.info.is_aten and (call.has("dim") or call.has("dims"))
    return _FORWARD.get(call.name, _along if has_dim else _guess)


def _fitted(found: Tensor | None, result: Tensor) -> Tensor | None:
    """Rules may leave out leading dimensions, as in broadcasting."""
    if found is None:
        return None
    sizes = zip(found.shape[::-1], result.shape[::-1], strict=False)
    if found.dim() > result.dim() or any(ours not in (1, size) for ours, size in sizes):
        raise Mixing
    return _with_rank(found, result.dim())


def _views(call: OpCall, lookup: Lookup, results: list[Tensor]) -> list[Any]:
    source = call.tensors[0]
    if (found := lookup(source)) is None or not source.numel():
        return [None] * len(results)
    if call.name in kinds.IDENTITY_VIEWS:
        return [found]
    if call.name == "as_strided":
        read = read_through_storage(Place.of(results[0]), [Place.of(source)], [found], NOBODY)
        return [owners.compact(read) if read.numel() else None]
    if call.name in ("view_as_real", "view_as_complex"):
        return [found[..., None] if call.name == "view_as_real" else across(found, [-1])[..., 0]]
    if call.name in kinds.RESHAPES:
        if source.numel() != results[0].numel():  # to another dtype
            return [across(found, [-1])]
        return [owners.reshaped(found, source.shape, results[0].shape)]
    views = call.func(found.expand(source.shape), *call.args[1:], **call.kwargs)
    return [owners.compact(each) if each.numel() else None for each in tensors_in(views)]


def _broadcast(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    if call.name == "copy":
        return lookup(call["src"])
    return merged(lookup(each) for each in call.tensors if each is not call.kwargs.get("out"))


def _named_dims(call: OpCall, rank: int) -> list[int]:
    return named_dims(call["dim"] if call.has("dim") else call["dims"], rank)


def _along(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    """For an op that mixes the dimensions it names. It may drop them, or add one."""
    parts = []
    if call.name == "scatter_add":
        merged([lookup(call["index"]), lookup(call["src"])])
    for operand in call.tensors:
        if (found := lookup(operand)) is None:
            continue
        if found.dim() < result.dim():
            parts.append(found.unsqueeze(_named_dims(call, result.dim())[0]))
            continue
        dims = _named_dims(call, found.dim())
        found = across(found, dims, is_total=True)
        parts.append(found.squeeze(dims) if found.dim() > result.dim() else found)
    return merged(parts)


def _moving(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    """For an op that only moves elements, and so can move their owners too."""
    try:
        return _along(call, lookup, result)
    except Mixing:
        return _moved(call, lookup, result)


def _moved(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    return owners.compact(call.with_tensors(indexing.in_full(lookup)).run())


def _repeat(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    found = _with_rank(lookup(call["self"]), result.dim())
    counts = zip(found.shape, call["repeats"], strict=True)
    return found.repeat([count if size > 1 else 1 for size, count in counts])


def _with_rank(found: Any, rank: int) -> Tensor:
    return found if found.dim() == rank else placed(found, rank - found.dim(), rank)


def _pad(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    found: Any = lookup(call["self"])
    pads = [pad * (found.shape[-1 - place // 2] > 1) for place, pad in enumerate(call["pad"])]
    return F.pad(found, pads, value=NOBODY)


def _leading(count: int) -> Rule:
    """For an op that keeps so many dimensions apart, and mixes the rest."""

    def rule(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
        parts = []
        for found in map(lookup, call.tensors):
            if found is not None:
                kept = min(count, result.dim(), found.dim())
                found = across(found, range(kept, found.dim()), is_total=not result.dim())
                parts.append(placed(found.reshape(tuple(found.shape[:kept])), 0, result.dim()))
        return merged(parts)

    return rule


def _guess(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    """An unknown op is taken to keep the first dimension apart, or all if it keeps the shape."""
    owned = [each for each in call.tensors if lookup(each) is not None]
    if kinds.MATRIX_FUNCTIONS.search(call.name):
        return _leading(min(each.dim() for each in owned) - 2)(call, lookup, result)
    if all(each.shape == result.shape for each in owned):
        return _broadcast(call, lookup, result)
    return _leading(1)(call, lookup, result)


def _loss(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    """A term reads one row of the input and the target, and any of the classes' weights."""
    parts = [lookup(each) for each in call.tensors]
    if re.search("nll|multi", call.name):
        rows = {1: 0, 2: 1}.get(rank := call.tensors[0].dim(), rank - 1)
        scores, target, *weights = parts
        if scores is not None:
            scores = across(scores, [min(rank - 1, 1)]).squeeze(min(rank - 1, 1))
        if target is not None:
            target = across(target, range(rows, target.dim()))
            target = target.reshape(tuple(target.shape[:rows]))
        parts = [scores, target, *(_of_all(each) for each in weights)]
    terms = merged(parts)
    return terms if terms is None or result.dim() else _of_all(terms, is_total=True)


def _ctc(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    """Its scores have time first, and its targets may be joined into one row."""
    if (scores := lookup(call["log_probs"])) is None:
        return None
    return placed(across(scores, [0, 2]).flatten(), 0, result.dim())


def _of_all(found: Tensor | None, is_total: bool = False) -> Tensor | None:
    """For what depends on every element."""
    return None if found is None else across(found, range(found.dim()), is_total).reshape(())


def _pooled(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    return merged(_of_all(lookup(each)) for each in call.tensors)


def _search(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    """Each element is compared with a whole table, or with its own row of one."""
    sought = call["elements"] if call.has("elements") else call["self"]
    parts = []
    for operand in call.tensors:
        found = lookup(operand)
        if found is not None and operand is not sought:
            found = across(found, [-1]) if call.name == "searchsorted" else _of_all(found)
        parts.append(found)
    if call.tensors[0] is call.tensors[-1] and len(call.tensors) > 1:
        parts.append(_of_all(parts[0]))
    return merged(parts)


def _attention(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    """A mask may have fewer dimensions than the queries."""
    ranked = (_with_rank(x, result.dim()) for x in map(lookup, call.tensors) if x is not None)
    return merged(across(found, [-2, -1]) for found in ranked)


def _product(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    *added, left, right = map(lookup, call.tensors[: 2 + ("add" in call.name)])
    is_matrix = call.name in kinds.MATRIX_PRODUCTS
    try:
        rows = None if left is None else across(left, [-1])
        columns = None if right is None else across(right, [-2 if is_matrix else 0])
    except Mixing:
        if is_matrix and left is not None and right is not None:
            left, right = left[..., None], right[..., None, :, :]
        merged([left, right])
        raise Mixing(is_total=all(each is None for each in added)) from None
    if not is_matrix:
        rows, columns = (None if each is None else each[..., 0] for each in (rows, columns))
    return merged([*added, rows, columns])


def _outer(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    added, rows, columns = map(lookup, call.tensors[:3])
    return merged([added, None if rows is None else rows[:, None], columns])


def _distances(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    rows, columns = (None if x is None else across(x, [-1]) for x in map(lookup, call.tensors))
    return merged([rows, None if columns is None else columns.mT])


def _convolution(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    """Samples may also lie in groups of channels, as where each has a kernel of its own."""

    def by_group(found: Tensor) -> Tensor:
        if found.shape[1] == 1:
            return found
        found = across(found.unflatten(1, (call["groups"], -1)), [2]).squeeze(2)
        return found.repeat_interleave(result.shape[1] // call["groups"], 1)

    image, kernel, bias = (lookup(call[name]) for name in ("input", "weight", "bias"))
    if image is not None:
        image = by_group(across(image, range(2, image.dim())))
    if kernel is not None:
        kernel = across(kernel, range(1, kernel.dim())).transpose(0, 1)
        kernel = by_group(kernel) if call["transposed"] else kernel
    return merged([image, kernel, None if bias is None else placed(bias, 1, result.dim())])


def _layer_norm(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    found = merged(map(lookup, call.tensors))
    dims = range(-len(call["normalized_shape"]), 0)
    return None if found is None else across(_with_rank(found, result.dim()), dims)


def _batch_norm(call: OpCall, lookup: Lookup, result: Tensor) -> Tensor | None:
    """Instance norm comes here too, with the samples among the channels."""
    found = lookup(call["input"])
    if found is None or not call.info.takes_batch_statistics(call.args, call.kwargs):
        return found
    return across(found, [0, *range(2, found.dim())])


_EXACT: dict[str, Rule] = kinds.table(
    (kinds.PRODUCTS, _product),
    ("sum mean cumsum select_backward slice_backward glu_backward", _along),
    ("_softmax_backward_data _log_softmax_backward_data", _along),
    ("cat stack flip roll", _moving),
    ("repeat", _repeat),
    ("constant_pad_nd", _pad),
)
_FORWARD: dict[str, Rule] = kinds.table(
    ("convolution _convolution", _convolution),
    (kinds.LAYER_NORMS, _layer_norm),
    (kinds.BATCH_NORMS, _batch_norm),
    ("native_group_norm pixel_shuffle pixel_unshuffle channel_shuffle", _leading(1)),
    ("renorm _weight_norm_interface", _guess),
    ("embedding index _unsafe_index index_select", indexing.read),
    (kinds.INDEX_WRITES | {"index_add"}, indexing.write),
    ("gather", indexing.gather),
    ("sort", indexing.sort),
    ("nonzero", indexing.nonzero),
    ("repeat_interleave", indexing.repeated_places),
    ("diagonal_copy", _moved),
    ("addr", _outer),
    ("_ctc_loss", _ctc),
    (kinds.DISTANCES, _distances),
    (kinds.WHOLE_REDUCTIONS, _pooled),
    ("isin bucketize searchsorted", _search),
    ("masked_select masked_scatter", indexing.masked),
    ("_pack_padded_sequence", indexing.pack),
    (kinds.EMBEDDING_BAGS, indexing.bag),
)

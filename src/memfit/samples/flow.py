"""The owners of an op's result, from those of its operands.

A rule raises `Mixing` where samples meet, and gives None where the result is nobody's.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from memfit.samples import indexing, owners
from memfit.samples.calls import Call, Place, read_through_storage, tensors_in
from memfit.samples.indexing import Lookup
from memfit.samples.owners import NOBODY, Mixing, across, merged, placed
from memfit.tape.effects import Role

RESHAPES = "view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"
Rule = Callable[[Call, Lookup, Tensor], Tensor | None]
"""Takes the call, a way to look up an operand's owners, and one of the results."""


def owners_of(call: Call, lookup: Lookup, results: list[Tensor], is_backward: bool) -> list[Any]:
    """For each result. In backward nothing is guessed, since a slow way always exists there."""
    if call.effects.roles.get(0) is Role.SHAPE:
        return [None] * len(results)
    if call.effects.is_view:
        return _views(call, lookup, results)
    if not (rule := _rule_for(call, is_backward)):
        raise Mixing
    has_statistics = call.name in _ONLY_FIRST or "attention" in call.name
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


def _rule_for(call: Call, is_backward: bool) -> Rule | None:
    if call.is_pointwise:
        return _broadcast
    if rule := _EXACT.get(call.name):
        return rule
    if call.effects.is_aten and re.search(_SPATIAL, call.name):
        return _leading(2)
    if is_backward:
        return None
    has_dim = call.effects.is_aten and (call.has("dim") or call.has("dims"))
    return _FORWARD.get(call.name, _along if has_dim else _guess)


def _fitted(found: Tensor | None, result: Tensor) -> Tensor | None:
    """Rules may leave out leading dimensions, as in broadcasting."""
    if found is None:
        return None
    sizes = zip(found.shape[::-1], result.shape[::-1], strict=False)
    if found.dim() > result.dim() or any(ours not in (1, size) for ours, size in sizes):
        raise Mixing(is_total=not result.dim())
    return _with_rank(found, result.dim())


def _views(call: Call, lookup: Lookup, results: list[Tensor]) -> list[Any]:
    source = call.tensors[0]
    if (found := lookup(source)) is None or not source.numel():
        return [None] * len(results)
    if call.name in ("detach", "alias", "_conj", "_neg_view"):
        return [found]
    if call.name == "as_strided":
        read = read_through_storage(Place.of(results[0]), [Place.of(source)], [found], NOBODY)
        return [owners.compact(read) if read.numel() else None]
    if call.name in ("view_as_real", "view_as_complex"):
        return [found[..., None] if call.name == "view_as_real" else across(found, [-1])[..., 0]]
    if call.name in RESHAPES:
        if source.numel() != results[0].numel():  # to another dtype
            return [across(found, [-1])]
        return [owners.reshaped(found, source.shape, results[0].shape)]
    views = call.with_tensors(lambda _: found.expand(source.shape)).run()
    return [owners.compact(each) if each.numel() else None for each in tensors_in(views)]


def _broadcast(call: Call, lookup: Lookup, result: Tensor) -> Tensor | None:
    if call.name == "copy":
        return lookup(call["src"])
    return merged(lookup(each) for each in call.tensors if each is not call.kwargs.get("out"))


def _named_dims(call: Call, rank: int) -> list[int]:
    given = call["dim"] if call.has("dim") else call["dims"]
    dims = [given] if isinstance(given, int) else given or range(rank)
    return sorted(dim % max(rank, 1) for dim in dims)


def _along(call: Call, lookup: Lookup, result: Tensor) -> Tensor | None:
    """For an op that mixes the dimensions it names. It may drop them, or add one."""
    parts = []
    for operand in call.tensors:
        if (found := lookup(operand)) is None:
            continue
        if found.dim() < result.dim():
            parts.append(found.unsqueeze(_named_dims(call, result.dim())[0]))
            continue
        dims = _named_dims(call, found.dim())
        is_total = all(result.shape[dim] == 1 for dim in dims if found.dim() == result.dim() > 0)
        found = across(found, dims, is_total)
        parts.append(found.squeeze(dims) if found.dim() > result.dim() else found)
    return merged(parts)


def _moving(call: Call, lookup: Lookup, result: Tensor) -> Tensor | None:
    """For an op that only moves elements, and so can move their owners too."""
    try:
        return _along(call, lookup, result)
    except Mixing:
        return owners.compact(call.with_tensors(indexing.in_full(lookup)).run())


def _repeat(call: Call, lookup: Lookup, result: Tensor) -> Tensor | None:
    found = _with_rank(lookup(call["self"]), result.dim())
    counts = zip(found.shape, call["repeats"], strict=True)
    return found.repeat([count if size > 1 else 1 for size, count in counts])


def _with_rank(found: Any, rank: int) -> Tensor:
    return found if found.dim() == rank else placed(found, rank - found.dim(), rank)


def _pad(call: Call, lookup: Lookup, result: Tensor) -> Tensor | None:
    found: Any = lookup(call["self"])
    pads = [pad * (found.shape[-1 - place // 2] > 1) for place, pad in enumerate(call["pad"])]
    return F.pad(found, pads, value=NOBODY)


def _leading(count: int) -> Rule:
    """For an op that keeps so many dimensions apart, and mixes the rest."""

    def rule(call: Call, lookup: Lookup, result: Tensor) -> Tensor | None:
        parts = []
        for found in map(lookup, call.tensors):
            if found is not None:
                kept = min(count, result.dim(), found.dim())
                found = across(found, range(kept, found.dim()), is_total=not result.dim())
                parts.append(placed(found.reshape(found.shape[:kept]), 0, result.dim()))
        return merged(parts)

    return rule


def _guess(call: Call, lookup: Lookup, result: Tensor) -> Tensor | None:
    """An unknown op is taken to keep the first dimension apart, or all if it keeps the shape."""
    owned = [each for each in call.tensors if lookup(each) is not None]
    if re.search("linalg|dist|cholesky|triangular", call.name):
        return _leading(min(each.dim() for each in owned) - 2)(call, lookup, result)
    if all(each.shape == result.shape for each in owned):
        return _broadcast(call, lookup, result)
    return _leading(1)(call, lookup, result)


def _product(call: Call, lookup: Lookup, result: Tensor) -> Tensor | None:
    *added, left, right = map(lookup, call.tensors[: 2 + ("add" in call.name)])
    is_matrix = call.name.endswith("mm")
    if left is not None:
        left = across(left, [-1], is_total=True)
        left = left if is_matrix else left[..., 0]
    if right is not None:
        right = across(right, [-2 if is_matrix else 0], is_total=True)
        right = right if is_matrix else right[0]
    return merged([*added, left, right])


def _convolution(call: Call, lookup: Lookup, result: Tensor) -> Tensor | None:
    """Samples may also lie in groups of channels, as where each has a kernel of its own."""
    if (found := lookup(call["input"])) is None:
        raise Mixing
    found, groups = across(found, range(2, found.dim())), call["groups"]
    if found.shape[1] == 1:
        return found
    found = across(found.unflatten(1, (groups, -1)), [2]).squeeze(2)
    return found.repeat_interleave(result.shape[1] // groups, 1)


def _layer_norm(call: Call, lookup: Lookup, result: Tensor) -> Tensor | None:
    return _leading(result.dim() - len(call["normalized_shape"]))(call, lookup, result)


def _batch_norm(call: Call, lookup: Lookup, result: Tensor) -> Tensor | None:
    """Instance norm comes here too, with the samples among the channels."""
    found = lookup(call["input"])
    is_training = call["training"] if call.has("training") else "_no_" not in call.name
    if found is None or not is_training:
        return found
    return across(found, [0, *range(2, found.dim())])


def _table(*rows: tuple[str, Rule]) -> dict[str, Rule]:
    return {name: rule for names, rule in rows for name in names.split()}


BATCH_NORMS = (
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
    "_batch_norm_with_update _batch_norm_no_update cudnn_batch_norm miopen_batch_norm"
)
_SPATIAL = r"pool[123]d|upsample_|(reflection|replication)_pad|scaled_dot_product"
_EXACT = _table(
    ("mm addmm bmm baddbmm mv addmv dot", _product),
    ("sum mean cumsum select_backward slice_backward glu_backward", _along),
    ("_softmax_backward_data _log_softmax_backward_data", _along),
    ("cat stack flip roll", _moving),
    ("repeat", _repeat),
    ("constant_pad_nd", _pad),
)
_FORWARD = _table(
    ("convolution _convolution", _convolution),
    ("native_layer_norm _fused_rms_norm", _layer_norm),
    (BATCH_NORMS, _batch_norm),
    ("native_group_norm pixel_shuffle pixel_unshuffle channel_shuffle", _leading(1)),
    ("renorm _weight_norm_interface", _guess),
    ("embedding index _unsafe_index index_select", indexing.read),
    ("index_put _index_put_impl _unsafe_index_put index_add index_copy", indexing.write),
    ("gather", indexing.gather),
    ("masked_select masked_scatter", indexing.masked),
    ("_pack_padded_sequence", indexing.pack),
    ("_embedding_bag _embedding_bag_forward_only", indexing.bag),
)
_ONLY_FIRST = frozenset(
    f"{BATCH_NORMS} native_layer_norm _fused_rms_norm native_group_norm _pack_padded_sequence "
    "_embedding_bag _embedding_bag_forward_only log_sigmoid_forward nll_loss_forward "
    "nll_loss2d_forward".split()
)
"""The other results are statistics and the like."""

"""The marks of an op's results, from those of its operands.

Samples may meet only in a *total*, and only linear ops may follow. Anything else would let one
sample change another's gradient:

    total = losses.sum()    # Kind.TOTAL
    total / 8               # still a total
    total.sqrt()            # Kind.ANY, which is refused if it gets a gradient
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from memfit.ops import kinds
from memfit.ownership import flow, indexing
from memfit.ownership.calls import OpCall, holds_whole_numbers
from memfit.ownership.owners import NOBODY, Mixing, filled
from memfit.samples.marks import Kind, Mark, Mixed, Owners, has_many_owners, is_kind

_SELECTORS = "condition", "mask", "index"


def marks_for(
    call: OpCall, marks: dict[int, Mark], results: list[Tensor], size: int, where: str
) -> list[Mark | None]:
    """`marks` go by the operands' ids, `size` is the batch's, and `where` names the op."""
    if ignored := _unread(call, marks):
        marks = {key: mark for key, mark in marks.items() if key not in ignored}
    counts = [mark for mark in marks.values() if is_kind(mark, Kind.COUNT)]
    rest = {key: mark for key, mark in marks.items() if not is_kind(mark, Kind.COUNT)}
    if not rest:
        return [_of_counts(counts[0], call) if counts else None] * len(results)
    if counts and call.name in kinds.ADDITIONS:
        terms = [(x, rest[id(x)]) for x in call.tensors if id(x) in rest]
        if all(x.requires_grad and is_kind(mark, Kind.TOTAL) for x, mark in terms):
            marks = rest  # the count is a metric, and changes no gradient
        elif all(x.numel() == 1 and isinstance(mark, Owners) for x, mark in terms):
            return [_of_counts(counts[0], call)]  # it is added up sample by sample
    scaled_at = None
    for mark in marks.values():
        if isinstance(mark, Owners):
            scaled_at = scaled_at or mark.scaled_at
        elif mark.kind is Kind.COUNT:
            if call.name not in ("mul", "div", "where") or not _is_linear(call, rest):
                return [mark.fully_mixed()] * len(results)
            scaled_at = mark.where
    if len(marks) == 1 and all(is_kind(mark, Kind.PAIRS) for mark in marks.values()):
        return _of_pairs(call, marks, results)
    if any(isinstance(mark, Mixed) for mark in rest.values()):
        return [_still_mixed(call, rest, result) for result in results]
    owned = {key: mark for key, mark in rest.items() if isinstance(mark, Owners)}
    scaled = {key: mark for key, mark in rest.items() if owned[key].scaled_at}
    if scaled_at and scaled and not _is_linear(call, scaled):
        return [Mixed(scaled_at)] * len(results)
    try:
        found = owners_of(call, {key: mark.numbers for key, mark in owned.items()}, results)
    except Mixing as mixing:
        return [_newly_mixed(call, owned, each, mixing.is_total, where) for each in results]
    found = [None if numbers is None else filled(numbers, size) for numbers in found]
    if call.name == "sort" and found[0] is not None:
        return [Owners(found[0]), _of_sorted_places(call, owned, found[0], where)]
    is_learned = _is_learned(call, owned)
    return [None if x is None else Owners(x, scaled_at, is_learned) for x in found]


def owners_of(
    call: OpCall, numbers: dict[int, Tensor], results: list[Tensor]
) -> list[Tensor | None]:
    return flow.owners_of(call, lambda x: numbers.get(id(x)), results, is_backward=False)


def _unread(call: OpCall, marks: dict[int, Mark]) -> set[int]:
    """The operands whose values don't get into the result."""
    if call.name == "_pack_padded_sequence":
        return {id(call["lengths"])}
    if call.name in kinds.FILLS:
        return {id(call.tensors[0])} - set(map(id, call.tensors[1:]))
    places = [*indexing.indices_in(call), call["offs"]]  # where a grouped product's groups end
    orders = {id(x) for x in places if is_kind(marks.get(id(x)), Kind.ORDER)}
    return set() if orders and isinstance(call.tensors[0], nn.Parameter) else orders


def _is_learned(call: OpCall, owned: dict[int, Owners]) -> bool:
    has_weights = any(x.requires_grad or isinstance(x, nn.Parameter) for x in call.tensors)
    return has_weights or any(mark.is_learned for mark in owned.values())


def _of_counts(count: Mark, call: OpCall) -> Mark:
    assert isinstance(count, Mixed)
    has_weights = any(x.requires_grad for x in call.tensors)
    return count.fully_mixed() if has_weights or indexing.indices_in(call) else count


def _of_sorted_places(call: OpCall, owned: dict[int, Owners], numbers: Tensor, where: str) -> Mark:
    before = owned[id(call["self"])].numbers
    is_across = before.dim() > 0 and before.shape[call["dim"]] > 1
    return Mixed(where, Kind.ORDER) if is_across else Owners(numbers)


def _newly_mixed(
    call: OpCall, owned: dict[int, Owners], result: Tensor, are_terms_apart: bool, where: str
) -> Mixed:
    if call.name in kinds.ADDITIONS:  # a loss that is added up sample by sample
        is_total = all(mark.numbers.numel() == 1 for mark in owned.values())
    else:
        is_sum = call.name in kinds.PRODUCTS or bool(kinds.SUMS.fullmatch(call.name))
        is_total = are_terms_apart and is_sum
    if is_total:
        # A loss adds up real numbers, even if it is only its labels that have owners.
        is_loss = bool(kinds.LOSSES.fullmatch(call.name))
        terms = [x for x in call.tensors if id(x) in owned or is_loss]
        is_learned = _is_learned(call, owned)
        is_whole = result.numel() == 1 and all(map(holds_whole_numbers, terms))
        if is_whole or (result.numel() == 1 and not is_learned):
            return Mixed(where, Kind.COUNT, is_whole=is_whole, is_learned=is_learned)
        return Mixed(where, Kind.TOTAL)
    if len(owned) == 2 and call.name in kinds.PRODUCTS | kinds.DISTANCES:
        return _paired(call, owned, result, where)
    if call.name == "count_nonzero" and result.numel() == 1:
        return Mixed(where, Kind.COUNT, is_whole=True, is_learned=_is_learned(call, owned))
    if call.name in ("linalg_vector_norm", "norm") and are_terms_apart:
        power = call["ord"] if call.has("ord") else call["p"] or 2
        return Mixed(where, Kind.TOTAL if power == 1 else Kind.NORM, power)
    # Real numbers are sorted to rank the samples, which lets one push another out.
    is_order = call.name in kinds.ORDERINGS and all(map(holds_whole_numbers, call.tensors))
    return Mixed(where, Kind.ORDER if is_order else Kind.ANY)


def _paired(call: OpCall, owned: dict[int, Owners], result: Tensor, where: str) -> Mixed:
    try:
        one, other = (owners_of(call, {k: x.numbers}, [result])[0] for k, x in owned.items())
    except Mixing:
        return Mixed(where)
    if one is None or other is None:
        return Mixed(where)
    return Mixed(where, Kind.PAIRS, alone=one.where(one == other, NOBODY))


def _of_pairs(call: OpCall, marks: dict[int, Mark], results: list[Tensor]) -> list[Mark | None]:
    ((key, pairs),) = marks.items()
    assert isinstance(pairs, Mixed)
    assert pairs.alone is not None
    only_moves = call.info.is_view or call.name in ("index", "diagonal_copy")
    if not only_moves and not call.is_aligned:
        return [pairs.fully_mixed()] * len(results)
    return [
        None if x is None else Owners(x) if x.min() != NOBODY else pairs._replace(alone=x)
        for x in owners_of(call, {key: pairs.alone}, results)
    ]


def _still_mixed(call: OpCall, marks: dict[int, Mark], result: Tensor) -> Mixed:
    if call.name in kinds.ADDITIONS:
        learned = {id(x): marks[id(x)] for x in call.tensors if x.requires_grad and id(x) in marks}
        if learned and all(is_kind(mark, Kind.TOTAL) for mark in learned.values()):
            marks = learned  # the other term has no gradient, and changes none
    mixed = [mark for mark in marks.values() if isinstance(mark, Mixed)]
    worst = min(mixed, key=lambda mark: mark.kind)
    if worst.kind is Kind.ORDER:
        is_alone = all(is_kind(mark, Kind.ORDER) for mark in marks.values())
        stays = is_alone and result.dtype != torch.bool  # a mask would drop samples
    elif worst.kind is Kind.PAIRS:
        stays = False
    elif worst.kind is Kind.NORM:
        is_power = call.name == "pow" and len(call.tensors) == 1 and call["exponent"] == worst.power
        return Mixed(worst.where, Kind.TOTAL if is_power else Kind.ANY)
    else:
        stays = not has_many_owners(marks.values()) and _is_linear(call, marks)
    return worst if stays else worst.fully_mixed()


def _is_linear(call: OpCall, marks: dict[int, Mark]) -> bool:
    """In the operands that have these marks, taken together."""
    if call.name in kinds.SCALINGS:
        factors = [x for x in call.tensors if id(x) in marks]
        is_rounded = call["rounding_mode"] is not None
        is_divisor = call.name == "div" and id(call["other"]) in marks
        return len(factors) == 1 and not is_divisor and not is_rounded
    selectors = [*indexing.indices_in(call), *(call[name] for name in _SELECTORS)]
    is_selected = any(id(x) in marks for x in selectors if x is not None)
    return call.info.is_view or (call.name in kinds.LINEAR and not is_selected)

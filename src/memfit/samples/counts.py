"""Under a clip, gives each sample its own count where the loss is divided by the batch's.

In `total / count`, one long sample would shrink the gradients of all others. So a count also has
an *own* value for each sample: what it would be if all samples were like that one. What it scales
gets a *correction*, a factor for each sample, which `rescaling` applies to the gradient. The values
of the forward pass stay as they are. For two samples with 1 and 3 tokens:

    count = mask.sum()    # 4, with the own values 2 and 6
    total / count         # has the correction 4/2 and 4/6

A mean has its count inside the op. A tensor with no graph, such as `mask / count`, hands its
correction on through linear ops, up to the first tensor that has one.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from memfit import _torch
from memfit.device import HOST
from memfit.ops import kinds
from memfit.ownership import owners
from memfit.ownership.calls import OpCall
from memfit.samples import marking
from memfit.samples.guesses import TensorState
from memfit.samples.marks import Kind, Mark, Mixed, Owners, is_kind

_MEAN = 1
"""ATen's number for `reduction="mean"`."""
_SUMS = "sum", "nansum", "mean", "count_nonzero"


class UncorrectableError(Exception):
    """No factor for each sample takes the other samples' counts out of an op's result."""


class _Facts(NamedTuple):
    own: Tensor | None = None
    """Of a count: its own values, stacked."""
    correction: Tensor | None = None
    """One that no node of the graph has taken yet."""
    targets: Tensor | None = None
    """Of a cross entropy that is not averaged yet: the own values of its number of targets."""
    among: int | None = None
    """Of rows that a mask has picked: from how many samples, if some have no row left."""
    counts_targets: bool = False
    """Whether it is declared to be the number of targets of the loss that it divides."""
    is_foreign: bool = False
    """Whether it may be a count that was taken before the block."""


_NONE = _Facts()


class _Operand(NamedTuple):
    value: Tensor
    """From before the op, which may write to it."""
    mark: Mark | None
    is_sure: bool
    """Whether the mark rests on no open guess."""
    needs_gradient: bool
    facts: _Facts


Operands = dict[int, _Operand]
"""By the ids of the call's tensors."""


class Counts:
    def __init__(self, size: int) -> None:
        self._size = size
        self._facts: Any = WeakIdKeyDictionary()
        self._scaled_in_place: Any = WeakIdKeyDictionary()
        """The corrections of storages, for the older views of a tensor without a graph."""

    def declare(self, count: Tensor, original: object) -> None:
        """That it is the number of targets. It is a copy of `original`, which may have facts."""
        facts = self._facts.get(original, _NONE) if isinstance(original, Tensor) else _NONE
        self._facts[count] = facts._replace(counts_targets=True)

    def is_same_for_all(self, count: Tensor) -> bool:
        own = self._facts.get(count, _NONE).own
        return own is not None and bool((own == count).all())

    def note_foreign(self, tensor: Tensor) -> None:
        """For a tensor from before the block. A single whole number is likely to be a count."""
        if tensor.dtype == torch.int64 and not tensor.dim():
            self._facts[tensor] = _Facts(is_foreign=True)

    def note_mean(self, rows: Tensor, numbers: Tensor, mean: Tensor) -> None:
        """For one that no op shows."""
        among = self._facts.get(rows, _NONE).among
        self._facts[mean] = _Facts(correction=self._of_rows(numbers, among, None, mean))

    def has_uneven_rows(self, tensor: Tensor, numbers: Tensor) -> bool:
        if self._facts.get(tensor, _NONE).among:
            return True
        if numbers.numel() in (1, self._size):
            return False
        rows = owners.row_counts(numbers, self._size)
        return len(rows[rows > 0].unique()) > 1

    def take_correction(self, tensor: Tensor) -> Tensor | None:
        """For the tensor's node, which applies it to all that follows from the tensor."""
        facts: _Facts = self._facts.get(tensor, _NONE)
        if facts.correction is not None:
            self._facts[tensor] = facts._replace(correction=None)
        return facts.correction

    def operands_of(self, call: OpCall, states: dict[int, TensorState]) -> Operands | None:
        """Call it before the op runs. None if the op has nothing to do with counts."""
        marks = {key: state.mark() for key, state in states.items()}
        is_concerned = (
            call.name in _SUMS
            or call.info.has_data_dependent_shape
            or bool(kinds.LOSSES.fullmatch(call.name))
            or all(x.numel() == 1 for x in call.tensors)
            or any(self._facts_of(x) is not _NONE for x in call.tensors)
            or any(is_kind(mark, Kind.COUNT) or _is_scaled(mark) for mark in marks.values())
        )
        if not is_concerned:
            return None
        return {
            id(x): _Operand(
                value=x.clone() if x is call.written else x,
                mark=marks.get(id(x)),
                is_sure=id(x) in states and states[id(x)].settled().sure is not None,
                needs_gradient=x.requires_grad and torch.is_grad_enabled(),
                facts=self._facts_of(x),
            )
            for x in call.tensors
        }

    def _facts_of(self, tensor: Tensor) -> _Facts:
        facts: _Facts = self._facts.get(tensor, _NONE)
        if not self._scaled_in_place or tensor.requires_grad or not _torch.is_ordinary(tensor):
            return facts
        correction = self._scaled_in_place.get(tensor.untyped_storage())
        return facts if correction is None else facts._replace(correction=correction)

    def follow(self, call: OpCall, operands: Operands, result: Tensor, mark: Mark | None) -> None:
        """`mark` is the result's."""
        self._facts.pop(result, None)
        if is_kind(mark, Kind.COUNT):
            is_declared = any(x.facts.counts_targets for x in operands.values())
            facts = _Facts(
                own=self._own_values(call, operands, result),
                counts_targets=is_declared and (call.name in kinds.COPIES or call.info.is_view),
            )
        elif isinstance(mark, Owners) or is_kind(mark, Kind.TOTAL):
            inherited = self._inherited_correction(call, operands)
            facts = _Facts(
                correction=_product([inherited, self._of_mean(call, operands, result, mark)]),
                targets=self._targets(call, operands),
                among=_picked_among(call, operands, result, mark),
            )
        else:
            return
        if result is call.written and _torch.is_ordinary(result):
            self._note_write(result, facts.correction, _has_graph(operands))
        if any(each is not None and each is not False for each in facts):
            self._facts[result] = facts

    def _note_write(self, target: Tensor, correction: Tensor | None, has_graph: bool) -> None:
        if correction is None:
            self._scaled_in_place.pop(target.untyped_storage(), None)
        elif _torch.base_of(target) is not None:
            raise UncorrectableError  # the rest of the base would need another
        elif not has_graph:
            self._scaled_in_place[target.untyped_storage()] = correction

    # The own values of a count

    def _own_values(self, call: OpCall, operands: Operands, result: Tensor) -> Tensor | None:
        """None where they can't be known, as after a sum over processes."""
        if not call.info.is_aten or call.info.is_random:
            return None
        if any(_is_scaled(x.mark) for x in operands.values()):
            return None
        first = operands[id(call.tensors[0])]
        if call.name in _SUMS and isinstance(first.mark, Owners):
            own = self._own_sums(call.name, first.value, first.mark.numbers)
            return own.to(result.dtype).reshape(-1, *result.shape)
        stacks = {}
        for key, operand in operands.items():
            if isinstance(operand.mark, Owners) and call.name in kinds.ADDITIONS:
                own = self._own_sums("sum", operand.value, operand.mark.numbers)
                stacks[key] = own.to(operand.value.dtype).reshape(-1, *operand.value.shape)
            elif operand.facts.own is not None and operand.mark is not None:
                stacks[key] = operand.facts.own
            elif operand.mark is not None:
                return None
        own = self._replayed(call, operands, stacks).reshape(-1, *result.shape)
        if call.name in ("clamp", "clamp_min", "maximum") and len(stacks) == 1:
            # A floor stands in for one sample's count, and an own value is that of a whole batch.
            (before,) = stacks.values()
            if before.shape == own.shape:
                own = torch.where(before == 0, own * self._size, own)
        return own

    def _own_sums(self, name: str, values: Tensor, numbers: Tensor) -> Tensor:
        if name == "count_nonzero":
            values = values != 0
        sums = owners.sums(values.nan_to_num() if name == "nansum" else values, numbers, self._size)
        if name != "mean":
            return sums * self._size
        elements = owners.row_counts(numbers, self._size) * (values.numel() // numbers.numel())
        return sums / elements.clamp_min(1).to(sums.device)

    def _replayed(self, call: OpCall, operands: Operands, stacks: dict[int, Tensor]) -> Tensor:
        """The op's result for each sample. It gets copies, since it may write to them."""
        if call.is_aligned and all(x.numel() == 1 for x in call.tensors):

            def column(x: Tensor) -> Tensor:
                value = stacks.get(id(x), operands[id(x)].value).reshape(-1)
                return value.expand(self._size).to(call.tensors[0].device, copy=True)

            whole: Tensor = call.with_tensors(column).run()
            return whole

        def result_for(sample: int) -> Any:
            values = {key: x.value for key, x in operands.items()}
            values |= {key: stack[sample] for key, stack in stacks.items()}
            found = call.with_tensors(lambda x: values[id(x)].clone()).run()
            return found if isinstance(found, Tensor) else found[0]

        return torch.stack([result_for(sample) for sample in range(self._size)])

    # The correction of what a count has scaled

    def _inherited_correction(self, call: OpCall, operands: Operands) -> Tensor | None:
        if call.name in kinds.SCALINGS:
            return _of_product(call, operands)
        if call.name == "where" and is_kind(operands[id(call["condition"])].mark, Kind.COUNT):
            return _of_choice(call, operands)
        corrections = [x.facts.correction for x in operands.values()]
        correction = next((each for each in corrections if each is not None), None)
        # What has no graph and is only added or joined to a graph changes no gradient.
        if correction is None or (_has_graph(operands) and call.name in kinds.LINEAR):
            return None
        if not call.info.is_view and call.name not in kinds.LINEAR:
            raise UncorrectableError
        # It must hold for every term, as it does for a zero.
        if any(isinstance(call[name], int | float) and call[name] for name in ("other", "value")):
            raise UncorrectableError
        for operand in operands.values():
            own = operand.facts.correction
            if own is None and operand.value.is_floating_point() and operand.value.any():
                raise UncorrectableError
            if own is not None and not torch.equal(own, correction):
                raise UncorrectableError
        return correction

    def _of_mean(
        self, call: OpCall, operands: Operands, result: Tensor, mark: Mark | None
    ) -> Tensor | None:
        is_loss = bool(kinds.LOSSES.fullmatch(call.name))
        if call.name != "mean" and not (is_loss and call["reduction"] == _MEAN):
            return None
        if isinstance(mark, Owners) and result.dim():  # a mean within each sample
            return None
        if (numbers := _owners_of_terms(call, operands)) is None:
            return None
        among = max(x.facts.among or 0 for x in operands.values())
        counts = self._target_weights(call, numbers) if call.name.startswith("nll_loss") else None
        return self._of_rows(numbers, among, counts, result)

    def _of_rows(
        self, numbers: Tensor, among: int | None, counts: Tensor | None, mean: Tensor
    ) -> Tensor | None:
        """Turns a mean over rows, or by `counts`, into the mean over samples of their own means."""
        rows = owners.row_counts(numbers, self._size)
        counts, present = rows if counts is None else counts, int(rows.count_nonzero())
        if not among and ((counts == counts.max()).to(HOST) | (rows == 0)).all():
            return None
        return _ratio(counts.sum(), counts * (among or present), mean).to(mean.device)

    def _targets(self, call: OpCall, operands: Operands) -> Tensor | None:
        if call.name.startswith("nll_loss"):
            numbers = _owners_of_terms(call, operands)
            if numbers is None or call["reduction"] == _MEAN:
                return None
            return self._target_weights(call, numbers) * self._size
        known = [x.facts.targets for x in operands.values() if x.facts.targets is not None]
        return torch.stack(known).sum(0) if known else None

    def _target_weights(self, call: OpCall, numbers: Tensor) -> Tensor:
        """Each sample's part of what `nll_loss` divides by."""
        target = call["target"]
        weights = target != call["ignore_index"]
        if call["weight"] is not None:
            weights = call["weight"][target.long() * weights] * weights
        return owners.sums(weights, numbers, self._size)


def _is_scaled(mark: Mark | None) -> bool:
    return isinstance(mark, Owners) and mark.scaled_at is not None


def _has_graph(operands: Operands) -> bool:
    return any(x.needs_gradient for x in operands.values())


def _of_product(call: OpCall, operands: Operands) -> Tensor | None:
    factors = []
    for key, operand in operands.items():
        others = {k: x for k, x in operands.items() if k != key}
        is_divisor = call.name == "div" and key == id(call["other"])
        divides_total = is_divisor and any(is_kind(x.mark, Kind.TOTAL) for x in others.values())
        if operand.facts.is_foreign and divides_total:
            raise UncorrectableError
        if is_kind(operand.mark, Kind.COUNT):
            own = _own_count(operand, others)
            pair = (operand.value, own) if is_divisor else (own, operand.value)
            factors.append(_ratio(*pair, like=call.tensors[0]))
        elif operand.facts.correction is not None:
            if is_divisor or "add" in call.name:
                raise UncorrectableError
            factors.append(operand.facts.correction)
        elif _is_scaled(operand.mark) and _has_graph(others):
            raise UncorrectableError  # the other factor's gradient would read the batch's count
    return _product(factors)


def _own_count(count: _Operand, others: Operands) -> Tensor:
    targets = [x.facts.targets for x in others.values() if x.facts.targets is not None]
    own = targets[0] if count.facts.counts_targets and targets else count.facts.own
    # Real numbers that only have the batch's size may be shared, as the weights of classes are.
    is_doubtful = isinstance(count.mark, Mixed) and not count.mark.is_whole and not count.is_sure
    if own is None or is_doubtful or count.value.numel() != 1:
        raise UncorrectableError
    return own


def _of_choice(call: OpCall, operands: Operands) -> Tensor | None:
    """As in `where(count > 0, total / count, 0)`. A sample that would get the constant gets 0."""
    condition = operands[id(call["condition"])]
    agrees = _own_count(condition, {}).flatten() == condition.value.reshape(())
    names = ("self", "other") if condition.value else ("other", "self")
    taken, spurned = (operands.get(id(call[name])) for name in names)
    if spurned and spurned.needs_gradient and not agrees.all():
        raise UncorrectableError
    return _product([agrees.float(), taken.facts.correction if taken else None])


def _owners_of_terms(call: OpCall, operands: Operands) -> Tensor | None:
    numbers = {key: x.mark.numbers for key, x in operands.items() if isinstance(x.mark, Owners)}
    if not numbers:
        return None
    if call.name.startswith("nll_loss") and call["target"].dim():
        return marking.owners_of(call, numbers, [call["target"]])[0]
    return max(numbers.values(), key=Tensor.numel)


def _picked_among(
    call: OpCall, operands: Operands, result: Tensor, mark: Mark | None
) -> int | None:
    """A sample that has no row left still counts for the mean over samples."""
    if not isinstance(mark, Owners) or not result.dim():
        return None
    marked = [(x.mark.numbers, x.facts) for x in operands.values() if isinstance(x.mark, Owners)]
    masks = [x for x in call.tensors if x.dtype in kinds.MASK_DTYPES and operands[id(x)].mark]
    is_picked = call.info.has_data_dependent_shape and (masks or call.name != "index")
    if not is_picked and not any(facts.among for _, facts in marked):
        return None
    left = owners.count_of(mark.numbers)
    for numbers, facts in marked:
        before = owners.count_of(numbers)
        if (is_picked and before > left) or (facts.among and before == left):
            return facts.among or before
    return None


def _ratio(above: Tensor, below: Tensor, like: Tensor) -> Tensor:
    """A sample that counts nothing has no loss."""
    device = (above if above.numel() > below.numel() else below).device
    is_double = torch.float64 in (like.dtype, above.dtype, below.dtype)
    dtype = torch.float64 if is_double else torch.float32
    above, below = (x.flatten().to(device, dtype) for x in (above, below))
    return (above / below).nan_to_num(0, 0, 0)


def _product(factors: list[Any]) -> Tensor | None:
    product = None
    for factor in factors:
        if factor is not None:
            product = factor if product is None else product * factor.to(product.device)
    return product

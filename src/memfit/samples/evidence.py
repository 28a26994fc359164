"""Decides a guess by how an op lines the guessed rows up with the samples.

Rows that meet their own samples are a batch. Rows that meet an axis of a weight, or one which each
sample has for itself, as positions meet a sequence, are shared: otherwise the program would fail
with any other batch size. Rows that make a new axis, as in `a @ b.T`, prove nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from memfit.ops import kinds
from memfit.ownership import indexing
from memfit.ownership.calls import OpCall
from memfit.ownership.owners import NOBODY, are_several, varying
from memfit.samples.guesses import UNMARKED, Guess, GuessedMark, TensorState
from memfit.samples.marks import Mark, Owners
from memfit.tape.writes import is_parameter_or_view

Axis = int | str
"""A dimension of the result, counted from its end, or a name for one that the op sums over."""


def shows_a_batch(sure: Mark | None, entry: GuessedMark) -> bool:
    """From the marks of a result."""
    if not isinstance(sure, Owners) or not isinstance(entry.mark, Owners) or entry.rows is None:
        return False
    return are_several(sure.numbers.where(sure.numbers == entry.rows, NOBODY))


def shows_sharing(call: OpCall, states: dict[int, TensorState], guess: Guess, size: int) -> bool:
    """From the states of the operands."""
    if _is_looked_up(call, states, guess, size):
        return True
    operands = [_Operand(x, axes, states.get(id(x), UNMARKED)) for x, axes in _lined_up(call)]
    guessed = [each for each in operands if each.state.rows_of(guess) is not None]
    others = [each for each in operands if each.state.rows_of(guess) is None]
    samples = [each for each in others if isinstance(each.state.sure, Owners)]
    weights = [each for each in others if each.is_weight]
    batch_axes = {axis for each in samples for axis in each.batch_axes}
    for operand in guessed:
        row_axes = operand.axes_along(operand.state.rows_of(guess))
        is_fixed_matrix = call.name in kinds.PRODUCTS and not operand.tensor.requires_grad
        has_lower_rank = any(each.tensor.dim() > len(guess.shape) for each in samples)
        if row_axes & batch_axes or (
            guess.is_like_input and not is_fixed_matrix and not has_lower_rank
        ):
            continue
        if not row_axes:
            # One row was taken, and the samples lie along the next dimension: an RNN's state.
            is_stacked = len(guess.shape) > 2 and guess.shape[1] == size
            if is_stacked and batch_axes and all(map(operand.has_values_along, batch_axes)):
                return True
            continue
        if all(any(each.owns(axis) for each in samples + weights) for axis in row_axes):
            return True
        has_more_axes = any(each.tensor.numel() > size * size for each in samples)
        if is_fixed_matrix and guess.shape == (size, size) and has_more_axes:
            return True  # it acts within each sample, as a graph's adjacency does
    return False


def _is_looked_up(call: OpCall, states: dict[int, TensorState], guess: Guess, size: int) -> bool:
    """As in `class_weights[labels]`."""
    if call.name not in kinds.INDEXING or len(guess.shape) != 1:
        return False
    table, index, *_ = call.tensors
    of_table, of_index = (states.get(id(x), UNMARKED) for x in (table, index))
    is_table = table.dim() == 1 and table.is_floating_point() and guess in of_table.guessed
    if not is_table or of_table.sure or guess in of_index.guessed or index.dtype == torch.bool:
        return False
    is_label = isinstance(of_index.mark(), Owners)
    return is_label and (of_index.sure is not None or not indexing.is_permutation(index, size))


class _Operand(NamedTuple):
    tensor: Tensor
    axes: Sequence[Axis]
    """Of its dimensions."""
    state: TensorState

    @property
    def is_weight(self) -> bool:
        return self.state.mark() is None and (self.is_parameter or self.tensor.requires_grad)

    @property
    def is_parameter(self) -> bool:
        return is_parameter_or_view(self.tensor)

    @property
    def batch_axes(self) -> set[Axis]:
        sure = self.state.sure
        return self.axes_along(sure.numbers if isinstance(sure, Owners) else None)

    def axes_along(self, owners: Tensor | None) -> set[Axis]:
        return set() if owners is None else {self.axes[dim] for dim in varying(owners)}

    def has_values_along(self, axis: Axis) -> bool:
        if axis not in self.axes:
            return False
        dim = self.axes.index(axis)
        return self.tensor.shape[dim] > 1 and self.tensor.stride(dim) != 0

    def owns(self, axis: Axis) -> bool:
        """Not if it has the axis from other guessed rows, or was only copied along it."""
        is_borrowed = any(axis in self.axes_along(x.rows) for x in self.state.guessed.values())
        if is_borrowed or not self.has_values_along(axis):
            return False
        first = self.tensor.narrow(self.axes.index(axis), 0, 1).expand_as(self.tensor)
        return self.is_parameter or not torch.equal(first, self.tensor)


def _lined_up(call: OpCall) -> list[tuple[Tensor, Sequence[Axis]]]:
    """The operands, each with the axes of its dimensions."""
    last: list[list[Axis]]
    if call.name in kinds.PRODUCTS:
        is_matrix = call.name in kinds.MATRIX_PRODUCTS
        last = [[-2, "inner"], ["inner", -1]] if is_matrix else [[-1, "inner"], ["inner"]]
        last = [[], *last] if "add" in call.name else last
    elif call.name in kinds.DISTANCES:
        last = [[-2, "inner"], [-1, "inner"]]
    elif kinds.is_attention(call.name):
        last = [[-2, "inner"], [-1, "inner"], [-1, "value"]]
    elif call.name.startswith(("nll_loss", "multi_margin_loss")):
        rest: list[Axis] = [*range(2 - call.tensors[0].dim(), 0)]
        last = [["row", "class", *rest], ["row", *rest], ["class"]]
    elif call.name in ("_thnn_fused_gru_cell", "_thnn_fused_lstm_cell"):  # on accelerators
        last = [[-2, "gate"], [-2, "gate"], [-2, -1], ["gate"], ["gate"]]
    elif not _broadcasts(call):
        return []
    else:
        last = []
    last += [[]] * len(call.tensors)
    return [
        (x, [*range(-x.dim(), -len(own)), *own[max(len(own) - x.dim(), 0) :]])
        for x, own in zip(call.tensors, last, strict=False)
    ]


def _broadcasts(call: OpCall) -> bool:
    is_named = call.name in ("cat", "stack") or call.name in kinds.LAYER_NORMS
    return call.is_aligned or is_named or bool(kinds.LOSSES.fullmatch(call.name))

"""Finds the nodes of autograd's graph at which samples meet parameters, and marks their gradients.

Such a node has a result with owners, and an edge that leads to a parameter through no such result.
In `relu(x @ w.T)` that is the node of the product. Only its gradient for `w.T` is followed on, so
the rest of backward runs with no bookkeeping.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from memfit import _torch
from memfit.samples.backward import Backward, is_nonzero
from memfit.samples.errors import SampleError
from memfit.samples.guesses import TensorState
from memfit.samples.marks import Kind, Mark, Mixed, Owners, is_kind
from memfit.samples.owners import NOBODY
from memfit.samples.shares import Uniform

Gradients = tuple[Tensor | None, ...]
_ADDITIONS = "AddBackward0", "SubBackward0"


@dataclass
class _Note:
    states: dict[int, TensorState] = field(default_factory=dict)
    """By the place of the result."""
    leads_to_parameter: bool | None = None
    is_hooked: bool = False
    shared: list[bool] = field(default_factory=list)
    """For each edge, whether it leads to a parameter through no marked result."""
    adds_scalars: bool = False
    is_term: bool = False
    """Whether only additions lie between it and a total."""
    is_raised: bool = False
    """Whether it is raised to a power, which may turn a norm into a total."""
    is_recomputed: bool = False

    def mark(self, place: int) -> Mark | None:
        return self.states[place].mark() if place in self.states else None

    def refuses(self, mark: Mark | None) -> bool:
        """If it gets a gradient."""
        is_root = is_kind(mark, Kind.NORM) and not self.is_raised
        return is_root or is_kind(mark, Kind.ANY, Kind.PAIRS)


class ParameterEdges:
    def __init__(
        self, leaves: Collection[Any], backward: Backward, keep: Callable[[Any], object]
    ) -> None:
        """`leaves` are the parameters' nodes. `keep` is given each hook's handle."""
        self._leaves, self._backward, self._keep = leaves, backward, keep
        self._key = object()
        self._penalized: set[int] = set()
        """The samples to whose term of the loss a scalar from the weights was added."""

    def note(self, tensor: Tensor, state: TensorState) -> None:
        """Call it when a tensor is used, since only then is its node sure to be there."""
        if (node := tensor.grad_fn) is None:
            return
        note = self._note_of(node)
        is_new, note.states[tensor.output_nr] = not note.states, state
        if is_new:
            note.adds_scalars = tensor.numel() == 1 and node.name() in _ADDITIONS
            note.is_recomputed = _torch.backward_pass_id() >= 0
            if note.adds_scalars:
                self._note_addition(node, state.mark())
            elif node.name() == "PowBackward0":
                self._note_of(node.next_functions[0][0]).is_raised = True
        if note.is_hooked:
            return
        # While a guess is open, so is the question of which edges are shared.
        is_doubtful = bool(state.guessed) or note.refuses(state.sure)
        if is_doubtful or (is_new and any(map(self._is_shared, node.next_functions))):
            note.is_hooked = True
            self._keep(node.register_prehook(functools.partial(self._enter, note)))
            self._keep(node.register_hook(functools.partial(self._leave, note)))

    def knows(self, tensor: Tensor) -> bool:
        return tensor.output_nr in self._note_of(tensor.grad_fn).states

    def _note_addition(self, node: Any, mark: Mark | None) -> None:
        """To find a penalty that a total starts from, as in `sum(losses, penalty)`."""
        pending = [node] if is_kind(mark, Kind.TOTAL) else []
        while pending:
            for term, _ in pending.pop().next_functions:
                if term and (note := self._note_of(term)).adds_scalars and not note.is_term:
                    note.is_term = True
                    pending.append(term)
                    own = note.mark(0)
                    if isinstance(own, Owners) and any(map(self._is_shared, term.next_functions)):
                        self._penalized.add(int(own.numbers))

    def _note_of(self, node: Any) -> _Note:
        """Notes live and die with their nodes."""
        note: _Note = node.metadata.get(self._key) or node.metadata.setdefault(self._key, _Note())
        return note

    def _is_shared(self, edge: tuple[Any, int]) -> bool:
        pending = [edge]
        while pending:
            if self._answer(pending[-1]) is not None:
                pending.pop()
                continue
            node = pending[-1][0]
            answers = [(self._answer(each), each) for each in node.next_functions]
            found = any(answer for answer, _ in answers)
            unknown = [] if found else [each for answer, each in answers if answer is None]
            if not unknown:
                self._note_of(node).leads_to_parameter = found
            pending += unknown
        return bool(self._answer(edge))

    def _answer(self, edge: tuple[Any, int]) -> bool | None:
        node, place = edge
        if node is None or not node.next_functions:
            return node in self._leaves
        note = self._note_of(node)
        return False if note.mark(place) else note.leads_to_parameter

    def _enter(self, note: _Note, gradients: Gradients) -> Gradients | None:
        """A mixed result is refused only here, once it is known to reach the loss."""
        marks = [note.mark(place) for place in range(len(gradients))]
        edges = _torch.running_node().next_functions
        note.shared = [*map(self._is_shared, edges)] if any(marks) else []
        meets_parameter = any(note.shared)
        with _torch.without_dispatch_modes():
            for place, (gradient, mark) in enumerate(zip(gradients, marks, strict=True)):
                is_weighted = meets_parameter and isinstance(mark, Mixed) and not note.adds_scalars
                if gradient is None or not (is_weighted or note.refuses(mark)):
                    continue
                if isinstance(mark, Mixed) and mark.alone is not None and not is_weighted:
                    is_read = is_nonzero(gradient * (mark.alone == NOBODY).to(gradient.device))
                else:  # a reentrant checkpoint sends zeros through the results that were not used
                    is_read = not note.is_recomputed or is_nonzero(gradient)
                if is_read:
                    raise note.states[place].error()
            # With grad mode on, its ops are a forward pass for a later backward pass.
            if not meets_parameter or torch.is_grad_enabled():
                return None
            is_penalty = note.is_term and len(self._penalized) == 1
            pairs = zip(gradients, marks, strict=True)
            return tuple(self._marked(x, mark, is_penalty) for x, mark in pairs)

    def _marked(
        self, gradient: Tensor | None, mark: Mark | None, is_penalty: bool
    ) -> Tensor | None:
        """An alias, since other nodes may have been given the same tensor."""
        if gradient is None or mark is None or not gradient.numel():
            return gradient
        alias, marks = gradient.detach(), self._backward.marks
        if isinstance(mark, Mixed) or is_penalty:
            marks[alias] = Uniform(gradient, self._backward.batch)
            return alias
        unowned = mark.numbers == NOBODY
        if unowned.any() and is_nonzero(gradient * unowned.to(gradient.device)):
            raise SampleError(
                f"{_torch.running_node().name()} has rows that belong to no one sample, and the "
                "loss depends on them. Run shared rows through the layer apart from the samples'."
            )
        marks[alias] = mark.numbers
        return alias

    def _leave(self, note: _Note, gradients: Gradients, _: Gradients) -> Gradients | None:
        """Only the gradients on their way to a parameter are followed further."""
        if not any(note.shared):
            return None
        with _torch.without_dispatch_modes():
            return tuple(
                x.detach() if x is not None and not stays and x in self._backward.marks else x
                for x, stays in zip(gradients, note.shared, strict=True)
            )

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
from memfit.ownership.owners import NOBODY
from memfit.samples.backward import Backward, is_nonzero
from memfit.samples.errors import SampleError
from memfit.samples.guesses import TensorState
from memfit.samples.marks import Kind, Mark, Mixed, Owners, is_kind
from memfit.samples.rescaling import Gradients, Rescaling, corrected
from memfit.samples.shares import Uniform

_ADDITIONS = "AddBackward0", "SubBackward0"

_REENTRANT = (
    "A reentrant checkpoint adds up losses that are divided by a count. Checkpoint it with "
    "use_reentrant=False, or add them up outside."
)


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
    rescaling: Rescaling | None = None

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
        self._carrying: _Note | None = None
        """Of the running node, if it carries a correction to its edges."""

    def note(self, tensor: Tensor, state: TensorState, correction: Tensor | None) -> None:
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
        # A node that carries a correction and recomputes its forward pass has that one already.
        if correction is not None and not self._carrying:
            self._rescaling_of(node).corrections[tensor.output_nr] = correction
        if note.is_hooked:
            return
        # While a guess is open, so is the question of which edges are shared.
        is_doubtful = bool(state.guessed) or note.refuses(state.sure)
        if is_doubtful or (is_new and any(map(self._is_shared, node.next_functions))):
            self._hook(node, note)

    def _hook(self, node: Any, note: _Note) -> None:
        if not note.is_hooked:
            note.is_hooked = True
            self._keep(node.register_prehook(functools.partial(self._enter, note)))
            self._keep(node.register_hook(functools.partial(self._leave, note)))

    def _rescaling_of(self, node: Any) -> Rescaling:
        note = self._note_of(node)
        self._hook(node, note)
        note.rescaling = note.rescaling or Rescaling()
        return note.rescaling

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
            if torch.is_grad_enabled():
                return None
            if meets_parameter and self._carrying:
                raise SampleError(_REENTRANT)
            if note.rescaling:
                owners = [self._owners_of(note, place) for place in range(len(gradients))]
                gradients = note.rescaling.enter(gradients, owners)
                if note.rescaling.carried is not None:
                    self._carrying = note
            if not meets_parameter:
                return gradients
            pairs = zip(gradients, marks, strict=True)
            return tuple(self._marked(note, x, mark) for x, mark in pairs)

    def _owners_of(self, note: _Note, place: int) -> Tensor | None:
        """None for a total, also for one that so far has a penalty and a single sample's loss."""
        mark = note.mark(place)
        return mark.numbers if isinstance(mark, Owners) and not self._is_penalty(note) else None

    def _is_penalty(self, note: _Note) -> bool:
        return note.is_term and len(self._penalized) == 1

    def _marked(self, note: _Note, gradient: Tensor | None, mark: Mark | None) -> Tensor | None:
        """An alias, since other nodes may have been given the same tensor."""
        if gradient is None or mark is None or not gradient.numel():
            return gradient
        alias, marks = gradient.detach(), self._backward.marks
        if isinstance(mark, Mixed) or self._is_penalty(note):
            correction = note.rescaling.carried if note.rescaling else None
            marks[alias] = Uniform(gradient, self._backward.batch, correction)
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
        with _torch.without_dispatch_modes():
            if any(note.shared):
                gradients = tuple(
                    x.detach() if x is not None and not stays and x in self._backward.marks else x
                    for x, stays in zip(gradients, note.shared, strict=True)
                )
            if self._carrying is not note:
                return gradients
            self._carrying = None
            correction = note.rescaling.carried if note.rescaling else None
            assert correction is not None
            pairs = zip(gradients, _torch.running_node().next_functions, strict=True)
            return tuple(x if x is None else self._carry(x, correction, edge) for x, edge in pairs)

    def _carry(self, gradient: Tensor, correction: Tensor, edge: tuple[Any, int]) -> Tensor:
        """Gives the gradient that autograd is to send along the edge."""
        node, place = edge
        if node is None or not (note := self._note_of(node)).mark(place):
            return gradient
        if (owners := self._owners_of(note, place)) is not None:
            return corrected(gradient, owners, correction)
        self._rescaling_of(node).arrivals.setdefault(place, []).append((gradient, correction))
        return torch.zeros_like(gradient)

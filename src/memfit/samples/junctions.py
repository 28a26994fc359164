"""Finds the nodes of autograd's graph at which samples meet parameters, and marks their gradients.

Such a node has a result with owners, and an edge that leads to a parameter through no such result.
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
from memfit.samples.forward import Mark, Mixed, Owners
from memfit.samples.owners import NOBODY
from memfit.samples.shares import Even

Gradients = tuple[Tensor | None, ...]


@dataclass
class _Note:
    marks: dict[int, Mark] = field(default_factory=dict)
    """By the place of the result."""
    leads_to_parameter: bool | None = None

    def mark(self, place: int) -> Mark | None:
        mark = self.marks.get(place)
        return None if isinstance(mark, Owners) and mark.is_void else mark


class Junctions:
    def __init__(
        self, leaves: Collection[Any], backward: Backward, keep: Callable[[Any], object]
    ) -> None:
        """`leaves` are the parameters' nodes. `keep` is given each hook's handle."""
        self._leaves, self._backward, self._keep = leaves, backward, keep
        self._key = object()

    def note(self, tensor: Tensor, mark: Mark) -> None:
        """Call it when a tensor is used, since only then is its node sure to be there."""
        if (node := tensor.grad_fn) is None:
            return
        note = self._note_of(node)
        is_new, old = not note.marks, note.marks.get(tensor.output_nr)
        note.marks[tensor.output_nr] = mark
        if isinstance(mark, Mixed) and not mark.is_total and old != mark:
            self._keep(node.register_prehook(functools.partial(_refuse, mark)))
        if not is_new or not any(shared := [*map(self._is_shared, node.next_functions)]):
            return
        if isinstance(mark, Mixed) and not (_is_penalty(tensor) and mark.is_total):
            raise mark.error()
        self._keep(node.register_prehook(functools.partial(self._enter, note)))
        self._keep(node.register_hook(functools.partial(self._leave, note, shared)))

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
        if torch.is_grad_enabled():  # its ops are a forward pass for a later backward pass
            return None
        with _torch.without_dispatch_modes():
            return tuple(self._marked(x, note.mark(place)) for place, x in enumerate(gradients))

    def _marked(self, gradient: Tensor | None, mark: Mark | None) -> Tensor | None:
        """An alias, since other nodes may have been given the same tensor."""
        if gradient is None or mark is None or not gradient.numel():
            return gradient
        alias, marks = gradient.detach(), self._backward.marks
        if isinstance(mark, Mixed):
            marks[alias] = Even(gradient, self._backward.batch)
            return alias
        unowned = mark.numbers == NOBODY
        if unowned.any() and is_nonzero(gradient * unowned.to(gradient.device)):
            raise SampleError(
                f"{_torch.running_node().name()} has rows that belong to no one sample, and the "
                "loss depends on them. Run shared rows through the layer apart from the samples'."
            )
        marks[alias] = mark.numbers
        return alias

    def _leave(
        self, note: _Note, shared: list[bool], gradients: Gradients, _: Gradients
    ) -> Gradients | None:
        """Only the gradients on their way to a parameter are followed further."""
        if not any(map(note.mark, note.marks)):
            return None
        with _torch.without_dispatch_modes():
            return tuple(
                x.detach() if x is not None and not stays and x in self._backward.marks else x
                for x, stays in zip(gradients, shared, strict=True)
            )


def _is_penalty(tensor: Any) -> bool:
    return tensor.numel() == 1 and tensor.grad_fn.name() in ("AddBackward0", "SubBackward0")


def _refuse(mark: Mixed, gradients: Gradients) -> None:
    raise mark.error()

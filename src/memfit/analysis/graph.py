"""The part of autograd's graph that one call has built, in the order in which it will run.

A plan frees each tensor at its last use, so the order matters. Of the nodes whose gradients are all
there, the engine runs the one that was made last. For `loss = f(x) + g(x)` that gives add, g, f,
and only then whatever made `x`.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import re
from collections import Counter
from typing import Any

from torch import Tensor

from memfit import _torch


def is_accumulator(node: Any) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def _before_casts(node: Any) -> Any:
    """Accelerate returns float32 copies of a model's outputs, also of those that the loss is of."""
    while type(node).__name__ == "ToCopyBackward0":
        node = node.next_functions[0][0]
    return node


class Graph:
    def __init__(self, outputs: list[Tensor], *sequence_numbers: range) -> None:
        """Each thread that has made nodes for the call numbers them by itself."""
        self._sequence_numbers = sequence_numbers
        self._known_successors: dict[Any, list[Any]] = {}
        outputs = [output for output in outputs if self.is_ours(output.grad_fn)]
        losses = [output for output in outputs if output.numel() == 1]
        behind_a_loss = self._dependencies(losses)
        self.roots = losses + [
            output
            for output in outputs
            if output.numel() != 1 and _before_casts(output.grad_fn) not in behind_a_loss
        ]
        """Where backward is taken to start. Logits that come with their loss are not among them."""
        self.order = self._engine_order()

    def is_ours(self, node: Any) -> bool:
        if node is None:
            return False
        number = _torch.sequence_number(node)
        for made in self._sequence_numbers:
            if number in made:
                return True
        return is_accumulator(node)

    def _successors(self, node: Any) -> list[Any]:
        if (found := self._known_successors.get(node)) is None:
            _torch.free_iteratively(node)
            found = [successor for successor, _ in node.next_functions if self.is_ours(successor)]
            self._known_successors[node] = found
        return found

    def _dependencies(self, roots: list[Tensor]) -> Counter[Any]:
        """For each node that the roots lead to, how many edges end in it."""
        counts: Counter[Any] = Counter({root.grad_fn: 0 for root in roots})
        pending = list(counts)
        while pending:
            for successor in self._successors(pending.pop()):
                if successor not in counts:
                    pending.append(successor)
                counts[successor] += 1
        return counts

    def _engine_order(self) -> list[Any]:
        """Of the nodes that are ready the engine takes the latest, and accumulators before all."""
        waiting, arrivals = self._dependencies(self.roots), itertools.count()

        def entry(node: Any) -> tuple[int, int, Any]:
            return -_torch.sequence_number(node), next(arrivals), node

        ready = sorted(entry(node) for node, count in waiting.items() if count == 0)
        order = []
        while ready:
            node = heapq.heappop(ready)[2]
            order.append(node)
            for successor in self._successors(node):
                waiting[successor] -= 1
                if waiting[successor] == 0:
                    heapq.heappush(ready, entry(successor))
        return order


@functools.lru_cache(maxsize=4096)
def op_name(node: str, is_generated: bool) -> str:
    """The forward op, from the name of its node."""
    name = re.sub(r"Backward\d*$", "", node)
    if not is_generated:
        return name
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\dD)(?=[A-Z])", "_", name).lower()

"""What a backward pass is for, as far as that shows before it runs.

An update can't be undone, and whether `step()` will follow is known only afterwards. But a pass
for a saliency map or an adversarial example gives itself away: it asks for the gradient of an
input. A gradient hook can't see that, so the graph is looked at when the pass starts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from memfit import _torch
from memfit._torch import optim_hooks


@dataclass(eq=False)
class _Pass:
    to_come: set[int]
    """The ids of the leaves that have yet to get their gradient from it."""
    inputs: set[int]
    """The ids of its leaves that are no parameters."""


_running: list[_Pass] = []
"""There are several where a reentrant checkpoint runs a pass of its own, or threads do."""


def around_backward(roots: Iterable[Any], run: Callable[[], Any]) -> Any:
    leaves = optim_hooks.leaves_below(roots)
    # A checkpoint's own pass ends in stand-ins for the region's inputs, which say nothing.
    this = _Pass(set(map(id, leaves)), set() if _torch.in_backward() else input_ids(leaves))
    del leaves  # the pass may free them
    try:
        _running.append(this)
        return run()
    finally:
        if this in _running:
            _running.remove(this)


def input_ids(tensors: Iterable[Tensor]) -> set[int]:
    """Of those that get a gradient of their own, and are no parameters."""
    leaves = (tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf)
    return {id(leaf) for leaf in leaves if not isinstance(leaf, nn.Parameter)}


def running_inputs() -> set[int]:
    return set().union(*(each.inputs for each in list(_running)))


def note_gradient(leaf: Tensor) -> bool:
    """Returns whether it is the last, which it is not if an outer pass leads to the leaf too."""
    expecting = [each for each in list(_running) if id(leaf) in each.to_come]
    if expecting:
        expecting[-1].to_come.discard(id(leaf))
    return len(expecting) == 1

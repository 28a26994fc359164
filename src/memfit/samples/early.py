"""Under a clip, follows the ops before the model's first call, which may mix samples too.

The batch's size is not known until that call. So every tensor from outside is supposed to hold
samples, and the ops are followed once for each size that occurs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from memfit.ownership.calls import OpCall
from memfit.samples import inputs
from memfit.samples.forward import Forward
from memfit.samples.guesses import Guess


class Early:
    def __init__(self, batch_dim: int, new_forward: Callable[[int], Forward]) -> None:
        self._batch_dim, self._new_forward = batch_dim, new_forward
        self.forwards: dict[int, Forward] = {}
        """By the size."""

    def run(self, call: OpCall, external: list[Tensor]) -> Any:
        for tensor in external if call.name != "lift_fresh" else ():
            self._suppose(tensor)
        run: Callable[[], Any] = call.run
        for forward in self.forwards.values():
            run = functools.partial(forward.run, call, run)
        return run()

    def _suppose(self, tensor: Tensor) -> None:
        if any(forward.state_of(tensor) for forward in self.forwards.values()):
            return
        found = inputs.as_batch(tensor, self._batch_dim) or inputs.as_batch(tensor, 0)
        if found and found.size > 1 and tensor.numel():
            if found.size not in self.forwards:
                self.forwards[found.size] = self._new_forward(found.size)
            self.forwards[found.size].suppose(tensor, found.numbers, Guess(tuple(tensor.shape)))

    def is_marked(self, size: int, tensor: Tensor) -> bool:
        return size in self.forwards and self.forwards[size].state_of(tensor) is not None

    def finish(self, first: inputs.Numbered) -> Forward:
        """The one that goes on from the model's first input, and knows what was mixed."""
        forward = self.forwards.pop(first.size, None) or self._new_forward(first.size)
        dim = self._batch_dim % first.tensor.dim()
        forward.keep_mixed(first.tensor, dim)
        for other in self.forwards.values():  # the batch was reshaped, or picked from a larger one
            if mixed := other.mixing_along(first.tensor, dim):
                forward.assign(first.tensor, mixed)
        self.forwards.clear()
        return forward

"""One `checkpoint` region that is seen through, and what a model's calls have learnt of theirs."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from memfit import _torch
from memfit._torch import kernels
from memfit._torch.checkpoints import Request, preserves_rng_of
from memfit.device import HOST, backend_of
from memfit.device.generators import rewind
from memfit.device.random_restorers import generator_restorer
from memfit.ops import settings
from memfit.ops.random_state import PythonRandomState
from memfit.runtime.handles import Passthrough
from memfit.runtime.state import CallState, Phase
from memfit.utils.log import logger
from memfit.utils.nested import tensors_in

Result = TypeVar("Result")


class Span(NamedTuple):
    """Tells a region in a trace. One with the same steps needs no second look."""

    steps: range
    is_reentrant: bool
    preserves_rng: bool


class Region:
    def __init__(self, state: CallState, request: Request, position: int) -> None:
        """`position` counts the regions of the call."""
        self.request, self.position = request, position
        self.first_step, self.first_pack = state.steps_done, state.packs_done
        self.first_node = _torch.next_sequence_number()
        self.inputs = list(tensors_in(request.args))
        devices = {HOST, *(tensor.device for tensor in self.inputs)}
        generators = filter(
            None, (backend_of(d).default_generator(d) for d in filter(preserves_rng_of, devices))
        )
        self.generators = [(generator, generator.clone_state()) for generator in generators]
        """Those that `checkpoint` would set back, each with its state at the start."""
        self.python_random = None if state.plan else PythonRandomState()
        self.collectives = None if state.plan else kernels.collectives_so_far()

        self.results: list[weakref.ref[Tensor]] = []
        """The tensors that have got a node in it."""
        self.passed: list[Passthrough] = []
        self.composites: list[range] = []
        """The packs of the parts of each deferred value that has been saved."""
        self.become_real: Callable[[], None] | None = None
        """Has the rest of it run as in a real region. None once that is so."""
        self.has_new_function = False
        """Whether a `Function` in it has just been found to hide its work."""

    def span(self, state: CallState) -> Span:
        steps = range(self.first_step, state.steps_done)
        return Span(steps, self.request.is_reentrant, self.request.preserves_rng)

    def has_drawn(self) -> bool:
        return not all(
            torch.equal(now.get_state(), then.get_state()) for now, then in self.generators
        )

    def as_at_the_start(self, work: Callable[[], Result]) -> Result:
        """With the generators set back meanwhile."""

        def run(undo: settings.Undo) -> Result:
            for generator, before in self.generators:
                undo.append(generator_restorer(generator))
                rewind(generator, before)
            return work()

        return settings.with_undo(run)


class Regions:
    """Which of a model's regions stay as they are. They go by their position in the call."""

    def __init__(self) -> None:
        self._staying: set[int] = set()
        self._reentrant_stay = False
        self._last_reentrant: Callable[[], CallState | None] = lambda: None
        self._has_changed = False
        self.all_stay = False
        """As with compiled code, or without recomputation."""

    def stays(self, position: int, request: Request) -> bool:
        is_barred = self.all_stay or (request.is_reentrant and self._reentrant_stay)
        return is_barred or position in self._staying

    def keep(self, position: int, reason: str) -> None:
        logger.info("Checkpoint region %d stays as it is: %s.", position, reason)
        self._staying.add(position)
        self.note_change()

    def note_change(self) -> None:
        self._has_changed = True

    def before_call(self) -> bool:
        """Returns whether the call will run its regions otherwise than the last did."""
        last = self._last_reentrant()
        # Each reentrant region adds to the weights' gradients by itself. One graph of two calls
        # would sum them first, which rounds otherwise.
        if last and last.phase is Phase.SEALED and not self._reentrant_stay:
            logger.info("Reentrant regions stay as they are: two calls share a backward pass.")
            self._reentrant_stay = self._has_changed = True
        has_changed, self._has_changed = self._has_changed, False
        return has_changed

    def after_call(self, state: CallState) -> None:
        if any(span.is_reentrant for span in state.regions):
            self._last_reentrant = weakref.ref(state)
        for position, end, weights in state.region_weights:
            if any(buffer.last_read >= end for buffer in weights):
                self.keep(position, SHARES_A_WEIGHT)


SHARES_A_WEIGHT = "it is reentrant, and shares a weight or a closed-over tensor with other ops"

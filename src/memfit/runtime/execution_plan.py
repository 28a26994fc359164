"""All that a planned step reads, and how it tells whether the plan still applies.

A plan is made for one sequence of ops. A later call follows it for as long as its ops agree with
those, either exactly or in all but their sizes:

    planned    mm([512, 64], [64, 64])
    exactly    mm([512, 64], [64, 64])
    resized    mm([480, 64], [64, 64])      while each new value is within its limit
    neither    bmm(...)                     the plan is abandoned, and the call goes on without
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from memfit.plan import Plan
from memfit.plan.simulator import Simulator
from memfit.runtime.traffic import Timetable
from memfit.tape.records import OpRecord

if TYPE_CHECKING:
    from memfit.runtime.trace import Trace


@dataclass(frozen=True, slots=True)
class ExecutionPlan:
    """Calls on several threads may share one. It holds no tensor."""

    choices: Plan
    """Which values the forward pass keeps or encodes, and which are recomputed how often."""
    simulator: Simulator
    """Turns the choices into a schedule, by the same code that has predicted their peak."""
    trace: Trace
    saves_of: tuple[tuple[int, ...], ...]
    """For each of the problem's nodes, the indices of its saved tensors."""
    node_of: Mapping[int, int]
    """The other way round."""
    limits: Sequence[int] | None
    """For each value that an op makes, the most raw bytes that it may have. None allows any."""
    device: torch.device
    requests: tuple[tuple[int, ...], ...]
    """If memory is short: for each node, the blocks that autograd is about to allocate."""
    timetable: Timetable

    def check_room(self, node: int) -> None:
        """Run out of memory now, if the node would. Once it runs, memfit can't step in."""
        if self.requests:
            _ = [torch.UntypedStorage(size, device=self.device) for size in self.requests[node]]

    def has_room_for(self, value: int, nbytes: int) -> bool:
        limits = self.limits
        return limits is None or (value < len(limits) and nbytes <= limits[value])


def is_like(op: OpRecord, planned: OpRecord) -> bool:
    """Whether two records differ in sizes alone."""
    return _without_sizes(op) == _without_sizes(planned)


def _without_sizes(op: OpRecord) -> tuple[Any, ...]:
    func, grad_enabled, inputs = op.call
    reads = [(value, layout[2:], requires_grad) for value, layout, requires_grad in inputs]
    return func, grad_enabled, reads, op.replayable, [layout[2:] for layout in op.layouts]

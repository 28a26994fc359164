"""All that a planned step reads, and how it tells whether the plan still applies.

A plan is made for one sequence of ops. A later call follows it for as long as its ops agree with
those, either exactly or in all but their sizes:

    planned    mm([512, 64], [64, 64])
    exactly    mm([512, 64], [64, 64])
    resized    mm([480, 64], [64, 64])      while each new value is within its limit
    neither    bmm(...)                     the plan is abandoned, and the call goes on without
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from memfit.plan import Plan
from memfit.plan.simulator import Simulator


@dataclass(frozen=True, slots=True)
class ExecutionPlan:
    """Calls on several threads may share one. It holds no tensor."""

    choices: Plan
    """Which values the forward pass keeps or encodes, and which are recomputed how often."""
    simulator: Simulator
    """Turns the choices into a schedule, by the same code that has predicted their peak."""
    op_calls: tuple[Hashable, ...]
    op_results: tuple[Hashable, ...]
    """The `call` and the `result` of each expected `OpRecord`."""
    modules: tuple[str, ...]
    """For each saved tensor, the name of the module that saves it."""
    saves_of: tuple[tuple[int, ...], ...]
    """For each of the problem's nodes, the indices of its saved tensors."""
    node_of: Mapping[int, int]
    """The other way round."""
    limits: Sequence[int] | None
    """For each value that an op makes, the most raw bytes that it may have. None allows any."""
    device: torch.device
    requests: tuple[tuple[int, ...], ...]
    """If memory is short: for each node, the blocks that autograd is about to allocate."""

    def check_room(self, node: int) -> None:
        """Run out of memory now, if the node would. Once it runs, memfit can't step in."""
        if self.requests:
            _ = [torch.UntypedStorage(size, device=self.device) for size in self.requests[node]]

    def admits_call(self, call: Any, planned: Any) -> bool:
        """Whether an op's `call` differs from the planned one in sizes alone."""
        if call[:2] != planned[:2] or len(call[2]) != len(planned[2]):
            return False
        return all(
            mine[::2] == its[::2] and mine[1][2:] == its[1][2:]
            for mine, its in zip(call[2], planned[2], strict=True)
        )

    def admits_result(self, result: Any, planned: Any) -> bool:
        """The same for its `result`."""
        if result[0] != planned[0] or len(result[1]) != len(planned[1]):
            return False
        return all(mine[2:] == its[2:] for mine, its in zip(result[1], planned[1], strict=True))

    def has_room_for(self, value: int, nbytes: int) -> bool:
        limits = self.limits
        return limits is None or (value < len(limits) and nbytes <= limits[value])

"""What a plan may ask of the host: its memory, and the link to it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch

from memfit.device.link import has_link, link_of
from memfit.device.pinned import HostMemoryError
from memfit.plan import Link, Problem
from memfit.runner.settings import Settings
from memfit.utils.units import format_bytes

HUGE = 0.15
"""Of a budget."""


class HostOffer(NamedTuple):
    device: torch.device
    link: Link
    limit: int
    """For all of the pool."""
    setbacks: int

    @property
    def is_outdated(self) -> bool:
        """Whether the pool has found out since that it can give or pin less."""
        return link_of(self.device).pool.setbacks != self.setbacks


def offer_for(
    problem: Problem, device: torch.device, settings: Settings, resident_bytes: int
) -> HostOffer | None:
    """None if nothing would cross the link."""
    sizes = [
        value.nbytes
        for value in problem.values
        if value.weight is not None or (settings.offload and value.sending_seconds is not None)
    ]
    if not (sizes and has_link(device)):
        return None
    link = link_of(device)
    limit = settings.host_memory or link.pool.default_limit()
    if limit < (lasting := link.pool.bytes_in_use(only_lasting=True)):
        raise HostMemoryError(
            f"host_memory is {format_bytes(limit)}, but the offloaded weights and optimizer states "
            f"already take {format_bytes(lasting)}. It covers those too, so raise it."
        )
    rates = [link.seconds_per_byte(max(sizes) // 2, pinned) for pinned in (True, False)]
    room, pinned = link.pool.room(limit)
    planned = Link(rates[0], rates[1], room * settings.offload, pinned, max(resident_bytes, 0))
    return HostOffer(device, planned, limit, link.pool.setbacks)


def with_huge_weights_staying(problem: Problem) -> Problem | None:
    """On a full device, kept tensors soon leave no gap that such a weight could be fetched into."""
    if problem.link is None or problem.budget is None:
        return None
    firsts = {v: each.nbytes for v, each in enumerate(problem.values) if each.weight == v}
    huge = {value: nbytes for value, nbytes in firsts.items() if nbytes > HUGE * problem.budget}
    if not huge or sum(huge.values()) > problem.link.resident_bytes:
        return None
    return replace(problem, link=replace(problem.link, must_stay=frozenset(huge)))

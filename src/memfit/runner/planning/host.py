"""What a plan may ask of the host: its memory, and the link to it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from memfit.device.host_weights import LEAST_WEIGHT_BYTES
from memfit.device.link import has_link, link_of
from memfit.device.pinned import USABLE, HostMemoryError
from memfit.optimizers.miniature import stored_bytes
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


def limit_allowing(sent_bytes: int, device: torch.device) -> int:
    return link_of(device).pool.bytes_in_use(only_lasting=True) + math.ceil(sent_bytes / USABLE) + 1


def offloadable_weights(model: nn.Module) -> list[Tensor]:
    """Those that are worth offloading, and are not offloaded yet."""
    # cuDNN wants a recurrent layer's weights in one block of the device's.
    recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    staying = {id(weight) for module in recurrent for weight in module.parameters()}
    return [
        weight
        for weight in model.parameters()
        if not (weight.requires_grad or nn.parameter.is_lazy(weight) or id(weight) in staying)
        if weight.layout is torch.strided and not hasattr(weight, "to_local")
        if stored_bytes(weight) >= LEAST_WEIGHT_BYTES
    ]

"""memfit's time beside that of `torch.utils.checkpoint`, in the same memory."""

from __future__ import annotations

from dataclasses import replace

import torch

import memfit
from memfit.cli.check import networks
from memfit.cli.check.networks import Network
from memfit.cli.check.results import Finding
from memfit.cli.check.steps import ANY_SLOWDOWN, Training, require_memory_stats
from memfit.device import backend_of
from memfit.device.peak import seconds, time_ratio
from memfit.utils.units import format_bytes

_ROUNDS = 5
_LONG_ENOUGH = 0.05
"""Seconds. A shorter step on an accelerator shows the time of launching kernels, not theirs."""
_MOST_BYTES = 4 * 2**30


def against_checkpoint(device: torch.device, model: str) -> Finding:
    """Under the user's own settings, and not the deterministic ones."""
    require_memory_stats(device)
    network = _grown(networks.NETWORKS[model], device)
    plain, checkpointed, lean = (Training(network, device) for _ in range(3))
    checkpointed.model.checkpoints_blocks = True
    plain.step()
    checkpointed.step()
    their_bytes = checkpointed.peak()
    try:
        _settle(lean, their_bytes)
    except memfit.BudgetError as error:
        _settle(lean, error.minimum_bytes)
    our_bytes = lean.peak()
    ours, theirs = (
        time_ratio(plain.step, each.step, _ROUNDS, device) for each in (lean, checkpointed)
    )
    return Finding(
        f"memfit {ours:.2f}x plain in {format_bytes(our_bytes)}, "
        f"checkpoint {theirs:.2f}x in {format_bytes(their_bytes)}; batch {network.shape[0]}",
        {
            "time_ratio": ours,
            "optimized_bytes": our_bytes,
            "checkpoint_time_ratio": theirs,
            "checkpoint_bytes": their_bytes,
            "batch_size": network.shape[0],
        },
    )


def _settle(training: Training, budget: int) -> None:
    memfit.optimize(training.model, budget=budget, max_slowdown=ANY_SLOWDOWN)
    training.step()
    training.step()


def _grown(network: Network, device: torch.device) -> Network:
    """With its batch doubled until a step keeps the device busy, as far as memory allows."""
    room = min((backend_of(device).available_bytes(device) or _MOST_BYTES) // 4, _MOST_BYTES)
    while True:
        training = Training(network, device)
        training.step()
        if seconds(training.step, device) >= _LONG_ENOUGH or 2 * training.peak() > room:
            return network
        network = replace(network, shape=(2 * network.shape[0], *network.shape[1:]))

"""Running a random op so that it can be run again with the same numbers."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager
from typing import Any

import torch

from memfit.tape.effects import Effects

_lock = threading.RLock()


def draws(effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call of the op takes random numbers. Attention without dropout does not."""
    if effects.is_random and "dropout_p" in effects.positions:
        return bool(effects.argument("dropout_p", args, kwargs))
    return effects.is_random


def default_generator(device: torch.device) -> torch.Generator | None:
    if device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.cuda.default_generators[index]
    return torch.default_generator if device.type == "cpu" else None


def keeping_random_state(
    device: torch.device, enabled: bool = True
) -> AbstractContextManager[None]:
    """That of the CPU, and of this device."""
    if device.type == "cpu":
        return torch.random.fork_rng([], enabled)
    return torch.random.fork_rng([device], enabled, device_type=device.type)


def run_recorded(
    effects: Effects,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    generator: torch.Generator,
) -> tuple[Any, torch.Generator]:
    """Run the op as usual. Returns its result and a copy of the generator from before."""
    with _lock:
        before = generator.clone_state()
        if "generator" not in effects.positions:
            return effects.kernel(*args, **kwargs), before
        # On a private generator, no other thread can draw between the copy and the op.
        private = before.clone_state()
        result = _run_with(effects, args, kwargs, private)
        generator.set_state(private.get_state())
        return result, before


def run_again(
    effects: Effects,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    before: torch.Generator,
) -> Any:
    """Run the op with the numbers that it had, and leave every generator as it is."""
    if "generator" in effects.positions:
        return _run_with(effects, args, kwargs, before.clone_state())
    generator = default_generator(before.device)
    assert generator is not None
    with _lock:
        now = generator.get_state()
        try:
            generator.set_state(before.get_state())
            return effects.kernel(*args, **kwargs)
        finally:
            generator.set_state(now)


def _run_with(
    effects: Effects,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    generator: torch.Generator,
) -> Any:
    position = effects.positions["generator"]
    if position < len(args):
        return effects.kernel(*args[:position], generator, *args[position + 1 :], **kwargs)
    return effects.kernel(*args, **{**kwargs, "generator": generator})

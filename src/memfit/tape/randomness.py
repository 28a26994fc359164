"""Running a random op so that it can be run again with the same numbers.

The tape keeps a copy of the generator from before the op. A replay must not move the real one:

    bernoulli_(p, generator)    is replayed on a copy of that copy
    native_dropout(x, p)        takes no generator, so the default one is set back for a moment
"""

from __future__ import annotations

import threading
from typing import Any

import torch

from memfit.device import backend_of
from memfit.device.generators import rewind
from memfit.ops import OpInfo

_lock = threading.RLock()


def generator_for(
    info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
) -> torch.Generator | None:
    """The one that this call of the op draws from. None if the device shows none."""
    own: torch.Generator | None = info.argument("generator", args, kwargs)
    return own or backend_of(device).default_generator(device)


def run_recorded(
    info: OpInfo,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    generator: torch.Generator,
) -> tuple[Any, torch.Generator]:
    """Run the op as usual. Returns its result and a copy of the generator from before."""
    with _lock:
        before = generator.clone_state()
        if "generator" not in info.positions or threading.active_count() == 1:
            try:
                return info.kernel(*args, **kwargs), before
            except torch.OutOfMemoryError:  # it may be tried again
                rewind(generator, before)
                raise
        # On a private generator, no other thread can draw between the copy and the op.
        private = before.clone_state()
        result = _run_with(info, args, kwargs, private)
        rewind(generator, private)
        return result, before


def run_again(
    info: OpInfo,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    before: torch.Generator,
) -> Any:
    """Run the op with the numbers that it had, and leave every generator as it is."""
    if "generator" in info.positions:
        return _run_with(info, args, kwargs, before.clone_state())
    generator = backend_of(before.device).default_generator(before.device)
    assert generator is not None
    with _lock:
        now = generator.clone_state()
        try:
            rewind(generator, before)
            return info.kernel(*args, **kwargs)
        finally:
            rewind(generator, now)


def _run_with(
    info: OpInfo,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    generator: torch.Generator,
) -> Any:
    position = info.positions["generator"]
    if position < len(args):
        return info.kernel(*args[:position], generator, *args[position + 1 :], **kwargs)
    return info.kernel(*args, **{**kwargs, "generator": generator})

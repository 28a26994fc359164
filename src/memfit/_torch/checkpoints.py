"""Stepping in front of the two implementations of `torch.utils.checkpoint`.

Programs bind `checkpoint` itself early, but it looks these up at each call.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils import checkpoint as _module

Run = Generator[None, None, None]
"""A region that is not reentrant. Its function runs between the first `next` and the second."""
_checkpoint: Any = _module
_NEWER, _OLDER = (f"_checkpoint_without_reentrant_generator{end}" for end in ("_impl", ""))


class Request(NamedTuple):
    """One call of `checkpoint`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    preserves_rng: bool
    is_reentrant: bool


def preserves_rng_of(device: torch.device) -> bool:
    """On a device whose module does not say that it is set up, torch leaves the generator alone."""
    return device.type == "cpu" or getattr(torch.get_device_module(device), "_initialized", False)


def intercept(
    reentrant: Callable[[Request, Callable[..., Any]], Any],
    otherwise: Callable[[Request, Callable[[], Run]], Run],
) -> None:
    """From now on these get each call, and what would run it. One with special options goes by."""
    name = _NEWER if hasattr(_checkpoint, _NEWER) else _OLDER
    generator, base = getattr(_checkpoint, name), _checkpoint.CheckpointFunction

    def start(function: Any, *args: Any, **kwargs: Any) -> Run:
        real = partial(generator, function, *args, **kwargs)
        if name == _NEWER:
            names = "preserve_rng_state", "context_fn", "determinism_check", "debug"
            given, options = args[0], [kwargs.get(each) for each in names]
        else:
            given, options = args[5:], [*args[:4]]
        if options[1:] not in (
            [_checkpoint.noop_context_fn, c, False] for c in ("default", "none")
        ):
            return real()  # type: ignore[no-any-return]
        return otherwise(Request(function, tuple(given), bool(options[0]), False), real)

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        real = super(base, cls).apply
        if cls is not base or kwargs:
            return real(*args, **kwargs)
        return reentrant(Request(args[0], args[2:], args[1], True), real)

    setattr(_checkpoint, name, start)
    base.apply = classmethod(apply)

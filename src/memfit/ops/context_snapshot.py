"""The context managers and global flags under which some Python code has run.

Backward usually runs outside `autocast`, `sdpa_kernel` or `parametrize.cached`, so a replay has to
enter them again.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memfit import _torch
from memfit._torch import thread_contexts as contexts
from memfit.device import HOST
from memfit.ops import settings


def stop_caching_casts(undo: settings.Undo) -> None:
    """Autocast would keep a copy of every weight."""
    undo.append(partial(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled()))
    torch.set_autocast_cache_enabled(False)


class ContextSnapshot:
    def __init__(self, inputs: Iterable[Tensor]) -> None:
        device_types = frozenset([HOST.type, *(each.device.type for each in inputs)])
        self._settings = settings.current(settings.group_for_modules(device_types))
        self._unchanged_in_pass: int | None = None
        """The last backward pass that needed no flag changed. Reading them all is slow."""
        self._modes = contexts.function_modes()
        self._cache_depth = contexts.parametrize_cache()[0]
        self._cached: list[tuple[Any, Tensor]] = []

    def count_cached_weights(self) -> int:
        """Those in `parametrize.cached`, which only gains more as the call goes on."""
        cache = contexts.parametrize_cache()[1]
        for key, weight in itertools.islice(cache.items(), len(self._cached), None):
            # Detached, since the weight's graph may refer to this snapshot, which would be a cycle.
            self._cached.append((key, weight.detach().requires_grad_(weight.requires_grad)))
        return len(self._cached)

    def restore(self, cached_weights: int, undo: settings.Undo) -> None:
        if (pass_id := _torch.backward_pass_id()) != self._unchanged_in_pass:
            changes = len(undo)
            settings.apply(self._settings, undo)
            self._unchanged_in_pass = pass_id if len(undo) == changes and pass_id >= 0 else None
        stop_caching_casts(undo)
        modes, (depth, cache) = contexts.function_modes(), contexts.parametrize_cache()
        if modes or self._modes:
            undo.append(partial(contexts.set_function_modes, modes))
            contexts.set_function_modes(self._modes)
        if depth or self._cache_depth:
            undo.append(partial(contexts.set_parametrize_cache, depth, cache))
            contexts.set_parametrize_cache(self._cache_depth, dict(self._cached[:cached_weights]))

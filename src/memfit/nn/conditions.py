"""All that a call of a module depends on besides its inputs, so that it can be made again."""

from __future__ import annotations

import ctypes
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memfit import _torch
from memfit.errors import OverwrittenError
from memfit.tape.randomness import default_generator

_MT19937_BYTES = 4 * 625
"""Its 624 words, and the place in them."""


class _HostRandomState:
    """Python's and NumPy's, which are large and seldom drawn from."""

    def __init__(self) -> None:
        self._python, self._raw = random.getstate(), _raw_numpy_state()
        self._numpy: Any = np.random.get_state(legacy=False)

    def is_current(self) -> bool:
        """If unsure, it says no."""
        is_same = self._raw is not None and self._raw == _raw_numpy_state()
        if is_same and self._numpy["has_gauss"]:  # drawing that spare number moves nothing else
            is_same = bool(np.random.get_state(legacy=False)["has_gauss"])
        return is_same and self._python == random.getstate()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)


def _raw_numpy_state() -> bytes | None:
    """`get_state` takes fifty times as long."""
    generator = np.random.mtrand.get_bit_generator()
    if type(generator) is not np.random.MT19937:
        return None
    return ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)


def _restorer_of(device: torch.device) -> Callable[[], object]:
    if generator := default_generator(device):
        copy = generator.clone_state()
        return lambda: generator.set_state(copy.get_state())
    module = torch.get_device_module(device)
    state = module.get_rng_state(device)
    return lambda: module.set_rng_state(state, device)


class Conditions:
    """Make it just before the call, and say when that `has_run`."""

    def __init__(
        self, function: Any, tensors: Sequence[Tensor], name: str, last: Conditions | None = None
    ) -> None:
        """`tensors` tell the call's devices. No user's code has run since the `last` call."""
        self._name = name
        self._modules = list(function.modules()) if isinstance(function, nn.Module) else []
        self._modes = [module.training for module in self._modules]
        self._devices = list({torch.device("cpu"), *(tensor.device for tensor in tensors)})
        self._casts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {device.type for device in self._devices}
        ]
        self._restorers = list(map(_restorer_of, self._devices))
        self._host: _HostRandomState | None = (last and last._host_after) or _HostRandomState()
        self._host_after: _HostRandomState | None = None
        if last:
            last._host_after = None
        self._buffers = [
            (table, name, buffer, _torch.version_of(buffer), buffer.clone())
            for table in map(_torch.buffers_of, self._modules)
            for name, buffer in table.items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        ]
        self._read: list[tuple[Tensor, int]] = []

    def has_run(self, others: Sequence[Tensor] = ()) -> None:
        """Like its weights, `others` must stay as they are until it has run again."""
        if self._host and self._host.is_current():
            self._host, self._host_after = None, self._host
        # Only of what has changed is the copy needed. Batch norm does not read what it updates.
        self._buffers = [
            (table, name, buffer, version, copy if _torch.version_of(buffer) != version else buffer)
            for table, name, buffer, version, copy in self._buffers
        ]
        weights = [weight for module in self._modules for weight in _torch.weights_of(module)]
        self._read = [(tensor, _torch.version_of(tensor)) for tensor in (*weights, *others)]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Whatever happens in here, buffers and random state are afterwards as before."""
        if any(_torch.version_of(tensor) != version for tensor, version in self._read):
            raise OverwrittenError(
                f"A weight or an argument of {self._name} has been modified by an inplace "
                "operation since the forward pass. Change it after the backward pass."
            )
        with ExitStack() as undo:
            for device, restore in zip(self._devices, self._restorers, strict=True):
                undo.callback(_restorer_of(device))
                restore()
            if self._host:
                undo.callback(_HostRandomState().restore)
                self._host.restore()
            for kind, dtype, enabled in self._casts:
                if enabled or torch.is_autocast_enabled(kind):
                    undo.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            for module, mode in zip(self._modules, self._modes, strict=True):
                if module.training != mode:
                    undo.callback(setattr, module, "training", module.training)
                    module.training = mode
            for table, name, _, _, before in self._buffers:
                undo.callback(table.__setitem__, name, table[name])
                table[name] = before.clone()
            yield

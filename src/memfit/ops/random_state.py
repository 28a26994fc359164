"""The global random generators: torch's, Python's and NumPy's."""

from __future__ import annotations

import ctypes
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from memfit.device import HOST
from memfit.device.random_restorers import device_restorer
from memfit.ops.settings import Undo

_MT19937_BYTES = 4 * 625
"""Its 624 words, and the place in them."""


class PythonRandomState:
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


class RandomState:
    """Make it just before a call, and call `after_call` just after."""

    def __init__(
        self,
        devices: Iterable[torch.device],
        last: RandomState | None = None,
        in_python: bool = True,
    ) -> None:
        """`last` is that of the call before. No user code may have run since.

        Without `in_python`, the call is known to draw from torch's generators alone.
        """
        self._devices = list({HOST, *devices})
        self._restorers = list(map(device_restorer, self._devices))
        self._host: PythonRandomState | None = None
        if in_python:
            self._host = (last and last._host_after) or PythonRandomState()
        self._host_after: PythonRandomState | None = None
        if last:
            last._host_after = None

    def after_call(self) -> None:
        # A call that drew nothing needs no copy, and hands this one on to the next call.
        if self._host and self._host.is_current():
            self._host, self._host_after = None, self._host

    def restore(self, undo: Undo) -> None:
        for device, restore in zip(self._devices, self._restorers, strict=True):
            undo.append(device_restorer(device))
            restore()
        if self._host:
            undo.append(PythonRandomState().restore)
            self._host.restore()

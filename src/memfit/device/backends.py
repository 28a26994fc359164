"""One class for each type of device, with what memfit has to know of it.

The rest of memfit asks for a trait and never for a type, so that a new device is one more class
here, and an entry in `BACKENDS`:

    if backend_of(tensor.device).is_asynchronous: ...    # not: if tensor.is_cuda
"""

from __future__ import annotations

import functools
import sys
from contextlib import AbstractContextManager

import torch

from memfit.device import host_memory
from memfit.errors import MemfitError

HOST = torch.device("cpu")
META = torch.device("meta")
"""Its tensors have shapes and no data."""


class Backend:
    """Any accelerator, as far as `torch.accelerator` and the device's own module reach."""

    is_host = False
    """Whether its tensors lie in the process's own memory, where NumPy and Numba can read them."""
    is_asynchronous = True
    """Whether kernels are queued, so that reading a result makes the host wait."""
    has_free_zeros = False
    """Whether zeros that are only ever read take no memory."""
    is_cache_bound = False
    """Whether work is quickest in chunks that fit its caches, and not in as few as can be."""
    convolves_with_onednn = False
    """Whether a convolution picks between oneDNN and unfolding by its shapes."""
    batch_norm_runs_in_place = False
    """Whether batch norm in eval mode is known to give the same bits with its input as `out`."""
    has_known_gates = False
    """Whether it is known which side the ReLU family's backward takes at the limits and at NaN."""
    gates_nan_unevenly = False
    """Whether `hardtanh`'s backward shuts at NaN in its vector loop, and opens in the remainder."""
    block_bytes = 512
    """The allocator rounds each request up to a multiple of this."""

    def default_generator(self, device: torch.device) -> torch.Generator | None:
        """Without one, the results of random ops are saved and never recomputed."""
        return None

    def fork_rng(self, device: torch.device, enabled: bool = True) -> AbstractContextManager[None]:
        """Puts back the random state of the host and of this device."""
        return torch.random.fork_rng([device], enabled, device_type=device.type)

    def available_bytes(self, device: torch.device) -> int | None:
        module = torch.get_device_module(device)
        if not hasattr(module, "mem_get_info"):
            return None
        cached = module.memory_reserved(device) - module.memory_allocated(device)
        return int(module.mem_get_info(device)[0] + cached)

    def synchronize(self, device: torch.device) -> None:
        torch.accelerator.synchronize(device)


class CudaBackend(Backend):
    has_known_gates = True

    def default_generator(self, device: torch.device) -> torch.Generator:
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.cuda.default_generators[index]


class CpuBackend(Backend):
    is_host, is_asynchronous, block_bytes = True, False, 1
    is_cache_bound = convolves_with_onednn = batch_norm_runs_in_place = True
    has_known_gates = gates_nan_unevenly = True
    # Linux backs every page that was only ever read with one and the same page of zeros.
    has_free_zeros = sys.platform == "linux"

    def default_generator(self, device: torch.device) -> torch.Generator:
        return torch.default_generator

    def fork_rng(self, device: torch.device, enabled: bool = True) -> AbstractContextManager[None]:
        return torch.random.fork_rng([], enabled)

    def available_bytes(self, device: torch.device) -> int | None:
        return host_memory.available_bytes()

    def synchronize(self, device: torch.device) -> None:
        """Its kernels have ended by the time that they return."""


BACKENDS: dict[str, Backend] = {"cpu": CpuBackend(), "cuda": CudaBackend()}
_ANY_OTHER = Backend()


def backend_of(device: torch.device) -> Backend:
    return BACKENDS.get(device.type, _ANY_OTHER)


def allocated_bytes(nbytes: int, device: torch.device) -> int:
    """What the device's allocator counts for a request."""
    block = backend_of(device).block_bytes
    return -(-nbytes // block) * block


def available_bytes(device: torch.device) -> int:
    """How much more this process can get."""
    if (free := backend_of(device).available_bytes(device)) is None:
        raise MemfitError(
            f'budget="auto" can\'t tell how much memory is free on this {device.type} device. '
            'Give a size instead, such as budget="6GiB".'
        )
    return free


def autocast_is_enabled() -> bool:
    return any(map(torch.is_autocast_enabled, BACKENDS))


@functools.cache
def host_is_intel() -> bool:
    return "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")

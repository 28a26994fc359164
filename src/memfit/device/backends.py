"""What memfit has to know of a device: one class for the CPU, and one for all accelerators.

The rest of memfit asks for a trait and never for a type:

    if backend_of(tensor.device).is_asynchronous: ...    # not: if tensor.is_cuda
"""

from __future__ import annotations

import functools
import re
import sys
from contextlib import AbstractContextManager
from typing import Any

import torch

from memfit import _torch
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
    """Whether kernels are queued. Reading a result then makes the host wait, and a kernel that
    rejects its data can't raise: it fails an assertion, after which the device is lost."""
    has_free_zeros = False
    """Whether zeros that are only ever read take no memory."""
    is_cache_bound = False
    """Whether work is quickest in chunks that fit its caches, and not in as few as can be."""
    convolves_with_onednn = False
    """Whether a convolution picks between oneDNN and unfolding by its shapes."""
    batch_norm_runs_in_place = False
    """Whether batch norm in eval mode is known to give the same bits with its input as `out`."""
    gates_nan_unevenly = False
    """Whether `hardtanh`'s backward shuts at NaN in its vector loop, and opens in the remainder."""
    reports_to_the_profiler = False
    """Whether the legacy profiler hears of an accelerator's allocations."""
    reads_in_place = False
    """Whether ATen's kernels are known to read a lazy clone without having it copied."""
    widest_float = torch.float64
    block_bytes = 512
    """The allocator rounds each request up to a multiple of this."""
    unsplit_bytes = 2**20
    """A request for more than this may get a cached block that is up to this much larger."""

    def default_generator(self, device: torch.device) -> torch.Generator | None:
        """Without one, the results of random ops are saved and never recomputed."""
        module = _module_of(device)
        if hasattr(module, "init"):
            module.init()
        if not (generators := getattr(module, "default_generators", ())):
            return None
        index = module.current_device() if device.index is None else device.index
        return generators[index]  # type: ignore[no-any-return]

    def fork_rng(self, device: torch.device, enabled: bool = True) -> AbstractContextManager[None]:
        """Puts back the random state of the host and of this device."""
        return torch.random.fork_rng([device], enabled, device_type=device.type)

    def memory_stats(self, device: torch.device) -> dict[str, Any]:
        """Those of an accelerator's allocator, in nested tables. They may be empty."""
        try:
            return _torch.allocator_stats(device) if is_accelerator(device) else {}
        except RuntimeError:
            return {}

    def has_memory_stats(self, device: torch.device) -> bool:
        """Without them, kernels' workspaces are not seen. Ask once it has had a tensor."""
        return bool(self.memory_stats(device))

    def take_lasting_workspaces(self, device: torch.device) -> None:
        """Have its libraries take now what they would take for good at their first kernel."""

    def available_bytes(self, device: torch.device) -> int | None:
        module = _module_of(device)
        if not (hasattr(module, "mem_get_info") and hasattr(module, "memory_reserved")):
            return None
        reserved, (free, total) = module.memory_reserved(device), module.mem_get_info(device)
        if hasattr(module, "get_per_process_memory_fraction"):
            share = module.get_per_process_memory_fraction(device.index)  # it refuses a bare "cuda"
            free = min(free, share * total - reserved)
        return int(free + reserved - module.memory_allocated(device))

    def convolutions_repeat(self) -> bool:
        """Whether the transposed ones, and their gradients, are held to fixed algorithms."""
        return False

    def tunes_convolutions(self) -> bool:
        """Whether each thread tries out algorithms at each new shape, in a large workspace."""
        return bool(torch.backends.cudnn.benchmark) and not self.is_host

    def synchronize(self, device: torch.device) -> None:
        if is_accelerator(device):
            torch.accelerator.synchronize(device)


class CudaBackend(Backend):
    """Also ROCm."""

    reports_to_the_profiler = reads_in_place = True

    def take_lasting_workspaces(self, device: torch.device) -> None:
        """cuBLAS and cuBLASLt have one for each thread and stream, so for the backward thread too.

        That thread needs cuBLASLt only to replay a product with a bias, which the hook stands for.
        Its first kernel is that of `neg`, since cuBLAS warns if it has to set the thread up.
        """
        with _torch.without_dispatch_modes(), _torch.without_autocast():
            x = torch.ones(16, 16, device=device, requires_grad=True)
            bias = torch.ones(16, device=device)
            y = torch.addmm(bias, x, x) @ x
            y.register_hook(lambda gradient: torch.addmm(bias, gradient, gradient))
            torch.autograd.grad(y.neg(), x, y)

    def convolutions_repeat(self) -> bool:
        return bool(torch.backends.cudnn.enabled and torch.backends.cudnn.deterministic)


class MpsBackend(Backend):
    widest_float = torch.float32


class CpuBackend(Backend):
    is_host, is_asynchronous, block_bytes, unsplit_bytes = True, False, 1, 0
    is_cache_bound = convolves_with_onednn = batch_norm_runs_in_place = True
    gates_nan_unevenly = True
    # Linux backs every page that was only ever read with one and the same page of zeros.
    has_free_zeros = sys.platform == "linux"

    def default_generator(self, device: torch.device) -> torch.Generator:
        return torch.default_generator

    def fork_rng(self, device: torch.device, enabled: bool = True) -> AbstractContextManager[None]:
        return torch.random.fork_rng([], enabled)

    def available_bytes(self, device: torch.device) -> int | None:
        return host_memory.available_bytes()

    def has_memory_stats(self, device: torch.device) -> bool:
        return True


BACKENDS: dict[str, Backend] = {"cpu": CpuBackend(), "cuda": CudaBackend(), "mps": MpsBackend()}
_ANY_OTHER = Backend()


@functools.cache
def backend_of(device: torch.device) -> Backend:
    return BACKENDS.get(device.type, _ANY_OTHER)


def _module_of(device: torch.device) -> Any:
    return getattr(torch, device.type, None)


def is_accelerator(device: torch.device) -> bool:
    """Whether `torch.accelerator` serves it."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type


def allocated_bytes(nbytes: int, device: torch.device) -> int:
    """The least that the device's allocator counts for a request."""
    block = backend_of(device).block_bytes
    return -(-nbytes // block) * block


def most_allocated_bytes(nbytes: int, device: torch.device) -> int:
    """The most. Which it will be depends on all that the process has allocated before."""
    unsplit = backend_of(device).unsplit_bytes
    return allocated_bytes(nbytes, device) + (unsplit if nbytes > unsplit else 0)


def lasting_bytes(nbytes: int, device: torch.device) -> int:
    """On average, for many tensors that are made together and then stay, as gradients do.

    They are cut from segments of 20 unsplit blocks, and only the last in each can be too large.
    """
    unsplit = backend_of(device).unsplit_bytes
    return allocated_bytes(nbytes, device) + (min(nbytes // 19, unsplit) if nbytes > unsplit else 0)


def available_bytes(device: torch.device) -> int:
    """How much more this process can get."""
    if (free := backend_of(device).available_bytes(device)) is None:
        raise MemfitError(
            f'budget="auto" can\'t tell how much memory is free on this {device.type} device. '
            'Give a size instead, such as budget="6GiB".'
        )
    return free


def shortcomings(device: torch.device) -> list[str]:
    """What memfit can't do on this device, in words for a warning."""
    backend, found = backend_of(device), []
    if backend.default_generator(device) is None:
        found += ["it shows no generator, so the results of random ops are never recomputed"]
    if not backend.has_memory_stats(device):
        found += ["it has no memory statistics, so a budget leaves out kernels' workspaces"]
    return found


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator raises a plain `RuntimeError`."""
    in_words = re.search("can't allocate memory|not enough memory|bad_alloc", str(error))
    return isinstance(error, torch.OutOfMemoryError) or bool(in_words)


@functools.cache
def host_is_intel() -> bool:
    return "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")

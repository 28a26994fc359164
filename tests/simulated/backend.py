"""Loads the device, gives it a module like `torch.cuda`, and reads its counters."""

import atexit
import contextlib
import ctypes
import gc
import time
import types

import torch

from simulated.build import built_library

_library = built_library()
torch.utils.rename_privateuse1_backend("sim")
torch.ops.load_library(_library)
_native = ctypes.CDLL(_library)
for _name in ("capacity", "copied_bytes", "pinned_bytes"):
    getattr(_native, f"sim_{_name}").restype = ctypes.c_int64
for _name in ("set_capacity", "launches", "copied_bytes", "set_timing", "set_pinnable"):
    getattr(_native, f"sim_{_name}").argtypes = [ctypes.c_int64]

DEVICE = torch.device("sim", 0)
generator = torch.ops.sim.generator()


def waits():
    """How often the host has waited for the device."""
    return _native.sim_waits()


def launches(side=False):
    """How many kernels have run on the default stream, or on all others."""
    return _native.sim_launches(side)


def copied_bytes(to_the_host=False):
    return _native.sim_copied_bytes(to_the_host)


def pinned_bytes():
    return _native.sim_pinned_bytes()


def races():
    """How many copies have met memory that was not ready for them, or no longer theirs."""
    return _native.sim_races()


@contextlib.contextmanager
def copies(timing):
    """Side streams copy as "late" or as "early" as their waits allow: see `native/order.h`."""
    _native.sim_set_timing(["at once", "late", "early"].index(timing))
    try:
        yield
    finally:
        _native.sim_set_timing(0)


@contextlib.contextmanager
def pinnable(nbytes):
    """Only so much more can be pinned."""
    _native.sim_set_pinnable(pinned_bytes() + nbytes)
    try:
        yield
    finally:
        _native.sim_set_pinnable(2**60)


def generator_was_set():
    """Since the last such question. This is what makes cuDNN's RNNs seed their dropout again."""
    return bool(_native.sim_generator_was_set())


@contextlib.contextmanager
def capacity(nbytes):
    """Reserving more than this in all raises `torch.OutOfMemoryError`."""
    gc.collect()
    torch.accelerator.empty_cache()
    before = _native.sim_capacity()
    _native.sim_set_capacity(nbytes)
    try:
        yield
    finally:
        _native.sim_set_capacity(before)


@atexit.register
def _let_the_backward_thread_finish():
    """It frees a failed pass's graph after the error has arrived, and needs Python for that."""
    time.sleep(0.05)


def _free_and_total(device=None):
    total = _native.sim_capacity()
    return total - torch.accelerator.memory_reserved(), total


_module = types.ModuleType("torch.sim")
vars(_module).update(
    _initialized=True,  # or else `checkpoint` would not preserve its random state
    is_available=lambda: True,
    is_initialized=lambda: True,
    _is_in_bad_fork=lambda: False,
    device_count=lambda: 1,
    current_device=lambda: 0,
    set_device=lambda device: None,
    device=lambda device: contextlib.nullcontext(),
    synchronize=torch.accelerator.synchronize,
    default_generators=(generator,),
    manual_seed_all=generator.manual_seed,
    get_rng_state=lambda device=None: generator.get_state(),
    set_rng_state=lambda state, device=None: generator.set_state(state),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    memory_allocated=torch.accelerator.memory_allocated,
    max_memory_allocated=torch.accelerator.max_memory_allocated,
    memory_reserved=torch.accelerator.memory_reserved,
    reset_peak_memory_stats=torch.accelerator.reset_peak_memory_stats,
    mem_get_info=_free_and_total,
)
torch._register_device_module("sim", _module)
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)

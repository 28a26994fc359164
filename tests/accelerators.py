"""What tests need of an accelerator, in one form for the simulated one and for real ones.

Each skips the test on a device that can't do it.
"""

import contextlib
import gc
import sys
import warnings

import pytest
import torch

DWARFED = "the libraries' workspaces are larger than this model"


def simulation():
    """The `simulated` package."""
    if "simulated" not in sys.modules:
        pytest.skip("only the simulated accelerator can show this")
    return sys.modules["simulated"]


def skip_if_simulated(lacking):
    """For what real accelerators have, and the simulated one lacks."""
    if "simulated" in sys.modules:
        pytest.skip(f"the simulated accelerator has no {lacking}")


def is_real():
    """Whether tests run on an accelerator with kernels of its own."""
    return torch.get_default_device().type not in ("cpu", "sim")


def skip_if_real(reason):
    if is_real():
        pytest.skip(f"on a real accelerator {reason}")


@contextlib.contextmanager
def copies_without_races(timing):
    """Simulated copies run as "late" or as "early" as they may. Real ones run when they will."""
    if (simulated := sys.modules.get("simulated")) is None:
        yield
        return
    races = simulated.races()
    with simulated.copies(timing):
        yield
    assert simulated.races() == races


@contextlib.contextmanager
def fixed_order():
    """A real accelerator adds some gradients atomically, so not even plain steps repeat."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(before or is_real())
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def waits_in(run, device):
    """How often `run` makes the host wait for the device."""
    if device.type != "cuda":
        before = simulation().waits()
        run()
        return simulation().waits() - before
    with warnings.catch_warnings(record=True) as seen:
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing CUDA operation" in str(warning.message) for warning in seen)


@contextlib.contextmanager
def capacity(nbytes, device):
    """Reserving more than this in all raises `torch.OutOfMemoryError`."""
    module = torch.get_device_module(device)
    if not hasattr(module, "set_per_process_memory_fraction"):
        with simulation().capacity(nbytes):
            yield
        return
    gc.collect()
    torch.accelerator.empty_cache()
    module.set_per_process_memory_fraction(nbytes / module.mem_get_info(device)[1], device)
    try:
        yield
    finally:
        module.set_per_process_memory_fraction(1.0, device)


@contextlib.contextmanager
def replaced_kernel(name, kernel, device):
    """`kernel` gets the device's own kernel for that ATen op as its first argument."""
    key = "PrivateUse1" if device.type == "sim" else torch._C._dispatch_key_for_device(device.type)
    own = torch.library.get_kernel(f"aten::{name}", key)

    def run(keys, *args, **kwargs):
        return kernel(lambda *a, **k: own.call_boxed(keys, *a, **k), *args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, run, key, with_keyset=True, allow_override=True)
        yield

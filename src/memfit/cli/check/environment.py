"""What a bug report has to say of the machine."""

from __future__ import annotations

import platform
from importlib import metadata

import torch

from memfit.device import backend_of


def describe(device: torch.device) -> dict[str, str]:
    return {
        "memfit": _own_version(),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "device": str(device),
        "device_name": _name_of(device),
    }


def _own_version() -> str:
    try:
        return metadata.version("memfit")
    except metadata.PackageNotFoundError:
        return "not installed"


def _name_of(device: torch.device) -> str:
    if backend_of(device).is_host:
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        kernels = torch.backends.cpu.get_cpu_capability()
        return f"{name}, {kernels}, threads: {torch.get_num_threads()}"
    module = torch.get_device_module(device)
    return str(module.get_device_name(device)) if hasattr(module, "get_device_name") else "unknown"

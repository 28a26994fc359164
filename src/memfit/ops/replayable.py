"""Whether running an op again, on this device, gives the same bits and costs the host no wait."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from memfit.device import backend_of
from memfit.layout import Layout
from memfit.ops import kinds
from memfit.ops.info import OpInfo, Role

Arguments = tuple[Any, ...]


def why_not_replayable(
    info: OpInfo,
    args: Arguments,
    kwargs: dict[str, Any],
    tensors: Sequence[tuple[Layout, Role]],
    device: torch.device,
) -> str | None:
    """For an op that can run again at all. `tensors` describes those among its arguments."""
    if not repeats(info, args, kwargs, device):
        return f"{info.name} is not known to repeat"
    if waits(info, tensors, device):
        return f"{info.name} makes the host wait for the device"
    return None


def may_race(info: OpInfo, args: Arguments, kwargs: dict[str, Any], device: torch.device) -> bool:
    """Whether it takes some setting to make this call of the op repeat."""
    name = info.base_name
    if not info.is_aten:  # `trust.py` decides
        return False
    if backend_of(device).is_host:
        return name in kinds.RACING
    if name in kinds.SCANS:
        return bool(args[0].is_floating_point() or args[0].is_complex() or kwargs.get("dtype"))
    if "backward" in name:
        return not (info.is_pointwise or name in kinds.ALIGNED or name in kinds.STEADY_BACKWARD)
    if kinds.is_convolution(name):
        return "transpose" in name or bool(info.argument("transposed", args, kwargs))
    return name in kinds.RACING_OFF_HOST


def may_race_by_name(info: OpInfo) -> bool:
    """Whether any call of it may, on any device."""
    name = info.base_name
    return name in kinds.RACING_OFF_HOST | kinds.SCANS or "backward" in name


def repeats(info: OpInfo, args: Arguments, kwargs: dict[str, Any], device: torch.device) -> bool:
    if not may_race(info, args, kwargs, device):
        return True
    # Under `warn_only`, an op with no deterministic form runs as ever.
    is_enforced = not torch.is_deterministic_algorithms_warn_only_enabled()
    if torch.are_deterministic_algorithms_enabled() and is_enforced:
        return True
    if (backend := backend_of(device)).is_host:
        return torch.get_num_threads() == 1
    return kinds.is_convolution(info.name) and backend.convolutions_repeat()


def waits(info: OpInfo, arguments: Sequence[tuple[Layout, Role]], device: torch.device) -> bool:
    """It does to copy between devices, and to learn a shape or an error from the data."""
    is_copy = info.base_name in kinds.TRANSFERS
    # Other ops take a scalar on the host by value.
    devices = [a.device for a, role in arguments if role is not Role.SHAPE and (a.size or is_copy)]
    if not any(backend_of(each).is_asynchronous for each in (device, *devices)):
        return False
    if any(each.type != device.type or device.index not in (None, each.index) for each in devices):
        return True
    if info.name == "index" or info.base_name in kinds.INDEX_WRITES:
        return any(layout.dtype in kinds.MASK_DTYPES for layout, _ in arguments[1:])
    return info.has_data_dependent_shape or info.name in kinds.CHECKED_ON_HOST

"""The meta device, whose tensors have shapes but neither data nor memory."""

from __future__ import annotations

import torch

SHAPE_ONLY_DEVICE = torch.device("meta")


def has_data(device: torch.device) -> bool:
    return device.type != SHAPE_ONLY_DEVICE.type

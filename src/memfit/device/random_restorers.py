"""Putting torch's random state back, without making cuDNN's RNNs seed their dropout again."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from memfit.device import backend_of
from memfit.device.generators import rewind


def generator_restorer(generator: torch.Generator) -> Callable[[], object]:
    return partial(rewind, generator, generator.clone_state())


def device_restorer(device: torch.device) -> Callable[[], object]:
    """For the device's default generator."""
    if generator := backend_of(device).default_generator(device):
        return generator_restorer(generator)
    module = torch.get_device_module(device)
    return partial(module.set_rng_state, module.get_rng_state(device), device)

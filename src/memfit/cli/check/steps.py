"""Training steps from a fixed start, and all that a user could see of them."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from memfit.cli.check.networks import CLASSES, Network
from memfit.cli.check.results import SkippedError
from memfit.device import HOST, backend_of
from memfit.device.peak import peak_bytes

STEPS = 4
"""The first step plans, the second follows the plan, and later ones take a faster path."""
ANY_SLOWDOWN = 100.0
"""For `max_slowdown`, so that no plan is ruled out because these models' kernels are short."""

Seen = dict[str, Tensor]
"""What one step left behind, by name, on the host."""


def require_memory_stats(device: torch.device) -> None:
    if not backend_of(device).has_memory_stats(device):
        raise SkippedError(f"{device.type} has no memory statistics")


@dataclass
class Trace:
    steps: list[Seen] = field(default_factory=list)
    peaks: list[int] = field(default_factory=list)
    """Empty on a device without memory statistics."""


class Training:
    """A new model of this network. Each has the same weights, batches and random numbers."""

    def __init__(
        self, network: Network, device: torch.device, autocast: torch.dtype | None = None
    ) -> None:
        self._shape, self._device, self._autocast = network.shape, device, autocast
        torch.default_generator.manual_seed(0)
        with HOST:
            self.model = network.build().to(device)
        self._data = torch.Generator().manual_seed(0)
        self._next_batch()

    def step(self) -> None:
        self.model.zero_grad()
        dtype = self._autocast
        with torch.autocast(self._device.type, dtype) if dtype else nullcontext():
            logits = self.model(self._batch)
        # A given gradient stands in for a loss, whose memory no budget would cover.
        logits.backward(self._gradient)
        self._logits: Tensor | None = logits.detach()

    def peak(self) -> int:
        """Takes a step."""
        self.model.zero_grad()
        self._logits = None
        return peak_bytes(self.step, self._device)

    def trace(self) -> Trace:
        # Seeded only once: seeding also resets cuDNN's dropout, which would hide a disturbed one.
        self._seed()
        trace = Trace()
        for _ in range(STEPS):
            if backend_of(self._device).has_memory_stats(self._device):
                trace.peaks.append(self.peak())
            else:
                self.step()
            trace.steps.append(self._seen())
            self._change_weights()
            self._next_batch()
        return trace

    def _seed(self) -> None:
        if generator := backend_of(self._device).default_generator(self._device):
            generator.manual_seed(1)
            torch.default_generator.manual_seed(1)
        else:
            torch.manual_seed(1)

    def _next_batch(self) -> None:
        self._batch, self._gradient = (
            torch.randn(shape, generator=self._data, device=HOST).to(self._device)
            for shape in (self._shape, (self._shape[0], CLASSES))
        )

    @torch.no_grad()
    def _change_weights(self) -> None:
        """Not by their gradients, so that a kernel's noise does not grow from step to step."""
        for parameter in self.model.parameters():
            parameter.mul_(0.97)

    def _seen(self) -> Seen:
        seen = {"the output": self._logits}
        for device in (HOST, self._device):
            seen[f"the random state of {device}"] = torch.rand(8, device=device)
        seen |= {f"the buffer {name}": buffer for name, buffer in self.model.named_buffers()}
        seen |= {f"the gradient of {name}": p.grad for name, p in self.model.named_parameters()}
        return {
            name: torch.empty(0, device=HOST) if tensor is None else tensor.to(HOST, copy=True)
            for name, tensor in seen.items()
        }

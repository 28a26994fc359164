"""Refusing `in_backward` for an optimizer that draws random numbers.

Backward reaches the parameters in another order than `step()`, so each would get other numbers.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from memfit.device import HOST, backend_of
from memfit.errors import MemfitError
from memfit.optimizers import known
from memfit.optimizers.miniature import Miniature, TrialError, on_miniatures


def refuse_random_draws(optimizer: Optimizer) -> None:
    """Before any update, where the optimizer's settings or a small copy of it show the draws."""
    if known.is_per_parameter(optimizer):
        if known.rounds_at_random(optimizer):
            raise _refusal(optimizer)
        return

    def draws(make: Callable[[], Miniature]) -> bool:
        miniature = make()
        miniature.give_gradients()
        devices = {parameter.device for parameter in miniature.parameters}
        before = _random_states(devices)
        miniature.step()
        return not all(map(torch.equal, before, _random_states(devices)))

    members = [(group, _one_of_each_sort(group["params"])) for group in optimizer.param_groups]
    with contextlib.suppress(TrialError):  # it may not be ready to step yet
        if on_miniatures(optimizer, members, draws):
            raise _refusal(optimizer)


@contextlib.contextmanager
def without_random_draws(optimizer: Optimizer, device: torch.device) -> Iterator[None]:
    """Around a real update, for the draws that a copy did not show."""
    if known.is_per_parameter(optimizer):
        yield
        return
    before = _random_states({device})
    yield
    if not all(map(torch.equal, before, _random_states({device}))):
        raise _refusal(optimizer)


def _one_of_each_sort(parameters: list[Tensor]) -> list[Tensor]:
    return list({(p.dim(), p.dtype): p for p in parameters if p.requires_grad}.values())


def _random_states(devices: set[torch.device]) -> list[Tensor]:
    states = [torch.get_rng_state()]
    for device in sorted(devices - {HOST}, key=str):
        if generator := backend_of(device).default_generator(device):
            states.append(generator.get_state())
        else:
            states.append(torch.get_device_module(device).get_rng_state(device))
    return states


def _refusal(optimizer: Optimizer) -> MemfitError:
    return MemfitError(
        f"{type(optimizer).__name__} draws random numbers, and backward would reach the parameters "
        "in another order than step(). Leave out in_backward."
    )

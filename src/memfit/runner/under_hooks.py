"""A call inside someone else's saved-tensor hooks, as under `checkpoint` or `save_on_cpu`.

The hooks decide what is saved, so no plan applies. But the limit still does. The call runs plainly,
and is refused if it is sure to take more:

    under any hooks      its forward pass is measured
    under `checkpoint`   backward will run it again, and then hold all that it saves at once
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit._torch import saved_hooks
from memfit.analysis.occupancy import Occupancy
from memfit.device.backends import most_allocated_bytes
from memfit.errors import BudgetError
from memfit.optimizers.miniature import stored_bytes
from memfit.runner.checking.checker import likely_device
from memfit.runner.checking.meter import meter_for
from memfit.runner.limits import Limit, Situation
from memfit.runner.notices import Notices
from memfit.runner.settings import Settings
from memfit.runner.whole_step import Caller
from memfit.utils.units import format_bytes

IN_FLIGHT = 4
"""Gradients and workspaces in backward, as multiples of the largest saved tensor."""
HOOKS = "checkpoint, save_on_cpu or other saved-tensor hooks"
WAY_OUT = "Remove the hooks, or optimize the code around them."


class _Saved:
    """Passes each tensor on to the hook that was there."""

    def __init__(self, pack: Callable[[Tensor], Any], older: Sequence[Tensor]) -> None:
        self._pack, self.sizes = pack, list[int]()
        ordinary = filter(_torch.is_ordinary, older)
        self._seen = weakref.WeakSet[UntypedStorage](each.untyped_storage() for each in ordinary)

    @_torch.never_compiled
    def __call__(self, tensor: Tensor) -> Any:
        if _torch.is_ordinary(tensor) and (storage := tensor.untyped_storage()) not in self._seen:
            self._seen.add(storage)
            self.sizes.append(storage.nbytes())
        return self._pack(tensor)


def run_under_hooks(
    call: Callable[[], Any], caller: Callable[[], Caller], settings: Settings, notices: Notices
) -> Any:
    if settings.limit.is_given:
        notices.warn("hooks", f"no plan applies inside {HOOKS}. {WAY_OUT}")
    would_refuse = settings.strict or notices.is_new("budget")
    if not (settings.limit.has_figure and would_refuse) or _torch.in_backward():
        return call()
    module, inputs = caller()
    weights = [] if module is None else [*module.parameters(), *module.buffers()]
    device = likely_device([*inputs, *weights[:1]])
    output, error = _measured(call, settings.limit, device, weights, inputs)
    if error and settings.strict:
        raise error
    if error:
        notices.warn("budget", str(error))
    return output


def _measured(
    call: Callable[[], Any],
    limit: Limit,
    device: torch.device,
    weights: Sequence[Tensor],
    inputs: Sequence[Tensor],
) -> tuple[Any, BudgetError | None]:
    """The call's result, and why it does not fit, if so."""
    hooks, meter = _torch.saved_tensor_hooks(), meter_for(device)
    assert hooks
    saved, forward = _Saved(hooks[0], [*weights, *inputs]), 0
    start = meter.read(closely=True).level if meter else 0
    try:
        output = saved_hooks.call_with_hooks(saved, hooks[1], call)
        if meter:
            level, peak = meter.read()
            forward = (peak or level) - start
    finally:
        if meter:
            meter.give_back()
            meter.close()

    is_run_again = _torch.is_checkpoints(hooks[0])
    least = max(forward, sum(saved.sizes) * is_run_again)
    gradients = sum(weight.nbytes for weight in weights if weight.requires_grad)
    beside = gradients + IN_FLIGHT * most_allocated_bytes(max(saved.sizes, default=0), device)
    outside = sum(map(stored_bytes, weights)) if limit.step_bytes else 0
    plain = sum(saved.sizes) + beside
    room = limit.room(Situation(device, plain, Occupancy(outside=outside)))
    if room is None or least <= room:
        return output, None
    again = sum(most_allocated_bytes(size, device) for size in saved.sizes) * is_run_again
    minimum = outside + max(forward, again) + beside
    name, given = ("memory", limit.step_bytes) if limit.step_bytes else ("budget", room)
    message = (
        f"No plan applies inside {HOOKS}. Without one "
        f"the call takes about {format_bytes(minimum)}, over its {name} of {format_bytes(given)}. "
        f"{WAY_OUT}"
    )
    return output, BudgetError(message, minimum, {"activations": minimum})

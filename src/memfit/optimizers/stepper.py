"""An optimizer's step in chunks of parameters, so that its temporaries stay small."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from memfit.errors import MemfitError
from memfit.optimizers import known
from memfit.optimizers.footprint import chunks_of
from memfit.optimizers.offload import Offload
from memfit.optimizers.partial_step import STEPPER, PartialStep, is_torchs_own, parameters_of
from memfit.optimizers.placeholders import Placeholders
from memfit.optimizers.reserve import Reserve


class Stepper:
    """It lives in the optimizer's attributes, and dies with it."""

    def __init__(self, optimizer: Optimizer, offload: bool | Path) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.offload: Offload | None = None
        self.reserve = Reserve()
        self._placeholders = Placeholders()
        self.replaced: dict[str, Any] = {}
        """The methods that the instance had of its own."""
        self._handles: list[RemovableHandle] = []
        if offload:
            self.offload = own = Offload(optimizer, None if offload is True else offload)
            self._handles += [
                optimizer.register_state_dict_pre_hook(own.wait),
                optimizer.register_load_state_dict_pre_hook(own.before_loading),
                optimizer.register_load_state_dict_post_hook(own.after_loading, prepend=True),
            ]

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        assert optimizer
        return optimizer

    def remove(self) -> None:
        self.reserve.release()
        if self.offload:
            self.offload.bring_all_back(self.optimizer)
        for handle in self._handles:
            handle.remove()

    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        optimizer, step = self.optimizer, self._step_to_finish(args, kwargs)
        self.reserve.release()
        rest = [p for p in parameters_of(optimizer) if id(p) not in step.done]
        # Another library's optimizer may also do something to a parameter without a gradient.
        chunks = chunks_of([p for p in rest if p.grad is not None or not is_torchs_own(optimizer)])
        try:
            for chunk, following in chunks:
                self._update(step, chunk, following, (None, *args) if args else (), kwargs)
        finally:
            step.commit(optimizer)
            if self.offload:
                self.offload.wait()
        if self.offload:
            self.offload.raise_if_full("This step is complete.")
        return loss

    def _step_to_finish(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> PartialStep:
        return self._new_step()

    def _new_step(self) -> PartialStep:
        refuse_if_coupled(self.optimizer)  # a setting may have changed
        return PartialStep(self.optimizer, self._placeholders)

    def _update(
        self,
        step: PartialStep,
        parameters: Sequence[Tensor],
        following: Sequence[Tensor],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        update = partial(step.update, parameters, *args, **kwargs)
        if self.offload:
            self.offload.around(self.optimizer.state, parameters, following, update)
        else:
            update()

    def offloads(self, device: torch.device) -> bool:
        return bool(self.offload and self.offload.applies_to(device))


def refuse_if_coupled(optimizer: Optimizer) -> None:
    if coupling := known.coupling_of(optimizer):
        raise MemfitError(
            f"{type(optimizer).__name__} does not update each parameter by itself: {coupling}. "
            "It can only be stepped whole, so call memfit.optimize_step without in_backward, "
            "offload and per_parameter. memfit.optimize works with any optimizer."
        )


def stepper_of(optimizer: Optimizer) -> Stepper | None:
    stepper: Stepper | None = vars(optimizer).get(STEPPER)
    return stepper

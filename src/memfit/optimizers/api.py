"""`optimize_step`, and undoing it."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from types import MethodType
from typing import Any, TypeVar

from torch.optim import Optimizer

from memfit import _torch
from memfit._torch import optim_hooks
from memfit.budgets import checked_flag
from memfit.device import HOST
from memfit.errors import MemfitError
from memfit.optimizers import discovery, known
from memfit.optimizers.in_backward import BackwardStepper, refuse_data_parallel
from memfit.optimizers.partial_step import STEPPER, parameters_of
from memfit.optimizers.random_draws import refuse_random_draws
from memfit.optimizers.stepper import Stepper, refuse_if_coupled, stepper_of
from memfit.utils.paths import make_folder

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)
_NOT_FOLDERS = ("", "true", "false", "none", "host", HOST.type)
"""Whoever passes one of these does not want a folder of that name."""


def optimize_step(
    optimizer: AnyOptimizer,
    *,
    in_backward: bool = False,
    offload: bool | str | os.PathLike[str] = False,
    per_parameter: bool = False,
) -> AnyOptimizer:
    """Make an optimizer's step take less memory, with the same weights bit for bit.

    It updates a few parameters at a time, so that its temporaries stay small. An optimizer
    that is not known to update each parameter by itself is stepped whole, as before.

    Args:
        optimizer: It is changed in place and returned.
        in_backward: Update each parameter as soon as its gradient is complete, and free the
            gradient. The loop keeps its `step()` and `zero_grad()`.
        offload: Between updates the state lives in host memory (True), or in files in this folder.
        per_parameter: Says that it updates each parameter by itself. torch's own optimizers do not
            need this, nor do the usual ones of transformers, bitsandbytes, torchao and timm.
    """
    check_optimizer(optimizer)
    in_backward, place = checked_flag("in_backward", in_backward), _place(offload)
    own = innermost(optimizer)
    per_parameter = checked_flag("per_parameter", per_parameter)
    if not (per_parameter or in_backward or place or known.is_per_parameter(own)):
        restore_step(own)
        discovery.note_use(own)
        return optimizer
    _check_is_suited(own, in_backward, bool(place), per_parameter)
    if isinstance(place, Path):
        make_folder(place)

    restore_step(own)
    stepper = (BackwardStepper if in_backward else Stepper)(own, place)
    vars(own)[STEPPER] = stepper
    _replace(own, stepper, "step", _step)
    if in_backward:
        _replace(own, stepper, "zero_grad", _zero_grad)
    discovery.note_use(own)
    if stepper.offload:
        stepper.offload.put_all_away(own)
        try:
            stepper.offload.raise_if_full("The optimizer is left plain.")
        except MemfitError:
            restore_step(own)
            raise
    return optimizer


def restore_step(optimizer: Optimizer) -> None:
    own = innermost(optimizer)
    if (stepper := stepper_of(own)) is None:
        return
    stepper.remove()
    del vars(own)[STEPPER]
    # A wrapper that someone has put around ours stays, and ours then calls the class's method.
    for name, (method, replaced) in stepper.replaced.items():
        if vars(own).get(name) is method:
            del vars(own)[name]
            if replaced is not None:
                vars(own)[name] = replaced


def check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            "optimizer must be an instance such as torch.optim.AdamW(model.parameters()), not "
            f"{optimizer!r:.60}."
        )


def innermost(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning hand out wrappers, which leave the update to the real optimizer."""
    for inner in vars(optimizer).values():
        if isinstance(inner, Optimizer) and inner.param_groups is optimizer.param_groups:
            return innermost(inner)
    return optimizer


def _place(offload: object) -> bool | Path:
    if isinstance(offload, bool):
        return offload
    advice = 'Use True for host memory, or a folder such as "./optimizer-state".'
    if not isinstance(offload, str | os.PathLike):
        raise TypeError(f"offload={offload!r:.60} is not a place for the state. {advice}")
    if isinstance(offload, str) and offload.strip().lower() in _NOT_FOLDERS:
        raise ValueError(f"offload={offload!r} would be the name of a folder. {advice}")
    return Path(offload).expanduser().absolute()


def _check_is_suited(
    optimizer: Optimizer, in_backward: bool, offloads: bool, per_parameter: bool
) -> None:
    name, step = type(optimizer).__name__, vars(optimizer).get("step")
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        raise MemfitError(
            f"{name} runs other optimizers, so per_parameter can't apply to it. Call "
            "memfit.optimize_step on those."
        )
    refuse_if_coupled(optimizer)
    if not (per_parameter or known.is_per_parameter(optimizer)):
        option = "in_backward" if in_backward else "offload"
        raise MemfitError(
            f"{option} updates a few parameters at a time, and memfit does not know whether {name} "
            "allows that. If each parameter's update depends on no other's, as it would with a "
            f"global norm or a shared rate, pass per_parameter=True. Else leave out {option}."
        )
    if callable(step) and not (optim_hooks.is_schedulers(step) or stepper_of(optimizer)):
        raise MemfitError(
            f"Something has replaced the step of this {name}, and would no longer be called. "
            "Call memfit.optimize_step first."
        )
    if in_backward or offloads:
        if not all(map(_torch.is_ordinary, parameters_of(optimizer))):
            raise MemfitError(
                "in_backward and offload need ordinary parameters, and these are sharded, "
                "quantized or on the meta device. Leave both out."
            )
        if any(group.get("differentiable") for group in optimizer.param_groups):
            raise MemfitError(
                "A differentiable step needs its gradients and its state where they are. Leave "
                "out in_backward and offload."
            )
    if in_backward:
        refuse_data_parallel(optimizer)
        refuse_random_draws(optimizer)


def _replace(optimizer: Optimizer, stepper: Stepper, name: str, run: Callable[..., Any]) -> None:
    """With a bound method, which schedulers expect. Its `self` is weak, so there is no cycle."""
    replaced, reference = vars(optimizer).get(name), weakref.ref(optimizer)

    @functools.wraps(getattr(type(optimizer), name))
    def method(_: object, *args: Any, **kwargs: Any) -> Any:
        return run(reference(), replaced, *args, **kwargs)

    if optim_hooks.is_schedulers(replaced):
        vars(method).update(vars(replaced))
    vars(optimizer)[name] = bound = MethodType(method, weakref.proxy(optimizer))
    stepper.replaced[name] = bound, replaced


def _step(optimizer: Optimizer, replaced: Any, /, *args: Any, **kwargs: Any) -> Any:
    if replaced is not None:
        optim_hooks.tell_schedulers(optimizer)
    if stepper_of(optimizer) is None:
        return type(optimizer).step(optimizer, *args, **kwargs)
    return _step_with_hooks(optimizer, *args, **kwargs)


@Optimizer.profile_hook_step
def _step_with_hooks(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    return vars(optimizer)[STEPPER].step(*args, **kwargs)


def _zero_grad(optimizer: Optimizer, replaced: Any, /, *args: Any, **kwargs: Any) -> None:
    (replaced or MethodType(type(optimizer).zero_grad, optimizer))(*args, **kwargs)
    if isinstance(stepper := stepper_of(optimizer), BackwardStepper):
        stepper.after_zero_grad()

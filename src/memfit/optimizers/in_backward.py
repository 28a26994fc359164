"""Updating each parameter as soon as its gradient is complete.

    backward    a hook updates the parameter, and puts a `FreedGradient` in its `.grad`
    step()      checks that the plain loop would have done the same, and updates the rest

The rest are those for which it was too early: backward still needed the old weight, the graph was
retained, the gradient is sparse, or the pass may not be followed by a step. Whatever would make the
weights differ from the plain loop's raises an error.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from memfit import _torch
from memfit._torch import optim_hooks
from memfit.errors import MemfitError
from memfit.optimizers import checkpoints, passes
from memfit.optimizers.discovery import instances_of
from memfit.optimizers.early_use import EarlyUse, refuse_read
from memfit.optimizers.footprint import Footprint
from memfit.optimizers.freed_gradient import ACCUMULATION, UPDATED, FreedGradient
from memfit.optimizers.partial_step import PartialStep, parameters_of
from memfit.optimizers.purpose import Purposes
from memfit.optimizers.random_draws import without_random_draws
from memfit.optimizers.readers import WeightReaders
from memfit.optimizers.stepper import Stepper
from memfit.optimizers.updated import SKIPPED, Updated
from memfit.utils.nested import tensors_in

_steppers: weakref.WeakSet[BackwardStepper] = weakref.WeakSet()
_unwrap_autograd: list[Callable[[], None]] = []


class UpdateHook:
    """On a parameter. It does nothing once its optimizer is gone."""

    def __init__(self, stepper: BackwardStepper, is_dry_run: bool = False) -> None:
        """A dry run takes and frees the same memory, and changes no weight."""
        self.stepper, self.is_dry_run = weakref.ref(stepper), is_dry_run

    def __call__(self, parameter: Tensor) -> None:
        if (stepper := self.stepper()) is None or parameter.grad is None:
            return
        if not self.is_dry_run:
            stepper.on_gradient(parameter)
        elif stepper.can_update(parameter):
            footprint, device = stepper.footprint, parameter.device
            nbytes = footprint.chunk_bytes([parameter], stepper.offloads(device))
            torch.UntypedStorage(nbytes, device=device)
            parameter.grad = None


def reserve_state(parameters: Iterable[Tensor]) -> None:
    """Before a forward pass, for the optimizers that will update these in its backward pass."""
    hooks = [h for p in parameters for h in _torch.accumulation_hooks(p).values()]
    steppers = {h.stepper() for h in hooks if isinstance(h, UpdateHook) and not h.is_dry_run}
    for stepper in steppers:
        if stepper and not stepper.offload:
            stepper.reserve.fill(stepper.optimizer, stepper.footprint)


def dry_runs_of(hooks: dict[Any, Any]) -> dict[Any, UpdateHook]:
    """Of the updates among a parameter's hooks."""
    steppers = {key: hook.stepper() for key, hook in hooks.items() if isinstance(hook, UpdateHook)}
    return {key: UpdateHook(stepper, True) for key, stepper in steppers.items() if stepper}


class BackwardStepper(Stepper):
    def __init__(self, optimizer: Optimizer, offload: bool | Path) -> None:
        super().__init__(optimizer, offload)
        self._readers, self.footprint = WeightReaders(), Footprint(optimizer)
        self._purposes = Purposes()
        self._hooked: set[int] = set()
        self._late: set[int] = set()
        """The ids of the parameters that had to wait in the last step."""
        self._next: dict[int, Tensor] = {}
        """For each parameter, the one that came after it in the last backward pass."""
        self._has_checked_ranks = self._has_warned = False
        self._early_use = EarlyUse()
        self._start_over()
        for parameter in parameters_of(optimizer):  # an earlier optimizer may not have died yet
            hooks = _torch.accumulation_hooks(parameter)
            for key in [key for key, hook in hooks.items() if isinstance(hook, UpdateHook)]:
                del hooks[key]
        self._hook_all()
        self._handles.append(optimizer.register_load_state_dict_pre_hook(self.reserve.release))
        self._handles.append(optimizer.register_state_dict_pre_hook(self._before_state_dict))
        _steppers.add(self)
        _wrap_autograd_while_needed()
        weakref.finalize(self, _wrap_autograd_while_needed)

    def _start_over(self) -> None:
        self._early_use.end()
        self._early_use = EarlyUse()
        self._purposes.forget_passes()
        self._step: PartialStep | None = None
        self._updated: list[Updated] = []
        self._waiting: dict[int, bool] = {}
        """The ids of those that have to wait in this step, and whether for a reader."""
        self._passes: set[int] = set()
        self._backward_is_over = False

    def _hook_all(self) -> None:
        """A parameter that is added or unfrozen gets its hook at the next step."""
        for parameter in parameters_of(self.optimizer):
            if parameter.requires_grad and parameter.is_leaf and id(parameter) not in self._hooked:
                self._hooked.add(id(parameter))
                self._handles.append(parameter.register_post_accumulate_grad_hook(UpdateHook(self)))

    def remove(self) -> None:
        if self._step:
            self._step.commit(self.optimizer)
        self._start_over()
        _steppers.discard(self)
        _wrap_autograd_while_needed()
        for parameter in parameters_of(self.optimizer):
            if isinstance(gradient := parameter.grad, FreedGradient):
                parameter.grad = gradient.with_data() if gradient.remains.is_zeroed else None
        super().remove()

    def expects_to_update(self, parameter: Tensor, inputs: set[int]) -> bool:
        """In a backward pass that also gives gradients to the inputs with these ids."""
        has_inputs = not inputs <= self._hooked
        is_training = self._purposes.is_training(self.optimizer, parameter, has_inputs)
        return is_training and self.can_update(parameter)

    def can_update(self, parameter: Tensor) -> bool:
        """In a pass that trains."""
        is_alone = parameter.nbytes == parameter.untyped_storage().nbytes()
        return is_alone and id(parameter) not in self._late and not self._is_scripted(parameter)

    def _is_scripted(self, parameter: Tensor) -> bool:
        """TorchScript reads its weights in C++, where `EarlyUse` would not hear of it."""
        modules = self._purposes.modules_of(self.optimizer, parameter)
        return any(isinstance(module, torch.jit.ScriptModule) for module in modules)

    # In backward

    def on_gradient(self, parameter: Tensor) -> None:
        if self._step and id(parameter) in self._step.done:
            is_cleared = not isinstance(parameter.grad, FreedGradient)
            raise MemfitError(SKIPPED if is_cleared else ACCUMULATION)
        if self._updated and self._backward_is_over:
            raise MemfitError(ACCUMULATION)
        self._watch_for_the_end()
        _fill_in_zeros(parameter)
        has_inputs = not passes.running_inputs() <= self._hooked
        is_final = _is_final(parameter)
        if not self._purposes.note_gradient(self.optimizer, parameter, has_inputs):
            return
        if isinstance(parameter.grad, FreedGradient):
            raise MemfitError(ACCUMULATION)
        if not is_final or self._is_scripted(parameter):
            self._waiting[id(parameter)] = False
        elif self._readers.may_read(parameter):
            self._waiting[id(parameter)] = True
        else:
            self._waiting.pop(id(parameter), None)
            self._update_now(parameter)

    def _new_step(self) -> PartialStep:
        if not self._has_checked_ranks:
            refuse_data_parallel(self.optimizer)
            self._has_checked_ranks = True
        return super()._new_step()

    def _watch_for_the_end(self) -> None:
        def end() -> None:
            # A reentrant checkpoint runs a backward pass of its own, inside a node.
            self._backward_is_over = bool(self._updated) and _torch.running_node() is None

        if _torch.backward_pass_id() not in self._passes:
            self._passes.add(_torch.backward_pass_id())
            _torch.after_backward(end)

    def _update_now(self, parameter: Tensor) -> None:
        optimizer = self.optimizer
        step = self._step = self._step or self._new_step()
        if parameter not in step:  # it has been taken out of the optimizer
            return
        gradient, following = parameter.grad, self._next.get(id(parameter))
        assert gradient is not None
        with _torch.without_autocast(), self._early_use.paused():
            freed = FreedGradient.in_place_of(gradient)
            ahead = [] if following is None else [following]
            update = partial(self._update, step, [parameter], ahead, (), {})
            with without_random_draws(optimizer, parameter.device):
                self.reserve.around(optimizer.state, parameter, update)
            # A fused kernel counts no version. Then another graph would read the new weight
            # unawares.
            torch.autograd.graph.increment_version(parameter)
            parameter.grad = freed
            self._updated.append(Updated(parameter, freed, optimizer.state))
        state = tensors_in(optimizer.state.get(parameter))
        self._early_use.watch([parameter, *self._readers.state_dict_aliases(parameter), *state])

    # In the loop

    def _step_to_finish(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> PartialStep:
        optimizer, step, updated, waiting = self.optimizer, self._step, self._updated, self._waiting
        noted = self._early_use.noted
        self._purposes.note_step()
        self._start_over()
        self._hook_all()
        if step is None or not updated:
            step = self._new_step()
        elif fault := _fault_in(step, optimizer, updated, noted, [*args, *kwargs.values()]):
            step.commit(optimizer)
            raise MemfitError(fault)
        parameters = parameters_of(optimizer)
        for parameter in parameters:
            if id(parameter) not in step.done:
                _fill_in_zeros(parameter)
                if isinstance(parameter.grad, FreedGradient):  # an earlier step's, never cleared
                    step.commit(optimizer)
                    raise MemfitError(ACCUMULATION)
        self._late = set(waiting)
        self._next = {id(one.parameter): other.parameter for one, other in pairwise(updated)}
        self._warn_if_many([p for p in parameters if waiting.get(id(p))], parameters)
        return step

    def _before_state_dict(self, optimizer: Optimizer) -> None:
        if self._updated:
            refuse_read("state_dict")

    def after_zero_grad(self) -> None:
        if self._step and self._updated:
            self._step.commit(self.optimizer)
            self._start_over()
            raise MemfitError(SKIPPED)
        self._start_over()

    def _warn_if_many(self, late: list[Tensor], parameters: list[Tensor]) -> None:
        trained = sum(p.nbytes for p in parameters if p.requires_grad)
        if 2 * sum(p.nbytes for p in late) > trained and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "memfit: most weights could not be updated in backward, so their gradients were "
                "held until step(). Other tensors share their memory, such as the graph of an "
                "earlier output, or a `.data` or `.detach()` that is still held. Delete those.",
                stacklevel=2,
            )


def _wrap_autograd_while_needed() -> None:
    is_needed = any(True for _ in _steppers)  # `len` still counts one that is dying
    if is_needed and not _unwrap_autograd:
        undo = optim_hooks.wrap_autograd(passes.around_backward, checkpoints.RegionReads)
        _unwrap_autograd.append(undo)
    elif _unwrap_autograd and not is_needed:
        _unwrap_autograd.pop()()


def _is_final(parameter: Tensor) -> bool:
    """Whether the gradient is all that `step()` would find, and can be freed."""
    gradient = parameter.grad
    is_last_gradient, is_last_hook = passes.note_gradient(parameter), move_update_last(parameter)
    if not (is_last_gradient and is_last_hook) or _torch.graph_is_retained():
        return False
    if gradient is None or gradient.requires_grad or not _torch.is_ordinary(gradient):
        return False
    # Whoever hooks the node that fills `.grad` may finish the gradient later, as `per_sample` does.
    return not optim_hooks.has_python_hooks(_torch.running_node())


def _fault_in(
    step: PartialStep,
    optimizer: Optimizer,
    updated: list[Updated],
    early_use: str | None,
    arguments: list[Any],
) -> str | None:
    """Why the plain loop would end this step with other weights."""
    if early_use:
        return (
            f"{UPDATED}, and a weight or its state was read or changed again before step(), "
            f"through `{early_use}`. Do that before backward or after step(), or leave out "
            "in_backward."
        )
    for each in updated:
        if fault := each.fault(optimizer.state):
            return fault
    if setting := step.changed_setting(optimizer):
        return (
            f"{UPDATED}, but the optimizer's {setting!r} was changed between backward and step(). "
            "Change it before backward or after step(), or leave out in_backward."
        )
    if any(argument is not None for argument in arguments):
        return f"{UPDATED}, so step() can take nothing but a closure. Leave out in_backward."
    return None


def _fill_in_zeros(parameter: Tensor) -> None:
    """After `zero_grad(set_to_none=False)`."""
    if isinstance(gradient := parameter.grad, FreedGradient) and gradient.remains.is_zeroed:
        parameter.grad = gradient.with_data()


def move_update_last(parameter: Tensor) -> bool:
    """Other hooks may read or change the gradient. Returns whether the update was last already."""
    hooks = _torch.accumulation_hooks(parameter)
    if len(hooks) < 2 or isinstance(next(reversed(hooks.values())), UpdateHook):
        return True
    for key in [key for key, hook in hooks.items() if isinstance(hook, UpdateHook)]:
        hooks[key] = hooks.pop(key)
    return False


def refuse_data_parallel(optimizer: Optimizer) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        return
    own = set(map(id, parameters_of(optimizer)))
    wrappers = instances_of(DistributedDataParallel)
    if any(id(p) in own for wrapper in wrappers for p in wrapper.parameters()):
        raise MemfitError(
            "DistributedDataParallel (DDP) reduces a gradient across ranks only after it is "
            "complete, so an update in backward would use this rank's gradient alone. Leave out "
            "in_backward. optimize_step and offload work with DDP."
        )

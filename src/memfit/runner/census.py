"""Counting what a training step holds beside one call, by the kinds of `Profile.breakdown`.

    during the call    weights, buffers, inputs, the optimizer's state, gradients that are there
    during step()      all those, the call's new gradients and the optimizer's temporaries

State that the first `step()` will make counts as if it were there. On the CPU only the tensors that
memfit knows of can be counted. An accelerator's allocator tells the rest.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from memfit import _torch
from memfit.analysis.occupancy import GradientUse
from memfit.device import allocated_bytes, backend_of
from memfit.device.backends import lasting_bytes
from memfit.optimizers import discovery
from memfit.optimizers.footprint import Footprint
from memfit.optimizers.freed_gradient import FreedGradient
from memfit.optimizers.in_backward import UpdateHook, move_update_last
from memfit.optimizers.miniature import local, stored_in
from memfit.optimizers.partial_step import parameters_of
from memfit.optimizers.passes import input_ids
from memfit.optimizers.reserve import doubled_bytes
from memfit.optimizers.stepper import stepper_of
from memfit.utils.nested import tensors_in


class StepOptions(NamedTuple):
    """Those of an `optimize_step` that has not been called, to tell what it would save."""

    in_backward: bool = False
    offload: bool = False


class _Owner(NamedTuple):
    optimizer: Optimizer
    footprint: Footprint
    parameters: list[Tensor]
    """Those on the device."""
    is_chunked: bool
    offloads: bool
    time: int


@dataclass
class Census:
    """Of one moment. It holds tensors, so let go of it."""

    device: torch.device
    leaves: Sequence[Tensor]
    """What calls have computed gradients for."""
    module: nn.Module | None = None
    inputs: Sequence[Tensor] = ()
    sources: Sequence[UntypedStorage] = ()
    """What else calls have read, such as the frozen weights that a function closes over."""
    outputs: Sequence[UntypedStorage] = ()
    """Those of the last call that are still held."""
    hooks_that_free: frozenset[int] = frozenset()
    """The ids of the leaves whose gradients a hook of the user's consumes."""
    may_accumulate: bool = False
    """Whether gradients that are there count. A plain budget leaves them out."""
    calls: int = 1
    own_bytes: int = 0
    """What the call itself holds on the device by now."""
    graph_leaves: Sequence[Tensor] = ()
    """All that get a gradient from the call, also the tensors that it has made itself."""
    supposing: StepOptions | None = None
    reserves: bool = False
    """Whether state that is made in backward moves into a `Reserve`."""

    @cached_property
    def _own_parameters(self) -> dict[int, Tensor]:
        every = [*self.leaves, *(() if self.module is None else self.module.parameters())]
        return {id(p): p for p in self._here(every)}

    @cached_property
    def _owners(self) -> list[_Owner]:
        owners = []
        for optimizer, sighting in discovery.stepping(self._own_parameters):
            stepper, supposed = stepper_of(optimizer), self.supposing
            is_chunked = bool(stepper) or supposed is not None
            offloads = bool(supposed and supposed.offload)
            offloads |= bool(stepper and stepper.offloads(self.device))
            own = optimizer, sighting.footprint, list(self._here(parameters_of(optimizer)))
            owners.append(_Owner(*own, is_chunked, offloads, sighting.time))
        return owners

    @cached_property
    def _owner_of(self) -> dict[int, _Owner]:
        """Of several, the one that was found or has stepped last. The others may be out of use."""
        ordered = sorted(self._owners, key=lambda owner: (owner.time, bool(owner.optimizer.state)))
        return {id(p): owner for owner in ordered for p in owner.parameters}

    @property
    def optimizers(self) -> list[Optimizer]:
        return list({id(o.optimizer): o.optimizer for o in self._owner_of.values()}.values())

    def with_an_optimizer_each(self) -> set[int]:
        """The ids of such parameters, as in loops that step in hooks."""
        sole = {id(owner.parameters[0]) for owner in self._owners if len(owner.parameters) == 1}
        return sole if len(sole) > 1 else set()

    @cached_property
    def _parameters(self) -> dict[int, Tensor]:
        return self._own_parameters | {id(p): p for o in self._owners for p in o.parameters}

    def _here(self, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
        return (t for t in tensors if t.device == self.device and not nn.parameter.is_lazy(t))

    # Gradients

    @cached_property
    def _updates(self) -> dict[int, GradientUse]:
        """Of the gradients that a hook uses."""
        uses = {key: self._update_of(p) for key, p in self._parameters.items() if p.requires_grad}
        return {key: use for key, use in uses.items() if use}

    def _update_of(self, parameter: Tensor) -> GradientUse | None:
        hooks, owner = _torch.accumulation_hooks(parameter), self._owner_of.get(id(parameter))
        steppers = [hook.stepper() for hook in hooks.values() if isinstance(hook, UpdateHook)]
        is_updated = bool(self.supposing and self.supposing.in_backward)
        if (stepper := steppers[0] if steppers else None) and is_updated:
            is_updated = stepper.can_update(parameter)
        elif stepper:
            move_update_last(parameter)
            is_updated = stepper.expects_to_update(parameter, self.gradient_inputs)
        nbytes = self._dense_bytes(parameter)
        if is_updated and owner:
            # A gradient that is added to zeros is there twice.
            again = nbytes if isinstance(parameter.grad, FreedGradient) else 0
            if self.reserves and not (owner.offloads or owner.optimizer.state.get(parameter)):
                again += doubled_bytes(owner.footprint, parameter)
            return GradientUse(
                True, owner.footprint.chunk_bytes([parameter], owner.offloads) + again
            )
        if len(hooks) > len(steppers) or id(parameter) in self.hooks_that_free:
            workspace = owner.footprint.step_bytes([parameter]) if owner else nbytes
            return GradientUse(id(parameter) in self.hooks_that_free, workspace)
        return None

    @cached_property
    def gradient_inputs(self) -> set[int]:
        """The ids of the tensors that get a gradient, other than parameters."""
        return input_ids([*self.inputs, *self.graph_leaves])

    def _is_consumed(self, parameter: Tensor) -> bool:
        return id(parameter) in self._updates and self._updates[id(parameter)].is_freed

    @cached_property
    def _is_accumulating(self) -> bool:
        """A few gradients that are missing, as of experts that got no token, change no plan."""
        kept = [p for p in self._here(self.leaves) if p.requires_grad and not self._is_consumed(p)]
        there = sum(self._gradient_bytes(p) for p in kept)
        is_most = 2 * there > sum(map(self._dense_bytes, kept))
        return self.may_accumulate and (is_most or self.calls > 1)

    def gradient_uses(self) -> tuple[tuple[int, GradientUse], ...]:
        gradient_uses = dict(self._updates)
        for p in self._here(self.leaves) if self._is_accumulating else ():
            gradient_uses[id(p)] = GradientUse(
                True, gradient_uses[id(p)].workspace if id(p) in gradient_uses else 0
            )
        return tuple([(id(p), gradient_uses[id(p)]) for p in self.leaves if id(p) in gradient_uses])

    def _gradient_bytes(self, parameter: Tensor) -> int:
        gradient = parameter.grad if parameter.is_leaf else None
        is_there = gradient is not None and not isinstance(gradient, FreedGradient)
        return self._bytes_of(gradient) if is_there and gradient is not None else 0

    @cached_property
    def _leaf_ids(self) -> set[int]:
        return set(map(id, self.leaves))

    def _gets_a_gradient(self, parameter: Tensor) -> bool:
        """From this call, or from a part of the model that is outside it."""
        is_outside = id(parameter) not in self._own_parameters
        return parameter.requires_grad and (is_outside or id(parameter) in self._leaf_ids)

    def _gradient_during_call(self, parameter: Tensor) -> int:
        if self._is_consumed(parameter):
            is_held = self.calls > 1  # the first call's gradient waits for the last one's
        else:
            is_held = self._is_accumulating or id(parameter) not in self._leaf_ids
        is_held = is_held and self._gets_a_gradient(parameter)
        return self._dense_bytes(parameter) if is_held else self._gradient_bytes(parameter)

    def _gradient_during_step(self, parameter: Tensor) -> int:
        is_kept = self._gets_a_gradient(parameter) and not self._is_consumed(parameter)
        return max(self._gradient_during_call(parameter), is_kept * self._dense_bytes(parameter))

    # The optimizers

    @cached_property
    def _state_there(self) -> Counter[int]:
        """By the parameter's id. Mapped files are not torch's memory."""
        found, seen = Counter[int](), set[int]()
        for owner in self._owners:
            stepper = stepper_of(owner.optimizer)
            offload = stepper and stepper.offload
            for key, entry in owner.optimizer.state.items():
                for tensor in self._here(tensors_in(entry)):
                    is_away = offload and offload.is_away(key, tensor)
                    if not is_away and id(tensor) not in seen:  # a table of codes is shared
                        seen.add(id(tensor))
                        found[id(key)] += self._bytes_of(tensor)
        return found

    def _state_to_come(self, parameter: Tensor) -> int:
        owner = self._owner_of.get(id(parameter))
        if owner is None or owner.offloads or owner.optimizer.state.get(parameter):
            return 0
        return owner.footprint.state_bytes(parameter) if self._gets_a_gradient(parameter) else 0

    def _reserved(self) -> int:
        steppers = filter(None, (stepper_of(owner.optimizer) for owner in self._owners))
        return sum(stepper.reserve.bytes_on(self.device) for stepper in steppers)

    def coming(self) -> int:
        """The state that has no room yet."""
        return max(sum(map(self._state_to_come, self._parameters.values())) - self._reserved(), 0)

    def _state_bytes(self) -> int:
        there = self._state_there.total() + self._reserved()
        return self.coming() + (0 if self.supposing and self.supposing.offload else there)

    def _fetched_ahead(self) -> int:
        """All through backward, the next parameter's state waits on the device."""
        consumed = [(o, p) for o in self._owners for p in o.parameters if self._is_consumed(p)]
        return max((o.footprint.ahead_bytes([p], o.offloads) for o, p in consumed), default=0)

    def _step_bytes(self, owner: _Owner) -> int:
        updated = [p for p in owner.parameters if self._gets_a_gradient(p)]
        updated = [
            p for p in updated if not self._is_consumed(p) and self._owner_of[id(p)] is owner
        ]
        if owner.is_chunked:
            return owner.footprint.chunked_step_bytes(updated, owner.offloads)
        return owner.footprint.step_bytes(updated)

    # Sums

    def outside(self) -> dict[str, int]:
        """During the call. Inputs count as activations, and what is not known as workspace."""
        parameters, seen = self._parameters.values(), set[int]()
        buffers = self._here(() if self.module is None else self.module.buffers())
        parts = {
            "parameters": sum(self._once(p, seen) for p in parameters),
            "buffers": sum(self._once(buffer, seen) for buffer in buffers),
            "gradients": sum(map(self._gradient_during_call, parameters)),
            "activations": sum(map(self._bytes_of, self._here(self.inputs))) + self.output_bytes(),
            "optimizer_state": self._state_bytes(),
            "optimizer_temporaries": self._fetched_ahead(),
        }
        parts["parameters"] += self._storage_bytes(s for s in self.sources if id(s) not in seen)
        backend = backend_of(self.device)
        if backend.is_host or not backend.has_memory_stats(self.device):
            return parts | {"workspace": 0}
        known = parts["parameters"] + parts["buffers"] + parts["activations"] + self.own_bytes
        known += sum(map(self._gradient_bytes, parameters)) + self._state_there.total()
        known += self._reserved()
        return parts | {
            "workspace": max(torch.accelerator.memory_allocated(self.device) - known, 0)
        }

    def stepping(self) -> dict[str, int]:
        """What the optimizer's step adds to `outside`."""
        parameters = self._parameters.values()
        new = sum(self._gradient_during_step(p) - self._gradient_during_call(p) for p in parameters)
        temporaries = max(map(self._step_bytes, self._owners), default=0)
        return {"gradients": new, "optimizer_temporaries": temporaries}

    def output_bytes(self) -> int:
        return self._storage_bytes(self.outputs)

    def by_module(self, modules: Mapping[str, nn.Module], in_step: bool) -> Counter[str]:
        """Each parameter with its gradient and its state."""
        gradient = self._gradient_during_step if in_step else self._gradient_during_call
        names = {id(p): n for n, m in reversed([*modules.items()]) for p in _torch.weights_of(m)}
        found = Counter[str]()
        for key, p in self._parameters.items():
            state = self._state_there[key] + self._state_to_come(p)
            found[names.get(key, "")] += self._bytes_of(p) + gradient(p) + state
        return found

    def _bytes_of(self, tensor: Tensor) -> int:
        if tensor.layout is torch.sparse_coo:
            return sum(map(self._bytes_of, _torch.parts_of_sparse(tensor)))
        sizes = (each.numel() * each.element_size() for each in stored_in(tensor))
        return sum(lasting_bytes(nbytes, self.device) for nbytes in sizes)

    def _dense_bytes(self, parameter: Tensor) -> int:
        """Those of its gradient, which is not quantized even if it is."""
        if parameter.layout is torch.sparse_coo:
            return self._bytes_of(parameter)
        return lasting_bytes(local(parameter).numel() * parameter.element_size(), self.device)

    def _once(self, tensor: Tensor, seen: set[int]) -> int:
        """Tied weights may be two tensors on one storage."""
        if not _torch.is_ordinary(tensor):
            parts = stored_in(tensor)
            if all(map(_torch.is_ordinary, parts)) and not hasattr(tensor, "to_local"):
                return sum(self._once(part, seen) for part in parts)
            return self._bytes_of(tensor)
        if id(storage := tensor.untyped_storage()) in seen:
            return 0
        seen.add(id(storage))
        return self._storage_bytes([storage])

    def _storage_bytes(self, storages: Iterable[UntypedStorage]) -> int:
        here = (storage for storage in storages if storage.device == self.device)
        return sum(allocated_bytes(storage.nbytes(), self.device) for storage in here)

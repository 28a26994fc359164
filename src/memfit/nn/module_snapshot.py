"""What a call of a module reads besides its inputs, so that the call can be replayed.

Between forward and backward a user may call `eval()`, leave `functional_call` or draw random
numbers. Stored activations would not notice that, so a replay must not either:

    snapshot = ModuleSnapshot(branch, ...)
    y = branch(x)
    snapshot.after_call(...)
    branch.eval()
    snapshot.restore(undo)    # `branch(x)` gives `y` again, until `undo` is run
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit._torch import thread_contexts as contexts
from memfit.errors import MemfitError, OverwrittenError
from memfit.nn.branches import Keywords
from memfit.nn.container_snapshot import ContainerSnapshot
from memfit.nn.tensor_snapshot import BufferSnapshot, MutationGuards, TensorSnapshot, WeightSnapshot
from memfit.ops.random_state import RandomState
from memfit.ops.settings import Undo


class ModuleSnapshot:
    """Weights, buffers, attributes, hooks, keyword arguments and random state.

    Make it just before the call, and call `after_call` just after.
    """

    def __init__(
        self,
        function: Any,
        kwargs: Keywords,
        devices: Sequence[torch.device],
        name: str,
        guards: MutationGuards,
        last: ModuleSnapshot | None,
    ) -> None:
        """`last` is that of the call before. No user code may have run since."""
        self._name, self._guards = name, guards
        self._random: RandomState = RandomState(devices, last._random if last else None)
        self._modules = list(function.modules()) if isinstance(function, nn.Module) else []
        self._weights: dict[int, WeightSnapshot] = {}
        self._buffers: dict[int, BufferSnapshot] = {}
        # FSDP swaps a module's weights itself, and a scripted module keeps its attributes in C++.
        self._sharded = list(filter(contexts.is_managed_by_fsdp, self._modules))
        own = [module for module in self._modules if not contexts.is_managed_by_fsdp(module)]
        self._plain = [module for module in own if not isinstance(module, torch.jit.ScriptModule)]
        self._modes = [module.training for module in self._modules]

        seen: set[int] = set()
        tables = [kwargs, *map(contexts.parameters_of, own)]
        self._weight_tables = ContainerSnapshot(tables, self._capture_weight, seen)
        capture = partial(self._capture, self._buffers)
        self._buffer_tables = ContainerSnapshot(
            map(_torch.buffers_of, self._modules), capture, seen
        )
        self._attributes = self._after = ContainerSnapshot(self._attribute_tables(), capture, seen)
        self._addresses = {buffer.storage_address() for buffer in self._buffers.values()} - {None}
        self._types = list(map(type, self._modules))
        self._versions: list[tuple[Tensor, int]] = []

    def _attribute_tables(self) -> list[Any]:
        return [*map(vars, self._plain), *contexts.global_hook_tables()]

    def _capture_weight(self, tensor: Tensor) -> TensorSnapshot:
        if id(tensor) not in self._weights:
            self._weights[id(tensor)] = WeightSnapshot(tensor, self._guards)
        return self._weights[id(tensor)]

    def _capture(self, buffers: dict[int, BufferSnapshot], tensor: Tensor) -> TensorSnapshot:
        if id(tensor) in self._weights or isinstance(tensor, nn.Parameter):
            return self._capture_weight(tensor)
        return buffers.get(id(tensor)) or buffers.setdefault(id(tensor), BufferSnapshot(tensor))

    def is_buffer(self, tensor: Tensor) -> bool:
        """Whether a tensor that the call saves is part of a buffer or an attribute."""
        return (
            bool(self._addresses)
            and not tensor.requires_grad
            and _torch.is_ordinary(tensor)
            and _torch.address_of(tensor.untyped_storage()) in self._addresses
        )

    def after_call(self, needs_inverse: bool, ran_backward: bool) -> None:
        """Lets go of the copies of what the call did not write to."""
        self._random.after_call()
        for snapshot in (*self._weights.values(), *self._buffers.values()):
            snapshot.after_call()
        if needs_inverse:
            self._note_attributes_after()
        for weight in self._weights.values():
            weight.is_isolated = ran_backward
        shards = [shard for module in self._sharded for shard in _torch.weights_of(module)]
        self._versions = [(shard, _torch.version_of(shard)) for shard in shards]

    def _note_attributes_after(self) -> None:
        buffers: dict[int, BufferSnapshot] = {}
        tables = (contexts.parameters_of, _torch.buffers_of)
        seen = {id(table_of(module)) for module in self._plain for table_of in tables}
        self._after = ContainerSnapshot(
            self._attribute_tables(), partial(self._capture, buffers), seen
        )
        for buffer in buffers.values():
            buffer.after_call()

    def restore(self, undo: Undo, for_inverse: bool = False) -> None:
        """An inverse may read attributes that the call set, so it gets those from after it."""
        self._check()
        tensors: dict[TensorSnapshot, Tensor] = {}

        def tensor_for(snapshot: TensorSnapshot) -> Tensor:
            if snapshot not in tensors:
                tensors[snapshot] = snapshot.for_replay(undo)
            return tensors[snapshot]

        self._random.restore(undo)
        attributes = self._after if for_inverse else self._attributes
        for containers in (attributes, self._weight_tables, self._buffer_tables):
            containers.restore(tensor_for, undo)
        for module, mode in zip(self._modules, self._modes, strict=True):
            if module.training != mode:
                undo.append(partial(setattr, module, "training", module.training))
                module.training = mode

    def _check(self) -> None:
        if list(map(type, self._modules)) != self._types:
            raise MemfitError(
                f"A module of {self._name} has changed its class since the forward pass, as a "
                "parametrization makes it do. Add or remove that after the backward pass."
            )
        if any(weight.is_overwritten() for weight in self._weights.values()) or any(
            _torch.version_of(shard) != version for shard, version in self._versions
        ):
            raise OverwrittenError(
                f"A weight or an argument of {self._name} has been modified by an inplace "
                "operation in or since the forward pass. Change it after the backward pass."
            )

"""What a call of a module reads besides its inputs, so that it can be made again."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit import _torch_contexts as contexts
from memfit.errors import MemfitError, OverwrittenError
from memfit.nn.branches import Keywords
from memfit.nn.contents import Contents
from memfit.nn.holds import Hold, State, Watches, Weight
from memfit.nn.random_state import RandomState
from memfit.ops.settings import Undo


class Conditions:
    """Weights, buffers, attributes, hooks, keyword arguments and random state.

    Make it just before the call, and say when that `has_run`.
    """

    def __init__(
        self,
        function: Any,
        kwargs: Keywords,
        devices: Sequence[torch.device],
        name: str,
        watches: Watches,
        last: Conditions | None,
    ) -> None:
        """No user's code has run since the `last` call."""
        self._name, self._watches = name, watches
        self._random: RandomState = RandomState(devices, last._random if last else None)
        self._modules = list(function.modules()) if isinstance(function, nn.Module) else []
        self._weights: dict[int, Weight] = {}
        self._states: dict[int, State] = {}
        # FSDP swaps a module's weights itself, and a scripted module keeps its attributes in C++.
        self._sharded = list(filter(contexts.is_managed_by_fsdp, self._modules))
        own = [module for module in self._modules if not contexts.is_managed_by_fsdp(module)]
        self._plain = [module for module in own if not isinstance(module, torch.jit.ScriptModule)]
        self._modes = [module.training for module in self._modules]

        seen: set[int] = set()
        tables = [kwargs, *map(contexts.parameters_of, own)]
        self._given = Contents(tables, self._hold_weight, seen)
        hold = partial(self._hold, self._states)
        self._buffers = Contents(map(_torch.buffers_of, self._modules), hold, seen)
        self._attributes = self._after = Contents(map(vars, self._plain), hold, seen)
        self._addresses = {state.storage_address() for state in self._states.values()} - {None}
        self._types = list(map(type, self._modules))
        self._versions: list[tuple[Tensor, int]] = []

    def _hold_weight(self, tensor: Tensor) -> Hold:
        if id(tensor) not in self._weights:
            self._weights[id(tensor)] = Weight(tensor, self._watches)
        return self._weights[id(tensor)]

    def _hold(self, states: dict[int, State], tensor: Tensor) -> Hold:
        if id(tensor) in self._weights or isinstance(tensor, nn.Parameter):
            return self._hold_weight(tensor)
        return states.get(id(tensor)) or states.setdefault(id(tensor), State(tensor))

    def is_state(self, tensor: Tensor) -> bool:
        """Whether a tensor that the call saves is part of a buffer or an attribute."""
        return (
            bool(self._addresses)
            and not tensor.requires_grad
            and _torch.is_ordinary(tensor)
            and _torch.address_of(tensor.untyped_storage()) in self._addresses
        )

    def has_run(self, needs_inverse: bool, ran_backward: bool) -> None:
        self._random.has_run()
        for hold in (*self._weights.values(), *self._states.values()):
            hold.has_run()
        if needs_inverse:
            self._note_attributes_after()
        for weight in self._weights.values():
            weight.is_isolated = ran_backward
        shards = [shard for module in self._sharded for shard in _torch.weights_of(module)]
        self._versions = [(shard, _torch.version_of(shard)) for shard in shards]

    def _note_attributes_after(self) -> None:
        states: dict[int, State] = {}
        tables = (contexts.parameters_of, _torch.buffers_of)
        seen = {id(table_of(module)) for module in self._plain for table_of in tables}
        self._after = Contents(map(vars, self._plain), partial(self._hold, states), seen)
        for state in states.values():
            state.has_run()

    def restore(self, undo: Undo, for_inverse: bool = False) -> None:
        """An inverse may read attributes that the call has set."""
        self._check()
        tensors: dict[Hold, Tensor] = {}

        def tensor_for(hold: Hold) -> Tensor:
            if hold not in tensors:
                tensors[hold] = hold.for_replay(undo)
            return tensors[hold]

        self._random.restore(undo)
        attributes = self._after if for_inverse else self._attributes
        for contents in (attributes, self._given, self._buffers):
            contents.restore(tensor_for, undo)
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

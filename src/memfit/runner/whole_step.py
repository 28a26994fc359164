"""Following the training loop around one optimized model, to give each call its `Occupancy`.

A call gets what the rest of the step leaves. That changes as the loop goes on, and each state has
its own plan:

    with weights of P bytes and Adam    beside the call    its new gradients
    the first batch of a step           3 P                stay, and add up to P
    a batch that accumulates            4 P                are added and freed at once
    with `in_backward`                  3 P                are used and freed at once

It holds no tensor, and no module.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from memfit import _torch
from memfit.analysis.accounting import Accounting
from memfit.analysis.occupancy import ALONE, Occupancy
from memfit.device import HOST, allocated_bytes, segments
from memfit.optimizers import discovery
from memfit.optimizers.in_backward import UpdateHook, reserve_state
from memfit.runner.census import Census
from memfit.runner.settings import Settings
from memfit.runtime.state import CallState
from memfit.runtime.traffic import Residents
from memfit.tape import marks

Thing = TypeVar("Thing")
SLACK_BYTES, SLACK = 2**14, 0.001
"""Room for the loop's own small tensors: so many bytes, and this share of what is beside a call."""
GROWTH = 0.25
"""By this share, inputs and held outputs may grow before a call needs a new plan."""
WASTE = 0.03
"""A call does without this share of its room, rather than get a new plan."""


class Caller(NamedTuple):
    """What one call is given."""

    module: nn.Module | None
    inputs: Sequence[Tensor]


class WholeStep:
    def __init__(self, settings: Settings) -> None:
        self._memory = settings.limit.step_bytes
        self._counts_all = settings.limit.adapts_to_the_device
        self._device: torch.device | None = None
        self._leaves: dict[int, weakref.ref[Tensor]] = {}
        self._sources: list[weakref.ref[UntypedStorage]] = []
        self._outputs: list[weakref.ref[UntypedStorage]] = []
        self._hook_frees: dict[int, bool] = {}
        """For the leaves with hooks of the user's: whether those have always left no gradient."""
        self._levels: list[int] = []
        self.calls = 1
        self.residents = Residents()
        """They are part of each call's plan, and so are not counted beside it."""
        self._is_short = False
        """Whether the last call has found an accelerator so full that fragmentation matters."""
        self._ample: Occupancy | None = None
        """The last one, while so much is free that "auto" need not tell one from another."""

    def before_call(self, caller: Callable[[], Caller]) -> Occupancy:
        if self._memory and self._device != HOST:
            module = caller().module
            reserve_state(self._living() if module is None else module.parameters())
        if self._device is None:
            return ALONE
        if self._ample:
            return self._ample
        if not (self._counts_all or self._hook_frees or self._hooked()):
            return ALONE
        return self.occupancy(self.census(caller()))

    def after_call(self, state: CallState, occupancy: Occupancy, is_short: bool) -> None:
        self._is_short = is_short and self._device != HOST
        self._ample = occupancy if self._counts_all and not (self._memory or is_short) else None
        self._outputs = list(state.outputs.values()) if self._memory else []
        if self._memory and state.tiling:  # logits that are still deferred keep the head as it is
            self._outputs += map(weakref.ref, marks.lazy_copies_of(self._living()))

    def join_free_memory(self) -> None:
        if self._is_short and self._device:
            segments.join_free_memory(self._device, self._memory)

    def before_step(self, optimizer: Optimizer) -> None:
        """New state would settle in the activations' segments, and keep them from being joined."""
        if self._is_short and not optimizer.state:
            torch.accelerator.empty_cache()

    def learn(self, state: CallState, leaves: list[Tensor], caller: Caller) -> Census:
        """From a new kind of call that has just returned, and all that gets a gradient from it."""
        self._device = device = Accounting.for_call(state).device
        made, read = list[UntypedStorage](), list[UntypedStorage]()
        for buffer, storage in state.tape.living():
            (read if buffer.allocated_at is None else made).append(storage)
        given = [t.untyped_storage() for t in caller.inputs if _torch.is_ordinary(t)]
        passing = set(map(id, [*made, *given, *caller.inputs, *_alive(self._outputs)]))
        self._sources = [weakref.ref(storage) for storage in read if id(storage) not in passing]

        def lasts(leaf: Tensor) -> bool:
            if isinstance(leaf, nn.Parameter):
                return True
            return id(leaf.untyped_storage() if _torch.is_ordinary(leaf) else leaf) not in passing

        self._meet(filter(lasts, leaves))
        own = sum(allocated_bytes(each.nbytes(), device) for each in made if each.device == device)
        own += sum(guard.nbytes for guard in state.guards()) + self.residents.nbytes
        return replace(self.census(caller), own_bytes=own, graph_leaves=leaves)

    def after_a_call_without_a_tape(self, outputs: Iterable[Tensor]) -> None:
        storages = (each.untyped_storage() for each in outputs if _torch.is_ordinary(each))
        self._outputs = [weakref.ref(storage) for storage in storages] if self._memory else []

    def adopt(self, other: WholeStep) -> None:
        """Along with its plans, since no call that follows those is analyzed."""
        self._device, self._sources = other._device, other._sources
        self._meet(other._living())

    def _meet(self, leaves: Iterable[Tensor]) -> None:
        known = {id(leaf): leaf for leaf in self._living()}
        every = known | {id(leaf): leaf for leaf in leaves}
        self._leaves = {key: weakref.ref(leaf) for key, leaf in every.items()}
        if not known and every and (self._counts_all or any(map(_has_other_hooks, every.values()))):
            discovery.search()
        if self._counts_all:
            discovery.listen(self)

    def _living(self) -> list[Tensor]:
        return _alive(self._leaves.values())

    def _hooked(self) -> list[Tensor]:
        return _torch.with_accumulation_hooks(self._living())

    def census(self, caller: Caller) -> Census:
        assert self._device
        given = {id(t.untyped_storage()) for t in caller.inputs if _torch.is_ordinary(t)}
        leaves = self._living()
        inputs = {id(tensor): tensor for tensor in caller.inputs if id(tensor) not in self._leaves}
        return Census(
            self._device,
            leaves,
            caller.module if self._counts_all else None,
            list(inputs.values()),
            _alive(self._sources),
            [s for s in _alive(self._outputs) if id(s) not in given and _torch.has_tensors(s)],
            frozenset([key for key, frees in self._hook_frees.items() if frees]),
            self._counts_all,
            self.calls,
            self.residents.nbytes,
            reserves=self._memory is not None,
        )

    def occupancy(self, census: Census) -> Occupancy:
        if self._memory is None:
            gradient_uses = census.gradient_uses()
            return Occupancy(gradient_uses, coming=self._coming if self._counts_all else int)
        parts, stepping = census.outside(), census.stepping()
        need, level = sum(parts.values()), with_slack(parts)
        if census.supposing is None:
            highest = level + WASTE * max(self._memory - level, 0)
            level = min(
                (known for known in self._levels if need <= known <= highest), default=level
            )
            self._levels = [*{*self._levels, level}]
        parts["workspace"] += level - need
        sums = level, sum(stepping.values()), self.calls
        return Occupancy(
            census.gradient_uses(), *sums, self._coming, parts, stepping, census.output_bytes()
        )

    def _coming(self) -> int:
        return self.census(Caller(None, ())).coming() - self.residents.nbytes

    # Hooks of the user's may step an optimizer and free the gradient, or only look at it.

    def trusting_hooks(self, census: Census) -> Census | None:
        """For a call that fits only if they free. None if there are none that have yet to run."""
        discovery.search()
        hooked = {id(leaf) for leaf in census.leaves if _has_other_hooks(leaf)}
        untried = (hooked | replace(census).with_an_optimizer_each()) - self._hook_frees.keys()
        if not untried:
            return None
        return replace(census, hooks_that_free=census.hooks_that_free | untried)

    def watch_hooks(self, trusted: frozenset[int], on_broken_trust: Callable[[], object]) -> None:
        """In backward. It looks at the gradients when that ends."""
        keys = trusted.union(self._hook_frees, map(id, filter(_has_other_hooks, self._hooked())))
        watched = _alive(self._leaves[key] for key in keys & self._leaves.keys())

        def look() -> None:
            for leaf in watched:
                frees = self._hook_frees.get(id(leaf), True) and leaf.grad is None
                self._hook_frees[id(leaf)] = frees
            if not all(self._hook_frees.get(key, True) for key in trusted):
                on_broken_trust()

        if watched and _torch.backward_pass_id() >= 0:
            _torch.after_backward(look)


def with_slack(outside: Mapping[str, int]) -> int:
    need = sum(outside.values())
    return need + SLACK_BYTES + int(SLACK * need + GROWTH * outside["activations"])


def _alive(references: Iterable[weakref.ref[Thing]]) -> list[Thing]:
    return [thing for reference in references if (thing := reference()) is not None]


def _has_other_hooks(leaf: Tensor) -> bool:
    hooks = _torch.accumulation_hooks(leaf)
    return bool(hooks) and not all(isinstance(hook, UpdateHook) for hook in hooks.values())

"""One step of an optimizer, taken for a few parameters at a time by the optimizer's own code.

Each part runs on a *twin*: a new object of the optimizer's class that sees only some parameters.
The optimizer itself is never narrowed, so an interrupt can't leave it so.

Some optimizers count steps in a group or in an attribute. Every twin starts from the counts as they
were before the step, and what the twins made of them is written back once:

    group["step"]    before 7    first twin 7 -> 8    second twin 7 -> 8    after `commit` 8
"""

from __future__ import annotations

import numbers
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from memfit import _torch, _torch_optim

STEPPER = "_memfit_stepper"
"""The attribute of an optimizer that `optimize_step` has changed."""
IS_COPY = "_memfit_is_copy"
"""The attribute of a twin or a miniature, which is no optimizer of the user's."""
PER_PARAMETER = ("params", "param_names")
"""The entries of a group that are not settings."""
_NOT_COPIED = (STEPPER, "state", "param_groups", "step", "zero_grad")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return list({id(p): p for group in optimizer.param_groups for p in group["params"]}.values())


def is_torchs_own(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def attributes_of(optimizer: Optimizer) -> dict[str, Any]:
    """What a copy needs besides groups and state. It has no hooks, and no wrapper around `step`."""
    return {
        name: OrderedDict() if _torch_optim.is_hook_table(name) else value
        for name, value in vars(optimizer).items()
        # `step` may also be a count.
        if name not in _NOT_COPIED or (name == "step" and not callable(value))
    }


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in PER_PARAMETER}


class PartialStep:
    def __init__(self, optimizer: Optimizer) -> None:
        self.done: set[int] = set()
        """The ids of the parameters that have had their update."""
        self._kind, self._state = type(optimizer), optimizer.state
        self._groups, self._had_state = list(optimizer.param_groups), set(optimizer.state)
        self._attributes = _Shared(attributes_of(optimizer))
        self._settings = [_Shared(settings_of(group)) for group in self._groups]
        self._loose_state = _Shared(
            {k: v for k, v in self._state.items() if not torch.is_tensor(k)}
        )
        self._places: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for number, group in enumerate(self._groups):
            for position, parameter in enumerate(group["params"]):
                self._places[id(parameter)].append((number, position))
        # torch picks its kernels by all of a group, and a part of it must get the same ones.
        self._one_by_one = [
            is_torchs_own(optimizer)
            and group.get("foreach", False) is None
            and not group.get("fused")
            and not _torch.steps_all_at_once(group["params"])
            for group in self._groups
        ]

    def __contains__(self, parameter: Tensor) -> bool:
        return id(parameter) in self._places

    def update(self, parameters: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
        positions: defaultdict[int, list[int]] = defaultdict(list)
        for parameter in parameters:
            for number, position in self._places[id(parameter)]:
                positions[number].append(position)
        settings = {number: self._lend_settings(number) for number in positions}
        groups = [
            settings[number] | self._members(number, positions[number]) for number in settings
        ]
        attributes, loose = self._attributes.lend(), self._loose_state.lend()
        own = {p: self._state[p] for p in parameters if p in self._state}
        state: defaultdict[Any, Any] = defaultdict(dict, loose | own)

        twin = object.__new__(self._kind)
        vars(twin).update(attributes, state=state, param_groups=groups, **{IS_COPY: True})
        try:
            _torch_optim.step_without_hooks(self._kind)(twin, *args, **kwargs)
        finally:
            self._state.update({key: item for key, item in state.items() if torch.is_tensor(key)})
        self.done.update(map(id, parameters))

        del vars(twin)[IS_COPY], twin.state, twin.param_groups
        self._attributes.collect(attributes, vars(twin))
        self._loose_state.collect(loose, {k: v for k, v in state.items() if not torch.is_tensor(k)})
        for (number, lent), group in zip(settings.items(), groups, strict=True):
            self._settings[number].collect(lent, settings_of(group))

    def _lend_settings(self, number: int) -> dict[str, Any]:
        lent = self._settings[number].lend()
        return lent | {"foreach": False} if self._one_by_one[number] else lent

    def _members(self, number: int, positions: list[int]) -> dict[str, Any]:
        group = self._groups[number]
        return {key: [group[key][at] for at in positions] for key in PER_PARAMETER if key in group}

    def changed_setting(self, optimizer: Optimizer) -> str | None:
        """The name of one that someone else has changed since this step began."""
        if optimizer.state is not self._state:
            return "state"
        members = {id(p) for group in optimizer.param_groups for p in group["params"]}
        if members != self._places.keys() or len(optimizer.param_groups) != len(self._groups):
            return "param_groups"
        pairs = zip(self._settings, optimizer.param_groups, strict=True)
        return next((key for own, group in pairs for key in own.changed_in(group)), None)

    def commit(self, optimizer: Optimizer) -> None:
        self._attributes.commit(vars(optimizer))
        self._loose_state.commit(self._state)
        for own, group in zip(self._settings, self._groups, strict=True):
            own.commit(group)
        # A plain step makes new state in the parameters' order, and `state_dict` shows that.
        if len(self._state) != len(self._had_state):
            for parameter in parameters_of(optimizer):
                if parameter in self._state and parameter not in self._had_state:
                    self._state[parameter] = self._state.pop(parameter)


class _Shared:
    """Entries that belong to no single parameter."""

    def __init__(self, entries: dict[Any, Any]) -> None:
        self._originals, self._before = entries, {k: _copied(v) for k, v in entries.items()}
        self._scalars = [key for key, value in entries.items() if _is_scalar_tensor(value)]
        self._assigned: dict[Any, Any] = {}
        self._written: dict[Any, Tensor] = {}

    def lend(self) -> dict[Any, Any]:
        return self._originals | {key: self._before[key].clone() for key in self._scalars}

    def collect(self, lent: dict[Any, Any], returned: dict[Any, Any]) -> None:
        for key, value in returned.items():
            if key not in lent or value is not lent[key]:
                self._assigned[key] = value
            elif key in self._scalars and _torch.version_of(value):
                self._written[key] = value

    def commit(self, entries: MutableMapping[Any, Any]) -> None:
        for key, value in self._written.items():
            self._originals[key].detach().copy_(value)
        entries.update(self._assigned)

    def changed_in(self, entries: Mapping[Any, Any]) -> list[Any]:
        return [key for key, old in self._before.items() if not _is_same(old, entries.get(key))]


def _is_scalar_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def _copied(value: Any) -> Any:
    if _is_scalar_tensor(value):
        return value.detach().clone()
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value


def _is_same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) in (list, tuple) and type(new) in (list, tuple):
        # A list of lists is no setting, but a cache that the updates themselves fill.
        is_cache = any(isinstance(item, list) for item in old)
        return is_cache or (len(old) == len(new) and all(map(_is_same, old, new)))
    is_comparable = _is_scalar_tensor(old) or isinstance(old, numbers.Number | str)
    return is_comparable and bool(old == new)

"""One step of an optimizer, taken for a few parameters at a time by the optimizer's own code.

Each part runs on a *twin*: a new object of the optimizer's class that sees only some parameters.
The optimizer itself is never narrowed, so an interrupt can't leave it so. Unless it is known to
ignore where a parameter stands, the twin has `Placeholders` in the places of the others.

Some optimizers count steps in a group or in an attribute. Every twin starts from the counts as they
were before the step, and what the twins made of them is written back once:

    group["step"]    before 7    first twin 7 -> 8    second twin 7 -> 8    after `commit` 8
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Mapping, MutableMapping, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from memfit import _torch
from memfit._torch import optim_hooks
from memfit.device import HOST
from memfit.errors import MemfitError
from memfit.optimizers import known
from memfit.optimizers.placeholders import Placeholders, StateWithPlaceholders
from memfit.utils.text import first_line

Place = tuple[int, int]
"""The index of a group, and a position in it."""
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
        name: OrderedDict() if optim_hooks.is_hook_table(name) else value
        for name, value in vars(optimizer).items()
        # `step` may also be a count.
        if name not in _NOT_COPIED or (name == "step" and not callable(value))
    }


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in PER_PARAMETER}


class PartialStep:
    def __init__(self, optimizer: Optimizer, placeholders: Placeholders) -> None:
        self.done: set[int] = set()
        """The ids of the parameters that have had their update."""
        self._kind, self._state = type(optimizer), optimizer.state
        self._groups, self._had_state = list(optimizer.param_groups), set(optimizer.state)
        self._attributes = _Shared(attributes_of(optimizer))
        self._settings = [_Shared(settings_of(group)) for group in self._groups]
        self._loose_state = _Shared(
            {k: v for k, v in self._state.items() if not torch.is_tensor(k)}
        )
        self._places: defaultdict[int, list[Place]] = defaultdict(list)
        for number, group in enumerate(self._groups):
            for position, parameter in enumerate(group["params"]):
                self._places[id(parameter)].append((number, position))
        is_listed = known.is_per_parameter(optimizer)
        self._one_by_one = [is_listed and _is_mixed(group) for group in self._groups]
        self._placeholders = placeholders
        self._stand_ins: list[list[Tensor]] | None = None
        """For each group, a placeholder for each parameter. None if places do not matter."""
        if not known.ignores_places(optimizer):
            if placeholders.have_gradients is None and not is_listed:
                self._try_placeholders()
            self._stand_ins = self._all_placeholders()

    def _all_placeholders(self) -> list[list[Tensor]]:
        return [list(map(self._placeholders.of, group["params"])) for group in self._groups]

    def _try_placeholders(self) -> None:
        """Most optimizers skip a parameter that has no gradient, but some count on one.

        A twin with nothing but placeholders tells which, and it can't change a weight.
        """
        errors = []
        for have_gradients in False, True:
            self._placeholders.start_over(have_gradients)
            self._stand_ins = self._all_placeholders()
            groups = [self._lend_settings(n) | self._members(n, []) for n in self._numbers()]
            state = self._new_state(self._loose_state.lend())
            twin = self._twin(self._attributes.lend(), state, groups)
            try:
                optim_hooks.step_without_hooks(self._kind)(twin)
                return
            except Exception as error:
                errors.append(error)
        self._placeholders.start_over(None)
        raise MemfitError(
            f"{self._kind.__name__} can't take a step in parts ({type(errors[0]).__name__}: "
            f"{first_line(errors[0])}). With per_parameter=True it must be ready to step, and skip "
            "a parameter that has no gradient. No weight has changed."
        ) from errors[0]

    def _numbers(self) -> range:
        return range(len(self._groups))

    def __contains__(self, parameter: Tensor) -> bool:
        return id(parameter) in self._places

    def update(self, parameters: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
        positions: defaultdict[int, list[int]] = defaultdict(list)
        for parameter in parameters:
            for number, position in self._places[id(parameter)]:
                positions[number].append(position)
        numbers = sorted(positions) if self._stand_ins is None else self._numbers()
        settings = {number: self._lend_settings(number) for number in numbers}
        groups = [settings[n] | self._members(n, positions.get(n, [])) for n in numbers]
        attributes, loose = self._attributes.lend(), self._loose_state.lend()
        state = self._new_state(loose | {p: self._state[p] for p in parameters if p in self._state})

        twin = self._twin(attributes, state, groups)
        try:
            optim_hooks.step_without_hooks(self._kind)(twin, *args, **kwargs)
        finally:
            self._state.update({p: state[p] for p in parameters if p in state})
        self.done.update(map(id, parameters))

        del vars(twin)[IS_COPY], twin.state, twin.param_groups
        last = max(place for parameter in parameters for place in self._places[id(parameter)])
        self._attributes.collect(attributes, vars(twin), last)
        loose_now = {key: item for key, item in state.items() if not torch.is_tensor(key)}
        self._loose_state.collect(loose, loose_now, last)
        for (number, lent), group in zip(settings.items(), groups, strict=True):
            if number in positions:
                self._settings[number].collect(lent, settings_of(group), last)

    def _twin(self, attributes: dict[str, Any], state: Any, groups: list[Any]) -> Optimizer:
        twin = object.__new__(self._kind)
        vars(twin).update(attributes, state=state, param_groups=groups, **{IS_COPY: True})
        return twin

    def _new_state(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        state = StateWithPlaceholders(self._placeholders, self._state)
        state.update(entries)
        return state

    def _lend_settings(self, number: int) -> dict[str, Any]:
        lent = self._settings[number].lend()
        return lent | {"foreach": False} if self._one_by_one[number] else lent

    def _members(self, number: int, positions: list[int]) -> dict[str, Any]:
        group = self._groups[number]
        keys = [key for key in PER_PARAMETER if key in group]
        if self._stand_ins is None:
            return {key: [group[key][at] for at in positions] for key in keys}
        parameters = list(self._stand_ins[number])
        for at in positions:
            parameters[at] = group["params"][at]
        return {key: group[key] for key in keys} | {"params": parameters}

    def changed_setting(self, optimizer: Optimizer) -> str | None:
        """The name of one that someone else has changed since this step began."""
        if optimizer.state is not self._state:
            return "state"
        members = {id(p) for group in optimizer.param_groups for p in group["params"]}
        if members != self._places.keys() or len(optimizer.param_groups) != len(self._groups):
            return "param_groups"
        pairs = zip(self._settings, optimizer.param_groups, strict=True)
        changed = [key for own, group in pairs for key in own.changed_in(group)]
        changed += self._loose_state.changed_in(self._state)
        changed += [
            name
            for name in self._attributes.changed_in(vars(optimizer))
            # Schedulers keep private notes there, and the updates themselves may fill a list.
            if not name.startswith("_") and not isinstance(vars(optimizer).get(name), list)
        ]
        return next(iter(changed), None)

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


def _is_mixed(group: Mapping[str, Any]) -> bool:
    """Whether a part of it would get `foreach` kernels by default, though the whole does not."""
    if group.get("foreach", False) is not None or group.get("fused"):
        return False
    parameters = group["params"]
    return not _torch.steps_all_at_once(parameters) and any(
        parameter.device != HOST for parameter in parameters
    )


class _Shared:
    """Entries that belong to no single parameter."""

    def __init__(self, entries: dict[Any, Any]) -> None:
        self._originals, self._before = entries, {k: _copied(v) for k, v in entries.items()}
        self._scalars = [key for key, value in entries.items() if _is_scalar_tensor(value)]
        self._assigned: dict[Any, Any] = {}
        self._assigned_at: dict[Any, Place] = {}
        self._written: dict[Any, Tensor] = {}

    def lend(self) -> dict[Any, Any]:
        return self._originals | {key: self._before[key].clone() for key in self._scalars}

    def collect(self, lent: dict[Any, Any], returned: dict[Any, Any], place: Place) -> None:
        """In a whole step the last parameter has the last word. Backward has another order."""
        for key, value in returned.items():
            if key not in lent or value is not lent[key]:
                if place >= self._assigned_at.get(key, place):
                    self._assigned[key], self._assigned_at[key] = value, place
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
    is_comparable = _is_scalar_tensor(old) or isinstance(old, Number | str)
    return is_comparable and bool(old == new)

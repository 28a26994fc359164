"""A copy of a model for tracing. Export swaps weights out, and others may be using them."""

from __future__ import annotations

import copy
import functools
import types
from typing import Any

from torch import nn

from memfit._torch import nn_modules
from memfit.python_state.attributes import CELL, entries_of
from memfit.python_state.snapshot import Snapshot

Copies = dict[int, Any]
"""By the address of the original, as in `copy.deepcopy`."""


def replica_of(model: nn.Module) -> nn.Module:
    """It shares all tensors with the model, and whatever only the model's hooks refer to."""
    shared: Copies = dict(Snapshot(model).tensors)
    for module in model.modules():
        for hooks in nn_modules.hooks_of(module):
            shared |= {id(hook): hook for hook in hooks.values()}
    shared |= {id(each): each for each in (*model.parameters(), *model.buffers())}
    try:
        replica = copy.deepcopy(model, copies := dict(shared))
    except Exception:  # it holds a lock, a file or the like
        replica = _shallow_copy(model, copies := dict(shared))
    for module in replica.modules():
        for hooks in nn_modules.hooks_of(module):
            for key, hook in hooks.items():
                hooks[key] = _rebound(hook, copies)
        for name, value in vars(module).items():
            if callable(value):
                vars(module)[name] = _rebound(value, copies)
    return replica


def _shallow_copy(module: nn.Module, copies: Copies) -> nn.Module:
    if id(module) in copies:
        return copies[id(module)]  # type: ignore[no-any-return]
    replica = copies[id(module)] = object.__new__(type(module))
    for name, value in vars(module).items():
        if isinstance(value, dict | set | list):
            value = copies.setdefault(id(value), copy.copy(value))
        vars(replica)[name] = value
    for name, child in nn_modules.submodules_of(module).items():
        if child is not None:
            nn_modules.submodules_of(replica)[name] = _shallow_copy(child, copies)
    return replica


def _rebound(thing: Any, copies: Copies, within: tuple[int, ...] = ()) -> Any:
    """A function that refers to parts of the model must refer to their copies.

    Else a hook would fill `self.features` of the model, while `forward` reads that of the copy.
    """
    if id(thing) in within:  # a recursive function
        return thing
    rebound = functools.partial(_rebound, copies=copies, within=(*within, id(thing)))
    if isinstance(thing, types.MethodType):
        return types.MethodType(
            rebound(thing.__func__), copies.get(id(thing.__self__), thing.__self__)
        )
    if type(thing) is functools.partial:
        keywords = {name: rebound(value) for name, value in thing.keywords.items()}
        bound = functools.partial(rebound(thing.func), *map(rebound, thing.args), **keywords)
        vars(bound).update(vars(thing))
        return bound
    if not isinstance(thing, types.FunctionType):
        return copies.get(id(thing), thing)

    cells = list(thing.__closure__ or ())
    for place, cell in enumerate(cells):
        value = entries_of(cell).get(CELL)
        if _differs(new := rebound(value), value):
            cells[place] = types.CellType(new)
    defaults = thing.__defaults__ and tuple(map(rebound, thing.__defaults__))
    pairs = zip(
        (*cells, *(defaults or ())),
        (*(thing.__closure__ or ()), *(thing.__defaults__ or ())),
        strict=True,
    )
    if not any(_differs(*pair) for pair in pairs):
        return thing
    function = types.FunctionType(thing.__code__, thing.__globals__, None, defaults, tuple(cells))
    function.__kwdefaults__ = thing.__kwdefaults__
    vars(function).update(vars(thing))
    return function


def _differs(new: Any, old: Any) -> bool:
    if isinstance(old, types.MethodType):
        return bool(new != old)
    return new is not old

"""Wrappers that live in a module's `__dict__`, and must behave as if they were its methods.

A method is bound each time it is looked up, which gives three things for free. A wrapper in the
instance has to arrange them:

- The module dies with its last reference. So the wrapper's reference is weak.
- `forward = module.forward` works on when `module` is gone. So the wrapper holds the module's
  `__dict__`, and leaves that as the module dies, which breaks the cycle.
- A copy runs itself. `deepcopy` and `pickle` copy the wrappers, and `CopyHook` sees to `copy.copy`.
"""

from __future__ import annotations

import copy
import functools
import sys
import weakref
from abc import ABC, abstractmethod
from typing import Any, Self

from torch import nn

from memfit._torch.dynamo import skipped

REDUCE = "__reduce_ex__"


class Owner:
    """Call it for the object that a wrapper is bound to."""

    def __init__(self, owner: Any) -> None:
        self._kind, self._strong = type(owner), owner
        # Only a module without a finalizer can be let go of and made again with no one the wiser.
        if isinstance(owner, nn.Module) and not hasattr(owner, "__del__"):
            self._strong, self._state = None, vars(owner)
            self._weak = weakref.ref(owner, functools.partial(_remove_wrappers, self._state))

    @skipped
    def __call__(self) -> Any:
        if self._strong is None and (owner := self._weak()) is not None:
            return owner
        if self._strong is None:
            self._strong = object.__new__(self._kind)
            self._strong.__dict__ = self._state
        return self._strong

    def is_(self, candidate: object) -> bool:
        """Unlike a call, this does not bring a dead module back."""
        return (self._weak() if self._strong is None else self._strong) is candidate


class Bound(ABC):
    __slots__ = ()

    @property
    @abstractmethod
    def owner(self) -> Owner | None: ...

    @abstractmethod
    def bound_to(self, twin: nn.Module) -> Self:
        """The same wrapper for a shallow copy of its owner."""


class Transient(Bound):
    """A wrapper that pickles and deep copies leave out, since it is made again as they load."""

    __slots__ = ()


def _remove_wrappers(state: dict[str, Any], _: object) -> None:
    for name, item in list(state.items()):
        if isinstance(item, Bound) and item.owner and item.owner.is_(None):
            del state[name]


def rebind(twin: nn.Module, original: nn.Module) -> nn.Module:
    """Make the wrappers that a shallow copy has got from the original its own."""
    for name, item in list(vars(twin).items()):
        if isinstance(item, Bound) and item.owner and item.owner.is_(original):
            vars(twin)[name] = item.bound_to(twin)
    return twin


class CopyHook(Bound):
    """A module's `__reduce_ex__`: of all that `copy.copy` asks for, only that can be its own."""

    def __init__(self, module: nn.Module) -> None:
        self._owner = Owner(module)

    @staticmethod
    def install(module: object) -> None:
        if isinstance(module, nn.Module):
            vars(module)[REDUCE] = CopyHook(module)

    @property
    def owner(self) -> Owner:
        return self._owner

    def bound_to(self, twin: nn.Module) -> Self:
        return type(self)(twin)

    def __call__(self, protocol: int) -> Any:
        module = self._owner()
        recipe = getattr(type(module), REDUCE)(module, protocol)
        if sys._getframe(1).f_code is copy.copy.__code__:
            twin = rebind(copy.copy(_Recipe(recipe)), module)  # type: ignore[arg-type]
            return (lambda: twin), ()
        if len(recipe) > 2 and isinstance(state := recipe[2], dict):
            # The wrappers install a new hook as they are restored.
            kept = {k: v for k, v in state.items() if k != REDUCE and not isinstance(v, Transient)}
            return *recipe[:2], kept, *recipe[3:]
        return recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return CopyHook, (self._owner(),)


class _Recipe:
    """Has `copy.copy` make what it would have made without the hook."""

    def __init__(self, recipe: Any) -> None:
        self._recipe = recipe

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._recipe

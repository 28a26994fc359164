"""Reading, comparing and refilling the things in which Python code keeps its state."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import operator
import random
import types
from collections import OrderedDict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from memfit._torch import nn_modules
from memfit.python_state.attributes import ABSENT
from memfit.python_state.fingerprint import is_plain

GENERATORS = random.Random, np.random.RandomState, np.random.Generator
OPAQUE = *GENERATORS, itertools.count, bytearray, np.ndarray
"""They change, and hold no other objects."""


def slots_of(thing: object) -> dict[str, Any]:
    if not hasattr(type(thing), "__slots__"):
        return {}
    members = (item for base in type(thing).__mro__ for item in vars(base).items())
    names = [name for name, each in members if isinstance(each, types.MemberDescriptorType)]
    return {name: getattr(thing, name, ABSENT) for name in names}


def contents(container: Any) -> Any:
    """A shallow copy."""
    if type(container) is dict or isinstance(container, np.ndarray | set | bytearray):
        return container.copy()
    if isinstance(container, dict):  # a subclass may compute its items
        return dict(container) if type(container) is OrderedDict else dict(dict.items(container))
    if isinstance(container, Mapping) or nn_modules.is_scripted_table(container):
        return dict(container.items())
    if isinstance(container, list | tuple | deque):
        return list(container)
    if isinstance(container, GENERATORS):
        return _state_of_generator(container)
    if isinstance(container, itertools.count):
        return repr(container)
    if isinstance(container, contextvars.ContextVar):
        try:
            return {"value": container.get()}
        except LookupError:
            return {}
    return slots_of(container)


def _state_of_generator(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state()
    return None if isinstance(generator, random.SystemRandom) else generator.getstate()


def is_same(one: Any, other: Any) -> bool:
    """For two results of `contents`, or two values. Sizes that are symbols are not compared."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray):
        return bool(one.shape == other.shape and one.tobytes() == other.tobytes())
    if isinstance(one, dict):
        return is_same(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    if isinstance(one, float):  # 0.0 == -0.0, and NaN differs from itself
        return repr(one) == repr(other)
    return (is_plain(one) or isinstance(one, set | frozenset | bytearray)) and bool(one == other)


def refill(container: Any, content: Any) -> None:
    if isinstance(container, dict):
        # With the same keys it is never empty in between, in case an interrupt strikes.
        if len(container) != len(content) or not all(map(operator.is_, container, content)):
            container.clear()
        container.update(content)
    elif nn_modules.is_scripted_table(container):  # whose names are fixed
        for name, item in content.items():
            container[name] = item
    elif isinstance(container, np.ndarray):
        container[...] = content
    elif isinstance(container, list | deque | bytearray):
        container.clear()
        container.extend(content)
    elif isinstance(container, Mapping | set):
        container.clear()  # type: ignore[union-attr]
        container.update(content)  # type: ignore[union-attr]
    elif isinstance(container, np.random.Generator):
        container.bit_generator.state = content
    elif isinstance(container, np.random.RandomState):
        container.set_state(content)
    elif isinstance(container, random.Random):
        container.setstate(content)
    # A count can't be set back, and a trace runs in a copy of the caller's context.
    elif not isinstance(container, itertools.count | contextvars.ContextVar):
        for name, value in content.items():
            with contextlib.suppress(AttributeError):
                delattr(container, name) if value is ABSENT else setattr(container, name, value)

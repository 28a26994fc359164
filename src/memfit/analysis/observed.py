"""What backward passes have shown of the nodes that can't be measured alone.

A custom `Function`'s backward may have effects, so it must not run on scratch. Its memory is first
guessed, as a range. The first real pass measures it, and all later analyses go by that:

    guessed    from nothing at all, to its gradients and two temporaries
    observed   10 MiB for tensors of 1 MiB in all
    then       10 MiB at that size; at twice the size, from 20 to 40
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import NamedTuple

REMEMBERED = 64
"""Sizes for each kind of node."""
_rises: weakref.WeakKeyDictionary[type, dict[Hashable, dict[int, int]]] = (
    weakref.WeakKeyDictionary()
)


class Guess(NamedTuple):
    """A node whose memory has been estimated."""

    position: int
    """In the engine's order."""
    kind: weakref.ref[type]
    details: Hashable
    """All but its sizes that tells it from others of its class."""
    size: int
    """The bytes of the tensors that it is known to touch."""
    rise: int
    """The most that it is taken to allocate."""


def known_rise(kind: type, details: Hashable, size: int, reach: int, at_most: bool) -> int | None:
    if not (rises := _rises.get(kind, {}).get(details)):
        return None
    nearest = min(rises, key=lambda known: abs(known - size))
    growth = size / nearest
    if max(growth, 1 / growth) > reach:
        return None
    factors = growth, growth**2  # attention's memory grows as the square
    return round(rises[nearest] * (max(factors) if at_most else min(factors)))


def note_rise(guess: Guess, rise: int) -> bool:
    """Returns whether this is the first that is known of such a node."""
    if (kind := guess.kind()) is None:
        return False
    rises = _rises.setdefault(kind, {}).setdefault(guess.details, {})
    is_first = not rises
    rises[guess.size] = max(rise, rises.get(guess.size, 0))
    if len(rises) > REMEMBERED:
        del rises[next(iter(rises))]
    return is_first

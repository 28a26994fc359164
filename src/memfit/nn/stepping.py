"""Choosing the steps for a sequence of blocks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from torch import nn

from memfit.nn.layers import AdditiveCoupling, Coupling, SpaceToChannel
from memfit.nn.steps import Block, Branch, Halve, Join, Shuffle, Step

LONG = 4
"""Fixed point can't pass through another block, so both ends of a run of couplings are then kept.

That pays from so many couplings on.
"""
Named = tuple[str, nn.Module]


def steps_for(blocks: Sequence[Named], exact: bool, keep_every: int | None) -> Iterator[Step]:
    runs = _runs(blocks)
    places = itertools.count()
    for dim, run in runs:
        couplings = sum(isinstance(block, Coupling) for _, block in run)
        is_additive = all(isinstance(b, AdditiveCoupling | SpaceToChannel) for _, b in run)
        is_exact = exact and is_additive and (couplings >= LONG or run is runs[-1][1])
        if dim is not None:
            # A second backward pass comes here by way of blocks that may be inexact.
            yield Halve(run[0][0], keeps=is_exact, dim=dim)
        for name, block in run:
            keeps = bool(keep_every) and next(places) % (keep_every or 1) == 0
            if dim is None:
                yield Block(name, block, keeps=keeps)
            elif isinstance(block, Coupling):
                for target, which in enumerate("fg"):
                    given = f"Branch {which} of {name}", getattr(block, which), is_exact, keeps
                    yield Branch(*given, type(block), target)
            else:
                yield Shuffle(name, block, is_exact, keeps)
        if dim is not None:
            yield Join(run[-1][0], keeps=is_exact, dim=dim)


def _runs(blocks: Sequence[Named]) -> list[tuple[int | None, list[Named]]]:
    """Couplings of one kind along one dimension, with the shuffles between them; or one block."""
    runs: list[tuple[int | None, list[Named]]] = []
    for name, block in blocks:
        dim, run = runs[-1] if runs else (None, [])
        if isinstance(block, Coupling) and _is_unchanged(block, Coupling):
            is_alike = dim is not None and getattr(run[0][1], "terms", None) is block.terms
            if dim != block.dim or not is_alike:
                runs.append((block.dim, []))
        elif not (
            dim == 1 and isinstance(block, SpaceToChannel) and _is_unchanged(block, SpaceToChannel)
        ):
            runs.append((None, []))
        runs[-1][1].append((name, block))
    return runs


def _is_unchanged(block: nn.Module, base: type) -> bool:
    methods = "forward", "forward_with_log_det", "inverse"
    return all(getattr(type(block), name) is getattr(base, name) for name in methods)

"""Turning a sequence of blocks into invertible steps.

Neighbouring couplings form a *run*, within which the two halves stay apart. That spares a split and
a `cat` for each, and lets the halves stay in fixed point:

    blocks   AdditiveCoupling(f, g), SpaceToChannel(), AdditiveCoupling(h, k), MyBlock()
    steps    Split, Branch f, Branch g, Shuffle, Branch h, Branch k, Concat, Block
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from torch import nn

from memfit.nn.layers import AdditiveCoupling, Coupling, SpaceToChannel
from memfit.nn.steps import Block, Branch, Concat, InvertibleStep, Shuffle, Split

SHORTEST_EXACT_RUN = 4
"""The fewest couplings for which a run is exact, if another block follows it.

Fixed point can't pass through that block, so both ends of the run must be saved.
"""
Named = tuple[str, nn.Module]


def steps_for(
    blocks: Sequence[Named], exact: bool, keep_every: int | None
) -> Iterator[InvertibleStep]:
    runs = _runs(blocks)
    indices = itertools.count()
    for dim, run in runs:
        couplings = sum(isinstance(block, Coupling) for _, block in run)
        is_additive = all(isinstance(b, AdditiveCoupling | SpaceToChannel) for _, b in run)
        is_exact = exact and is_additive and (couplings >= SHORTEST_EXACT_RUN or run is runs[-1][1])
        if dim is not None:
            # A second backward pass comes here by way of blocks that may be inexact.
            yield Split(run[0][0], keeps_input=is_exact, dim=dim)
        for name, block in run:
            keeps = bool(keep_every) and next(indices) % (keep_every or 1) == 0
            if dim is None:
                yield Block(name, block, keeps_input=keeps)
            elif isinstance(block, Coupling):
                for target, which in enumerate("fg"):
                    given = f"Branch {which} of {name}", getattr(block, which), is_exact, keeps
                    yield Branch(*given, type(block), target)
            else:
                yield Shuffle(name, block, is_exact, keeps)
        if dim is not None:
            yield Concat(run[-1][0], keeps_input=is_exact, dim=dim)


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
    """A subclass that overrides one of these has to be called, like any other block."""
    methods = "forward", "forward_with_log_det", "inverse"
    return all(getattr(type(block), name) is getattr(base, name) for name in methods)

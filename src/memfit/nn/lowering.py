"""Turning a sequence of blocks into invertible steps.

Neighbouring couplings form a *run*, within which the two halves stay apart. That spares a split and
a `cat` for each, and lets the halves stay in fixed point:

    blocks   AdditiveCoupling(f, g), SpaceToChannel(), AdditiveCoupling(h, k), MyBlock()
    steps    Split, Branch f, Branch g, Shuffle, Branch h, Branch k, Concat, Block

The `Walk` adds `Split` and `Concat` as it enters and leaves a run.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from memfit.nn import hooks
from memfit.nn.branches import Keywords, keywords_for
from memfit.nn.layers import AdditiveCoupling, Coupling, SpaceToChannel
from memfit.nn.steps import Block, Branch, InvertibleStep, Shuffle

SHORTEST_EXACT_RUN = 4
"""The fewest couplings for which a run is exact, if another block follows it.

Fixed point can't pass through that block, so both ends of the run must be saved.
"""
_REPLACED_METHODS = (
    "forward",
    "forward_with_log_det",
    "inverse",
    "change",
    "undo",
    "_through",
    "_halves",
    "_branch",
)
"""What steps do in a block's place."""
Named = tuple[str, nn.Module]


class Run(NamedTuple):
    start: int
    """The index of its first block, which tells it from its neighbours."""
    dim: int
    is_exact: bool


class Lowered(NamedTuple):
    """One block. A nested sequence has the `inner` blocks in place of steps."""

    name: str
    module: nn.Module
    run: Run | None = None
    steps: Sequence[InvertibleStep] = ()
    inner: Sequence[Lowered] = ()

    def keywords(self, kwargs: Keywords) -> Keywords:
        """Those that it takes."""
        if self.inner:
            return {key: kwargs[key] for block in self.inner for key in block.keywords(kwargs)}
        takers = keyword_takers(self.module)
        return {key: kwargs[key] for taker in takers for key in keywords_for(taker, kwargs)}


def keyword_takers(block: Any) -> tuple[Any, ...]:
    return (block.f, block.g) if type(block).forward is Coupling.forward else (block,)


def lower(blocks: Sequence[Named], exact: bool, keep_every: int | None) -> Iterator[Lowered]:
    groups = _groups(blocks)
    index = 0
    for dim, group in groups:
        run = None
        if dim is not None:
            couplings = sum(isinstance(block, Coupling) for _, block in group)
            is_additive = all(isinstance(b, AdditiveCoupling | SpaceToChannel) for _, b in group)
            is_worth_it = couplings >= SHORTEST_EXACT_RUN or group is groups[-1][1]
            run = Run(index, dim, exact and is_additive and is_worth_it)
        for name, block in group:
            keeps_input = keep_every is not None and index % keep_every == 0
            yield Lowered(name, block, run, _steps_of(name, block, run, keeps_input))
            index += 1


def _steps_of(name: str, block: nn.Module, run: Run | None, keeps: bool) -> list[InvertibleStep]:
    if run is None:
        return [Block(name, block, keeps_input=keeps, skips_hooks=hooks.run_apart(block))]
    if not isinstance(block, Coupling):
        return [Shuffle(name, block, run.is_exact, keeps)]
    return [
        Branch(
            f"Branch {which} of {name}",
            getattr(block, which),
            run.is_exact,
            keeps,
            type(block),
            target,
        )
        for target, which in enumerate("fg")
    ]


def _groups(blocks: Sequence[Named]) -> list[tuple[int | None, list[Named]]]:
    """Couplings of one kind along one dimension, with the shuffles between them; or one block."""
    groups: list[tuple[int | None, list[Named]]] = []
    for name, block in blocks:
        dim, group = groups[-1] if groups else (None, [])
        if isinstance(block, Coupling) and _is_unchanged(block, Coupling):
            is_alike = dim is not None and getattr(group[0][1], "terms", None) is block.terms
            if dim != block.dim or not is_alike:
                groups.append((block.dim, []))
        elif not (
            dim == 1 and isinstance(block, SpaceToChannel) and _is_unchanged(block, SpaceToChannel)
        ):
            groups.append((None, []))
        groups[-1][1].append((name, block))
    return groups


def _is_unchanged(block: nn.Module, base: type) -> bool:
    """One whose class or instance overrides a method has to be called, like any other block."""
    kind, own = type(block), vars(block)
    return hooks.may_skip_call(block) and all(
        name not in own and getattr(kind, name, None) is getattr(base, name, None)
        for name in _REPLACED_METHODS
    )

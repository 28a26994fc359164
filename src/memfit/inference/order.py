"""Running branches in the order that keeps the peak low.

In `small(x) + large(x)` the result of `small` waits while `large` reaches its peak, so the other
order is better. The search is greedy: it permutes the branches of the joins around the peak, keeps
the first order that lowers it, and starts again.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from memfit.inference.lifetimes import Array
from memfit.inference.program import ProgramOp

TRIES = 400
"""The most orders that are simulated."""


def reordered(
    ops: list[ProgramOp],
    kept: Collection[int],
    fixed: Callable[[ProgramOp], bool],
    levels: Callable[[list[ProgramOp]], tuple[Array, list[ProgramOp]]],
) -> list[ProgramOp]:
    """`levels` gives the bytes at each op that would run, and those ops. `fixed` ones stay."""
    readers = Counter([*kept, *(value for op in ops for value in set(op.reads))])
    makers = {value: op for op in ops for value in op.results}

    def branch(value: int) -> Iterator[ProgramOp]:
        """The ops that work for this value's one reader alone."""
        pending = [value]
        while pending:
            op = makers.get(value := pending.pop())
            if op and not fixed(op) and sum(readers[each] for each in op.results) == 1:
                yield op
                pending += set(op.reads)

    joins = {}
    for op in ops:
        branches = [each for value in dict.fromkeys(op.reads) if (each := set(branch(value)))]
        if len(branches) > 1:
            joins[op] = branches

    tries, (best, running) = TRIES, levels(ops)
    while tries > 0 and joins:
        highest = running[int(best.argmax())].origin
        others = (o for join, each in joins.items() for o in _orders(ops, join, each, highest))
        for other in itertools.islice(others, tries):
            tries -= 1
            found, its = levels(other)
            if _heights(found) < _heights(best):
                ops, best, running = other, found, its
                break
        else:
            break
    return ops


def _heights(levels: Array) -> tuple[float, int]:
    """Of several equal peaks, one less is progress."""
    return float(levels.max()), int(np.sum(levels == levels.max()))


def _orders(
    ops: Sequence[ProgramOp], join: ProgramOp, branches: list[set[ProgramOp]], highest: int
) -> Iterator[list[ProgramOp]]:
    """With the branches just before their join, if the peak lies among them."""
    moved = set().union(*branches)
    first, end = next(i for i, op in enumerate(ops) if op in moved), ops.index(join)
    if all(op.origin != highest for op in ops[first:end]):
        return
    rest = [op for op in ops[:end] if op not in moved]
    sequences = [[op for op in ops[first:end] if op in branch] for branch in branches]
    for order in itertools.islice(itertools.permutations(sequences), 24):
        yield [*rest, *itertools.chain(*order), *ops[end:]]

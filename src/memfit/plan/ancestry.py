"""Which values must stay at hand so that others can still be rebuilt.

With `retain_graph=True` another backward pass may follow, so these can't be freed at their last
use. If backward needs `c = g(f(a))`, and `f` and `g` can be replayed but `a` can't, `a` must stay.
"""

from __future__ import annotations

from collections.abc import Collection

from memfit.plan.problem import Problem


def irreplaceable(
    problem: Problem, needs: Collection[int], whole: Collection[int], coded: Collection[int]
) -> frozenset[int]:
    """The values at hand that `needs` can't do without and that nothing could bring back."""
    if not needs:
        return frozenset()
    inputs_of = {value: op.inputs for op in problem.ops for value in op.outputs}
    exact = {v for v in coded if (code := problem.values[v].code) and code.exact}
    full = exact.union(whole)
    rebuildable = full - inputs_of.keys()
    for op in problem.ops:
        if rebuildable.issuperset(op.inputs):
            rebuildable.update(op.outputs)

    found, seen, pending = set(), set(needs), list(needs)
    while pending:
        value = pending.pop()
        if value not in inputs_of or value not in rebuildable:
            if value in full or value in coded:
                found.add(value)
            if value in full:
                continue
        ancestors = set(inputs_of.get(value, ())) - seen
        seen |= ancestors
        pending += ancestors
    return frozenset(found)

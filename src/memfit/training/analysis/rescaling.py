"""Estimates for a call that has reused the plan of other sizes, scaled from those measurements.

Only `report` needs this. A call with 480 rows under the plan for 512 has the true size for each
value, and about 480/512 of the measured workspaces and activation gradients.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from memfit.layout import Layout
from memfit.plan import Problem, Value
from memfit.training.analysis.accounting import Accounting
from memfit.training.analysis.analysis import Analysis
from memfit.training.runtime.frame import CallFrame


class Sizes(NamedTuple):
    """Of each value and each saved tensor of one call, by its index."""

    values: tuple[int, ...]
    """Raw bytes."""
    saves: tuple[Layout, ...]

    @staticmethod
    def of(frame: CallFrame) -> Sizes:
        if frame.fast_call:
            return Sizes(*frame.fast_call.sizes())
        values = tuple([value.nbytes for value in frame.tape.values])
        return Sizes(values, tuple([saved.layout for saved in frame.saves]))


def rescaled(measured: Analysis, sizes: Sizes) -> Analysis:
    analysis, device = copy.copy(measured), measured.device
    counted = Accounting(device, True)
    sizes = sizes._replace(values=tuple(counted(nbytes, device) for nbytes in sizes.values))
    analysis.problem, analysis.plain = (
        _problem(p, sizes) for p in (measured.problem, measured.plain)
    )
    analysis.survivors = {value: sizes.values[value] for value in measured.survivors}
    analysis.saved = [saved._replace(layout=sizes.saves[saved.save]) for saved in measured.saved]
    return analysis


def _problem(problem: Problem, sizes: Sizes) -> Problem:
    """Values get their true sizes. Gradients and workspaces shrink as those do on average."""
    values = tuple(map(_value, problem.values, sizes.values))
    ratio = (1 + sum(v.nbytes for v in values)) / (1 + sum(v.nbytes for v in problem.values))

    def scaled(nbytes: int, fixed: int = 0) -> int:
        return min(fixed, nbytes) + int(ratio * max(nbytes - fixed, 0))

    ops = tuple(
        replace(
            op, workspace=scaled(op.workspace), before=scaled(op.before), after=scaled(op.after)
        )
        for op in problem.ops
    )
    # What is never freed again is the gradients of weights, which have one size.
    lows = [node.waiting or node.approach for node in problem.nodes]
    lasting = reversed([*accumulate(reversed(lows), min)])
    nodes = tuple(
        replace(
            node,
            approach=scaled(node.approach, fixed),
            waiting=scaled(node.waiting, fixed),
            running=scaled(node.running, fixed),
        )
        for node, fixed in zip(problem.nodes, lasting, strict=True)
    )
    return replace(problem, values=values, ops=ops, nodes=nodes, returned=scaled(problem.returned))


def _value(value: Value, nbytes: int) -> Value:
    if not value.nbytes:
        return value
    code = value.code and replace(value.code, nbytes=-(-value.code.nbytes * nbytes // value.nbytes))
    return replace(value, nbytes=nbytes, code=code)

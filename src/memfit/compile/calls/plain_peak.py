"""Plain eager PyTorch's peak, from a call whose graphs have run op by op.

Traced code can't look at its mask, so libraries give up their shortcuts through attention. They
build a mask where a flag would do, and copy keys and values for each head that shares them. That
would add a tenth to the peak of which a budget is a share, so it is left out. If the eager model
does the same, the figure is too low, which is the safe side.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from memfit.compile.calls.calls import Run
from memfit.ops import kinds, op_info
from memfit.plan.simulator import Simulator
from memfit.runner.planning.planner import Planner


def plain_peak(planner: Planner, runs: Sequence[Run]) -> int:
    ops, sizes = planner.analysis.ops, planner.analysis.value_bytes
    traced = [(op_info(ops[at].func).name, ops[at]) for run in runs for at in run.ops]
    reads = [op.inputs for name, op in traced if kinds.is_attention(name)]
    read, values = set().union(*reads), list(planner.plain.problem.values)
    copied: Counter[int] = Counter()
    for name, op in traced:
        for value in read.intersection(op.outputs) if name in ("where", "clone") else ():
            nbytes = min(values[value].nbytes, sizes[op.inputs[0]]) if name == "clone" else 0
            copied[value] = (values[value].nbytes - nbytes) * (name == "clone")
            values[value] = replace(values[value], nbytes=nbytes)
    # For a moment, the gradients of one layer's copies are there too.
    gradients = max((sum(copied[value] for value in inputs) for inputs in reads), default=0)
    plain = Simulator(replace(planner.plain.problem, values=tuple(values)))
    return int(plain.run(plain.choose(plain.needed)).peak) - gradients

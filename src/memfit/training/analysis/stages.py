"""Which node asks for which saved tensors, and merging the nodes that ask for none.

The search takes time for each node, and many need no data. So those are folded into the next one:

    autograd       sum, view, add, gelu(h), addmm(x)
    the planner    gelu needs `h`, after the peak of the first three; addmm needs `x`
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from memfit import _torch
from memfit.device import backend_of
from memfit.plan import Node
from memfit.training.analysis.accounting import Accounting
from memfit.training.analysis.gradients import Load
from memfit.training.analysis.graph import Graph, op_name
from memfit.training.runtime.frame import CallFrame
from memfit.training.runtime.handles import Handle, SavedTensor


class Stage(NamedTuple):
    name: str
    saves: list[SavedTensor]
    load: Load


def stages_of(frame: CallFrame, graph: Graph, loads: list[Load]) -> list[Stage]:
    """A stage for each node of the graph, and for saved tensors that no node of it shows."""
    unclaimed = set(frame.live_saves())
    stages: list[Stage] = []
    opaque: dict[int, Stage] = {}
    for node, load in zip(graph.order, loads, strict=True):
        packed = _torch.all_packed(node)
        saves = [h.saved for h in packed if isinstance(h, Handle) and h.saved in unclaimed]
        unclaimed.difference_update(saves)
        stages.append(Stage(op_name(type(node).__name__, _torch.is_generated(node)), saves, load))
        if not packed and not _torch.is_generated(node):
            opaque[_torch.sequence_number(node)] = stages[-1]

    # The node of an in-place op on a view hides its slots, but it is made just as they are filled.
    strays: defaultdict[int, list[SavedTensor]] = defaultdict(list)
    for saved in sorted(unclaimed, key=lambda saved: saved.index):
        owners = (opaque.get(saved.sequence - back) for back in range(3))
        owner = next(filter(None, owners), None)
        (owner.saves if owner else strays[saved.sequence]).append(saved)

    # The rest belong to side branches, such as a loss that a hook has collected.
    pending = sorted(strays)
    merged: list[Stage] = []
    waiting = 0
    for node, stage in zip([*graph.order, None], [*stages, None], strict=True):
        waiting = stage.load.waiting if stage else waiting
        while pending and (node is None or pending[-1] > _torch.sequence_number(node)):
            saves = strays[pending.pop()]
            running = waiting + 2 * max(saved.layout.nbytes for saved in saves)
            merged.append(Stage("side branch", saves, Load(waiting, running, waiting, 0.0)))
        merged += [stage] if stage else []
    return merged


def nodes_of(
    stages: Iterable[Stage], counted: Accounting, plainly: bool
) -> tuple[tuple[Node, ...], tuple[tuple[int, ...], ...]]:
    """The planner's nodes, and for each the indices of its saved tensors.

    Stages that need no data only count towards the next node's approach. `plainly` applies no
    saving rule.
    """
    nodes, groups = [], []
    approach, seconds = 0, 0.0
    for _, saves, load in stages:
        needed = [saved for saved in saves if plainly or saved.need != "shape"]
        running = load.running + (0 if plainly else sum(_stand_in_bytes(s, counted) for s in saves))
        seconds += load.seconds
        if needed:
            buffers = [(plainly and saved.instead_of) or saved.buffer for saved in needed]
            needs = tuple({buffer.value.index: None for buffer in buffers})
            nodes.append(Node(needs, seconds, approach, load.waiting, running))
            groups.append(tuple(saved.index for saved in needed))
            approach, seconds = load.after, 0.0
        else:
            approach = max(approach, running, load.after)
    return (*nodes, Node((), seconds, approach)), (*groups, ())


def requests_after(stages: Iterable[Stage], nodes: Sequence[Node]) -> tuple[tuple[int, ...], ...]:
    """For each node, the largest blocks that autograd holds at once from there to the next."""
    made: list[list[int]] = [[]]
    for _, saves, load in stages:
        made += [[]] if any(saved.need != "shape" for saved in saves) else []
        made[-1] += load.requests
    found = []
    for (node, following), sizes in zip(pairwise(nodes), made[1:], strict=True):
        sizes.sort(reverse=True)
        rise = max(node.running, following.approach) - node.waiting
        count = sum(total < rise for total in accumulate(sizes, initial=0))
        found.append(tuple(sizes[:count]))
    return tuple(found)


def _stand_in_bytes(saved: SavedTensor, counted: Accounting) -> int:
    costly = saved.need == "shape" and not backend_of(saved.layout.device).has_free_zeros
    return counted(saved.layout.span, saved.layout.device) if costly else 0

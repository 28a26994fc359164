"""What is learnt from one call and holds for every call with the same tape. It has no tensors.

accounting.py  what a tensor counts towards the budget
graph.py       the autograd nodes, in the order in which the engine will run them
costs.py       each distinct op, node and codec, measured alone
gradients.py   the bytes of gradients at each node, from a dry run of the engine
stages.py      which node needs which saved tensors
problems.py    all that as a `plan.Problem`
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

from memfit import _torch
from memfit.layout import Layout
from memfit.tape.tape import Tape
from memfit.training.analysis import problems
from memfit.training.analysis.accounting import Accounting
from memfit.training.analysis.bench import Bench
from memfit.training.analysis.costs import Costs
from memfit.training.analysis.gradients import Load, loads
from memfit.training.analysis.graph import Graph
from memfit.training.analysis.stages import Stage, nodes_of, requests_after, stages_of
from memfit.training.runtime.frame import CallFrame
from memfit.training.runtime.handles import SavedTensor


class SavedInfo(NamedTuple):
    save: int
    module: str
    op: str
    layout: Layout
    value: int
    shape_only: bool
    must_save: str | None
    plain_value: int
    """What plain PyTorch holds for it, since `value` may be a substitute."""
    load: Load
    """That of its node."""


class Analysis:
    def __init__(self, frame: CallFrame, graph: Graph, ending: Hashable, quick: bool) -> None:
        """`quick` runs each kernel once only, which gives exact bytes and rougher seconds."""
        tape = frame.tape
        self.ops = tuple(tape.ops)
        self.ending = ending
        self.value_bytes = [value.nbytes for value in tape.values]
        self.outline = outline_of(tape)
        self.structure = structure_of(frame)
        self.save_outlines = tuple((saved.module, saved.released_at) for saved in frame.saves)

        counted = Accounting.for_call(frame)
        self.device = counted.device
        self.survivors = {b.value.index: counted.of(b) for b in frame.survivors}
        self.roots = {_value_of(frame, root) for root in graph.roots}
        """The survivors that a loss is taken of. Whatever computes it is likely to hold them."""

        held = (frame.cache.whole.keys() | self.survivors.keys()) - self.roots
        burden = sum(tape.values[value].nbytes for value in held)
        burden += sum(code.nbytes for _, code in frame.cache.codes.values())
        with Bench(quick, burden, self.device) as bench:
            costs = Costs(frame, bench, counted)
            stages = stages_of(frame, graph, loads(graph, costs))
            nodes, self.groups = nodes_of(stages, counted, plainly=False)
            self.problem = problem = problems.costed_problem(frame, costs, nodes)
            if counted.is_worst_case:
                costs = Costs(frame, bench, counted := counted._replace(is_worst_case=False))
                stages = stages_of(frame, graph, loads(graph, costs))
                problem = problems.costed_problem(frame, costs, nodes)
        plain_nodes, self.plain_groups = nodes_of(stages, counted, plainly=True)
        self.plain = problems.plain_problem(frame, problem, plain_nodes, counted)
        self.requests = requests_after(stages, nodes)
        self.gradient_bytes = max((stage.load.settled for stage in stages), default=0)
        self.node_of = {index: node for node, group in enumerate(self.groups) for index in group}

        described = (_describe(saved, stage) for stage in stages for saved in stage.saves)
        self.saved = sorted(described, key=lambda saved: saved.save)

    def can_serve(self, frame: CallFrame) -> bool:
        """Whether a call differs from this one in sizes alone."""
        return outline_of(frame.tape) == self.outline and structure_of(frame) == self.structure


def outline_of(tape: Tape) -> Hashable:
    """Equal for tapes that differ in sizes alone, where one's plan is a start for the other."""
    return len(tape.values), tuple((op.func, op.inputs, op.outputs) for op in tape.ops)


def structure_of(frame: CallFrame) -> Hashable:
    """With the outline, all that a schedule relies on. Equal ones can share their schedules."""
    saves = list(frame.live_saves())
    codecs = map(frame.codec_of, {saved.buffer: None for saved in saves})
    return (
        tuple([(op.replayable, op.written) for op in frame.tape.ops]),
        tuple([value.must_save for value in frame.tape.values]),
        frozenset(frame.cache.sources),
        tuple([(saved.index, saved.buffer.value.index, saved.need) for saved in saves]),
        tuple([codec and codec.exact for codec in codecs]),
        frame.constraints(),
    )


def _describe(saved: SavedTensor, stage: Stage) -> SavedInfo:
    value, plain = saved.buffer.value, (saved.instead_of or saved.buffer).value
    where = saved.index, saved.module, stage.name, saved.layout
    return SavedInfo(
        *where, value.index, saved.need == "shape", value.must_save, plain.index, stage.load
    )


def _value_of(frame: CallFrame, tensor: Tensor) -> int | None:
    buffer = frame.tape.find(tensor.untyped_storage()) if _torch.is_ordinary(tensor) else None
    return buffer.value.index if buffer else None

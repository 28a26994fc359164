"""What is learnt from one call and holds for every call with the same tape. It has no tensors."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from memfit import _torch
from memfit.measure.bench import Bench
from memfit.tape.layout import Layout
from memfit.tape.precedent import Precedent
from memfit.tape.tape import Tape
from memfit.training import problems
from memfit.training.call import Call
from memfit.training.costs import Costs
from memfit.training.gradients import Load, loads
from memfit.training.graph import Graph
from memfit.training.handles import Saved
from memfit.training.stages import Stage, nodes_of, stages_of


class SavedTensor(NamedTuple):
    save: int
    module: str
    op: str
    layout: Layout
    value: int
    shape_only: bool
    pin: str | None
    plain_value: int
    """What plain PyTorch holds for it, since `value` may be a substitute."""
    load: Load
    """That of its node."""


class Analysis:
    def __init__(self, call: Call, graph: Graph, ending: Hashable, quick: bool) -> None:
        """`quick` runs each kernel once only, which gives exact bytes and rougher seconds."""
        tape = call.tape
        self.calls = tuple(op.call for op in tape.ops)
        self.results = tuple(op.result for op in tape.ops)
        self.ending = ending
        self.outline = outline_of(tape)
        self.structure = structure_of(call)
        self._modules = [saved.module for saved in call.saves]
        self._precedents: dict[tuple[str, ...], dict[int, Precedent]] = {}

        self.survivors = {b.value.index: problems.size_of(b) for b in call.survivors}
        self.roots = {_value_of(call, root) for root in graph.roots}
        """The survivors that a loss is taken of. Whatever computes it is likely to hold them."""

        held = (call.shelf.whole.keys() | self.survivors.keys()) - self.roots
        burden = sum(tape.values[value].nbytes for value in held)
        burden += sum(code.nbytes for _, code in call.shelf.codes.values())
        with Bench(quick, burden) as bench:
            costs = Costs(call, bench)
            stages = stages_of(call, graph, loads(graph, costs))
            nodes, self.groups = nodes_of(stages, plainly=False)
            self.problem = problems.costed_problem(call, costs, nodes)
        plain_nodes, self.plain_groups = nodes_of(stages, plainly=True)
        self.plain = problems.plain_problem(call, self.problem, plain_nodes)
        self.gradient_bytes = max((stage.load.settled for stage in stages), default=0)
        self.node_of = {index: node for node, group in enumerate(self.groups) for index in group}

        described = (_describe(saved, stage) for stage in stages for saved in stage.saves)
        self.saved = sorted(described, key=lambda saved: saved.save)
        made = [buffer for buffer in tape.buffers if buffer.born is not None]
        self.device = max(made, key=problems.size_of).device if made else torch.device("cpu")

    def precedents_under(self, rules: tuple[str, ...]) -> dict[int, Precedent]:
        """Filled in by the calls that follow this one."""
        return self._precedents.setdefault(rules, {})

    def can_serve(self, call: Call) -> bool:
        """Whether a call differs from this one in sizes alone."""
        return outline_of(call.tape) == self.outline and structure_of(call) == self.structure

    def module_of(self, save: int) -> str:
        return self._modules[save] if save < len(self._modules) else ""


def outline_of(tape: Tape) -> Hashable:
    """Equal for tapes that differ in sizes alone, where one's plan is a start for the other."""
    return len(tape.values), tuple((op.func, op.inputs, op.outputs) for op in tape.ops)


def structure_of(call: Call) -> Hashable:
    """With the outline, all that a schedule relies on. Equal ones can share their schedules."""
    saves = list(call.live_saves())
    codecs = map(call.codec_of, {saved.buffer: None for saved in saves})
    return (
        tuple([(op.replayable, op.written) for op in call.tape.ops]),
        tuple([value.pin for value in call.tape.values]),
        frozenset(call.shelf.sources),
        tuple([(saved.index, saved.buffer.value.index, saved.need) for saved in saves]),
        tuple([codec and codec.exact for codec in codecs]),
        call.constraints(),
    )


def _describe(saved: Saved, stage: Stage) -> SavedTensor:
    value, plain = saved.buffer.value, (saved.instead_of or saved.buffer).value
    where = saved.index, saved.module, stage.name, saved.layout
    return SavedTensor(
        *where, value.index, saved.need == "shape", value.pin, plain.index, stage.load
    )


def _value_of(call: Call, tensor: Tensor) -> int | None:
    buffer = call.tape.find(tensor.untyped_storage()) if _torch.is_ordinary(tensor) else None
    return buffer.value.index if buffer else None

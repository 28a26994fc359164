"""The graphs of a call and the eager ops between them, as one problem.

The analysis of the observed call has every op and node. Those of each graph are cut out, and the
graph's own problem takes their place, raised by what the rest of the call holds at that time:

    observed    embedding   [ 40 eager ops ]   [ 40 eager ops ]   head, loss
    spliced     embedding   [ 12 kernels   ]   [ 12 kernels   ]   head, loss

The eager ops that are left are not replayed. A block that runs twice has one compiled code, so the
values of its second run are tied to those of the first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from memfit import plan
from memfit.analysis.accounting import Accounting
from memfit.compile.calls.calls import Run
from memfit.compile.graphs.graph import Graph, Memory
from memfit.compile.graphs.model import Model
from memfit.compile.graphs.sizes import Sizes
from memfit.runner.planning.planner import Planner


class Piece(NamedTuple):
    run: Run
    model: Model
    sizes: Sizes
    problem: plan.Problem
    correction: Memory
    """What Inductor's code has turned out to take beyond the problem's figures."""


class Place(NamedTuple):
    """Where a piece has ended up."""

    values: range
    ops: range
    nodes: range


def eager_saved_bytes(planner: Planner, runs: Sequence[Run]) -> tuple[int, int]:
    """What plain PyTorch saves for the ops outside these runs, and for all."""
    analysis = planner.analysis
    outside = {id(load) for number, load in analysis.loads if _run_of(number, runs) is None}
    values = {saved.plain_value for saved in analysis.saved}
    eager = {saved.plain_value for saved in analysis.saved if id(saved.load) in outside}
    return sum(analysis.value_bytes[v] for v in eager), sum(analysis.value_bytes[v] for v in values)


def _run_of(number: int, runs: Sequence[Run]) -> int | None:
    return next((index for index, run in enumerate(runs) if number in run.nodes), None)


class Splice:
    def __init__(
        self, planner: Planner, pieces: list[Piece], counted: Accounting, with_eager: bool
    ) -> None:
        """Without the eager ops, it is the problem of the graphs and their outputs alone."""
        self._planner, self._pieces, self._counted = planner, pieces, counted
        self._plain, self._with_eager = planner.analysis.plain, with_eager
        survivors = planner.analysis.survivors if with_eager else {}
        self._held = {v: nbytes for v, nbytes in survivors.items() if v not in planner.dropped}
        self._values: list[plan.Value] = []
        self._eager: dict[int, int] = {}
        """The values of the observed call that are among `_values`."""
        self._positions = self._op_positions()
        self._starts = self._reserve_values()
        self._also = [self._shared_inputs(index) for index in range(len(pieces))]
        """For values of each piece, the value of the call that they are."""
        self._corrections = [
            self._add(plan.Value(piece.correction.saved, self._positions[piece.run.ops.start]))
            for piece in pieces
        ]
        self._node_spans: dict[int, range] = {}
        nodes = self._nodes()
        for index in range(len(pieces)):
            self._fill_values(index)
        ballast = sum(self._held.values()) + sum(piece.problem.ballast for piece in pieces)
        returned = self._plain.returned * with_eager
        self.problem = plan.Problem(
            tuple(self._values), (*self._ops(),), nodes, returned, ballast, has_first_call=False
        )
        self.places = [self._place_of(index) for index in range(len(pieces))]

    def _op_positions(self) -> list[int]:
        """For each observed op, where it is now. A graph's later ops count as its end."""
        starts = {piece.run.ops.start: piece for piece in self._pieces}
        found: list[int] = []
        position = 0
        while len(found) < len(self._plain.ops) + 2:
            piece = starts.get(len(found))
            found.append(position)
            position += len(piece.problem.ops) + 1 if piece else 1
            found += [position] * (len(piece.run.ops) - 1 if piece else 0)
        return found

    def _reserve_values(self) -> list[int]:
        starts = []
        for piece in self._pieces:
            starts.append(len(self._values))
            self._values += piece.problem.values
        return starts

    def _add(self, value: plan.Value) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def _released(self, observed: int) -> int:
        return self._positions[self._plain.values[observed].released]

    def _observed(self, index: int) -> int:
        if index not in self._eager:
            analysis = self._planner.analysis
            nbytes = self._counted(analysis.value_bytes[index], analysis.device)
            value = plan.Value(nbytes * (index not in self._held), self._released(index))
            self._eager[index] = self._add(value)
        return self._eager[index]

    def _shared_inputs(self, index: int) -> dict[int, int]:
        run, inputs = self._pieces[index].run, self._pieces[index].model.positions()[0]
        records = {own: run.inputs[at][1] for own, at in inputs.items() if at in run.inputs}
        made = {own: record for own, record in records.items() if not record.is_source}
        return {own: self._observed(r.index) for own, r in made.items() if self._with_eager}

    def _shifted(self, index: int, values: tuple[int, ...]) -> tuple[int, ...]:
        also = [self._also[index][own] for own in values if own in self._also[index]]
        return *(self._starts[index] + own for own in values), *also

    def _nodes(self) -> tuple[plan.Node, ...]:
        analysis, runs = self._planner.analysis, [piece.run for piece in self._pieces]
        saved_at: defaultdict[int, list[int]] = defaultdict(list)
        for saved in analysis.saved:
            saved_at[id(saved.load)].append(saved.plain_value)
        steps: list[plan.Node | tuple[int, int]] = []
        owner, waiting, pending = None, 0, set(range(len(runs)))
        for number, load in analysis.loads:
            # An accumulator has no number of its own, and goes with the node before it.
            owner = owner if number >= 2**62 else _run_of(number, runs)
            saves, waiting = saved_at.pop(id(load), []), load.waiting
            if owner in pending:
                pending.remove(owner)
                steps.append((owner, waiting))
            elif owner is None and self._with_eager:
                needs = tuple(dict.fromkeys(map(self._observed, saves)))
                steps += (
                    plan.Node(needs, 0.0, 0, waiting, load.running),
                    plan.Node((), 0.0, load.after),
                )
        # No output leads to these, so there is no telling when their backward runs.
        steps += [(index, waiting) for index in sorted(pending, reverse=True)]
        side = [v for values in saved_at.values() for v in values if self._is_eagers(v)]
        steps.append(plan.Node(tuple(map(self._observed, side)), 0.0))

        for index in range(len(runs)):
            self._share_outputs(index)
        nodes: list[plan.Node] = []
        for step in steps:
            if not isinstance(step, plan.Node):
                first = len(nodes)
                nodes += self._graph_nodes(*step)
                self._node_spans[step[0]] = range(first, len(nodes))
            elif step.needs or not nodes or nodes[-1].needs:
                nodes.append(step)
            else:
                nodes[-1] = replace(
                    nodes[-1], approach=max(nodes[-1].approach, step.approach, step.running)
                )
        return tuple(nodes)

    def _is_eagers(self, observed: int) -> bool:
        last = self._plain.values[observed].released - 1
        return self._with_eager and not any(last in piece.run.ops for piece in self._pieces)

    def _share_outputs(self, index: int) -> None:
        """An output that something else holds anyway costs the graph nothing to save."""
        piece = self._pieces[index]
        for own, position in piece.model.positions()[1].items():
            if position in piece.run.outputs and piece.problem.values[own].keepable:
                observed = piece.run.outputs[position][1].index
                if observed in self._eager or observed in self._held:
                    self._also[index][own] = self._observed(observed)

    def _graph_nodes(self, index: int, waiting: int) -> Iterator[plan.Node]:
        run, model, sizes, problem, correction = self._pieces[index]
        own = sum(sizes.nbytes(node) for node in model.tangents if node not in model.zeros)
        base = max(waiting - own, 0) * self._with_eager + correction.backward
        if not self._with_eager:  # the eager runner takes these for inputs, and does not count them
            outputs = {record.index: record for _, record in run.outputs.values()}
            sized = [self._counted(r.nbytes, r.device) for r in outputs.values() if not r.is_source]
            value = plan.Value(sum(sized), self._positions[run.ops.stop])
            yield plan.Node((self._add(value),), 0.0)
        for node in problem.nodes:
            needs = self._shifted(index, node.needs) or (self._corrections[index],)
            levels = node.approach, node.waiting, node.running
            approach, waiting, running = (base + level for level in levels)
            yield plan.Node(needs, node.seconds, approach, waiting, running)
        # A graph hands over all its gradients at once, and only then can hooks update the weights.
        gradient_uses = self._planner.analysis.occupancy.gradient_uses
        if update := max((use.workspace for _, use in gradient_uses), default=0):
            yield plan.Node((), 0.0, base + sum(map(sizes.nbytes, model.backward.results)) + update)

    def _fill_values(self, index: int) -> None:
        run, model, _, problem, _ = piece = self._pieces[index]
        leader = next(i for i, other in enumerate(self._pieces) if other.run.graph is run.graph)
        start, end = self._positions[run.ops.start], self._positions[run.ops.stop]
        outputs = model.positions()[1]
        for own, value in enumerate(problem.values):
            released = min(start + value.released, end)
            if own in outputs and outputs[own] in run.outputs and self._with_eager:
                released = max(self._released(run.outputs[outputs[own]][1].index), end)
            is_shared = own in self._also[index] and own in outputs
            self._values[self._starts[index] + own] = replace(
                value,
                nbytes=0 if is_shared else value.nbytes,
                released=released,
                like=None if piece is self._pieces[leader] else self._starts[leader] + own,
            )

    def _ops(self) -> Iterator[plan.Op]:
        starts = {piece.run.ops.start: index for index, piece in enumerate(self._pieces)}
        position = 0
        while position < len(self._plain.ops):
            observed = self._plain.ops[position]
            if (index := starts.get(position)) is None:
                yield (
                    replace(observed, seconds=0.0, first_run_seconds=None)
                    if self._with_eager
                    else plan.Op((), (), 0.0)
                )
                position += 1
                continue
            run, _, _, problem, correction = self._pieces[index]
            base = observed.before * self._with_eager + correction.forward
            shift = self._starts[index]
            for op in (
                *problem.ops,
                plan.Op((), (), 0.0, 0, (), problem.returned, problem.returned),
            ):
                yield replace(
                    op,
                    inputs=self._shifted(index, op.inputs),
                    outputs=tuple(shift + own for own in op.outputs),
                    overwrites=tuple(shift + own for own in op.overwrites),
                    before=base + op.before,
                    after=base + op.after,
                )
            position = run.ops.stop

    def _place_of(self, index: int) -> Place:
        piece, start = self._pieces[index], self._starts[index]
        ops = range(self._positions[piece.run.ops.start], self._positions[piece.run.ops.stop])
        return Place(range(start, start + len(piece.problem.values)), ops, self._node_spans[index])

    def joined(self, plans: dict[Graph, plan.Plan]) -> plan.Plan:
        """One plan for the call, from one for each graph."""
        kept, drops = set[int](), dict[int, int]()
        for piece, start in zip(self._pieces, self._starts, strict=True):
            own = plans[piece.run.graph]
            kept.update(start + value for value in own.kept)
            drops |= {start + value: count for value, count in own.drops.items()}
        return plan.Plan(frozenset(kept), drops=drops)

    def split(self, whole: plan.Plan) -> dict[Graph, plan.Plan]:
        found: dict[Graph, plan.Plan] = {}
        for piece, (values, _, _) in zip(self._pieces, self.places, strict=True):
            kept = frozenset(v - values.start for v in whole.kept if v in values)
            drops = {v - values.start: count for v, count in whole.drops.items() if v in values}
            found.setdefault(piece.run.graph, plan.Plan(kept, drops=drops))
        return found

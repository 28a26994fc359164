"""A plan as a new forward and backward graph.

The backward graph follows the planner's schedule: before each kernel come copies of the forward
kernels that are replayed for it. Its inputs are whatever those and the kernel read, and no replay
has made. The forward graph then returns just that, in place of what the backend had it save.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import fx

from memfit._torch import dynamo
from memfit._torch.dynamo import position_in
from memfit._torch.inductor import REALIZE, STRETCH, WORKSPACE
from memfit.compile.graphs import masks, nodes
from memfit.compile.graphs.kernels import Kernel, ancestors
from memfit.compile.graphs.model import RNG_STATE_BYTES, Model
from memfit.compile.graphs.nodes import Kind
from memfit.device import HOST
from memfit.plan import Plan
from memfit.plan.schedule import REPLAY
from memfit.plan.simulator import Simulator

Copies = dict[fx.Node, fx.Node]


class Graphs(NamedTuple):
    forward: fx.GraphModule
    backward: fx.GraphModule
    saved: dict[str, fx.Node]
    """For the placeholders of `backward`, the tensors of the model that they stand for."""
    reread_inputs: frozenset[int]
    """The positions of the inputs of Dynamo's graph from which `backward` recomputes."""
    reread_outputs: frozenset[int]


def rewrite(
    model: Model, simulator: Simulator, plan: Plan, workspaces: dict[fx.Node, int]
) -> Graphs:
    backward = _Backward(model, workspaces)
    turns = simulator.schedule(plan, plan.kept, (), range(len(simulator.problem.nodes)))
    assert turns is not None
    replays = ([action.subject for action in turn if action.kind == REPLAY] for turn in turns)
    for kernel in model.backward.in_order:
        backward.run(kernel, next(replays) if model.needs_of(kernel) else [])
    backward.finish()
    forward = _forward(model, backward, workspaces)
    if model.is_fused:
        placeholders = dict(enumerate(backward.saved.values(), start=len(model.results)))
        masks.store_as_bytes(forward, backward.graph, placeholders)
    roots = model.partition.forward, model.partition.backward
    saved = {placeholder.name: tensor for tensor, placeholder in backward.saved.items()}
    modules = _module(forward, *roots[:1]), _module(backward.graph, *roots)
    return Graphs(*modules, saved, *_reread(model, backward))


def _reread(model: Model, backward: _Backward) -> tuple[frozenset[int], frozenset[int]]:
    """The inputs and the outputs that a replay reads, or that the backend would not have saved."""
    bases = {nodes.base_of(node) for node in backward.saved} - model.saved_by_backend
    bases |= {nodes.base_of(node) for node in backward.read_by_replays}
    inputs = {position_in(node.meta.get("desc")) for node in model.inputs if node in bases}
    outputs = {
        position_in(descriptor)
        for node, descriptor in zip(model.results, model.partition.results, strict=True)
        if isinstance(node, fx.Node) and nodes.base_of(node) in bases
        if dynamo.is_output(descriptor)
    }
    return _known(inputs), _known(outputs)


def _known(positions: set[int | None]) -> frozenset[int]:
    return frozenset(position for position in positions if position is not None)


class _Writer:
    def __init__(self, model: Model, workspaces: dict[fx.Node, int]) -> None:
        self.model, self.graph, self._workspaces = model, fx.Graph(), workspaces
        self.stretch = 0

    def copy(self, node: fx.Node, copies: Copies, outside: Callable[[fx.Node], Any]) -> fx.Node:
        """With those of its ancestors that have no copy yet, and for which `outside` has none."""
        if (found := copies.get(node) or outside(node)) is None:
            found = self.graph.node_copy(node, lambda parent: self.copy(parent, copies, outside))
            copies[node] = found
        return found

    def write(self, kernel: Kernel, copies: Copies, outside: Callable[[fx.Node], Any]) -> None:
        def inputs_only(node: fx.Node) -> Any:
            return None if node is kernel.node or node in kernel.outputs else outside(node)

        copy = self.copy(kernel.node, copies, inputs_only)
        copy.meta |= {STRETCH: self.stretch, WORKSPACE: self._workspaces[kernel.node]}
        for tensor in kernel.outputs:
            stored = self.copy(tensor, copies, inputs_only)
            if kernel.kind in (Kind.POINTWISE, Kind.REDUCTION):
                stored.meta[REALIZE] = True

    def item(self, source: fx.Node, position: int, value: Any) -> fx.Node:
        node = self.graph.call_function(operator.getitem, (source, position))
        node.meta["val"] = value
        return node


class _Backward(_Writer):
    def __init__(self, model: Model, workspaces: dict[fx.Node, int]) -> None:
        super().__init__(model, workspaces)
        self.saved: Copies = {}
        """Placeholders, by the node of the forward graph. `states` has those for random ops."""
        self.states: Copies = {}
        self.numbers: Copies = {}
        self.read_by_replays: set[fx.Node] = set()
        self._replayed: Copies = {}
        self._copies: Copies = {}
        self._inlined: list[fx.Node] = []
        for node in model.backward_graph.find_nodes(op="placeholder"):
            if node not in model.given:
                self._copies[node] = self.graph.node_copy(node)
        self.numbers = {twin: self._copies[node] for node, twin in model.numbers.items()}
        self._others = [c for n, c in self._copies.items() if n not in model.numbers]

    def run(self, kernel: Kernel, replays: list[int]) -> None:
        if replays:
            self.stretch += 1
            # These may read what a replay now makes anew, and would keep the old one alive.
            for node in self._inlined:
                self._copies.pop(node, None)
            self._inlined.clear()
        for index in replays:
            self._replay(self.model.forward.in_order[index])
        self.write(kernel, self._copies, self._given)
        self._inlined += [node for node in kernel.inlined if node is not kernel.node]

    def _replay(self, kernel: Kernel) -> None:
        copies: Copies = {}

        def read(node: fx.Node) -> fx.Node | None:
            found = self._at_hand(source := self.model.copies.get(node, node))
            if found is not None and found is self.saved.get(source):
                self.read_by_replays.add(source)
            return found

        self.write(kernel, copies, read)
        if nodes.is_random(kernel.node):
            state = self.states.get(kernel.node) or self._placeholder("rng_state", _state(kernel))
            self.states[kernel.node], copy = state, copies[kernel.node]
            random_op: Any = copy.target
            copy.args = (state, random_op, *copy.args)
            copy.target = dynamo.rng_operators()[1]
        for tensor in kernel.outputs:
            self._replayed[tensor] = copies[tensor]

    def _given(self, node: fx.Node) -> fx.Node | None:
        twin = self.model.given.get(node)
        return twin and self.copy(twin, {}, self._at_hand)

    def _at_hand(self, node: fx.Node) -> fx.Node | None:
        """For a node of the forward graph. None for one that is computed where it is read."""
        if node in self._replayed:
            return self._replayed[node]
        if node.op != "placeholder" and node not in self.model.forward.makers:
            return None
        table = self.numbers if nodes.is_number(node) else self.saved
        if node not in table:
            table[node] = self._placeholder(node.name, node.meta["val"])
        return table[node]

    def _placeholder(self, name: str, value: Any) -> fx.Node:
        with self.graph.inserting_before(None):
            node = self.graph.placeholder(name)
        node.target, node.meta["val"] = node.name, value
        return node

    def finish(self) -> None:
        old = self.model.backward_graph.output_node()
        gradients = fx.map_arg(old.args[0], lambda node: self.copy(node, self._copies, self._given))
        self.graph.output(gradients).meta = dict(old.meta)
        # The sizes of a saved tensor may be any expression of the symbols.
        symbols = dynamo.symbol_bindings(self.model.forward_graph)
        bound = {n: self._at_hand(n) for n in symbols if isinstance(n.meta["val"], torch.SymInt)}
        self.numbers = {node: found for node, found in bound.items() if found} | self.numbers
        placeholders = *self.numbers.values(), *self.saved.values(), *self.states.values()
        for node in reversed([*placeholders, *self._others]):
            if node is not (first := next(iter(self.graph.nodes))):
                first.prepend(node)
        for node in reversed(self.graph.nodes):  # results of a replay that nothing wanted
            if nodes.is_getitem(node) and not node.users:
                self.graph.erase_node(node)


def _forward(model: Model, backward: _Backward, workspaces: dict[fx.Node, int]) -> fx.Graph:
    writer = _Writer(model, workspaces)
    copies = {node: writer.graph.node_copy(node) for node in model.inputs}
    saved = [*backward.saved, *model.fixed.values(), *backward.numbers]
    states: Copies = {}
    for kernel in _kernels_for(model, saved):
        if kernel.node not in backward.states:
            writer.write(kernel, copies, lambda node: None)
            continue
        pair = writer.copy(kernel.node, copies, lambda node: None)
        pair.target, pair.args = dynamo.rng_operators()[0], (pair.target, *pair.args)
        state, result = pair.meta["val"] = _state(kernel), pair.meta["val"]
        states[kernel.node] = writer.item(pair, 0, state)
        copies[kernel.node] = writer.item(pair, 1, result)
        writer.write(kernel, copies, lambda node: None)

    def copied(items: Any) -> Any:
        return fx.map_arg(list(items), lambda node: writer.copy(node, copies, lambda node: None))

    tensors = copied([*model.results, *backward.saved])
    rest = copied([*model.fixed.values(), *backward.numbers])
    writer.graph.output((*tensors, *map(states.get, backward.states), *rest))
    return writer.graph


def _kernels_for(model: Model, saved: Collection[fx.Node]) -> list[Kernel]:
    """An optional pointwise result that is not saved is left to be computed by its readers."""
    wanted = ancestors(saved)
    return [
        kernel
        for kernel in model.forward.in_order
        if not kernel.is_optional
        or kernel.node in (saved if kernel.kind is Kind.POINTWISE else wanted)
    ]


def _state(kernel: Kernel) -> Any:
    with kernel.outputs[0].meta["val"].fake_mode:
        return torch.empty(RNG_STATE_BYTES, dtype=torch.uint8, device=HOST)


def _module(graph: fx.Graph, *roots: fx.GraphModule) -> fx.GraphModule:
    """The constants and subgraphs that it names are found in `roots`."""
    attributes = {}
    for root in roots:
        for node in root.graph.find_nodes(op="get_attr"):
            attributes[node.target] = operator.attrgetter(node.target)(root)
    graph.lint()
    module = fx.GraphModule(attributes, graph)
    module.meta = dict(roots[-1].meta)
    return module

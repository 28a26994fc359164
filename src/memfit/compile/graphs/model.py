"""A forward and a backward graph as the planner's problem.

    forward kernel     an op, which a replay copies into the backward graph
    its result         a value, if backward needs it or a replay might
    backward kernel    a node, which needs the values that it reads

The backend's partitioner has already had backward recompute some pointwise results. Where the
forward pass stores those anyway they become needs again, so that the plan decides for them too.

A replay reads only what is sure to be unchanged. So a graph's output is saved only if the backend
saves it, and an input that is written to is copied first if it is small, and otherwise not read.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from memfit import plan
from memfit._torch import dynamo, inductor
from memfit._torch.dynamo import Partition, position_in
from memfit.compile.graphs import costs, nodes
from memfit.compile.graphs.kernels import Kernel, Kernels, ancestors
from memfit.compile.graphs.nodes import base_of
from memfit.compile.graphs.sizes import Sizes

SMALL = 0.002
"""Of the saved bytes: what may be saved for a replay's sake, although backward does not need it."""
RNG_STATE_BYTES = 5120
aten = torch.ops.aten


class Surroundings(NamedTuple):
    """What the rest of the call does with a graph's inputs and outputs, by their positions."""

    activations: frozenset[int]
    """Inputs that the call has made, and that would be freed if the graph did not save them."""
    overwritten: frozenset[int]
    """Inputs that are written to after the graph has run."""
    unused: frozenset[int]
    """Outputs that get no gradient, so that autograd makes up zeros for them."""


class Model:
    """Built at some sizes, but true at all."""

    def __init__(self, partition: Partition, around: Surroundings, sizes: Sizes) -> None:
        self.partition, self.is_fused = partition, partition.is_for_inductor
        self.channels_last = self.is_fused and inductor.prefers_channels_last(partition.forward)
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        graph.output(graph.graph_copy(partition.forward.graph, copies))
        self.forward_graph, self.backward_graph = graph, partition.backward.graph
        self.inputs = graph.find_nodes(op="placeholder")
        returned: Any = graph.output_node().args[0]
        self.results = list(returned[: len(partition.results)])
        self._match(returned[len(partition.results) :])
        recomputed = self._recomputed_in_backward()
        if self.is_fused:
            _separate_dropout_masks(graph)

        self.saved_by_backend = saved = {base_of(node) for node in self.given.values()}
        small = SMALL * sum(sizes.nbytes(node) for node in saved if node.op != "placeholder")
        written = self._written_inputs(around)
        self.copies = {node: _copied(node) for node in written if sizes.nbytes(node) <= small}
        """For an input that is written to, what replays read in its place."""
        results = [*_nodes_in(self.results), *self.fixed.values()]
        wanted = [*self.given.values(), *self.numbers.values(), *self.copies.values()]
        self.forward = Kernels(graph, results, sizes, self.is_fused, wanted)
        self.forward.choose_overwrites(self._is_intermediate)
        self.replayable = set(self._replayable(written, saved, small, sizes))
        for node, twin in recomputed.items():
            if self.forward.makers.get(twin) in self.replayable and nodes.is_tensor(twin):
                self.given[node] = twin

        gradients = _nodes_in(self.backward_graph.output_node().args[0])
        self.backward = Kernels(
            self.backward_graph, gradients, sizes, self.is_fused, (), self.given
        )
        self.tangents = [n for n in self.backward_graph.nodes if n.name.startswith("tangents")]
        self.zeros = [n for n in self.tangents if position_in(n.meta.get("desc")) in around.unused]
        self.donated = self.zeros if self.is_fused and dynamo.FREES_TANGENTS else []
        self.backward.choose_overwrites(self._is_backwards_own)
        self.values = self._useful_values(around)
        self.index = {node: index for index, node in enumerate(self.values)}
        self._unsaved_results = self.forward.results - saved

    def _match(self, saved: list[fx.Node]) -> None:
        """Backward takes the saved numbers first, and the forward graph returns them last."""
        placeholders = self.backward_graph.find_nodes(op="placeholder")
        numbers = [node for node in saved if nodes.is_number(node)]
        others = [node for node in saved if not nodes.is_number(node)]
        pairs = list(zip(placeholders, [*numbers, *others], strict=False))
        self.numbers = dict(pairs[: len(numbers)])
        self.given: dict[fx.Node, fx.Node] = {}
        """For nodes of the backward graph, the forward's that the plan provides in their place."""
        self.fixed: dict[fx.Node, fx.Node] = {}
        """What stays saved as it is."""
        for placeholder, node in pairs[len(numbers) :]:
            is_plain = nodes.is_tensor(node) and not node.meta.get("saved_tensor_with_no_vc_check")
            (self.given if is_plain else self.fixed)[placeholder] = node

    def _recomputed_in_backward(self) -> dict[fx.Node, fx.Node]:
        """A name proves nothing, so the op and its arguments are compared too."""
        by_name = {node.name: node for node in self.forward_graph.nodes}
        twins, found = self.given | self.fixed | self.numbers, {}
        for node in self.backward_graph.nodes:
            twin = by_name.get(node.name)
            if node.op != "call_function" or twin is None or twin.target != node.target:
                continue
            if fx.map_arg((node.args, node.kwargs), twins.get) == (twin.args, twin.kwargs):
                twins[node] = found[node] = twin
        return found

    def _written_inputs(self, around: Surroundings) -> list[fx.Node]:
        positions = around.overwritten | {*map(dynamo.mutated_position, self.partition.results)}
        positions -= {None}
        writes = [node for node in self.forward_graph.nodes if nodes.mutates(node)]
        targets = {base_of(node.all_input_nodes[0]) for node in writes}
        tensors = filter(nodes.is_tensor, self.inputs)
        return [n for n in tensors if n in targets or position_in(n.meta.get("desc")) in positions]

    def _is_intermediate(self, tensor: fx.Node) -> bool:
        return tensor in self.forward.makers and tensor not in self.forward.results

    def _is_backwards_own(self, tensor: fx.Node) -> bool:
        is_made = tensor in self.backward.makers and tensor not in self.backward.results
        return is_made or tensor in self.donated or self._is_intermediate(tensor)

    def _replayable(
        self, written: list[fx.Node], saved: set[fx.Node], small: float, sizes: Sizes
    ) -> Iterator[Kernel]:
        writes = [node for node in self.forward_graph.nodes if nodes.mutates(node)]
        if any(node.target is not aten.copy_.default for node in writes):
            return  # the graph is not functional, so a node does not stand for one value
        missing = set(written) - self.copies.keys()
        for kernel in self.forward.in_order:
            can_run = all(nodes.can_replay(node, self.is_fused) for node in kernel.inlined)
            has_numbers = all(isinstance(n.meta.get("val"), torch.SymInt) for n in kernel.numbers)
            is_copy = kernel.node in self.copies.values()
            if can_run and has_numbers and missing.isdisjoint(kernel.inputs) and not is_copy:
                yield kernel
                continue
            for tensor in set(kernel.outputs) - saved:
                is_exposed = tensor in self.forward.results or nodes.mutates(tensor)
                if is_exposed or sizes.nbytes(tensor) > small:
                    missing.add(tensor)

    def replay_inputs(self, kernel: Kernel) -> list[fx.Node]:
        return [self.copies.get(tensor, tensor) for tensor in kernel.inputs]

    def _useful_values(self, around: Surroundings) -> list[fx.Node]:
        """Weights cost nothing to save, so they are left out."""
        useful = {tensor for kernel in self.backward.in_order for tensor in kernel.inputs}
        for kernel in reversed(self.forward.in_order):
            if kernel in self.replayable and not useful.isdisjoint(kernel.outputs):
                useful.update(kernel.outputs, self.replay_inputs(kernel))
        self._converted = self._converted_inputs() if self.channels_last else set()
        costly = [
            node
            for node in self.inputs
            if node in self._converted or position_in(node.meta.get("desc")) in around.activations
        ]
        made = [tensor for kernel in self.forward.in_order for tensor in kernel.outputs]
        return [node for node in (*costly, *made) if node in useful]

    def _converted_inputs(self) -> set[fx.Node]:
        """Inductor saves a channels-last copy of the images and weights of convolutions."""
        convolutions = self.forward_graph.find_nodes(
            op="call_function", target=aten.convolution.default
        )
        return {
            node
            for node in ancestors(convolutions).intersection(self.inputs)
            if nodes.is_tensor(node)
            and node.meta["val"].dim() == 4
            and not node.meta["val"].is_contiguous(memory_format=torch.channels_last)
        }

    def is_saved_anyway(self, tensor: fx.Node) -> bool:
        return self.forward.makers.get(tensor) not in self.replayable

    def saved_bytes(self, tensor: fx.Node, sizes: Sizes) -> int:
        return sizes.nbytes(tensor) * (tensor in self.forward.makers or tensor in self._converted)

    def needs_of(self, kernel: Kernel) -> tuple[int, ...]:
        return tuple(self.index[tensor] for tensor in kernel.inputs if tensor in self.index)

    def workspaces(self, sizes: Sizes, meter: costs.Meter) -> dict[fx.Node, int]:
        kernels = *self.forward.in_order, *self.backward.in_order
        return {k.node: costs.workspace(k, sizes, meter, self.channels_last) for k in kernels}

    def problem(self, sizes: Sizes, workspaces: dict[fx.Node, int]) -> plan.Problem:
        """For the graph alone: its inputs are free, and its outputs are dropped."""
        *loads, end = self.forward.loads(sizes)
        kernels = self.forward.in_order
        states = RNG_STATE_BYTES * sum(nodes.is_random(k.node) for k in self.replayable)
        ops = tuple(
            self._op(kernel, sizes, workspaces[kernel.node], before + states, after + states)
            for kernel, (before, after) in zip(kernels, loads, strict=True)
        )
        places = {kernel: index for index, kernel in enumerate(kernels)}
        values = tuple(self._value(node, sizes, places) for node in self.values)
        fixed = sum(sizes.nbytes(node) for node in self.fixed.values() if node.op != "placeholder")
        backward = tuple(self._nodes(sizes, workspaces))
        ballast = states + fixed
        return plan.Problem(
            values, ops, backward, end.after + states, ballast, has_first_call=False
        )

    def _op(self, kernel: Kernel, sizes: Sizes, workspace: int, before: int, after: int) -> plan.Op:
        seconds, index = costs.seconds(kernel, sizes), self.index
        first = 1e-9 if kernel.is_optional else None
        if kernel not in self.replayable or index.keys().isdisjoint(kernel.outputs):
            return plan.Op((), (), seconds, workspace, (), before, after, first)
        inputs = tuple(index[tensor] for tensor in self.replay_inputs(kernel) if tensor in index)
        options = filter(self._is_intermediate, self.forward.overwritable(kernel, kernel.inputs))
        # What the forward pass is done with here, a replay is likeliest to be done with too.
        best = sorted(options, key=lambda tensor: tensor is not kernel.overwrites)[:1]
        outputs, overwrites = (tuple(map(index.__getitem__, t)) for t in (kernel.outputs, best))
        return plan.Op(inputs, outputs, seconds, workspace, overwrites, before, after, first)

    def _value(self, node: fx.Node, sizes: Sizes, places: dict[Kernel, int]) -> plan.Value:
        if (maker := self.forward.makers.get(node)) is None:
            return plan.Value(self.saved_bytes(node, sizes), 0)
        if maker.is_optional:
            return plan.Value(sizes.nbytes(node), places[maker], costs.writing_seconds(node, sizes))
        is_read = node in self.forward.last_reads or node in self.forward.results
        released = self.forward.released(node) if is_read else places[maker] + 1
        return plan.Value(sizes.nbytes(node), released, keepable=node not in self._unsaved_results)

    def _nodes(self, sizes: Sizes, workspaces: dict[fx.Node, int]) -> Iterator[plan.Node]:
        """A kernel that needs no value only counts towards the approach of the next that does."""
        is_freed = dynamo.FREES_TANGENTS
        *loads, end = self.backward.loads(sizes, self.tangents if is_freed else ())
        held = 0 if is_freed else sum(map(sizes.nbytes, self.tangents))
        approach, seconds = 0, 0.0
        for kernel, (before, after) in zip(self.backward.in_order, loads, strict=True):
            running = held + after + workspaces[kernel.node]
            seconds += costs.seconds(kernel, sizes)
            if needs := self.needs_of(kernel):
                yield plan.Node(
                    needs, seconds, max(approach, held + before), held + before, running
                )
                approach, seconds = 0, 0.0
            else:
                approach = max(approach, running)
        # A gradient in another memory format than its weight is copied into `.grad`.
        copied = max(map(sizes.nbytes, self.backward.results), default=0) * self.channels_last
        yield plan.Node((), seconds, max(approach, end.after + max(held, copied)))

    def positions(self) -> tuple[dict[int, int], dict[int, int]]:
        """For the values that are inputs of Dynamo's graph and for its outputs, which they are."""
        inputs = [(node, node.meta.get("desc")) for node in self.inputs]
        results = zip(self.results, self.partition.results, strict=True)
        outputs = [(base_of(node), about) for node, about in results if isinstance(node, fx.Node)]
        found: list[dict[int, int]] = [{}, {}]
        for positions, pairs in zip(found, (inputs, outputs), strict=True):
            for node, descriptor in pairs:
                if node in self.index and (position := position_in(descriptor)) is not None:
                    positions[self.index[node]] = position
        return found[0], found[1]


def _nodes_in(items: Any) -> list[fx.Node]:
    return [item for item in items if isinstance(item, fx.Node)]


def _copied(placeholder: fx.Node) -> fx.Node:
    last = placeholder.graph.find_nodes(op="placeholder")[-1]
    return nodes.call_after(last, aten.clone.default, placeholder)


def _separate_dropout_masks(graph: fx.Graph) -> None:
    """Where eager dropout draws the mask, its result can still be replayed from that mask."""
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        tensor, chance, is_training = node.args
        items = {user.args[1]: user for user in node.users}
        if is_training and isinstance(chance, float) and chance < 1 and len(items) == 2:
            node.append(items[1])
            masked = nodes.call_after(items[1], aten.mul.Tensor, tensor, items[1])
            masked.append(items[0])
            items[0].target, items[0].args = aten.mul.Tensor, (masked, 1 / (1 - chance))

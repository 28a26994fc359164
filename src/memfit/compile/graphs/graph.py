"""A graph from Dynamo, which is compiled only once there is a plan for it.

When Dynamo hands a graph over, nothing is known of the rest of the call: which graphs follow, how
often each runs, or which outputs the caller keeps. So it first runs as it is, op by op.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from memfit._torch import dynamo, inductor
from memfit._torch.dynamo import Abort, Compiled, Deferred, Partition, Rewrite
from memfit.compile.graphs.guards import guarded
from memfit.compile.graphs.model import Model
from memfit.compile.graphs.rewrite import Graphs
from memfit.compile.graphs.sizes import Sizes
from memfit.device import HOST
from memfit.ops import settings

Symbols = dict[Any, int]


class Memory(NamedTuple):
    """Of one run of a graph, without its inputs."""

    forward: int = 0
    saved: int = 0
    """As the forward pass returns, so with its outputs."""
    backward: int = 0


class Order(NamedTuple):
    """What to compile, and what to hold it to."""

    model: Model
    graphs: Graphs
    sizes: Sizes
    expected: Memory
    allowed: Memory | None
    """Code that takes more is not compiled."""


class Code(NamedTuple):
    run: Compiled
    memory: Memory | None = None
    """What it takes, if Inductor has just written it."""


class OverBudget(Abort):
    def __init__(self, memory: Memory) -> None:
        self.memory = memory


class Graph:
    def __init__(
        self, backend: Any, module: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]
    ) -> None:
        self.module, self._deferred = module, Deferred(backend, module, inputs, options)
        self._uncompiled = dynamo.without_checkpoints(module)
        self.shape_env = self._deferred.fake_mode.shape_env
        device_types = {HOST.type, *(x.device.type for x in inputs if isinstance(x, Tensor))}
        self._settings = settings.current(settings.group_for_modules(frozenset(device_types)))
        self._symbols = _where_symbols_are(self._deferred.inputs)
        self._statistics = _running_statistics(module)
        self.partition: Partition | None = None
        self.unplanned: Compiled | None = None
        """What runs, if the backend turns out to have no partitioner."""
        if self.shape_env.var_to_range.keys() - _counters(module, self._deferred.inputs):
            self.trace()  # now, while Dynamo can still guard what tracing assumes of the sizes
        self._guarded = len(self.shape_env.guards)
        self._accepted: dict[tuple[int, ...], bool] = {}

    @property
    def is_dynamic(self) -> bool:
        return bool(self._symbols)

    @property
    def is_traced(self) -> bool:
        return bool(self.partition or self.unplanned)

    def run_op_by_op(self, *arguments: Any) -> Any:
        """Eager batch norm saves the statistics that it updates, although backward ignores them.

        Compiled code counts its update as a write, so if it ran before that backward pass, autograd
        would refuse. `.data` has a count of its own.
        """
        aliases = (x.data if at in self._statistics else x for at, x in enumerate(arguments))
        return self._uncompiled(*aliases)

    def symbols_in(self, arguments: Sequence[Any]) -> Symbols:
        return {
            symbol: arguments[position] if dim is None else arguments[position].shape[dim]
            for symbol, (position, dim) in self._symbols.items()
        }

    def accepts(self, symbols: Symbols) -> bool:
        """Whether all holds that the backend has assumed of the sizes since Dynamo wrote guards."""
        guards = self.shape_env.guards
        if len(guards) == self._guarded:
            return True
        if (key := (len(guards), *symbols.values())) not in self._accepted:
            verdicts = (guard.expr.subs(symbols) for guard in guards[self._guarded :])
            self._accepted[key] = all(each.free_symbols or bool(each) for each in verdicts)
        return self._accepted[key]

    def trace(self) -> None:
        def stop() -> Order:
            raise Abort

        with contextlib.suppress(Abort):
            self.compile(stop)

    def compile(self, order: Callable[[], Order]) -> Code | None:
        """`order` is called once `partition` is known. If none ever is, the result is None."""
        auditors: list[_Auditor] = []
        orders: list[Order] = []

        def rewrite(partitioner: Callable[[], Partition]) -> Rewrite:
            self.partition = self.partition or partitioner()
            with dynamo.outside_fake_mode():
                orders.append(wanted := order())
            if not wanted.model.is_fused:
                return Rewrite(*wanted.graphs[:2], dynamo.without_donating)
            auditors.append(_Auditor(wanted))
            return Rewrite(*wanted.graphs[:2], auditors[0].around)

        def as_when_traced(undo: settings.Undo) -> Compiled | None:
            settings.apply(self._settings, undo)
            with torch.enable_grad():
                return self._deferred.compile(rewrite)

        code = settings.with_undo(as_when_traced)
        if code is None or self.partition is None:
            self.partition, self.unplanned = None, code or self._uncompiled
            return None
        graphs = orders[0].graphs
        code = guarded(code, graphs.reread_inputs, graphs.reread_outputs)
        return Code(code, auditors[0].memory if auditors else None)


class _Auditor:
    """Has Inductor compile the two graphs, and stops it if they would take too much."""

    def __init__(self, order: Order) -> None:
        self._order, self._graphs_done = order, 0
        self.memory: Memory | None = None

    def around(self, compiler: Compiled) -> Compiled:
        self._graphs_done += 1
        return partial(self._forward if self._graphs_done == 1 else self._backward, compiler)

    def _audited(self, compiler: Compiled, inputs: dict[str, int], check: Any) -> Compiled:
        model, _, sizes, expected, allowed = self._order
        negligible = max(expected) // 100
        key = f"memfit {allowed} {negligible} {[node.name for node in model.donated]}"
        audit = inductor.Audit(sizes.buffer_bytes, inputs, negligible, key, check)
        return partial(inductor.compile_audited, compiler, audit=audit)

    def _forward(self, compiler: Compiled, module: fx.GraphModule, inputs: Any) -> Any:
        def check(peak: int, end: int) -> None:
            self._note(self._order.expected._replace(forward=peak, saved=end))

        return self._audited(compiler, {}, check)(module, inputs)

    def _backward(self, compiler: Compiled, module: fx.GraphModule, inputs: Any) -> Any:
        model, graphs, sizes, expected, _ = self._order
        held = {name: model.saved_bytes(tensor, sizes) for name, tensor in graphs.saved.items()}
        tangents = {node.name: sizes.nbytes(node) for node in model.tangents}
        lasting = 0 if dynamo.FREES_TANGENTS else sum(tangents.values())

        def check(peak: int, end: int) -> None:
            self._note((self.memory or expected)._replace(backward=peak + lasting))

        audited = self._audited(compiler, held if lasting else held | tangents, check)
        donated = [node.name for node in model.donated]
        return inductor.compile_donating(audited, module, inputs, donated)

    def _note(self, memory: Memory) -> None:
        self.memory, allowed = memory, self._order.allowed
        if allowed and any(used > most for used, most in zip(memory, allowed, strict=True)):
            raise OverBudget(memory)


def is_worth_deferring(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Not without a backward pass, nor with an op that is lean only once it is compiled."""
    if any("flex_attention" in str(node.target) for node in module.graph.nodes):
        return False
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)


def _running_statistics(module: fx.GraphModule) -> set[int]:
    """The positions of the inputs that nothing uses but batch norm, to update them."""

    def is_updated_by(user: fx.Node, node: fx.Node) -> bool:
        places: dict[Any, slice] = {F.batch_norm: slice(1, 3), torch.batch_norm: slice(3, 5)}
        is_training = user.args[5] if len(user.args) > 5 else user.kwargs.get("training")
        return is_training is True and node in user.args[places.get(user.target, slice(0))]

    return {
        position
        for position, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if node.users and all(is_updated_by(user, node) for user in node.users)
    }


def _counters(module: fx.GraphModule, inputs: Sequence[Any]) -> set[Any]:
    """The symbols of scalars that are only added to, such as batch norm's count of batches."""
    return {
        dynamo.symbol_of_scalar(example)
        for node, example in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        if all(user.target == "add_" and not user.users for user in node.users)
    }


def _where_symbols_are(inputs: Sequence[Any]) -> dict[Any, tuple[int, int | None]]:
    """For each, the position of an argument and which of its dimensions, if it is a tensor."""
    found: dict[Any, tuple[int, int | None]] = {}
    for position, example in enumerate(inputs):
        is_plain = isinstance(example, Tensor) and not example.is_nested
        for dim, size in enumerate(example.shape) if is_plain else [(None, example)]:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                found.setdefault(size.node.expr, (position, dim))
    return found

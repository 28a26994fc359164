"""From an exported graph with symbolic sizes to a program for inputs of one size.

Export is slow, so one graph serves all sizes that satisfy its guards. With a batch `s0` of 8,
`x.view(s0 * 5, 16)` becomes `x.view(40, 16)`, and the nodes that worked out the size are dropped.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from memfit import _torch
from memfit.inference import fused, hooks
from memfit.inference.arguments import SYMBOLIC
from memfit.inference.capture import Capture
from memfit.inference.program import BoundOp, DataSized, Operand, Program, ProgramOp, operands_in
from memfit.layout import Layout
from memfit.ops import WRITES, draws, kinds, op_info
from memfit.ops.info import may_alias

_UNKNOWN = object()


class SymbolValues:
    """What the symbols of a graph stand for, given these inputs."""

    def __init__(self, capture: Capture, tensors: Sequence[Tensor]) -> None:
        nodes = [node for node in capture.graph_module.graph.nodes if node.op == "placeholder"]
        self._fakes = [node.meta["val"] for node in nodes[len(capture.weights) :]]
        self._tensors, self._known = tensors, dict[Any, int]()
        for fake, tensor in zip(self._fakes, tensors, strict=True):
            pairs = zip(
                (*fake.shape, *fake.stride()), (*tensor.shape, *tensor.stride()), strict=True
            )
            for size, actual in pairs:
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self._known.setdefault(size.node.expr, actual)
        self._evaluate = functools.cache(self._substitute)

    def satisfy_guards(self) -> bool:
        """Whether the model's Python would take the path that it took when it was traced."""
        for fake, tensor in zip(self._fakes, self._tensors, strict=True):
            layout = self.layout_of(fake)
            if layout is None or layout.size != tensor.shape:
                return False
            steps = zip(layout.size, layout.stride, tensor.stride(), strict=True)
            if any(size > 1 and one != other for size, one, other in steps):
                return False
        conditions = _torch.size_conditions(self._fakes[0], self._known) if self._known else []
        return all(self._evaluate(condition) is True for condition in conditions)

    def of(self, number: Any) -> Any:
        """`_UNKNOWN` if it depends on the data."""
        return self._evaluate(number.node.expr) if isinstance(number, SYMBOLIC) else number

    def layout_of(self, fake: Any) -> Layout | None:
        if not isinstance(fake, Tensor) or fake.layout is not torch.strided or fake.is_nested:
            return None
        size, stride = tuple(map(self.of, fake.shape)), tuple(map(self.of, fake.stride()))
        if _UNKNOWN in size + stride:
            return None
        return Layout(size, stride, fake.dtype, fake.device, fake.is_conj(), fake.is_neg())

    def data_sized(self, fake: Any) -> DataSized | None:
        numbers: list[Any]
        if isinstance(fake, torch.SymInt):
            numbers, itemsize = [fake], 0
        elif isinstance(fake, Tensor) and fake.layout is torch.strided and not fake.is_nested:
            numbers, itemsize = list(fake.shape), fake.element_size()
        else:
            return None
        if _UNKNOWN not in map(self.of, numbers):
            return None
        import sympy  # export has loaded it by now

        shape = (n.node.expr if isinstance(n, torch.SymInt) else sympy.Integer(n) for n in numbers)
        return DataSized(tuple(each.subs(self._known) for each in shape), itemsize)

    def _substitute(self, expression: Any) -> Any:
        result = expression.subs(self._known)
        if result.free_symbols:
            return _UNKNOWN
        if result.is_Boolean:
            return bool(result)
        return int(result) if result.is_Integer else float(result)


def specialize(capture: Capture, sizes: SymbolValues, batch: int) -> Program:
    nodes = list(capture.graph_module.graph.nodes)
    given = [node for node in nodes if node.op == "placeholder"]
    layouts = [sizes.layout_of(node.meta.get("val")) for node in given]
    program = Program(layouts, [], len(given), len(capture.weights), (), batch)
    reader = _Reader(capture, sizes, program)
    reader.meanings |= {node: Operand(value) for value, node in enumerate(given)}
    for node in nodes[len(given) :]:
        reader.read(node)
    return program


class _Reader:
    def __init__(self, capture: Capture, sizes: SymbolValues, program: Program) -> None:
        self._capture, self._sizes, self._program = capture, sizes, program
        self.meanings: dict[fx.Node, Any] = {}
        """A constant, or `Operand`s that hold the numbers of values."""
        self._calls: dict[Any, int] = {}
        self._symbols: set[Any] = set()
        """The sizes that a call can read off the results of the ops so far."""

    def read(self, node: fx.Node) -> None:
        fake = node.meta.get("val")
        if node.op == "get_attr":
            self.meanings[node] = operator.attrgetter(str(node.target))(self._capture.graph_module)
        elif node.op == "output":
            outputs: Any = fx.map_arg(node.args[0], self.meanings.__getitem__)
            self._program.outputs = tuple(map(self._as_value, outputs))
        elif isinstance(fake, SYMBOLIC) and self._sizes.of(fake) is not _UNKNOWN:
            number = self._sizes.of(fake)
            self.meanings[node] = float(number) if isinstance(fake, torch.SymFloat) else number
        elif (
            node.target is operator.getitem and type(self.meanings[node.all_input_nodes[0]]) is list
        ):
            self.meanings[node] = self.meanings[node.all_input_nodes[0]][node.args[1]]
        else:
            self.meanings[node] = self._op(node, fake)

    def _as_value(self, output: Any) -> int:
        if isinstance(output, Operand):
            return output.position
        value = self._program.add(None)
        self._program.ops.append(ProgramOp("constant", lambda: output, (), (value,)))
        return value

    def _op(self, node: fx.Node, fake: Any) -> Any:
        reads: list[int] = []
        read_fakes = []

        def operand(source: fx.Node) -> Any:
            meaning = self.meanings[source]
            if not isinstance(meaning, Operand):
                return meaning
            reads.append(meaning.position)
            read_fakes.append(source.meta.get("val"))
            return Operand(len(reads) - 1)

        args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
        call = BoundOp(node.target, args, kwargs)
        name, writes, is_ordered, aliases = _traits(call)
        if name in kinds.TRACING_CHECKS or (name == "_assert_scalar" and not reads and args[0]):
            return None
        if name == "detach" or ("dropout" in name and call.named.get("train") is False):
            return Operand(reads[0])

        many = isinstance(fake, list | tuple)
        fakes = fake if many else [fake]
        results = tuple(self._program.add(self._sizes.layout_of(each)) for each in fakes)
        is_data_sized = self._note_data_sizes(name, call, results, fakes)
        storages = [_storage_of(each) for each in read_fakes]
        own = _storage_of(fakes[0]) if fakes else None
        base = next((p for p, each in enumerate(storages) if own is not None and each is own), None)
        runnable = self._capture.fused[args[1]] if name == fused.NAME else call  # type: ignore[index]
        self._program.ops.append(
            ProgramOp(
                name,
                runnable,
                tuple(reads),
                results,
                origin=len(self._program.ops),
                modules=self._modules_of(node),
                returns_many=many,
                base=base,
                may_alias=aliases,
                writes=writes,
                is_ordered=is_ordered or is_data_sized,
                keeps_operands=_calls_hooks(call),
            )
        )
        return list(map(Operand, results)) if many else Operand(results[0])

    def _note_data_sizes(
        self, name: str, call: BoundOp, results: Sequence[int], fakes: Sequence[Any]
    ) -> bool:
        """Whether the size of any result depends on the data."""
        pairs = zip(results, map(self._sizes.data_sized, fakes), strict=True)
        found = {value: unknown for value, unknown in pairs if unknown}
        self._symbols.update(n for each in found.values() for n in each.shape if n.is_Symbol)
        for value, unknown in found.items():
            if all(size.free_symbols <= self._symbols for size in unknown.shape):
                self._program.data_sized[value] = unknown
            elif unknown.itemsize:
                self._program.hidden_size = name
        for node in _inner_nodes(call):
            if (inner := self._sizes.data_sized(node.meta.get("val"))) and inner.itemsize:
                self._program.hidden_size = name
        return bool(found)

    def _modules_of(self, node: fx.Node) -> tuple[tuple[str, int], ...]:
        stack = node.meta.get("nn_module_stack") or {}
        return tuple(
            (path, self._calls.setdefault(key, -1 - len(self._calls)))
            for key, (path, _) in stack.items()
            if path.startswith("model.")
        )


def _storage_of(fake: Any) -> object:
    is_strided = isinstance(fake, Tensor) and fake.layout is torch.strided
    return fake.untyped_storage() if is_strided else None


def _inner_nodes(call: BoundOp) -> list[fx.Node]:
    """Those of the subgraphs that it takes, as a region under `torch.autocast` does."""
    subgraphs = [arg for arg in call.args if isinstance(arg, fx.GraphModule)]
    return [n for each in subgraphs for m in each.modules() for n in m.graph.nodes]  # type: ignore[union-attr]


def _calls_hooks(call: BoundOp) -> bool:
    targets = [call.function, *(node.target for node in _inner_nodes(call))]
    return any(str(target).startswith(f"memfit.{hooks.NAME}") for target in targets)


def _traits(call: BoundOp) -> tuple[str, tuple[int, ...], bool, bool]:
    """An op's name, the operands that it writes to, whether it is ordered, and if it may alias."""
    function, operands = call.function, tuple(operands_in((call.args, call.kwargs)))
    if not hasattr(function, "tags"):  # Python's arithmetic, or an op that takes subgraphs
        inner = [op_info(n.target) for n in _inner_nodes(call) if hasattr(n.target, "tags")]
        writes = any(role in WRITES for info in inner for role in info.roles.values())
        is_ordered = writes or any(info.is_random for info in inner)
        return function.__name__, operands if writes else (), is_ordered, True

    info, schema = op_info(function), _torch.schema_of(function)
    if info.name == f"memfit::{fused.NAME}":
        return fused.NAME, (), False, False
    if _calls_hooks(call):
        return hooks.NAME, tuple(operands_in(call.args[0])), True, True
    places: dict[int | str, Any] = dict(enumerate(call.args)) | call.kwargs
    roles = info.roles_for(call.args, call.kwargs)
    written = [arg for place, arg in places.items() if roles.get(place) in WRITES]
    is_random = draws(info, call.args, call.kwargs) and call.named.get("training") is not False
    is_random = is_random and call.named.get("train") is not False
    is_ordered = is_random or not info.is_aten or not schema.returns
    return info.base_name, tuple(operands_in(written)), is_ordered, may_alias(info)

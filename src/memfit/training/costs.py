"""What each op, backward node and codec of a call costs, measured alone on scratch tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.measure.bench import Bench, Cost
from memfit.plan import Code
from memfit.rules import Codec
from memfit.tape.layout import Layout, allocated_bytes, flat, zeros
from memfit.tape.replay import replay, replaying
from memfit.tape.values import Op, Ref, Value, refs_in
from memfit.training.call import Call
from memfit.training.graph import is_accumulator
from memfit.training.handles import Handle, Untouched

Result = TypeVar("Result")
Expected = tuple[tuple[int, ...], torch.dtype] | None
_INDICES = (torch.int64, torch.int32, torch.bool)


class Flow(NamedTuple):
    """One gradient that a node passes on."""

    layout: Layout
    block: int
    """Which storage it lies in, counting the incoming gradients' first and then the new ones."""
    is_view: bool
    is_same: bool
    """Whether it is the incoming tensor itself."""


class Effect(NamedTuple):
    """What running a node does to memory."""

    flows: tuple[Flow | None, ...]
    new_blocks: tuple[int, ...]
    cost: Cost


class Costs:
    def __init__(self, call: Call, bench: Bench) -> None:
        self.call, self.bench = call, bench
        self._real = dict(call.shelf.sources)
        for buffer, storage in call.tape.living():
            if buffer.born is None:
                self._real[buffer.value.index] = storage

    def copy_seconds(self, nbytes: int, device: torch.device) -> float:
        sample = 2**18

        def measure() -> float:
            return self.bench.cost(zeros(sample, device).clone, device).seconds

        return self.bench.once(("copy", device), measure) * (0.5 + nbytes / sample)

    def op(self, op: Op) -> Cost:
        values = self.call.tape.values
        device = values[op.outputs[0]].device if op.outputs else None
        if device is None:
            return Cost(0.0, 0)
        guess = Cost(2 * self.copy_seconds(sum(values[v].nbytes for v in op.outputs), device), 0)
        if op.args is None or any(values[new].is_source for _, new in op.written):
            return guess

        def measure() -> Cost:
            storages = self._storages([ref for ref in refs_in(op) if ref.value >= 0], op)
            return self.bench.cost(lambda: replay(op, storages, check=False), device)

        key = op.func, op.grad_enabled, _hashable((op.args, sorted(op.kwargs.items())))
        return self._try(key, measure) or guess

    def _storages(self, refs: list[Ref], op: Op | None = None) -> dict[int, UntypedStorage]:
        """Real weights and indices where they are at hand and only read, and scratch elsewhere."""
        written = {old for old, _ in op.written} if op else set()
        storages: dict[int, UntypedStorage] = {}
        for value, layout, offset in sorted(refs, key=_reach, reverse=True):
            real = self._real.get(value)
            if real is None and layout.dtype in _INDICES:
                real = self.call.shelf.whole.get(value)
            reach = _reach(Ref(value, layout, offset))
            if real is not None and value not in written and real.nbytes() >= reach:
                storages.setdefault(value, real)
            elif value not in storages:
                storages[value] = _scratch(layout, reach)
        return storages

    def code(self, codec: Codec, value: Value) -> Code:
        nbytes, device = value.nbytes, value.device

        def measure() -> Code:
            code = flat(zeros(codec.code_bytes(nbytes), device), torch.uint8)
            decoding = self.bench.cost(lambda: codec.decode(code, nbytes), device)
            data = codec.decode(code, nbytes)
            encoding = self.bench.cost(lambda: codec.encode(data), device)
            workspace = max(encoding.workspace, decoding.workspace)
            size = allocated_bytes(len(code), device)
            return Code(size, codec.exact, encoding.seconds, decoding.seconds, workspace)

        return self.bench.once((codec, nbytes, device), _in_replay(measure))

    def node(self, node: Any, incoming: Sequence[Layout | None]) -> Effect:
        expected = tuple(
            None if successor is None else _torch.gradient_expected(successor, position)
            for successor, position in node.next_functions
        )
        packed = _torch.all_packed(node)
        layouts = tuple(map(self._layout_of, packed))
        if not any(incoming):
            return Effect((None,) * len(expected), (), Cost(0.0, 0))
        device = next(layout.device for layout in incoming if layout)
        # Other nodes may have state, and other people's hooks may do anything.
        if _torch.is_generated(node) and not is_accumulator(node) and all(layouts):
            settings = _hashable(_torch.all_settings(node))
            key = type(node).__name__, tuple(incoming), layouts, expected, settings
            effect = self._try(key, lambda: self._run(node, incoming, packed, expected, device))
            if effect:
                return effect
        return self._estimate(incoming, expected, device)

    def _layout_of(self, packed: Any) -> Layout | None:
        if isinstance(packed, Handle):
            return packed.saved.layout
        tensor = packed.witness.tensor if isinstance(packed, Untouched) else packed
        if not isinstance(tensor, Tensor) or not _torch.is_ordinary(tensor):
            return None
        layout = Layout.of(tensor)
        is_scalar = tensor.dim() == 0
        intact = tensor.untyped_storage().nbytes() >= layout.span
        return layout if intact and (isinstance(packed, Untouched) or is_scalar) else None

    def _run(
        self,
        node: Any,
        incoming: Sequence[Layout | None],
        packed: list[Any],
        expected: tuple[Expected, ...],
        device: torch.device,
    ) -> Effect:
        handles = [h for h in packed if isinstance(h, Handle) and h.saved.need != "shape"]
        refs = [Ref(h.saved.buffer.value.index, h.saved.layout, h.saved.offset) for h in handles]
        storages = self._storages(refs)
        gradients = [layout and layout.view(_scratch(layout, layout.span)) for layout in incoming]

        def run() -> list[Tensor | None]:
            results = node(*gradients)
            results = list(results) if isinstance(results, tuple) else [results]
            for position, form in enumerate(expected):
                results[position] = _as_expected(results[position], form)
            return results

        try:
            for handle, ref in zip(handles, refs, strict=True):
                handle.ready = storages[ref.value]
            latest: list[tuple[tuple[Flow | None, ...], tuple[int, ...]]] = []
            cost = self.bench.cost(
                run, device, lambda results: latest.append(_flows(gradients, results))
            )
            return Effect(*latest[0], cost)
        finally:
            for handle in handles:
                handle.ready = None

    def _estimate(
        self,
        incoming: Sequence[Layout | None],
        expected: tuple[Expected, ...],
        device: torch.device,
    ) -> Effect:
        """A new tensor for each gradient, and two temporaries as large as the largest."""
        flows: list[Flow | None] = []
        blocks: list[int] = []
        for form in expected:
            layout = form and Layout.contiguous(*form, device)
            flows.append(layout and Flow(layout, len(incoming) + len(blocks), False, False))
            blocks += [allocated_bytes(layout.nbytes, device)] if layout else []
        largest = max([*blocks, *(layout.nbytes for layout in incoming if layout)])
        cost = Cost(self.copy_seconds(sum(blocks) + 2 * largest, device), 2 * largest)
        return Effect(tuple(flows), tuple(blocks), cost)

    def _try(self, key: Hashable, measure: Callable[[], Result]) -> Result | None:
        """None if the kernel turns scratch data down, as a Cholesky factorization does."""

        def attempt() -> Result | None:
            try:
                return measure()
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, IndexError, ValueError, TypeError):
                return None

        return self.bench.once(key, _in_replay(attempt))


def _in_replay(measure: Callable[[], Result]) -> Callable[[], Result]:
    def run() -> Result:
        with replaying():
            return measure()

    return run


def _reach(ref: Ref) -> int:
    return ref.offset * ref.layout.dtype.itemsize + ref.layout.span


def _scratch(layout: Layout, nbytes: int) -> UntypedStorage:
    """Zero is a valid index, and a half is in the domain of nearly every function."""
    fill = 0.5 if layout.dtype.is_floating_point else 0
    count = -(-nbytes // layout.dtype.itemsize)
    return torch.full((count,), fill, dtype=layout.dtype, device=layout.device).untyped_storage()


def _hashable(arg: Any) -> Hashable:
    if isinstance(arg, Ref):
        return arg.layout
    if isinstance(arg, list | tuple):
        return tuple(map(_hashable, arg))
    return None if isinstance(arg, torch.Generator) or not isinstance(arg, Hashable) else arg


def _as_expected(gradient: Tensor | None, form: Expected) -> Tensor | None:
    """What the engine does to a node's result: undo broadcasting, and convert the dtype."""
    if gradient is None or form is None:
        return None
    size, dtype = form
    gradient = gradient if gradient.shape == size else gradient.sum_to_size(size)
    return gradient if gradient.dtype == dtype else gradient.to(dtype)


def _flows(
    incoming: Sequence[Tensor | None], results: list[Tensor | None]
) -> tuple[tuple[Flow | None, ...], tuple[int, ...]]:
    places = {
        _torch.address_of(gradient.untyped_storage()): place
        for place, gradient in enumerate(incoming)
        if gradient is not None
    }
    flows: list[Flow | None] = []
    blocks: list[int] = []
    for result in results:
        if result is None:
            flows.append(None)
            continue
        tensor = result.coalesce().values() if result.is_sparse else result
        storage = tensor.untyped_storage()
        if _torch.address_of(storage) not in places:
            places[_torch.address_of(storage)] = len(incoming) + len(blocks)
            blocks.append(allocated_bytes(storage.nbytes(), storage.device))
        is_same = any(result is gradient for gradient in incoming)
        is_view = _torch.base_of(tensor) is not None
        flows.append(Flow(Layout.of(tensor), places[_torch.address_of(storage)], is_view, is_same))
    return tuple(flows), tuple(blocks)

"""What each op, backward node and codec of a call costs, measured alone on scratch tensors."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.measure.bench import Bench, Cost, Kernel
from memfit.plan import Code
from memfit.rules import Codec
from memfit.tape.layout import Layout, allocated_bytes, flat, zeros
from memfit.tape.replay import replay
from memfit.tape.values import Op, Ref, Value
from memfit.training.call import Call
from memfit.training.handles import Handle, Untouched

Expected = tuple[tuple[int, ...], torch.dtype] | None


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
        self._real = call.shelf.sources | call.shelf.whole
        for buffer, storage in call.tape.living():
            self._real[buffer.value.index] = storage

    def copy_seconds(self, nbytes: int, device: torch.device) -> float:
        sample = 2**16
        cost = self.bench.cost(
            ("copy", device), lambda: Kernel(zeros(sample, device).clone, sample), device
        )
        return (cost.seconds if cost else 1e-5) * (1 + nbytes / sample / 2)

    def op(self, op: Op) -> Cost:
        values = self.call.tape.values
        if not op.outputs:
            return Cost(0.0, 0)
        device, cost = values[op.outputs[0]].device, None

        def prepare() -> Kernel:
            refs = [ref for ref in op.refs if ref.value >= 0]
            storages, scratch_bytes = self._storages(refs, {old for old, _ in op.written})
            views = {ref: ref.layout.view(storages[ref.value], ref.offset) for ref in refs}
            return Kernel(partial(replay, op, views.__getitem__), scratch_bytes)

        if op.args is not None and not any(values[new].is_source for _, new in op.written):
            arguments = _hashable((op.args, sorted(op.kwargs.items())))
            key = op.func, op.grad_enabled, op.settings, arguments, op.shortcut
            cost = self.bench.cost(key, prepare, device)
        nbytes = sum(values[value].nbytes for value in op.outputs)
        return cost or Cost(2 * self.copy_seconds(nbytes, device), 0)

    def code(self, codec: Codec, value: Value) -> Code | None:
        nbytes, device = value.nbytes, value.device
        size = codec.code_bytes(nbytes)

        def decoder() -> Kernel:
            code = flat(zeros(size, device), torch.uint8)
            return Kernel(lambda: codec.decode(code, nbytes), size)

        def encoder() -> Kernel:
            data = decoder().run()
            return Kernel(lambda: codec.encode(data), nbytes)

        decoding = self.bench.cost(("decode", codec, nbytes, device), decoder, device)
        encoding = self.bench.cost(("encode", codec, nbytes, device), encoder, device)
        if encoding is None or decoding is None:
            return None
        workspace = max(encoding.workspace, decoding.workspace)
        size = allocated_bytes(size, device)
        return Code(size, codec.exact, encoding.seconds, decoding.seconds, workspace)

    def node(self, node: Any, incoming: Sequence[Layout | None]) -> Effect:
        expected = tuple(
            None if successor is None else _torch.gradient_expected(successor, position)
            for successor, position in node.next_functions
        )
        if not any(incoming):
            return Effect((None,) * len(expected), (), Cost(0.0, 0))
        device = next(layout.device for layout in incoming if layout)
        packed = _torch.all_packed(node)
        layouts = tuple(map(self._layout_of, packed))
        # Other nodes may have state, and other people's hooks may do anything.
        if _torch.is_generated(node) and all(layouts):
            handles = [h for h in packed if isinstance(h, Handle) and h.saved.need != "shape"]
            settings = _hashable(_torch.all_settings(node))
            key = type(node).__name__, tuple(incoming), layouts, expected, settings
            prepare = partial(self._node_kernel, node, incoming, handles, expected)
            if cost := self.bench.cost(key, prepare, device):
                flows, new_blocks = cost.description
                return Effect(flows, new_blocks, cost)
        return self._estimate(incoming, expected, device)

    def _storages(
        self, refs: list[Ref], written: Collection[int] = ()
    ) -> tuple[dict[int, UntypedStorage], int]:
        """The real data where it is at hand and only read, and scratch elsewhere; and its bytes."""
        storages: dict[int, UntypedStorage] = {}
        scratch_bytes = 0
        for ref in sorted(refs, key=_reach, reverse=True):
            # A recurrent kernel's backward writes to the bytes that its forward saved.
            is_read_only = ref.value not in written and ref.layout.dtype != torch.uint8
            real = self._real.get(ref.value) if is_read_only else None
            if real is not None and real.nbytes() >= _reach(ref):
                storages.setdefault(ref.value, real)
            elif ref.value not in storages:
                storages[ref.value] = _scratch(ref.layout, _reach(ref))
                scratch_bytes += _reach(ref)
        return storages, scratch_bytes

    def _layout_of(self, packed: Any) -> Layout | None:
        if isinstance(packed, Handle):
            return packed.saved.layout
        tensor = packed.tensor if isinstance(packed, Untouched) else packed
        if not isinstance(tensor, Tensor) or not _torch.is_ordinary(tensor):
            return None
        layout = Layout.of(tensor)
        is_scalar = tensor.dim() == 0
        intact = tensor.untyped_storage().nbytes() >= layout.span
        return layout if intact and (isinstance(packed, Untouched) or is_scalar) else None

    def _node_kernel(
        self,
        node: Any,
        incoming: Sequence[Layout | None],
        handles: list[Handle],
        expected: tuple[Expected, ...],
    ) -> Kernel:
        refs = [Ref(h.saved.buffer.value.index, h.saved.layout, h.saved.offset) for h in handles]
        storages, scratch_bytes = self._storages(refs)
        gradients = [layout and layout.view(_scratch(layout, layout.span)) for layout in incoming]

        def run() -> list[Tensor | None]:
            try:
                for handle, ref in zip(handles, refs, strict=True):
                    handle.ready = storages[ref.value]
                results = node(*gradients)
            finally:
                for handle in handles:
                    handle.ready = None
            results = list(results) if isinstance(results, tuple) else [results]
            for position, form in enumerate(expected):
                results[position] = _as_expected(results[position], form)
            return list(results)

        scratch_bytes += sum(layout.span for layout in incoming if layout)
        return Kernel(run, scratch_bytes, partial(_flows, gradients))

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


def _reach(ref: Ref) -> int:
    return ref.offset * ref.layout.dtype.itemsize + ref.layout.span


def _scratch(layout: Layout, nbytes: int) -> UntypedStorage:
    """Zero is a valid index, and nearly every function takes numbers between 0 and 1.

    Those vary, because a kernel that compares is faster on equal elements than on real ones.
    """
    count = -(-nbytes // layout.dtype.itemsize)
    if not layout.dtype.is_floating_point:
        return torch.zeros(count, dtype=layout.dtype, device=layout.device).untyped_storage()
    scratch = torch.empty(count, dtype=layout.dtype, device=layout.device)
    noise = _noise()
    rows, rest = divmod(count, len(noise))
    scratch[rest:].view(rows, len(noise)).copy_(noise)
    scratch[:rest].copy_(noise[:rest])
    return scratch.untyped_storage()


@cache
def _noise() -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).uniform(0.1, 0.9, 30_011).astype(np.float32))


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

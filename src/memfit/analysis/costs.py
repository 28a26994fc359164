"""What each op, backward node and codec of a call costs, measured alone on scratch tensors.

No formula predicts a kernel's workspace, and the real tensors have been dropped. So each is run on
made-up ones of the same layouts, once for all that are alike:

    op(addmm)               seconds, and the bytes that it takes beyond its result
    node(AddmmBackward0)    the same, and which of its gradients are new tensors or views
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.analysis import overheads
from memfit.analysis.accounting import Accounting
from memfit.analysis.bench import Bench, Cost, Kernel
from memfit.analysis.graph import op_name
from memfit.analysis.operands import Operands
from memfit.device import backend_of
from memfit.layout import Layout, zeros
from memfit.ops import op_info
from memfit.ops.backward_nodes import Expected, expected_by, run_formula
from memfit.ops.kinds import MASK_DTYPES
from memfit.ops.scratch import (
    Contents,
    contents_to_try,
    is_surely_accepted,
    scratch_storage,
)
from memfit.plan import Code
from memfit.rules import Storage
from memfit.runtime.handles import Handle, Passthrough
from memfit.runtime.state import CallState
from memfit.runtime.traffic import weight_read_by
from memfit.tape.records import OpRecord, TensorRef, ValueRecord
from memfit.tape.replay import replay

Result = TypeVar("Result")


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
    is_estimate: bool = False


class _NodeKey(NamedTuple):
    name: str
    incoming: tuple[Layout | None, ...]
    saved: tuple[Layout | None, ...]
    expected: tuple[Expected, ...]
    settings: Hashable


class Costs:
    def __init__(self, state: CallState, bench: Bench, counted: Accounting) -> None:
        self.state, self.bench, self.counted = state, bench, counted
        self.operands = Operands(state)
        self._known: dict[Hashable, Any] = {}
        self._met: set[Hashable] = set()

    def _remembered(self, key: Hashable, measure: Callable[..., Result], *args: Any) -> Result:
        """The bench is asked twice, which tells it what the step repeats. None is not kept."""
        if (result := self._known.get(key)) is None:
            result = measure(*args)
            if key in self._met:
                self._known[key] = result
            self._met.add(key)
        return result

    def copy_seconds(self, nbytes: int, device: torch.device) -> float:
        return self._remembered((nbytes, device), self.copies, 1, nbytes, device).seconds

    def copies(self, count: int, nbytes: int, device: torch.device) -> Cost:
        """Scaled from a sample. An accelerator's pace shows only in one that outlasts a launch."""
        is_queued = backend_of(device).is_asynchronous
        sample = 2 ** min(max(nbytes.bit_length() - 2, 16), 25) if is_queued else 2**16
        cost = self.bench.cost(
            ("copy", sample, device), lambda: Kernel(zeros(sample, device).clone, sample), device
        ) or Cost(1e-5, 0)
        if not is_queued:
            return Cost(count * cost.seconds * (1 + nbytes / sample / 2), 0)
        launch, slack = cost.seconds - cost.slack, cost.slack * nbytes / sample
        return Cost(count * (launch + slack), 0, slack=count * slack)

    def ops(self, ops: Sequence[OpRecord]) -> list[Cost]:
        """Ops that are alike get the same cost."""
        keys = [*map(self.key_of, ops)]
        alike: dict[Hashable, Cost] = {}
        for op, key in zip(ops, keys, strict=True):
            if key and (cost := self._remembered(key, self._measured_op, op, key)):
                alike[key] = cost
        return [alike.get(key) or self._estimated_op(op) for op, key in zip(ops, keys, strict=True)]

    def key_of(self, op: OpRecord) -> tuple[Hashable, ...] | None:
        """None for an op that must not run."""
        values = self.state.tape.values
        if weight_read_by(op):
            return None
        if op.args is None or any(values[new].is_source for _, new in op.written):
            return None
        # An op with no result at all is a check, which scratch tensors would fail.
        if not (op.created or op.written or (_read_by(op) and op_info(op.func).returns_a_number)):
            return None
        arguments = _hashable(op.args), _hashable(sorted(op.kwargs.items()))
        return op.func, op.grad_enabled, op.settings, arguments, op.shortcut, op.layouts

    def _device_of(self, op: OpRecord) -> torch.device:
        values = self.state.tape.values
        return values[op.outputs[0]].device if op.outputs else _read_by(op)[0].layout.device

    def _estimated_op(self, op: OpRecord) -> Cost:
        """Two copies of its results, and two temporaries as large as its largest tensor."""
        if weight_read_by(op):  # the link has its own timeline
            return Cost(overheads.RECORDER.replay / 2 * self.bench.view_seconds(), 0)
        may_run = self.key_of(op) is not None
        if not (may_run or op.outputs):
            return Cost(0.0, 0)
        device, read = self._device_of(op), [ref.layout for ref in _read_by(op)]
        nbytes = sum(self.state.tape.values[value].nbytes for value in op.outputs)
        largest = max([nbytes, *(layout.nbytes for layout in read)])
        workspace = 2 * self.counted(largest, device) + self._index_bytes(read) if may_run else 0
        return self.copies(2, nbytes, device)._replace(workspace=workspace)

    def _measured_op(self, op: OpRecord, key: tuple[Hashable, ...]) -> Cost | None:
        refs, info = _read_by(op), op_info(op.func)
        is_new_product = info.name in ("mm", "addmm") and op.created  # with `out=` it makes nothing
        if is_new_product and self.operands.lent(op.layouts[0], op.layouts[0].span):
            return self._measured_in_part(op)
        read, results = [ref.layout for ref in refs], [layout.size for layout in op.layouts]

        def prepare(contents: Contents) -> Kernel:
            storages, scratch_bytes = self.operands.storages(refs, contents, changed)
            views = {ref: ref.layout.view(storages[ref.value], ref.offset) for ref in refs}

            def run() -> list[Tensor]:
                tensors = replay(op, views.__getitem__)
                if info.name == "index" and [tensors[0].shape] != results:
                    raise ValueError("The mask selects another number of elements.")
                return tensors

            return Kernel(run, scratch_bytes)

        sizes = [layout.size for layout in read]
        choices = contents_to_try(info.name, read, sizes, results or sizes[:1])
        changed = {old for old, _ in op.written}
        if not self.may_try(info.name, refs, choices, changed):
            return None
        return self.first_accepted(key, prepare, choices, self._device_of(op))

    def _measured_in_part(self, op: OpRecord) -> Cost | None:
        """The product that gives the logits, from a sixteenth and an eighth of its rows."""
        assert op.args
        rows, found = op.layouts[0].size[0], []
        part = max(rows // 16, 1)
        if rows < 4:
            return None

        def cut(layout: Layout, count: int) -> Layout:
            is_cut = len(layout.size) == 2 and layout.size[0] == rows
            return layout._replace(size=(count, layout.size[1])) if is_cut else layout

        for count in (part, 2 * part):
            *by_rows, weight = op.args
            args = *(ref._replace(layout=cut(ref.layout, count)) for ref in by_rows), weight
            layouts = (cut(op.layouts[0], count),)
            own = replace(op, args=args, refs=args, layouts=layouts)
            if not ((key := self.key_of(own)) and (cost := self._measured_op(own, key))):
                return None
            found.append(cost)
        growth = max(found[1].workspace - found[0].workspace, 0) * (rows - part) // part
        seconds = found[1].seconds * rows / (2 * part)
        return Cost(seconds, found[0].workspace + growth, slack=found[1].slack * rows / (2 * part))

    def storing(self, way: Storage, value: ValueRecord) -> Code | None:
        key = way, value.nbytes, value.device
        return self._remembered(key, self._storing, *key)

    def _storing(self, way: Storage, nbytes: int, device: torch.device) -> Code | None:
        size = way.stored_bytes(nbytes)

        def getter() -> Kernel:
            payload = way.sample(nbytes, device)
            return Kernel(lambda: way.get(payload, nbytes), size)

        def putter() -> Kernel:
            data = getter().run()
            return Kernel(lambda: way.put(data), nbytes)

        getting = self.bench.cost(("get", way, nbytes, device), getter, device)
        putting = self.bench.cost(("put", way, nbytes, device), putter, device)
        if putting is None or getting is None:
            return None
        workspace = self.counted(max(putting.workspace, getting.workspace), device)
        size = self.counted(size, device)
        return Code(size, way.exact, putting.seconds, getting.seconds, workspace)

    def node(self, node: Any, incoming: Sequence[Layout | None]) -> Effect:
        expected = expected_by(node)
        if not any(incoming):
            return Effect((None,) * len(expected), (), Cost(0.0, 0))
        device = next(layout.device for layout in incoming if layout)
        layouts = tuple(map(self._layout_of, _torch.all_packed(node)))
        # Other nodes may have state, and other people's hooks may do anything.
        if _torch.is_generated(node) and all(layouts):
            settings = _hashable(_torch.all_settings(node))
            key = _NodeKey(type(node).__name__, tuple(incoming), layouts, expected, settings)
            if effect := self._remembered(key, self._measured_node, node, key, device):
                return effect
        is_index = type(node).__name__.startswith(("Index", "Masked"))
        estimate = self._estimate(
            incoming, expected, device, self._index_bytes(layouts) if is_index else 0
        )
        inner = _torch.wrapped_node(node)
        if inner is None or (form := _torch.gradient_expected(inner, 0)) is None:
            return estimate
        # For an in-place op on a view, its node runs on a copy of that part of the gradient.
        part = Layout.contiguous(*form, device)
        _, blocks, cost, _ = self.node(inner, [part])
        workspace = max(part.nbytes + sum(blocks) + cost.workspace, estimate.cost.workspace)
        return estimate._replace(cost=estimate.cost._replace(workspace=workspace))

    def _measured_node(self, node: Any, key: _NodeKey, device: torch.device) -> Effect | None:
        name, packed = op_name(key.name, is_generated=True), _torch.all_packed(node)
        choices = contents_to_try(
            name,
            [layout for layout in key.saved if layout],
            [form and form[0] for form in key.expected],
            [layout.size for layout in key.incoming if layout],
        )
        prepare = partial(self._node_kernel, node, key.incoming, packed, key.expected)
        is_safe = self.may_try(name, list(refs_of(packed).values()), choices)
        if not (is_safe and (cost := self.first_accepted(key, prepare, choices, device))):
            return None
        flows, new_blocks = cost.description
        return Effect(flows, tuple(self.counted(*block) for block in new_blocks), cost)

    def first_accepted(
        self,
        key: tuple[Hashable, ...],
        prepare: Callable[[Contents], Kernel],
        choices: list[Contents],
        device: torch.device,
    ) -> Cost | None:
        for contents in choices:
            if cost := self.bench.cost((*key, contents), partial(prepare, contents), device):
                return cost._replace(workspace=self.counted(cost.workspace, device))
        return None

    def may_try(
        self,
        name: str,
        refs: list[TensorRef],
        choices: list[Contents],
        written: Collection[int] = (),
    ) -> bool:
        """On the host a kernel that rejects its inputs raises. On an accelerator it is fatal."""
        is_aten = "::" not in name  # any other may follow a made-up offset out of bounds
        if is_aten and not any(backend_of(ref.layout.device).is_asynchronous for ref in refs):
            return True
        real = self.operands.usable(refs, choices[0], written)
        made_up = [ref.layout for ref in refs if ref.value not in real]
        return len(choices) == 1 and is_surely_accepted(name, made_up)

    def _index_bytes(self, layouts: Sequence[Layout | None]) -> int:
        """What the masks among these take, if a kernel turns them into indices."""
        masks = [layout for layout in layouts if layout and layout.dtype in MASK_DTYPES]
        masks = [mask for mask in masks if len(mask.size) > 1 or mask.dtype == torch.bool]
        return sum(self.counted(8 * len(mask.size) * mask.nbytes, mask.device) for mask in masks)

    def _layout_of(self, packed: Any) -> Layout | None:
        if isinstance(packed, Handle):
            return packed.saved.layout
        tensor = packed.tensor if isinstance(packed, Passthrough) else packed
        if not isinstance(tensor, Tensor) or not _torch.is_ordinary(tensor):
            return None
        layout = Layout.of(tensor)
        is_scalar = tensor.dim() == 0
        intact = tensor.untyped_storage().nbytes() >= layout.span
        return layout if intact and (isinstance(packed, Passthrough) or is_scalar) else None

    def _node_kernel(
        self,
        node: Any,
        incoming: Sequence[Layout | None],
        packed: list[Any],
        expected: tuple[Expected, ...],
        contents: Contents,
    ) -> Kernel:
        refs = refs_of(packed)
        storages, scratch_bytes = self.operands.storages(list(refs.values()), contents)
        gradients = self.operands.gradients_to_read(incoming, storages.values())
        stand_ins = {}
        for each in packed:
            if isinstance(each, Passthrough) and contents.applies_to(Layout.of(each.tensor)):
                stand_ins[each] = _scratch_tensor(Layout.of(each.tensor))
                contents.fill(stand_ins[each])

        def run() -> list[Tensor | None]:
            try:
                for passthrough, tensor in stand_ins.items():
                    passthrough.stand_in = tensor
                return run_node(node, gradients, refs, storages, expected)
            finally:
                for passthrough in stand_ins:
                    passthrough.stand_in = None

        scratch_bytes += sum(layout.span for layout in incoming if layout)
        return Kernel(run, scratch_bytes, partial(flows_of, gradients))

    def _estimate(
        self,
        incoming: Sequence[Layout | None],
        expected: tuple[Expected, ...],
        device: torch.device,
        index_bytes: int,
    ) -> Effect:
        """A new tensor for each gradient, and two temporaries as large as the largest."""
        flows: list[Flow | None] = []
        blocks: list[int] = []
        for form in expected:
            layout = form and Layout.contiguous(*form, device)
            flows.append(layout and Flow(layout, len(incoming) + len(blocks), False, False))
            blocks += [self.counted(layout.nbytes, device)] if layout else []
        largest = max([*blocks, *(self.counted.of(layout) for layout in incoming if layout)])
        cost = Cost(self.copy_seconds(sum(blocks) + 2 * largest, device), 2 * largest + index_bytes)
        return Effect(tuple(flows), tuple(blocks), cost, is_estimate=True)


def run_node(
    node: Any,
    gradients: Sequence[Tensor | None],
    refs: Mapping[Handle, TensorRef],
    storages: Mapping[int, UntypedStorage],
    expected: Sequence[Expected],
) -> list[Tensor | None]:
    """Outside the engine, with these storages for its saved tensors."""
    try:
        for handle, ref in refs.items():
            handle.ready = storages[ref.value]
        return run_formula(node, gradients, expected)
    finally:
        for handle in refs:
            handle.ready = None


def _read_by(op: OpRecord) -> list[TensorRef]:
    return [ref for ref in op.refs if ref.value >= 0]


def refs_of(packed: list[Any]) -> dict[Handle, TensorRef]:
    """A stand-in that takes memory gets scratch too, or it would count as the node's workspace."""
    saves = {each: each.saved for each in packed if isinstance(each, Handle)}
    return {
        handle: TensorRef(saved.buffer.value.index, saved.layout, saved.offset)
        for handle, saved in saves.items()
        if saved.need != "shape" or not backend_of(saved.layout.device).has_free_zeros
    }


def _scratch_tensor(layout: Layout) -> Tensor:
    return layout.view(scratch_storage(layout, layout.span))


def _hashable(arg: Any) -> Hashable:
    if isinstance(arg, TensorRef):
        return arg.layout
    if isinstance(arg, (list, tuple)):
        return tuple(map(_hashable, arg))
    return None if arg.__hash__ is None or type(arg) is torch.Generator else arg


def flows_of(
    incoming: Sequence[Tensor | None], results: list[Tensor | None]
) -> tuple[tuple[Flow | None, ...], tuple[tuple[int, torch.device], ...]]:
    places = {
        _torch.address_of(gradient.untyped_storage()): place
        for place, gradient in enumerate(incoming)
        if gradient is not None
    }
    flows: list[Flow | None] = []
    blocks: list[tuple[int, torch.device]] = []
    for result in results:
        if result is None:
            flows.append(None)
            continue
        tensor = result.coalesce().values() if result.is_sparse else result
        storage = tensor.untyped_storage()
        if _torch.address_of(storage) not in places:
            places[_torch.address_of(storage)] = len(incoming) + len(blocks)
            blocks.append((storage.nbytes(), storage.device))
        is_same = any(result is gradient for gradient in incoming)
        is_view = _torch.base_of(tensor) is not None
        flows.append(Flow(Layout.of(tensor), places[_torch.address_of(storage)], is_view, is_same))
    return tuple(flows), tuple(blocks)

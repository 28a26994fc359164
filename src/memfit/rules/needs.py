"""The saving rules.

A slot rule says of one slot of one autograd node that backward reads only its shape, or only which
side of a limit each element is on. A value rule knows from the op that made a tensor that an exact
code can hold it, whoever saves it:

    relu(x)            # slot rule: one bit an element of the result
    x @ frozen         # slot rule: only the shape of `x`
    max_pool2d(x, 2)   # value rule: one byte for each index
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any, Literal

import torch

from memfit import _torch
from memfit.device import backend_of
from memfit.layout import Layout
from memfit.ops import kinds, op_info
from memfit.rules.bits import Limits
from memfit.rules.codec import Codec
from memfit.rules.masks import DropoutMask, Gate
from memfit.rules.storage import Storage
from memfit.rules.windows import WindowPositions
from memfit.tape.records import OpRecord, ValueRecord
from memfit.tape.tape import Tape

Need = Literal["whole", "shape"] | Codec
SlotRule = Callable[[Any, Layout], Need]
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _shape(node: Any, saved: Layout) -> Need:
    return "shape"


def _only_for(position: int) -> SlotRule:
    """For a factor of a product, which is read only for the gradient of the other factor."""
    return lambda node, saved: "shape" if node.next_functions[position][0] is None else "whole"


def _batch_norm_input(node: Any, saved: Layout) -> Need:
    return "whole" if _torch.setting_of(node, "training") else _only_for(1)(node, saved)


@functools.lru_cache(maxsize=256)
def _sound_gate(dtype: torch.dtype, device: torch.device, *limits: Any) -> Need:
    gate = Gate(dtype, Limits(*limits))
    return gate if gate.is_sound and gate.suits_kernels_of(device) else "whole"


def _gate(low: str | None = None, high: str | None = None, nan_passes: bool = True) -> SlotRule:
    """`low` and `high` name the node's settings. Without them the gate opens above zero."""

    def rule(node: Any, saved: Layout) -> Need:
        if saved.dtype not in _FLOATS or saved.negative:
            return "whole"
        lower = float(_torch.setting_of(node, low)) if low else 0.0
        upper = float(_torch.setting_of(node, high)) if high else None
        return _sound_gate(saved.dtype, saved.device, lower, upper, nan_passes)

    return rule


# The rule's name, the nodes that it covers, their overload's number, and a rule for each slot.
_TABLE: list[tuple[str, str, int, dict[str, SlotRule]]] = [
    ("conv", "Convolution", 0, {"input": _only_for(1), "weight": _only_for(0)}),
    ("linear", "Linear", 0, {"input": _only_for(1), "weight": _only_for(0)}),
    ("linear", "Mm Bmm", 0, {"self": _only_for(1), "mat2": _only_for(0)}),
    ("linear", "Addmm", 0, {"mat1": _only_for(2), "mat2": _only_for(1)}),
    ("batch_norm", "NativeBatchNorm CudnnBatchNorm", 0, {"input": _batch_norm_input}),
    ("relu", "Relu", 0, {"result": _gate()}),
    ("relu", "LeakyRelu", 0, {"self": _gate(nan_passes=False)}),
    ("relu", "LeakyRelu", 1, {"result": _gate(nan_passes=False)}),
    ("relu", "Hardtanh", 0, {"self": _gate("min_val", "max_val")}),
    ("relu", "Threshold", 0, {"self": _gate("threshold")}),
    ("relu", "Threshold", 1, {"self": _gate("threshold")}),
    ("max_pool", "MaxPool2DWithIndices MaxPool3DWithIndices", 0, {"self": _shape}),
    ("max_pool", "AdaptiveMaxPool2D AdaptiveMaxPool3D", 0, {"self": _shape}),
    ("avg_pool", "AvgPool2D AvgPool3D", 0, {"self": _shape}),
    ("avg_pool", "AdaptiveAvgPool2D AdaptiveAvgPool3D", 0, {"self": _shape}),
]
_names = dict.fromkeys([*(row[0] for row in _TABLE), "dropout"])
_slot_rules: dict[str, dict[str, tuple[str, SlotRule]]] = {
    f"{node}Backward{overload}": {slot: (name, rule) for slot, rule in slots.items()}
    for name, nodes, overload, slots in _TABLE
    for node in nodes.split()
}


def rule_names() -> tuple[str, ...]:
    return tuple(_names)


def add_rule(name: str, node: str, slot: str, rule: SlotRule) -> None:
    _names[name] = None
    _slot_rules.setdefault(node, {})[slot] = name, rule


def needs_of(node: Any, rules: Collection[str]) -> list[tuple[str, SlotRule]]:
    """Each slot of a node that one of these rules covers, with that rule."""
    slots = _slot_rules.get(type(node).__name__)
    if slots is None or not _torch.is_generated(node):
        return []
    return [(slot, rule) for slot, (name, rule) in slots.items() if name in rules]


def result_serves(node: Any, need: Need) -> bool:
    """Whether each element of the result is on the same side of a gate as that of the input."""
    name = type(node).__name__
    if name == "LeakyReluBackward0":
        return isinstance(need, Gate) and _torch.setting_of(node, "negative_slope") >= 0
    return name == "HardtanhBackward0" and isinstance(need, Gate)


def exact_codec(tape: Tape, value: ValueRecord, rules: Collection[str]) -> Codec | None:
    """An exact codec for a value, if the op that made it vouches for one."""
    if value.op is None or tape.ops[value.op].args is None:
        return None
    op = tape.ops[value.op]
    if "dropout" in rules and (dtype := _mask_dtype(tape, op, value)):
        return DropoutMask(dtype)
    if "max_pool" in rules and (1, value.index) in op.created:
        return _window_positions(op)
    return None


def resized_codec(codec: Storage, maker: Callable[[], OpRecord]) -> Storage | None:
    """For the same value at other sizes. `maker` gives the op that has made it."""
    return _window_positions(maker()) if isinstance(codec, WindowPositions) else codec


def _mask_dtype(tape: Tape, op: OpRecord, value: ValueRecord) -> torch.dtype | None:
    """The dtype of a value that is a dropout mask: Bernoulli draws, perhaps scaled."""
    name, args = op_info(op.func).name, op.args or ()
    if name == "native_dropout" and (1, value.index) in op.created:
        return torch.bool
    if name not in ("bernoulli_", "div_") or not args:
        return None
    layout: Layout = args[0].layout
    if layout.nbytes != value.nbytes or not layout.is_dense or layout.negative:
        return None
    if name == "bernoulli_":
        return layout.dtype if layout.dtype in _FLOATS else None
    draws = tape.values[args[0].value]
    if draws.op is None or op.kwargs or not (isinstance(args[1], float) and args[1] > 0):
        return None
    drawn_as = _mask_dtype(tape, tape.ops[draws.op], draws)
    return drawn_as if drawn_as == layout.dtype else None


def _window_positions(op: OpRecord) -> Codec | None:
    info, args = op_info(op.func), op.args or ()
    adaptive = info.name in kinds.ADAPTIVE_MAX_POOLS
    if not adaptive and info.name not in kinds.MAX_POOLS:
        return None
    dims = 2 if "2d" in info.name else 3
    layout = op.layouts[1]
    plane, pooled = tuple(args[0].layout.size[-dims:]), layout.size[-dims:]

    def setting(name: str, default: list[int]) -> list[int]:
        given = info.argument(name, args, op.kwargs) or default
        return list(given) * (dims // len(given))

    if adaptive:
        pairs = list(zip(plane, pooled, strict=True))
        starts: tuple[Any, ...] = tuple(
            tuple(place * size // count for place in range(count)) for size, count in pairs
        )
        taps = tuple(range(min(-(-size // max(count, 1)) + 1, size)) for size, count in pairs)
    else:
        kernel, dilation = setting("kernel_size", []), setting("dilation", [1])
        if backend_of(layout.device).is_asynchronous and max(dilation) > 1:
            return None  # a window may hold nothing but padding, and checking would mean waiting
        along = zip(setting("padding", [0]), setting("stride", kernel), pooled, strict=True)
        starts = tuple(range(-pad, count * step - pad, step) for pad, step, count in along)
        taps = tuple(range(0, k * step, step) for k, step in zip(kernel, dilation, strict=True))
    codec = WindowPositions(layout, plane, starts, taps)
    return codec if codec.window < 2**15 else None

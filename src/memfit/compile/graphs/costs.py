"""What a kernel costs.

Its seconds are estimated from the bytes that it moves and the arithmetic that it does. Fused
kernels can't be timed before they are compiled, and estimates give every process the same plan,
which Inductor's cache then knows. No formula gives a library's workspace, so that is measured.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from memfit.compile.graphs import nodes
from memfit.compile.graphs.kernels import Kernel
from memfit.compile.graphs.nodes import Kind
from memfit.compile.graphs.sizes import Sizes, tensors_of
from memfit.device import backend_of
from memfit.layout import Layout
from memfit.ops import kinds, op_info
from memfit.ops.scratch import is_surely_accepted, scratch_storage

Meter = Callable[[Hashable, Callable[[], Callable[[], Any]], torch.device], int | None]
"""Takes a key and a function that readies a kernel. Gives its workspace, or None if it refuses."""


class Pace(NamedTuple):
    """Only the ratios matter."""

    launch_seconds: float
    bytes_per_second: float
    flops_per_second: float


HOST_PACE, ACCELERATOR_PACE = Pace(5e-6, 2e10, 8e10), Pace(8e-6, 1.5e12, 1e14)
TRANSCENDENTAL_FLOPS, RANDOM_FLOPS = 60, 400
"""For one element, as the operations of a matrix product that take as long."""
ATTENTION_EFFICIENCY = 0.6
_SLOW = nodes.TRANSCENDENTAL | kinds.names("erf pow sin cos gelu silu _softmax _log_softmax")


def seconds(kernel: Kernel, sizes: Sizes) -> float:
    results = tensors_of(kernel.node)
    if not results:
        return 0.0
    pace = HOST_PACE if backend_of(results[0].device).is_host else ACCELERATOR_PACE
    written = sizes.nbytes(kernel.node)
    # A slice or a lookup reads no more than it returns.
    most = written if kernel.kind is Kind.POINTWISE else math.inf
    moved = written + sum(min(sizes.nbytes(each), 4 * most) for each in kernel.inputs)
    flops = sum(_flops(node, sizes) for node in kernel.inlined)
    return pace.launch_seconds + moved / pace.bytes_per_second + flops / pace.flops_per_second


def writing_seconds(tensor: fx.Node, sizes: Sizes) -> float:
    pace = HOST_PACE if backend_of(tensor.meta["val"].device).is_host else ACCELERATOR_PACE
    return sizes.nbytes(tensor) / pace.bytes_per_second


def _flops(node: fx.Node, sizes: Sizes) -> float:
    name, results = nodes.name_of(node), tensors_of(node)
    if not results or nodes.is_view(node):
        return 0
    count = math.prod(sizes.layout(results[0]).size)
    operands = [each for each in node.args if isinstance(each, fx.Node) and nodes.is_tensor(each)]
    shapes = [sizes.layout(each.meta["val"]).size for each in operands]
    if name in kinds.MATRIX_PRODUCTS:
        return 2 * count * shapes[-1][-2]
    if name == "convolution":
        is_transposed = node.args[6]
        return 2 * (math.prod(shapes[0]) if is_transposed else count) * math.prod(shapes[1][1:])
    if name == "convolution_backward":
        wanted: Any = node.args[-1]
        return 2 * sum(wanted[:2]) * math.prod(shapes[0]) * math.prod(shapes[2][1:])
    if kinds.is_attention(name):
        is_backward = "backward" in name
        query, key = shapes[is_backward : is_backward + 2]
        is_causal = op_info(node.target).argument("is_causal", node.args, dict(node.kwargs))
        products = (10 if is_backward else 4) * math.prod(query) * key[-2]
        return products * (0.7 if is_causal else 1) / ATTENTION_EFFICIENCY
    if name in nodes.COUNTER_BASED or nodes.is_random(node):
        return RANDOM_FLOPS * count
    return TRANSCENDENTAL_FLOPS * count * (name in _SLOW)


def workspace(kernel: Kernel, sizes: Sizes, meter: Meter, channels_last: bool) -> int:
    """The bytes that it takes besides the results that are used."""
    node = kernel.node
    if kernel.kind is not Kind.LIBRARY or not kernel.outputs or nodes.mutates(node):
        return 0
    unused = max(sizes.nbytes(node) - sum(map(sizes.nbytes, kernel.outputs)), 0)
    if not (nodes.name_of(node) and op_info(node.target).can_rerun):
        return unused

    def concrete(operand: fx.Node) -> Any:
        value = operand.meta.get("val")
        if not isinstance(value, Tensor):
            return sizes.number(value) if isinstance(value, torch.SymInt) else None
        layout = sizes.layout(value)
        is_image = len(layout.size) == 4 and kinds.is_convolution(nodes.name_of(node))
        return _as_channels_last(layout) if channels_last and is_image else layout

    operands = {operand: concrete(operand) for operand in node.all_input_nodes}
    layouts = [each for each in operands.values() if isinstance(each, Layout)]
    device = kernel.outputs[0].meta["val"].device
    # On an accelerator, a kernel that rejects made-up indices takes the device with it.
    is_safe = backend_of(device).is_host or is_surely_accepted(nodes.name_of(node), layouts)
    key = node.target, str(fx.map_arg((node.args, node.kwargs), operands.get))
    measured = meter(key, partial(_readied, node, operands), device) if is_safe else None
    if measured is None:
        return unused + sizes.nbytes(node)
    return unused + (sizes.counted(measured, device) if measured else 0)


def _as_channels_last(layout: Layout) -> Layout:
    _, channels, height, width = layout.size
    return layout._replace(stride=(height * width * channels, 1, width * channels, channels))


def _readied(node: fx.Node, operands: dict[fx.Node, Any]) -> Callable[[], Any]:
    made = {
        operand: each.view(scratch_storage(each, each.span)) if isinstance(each, Layout) else each
        for operand, each in operands.items()
    }
    args, kwargs = fx.map_arg(node.args, made.get), fx.map_arg(node.kwargs, made.get)
    operator: Any = node.target
    return partial(operator, *args, **kwargs)

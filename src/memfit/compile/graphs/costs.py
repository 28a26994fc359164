"""What a kernel costs.

Its seconds are estimated from the bytes that it moves and the arithmetic that it does, as
`ops/work.py` explains. No formula gives a library's workspace, so that is measured.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from memfit.compile.graphs import nodes
from memfit.compile.graphs.kernels import Kernel
from memfit.compile.graphs.nodes import Kind
from memfit.compile.graphs.sizes import Sizes, tensors_of
from memfit.device import backend_of
from memfit.layout import Layout
from memfit.ops import kinds, op_info, work
from memfit.ops.scratch import is_surely_accepted, scratch_storage

Meter = Callable[[Hashable, Callable[[], Callable[[], Any]], torch.device], int | None]
"""Takes a key and a function that readies a kernel. Gives its workspace, or None if it refuses."""


TRANSCENDENTAL_FLOPS, RANDOM_FLOPS = 60, 400
"""For one element, as the operations of a matrix product that take as long."""
ATTENTION_EFFICIENCY = 0.6
_SLOW = nodes.TRANSCENDENTAL | kinds.names("erf pow sin cos gelu silu _softmax _log_softmax")


def seconds(kernel: Kernel, sizes: Sizes) -> float:
    results = tensors_of(kernel.node)
    if not results:
        return 0.0
    rates = work.rates_on(results[0].device, is_compiled=True)
    written = sizes.nbytes(kernel.node)
    # A slice or a lookup reads no more than it returns.
    most = written if kernel.kind is Kind.POINTWISE else math.inf
    moved = written + sum(min(sizes.nbytes(each), 4 * most) for each in kernel.inputs)
    flops = sum(_flops(node, sizes) for node in kernel.inlined)
    return rates.call_seconds + moved / rates.bytes + flops / rates.flops


def writing_seconds(tensor: fx.Node, sizes: Sizes) -> float:
    return sizes.nbytes(tensor) / work.rates_on(tensor.meta["val"].device, is_compiled=True).bytes


def _flops(node: fx.Node, sizes: Sizes) -> float:
    name, results = nodes.name_of(node), tensors_of(node)
    if not results or nodes.is_view(node):
        return 0
    result = sizes.layout(results[0]).size
    operands = [each for each in node.args if isinstance(each, fx.Node) and nodes.is_tensor(each)]
    shapes = [sizes.layout(each.meta["val"]).size for each in operands]
    if name in kinds.MATRIX_PRODUCTS or name == "convolution":
        is_transposed = name == "convolution" and bool(node.args[6])
        return work.flops(name, shapes, result, is_transposed)
    if name == "convolution_backward":
        wanted: Any = node.args[-1]
        return sum(wanted[:2]) * work.flops("convolution", shapes[1:], shapes[0])
    if kinds.is_attention(name):
        is_backward = "backward" in name
        is_causal = op_info(node.target).argument("is_causal", node.args, dict(node.kwargs))
        products = (2.5 if is_backward else 1) * work.flops(name, shapes[is_backward:], result)
        return products * (0.7 if is_causal else 1) / ATTENTION_EFFICIENCY
    if name in nodes.COUNTER_BASED or nodes.is_random(node):
        return RANDOM_FLOPS * math.prod(result)
    return TRANSCENDENTAL_FLOPS * math.prod(result) * (name in _SLOW)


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

"""Forms of an op that write into a tensor which is there already, with the same bits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from memfit import _torch
from memfit.inference.program import Call, Op, Operand, Program
from memfit.layout import Layout

aten = torch.ops.aten
_ALSO_POINTWISE = ("relu6", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu", "selu", "gelu")
_WRITING_OUT = ("mm", "bmm", "addmm", "cat", "avg_pool2d", "softmax")
_EXACT = ("relu", "add", "sub", "mul", "div", "neg", "abs", "clamp", "maximum", "minimum")
"""These round alike in vector and in scalar code, between which an output's strides decide."""


def is_pointwise(op: Op) -> bool:
    if not isinstance(op.call, Call) or not _torch.is_aten(op.call.function) or op.is_ordered:
        return False
    return op.name in _ALSO_POINTWISE or torch.Tag.pointwise in op.call.function.tags


def in_place_form(
    program: Program, op: Op, free: Collection[int]
) -> tuple[Callable[..., Any], int] | None:
    """A call that overwrites one of the `free` operands, and which one."""
    result = _plain_result(program, op)
    fitting = [position for position in free if program.layouts[op.reads[position]] == result]
    if result is None or not fitting or not isinstance(op.call, Call):
        return None
    args = op.call.args
    if op.name == "batch_norm" and result.device.type == "cpu" and not op.named["training"]:
        return (Call(_batch_norm_in_place, args[:-1], {}), 0) if 0 in fitting else None
    form = _sibling(op.call.function, f"{op.name}_", ()) if is_pointwise(op) else None
    if form and 0 in fitting and args[0] == Operand(0):
        return Call(form, args, op.call.kwargs), 0
    if is_pointwise(op) and (into := writing_form(program, op)):
        return (lambda *operands: into(*operands, out=operands[fitting[0]])), fitting[0]
    return None


def writing_form(program: Program, op: Op, any_strides: bool = False) -> Callable[..., Any] | None:
    """A call that takes `out`, if the kernel truly writes there and does not just copy."""
    if _plain_result(program, op) is None or not isinstance(op.call, Call):
        return None
    if any_strides and (op.name not in _EXACT or op.named.get("alpha", 1) != 1):
        return None
    args, kwargs = op.call.args, op.call.kwargs
    if op.name == "relu":
        return Call(aten.clamp_min.out, (*args, 0), {})
    if op.name == "linear":
        x = program.layouts[op.reads[0]]
        is_fused = op.named["bias"] is not None and x and x == Layout.contiguous(x.size, *x[2:4])
        return Call(_linear_into, args, kwargs) if is_fused else None
    if not is_pointwise(op) and op.name not in _WRITING_OUT:
        return None
    form = _sibling(op.call.function, op.name, ("out",))
    return form and Call(form, args, kwargs)


def _plain_result(program: Program, op: Op) -> Layout | None:
    """That of an op with one new result, which casts nothing."""
    if op.returns_many or op.writes or op.is_ordered or (op.base is not None and not op.consumes):
        return None
    result, operands = program.layouts[op.results[0]], [program.layouts[v] for v in op.reads]
    if result is None or not result.is_dense or not result.dtype.is_floating_point:
        return None
    alike = all(each and each.dtype in (result.dtype, torch.bool) for each in operands)
    return result if alike else None


@functools.cache
def _sibling(function: Any, name: str, extra: tuple[str, ...]) -> Any:
    """The op of that name with the same arguments, and then the extra ones."""

    def signature(op: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in _torch.schema_of(op).arguments]

    if not _torch.is_aten(function) or not hasattr(aten, name):
        return None
    packet, wanted = getattr(aten, name), signature(function) + [(e, "Tensor") for e in extra]
    for other in (getattr(packet, overload) for overload in packet.overloads()):
        if signature(other) == wanted and torch.Tag.generated not in other.tags:
            return other
    return None


def _batch_norm_in_place(x: Tensor, *settings: Any) -> Tensor:
    if x.numel():
        unused = {"save_mean": x.new_empty(0), "save_invstd": x.new_empty(0)}
        aten.native_batch_norm.out(x, *settings, out=x, **unused)
    return x


def _linear_into(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor) -> Tensor:
    """`linear`'s own `out` adds the bias apart, which rounds differently."""
    if x.dim() < 2 or weight.dim() != 2 or bias.dim() != 1 or not x.is_contiguous():
        return torch.nn.functional.linear(x, weight, bias)
    rows = torch.addmm(bias, x.flatten(0, -2), weight.t(), out=out)
    return rows.view(*x.shape[:-1], len(weight))

"""Forms of an op that write into a tensor which is there already, with the same bits."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from memfit.device import backend_of
from memfit.inference.program import BoundOp, Operand, Program, ProgramOp
from memfit.layout import Layout
from memfit.ops.overloads import EXACT, in_place_overload, out_overload

aten = torch.ops.aten


def in_place_form(
    program: Program, op: ProgramOp, free: Collection[int]
) -> tuple[Callable[..., Any], int] | None:
    """A call that overwrites one of the `free` operands, and which one."""
    result = _plain_result(program, op)
    fitting = [position for position in free if program.layouts[op.reads[position]] == result]
    if result is None or not fitting or not isinstance(op.call, BoundOp):
        return None
    args = op.call.args
    is_eval_norm = op.name == "batch_norm" and not op.named["training"]
    if is_eval_norm and backend_of(result.device).batch_norm_runs_in_place:
        return (BoundOp(_batch_norm_in_place, args[:-1], {}), 0) if 0 in fitting else None
    if not op.info or not op.info.is_pointwise:
        return None
    if (form := in_place_overload(op.info)) and 0 in fitting and args[0] == Operand(0):
        return BoundOp(form, args, op.call.kwargs), 0
    if into := writing_form(program, op):
        return (lambda *operands: into(*operands, out=operands[fitting[0]])), fitting[0]
    return None


def writing_form(
    program: Program, op: ProgramOp, any_strides: bool = False
) -> Callable[..., Any] | None:
    """A call that takes `out`, if the kernel truly writes there and does not just copy."""
    if _plain_result(program, op) is None or not isinstance(op.call, BoundOp):
        return None
    if any_strides and (op.name not in EXACT or op.named.get("alpha", 1) != 1):
        return None
    args, kwargs = op.call.args, op.call.kwargs
    if op.name == "relu":
        return BoundOp(aten.clamp_min.out, (*args, 0), {})
    if op.name == "linear":
        x = program.layouts[op.reads[0]]
        is_fused = op.named["bias"] is not None and x and x == Layout.contiguous(x.size, *x[2:4])
        return BoundOp(_linear_into, args, kwargs) if is_fused else None
    form = op.info and out_overload(op.info)
    return BoundOp(form, args, kwargs) if form else None


def _plain_result(program: Program, op: ProgramOp) -> Layout | None:
    """That of an op with one new result, which casts nothing."""
    if op.returns_many or op.writes or op.is_ordered or (op.base is not None and not op.consumes):
        return None
    result, operands = program.layouts[op.results[0]], [program.layouts[v] for v in op.reads]
    if result is None or not result.is_dense or not result.dtype.is_floating_point:
        return None
    alike = all(each and each.dtype in (result.dtype, torch.bool) for each in operands)
    return result if alike else None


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

"""The forms of an op that write into a tensor which is there already."""

from __future__ import annotations

import functools
from typing import Any

import torch

from memfit import _torch
from memfit.ops.info import OpInfo, op_info
from memfit.ops.kinds import names

WRITING_OUT = names("mm bmm addmm cat avg_pool2d softmax")
"""Like pointwise ops, they write straight to `out`. Others may make a result, and copy it there."""
EXACT = names("relu add sub mul div neg abs clamp maximum minimum")
"""They round alike in vector and in scalar code, between which an output's strides decide."""


def in_place_overload(info: OpInfo) -> Any:
    """`add_.Tensor` for `add.Tensor`, or None."""
    return _sibling(info.func, "_", ()) if info.is_pointwise else None


def functional_overload(info: OpInfo) -> Any:
    """`add.Tensor` for `add_.Tensor`, or None."""
    func = _sibling(info.func, "", ()) if info.name != info.base_name else None
    return func if func and not info.is_random else None


def out_overload(info: OpInfo) -> Any:
    """`add.out` for `add.Tensor`, or None if that would only copy."""
    is_direct = info.is_pointwise or info.base_name in WRITING_OUT
    return _sibling(info.func, "", ("out",)) if is_direct else None


def writing_overload(info: OpInfo) -> tuple[Any, str] | None:
    """The same for a pointwise op, with that argument's name, which differs in backward's ops."""
    found = ((_sibling(info.func, "", (name,)), name) for name in ("out", "grad_input"))
    return next((each for each in found if each[0] and info.is_pointwise), None)


@functools.cache
def _sibling(func: Any, suffix: str, extra: tuple[str, ...]) -> Any:
    """The op with that suffix which takes the same arguments, and then the extra ones."""

    def signature(op: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in _torch.schema_of(op).arguments]

    packet = getattr(torch.ops.aten, op_info(func).base_name + suffix, None)
    if packet is None or not _torch.is_aten(func):
        return None
    wanted = signature(func) + [(name, "Tensor") for name in extra]
    for other in (getattr(packet, overload) for overload in packet.overloads()):
        if signature(other) == wanted and torch.Tag.generated not in other.tags:
            return other
    return None

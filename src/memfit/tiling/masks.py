"""Ops with a mask, written in terms of others that keep a deferred value deferred."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from memfit import _torch
from memfit.tiling.expressions import Call, Zeros
from memfit.tiling.indexing import SORTED_ROWS
from memfit.tiling.values import DeferredView

aten = torch.ops.aten
Dispatch = Callable[[Call], Any]


def rewritten(call: Call, dispatch: Dispatch) -> Any:
    """`x[mask]` for a mask over rows, or its gradient. None for any other op."""
    name = call.info.name
    if name not in ("index", "index_put") or not _is_deferred(target := call.args[0]):
        return None
    mask, size = call.args[1][0] if len(call.args[1]) == 1 else None, target.layout.size
    if not (isinstance(mask, Tensor) and _torch.is_ordinary(mask) and mask.dtype == torch.bool):
        return None
    if mask.dim() >= len(size) or mask.shape != size[: mask.dim()]:
        return None
    if mask.device != target.layout.device:
        return None
    flat, rest = mask.reshape(-1), size[mask.dim() :]

    def run(func: Any, *args: Any, **kwargs: Any) -> Any:
        call = Call(func, args, kwargs)
        return dispatch(call) if isinstance(args[0], DeferredView) else call.run()

    if name == "index":
        if not len(selected := flat.nonzero().squeeze(1)):
            return torch.empty((0, *rest), dtype=target.layout.dtype, device=mask.device)
        dense = run(aten.clone.default, target, memory_format=torch.contiguous_format)
        rows = run(aten.view.default, dense, [len(flat), *rest])
        return run(SORTED_ROWS, rows, selected)
    values = call.args[2]
    is_gradient = isinstance(target.expression, Zeros) and isinstance(values, DeferredView)
    if not (is_gradient and values.layout.size[1:] == rest):
        return None
    if not values.layout.size[0]:
        return target
    # Each row takes the last selected one's values. Those that were not selected are then cleared.
    spread = run(SORTED_ROWS, values, (flat.cumsum(0) - 1).clamp(0, values.layout.size[0] - 1))
    cleared = run(aten.masked_fill.Scalar, spread, ~flat.view(-1, *[1] * len(rest)), 0)
    return run(aten.view.default, cleared, list(size))


def _is_deferred(arg: Any) -> bool:
    return isinstance(arg, DeferredView) and arg.is_deferred

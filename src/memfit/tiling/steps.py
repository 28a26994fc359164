"""Which steps an op becomes, if it can run in tiles at all."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memfit import _torch
from memfit.layout import Layout
from memfit.ops import WRITES, OpInfo, kinds
from memfit.ops.cuts import named_dims, rule_for
from memfit.tape.replay import returned_tensors
from memfit.tiling.expressions import (
    Call,
    Cut,
    Expand,
    Expression,
    FirstProduct,
    Leaf,
    Pad,
    Product,
    Reshape,
    Slice,
    Step,
    Sum,
    Zeros,
)
from memfit.tiling.indexing import Join, Lookup, Scatter, SortedRows, is_lookup, is_scatter

META = torch.device("meta")
_BY_NAME: dict[str, type[Step]] = kinds.table(
    (kinds.RESHAPES | kinds.names("detach alias clone"), Reshape),
    ("slice select", Slice),
    ("slice_backward select_backward", Pad),
    ("expand", Expand),
    ("t transpose permute", Cut),
    ("zeros", Zeros),
    ("sorted_rows", SortedRows),
)
LOOKUPS = kinds.names("index_select gather index")
SCATTERS = kinds.names("scatter_add scatter_reduce index_add index_put")


class _Operand(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


def has_rule(info: OpInfo) -> bool:
    if not info.is_aten or info.is_random or info.reshapes_in_place:
        return False
    if info.name in _BY_NAME:
        return True
    writes = any(role in WRITES for role in info.roles.values())
    is_known = rule_for(info) is not None or info.name in LOOKUPS | SCATTERS
    return is_known and not (info.is_view or writes)


def steps_for(call: Call, device: torch.device) -> list[Step]:
    """One for each result. None at all if it needs whole tensors, or would raise an error."""
    operands = [item for item in call.items() if isinstance(item, Expression)]
    if not has_rule(call.info) or call.named.get("step", 1) != 1:
        return []
    if any(not each.numel or (each.size and each.layout.device != device) for each in operands):
        return []
    kind = _kind_of(call, operands)
    layouts = [layout._replace(device=device) for layout, _ in results_of(call)]
    if kind is None or any(0 in layout.size for layout in layouts):
        return []
    return [kind(call, output, layout) for output, layout in enumerate(layouts)]


def _kind_of(call: Call, operands: list[Expression]) -> type[Step] | None:
    name = call.info.name
    if name in kinds.MATRIX_PRODUCTS:
        return _kind_of_product(name, *operands[-2:])
    if name in ("sum", "mean") and isinstance(operands[0], Step):
        dims = named_dims(call.named.get("dim"), len(operands[0].size))
        return Cut if _sums_within_tiles(operands[0], dims) else Sum
    if name in ("cat", "stack"):
        return Join if len({len(each.size) for each in operands}) == 1 else None
    if name in LOOKUPS and is_lookup(call, operands):
        return Lookup
    if name in SCATTERS and is_scatter(call, operands):
        return Scatter
    return _BY_NAME.get(name, Cut)


def _sums_within_tiles(operand: Expression, dims: list[int]) -> bool:
    """Tiles are cut along the longest strides first."""
    strides = operand.layout.stride
    others = [strides[dim] for dim in operand.cuttable.difference(dims)]
    is_innermost = bool(others) and min(others) >= max(strides[dim] for dim in dims)
    return is_innermost or operand.cuttable.isdisjoint(dims)


def _kind_of_product(name: str, left: Expression, right: Expression) -> type[Step] | None:
    """It goes by rows if it can. Otherwise the tiles run along the dimension that it sums over."""
    rows, inner = len(left.size) - 2, len(left.size) - 1
    if isinstance(left, Leaf) and isinstance(right, Leaf):
        return FirstProduct
    sums_tiles = inner in left.cuttable and left.layout.stride[inner] > left.layout.stride[rows]
    if isinstance(right, Leaf) and rows in left.cuttable and not sums_tiles:
        return Cut
    suits_both = isinstance(left, Leaf) or isinstance(right, Leaf)
    suits_both |= sums_tiles and rows in right.cuttable
    return Product if suits_both and name in ("mm", "bmm") else None


def results_of(call: Call) -> tuple[tuple[Layout, int], ...]:
    """The layout of each, and its offset from that of the first operand."""
    typed = call.mapped(_typed, Expression | int | float | complex)
    return _on_meta(call.func, _hashable(typed.args), _hashable(tuple(typed.kwargs.items())))


class _Number(NamedTuple):
    """1, 1.0 and True are equal keys, but give other dtypes."""

    kind: type
    value: Any


def _typed(arg: Any) -> Hashable:
    return _Operand(*arg.layout[:3]) if isinstance(arg, Expression) else _Number(type(arg), arg)


def _hashable(arg: Any) -> Any:
    return tuple(map(_hashable, arg)) if type(arg) in (list, tuple) else arg


@functools.lru_cache(maxsize=4096)
def _on_meta(func: Any, args: Any, kwargs: Any) -> tuple[tuple[Layout, int], ...]:
    def real(arg: Any) -> Any:
        if isinstance(arg, _Number):
            return arg.value
        return torch.empty_strided(arg.size, arg.stride, dtype=arg.dtype, device=META)

    with _torch.without_dispatch_modes(), _torch.without_torch_function():
        call = Call(func, args, dict(kwargs)).mapped(real, _Operand | _Number)
        if "device" in call.info.positions:
            call.kwargs["device"] = META
        try:
            results: list[Tensor] = returned_tensors(call.run())
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError):
            return ()
        return tuple((Layout.of(each), int(each.storage_offset())) for each in results)

"""Along which dimensions an op can be cut, so that it runs part by part in less memory.

Ask about one dimension of the result. The answer has, for each tensor operand, the dimension to cut
in the same way, or None for an operand that stays whole. For `matmul` of (8, 5, 3) and (3, 4):

    dim=0    (0, None)    a slice of the batch needs that slice, and all of the weight
    dim=1    (1, None)    and so do some of the rows
    dim=2    None         no rule vouches for that, so the op runs whole

The rules go by the names in an exported graph, and by those of the kernels where they differ. The
caller sees to ops that write to an operand or draw random numbers, and to sizes among the
arguments, such as those of `expand`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from memfit.device import backend_of
from memfit.layout import Layout
from memfit.ops import kinds
from memfit.ops.info import OpInfo

Shape = tuple[int, ...]
Needs = tuple[int | None, ...] | None
Rule = Callable[[dict[str, Any], list[Shape], Shape, int], Needs]
"""Takes the op's arguments by name, its operands' shapes, its result's shape, and the dimension."""


def operand_dims(
    info: OpInfo, named: dict[str, Any], shapes: list[Shape], result: Shape, dim: int
) -> Needs:
    """`named` has every argument, and `shapes` has those of the tensors among them."""
    rule = rule_for(info)
    return rule(named, shapes, result, dim) if rule and shapes else None


def rule_for(info: OpInfo) -> Rule | None:
    return _broadcast if info.is_pointwise else RULES.get(family_of(info))


def family_of(info: OpInfo) -> str:
    """Its name without the 1d, 2d or 3d in it."""
    return re.sub(r"(?<=[a-z])[123]d", "", info.base_name)


def keeps_bits(info: OpInfo, named: dict[str, Any], result: Layout) -> bool:
    """Whether cutting a matrix into runs of sixteen rows, or of a multiple, changes no bit.

    It does for most pointwise ops on the CPU, whose scalar code for the end of a run may round
    differently from their vector code. An accelerator splits a sum by the number of rows.
    """
    if len(result.size) > 2 or result.dtype.is_complex:
        return False
    if info.name == "sum":
        return backend_of(result.device).is_host and named.get("dim") in ([1], [-1])
    if "softmax" in info.name:
        return named["dim"] in (1, -1)
    if info.name in kinds.ROUNDS_ONCE:
        return bool(named.get("alpha", 1) == 1)
    return info.name in kinds.POINTWISE_COPIES or info.name.startswith("nll_loss_")


def named_dims(given: int | Sequence[int] | None, rank: int) -> list[int]:
    """What a `dim` argument stands for. None of them means all."""
    dims = [given] if isinstance(given, int) else given or range(rank)
    return sorted({each % max(rank, 1) for each in dims})


def _aligned(shape: Shape, result: Shape, dim: int) -> int | None:
    own = dim - len(result) + len(shape)
    return own if own >= 0 and shape[own] == result[dim] else None


def _broadcast(named: dict[str, Any], shapes: list[Shape], result: Shape, dim: int) -> Needs:
    return tuple(_aligned(shape, result, dim) for shape in shapes)


def _first(shapes: list[Shape], dim: int, count: int = 1) -> Needs:
    """The first operands are cut, and the weights after them are whole."""
    return (*[dim] * min(count, len(shapes)), *[None] * (len(shapes) - count))


def _before(trailing: Callable[[dict[str, Any], list[Shape]], int], count: int = 1) -> Rule:
    """For an op that mixes its last so many dimensions."""

    def rule(named: dict[str, Any], shapes: list[Shape], result: Shape, dim: int) -> Needs:
        return (
            _first(shapes, dim, count) if dim < len(shapes[0]) - trailing(named, shapes) else None
        )

    return rule


def _listed(named: dict[str, Any], rank: int) -> list[int]:
    return named_dims(named.get("dim", named.get("dims")), rank)


def _along(named: dict[str, Any], shapes: list[Shape], result: Shape, dim: int) -> Needs:
    """For an op that mixes the dimensions it names, and may drop them."""
    rank = len(shapes[0])
    mixed = _listed(named, rank)
    if len(result) < rank:
        rest = [each for each in range(rank) if each not in mixed]
        return _first(shapes, rest[dim]) if len(rest) == len(result) else None
    return None if dim in mixed or len(result) != rank else _first(shapes, dim)


def _together(named: dict[str, Any], shapes: list[Shape], result: Shape, dim: int) -> Needs:
    """The same for operands that lie side by side."""
    if dim in _listed(named, len(result)) or any(len(s) != len(result) for s in shapes):
        return None
    return (dim,) * len(shapes) if all(shape[dim] == result[dim] for shape in shapes) else None


def _slice(named: dict[str, Any], shapes: list[Shape], result: Shape, dim: int) -> Needs:
    is_all = shapes == [result] and named["step"] == 1 and not named["start"]
    return (dim,) if is_all else _along(named, shapes, result, dim)


def _stack(named: dict[str, Any], shapes: list[Shape], result: Shape, dim: int) -> Needs:
    new = named["dim"] % len(result)
    return None if dim == new else (dim - (dim > new),) * len(shapes)


def _transpose(named: dict[str, Any], shapes: list[Shape], result: Shape, dim: int) -> Needs:
    one, other = named.get("dim0", -2) % len(result), named.get("dim1", -1) % len(result)
    return ({one: other, other: one}.get(dim, dim),)


def _matmul(named: dict[str, Any], shapes: list[Shape], result: Shape, dim: int) -> Needs:
    *added, left, right = shapes
    if min(len(left), len(right)) < 2 or dim == len(result) - 1:
        return None
    needs = [_aligned(shape, result, dim) for shape in (*added, left)]
    return *needs, None if dim == len(result) - 2 else _aligned(right, result, dim)


def _attention(named: dict[str, Any], shapes: list[Shape], result: Shape, dim: int) -> Needs:
    is_apart = dim < len(result) - (3 if named["enable_gqa"] else 2)
    return _broadcast(named, shapes, result, dim) if is_apart else None


def _einsum(named: dict[str, Any], shapes: list[Shape], result: Shape, dim: int) -> Needs:
    sources, arrow, target = named["equation"].replace(" ", "").partition("->")
    if not arrow or "." in sources:
        return None
    terms, letter = sources.split(","), target[dim]
    if any(term.count(letter) > 1 for term in terms):
        return None
    places = [(term.find(letter), shape) for term, shape in zip(terms, shapes, strict=True)]
    return tuple(at if at >= 0 and shape[at] == result[dim] else None for at, shape in places)


def _loss(named: dict[str, Any], shapes: list[Shape], result: Shape, dim: int) -> Needs:
    """Without a reduction. The classes lie along dimension 1, which the targets lack."""
    return (dim + (dim > 0), dim, None)[: len(shapes)]


def _loss_backward(named: dict[str, Any], shapes: list[Shape], result: Shape, dim: int) -> Needs:
    if dim == 1 or len(result) < 2:
        return None
    of_target = dim - (dim > 0)
    return of_target if shapes[0] else None, dim, of_target, *[None] * (len(shapes) - 3)


def _when(holds: Callable[[dict[str, Any], list[Shape], int], bool], count: int = 1) -> Rule:
    return lambda named, shapes, _, dim: (
        _first(shapes, dim, count) if holds(named, shapes, dim) else None
    )


def _pooled(named: dict[str, Any], shapes: list[Shape]) -> int:
    """All but the first dimension count as mixed, which holds with a batch dimension or without."""
    return len(shapes[0]) - 1


RULES: dict[str, Rule] = kinds.table(
    (kinds.POINTWISE_COPIES | kinds.CONSTANT_LIKES, _broadcast),
    ("to type_as contiguous alias expand expand_as __and__ __or__", _broadcast),
    ("conv conv_transpose convolution", _when(lambda _, s, d: d == 0 and len(s[0]) == len(s[1]))),
    ("batch_norm", _when(lambda named, _, dim: dim != 1 and not named["training"])),
    ("instance_norm", _when(lambda named, _, dim: dim == 0 and named["running_mean"] is None)),
    ("group_norm channel_shuffle", _when(lambda _, __, dim: dim == 0)),
    ("prelu", _when(lambda _, __, dim: dim != 1)),
    ("grid_sampler", _when(lambda _, __, dim: dim == 0, count=2)),
    ("max_pool max_pool_with_indices avg_pool", _before(_pooled)),
    ("adaptive_avg_pool adaptive_max_pool", _before(_pooled)),
    ("upsample_nearest _upsample_nearest_exact upsample_linear", _before(_pooled)),
    ("upsample_bilinear upsample_trilinear upsample_bicubic", _before(_pooled)),
    ("max_unpool", _before(_pooled, count=2)),
    ("pixel_shuffle pixel_unshuffle im2col", _before(lambda _, __: 3)),
    ("tril triu col2im", _before(lambda _, __: 2)),
    ("linear", _before(lambda _, __: 1)),
    ("layer_norm rms_norm", _before(lambda named, _: len(named["normalized_shape"]))),
    ("pad constant_pad_nd", _before(lambda named, _: len(named["pad"]) // 2)),
    ("embedding", lambda _, shapes, __, dim: (None, dim) if dim < len(shapes[1]) else None),
    ("softmax log_softmax cumsum glu roll flip sort topk narrow index_select", _along),
    ("split split_with_sizes chunk select unbind", _along),
    ("sum mean prod amax amin max min argmax argmin var std var_mean logsumexp", _along),
    ("linalg_vector_norm any all", _along),
    ("_softmax _log_softmax _safe_softmax", _along),
    ("cat concat concatenate gather scatter scatter_add", _together),
    ("_softmax_backward_data _log_softmax_backward_data glu_backward", _together),
    ("native_dropout_backward hardswish_backward hardsigmoid_backward", _broadcast),
    ("hardtanh_backward leaky_relu_backward elu_backward softplus_backward", _broadcast),
    ("mish_backward fill", _broadcast),
    ("nll_loss_forward", _loss),
    ("nll_loss_backward", _loss_backward),
    ("slice", _slice),
    ("stack", _stack),
    ("transpose mT t", _transpose),
    ("permute", lambda named, _, result, dim: (named["dims"][dim] % len(result),)),
    ("repeat", _when(lambda n, s, dim: len(n["repeats"]) == len(s[0]) and n["repeats"][dim] == 1)),
    (kinds.EXPORTED_MATRIX_PRODUCTS, _matmul),
    ("scaled_dot_product_attention", _attention),
    ("einsum", _einsum),
)
"""By `family_of`."""

"""What is known of the backward nodes of ATen's ops: which gradients read a saved tensor.

A *slot* is a node's name for a tensor that it saves: "self" for `_saved_self`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memfit import _torch

Expected = tuple[tuple[int, ...], torch.dtype] | None
"""The size and dtype that the engine gives a gradient."""
# A factor of a product is read for the gradient of the other factor, by its place among the inputs.
_FACTORS = {
    f"{node}Backward0": slots
    for nodes, slots in [
        ("Convolution Linear", {"input": 1, "weight": 0}),
        ("Mm Bmm", {"self": 1, "mat2": 0}),
        ("Addmm", {"mat1": 2, "mat2": 1}),
        ("Baddbmm", {"batch1": 2, "batch2": 1}),
        ("Mul", {"self": 1, "other": 0}),
        ("Div", {"self": 1}),
    ]
    for node in nodes.split()
}
OPERAND_SLOT = re.compile(r"self|other|(mat|batch|tensor)[12]")
_NORMALIZATION = re.compile(r".*(Batch|Layer|Group)NormBackward\d")
RESHAPING_NODE = re.compile(
    r"(T|Transpose|Permute|(Unsafe)?View|Expand|Unsqueeze|ToCopy)Backward\d"
)


def successors_served(node: Any, slot: str) -> list[Any]:
    """Those of the node's `next_functions` whose gradients are computed from that slot."""
    name, successors = type(node).__name__, [successor for successor, _ in node.next_functions]
    if slot in _FACTORS.get(name, ()):
        return [successors[_FACTORS[name][slot]]]
    if not _NORMALIZATION.fullmatch(name):
        return successors
    # A bias needs no tensor, and under fixed statistics neither does the input.
    is_fixed = "training" in _torch.setting_names(node) and not _torch.setting_of(node, "training")
    return successors[is_fixed:2]


def expected_by(node: Any) -> tuple[Expected, ...]:
    return tuple(
        None if successor is None else _torch.gradient_expected(successor, position)
        for successor, position in node.next_functions
    )


def run_formula(
    node: Any, gradients: Sequence[Tensor | None], expected: Sequence[Expected]
) -> list[Tensor | None]:
    """Outside the engine. No hook runs, and the node keeps what it has saved."""
    results = node(*gradients)
    results = results if isinstance(results, tuple) else (results,)
    return list(map(_as_expected, results, expected))


def _as_expected(gradient: Tensor | None, form: Expected) -> Tensor | None:
    """What the engine does to a node's result: undo broadcasting, and convert the dtype."""
    if gradient is None or form is None:
        return None
    size, dtype = form
    gradient = gradient if gradient.shape == size else gradient.sum_to_size(size)
    return gradient if gradient.dtype == dtype else gradient.to(dtype)

"""What is known of the backward nodes of ATen's ops: which gradients read a saved tensor.

A *slot* is a node's name for a tensor that it saves: "self" for `_saved_self`.
"""

from __future__ import annotations

import re
from typing import Any

from memfit import _torch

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

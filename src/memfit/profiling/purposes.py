"""For which gradients each tensor is saved."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from memfit import _torch
from memfit.training.analysis.graph import Graph, is_accumulator
from memfit.training.runtime.handles import Handle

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
_OPERAND = re.compile(r"self|other|(mat|batch|tensor)[12]")
_NORMALIZATION = re.compile(r".*(Batch|Layer|Group)NormBackward\d")
_RESHAPING = re.compile(r"(T|Transpose|Permute|(Unsafe)?View|Expand|Unsqueeze|ToCopy)Backward\d")


class Purpose(NamedTuple):
    slot: str = ""
    gradients: tuple[str, ...] = ()


def purposes(graph: Graph, parameters: Mapping[int, str]) -> dict[int, Purpose]:
    """By the index of the saved tensor. `parameters` gives their names by id."""
    found = {}
    for node in graph.order:
        for slot in _torch.slot_names(node):
            for packed in _torch.packed_in(node, slot):
                if isinstance(packed, Handle):
                    names = (_name_of(each, parameters) for each in _served(node, slot) if each)
                    what = "input" if _OPERAND.fullmatch(slot) else slot.rstrip("0123456789")
                    found[packed.saved.index] = Purpose(what, tuple(dict.fromkeys(names)))
    return found


def _served(node: Any, slot: str) -> list[Any]:
    name, successors = type(node).__name__, [successor for successor, _ in node.next_functions]
    if slot in _FACTORS.get(name, ()):
        return [successors[_FACTORS[name][slot]]]
    if not _NORMALIZATION.fullmatch(name):
        return successors
    # A bias needs no tensor, and under fixed statistics neither does the input.
    is_fixed = "training" in _torch.setting_names(node) and not _torch.setting_of(node, "training")
    return successors[is_fixed:2]


def _name_of(node: Any, parameters: Mapping[int, str]) -> str:
    while _RESHAPING.fullmatch(type(node).__name__):
        node = node.next_functions[0][0]
    return parameters.get(id(node.variable), "input") if is_accumulator(node) else "input"

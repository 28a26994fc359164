"""For which gradients each tensor is saved, such as a convolution's input for its weight's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from memfit import _torch
from memfit.analysis.graph import Graph, is_accumulator
from memfit.ops.backward_nodes import OPERAND_SLOT, RESHAPING_NODE, successors_served
from memfit.runtime.handles import Handle


class SavedUse(NamedTuple):
    slot: str = ""
    gradients: tuple[str, ...] = ()


def saved_uses(graph: Graph, parameters: Mapping[int, str]) -> dict[int, SavedUse]:
    """By the index of the saved tensor. `parameters` gives their names by id."""
    found = {}
    for node in graph.order:
        for slot in _torch.slot_names(node):
            for packed in _torch.packed_in(node, slot):
                if isinstance(packed, Handle):
                    names = (_name_of(n, parameters) for n in successors_served(node, slot) if n)
                    what = "input" if OPERAND_SLOT.fullmatch(slot) else slot.rstrip("0123456789")
                    found[packed.saved.index] = SavedUse(what, tuple(dict.fromkeys(names)))
    return found


def _name_of(node: Any, parameters: Mapping[int, str]) -> str:
    while RESHAPING_NODE.fullmatch(type(node).__name__):
        node = node.next_functions[0][0]
    return parameters.get(id(node.variable), "input") if is_accumulator(node) else "input"

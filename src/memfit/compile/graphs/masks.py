"""On the CPU, Inductor's stored masks go through floats, which is some forty times as fast.

Its C++ reads and writes a `bool` tensor element by element, and converts between floats and bytes
a vector at a time. So a mask is stored as bytes, in the same memory:

    mask = noise > 0.1    becomes    stored = (noise > 0.1).float().byte()
                                     mask = stored.float() > 0      inside each kernel that reads it

Otherwise keeping a dropout mask would take longer than drawing it again.
"""

from __future__ import annotations

import torch
from torch import fx

from memfit._torch.inductor import REALIZE, STRETCH
from memfit.compile.graphs import nodes
from memfit.compile.graphs.nodes import Kind
from memfit.device import backend_of

_CONVERT = torch.ops.prims.convert_element_type.default


def store_as_bytes(forward: fx.Graph, backward: fx.Graph, saved: dict[int, fx.Node]) -> None:
    """`saved` has backward's placeholders, by their positions among forward's outputs."""
    output = forward.output_node()
    for mask in [*filter(_is_stored_mask, forward.nodes), *filter(_is_stored_mask, backward.nodes)]:
        returned = output.args[0]
        assert isinstance(returned, tuple)
        placeholders = [saved.get(at) for at, node in enumerate(returned) if node is mask]
        readers = [user for user in mask.users if user is not output]
        if not all(map(_is_fused_reader, readers)):
            continue
        if not all(each and all(map(_is_fused_reader, each.users)) for each in placeholders):
            continue
        as_floats = nodes.call_after(mask, _CONVERT, mask, torch.float32)
        stored = nodes.call_after(as_floats, _CONVERT, as_floats, torch.uint8)
        stored.meta |= {REALIZE: mask.meta.pop(REALIZE), STRETCH: mask.meta.get(STRETCH, 0)}
        output.replace_input_with(mask, stored)
        _read_through_floats(stored, mask, readers)
        for placeholder in filter(None, placeholders):
            placeholder.meta["val"] = stored.meta["val"]
            _read_through_floats(placeholder, placeholder, [*placeholder.users])


def _is_stored_mask(node: fx.Node) -> bool:
    if not (node.meta.get(REALIZE) and nodes.kind_of(node, True) is Kind.POINTWISE):
        return False
    value = node.meta["val"]
    return value.dtype == torch.bool and backend_of(value.device).is_host


def _is_fused_reader(node: fx.Node) -> bool:
    """A library's kernel would need a real mask beside the bytes."""
    if node.op != "call_function":
        return False
    kind = nodes.kind_of(node, True)
    if kind is Kind.VIEW:
        return all(map(_is_fused_reader, node.users))
    return kind in (Kind.POINTWISE, Kind.REDUCTION)


def _read_through_floats(stored: fx.Node, mask: fx.Node, readers: list[fx.Node]) -> None:
    """Each reader converts for itself, since Inductor might store a result that several share."""
    for reader in readers:
        as_floats = nodes.call_after(reader.prev, _CONVERT, stored, torch.float32)
        is_set = nodes.call_after(as_floats, torch.ops.aten.gt.Scalar, as_floats, 0)
        reader.replace_input_with(mask, is_set)

"""What is known of one node of an ATen graph: how Inductor runs it, and whether it can run again.

A node that is not known here is taken for a library call that can't be replayed, which costs
memory and never a wrong gradient.
"""

from __future__ import annotations

import enum
import operator
import re
from typing import Any

import torch
from torch import Tensor, fx

from memfit import _torch
from memfit._torch import dynamo, inductor
from memfit.compile.graphs.sizes import tensors_of
from memfit.layout import Layout
from memfit.ops import Role, draws, kinds, op_info
from memfit.ops.replayable import may_race, why_not_replayable
from memfit.utils.nested import tensors_in

_POINTWISE = kinds.POINTWISE_COPIES | kinds.names(
    "convert_element_type fma full scalar_tensor iota arange empty empty_strided empty_permuted "
    "lift_fresh_copy constant_pad_nd repeat rev flip slice_scatter select_scatter embedding index "
    "_unsafe_index _unsafe_masked_index gather inductor_lookup_seed inductor_random "
    "inductor_randint _low_memory_max_pool_offsets_to_indices"
)
_REDUCTIONS = kinds.names(
    "sum prod mean var var_mean amax amin max min argmax argmin any prepare_softmax_online cat"
)
_SCATTERS = kinds.INDEX_WRITES | kinds.names(
    "scatter scatter_add scatter_reduce _unsafe_masked_index_put_accumulate"
)
TRANSCENDENTAL = kinds.names("exp log log2 log10 log1p sigmoid tanh")
"""On the CPU, Inductor stores their results sooner than compute them twice."""
COUNTER_BASED = kinds.names("inductor_random inductor_randint")
"""Their numbers follow from a seed that is a tensor of the graph, so they repeat."""
_CHOICES = kinds.names("topk sort argsort argmax argmin max min kthvalue median mode searchsorted")
"""A fused replay may round differently, and must not then pick other indices."""


class Kind(enum.Enum):
    VIEW = enum.auto()
    POINTWISE = enum.auto()
    """It may be computed inside its readers, and never stored."""
    REDUCTION = enum.auto()
    """Its result is stored, but its inputs need not be."""
    SCATTER = enum.auto()
    """The same, and it may work in place on its first input."""
    LIBRARY = enum.auto()
    """Its inputs and results are stored, and nothing fuses across it."""
    NUMBER = enum.auto()
    """Arithmetic on sizes, or an assertion."""


def name_of(node: fx.Node) -> str:
    """Empty for all but the ops of ATen and of Inductor itself."""
    if not dynamo.is_operator(node.target):
        return ""
    namespace, name = _torch.schema_of(node.target).name.split("::")
    return name if namespace in ("aten", "prims") else ""


def module_of(node: fx.Node) -> str:
    """The innermost module's path, from Dynamo's such as `L['self'].layers.0`."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {"": [""]}
    path = re.sub(r"\._modules\['(\w+)'\]|\[(\d+)\]", r".\1\2", [*stack.values()][-1][0])
    return re.sub(r"^L\['\w+'\](\.__self__)?\.?", "", path)


def is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)


def is_getitem(node: fx.Node) -> bool:
    return node.target is operator.getitem


def mutates(node: fx.Node) -> bool:
    return dynamo.is_operator(node.target) and _torch.schema_of(node.target).is_mutable


def is_view(node: fx.Node) -> bool:
    if is_getitem(node):
        return is_view(node.all_input_nodes[0])
    # `conj` may be given a Python number.
    has_a_base = bool(name_of(node)) and bool(node.args) and isinstance(node.args[0], fx.Node)
    return has_a_base and op_info(node.target).is_view and not mutates(node)


def base_of(node: fx.Node) -> fx.Node:
    """The node that owns the storage."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def keeps_places(node: fx.Node) -> bool:
    """Whether each element of the result comes from the one at the same offset in memory."""
    name = name_of(node)
    if name in kinds.RESHAPES | kinds.IDENTITY_VIEWS or name in ("convert_element_type", "fma"):
        return True
    return bool(name) and op_info(node.target).is_pointwise


def kind_of(node: fx.Node, is_fused: bool) -> Kind:
    name = name_of(node)
    if is_view(node):
        return Kind.VIEW
    if is_number(node) or name.startswith(("_assert", "sym_")):
        return Kind.NUMBER
    if not (is_fused and name) or inductor.is_fallback(node.target):
        return Kind.LIBRARY
    if is_tensor(node) and (name in _POINTWISE or op_info(node.target).is_pointwise):
        return Kind.LIBRARY if mutates(node) else Kind.POINTWISE
    if name in _REDUCTIONS:
        return Kind.REDUCTION
    return Kind.SCATTER if name in _SCATTERS else Kind.LIBRARY


def is_random(node: fx.Node) -> bool:
    """Whether it draws from the device's generator."""
    name = name_of(node)
    if not name or name in COUNTER_BASED:
        return False
    return draws(op_info(node.target), node.args, dict(node.kwargs))


def can_replay(node: fx.Node, is_fused: bool) -> bool:
    if is_getitem(node):
        return True
    name = name_of(node)
    if not name or mutates(node) or node.meta.get("unbacked_bindings"):
        return False
    if name in kinds.STATEFUL or (is_fused and name in _CHOICES and _indexes(node)):
        return False
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
    # Sizes may be symbols, and it matters only whether a tensor has any.
    read = [
        (Layout.contiguous((1,) * each.dim(), each.dtype, each.device), Role.READ)
        for each in tensors_in((args, dict(kwargs)))
    ]
    info, devices = op_info(node.target), {each.device for each in tensors_of(node)}
    if any(why_not_replayable(info, args, dict(kwargs), read, device) for device in devices):
        return False
    # Inductor's own scatters add atomically under settings that make ATen's repeat.
    if (
        is_fused
        and name in _SCATTERS
        and any(may_race(info, args, dict(kwargs), d) for d in devices)
    ):
        return False
    if is_random(node):
        # Inductor may choose other strides for the replay, and so put the numbers elsewhere.
        has_state = all(dynamo.can_replay_draws(each.device) for each in tensors_of(node))
        return has_state and not is_fused and node.kwargs.get("generator") is None
    return all(each.layout is torch.strided for each in tensors_of(node))


def _indexes(node: fx.Node) -> bool:
    return any(not each.is_floating_point() for each in tensors_of(node))


def call_after(after: fx.Node, target: Any, *args: Any) -> fx.Node:
    with after.graph.inserting_after(after):
        node = after.graph.call_function(target, args)
    values: Any = fx.map_arg(args, lambda each: each.meta["val"])
    with values[0].fake_mode:
        node.meta["val"] = target(*values)
    return node

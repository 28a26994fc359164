"""Keeping torch's fused attention, which it switches off while a model is being traced.

Such a module goes into the graph as one op that calls it, so it takes the path and gives the bits
that it does under `no_grad`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit.inference.hooks import global_hooks

NAME = "fused_module"
_PER_SAMPLE = ("query", "key", "value", "src", "key_padding_mask", "src_key_padding_mask")


@dataclass(frozen=True)
class FusedCall:
    module: nn.Module
    names: tuple[str, ...]
    """Of its tensor arguments."""
    options: dict[str, Any]

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        arguments = dict(zip(self.names, tensors, strict=True)) | self.options
        if "query" in arguments:  # the fast path asks whether these are one object
            arguments["key"] = arguments["value"] = arguments["query"]
        result = type(self.module).forward(self.module, **arguments)
        results = result if isinstance(result, tuple) else (result,)
        return [each.contiguous() for each in results if each is not None]

    def batch_dims(self, ranks: list[int]) -> tuple[int | None, ...] | None:
        """Where the batch lies in each argument, if samples stay apart."""
        # An encoder zeroes the padding only if all the masks of a batch are left-aligned.
        if isinstance(self.module, nn.TransformerEncoder):
            return None
        pairs = zip(self.names, ranks, strict=True)
        return tuple(0 if name in _PER_SAMPLE or rank == 3 else None for name, rank in pairs)


@dataclass
class _Forward:
    """A class of memfit's own, so that a snapshot doesn't take `calls` for the model's state."""

    replica: nn.Module
    module: nn.Module
    calls: list[FusedCall]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _forward(self.replica, self.module, self.calls, *args, **kwargs)


def fuse(copy: nn.Module, original: nn.Module, calls: list[FusedCall]) -> None:
    """Have the modules of `copy` add to `calls`, and trace as an op that gives the index."""
    for replica, module in zip(copy.modules(), original.modules(), strict=True):
        if _may_fuse(module):
            vars(replica)["forward"] = _Forward(replica, module, calls)


def _may_fuse(module: nn.Module) -> bool:
    parts = list(module.modules())
    # Attention calls no submodule, and its own hooks run around the op.
    is_attention = type(module) is nn.MultiheadAttention
    if not is_attention and (global_hooks() or any(map(_torch.has_forward_hooks, parts))):
        return False
    if any(
        not type(part).__module__.startswith("torch.nn.modules") or "forward" in vars(part)
        for part in parts
    ):
        return False
    layers = [part for part in parts if isinstance(part, nn.TransformerEncoderLayer)]
    attentions = [part for part in parts if isinstance(part, nn.MultiheadAttention)]
    kinds = nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder
    return (
        type(module) in kinds
        and all(layer.activation_relu_or_gelu for layer in layers)
        and all(attention.batch_first for attention in attentions)
    )


def _forward(
    replica: nn.Module, module: nn.Module, calls: list[FusedCall], *args: Any, **kwargs: Any
) -> Any:
    forward = type(replica).forward
    given = inspect.signature(forward).bind(replica, *args, **kwargs).arguments
    del given["self"]
    tensors = {name: arg for name, arg in given.items() if isinstance(arg, Tensor)}
    first = next(iter(tensors.values()))
    is_attention = isinstance(replica, nn.MultiheadAttention)
    if (
        first.dim() != 3
        or torch.is_autocast_enabled(first.device.type)
        or (is_attention and not (given["query"] is given["key"] is given["value"]))
        or (isinstance(replica, nn.TransformerEncoder) and "src_key_padding_mask" not in tensors)
    ):
        return forward(replica, *args, **kwargs)
    options = {name: arg for name, arg in given.items() if name not in tensors}
    calls.append(FusedCall(module, tuple(tensors), options))
    heads = 0
    if isinstance(replica, nn.MultiheadAttention) and given.get("need_weights", True):
        heads = -1 if given.get("average_attn_weights", True) else replica.num_heads
    output, *weights = _placeholder()(list(tensors.values()), len(calls) - 1, heads)
    return (output, weights[0] if weights else None) if is_attention else output


@functools.cache
def _placeholder() -> Callable[..., list[Tensor]]:
    """An op that is only ever traced. `heads` is -1 for averaged weights, and 0 for none."""

    def shapes(tensors: list[Tensor], index: int, heads: int) -> list[Tensor]:
        first = tensors[0]
        batch, length, _ = first.shape
        middle = (heads,) * (heads > 0)
        weights = [first.new_empty(batch, *middle, length, length)] if heads else []
        return [first.new_empty(first.shape), *weights]

    schema = "(Tensor[] tensors, int index, int heads) -> Tensor[]"
    op = torch.library.custom_op(f"memfit::{NAME}", shapes, mutates_args=(), schema=schema)
    op.register_fake(shapes)
    return op

"""Finding the tensors in a call's arguments and results."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

_PLAIN = frozenset({type(None), bool, int, float, str})


def tensors_in(thing: Any, depth: int = 6) -> Iterator[Tensor]:
    """The tensors in nested containers and dataclasses."""
    if isinstance(thing, Tensor):
        yield thing
        return
    items: Iterable[Any] = ()
    if isinstance(thing, (list, tuple)):
        items = thing
    elif isinstance(thing, Mapping):
        items = thing.values()
    elif dataclasses.is_dataclass(thing) and not isinstance(thing, nn.Module):
        items = [getattr(thing, field.name, None) for field in dataclasses.fields(thing)]
    for item in items if depth else ():
        if type(item) not in _PLAIN:
            yield from tensors_in(item, depth - 1)


def differentiable_outputs(output: Any) -> list[Tensor]:
    found = [tensor for tensor in tensors_in(output) if tensor.grad_fn is not None]
    if not found:  # perhaps an object such as a distribution
        attributes = getattr(output, "__dict__", {})
        found = [tensor for tensor in tensors_in(attributes) if tensor.grad_fn is not None]
    return list({id(tensor): tensor for tensor in found}.values())

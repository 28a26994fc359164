"""Calling a block or a branch, and checking what goes in and comes out."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

Keywords = Mapping[str, Any]


def keywords_for(function: Callable[..., Any], kwargs: Keywords) -> Keywords:
    """Those that it takes, so that a mask can go to attention and not to the layer beside it."""
    if not kwargs:
        return kwargs
    method = getattr(function, "forward", function)
    names = _keywords_of(getattr(method, "__func__", method))
    return kwargs if names is None else {key: kwargs[key] for key in kwargs if key in names}


def check_keywords(functions: Iterable[Callable[..., Any]], kwargs: Keywords) -> None:
    if kwargs and (unused := set(kwargs).difference(*(keywords_for(f, kwargs) for f in functions))):
        raise TypeError(f"No branch or block takes the keyword {', '.join(sorted(unused))}.")


@functools.lru_cache(maxsize=256)
def _keywords_of(function: Callable[..., Any]) -> frozenset[str] | None:
    """None if it takes any."""
    parameters = inspect.signature(function).parameters.values()
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    return frozenset(each.name for each in parameters)


def halves_of(x: Any, dim: int, name: str) -> tuple[Tensor, Tensor]:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        given = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} takes one floating-point tensor, not {given}.")
    if not -x.dim() <= dim < x.dim() or x.shape[dim] % 2:
        raise ValueError(
            f"{name} splits dimension {dim} in halves, and can't do that to shape "
            f"{tuple(x.shape)}. Give it an even number of channels, or another dim."
        )
    first, second = x.tensor_split(2, dim)
    return first, second


def checked_shift(shift: Any, half: Tensor, name: str) -> Tensor:
    if not isinstance(shift, Tensor):
        raise TypeError(f"{name} must return a tensor, not {type(shift).__name__}.")
    if shift.shape != half.shape:
        raise ValueError(
            f"{name} turned shape {tuple(half.shape)} into {tuple(shift.shape)}. A branch must "
            "keep the shape; change it between blocks, as SpaceToChannel does."
        )
    return shift


def checked_pair(pair: Any, half: Tensor, name: str) -> tuple[Tensor, Tensor]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(
            f"{name} must return (log_scale, shift). Wrap a branch that returns one tensor in "
            "memfit.nn.AffineAdapter."
        )
    return checked_shift(pair[0], half, name), checked_shift(pair[1], half, name)


def as_tensors(result: Any, name: str) -> tuple[Tensor, ...]:
    tensors = tuple(result) if isinstance(result, tuple | list) else (result,)
    if not tensors or not all(isinstance(each, Tensor) for each in tensors):
        raise TypeError(f"{name} must be a tensor or a tuple of tensors, not {result!r:.60}.")
    return tensors


def single_or_tuple(tensors: tuple[Tensor, ...]) -> Any:
    return tensors[0] if len(tensors) == 1 else tensors


def check_has_inverse(block: Any, name: str) -> None:
    if not callable(getattr(block, "inverse", None)):
        raise TypeError(
            f"{name} has no inverse. Give it an inverse method, or make it a branch of an "
            "AdditiveCoupling."
        )


def per_sample_sum(x: Tensor) -> Tensor:
    return x.flatten(1).sum(1) if x.dim() > 1 else x

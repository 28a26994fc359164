"""A graph's symbolic sizes as the numbers that they were in one run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from memfit import _torch
from memfit.layout import Layout

UNKNOWN_SIZE = 1024
"""Stands for a size that depends on the data, and that has no upper bound."""


class Sizes:
    def __init__(
        self,
        symbols: Mapping[Any, int],
        shape_env: Any,
        counted: Callable[[int, torch.device], int],
    ) -> None:
        """`counted` says what a request for so many bytes counts towards the budget."""
        self._symbols, self._shape_env, self.counted = symbols, shape_env, counted
        self._numbers: dict[Any, int] = {}
        self._nbytes: dict[fx.Node, int] = {}

    def number(self, size: Any) -> int:
        """Of an `int`, a `SymInt` or a SymPy expression."""
        if isinstance(size, int):
            return size
        expression = size.node.expr if isinstance(size, torch.SymInt) else size
        if expression not in self._numbers:
            known = {symbol: self._value_of(symbol) for symbol in expression.free_symbols}
            self._numbers[expression] = int(expression.subs(known))
        return self._numbers[expression]

    def _value_of(self, symbol: Any) -> int:
        if symbol in self._symbols:
            return self._symbols[symbol]
        bounds = self._shape_env.var_to_range.get(symbol)
        return int(bounds.upper) if bounds and bounds.upper < 2**31 else UNKNOWN_SIZE

    def layout(self, tensor: Tensor) -> Layout:
        size = tuple(map(self.number, tensor.shape))
        if tensor.layout is not torch.strided:
            return Layout.contiguous(size, tensor.dtype, tensor.device)
        return Layout(size, tuple(map(self.number, tensor.stride())), tensor.dtype, tensor.device)

    def nbytes(self, node: fx.Node) -> int:
        """Of all tensors that a node returns."""
        if node not in self._nbytes:
            layouts = map(self.layout, tensors_of(node))
            self._nbytes[node] = sum(self.counted(each.span, each.device) for each in layouts)
        return self._nbytes[node]

    def buffer_bytes(self, size: Any, device: torch.device) -> int:
        return self.counted(self.number(size), device)


def tensors_of(node: fx.Node) -> list[Tensor]:
    value = node.meta.get("val")
    if isinstance(value, Tensor):
        return [value]
    return [each for each in _torch.flatten(value)[0] if isinstance(each, Tensor)]

"""Empty tensors that keep each parameter in its place while a few are updated.

An optimizer may find a parameter's settings by its group's index and its position there. So it
sees all groups at their full length, with placeholders for those whose turn it is not:

    the optimizer's groups    [embedding, head]  [norm, bias]
    while `bias` is updated   [empty,     empty] [empty, bias]
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from memfit import _torch


class Placeholders:
    def __init__(self) -> None:
        self.have_gradients: bool | None = None
        """Whether the optimizer needs a gradient on each. None until that is known."""
        self._by_parameter: dict[int, Tensor] = {}
        self._parameters: dict[int, Tensor] = {}
        """By the id of their placeholder."""

    def of(self, parameter: Tensor) -> Tensor:
        if (placeholder := self._by_parameter.get(id(parameter))) is None:
            options: Any = {"dtype": parameter.dtype, "device": parameter.device}
            empty = torch.empty([0] * max(parameter.dim(), 1), **options)
            placeholder = nn.Parameter(empty, parameter.requires_grad)
            placeholder.grad = torch.empty_like(empty) if self.have_gradients else None
            self._by_parameter[id(parameter)] = placeholder
            self._parameters[id(placeholder)] = parameter
        return placeholder

    def start_over(self, have_gradients: bool | None) -> None:
        self.have_gradients, self._by_parameter, self._parameters = have_gradients, {}, {}

    def parameter_behind(self, key: object) -> Tensor | None:
        return self._parameters.get(id(key))


class StateWithPlaceholders(defaultdict[Any, Any]):
    """A placeholder's entry mirrors its parameter's, which may say how that is to be updated."""

    def __init__(self, placeholders: Placeholders, real: Mapping[Any, Any]) -> None:
        super().__init__(dict)
        self._placeholders, self._real = placeholders, real

    def __missing__(self, key: Any) -> Any:
        if (parameter := self._placeholders.parameter_behind(key)) is None:
            return super().__missing__(key)

        def emptied(tensor: Tensor) -> Tensor:
            if tensor.dim() == 0:
                return tensor.clone()
            return torch.empty([0] * tensor.dim(), dtype=tensor.dtype, device=key.device)

        entry = self[key] = _torch.map_tensors(emptied, self._real.get(parameter, {}))
        return entry

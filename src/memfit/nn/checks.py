"""`is_invertible`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memfit.nn.branches import as_tensors, check_has_inverse
from memfit.nn.conditions import Conditions


def is_invertible(module: Any, example: Tensor | Sequence[Tensor], atol: float = 1e-5) -> bool:
    """Whether `module.inverse(module(example))` is within `atol` of the example, in eval mode.

    The module, the example and the random state are left as they were.
    """
    name, inputs = type(module).__name__, as_tensors(example, "The example")
    check_has_inverse(module, name)
    modes = {each: each.training for each in module.modules()}
    try:
        with torch.no_grad(), Conditions(module.eval(), inputs, name).restored():
            outputs = as_tensors(module(*map(torch.clone, inputs)), f"The result of {name}")
            found = as_tensors(module.inverse(*outputs), f"The inverse of {name}")
    finally:
        for each, mode in modes.items():
            each.training = mode
    return [x.shape for x in found] == [x.shape for x in inputs] and all(
        torch.allclose(one.to(other.dtype), other, rtol=0, atol=atol)
        for one, other in zip(found, inputs, strict=True)
    )

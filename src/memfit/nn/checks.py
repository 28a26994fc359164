"""`is_invertible`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memfit import _torch
from memfit.nn.branches import as_tensors, check_has_inverse
from memfit.nn.container_snapshot import ContainerSnapshot
from memfit.nn.tensor_snapshot import BufferSnapshot
from memfit.ops.random_state import RandomState
from memfit.ops.settings import Undo, with_undo


def is_invertible(module: Any, example: Tensor | Sequence[Tensor], atol: float = 1e-5) -> bool:
    """Whether `module.inverse(module(example))` is within `atol` of the example, in eval mode.

    The module, the example and the random state are left as they were.
    """
    name, inputs = type(module).__name__, as_tensors(example, "The example")
    check_has_inverse(module, name)

    def there_and_back(undo: Undo) -> tuple[Tensor, ...]:
        undo += [partial(setattr, each, "training", each.training) for each in module.modules()]
        RandomState(each.device for each in inputs).restore(undo)
        buffers = ContainerSnapshot(
            map(_torch.buffers_of, module.eval().modules()), BufferSnapshot, set()
        )
        buffers.restore(lambda snapshot: snapshot.for_replay(undo), undo)
        outputs = as_tensors(module(*map(torch.clone, inputs)), f"The result of {name}")
        return as_tensors(module.inverse(*outputs), f"The inverse of {name}")

    with torch.no_grad():
        found = with_undo(there_and_back)
    return [x.shape for x in found] == [x.shape for x in inputs] and all(
        torch.allclose(one.to(other.dtype), other, rtol=0, atol=atol)
        for one, other in zip(found, inputs, strict=True)
    )

"""The private names of torch that a tensor subclass without a storage needs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from memfit.layout import Layout

Subclass = TypeVar("Subclass", bound=Tensor)
_C: Any = torch._C
_BATCHED = _C._dispatch_key_parse("Batched"), _C.DispatchKey.FuncTorchBatched

below_autograd = _C._AutoDispatchBelowADInplaceOrView
without_subclass_functions = _C.DisableTorchFunctionSubclass


def wrapper(kind: type[Subclass], layout: Layout, offset: int) -> Subclass:
    """A kernel outside the dispatcher that asks for its memory gets an error, and no crash."""
    make: Any = Tensor._make_wrapper_subclass
    size, stride, dtype, device = layout[:4]
    tensor: Subclass = make(kind, size, stride, offset, dtype=dtype, device=device)
    with _C.DisableTorchFunction():
        _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def wraps_tensors(kind: type) -> bool:
    """Whether a subclass only holds other tensors, and turns each op into ops on those."""
    return hasattr(kind, "__tensor_flatten__")


def is_batched(tensor: Tensor) -> bool:
    """As a gradient is under `vmap`, and with `is_grads_batched`."""
    return any(map(_C._dispatch_keys(tensor).has, _BATCHED))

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
    return hasattr(kind, "__tensor_flatten__") or hasattr(kind, "offloaded_part")


def swap(first: Tensor, second: Tensor) -> None:
    """Each object becomes the other. Unlike `swap_tensors`, it allows others to refer to them."""
    _C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__


def as_subclass(kind: type[Subclass], tensor: Tensor, requires_grad: bool) -> Subclass:
    """Without calling its constructor."""
    return Tensor._make_subclass(kind, tensor, requires_grad)


def reduced_by_way_of(on_host: Tensor, device: torch.device) -> tuple[Any, ...]:
    """For pickling. It loads as a plain tensor on the device, also under `weights_only`."""
    rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
    return rebuild, (on_host, on_host.dtype, str(device), False)


def target_of(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None, Any]:
    """The device, dtype and memory format that these arguments of `to` ask for."""
    device, dtype, _, memory_format = _C._nn._parse_to(*args, **kwargs)
    return device, dtype, memory_format


def is_op(func: Any) -> bool:
    return isinstance(func, torch._ops.OpOverload)


def is_batched(tensor: Tensor) -> bool:
    """As a gradient is under `vmap`, and with `is_grads_batched`."""
    return any(map(_C._dispatch_keys(tensor).has, _BATCHED))

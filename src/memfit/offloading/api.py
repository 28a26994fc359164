"""`offload_weights`."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit._torch import subclasses
from memfit.device import HOST
from memfit.device.link import has_link, link_of
from memfit.errors import MemfitError
from memfit.offloading.tensor import is_worth_offloading, offloaded
from memfit.optimizers.miniature import stored_bytes
from memfit.runner.planning.host import offloadable_weights

Model = TypeVar("Model", bound=nn.Module)
PACKING = 4
"""bitsandbytes quantizes a weight as it is moved, to this fraction of its bytes at most."""


def offload_weights(model: Model, device: torch.device | str | int) -> Model:
    """Move a model to the device, except that its large frozen weights stay on the host.

    Call it in place of `model.to(device)`, once the weights are frozen. They show `device` as
    theirs, and are fetched whenever they are read. Under `optimize` they are fetched ahead, and as
    many as the limit allows stay on the device. One that is unfrozen moves there for good.

    Returns the model, which is changed in place.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"memfit.offload_weights takes a module, not {model!r:.60}.")
    target = torch.empty(0, device=device).device  # with its index
    if target == HOST:
        return model.to(target)
    if not has_link(target):
        raise MemfitError(
            f"Weights can't be offloaded from a {target.type} device. Use model.to(...) there."
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise MemfitError("The model has weights on the meta device. Load them first.")

    weights = offloadable_weights(model)
    coming = sum(map(_bytes_on_the_host, weights))
    freed = sum(weight.nbytes for weight in weights if _frees_host_memory(weight))
    largest = max(map(_bytes_on_the_host, weights), default=0)
    link_of(target).pool.check_room(max(coming - freed, largest), "The model's frozen weights")
    for weight in weights:
        nbytes = _bytes_on_the_host(weight)
        _offload(weight, target, coming)
        coming -= nbytes
    # Some quantized models refuse `to`, even if it would move nothing.
    if any(tensor.device != target for tensor in (*model.parameters(), *model.buffers())):
        model.to(target)
    return model


def _bytes_on_the_host(weight: Tensor) -> int:
    is_to_be_packed = getattr(weight, "bnb_quantized", True) is False
    return stored_bytes(weight) // (PACKING if is_to_be_packed else 1)


def _frees_host_memory(weight: Tensor) -> bool:
    """One that lies in a mapped file does not."""
    is_on_the_host = weight.device == HOST and _torch.is_ordinary(weight)
    return is_on_the_host and weight.untyped_storage().resizable()


def _offload(weight: Tensor, device: torch.device, coming: int) -> None:
    """The object stays the same, for all modules that share it and all who refer to it."""
    # A subclass's own `to` may quantize it, so each such weight passes through the device.
    moved = weight if type(weight) is nn.Parameter else weight.to(device)
    if is_worth_offloading(moved):
        new: Tensor = offloaded(moved, device, type(moved), coming)
        for name, value in vars(moved).items():
            vars(new)[name] = new.data if _is_alias(value, moved) else value
    else:
        new = moved
        _offload_inside(moved, device, coming)
    if new is not weight:
        vars(new).update(vars(weight) | vars(new))
        subclasses.swap(weight, new)


def _is_alias(value: object, weight: Tensor) -> bool:
    if not (isinstance(value, Tensor) and _torch.is_ordinary(value)):
        return False
    return value.untyped_storage() is weight.untyped_storage() and value.shape == weight.shape


def _offload_inside(wrapper: Tensor, device: torch.device, coming: int) -> None:
    """A quantized tensor holds its codes and scales as attributes."""
    for name in wrapper.__tensor_flatten__()[0] if hasattr(wrapper, "__tensor_flatten__") else ():
        if isinstance(inner := getattr(wrapper, name), Tensor):
            if is_worth_offloading(inner):
                setattr(wrapper, name, offloaded(inner, device, coming=coming))
            else:
                _offload_inside(inner, device, coming)

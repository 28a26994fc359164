"""The tensor subclass that stands for a deferred value. It has a layout, and no memory."""

from __future__ import annotations

import math
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from memfit import _torch
from memfit._torch_subclass import without_subclass_functions, wrapper
from memfit.tape.replay import returned_tensors
from memfit.tiling.dispatch import dispatch
from memfit.tiling.expressions import Call
from memfit.tiling.values import DeferredView

LOOKS = 64
"""How often a result is looked at for its node. A dispatch mode may run code before it has one."""


class _Unhooked(threading.local):
    def __init__(self) -> None:
        self.results: list[tuple[weakref.ref[Tensor], Any, int, int]] = []
        """Real results of ops on deferred values. Autograd gives them nodes only after the op."""


unhooked = _Unhooked()


def hook_consumers() -> None:
    waiting, unhooked.results[:] = unhooked.results[:], ()
    for reference, region, wide, looks in waiting:
        if (result := reference()) is None:
            continue
        if result.grad_fn is not None:
            region.hook(result.grad_fn, wide, accepts=False)
        elif looks:
            unhooked.results.append((reference, region, wide, looks - 1))


def _on_real_tensor(name: str) -> Any:
    """For a method that reads memory without an op."""

    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._real(), name)(*args, **kwargs)

    return method


class Deferred(Tensor):
    view_of_storage: DeferredView

    @staticmethod
    def of(view: DeferredView) -> Deferred:
        tensor = wrapper(Deferred, view.layout, view.offset)
        tensor.view_of_storage = view
        return tensor

    @classmethod
    @_torch.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        hook_consumers()
        call = Call(func, args, kwargs or {})
        with _torch.without_torch_function():
            given = {t.view_of_storage: t for t in call.items() if type(t) is Deferred}
            trained = [v for v, t in given.items() if torch.is_grad_enabled() and t.requires_grad]
            for view in trained:
                view.storage.region.hook(given[view].grad_fn, _numel(view), accepts=True)
            result = _as_tensors(dispatch(call.mapped(_view_of, Deferred)), given)
            needs_grad = any(isinstance(t, Tensor) and t.requires_grad for t in call.items())
            if given and needs_grad and torch.is_grad_enabled() and not _torch.in_backward():
                widest = max(given, key=_numel)
                region, wide = widest.storage.region, _numel(widest)
                real = [t for t in returned_tensors(result) if type(t) is not Deferred]
                unhooked.results += [(weakref.ref(t), region, wide, LOOKS) for t in real]
        return result

    @classmethod
    @_torch.never_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if any(kind not in (Deferred, Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # the other subclass goes first, and its ops still come here
        with without_subclass_functions():
            result = func(*args, **(kwargs or {}))
        hook_consumers()
        return result

    def _real(self) -> Tensor:
        return self.view_of_storage.whole().detach().requires_grad_(self.requires_grad)

    numpy = _on_real_tensor("numpy")
    tolist = _on_real_tensor("tolist")
    data_ptr = _on_real_tensor("data_ptr")
    storage = _on_real_tensor("storage")
    untyped_storage = _on_real_tensor("untyped_storage")
    apply_ = _on_real_tensor("apply_")
    is_shared = _on_real_tensor("is_shared")
    share_memory_ = _on_real_tensor("share_memory_")
    __array__ = _on_real_tensor("__array__")
    __dlpack__ = _on_real_tensor("__dlpack__")
    __format__ = _on_real_tensor("__format__")
    __repr__ = _on_real_tensor("__repr__")
    __reduce_ex__ = _on_real_tensor("__reduce_ex__")
    __deepcopy__ = _on_real_tensor("__deepcopy__")


def _view_of(tensor: Deferred) -> DeferredView:
    return tensor.view_of_storage


def _numel(view: DeferredView) -> int:
    return math.prod(view.layout.size)


def _as_tensors(result: Any, given: dict[DeferredView, Deferred]) -> Any:
    if isinstance(result, list | tuple):
        return type(result)([_as_tensors(each, given) for each in result])
    if not isinstance(result, DeferredView):
        return result
    if (tensor := given.get(result)) is None:
        return Deferred.of(result)
    if (tensor.shape, tensor.stride()) != result.layout[:2]:  # after `t_` or the like
        with _torch.without_dispatch_modes():
            tensor.as_strided_(*result.layout[:2], result.offset)
    return tensor

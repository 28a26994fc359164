"""The tensor subclass that stands for a deferred value. It has a layout, and no memory."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from memfit import _torch
from memfit._torch import dispatcher
from memfit._torch.subclasses import without_subclass_functions, wrapper
from memfit.tape.replay import returned_tensors
from memfit.tiling.dispatch import defer, dispatch
from memfit.tiling.expressions import Call
from memfit.tiling.steps import SCATTERS, has_rule
from memfit.tiling.values import DeferredView

_DATA: Any = Tensor.data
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


def _on_real_tensor(name: str, may_write: bool = False) -> Any:
    """For a method that reads memory without an op, or hands it out."""

    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        if may_write:
            self.view_of_storage.storage.expose()
        return getattr(self._real(), name)(*args, **kwargs)

    return method


class Deferred(Tensor):
    view_of_storage: DeferredView

    @staticmethod
    def of(view: DeferredView) -> Deferred:
        _watch_set_data()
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
                if not view.storage.is_written_whole:
                    view.storage.region.hook(given[view].grad_fn, _numel(view), accepts=True)
            result = _as_tensors(dispatch(call.mapped(_view_of, Deferred)), given)
            needs_grad = any(isinstance(t, Tensor) and t.requires_grad for t in call.items())
            # An op that has to have whole tensors has a formula that does too. Dropout's does not.
            info = call.info
            has_tiles = has_rule(info) or info.is_random or info.base_name in SCATTERS
            is_recorded = needs_grad and torch.is_grad_enabled() and not _torch.in_backward()
            if given and has_tiles and is_recorded:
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

    @property
    def data(self) -> Tensor:
        alias = _DATA.__get__(self)
        if isinstance(alias, Deferred):
            alias.view_of_storage.counts_writes = False
        return alias  # type: ignore[no-any-return]

    @data.setter
    def data(self, other: Tensor) -> None:
        old = self.view_of_storage
        if isinstance(other, Deferred):
            own = other.view_of_storage
            new = DeferredView(own.storage, own.views, own.layout, own.offset)
        else:
            new = DeferredView.around(_torch.detached(other), old.storage.region, 0)
            new.storage.expose()
        _DATA.__set__(self, Deferred.of(new))
        self.view_of_storage, new.counts_writes = new, old.counts_writes
        for saver in list(old.storage.savers):
            saver.follow_rebinding(self, new)

    def fill_diagonal_(self, fill_value: Any, wrap: bool = False) -> Tensor:
        """torch's own writes to a view with odd strides, which would take the whole tensor."""
        view = self.view_of_storage
        if wrap or self.dim() != 2 or not view.is_deferred:
            return super().fill_diagonal_(fill_value, wrap)
        rows, columns = (torch.arange(size, device=self.device) for size in self.shape)
        is_equal = Call(torch.ops.aten.eq.Tensor, (rows[:, None], columns), {})
        mask = defer(is_equal, view.storage.region)
        return self.masked_fill_(is_equal.run() if mask is None else Deferred.of(mask), fill_value)

    def _real(self) -> Tensor:
        return self.view_of_storage.whole().detach().requires_grad_(self.requires_grad)

    numpy = _on_real_tensor("numpy", may_write=True)
    tolist = _on_real_tensor("tolist")
    data_ptr = _on_real_tensor("data_ptr", may_write=True)
    storage = _on_real_tensor("storage", may_write=True)
    untyped_storage = _on_real_tensor("untyped_storage", may_write=True)
    apply_ = _on_real_tensor("apply_", may_write=True)
    is_shared = _on_real_tensor("is_shared")
    share_memory_ = _on_real_tensor("share_memory_")
    __array__ = _on_real_tensor("__array__", may_write=True)
    __dlpack__ = _on_real_tensor("__dlpack__", may_write=True)
    __format__ = _on_real_tensor("__format__")
    __repr__ = _on_real_tensor("__repr__")
    __reduce_ex__ = _on_real_tensor("__reduce_ex__")
    __deepcopy__ = _on_real_tensor("__deepcopy__")


@functools.cache
def _watch_set_data() -> None:
    dispatcher.before_set_data(_give_real_storage)


@_torch.never_compiled
def _give_real_storage(taker: Tensor, giver: Tensor) -> bool:
    """`real.data = deferred` copies the wrapper's storage, so that has to be the real one."""
    if type(giver) is not Deferred or type(taker) is Deferred:
        return False
    giver.view_of_storage.storage.expose()
    real = giver.view_of_storage.whole()
    offset = int(real.storage_offset())
    with _torch.without_dispatch_modes():
        _torch.set_storage(giver, real.untyped_storage(), offset, real.shape, real.stride())
    return _torch.is_ordinary(taker) and taker.device == real.device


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

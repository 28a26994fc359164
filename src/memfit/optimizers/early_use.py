"""Noticing each use of a weight, or of its state, between its update in backward and `step()`.

At that time the plain loop still has the old values, and here they are gone. So until `step()` such
a tensor has a subclass of its own class, whose `__torch_function__` hears of every call:

    weight.shape, weight.grad      work, since they say nothing of the values
    weight.norm(), model(x)        raise at once
    weight.data, weight.mul_(2)    are noted, and `step()` raises

The last kind can't raise at once: `load_state_dict` would turn the error into one of its own.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor

from memfit import _torch
from memfit._torch import optim_hooks, subclasses
from memfit.errors import MemfitError
from memfit.optimizers.freed_gradient import UPDATED

_WITHOUT_VALUES = (
    "__len__ dim ndimension numel nelement size stride storage_offset element_size get_device "
    "has_names untyped_storage requires_grad_ register_hook register_post_accumulate_grad_hook "
    "empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_zeros new_ones "
    "new_full"
)
_COMPARISON = "equal"
"""It gives no value away, and is how a program can see which weights backward has updated."""
_PROPERTIES_WITH_VALUES = ("data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__")
_ALIASES = ("data", "detach", "data_ptr")
_ASSIGNMENTS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")

_watches: weakref.WeakValueDictionary[int, EarlyUse] = weakref.WeakValueDictionary()
"""By the id of a watched tensor."""


class EarlyUse:
    """The watch over the tensors that one optimizer has updated in one backward pass."""

    def __init__(self) -> None:
        self.noted: str | None = None
        """The first call that has written to one, or has taken a view or a pointer."""
        self.is_paused = False
        """During an update, since parameters may share a tensor of their state."""
        self._tensors: list[Tensor] = []

    def watch(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in _watches:
                self._tensors.append(tensor)
                _watches[id(tensor)] = self
                if not isinstance(tensor, _Watched):
                    tensor.__class__ = _watched_class(type(tensor))

    @contextmanager
    def paused(self) -> Iterator[None]:
        try:
            self.is_paused = True
            yield
        finally:
            self.is_paused = False

    def end(self) -> None:
        while self._tensors:
            _watches.pop(id(tensor := self._tensors.pop()), None)
            _restore_class(tensor)

    def __del__(self) -> None:
        self.end()


class _Watched:
    """Mixed into a tensor's own class."""

    __slots__ = ()
    own_class: type[Tensor]

    @classmethod
    @_torch.never_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if name := _use_of_values(func):
            for each in _torch.flatten((args, kwargs))[0]:
                if (watch := _watches.get(id(each))) and not watch.is_paused:
                    _hear(watch, name, is_written=_is_written(each, name, args, kwargs))
        with subclasses.without_subclass_functions():
            return func(*args, **kwargs)

    # Parameters have their own versions of these two, which go by `.data`.

    def __deepcopy__(self, memo: Any) -> NoReturn:
        refuse_read("deepcopy")

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        refuse_read("pickle")


@functools.cache
def _watched_class(own_class: type[Tensor]) -> type[Tensor]:
    # The mixin comes second, since Python changes an object's class only to one of the same layout.
    methods = ("__torch_function__", "__deepcopy__", "__reduce_ex__")
    members = {name: vars(_Watched)[name] for name in methods}
    members |= {"own_class": own_class, "__slots__": ()}
    return type(own_class.__name__, (own_class, _Watched), members)


def _restore_class(tensor: Tensor) -> None:
    if isinstance(tensor, _Watched):
        tensor.__class__ = tensor.own_class  # type: ignore[assignment]


def _use_of_values(func: Any) -> str | None:
    """The name of a function or a property, if it reads or writes a tensor's values."""
    name: str = getattr(func, "__name__", repr(func))
    if name in ("__get__", "__set__", "__delete__"):
        descriptor = func.__self__
        name = getattr(descriptor, "fget", descriptor).__name__
        return name if name in _PROPERTIES_WITH_VALUES else None
    if name.lstrip("_").startswith("is_") and name != "is_nonzero":
        return None
    return None if name in _WITHOUT_VALUES.split() or name == _COMPARISON else name


def _is_written(tensor: Tensor, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    is_in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
    first = args[0] if args else kwargs.get("tensor")  # `nn.init` passes it by name
    targets = [first if is_in_place else None, kwargs.get("out")]
    return any(each is tensor for each in _torch.flatten(targets)[0])


def _hear(watch: EarlyUse, name: str, is_written: bool) -> None:
    if name == "detach" and optim_hooks.is_making_state_dict():
        refuse_read("state_dict")  # it may be saved, with no step() to follow
    if _torch.in_backward() or not (is_written or name in _ALIASES):
        refuse_read(name)
    watch.noted = watch.noted or name


def refuse_read(name: str) -> NoReturn:
    if _torch.in_backward():
        raise MemfitError(
            f"{UPDATED} of some layers, and now a hook or a custom Function calls `{name}` on one "
            "of those weights. Pass the weight to that Function as an input, or leave out "
            "in_backward."
        )
    raise MemfitError(
        f"{UPDATED}, so `{name}` would get new values before step(), where the plain loop gets "
        "the old ones. Read weights and state before backward or after step(). If gradients are "
        "accumulated over several batches, leave out in_backward. To keep the weights as they are "
        "now, call memfit.restore(optimizer)."
    )

"""Counting the storages that ops return. That also works on tensors which take no memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from memfit import _torch


class StorageCounter(_torch.DispatchMode):
    def __init__(
        self, devices: Collection[torch.device], on_op: Callable[..., object] = lambda *_: None
    ) -> None:
        """`on_op` is given each op, its tensor arguments and its new results."""
        super().__init__()
        self._devices, self._on_op = devices, on_op
        self.live = self.peak = 0

    def counts(self, tensor: Any) -> bool:
        is_strided = isinstance(tensor, Tensor) and tensor.layout is torch.strided
        return is_strided and tensor.device in self._devices

    @_torch.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is _torch.read_scalar and args[0].is_meta:
            return 1.0
        result = func(*args, **(kwargs or {}))
        schema = _torch.schema_of(func)
        if schema is None or not any(each.alias_info for each in schema.returns):
            given, made = (list(filter(self.counts, _torch.flatten(x)[0])) for x in (args, result))
            for storage in {t.untyped_storage() for t in made} - {
                t.untyped_storage() for t in given
            }:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
            self._on_op(func, given, made)
        return result

    def _add(self, nbytes: int) -> None:
        self.live += nbytes
        self.peak = max(self.peak, self.live)

"""What autograd gets in place of a deferred value that it saves: the expression, and its operands.

The operands are saved like any other tensor, so the plan keeps or recomputes them:

    log_softmax(mm(hidden, head))    a `Handle` for `hidden`, and a `Passthrough` for `head`

Plain PyTorch would not have saved them, so it lets the program write to them. They are therefore
saved *by value*: backward gets what they held at this moment.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from memfit import _torch
from memfit.errors import OverwrittenError
from memfit.layout import Layout
from memfit.runtime.handles import GONE, Composite, Handle, Passthrough, is_result, unpack
from memfit.tape.writes import WriteGuard, is_parameter_or_view
from memfit.tiling.expressions import Leaf
from memfit.tiling.nodes import private_alias, tiled_node
from memfit.tiling.region import Region
from memfit.tiling.tensor import Deferred
from memfit.tiling.values import DeferredStorage, DeferredView

Pack = Callable[[Tensor], Handle | Passthrough]
_guards: weakref.WeakKeyDictionary[Leaf, WriteGuard] = weakref.WeakKeyDictionary()
"""Several saved values often have one weight in common, whose fingerprint is taken only once."""


class DeferredSave(Composite):
    def __init__(self, index: int, module: str | None, tensor: Deferred, pack: Pack) -> None:
        view = tensor.view_of_storage
        self.index, self.module, storage = index, module, view.storage
        self.region, self.expression = storage.region, storage.expression
        self.layout, self._place = view.layout, (view.views, view.layout, view.offset)
        self.leaves, self.parts = list(storage.tensors), []
        self.guards: list[tuple[WriteGuard, Tensor]] = []
        self.unpacked: DeferredView | None = None
        # Of a node's own result, plain autograd holds an alias, which no rebinding reaches.
        self._tensor = GONE if is_result(tensor) else weakref.ref(tensor)
        self._whole: Tensor | None = None
        self._savers = storage.savers
        self._savers.add(self)
        if storage.is_exposed:
            storage.expose()
            return
        with _torch.without_dispatch_modes(), _torch.without_torch_function():
            for leaf, operand in storage.tensors.items():
                # An alias stays where it is if the tensor is rebound. A weight's guard sees that.
                part = pack(operand if is_parameter_or_view(operand) else _torch.detached(operand))
                self.parts.append(part)
                if isinstance(part, Handle):
                    part.by_value = True
                    continue
                if leaf not in _guards:
                    _guards[leaf] = WriteGuard(operand)
                self.guards.append((_guards[leaf], part.tensor))

    def follow_storage(self, whole: Tensor) -> None:
        if self.unpacked is None and self._whole is not whole:
            self.expression = leaf = Leaf(Layout.of(whole))
            self.leaves, self.parts, self.guards = [leaf], [Passthrough(whole)], []
            self._whole = whole

    def follow_rebinding(self, tensor: Tensor, view: DeferredView) -> None:
        if self._tensor() is tensor and self in self._savers:
            self._savers.remove(self)
            self._savers = view.storage.savers
            self._savers.add(self)
            self._place = view.views, view.layout, view.offset
            view.storage.expose()

    def count_write(self) -> None:
        for part in self.parts:
            if isinstance(part, Passthrough):
                part.version -= 1  # which is what its check for writes goes by

    def view_on(self, operands: list[Tensor], region: Region, wide: int) -> DeferredView:
        tensors = dict(zip(self.leaves, operands, strict=True))
        return DeferredView(DeferredStorage(region, self.expression, tensors, wide), *self._place)

    def lend(self, region: Region, wide: int) -> None:
        """Have `unpack` give a value in this region, until `unpacked` is cleared."""
        self.unpacked = self.view_on([*map(self._operand, self.parts)], region, wide)

    def unpack(self) -> Tensor:
        tiled = tiled_node(_torch.running_node())
        if (view := self.unpacked) is None:
            operands = [self._operand(part) for part in self.parts]
            self._check_guards()
            view = self.view_on(operands, self.region, tiled.wide if tiled else 0)
            if _torch.in_backward() and not _torch.graph_is_retained():
                # Without the handles, the node is the last to have these, and may overwrite them.
                self.unpacked, self.parts = view, []
        is_formula = view.storage.wide and not torch.is_grad_enabled()
        return Deferred.of(view) if is_formula else view.whole()

    def _operand(self, part: Handle | Passthrough) -> Tensor:
        tensor = unpack(part)
        return private_alias(tensor) if isinstance(part, Handle) else tensor

    def _check_guards(self) -> None:
        for guard, tensor in self.guards:
            if guard.is_broken(tensor):
                raise OverwrittenError(
                    f"Backward has to compute the {self.region.name} again, but their operand "
                    f"[{tensor.dtype} {list(tensor.shape)}] was modified in place after it was "
                    "read. Change it after the backward pass, or give the model a copy."
                )

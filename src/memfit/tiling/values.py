"""What stands in for a deferred tensor's storage, and the views of that.

Views share their storage as real ones do, so a write through one shows in all. Once an op has
needed the whole tensor, the storage holds that for as long as it lives, as in plain PyTorch.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from memfit._torch.subclasses import below_autograd
from memfit.layout import Layout
from memfit.tiling.expressions import Call, Expression, Leaf, Step, walk
from memfit.tiling.steps import steps_for

if TYPE_CHECKING:
    from memfit.tiling.region import Region

SMALL_PART = 4
"""To read a view that is so many times smaller than its storage, only the view is computed."""


class Saver(Protocol):
    """What autograd holds in place of a deferred tensor."""

    def follow_storage(self, whole: Tensor) -> None:
        """From now on, stand for whatever this holds."""

    def follow_rebinding(self, tensor: Tensor, view: DeferredView) -> None:
        """After `tensor.data = other`."""

    def count_write(self) -> None: ...


class DeferredStorage:
    def __init__(
        self, region: Region, expression: Expression, tensors: dict[Leaf, Tensor], wide: int = 0
    ) -> None:
        self.region, self.expression, self.tensors = region, expression, tensors
        self.whole = tensors[expression] if isinstance(expression, Leaf) else None
        self.wide = wide
        """While a node's formula works on it: from how many elements on a result is deferred."""
        self.is_pending = False
        """Whether it only waits for the node's other results, to be made in one sweep with them."""
        self.is_written_whole = False
        self.savers: weakref.WeakSet[Saver] = weakref.WeakSet()
        self.is_exposed = False
        """Whether it may be written to behind autograd's back. In plain PyTorch that reaches the
        nodes that have saved it, so they can't compute it again."""
        region.track(self)

    def expose(self) -> None:
        materialize([self])
        assert self.whole is not None
        self.is_exposed = True
        for saver in self.savers:
            saver.follow_storage(self.whole)

    def hold(self, whole: Tensor) -> None:
        self.expression = leaf = Leaf(Layout.of(whole))
        self.whole, self.tensors, self.is_pending = whole, {leaf: whole}, False


def materialize(storages: Iterable[DeferredStorage], into: Tensor | None = None) -> None:
    if missing := [storage for storage in dict.fromkeys(storages) if storage.whole is None]:
        roots = [s.expression for s in missing if isinstance(s.expression, Step)]
        tensors = {leaf: tensor for each in missing for leaf, tensor in each.tensors.items()}
        results = missing[0].region.evaluate(roots, tensors, into)
        for storage, whole in zip(missing, results, strict=True):
            storage.hold(whole)


class DeferredView:
    def __init__(
        self,
        storage: DeferredStorage,
        views: tuple[Call, ...] = (),
        layout: Layout | None = None,
        offset: int = 0,
    ) -> None:
        """`views` are the ops that lead to it from the storage, each without its first argument."""
        self.storage, self.views, self.offset = storage, views, offset
        self.layout = layout or storage.expression.layout
        self.counts_writes = True
        """False for `.data` and its views."""
        self._known: tuple[Expression, Expression] | None = None

    @staticmethod
    def around(tensor: Tensor, region: Region, wide: int) -> DeferredView:
        """A real tensor, so that the ops of a node's formula come to `dispatch`."""
        leaf = Leaf(Layout.of(tensor))
        storage = DeferredStorage(region, leaf, {leaf: tensor}, wide)
        return DeferredView(storage, offset=int(tensor.storage_offset()))

    @property
    def is_deferred(self) -> bool:
        return self.storage.whole is None

    @property
    def expression(self) -> Expression:
        expression = base = self.storage.expression
        if self._known is None or self._known[0] is not base:
            for func, args, kwargs in self.views:
                (expression,) = steps_for(
                    Call(func, (expression, *args), kwargs), base.layout.device
                )
            self._known = base, expression
        return self._known[1]

    def whole(self) -> Tensor:
        """The real tensor, which may be written to."""
        materialize([self.storage])
        tensor = self.storage.whole
        assert tensor is not None
        with below_autograd():
            for func, args, kwargs in self.views:
                tensor = func(tensor, *args, **kwargs)
        return tensor

    def read(self) -> Tensor:
        """The real tensor, or a copy."""
        storage = self.storage
        if self.is_deferred and not storage.is_pending:
            own = self.expression
            if isinstance(own, Step) and SMALL_PART * own.numel <= storage.expression.numel:
                return storage.region.evaluate([own], storage.tensors)[0]
        return self.whole()


def leaves_of(*roots: Expression) -> list[Leaf]:
    return [each for each in walk(*roots) if isinstance(each, Leaf)]

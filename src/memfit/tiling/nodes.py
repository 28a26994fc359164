"""The hooks on each autograd node whose op has made or read a deferred value.

No dispatch mode listens in backward. So a node's gradients are wrapped as they enter, and then all
ops of its formula come to `dispatch.py`. As its results leave, the wide ones stay deferred if the
next node has these hooks too, and the rest are made in one sweep:

    NllLossBackward       real in     deferred out
    LogSoftmaxBackward    deferred    deferred, or real and written over the logits
    MmBackward            deferred    both real, from the same tiles

With `create_graph=True` the hooks do nothing, and the formulas get whole tensors.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from memfit import _torch
from memfit._torch.subclasses import is_batched
from memfit.tape import writes
from memfit.tiling.expressions import Cut, Expression, Leaf, Reshape, walk
from memfit.tiling.tensor import Deferred
from memfit.tiling.values import DeferredStorage, DeferredView, materialize

if TYPE_CHECKING:
    from memfit.tiling.region import Region

Gradients = Sequence[Tensor | None]
_KEY, _PRIVATE = "memfit.tiles", "_memfit_private"
_HOPS = 3
"""More than the nodes, such as a transposition's, between a product and its weight."""


@dataclass
class TiledNode:
    region: Region
    wide: int
    """How many elements its deferred value has."""
    accepts: bool
    """Whether that is its op's result, so that its gradient may come deferred."""

    def enter(self, gradients: Gradients) -> Gradients | None:
        if torch.is_grad_enabled():
            return None
        return tuple([self._wrapped(gradient) for gradient in gradients])

    def leave(self, results: Gradients, gradients: Gradients) -> Gradients | None:
        if torch.is_grad_enabled():
            return None
        return settle(_torch.running_node(), results, gradients, _is_dead)

    def _wrapped(self, gradient: Tensor | None) -> Tensor | None:
        if isinstance(gradient, Deferred):
            gradient.view_of_storage.storage.wide = self.wide
            return gradient
        if gradient is None or is_batched(gradient) or not _torch.is_ordinary(gradient):
            return gradient
        return Deferred.of(DeferredView.around(private_alias(gradient), self.region, self.wide))


def hook(node: Any, region: Region, wide: int, accepts: bool) -> None:
    """Only torch's own formulas get deferred gradients."""
    if node is None or not _torch.is_generated(node):
        return
    if tiled := tiled_node(node):
        tiled.accepts |= accepts
        return
    tiled = node.metadata[_KEY] = TiledNode(region, wide, accepts)
    node.register_prehook(tiled.enter)
    node.register_hook(tiled.leave)


def tiled_node(node: Any) -> TiledNode | None:
    return None if node is None else node.metadata.get(_KEY)


def private_alias(tensor: Tensor) -> Tensor:
    """One that only the running node has, so that its storage's use count tells who else does."""
    alias = _torch.detached(tensor)
    setattr(alias, _PRIVATE, True)
    return alias


def settle(
    node: Any, results: Gradients, gradients: Gradients, is_dead: Callable[[Tensor], bool]
) -> Gradients:
    """A node's results as the next nodes get them. `is_dead` allows overwriting a tensor."""
    views = [each.view_of_storage if isinstance(each, Deferred) else None for each in results]
    leaving = [
        view
        for view, (successor, _) in zip(views, node.next_functions, strict=True)
        if view and (view.storage.is_pending or not _accepts(successor))
    ]
    into = None
    if len(leaving) == sum(each is not None for each in results) == 1:
        into = next(filter(is_dead, _overwritable(leaving[0].storage)), None)
    materialize((view.storage for view in leaving), into)
    for gradient in (*gradients, *results):
        if isinstance(gradient, Deferred):
            _hand_on(gradient.view_of_storage.storage)
    for view, (successor, _) in zip(views, node.next_functions, strict=True):
        if view and view.is_deferred:
            _protect_weights(view.storage, successor)
    pairs = zip(views, results, strict=True)
    return tuple([view.whole() if view and not view.is_deferred else each for view, each in pairs])


def _accepts(node: Any) -> bool:
    return bool((tiled := tiled_node(node)) and tiled.accepts)


def _hand_on(storage: DeferredStorage) -> None:
    storage.wide = 0
    for tensor in storage.tensors.values():
        vars(tensor).pop(_PRIVATE, None)


def _protect_weights(storage: DeferredStorage, successor: Any) -> None:
    """A hook may update a weight as soon as its gradient is there, and this may still need it."""
    tensors = storage.tensors.items()
    trained = {k: t for k, t in tensors if t.requires_grad and writes.is_parameter_or_view(t)}
    waiting = _weights_behind(successor) if trained else set()
    for leaf, tensor in trained.items():
        if id(_torch.owner_of(tensor)) not in waiting:
            storage.tensors[leaf] = storage.region.snapshot(tensor)


def _weights_behind(node: Any) -> set[int]:
    """The ids of some whose gradients wait for this node: those just past its deferred values."""
    found, seen, pending = set(), set(), [(node, _HOPS)]
    while pending:
        node, hops = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if type(node).__name__ == "AccumulateGrad":
            found.add(id(node.variable))
        elif hops := hops - (not _accepts(node)):
            pending += [(each, hops) for each, _ in node.next_functions]
    return found


def _overwritable(storage: DeferredStorage) -> list[Tensor]:
    """The operands that are laid out as the result is, and are read only in each tile's place."""
    root, found = storage.expression, []
    if storage.whole is not None or root.numel < storage.wide:
        return []
    for leaf, tensor in storage.tensors.items():
        if leaf.layout == root.layout and getattr(tensor, _PRIVATE, False):
            same = {other for other, each in storage.tensors.items() if each is tensor}
            found += [tensor] * _reads_in_place(root, same)
    return found


def _reads_in_place(root: Expression, leaves: set[Leaf]) -> bool:
    readers: set[Expression] = {*leaves}
    for step in walk(root):
        places = [place for place, operand in enumerate(step.operands) if operand in readers]
        if not places:
            continue
        readers.add(step)
        if step.size != root.size or not isinstance(step, Cut | Reshape):
            return False
        needs = step.needs if isinstance(step, Cut) else {}
        if any(each[place] != dim for dim, each in needs.items() for place in places):
            return False
    return True


def _references(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return _torch.tensor_count(storage), sys.getrefcount(storage)


def _is_dead(tensor: Tensor) -> bool:
    """Whether nothing else can read its storage: no tensor, no array, and no plan."""
    storage_is_all = tensor.untyped_storage().nbytes() == tensor.nbytes
    if _torch.dispatch_mode_is_set() and _torch.saved_tensor_hooks_are_set():
        return False  # a tape is being written, which must see each write
    if not (storage_is_all and tensor.untyped_storage().resizable()):
        return False
    return _references(tensor) == _references(tensor.new_empty(0))

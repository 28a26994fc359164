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
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from memfit import _torch
from memfit._torch.subclasses import is_batched
from memfit.ops.backward_nodes import expected_by, run_formula
from memfit.runtime.handles import Composite, can_unpack_twice
from memfit.tape import writes
from memfit.tiling.expressions import Cut, Expression, Leaf, Reshape, walk
from memfit.tiling.foresight import Foreseen, Signatures, UnforeseeableError
from memfit.tiling.tensor import Deferred
from memfit.tiling.values import DeferredStorage, DeferredView, materialize

if TYPE_CHECKING:
    from memfit.tiling.region import Region

Gradients = Sequence[Tensor | None]
RunEarly = Callable[[Any, Gradients, "TiledNode"], Gradients]
"""Runs a node's formula before its turn, with its deferred saves in another region."""
Ahead = tuple["TiledNode", DeferredStorage]
FORESEEN_SHARE = 4
"""Results that are made before their time may take this part of the deferred value."""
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
    senders: int = 0
    """How many of its gradients come from nodes with these hooks."""
    foreseen: Foreseen | None = None

    def enter(self, gradients: Gradients) -> Gradients | None:
        if torch.is_grad_enabled():
            return None
        return tuple([self._wrapped(gradient) for gradient in gradients])

    def leave(self, results: Gradients, gradients: Gradients) -> Gradients | None:
        if torch.is_grad_enabled():
            return None
        return settle(_torch.running_node(), results, gradients, _is_dead, _run_early)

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
    for successor, _ in node.next_functions:
        if following := tiled_node(successor):
            following.senders += 1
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
    node: Any,
    results: Gradients,
    gradients: Gradients,
    is_dead: Callable[[Tensor], bool],
    run_early: RunEarly,
) -> Gradients:
    """A node's results as the next nodes get them. `is_dead` allows overwriting a tensor."""
    # `cat`'s formula also cuts out the parts that nobody needs.
    edges = zip(results, node.next_functions, strict=True)
    results = [None if successor is None else result for result, (successor, _) in edges]
    views, leaving, tiled = _views_of(results), _leaving(node, results), tiled_node(node)
    if tiled and tiled.foreseen:
        for storage in leaving:
            tiled.foreseen.fill(storage)
        tiled.foreseen = None
    into = None
    if len(leaving) == sum(each is not None for each in results) == 1:
        into = next(filter(is_dead, _overwritable(leaving[0])), None)
    leaving = [storage for storage in leaving if storage.whole is None]
    _sweep(leaving, _look_ahead(node, results, leaving, run_early) if leaving else [], into)
    for gradient in (*gradients, *results):
        if isinstance(gradient, Deferred):
            _hand_on(gradient.view_of_storage.storage)
    for view, (successor, _) in zip(views, node.next_functions, strict=True):
        if view and view.is_deferred:
            _protect_weights(view.storage, successor)
    pairs = zip(views, results, strict=True)
    return tuple([view.whole() if view and not view.is_deferred else each for view, each in pairs])


def _views_of(results: Gradients) -> list[DeferredView | None]:
    return [each.view_of_storage if isinstance(each, Deferred) else None for each in results]


def _leaving(node: Any, results: Gradients) -> list[DeferredStorage]:
    """The results that have to be real."""
    pairs = zip(_views_of(results), node.next_functions, strict=True)
    return [
        v.storage for v, (to, _) in pairs if v and to and (v.storage.is_pending or not _accepts(to))
    ]


def _sweep(own: list[DeferredStorage], ahead: list[Ahead], into: Tensor | None) -> None:
    signatures = Signatures()
    numbers = [signatures.of(storage) for _, storage in ahead]
    materialize([*own, *(storage for _, storage in ahead)], into)
    for (tiled, storage), number in zip(ahead, numbers, strict=True):
        tiled.foreseen = tiled.foreseen or Foreseen(signatures, {})
        assert storage.whole is not None
        tiled.foreseen.results[number] = storage.whole


def _look_ahead(
    node: Any, results: Gradients, own: list[DeferredStorage], run_early: RunEarly
) -> list[Ahead]:
    """What the nodes after this one will sweep for, as far as all their gradients come from it."""
    if own[0].region.exact:
        return []
    region, found = own[0].region.for_looking_ahead(), list[Ahead]()
    room = max(step.layout.nbytes for step in walk(own[0].expression)) // FORESEEN_SHARE
    inboxes: defaultdict[Any, list[tuple[int, Tensor]]] = defaultdict(list)
    while True:
        for view, (successor, place) in zip(_views_of(results), node.next_functions, strict=True):
            if view and view.is_deferred and not view.storage.is_pending and _accepts(successor):
                inboxes[successor].append((place, _copy_in(region, view)))
        complete = (n for n, box in inboxes.items() if len(box) == tiled_node(n).senders)  # type: ignore[union-attr]
        node = max(complete, key=_torch.sequence_number, default=None)
        if node is None or not can_unpack_twice(node):
            return found
        gradients: list[Any] = [None] * _torch.gradient_count(node)
        tiled = tiled_node(node)
        assert tiled
        try:
            for place, gradient in inboxes.pop(node):
                earlier = gradients[place]
                gradients[place] = gradient if earlier is None else earlier + gradient
            early = TiledNode(region, tiled.wide, tiled.accepts)
            results = run_early(node, early.enter(gradients) or (), early)
        except (UnforeseeableError, RuntimeError):  # a real error comes again in the node's turn
            return found
        leaving = [each for each in _leaving(node, results) if each.whole is None]
        room -= sum(each.expression.layout.nbytes for each in leaving)
        if room < 0 or tiled.foreseen:
            return found
        found += [(tiled, storage) for storage in leaving]


def _copy_in(region: Region, view: DeferredView) -> Tensor:
    own = DeferredStorage(region, view.storage.expression, dict(view.storage.tensors))
    return Deferred.of(DeferredView(own, view.views, view.layout, view.offset))


def _run_early(node: Any, gradients: Gradients, early: TiledNode) -> Gradients:
    saves = [packed for packed in _torch.all_packed(node) if isinstance(packed, Composite)]
    earlier = [save.unpacked for save in saves]  # type: ignore[attr-defined]
    try:
        for save in saves:
            save.lend(early.region, early.wide)  # type: ignore[attr-defined]
        return run_formula(node, gradients, expected_by(node))
    finally:
        for save, view in zip(saves, earlier, strict=True):
            save.unpacked = view  # type: ignore[attr-defined]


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

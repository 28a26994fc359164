"""What a node does to memory if its op has made or read a deferred value.

Which of its gradients stay deferred depends on its formula, so that runs for real, on scratch
operands. Only the sweeps are left out, and measured afterwards by two of their rounds.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit._torch.dispatcher import without_modes
from memfit.analysis.bench import Cost
from memfit.analysis.costs import Costs, refs_of, run_node
from memfit.analysis.sweeps import Tiled, measured_sweep
from memfit.layout import Layout
from memfit.ops.backward_nodes import expected_by
from memfit.runtime.handles import Handle, Passthrough, parts_in
from memfit.tiling.expressions import Expression, Leaf, Step, walk
from memfit.tiling.nodes import Gradients, TiledNode, private_alias, settle, tiled_node
from memfit.tiling.region import Region, can_overwrite
from memfit.tiling.saves import DeferredSave
from memfit.tiling.snapshots import can_be_shared, copied
from memfit.tiling.sweep import Sweep, allocate, finished
from memfit.tiling.tensor import Deferred
from memfit.tiling.values import DeferredStorage, DeferredView

PER_NODE = 400
"""The Python for deferring one op and its node, in the units of `overheads.py`."""


class Returned(NamedTuple):
    results: list[Tensor | None]
    saved: Mapping[int, int | None]
    """By address, the storages that are no gradients, and their values if the node saved them."""
    peak: int = 0
    """The most that it allocated at once, apart from tiles."""
    overwritten_bytes: int = 0


class _DryRegion(Region):
    """Its sweeps only allocate their results."""

    def __init__(self, real: Region, asked: list[Any]) -> None:
        super().__init__(real.name, real.scale, real.exact, real.device)
        self._asked, self.living = asked, None

    def hook(self, node: Any, wide: int, accepts: bool) -> None:
        pass

    def operand(self, tensor: Tensor) -> Tensor:
        return tensor

    def snapshot(self, tensor: Tensor) -> Tensor:
        return tensor if can_be_shared(tensor) else copied(tensor)

    def evaluate(
        self, roots: Sequence[Step], tensors: Mapping[Leaf, Tensor], into: Tensor | None = None
    ) -> list[Tensor]:
        if into is None or not can_overwrite(roots[0]):
            return super().evaluate(roots, tensors)
        self._asked.append((Sweep(roots, self.scale), dict(tensors), self.name))
        return [into]

    def sweep(
        self, roots: Sequence[Step], tensors: Mapping[Leaf, Tensor], into: Tensor | None
    ) -> list[Tensor]:
        self._asked.append((Sweep(roots, self.scale), dict(tensors), self.name))
        results = [allocate(root).zero_() for root in roots]
        return [finished(root, result) for root, result in zip(roots, results, strict=True)]


class TiledNodes:
    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        self._asked: list[tuple[Sweep, dict[Leaf, Tensor], str]] = []
        self._known: set[Expression] = set()
        self._swept: set[Expression] = set()
        self._seconds = 0.0
        self._scratch = weakref.WeakValueDictionary[int, UntypedStorage]()
        """By value. A deferred gradient holds them from node to node, as it will the real ones."""

    def gradient_of(self, root: Deferred) -> Returned:
        """For an output that the caller takes a loss of, about as dear as cross-entropy's."""
        view = root.view_of_storage
        storage, region = view.storage, _DryRegion(view.storage.region, self._asked)
        storage.region.hook(root.grad_fn, root.numel(), accepts=True)
        self._known.update(walk(storage.expression))
        own = DeferredStorage(region, storage.expression, dict(storage.tensors), root.numel())
        with without_modes(), _torch.without_autocast(), torch.no_grad():
            logits = Deferred.of(DeferredView(own, view.views, view.layout, view.offset))
            gradient = logits.exp() - logits.log_softmax(-1).exp()
        gradient.view_of_storage.storage.wide = 0  # type: ignore[attr-defined]
        return Returned([gradient], _held_by([root]))

    def add(self, one: Tensor, other: Tensor) -> Returned:
        """As the engine does with two gradients of one tensor."""
        held = _held_by([one, other])
        cost = self.costs.bench.once(lambda: one + other, one.device)
        return Returned([cost.description], held, cost.footprint)

    def run(self, node: Any, gradients: list[Tensor | None], dead: Collection[int]) -> Returned:
        """`dead` are the addresses of the gradients that nothing else holds."""
        real, parts = tiled_node(node), parts_in(node)
        assert real
        tiled = TiledNode(_DryRegion(real.region, self._asked), real.wide, real.accepts)
        saves = deferred_saves_in(node)
        storages = self._storages_for(node)
        saved = _held_by(gradients) | {id(storage): value for value, storage in storages.items()}
        overwritten = []
        outside = [part.tensor for part in parts if isinstance(part, Passthrough)]
        saved |= {id(t.untyped_storage()): None for t in outside if _torch.is_ordinary(t)}

        def is_dead(tensor: Tensor) -> bool:
            storage = tensor.untyped_storage()
            may_be = id(storage) in dead or saved.get(id(storage)) is not None
            overwritten.extend([tensor.nbytes] * (may_be and storage.nbytes() == tensor.nbytes))
            return bool(overwritten)

        def formula() -> list[Tensor | None]:
            entered = tiled.enter(gradients) or ()
            results = self._run_formula(node, entered, tiled)
            return [*settle(node, results, entered, is_dead, self._run_formula)]

        self._known.update(walk(*(save.expression for save in saves)))
        cost = self.costs.bench.once(formula, real.region.device)
        self._seconds = cost.seconds
        return Returned(cost.description, saved, cost.footprint, sum(overwritten))

    def _storages_for(self, node: Any) -> dict[int, UntypedStorage]:
        refs = refs_of(parts_in(node))
        return self.costs.operands.shared_storages(list(refs.values()), self._scratch)

    def _run_formula(self, node: Any, gradients: Gradients, tiled: TiledNode) -> Gradients:
        refs, saves, storages = (
            refs_of(parts_in(node)),
            deferred_saves_in(node),
            self._storages_for(node),
        )

        def operand(part: Handle | Passthrough) -> Tensor:
            if isinstance(part, Passthrough):
                return part.tensor
            value, layout, offset = refs[part]
            return private_alias(layout.view(storages[value], offset))

        try:
            for save in saves:
                is_early = not isinstance(tiled.region, _DryRegion)
                region = tiled.region if is_early else _DryRegion(save.region, self._asked)
                save.unpacked = save.view_on([*map(operand, save.parts)], region, tiled.wide)
            return run_node(node, gradients, refs, storages, expected_by(node))
        finally:
            for save in saves:
                save.unpacked = None

    def sweeps(self, node: Any) -> tuple[Cost, tuple[Tiled, ...]]:
        """Those asked for since the last time, which is when the results are to be let go of."""
        hooks = tiled_node(node)
        assert hooks
        region, python = hooks.region.name, PER_NODE * self.costs.bench.view_seconds()
        seconds, found = max(self._seconds, python), [Tiled(region, other_seconds=python)]
        self._seconds = 0.0
        while self._asked:
            sweep, tensors, name = self._asked.pop(0)
            own_seconds, tiled = measured_sweep(
                sweep, tensors, name, self._known, self._swept, self.costs
            )
            self._known.update(sweep.steps)
            self._swept.update(sweep.steps)
            seconds += own_seconds
            found.append(tiled)
        plain_seconds = seconds - sum(tiled.added_seconds for tiled in found)
        return Cost(plain_seconds, max(tiled.extra_bytes() for tiled in found)), tuple(found)


def deferred_saves_in(node: Any) -> list[DeferredSave]:
    return [packed for packed in _torch.all_packed(node) if isinstance(packed, DeferredSave)]


def operands_of(gradient: Tensor) -> list[Tensor]:
    """The real tensors that it holds."""
    if isinstance(gradient, Deferred):
        return list(gradient.view_of_storage.storage.tensors.values())
    return [gradient.detach().coalesce().values() if gradient.is_sparse else gradient]


def _held_by(gradients: Sequence[Tensor | None]) -> dict[int, int | None]:
    deferred = [each for each in gradients if isinstance(each, Deferred)]
    return {id(tensor.untyped_storage()): None for each in deferred for tensor in operands_of(each)}


def layout_of(gradient: Tensor) -> Layout:
    if isinstance(gradient, Deferred):
        return gradient.view_of_storage.layout
    return Layout.of(operands_of(gradient)[0])

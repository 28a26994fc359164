"""What an op does when a deferred value is among its arguments.

    a view                                   gives another view of the same storage
    an op by rows, with as large a result    gives another deferred value, and nothing runs
    a layer that is narrow beside its rows   the same
    one with a smaller result, a product     runs in a sweep, now or when its node's formula ends
    any other                                gets the whole tensor

Real ops that are run from here reach the recorder as usual.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from memfit import _torch
from memfit._torch.subclasses import is_batched
from memfit.layout import Layout
from memfit.ops import WRITES, kinds
from memfit.ops.cuts import family_of, keeps_bits
from memfit.ops.overloads import functional_overload
from memfit.tiling import masks
from memfit.tiling.expressions import Call, Expression, Leaf, Reduction, Step, Zeros
from memfit.tiling.gradient_sums import is_linear_in, is_sum, joined, terms_of
from memfit.tiling.indexing import Join, Scatter, SortedRows
from memfit.tiling.steps import SCATTERS, results_of, steps_for
from memfit.tiling.values import DeferredStorage, DeferredView, leaves_of, materialize

if TYPE_CHECKING:
    from memfit.tiling.region import Region

aten = torch.ops.aten
WIDER = 2
"""A result is wide if it is so many times its operand."""
MANY_ROWS = 16
"""For each of a weight's columns. With fewer, reading the weights for each tile is too dear."""
MOST_STEPS, MOST_WHOLE_LEAVES = 48, 2
"""Beyond these a value is stored after all, or a residual stream would hold all its past."""
_SPLITS = kinds.names("split split_with_sizes unsafe_split unsafe_split_with_sizes unbind")
_PLACEMENT = "device", "layout", "pin_memory", "non_blocking"


def dispatch(call: Call) -> Any:
    """It has a `DeferredView` for each deferred tensor, and so has the result."""
    return _Dispatch(call).run()


def defer(call: Call, region: Region) -> DeferredView | None:
    """The result of an op on real tensors, if it can be cut."""
    tensors: dict[Leaf, Tensor] = {}
    steps = _steps(call, region, tensors)
    if len(steps) != 1 or not steps[0].cuttable:
        return None
    return DeferredView(DeferredStorage(region, steps[0], tensors))


def _steps(call: Call, region: Region, tensors: dict[Leaf, Tensor]) -> list[Step]:
    """Fills in the `tensors` of their leaves."""
    given = [item for item in call.items() if isinstance(item, Tensor | DeferredView)]
    real = [item for item in given if isinstance(item, Tensor)]
    if not all(_torch.is_ordinary(t) and not is_batched(t) for t in real):
        return []
    device = region.device
    if call.kwargs.get("device") not in (None, device) or call.kwargs.get("pin_memory"):
        return []

    def expression_of(item: Tensor | DeferredView) -> Expression:
        if isinstance(item, DeferredView) and item.is_deferred:
            tensors.update(item.storage.tensors)
            return item.expression
        tensor = region.operand(item if isinstance(item, Tensor) else item.whole())
        tensors[leaf := Leaf(Layout.of(tensor))] = tensor
        return leaf

    kwargs = {key: arg for key, arg in call.kwargs.items() if key not in _PLACEMENT}
    symbolic = call._replace(kwargs=kwargs).mapped(expression_of, Tensor | DeferredView)
    return steps_for(symbolic, device)


class _Dispatch:
    def __init__(self, call: Call) -> None:
        self.call, self.info = call, call.info
        self.given = [item for item in call.items() if isinstance(item, DeferredView)]
        self.region = next((v for v in self.given if v.is_deferred), self.given[0]).storage.region
        self.wide = max(view.storage.wide for view in self.given)

    def run(self) -> Any:
        info, first = self.info, self.call.args[0] if self.call.args else None
        if isinstance(first, DeferredView):
            if info.is_view and not info.reshapes_in_place:
                return _like_base(self._view(first), first)
            if info.reads_shape_only:
                return self._like(first)
        materialize(view.storage for view in self.given if view.storage.is_pending)
        if any(role in WRITES for role in info.roles.values()):
            self._tell_savers()
            is_done = self._write_deferred() or self._write_scattered()
            return first if is_done else self._write_whole()
        if family_of(info) == "nll_loss_forward" and (loss := self._loss()):
            return loss
        if family_of(info) == "nll_loss_backward":
            self._skip_input()
        if not self.region.exact and (result := self._in_another_way()) is not None:
            return result
        results = self._in_tiles(self.call)
        if not results:
            self._note_obstacle()
            return self._wrapped(self.call.mapped(DeferredView.read, DeferredView).run())
        return results[0] if len(results) == 1 else tuple(results)

    def _in_another_way(self) -> Any:
        """None unless the op is better written as others."""
        if self.info.name in kinds.MATRIX_PRODUCTS and (call := self._with_small_factors_whole()):
            is_real = not any(isinstance(item, DeferredView) for item in call.items())
            return call.run() if is_real else dispatch(call)
        result = self._term_by_term() if self.wide else None
        return masks.rewritten(self.call, dispatch) if result is None else result

    def _note_obstacle(self) -> None:
        for view in self.given:
            if view.is_deferred and self.region.living is not None:
                self.region.obstacles.setdefault(view.storage.expression.numel, self.info.name)

    def _in_tiles(self, call: Call) -> list[Any]:
        """Nothing if it has to run whole."""
        deferred = [v for v in call.items() if isinstance(v, DeferredView) and v.is_deferred]
        tensors: dict[Leaf, Tensor] = {}
        steps = _steps(call, self.region, tensors) if deferred or self.wide else []
        if not steps:
            return []
        step, widest = steps[0], max((view.expression.numel for view in deferred), default=0)
        is_exact = not isinstance(step, Reduction) and keeps_bits(
            call.info, call.named, step.layout
        )
        if self.region.exact and not is_exact:
            # In one piece it can still be written over its operand.
            may_wait = not deferred and call.info.is_pointwise and step.numel >= self.wide
            if may_wait and len(steps) == 1:
                return [self._deferred(step, tensors, is_pending=True)]
            return []
        # That of two gradients of one tensor.
        if is_sum(step) and self.region.living is None and not torch.is_grad_enabled():
            steps[0] = step = joined(step)
            if not step.cuttable and _is_short(step, self.region):
                return [self._deferred(step, tensors)]
        if not (step.cuttable or isinstance(step, Reduction)):
            return []
        if not deferred and (len(steps) > 1 or step.numel < self.wide):
            return []
        stays = self._stays(call, step, widest)
        if len(steps) == 1 and (stays or self.wide):
            return [self._deferred(step, tensors, is_pending=not stays)]
        return [self._wrapped(result) for result in self.region.evaluate(steps, tensors)]

    def _stays(self, call: Call, step: Step, widest: int) -> bool:
        """Whether a result is deferred too. `widest` counts the largest deferred operand."""
        if not (step.cuttable and _is_short(step, self.region)):
            return False
        if widest and call.info.name in kinds.MATRIX_PRODUCTS:
            return _continues_a_chain(call.args[-2:])
        return step.numel >= widest or isinstance(step, SortedRows)

    def _term_by_term(self) -> Any:
        """None unless it is linear in a sum of gradients that can't be cut."""
        for view in self.given:
            if (terms := terms_of(view)) and is_linear_in(self.call, view):
                calls = [self.call.replacing(view, term) for term in terms]
                return dispatch(Call(aten.add.Tensor, tuple(map(dispatch, calls)), {}))
        return None

    def _with_small_factors_whole(self) -> Call | None:
        """Attention's scores are to be deferred, and not the queries and keys that make them."""
        factors = self.call.args[-2:]
        sizes = [_size_of(factor) for factor in factors]
        if any(len(size) < 2 for size in sizes) or _continues_a_chain(factors):
            return None
        (rows, depth), columns = sizes[0][-2:], sizes[1][-1]
        if len(sizes[0]) == 2 and depth >= MANY_ROWS * max(rows, columns):
            return None  # the weight gradient of such a layer, which adds up tiles of both
        largest = max(math.prod((*sizes[0][:-1], sizes[1][-1])), *map(math.prod, sizes))
        call = self.call
        for factor, size in zip(factors, sizes, strict=True):
            is_deferred = isinstance(factor, DeferredView) and factor.is_deferred
            if is_deferred and WIDER * math.prod(size) <= largest:
                call = call.replacing(factor, self._wrapped(factor.read()))
        return None if call is self.call else call

    def _write_scattered(self) -> bool:
        """An in-place scatter of a deferred value."""
        target, func = self.call.args[0], functional_overload(self.info)
        if func is None or self.info.base_name not in SCATTERS or self.region.exact:
            return False
        tensors: dict[Leaf, Tensor] = {}
        steps = _steps(self.call._replace(func=func), self.region, tensors)
        if not (steps and isinstance(steps[0], Scatter)):
            return False
        (result,) = self.region.evaluate(steps, tensors)
        (target.whole() if isinstance(target, DeferredView) else target).copy_(result)
        return True

    def _deferred(
        self, step: Step, tensors: dict[Leaf, Tensor], is_pending: bool = False
    ) -> DeferredView:
        storage = DeferredStorage(self.region, step, tensors, self.wide)
        storage.is_pending = is_pending
        return DeferredView(storage)

    def _wrapped(self, result: Any) -> Any:
        """Within a node's formula, so that the ops after this one come here too."""
        if not self.wide:
            return result
        if type(result) is Tensor and result.layout is torch.strided and not is_batched(result):
            return DeferredView.around(result, self.region, self.wide)
        is_several = isinstance(result, list | tuple)
        return type(result)(map(self._wrapped, result)) if is_several else result

    def _view(self, base: DeferredView) -> Any:
        call, name = self.call, self.info.name
        if name in ("detach", "alias"):
            return DeferredView(base.storage, base.views, base.layout, base.offset)
        if base.is_deferred:
            parts = _parts_of(call, base.layout) if name in _SPLITS else [call]
            views = [_viewed(base, part) for part in parts]
            if views and all(views):
                return views if name in _SPLITS else views[0]
        return self._wrapped(call.mapped(DeferredView.whole, DeferredView).run())

    def _like(self, model: DeferredView) -> Any:
        """An op that reads only its layout."""
        call, name, (size, stride, dtype, device, *_) = self.call, self.info.name, model.layout
        if name == "new_zeros" and self.wide and math.prod(call.args[1]) >= self.wide:
            return self._deferred(self._zeros(call.args[1], call.kwargs.get("dtype") or dtype), {})
        is_blank = name in ("empty_like", "zeros_like") and not self.region.exact
        if (
            is_blank
            and model.is_deferred
            and self.wide
            and call.kwargs.get("device") in (None, device)
        ):
            zeros = self._zeros(size, call.kwargs.get("dtype") or dtype)
            keeps_order = call.kwargs.get("memory_format") in (None, torch.preserve_format)
            if keeps_order and zeros.layout.stride == stride:
                return self._deferred(zeros, {})
        blank, kwargs = torch.empty((), dtype=dtype, device=device), call.kwargs
        if name not in kinds.NEW:
            is_contiguous = model.layout == Layout.contiguous(size, dtype, device)
            if is_contiguous and kwargs.get("memory_format") in (None, torch.preserve_format):
                kwargs = kwargs | {"memory_format": torch.contiguous_format}
            blank = blank.expand(size) if is_contiguous else blank.new_empty_strided(size, stride)
        given = Call(call.func, (blank, *call.args[1:]), kwargs)
        return self._wrapped(given.mapped(DeferredView.read, DeferredView).run())

    def _zeros(self, size: Any, dtype: torch.dtype) -> Step:
        call = Call(aten.zeros.default, (list(size),), {"dtype": dtype})
        return steps_for(call, self.region.device)[0]

    def _written(self) -> list[DeferredView]:
        places: list[tuple[int | str, Any]] = [
            *enumerate(self.call.args),
            *self.call.kwargs.items(),
        ]
        args = tuple(arg for place, arg in places if self.info.roles.get(place) in WRITES)
        return [item for item in Call(None, args, {}).items() if isinstance(item, DeferredView)]

    def _tell_savers(self) -> None:
        for view in self._written():
            storage = view.storage
            if storage.savers and not view.counts_writes:
                storage.expose()
            elif storage.is_exposed and view.counts_writes:
                for saver in storage.savers:
                    saver.count_write()

    def _write_deferred(self) -> bool:
        """An in-place op on all of a deferred value becomes one more step of its storage."""
        target, func = self.call.args[0], functional_overload(self.info)
        if func is None or self.region.exact or not isinstance(target, DeferredView):
            return False
        storage, tensors = target.storage, dict[Leaf, Tensor]()
        is_all = all(view.info.name in kinds.RESHAPES for view in target.views)
        if not (target.is_deferred and is_all):
            return False
        steps = _steps(self.call._replace(func=func), self.region, tensors)
        if not steps or steps[0].layout != target.layout:
            return False
        if target.views:
            size = list(storage.expression.size)
            steps = steps_for(Call(aten.view.default, (steps[0], size), {}), self.region.device)
        if not (steps and steps[0].layout == storage.expression.layout and steps[0].cuttable):
            return False
        if not _is_short(steps[0], self.region):
            return False
        storage.expression = steps[0]
        storage.tensors = {leaf: tensors[leaf] for leaf in leaves_of(steps[0])}
        storage.region.track(storage)
        return True

    def _write_whole(self) -> Any:
        self._note_obstacle()
        wholes = {view: view.whole() for view in self.given}
        for view in self._written():
            view.storage.is_written_whole = True
        if self.info.reshapes_in_place or self.info.base_name in kinds.RESIZES:
            wholes = {view: tensor.detach() for view, tensor in wholes.items()}
        result = self.call.mapped(wholes.__getitem__, DeferredView).run()
        for view, tensor in wholes.items():
            if (layout := Layout.of(tensor)) != view.layout:
                view.storage = DeferredView.around(tensor, self.region, self.wide).storage
                view.views, view.layout, view.offset = (), layout, int(tensor.storage_offset())
        views = {id(tensor): view for view, tensor in wholes.items()}
        if isinstance(result, tuple):
            return tuple(views.get(id(each), each) for each in result)
        return views.get(id(result), result)

    def _loss(self) -> tuple[Any, Any] | None:
        """Each row's loss comes from a sweep, and torch's own kernel adds those up in its order."""
        scores, target, weight, reduction, ignored = self.call.args
        if self.given != [scores] or self.wide or len(scores.layout.size) < 2:
            return None
        if self.region.exact and weight is not None and reduction:
            return None  # that kernel may fuse each weight's product into the sum
        tensors: dict[Leaf, Tensor] = {}
        by_row = self.call._replace(args=(scores, target, weight, 0, ignored))
        steps = _steps(by_row, self.region, tensors) if scores.is_deferred else []
        if not (steps and steps[0].cuttable):
            return None
        (losses,) = self.region.evaluate(steps[:1], tensors)
        if not reduction:
            return losses, losses.new_zeros(())
        is_ignored = (target == ignored).reshape(-1)
        if weight is None:
            picked = -losses.reshape(-1, 1)
            return aten.nll_loss_forward(picked, is_ignored.long(), None, reduction, 1)  # type: ignore[no-any-return]
        classes = target.reshape(-1).long().masked_fill(is_ignored, 0)
        total = weight.index_select(0, classes).masked_fill(is_ignored, 0).sum()
        return losses.sum() / total if reduction == 1 else losses.sum(), total

    def _skip_input(self) -> None:
        """The loss's backward reads only the shape of its input."""
        gradient, scores, *rest = self.call.args
        if isinstance(scores, DeferredView):
            zeros = self._deferred(self._zeros(scores.layout.size, scores.layout.dtype), {})
            self.call = self.call._replace(args=(gradient, zeros, *rest))


def _like_base(result: Any, base: DeferredView) -> Any:
    """A view op's result, which counts writes only if its base does."""
    for view in result if isinstance(result, list | tuple) else [result]:
        if isinstance(view, DeferredView):
            view.counts_writes = base.counts_writes
        elif not base.counts_writes:  # a real tensor, whose writes will not come here
            base.storage.expose()
    return result


def _viewed(base: DeferredView, call: Call) -> DeferredView | None:
    view = call._replace(args=call.args[1:])
    symbolic = call._replace(args=(base.expression, *view.args))
    steps = steps_for(symbolic, base.layout.device)
    if not steps:
        return None
    offset = base.offset + results_of(symbolic)[0][1]
    return DeferredView(base.storage, (*base.views, view), steps[0].layout, offset)


def _parts_of(call: Call, layout: Layout) -> list[Call]:
    """A split as slices. None at all if its arguments are wrong."""
    base, dim, rank = call.args[0], call.named["dim"], len(layout.size)
    if not -rank <= dim < rank:
        return []
    if call.info.name == "unbind":
        return [Call(aten.select.int, (base, dim, i), {}) for i in range(layout.size[dim])]
    parts, start = [], 0
    for part, _ in results_of(call._replace(args=(Leaf(layout), *call.args[1:]))):
        parts.append(Call(aten.slice.Tensor, (base, dim, start, start + part.size[dim]), {}))
        start += part.size[dim]
    return parts


def _size_of(tensor: Tensor | DeferredView) -> tuple[int, ...]:
    return tuple(tensor.shape if isinstance(tensor, Tensor) else tensor.layout.size)


def _continues_a_chain(factors: Sequence[Tensor | DeferredView]) -> bool:
    """Whether it is deferred rows times a weight, which is tiny beside them and about square."""
    rows, weight = factors
    if not (isinstance(rows, DeferredView) and rows.is_deferred and len(rows.layout.size) == 2):
        return False
    (count, depth), width = rows.layout.size, _size_of(weight)[-1]
    is_real = isinstance(weight, Tensor) or not weight.is_deferred
    return is_real and count >= MANY_ROWS * max(depth, width) and WIDER * width >= depth


def _is_short(step: Step, region: Region) -> bool:
    """For one tile, which lies in few of a join's parts."""
    seen: set[Expression] = set()
    pending: list[Expression] = [step]
    while pending:
        if (expression := pending.pop()) in seen:
            continue
        seen.add(expression)
        operands = [each for each in expression.operands if not isinstance(each, Zeros)]
        pending += operands[:2] if isinstance(expression, Join) else operands
    whole = {each for each in seen if isinstance(each, Leaf) and each.size == step.size}
    # A gradient has the forward steps in it, and about twice as many of its own.
    most = MOST_STEPS * (1 if region.living is not None else 4)
    return len(seen) <= most and len(whole) <= MOST_WHOLE_LEAVES

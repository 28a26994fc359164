"""Keeping the sum of two deferred gradients deferred, where adding their tiles would not do.

logits[0], logits[1], ...           Each part's gradient has zeros around it. A long sum of
                                    those is one `cat` of the parts: see `joined`.
by rows, and logits.T by rows       No tile suits both terms. But backward formulas are linear
                                    in their gradient, so each gets them one by one: `terms_of`.
"""

from __future__ import annotations

from typing import Any

import torch

from memfit.ops import kinds
from memfit.tiling.expressions import Call, Expression, Pad, Step, Zeros
from memfit.tiling.indexing import Join
from memfit.tiling.steps import steps_for
from memfit.tiling.values import DeferredStorage, DeferredView, leaves_of

aten = torch.ops.aten
_LINEAR_IN_ANY = kinds.names("mul mm bmm")
_LINEAR_IN_FIRST = kinds.names(
    "div neg sum _to_copy clone tanh_backward sigmoid_backward threshold_backward"
)
Parts = list[tuple[range, Expression]]


def is_sum(expression: Expression) -> bool:
    """Of two steps of its own size."""
    if not (isinstance(expression, Step) and expression.call.func is aten.add.Tensor):
        return False
    terms = [e for e in expression.operands if isinstance(e, Step) and e.size == expression.size]
    return len(terms) == 2 and expression.call.named["alpha"] == 1


def terms_of(view: DeferredView) -> list[DeferredView]:
    """The same view of each term, if it is of a sum that can't be cut. Otherwise none."""
    storage, total = view.storage, view.storage.expression
    if total.cuttable or not is_sum(total):
        return []
    views = []
    for term in total.operands:
        expression: Expression = term
        for func, args, kwargs in view.views:
            if not (
                steps := steps_for(Call(func, (expression, *args), kwargs), term.layout.device)
            ):
                return []
            (expression,) = steps
        tensors = {leaf: storage.tensors[leaf] for leaf in leaves_of(expression)}
        views.append(
            DeferredView(DeferredStorage(storage.region, expression, tensors, storage.wide))
        )
    return views


def is_linear_in(call: Call, operand: DeferredView) -> bool:
    name, uses = call.info.name, sum(item is operand for item in call.items())
    if name == "masked_fill":
        is_linear = not isinstance(call.args[2], torch.Tensor) and call.args[2] == 0
    else:
        is_linear = name in _LINEAR_IN_FIRST and call.named.get("rounding_mode") is None
    return uses == 1 and (name in _LINEAR_IN_ANY or (is_linear and call.args[0] is operand))


def joined(total: Step) -> Step:
    """The same sum, with its parts in one `cat` if they lie side by side."""
    if not is_sum(total):
        return total
    first, second = total.operands
    found = _side_by_side(first, second)
    if found is None and is_sum(first) and (tail := _side_by_side(first.operands[1], second)):
        found = _step(aten.add.Tensor, total, first.operands[0], tail)
    return found if found and found.layout == total.layout else total


def _side_by_side(first: Expression, second: Expression) -> Step | None:
    (dim, own), (other_dim, others) = _parts_of(first), _parts_of(second)
    if not (own and others and dim == other_dim):
        return None
    pieces, end, length = list[Any](), 0, first.size[dim]
    for span, part in [*sorted(own + others, key=lambda p: p[0].start), (range(length, 0), None)]:
        if span.start < end:
            return None
        if span.start > end:
            size = [*first.size[:dim], span.start - end, *first.size[dim + 1 :]]
            pieces.append(_step(aten.zeros.default, first, size, dtype=first.layout.dtype))
        pieces += [part] if part else []
        end = span.stop
    return _step(aten.cat.default, first, pieces, dim)


def _parts_of(expression: Expression) -> tuple[int, Parts]:
    """The dimension, and what is not zero along it."""
    if isinstance(expression, Pad):
        part: Any = expression.operands[0]
        if expression.drops:
            part = _step(aten.unsqueeze.default, part, part, expression.dim)
        return expression.dim, [(expression.span, part)] if part else []
    if isinstance(expression, Join) and not expression.stacks:
        spans = map(range, expression.starts, expression.starts[1:])
        pairs = zip(spans, expression.operands, strict=True)
        return expression.dim, [pair for pair in pairs if not isinstance(pair[1], Zeros)]
    return 0, []


def _step(func: Any, like: Expression, *args: Any, **kwargs: Any) -> Step | None:
    return next(iter(steps_for(Call(func, args, kwargs), like.layout.device)), None)

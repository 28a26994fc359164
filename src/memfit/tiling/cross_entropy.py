"""A tile of cross-entropy's gradient by a shorter way, where its bits may change.

    autograd's steps    log_softmax, zeros with one entry a row, log_softmax's backward
    here                softmax, scaled in place, one entry a row added

That takes two tiles of memory in place of three, and less time. Logits in bfloat16 are usually cast
to float32 for the loss, and their gradient is cast back. The softmax kernel computes in float32
anyway, so both casts are left out.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from memfit.tiling.boxes import Box, all_of
from memfit.tiling.expressions import Cut, Expression, Fetch, Pad, Reshape, Slice, Step

_MEAN = 1


def is_cross_entropy_backward(step: Step, readers: Mapping[Expression, int]) -> bool:
    """With no other use for the two steps before it."""
    if step.call.info.name != "_log_softmax_backward_data" or step.cuttable != {0}:
        return False
    names = [each.call.info.name for each in step.operands if isinstance(each, Cut)]
    return (
        names == ["nll_loss_backward", "_log_softmax"]
        and all(readers[each] == 1 for each in step.operands)
        and all(each.layout.dtype == step.layout.dtype for each in _logits_and_steps(step))
    )


def needless_casts(
    step: Step, steps: Iterable[Step], readers: Mapping[Expression, int]
) -> tuple[Step, ...]:
    """Those around such a step, if nothing but views lie between. Else none."""
    below: Expression = _logits_and_steps(step)[0]
    while isinstance(below, Reshape | Slice) and readers[below] == 1:
        below = below.operands[0]
    reader_of, above = {operand: each for each in steps for operand in each.operands}, step
    while readers[above] == 1 and above in reader_of:
        if not isinstance(above := reader_of[above], Reshape | Pad):
            break
    casts = [each for each in (below, above) if isinstance(each, Cut)]
    if [each.call.info.name for each in casts] != ["_to_copy"] * 2 or readers[below] > 1:
        return ()
    # In float16 small probabilities would vanish before a loss scale could save them.
    dtypes = below.operands[0].layout.dtype, above.layout.dtype
    return tuple(casts) if dtypes == (torch.bfloat16, torch.bfloat16) else ()


def cross_entropy_backward(step: Step, box: Box, fetch: Fetch) -> Tensor:
    loss = step.operands[0]
    assert isinstance(loss, Step)
    named = loss.call.named

    def whole(name: str) -> Tensor:
        return fetch(named[name], all_of(named[name].size))

    gradient = named["grad_output"]
    target = fetch(named["target"], box[:1]).long()
    is_ignored = target == named["ignore_index"]
    target = target.masked_fill(is_ignored, 0)
    scale = fetch(gradient, box[: len(gradient.size)])
    if named["reduction"] == _MEAN:
        scale = scale / whole("total_weight")
    if named["weight"] is not None:
        scale = scale * whole("weight").index_select(0, target)
    scale = scale.expand(target.shape).masked_fill(is_ignored, 0).unsqueeze(1)
    tile, place = fetch(_logits_and_steps(step)[0], box).softmax(1), target.unsqueeze(1)
    if tile.dtype == step.layout.dtype:
        return tile.mul_(scale).scatter_add_(1, place, -scale)
    # Near 1 the label's probability has too few bits for `p - 1`. That is minus all the others.
    rest = tile.scatter_(1, place, 0).sum(1, keepdim=True, dtype=scale.dtype)
    return tile.mul_(scale).scatter_(1, place, (-rest * scale).to(tile.dtype))


def _logits_and_steps(step: Step) -> tuple[Expression, ...]:
    return step.operands[1].operands[0], *step.operands

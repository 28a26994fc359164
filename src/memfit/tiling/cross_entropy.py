"""A tile of cross-entropy's gradient by a shorter way, where its bits may change.

    autograd's steps    log_softmax, zeros with one entry a row, log_softmax's backward
    here                log_softmax, made probabilities and scaled in place, one entry a row added

That takes two tiles of memory in place of three, and less time.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from memfit.tiling.boxes import Box, all_of
from memfit.tiling.expressions import Cut, Expression, Fetch, Step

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
    tile = fetch(_logits_and_steps(step)[0], box).log_softmax(1).exp_().mul_(scale)
    return tile.scatter_add_(1, target.unsqueeze(1), -scale)


def _logits_and_steps(step: Step) -> tuple[Expression, ...]:
    return step.operands[1].operands[0], *step.operands

"""Making a real region of one that has just run as if there were none.

Its function must not run again in the forward pass, since its effects have happened. So torch's own
code is started now, from the random state that the region began with, and is given what the first
run would have given it. Backward then goes exactly as it does without memfit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memfit import _torch
from memfit._torch.checkpoints import Run
from memfit.layout import Layout
from memfit.runtime.checkpointing.effects import module_of
from memfit.runtime.forward import ForwardHooks
from memfit.runtime.handles import GONE, Handle, RegionServer
from memfit.runtime.regions import Region
from memfit.tape.call_stack import running_modules
from memfit.tape.replay import unheard
from memfit.tape.tape import COPY

LEAVES_A_REGION = "it leaves a checkpoint region that has to run again"


def hand_back(hooks: ForwardHooks, region: Region, run: Run) -> None:
    """Starts `run`. Autograd keeps the nodes and their handles, which ask torch from now on."""
    state = hooks.state
    packs: list[Any] = [pack.saved for pack in state.packs[region.first_pack :]]
    for parts in reversed(region.composites):  # to torch each is one tensor, and stays memfit's
        packs[parts.start - region.first_pack : parts.stop - region.first_pack] = [None]

    region.as_at_the_start(partial(next, run))
    _show_weights(hooks, region)
    torchs = _torch.saved_tensor_hooks()
    assert torchs
    for saved in packs:
        handle: Handle | None = saved and saved.handle()
        token = torchs[0](unheard(_without_memory, saved.layout if handle else None))
        if handle:
            handle.server = RegionServer(torchs[1], token)
            saved.handle, saved.need = GONE, "whole"
    for passthrough in region.passed:  # the second run may write to a weight once more
        passthrough.tensor, passthrough.version = passthrough.tensor.data, 0
    unheard(_forget_inside, hooks, region)


def _show_weights(hooks: ForwardHooks, region: Region) -> None:
    """An optimizer that steps in backward watches a first run, for what the second will read."""
    owners = [
        each for each in (*running_modules()[-1:], module_of(region.request)) if each is not None
    ]
    for weight in (weight for owner in owners for weight in owner.parameters()):
        buffer = hooks.tape.find(weight.untyped_storage()) if _torch.is_ordinary(weight) else None
        if buffer and buffer.last_read >= region.first_step:
            weight.detach()


def _without_memory(layout: Layout | None) -> Tensor:
    if layout is None:
        return torch.empty(0)
    return torch.empty((), dtype=layout.dtype, device=layout.device).expand(layout.size)


def hand_back_reentrant(
    hooks: ForwardHooks,
    region: Region,
    real: Callable[..., Any],
    outputs: list[Any],
    escaped: Sequence[Tensor],
) -> Any:
    """`outputs` holds the function's result alone, so that its graph can go."""
    request, tape = region.request, hooks.tape
    for tensor in escaped:  # it would have been made under no_grad
        tensor.grad_fn.register_prehook(_no_gradients)  # type: ignore[union-attr]
    outputs.append(_torch.map_tensors(Tensor.detach, outputs.pop()))

    def first_run() -> Any:
        _show_weights(hooks, region)
        return outputs.pop()

    # The node keeps this function, which must not keep the region's inputs.
    function = partial(_first_or_again, [first_run], request.function)
    unheard(_forget_inside, hooks, region)
    sequence = _torch.next_sequence_number() + 1 - tape.first_node
    tape.ops_of_nodes[sequence] = range(region.first_step, len(tape.ops))
    return region.as_at_the_start(partial(real, function, request.preserves_rng, *request.args))


def _first_or_again(first: list[Callable[[], Any]], again: Callable[..., Any], *args: Any) -> Any:
    return first.pop()() if first else again(*args)


def _no_gradients(gradients: tuple[Any, ...]) -> tuple[None, ...]:
    return (None,) * len(gradients)


def _forget_inside(hooks: ForwardHooks, region: Region) -> None:
    """What the region's replays would have started from is no longer worth holding."""
    state, tape = hooks.state, hooks.tape
    state.has_handed_back = True
    values = (tape.values[value] for value in state.replay_inputs.values())
    own = [v for v in values if tape.values[v.first].made_at >= region.first_step]
    held = {v.index for v in own if not (v.is_source or v.is_untouched or v.must_save == COPY)}
    if not held:
        return
    for buffer, storage in tape.living():
        is_own = buffer.allocated_at is not None and buffer.allocated_at >= region.first_step
        if is_own and _torch.has_tensors(storage) and not buffer.value.must_save:
            hooks.require_saving(buffer, storage, LEAVES_A_REGION)
    still_saved = {buffer.value.index for buffer in state.saves_on if state.has_saves(buffer)}
    for value in held - still_saved:
        state.replay_inputs.release(value)

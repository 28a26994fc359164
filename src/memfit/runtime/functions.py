"""Catching each custom `Function` of a call just before its `forward` runs.

Most are written in torch's own ops, and the tape sees through them. One that hides its work goes on
the tape as one step, if somebody's word allows it to run again: see `ops/trust.py`.

In a `checkpoint` region every `Function` has that word, also one that moves FSDP's weights or only
marks a place in the graph. So there each is first seen through, until it has hidden some work.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from memfit import _torch
from memfit._torch import kernels
from memfit.device import host_weights
from memfit.ops import trust
from memfit.runtime.forward import ForwardHooks, current_hooks
from memfit.tape import marks, writes
from memfit.tape.functions import Forward, operands_in, results_of
from memfit.tape.replay import unheard


@functools.cache
def catch_functions() -> None:
    """For the rest of the process. Outside an optimized call it does nothing."""
    kernels.before_each_forward(_before_forward)


def _before_forward(function: Any, ctx: Any) -> None:
    hooks = current_hooks()
    if not (hooks and hooks.listening) or hooks.listening.is_in_function:
        return
    run = _way_to_run(hooks, function, ctx)
    if host_weights.any_exist() and _may_be_a_kernel(function):
        run = functools.partial(_reusing_weights, run)
    if run:
        kernels.replace_next_forward(function, run)


def _way_to_run(hooks: ForwardHooks, function: Any, ctx: Any) -> Callable[..., Any] | None:
    """None leaves it as it is."""
    is_in_region = hooks.state.region is not None and _may_be_a_kernel(function)
    has_word = trust.has_word(function)
    if trust.is_distrusted(function) or not (has_word or is_in_region):
        return None
    if _torch.is_transforming() or torch.is_inference_mode_enabled() or _torch.in_backward():
        return None
    if has_word or trust.is_hiding(function):
        return functools.partial(_as_one_step, function, ctx)
    return None if hooks.state.follower else functools.partial(_seen_through, function, ctx)


def _reusing_weights(
    run: Callable[..., Any] | None, forward: Callable[..., Any], args: tuple[Any, ...]
) -> Any:
    """A fused loss reads its weight once for each chunk, and should fetch it only once."""
    hooks = current_hooks()
    if hooks is None or hooks.fetched_in_function is not None:
        return run(forward, args) if run else forward(*args)
    try:
        hooks.fetched_in_function = {}
        return run(forward, args) if run else forward(*args)
    finally:
        hooks.fetched_in_function = None


def _may_be_a_kernel(function: type) -> bool:
    """Not if it runs whole modules, as a region or a reversible sequence does."""
    is_ours = function.__module__.partition(".")[0] in ("torch", "memfit")
    return not (is_ours or "checkpoint" in function.__name__.lower())


def _as_one_step(
    function: type, ctx: Any, forward: Callable[..., Any], args: tuple[Any, ...]
) -> Any:
    hooks, operands = current_hooks(), operands_in(args)
    with _torch.without_torch_function():
        are_ordinary = bool(operands) and all(map(_torch.is_ordinary, operands))
    if not (hooks and hooks.listening and are_ordinary and _is_own(ctx, args)):
        return forward(*args)
    call = Forward(function, forward, ctx, args)
    return hooks.listening.run_function(call, operands, ctx, functools.partial(forward, *args))


def _is_own(ctx: Any, args: tuple[Any, ...]) -> bool:
    """Another thread may have called what was meant for this `ctx`."""
    return not isinstance(args[0], type(ctx)) or args[0] is ctx


def _seen_through(
    function: type, ctx: Any, forward: Callable[..., Any], args: tuple[Any, ...]
) -> Any:
    if not (hooks := current_hooks()):
        return forward(*args)
    first, collectives = len(hooks.tape.ops), kernels.collectives_so_far()
    output = forward(*args)
    is_contained = collectives == kernels.collectives_so_far() and not hooks.state.follower
    if is_contained and unheard(_has_hidden_work, hooks, first, results_of(output, ctx)):
        trust.note_hiding(function)
        if hooks.state.region:
            hooks.state.region.has_new_function = True
    return output


def _has_hidden_work(hooks: ForwardHooks, first: int, results: list[torch.Tensor]) -> bool:
    """Whether one of its results may have been filled through a pointer, and nothing else has."""
    tape = hooks.tape
    if any(tape.values[new].is_source for op in tape.ops[first:] for _, new in op.written):
        return False
    for tensor in filter(_torch.is_ordinary, results):
        if buffer := tape.find(tensor.untyped_storage()):
            value = buffer.value
            is_pinned_now = value.made_at >= first and writes.UNSEEN in (value.must_save or "")
            is_new = buffer.allocated_at is not None
            if is_new and (is_pinned_now or (value.op is not None and not marks.is_marked(tensor))):
                return True
    return False

"""Running a call's `checkpoint` regions: seen through where that may be, or else as they are."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from memfit import _torch
from memfit._torch import checkpoints
from memfit._torch.checkpoints import Request, Run
from memfit.layout import Layout, dense
from memfit.runtime.checkpointing import effects
from memfit.runtime.checkpointing.hand_back import hand_back, hand_back_reentrant
from memfit.runtime.forward import ForwardHooks, current_hooks
from memfit.runtime.native.deoptimize import deoptimize
from memfit.runtime.regions import Region
from memfit.tape.replay import unheard


@functools.cache
def catch_regions() -> None:
    """For the rest of the process. Outside an optimized call it does nothing."""
    checkpoints.intercept(_run_reentrant, _start)


def _enter(hooks: ForwardHooks | None, request: Request) -> Region | None:
    if not (hooks and hooks.listening) or hooks.state.region:
        return None
    if not (torch.is_grad_enabled() and hooks.listening.owns_hooks()) or _torch.is_transforming():
        return None
    state = hooks.state
    position, state.regions_met = state.regions_met, state.regions_met + 1
    if hooks.regions.stays(position, request):
        return None
    if not state.plan and (reason := effects.reason_beforehand(request)):
        hooks.regions.keep(position, reason)
        return None
    region = unheard(Region, state, request, position)
    # A real region would hold its inputs, so replays may start from them.
    for tensor in region.inputs if not state.follower else ():
        if _torch.is_ordinary(tensor) and (buffer := state.tape.find(tensor.untyped_storage())):
            state.replay_inputs.starts.add(buffer)
    return region


def _must_stay(hooks: ForwardHooks, region: Region, output: Any, escaped: list[Tensor]) -> bool:
    """After its function has returned. It fills `escaped`."""
    state, span = hooks.state, region.span(hooks.state)
    trace = state.follower.trace if state.follower else state.plan and state.plan.trace
    reason = None
    if not (trace and span in trace.regions):
        deoptimize(state, "it has a new checkpoint region")
        state.region = region  # for its last op's node
        try:
            unheard(hooks.catch_up)
        finally:
            state.region = None
        if region.request.is_reentrant:
            escaped += unheard(_escaped, region, output)
        reason = unheard(effects.reason_to_stay, state, region, escaped)
        if region.request.is_reentrant and not reason:
            weights = effects.weights_of(state.tape, region)
            state.region_weights.append((region.position, span.steps.stop, weights))
    if reason is None:
        state.regions.append(span)
        state.region_nodes.append(range(region.first_node + 1, _torch.next_sequence_number() + 1))
        return False
    if region.has_new_function:  # as one step, that may be replayed the next time
        hooks.regions.note_change()
    else:
        hooks.regions.keep(region.position, reason)
    hooks.abandon_plan()
    return True


def _start(request: Request, real: Callable[[], Run]) -> Run:
    hooks = current_hooks()
    region = _enter(hooks, request)
    return _see_through(hooks, region, real()) if hooks and region else real()


def _see_through(hooks: ForwardHooks, region: Region, run: Run) -> Run:
    """`run` is torch's own, which has not started."""
    try:
        try:
            region.become_real = functools.partial(hand_back, hooks, region, run)
            hooks.state.region = region
            yield
        finally:
            is_real, region.become_real = region.become_real is None, None
            hooks.state.region = None
        if not is_real and hooks.listening and _must_stay(hooks, region, None, []):
            is_real = True
            hand_back(hooks, region, run)
        if is_real:
            next(run, None)
    finally:
        run.close()


# A reentrant region is one node, with a backward pass of its own inside. So it sums the gradients
# of each input before others are added, and gives zeros to an output that nothing has used.


def _run_reentrant(request: Request, real: Callable[..., Any]) -> Any:
    hooks = current_hooks()
    trained = [arg for arg in request.args if isinstance(arg, Tensor) and arg.requires_grad]
    # Without such an input, torch gives the region's weights no gradient.
    region = _enter(hooks, request) if trained and all(map(_torch.is_ordinary, trained)) else None
    if hooks is None or region is None:
        return real(request.function, request.preserves_rng, *request.args)

    # A weight's cast must be this region's own, as it would be in its second run.
    torch.clear_autocast_cache()
    try:
        region.become_real = functools.partial(_torch.set_grad_enabled, False)
        hooks.state.region = region
        args = [_as_an_input(arg) for arg in reversed(request.args)]
        outputs = [request.function(*reversed(args))]
        del args
    finally:
        hooks.state.region = None
        _torch.set_grad_enabled(True)
    torch.clear_autocast_cache()
    escaped: list[Tensor] = []
    if region.become_real is None or _must_stay(hooks, region, outputs[0], escaped):
        return hand_back_reentrant(hooks, region, real, outputs, escaped)
    return _as_outputs(outputs[0])


def _as_an_input(arg: Any) -> Any:
    if not (isinstance(arg, Tensor) and arg.requires_grad):
        return arg
    view = arg.view_as(arg)
    view.register_hook(functools.partial(_laid_out, dense(Layout.of(arg))))
    return view


@_torch.never_compiled
def _laid_out(layout: Layout, gradient: Tensor | None) -> Tensor | None:
    """As a leaf's gradient is. Kernels choose their order of summing by the strides."""
    if gradient is None or not _torch.is_ordinary(gradient):
        return None
    strides = zip(gradient.stride(), layout.stride, layout.size, strict=True)
    if all(size == 1 or actual == wanted for actual, wanted, size in strides):
        return None
    return gradient.new_empty_strided(layout.size, layout.stride).copy_(gradient)


class RegionOutputs(torch.autograd.Function):
    """Its backward gets zeros for those that have no gradient."""

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


def _as_outputs(output: Any) -> Any:
    if not isinstance(output, tuple):
        return output
    places = [
        at for at, each in enumerate(output) if isinstance(each, Tensor) and each.requires_grad
    ]
    if len(places) < 2:
        return tuple(output)
    joined = RegionOutputs.apply(*(output[place] for place in places))
    replaced = dict(zip(places, joined, strict=True))
    return tuple(replaced.get(place, each) for place, each in enumerate(output))


def _escaped(region: Region, output: Any) -> list[Tensor]:
    """A hook may have stored one, or it is in a list among the outputs."""
    given = output if isinstance(output, tuple) else (output,)
    tensors = [each for each in given if isinstance(each, Tensor) and _torch.is_ordinary(each)]
    outputs = {tensor.untyped_storage() for tensor in tensors}
    alive = [tensor for reference in region.results if (tensor := reference()) is not None]
    alive = [tensor for tensor in alive if _torch.is_ordinary(tensor) and tensor.grad_fn]
    own = [t for t in alive if _torch.sequence_number(t.grad_fn) >= region.first_node]
    return [tensor for tensor in own if tensor.untyped_storage() not in outputs]

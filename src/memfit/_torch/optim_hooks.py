"""The private names of torch's optimizers, gradient utilities and checkpoints."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_SCALES_BY_NORM = inspect.unwrap(torch.nn.utils.clip_grads_with_norm_).__code__
_MAKES_STATE_DICT = torch.nn.Module.state_dict.__code__
no_torch_function: Any = torch._C._disabled_torch_function_impl


def step_without_hooks(kind: type[Optimizer]) -> Callable[..., Any]:
    return without_hooks(kind.step)


def without_hooks(step: Any) -> Callable[..., Any]:
    """torch wraps a class's `step` in a function that runs the step hooks."""
    return step.__wrapped__ if getattr(step, "hooked", False) else step  # type: ignore[no-any-return]


def is_hook_table(attribute: str) -> bool:
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


def is_schedulers(step: object) -> bool:
    """A scheduler wraps the `step` of its optimizer, only to hear that it was called."""
    return hasattr(step, "_wrapped_by_lr_sched")


def tell_schedulers(optimizer: Optimizer) -> None:
    vars(optimizer)["_opt_called"] = True


def clipping_limit() -> float | None:
    """The `max_norm` of the `clip_grad_norm_` that is now scaling gradients, if one is."""
    frame = _running_frame_of(_SCALES_BY_NORM)
    return None if frame is None else float(frame.f_locals["max_norm"])


def is_making_state_dict() -> bool:
    return _running_frame_of(_MAKES_STATE_DICT) is not None


def _running_frame_of(code: CodeType) -> Any:
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame


def without_data(kind: type[Tensor], like: Tensor, message: str, **changes: Any) -> Any:
    """An instance of a tensor subclass that takes no memory.

    A kernel that gets past the subclass's handler raises, where it would read a null pointer.
    """
    options: Any = {"dtype": like.dtype, "device": like.device} | changes
    tensor = Tensor._make_wrapper_subclass(kind, like.shape, strides=like.stride(), **options)
    storage = tensor.untyped_storage()._cdata
    torch._C._set_storage_data_ptr_access_error_msg(storage, message)
    return tensor


def is_held_by_autograd(tensor: Any) -> bool:
    """Or by anything else than its own Python object."""
    return bool(tensor._use_count() > 1)


def parameters_held_by(module: torch.nn.Module) -> list[Tensor]:
    """Not by its children. It may be a module whose constructor has failed."""
    return [p for p in vars(module).get("_parameters", {}).values() if p is not None]


# Backward passes

_SHALLOW = 500
"""A chain of so many nodes is freed within any thread's stack."""


def leaves_below(roots: Iterable[Any]) -> list[Tensor]:
    """Those that a backward pass from these tensors or gradient edges leads to."""
    leaves: list[Tensor] = []
    stack = []
    for root in roots:
        if not isinstance(root, Tensor):
            stack.append(root.node)
        elif root.grad_fn is None:
            leaves.append(root)
        else:
            stack.append(root.grad_fn)
    seen = set(stack)
    while stack:
        node = stack.pop()
        if type(node) is torch._C._functions.AccumulateGrad:
            leaves.append(node.variable)
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                stack.append(child)
    # torch frees nodes that Python has seen by recursion, which a deep graph turns into a segfault.
    # Python frees nested tuples without it, so let a tuple be the last to hold each child.
    if len(seen) > _SHALLOW:
        for node in seen:
            node.metadata["memfit.children"] = node.next_functions
    return leaves


def has_python_hooks(node: Any) -> bool:
    """Only the handle of a hook shows the table that it is in."""
    for register in node.register_prehook, node.register_hook:
        with register(print) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


# torch has no hook for the start of a backward pass, nor for a checkpoint region. But it looks up
# the functions that run them at each call, so they can be wrapped for a while.

AroundBackward = Callable[[Any, Callable[[], Any]], Any]
AroundRegion = Callable[[Any], AbstractContextManager[Any]]
_HAS_RUN = "_memfit_has_run"


def wrap_autograd(backward: AroundBackward, region: AroundRegion) -> Callable[[], None]:
    """Returns a function that undoes it.

    `backward` is given a pass's roots, and a function that runs it. `region` is given torch's
    record of a checkpoint region, and returns a context for its first run.
    """
    from torch.utils import checkpoint

    autograd: Any = torch.autograd
    reentrant: Any = checkpoint.CheckpointFunction
    run_engine = autograd._engine_run_backward
    forward, again = reentrant.forward, reentrant.backward

    def run_engine_wrapped(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("accumulate_grad"):  # `autograd.grad` leaves `.grad` alone
            return run_engine(roots, *args, **kwargs)
        return backward(roots, lambda: run_engine(roots, *args, **kwargs))

    def forward_wrapped(context: Any, *args: Any) -> Any:
        with region(context):
            return forward(context, *args)

    def again_wrapped(context: Any, *gradients: Any) -> Any:
        setattr(context, _HAS_RUN, not torch._C._autograd._get_current_graph_task_keep_graph())
        return again(context, *gradients)

    class CheckpointHook(checkpoint._checkpoint_hook):
        """torch enters it around the first run of a region that is not reentrant."""

        def __init__(self, frame: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(frame, *args, **kwargs)
            self._around_region = region(frame)

        def __enter__(self) -> None:
            super().__enter__()
            self._around_region.__enter__()

        def __exit__(self, *error: Any) -> None:
            self._around_region.__exit__(*error)
            super().__exit__(*error)

    wrappers = [
        (autograd, "_engine_run_backward", run_engine_wrapped),
        (reentrant, "forward", staticmethod(forward_wrapped)),
        (reentrant, "backward", staticmethod(again_wrapped)),
        (checkpoint, "_checkpoint_hook", CheckpointHook),
    ]
    originals = [vars(owner)[name] for owner, name, _ in wrappers]
    for owner, name, wrapper in wrappers:
        setattr(owner, name, wrapper)

    def undo() -> None:
        for (owner, name, wrapper), original in zip(wrappers, originals, strict=True):
            if vars(owner)[name] is wrapper:  # else someone has put their own around it
                setattr(owner, name, original)

    return undo


def will_run_again(region: Any) -> bool:
    """In this backward pass or a later one, for a record that `wrap_autograd` has passed on."""
    if isinstance(region, torch.autograd.function.FunctionCtx):
        return not getattr(region, _HAS_RUN, False)
    return not region.is_recomputed.get(torch._C._current_graph_task_id(), False)

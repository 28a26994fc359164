"""The private names of torch's optimizers and gradient utilities."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_SCALES_BY_NORM = inspect.unwrap(torch.nn.utils.clip_grads_with_norm_).__code__
no_torch_function: Any = torch._C._disabled_torch_function_impl


def step_without_hooks(kind: type[Optimizer]) -> Callable[..., Any]:
    """torch wraps a class's `step` in a function that runs the step hooks."""
    step: Any = kind.step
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
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not _SCALES_BY_NORM:
        frame = frame.f_back
    return None if frame is None else float(frame.f_locals["max_norm"])


def without_data(kind: type[Tensor], like: Tensor, **changes: Any) -> Any:
    """An instance of a tensor subclass that takes no memory."""
    options: Any = {"dtype": like.dtype, "device": like.device} | changes
    return Tensor._make_wrapper_subclass(kind, like.shape, strides=like.stride(), **options)


def is_held_by_autograd(tensor: Any) -> bool:
    """Or by anything else than its own Python object."""
    return bool(tensor._use_count() > 1)

"""`optimize_inference`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from memfit.budgets import checked_flag, parse_budget
from memfit.inference.examples import accepting_a_dict
from memfit.inference.lean import LeanModule
from memfit.inference.scheduler import Options


@accepting_a_dict
def optimize_inference(
    model: nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: int | float | str | None = None,
    inplace: bool = True,
    reuse_buffers: bool = True,
    split: bool = True,
) -> nn.Module:
    """A module that runs `model` in less memory than `no_grad` does, on its weights.

    Args:
        model: In eval mode. It is left as it is.
        args: An example: a tensor, a tuple, or a dict of keyword arguments. Later
            calls may have other sizes.
        kwargs: The example's keyword arguments.
        budget: The most that a call may allocate, in the forms that `optimize` takes; a share is
            one of `no_grad`'s peak. Without one, the least memory within 10 % more time.
        inplace: Whether ops overwrite dead operands, branches run in the best order, and
            concatenations are filled as their parts are made.
        reuse_buffers: Whether ops write into dead buffers.
        split: Whether segments run on slices of the batch or bands of the image. That changes
            results by rounding; without it they are the same bit for bit.
    """
    if isinstance(model, LeanModule):
        model = model.model
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"optimize_inference takes an eager nn.Module, not {model!r:.60}.")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict of keyword arguments, not {kwargs!r:.60}.")
    flags = {"inplace": inplace, "reuse_buffers": reuse_buffers, "split": split}
    options = Options(
        None if budget is None else parse_budget(budget),
        **{name: checked_flag(name, flag) for name, flag in flags.items()},
    )
    lean = LeanModule(model, options)
    case, _ = lean.prepare(args if isinstance(args, tuple) else (args,), dict(kwargs or {}))
    # A share may be out of reach for a small example, and well within it for a real batch.
    if not case.fits and not isinstance(options.budget, float):
        raise case.refusal()
    return lean

"""What the Python stack says about the op that is running. Unlike hooks, this changes no model."""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Iterator
from types import FrameType

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit.tape.replay import returned_tensors


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _callers_within_module() -> Iterator[FrameType]:
    return itertools.takewhile(lambda frame: frame.f_code is not _torch.MODULE_CALL, _callers())


def running_modules() -> list[nn.Module]:
    """The modules that are being called, from the innermost out."""
    return [frame.f_locals["self"] for frame in _callers() if frame.f_code is _torch.MODULE_CALL]


def called_from(package: str) -> bool:
    """Whether code of this package is running, within the innermost module."""
    return package in sys.modules and any(
        frame.f_globals.get("__name__", "").startswith(package)
        for frame in _callers_within_module()
    )


def may_run_raw_kernels() -> bool:
    """Inside a custom `Function`, or in a compiled region, which is one if it needs gradients."""
    if not _torch.in_forward_mode():
        return True
    return not torch.is_grad_enabled() and called_from(_torch.COMPILED_CODE)


def handed_to_custom_function() -> list[Tensor]:
    """The tensors given to the running `Function.forward`, which a raw kernel may write to."""
    for frame in _callers_within_module():
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] != ("self",):
            names, rest, _, found = inspect.getargvalues(frame)
            return returned_tensors([found.get(name) for name in (*names, rest or "")])
    return []

"""What the Python stack says about the op that is running. Unlike hooks, this changes no model."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from types import FrameType

import torch
from torch import nn

from memfit import _torch


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1).f_back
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


def hides_its_work() -> bool:
    """Inductor's code allocates unseen, and in inference mode ops come whole, aliasing and all."""
    if torch.is_inference_mode_enabled():
        return True
    return not torch.is_grad_enabled() and called_from(_torch.COMPILED_CODE)

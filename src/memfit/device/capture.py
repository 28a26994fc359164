"""Stepping aside while a CUDA graph, or another backend's like of it, is being captured.

Kernels are only noted then. Nothing can be measured or read back, and no generator can be copied.
"""

from __future__ import annotations

import warnings
import weakref

import torch

_warned: weakref.WeakSet[object] = weakref.WeakSet()


def is_capturing() -> bool:
    """This initializes no device."""
    accelerator = torch.accelerator.current_accelerator()
    module = getattr(torch, accelerator.type, None) if accelerator else torch.cuda
    ask = getattr(module, "is_current_stream_capturing", None)
    return bool(ask and getattr(module, "is_initialized", lambda: True)() and ask())


def steps_aside(owner: object) -> bool:
    """Whether a model has to run plainly now. Each is warned of that once."""
    if not is_capturing():
        return False
    if owner not in _warned:
        _warned.add(owner)
        warnings.warn(
            "memfit: no budget applies while a CUDA graph is being captured. The graph takes as "
            "much memory as plain PyTorch does.",
            stacklevel=3,
        )
    return True

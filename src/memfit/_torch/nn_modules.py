"""Where `nn.Module` keeps its submodules and its forward hooks."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module

from memfit import _torch

Hooks = dict[int, Any]

BUILT_IN = frozenset(vars(nn.Module())) - {"training"}
"""The attributes that every module has."""


CALL_OVERRIDE = "_compiled_call_impl"
"""What `module(...)` calls in place of `call`, if it is not None. It is meant for
`module.compile()`. Pickles and copies leave it out, and Dynamo goes past it."""


def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Its hooks and its `forward`."""
    return module._call_impl(*args, **kwargs)


_torch.skip_frames(call, with_callees=False)


def submodules_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def hooks_of(module: nn.Module) -> tuple[Hooks, Hooks]:
    """Those that run before its `forward`, and those that run after it."""
    return module._forward_pre_hooks, module._forward_hooks


def global_hooks() -> tuple[Hooks, Hooks]:
    """As `hooks_of`, but those that run around every module."""
    return every_module._global_forward_pre_hooks, every_module._global_forward_hooks


def is_scripted_table(thing: object) -> bool:
    """Whether it stands for a scripted module's parameters or buffers, which C++ holds."""
    return type(thing) is torch.jit._script.OrderedDictWrapper

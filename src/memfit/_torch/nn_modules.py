"""Where `nn.Module` keeps its submodules and its forward hooks."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module

Hooks = dict[int, Any]

BUILT_IN = frozenset(vars(nn.Module())) - {"training"}
"""The attributes that every module has."""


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

"""`keep` and `drop`, which speak to the call that is running on this thread."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit.runtime.forward import current_hooks
from memfit.tape.records import Hint
from memfit.utils.nested import tensors_in

Hinted = TypeVar("Hinted", bound=Tensor | nn.Module)


def keep(x: Hinted) -> Hinted:
    """Never rebuild this tensor, or this module's outputs. Returns `x`."""
    return _apply(x, "keep")


def drop(x: Hinted) -> Hinted:
    """Always rebuild this tensor, or this module's outputs, where that is possible. Returns `x`."""
    return _apply(x, "drop")


class OutputHint:
    """A forward hook. Pickled models name this class, so it must stay where it is."""

    def __init__(self, hint: Hint) -> None:
        self.hint = hint

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        for tensor in tensors_in(output):
            _apply(tensor, self.hint)


def _apply(x: Hinted, hint: Hint) -> Hinted:
    if not isinstance(x, Tensor | nn.Module):
        raise TypeError(f"memfit.{hint} takes a tensor or a module, not {type(x).__name__}.")
    if torch.compiler.is_compiling():
        return x
    if isinstance(x, nn.Module):
        hooks = [hook for hook in _torch.forward_hooks(x) if isinstance(hook, OutputHint)]
        if hooks:
            hooks[0].hint = hint
        else:
            x.register_forward_hook(OutputHint(hint))
    elif running := current_hooks():
        running.hint(x, hint)
    return x

"""Firing a block's hooks around the steps that stand for its `forward`.

Only `Module.__call__` knows all kinds of hook and their order. So the block is called as usual, and
for the moment in which that looks `forward` up, it finds a stand-in that runs the steps:

    call_with_forward(block, run_steps, ...)     # pre-hooks, `run_steps`, hooks

So the hooks fire once, and never in a replay.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from memfit._torch import thread_contexts as contexts
from memfit.nn.branches import Keywords
from memfit.ops.settings import Undo, unwind, with_undo

_lock = threading.RLock()
"""Held while a stand-in is in place, since two threads may call one block."""


def may_skip_call(block: nn.Module) -> bool:
    """Whether steps can stand for the block, with nothing that a call of it does left out."""
    if contexts.has_call_hooks(block):
        return run_apart(block)
    return type(block).__call__ is nn.Module.__call__


def run_apart(block: nn.Module) -> bool:
    """Whether the block has hooks that can fire apart from its steps.

    If they can't, they are part of each call of it. FSDP's hooks fetch the weights for a replay,
    and code around a compiled or overridden `__call__` may be more than hooks.
    """
    return (
        contexts.has_call_hooks(block)
        and type(block).__call__ is nn.Module.__call__
        and not isinstance(block, torch.jit.ScriptModule)
        and not contexts.has_compiled_call(block)
        and not contexts.is_managed_by_fsdp(block)
    )


def call_with_forward(
    block: nn.Module, forward: Callable[..., Any], inputs: Sequence[Tensor], kwargs: Keywords
) -> Any:
    """By the time that `forward` runs, the block has its own again."""
    thread, attributes = threading.get_ident(), vars(block)

    def call(undo: Undo) -> Any:
        _lock.acquire()
        undo.append(_lock.release)
        own = block.forward

        @functools.wraps(own)
        def stand_in(*args: Any, **keywords: Any) -> Any:
            if threading.get_ident() != thread:
                return own(*args, **keywords)
            unwind(undo)
            return forward(*args, **keywords)

        if "forward" in attributes:
            undo.append(functools.partial(attributes.update, forward=own))
        else:
            undo.append(functools.partial(attributes.pop, "forward", None))
        attributes["forward"] = stand_in
        return block(*inputs, **kwargs)

    return with_undo(call)

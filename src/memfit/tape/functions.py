"""One call of a custom `Function`'s `forward`, as a step that can run again.

Its *operands* are the tensors among its arguments, and its *results* are all the tensors that it
returns or leaves on its `ctx`:

    forward(ctx, x, weight, 1e-6)    reads    x, weight
                                     gives    y, and the saved x, weight and scale

A replay calls `forward` with a `ctx` that nothing else sees. Autograd keeps the node of the first
run, so whatever that run has put on the real `ctx` stays.
"""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from memfit import _torch
from memfit.ops import trust
from memfit.ops.context_snapshot import ContextSnapshot
from memfit.ops.info import function_info
from memfit.utils.nested import tensors_in

_OPERAND = object()
"""In place of a tensor among the arguments."""
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_CONSTANTS = type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size


class Forward:
    """All of one call but its operands. Its lists and dicts are copies, for a replay to change."""

    def __init__(
        self, function: type, forward: Callable[..., Any], ctx: Any, args: tuple[Any, ...]
    ) -> None:
        self.function, self._forward = function, forward
        self.info = function_info(trust.name_of(function), trust.is_listed(function))
        # With `setup_context`, a forward takes no `ctx`.
        self._takes_ctx = bool(args) and args[0] is ctx
        self._needs_input_grad = ctx.needs_input_grad
        self.others: list[Any] = []
        """The arguments that are neither tensors nor containers."""
        operands: list[Tensor] = []
        self._args = _mapped(args[self._takes_ctx :], lambda arg: self._take(arg, operands))
        self._requires_grad = [tensor.requires_grad for tensor in operands]
        self._weights = [each if isinstance(each, nn.Parameter) else None for each in operands]
        self.context = ContextSnapshot(operands)

    def _take(self, arg: Any, operands: list[Tensor]) -> Any:
        if isinstance(arg, Tensor):
            operands.append(arg)
            return _OPERAND
        self.others.append(arg)
        return _as_of_now(arg)

    @cached_property
    def switches(self) -> str:
        """What may decide whether it works in place, for telling one step from another."""
        return f"{self.info.name}{[arg for arg in self.others if arg is None or type(arg) is bool]}"

    @property
    def constants(self) -> str:
        """What may decide its cost."""
        return repr([arg for arg in self.others if isinstance(arg, _CONSTANTS)])

    @property
    def has_a_generator(self) -> bool:
        return any(isinstance(arg, (torch.Generator, *_GENERATORS)) for arg in self.others)

    def hidden_tensors(self) -> list[Tensor]:
        """Those that it can reach through an argument such as a module."""
        objects = [arg for arg in self.others if not isinstance(arg, _CONSTANTS)]
        found = tensors_in([objects, [getattr(each, "__dict__", None) for each in objects]])
        return [tensor for tensor in found if _torch.is_ordinary(tensor)]

    def run_again(self, operands: Sequence[Tensor]) -> list[Tensor]:
        given = map(_as_it_was, operands, self._requires_grad, self._weights)
        args = _mapped(self._args, lambda arg: next(given) if arg is _OPERAND else _as_of_now(arg))
        ctx: Any = FunctionCtx()
        ctx.needs_input_grad, ctx.to_save = self._needs_input_grad, None
        output = self._forward(ctx, *args) if self._takes_ctx else self._forward(*args)
        with _torch.without_torch_function():
            return [_torch.detached(tensor) for tensor in results_of(output, ctx)]


def operands_in(args: Any) -> list[Tensor]:
    found: list[Any] = []
    _mapped(args, found.append)
    return [arg for arg in found if isinstance(arg, Tensor)]


def results_of(output: Any, ctx: Any) -> list[Tensor]:
    # A real `ctx` keeps these outside its `__dict__`.
    own = "to_save", "dirty_tensors", "non_differentiable", "saved_for_forward"
    attributes = [value for name, value in vars(ctx).items() if name not in own]
    return list(tensors_in([output, ctx.to_save, attributes]))


def _mapped(arg: Any, change: Callable[[Any], Any]) -> Any:
    if type(arg) in (list, tuple):
        return type(arg)([_mapped(item, change) for item in arg])
    if type(arg) is dict:
        return {key: _mapped(item, change) for key, item in arg.items()}
    return change(arg)


def _as_of_now(arg: Any) -> Any:
    """A replay draws from a copy of a generator that it is given."""
    if isinstance(arg, torch.Generator):
        return arg.clone_state()
    return copy.deepcopy(arg) if isinstance(arg, _GENERATORS) else arg


def _as_it_was(tensor: Tensor, requires_grad: bool, weight: Tensor | None) -> Tensor:
    """A kernel may look at a weight's class and attributes, and skip work for a frozen input."""
    with _torch.without_torch_function():
        if weight is not None and weight.untyped_storage() is tensor.untyped_storage():
            return weight
        return _torch.detached(tensor).requires_grad_(requires_grad)

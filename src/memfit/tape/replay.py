"""Running a recorded op again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from memfit import _torch
from memfit.errors import MemfitError
from memfit.tape import randomness, settings
from memfit.tape.effects import effects_of
from memfit.tape.layout import Layout, stand_in, zeros
from memfit.tape.values import SHAPE_ONLY, Op, Ref

Result = TypeVar("Result")


def replaying(work: Callable[..., Result], *args: Any) -> Result:
    """Shuts out what would change an op on its way to the kernel. `replay` must run in here.

    It is no context manager, since an interrupt can strike between the halves of one in Python.
    """
    grad_enabled = torch.is_grad_enabled()
    with _torch.without_autocast(), _torch.without_torch_function(), _torch.outside_transforms():
        try:
            return work(*args)
        finally:
            _torch.set_grad_enabled(grad_enabled)


def replay(op: Op, tensor_for: Callable[[Ref], Tensor]) -> list[Tensor]:
    """All that the op returns. It writes to the values that it wrote to the first time."""
    assert op.args is not None
    # Some kernels, the CPU's LSTM for one, give other bits or fewer results under no_grad.
    _torch.set_grad_enabled(op.grad_enabled)
    if op.shortcut:
        given = op.args[: op.shortcut.arity]
        return op.shortcut.run(*_filled_in((op.note, *given) if op.note else given, tensor_for))
    args, kwargs, effects = _filled_in(op.args, tensor_for), op.kwargs, effects_of(op.func)
    if kwargs:
        kwargs = dict(zip(kwargs, _filled_in(kwargs.values(), tensor_for), strict=True))
    if op.generator is None and settings.still_hold(op.settings):
        result = effects.kernel(*args, **kwargs)
        return [result] if type(result) is Tensor else returned_tensors(result)
    with settings.applied(op.settings):
        if op.generator is None:
            return returned_tensors(effects.kernel(*args, **kwargs))
        return returned_tensors(randomness.run_again(effects, tuple(args), kwargs, op.generator))


def check_result(op: Op, tensor: Tensor, layout: Layout) -> None:
    if (tensor.shape, tensor.stride(), tensor.dtype) != layout[:3]:
        raise MemfitError(
            f"{op.func} gave {Layout.of(tensor)} when it was replayed, but {layout} in the "
            "forward pass. Keep torch's backend settings the same until backward has run, "
            "or pass recompute=False."
        )


def _filled_in(args: Iterable[Any], tensor_for: Callable[[Ref], Tensor]) -> list[Any]:
    filled = []
    for arg in args:
        if type(arg) is Ref:
            arg = tensor_for(arg) if arg.value >= 0 else _unread(arg)
        elif type(arg) is list:
            arg = _filled_in(arg, tensor_for)
        filled.append(arg)
    return filled


def _unread(ref: Ref) -> Tensor:
    if ref.value == SHAPE_ONLY:
        return stand_in(ref.layout)
    return ref.layout.view(zeros(ref.layout.span, ref.layout.device))


def returned_tensors(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    if isinstance(result, tuple | list):
        return [tensor for item in result for tensor in returned_tensors(item)]
    return []

"""Running a recorded op again.

The record has a `TensorRef` for each tensor, and the caller says which tensor stands for it now:

    (y,) = replaying(replay, op, lambda ref: ref.layout.view(storages[ref.value], ref.offset))

The op runs under its recorded grad mode, backend settings and random state, so the bits repeat.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from memfit import _torch
from memfit.device.stand_ins import stand_in
from memfit.errors import MemfitError
from memfit.layout import Layout, zeros
from memfit.ops import op_info, settings
from memfit.tape import randomness
from memfit.tape.records import SHAPE_ONLY, OpRecord, TensorRef

Result = TypeVar("Result")
_NO_TENSORS = frozenset({type(None), bool, int, float, str, torch.dtype})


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


def unheard(work: Callable[..., Result], *args: Any) -> Result:
    """For memfit's own work amid the model's, outside a mode's handler."""
    with _torch.without_dispatch_modes():
        return replaying(work, *args)


def replay(op: OpRecord, tensor_for: Callable[[TensorRef], Tensor]) -> list[Tensor]:
    """All that the op returns. It writes to the values that it wrote to the first time."""
    assert op.args is not None
    # Some kernels, the CPU's LSTM for one, give other bits or fewer results under no_grad.
    _torch.set_grad_enabled(op.grad_enabled)
    if op.shortcut:
        given = op.args[: op.shortcut.arity]
        return op.shortcut.run(*_filled_in((op.note, *given) if op.note else given, tensor_for))
    args, kwargs, info = _filled_in(op.args, tensor_for), op.kwargs, op_info(op.func)
    if kwargs:
        kwargs = dict(zip(kwargs, _filled_in(kwargs.values(), tensor_for), strict=True))
    rerun = op.own_rerun()
    if op.generator is None and rerun is None and settings.still_hold(op.settings):
        result = info.kernel(*args, **kwargs)
        return [result] if type(result) is Tensor else returned_tensors(result)

    def run(undo: settings.Undo) -> Any:
        settings.apply(op.settings, undo)
        if rerun:
            return rerun.run(args, kwargs)
        if op.generator is None:
            return info.kernel(*args, **kwargs)
        return randomness.run_again(info, tuple(args), kwargs, op.generator)

    return returned_tensors(settings.with_undo(run))


def refuse_result(op: OpRecord, tensor: Tensor, layout: Layout) -> NoReturn:
    raise MemfitError(
        f"{op.func} gave {Layout.of(tensor)} when it was replayed, but {layout} in the "
        "forward pass. Keep torch's backend settings the same until backward has run, "
        "or pass recompute=False."
    )


def _filled_in(args: Iterable[Any], tensor_for: Callable[[TensorRef], Tensor]) -> list[Any]:
    filled = []
    for arg in args:
        if type(arg) is TensorRef:
            arg = tensor_for(arg) if arg.value >= 0 else unread(arg.value, arg.layout)
        elif type(arg) is list:
            arg = _filled_in(arg, tensor_for)
        filled.append(arg)
    return filled


def unread(kind: int, layout: Layout) -> Tensor:
    """For an argument that is `SHAPE_ONLY` or `SCRATCH`."""
    if kind == SHAPE_ONLY:
        return stand_in(layout)
    return layout.view(zeros(layout.span, layout.device))


def returned_tensors(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    found = []
    for item in result if isinstance(result, (tuple, list)) else ():
        if type(item) in _NO_TENSORS:  # `isinstance` is slow to say so
            continue
        if isinstance(item, Tensor):
            found.append(item)
        else:
            found += returned_tensors(item)
    return found

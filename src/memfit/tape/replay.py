"""Running a recorded op again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.errors import MemfitError
from memfit.tape import randomness, settings
from memfit.tape.effects import effects_of
from memfit.tape.layout import Layout, stand_in, zeros
from memfit.tape.values import SCRATCH, SHAPE_ONLY, Op, Ref


@contextmanager
def replaying() -> Iterator[None]:
    """Shuts out what would change an op on its way to the kernel. `replay` must run in here."""
    with _torch.without_autocast(), _torch.without_torch_function(), torch.no_grad():
        yield


def replay(
    op: Op, storages: Mapping[int, UntypedStorage], check: bool = True
) -> dict[int, UntypedStorage]:
    """The op's outputs by value. It writes to the storages that it wrote to the first time."""
    assert op.args is not None
    args = tuple([_filled_in(arg, storages) for arg in op.args])
    kwargs = {name: _filled_in(arg, storages) for name, arg in op.kwargs.items()}
    unchanged = settings.current(with_backends=len(op.settings) > 1) is op.settings
    try:
        # Some kernels, the CPU's LSTM for one, give other bits or fewer results under no_grad.
        _torch.set_grad_enabled(op.grad_enabled)
        with nullcontext() if unchanged else settings.applied(op.settings):
            if op.generator is None:
                result = op.func(*args, **kwargs)
            else:
                effects = effects_of(op.func)
                result = randomness.run_again(op.func, effects, args, kwargs, op.generator)
    finally:
        _torch.set_grad_enabled(False)
    tensors = returned_tensors(result)
    outputs = {new: storages[old] for old, new in op.written}
    for (position, value), layout in zip(op.created, op.layouts, strict=True):
        tensor = tensors[position]
        if check and (tensor.shape, tensor.stride(), tensor.dtype) != layout[:3]:
            raise MemfitError(
                f"{op.func} gave {Layout.of(tensor)} when it was replayed, but {layout} in the "
                "forward pass. Keep torch's backend settings the same until backward has run, "
                "or pass recompute=False."
            )
        outputs[value] = tensor.untyped_storage()
    return outputs


def _filled_in(arg: Any, storages: Mapping[int, UntypedStorage]) -> Any:
    if type(arg) is list:
        return [_filled_in(item, storages) for item in arg]
    if type(arg) is not Ref:
        return arg
    if arg.value == SHAPE_ONLY:
        return stand_in(arg.layout)
    if arg.value == SCRATCH:
        return arg.layout.view(zeros(arg.layout.span, arg.layout.device))
    return arg.layout.view(storages[arg.value], arg.offset)


def returned_tensors(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    if isinstance(result, tuple | list):
        return [tensor for item in result for tensor in returned_tensors(item)]
    return []

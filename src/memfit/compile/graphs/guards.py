"""Noticing a change to a tensor from which a compiled backward graph recomputes.

Autograd checks the versions of what the graph has saved, but `.data` and NumPy count none. Plain
compiled code would not have read such a tensor again, or only for a formula of its own.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from memfit import _torch
from memfit._torch.dynamo import Compiled
from memfit.device import backend_of
from memfit.errors import OverwrittenError
from memfit.tape import marks
from memfit.tape.writes import WriteGuard, is_parameter_or_view


def guarded(code: Compiled, inputs: Collection[int], outputs: Collection[int]) -> Compiled:
    """`inputs` and `outputs` are the positions of those that its replays read."""
    if not (inputs or outputs):
        return code

    def run(*arguments: Any) -> Any:
        read = _ordinary([arguments[position] for position in inputs])
        were_marked = [(tensor, marks.is_marked(tensor)) for tensor in read]
        results = code(*arguments)
        marks.restore_marks(were_marked)  # generated kernels take pointers to what they only read
        with _torch.without_dispatch_modes(), _torch.without_torch_function():
            guards = _Guards(read + _ordinary([results[position] for position in outputs]))
            nodes = {each.grad_fn for each in results if isinstance(each, Tensor)}
        for node in nodes - {None}:
            node.register_prehook(guards.check)  # type: ignore[union-attr]
        return results

    return run


def _ordinary(items: Sequence[Any]) -> list[Tensor]:
    return [item for item in items if isinstance(item, Tensor) and _torch.is_ordinary(item)]


class _Guards:
    """Of one run of a graph. It holds no tensor, since an output would keep its own node alive."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._guards = []
        for tensor in tensors:
            # An activation may lie in a CUDA graph's pool, which can't take a marked block back.
            is_queued = backend_of(tensor.device).is_asynchronous
            guard = WriteGuard(tensor, trusts_mark=is_queued and is_parameter_or_view(tensor))
            self._guards.append((guard, weakref.ref(tensor), weakref.ref(tensor.untyped_storage())))

    @_torch.never_compiled
    def check(self, _: object) -> None:
        for guard, reference, storage in self._guards:
            tensor = reference()
            if tensor is None and storage() is None:
                continue  # saved-tensor hooks have put a copy in its place
            if guard.is_broken(tensor, may_wait=guard.is_weight):
                described = "" if tensor is None else f" [{tensor.dtype} {list(tensor.shape)}]"
                raise OverwrittenError(
                    f"The compiled backward pass has to recompute from a tensor{described} that "
                    "was modified in place after it was read. Change it after the backward pass, "
                    "give the model a copy, or pass recompute=False."
                )

"""Looking at the ops inside a kernel from outside ATen, for what a second run would do again.

They don't go on the tape. But one that writes to a module's buffer, or draws from a generator of
its own, shows that the kernel is no function of its arguments, whatever has been said of it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.ops import WRITES, OpInfo, op_info, trust
from memfit.tape.replay import returned_tensors
from memfit.tape.tape import Tape
from memfit.tape.writes import WriteGuard

_WRITES_OUTSIDE = "it writes to a tensor that is not one of its arguments"


class Inside(_torch.DispatchMode):
    """For one run. A custom op runs under it, and a `Function`'s ops come from the recorder."""

    def __init__(
        self,
        tape: Tape,
        operands: Sequence[Tensor],
        hidden: Sequence[Tensor],
        generators: Sequence[torch.Generator],
    ) -> None:
        """`hidden` are the other tensors that it is known to reach."""
        super().__init__()
        self._tape, self._has_generators = tape, bool(generators)
        self._known = weakref.WeakSet[UntypedStorage](_storages(operands))
        self._problem: str | None = None
        hidden = [tensor for tensor in hidden if tensor.untyped_storage() not in self._known]
        self._guards = [WriteGuard(tensor, trusts_mark=False) for tensor in hidden]
        for storage in _storages(hidden):
            self._note_outsider(storage, is_written=False)

    @_torch.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        self.note(op_info(func), args, kwargs or {}, result)
        return result

    def note(
        self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        if trust.is_collective(info.name):
            self._problem = "it runs a collective"
        if info.argument("generator", args, kwargs) is not None and not self._has_generators:
            self._problem = "it draws from a generator that is not one of its arguments"
        roles, read = info.roles_for(args, kwargs), set[UntypedStorage]()
        places: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        for place, arg in places if info.name != "lift_fresh" else ():
            for storage in _storages(returned_tensors(arg)):
                read.add(storage)
                if storage not in self._known:
                    self._note_outsider(storage, roles.get(place) in WRITES and not info.is_view)
        self._known.update(set(_storages(returned_tensors(result))) - read)

    def problem(self) -> str | None:
        """After it has returned."""
        is_written = any(guard.is_broken() for guard in self._guards)
        return _WRITES_OUTSIDE if is_written else self._problem

    def _note_outsider(self, storage: UntypedStorage, is_written: bool) -> None:
        if is_written:
            self._problem = _WRITES_OUTSIDE
        elif (buffer := self._tape.find(storage)) and buffer.allocated_at is not None:
            self._problem = "it reads an activation that is not one of its arguments"


def _storages(tensors: Sequence[Tensor]) -> Iterator[UntypedStorage]:
    return (tensor.untyped_storage() for tensor in tensors if _torch.is_ordinary(tensor))

"""Follows samples through the forward pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from memfit import _torch
from memfit.samples import flow
from memfit.samples.calls import Call, tensors_in
from memfit.samples.errors import BATCH_NORM_ADVICE, SampleError
from memfit.samples.owners import Mixing, filled
from memfit.tape.effects import Role


@dataclass
class Guess:
    """That a further input is a batch. A mask or positions may be of that size by chance."""

    is_right: bool | None = None


class Owners(NamedTuple):
    numbers: Tensor
    guess: Guess | None = None

    @property
    def is_void(self) -> bool:
        return self.guess is not None and self.guess.is_right is False

    @property
    def is_sure(self) -> bool:
        return self.guess is None or self.guess.is_right is True


class Mixed(NamedTuple):
    """Made from several samples."""

    where: str
    is_total: bool
    """Whether it may be the loss, or on the way to it."""

    def error(self) -> SampleError:
        return SampleError(
            f"{self.where} mixes the samples of the batch, so they have no gradients of their own. "
            "Take it along another dimension, as nn.LayerNorm and nn.GroupNorm do, or check "
            "batch_dim."
        )


Mark = Owners | Mixed


class Forward:
    def __init__(self, size: int, module_name: Callable[[], str | None]) -> None:
        """`module_name` tells which of the model's modules is running."""
        self.marks: Any = WeakIdKeyDictionary()
        self._size, self._module_name = size, module_name

    def mark_of(self, tensor: Tensor) -> Mark | None:
        mark: Mark | None = self.marks.get(tensor)
        return None if isinstance(mark, Owners) and mark.is_void else mark

    def run(self, call: Call) -> Any:
        marks = {id(x): mark for x in call.tensors if (mark := self.mark_of(x))}
        if not marks or call.effects.roles.get(0) is Role.SHAPE:
            return call.run()
        if call.name in _BATCH_NORMS and self._module_name():
            self._check_batch_norm(call, marks)
        before = call
        if call.effects.reshapes_in_place:
            old = call.tensors[0].detach()
            marks[id(old)] = marks.pop(id(call.tensors[0]))
            before = call.with_tensors(lambda _: old)
        output = call.run()
        results, target = tensors_in(output), call.written
        for result, mark in zip(results, self._marks_for(before, marks, results), strict=True):
            if isinstance(result, nn.Parameter):  # as when an embedding has a max_norm
                continue
            if result is target and (base := _torch.base_of(result)) is not None:
                self._write_through(base, result, mark)
            self._set(result, mark)
        return output

    def _set(self, tensor: Tensor, mark: Mark | None) -> None:
        if isinstance(mark, Owners):
            numbers = filled(mark.numbers, self._size)
            mark = None if numbers is None else Owners(numbers, mark.guess)
        is_count = not tensor.is_floating_point() and not tensor.is_complex()
        if mark is None or (isinstance(mark, Mixed) and is_count):
            self.marks.pop(tensor, None)
        else:
            self.marks[tensor] = mark

    def _marks_for(
        self, call: Call, marks: dict[int, Mark], results: list[Tensor]
    ) -> list[Mark | None]:
        if not results:
            return []
        if mixed := [x for x in call.tensors if isinstance(marks.get(id(x)), Mixed)]:
            return [self._still_mixed(marks, mixed)] * len(results)
        owned = {key: mark for key, mark in marks.items() if isinstance(mark, Owners)}
        sure = {key: mark for key, mark in owned.items() if mark.is_sure}
        guesses = [mark.guess for mark in owned.values() if mark.guess and not mark.is_sure]
        try:
            found = _owners_of(call, owned, results)
            for guess in guesses:
                guess.is_right = True if sure or guess is not guesses[0] else None
        except Mixing as mixing:
            if not sure and not any(x.requires_grad for x in call.tensors if id(x) in owned):
                return [None] * len(results)
            try:
                found = _owners_of(call, sure or owned, results)
            except Mixing:
                return [Mixed(self._where(call), mixing.is_total)] * len(results)
            for guess in guesses:
                guess.is_right = False
        origin = None if sure else guesses[0]
        return [None if each is None else Owners(each, origin) for each in found]

    def _still_mixed(self, marks: dict[int, Mark], mixed: list[Tensor]) -> Mixed:
        found: list[Any] = [marks[id(x)] for x in mixed]
        first: Mixed = min(found, key=lambda mark: mark.is_total)
        goes_back = len(marks) > len(set(map(id, mixed))) and any(x.requires_grad for x in mixed)
        return first._replace(is_total=False) if goes_back else first

    def _write_through(self, base: Tensor, view: Tensor, mark: Mark | None) -> None:
        old, was = self.mark_of(base), self.mark_of(view)
        if isinstance(old, Mixed) or isinstance(mark, Mixed):
            self._set(base, old if isinstance(old, Mixed) else mark)
        elif mark and not (isinstance(was, Owners) and torch.equal(was.numbers, mark.numbers)):
            found = flow.after_write(base, old.numbers if old else None, view, mark.numbers)
            self._set(base, None if found is None else mark._replace(numbers=found))

    def _check_batch_norm(self, call: Call, marks: dict[int, Mark]) -> None:
        """Before it updates its statistics."""
        if isinstance(mark := marks.get(id(call["input"])), Owners):
            try:
                _owners_of(call, {id(call["input"]): mark}, [call["input"]])
            except Mixing:
                raise SampleError(
                    f"{self._where(call)} is batch norm in train mode, which mixes samples. "
                    f"{BATCH_NORM_ADVICE}"
                ) from None

    def _where(self, call: Call) -> str:
        return f"The op {call.name.strip('_')} in {self._module_name() or 'the loss'}"


_BATCH_NORMS = flow.BATCH_NORMS.split()


def _owners_of(call: Call, owned: dict[int, Owners], results: list[Tensor]) -> list[Tensor | None]:
    numbers = {key: mark.numbers for key, mark in owned.items()}
    return flow.owners_of(call, lambda x: numbers.get(id(x)), results, is_backward=False)

"""Running a list of ops, and letting go of each value after its last use."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from memfit.inference.program import ProgramOp

AfterOp = Callable[[ProgramOp, Mapping[int, Any]], None]
"""Is given an op that has run, and all values that are alive."""


class Observer:
    abridges = False
    """Whether a segment runs only a few of its parts. The rest of its results is then zero."""
    is_dry_run = False
    """Whether the run only measures, and so calls no hooks."""

    def starts(self, op: ProgramOp) -> None:
        pass

    def ends(self, op: ProgramOp) -> None:
        pass


observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextmanager
def observed_by(watcher: Observer) -> Iterator[None]:
    token = observer.set(watcher)
    try:
        yield
    finally:
        observer.reset(token)


class Routine:
    """Holds nothing between calls, so threads may share it."""

    def __init__(
        self, ops: Sequence[ProgramOp], inputs: Sequence[int], outputs: Sequence[int]
    ) -> None:
        self.ops, self._inputs, self._outputs = ops, inputs, outputs
        last = {value: i for i, op in enumerate(ops) for value in op.reads + op.results}
        self._frees: list[list[int]] = [[] for _ in ops]
        for value in last.keys() - set(outputs):
            self._frees[last[value]].append(value)

    def __call__(self, inputs: Sequence[Any], after_op: AfterOp | None = None) -> list[Any]:
        values, watcher = dict(zip(self._inputs, inputs, strict=True)), observer.get()
        for op, frees in zip(self.ops, self._frees, strict=True):
            if watcher:
                watcher.starts(op)
            if op.returns_many:
                values.update(zip(op.results, op.call(*[values[v] for v in op.reads]), strict=True))
            else:
                values[op.results[0]] = op.call(*[values[v] for v in op.reads])
            if watcher:
                watcher.ends(op)
            if after_op:
                after_op(op, values)
            for value in frees:
                del values[value]
        return [values[value] for value in self._outputs]

"""The ops of a call and what they read, as a graph needs them: with views, and by module."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from memfit import _torch
from memfit.ops import OpInfo
from memfit.profiling.sandbox import Sandbox
from memfit.profiling.step_analysis import DEFAULTS, StepAnalysis
from memfit.runner.report import form_of
from memfit.runtime.forward import current_hooks
from memfit.utils.nested import tensors_in


@dataclass(frozen=True)
class GraphNode:
    """An op with its first result, or an "input" or "output"."""

    op: str
    module: str
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    storage: int
    """Nodes with one number have their results in one storage."""
    form: str = ""
    """If backward needs the result, what becomes of it, as in a `Report`."""


class LoggedOp(NamedTuple):
    node: GraphNode
    reads: tuple[int, ...]
    """The indices of the logged ops whose results it reads."""
    calls: tuple[tuple[str, int], ...]
    """The module calls that it is in, from the outermost."""
    value: int | None
    """The index of its result on the tape."""


def logged_ops(sandbox: Sandbox) -> list[LoggedOp]:
    log, own = _Log(sandbox), sandbox.step.runner
    sandbox.tracker.abridges = True  # in sliced inference, one slice looks like the next
    analysis = StepAnalysis(
        sandbox, own.settings if own else DEFAULTS, log.op, log.inputs, log.outputs, tiles=False
    )
    if analysis.planner is None:  # no backward pass, so nothing is saved
        return log.entries
    decision = analysis.call.runner.last_decision() if own else None
    saves = analysis.planner.analysis.saved
    forms: dict[int | None, str] = {}
    for saved in sorted(saves, key=lambda saved: not saved.shape_only):
        if decision and not decision.is_idle:
            forms[saved.value] = form_of(saved, decision)
        else:
            forms[saved.plain_value] = "kept"
    return [e._replace(node=replace(e.node, form=forms.get(e.value, ""))) for e in log.entries]


class _Log:
    def __init__(self, sandbox: Sandbox) -> None:
        self.entries: list[LoggedOp] = []
        self._tracker = sandbox.tracker
        self._numbers = itertools.count()
        self._storages: Any = WeakIdKeyDictionary()
        self._makers: Any = WeakIdKeyDictionary()
        """By tensor, the logged op that made it."""
        self._writers: dict[int, list[int]] = {}
        """By storage, the logged ops that have written to it since it was last read."""

    def inputs(self, arguments: Any) -> None:
        for tensor in tensors_in(arguments):
            if tensor not in self._makers:
                self._add("input", [], [tensor], writes=True)

    def outputs(self, output: Any) -> None:
        for tensor in tensors_in(output):
            self._add("output", [tensor], [tensor], writes=False)

    def op(self, info: OpInfo, read: list[Tensor], results: list[Tensor]) -> None:
        # The views of weights would only crowd the picture.
        is_view = info.is_view
        if results and not (is_view and not any(map(self._sources, read))):
            self._add(info.name, read, results, writes=not is_view)

    def _storage_of(self, tensor: Tensor) -> int:
        key = tensor.untyped_storage() if _torch.is_ordinary(tensor) else tensor
        if key not in self._storages:
            self._storages[key] = next(self._numbers)
        return int(self._storages[key])

    def _sources(self, tensor: Tensor) -> list[int]:
        """Its maker, and whatever has since written to it through another view."""
        maker, writers = self._makers.get(tensor), self._writers.get(self._storage_of(tensor), [])
        later = [index for index in writers if maker is None or index > maker]
        return later if maker is None or later else [maker]

    def _add(self, op: str, read: list[Tensor], results: list[Tensor], writes: bool) -> None:
        index, first = len(self.entries), results[0]
        reads = tuple(dict.fromkeys(each for tensor in read for each in self._sources(tensor)))
        shape = () if first.is_nested else tuple(first.shape)
        described = str(first.dtype).removeprefix("torch."), first.numel() * first.element_size()
        node = GraphNode(op, self._tracker.name, shape, *described, self._storage_of(first))
        hooks = current_hooks() if writes and _torch.is_ordinary(first) else None
        buffer = hooks and hooks.tape.find(first.untyped_storage())
        value = buffer.value.index if buffer else None
        self.entries.append(LoggedOp(node, reads, tuple(self._tracker.calls), value))
        for tensor in results if op != "output" else ():
            self._makers[tensor] = index
            if writes:
                storage = self._storage_of(tensor)
                unread = [each for each in self._writers.get(storage, []) if each not in reads]
                self._writers[storage] = [*unread, index]

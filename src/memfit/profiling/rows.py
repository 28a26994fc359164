"""A profile's tables: a row for each saved tensor, and one for each module."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from memfit import _torch
from memfit.analysis.analysis import Analysis, SavedInfo
from memfit.analysis.stages import DeferredInfo
from memfit.profiling.module_tracker import LOSS
from memfit.profiling.saved_uses import SavedUse
from memfit.profiling.step_analysis import StepAnalysis, TapedCall
from memfit.profiling.timeline import TimelineEntry
from memfit.runner.planning.planner import Decision
from memfit.runner.report import form_of


@dataclass(frozen=True)
class SavedRow:
    """One tensor that one op saves in plain PyTorch. Weights and inputs cost nothing."""

    module: str
    op: str
    slot: str
    """What the op calls it, such as "input" or "result"."""
    shape: tuple[int, ...]
    bytes: int
    gradients: tuple[str, ...]
    """The gradients that need its data: parameters by name, and "input" for the op's input."""
    form: str
    """What becomes of it when optimized, as in a `Report`."""


@dataclass(frozen=True)
class ModuleRow:
    """The bytes include those of its submodules, each storage once."""

    name: str
    type: str
    parameter_bytes: int
    saved_bytes: int
    """In plain PyTorch. A tensor that two modules save counts for both."""
    kept_bytes: int
    """What is left of that when optimized."""
    peak_bytes: int
    """The step's highest level while it runs."""
    saved: tuple[SavedRow, ...]
    """By its own ops."""


def tensor_bytes(tensors: Iterable[Tensor]) -> int:
    """Each storage counts once, and an offloaded weight not at all."""
    sizes = {}
    for tensor in tensors:
        if hasattr(type(tensor), "offloaded_part"):
            continue
        if _torch.is_ordinary(tensor):
            sizes[id(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        else:
            sizes[id(tensor)] = tensor.numel() * tensor.element_size()
    return sum(sizes.values())


def module_rows(
    title: str,
    modules: Mapping[str, nn.Module],
    analysis: StepAnalysis,
    decision: Decision | None,
    timeline: list[TimelineEntry],
) -> list[ModuleRow]:
    """`decision` may be from another call with the same tape."""
    own: defaultdict[str, list[SavedRow]] = defaultdict(list)
    plain: defaultdict[str, dict[object, int]] = defaultdict(dict)
    kept: defaultdict[str, dict[object, int]] = defaultdict(dict)
    for taped, chosen in (
        ((analysis.call, decision), (analysis.loss, None)) if analysis.planner else ()
    ):
        for row, whole, left in _saved_rows(taped, chosen, is_loss=taped is analysis.loss):
            own[row.module].append(row)
            for name in _with_parents(row.module):
                plain[name].update(whole)
                kept[name].update(left)
    peaks: defaultdict[str, int] = defaultdict(int)
    for entry in timeline:
        for name in _with_parents(entry.module):
            peaks[name] = max(peaks[name], entry.bytes)

    types = {"": title} | {name: type(module).__name__ for name, module in modules.items()}
    types |= {LOSS: ""} if own[LOSS] else {}
    rows = []
    for name, kind in types.items():
        members = [modules[name]] if name and name in modules else [] if name else modules.values()
        parameters = tensor_bytes(p for member in members for p in member.parameters(bool(name)))
        sizes = parameters, sum(plain[name].values()), sum(kept[name].values()), peaks[name]
        rows.append(ModuleRow(name, kind, *sizes, tuple(own[name])))
    return rows


def _with_parents(name: str) -> list[str]:
    steps = name.split(".")
    return [".".join(steps[:depth]) for depth in range(len(steps) + 1)]


def _counterparts(whole: Analysis, other: Analysis) -> dict[int, SavedInfo | DeferredInfo]:
    """For each saved tensor, that of a call which may have saved others beside it."""
    if not (other.tiling or other.trace.regions):
        return {saved.save: saved for saved in other.saved}
    alike: defaultdict[object, list[SavedInfo | DeferredInfo]] = defaultdict(list)
    for each in other.saved_in_plain_pytorch():
        alike[each.op, each.layout.size].append(each)
    queues = ((saved.save, alike[saved.op, saved.layout.size]) for saved in whole.saved)
    return {save: queue.pop(0) for save, queue in queues if queue}


def _saved_rows(
    taped: TapedCall, decision: Decision | None, is_loss: bool
) -> Iterator[tuple[SavedRow, dict[object, int], dict[object, int]]]:
    """Each row with the storage that it holds, plainly and under the decision."""
    if taped.planner is None:
        return
    analysis = taped.planner.analysis
    planned = _counterparts(analysis, decision.analysis) if decision else {}
    for saved in analysis.saved:
        whole: dict[object, int] = {
            (is_loss, saved.plain_value): analysis.plain.values[saved.plain_value].nbytes
        }
        form, left = "kept", whole
        match = planned.get(saved.save) if decision and not decision.is_idle else None
        if isinstance(match, DeferredInfo):
            form, left = "tiled", {}
        elif decision and match:
            form, value = (form_of(match, decision), decision.analysis.problem.values[match.value])
            nbytes = value.code.nbytes if form == "code" and value.code else value.nbytes
            is_gone = form in ("shape", "recomputed", "offloaded")
            left = {} if is_gone else {(is_loss, match.value): nbytes}
        slot, gradients = taped.uses.get(saved.save, SavedUse(gradients=("input",)))
        module, layout = LOSS if is_loss else saved.module, saved.layout
        needs = () if saved.shape_only else gradients
        row = SavedRow(module, saved.op, slot, tuple(layout.size), layout.nbytes, needs, form)
        yield row, whole, left

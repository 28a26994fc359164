"""What a `BudgetError` says: what sets the floor, and what would lower it by how much."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from memfit import _torch
from memfit.analysis.analysis import Analysis, SavedInfo
from memfit.analysis.loads import Load
from memfit.analysis.occupancy import Occupancy
from memfit.device import backend_of
from memfit.device.link import has_link, link_of
from memfit.errors import BudgetError
from memfit.layout import Layout
from memfit.optimizers import known
from memfit.optimizers.miniature import local, stored_bytes
from memfit.plan.schedule import APPROACH
from memfit.plan.timeline import FORWARD
from memfit.runner.breakdown import Moment, moments
from memfit.runner.census import Census, StepOptions
from memfit.runner.planning.host import offloadable_weights
from memfit.runner.planning.planner import Planner
from memfit.runner.planning.tilings import least_if_inexact
from memfit.tape import writes
from memfit.utils.units import format_bytes

WORTH = 0.03
"""A remedy is named if it lowers the floor by this share."""
SHOWN = 3
"""How many modules the message names."""
MUCH = 0.15
"""The share of the floor from which its cause is named."""
PATIENT, MARGIN = 20, 1.25
"""The longest step that is proposed, in plain steps, and the room for its estimate to vary."""
_LAYER_INDEX = re.compile(r"(?<![^.])\d+(?=\.)")
"""A last index is left, since it tells the members of a `Sequential` block apart."""


class Surroundings(NamedTuple):
    """At the end of the forward pass, while the call can still be analyzed for another loop."""

    census: Census
    modules: Mapping[str, nn.Module]
    occupancy_for: Callable[[Census], Occupancy]
    planner_under: Callable[[Occupancy], Planner]


class Remedy(NamedTuple):
    words: str
    nbytes: int
    """The least budget, or the least memory, with it."""


class _Floor(NamedTuple):
    nbytes: int
    parts: Counter[str]
    modules: Counter[str]
    is_in_step: bool = False
    new_gradients: int = 0
    """Those of the call, which `modules` leaves out."""


def refusal(planner: Planner, holding_all: Planner, around: Surroundings | None) -> BudgetError:
    """`planner` has found no plan. The least that is named suits a caller who holds all outputs."""
    settings, floor = planner.settings, _floor(holding_all)
    least, memory = floor.nbytes, settings.limit.step_bytes
    floor.modules.update(_new_gradients(floor.new_gradients, around.modules if around else {}))
    if memory and around:
        floor.modules.update(around.census.by_module(around.modules, floor.is_in_step))
    if memory:
        opening = (
            f"No plan fits the step in a memory of {format_bytes(memory)}. The least that does is "
            f"{format_bytes(least)} (memory={least})."
        )
    else:
        opening = (
            f"No plan fits a budget of {format_bytes(planner.budget_bytes or 0)}. The least that "
            f"does is {format_bytes(least)} (budget={least}), and plain PyTorch needs "
            f"{format_bytes(planner.plain_bytes)}."
        )
    useful = [r for r in _remedies(holding_all, floor, around) if r.nbytes <= (1 - WORTH) * least]
    weights = floor.parts["parameters"] + floor.parts["buffers"]
    tries = "; ".join(f"{words} would need {format_bytes(nbytes)}" for words, nbytes in useful)
    last = f"{'Or raise' if tries else 'Raise'} the {'memory' if memory else 'budget'}"
    if memory and weights >= memory:
        way_out = "Offload or quantize" if has_link(planner.analysis.device) else "Quantize"
        last = (
            f"The weights alone take {format_bytes(weights)}. {way_out} them, or raise the memory"
        )
    elif settings.planner and not floor.is_in_step:
        last += ", or use another planner"
    elif not (settings.recompute or floor.is_in_step):
        last += ", or allow recomputation"
    sentences = [
        opening,
        f"Its peak, in {'the optimizer' if floor.is_in_step else 'the call'}, is {_kinds(floor)}.",
        f"By module, most is in {_largest(floor.modules)}." if floor.modules.keys() - {""} else "",
        *(() if floor.is_in_step else _obstacles(holding_all, least)),
        f"Next to try: {tries}." if tries else "",
        f"{last}.",
    ]
    modules = dict((+floor.modules).most_common())
    return BudgetError(" ".join(filter(None, sentences)), least, floor.parts, modules)


def _remedies(planner: Planner, floor: _Floor, around: Surroundings | None) -> Iterator[Remedy]:
    """In the order in which to try them."""
    settings, occupancy = planner.settings, planner.analysis.occupancy
    if settings.exact and settings.recompute and (least := least_if_inexact(planner)):
        in_call = occupancy.outside + occupancy.calls * least
        yield Remedy("by an estimate, exact=False", max(in_call, occupancy.step_peak(0)))
    yield from _of_the_host(planner, floor, around)
    if around and around.census.optimizers:
        yield from _of_the_optimizer(planner, floor, around)
    if floor.is_in_step or settings.planner:
        return
    if settings.recompute:
        patient = Planner(planner.analysis, replace(settings, max_slowdown=PATIENT), frozenset())
        slowdown = math.ceil(MARGIN * patient.decision(patient.smallest, False).slowdown)
        # `smallest` may come out otherwise under another limit, so ask with the one that is named.
        limit = max(slowdown, math.ceil(settings.max_slowdown) + 1)
        if patient.minimum_bytes <= (1 - WORTH) * planner.minimum_bytes:
            named = Planner(planner.analysis, replace(settings, max_slowdown=limit), frozenset())
            yield Remedy(f"max_slowdown={limit}", _least(named, occupancy))
    if halved := _at_half_the_size(planner):
        words = "a smaller batch" if _batch_size(planner.analysis) > 1 else "a smaller input"
        yield Remedy(f"{words} of half the size, by an estimate,", _least(halved, occupancy))


def _of_the_host(planner: Planner, floor: _Floor, around: Surroundings | None) -> Iterator[Remedy]:
    settings, analysis = planner.settings, planner.analysis
    if not has_link(analysis.device):
        return
    if not (floor.is_in_step or settings.planner):
        enough = planner.plain_bytes * 2 + link_of(analysis.device).pool.nbytes
        wider = replace(settings, offload=True, host_memory=enough if settings.offload else None)
        other = Planner(analysis, wider, frozenset())
        words = "offload=True"
        if settings.offload:
            words = f'host_memory="{math.ceil(other.host_bytes_for(other.smallest) / 2**20)}MiB"'
        yield Remedy(words, _least(other, analysis.occupancy))
    module = around and around.census.module
    sizes = sorted(map(stored_bytes, offloadable_weights(module))) if module else []
    if settings.limit.step_bytes and sizes:
        # The largest is there while it is read.
        words = "by an estimate, memfit.offload_weights(model, device)"
        yield Remedy(words, floor.nbytes - sum(sizes[:-1]))


def _data_read_by(analysis: Analysis) -> list[Layout]:
    values, weights = analysis.trace.values, analysis.trace.weights
    reads = (read for op in analysis.ops for read in op.call[2])
    return [layout for v, layout, _ in reads if values[v].is_source and v not in weights]


def _batch_size(analysis: Analysis) -> int:
    """The first dimension of the largest input. A function may only close over its data."""
    shapes = [tuple(shape) for shape in analysis.ledger.inputs]
    shapes = shapes or [tuple(layout.size) for layout in _data_read_by(analysis)]
    return (*max(shapes, key=math.prod, default=()), 1)[0]


def _at_half_the_size(planner: Planner) -> Planner | None:
    """What is made from the weights alone, as autocast's copies are, does not shrink."""
    analysis, trace = planner.analysis, planner.analysis.trace
    shrinks = {v.index for v in trace.values if v.is_source and v.index not in trace.weights}
    for op in analysis.ops:
        if any(value in shrinks for value, _, _ in op.call[2]):
            shrinks.update(op.outputs)
    raw = analysis.own_bytes(analysis.value_bytes)
    halves = [value for value in shrinks if raw[value] > 8]
    raw[halves] -= raw[halves] // 2
    if not halves:
        return None
    shapes = [torch.Size([-(-s[0] // 2), *s[1:]]) if s else s for s in analysis.ledger.inputs]
    return Planner(analysis.with_values(raw, shapes), planner.settings, planner.dropped)


def _obstacles(planner: Planner, least: int) -> Iterator[str]:
    """What no plan can lower, if it is much of the floor."""
    analysis, reasons = planner.analysis, Counter[str]()
    pinned = [saved for saved in analysis.saved if saved.must_save and not saved.shape_only]
    for value, reason in {saved.value: str(saved.must_save) for saved in pinned}.items():
        reasons[reason] += planner.simulator.problem.values[value].nbytes
    if planner.settings.recompute and reasons.total() >= MUCH * least:
        ((reason, _),) = reasons.most_common(1)
        function = _function_behind(pinned, analysis)
        yield (
            f"{format_bytes(reasons.total())} can't be recomputed, mostly because {reason}"
            + (f", as in the Function {function}." if function else ".")
        )
        if function and writes.UNSEEN in reason and function not in analysis.refused_functions:
            yield f"If its forward may run again, say so: memfit.replayable({function})."
    if analysis.region_bytes >= MUCH * least:
        yield (
            f"A checkpoint region holds about {format_bytes(analysis.region_bytes)} when backward "
            "runs it again. It could not be planned through, and the logger 'memfit' says why at "
            "INFO. Try without checkpointing."
        )
    findings = analysis.occupancy.findings
    if findings.loss >= MUCH * least:
        yield (
            f"The loss outside the call takes {format_bytes(findings.loss)}. Optimize a function "
            "that includes it."
        )
    if (unforeseen := findings.unforeseen) >= MUCH * least:
        yield (
            f"An earlier step has taken {format_bytes(unforeseen)} beyond its plan, in work that "
            "memfit does not see, such as a hook or a backward pass outside the call. Optimize a "
            "function that includes it."
        )


def _function_behind(pinned: list[SavedInfo], analysis: Analysis) -> str | None:
    """The custom `Function` that has made or saved the most of these."""
    values, names, found = analysis.trace.values, set(analysis.functions.values()), Counter[str]()
    for saved in pinned:
        maker = analysis.functions.get(values[values[saved.value].first].made_at)
        if name := saved.op if saved.op in names else maker:
            found[name] += saved.layout.nbytes
    return max(found, key=found.__getitem__, default=None)


def _of_the_optimizer(planner: Planner, floor: _Floor, around: Surroundings) -> Iterator[Remedy]:
    """Each comes on top of those before it, so it is named only if it gains on them."""
    census = around.census
    if any(map(known.coupling_of, census.optimizers)):
        return
    is_host = backend_of(planner.analysis.device).is_host
    ladder = [("", StepOptions())] if floor.is_in_step else []
    if floor.parts["gradients"] > WORTH * floor.nbytes or planner.settings.limit.step_bytes:
        ladder.append((", in_backward=True", StepOptions(in_backward=True)))
    if floor.parts["optimizer_state"] > WORTH * floor.nbytes:
        place = '"a/folder"' if is_host else "True"
        ladder.append((f", in_backward=True, offload={place}", StepOptions(True, True)))
    best = floor.nbytes
    for arguments, options in ladder:
        occupancy = around.occupancy_for(replace(census, supposing=options))
        is_same_call = occupancy.gradient_uses == planner.analysis.occupancy.gradient_uses
        other = planner if is_same_call else around.planner_under(occupancy)
        if (least := _least(other, occupancy)) <= (1 - WORTH) * best:
            yield Remedy(_optimize_step(census, arguments, options), best := least)


def _optimize_step(census: Census, arguments: str, options: StepOptions) -> str:
    """The call, with the conditions for it that are not known to hold."""
    conditions = ""
    if not all(map(known.is_per_parameter, census.optimizers)):
        arguments += ", per_parameter=True"
        conditions += ", if it updates each parameter by itself"
    is_in_eval_mode = census.module is not None and not census.module.training
    if options.in_backward and (is_in_eval_mode or census.gradient_inputs):
        conditions += ", after model.train() and with inputs that need no gradient"
    call = f"memfit.optimize_step(optimizer{arguments})"
    return f"{call}{conditions}," if conditions else call


def _least(planner: Planner, occupancy: Occupancy) -> int:
    in_call = occupancy.outside + occupancy.calls * planner.minimum_bytes
    return max(in_call, occupancy.step_peak(planner.held_in_step))


def _floor(planner: Planner) -> _Floor:
    occupancy = planner.analysis.occupancy
    least, parts = _least(planner, occupancy), Counter(occupancy.outside_parts)
    is_in_step = bool(occupancy.outside) and least == occupancy.step_peak(planner.held_in_step)
    if is_in_step:
        parts.update({"activation_gradients": 0, **occupancy.stepping_parts})
        modules, gradients = Counter[str](), 0
    else:
        peak = max(
            moments(planner, planner.smallest), key=lambda moment: sum(moment.parts.values())
        )
        parts.update(peak.parts)
        modules, gradients = _by_module(planner, peak), peak.parts["gradients"]
    # Held outputs, other calls, and what a first call takes to recompute that which others keep.
    parts["activations"] += least - parts.total()
    return _Floor(least, parts, modules, is_in_step, gradients)


def _by_module(planner: Planner, peak: Moment) -> Counter[str]:
    """A kept tensor counts for the module that has saved it, and the rest for the one that runs."""
    analysis, plan, problem = planner.analysis, planner.smallest, planner.simulator.problem
    savers = {saved.value: saved for saved in reversed(analysis.saved)}
    if peak.level.kind == FORWARD:
        op = peak.level.subject
        held = {v for v in plan.kept if problem.values[v].released <= op}
        running = analysis.ops[op].module if op < len(analysis.ops) else ""
    else:
        running = peak.saved.module if peak.saved else ""
        if peak.level.kind == APPROACH or not peak.saved:  # at a node that has saved nothing here
            gap = partial(_distance, peak.level.extra - problem.ballast)
            running = analysis.module_of_node(min(analysis.loads, key=gap, default=(0,))[0])
        first = analysis.node_of[peak.saved.save] if peak.saved else len(problem.nodes)
        held = {v for node in problem.nodes[first:] for v in node.needs if v in plan.kept}
    found, left = Counter[str](), peak.parts["activations"]
    for value in held & savers.keys():
        found[savers[value].module] += (nbytes := min(problem.values[value].nbytes, left))
        left -= nbytes
    found[running] += sum(peak.parts.values()) - peak.parts["gradients"] - found.total()
    return found


def _distance(nbytes: int, node: tuple[int, Load]) -> int:
    return abs(max(node[1].running, node[1].after) - nbytes)


def _new_gradients(nbytes: int, modules: Mapping[str, nn.Module]) -> Counter[str]:
    """Backward is taken to have reached the last modules first."""
    found = Counter[str]()
    for name, module in reversed([*modules.items()]):
        own = sum(local(p).nbytes for p in _torch.weights_of(module) if p.requires_grad)
        found[name] = min(own, nbytes)
        nbytes -= found[name]
    found[""] += nbytes
    return found


def _kinds(floor: _Floor) -> str:
    shown = [part for part in floor.parts.most_common() if 200 * part[1] >= floor.nbytes]
    return ", ".join(f"{kind.replace('_', ' ')} {format_bytes(nbytes)}" for kind, nbytes in shown)


def _largest(modules: Counter[str]) -> str:
    """Modules that differ in an index alone, as a transformer's layers do, are summed."""
    groups: dict[str, list[str]] = {}
    for name in +modules:
        groups.setdefault(_LAYER_INDEX.sub("*", name), []).append(name)
    sums = Counter({p if n[1:] else n[0]: sum(modules[x] for x in n) for p, n in groups.items()})
    largest = sums.most_common(SHOWN)
    return ", ".join(f"{name or 'the model itself'} ({format_bytes(n)})" for name, n in largest)

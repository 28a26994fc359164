"""Generating the code that runs a schedule in backward.

A *turn* is the work for one node, and with it the serving of all the nodes after it that need none.
With the constants written out, and `t` for the call's tensors by value:

    t[5] = addmm(restrided(t[2], ...), t[4], restrided(t[3], ...))
    t[6] = gelu(t[5])
    if handle := handles[9](): handle.settled = t[6]
    del t[6]
    if handle := handles[8](): handle.settled = t[5]
    del t[5]

A handle holds its tensor until its node has run, so memory is freed just when the schedule says.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memfit import _torch
from memfit.device import streams
from memfit.layout import Layout, shared_layout
from memfit.ops import op_info, settings
from memfit.plan.schedule import DECODE, DECODE_FOR_NODE, ENCODE, REPLAY, RUN
from memfit.plan.simulator import IDLE_ACTIONS, Action
from memfit.runtime.execution_plan import ExecutionPlan
from memfit.runtime.fast_path.call import FastCall
from memfit.runtime.fast_path.source import Source
from memfit.runtime.fast_path.template import arguments_of
from memfit.tape import marks
from memfit.tape.randomness import run_again
from memfit.tape.records import TensorRef
from memfit.tape.replay import returned_tensors, unread
from memfit.utils.collector import without_collecting

REMEMBERED = 16
"""For so many schedules, a template keeps the code."""


class Turn(NamedTuple):
    run: Callable[..., None]
    nodes: frozenset[int]
    settings: tuple[settings.Snapshot, ...]
    guarded: tuple[tuple[int, int, int], ...]
    """For each read of a value that others can write to: the value, the op and the operand."""


def advance(call: FastCall, plan: ExecutionPlan, node: int | None) -> bool:
    """Run the next turn. False, with nothing lost, if that is not the one to serve this node."""
    if _torch.graph_is_retained() or streams.others_among(call.template.streams):
        return False
    if call.turns is None:
        call.turns, call.backward_pass = (
            without_collecting(_start, call, plan),
            _torch.backward_pass_id(),
        )
    if not call.turns or call.backward_pass != _torch.backward_pass_id():
        return False
    turn = call.turns[-1]
    if node not in turn.nodes or not all(map(settings.still_hold, turn.settings)):
        return False
    if (marked := _checked_inputs(call, turn)) is None:
        return False
    call.turns.pop().run(call, plan, call.tensors, call.handles)
    for tensor in marked:
        if not marks.is_marked(tensor):
            marks.restore_mark(tensor)
    return True


def _start(call: FastCall, plan: ExecutionPlan) -> list[Turn]:
    """The turns, the first one last. There are none if the schedule is an unusual one."""
    template, cache, choices = call.template, call.cache, plan.choices
    kept, stored, coded = (
        frozenset(call.tensors.keys() - template.sources),
        frozenset(cache.whole),
        frozenset(cache.codes),
    )
    drops, is_careful = frozenset(choices.drops.items()), bool(plan.requests)
    key = (
        choices.kept,
        choices.coded,
        drops,
        kept,
        stored,
        coded,
        call.is_exact,
        is_careful,
        call.stop,
    )
    if key not in template.turns:
        last = call.stop.save if call.stop else len(template.packs)
        order = [node for node, saves in enumerate(plan.saves_of) if saves and max(saves) <= last]
        whole = kept | stored
        schedule = plan.simulator.schedule(choices, whole, coded, order) or []
        writer = _TurnWriter(call, plan, kept)
        refills_a_code = any(action.kind == ENCODE for each in schedule for action in each)
        is_usual = not (refills_a_code or _lends_what_is_read_later(plan, schedule))
        turns = writer.turns(schedule)[::-1] if is_usual else []
        read = frozenset(value for turn in turns for value, _, _ in turn.guarded)
        template.unread_by[choices.kept, choices.coded] = template.quiet - read
        template.turns[key] = turns, read
        for table in (template.turns, template.unread_by):
            if len(table) > REMEMBERED:
                table.popitem(last=False)
    template.turns.move_to_end(key)
    turns, read = template.turns[key]
    for value in read & call.watched.keys():
        call.guard_watched(value)
    cache.start_pass()
    for value in stored if turns else ():
        call.tensors[value] = _torch.empty_tensor_on(cache.whole.pop(value), template.dtypes[value])
    return list(turns)


def _lends_what_is_read_later(plan: ExecutionPlan, schedule: list[list[Action]]) -> bool:
    """Whether a node that may write to a value is not the last to read it."""
    nodes, saved_later = plan.simulator.problem.nodes, set[int]()
    for actions in reversed(schedule):
        run = actions[-1]
        node = nodes[run.subject]
        if node.may_write and (run.copies or saved_later.intersection(node.needs)):
            return True
        saved_later.update(node.needs)
    return False


def _checked_inputs(call: FastCall, turn: Turn) -> list[Tensor] | None:
    """Those that have their marks, or None if one has changed."""
    marked, cache = [], call.cache
    for value, op, operand in turn.guarded:
        guards, tensor = cache.guards.get(value), call.tensors.get(value)
        if not guards or tensor is None:
            continue
        if len(guards) == 1:
            (guard,) = guards.values()
        else:
            guard = guards.get(call.record_of(op).refs[operand][1:]) or guards[None]
        if not guard.is_certain(tensor) and cache.is_broken(guard, tensor):
            return None
        if marks.is_marked(tensor):
            marked.append(tensor)
    return marked


def _viewed(base: Tensor, dtype: torch.dtype, *place: Any) -> Tensor:
    same = base if base.dtype is dtype else _torch.empty_tensor_on(base.untyped_storage(), dtype)
    return _torch.restrided(same, *place)


def _decoded(call: FastCall, value: int) -> Tensor:
    codec, code = call.cache.codes[value]
    return _torch.empty_tensor_on(
        codec.decode(code, call.bytes_of(value)), call.template.dtypes[value]
    )


_SCOPE: dict[str, Any] = {
    "empty_tensor_on": _torch.empty_tensor_on,
    "decoded": _decoded,
    "run_again": run_again,
    "shared_layout": shared_layout,
    "unread": unread,
    "restrided": _torch.restrided,
    "returned_tensors": returned_tensors,
    "set_grad_enabled": _torch.set_grad_enabled,
    "viewed": _viewed,
}


class _TurnWriter:
    def __init__(self, call: FastCall, plan: ExecutionPlan, kept: frozenset[int]) -> None:
        """Unless the call `is_exact`, the code takes sizes and numbers from each call."""
        self.template, self.plan, self.is_exact = (template := call.template), plan, call.is_exact
        self.layouts: dict[int, Layout] = {
            value: layout
            for op in template.ops
            for (_, value), layout in zip(op.created, op.layouts, strict=True)
            if value in kept
        }
        """Of the tensors in `t` that are an op's result as it came, and so may need no view."""
        shared = call.ending.shared
        self.watched = {index for release in shared for index in release.packs}

    def turns(self, schedule: Sequence[list[Action]]) -> list[Turn]:
        stretches: list[list[list[Action]]] = []
        for actions in schedule:
            if len(actions) > IDLE_ACTIONS or self.plan.requests or not stretches:
                stretches.append([])
            stretches[-1].append(actions)
        return [*map(self._turn, stretches)]

    def _turn(self, stretch: list[list[Action]]) -> Turn:
        self.source = source = Source("turn", "call, plan, t, handles")
        self.add, self.constant = source.add, source.constant
        self.served: dict[int, dict[TensorRef, str]] = {}
        self.numbers = itertools.count()
        self.grad_enabled: bool | None = None
        self.settings: set[settings.Snapshot] = set()
        self.guarded: dict[TensorRef, tuple[int, int, int]] = {}
        for actions in stretch:
            lent: dict[int, str] = {}
            code_frees = []
            for action in actions:
                self._action(action, lent)
                code_frees += action.code_frees
                # A code that is decoded for the node alone must last until that has been served.
                if not lent or action.kind == RUN:
                    self.add(*(f"del call.cache.codes[{self.constant(v)}]" for v in code_frees))
                    code_frees = []
        nodes = frozenset(actions[-1].subject for actions in stretch)
        return Turn(source.function(_SCOPE), nodes, (*self.settings,), (*self.guarded.values(),))

    def _action(self, action: Action, lent: dict[int, str]) -> None:
        kind, subject, frees = action.kind, action.subject, action.frees
        if kind == REPLAY:
            frees = self._replay(action)
        elif kind == DECODE:
            self.add(f"t[{self.constant(subject)}] = decoded(call, {self.constant(subject)})")
        elif kind == DECODE_FOR_NODE:
            lent[subject] = f"lent{len(lent)}"
            self.add(f"{lent[subject]} = decoded(call, {self.constant(subject)})")
        elif kind == RUN:
            self._serve(subject, lent)
        for value in frees:
            self.add(f"del t[{self.constant(value)}]")
        for value in action.frees:
            self.layouts.pop(value, None)
            if value in self.template.guarded:
                self.add(f"call.cache.guards.pop({self.constant(value)}, None)")

    def _serve(self, node: int, lent: dict[int, str]) -> None:
        template, constant = self.template, self.constant
        if self.plan.requests:
            self.add(f"plan.check_room({constant(node)})")
        for pack in (template.pack_of[index] for index in self.plan.saves_of[node]):
            saved: Any = template.packs[pack].saved
            value, number = saved.buffer.value.index, constant(pack)
            base = lent.get(value) or f"t[{constant(value)}]"
            if pack in self.watched:
                served = f"handle.ready = {base}.untyped_storage()"
            else:
                offset = constant(saved.offset) if saved.instead_of else f"call.places[{number}][2]"
                place = f"*call.places[{number}][:2], {offset}"
                ref = TensorRef(value, saved.layout, saved.offset)
                view = self._view(base, ref, place, value in lent)
                if self.is_exact and view != base and value not in lent:
                    # Nodes often save the same view. No replay follows within this turn.
                    views = self.served.setdefault(value, {})
                    if ref not in views:
                        views[ref] = f"view{next(self.numbers)}"
                        self.add(f"{views[ref]} = {view}")
                    view = views[ref]
                served = f"handle.settled = {view}"
            self.add(f"if handle := handles[{number}](): {served}")
        self.add(*(f"del {name}" for name in lent.values()))

    def _view(self, base: str, ref: TensorRef, place: str, is_new: bool = False) -> str:
        """`place` is the expression for the call's own shape, strides and offset."""
        value, layout, offset = ref
        if self.is_exact:
            if not (offset or is_new) and self.layouts.get(value) == layout:
                return base
            place = ", ".join(map(self.constant, (*layout[:2], offset)))
        if self.template.dtypes[value] is layout.dtype:
            return f"restrided({base}, {place})"
        return f"viewed({base}, {self.constant(layout.dtype)}, {place})"

    def _replay(self, action: Action) -> list[int]:
        """Returns the values that are still to be freed after it."""
        template, constant, index = self.template, self.constant, action.subject
        op = template.ops[index]
        for operand, ref in enumerate(op.refs):
            if ref.value in template.guarded:
                self.guarded.setdefault(ref, (ref.value, index, operand))
        # An in-place op takes over its input's storage, or a copy if that must stay.
        taken = {old: f"taken{number}" for number, (old, _) in enumerate(op.written)}
        layouts = {}
        for old, name in taken.items():
            if old in action.frees:
                self.add(f"{name} = t.pop({constant(old)})")
                layouts[old] = self.layouts.get(old)
            else:
                copy = f"t[{constant(old)}].untyped_storage().clone()"
                self.add(f"{name} = empty_tensor_on({copy}, {constant(template.dtypes[old])})")
        results = self._kernel_call(index, taken, action.frees)
        returns = [str(each.type) for each in _torch.schema_of(op.func).returns]
        is_one = returns == ["Tensor"] and not op.shortcut
        results = results if is_one or op.shortcut else f"returned_tensors({results})"
        made = [
            (place, value, layout)
            for (place, value), layout in zip(op.created, op.layouts, strict=True)
            if value not in action.discards
        ]
        if is_one or not made:
            self.add(f"t[{constant(made[0][1])}] = {results}" if made else results)
        else:
            self.add(f"results = {results}")
            self.add(*(f"t[{constant(value)}] = results[{place}]" for place, value, _ in made))
            self.add("del results")
        self.layouts |= {value: layout for _, value, layout in made}
        for old, new in op.written:
            if new not in action.discards:
                self.add(f"t[{constant(new)}] = {taken[old]}")
                self.layouts |= {new: layout} if (layout := layouts.get(old)) else {}
            self.add(f"del {taken[old]}")
        return [value for value in action.frees if value not in taken]

    def _operand(self, number: int, ref: TensorRef, taken: dict[int, str], frees: list[int]) -> str:
        size, stride, offset = (f"reads[{3 * number + part}]" for part in range(3))
        if ref.value >= 0:
            base = taken.get(ref.value) or f"t[{self.constant(ref.value)}]"
            is_copy = ref.value in taken and ref.value not in frees
            return self._view(base, ref, f"{size}, {stride}, {offset}", is_copy)
        if self.is_exact:
            return f"unread({ref.value}, {self.constant(ref.layout)})"
        rest = self.constant(ref.layout[2:])
        return f"unread({ref.value}, shared_layout({size}, {stride}, *{rest}))"

    def _kernel_call(self, index: int, taken: dict[int, str], frees: list[int]) -> str:
        template, constant, op = self.template, self.constant, self.template.ops[index]
        self.settings.add(op.settings)
        if op.grad_enabled != self.grad_enabled:
            self.grad_enabled = op.grad_enabled
            self.add(f"set_grad_enabled({op.grad_enabled})")
        numbers, count = template.numbers_of(index), len(op.call[2])
        if not self.is_exact:
            usual = constant(template.reads_of(index))
            self.add(f"reads = call.reads.get({constant(index)}, {usual})")
        operands = (
            self._operand(number, ref, taken, frees) for number, ref in enumerate(op.refs[:count])
        )
        texts = {}
        for place, arg in arguments_of(op):
            if type(arg) is list:
                items = [next(operands) if type(a) is TensorRef else constant(a) for a in arg]
                texts[place] = f"[{', '.join(items)}]"
            elif place in numbers and not self.is_exact:
                texts[place] = f"reads[{3 * count + numbers.index(place)}]"
            else:
                texts[place] = next(operands) if type(arg) is TensorRef else constant(arg)
        if op.shortcut:
            given = [f"t[{constant(op.note.value)}]"] if op.note else []
            given += list(texts.values())[: op.shortcut.arity]
            return f"{constant(op.shortcut.run)}({', '.join(given)})"
        args = "".join(f"{text}, " for place, text in texts.items() if isinstance(place, int))
        kwargs = ", ".join(f"{key}={texts[key]}" for key in op.kwargs)
        info = op_info(op.func)
        if op.generator is None:
            return f"{constant(info.kernel)}({args}{kwargs})"
        generator = f"call.generators[{constant(index)}]"
        return f"run_again({constant(info)}, ({args}), dict({kwargs}), {generator})"

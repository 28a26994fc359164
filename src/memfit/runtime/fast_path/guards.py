"""Generating the code that a call runs for each op of its template.

With the constants written out, the guard of `y = mul(x, weight)` comes to this:

    if not call.release(what the model has let go of by now): return MISS
    if x is not on value 7's storage, or has lost its mark, or a setting differs: return MISS
    reads = x.shape, x.stride(), x.storage_offset(), weight.shape, ...
    if (differs := reads != the template's) and not call.note_reads(...): return MISS
    if not call.guard_input(weight): return MISS
    y = kernel(x, weight)
    if differs and not call.note_results(y): ...      # equal reads give equal layouts
    mark(y); call.storages[8] = weak(y.untyped_storage())
    if 8 in call.kept: call.tensors[8] = an alias of y

It serves any plan and any sizes. Views have no guard: they show in the reads of the next op.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from memfit import _torch
from memfit._torch.backend_flags import FLUSHES_DENORMALS
from memfit.device import backend_of
from memfit.ops import WRITES, kinds, op_info
from memfit.ops.replayable import may_race_by_name
from memfit.runtime.fast_path.source import Source
from memfit.runtime.fast_path.template import (
    Operand,
    Template,
    arguments_of,
    operands_of,
)
from memfit.tape import marks, randomness
from memfit.tape.call_stack import hides_its_work
from memfit.tape.generated import MISS
from memfit.tape.records import TensorRef
from memfit.tape.replay import returned_tensors

_SCOPE: dict[str, Any] = {
    "MISS": MISS,
    "Generator": torch.Generator,
    "empty_tensor_on": _torch.empty_tensor_on,
    "hides_its_work": hides_its_work,
    "invoke": operator.call,
    "is_marked": marks.is_marked,
    "is_ordinary": _torch.is_ordinary,
    "Parameter": torch.nn.Parameter,
    "read_base": _torch.read_base,
    "restrided": _torch.restrided,
    "returned_tensors": returned_tensors,
    "run_recorded": randomness.run_recorded,
    "unmark": marks.unmark,
    "weak": weakref.ref,
}
_SINGLETONS = type(None), bool, torch.dtype, torch.layout, torch.memory_format


def guards_for(template: Template) -> list[Callable[..., Any]]:
    """Each takes the call and the op's arguments, and returns the result or `MISS`."""
    packs_by = [0] * (len(template.ops) + 1)
    for pack in template.packs:
        packs_by[pack.ops_before] += 1
    guards, packs, seen = [], 0, set[Any]()
    for index in range(len(template.ops)):
        packs += packs_by[index]
        guards.append(_GuardWriter(template, index, seen).written(packs))
    return guards


class _GuardWriter:
    def __init__(self, template: Template, index: int, seen: set[Any]) -> None:
        """`seen` has the sources and the guarded places that earlier ops have met."""
        self.template, self.index, self.seen = template, index, seen
        self.op, self.values = template.ops[index], template.values
        self.info = op_info(self.op.func)
        self.source = Source("guard", "call, args, kwargs")
        self.add, self.constant = self.source.add, self.source.constant
        self.operands = {f"x{n}": each for n, each in enumerate(operands_of(self.op))}
        self.number = self.constant(index)

    def written(self, packs_before: int) -> Callable[..., Any]:
        if releases := self.template.releases.get(self.index):
            self.add(f"if not call.release({self.constant(releases)}): return MISS")
        self._check(packs_before)
        for name, operand in self.operands.items():
            self._hold(name, operand)
        self._run()
        self._register()
        self.add(f"call.index = {self.constant(self.index + 1)}", "return result")
        return self.source.function(_SCOPE)

    # Before the kernel

    def _check(self, packs_before: int) -> None:
        op, constant = self.op, self.constant
        unpacking, failures = self._arguments()
        failures += [f"len(call.handles) != {constant(packs_before)}", self._settings_differ()]
        failures += [] if op.grad_enabled else ["hides_its_work()"]
        met, known = [], []
        for name, operand in self.operands.items():
            value, layout = self.values[operand.value], operand.ref.layout
            first = constant(value.first)
            if value.is_source or self.template.reinterprets:
                failures += [f"{name}.dtype is not {constant(layout.dtype)}"]
            # Elsewhere it shows in what autograd saves, if it matters.
            if value.is_source or self.index in self.template.bound_to_numbers:
                failures += [f"{name}.requires_grad is not {operand.requires_grad}"]
            if value.is_untouched and value.index not in self.seen:
                self.seen.add(value.index)
                is_special = f"type({name}) is not Parameter and not is_ordinary({name})"
                failures += [f"({is_special}) or {name}.device != {constant(layout.device)}"]
                met += [f"storages[{first}] = weak(storage := {name}.untyped_storage())"]
                # Two sources of the template may be one storage now, and a write would hit both.
                met += [f"if call.sources_met.setdefault(id(storage), {first}) != {first}:"]
                met += ["    return MISS"]
                met += [f"call.nbytes[{first}] = storage.nbytes()"]
            else:
                known += [f"{name}.untyped_storage() is not storages[{first}]()"]
            failures += [f"not is_marked({name})"] if value.op is not None else []
            if value.is_source:  # others get these bits by an op that leaves the fast path
                failures += [f"{name}.is_neg()" + f" or {name}.is_conj()" * layout.dtype.is_complex]
        reads = [f"{x}.shape, {x}.stride(), {x}.storage_offset(), " for x in self.operands]
        reads += [f"a{place}, " for place in self.template.numbers_of(self.index)]
        self.add(
            "storages = call.storages",
            "try:",
            *(f"    {line}" for line in unpacking),
            *(f"    {line}" for line in met),
            f"    if {' or '.join(known + failures)}: return MISS",
            f"    reads = ({''.join(reads)})",
            "except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):",
            "    return MISS",
            f"differs = reads != {constant(self.template.reads_of(self.index))}",
            f"if differs and not call.note_reads({self.number}, reads, args): return MISS",
        )

    def _arguments(self) -> tuple[list[str], list[str]]:
        """The lines that name the arguments, and the conditions on all but the tensors."""
        op, names = self.op, iter(self.operands)
        if op.args is None:
            return [], ["not is_ordinary(args[0])"]
        numbers, lists, targets = self.template.numbers_of(self.index), [], {}
        failures = [f"len(kwargs) != {len(op.kwargs)}" if op.kwargs else "kwargs"]
        for place, arg in arguments_of(op):
            name = targets[place] = next(names) if type(arg) is TensorRef else f"a{place}"
            if type(arg) is list:
                items = {
                    next(names) if type(item) is TensorRef else f"{name}_{number}": item
                    for number, item in enumerate(arg)
                }
                lists += [f"[{', '.join(items)}] = {name}"]
                failures += [
                    self._differs(*item) for item in items.items() if item[0] not in self.operands
                ]
            elif place in numbers and type(arg) is tuple:
                failures += [f"type({name}) is not list or type(sum({name})) is not int"]
            elif place in numbers:
                failures += [f"type({name}) is not {type(arg).__name__}"]
            elif type(arg) is not TensorRef:
                failures += [self._differs(name, arg)]
        lines = [f"[{', '.join(targets[place] for place in range(len(op.args)))}] = args"]
        lines += [f"{targets[key]} = kwargs[{key!r}]" for key in op.kwargs]
        return lines + lists, failures

    def _differs(self, name: str, arg: Any) -> str:
        """Down to type and sign: 1, 1.0 and True are equal, as are 0.0 and -0.0."""
        if isinstance(arg, torch.Generator):
            return f"type({name}) is not Generator"
        if isinstance(arg, _SINGLETONS):
            return f"{name} is not {self.constant(arg)}"
        if type(arg) in (int, str, torch.device) or (type(arg) is float and abs(arg) > 0):
            return (
                f"type({name}) is not {self.constant(type(arg))} or {name} != {self.constant(arg)}"
            )
        return f"repr({name}) != {self.constant(repr(list(arg) if type(arg) is tuple else arg))}"

    def _settings_differ(self) -> str:
        op = self.op
        getters: list[Callable[[], Any]] = [torch.is_grad_enabled]
        values: list[Any] = [op.grad_enabled]
        if op.settings:
            switches = dict(zip(op.settings[0].getters, op.settings[1], strict=True))
            if self._rounds_once():
                switches = {FLUSHES_DENORMALS.get: switches[FLUSHES_DENORMALS.get]}
            getters, values = [*getters, *switches], [*values, *switches.values()]
        if op.stream is not None:
            getters += [partial(_torch.current_stream, op.stream.device_index)]
            values += [op.stream]
        if op.replayable and may_race_by_name(self.info):
            getters += [torch.is_deterministic_algorithms_warn_only_enabled]
            values += [False]
        return f"[*map(invoke, {self.constant(getters)})] != {self.constant(values)}"

    def _rounds_once(self) -> bool:
        """Whether IEEE 754 fixes its bits, whichever kernel runs on however many threads."""
        if self.info.base_name not in kinds.ROUNDS_ONCE or self.op.kwargs:
            return False
        dtypes = {each.ref.layout.dtype for each in self.operands.values()}
        dtypes |= {layout.dtype for layout in self.op.layouts}
        are_tensors = len(self.operands) == len(self.op.args or ())
        return are_tensors and dtypes in ({torch.float32}, {torch.float64})

    def _hold(self, name: str, operand: Operand) -> None:
        """What `ReplayInputs.hold` has decided for it."""
        template, (value, ref, _, _) = self.template, operand
        if ref.value >= 0 and ref.value != value:
            indices = f"{self.constant(value)}, {self.constant(ref.value)}"
            self.add(f"if not call.copy_input({indices}, {name}): return MISS")
        elif self.op.replayable and ref[1:] in template.guarded.get(ref.value, ()):
            given = f"{self.constant(value)}, {name}, {self.op.loses_mark}"
            # A mark that is still there shows that it has not changed since the first read.
            is_due = f"(differs or not is_marked({name})) and " if ref in self.seen else ""
            guarding = f"if {is_due}not call.guard_input({given}): return MISS"
            if self._is_weight(operand):
                given = f"{self.constant(value)}, {name}, {self.constant(ref[1:])}"
                is_weight = f"(type({name}) is Parameter or type(read_base({name})) is Parameter)"
                self.add(f"if not differs and {is_weight} and call.guard_weight({given}): pass")
                guarding = f"el{guarding}"
            self.add(guarding)
            self.seen.add(ref)

    def _is_weight(self, operand: Operand) -> bool:
        """Whether `guard_weight` would do, if it proves to be a parameter."""
        template, (value, layout, _) = self.template, operand.ref
        return (
            operand.ref not in self.seen
            and value in template.sources
            and len(template.guarded[value]) == 1
            and template.dtypes[value] is layout.dtype
            and layout.is_dense
            and not self.op.loses_mark
        )

    def _run(self) -> None:
        op, constant = self.op, self.constant
        for name, operand in self.operands.items():
            if operand.role in WRITES:
                old = self.values[operand.value]
                if old.keepable and not old.must_save:
                    value = constant(old.index)
                    self.add(f"if {value} in call.kept: call.keep_copy({value}, {name})")
                self.add(
                    f"unmark({name}.untyped_storage())"
                    if old.is_source or old.must_save
                    else f"{name}.data_ptr()"
                )
        run = f"result = {constant(self.info.kernel)}(*args, **kwargs)"
        if op.generator is not None:
            device = op.generator.device
            own = self.info.argument("generator", op.args or (), op.kwargs)
            generator = f"{constant(backend_of(device).default_generator)}({constant(device)})"
            if own is not None:
                generator = f"{constant(self.info.argument)}('generator', args, kwargs)"
            given = f"{constant(self.info)}, args, kwargs, {generator}"
            run = f"result, call.generators[{self.number}] = run_recorded({given})"
        # The template's op can't have shown it for inputs that had no marks yet.
        if op.loses_mark or (op.stream is not None and self.template.loses_marks):
            marked = "".join(f"({name}, is_marked({name})), " for name in self.operands)
            self.add(f"marked = ({marked})", "try:", f"    {run}")
            self.add("finally:", "    call.restore_marks(marked)")
        else:
            self.add(run)

    # After it

    def _register(self) -> None:
        op, constant = self.op, self.constant
        returns = [str(each.type) for each in _torch.schema_of(op.func).returns]
        fresh = {f"y{n}": value for n, (_, value) in enumerate(op.created)}
        if returns == ["Tensor"]:
            self.add(*(f"{name} = result" for name in fresh))
        elif fresh:
            self.add("results = returned_tensors(result)")
            self.add(f"if len(results) != {constant(op.returned)}: return call.give_up(result)")
            self.add(*(f"y{n} = results[{place}]" for n, (place, _) in enumerate(op.created)))
        written = [name for name, operand in self.operands.items() if operand.role in WRITES]
        made = f"[{', '.join(fresh)}], [{', '.join(written)}]"
        # A result that has a mark already lies in an operand's storage.
        is_plain = self.info.is_pointwise or self.info.name in kinds.PRODUCTS
        failures = [
            f"{name}.storage_offset() or is_marked({name})" for name in fresh if not is_plain
        ]
        is_due = "" if self.info.has_data_dependent_shape or op.args is None else "differs and "
        failures += [f"({is_due}not call.note_results({self.number}, {made}))"]
        self.add(f"if {' or '.join(failures)}: return call.give_up(result)")
        if op.note:
            self.add(f"call.take_note({self.number}, returned_tensors(result))")
        for name, value in fresh.items():
            self.add(f"storages[{constant(value)}] = weak({name}.untyped_storage())")
            self._keep(name, value, f"restrided({name}, {name}.shape, {name}.stride(), 0)")
        updated = {each.value: name for name, each in self.operands.items() if name in written}
        for old, new in op.written:
            name = updated[old]
            alias, dtype = (
                f"restrided({name}, (0,), (1,), -{name}.storage_offset())",
                self.template.dtypes[new],
            )
            if self.operands[name].ref.layout.dtype is not dtype:
                alias = f"empty_tensor_on({name}.untyped_storage(), {constant(dtype)})"
            self._keep(name, new, alias)

    def _keep(self, name: str, index: int, alias: str) -> None:
        template, value, number = self.template, self.values[index], self.constant(index)
        if value.op is not None:
            self.add("try:", f"    call.mark({name})", "except RuntimeError:", "    pass")
        # What must be saved is held from when the model lets go of it.
        if value.overwritten_at is None and not value.must_save and index not in template.surviving:
            self.add(f"if {number} in call.kept: call.tensors[{number}] = {alias}")

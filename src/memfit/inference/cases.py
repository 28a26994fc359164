"""The schedule for each kind of call: finding it again, and making a new one."""

from __future__ import annotations

import contextvars
import functools
import sys
import threading
import warnings
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit._torch import thread_contexts
from memfit.budgets import AUTO_SHARE, LEAST_BYTES
from memfit.device import HOST, available_bytes, backend_of
from memfit.device.threads import on_a_fresh_thread
from memfit.errors import BudgetError, MemfitError
from memfit.inference.arguments import Arguments
from memfit.inference.baseline import OpMemory, plain_memory
from memfit.inference.capture import Capture
from memfit.inference.data_sizes import Growth, SizeReader, Sizes
from memfit.inference.export_errors import ExportError
from memfit.inference.hooks import global_hooks
from memfit.inference.overlap import check_apart
from memfit.inference.scheduler import Options, Schedule, Scheduler
from memfit.inference.side_effects import NewState
from memfit.inference.specialize import SymbolValues, specialize
from memfit.layout import zeros
from memfit.ops import settings
from memfit.python_state.attributes import Attribute, values_of
from memfit.python_state.origins import origin_of_module
from memfit.utils.units import format_bytes

REMEMBERED = 64
"""How many sizes keep their schedules, and how many exported graphs are kept."""
STATES = 8
"""How many states of the model, such as adapters, keep their schedules for each size."""
REEXPORTS = 3
"""So many calls in a row that export again for a change in Python's state get a warning."""
_NO_TENSORS = frozenset([OrderedDict, dict, set, tuple, bool, int, float, str, type(None)])
"""The types of most modules' attributes. This spares each call a look at every one of them."""


class Case:
    """All calls with the same arguments but for their data."""

    def __init__(
        self, capture: Capture, sizes: SymbolValues, tensors: list[Tensor], options: Options
    ) -> None:
        self.capture, self._options = capture, options
        batch = next((len(tensor) for tensor in tensors if tensor.dim()), 1)
        program = specialize(capture, sizes, batch)
        devices = [layout.device for layout in program.layouts if layout]
        self.device = next((each for each in devices if not backend_of(each).is_host), HOST)
        self.scheduler = Scheduler(program, options, self.device)
        self.limit: int | None = None
        self._least: Schedule | None = None
        self.schedule = self._decide(self.inputs(tensors))

    def inputs(self, tensors: list[Tensor]) -> list[Any]:
        inputs = [*(weight() for weight in self.capture.weights), *tensors]
        program = self.scheduler.program
        check_apart(inputs, self.capture.names, program.written_inputs, program.weights)
        return inputs

    def run(self, tensors: list[Tensor]) -> list[Any]:
        inputs = self.inputs(tensors)
        program, reader = self.scheduler.program, None
        if program.data_sized and self._is_limited:
            reader = SizeReader(program, self._check_sizes)
        results = self.schedule.routine(inputs, reader)
        if self.capture.has_live_hooks:
            self.capture.check_live_hooks(inputs)
        return results

    @property
    def _is_limited(self) -> bool:
        return self.limit is not None and self._options.budget != 1.0

    @functools.cached_property
    def _growth(self) -> Growth:
        program, costs = self.scheduler.program, self.scheduler.costs
        return Growth(program, self.schedule.routine, costs, self.schedule.sizes)

    def _check_sizes(self, sizes: Sizes) -> None:
        needed = self.schedule.peak + self._growth.at(sizes)
        if needed > (self.limit or 0):
            raise BudgetError(
                f"A tensor's size depends on the data, and with this data the call needs up to "
                f"{format_bytes(needed)}, over the budget of {format_bytes(self.limit or 0)}. "
                f"Raise the budget (budget={needed}), or use a smaller batch.",
                needed,
            )

    @functools.cached_property
    def plain(self) -> list[OpMemory]:
        return plain_memory(self.capture, self.scheduler.program, self.scheduler.costs)

    @property
    def plain_bytes(self) -> int:
        return max((level.activations + level.workspace for level in self.plain), default=0)

    @functools.cached_property
    def minimum_bytes(self) -> int:
        """That of a schedule which no budget has called for is measured on zeros."""
        if self._least is None:
            program = self.scheduler.program
            layouts = program.layouts[program.weights : program.inputs]
            blanks = [each.view(zeros(each.span, each.device)) for each in layouts if each]
            with torch.no_grad():
                self._least = on_a_fresh_thread(
                    lambda: self.scheduler.least(self.inputs(blanks)), [self.device]
                )
        return max(self._least.peak, LEAST_BYTES)

    @property
    def is_outdated(self) -> bool:
        if self.scheduler.program.data_sized and not self.fits:  # other data may fit
            return True
        if self._options.budget != "auto":
            return False
        free = available_bytes(self.device)
        return self.schedule.peak > free if self.fits else self.schedule.peak <= AUTO_SHARE * free

    @property
    def fits(self) -> bool:
        return not self._is_limited or self.schedule.peak <= (self.limit or 0)

    def refusal(self) -> BudgetError:
        least = self.minimum_bytes
        return BudgetError(
            f"No schedule for a batch of {self.scheduler.program.batch} fits a budget of "
            f"{format_bytes(self.limit or 0)}. The least that does is {format_bytes(least)} "
            f"(budget={least}), and no_grad needs about {format_bytes(self.plain_bytes)}. Raise "
            f"the budget{'' if self._options.split else ', allow split'}, or use a smaller batch.",
            least,
        )

    def _decide(self, inputs: list[Any]) -> Schedule:
        budget = self._options.budget
        if budget is None:
            return self.scheduler.default(inputs)
        # The smallest comes first, to learn of workspaces at no risk.
        least = self._least = self.scheduler.least(inputs)
        if budget == "min":
            return least
        if isinstance(budget, float) and budget == 1 and not backend_of(self.device).is_host:
            # The plain peak is estimated low there, which would split what has room.
            return self.scheduler.within(inputs, sys.maxsize) or least
        if budget == "auto":
            self.limit = int(AUTO_SHARE * available_bytes(self.device))
        else:
            self.limit = int(budget * self.plain_bytes) if isinstance(budget, float) else budget
        program = self.scheduler.program
        if program.hidden_size and self._is_limited:
            raise MemfitError(
                f"{program.hidden_size} makes a tensor whose size depends on the data, where "
                "optimize_inference can't see it, so no budget can be promised. Move that out of "
                'any torch.autocast, torch.no_grad or torch.cond region, or use budget="min".'
            )
        if self._is_limited and any(each.itemsize for each in program.data_sized.values()):
            return least  # it leaves the most room for other data
        found = self.scheduler.within(inputs, self.limit) if least.peak <= self.limit else None
        return found or least


class Cases:
    def __init__(self, model: nn.Module, options: Options) -> None:
        self._model, self._options = model, options
        self._lock = threading.Lock()
        self._cases: OrderedDict[Hashable, list[Case]] = OrderedDict()
        """For each kind of call, one for each state of the model. The last used comes first."""
        self._captures: list[tuple[Hashable, Any, Capture]] = []
        self._state: tuple[Attribute, ...] = ()
        """The attributes that the forward pass has been seen to set."""
        self._thread_locals: dict[int, threading.local] = {}
        """Those that the forward pass can see."""
        self._last_case: Case | None = None
        self._last_forms: tuple[Any, ...] = (None, None, ())
        self._reexports = 0
        self.made = 0

    def case_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Case, Arguments]:
        with self._lock:
            while True:
                arguments = Arguments(args, kwargs, values_of(self._state, self._model))
                try:
                    return self._case_for(arguments), arguments
                except NewState as found:
                    self._state += tuple(found.attributes)

    def _case_for(self, arguments: Arguments) -> Case:
        weights, devices = _weights_key(self._model, self._state)
        devices.update(tensor.device for tensor in arguments.tensors)
        family = arguments.family, self._state, weights, _ambient_state(devices)
        key = family, arguments.sizes
        cases = self._cases.get(key, [])
        case = next((each for each in cases if each.capture.guard.holds()), None)
        self._warn_of_reexports(arguments, is_new=case is None)
        if case is None or case.is_outdated:
            outdated, case = case, self._new_case_apart(family, arguments, devices)
            cases = [each for each in self._cases.get(key, []) if each is not outdated]
            self.made += 1
        self._cases[key] = [case, *(each for each in cases if each is not case)][:STATES]
        self._cases.move_to_end(key)
        if len(self._cases) > REMEMBERED:
            self._cases.popitem(last=False)
        self._last_case = case
        return case

    def _warn_of_reexports(self, arguments: Arguments, is_new: bool) -> None:
        last, self._last_forms = self._last_forms, arguments.forms
        changed = []
        if is_new and self._last_case and last[:2] == arguments.forms[:2]:
            changed = [str(each[0]) for each in arguments.forms[2] if each not in last[2]]
            changed = changed or list(self._last_case.capture.guard.changes())
        self._reexports = self._reexports + 1 if changed else 0
        if self._reexports == REEXPORTS:
            warnings.warn(
                f"memfit: Something changes {', '.join(changed[:3])} at each call, so the model "
                "is exported again each time, which is slow. Keep that state in a tensor.",
                stacklevel=2,
            )

    def _new_case_apart(
        self, family: Hashable, arguments: Arguments, devices: set[torch.device]
    ) -> Case:
        """On another thread, since the caller's may have a profiler or a mode on."""
        default = torch.get_default_device()
        variables = [(local, dict(vars(local))) for local in self._thread_locals.values()]

        def new_case() -> Case:
            for local, values in variables:
                vars(local).update(values)
            with nullcontext() if default == HOST else default:  # it is set for each thread
                return self._new_case(family, arguments)

        # A trace that has found a new thread-local variable did not see the caller's values in it.
        in_context = functools.partial(contextvars.copy_context().run, new_case)
        try:
            case = on_a_fresh_thread(in_context, devices)
            if len(self._thread_locals) == len(variables):
                return case
        except ExportError:
            if len(self._thread_locals) == len(variables):
                raise
        return self._new_case_apart(family, arguments, devices)

    def _current_captures(self) -> list[tuple[Hashable, Any, Capture]]:
        """Those that suit the model as it is. Those that hold a replaced part are let go of."""
        current = [each for each in self._captures if each[2].guard.holds()]
        self._captures = [each for each in self._captures if not each[2].guard.is_obsolete]
        for cases in self._cases.values():
            cases[:] = [case for case in cases if not case.capture.guard.is_obsolete]
        return current

    def _new_case(self, family: Hashable, arguments: Arguments) -> Case:
        tensors = arguments.tensors
        captures = self._current_captures()
        relatives = [(sizes, each) for other, sizes, each in captures if other == family]
        for _, capture in relatives:
            if (sizes := SymbolValues(capture, tensors)).satisfy_guards():
                return Case(capture, sizes, tensors, self._options)

        seen = [sizes for sizes, _ in relatives]
        varying = [_varying(t.shape, [each[i][0] for each in seen]) for i, t in enumerate(tensors)]
        for dims in (varying, [set[int]() for _ in tensors]):
            capture = Capture(self._model, arguments, self._state, dims, self._thread_locals)
            if (sizes := SymbolValues(capture, tensors)).satisfy_guards():
                self._captures = [
                    *self._captures[1 - REMEMBERED :],
                    (family, arguments.sizes, capture),
                ]
                return Case(capture, sizes, tensors, self._options)
        raise ExportError("torch.export changed the inputs' strides. Pass contiguous tensors.")


def _varying(shape: Sequence[int], earlier: list[Sequence[int]]) -> set[int]:
    """The batch may vary from the start, and another dimension once it has."""
    changed = {dim for other in earlier for dim, size in enumerate(shape) if other[dim] != size}
    return {dim for dim, size in enumerate(shape) if size > 1 and dim in {0, *changed}}


def _ambient_state(devices: set[torch.device]) -> Hashable:
    """The settings and contexts of torch that the forward pass may read, or that steer its ops."""
    modes = thread_contexts.function_modes()
    for mode in modes:
        if origin_of_module(type(mode).__module__).is_model_code:
            raise MemfitError(
                f"{type(mode).__name__} is a TorchFunctionMode, and optimized inference calls "
                "ATen's ops and not the functions that it watches. Call the model itself under it."
            )
    device_types = frozenset([HOST.type, *(device.type for device in devices)])
    return (
        settings.current(settings.group_for_modules(device_types)),
        torch.get_default_device(),
        torch.is_inference_mode_enabled(),
        tuple(global_hooks()),
    )


def _weights_key(
    model: nn.Module, state: Sequence[Attribute]
) -> tuple[Hashable, set[torch.device]]:
    """All about the model's tensors that a graph depends on, and their devices.

    Those in `state` are arguments.
    """
    skipped = {(id(each.owner(model)), each.name) for each in values_of(state, model)}
    key, first = [], dict[int, int]()
    for index, module in enumerate(model.modules()):
        tensors = [
            *thread_contexts.parameters_of(module).items(),
            *_torch.buffers_of(module).items(),
        ]
        if not _NO_TENSORS.issuperset(map(type, vars(module).values())):
            tensors += vars(module).items()
        for name, t in tensors:
            if isinstance(t, Tensor) and (id(module), name) not in skipped:
                tie = first.setdefault(id(t), len(first))
                key.append((t.device, index, name, tie, t.dtype, t.shape, t.is_contiguous()))
    return tuple(key), {each[0] for each in key if each[0].type != "meta"}

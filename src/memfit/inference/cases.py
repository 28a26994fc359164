"""The schedule for each kind of call: finding it again, and making a new one."""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit.budgets import AUTO_SHARE, LEAST_BYTES
from memfit.errors import BudgetError
from memfit.inference.baseline import Level, plain_levels
from memfit.inference.capture import Capture, ExportError
from memfit.inference.planner import Options, Planner, Schedule
from memfit.inference.specialize import Sizes, specialize
from memfit.measure.available import available_bytes
from memfit.measure.threads import on_a_fresh_thread
from memfit.tape.layout import zeros
from memfit.units import format_bytes

REMEMBERED = 64
"""How many sizes keep their schedules, and how many exported graphs are kept."""


class Arguments:
    """Those of one call: the distinct tensors, and the form that they stand in."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        leaves, form = _torch.flatten((args, dict(sorted(kwargs.items()))))
        distinct = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
        places = {key: place for place, key in enumerate(distinct)}
        self.tensors: list[Tensor] = list(distinct.values())
        slots = tuple(
            (Tensor, places[id(leaf)]) if isinstance(leaf, Tensor) else (type(leaf), leaf)
            for leaf in leaves
        )
        self.rebuild = functools.partial(_rebuild, slots, form)
        if not all(isinstance(leaf, Hashable) for _, leaf in slots) or not all(
            map(_torch.is_ordinary, self.tensors)
        ):
            raise TypeError(
                "optimize_inference takes dense tensors and plain values, also in lists, tuples "
                f"and dicts. These arguments are {', '.join(type(x).__name__ for x in leaves)}."
            )
        kinds = tuple([(t.dim(), t.dtype, t.device) for t in self.tensors])
        devices = dict.fromkeys(tensor.device.type for tensor in self.tensors)
        casts = [
            torch.get_autocast_dtype(each) for each in devices if torch.is_autocast_enabled(each)
        ]
        self.family: Any = form, slots, kinds, tuple(casts)
        """Calls of one family differ in their sizes and strides alone."""
        self.sizes = tuple([(tensor.shape, tensor.stride()) for tensor in self.tensors])


def _rebuild(slots: Any, form: Any, tensors: Sequence[Tensor]) -> Any:
    leaves = [tensors[leaf] if kind is Tensor else leaf for kind, leaf in slots]
    return _torch.unflatten(leaves, form)


class Case:
    """All calls with the same arguments but for their data."""

    def __init__(
        self, capture: Capture, sizes: Sizes, tensors: list[Tensor], options: Options
    ) -> None:
        self.capture, self._options = capture, options
        batch = next((len(tensor) for tensor in tensors if tensor.dim()), 1)
        program = specialize(capture, sizes, batch)
        devices = [layout.device for layout in program.layouts if layout]
        self.device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
        self.planner = Planner(program, options, self.device)
        self.limit: int | None = None
        self._least: Schedule | None = None
        self.schedule = self._decide(self.inputs(tensors))

    def inputs(self, tensors: list[Tensor]) -> list[Any]:
        return [*(weight() for weight in self.capture.weights), *tensors]

    @functools.cached_property
    def plain(self) -> list[Level]:
        return plain_levels(self.capture, self.planner.program, self.planner.costs)

    @property
    def plain_bytes(self) -> int:
        return max((level.activations + level.workspace for level in self.plain), default=0)

    @functools.cached_property
    def minimum_bytes(self) -> int:
        """That of a schedule which no budget has called for is measured on zeros."""
        if self._least is None:
            layouts = self.planner.program.layouts[
                self.planner.program.weights : self.planner.program.inputs
            ]
            blanks = [each.view(zeros(each.span, each.device)) for each in layouts if each]
            with torch.no_grad():
                self._least = on_a_fresh_thread(
                    lambda: self.planner.least(self.inputs(blanks)), [self.device]
                )
        return max(self._least.peak, LEAST_BYTES)

    @property
    def is_outdated(self) -> bool:
        if self._options.budget != "auto":
            return False
        free = available_bytes(self.device)
        return self.schedule.peak > free if self.fits else self.schedule.peak <= AUTO_SHARE * free

    @property
    def fits(self) -> bool:
        return self.limit is None or self.schedule.peak <= self.limit or self._options.budget == 1.0

    def refusal(self) -> BudgetError:
        least = self.minimum_bytes
        return BudgetError(
            f"No schedule for a batch of {self.planner.program.batch} fits a budget of "
            f"{format_bytes(self.limit or 0)}. The least that does is {format_bytes(least)} "
            f"(budget={least}), and no_grad needs about {format_bytes(self.plain_bytes)}. Raise "
            f"the budget{'' if self._options.split else ', allow split'}, or use a smaller batch.",
            least,
        )

    def _decide(self, inputs: list[Any]) -> Schedule:
        budget = self._options.budget
        if budget is None:
            return self.planner.default(inputs)
        least = self._least = self.planner.least(inputs)  # first, to learn of workspaces at no risk
        if budget == "min":
            return least
        if budget == "auto":
            self.limit = int(AUTO_SHARE * available_bytes(self.device))
        else:
            self.limit = int(budget * self.plain_bytes) if isinstance(budget, float) else budget
        found = self.planner.within(inputs, self.limit) if least.peak <= self.limit else None
        return found or least


class Cases:
    def __init__(self, model: nn.Module, options: Options) -> None:
        self._model, self._options = model, options
        self._lock = threading.Lock()
        self._cases: OrderedDict[Hashable, Case] = OrderedDict()
        self._captures: list[tuple[Hashable, Any, Capture]] = []
        self.made = 0

    def case_for(self, arguments: Arguments, weights: Hashable) -> Case:
        """`weights` stands for all about the model's tensors that a graph depends on."""
        family = arguments.family, weights
        key = family, arguments.sizes, torch.get_num_threads()
        with self._lock:
            case = self._cases.get(key)
            if case is None or case.is_outdated:
                # The caller's thread may have a profiler or a mode on, which must not see this.
                devices = [tensor.device for tensor in arguments.tensors]
                case = on_a_fresh_thread(lambda: self._new_case(family, arguments), devices)
                self._cases[key], self.made = case, self.made + 1
                if len(self._cases) > REMEMBERED:
                    self._cases.popitem(last=False)
            self._cases.move_to_end(key)
        return case

    def _new_case(self, family: Hashable, arguments: Arguments) -> Case:
        tensors = arguments.tensors
        relatives = [(sizes, each) for other, sizes, each in self._captures if other == family]
        for _, capture in relatives:
            if (sizes := Sizes(capture, tensors)).suit_the_graph():
                return Case(capture, sizes, tensors, self._options)

        seen = [sizes for sizes, _ in relatives]
        varying = [_varying(t.shape, [each[i][0] for each in seen]) for i, t in enumerate(tensors)]
        for dims in (varying, [set[int]() for _ in tensors]):
            capture = Capture(self._model, arguments.rebuild, tensors, dims)
            if (sizes := Sizes(capture, tensors)).suit_the_graph():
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

"""Runs the calls of one optimized model or function, and remembers their plans."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit.errors import BudgetError, MemfitError
from memfit.plan.search import warm_up
from memfit.tape.record import Recorder
from memfit.training.analysis import Analysis
from memfit.training.call import Call
from memfit.training.graph import Graph, differentiable_outputs, tensors_in
from memfit.training.handles import Handle, Untouched, unpack
from memfit.training.keeper import Keeper
from memfit.training.naming import Locator
from memfit.training.planning import Decision, Planner
from memfit.training.reports import Report, report_of
from memfit.training.settings import Settings
from memfit.training.store import Store
from memfit.units import format_bytes

Item = TypeVar("Item")
REMEMBERED = 16
"""How many kinds of call keep their plans."""

_thread = threading.local()


class Runner:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._lock = threading.RLock()
        self._by_tape: OrderedDict[Hashable, Planner] = OrderedDict()
        self._by_inputs: OrderedDict[Hashable, Planner] = OrderedDict()
        self._plans_made = 0
        self._last: tuple[Decision, bool] | None = None
        self._warned: set[str] = set()

    def run(
        self,
        function: Callable[..., Any],
        module: nn.Module | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if self._steps_aside():
            return function(*args, **kwargs)
        inputs = _inputs_key(module, args, kwargs)
        planner = self._by_inputs.get(inputs)
        if planner is None:
            warm_up()
        guide = planner.expected if planner else None
        if guide and (guide.is_outdated or (self.settings.strict and not guide.fits)):
            guide = None

        call = Call(self.settings.rules)
        store = Store(call)
        keeper = Keeper(call, store, guide, Locator(module))
        recorder = Recorder(call.tape, keeper, self.settings.recompute)
        # Autograd keeps the hook for as long as the graph, and the store must not last that long.
        pack = partial(_pack, weakref.ref(keeper), weakref.ref(recorder))
        first_node = _torch.next_sequence_number()
        try:
            try:
                _thread.is_recording = True
                with torch.autograd.graph.saved_tensors_hooks(pack, unpack), recorder:
                    output = function(*args, **kwargs)
            finally:
                _thread.is_recording = store.recording = False
            recorder.announce_node()
            keeper.finish()
            nodes = range(first_node, _torch.next_sequence_number())
            with self._lock, _torch.without_torch_function():
                self._conclude(store, keeper, guide, inputs, output, nodes)
        except BaseException:
            keeper.abandon_plan()
            raise
        finally:
            call.tape.close()
        return output

    def report(self) -> Report:
        with self._lock:
            if self._last is None:
                raise MemfitError(
                    "There is nothing to report yet. Call the model once with gradients enabled."
                )
            return report_of(*self._last, self._plans_made)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(f"memfit: {message}", stacklevel=2)

    def _steps_aside(self) -> bool:
        if not torch.is_grad_enabled() or getattr(_thread, "is_recording", False):
            return True
        if _torch.is_transforming():
            return True
        if not _torch.saved_tensor_hooks_are_set():
            return False
        if self.settings.budget is not None:
            self.warn_once(
                "hooks",
                "no budget applies inside checkpoint, save_on_cpu or other saved-tensor hooks. "
                "Remove them, or optimize the code around them.",
            )
        return True

    def _conclude(
        self,
        store: Store,
        keeper: Keeper,
        guide: Decision | None,
        inputs: Hashable,
        output: Any,
        nodes: range,
    ) -> None:
        """Find or make the plan for a call whose forward pass is over."""
        call, outputs = store.call, differentiable_outputs(output)
        if not outputs and not any(call.live_saves()):
            return
        ending = call.ending(), tuple(tensor.shape for tensor in outputs)
        expected = guide and (len(guide.analysis.calls), guide.analysis.ending)
        if expected != (len(call.tape.ops), ending):
            keeper.abandon_plan()
        planner = self._by_inputs.get(inputs)
        if not (planner and keeper.guide and planner.analysis is keeper.guide.analysis):
            keeper.abandon_plan()
            planner = self._planner_for(call, ending, lambda: Graph(outputs, nodes))
        _remember(self._by_inputs, inputs, planner)

        decision = planner.expected
        if not decision.fits:
            decision = self._expect(planner, planner.optional)
        self._adopt(planner, decision, keeper.guide)
        if guide and keeper.guide is None:
            self._warn_of_overshoot(guide, keeper.ops_followed, decision)
        optional = {
            buffer.value.index: weakref.ref(storage)
            for buffer in call.survivors
            if buffer.value.index in planner.optional
            and buffer.storage
            and (storage := buffer.storage()) is not None
        }
        store.open(partial(self._decide, planner, keeper.guide), optional)

    def _planner_for(self, call: Call, ending: Hashable, graph: Callable[[], Graph]) -> Planner:
        ops = call.tape.ops
        tape = tuple(op.call for op in ops), tuple(op.result for op in ops), ending
        planner = self._by_tape.get(tape)
        if planner is None or planner.expected.is_outdated:
            analysis = Analysis(call, graph(), ending)
            hints = [
                other.expected.plan
                for other in self._by_tape.values()
                if other.analysis.has_the_ops_of(analysis)
            ]
            planner = Planner(analysis, self.settings, hints[-3:])
            self._plans_made += 1
        _remember(self._by_tape, tape, planner)
        return planner

    def _expect(self, planner: Planner, dropped: frozenset[int]) -> Decision:
        known = len(planner)
        decision = planner.expect(dropped)
        self._plans_made += len(planner) - known
        return decision

    def _decide(
        self, planner: Planner, followed: Decision | None, dropped: frozenset[int]
    ) -> Decision:
        with self._lock:
            decision = self._expect(planner, dropped)
            self._adopt(planner, decision, followed)
            return decision

    def _adopt(self, planner: Planner, decision: Decision, followed: Decision | None) -> None:
        self._last = decision, decision is not followed
        if decision.fits:
            return
        least = planner.holding_all.minimum_bytes
        message = _no_plan_fits(decision, least)
        if self.settings.strict:
            raise BudgetError(message, least)
        self.warn_once("budget", f"{message} Going on with the smallest plan.")

    def _warn_of_overshoot(self, guide: Decision, ops_followed: int, decision: Decision) -> None:
        budget, followed = decision.budget_bytes, decision.simulator.problem.ops[:ops_followed]
        if budget is not None and guide.forward_bytes(followed) > budget:
            self.warn_once(
                "path",
                "a call took a new path after following the plan for another, and may have "
                f"exceeded its budget of {format_bytes(budget)}.",
            )


@_torch.never_compiled
def _pack(
    keeper_ref: weakref.ref[Keeper], recorder_ref: weakref.ref[Recorder], tensor: Tensor
) -> Handle | Untouched:
    keeper, recorder = keeper_ref(), recorder_ref()
    return keeper.pack(tensor, recorder) if keeper and recorder else Untouched(tensor)


def _inputs_key(
    module: nn.Module | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Hashable:
    """What is likely to tell one kind of call from another, before it runs."""
    tensors = [tensor for tensor in tensors_in((args, kwargs)) if not tensor.is_nested]
    flags = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, bool)]
    return (
        tuple((t.shape, t.dtype, t.device, t.requires_grad) for t in tensors),
        (*flags, *kwargs),
        module is not None and module.training,
        torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"),
    )


def _remember(cache: OrderedDict[Hashable, Item], key: Hashable, item: Item) -> None:
    cache[key] = item
    cache.move_to_end(key)
    if len(cache) > REMEMBERED:
        cache.popitem(last=False)


def _no_plan_fits(decision: Decision, least: int) -> str:
    settings = decision.settings
    other_way = "allow a higher max_slowdown" if settings.recompute else "allow recomputation"
    return (
        f"No plan fits a budget of {format_bytes(decision.budget_bytes or 0)}. The least that "
        f"does is {format_bytes(least)} (budget={least}), and plain PyTorch needs "
        f"{format_bytes(decision.plain_bytes)}. Raise the budget, use a smaller batch, or "
        f"{other_way}."
    )

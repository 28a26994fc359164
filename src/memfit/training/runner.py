"""Runs the calls of one optimized model or function."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from memfit import _torch
from memfit._torch_hooks import call_with_hooks
from memfit.errors import BudgetError, MemfitError
from memfit.plan.search import warm_up
from memfit.reports import Report
from memfit.tape.record import Recorder
from memfit.tape.repeat import Repeater
from memfit.tape.replay import replaying
from memfit.training import hints
from memfit.training.analysis import Analysis, outline_of
from memfit.training.call import Call
from memfit.training.decision import Decision, Scenario
from memfit.training.graph import Graph, differentiable_outputs
from memfit.training.handles import Handle, Untouched, unpack
from memfit.training.keeper import Keeper
from memfit.training.lending import Inputs
from memfit.training.naming import Locator
from memfit.training.planning import Kind, Plans
from memfit.training.reports import report_of
from memfit.training.rescaling import Sizes, rescaled
from memfit.training.settings import Settings
from memfit.training.store import Store
from memfit.training.watch import release_unused
from memfit.units import format_bytes

IDLE_CALLS = 100
"""While a plan has nothing to do, one call in so many is taped, in case the model has changed."""


_called: ContextVar[set[Runner]] = ContextVar("called")


@contextmanager
def collecting_runners() -> Iterator[set[Runner]]:
    """Those that are called, so that a tool can tell which parts of a step are optimized."""
    token = _called.set(set())
    try:
        yield _called.get()
    finally:
        _called.reset(token)


@dataclass
class _Past:
    """A call whose forward pass is over."""

    kind: Kind
    scenario: Scenario
    guide: Decision | None
    """The decision that it set out to follow."""
    strayed_after: int | None
    """For how many ops it did, if not to the end."""
    sizes: Sizes | None = None
    """Its own, if `kind` only lent it a plan."""
    survivors: dict[int, weakref.ref[UntypedStorage]] = field(default_factory=dict)
    holders: list[weakref.ref[Handle]] = field(default_factory=list)
    """The handles that hold a tensor which has outlived the call."""

    def note_what_is_dropped(self) -> None:
        """Those of its outputs that the caller has let go of by now."""
        release_unused([handle for reference in self.holders if (handle := reference())])
        dropped = frozenset(
            value
            for value, reference in self.survivors.items()
            if (storage := reference()) is None or not _torch.has_tensors(storage)
        )
        self.scenario = self.kind.scenario(dropped)


class Runner:
    def __init__(self, settings: Settings, quiet: bool = False) -> None:
        self.settings = settings
        self._lock = threading.RLock()
        self._plans = Plans(settings)
        self._last: _Past | None = None
        self._calls = 0
        self._warned = {"budget", "hooks", "path"} if quiet else set()

    def run(
        self,
        function: Callable[..., Any],
        module: nn.Module | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        _called.get(set()).add(self)
        if self._steps_aside():
            return function(*args, **kwargs)
        warm_up()
        inputs = Inputs.of(module, args, kwargs)
        with self._lock:
            own = self._plans.expected_for(inputs)
            kind = own or self._plans.lender_for(inputs)
        guide = kind.expected if kind else None
        if guide and (guide.is_outdated or (self.settings.strict and not guide.fits)):
            guide = None
        self._calls += 1
        if own and guide and guide.is_idle and self._calls % IDLE_CALLS:
            self._last = _Past(own, guide.scenario, guide, None)
            return hints.run_call(None, function, args, kwargs)

        call = Call(self.settings.rules)
        store = Store(call)
        keeper = Keeper(call, store, guide, Locator(module))
        recorder = (Repeater if guide else Recorder)(call.tape, keeper, self.settings.recompute)
        # Autograd keeps the hook for as long as the graph, and the store must not last that long.
        pack = partial(_pack, weakref.ref(keeper))
        first_node = _torch.next_sequence_number()

        def forward() -> Any:
            with recorder:
                return hints.run_call(keeper, function, args, kwargs)

        try:
            output = call_with_hooks(pack, unpack, forward)
            store.recording = False
            recorder.announce_node()
            replaying(keeper.finish)
            nodes = range(first_node, _torch.next_sequence_number())
            with self._lock, _torch.without_torch_function():
                self._conclude(store, keeper, kind, guide, inputs, output, nodes)
        except BaseException:
            # An interrupt can strike between switching it on or off and the `with` block.
            recorder.__exit__()
            keeper.abandon_plan()
            raise
        finally:
            store.recording = False
            keeper.close()
        return output

    def report(self) -> Report:
        with self._lock:
            past = self._last
            if past is None:
                raise MemfitError(
                    "There is nothing to report yet. Call the model once with gradients enabled."
                )
            decision = self._plans.decide(past.kind, past.scenario)
            refilled = decision is not past.guide or past.strayed_after is not None
            kind = past.kind
            if past.sizes:
                kind = Kind(rescaled(kind.analysis, past.sizes), self.settings)
                decision = kind.scenario(past.scenario.dropped).decision(decision.plan, False)
            return report_of(decision, refilled, kind.minimum_bytes(decision), self._plans.made)

    @property
    def is_settled(self) -> bool:
        """Whether a call like the last would follow a plan of its own, if it needs one."""
        past = self._last
        return past is None or (past.sizes is None and past.kind.expected is not None)

    def foresee(self) -> Scenario | None:
        """The last call, as a backward pass that started now would find it."""
        if self._last:
            self._last.note_what_is_dropped()
        return self._last.scenario if self._last else None

    def last_decision(self) -> Decision | None:
        with self._lock:
            return self._plans.decide(self._last.kind, self._last.scenario) if self._last else None

    def adopt_plans(self, other: Runner) -> None:
        with self._lock:
            self._plans.adopt(other._plans)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(f"memfit: {message}", stacklevel=2)

    def _steps_aside(self) -> bool:
        if not torch.is_grad_enabled() or hints.inside_a_call() or _torch.is_transforming():
            return True
        if not _torch.saved_tensor_hooks_are_set():
            return False
        if self.settings.budget is not None:
            self._warn_once(
                "hooks",
                "no budget applies inside checkpoint, save_on_cpu or other saved-tensor hooks. "
                "Remove them, or optimize the code around them.",
            )
        return True

    def _conclude(
        self,
        store: Store,
        keeper: Keeper,
        kind: Kind | None,
        guide: Decision | None,
        inputs: Inputs,
        output: Any,
        nodes: range,
    ) -> None:
        """Tell what kind of call this was, and whether it can be made to fit."""
        call, outputs = store.call, differentiable_outputs(output)
        if not outputs and not any(call.live_saves()):
            return
        ops, ending = call.tape.ops, (call.ending(), tuple(tensor.shape for tensor in outputs))

        def tape() -> Hashable:
            return tuple(op.call for op in ops), tuple(op.result for op in ops), ending

        def analyze() -> Analysis:
            quick = self._plans.has_seen(outline_of(call.tape))
            return Analysis(call, Graph(outputs, nodes), ending, quick)

        if not (kind and keeper.guide):
            holds = False
        elif keeper.is_borrowing:
            holds = kind.analysis.can_serve(call) and not self._plans.comes_again(tape())
        else:
            holds = (len(ops), ending) == (len(kind.analysis.calls), kind.analysis.ending)
        if not (kind and holds):
            keeper.abandon_plan()
            kind = self._plans.kind_of(tape(), analyze)
        sizes = Sizes.of(call) if holds and keeper.is_borrowing else None
        if sizes is None:
            self._plans.expect(inputs, kind)

        scenario = kind.expected.scenario if kind.expected else kind.holding_all
        past = _Past(kind, scenario, guide, None if keeper.guide else keeper.ops_followed, sizes)
        self._last = past
        if not self._plans.can_fit(kind):
            self._refuse(kind, kind.holding_all)
        past.survivors = {
            buffer.value.index: weakref.ref(storage)
            for buffer, storage in call.tape.living()
            if buffer.value.index in kind.observed
        }
        past.holders = [s.handle for s in call.saves if (h := s.handle()) and h.if_rebound]
        store.open(partial(self._start_backward, past))

    def _start_backward(self, past: _Past) -> Decision:
        with self._lock:
            kind = past.kind
            past.note_what_is_dropped()
            decision = kind.expected = self._plans.decide(kind, past.scenario)
            budget, problem = past.scenario.budget_bytes, decision.simulator.problem
            if not decision.fits:
                self._refuse(kind, past.scenario)
            elif (
                budget is not None
                and past.guide
                and past.strayed_after
                and past.guide.forward_bytes(problem, past.strayed_after) > budget
            ):
                self._warn_once(
                    "path",
                    "a call took a new path after following the plan for another, and exceeded "
                    f"its budget of {format_bytes(budget)}.",
                )
            return decision

    def _refuse(self, kind: Kind, scenario: Scenario) -> None:
        settings = self.settings
        if not settings.strict and "budget" in self._warned:
            return
        least = kind.holding_all.minimum_bytes
        if settings.planner:
            other_way = "use another planner"
        else:
            other_way = "allow " + (
                "a higher max_slowdown" if settings.recompute else "recomputation"
            )
        message = (
            f"No plan fits a budget of {format_bytes(scenario.budget_bytes or 0)}. The least that "
            f"does is {format_bytes(least)} (budget={least}), and plain PyTorch needs "
            f"{format_bytes(scenario.plain_bytes)}. Raise the budget, use a smaller batch, or "
            f"{other_way}."
        )
        if settings.strict:
            raise BudgetError(message, least)
        self._warn_once("budget", f"{message} Going on with the smallest plan.")


@_torch.never_compiled
def _pack(keeper_ref: weakref.ref[Keeper], tensor: Tensor) -> Handle | Untouched:
    keeper = keeper_ref()
    return keeper.pack(tensor) if keeper else Untouched(tensor)

"""Learning all about a step without its memory: from one forward pass that keeps nothing.

This is what the first call of an optimized model does, but no backward pass follows. The result is
a `Planner`, which can simulate the step in plain PyTorch and under any budget:

    analysis = StepAnalysis(sandbox)
    analysis.planner.plain_bytes    # the plain peak
    analysis.decide(settings)       # the plan that `optimize` would choose
"""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from memfit import _torch
from memfit.analysis.graph import Graph
from memfit.device import allocator
from memfit.ops import op_info
from memfit.optimizers import discovery
from memfit.profiling.module_tracker import LOSS
from memfit.profiling.sandbox import Sandbox
from memfit.profiling.saved_uses import SavedUse, saved_uses
from memfit.runner.planning.planner import Decision, Planner
from memfit.runner.runner import Runner, collecting_runners
from memfit.runner.settings import Settings
from memfit.runtime.forward import current_hooks
from memfit.tiling.tiler import LEAST_BYTES
from memfit.utils.nested import differentiable_outputs, tensors_in

DEFAULTS = Settings.checked(None, None, True, False, None)
_KEEP_ALL = replace(DEFAULTS, recompute=False, rules=())


@dataclass
class TapedCall:
    """The call or its loss. They are taped apart, since a budget covers only the call."""

    runner: Runner
    planner: Planner | None = None
    """None if it has no backward pass."""
    uses: dict[int, SavedUse] = field(default_factory=dict)
    switches: list[tuple[int, str]] = field(default_factory=lambda: [(0, "")])
    """Pairs of an op's index and the name of the module that runs from that op on."""

    def record(
        self, sandbox: Sandbox, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        first_node = _torch.next_sequence_number()
        output = self.runner.run(function, sandbox.step.root, args, kwargs)
        nodes = range(first_node, _torch.next_sequence_number())
        parameters = {
            id(parameter): name
            for prefix, module in reversed(sandbox.tracker.names.modules.items())
            for name, parameter in module.named_parameters(prefix, recurse=False)
        }
        self.uses = saved_uses(Graph(differentiable_outputs(output), nodes), parameters)
        return output

    def module_of(self, op: int) -> str:
        return self.switches[bisect.bisect_right(self.switches, op, key=lambda s: s[0]) - 1][1]


class StepAnalysis:
    def __init__(
        self,
        sandbox: Sandbox,
        settings: Settings = DEFAULTS,
        on_op: Callable[..., object] = lambda *_: None,
        on_inputs: Callable[[Any], object] = lambda arguments: None,
        on_output: Callable[[Any], object] | None = None,
        tiles: bool = True,
    ) -> None:
        """With `on_output`, the analysis ends at the output and takes no loss."""
        step = sandbox.step
        self.call = TapedCall(Runner(replace(settings, strict=False), quiet=True, tiles=tiles))
        self.loss = TapedCall(Runner(_KEEP_ALL, quiet=True), switches=[(0, LOSS)])
        self.call.runner.is_for_a_tool = self.loss.runner.is_for_a_tool = True
        sandbox.reset()
        args, kwargs = step.arguments()
        sandbox.own([t for t in tensors_in((args, kwargs)) if t.grad_fn])
        on_inputs((args, kwargs))

        def switch() -> None:
            if hooks := current_hooks():
                self.call.switches.append((len(hooks.tape.ops), sandbox.tracker.name))

        def call(*args: Any, **kwargs: Any) -> Any:
            with sandbox.tracker.tracking(switch), sandbox.guard(on_op):
                return step.target(*args, **kwargs)

        def take_loss() -> Any:
            with sandbox.tracker.tracking(), sandbox.guard():
                return step.loss_of(outputs.pop())  # so that it goes when it would in the step

        with collecting_runners() as self.runners:
            outputs = [self.call.record(sandbox, call, args, kwargs)]
            loss = (
                on_output(outputs[0]) if on_output else self.loss.record(sandbox, take_loss, (), {})
            )
        for taped in (self.call, self.loss):
            self.runners.discard(taped.runner)
            allocator.release(taped.runner)
            discovery.release(taped.runner.whole_step)
        self.call.planner = self.call.runner.foresee()
        self.loss.planner = self.loss.runner.foresee()
        if loss is None and not on_output:
            self.call.planner = None

    @property
    def planner(self) -> Planner | None:
        """None if there is no backward pass to plan."""
        return self.call.planner

    def may_differ_when_optimized(self, exact: bool) -> bool:
        """For one that was made without tiles, and so with its checkpoint regions as they are."""
        if self.planner and self.planner.analysis.checkpointed:
            return True
        ops = self.planner.analysis.ops if self.planner else ()
        losses = [op.layouts[0] for op in ops if op_info(op.func).name == "_log_softmax"]
        return bool(ops) and (not exact or any(each.nbytes >= LEAST_BYTES for each in losses))

    @property
    def least_budget(self) -> int:
        assert self.planner
        return self.planner.cautious.minimum_bytes

    def decide(self, settings: Settings) -> Decision:
        """What `optimize` would do under other limits."""
        assert self.planner
        return Planner(self.planner.analysis, settings, self.planner.dropped).decide([])

"""Learning all about a step without running it: one forward pass that keeps nothing."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from memfit import _torch
from memfit.device import allocator
from memfit.nested import differentiable_outputs, tensors_in
from memfit.profiling.purposes import Purpose, purposes
from memfit.profiling.sandbox import Sandbox
from memfit.profiling.watch import LOSS
from memfit.training.analysis.graph import Graph
from memfit.training.planning.planner import Decision, Planner
from memfit.training.runner import Runner, collecting_runners
from memfit.training.runtime.forward import current_hooks
from memfit.training.settings import Settings

DEFAULTS = Settings.checked(None, None, True, False, None)
_KEEP_ALL = replace(DEFAULTS, recompute=False, rules=())


@dataclass
class Part:
    """The call or its loss. They are taped apart, since a budget covers only the call."""

    runner: Runner
    planner: Planner | None = None
    purposes: dict[int, Purpose] = field(default_factory=dict)
    switches: list[tuple[int, str]] = field(default_factory=lambda: [(0, "")])
    """From which op on which module runs."""

    def record(
        self, box: Sandbox, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        first_node = _torch.next_sequence_number()
        output = self.runner.run(function, box.step.root, args, kwargs)
        nodes = range(first_node, _torch.next_sequence_number())
        parameters = {
            id(parameter): name
            for prefix, module in reversed(box.watch.locator.modules.items())
            for name, parameter in module.named_parameters(prefix, recurse=False)
        }
        self.purposes = purposes(Graph(differentiable_outputs(output), nodes), parameters)
        return output

    def module_of(self, op: int) -> str:
        return self.switches[bisect.bisect_right(self.switches, op, key=lambda s: s[0]) - 1][1]


class Study:
    def __init__(
        self,
        box: Sandbox,
        settings: Settings = DEFAULTS,
        on_op: Callable[..., object] = lambda *_: None,
        on_inputs: Callable[[Any], object] = lambda arguments: None,
        on_output: Callable[[Any], object] | None = None,
    ) -> None:
        """With `on_output`, the study ends there and takes no loss."""
        step = box.step
        self.call = Part(Runner(replace(settings, strict=False), quiet=True))
        self.loss = Part(Runner(_KEEP_ALL, quiet=True), switches=[(0, LOSS)])
        box.reset()
        args, kwargs = step.arguments()
        box.own([t for t in tensors_in((args, kwargs)) if t.grad_fn])
        on_inputs((args, kwargs))

        def switch() -> None:
            if hooks := current_hooks():
                self.call.switches.append((len(hooks.tape.ops), box.watch.name))

        def call(*args: Any, **kwargs: Any) -> Any:
            with box.watch.following(switch), box.guard(on_op):
                return step.target(*args, **kwargs)

        def take_loss() -> Any:
            with box.watch.following(), box.guard():
                return step.loss_of(outputs.pop())  # so that it goes when it would in the step

        with collecting_runners() as self.runners:
            outputs = [self.call.record(box, call, args, kwargs)]
            loss = on_output(outputs[0]) if on_output else self.loss.record(box, take_loss, (), {})
        for part in (self.call, self.loss):
            self.runners.discard(part.runner)
            allocator.release(part.runner)
        self.call.planner = self.call.runner.foresee()
        self.loss.planner = self.loss.runner.foresee()
        if loss is None and not on_output:
            self.call.planner = None

    @property
    def planner(self) -> Planner | None:
        """None if there is no backward pass to plan."""
        return self.call.planner

    @property
    def least_budget(self) -> int:
        assert self.planner
        return self.planner.cautious.minimum_bytes

    def decide(self, settings: Settings) -> Decision:
        """What `optimize` would do under other limits."""
        assert self.planner
        return Planner(self.planner.analysis, settings, self.planner.dropped).decide([])

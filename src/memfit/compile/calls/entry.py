"""How an optimized call begins when Dynamo is watching.

Dynamo is kept out of memfit's own frames, so that a call starts in plain Python and can give Dynamo
another backend for the model's code. If Dynamo meets the call while it traces other code, that
takes a graph break. Under `fullgraph=True` there can be none, and the whole graph becomes the call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from memfit import _torch
from memfit._torch import dynamo
from memfit.compile.calls.calls import DeferringBackend, current_call
from memfit.compile.calls.runner import CompilingRunner, by_name


@dynamo.skipped
def run_call(
    runner: CompilingRunner,
    function: Callable[..., Any],
    module: nn.Module | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if torch.compiler.is_compiling() and (not torch.is_grad_enabled() or stays_inline(runner.name)):
        return function(*args, **kwargs)
    return call_outside_the_graph(runner, function, module, args, kwargs)


@dynamo.breaks_the_graph
def call_outside_the_graph(
    runner: CompilingRunner,
    function: Callable[..., Any],
    module: nn.Module | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    callback = dynamo.set_callback(None)
    try:
        return runner.call(callback, function, module, args, kwargs)
    finally:
        dynamo.set_callback(callback)


@_torch.runs_while_compiling
def stays_inline(name: str) -> bool:
    """Whether the model's code goes into the graph that is being traced."""
    dynamo.check_dynamo()
    by_name[name].note_call()
    if (tracer := dynamo.tracer()) is None or current_call():
        return True
    if dynamo.may_break(tracer):
        return False
    if not dynamo.is_in_subgraph(tracer):
        dynamo.replace_backend(tracer, lambda backend: _WholeGraph.around(backend, name))
    return True


class _WholeGraph:
    """A backend that makes each run of its graph a call of one runner."""

    def __init__(self, backend: Any, name: str) -> None:
        self._backend, self._name = DeferringBackend(backend), name

    @staticmethod
    def around(backend: Any, name: str) -> _WholeGraph:
        return backend if isinstance(backend, _WholeGraph) else _WholeGraph(backend, name)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        graph, name = self._backend(module, inputs), self._name
        return lambda *arguments: by_name[name].call(None, graph, None, arguments, {})

"""One `with per_sample(...)` block, from its first op to its results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.weak import WeakIdKeyDictionary

from memfit import _torch
from memfit.ownership.calls import OpCall, tensors_in
from memfit.samples import inputs
from memfit.samples.backward import Backward, is_nonzero
from memfit.samples.collector import Collector
from memfit.samples.early import Early
from memfit.samples.errors import SampleError
from memfit.samples.external import ExternalTensors
from memfit.samples.forward import Forward
from memfit.samples.gradient_code import GradientCode
from memfit.samples.guesses import Guess
from memfit.samples.marks import Owners
from memfit.samples.model_state import ModelState
from memfit.samples.modules import Modules
from memfit.samples.options import SampleOptions
from memfit.samples.outsiders import Outsiders
from memfit.samples.parameter_edges import ParameterEdges
from memfit.samples.python_calls import PythonCalls
from memfit.samples.rescaling import Gradients
from memfit.samples.shares import Uniform

_ONE_PASS = (
    "A with block takes one batch and one backward pass. Add the losses up first, open a block for "
    "each batch, and checkpoint shared weights with use_reentrant=False."
)
_TARGET_COUNT = "num_items_in_batch"
"""Under this keyword, Hugging Face's models take the number of targets that divides their loss."""


class PerSampleMode(_torch.DispatchMode):
    def __init__(
        self,
        model: nn.Module,
        parameters: dict[str, nn.Parameter],
        options: SampleOptions,
        on_results: Callable[[dict[str, Any]], None],
    ) -> None:
        super().__init__()
        self._parameters, self._options = parameters, options
        self._modules = Modules(model, self)
        self._external = ExternalTensors(model)
        clips = options.clip is not None
        self._python = PythonCalls(self) if clips else None
        self._state = ModelState(model) if clips else None
        new_forward = functools.partial(Forward, modules=self._modules, python=self._python)
        self._early = Early(options.batch_dim, new_forward)
        self._leaves: dict[Any, str] = {}
        self._collector: Collector | None = None
        self._supposed: Any = WeakIdKeyDictionary()
        self._reached: dict[str, bool] = {}
        """Whether each had a gradient before."""
        self._withheld = set(parameters if options.clip is not None else ())
        """Autograd gets zeros for these, and their gradients are added at the end."""
        self._is_queued = False
        self._undo = ExitStack()
        self._outsiders = Outsiders(parameters.values(), self._is_batch, self._undo.push)
        self._on_results = on_results
        self._is_done = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """So a compiled model runs eagerly, and shows its ops."""
        return False

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with self._undo:
                self._modules.watch(self._undo)
                for name, parameter in self._parameters.items():
                    leaf = get_gradient_edge(parameter).node
                    self._leaves[leaf] = name
                    self._undo.push(leaf.register_prehook(functools.partial(self._reach, name)))
                with self, self._python or nullcontext():
                    yield
        finally:
            if self._state and not self._is_done:
                self._state.restore()
            for name, had_gradient in self._reached.items():
                if not had_gradient and not self._is_done:
                    self._parameters[name].grad = None
            vars(self).clear()  # hooks and marks refer back to it

    @_torch.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_done:
            return func(*args, **kwargs or {})
        call = OpCall(func, args, kwargs or {})
        if not self._state:
            return self._run(call)
        # An op that no function of torch's has called, as in a script, finds that mode still on.
        with _torch.without_torch_function():
            self._state.save_before(call)
            if torch.is_grad_enabled() or not _torch.in_forward_mode():
                self._guard_outsiders(call)
            output = self._run(call)
            if self._collector:
                self._state.follow(call, tensors_in(output), self._forward.state_of)
            return output

    def _guard_outsiders(self, call: OpCall) -> None:
        trainable = [x for x in call.tensors if x.requires_grad]
        held = [x for x in trainable if self._external.is_held(x)]
        for tensor in held + self._external.among(trainable):
            self._outsiders.guard(tensor)

    def _is_batch(self, tensor: Tensor) -> bool:
        found = inputs.as_batch(tensor, self._options.batch_dim)
        if not found or not self._collector or self._external.is_held(tensor):
            return False
        state = self._forward.state_of(tensor)
        was_supposed = tensor in self._supposed
        return bool(state) or (found.size == self._collector.batch.size and not was_supposed)

    def _run(self, call: OpCall) -> Any:
        if not self._collector:
            external = self._external.among(call.tensors) if self._python else []
            output = self._early.run(call, external)
            self._external.note_early(call, tensors_in(output))
            return output
        if is_backward := _torch.backward_pass_id() >= 0:
            self._queue()
        if is_backward and self._code.is_running and "backward" not in call.name:
            return self._forward.run(call, functools.partial(self._run_in_pass, call, True))
        return self._run_in_pass(call, is_backward)

    def _run_in_pass(self, call: OpCall, is_backward: bool) -> Any:
        # `.grad` gets no mark. The gradient keeps its own, since other nodes may get it too.
        if (
            is_backward
            and self._backward.follows(call)
            and _torch.running_node() not in self._leaves
        ):
            with _unobserved():
                return self._backward.run(call)
        # Recomputed checkpoints come this way too, and start by detaching their inputs.
        if not is_backward or torch.is_grad_enabled() or call.name == "detach":
            return self._run_forward(call, is_backward)
        return call.run()

    def _run_forward(self, call: OpCall, is_recomputed: bool) -> Any:
        is_in_loss = not is_recomputed and not self._modules.has_batch
        for tensor in () if is_recomputed else self._external.newly_read(call, is_in_loss):
            self._suppose(tensor)
            if self._python and not self._external.is_literal(tensor):
                self._suppose_prepared(tensor, is_in_loss)
        if torch.is_grad_enabled() or not _torch.in_forward_mode():
            self._note(call.tensors)
        output = self._forward.run(call, call.run)
        self._external.note(call, tensors_in(output), is_in_loss)
        return output

    def _suppose(self, given: inputs.Input, beside: Tensor | None = None) -> None:
        """That it holds samples, if it has their number. An input comes `beside` the first one."""
        assert self._collector
        size, dims = self._collector.batch.size, [self._options.batch_dim, 0]
        if beside is not None and isinstance(given, Tensor) and given.dim() and given.size(0) > 1:
            dims.append(1)  # time or layers come first
        for found in filter(None, (inputs.as_batch(given, dim) for dim in dims)):
            if found.size == size > 1 and (x := found.tensor).numel():
                is_like_input = beside is not None and (x.shape, x.dtype) == (
                    beside.shape,
                    beside.dtype,
                )
                guess = Guess(tuple(x.shape), is_like_input)
                self._supposed[x] = True
                return self._forward.suppose(x, found.numbers, guess)

    def _suppose_prepared(self, tensor: Tensor, is_in_loss: bool) -> None:
        """Under a clip, for labels or a mask that were flattened or counted before the block."""
        if self._forward.state_of(tensor):
            return
        self._forward.counts.note_foreign(tensor)
        numbers = inputs.as_flattened(tensor, self._shape) if is_in_loss and self._shape else None
        if numbers is not None:
            self._forward.suppose(tensor, numbers, Guess(tuple(tensor.shape)))

    def take_inputs(self, arguments: Any, is_model: bool) -> bool:
        has_graph = torch.is_grad_enabled()
        given, hidden = inputs.among(arguments)
        batches = (inputs.as_batch(each, self._options.batch_dim) for each in given)
        if not (first := next(filter(None, batches), None)) or not (has_graph or self._collector):
            return False
        if self._is_done or (self._collector and _torch.backward_pass_id() >= 0):
            return True
        is_sure = (is_model and has_graph) or not self._collector
        if not self._collector:
            self._start(first)
        assert self._collector
        known = self._collector.batch.size
        if is_sure and first.size != known and not self._forward.state_of(first.tensor):
            raise SampleError(f"The model got {known} samples, and then {first.size}. {_ONE_PASS}")
        if is_sure and first.size == known > 1 and first.tensor.numel():
            self._forward.own(first.tensor, first.numbers)
        for each in given + hidden:
            if not self._external.is_held(each):
                self._suppose(each, beside=first.tensor)
                if isinstance(each, Tensor) and not each.is_nested:
                    self._forward.escapes.note_input(each)
        if self._state:
            self._state.note_samples(first.tensor)
        return True

    def _start(self, first: inputs.Numbered) -> None:
        self._collector = Collector(self._parameters, self._options, first.size)
        if self._state:
            self._state.note_early(functools.partial(self._early.is_marked, first.size))
        self._forward = self._early.finish(first)
        self._backward = Backward(self._collector.batch, self._withhold)
        self._edges = ParameterEdges(self._leaves, self._backward, self._undo.push)
        self._code = GradientCode(self._forward, self._undo.push)
        has_rows = self._options.batch_dim == 0 and len(first.tensor) == first.size > 1
        self._shape = first.tensor.shape if has_rows else None

    def _forwards(self) -> list[Forward]:
        """Those that are told what Python does."""
        if self._is_done or not self._python or _torch.backward_pass_id() >= 0:
            return []
        return [self._forward] if self._collector else list(self._early.forwards.values())

    def enter_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        forwards = self._forwards()
        if forwards and self._collector and (given := kwargs.get(_TARGET_COUNT)) is not None:
            kwargs = kwargs | {_TARGET_COUNT: self._forward.as_target_count(given)}
        for forward in forwards:
            forward.escapes.enter(module, (args, kwargs))
        return kwargs

    def leave_module(self, output: Any) -> None:
        for forward in self._forwards():
            forward.escapes.leave(output)

    def read(self, tensor: Tensor, what: str, caller: FrameType) -> None:
        with _torch.without_dispatch_modes():
            for forward in self._forwards():
                forward.read(tensor, what, caller)

    def watch_hook(self, tensor: Tensor, hook: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
        if not self._collector or self._is_done:
            return hook
        with _torch.without_dispatch_modes():
            return self._code.watched_hook(tensor, hook)

    def note_mean(self, rows: Tensor, mean: Tensor) -> None:
        with _torch.without_dispatch_modes():
            for forward in self._forwards():
                if (state := forward.state_of(rows)) and isinstance(mark := state.mark(), Owners):
                    forward.counts.note_mean(rows, mark.numbers, mean)

    def note_roots(self, roots: list[Tensor]) -> None:
        """No op reads a tensor whose `backward` is given a gradient."""
        if self._collector and not self._is_done:
            with _torch.without_dispatch_modes():
                self._note(roots)

    def take_outputs(self, outputs: list[Tensor]) -> None:
        if not self._collector or self._is_done:
            return
        for output in outputs:
            if output.numel() > 1:
                self._forward.end_totals(output)
        with _torch.without_dispatch_modes():
            self._note(outputs)

    def _note(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.requires_grad:
                for each in _torch.base_of(tensor), tensor:
                    if each is not None and (state := self._forward.state_of(each)):
                        self._edges.note(each, state, self._forward.counts.take_correction(each))
                        if self._python:
                            self._code.watch_function(each)

    def _withhold(self, weight: Tensor) -> bool:
        """Not if someone may look at its gradient before the end."""
        name = next((name for name, each in self._parameters.items() if each is weight), None)
        if name is None or _torch.has_gradient_hooks(weight):
            return False
        is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
        if "grad" in self._options.wanted and self._options.subsample is None and not is_shared:
            self._withheld.add(name)
        return name in self._withheld

    def _reach(self, name: str, gradients: Gradients) -> Gradients | None:
        if (gradient := gradients[0]) is None:
            return None
        if name in self._reached or self._is_done:
            raise SampleError(f"{name} got a second gradient. {_ONE_PASS}")
        if not self._collector:
            raise SampleError(
                f"{name} got a gradient, but no batch was seen. Call the model inside the with "
                f"block, on a tensor with the samples along batch_dim={self._options.batch_dim}."
            )
        if torch.is_grad_enabled():
            raise SampleError("Per-sample gradients have no graph. Leave out create_graph=True.")
        self._queue()
        self._reached[name], batch = self._parameters[name].grad is not None, self._collector.batch
        with _unobserved():
            shares = self._backward.shares_of(gradient)
            if batch.size == 1:
                shares = Uniform(gradient.to_dense(), batch)
            if shares:
                self._collector.add(name, shares.settled())
            elif batch.size and is_nonzero(gradient):
                raise SampleError(
                    f"The gradient of {name} can't be traced to the samples. It comes from a "
                    "forward pass outside the with block, or through a kernel or NumPy code that "
                    "torch can't see into. Move the pass inside, use torch ops there, or freeze it."
                )
            return (torch.zeros_like(gradient),) if name in self._withheld else None

    def _queue(self) -> None:
        if not self._is_queued:
            self._check_roots()
            self._is_queued = True
            _torch.after_backward(self._finish)

    def _check_roots(self) -> None:
        """No op reads a tensor whose `backward` is given a gradient, so nothing has noted it."""
        for tensor, state in self._forward.mixed():
            if tensor.grad_fn is _torch.running_node() and not self._edges.knows(tensor):
                raise state.error()

    def _finish(self) -> None:
        self._is_queued = False
        if not self._reached or not self._collector:  # a pass for the inputs' gradients alone
            return
        with _unobserved():
            if self._state:
                self._state.check()
            results, gradients = self._collector.finish(self._withheld)
            self._add_to_gradients(gradients)
        self._is_done = True
        self._on_results(results)

    def _add_to_gradients(self, gradients: dict[str, Tensor]) -> None:
        """DDP has averaged the zeros that stood in for these."""
        for name, parameter in self._parameters.items():
            if name not in self._withheld or parameter.grad is None:
                continue
            gradient = gradients.pop(name, None)
            if (group := self._modules.group) is not None:
                gradient = (
                    torch.zeros_like(parameter) if gradient is None else gradient.contiguous()
                )
                torch.distributed.all_reduce(gradient, group=group)
                gradient /= group.size()
            if gradient is not None:
                parameter.grad = parameter.grad.to_dense().add_(gradient)


@contextmanager
def _unobserved() -> Iterator[None]:
    with _torch.without_dispatch_modes(), _torch.without_autocast(), torch.no_grad():
        yield

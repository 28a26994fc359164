"""The private names of Dynamo and AOTAutograd that memfit uses. Both are imported late.

Dynamo compiles a frame by calling the thread's *callback*, which holds the backend, and it keeps
the code of each backend apart. So a twin of the callback, with memfit's backend around the user's,
reaches all graphs of an optimized call and none of any other model.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import inspect
import operator
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, fx, nn

from memfit import _torch
from memfit._torch.dispatcher import without_modes
from memfit.errors import UnsupportedTorchError

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")
Callback = Any
Compiled = Callable[..., Any]

_DYNAMO_NAMES = (
    "_C._dynamo.eval_frame.set_eval_frame _C._dynamo.eval_frame.set_code_exec_strategy "
    "_C._dynamo.eval_frame._FrameExecStrategy _C._dynamo.eval_frame._FrameAction.SKIP "
    "_dynamo.eval_frame._callback_from_stance _dynamo.convert_frame.CatchErrorsWrapper"
)

set_callback: Callable[[Callback], Callback]
"""Returns the one before. None switches Dynamo off."""
try:
    set_callback = torch._C._dynamo.eval_frame.set_eval_frame
except AttributeError:  # an eager model has no callback, and `check_dynamo` refuses the others

    def set_callback(callback: Callback) -> Callback:
        return None


FREES_TANGENTS = hasattr(torch.autograd.Function, "boxed_grads_call")
"""Older torch holds the incoming gradients until a compiled backward pass returns."""


def is_loaded() -> bool:
    return "torch._dynamo.eval_frame" in sys.modules


@functools.cache
def missing_from_dynamo() -> str | None:
    """What memfit needs to reach the graphs of a call, and this torch lacks. Dynamo is loaded."""
    try:
        operator.attrgetter(*_DYNAMO_NAMES.split())(torch)
    except AttributeError as error:
        return str(error)
    return None


def check_dynamo() -> None:
    if missing := missing_from_dynamo():
        raise UnsupportedTorchError(
            f"lacks a part that memfit needs for a model under torch.compile ({missing})"
        )


def skipped(function: Function) -> Function:
    """Dynamo does not start a graph in it, but still does in what it calls."""
    _torch.skip_frames(function, with_callees=False)
    return function


def breaks_the_graph(function: Function) -> Function:
    """Dynamo does not trace into it either."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return skipped(function)


def is_compiled(target: object) -> bool:
    """Whether `torch.compile` has returned it."""
    return hasattr(target, "get_compiler_config") and hasattr(target, "_torchdynamo_orig_callable")


def inside_of(target: Any) -> Any:
    """What `torch.compile` was given, if it has returned this module."""
    return vars(target)["_modules"].get("_orig_mod") if isinstance(target, nn.Module) else None


def choose_entry_again(compiled: Any) -> None:
    """How Dynamo enters a module depends on its `forward`. Else it may skip one of torch's own."""
    code = getattr(vars(compiled).get("forward"), "__code__", None)
    if code and code.co_name == "compile_wrapper":  # no other library has put its own there
        compiled._initialize()


def call_with(callback: Callback, function: Compiled, /, *args: Any, **kwargs: Any) -> Any:
    from torch._dynamo import external_utils, trace_rules

    if inspect.isroutine(function) and not is_compiled(function) and trace_rules.check(function):
        function = external_utils.wrap_inline(function)  # no graph starts in torch's own code
    prior = set_callback(callback)
    try:
        return function(*args, **kwargs)
    finally:
        set_callback(prior)


# Callbacks


def _converter_of(callback: Callback) -> Any:
    """None for export, and for a callback that only runs what is compiled already."""
    from torch._dynamo.convert_frame import CatchErrorsWrapper

    while callback and not isinstance(callback, CatchErrorsWrapper):  # one that a stance has made
        callback = getattr(callback, "_torchdynamo_orig_backend", None)
    is_export = callback and getattr(callback._torchdynamo_orig_backend, "_export", False)
    return None if is_export else callback or None


def backend_of(callback: Callback) -> Any:
    """The user's own, which equals that of another `torch.compile` with the same options."""
    backend = _converter_of(callback)
    return backend and innermost(backend)


def innermost(backend: Any) -> Any:
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend


def is_known_to_partition(backend: Any) -> bool:
    from torch._dynamo.backends.common import AotAutograd

    name = getattr(backend, "compiler_name", "")
    is_custom = isinstance(getattr(backend, "compiler_fn", None), AotAutograd)
    return is_custom or name == "inductor" or name.startswith("aot_eager")


_twins: weakref.WeakKeyDictionary[Callback, Callback] = weakref.WeakKeyDictionary()


def twin_of(callback: Callback, wrap: Callable[[Any], Any]) -> Callback:
    """The same callback with `wrap(backend)` as its backend."""
    callback = _converter_of(callback)
    if callback not in _twins:
        converter = callback._torchdynamo_orig_backend
        clone = converter._clone_with_backend(wrap(converter._torchdynamo_orig_backend))
        _twins[callback] = type(callback)(clone, callback.hooks)
    return _twins[callback]


def in_stance(callback: Callback) -> Callback:
    """As `torch.compiler.set_stance` wants it."""
    return (_swapping.original or torch._dynamo.eval_frame._callback_from_stance)(callback)


class _Swapping:
    """Each compiled function passes its callback through one function of Dynamo as it starts."""

    def __init__(self) -> None:
        self.original: Any = None
        self._swaps: dict[int, Callable[[Callback], Callback]] = {}
        self._lock = threading.Lock()

    def start(self, swap: Callable[[Callback], Callback]) -> None:
        """For this thread."""
        frames: Any = sys.modules["torch._dynamo.eval_frame"]
        with self._lock:
            self._swaps[threading.get_ident()] = swap
            self.original = self.original or frames._callback_from_stance
            frames._callback_from_stance = self._swapped

    def stop(self) -> None:
        frames: Any = sys.modules["torch._dynamo.eval_frame"]
        with self._lock:
            self._swaps.pop(threading.get_ident(), None)
            if self.original and not self._swaps:
                frames._callback_from_stance = self.original

    @_torch.never_compiled
    def _swapped(self, callback: Callback) -> Callback:
        swap = self._swaps.get(threading.get_ident())
        return self.original(swap(callback) if swap and callback else callback)


_swapping = _Swapping()
start_swapping, stop_swapping = _swapping.start, _swapping.stop


def pack_hook() -> object:
    return (hooks := _torch._top_hooks(True)) and hooks[0]


# The graph that is being traced


def tracer() -> Any:
    """Dynamo's, unless it works for export or is not what traces."""
    found = is_loaded() and getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    return found if found and not found.export and not torch.compiler.is_exporting() else None


def may_break(tracer: Any) -> bool:
    is_forbidden = tracer.one_graph or torch._dynamo.utils._get_error_on_graph_break()
    return not is_forbidden and not is_in_subgraph(tracer)


def is_in_subgraph(tracer: Any) -> bool:
    """As in `checkpoint` or `cond`."""
    return tracer.output.current_tracer.parent is not None


def replace_backend(tracer: Any, wrap: Callable[[Any], Any]) -> None:
    """For this one graph, which DDP then leaves in one piece."""
    backend = tracer.output.compiler_fn
    splitter = getattr(backend, "__self__", None)
    tracer.output.compiler_fn = wrap(getattr(splitter, "backend_compile_fn", backend))


# Compiling after Dynamo is done


class Partition(NamedTuple):
    """What the backend's own partitioner has made of a joint graph."""

    forward: fx.GraphModule
    backward: fx.GraphModule
    results: list[Any]
    """The descriptor of each output of `forward` that comes before the saved ones."""
    is_for_inductor: bool


class Rewrite(NamedTuple):
    forward: fx.GraphModule
    backward: fx.GraphModule
    around: Callable[[Compiled], Compiled] = lambda compiler: compiler
    """Wraps the compiler of each."""


class Abort(BaseException):
    """Leaves a compilation. The compilers would wrap or swallow an `Exception`."""


class Deferred:
    """A graph from Dynamo, with all that its backend needs to be called later, or again."""

    def __init__(
        self, backend: Any, module: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]
    ) -> None:
        context = torch._guards.TracingContext.get()
        self._backend, self._module, self._options = backend, module, options
        self.fake_mode: Any = context.fake_mode
        self.inputs = [_as_fake(each, context) for each in inputs]
        self._compile_id = torch._guards.CompileContext.current_compile_id()
        self._specialized = set(_floats().force_specializations)
        """The floats that Dynamo has made constants, which it forgets once it is done."""
        self._configs = {config: _values_of(config) for config in _configs()}

    def compile(self, rewrite: Callable[[Callable[[], Partition]], Rewrite]) -> Compiled | None:
        """`rewrite` is handed the backend's partitioner. A backend without one never calls it.

        None means that no code can be trusted, since Dynamo would have had to guard it.
        """
        from torch._dynamo import convert_frame, exc, utils
        from torch._functorch import config

        aot_autograd: Any = importlib.import_module("torch._functorch.aot_autograd")
        original = aot_autograd.aot_stage2_compile

        def second_stage(state: Any, capture: Any, partition: Any, *compilers: Any) -> Any:
            aot_autograd.aot_stage2_compile = original  # passes trace their patterns with it
            if state.needs_autograd:
                partition, compilers = _rewriting(partition, compilers, rewrite)
            return original(state, capture, partition, *compilers)

        context, shapes = torch._guards.TracingContext(self.fake_mode), self.fake_mode.shape_env
        with contextlib.ExitStack() as stack:
            enter = stack.enter_context
            enter(convert_frame.compile_lock)
            enter(without_modes())
            enter(utils.preserve_rng_state())
            enter(torch._guards.tracing(context))
            enter(torch._guards.compile_context(torch._guards.CompileContext(self._compile_id)))
            enter(utils.get_metrics_context())
            for module, values in self._configs.items():
                now = _values_of(module)
                enter(module.patch({k: v for k, v in values.items() if _differs(v, now[k])}))
            # That cache would skip the partitioner. Inductor's own goes by the graphs that it gets.
            enter(config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False))
            enter(config.patch(force_non_lazy_backward_lowering=True))
            counts = utils.counters["aot_autograd"]  # from which DDP concludes that there is code
            stack.callback(counts.__setitem__, "total", counts["total"])
            stack.callback(setattr, shapes, "frozen", shapes.frozen)
            stack.callback(setattr, aot_autograd, "aot_stage2_compile", original)
            shapes.frozen, aot_autograd.aot_stage2_compile = False, second_stage
            known = _floats().force_specializations
            stack.callback(known.difference_update, self._specialized - known)
            known.update(self._specialized)
            try:
                code: Compiled = self._backend(self._module, list(self.inputs), **self._options)
            except exc.exceptions_allowed_to_be_fallback:
                return None
        return None if context.guards_context.aotautograd_guards else code


def _rewriting(
    partition: Any, compilers: Sequence[Any], rewrite: Callable[[Callable[[], Partition]], Rewrite]
) -> tuple[Any, tuple[Any, ...]]:
    made: list[Rewrite] = []

    def partitioner(joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        descriptors = joint.graph.output_node().meta.get("desc")

        def default() -> Partition:
            inductor = sys.modules.get("torch._inductor.compile_fx")
            results = list(descriptors[: options["num_fwd_outputs"]])  # type: ignore[index]
            is_for_inductor = inductor is not None and partition is inductor.partition_fn
            forward, backward = partition(joint, inputs, **options)
            return Partition(forward, backward, results, is_for_inductor)

        if descriptors is None:  # the body of a higher-order op
            return partition(joint, inputs, **options)
        made.append(rewrite(default))
        return made[0].forward, made[0].backward

    def wrapped(compiler: Compiled) -> Compiled:
        return lambda module, inputs: made[0].around(compiler)(module, inputs)

    forward, backward, *others = compilers
    return partitioner, (wrapped(forward), wrapped(backward or forward), *others)


def without_donating(compiler: Compiled) -> Compiled:
    """For a backend that overwrites no saved tensor. torch would refuse `retain_graph=True`."""

    def compile_graph(module: fx.GraphModule, inputs: Any) -> Any:
        metadata: Any = torch._guards.TracingContext.get().fw_metadata
        if metadata and metadata.bw_donated_idxs:
            metadata.bw_donated_idxs.clear()
        return compiler(module, inputs)

    return compile_graph


def _as_fake(example: Any, context: Any) -> Any:
    if not isinstance(example, Tensor) or torch._subclasses.fake_tensor.is_fake(example):
        return example
    if (symbolic := context.tensor_to_context.get(example)) is None:
        return context.fake_mode.from_tensor(example, static_shapes=True)
    source = symbolic.tensor_source
    return context.fake_mode.from_tensor(
        example, static_shapes=False, symbolic_context=symbolic, source=source, trace=False
    )


def _floats() -> Any:
    return torch._dynamo.symbolic_convert.TensorifyState


def _configs() -> list[Any]:
    import torch._functorch.config
    import torch._inductor.config

    return [torch._functorch.config, torch._inductor.config]


def _values_of(config: Any) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):  # some are deprecated
        return {name: getattr(config, name) for name in config._config}


def _differs(one: object, other: object) -> bool:
    return one is not other and one != other


@contextlib.contextmanager
def outside_fake_mode() -> Iterator[None]:
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        yield


# What AOTAutograd's graphs say


def position_in(descriptor: Any) -> int | None:
    """Which of the inputs or outputs of Dynamo's graph this is, or is a part or the tangent of."""
    while descriptor is not None:
        if type(descriptor).__name__ in ("PlainAOTInput", "PlainAOTOutput"):
            return int(descriptor.idx)
        links = (getattr(descriptor, name, None) for name in ("output", "base", "base_of"))
        descriptor = next(filter(None, links), None)
    return None


def is_output(descriptor: Any) -> bool:
    """Whether it is an output of Dynamo's graph, or the base of one."""
    return type(descriptor).__name__ in ("PlainAOTOutput", "IntermediateBaseAOTOutput")


def mutated_position(descriptor: Any) -> int | None:
    """The input into which this output is copied once the forward graph has run."""
    return position_in(getattr(descriptor, "mutated_input", None))


def symbol_bindings(graph: fx.Graph) -> list[fx.Node]:
    from torch.fx.experimental.symbolic_shapes import find_symbol_binding_fx_nodes

    return list(find_symbol_binding_fx_nodes(graph).values())


def symbol_of_scalar(example: object) -> Any:
    """What stands for the number in a fake tensor with no dimensions, if anything does."""
    number = getattr(example, "item_memo", None)
    return number.node.expr if isinstance(number, torch.SymInt) else None


def is_operator(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def can_replay_draws(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda", "xpu")


def rng_operators() -> tuple[Any, Any]:
    """One runs an op and returns the generator's state before it, the other runs it from that."""
    from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state

    return run_and_save_rng_state, run_with_rng_state


def without_checkpoints(module: fx.GraphModule) -> fx.GraphModule:
    """A copy to run uncompiled, in which each `checkpoint` region is a plain call.

    Dynamo's op for a region is only meant to be traced. Backward would run it again with other
    random numbers, and update its running statistics twice.
    """
    from torch._higher_order_ops.wrap import tag_activation_checkpoint, wrap_activation_checkpoint

    def regions_in(graph: fx.Graph) -> list[fx.Node]:
        targets = tag_activation_checkpoint, wrap_activation_checkpoint
        return [node for node in graph.nodes if any(node.target is each for each in targets)]

    if not any(regions_in(m.graph) for m in module.modules() if isinstance(m, fx.GraphModule)):
        return module
    graph = copy.deepcopy(module.graph)
    for node in regions_in(graph):
        node.target, node.kwargs = operator.call, {}
    twin = fx.GraphModule(module, graph)
    for name, child in twin.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(twin, name, without_checkpoints(child))
    return twin


def is_only_reference(arguments: list[Any], position: int) -> bool:
    """Whether nothing but this list can see the tensor's memory."""
    if sys.getrefcount(arguments[position]) > 2 or arguments[position]._use_count() > 1:
        return False
    return _torch.tensor_count(arguments[position].untyped_storage()) == 1

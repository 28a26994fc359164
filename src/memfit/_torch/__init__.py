"""The private names of torch that memfit uses, so that a new release has one place to break."""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import MethodType
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, UntypedStorage

from memfit.errors import UnsupportedTorchError

Function = TypeVar("Function", bound=Callable[..., Any])
_C: Any = torch._C

_USED_LATER = (
    "_C._are_functorch_transforms_active _C._autograd._disable_profiler_legacy "
    "_C._autograd._enable_profiler_legacy _C._autograd._saved_tensors_hooks_is_enabled "
    "_C._autograd._pop_saved_tensors_default_hooks _C._dispatch_keys _C._get_dispatch_mode "
    "_C._functions.MulBackward0._raw_saved_self _C._autograd.SavedTensor.data "
    "_C._get_dispatch_stack_at _C._len_torch_dispatch_stack _C._pop_torch_dispatch_stack "
    "_C._push_on_torch_dispatch_stack _C._get_tracing_state _C._get_fp32_precision_getter "
    "_C._set_fp32_precision_setter _C._get_mkldnn_enabled _C._get_cudnn_enabled "
    "_C._profiler._ExperimentalConfig _assert_async _neg_view _ops.HigherOrderOperator "
    "Tensor._is_zerotensor Tensor._make_subclass UntypedStorage._cdata "
    "fx._symbolic_trace.is_fx_symbolic_tracing nn.Module._wrapped_call_impl "
    "_C._autograd._profiler_enabled _C._profiler._EventType Tensor._post_accumulate_grad_hooks "
    "_C._select_conv_backend _subclasses.FakeTensorMode _C._set_mkldnn_enabled "
    "_C._autograd._saved_tensors_hooks_disable "
    "_C._autograd._push_saved_tensors_default_hooks _C._ExcludeDispatchKeyGuard "
    "_C._accelerator_getDeviceStats _C._accelerator_isAllocatorInitialized "
    "_C._set_cudnn_enabled nn.parallel.DistributedDataParallel._active_ddp_module"
)

try:
    from torch.optim.optimizer import _default_to_fused_or_foreach
    from torch.utils import _pytree
    from torch.utils._python_dispatch import TorchDispatchMode

    operator.attrgetter(*_USED_LATER.split())(torch)  # to fail now, and not in mid-step

    in_forward_mode: Callable[[], bool] = _C._is_fwd_grad_enabled
    """False inside a custom `Function` and in inference mode."""
    next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
    backward_pass_id: Callable[[], int] = _C._current_graph_task_id
    graph_is_retained: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
    running_node: Callable[[], Any] = _C._current_autograd_node
    without_dispatch_modes = _C._DisableTorchDispatch
    without_torch_function = _C.DisableTorchFunction
    without_autocast = _C._DisableAutocast
    current_stream: Callable[[int], torch.Stream] = _C._accelerator_getStream
    autocast_is_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
    set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled
    profiler_range = _C._profiler._RecordFunctionFast
    """Names a range in a profiler's trace. It is no op, and costs next to nothing."""
    flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
    read_scalar = torch.ops.aten._local_scalar_dense.default
    safe_softmax = torch.ops.aten._safe_softmax.default
    is_copy_on_write: Callable[[Tensor], bool] = _C._is_cow_tensor
    lazy_clone = torch._lazy_clone
    # The CPU's kernel serves any device. Going straight to it gets past every mode.
    _lazy_clone = functools.partial(
        torch.ops.aten._lazy_clone.default._handle.redispatch_boxed,
        _C.DispatchKeySet(_C.DispatchKey.CPU),
    )
    address_to_read: Callable[[Tensor], int] = _C._data_address
    """That of its storage. Unlike `data_ptr`, this leaves it copy-on-write."""
    TransposeNode = _C._functions.TBackward0
    read_version, read_base = operator.attrgetter("_version"), operator.attrgetter("_base")
    _use_count = _C._storage_Use_Count
    _top_hooks = _C._autograd._top_saved_tensors_default_hooks
    _exclude_key = _C._SetExcludeDispatchKeyGuard
    _VIEW_KEY, _PYTHON_KEY = _C.DispatchKey.ADInplaceOrView, _C.DispatchKey.Python
    _TRANSFORM_KEYS = functools.reduce(
        operator.or_,
        (
            _C.DispatchKeySet(_C._dispatch_key_parse(f"{name}Mode"))
            for name in [
                "Vmap",
                "FuncTorchVmap",
                "FuncTorchDynamicLayerFront",
                "FuncTorchDynamicLayerBack",
            ]
        ),
    )
    _TRACING_MODES = tuple(_C._TorchDispatchModeKey.__members__.values())
except (AttributeError, ImportError) as error:
    raise UnsupportedTorchError(f"lacks a part that memfit needs ({error})") from error


def skip_frames(function: Callable[..., Any], with_callees: bool) -> None:
    """Keep `torch.compile` out of a function, without the cost of importing the compiler.

    Where torch has no such switch this does nothing, since an eager model has no need of it.
    `dynamo.check_dynamo` then refuses the models that are compiled.
    """
    with suppress(AttributeError):
        frames = _C._dynamo.eval_frame
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if with_callees else default)
        frames.set_code_exec_strategy(function.__code__, strategy)


def never_compiled(function: Function) -> Function:
    skip_frames(function, with_callees=True)
    return function


def runs_while_compiling(function: Function) -> Function:
    """Have `torch.compile` call a function as it traces, and leave it out of the graph."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class DispatchMode(TorchDispatchMode):
    """A mode that leaves compiled regions compiled. Mark its handler `never_compiled`."""

    supports_higher_order_operators = True

    # torch's own two methods also set process-wide flags, which threads can leave set for good.

    def __enter__(self) -> Self:
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: object) -> None:
        """Does nothing the second time."""
        if self.is_innermost():
            _C._pop_torch_dispatch_stack(None)

    def enter_as_outermost(self) -> None:
        """Beneath the modes that are on, which will end before it does."""
        inner = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
        for mode in (self, *reversed(inner)):
            _C._push_on_torch_dispatch_stack(mode)

    def is_innermost(self) -> bool:
        depth = _C._len_torch_dispatch_stack()
        return bool(depth) and _C._get_dispatch_stack_at(depth - 1) is self

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


# Tensors and storages


address_of: Callable[[UntypedStorage], int] = id
"""Tells living storages apart, also the empty ones: each keeps one Python object for life."""


def tensor_count(storage: UntypedStorage) -> int:
    return _use_count(storage._cdata) - 1  # type: ignore[no-any-return]


def has_tensors(storage: UntypedStorage) -> bool:
    """Whether anything but this Python object refers to the storage."""
    return bool(_use_count(storage._cdata) > 1)


def set_copy_on_write(tensor: Tensor) -> bool:
    """The flag outlasts the clone, and with no clone left a write copies nothing."""
    try:
        _lazy_clone(tensor)
    except RuntimeError:  # the memory is NumPy's, a file's or shared between processes
        return False
    return True


def make_copy_on_write(tensor: Tensor) -> bool:
    if not set_copy_on_write(tensor):
        return False
    storage = tensor.untyped_storage()
    vars(storage)["resize_"] = MethodType(resize_writable, weakref.ref(storage))
    return True


def resize_writable(reference: weakref.ref[Any], size: int) -> Any:
    """torch 2.14 can never again write to a storage that it resized while copy-on-write."""
    if (storage := reference()) is None:
        return torch.UntypedStorage(size)
    storage.data_ptr()
    return type(storage).resize_(storage, size)


def empty_tensor_on(storage: UntypedStorage, dtype: torch.dtype = torch.uint8) -> Tensor:
    with without_dispatch_modes(), without_torch_function():
        tensor = torch.empty(0, dtype=dtype, device=storage.device)
        set_storage(tensor, storage, 0, [0], [1])
    return tensor


def set_storage(
    tensor: Tensor, storage: UntypedStorage, offset: int, size: Sequence[int], stride: Sequence[int]
) -> None:
    """By the CPU's `set_`, which only moves metadata. Another backend's may ask for a pointer."""
    set_ = torch.ops.aten.set_.source_Storage_storage_offset
    set_.redispatch(_C.DispatchKeySet(_C.DispatchKey.CPU), tensor, storage, offset, size, stride)


def _restrided_by_ops(
    tensor: Tensor, size: Sequence[int], stride: Sequence[int], offset: int = 0
) -> Tensor:
    alias = empty_tensor_on(tensor.untyped_storage(), tensor.dtype)
    with without_dispatch_modes(), without_torch_function():
        return alias.as_strided_(size, stride, tensor.storage_offset() + offset)


restrided: Callable[..., Tensor]
"""`as_strided` with no dispatch and no autograd. Its offset is added to the tensor's own."""
try:
    restrided = _C._dynamo.guards._reinterpret_tensor
except AttributeError:  # the quick one is Dynamo's, on which an eager model must not depend
    restrided = _restrided_by_ops


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a storage, sizes and strides say all there is to say about a tensor."""
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        return False
    if tensor.is_quantized or tensor._is_zerotensor():
        return False
    return type(tensor) is Tensor or not _C._dispatch_keys(tensor).has(_PYTHON_KEY)


def version_of(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # it was made in inference mode
        return 0


def owner_of(tensor: Tensor) -> Tensor:
    """Its base, or itself if it is no view."""
    return tensor if (base := tensor._base) is None else base


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def parts_of_sparse(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Without coalescing it."""
    return tensor._indices(), tensor._values()


def negated_view(tensor: Tensor) -> Tensor:
    return torch._neg_view(tensor)


detached: Callable[[Tensor], Tensor] = functools.partial(Tensor._make_subclass, Tensor)
"""`detach` for an ordinary tensor, unseen by modes."""


def version_counter_of(tensor: Tensor) -> Tensor:
    """An empty tensor that shares this one's version counter and holds none of its memory."""
    with without_torch_function():
        empty = detached(tensor)
        empty.data = _nothing(tensor.device)
    return empty


def sharing_versions() -> Any:
    """A dispatch mode's handler runs without the kernels that make views share a counter."""
    return _exclude_key(_VIEW_KEY, False)


@functools.cache
def _nothing(device: torch.device) -> Tensor:
    with without_dispatch_modes(), torch.inference_mode(False):
        return torch.empty(0, device=device)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fails loudly, and does not wait for the device. CUDA refuses a message of 255 bytes."""
    torch._assert_async(condition, message.encode()[:250].decode(errors="ignore"))


def kernel_of(op: Any) -> Callable[..., Any]:
    """What calling an op calls."""
    kernel: Callable[..., Any] = op._op
    return kernel


def is_aten(function: Any) -> bool:
    return isinstance(function, torch._ops.OpOverload) and function.namespace == "aten"


def is_composite(op: Any) -> bool:
    """Whether an op is written in terms of other ops."""
    return bool(op.has_kernel_for_dispatch_key(_C.DispatchKey.CompositeImplicitAutograd))


def convolves_with_mkldnn(
    image: Sequence[int], kernel: Any, named: dict[str, Any], op: str
) -> bool:
    """For a convolution on the CPU, from an image's shape, a kernel's layout and its arguments."""
    x, weight = (torch.empty((), dtype=kernel.dtype).expand(s) for s in (image, kernel.size))
    padding = [1] if isinstance(named["padding"], str) else named["padding"]
    steps = named["stride"], padding, named["dilation"], "transpose" in op, [0], named["groups"]
    try:
        # oneDNN's transposed convolution is the one backend that has no name in Python.
        backend: str = _C._select_conv_backend(x, weight, None, *steps).name
        return backend.startswith(("Mkldnn", "?"))
    except RuntimeError:
        return True


def schema_of(op: Any) -> Any:
    """None for an op that takes functions, such as `cond`."""
    return None if isinstance(op, torch._ops.HigherOrderOperator) else op._schema


# Autograd's graph


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def free_iteratively(node: Any) -> None:
    """Keep a deep graph from overflowing the C stack when it is freed.

    torch 2.14 frees a node by recursion once Python has looked at it. Python itself frees nested
    containers in a loop. So a node that also holds its successors in a tuple breaks the recursion,
    and it is enough that every long path has some such nodes.
    """
    node.metadata["memfit.successors"] = node.next_functions


def gradient_expected(node: Any, position: int) -> tuple[tuple[int, ...], torch.dtype] | None:
    """The shape and dtype that the engine gives one of a node's incoming gradients."""
    metadata = node._input_metadata[position]
    return None if metadata.is_nested_tensor else (tuple(metadata.shape), metadata.dtype)


def gradient_count(node: Any) -> int:
    return len(node._input_metadata)


def wrapped_node(node: Any) -> Any:
    """For an in-place op on a view, the op's own node, where torch shows it."""
    return getattr(node, "_wrapped_node", None)


def is_generated(node: Any) -> bool:
    """Whether a node is one of torch's stateless derivative formulas."""
    name = type(node).__name__
    built_in = getattr(_C._functions, name, None) is type(node)
    return built_in and (name.removesuffix("_copy")[-1].isdigit() or name == "CopyBackwards")


def is_custom(node: Any) -> bool:
    """Whether a node is a `Function`'s, in Python or in C++."""
    return getattr(_C._functions, type(node).__name__, None) is not type(node)


def function_of(node: Any) -> Any:
    """The class of a node's `Function`, or None if that is not written in Python."""
    return getattr(node, "_forward_cls", None)


@functools.lru_cache(maxsize=4096)
def _saved_names(kind: type) -> tuple[tuple[str, ...], tuple[str, ...]]:
    names = dir(kind)
    slots = [name.removeprefix("_raw_saved_") for name in names if name.startswith("_raw_saved_")]
    saved = [name.removeprefix("_saved_") for name in names if name.startswith("_saved_")]
    return tuple(slots), tuple(name for name in saved if name not in slots)


def slot_names(node: Any) -> tuple[str, ...]:
    kind: type = type(node)
    return _saved_names(kind)[0]


def slots_of(name: str) -> tuple[str, ...] | None:
    """The tensors that the built-in node of this name saves, if there is such a node."""
    kind = getattr(_C._functions, name, None)
    return _saved_names(kind)[0] if isinstance(kind, type) else None


@functools.cache
def slots_by_op() -> dict[str, tuple[str, ...]]:
    """`slots_of` the usual node of each op, by the op's name without its underscores."""
    names = [name for name in dir(_C._functions) if name.endswith("Backward0")]
    return {name.removesuffix("Backward0").lower(): slots_of(name) or () for name in names}


def checkpoint_of(node: Any) -> Any:
    """What all nodes of one region share, if `checkpoint` has saved for this one. Else None."""
    for slot in slot_names(node):
        with suppress(RuntimeError):  # a backward pass has freed it
            raw = getattr(node, f"_raw_saved_{slot}")
            for each in raw if isinstance(raw, tuple | list) else [raw]:
                if each and is_checkpoints(each.unpack_hook):
                    return each.unpack_hook
    return None


def is_checkpoints(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "torch.utils.checkpoint"


def packed_in(node: Any, slot: str) -> list[Any]:
    """What one slot of a node holds: a pack hook's results, or tensors where no hook ran."""
    try:
        raw = getattr(node, f"_raw_saved_{slot}")
        packed = [each.data for each in (raw if isinstance(raw, tuple | list) else [raw]) if each]
    except RuntimeError:  # a backward pass has freed it
        return []
    return [each for each in packed if each is not None]


def all_packed(node: Any) -> list[Any]:
    return [each for slot in slot_names(node) for each in packed_in(node, slot)]


def setting_of(node: Any, name: str) -> Any:
    return getattr(node, f"_saved_{name}")


def setting_names(node: Any) -> tuple[str, ...]:
    """Of what a node has saved apart from tensors."""
    kind: type = type(node)
    return _saved_names(kind)[1]


def all_settings(node: Any) -> list[Any]:
    return [setting_of(node, name) for name in setting_names(node)]


def in_backward() -> bool:
    return backward_pass_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Runs it when this backward pass ends, after those that are queued until then, as DDP's is."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def run_empty_backward(device: torch.device) -> None:
    """`Tensor.backward` would give the device's thread a Python context to free afterwards."""
    nothing = torch.empty(0, device=device, requires_grad=True)
    torch.autograd.Variable._execution_engine.run_backward(
        (nothing,),
        (nothing.detach(),),
        keep_graph=False,
        create_graph=False,
        allow_unreachable=True,
        accumulate_grad=True,
    )


def synchronizing_group(module: torch.nn.Module) -> Any:
    """That of the `DistributedDataParallel` which this is or runs in, unless in `no_sync`."""
    kind = torch.nn.parallel.DistributedDataParallel
    wrapper = module if isinstance(module, kind) else kind._active_ddp_module
    return wrapper.process_group if wrapper and wrapper.require_backward_grad_sync else None


def allocator_stats(device: torch.device) -> dict[str, Any]:
    """`torch.accelerator.memory_stats` before it is flattened, which takes most of its time."""
    if not _C._accelerator_isAllocatorInitialized():
        return {}
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    return _C._accelerator_getDeviceStats(index)  # type: ignore[no-any-return]


# The state of this thread


def dispatch_mode_is_set() -> bool:
    return bool(_C._len_torch_dispatch_stack())


def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    return _top_hooks(True)  # type: ignore[no-any-return]


def saved_tensor_hooks_are_set() -> bool:
    return _top_hooks(True) is not None


def outside_transforms() -> Any:
    """For work on plain tensors within `vmap`, which would refuse or batch a random op."""
    return _C._ExcludeDispatchKeyGuard(_TRANSFORM_KEYS)


def is_transforming() -> bool:
    """Whether `torch.func`, export or a tracer is at work, or saved-tensor hooks are forbidden."""
    return bool(
        _C._are_functorch_transforms_active()
        or _C._get_tracing_state()
        or not _C._autograd._saved_tensors_hooks_is_enabled()
        or any(_C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    )


@contextmanager
def without_cached_casts() -> Iterator[None]:
    """Autocast would keep a copy of every weight."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


@contextmanager
def without_fused_rnns() -> Iterator[None]:
    """An RNN then runs as products and pointwise ops."""
    before = _C._get_mkldnn_enabled(), _C._get_cudnn_enabled()
    try:
        _C._set_mkldnn_enabled(False), _C._set_cudnn_enabled(False)
        yield
    finally:
        _C._set_mkldnn_enabled(before[0]), _C._set_cudnn_enabled(before[1])


@functools.cache
def prepare_fake_mode() -> None:
    """Where there is no GPU, the first fake mode sets up a stand-in for CUDA's device guard.

    Older torch frees that with the thread that made it, and then crashes, so this one never ends.
    """
    if torch.__version__ >= "2.14" or torch.cuda.is_available():
        return
    ready = threading.Event()

    def own_the_guard() -> None:
        try:
            with fake_mode():
                pass
        finally:
            ready.set()
        threading.Event().wait()

    threading.Thread(target=own_the_guard, name="memfit", daemon=True).start()
    ready.wait()


def fake_mode() -> Any:
    return torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)


def size_conditions(fake: Any, symbols: Iterable[Any]) -> list[Any]:
    """What export has assumed of these symbols, in the graph that has this fake tensor."""
    import sympy

    sizes, known = fake.fake_mode.shape_env, set(symbols)
    ranges = [(symbol, sizes.var_to_range[symbol]) for symbol in known]
    checks = [check for each in sizes.deferred_runtime_asserts.values() for check in each]
    found = [sizes.replace(each.expr) for each in (*sizes.guards, *checks)]
    found += [sympy.Ge(symbol, bounds.lower) for symbol, bounds in ranges]
    found += [sympy.Le(symbol, bounds.upper) for symbol, bounds in ranges if bounds.upper < 2**62]
    return [each for each in found if each.free_symbols & known and each.free_symbols <= known]


def is_derived(module: torch.nn.Module, attribute: str) -> bool:
    """Whether torch itself makes this attribute anew from the weights, before it is read."""
    if isinstance(module, torch.nn.RNNBase) and attribute.startswith("_flat_weight"):
        return True
    hooks = module._forward_pre_hooks.values()
    return any(
        attribute in (getattr(hook, "name", None), getattr(hook, "_tensor_name", None))
        for hook in hooks  # of weight_norm, spectral_norm and prune
    )


MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
"""The code of the frame that each call of a module has, with the module as `self`."""


COMPILED_CODE = "torch._inductor.output_code"
"""The module that calls the code which Inductor has generated."""
PROFILER_MARK = "profiler::_record_function_enter_new"
FSDP_CODE = "torch.distributed.fsdp._fully_shard"
FSDP_OPENS, FSDP_CLOSES = "FSDP::pre_forward", "FSDP::post_forward"
"""How the profiler marks around a unit's forward pass begin."""
FSDP_REDUCES = "RegisterPostBackwardFunctionBackward"
"""The node at which a unit's gradients give way to their shards."""


BatchNorm = torch.nn.modules.batchnorm._BatchNorm


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def weights_of(module: torch.nn.Module) -> list[Tensor]:
    return [weight for weight in module._parameters.values() if weight is not None]


def own_tensors(module: torch.nn.Module) -> tuple[Tensor | None, ...]:
    return *module._parameters.values(), *module._buffers.values()


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    return list(module._forward_hooks.values())


def replicate(module: torch.nn.Module) -> torch.nn.Module:
    """The copy that `nn.DataParallel` would make if the module were not optimized."""
    replica: torch.nn.Module = type(module)._replicate_for_data_parallel(module)
    return replica


REPLICATE = "_replicate_for_data_parallel"


def registries_of(module: torch.nn.Module) -> list[Any]:
    """The containers that setting an attribute of a module writes to."""
    own = module._parameters, module._buffers, module._modules, module._non_persistent_buffers_set
    return [vars(module), *(each for each in own if isinstance(each, dict | set))]


def buffers_of(module: torch.nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def accumulation_hooks(leaf: Tensor) -> dict[Any, Any]:
    return leaf._post_accumulate_grad_hooks or {}


def with_accumulation_hooks(leaves: Iterable[Tensor]) -> list[Tensor]:
    return [leaf for leaf in leaves if leaf._post_accumulate_grad_hooks]


def has_gradient_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or accumulation_hooks(leaf))


def map_tensors(function: Callable[[Tensor], Any], nested: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, nested)


def steps_all_at_once(parameters: list[Tensor]) -> bool:
    """Whether torch's optimizers use their `foreach` kernels on these, unless told otherwise."""
    return _default_to_fused_or_foreach(parameters, False)[1]

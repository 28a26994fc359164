"""torch's switches that choose a kernel or change its bits. Most have only private names."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.backends.opt_einsum

from memfit.errors import UnsupportedTorchError

_C: Any = torch._C


class Switch(NamedTuple):
    get: Callable[[], Any]
    """Its result is hashable, and None if the value can't be told."""
    put: Callable[[Any], object]
    get_own: Callable[[], Any] | None = None
    """What to put back afterwards, if `get` may show a value that is only inherited."""
    on_host: bool = True
    """Whether any kernel for the CPU reads it."""


def _flag(name: str, setter: str = "", since: str = "2.11") -> list[Switch]:
    """Empty if this torch is older than the flag.

    A flag that has only been renamed still chooses kernels, and a replay that ignored it would give
    other bits. So one that should be there and is not is an error.
    """
    get, put = getattr(_C, f"_get_{name}", None), getattr(_C, f"_set_{setter or name}", None)
    if get and put:
        return [Switch(get, put)]
    if torch.__version__ < since:
        return []
    raise UnsupportedTorchError(f"lacks the backend flag {name}, which a replay has to restore")


def _flags(names: str) -> list[Switch]:
    return [switch for name in names.split() for switch in _flag(name)]


def _off_host(*switches: Switch) -> list[Switch]:
    return [switch._replace(on_host=False) for switch in switches]


def _spread(switch: Switch) -> Switch:
    """For a setter that takes the items of the getter's tuple."""
    return Switch(switch.get, lambda values: switch.put(*values))


def _optional_count(switch: Switch) -> Switch:
    return Switch(lambda: switch.get() or 0, lambda count: switch.put(count or None))


# Precision of float32. An op's value is inherited from its backend's, and that from a generic one.


def _precision(backend: str, op: str, *parents: Switch) -> Switch:
    get = partial(_C._get_fp32_precision_getter, backend, op)

    def get_own() -> Any:
        with _keeping(parents):
            for parent in parents:
                parent.put("none")
            return get()

    return Switch(
        get, partial(_C._set_fp32_precision_setter, backend, op), get_own, backend != "cuda"
    )


@contextmanager
def _keeping(switches: tuple[Switch, ...]) -> Iterator[None]:
    values = [(switch.get_own or switch.get)() for switch in switches]
    try:
        yield
    finally:
        for switch, value in zip(switches, values, strict=True):
            switch.put(value)


_GENERIC = _precision("generic", "all")
_BY_BACKEND = {backend: _precision(backend, "all", _GENERIC) for backend in ("cuda", "mkldnn")}
_MATMUL, _CONV, _RNN = (
    [_precision(backend, op, _GENERIC, parent) for backend, parent in _BY_BACKEND.items()]
    for op in ("matmul", "conv", "rnn")
)


def _older_precision(name: str, *newer: Switch) -> Switch:
    """Kernels ignore it, but its getter raises while it disagrees with the newer switches."""
    (switch,) = _flag(name)

    def get() -> Any:
        try:
            return switch.get()
        except RuntimeError:
            return None

    def put(value: Any) -> None:
        with _keeping(newer):
            switch.put(value)

    return Switch(get, put)


_CUDNN_ALLOWS_TF32 = _older_precision("cudnn_allow_tf32", _CONV[0], _RNN[0])


@contextmanager
def with_agreeing_cudnn_precision() -> Iterator[None]:
    """`torch.export` reads the older switch. If that raises, it leaves oneDNN switched off."""
    newer = (_CONV[0], _RNN[0]) if _CUDNN_ALLOWS_TF32.get() is None else ()
    with _keeping(newer):
        for precision in ("tf32", "ieee"):
            if _CUDNN_ALLOWS_TF32.get() is None:
                for switch in newer:
                    switch.put(precision)
        yield


# Groups. Switches are set in this order, so each comes after those that it inherits from.

(_DENORMAL,) = struct.unpack("<d", struct.pack("<q", 1))
_get_warn_only = _C._get_deterministic_algorithms_warn_only

# torch has no getter, but Python's floats obey the same mode of the processor.
FLUSHES_DENORMALS = Switch(partial(operator.eq, _DENORMAL, 0.0), torch.set_flush_denormal)
FOR_EVERY_OP = [
    Switch(torch.get_default_dtype, torch.set_default_dtype),
    Switch(torch.get_num_threads, torch.set_num_threads),
    FLUSHES_DENORMALS,
    Switch(
        _C._get_deterministic_algorithms,
        lambda mode: _C._set_deterministic_algorithms(mode, warn_only=_get_warn_only()),
    ),
    *_flag("mkldnn_enabled"),  # even GELU has a oneDNN kernel
]
FOR_PRODUCTS = [
    _GENERIC,
    *_BY_BACKEND.values(),
    *_MATMUL,
    *_flags("cpu_allow_fp16_reduced_precision_reduction mkldnn_deterministic"),
    *_off_host(
        *_flags("blas_preferred_backend cublas_allow_fp16_accumulation"),
        *_flag("cublaslt_prefer_grouped_gemm", since="2.14"),
        *map(_spread, _flag("cublas_allow_fp16_reduced_precision_reduction")),
        *map(_spread, _flag("cublas_allow_bf16_reduced_precision_reduction")),
        *map(_optional_count, _flag("sm_carveout_experimental")),
    ),
]
FOR_CONVOLUTIONS = [
    *_CONV,
    *_flags("nnpack_enabled"),
    *_off_host(
        *_flags("cudnn_enabled cudnn_deterministic cudnn_benchmark miopen_immediate"),
        *_flag("cudnn_depthwise_kernel", since="2.14"),
        *(
            [Switch(_C._cuda_get_cudnn_benchmark_limit, _C._cuda_set_cudnn_benchmark_limit)]
            if hasattr(_C, "_cuda_get_cudnn_benchmark_limit") and torch.version.cuda
            else []
        ),
    ),
]
FOR_OTHER_OPS = [
    *_RNN,
    *_flags("linalg_preferred_backend rocm_fa_preferred_backend"),
    *(
        switch
        for kernel in ("flash", "mem_efficient", "math", "cudnn", "overrideable", "fa3")
        for switch in _flag(f"{kernel}_sdp_enabled", f"sdp_use_{kernel}")
    ),
    Switch(lambda: tuple(_C._get_sdp_priority_order()), _C._set_sdp_priority_order),
    Switch(
        _get_warn_only,
        lambda warns: _C._set_deterministic_algorithms(
            _C._get_deterministic_algorithms(), warn_only=warns
        ),
    ),
    *_flags("math_sdp_allow_fp16_bf16_reduction deterministic_fill_uninitialized_memory qengine"),
]


def _einsum_option(name: str) -> Switch:
    """`flags` writes to the module itself, and an assignment to the object that stands for it."""
    shown: Any = torch.backends.opt_einsum

    def put(value: Any) -> None:
        vars(shown if name in vars(shown) else shown.m)[name] = value

    return Switch(partial(getattr, shown, name), put)


FOR_PYTHON_CODE = [
    _older_precision("float32_matmul_precision", *_MATMUL),
    _CUDNN_ALLOWS_TF32,
    Switch(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    *map(_einsum_option, ("enabled", "strategy")),
    *_flag("torch_function_state"),
]
"""They have done their work by the time that an op is dispatched."""


def for_autocast(device_type: str) -> list[Switch]:
    pairs: list[tuple[Callable[..., Any], Callable[..., Any]]] = [
        (torch.is_autocast_enabled, torch.set_autocast_enabled),
        (torch.get_autocast_dtype, torch.set_autocast_dtype),
    ]
    return [Switch(partial(get, device_type), partial(put, device_type)) for get, put in pairs]

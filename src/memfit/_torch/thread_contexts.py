"""What torch's context managers have set up, where only private names can read or restore it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

_C: Any = torch._C
_BATCHED_GRADIENTS = _C.DispatchKeySet(_C._dispatch_key_parse("VmapMode"))
Result = TypeVar("Result")
ParametrizeCache = dict[tuple[int, str], Any]


def function_modes() -> list[Any]:
    """From the outermost on. The default device is one of them."""
    return [_C._get_function_stack_at(place) for place in range(_C._len_torch_function_stack())]


def set_function_modes(modes: Sequence[Any]) -> None:
    while _C._len_torch_function_stack():
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def parametrize_cache() -> tuple[int, ParametrizeCache]:
    """How many `parametrize.cached` contexts are open, and the weights that they hold."""
    return parametrize._cache_enabled, parametrize._cache


def set_parametrize_cache(depth: int, cache: ParametrizeCache) -> None:
    parametrize._cache_enabled, parametrize._cache = depth, cache


def call_as_in_forward(work: Callable[[], Result]) -> Result:
    """In grad mode, and outside inference mode and any `vmap` over the backward pass.

    Unlike under `_torch.outside_transforms`, the work is free to use `torch.func` itself.
    """
    transforms = []
    try:
        while _C._functorch.peek_interpreter_stack() is not None:
            transforms.append(_C._functorch.pop_dynamic_layer_stack())
        # These have no Python code, in which an interrupt could keep them from ending.
        with _C._ExcludeDispatchKeyGuard(_BATCHED_GRADIENTS), _C._InferenceMode(False):
            return work()
    finally:
        for transform in reversed(transforms):
            _C._functorch.push_dynamic_layer_stack(transform)


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    return "_is_fsdp_managed_module" in vars(module)


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def has_call_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it fires any hook, its own or a global one."""
    own = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    source = torch.nn.modules.module
    shared = (
        source._global_forward_pre_hooks,
        source._global_forward_hooks,
        source._global_backward_pre_hooks,
        source._global_backward_hooks,
    )
    return any(own) or any(shared)


def global_hook_tables() -> list[dict[int, Any]]:
    """Those of the hooks that every module's call fires, with the options of each hook."""
    source = torch.nn.modules.module
    return [
        source._global_forward_pre_hooks,
        source._global_forward_hooks,
        source._global_forward_hooks_always_called,
        source._global_forward_hooks_with_kwargs,
        source._global_backward_pre_hooks,
        source._global_backward_hooks,
    ]


def has_compiled_call(module: torch.nn.Module) -> bool:
    """After `module.compile()`."""
    return hasattr(module._compiled_call_impl, "_torchdynamo_orig_callable")

"""On whose word a kernel from outside ATen may run again.

No test can show that some code has no effect, so memfit goes by what is declared:

    a custom op     torch's own contract: it writes to no argument, and declares no effect
    a `Function`    `memfit.replayable`, a `checkpoint` region around it, or the list below

The kernels on the list are known to repeat their bits. Any other is checked, and one that is found
out loses its trust for good.
"""

from __future__ import annotations

import re
import weakref
from typing import Any, TypeVar

import torch

from memfit import _torch
from memfit._torch import kernels
from memfit.utils.log import logger

FunctionClass = TypeVar("FunctionClass", bound=type)

_LISTED_FUNCTIONS = re.compile(
    r"liger_kernel\.ops\..*Liger("
    r"(FusedAdd|Modulated)?RMSNorm|(Layer|Group|Poly)Norm|DyT|Softmax|ReLUSquared|GELUMul"
    r"|(FusedGateUp)?SiLUMul|(Strided|Llama4|Qwen2VLM)?Rope)Function"
    r"|.*flash_attn_interface\.FlashAttn(Varlen)?(QKVPacked|KVPacked)?Func"
    r"|flash_attn\.layers\.rotary\.ApplyRotaryEmb(QKV_|KV_)?"
)
"""Liger's losses are not here. They keep little, and make their gradients in the forward pass."""
_LISTED_OPS = re.compile(r"(bitsandbytes|flash_attn(_\d)?|torch_nn)::.*")
"""bitsandbytes' `Function`s do all their work through these, and so need no entry."""
_COLLECTIVES = re.compile(
    r"c10d|^(_dtensor|symm_mem|fsdp)::|all_?(reduce|gather|to_all)|reduce_scatter|send|recv"
)
_PLAIN_TYPES = re.compile(
    r"((Optional|List)\[)*(Tensor|int|float|bool|str|number|complex|Device|Generator)\]*"
)

_vouched_for = weakref.WeakSet[type]()
_hiding = weakref.WeakSet[type]()
_distrusted = weakref.WeakKeyDictionary[Any, str]()


def replayable(function: FunctionClass) -> FunctionClass:
    """Say that this `autograd.Function`'s `forward` may run again, as it would under `checkpoint`.

    It is for one that hides its work from PyTorch, as a Triton kernel or a C++ extension does. What
    it makes and saves can then be dropped and recomputed. It may write to its inputs and draw from
    the global generators, but must give the same bits each time.

    Returns the class, so it also serves as a decorator.
    """
    if not (isinstance(function, type) and issubclass(function, torch.autograd.Function)):
        raise TypeError(
            f"{function!r} is not a subclass of torch.autograd.Function. Pass the class itself, "
            "and not its apply. A custom op or a module needs no such word."
        )
    _vouched_for.add(function)
    _distrusted.pop(function, None)
    return function


def name_of(kernel: Any) -> str:
    """For an op or a `Function`."""
    if isinstance(kernel, type):
        return f"{kernel.__module__}.{kernel.__qualname__}"
    return str(_torch.schema_of(kernel).name)


def is_listed(kernel: Any) -> bool:
    listed = _LISTED_FUNCTIONS if isinstance(kernel, type) else _LISTED_OPS
    return bool(listed.fullmatch(name_of(kernel)))


def draws_nothing(op: Any) -> bool:
    """Among the listed ops. Attention may draw for its dropout."""
    return name_of(op).startswith("bitsandbytes::")


def is_vouched_for(function: type) -> bool:
    """By the user. A subclass inherits the word only along with the `forward`."""
    for each in function.__mro__:
        if each in _vouched_for or "forward" in vars(each):
            return each in _vouched_for
    return False


def has_word(function: type) -> bool:
    return is_vouched_for(function) or is_listed(function)


def is_functional(op: Any) -> bool:
    """For an op from outside ATen: whether its results are all that it does, by its contract."""
    schema = _torch.schema_of(op)
    arguments = [*schema.arguments, *schema.returns]
    return (
        all(
            each.alias_info is None and _PLAIN_TYPES.fullmatch(str(each.type)) for each in arguments
        )
        and any("Tensor" in str(each.type) for each in schema.returns)
        and torch.Tag.nondeterministic_bitwise not in op.tags
        and not is_collective(schema.name)
        and not kernels.has_declared_effect(op)
    )


def is_collective(name: str) -> bool:
    return bool(_COLLECTIVES.search(name))


def note_hiding(function: type) -> None:
    """It has filled a tensor unseen. In a `checkpoint` region it is one step from now on."""
    _hiding.add(function)


def is_hiding(function: type) -> bool:
    return function in _hiding


def distrust(kernel: Any, reason: str) -> None:
    logger.info("%s is not replayed from now on: %s.", name_of(kernel), reason)
    _distrusted[kernel] = reason


def is_distrusted(kernel: Any) -> bool:
    return bool(_distrusted) and kernel in _distrusted

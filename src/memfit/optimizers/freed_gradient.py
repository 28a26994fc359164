"""What stands in `.grad` once a gradient has been used for its update in backward, and freed.

`None` would hide mistakes: `clip_grad_norm_` skips such a parameter, and a second backward pass
starts a new gradient. Either loop would go on with other weights than the plain one. So `.grad`
gets a tensor that has no data, and that turns each use into an error which names the cause.

It allows what leaves the weights as they are in the plain loop:

    grad.norm()      was taken before the update, since trainers log it
    grad.zero_()     makes it stand for zeros, which take memory only when they are used
    backward()       may add to it, as for a saliency map, if it is cleared before the next step
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from memfit import _torch
from memfit._torch import optim_hooks
from memfit.errors import MemfitError

aten = torch.ops.aten
UPDATED = "With in_backward=True, backward has already updated the weights and freed the gradients"
ACCUMULATION = (
    f"{UPDATED}, so gradients can't be accumulated. Call step() and zero_grad() after each "
    "backward pass, or leave out in_backward."
)
CLIPPING = (
    f"{UPDATED}, so it is too late to clip them. Switch clipping off (max_grad_norm=0 for "
    "Trainer), clip each gradient by itself in a parameter.register_hook, or leave out in_backward."
)
SCALING = (
    f"{UPDATED}, before GradScaler could unscale them, so these weights are wrong. Start again "
    "with bfloat16, which needs no scaler, or leave out in_backward."
)
_NO_DATA = f"{UPDATED}, but a kernel has asked for the data of one. Leave out in_backward."
_ALIASING = aten.detach.default, aten.alias.default
_CLIPPING = ("mul_", "div_", "clamp_", "_foreach_mul_", "_foreach_clamp_min_")


@dataclass
class _Remains:
    """Shared by the aliases of one gradient."""

    norm: Tensor | None
    """None once another gradient has been added."""
    is_zeroed: bool = False
    data: Tensor | None = None


class FreedGradient(Tensor):
    remains: _Remains
    __torch_function__ = optim_hooks.no_torch_function

    @staticmethod
    def __new__(cls, like: Tensor, remains: _Remains, **changes: Any) -> FreedGradient:
        gradient: FreedGradient = optim_hooks.without_data(cls, like, _NO_DATA, **changes)
        gradient.remains = remains
        return gradient

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def in_place_of(cls, gradient: Tensor) -> FreedGradient:
        """Make it before the update, which may write to the gradient."""
        return cls(gradient, _Remains(torch.linalg.vector_norm(gradient)))

    def with_data(self) -> Tensor:
        """For one that was zeroed."""
        if self.remains.data is None:
            options: Any = {"dtype": self.dtype, "device": self.device}
            self.remains.data = torch.empty_strided(self.shape, self.stride(), **options).zero_()
        return self.remains.data

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<gradient of shape {tuple(self.shape)}, freed after its update in backward>"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs, first = func.overloadpacket.__name__, kwargs or {}, args[0]
        if func in _ALIASING:
            return cls(first, first.remains)
        if name in ("zero_", "_foreach_zero_"):
            for gradient in first if isinstance(first, list) else [first]:
                _zero(gradient)
            return first if name == "zero_" else None
        freed = [each for each in _torch.flatten((args, kwargs))[0] if isinstance(each, cls)]
        if all(each.remains.is_zeroed for each in freed):
            real_args, real_kwargs = _torch.map_tensors(_with_data, (args, kwargs))
            result = func(*real_args, **real_kwargs)
            return first if result is real_args[0] else result
        if name == "_to_copy":  # the model is being moved
            changes = {key: kwargs[key] for key in ("dtype", "device") if kwargs.get(key)}
            return cls(first, first.remains, **changes)
        if name == "add_" and isinstance(first, cls) and _torch.in_backward():
            first.remains.norm = None
            return first
        if name == "linalg_vector_norm" and args[1:] in ((), (2,)) and not any(kwargs.values()):
            if first.remains.norm is None:
                raise MemfitError(ACCUMULATION)
            return first.remains.norm.clone()
        # Trainer takes the norm by clipping at infinity.
        if name == "mul_" and optim_hooks.clipping_limit() == math.inf and bool(args[1] == 1):
            return first
        _refuse(name)


def _with_data(tensor: Tensor) -> Tensor:
    return tensor.with_data() if isinstance(tensor, FreedGradient) else tensor


def _zero(gradient: Tensor) -> None:
    if isinstance(gradient, FreedGradient):
        gradient.remains.is_zeroed, gradient.remains.data = True, None
    else:
        gradient.zero_()


def _refuse(op: str) -> NoReturn:
    if _torch.backward_pass_id() >= 0 and op == "add":
        raise MemfitError(ACCUMULATION)
    if "unscale" in op:
        raise MemfitError(SCALING)
    if op in _CLIPPING:
        raise MemfitError(CLIPPING)
    raise MemfitError(
        f"{UPDATED}, but `{op}` was called on one. Nothing can clip, scale, reduce, log or step "
        "with a gradient afterwards; only its 2-norm is kept. Do that in a "
        "parameter.register_hook, or leave out in_backward. If that optimizer is no longer in use, "
        "call memfit.restore on it."
    )

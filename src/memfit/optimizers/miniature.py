"""Learning how an optimizer behaves, from a copy of it that steps a few tiny parameters.

It shows how much state and how many temporaries a step takes, before the optimizer has taken one.
"""

from __future__ import annotations

import contextlib
import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memfit import _torch
from memfit._torch import optim_hooks
from memfit.device import HOST
from memfit.device.random_restorers import device_restorer
from memfit.errors import MemfitError
from memfit.ops.settings import Undo, with_undo
from memfit.optimizers.partial_step import (
    IS_COPY,
    attributes_of,
    is_torchs_own,
    parameters_of,
    settings_of,
)
from memfit.utils.text import first_line

Result = TypeVar("Result")
Shape = tuple[int, ...]
Members = Sequence[tuple[dict[str, Any], Sequence[Tensor]]]
"""Some of an optimizer's groups, each with some of its parameters."""

SHRINKAGE, MOST_ELEMENTS = 16, 2**16
"""A stand-in has a part in so many of the elements, up to a limit."""
SHORT = 16
"""No length shrinks to this or below, since optimizers factor or quantize only larger tensors."""
FEWEST_QUANTIZED, BLOCK = 4096, 256
"""The defaults of bitsandbytes and torchao, in elements."""
MOST_OBLONG = 4
"""Nor is one over so many times the next, since optimizers build no preconditioner for those."""


class TrialError(MemfitError):
    """A copy of the optimizer could not take a step."""


def stand_in_shape(optimizer: Optimizer, parameter: Tensor) -> Shape:
    shape = tuple(local(parameter).shape)
    return small_shape(shape) if is_torchs_own(optimizer) else _quantizable_shape(shape)


@lru_cache(maxsize=1024)
def _quantizable_shape(shape: Shape) -> Shape:
    """Other libraries quantize the state only of tensors that are large, and of whole blocks."""
    small, count = small_shape(shape), math.prod(shape)
    if count < FEWEST_QUANTIZED:
        return small
    if count <= 4 * FEWEST_QUANTIZED:
        return shape
    *others, _ = order = sorted(range(len(small)), key=small.__getitem__)
    across = math.prod(small[dim] for dim in others)
    step = BLOCK // math.gcd(BLOCK, across) if count % BLOCK == 0 else 1
    length = max(small[order[-1]], 4 * FEWEST_QUANTIZED // across)
    return tuple(-(-length // step) * step if d == order[-1] else n for d, n in enumerate(small))


@lru_cache(maxsize=1024)
def small_shape(shape: Shape) -> Shape:
    """In about the same proportions. Lengths that differ still do, so state can be scaled back."""
    long = sorted(length for length in shape if length > SHORT)
    if len(long) > 1:
        long[-1] = min(long[-1], MOST_OBLONG * long[-2])
    count = math.prod(long) * math.prod(length for length in shape if 0 < length <= SHORT)
    factor = max(SHRINKAGE, count / MOST_ELEMENTS) ** (1 / max(len(long), 1))
    shrunk, last = dict[int, int](), SHORT
    for length in sorted({length for length in shape if length > SHORT}):
        last = shrunk[length] = max(round(min(length, long[-1]) / factor), last + 1)
    return tuple(shrunk.get(length, length) for length in shape)


def local(tensor: Tensor) -> Tensor:
    """This process's shard of it."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor  # type: ignore[attr-defined]


def stored_in(tensor: Tensor) -> list[Tensor]:
    """The tensors that have its data. A quantized one may say that it is float32, and hold int8."""
    tensor = local(tensor)
    if hasattr(type(tensor), "offloaded_part"):  # it has nothing on its device
        return []
    if type(tensor) is Tensor or not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    names, _ = tensor.__tensor_flatten__()
    inner = [getattr(tensor, name) for name in names]
    return [each for part in inner if isinstance(part, Tensor) for each in stored_in(part)]


def stored_bytes(tensor: Tensor) -> int:
    return sum(each.numel() * each.element_size() for each in stored_in(tensor))


class Miniature:
    def __init__(
        self, original: Optimizer, members: Members, starts_with_state: bool, is_sparse: bool
    ) -> None:
        self._is_sparse, self._dice = is_sparse, torch.Generator().manual_seed(0)
        chosen = [parameter for _, parameters in members for parameter in parameters]
        self.parameters: list[Tensor] = [
            nn.Parameter(self._noise(stand_in_shape(original, p), p)) for p in chosen
        ]
        # No attribute of the copy may lead to a real parameter.
        copies: dict[int, Any] = {
            id(p): torch.empty(0, device=HOST) for p in parameters_of(original)
        }
        copies |= {id(real): small for real, small in zip(chosen, self.parameters, strict=True)}
        self.optimizer = copies[id(original)] = object.__new__(type(original))
        state = copies[id(original.state)] = defaultdict[Any, Any](dict)
        groups = copies[id(original.param_groups)] = list[dict[str, Any]]()

        smalls = iter(self.parameters)
        for group, parameters in members:
            groups.append({key: _copy(value, copies) for key, value in settings_of(group).items()})
            groups[-1]["params"] = [next(smalls) for _ in parameters]
            if "param_names" in group:
                places = {id(p): at for at, p in enumerate(group["params"])}
                groups[-1]["param_names"] = [
                    group["param_names"][places[id(p)]] for p in parameters
                ]
        attributes = {name: _copy(value, copies) for name, value in attributes_of(original).items()}
        vars(self.optimizer).update(attributes, state=state, param_groups=groups, **{IS_COPY: True})
        for real, small in zip(chosen, self.parameters, strict=True) if starts_with_state else ():
            state[small] = _shrunk(original.state.get(real, {}), real, small)

    def _noise(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return torch.randn(shape, generator=self._dice, device=HOST).to(like.device, like.dtype)

    def give_gradients(self) -> None:
        for parameter in self.parameters:
            gradient = self._noise(parameter.shape, parameter)
            parameter.grad = gradient.to_sparse(1) if self._is_sparse else gradient

    def step(self) -> None:
        optim_hooks.step_without_hooks(type(self.optimizer))(self.optimizer)


def on_miniatures(
    optimizer: Optimizer, members: Members, trial: Callable[[Callable[[], Miniature]], Result]
) -> Result:
    """`trial` is given a function that makes one. It leaves no trace in the random state.

    Some optimizers make their state as they are constructed, and some take only sparse gradients.
    """

    def attempt(undo: Undo, *options: bool) -> Result:
        devices = {HOST, *(p.device for _, parameters in members for p in parameters)}
        undo += (restorers := [device_restorer(device) for device in devices])
        # An update that is compiled would be compiled for these shapes too, and use up its limit.
        with contextlib.suppress(RuntimeError):  # inside compiled code the stance is fixed
            undo.append(
                partial(torch.compiler.set_stance("force_eager").__exit__, None, None, None)
            )

        def make() -> Miniature:
            for restore in restorers:
                restore()
            return Miniature(optimizer, members, *options)

        with warnings.catch_warnings(action="ignore"), _torch.without_autocast():
            return trial(make)

    errors = []
    for is_sparse, starts_with_state in product((False, True), repeat=2):
        try:
            return with_undo(lambda undo: attempt(undo, starts_with_state, is_sparse))  # noqa: B023
        except Exception as error:
            errors.append(f"{type(error).__name__}: {first_line(error)}")
    raise TrialError(errors[0])


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    with contextlib.suppress(TypeError, RuntimeError):  # a lock or a process group is shared
        return copy.deepcopy(value, copies)
    return value


def _shrunk(state: Any, real: Tensor, small: Tensor) -> Any:
    def shrink(tensor: Tensor) -> Tensor:
        if tensor.shape != real.shape or not tensor.dim():
            return tensor.clone()
        return torch.ones_like(small, dtype=tensor.dtype)

    return _torch.map_tensors(shrink, state)

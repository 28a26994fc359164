"""An op with its arguments, and where a tensor lies in its storage."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from memfit import _torch
from memfit.ops import kinds, op_info
from memfit.ops.info import defaults_of


class OpCall:
    def __init__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.func, self.info = func, op_info(func)
        self.name = self.info.base_name
        self.args, self.kwargs = args, kwargs
        self.tensors = tensors_in((*args, *kwargs.values()))

    def __getitem__(self, name: str) -> Any:
        given = self.info.argument(name, self.args, self.kwargs)
        return defaults_of(self.func).get(name) if given is None else given

    def has(self, name: str) -> bool:
        return name in self.info.positions

    @property
    def is_aligned(self) -> bool:
        """Whether an element of the result reads only those at its own place."""
        return self.info.is_pointwise or self.name in kinds.ALIGNED

    @property
    def written(self) -> Tensor | None:
        """The operand whose elements the result replaces."""
        is_in_place = self.info.name.endswith("_") and not self.info.is_view
        target = self.args[0] if is_in_place else self.kwargs.get("out")
        return target if isinstance(target, Tensor) else None

    def scalars(self) -> list[float]:
        """The Python numbers that it computes with, as against sizes and dimensions."""
        schema = _torch.schema_of(self.func)
        names = [x.name for x in schema.arguments if "int" not in str(x.type)] if schema else []
        values = (self.info.argument(name, self.args, self.kwargs) for name in names)
        return [each for each in values if isinstance(each, int | float)]

    def with_tensors(self, replace: Callable[[Tensor], Any]) -> OpCall:
        def replaced(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return [replace(x) if isinstance(x, Tensor) else x for x in value]
            return replace(value) if isinstance(value, Tensor) else value

        kwargs = {name: replaced(value) for name, value in self.kwargs.items()}
        return OpCall(self.func, tuple(map(replaced, self.args)), kwargs)

    def with_arguments(self, **named: Any) -> OpCall:
        args = [
            named.pop(name, arg) for name, arg in zip(self.info.positions, self.args, strict=False)
        ]
        return OpCall(self.func, tuple(args), self.kwargs | named)

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)


def tensors_in(values: Any) -> list[Tensor]:
    """Among an op's arguments or results."""
    found: list[Tensor] = []
    for value in values if isinstance(values, tuple | list) else (values,):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += [each for each in value if isinstance(each, Tensor)]
    return found


def holds_whole_numbers(tensor: Tensor) -> bool:
    """Masks and lengths are often made of floats."""
    if tensor.requires_grad or tensor.is_complex():
        return False
    return not tensor.is_floating_point() or not bool(tensor.frac().any())


class Place(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> Place:
        return Place(tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    @property
    def end(self) -> int:
        steps = zip(self.size, self.stride, strict=True)
        return self.offset + 1 + sum((size - 1) * step for size, step in steps)


def read_through_storage(
    target: Place, places: list[Place], values: list[Tensor], blank: int = 0
) -> Tensor:
    """What lies at `target` once each of the values has been written to its place."""
    storage = values[0].new_full((max(place.end for place in (target, *places)),), blank)
    for place, value in zip(places, values, strict=True):
        view = storage.as_strided(*place)
        once = tuple(slice(None if step else 1) for step in place.stride)
        view[once] = value.expand(place.size)[once]
    return storage.as_strided(*target)

"""What an op does besides returning results, from its schema and from what schemas leave out."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from memfit import _torch
from memfit.ops import kinds, settings, trust


class Role(enum.Enum):
    """What an op does with one tensor argument."""

    READ = enum.auto()
    SHAPE = enum.auto()
    """Looks at its layout alone."""
    LOOKUP = enum.auto()
    """Reads some of its elements, by index."""
    UPDATE = enum.auto()
    FILL = enum.auto()
    """Writes to it without reading what it held."""
    TRACK = enum.auto()
    """Updates it, with no effect on the results."""
    STATISTIC = enum.auto()
    """Reads it, and other calls update it without counting a version."""
    SCALE = enum.auto()
    """Reads it as a part of a quantized weight, though it is no parameter."""


WRITES = (Role.UPDATE, Role.FILL, Role.TRACK)


@dataclass(frozen=True, slots=True)
class OpInfo:
    func: Any
    kernel: Callable[..., Any]
    """The quickest way to call it."""
    name: str
    is_aten: bool = False
    is_view: bool = False
    """Whether it touches no data."""
    reshapes_in_place: bool = False
    is_random: bool = False
    switches: settings.Group = settings.ANY_OP
    has_data_dependent_shape: bool = False
    can_rerun: bool = False
    returns_a_number: bool = False
    positions: dict[str, int] = field(default_factory=dict)
    roles: dict[int | str, Role] = field(default_factory=dict)
    """By position and by name, for the arguments that are not simply read."""
    is_pointwise: bool = False
    is_listed: bool = False
    """For a kernel from outside ATen, whether its source is known to memfit: see `trust.py`."""

    @property
    def base_name(self) -> str:
        """Without the underscore of an in-place op, as `kinds` has it."""
        return _base_name(self.name)

    @property
    def reads_shape_only(self) -> bool:
        return self.roles.get(0) is Role.SHAPE

    def argument(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An argument by name, or None if it was left at its default."""
        position = self.positions.get(name, len(args))
        return args[position] if position < len(args) else kwargs.get(name)

    def roles_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int | str, Role]:
        if not self.is_aten or "running_mean" not in self.positions or "backward" in self.name:
            return self.roles
        role = Role.TRACK if self.takes_batch_statistics(args, kwargs) else Role.STATISTIC
        places = self.positions["running_mean"], self.positions["running_var"]
        return self.roles | dict.fromkeys(places, role)

    def takes_batch_statistics(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """For a batch norm. Those without the flag say it in their names."""
        if "training" in self.positions:
            return bool(self.argument("training", args, kwargs))
        return "_no_" not in self.name


_known: dict[int, OpInfo] = {}  # by id, because an op's hash is computed in Python


def op_info(func: Any) -> OpInfo:
    return _known.get(id(func)) or _known.setdefault(id(func), _read_schema(func))


def draws(info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call of the op takes random numbers. Attention without dropout does not."""
    if info.is_random and "dropout_p" in info.positions:
        return bool(info.argument("dropout_p", args, kwargs))
    return info.is_random


def may_alias(info: OpInfo) -> bool:
    """Whether a result might lie in an operand's storage."""
    if info.is_view or any(each.alias_info for each in _torch.schema_of(info.func).returns):
        return True
    is_known = info.name.startswith(kinds.NEVER_ALIASING_PREFIXES)
    return _torch.is_composite(info.func) and not is_known


@functools.cache
def defaults_of(func: Any) -> dict[str, Any]:
    """For each argument, in the schema's order. None where it has no default."""
    schema = _torch.schema_of(func)
    return {each.name: each.default_value for each in schema.arguments} if schema else {}


def _base_name(name: str) -> str:
    return name if name.endswith("__") else name.removesuffix("_")


class FunctionOp(NamedTuple):
    """Stands for a custom `Function` where a step has its op."""

    name: str

    def __str__(self) -> str:
        return f"the Function {self.name}"


@functools.cache
def function_info(name: str, is_listed: bool) -> OpInfo:
    """By the class's name, since a model may define its class anew in each call."""
    func = FunctionOp(name)
    info = OpInfo(func, FunctionOp, f"function::{name}", can_rerun=True, is_listed=is_listed)
    return _known.setdefault(id(func), info)


def _read_schema(func: Any) -> OpInfo:
    schema = _torch.schema_of(func)
    if schema is None:
        return OpInfo(func, func, func.name())
    namespace, name = schema.name.split("::")
    is_aten, base = namespace == "aten" or schema.name in kinds.OWN_OPS, _base_name(name)
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    resizes = base != name and base in kinds.RESIZES
    reshapes = torch.Tag.inplace_view in func.tags and not resizes
    roles: dict[int | str, Role] = {}
    for position, argument in enumerate(schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            fills = is_random or argument.kwarg_only or (base != name and base in kinds.FILLS)
            roles[position] = roles[argument.name] = Role.FILL if fills else Role.UPDATE
        elif namespace == "c10d":  # collectives write to their arguments without saying so
            roles[position] = roles[argument.name] = Role.UPDATE
        elif namespace == "bitsandbytes" and argument.name.startswith("absmax"):
            roles[position] = roles[argument.name] = Role.SCALE
    if is_aten and name in kinds.SHAPE_ONLY:
        roles[0] = Role.SHAPE
    if is_aten and name in kinds.LOOKUPS:
        roles[0] = Role.LOOKUP
    is_view = is_aten and (func.is_view or reshapes or name in kinds.UNDECLARED_VIEWS)
    can_rerun = not resizes and name not in kinds.STATEFUL | {"lift_fresh"}
    return OpInfo(
        func=func,
        kernel=_torch.kernel_of(func) if is_aten else func,
        name=name if is_aten else schema.name,
        is_aten=is_aten,
        is_view=is_view and name != "lift_fresh",
        reshapes_in_place=reshapes,
        is_random=is_random,
        switches=settings.group_of(name, func.tags) if is_aten else settings.ANY_OP,
        has_data_dependent_shape=torch.Tag.dynamic_output_shape in func.tags,
        can_rerun=can_rerun if is_aten else trust.is_functional(func),
        returns_a_number=any("Tensor" not in str(each.type) for each in schema.returns),
        positions={argument.name: place for place, argument in enumerate(schema.arguments)},
        roles=roles,
        is_pointwise=torch.Tag.pointwise in func.tags or (is_aten and base in kinds.ACTIVATIONS),
        is_listed=trust.is_listed(func),
    )


def misleading_schemas() -> dict[str, bool]:
    """The ops that are views although their schemas don't say so, or the other way round."""
    not_views = ["lift_fresh", *(f"{name}_" for name in kinds.RESIZES)]
    found = dict.fromkeys(kinds.UNDECLARED_VIEWS, True) | dict.fromkeys(not_views, False)
    return {f"aten::{name}": is_view for name, is_view in found.items()}

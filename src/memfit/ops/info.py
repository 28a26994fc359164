"""What an op does besides returning results, from its schema and from what schemas leave out."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from memfit import _torch
from memfit.device import backend_of
from memfit.ops import settings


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


WRITES = (Role.UPDATE, Role.FILL, Role.TRACK)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_VIEWS = _names("_unsafe_view unsafe_split unsafe_split_with_sizes")
_RESIZES = _names("resize_ resize_as_ _resize_output_")
_LOOKUPS = _names(
    "embedding _embedding_bag _embedding_bag_forward_only gather index index_select take"
)
_LIKES = _names(
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like "
    "new_empty new_empty_strided new_zeros new_ones new_full"
)
_FILLS = _names("fill_ zero_ copy_")
# These keep state of their own, or take pointers that only hold for one run.
_STATEFUL = _names("_cudnn_rnn miopen_rnn _cudnn_init_dropout_state _lstm_mps record_stream")
# These race on repeated indices or add in no fixed order, wherever they run in parallel.
_RACING = _names(
    "index_put _index_put_impl _unsafe_index_put put index_copy max_unpool2d max_unpool3d"
)
_RACING_OFF_CPU = _RACING | _names(
    "index_add index_reduce scatter scatter_add scatter_reduce cumsum bincount histc "
    "median nanmedian kthvalue _embedding_bag"
)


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
    may_race: bool = False
    can_rerun: bool = False
    returns_a_number: bool = False
    positions: dict[str, int] = field(default_factory=dict)
    roles: dict[int | str, Role] = field(default_factory=dict)
    """By position and by name, for the arguments that are not simply read."""

    def argument(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An argument by name, or None if it was left at its default."""
        position = self.positions.get(name, len(args))
        return args[position] if position < len(args) else kwargs.get(name)

    def roles_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int | str, Role]:
        if not self.is_aten or "running_mean" not in self.positions or "backward" in self.name:
            return self.roles
        if "training" in self.positions:
            role = Role.TRACK if self.argument("training", args, kwargs) else Role.STATISTIC
        else:
            role = Role.STATISTIC if "_no_" in self.name else Role.TRACK
        places = self.positions["running_mean"], self.positions["running_var"]
        return self.roles | dict.fromkeys(places, role)

    def repeats_on(self, device: torch.device) -> bool:
        if not self.may_race or torch.are_deterministic_algorithms_enabled():
            return True
        races_on_cpu = self.name.removesuffix("_") in _RACING and torch.get_num_threads() > 1
        return backend_of(device).is_host and not races_on_cpu


_known: dict[int, OpInfo] = {}  # by id, because an op's hash is computed in Python


def op_info(func: Any) -> OpInfo:
    return _known.get(id(func)) or _known.setdefault(id(func), _read_schema(func))


def draws(info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call of the op takes random numbers. Attention without dropout does not."""
    if info.is_random and "dropout_p" in info.positions:
        return bool(info.argument("dropout_p", args, kwargs))
    return info.is_random


def _read_schema(func: Any) -> OpInfo:
    schema = _torch.schema_of(func)
    if schema is None:
        return OpInfo(func, func, func.name())
    namespace, name = schema.name.split("::")
    is_aten = namespace == "aten"
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    reshapes = torch.Tag.inplace_view in func.tags and name not in _RESIZES
    roles: dict[int | str, Role] = {}
    for position, argument in enumerate(schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            fills = is_random or argument.kwarg_only or name in _FILLS
            roles[position] = roles[argument.name] = Role.FILL if fills else Role.UPDATE
        elif namespace == "c10d":  # collectives write to their arguments without saying so
            roles[position] = roles[argument.name] = Role.UPDATE
    if is_aten and name in _LIKES:
        roles[0] = Role.SHAPE
    if is_aten and name in _LOOKUPS:
        roles[0] = Role.LOOKUP
    is_view = is_aten and (func.is_view or reshapes or name in _VIEWS) and name != "lift_fresh"
    return OpInfo(
        func=func,
        kernel=_torch.kernel_of(func) if is_aten else func,
        name=name if is_aten else schema.name,
        is_aten=is_aten,
        is_view=is_view,
        reshapes_in_place=reshapes,
        is_random=is_random,
        switches=settings.group_of(name, func.tags),
        may_race=name.removesuffix("_") in _RACING_OFF_CPU,
        can_rerun=is_aten and name not in _STATEFUL | _RESIZES | {"lift_fresh"},
        returns_a_number=any("Tensor" not in str(each.type) for each in schema.returns),
        positions={argument.name: place for place, argument in enumerate(schema.arguments)},
        roles=roles,
    )

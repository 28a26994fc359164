"""What the tape consists of. None of it holds a tensor."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import UntypedStorage

from memfit.tape.layout import Layout
from memfit.tape.settings import Settings
from memfit.tape.shortcuts import Shortcut

SHAPE_ONLY, SCRATCH = -1, -2
"""In a `Ref`, for an argument that is never read, and for one that is only written."""


Hint = Literal["keep", "drop"]


class Ref(NamedTuple):
    """A tensor argument. It carries its own layout, so views need no record."""

    value: int
    layout: Layout
    offset: int


@dataclass(slots=True, eq=False)
class Buffer:
    """One storage."""

    nbytes: int
    device: torch.device
    born: int | None
    """The op that allocated it. None for a source, which is older than the call."""
    storage: weakref.ref[UntypedStorage] | None
    last_read: int
    value: Value = field(init=False)
    """What it holds now."""
    hint: Hint | None = None
    died: int | None = None
    """The first op that ran after the forward pass let go of it."""


@dataclass(slots=True, eq=False)
class Value:
    """One storage at one write count."""

    index: int
    nbytes: int
    device: torch.device
    op: int | None
    """The op that left it as it is, if that is certain."""
    pin: str | None
    """Why it can't be rebuilt, if so."""
    is_source: bool = False
    """Whether it lives in a storage that is older than the call."""
    is_untouched: bool = False
    """Whether it is what a source held when the call began."""
    is_gathered: bool = False
    """Whether FSDP has put it there, and will do so again for backward."""
    keepable: bool = True
    superseded: int | None = None
    """The op before which it has to be set aside, because its storage is written to."""


@dataclass(slots=True, eq=False)
class Op:
    func: Any
    call: Hashable
    """The op and its inputs: what is known of it before it runs."""
    args: tuple[Any, ...] | None = None
    """With a `Ref` for each tensor, and as tuples the lists that have none.

    None if the op must not be run again, even on scratch.
    """
    kwargs: dict[str, Any] = field(default_factory=dict)
    refs: tuple[Ref, ...] = ()
    """Those in `args` and `kwargs`, and the note."""
    inputs: tuple[int, ...] = ()
    created: tuple[tuple[int, int], ...] = ()
    """For each new storage, its position among the returned tensors and its value."""
    written: tuple[tuple[int, int], ...] = ()
    """For each storage written to, the old value and the new."""
    layouts: tuple[Layout, ...] = ()
    """Those of the tensors in `created`."""
    replayable: bool = False
    grad_enabled: bool = True
    settings: Settings = ()
    generator: torch.Generator | None = None
    """A copy of the generator as the op found it."""
    shortcut: Shortcut | None = None
    note: Ref | None = None
    """What the shortcut needs of the first run. It is among `inputs`."""

    @property
    def result(self) -> Hashable:
        """With `call`, what tells this op from that of another pass."""
        return self.replayable, self.layouts

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(value for _, value in self.created + self.written)

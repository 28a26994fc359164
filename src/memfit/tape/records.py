"""What a tape consists of. None of it holds a tensor.

    y = x.sin()     # op 0 reads value 0 and makes value 1, in a new buffer
    y[0].mul_(2)    # op 1 reads value 1 and makes value 2, in that same buffer

The view `y[0]` is no op. It shows as the layout and offset in op 1's `TensorRef`.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import UntypedStorage

from memfit.layout import Layout
from memfit.ops import Role
from memfit.ops.settings import Snapshot
from memfit.ops.shortcuts import Shortcut

if TYPE_CHECKING:
    from memfit.tape.rerun import Rerun

SHAPE_ONLY, SCRATCH = -1, -2
"""In a `TensorRef`, for an argument that is never read, and for one that is only written."""

Hint = Literal["keep", "drop"]


class TensorRef(NamedTuple):
    """A tensor argument: which value it shows, and how."""

    value: int
    layout: Layout
    offset: int


@dataclass(slots=True, eq=False)
class Buffer:
    """One storage. Its times are indices into the tape's ops."""

    nbytes: int
    device: torch.device
    allocated_at: int | None
    """None for a *source*: a weight, an input or anything else that is older than the call."""
    storage: weakref.ref[UntypedStorage] | None
    last_read: int
    value: ValueRecord = field(init=False)
    """What it holds now."""
    hint: Hint | None = None
    freed_at: int | None = None
    """The first op that ran after the model let go of it. memfit may hold it for longer."""


@dataclass(slots=True, eq=False)
class ValueRecord:
    """The contents of one buffer, from one write to the next."""

    index: int
    nbytes: int
    device: torch.device
    op: int | None
    """The op that left it as it is, if that is certain."""
    must_save: str | None
    """Why it can't be recomputed, if so. Reports call such a value "pinned"."""
    first: int
    """The index of the first value in the same storage."""
    made_at: int
    is_source: bool = False
    """Whether it lives in a storage that is older than the call."""
    is_untouched: bool = False
    """Whether it is what a source held when the call began."""
    is_gathered: bool = False
    """Whether FSDP has put it there, and will do so again for backward."""
    keepable: bool = True
    overwritten_at: int | None = None
    """The op that writes to its buffer. To be kept, it has to be copied before that."""


@dataclass(slots=True, eq=False)
class OpRecord:
    func: Any
    call: Any
    """The op and its inputs: what is known of it before it runs."""
    args: tuple[Any, ...] | None = None
    """With a `TensorRef` for each tensor, and as tuples the lists that have none.

    None if the op must not be run again, even on scratch.
    """
    kwargs: dict[str, Any] = field(default_factory=dict)
    refs: tuple[TensorRef, ...] = ()
    """Those in `args` and `kwargs`, and the note."""
    roles: tuple[Role, ...] = ()
    """What it does with each of those tensors."""
    inputs: tuple[int, ...] = ()
    created: tuple[tuple[int, int], ...] = ()
    """For each new storage, its position among the returned tensors and its value."""
    written: tuple[tuple[int, int], ...] = ()
    """For each storage written to, the old value and the new."""
    layouts: tuple[Layout, ...] = ()
    """Those of the tensors in `created`."""
    replayable: bool = False
    grad_enabled: bool = True
    settings: Snapshot = ()
    generator: torch.Generator | None = None
    """A copy of the generator as the op found it."""
    rerun: weakref.ref[Rerun] | None = None
    """For a kernel from outside ATen. It dies with its call, and a trace's steps live on."""
    stream: torch.Stream | None = None
    shortcut: Shortcut | None = None
    note: TensorRef | None = None
    """What the shortcut needs of the first run. It is among `inputs`."""
    is_fsdps: bool = False
    """For one that writes, or is from outside ATen: whether FSDP has run it."""
    returned: int = 0
    """How many tensors it returned."""
    sequence: int = -1
    """How many autograd nodes the call had made when it ran. Its own node is the last of them."""
    module: str = ""
    arguments: Any = None
    """All but its tensors, in the form that the native follower reads, if that has heard it."""

    @property
    def result(self) -> Hashable:
        """With `call`, what tells this op from that of another pass."""
        return self.replayable, self.layouts

    def own_rerun(self) -> Rerun | None:
        if self.rerun is None:
            return None
        rerun = self.rerun()
        assert rerun, "this step is another call's"
        return rerun

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(value for _, value in self.created + self.written)

"""A training step as sizes and costs, and a plan for it.

Values, ops and nodes refer to one another by their positions in the `Problem`. For
`x.exp().exp()`, where each backward node reads its op's result and `x` costs nothing:

    values    0: x.exp()                      1: the output
    ops       Op(inputs=(), outputs=(0,))     Op(inputs=(0,), outputs=(1,))
    nodes     Node(needs=(1,))                Node(needs=(0,))

`Plan(kept={0})` keeps value 0 from the forward pass, and replays op 1 for the first node.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True, slots=True)
class Code:
    """A compressed form of a value, such as one bit for each element of a ReLU's result."""

    nbytes: int
    exact: bool
    """Whether it decodes to the value itself. If not, it serves backward but no replay."""
    encode_seconds: float = 0.0
    decode_seconds: float = 0.0
    workspace: int = 0


@dataclass(frozen=True, slots=True)
class Value:
    """One storage at one write count. A value that no op outputs must be saved."""

    nbytes: int
    released: int
    """The first op that runs after the forward pass has let go of it or is overwriting it."""
    copy_seconds: float = 0.0
    """What keeping it costs, if it has to be copied before it is overwritten."""
    code: Code | None = None
    keepable: bool = True
    survives: bool = False
    """Whether it is at hand after the forward pass, whatever the plan says."""
    held: bool = False
    """Whether the caller holds it all through backward, so that dropping it frees nothing."""
    like: int | None = None
    """An earlier value whose form and drops it shares, as when one compiled block runs twice."""
    sending_seconds: float | None = None
    """What starting one copy of it over the link adds. None if it never crosses the link."""
    weight: int | None = None
    """If its op fetches it from an offloaded weight: the first value that is fetched from there."""
    is_pageable: bool = False
    """Whether that weight lies in memory that is not pinned."""
    shares_resident: bool = False
    """Whether it takes no memory of its own while that weight stays on the device."""


@dataclass(frozen=True, slots=True)
class Op:
    """One op of the forward pass. One that can't be replayed lists no inputs and no outputs."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    seconds: float
    workspace: int = 0
    overwrites: tuple[int, ...] = ()
    """The inputs whose storages become outputs."""
    before: int = 0
    """Bytes that the forward pass itself holds just before this op."""
    after: int = 0
    """The same with this op's results, and with any workspace that a replay does without."""
    first_run_seconds: float | None = None
    """What it takes in the forward pass, if not the `seconds` of a replay."""
    recording_seconds: float = 0.0
    """Its part of the problem's `overhead_seconds`, with the tensors that are saved for it."""


@dataclass(frozen=True, slots=True)
class Node:
    """One node of the backward pass. Its byte counts are gradients and workspaces alone."""

    needs: tuple[int, ...]
    seconds: float
    approach: int = 0
    """The most bytes between the end of the node before and the start of this one."""
    waiting: int = 0
    """Bytes while its needs are being rebuilt."""
    running: int = 0
    """The most bytes while it runs."""
    overwrites: int | None = None
    """One of `needs`, whose storage takes a gradient of its size if nothing else will read it."""
    may_write: bool = False
    """Whether it may overwrite its `needs`, as a custom `Function` may. Those that a later replay
    reads are then copied first."""
    approach_seconds: float = 0.0
    """The part of `seconds` that comes before its needs are asked for."""
    fetches: tuple[int, ...] = ()
    """The weights that it, or the next node's approach, fetches by itself. A plan only says how
    early their copies start."""


@dataclass(frozen=True, slots=True)
class Link:
    """The way to the host's memory. It carries one copy at a time in each direction."""

    seconds_per_byte: float
    pageable_seconds_per_byte: float
    """Such a copy also holds up the host, so nothing hides it."""
    host_bytes: int = 0
    """The most that a plan may send."""
    pinned_bytes: int = 2**62
    """How much of that can be pinned."""
    resident_bytes: int = 0
    """The most of the offloaded weights that may stay on the device between calls."""
    must_stay: frozenset[int] = frozenset()
    """The weights that do so under any plan."""


@dataclass(frozen=True, slots=True)
class Problem:
    """Ops and nodes stand in the order in which they run."""

    values: tuple[Value, ...]
    ops: tuple[Op, ...]
    nodes: tuple[Node, ...]
    returned: int = 0
    """Bytes that the forward pass itself holds as it returns."""
    ballast: int = 0
    """Bytes that the caller holds all through backward, apart from `held` values."""
    overhead_seconds: float = 0.0
    """What recording the step costs under any plan."""
    budget: int | None = None
    max_slowdown: float = math.inf
    refills: bool = True
    """Whether a call that has kept nothing may rebuild what the plan keeps, before backward."""
    has_first_call: bool = True
    """Whether there is such a call at all. Compiled code follows its plan from the start."""
    link: Link | None = None

    @property
    def plain_seconds(self) -> float:
        forward = sum(op.first_run_seconds or op.seconds for op in self.ops)
        return forward + sum(node.seconds for node in self.nodes)


@dataclass(frozen=True, slots=True)
class Plan:
    """What comes out of the forward pass. All else that backward needs is rebuilt."""

    kept: frozenset[int] = frozenset()
    coded: frozenset[int] = frozenset()
    drops: Mapping[int, int] = field(default_factory=dict)
    """How often a value is rebuilt and dropped again before it is held to its last use.

    The default is never. Higher counts give multi-level recomputation.
    """
    offloaded: frozenset[int] = frozenset()
    """The values that wait on the host."""
    resident: frozenset[int] = frozenset()
    """The offloaded weights that stay on the device, each by its first value."""
    leads: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """For how many ops or events each of a value's copies runs beside others: see `transfers`."""

    def keeping(self, value: int) -> Plan:
        """The same, but with this value whole on the device."""
        coded, offloaded = self.coded - {value}, self.offloaded - {value}
        return replace(self, kept=self.kept | {value}, coded=coded, offloaded=offloaded)

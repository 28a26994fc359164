"""A `Problem` as the flat arrays that compiled code reads, and that code's scratch space.

A search runs thousands of simulations, so they are compiled by Numba and allocate nothing. Each
dataclass becomes a row of a record array. Their tuples of values are laid end to end in `edges`,
and a row has the offsets at which its own begin:

    Op(inputs=(3, 5), overwrites=(5,), outputs=(6,))
    edges    ... 3 5 5 6 ...                                  from offset 10
    row      inputs=10, overwrites=12, outputs=13, end=14
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from memfit.plan.problem import Code, Link, Problem

Array = NDArray[Any]

ABSENT, WHOLE, CODE = 0, 1, 2
"""A value's forms: not at hand, at hand as it is, or at hand as its code."""
COPY = 3
"""In place of a form among the frees: the value is copied before that event."""
AWAY, RESIDENT = 4, 5
"""Two more forms: on the host, and for an offloaded weight, on the device from call to call."""
NO_WEIGHT = -1
LEADS = 4
"""For each value: one in the forward pass, and those of its first, second and later fetches."""
NO_PRODUCER = -1
"""The producer of a value that no op can rebuild, and that must be saved."""


def _record(**fields: str) -> np.dtype[Any]:
    named = [(name, kind) for kind, names in fields.items() for name in names.split()]
    return np.dtype(named, align=True)


# A `forced` value is at hand after the forward pass whatever the plan says.
_VALUE = _record(
    i8="bytes code_bytes code_workspace",
    f8="copy_seconds encode_seconds decode_seconds sending_seconds",
    i4="producer released like weight",
    b1="exact keepable forced can_leave is_pageable shares_resident",
)
# The last four fields bound an op's inputs, overwritten inputs and outputs in `edges`.
_OP = _record(
    i8="workspace before during", f8="seconds first_seconds", i4="inputs overwrites outputs end"
)
# A node's `seconds` run from its start to that of the next one.
_NODE = _record(
    i8="approach waiting running", f8="seconds", i4="fetches needs end overwrites", b1="may_write"
)
# A value during `trace`. `born` is the event since which it is at hand (0 from the start, -1 if it
# is not), `last` the last event that read it, `replayed` the last replay that did, and
# `overwritten` a replay that wrote over it.
# `builds` counts its rebuilds, and `used` says whether keeping it served anything. The `code_`
# fields also stand for the host's copy of a value that `is_away`. That is `exact`, like some codes.
# One that `is_shared` lies in a resident weight's memory. The caller of `trace` sets that.
_STATE = _record(
    i4="born last replayed overwritten code_born code_last builds fetches last_fetch",
    b1="used is_away exact is_shared",
)
# Bytes that are `gained` as the event starts, `lost` as it ends, and `extra` only while it runs.
_EVENT = _record(i8="gained lost extra", i4="kind subject")
_FREE = _record(i4="event value form")
# One copy over the link. It may `start` at `earliest`, and is waited for at `use`.
_TRANSFER = _record(i8="bytes", f8="seconds due delay", i4="value column earliest start use")


class LinkTable(NamedTuple):
    is_used: bool
    seconds_per_byte: float
    pageable_seconds_per_byte: float
    host_bytes: int
    pinned_bytes: int
    by_release: Array
    """The values that can leave, the last to be released first."""
    ceiling: int = 0
    """Copies that are under way may raise the level so far, or else to the plan's own peak."""
    pace: float = 1.0
    """A factor on the seconds of all ops and nodes."""


class Tables(NamedTuple):
    values: Array
    ops: Array
    """One more than the problem has: the last stands for the return from the forward pass."""
    nodes: Array
    edges: Array
    ballast: int
    refills: bool
    link: LinkTable


class Scratch(NamedTuple):
    states: Array
    events: Array
    frees: Array
    marks: Array  # by op: the last turn of `trace` that queued it
    queue: Array  # the ops to replay in this turn
    temporaries: Array  # the values to drop after this turn
    added: Array  # by forward op: the bytes that are kept from there on
    encoding: Array  # by forward op: the bytes that encoding takes just before it
    first_forms: Array  # by value: its form after a first call's forward pass
    refill: Array  # by value: the form that such a call then brings it into
    op_levels: Array  # by forward op: the bytes while it runs
    event_levels: Array  # the same by event
    times: Array  # by op or event: when it starts, if nothing waits for the link
    transfers: Array
    leads: Array  # by value: those that the last simulation has chosen


def tabulate(problem: Problem) -> Tables:
    edges: list[int] = []

    def bounds(*groups: tuple[int, ...]) -> list[int]:
        starts = [len(edges)]
        for group in groups:
            edges.extend(group)
            starts.append(len(edges))
        return starts

    producers = [NO_PRODUCER] * len(problem.values)
    ops = []
    for index, op in enumerate(problem.ops):
        for output in op.outputs:
            producers[output] = index
        spans = bounds(op.inputs, op.overwrites, op.outputs)
        seconds = op.seconds, op.first_run_seconds or op.seconds
        ops.append((op.workspace, op.before, op.after + op.workspace, *seconds, *spans))
    ops.append((0, problem.returned, problem.returned, 0.0, 0.0, *bounds((), (), ())))
    nodes = []
    approaches = [node.approach_seconds for node in problem.nodes[1:]]
    for node, following in zip(problem.nodes, [*approaches, 0.0], strict=False):
        target = node.overwrites
        target = -1 if target is None or problem.values[target].held else target
        levels = node.approach, node.waiting, node.running
        duration = node.seconds - node.approach_seconds + following
        nodes.append((*levels, duration, *bounds(node.fetches, node.needs), target, node.may_write))

    link = problem.link or Link(0.0, 0.0)
    values: list[tuple[Any, ...]] = []
    for value, producer in zip(problem.values, producers, strict=True):
        code = value.code or Code(0, exact=False)
        sizes = value.nbytes, code.nbytes, code.workspace
        costs = value.copy_seconds, code.encode_seconds, code.decode_seconds
        flags = code.exact, value.keepable, value.survives or producer == NO_PRODUCER
        like = len(values) if value.like is None else value.like
        weight = NO_WEIGHT if value.weight is None else value.weight
        places = producer, value.released, like, weight
        can_leave = link.host_bytes > 0 and value.sending_seconds is not None and not value.survives
        can_leave &= value.weight is None
        sending = value.sending_seconds or 0.0
        on_host = can_leave, value.is_pageable, value.shares_resident
        values.append((*sizes, *costs, sending, *places, *flags, *on_host))
    rows = np.array(values, _VALUE)
    return Tables(
        rows,
        np.array(ops, _OP),
        np.array(nodes, _NODE),
        np.array(edges, np.uint32),
        problem.ballast,
        problem.refills,
        _link_table(link, rows),
    )


def _link_table(link: Link, values: Array) -> LinkTable:
    leaving = np.flatnonzero(values["can_leave"])
    by_release = leaving[np.argsort(-values["released"][leaving], kind="stable")]
    return LinkTable(
        is_used=bool(len(leaving) or (values["weight"] != NO_WEIGHT).any()),
        seconds_per_byte=float(link.seconds_per_byte),
        pageable_seconds_per_byte=float(link.pageable_seconds_per_byte),
        host_bytes=link.host_bytes,
        pinned_bytes=link.pinned_bytes,
        by_release=by_release.astype(np.int32),
    )


def allocate(tables: Tables, passes: int) -> Scratch:
    """Room for a backward pass that replays the forward pass about `passes` times over."""
    values, ops = len(tables.values), len(tables.ops)
    room = passes * (ops + values) + 2 * len(tables.nodes) + len(tables.edges) + 8
    link_room = room if tables.link.is_used else 0
    return Scratch(
        states=np.zeros(values, _STATE),
        events=np.zeros(room, _EVENT),
        frees=np.zeros(room + 2 * values, _FREE),
        marks=np.zeros(ops, np.int32),
        queue=np.zeros(ops, np.int32),
        temporaries=np.zeros(values, np.uint32),
        added=np.zeros(ops + 2, np.int64),
        encoding=np.zeros(ops + 2, np.int64),
        first_forms=np.zeros(values, np.int8),
        refill=np.zeros(values, np.int8),
        op_levels=np.zeros(ops, np.int64),
        event_levels=np.zeros(link_room, np.int64),
        times=np.zeros(link_room, np.float64),
        transfers=np.zeros(link_room, _TRANSFER),
        leads=np.zeros((values, LEADS), np.int32),
    )

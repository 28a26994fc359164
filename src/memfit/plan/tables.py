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

from memfit.plan.problem import Code, Problem

Array = NDArray[Any]

ABSENT, WHOLE, CODE = 0, 1, 2
"""A value's forms: not at hand, at hand as it is, or at hand as its code."""
COPY = 3
"""In place of a form among the frees: the value is copied before that event."""
NO_PRODUCER = -1
"""The producer of a value that no op can rebuild, and that must be saved."""


def _record(**fields: str) -> np.dtype[Any]:
    named = [(name, kind) for kind, names in fields.items() for name in names.split()]
    return np.dtype(named, align=True)


# A `forced` value is at hand after the forward pass whatever the plan says.
_VALUE = _record(
    i8="bytes code_bytes code_workspace",
    f8="copy_seconds encode_seconds decode_seconds",
    i4="producer released like",
    b1="exact keepable forced",
)
# The last four fields bound an op's inputs, overwritten inputs and outputs in `edges`.
_OP = _record(i8="workspace before during", f8="seconds", i4="inputs overwrites outputs end")
_NODE = _record(i8="approach waiting running", i4="needs end overwrites", b1="may_write")
# A value during `trace`. `born` is the event since which it is at hand (0 from the start, -1 if it
# is not), `last` the last event that read it, `replayed` the last replay that did, and
# `overwritten` a replay that wrote over it.
# `builds` counts its rebuilds, and `used` says whether keeping it served anything.
_STATE = _record(i4="born last replayed overwritten code_born code_last builds", b1="used")
# Bytes that are `gained` as the event starts, `lost` as it ends, and `extra` only while it runs.
_EVENT = _record(i8="gained lost extra", i4="kind subject")
_FREE = _record(i4="event value form")


class Tables(NamedTuple):
    values: Array
    ops: Array
    """One more than the problem has: the last stands for the return from the forward pass."""
    nodes: Array
    edges: Array
    ballast: int
    refills: bool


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
        ops.append((op.workspace, op.before, op.after + op.workspace, op.seconds, *spans))
    ops.append((0, problem.returned, problem.returned, 0.0, *bounds((), (), ())))
    nodes = []
    for node in problem.nodes:
        target = node.overwrites
        target = -1 if target is None or problem.values[target].held else target
        levels = node.approach, node.waiting, node.running
        nodes.append((*levels, *bounds(node.needs), target, node.may_write))

    values: list[tuple[Any, ...]] = []
    for value, producer in zip(problem.values, producers, strict=True):
        code = value.code or Code(0, exact=False)
        sizes = value.nbytes, code.nbytes, code.workspace
        costs = value.copy_seconds, code.encode_seconds, code.decode_seconds
        flags = code.exact, value.keepable, value.survives or producer == NO_PRODUCER
        like = len(values) if value.like is None else value.like
        values.append((*sizes, *costs, producer, value.released, like, *flags))
    return Tables(
        np.array(values, _VALUE),
        np.array(ops, _OP),
        np.array(nodes, _NODE),
        np.array(edges, np.uint32),
        problem.ballast,
        problem.refills,
    )


def allocate(tables: Tables, passes: int) -> Scratch:
    """Room for a backward pass that replays the forward pass about `passes` times over."""
    values, ops = len(tables.values), len(tables.ops)
    room = passes * (ops + values) + 2 * len(tables.nodes) + len(tables.edges) + 8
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
    )

"""Which values lie close together, and which play the same part in repeated layers.

In three layers of `gelu(linear(x))`, with values 0 to 5:

    neighbours    0-1  1-2  2-3  3-4  4-5      one op apart
    peers         0 2 4    1 3 5               made and read by ops that look alike

What is good for one value is often good for its peers, so the annealer can change many at once.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from memfit.plan.simulator import Simulator
from memfit.plan.tables import NO_PRODUCER, Array

NEIGHBOURS = 6


class Relatives(NamedTuple):
    neighbours: Array
    """For each value, some of those that are one op away. Rows repeat to fill the width."""
    peers: Array
    """For each value, the next and the previous peer, or itself at the end of the line.

    The first two columns go by structure alone, and the other two also by sizes and costs.
    """


def relatives_of(simulator: Simulator) -> Relatives:
    values, ops = simulator.tables.values, simulator.tables.ops
    pairs = [
        (v, result) for op in simulator.problem.ops for v in op.inputs for result in op.outputs
    ]
    links = np.array(pairs, np.int32).reshape(-1, 2)
    links = links[values["producer"][links[:, 0]] != NO_PRODUCER]
    makers = ops[values["producer"]]
    place = np.arange(len(values)) - simulator.tables.edges.take(makers["outputs"], mode="clip")
    traits = place, makers["end"] - makers["outputs"], makers["outputs"] > makers["overwrites"]
    shape = _labels(*traits, values["code_bytes"] > 0, simulator.needed, values["forced"])
    loose = _with_surroundings(_with_surroundings(shape, links), links)
    strict = _with_surroundings(_labels(shape, values["bytes"], makers["seconds"]), links)
    peers = np.stack([*_lines(loose), *_lines(strict)], axis=1)
    return Relatives(_neighbours(links, len(values)), peers)


def _neighbours(links: Array, count: int) -> Array:
    owners, others = links.ravel(), links[:, ::-1].ravel()
    others = np.append(others[np.argsort(owners, kind="stable")], 0)
    degrees = np.bincount(owners, minlength=count)[:, None]
    places = np.cumsum(degrees)[:, None] - degrees + np.arange(NEIGHBOURS) % np.maximum(degrees, 1)
    return np.where(degrees > 0, others[places], np.arange(count)[:, None]).astype(np.int32)


def _labels(*columns: Array) -> Array:
    """A number for each row, equal for equal rows."""
    labels: Array = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        ranks = np.unique(column, return_inverse=True)[1]
        labels = np.unique(labels * len(labels) + ranks, return_inverse=True)[1]
    return labels


def _with_surroundings(labels: Array, links: Array) -> Array:
    """Tell equal labels apart by the highest label among each value's inputs, and its results."""
    inputs, results = np.full((2, len(labels)), -1)
    np.maximum.at(inputs, links[:, 1], labels[links[:, 0]])
    np.maximum.at(results, links[:, 0], labels[links[:, 1]])
    return _labels(labels, inputs, results)


def _lines(labels: Array) -> tuple[Array, Array]:
    """For each value, the next and the previous one with its label."""
    order = np.argsort(labels, kind="stable")
    alike = labels[order[:-1]] == labels[order[1:]]
    earlier, later = order[:-1][alike], order[1:][alike]
    following, preceding = np.tile(np.arange(len(labels), dtype=np.int32), (2, 1))
    following[earlier], preceding[later] = later, earlier
    return following, preceding

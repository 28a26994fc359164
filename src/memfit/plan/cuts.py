"""Which values are best saved, if each byte has a price in seconds and no op is replayed twice.

That is a minimum cut, and so can be solved exactly. Each price gives a plan to start from:

    price    saved, of  x → linear → gelu → linear
    low      all that backward reads
    medium   the products' results, while gelu is replayed
    high     `x` alone
"""

from __future__ import annotations

import numpy as np

from memfit.plan.simulator import Simulator
from memfit.plan.starts import cost_per_byte
from memfit.plan.tables import NO_PRODUCER, Array

PRICES = 28
RAMP = 1.6
"""The first values cost so much more than the last. Equal layers then change sides one by one."""
UNITS = 2**29
"""SciPy's capacities are 32-bit integers. Replaying every op costs so many."""


def cheapest_cuts(simulator: Simulator) -> list[tuple[Array, Array]]:
    """Pairs of masks: the values to keep, and those to code."""
    sizes = simulator.tables.values["bytes"] * (simulator.free & ~simulator.is_weight)
    if simulator.cuts or not sizes.any():
        return simulator.cuts
    # By bytes, or the many tiny values would set the range.
    costs = cost_per_byte(simulator) + 1e-18
    order = np.argsort(costs, kind="stable")
    shares = np.cumsum(sizes[order]) / sizes.sum()
    cheap, dear = costs[order[np.searchsorted(shares, [0.1, 0.98])]]
    network = _Network(simulator)
    found = [network.cut(price) for price in np.geomspace(cheap, 4 * dear, PRICES)]
    simulator.cuts += {kept.tobytes(): (kept, coded) for kept, coded in found}.values()
    return simulator.cuts


class _Network:
    """A vertex on the source's side is a value that backward has to have, or an op that it replays.

    source ──► each value that a node reads     cut: it is coded, if it can be
    value ──► its op                            cut: it is saved
    op ──► its inputs                           never cut
    op ──► sink                                 cut: it is replayed
    """

    def __init__(self, simulator: Simulator) -> None:
        self._values, self._ops = values, ops = simulator.tables.values, simulator.tables.ops
        self._source, self._sink = len(values) + len(ops), len(values) + len(ops) + 1
        self._needed = np.flatnonzero(simulator.needed & ~values["forced"])
        self._made = np.flatnonzero((values["producer"] != NO_PRODUCER) & ~values["forced"])
        reads = [(index, v) for index, op in enumerate(simulator.problem.ops) for v in op.inputs]
        readers, read = np.array(reads, np.int64).reshape(-1, 2).T
        every_op, makers = np.arange(len(ops)), values["producer"][self._made]
        tails = np.full(len(self._needed), self._source), self._made
        heads = self._needed, len(values) + makers
        self._tails = np.concatenate([*tails, len(values) + readers, len(values) + every_op])
        self._heads = np.concatenate([*heads, read, np.full(len(ops), self._sink)])
        self._reads = len(reads)
        self._can_be_saved = simulator.free & ~simulator.is_weight

    def cut(self, price: float) -> tuple[Array, Array]:
        # SciPy takes a third of a second to import, and small problems do without it.
        from scipy.sparse import csgraph, csr_array

        values = self._values
        prices = price * np.geomspace(RAMP, 1, len(values))
        saving = prices * values["bytes"] + values["copy_seconds"]
        coding = prices * values["code_bytes"] + values["encode_seconds"] + values["decode_seconds"]
        seconds = [
            np.where(values["code_bytes"] > 0, coding, np.inf)[self._needed],
            np.where(self._can_be_saved, saving, np.inf)[self._made],
            np.full(self._reads, np.inf),
            self._ops["seconds"],
        ]
        scale = UNITS / (self._ops["seconds"].sum() + 1e-12)
        capacities = np.minimum(np.concatenate(seconds) * scale + 1, 2 * UNITS).astype(np.int32)
        ends = self._tails.astype(np.int32), self._heads.astype(np.int32)
        graph = csr_array((capacities, ends), shape=(self._sink + 1, self._sink + 1))
        residual = graph - csgraph.maximum_flow(graph, self._source, self._sink).flow
        residual.eliminate_zeros()
        reached = np.zeros(self._sink + 1, np.bool_)
        reached[csgraph.breadth_first_order(residual, self._source, return_predecessors=False)] = 1
        is_wanted, is_replayed = reached[: len(values)], reached[len(values) + values["producer"]]
        coded = np.zeros(len(values), np.bool_)
        coded[self._needed] = ~is_wanted[self._needed]
        return is_wanted & ~is_replayed, coded

"""One call's copies to and from the host, and the weights that stay on the device between calls.

In backward the schedule says when each fetch starts. The forward pass has a `Timetable` for that:

    before op 40    start fetching the weight that op 52 reads
    before op 47    the model has let go of value 31, so start sending it
    before op 58    value 31 lands, and only now is its memory free

A call without a plan sends only what it can't recompute, and lets each copy land at once.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import UntypedStorage

from memfit.device import host_weights
from memfit.device.host_weights import WeightPart
from memfit.device.link import LEAST_SENT_BYTES, HostCopy, Transfer, has_link, link_of
from memfit.plan import Plan, Problem
from memfit.rules import Storage, Stored
from memfit.tape.records import OpRecord


class OnHost(Storage):
    """Its payload is a `HostCopy`. `Traffic.send` is the way to put without waiting."""

    exact: ClassVar[bool] = True

    def stored_bytes(self, nbytes: int) -> int:
        return 1

    def put(self, data: UntypedStorage) -> HostCopy | None:
        if copy := self.sample(data.nbytes(), data.device):
            copy.start_sending(data).land()
        return copy

    def get(self, payload: HostCopy, nbytes: int) -> UntypedStorage:
        return payload.fetch()

    def sample(self, nbytes: int, device: torch.device) -> HostCopy | None:
        return link_of(device).take(nbytes)


ON_HOST = OnHost()


def can_leave(nbytes: int, device: torch.device) -> bool:
    return nbytes >= LEAST_SENT_BYTES and has_link(device)


def weight_read_by(op: OpRecord) -> str | None:
    """The name of the offloaded weight, if this op fetches one."""
    return op.args[0] if op.func is host_weights.FETCH_WEIGHT and op.args else None


@dataclass(slots=True)
class Stop:
    """What happens just before one op, in this order."""

    sends: list[int] = field(default_factory=list)
    landings: list[int] = field(default_factory=list)
    fetches: list[int] = field(default_factory=list)


class Timetable(NamedTuple):
    stops: Mapping[int, Stop]
    weights: Mapping[int, str]
    """For each value that is fetched from a weight, the name of that."""
    residents: frozenset[str]
    sent_bytes: int
    host_limit: int

    @staticmethod
    def of(plan: Plan, problem: Problem, steps: Iterable[OpRecord], host_limit: int) -> Timetable:
        stops, weights = defaultdict[int, Stop](Stop), {}
        for value in sorted(plan.offloaded):
            released = problem.values[value].released
            stops[released].sends.append(value)
            stops[released + plan.leads.get(value, (0,))[0]].landings.append(value)
        for index, step in enumerate(steps if problem.link else ()):
            if name := weight_read_by(step):
                weights[value := step.outputs[0]] = name
                if lead := plan.leads.get(value, (0,))[0]:
                    stops[index - lead].fetches.append(value)
        residents = frozenset(weights[value] for value in plan.resident)
        sent_bytes = sum(problem.values[value].nbytes for value in plan.offloaded)
        return Timetable(dict(stops), weights, residents, sent_bytes, host_limit)


NO_TRANSFERS = Timetable({}, {}, frozenset(), 0, 0)


class Residents:
    """The weights that one optimized model's plans have let stay on the device."""

    def __init__(self) -> None:
        self._parts = weakref.WeakSet[WeightPart]()

    def change_to(self, names: Iterable[str]) -> None:
        """Others leave now. New ones stay when they are next fetched, which costs no copy."""
        wanted = set(filter(None, map(host_weights.part_named, names)))
        for part in set(self._parts) - wanted:
            part.may_stay = False
            part.evict()
        for part in wanted:
            part.may_stay = True
        self._parts = weakref.WeakSet(wanted)

    @property
    def nbytes(self) -> int:
        return sum(part.resident.nbytes for part in self._parts if part.resident is not None)


class Traffic:
    def __init__(self) -> None:
        self.residents = Residents()
        self.host_limit: int | None = None
        """Set under `offload=True`. It is 0 for the default."""
        self._timetable, self._coming = NO_TRANSFERS, 0
        self._sending: dict[int, Transfer] = {}
        self._fetching: dict[int, Transfer] = {}

    def follow(self, timetable: Timetable) -> None:
        if timetable is not self._timetable:
            self._timetable, self._coming = timetable, timetable.sent_bytes
            self.settle()
        if timetable.weights or host_weights.any_exist():
            self.residents.change_to(timetable.residents)

    def send(self, value: int, data: UntypedStorage, lands_later: bool) -> Stored | None:
        """None if the host has no room for it."""
        link, nbytes = link_of(data.device), data.nbytes()
        limit = self._timetable.host_limit or self.host_limit or link.pool.default_limit()
        if (copy := link.take(nbytes, self._coming, limit=limit)) is None:
            return None
        self._coming -= nbytes
        transfer = copy.start_sending(data)
        if lands_later:
            self._sending[value] = transfer
        else:
            transfer.land()
        return Stored(ON_HOST, copy, nbytes)

    def before_op(self, stop: Stop) -> None:
        """All but its sends."""
        for value in stop.landings:
            if transfer := self._sending.pop(value, None):
                transfer.land()
        for value in stop.fetches:
            self.start_fetching(value, None)

    def start_fetching(self, value: int, stored: Stored | None) -> None:
        if stored and stored.way is ON_HOST:
            self._fetching[value] = stored.payload.start_fetching()
        elif (name := self._timetable.weights.get(value)) is not None:
            part = host_weights.part_named(name)
            if part and part.resident is None:
                self._fetching[value] = part.copy.start_fetching()

    def land_sends(self) -> None:
        while self._sending:
            self._sending.popitem()[1].land()

    def settle(self) -> None:
        """Also free what was fetched in vain."""
        self.land_sends()
        while self._fetching:
            self._fetching.popitem()[1].land()

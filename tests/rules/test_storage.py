"""A new way to hold values needs no change to the planner, the runtime or the follower."""

from dataclasses import dataclass

import pytest
import torch
from oracle import ACTIVATION, backprop, forms, op_counts, rows, same_as_plain, tower

import memfit
from memfit.layout import flat
from memfit.rules import Storage


@dataclass(frozen=True)
class InPythonBytes(Storage):
    """Out of torch's memory altogether."""

    device: torch.device
    exact = True

    def stored_bytes(self, nbytes):
        return 1

    def put(self, data):
        return flat(data, torch.uint8).cpu().numpy().tobytes()

    def get(self, payload, nbytes):
        on_host = torch.frombuffer(bytearray(payload), dtype=torch.uint8)
        return on_host.to(self.device, copy=True).untyped_storage()

    def sample(self, nbytes, device):
        return bytes(nbytes)


@pytest.fixture(autouse=True)
def _for_every_activation(monkeypatch):
    def way_for(tape, value, rules):
        return InPythonBytes(value.device) if value.nbytes == ACTIVATION else None

    monkeypatch.setattr("memfit.runtime.state.exact_codec", way_for)


def store_all(problem):
    return memfit.plan.Plan(coded=frozenset(v for node in problem.nodes for v in node.needs))


def test_the_numbers_are_plain_and_the_peak_is_low():
    same_as_plain("min", tower, options={"planner": store_all})


def test_nothing_large_is_replayed():
    model, x = memfit.optimize(tower(), planner=store_all), rows()
    backprop(model, x)
    assert op_counts(lambda: backprop(model, x))["addmm"] == 21
    assert forms(model)["code"] == 30

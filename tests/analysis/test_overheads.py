"""Where memfit's own Python is counted, with made-up figures in place of the clock's."""

import math

import pytest
import torch

import memfit
from memfit.analysis import overheads
from memfit.analysis.bench import Bench
from memfit.plan import Plan

pytestmark = pytest.mark.cpu_only("an accelerator's checksums would add to the figures")


def ops_of(function):
    problems = []
    optimized = memfit.optimize(function, planner=lambda p: problems.append(p) or Plan())
    optimized(torch.randn(8, 8, requires_grad=True)).backward()
    problem = problems[0]
    assert problem.overhead_seconds == sum(op.recording_seconds for op in problem.ops)
    return problem.ops


@pytest.fixture
def long_products(monkeypatch):
    """A launch takes 10 units, as does a replay's Python. Only a product's kernel is longer."""
    measured = Bench.cost

    def priced(bench, key, prepare, device):
        slack = 990 if "mm" in str(key[0]) else 0
        return measured(bench, key, prepare, device)._replace(seconds=10 + slack, slack=slack)

    monkeypatch.setattr(Bench, "cost", priced)
    monkeypatch.setattr(Bench, "view_seconds", lambda _: 1)
    prices = overheads.Prices(call=0, op=1, tensor=0, save=100, guard=0, replay=10)
    constants = {"FOLLOWER": prices, "RECORDER": prices, "COLD_FACTOR": 1, "HASHED_BYTES": math.inf}
    constants |= {"QUEUED_REPLAY": 1, "COLD_REPLAY": 1, "COLD_PRODUCT": 1, "MODEL_OP": 0}
    for name, units in constants.items():
        monkeypatch.setattr(overheads, name, units)


def test_python_hides_behind_long_kernels_and_counts_in_full_before_them(long_products):
    exp, sin, product, total = ops_of(lambda x: (x.exp().sin() @ x).sum())
    assert (product.first_run_seconds, product.seconds, product.recording_seconds) == (1e3, 1e3, 0)
    assert (sin.first_run_seconds, sin.seconds) == (10, 20)
    # exp saves its result, which counts towards the op that follows.
    assert [op.recording_seconds for op in (exp, sin, total)] == [1, 201, 0]


def test_the_lead_from_a_long_kernel_is_used_up(long_products):
    def function(x):
        x = x @ x
        for _ in range(10):
            x = x.sin()
        return x.sum()

    # The product leaves a lead of 990 - 201, and each sine takes 10 + 101 of it.
    delays = [op.recording_seconds for op in ops_of(function)]
    assert delays == [0] * 8 + [99, 111, 111, 11]


def test_the_lead_ends_where_the_host_reads_a_result(long_products):
    def function(x):
        x = x @ x
        return x.sin().sum() if x[0, 0].item() else x

    assert [op.recording_seconds for op in ops_of(function)] == [0, 0, 101, 1]

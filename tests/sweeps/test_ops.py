"""PyTorch's own databases of ops and modules, through record, drop and replay."""

import collections
import contextlib
import copy
import itertools

import pytest
import torch
from databases import MODULES, OPS, is_dense, module_samples, op_samples
from oracle import assert_identical, snapshot
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import memfit
from memfit.plan import Plan
from memfit.runtime.native.extension import extension

pytestmark = pytest.mark.filterwarnings("ignore")

NOTICE_A_MODE = {"nn_LinearCrossEntropyLoss"}
"""These take another route under a dispatch mode, which memfit is without its follower."""


class Passive(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def steps(function, inputs, wrap):
    """All that three steps give. The inputs and the results are both saved, and both rebuilt."""
    function = copy.deepcopy(function) if isinstance(function, torch.nn.Module) else function
    weights = list(function.parameters()) if isinstance(function, torch.nn.Module) else []

    def copied(tensor):
        return tensor.clone() if is_dense(tensor) else tensor

    def forward():
        args, kwargs = tree_map_only(torch.Tensor, copied, inputs)
        results = [t for t in tree_leaves(function(*args, **kwargs)) if is_dense(t)]
        return sum(t.sin().sum().real for t in results if t.requires_grad)

    forward, history = wrap(forward), []
    leaves = [t for t in tree_leaves(inputs) if is_dense(t) and t.requires_grad] + weights
    torch.manual_seed(0)
    for _ in range(3):
        loss = forward()
        history.append([loss, torch.autograd.grad(loss, leaves, allow_unused=True)])
    buffers = list(function.buffers()) if isinstance(function, torch.nn.Module) else []
    return snapshot([history, buffers, torch.get_rng_state()])


def under_a_mode(function):
    def run():
        with Passive():
            return function()

    return run


def verdict(function, inputs):
    try:
        expected = steps(function, inputs, lambda f: f)
        assert_identical(steps(function, inputs, lambda f: f), expected)
    except AssertionError:
        return "plain does not repeat"
    except Exception:
        return "plain raises"
    actual = steps(function, inputs, memfit.optimize(planner=lambda problem: Plan()))
    with contextlib.suppress(AssertionError):
        assert_identical(actual, expected)
        return "same"
    assert_identical(actual, steps(function, inputs, under_a_mode))
    return "notices a mode"


def check(case, samples, everything, record_property):
    samples = itertools.islice(samples, None if everything else 6)
    verdicts = collections.Counter(itertools.starmap(verdict, samples))
    record_property("verdicts", dict(verdicts))
    assert not verdicts["notices a mode"] or (case in NOTICE_A_MODE and not extension())
    if not verdicts["same"]:
        pytest.skip(f"nothing to compare: {dict(verdicts)}")


@pytest.mark.sweep(OPS, 60)
def test_op(case, everything, record_property):
    check(case, op_samples(case), everything, record_property)


@pytest.mark.sweep(MODULES, 15)
def test_module(case, everything, record_property):
    check(case, module_samples(case), everything, record_property)

"""PyTorch's own databases of ops and modules, through record, drop and replay."""

import collections
import contextlib
import copy
import itertools
import warnings

import pytest
import torch
from oracle import assert_identical, snapshot
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import memfit
from memfit.plan import Plan

with torch.backends.__allow_nonbracketed_mutation(), warnings.catch_warnings(action="ignore"):
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db
# Importing those forbids setting torch's backend flags, which other tests do.
vars(torch.backends.m)["__allow_nonbracketed_mutation_flag"] = True

pytestmark = pytest.mark.filterwarnings("ignore")

OPS = {
    op.formatted_name: op
    for op in op_db
    if op.supports_autograd and op.supported_backward_dtypes("cpu") & {torch.float32, torch.cfloat}
}
MODULES = {module.formatted_name: module for module in module_db}
NOTICE_A_MODE = {"nn_LinearCrossEntropyLoss"}
"""These take another route under any dispatch mode. docs/compatibility.md lists them."""


class Passive(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def is_dense(tensor):
    return isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided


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
    assert case in NOTICE_A_MODE or not verdicts["notices a mode"]
    if not verdicts["same"]:
        pytest.skip(f"nothing to compare: {dict(verdicts)}")


@pytest.mark.sweep(OPS, 60)
def test_op(case, everything, record_property):
    def samples():
        is_real = torch.float32 in op.supported_backward_dtypes("cpu")
        dtype = torch.float32 if is_real else torch.cfloat
        for sample in op.sample_inputs("cpu", dtype, requires_grad=True):
            inputs = (sample.input, *sample.args), sample.kwargs
            yield op.op, inputs
            if op.inplace_variant and op.supports_inplace_autograd and not sample.broadcasts_input:
                yield op.inplace_variant, inputs

    op = OPS[case]
    check(case, samples(), everything, record_property)


@pytest.mark.sweep(MODULES, 15)
def test_module(case, everything, record_property):
    def samples():
        for training in (True, False) if info.train_and_eval_differ else (True,):
            options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True}
            for sample in info.module_inputs_func(info, **options, training=training):
                if sample.forward_input is not None:
                    made, called = sample.constructor_input, sample.forward_input
                    module = info.module_cls(*made.args, **made.kwargs).train(training)
                    yield module, (called.args, called.kwargs)

    info = MODULES[case]
    check(case, samples(), everything, record_property)

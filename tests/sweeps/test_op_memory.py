"""No op of PyTorch's database takes more memory, forward or backward, than the plan allows for."""

import itertools

import pytest
import torch
from databases import ALL_OPS, is_dense, op_samples
from meter import peak_bytes
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import memfit
from memfit.plan import Plan

pytestmark = pytest.mark.filterwarnings("ignore")

SCALARS = 64
"""Bytes for the loss and its gradient, and for numbers that torch wraps in tensors."""

GENERATOR_STATE = torch.get_rng_state().nbytes
"""A random op on the CPU copies its generator's state for a moment."""
SPARSE = {"to_sparse", "sparse_sampled_addmm"}
"""The budget does not see sparse tensors. docs/limits.md says so."""


@pytest.fixture(autouse=True)
def _no_reseeding(monkeypatch):
    monkeypatch.setattr(
        "torch.testing._internal.common_methods_invocations.wrapper_set_seed",
        lambda op, *args, **kwargs: op(*args, **kwargs),
    )


class RandomOps(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen |= torch.Tag.nondeterministic_seeded in func.tags
        return func(*args, **(kwargs or {}))


def size_of(sample):
    return sum(tensor.numel() for tensor in tree_leaves(sample[1]) if is_dense(tensor))


def excess(function, inputs):
    """How far a planned step's peak is over the plan's, as a share. None if plain torch raises."""
    weight = torch.ones((), requires_grad=True)
    leaves = [weight, *(t for t in tree_leaves(inputs) if is_dense(t) and t.requires_grad)]

    def forward():
        # Copies are dropped, so that the op is measured without the real data at hand.
        args, kwargs = tree_map_only(
            torch.Tensor, lambda t: t.clone() if is_dense(t) else t, inputs
        )
        results = [t for t in tree_leaves(function(*args, **kwargs)) if is_dense(t)]
        return sum((t.sum().real for t in results if t.requires_grad), weight.sin().sin())

    def step(call):
        torch.autograd.grad(call(), leaves, allow_unused=True)

    try:
        step(forward)  # torch leaves out some of its checks under a mode
        with RandomOps() as random_ops:
            step(forward)
    except Exception:
        return None
    allowed = SCALARS + GENERATOR_STATE * random_ops.seen
    optimized = memfit.optimize(forward, planner=lambda problem: Plan())
    step(optimized)
    peak = peak_bytes(lambda: step(optimized))
    return max(peak - allowed, 0) / memfit.report(optimized).planned_bytes - 1


@pytest.mark.sweep(ALL_OPS.keys() - SPARSE, 20)
def test_op(case, everything):
    samples = sorted(itertools.islice(op_samples(case), 200), key=size_of, reverse=True)
    # Spread over the larger half, since neighbours tend to take the same route.
    chosen = samples[: len(samples) // 2 + 1 : len(samples) // (10 if everything else 4) + 1]
    found = [share for share in itertools.starmap(excess, chosen) if share is not None]
    if not found:
        pytest.skip("plain torch raises")
    assert max(found) <= 0.02, [round(share, 2) for share in found]

"""Random programs with views, writes in place and random ops, each under a random plan."""

import random

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_identical, outside_view, random_state, snapshot

import memfit
from memfit.plan import Plan

SIDE = 16


class OutsideScale(torch.autograd.Function):
    """Doubles its input in place, through NumPy."""

    @staticmethod
    def forward(ctx, x):
        outside_view(x)[...] *= 2
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def assign_rows(a, b):
    a[2:5] = b[:3] + 1
    return a


def edit_data(a, b):
    a.data.clamp_(-1, 1)
    return a


def gates(a, b):
    first, second = (a + b).unsafe_chunk(2, dim=1)
    return torch.cat([first.sigmoid_(), second.tanh_()], dim=1)


OPS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a @ b / SIDE,
    lambda a, b: a.sin(),
    lambda a, b: a.relu(),
    lambda a, b: F.relu6(a + 3, inplace=True),
    lambda a, b: a.t(),
    lambda a, b: a[3:4].expand(SIDE, SIDE) * b,
    lambda a, b: F.dropout(a, 0.4),
    lambda a, b: a * torch.rand_like(b),
    lambda a, b: F.leaky_relu(a) * b,
    lambda a, b: F.batch_norm(a.reshape(-1, 2), None, None, training=True).view(SIDE, SIDE),
    lambda a, b: F.layer_norm(a, (SIDE,)),
    lambda a, b: F.max_pool2d(a[None], 3, 1, 1)[0],
    lambda a, b: a.sort().values,
    lambda a, b: (torch.complex(a, b).conj() * torch.complex(b, a)).imag.sin(),
    lambda a, b: a * b.detach(),
    lambda a, b: OutsideScale.apply(a + b),
    gates,
    # These write to a value that other ops may have read or saved.
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.add_(b.cos()),
    lambda a, b: a.relu_(),
    assign_rows,
    edit_data,
]
STEPS = st.tuples(st.integers(0, len(OPS) - 1), st.integers(1, 4), st.integers(1, 6))


def run(program, x):
    values = [x * 1]
    for op, *back in program:
        values.append(OPS[op](*(values[-min(steps, len(values))] for steps in back)))
    return values[-1].sin().sum(), values[len(values) // 2].cos().sum()


def train(function, program, backward):
    torch.manual_seed(0)
    history = []
    for _ in range(3):  # the first call, the one that leaves precedents, and one that repeats them
        x = torch.randn(SIDE, SIDE, requires_grad=True)
        try:
            last, middle = function(program, x)
            if backward == "together":
                (last + middle).backward()
            elif backward == "middle alone":
                middle.backward()
            else:
                middle.backward(retain_graph=True)
                last.backward()
        except RuntimeError as error:
            return "overwritten" if "modified by an inplace" in str(error) else str(error)
        history.append([last, middle, x.grad, random_state()])
    return snapshot(history)


@settings(max_examples=400)
@given(
    st.lists(STEPS, min_size=2, max_size=14),
    st.sampled_from(["together", "middle alone", "in turn"]),
    st.booleans(),
    st.integers(0, 1000),
)
def test_any_program_under_any_plan_is_the_same_as_plain(program, backward, recompute, seed):
    def random_plan(problem):
        dice, values = random.Random(seed), range(len(problem.values))
        kept, coded, dropped = ([v for v in values if dice.random() < p] for p in (0.25, 0.7, 0.4))
        return Plan(frozenset(kept), frozenset(coded), {v: dice.randint(1, 3) for v in dropped})

    actual = train(
        memfit.optimize(run, recompute=recompute, planner=random_plan), program, backward
    )
    assert_identical(actual, train(run, program, backward))

"""Random programs on square matrices, with views, writes in place and random ops."""

import random

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from oracle import outside_view

from memfit.plan import Plan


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
    lambda a, b: a @ b / len(a),
    lambda a, b: a.sin(),
    lambda a, b: a.relu(),
    lambda a, b: F.relu6(a + 3, inplace=True),
    lambda a, b: a.t(),
    lambda a, b: a[3:4].expand_as(b) * b,
    lambda a, b: F.dropout(a, 0.4),
    lambda a, b: a * torch.rand_like(b),
    lambda a, b: F.leaky_relu(a) * b,
    lambda a, b: F.batch_norm(a.reshape(-1, 2), None, None, training=True).view(a.shape),
    lambda a, b: F.layer_norm(a, (len(a),)),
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


def random_planner(seed):
    def plan(problem):
        dice, values = random.Random(seed), range(len(problem.values))
        kept, coded, dropped = ([v for v in values if dice.random() < p] for p in (0.25, 0.7, 0.4))
        return Plan(frozenset(kept), frozenset(coded), {v: dice.randint(1, 3) for v in dropped})

    return plan

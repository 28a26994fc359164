"""The native follower: it is used, it runs little Python, and it can be left at any moment."""

import contextlib
import dataclasses
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import (
    IN_PLACE,
    assert_identical,
    backprop,
    loss_of,
    outside_view,
    random_state,
    rows,
    same_as_plain,
    snapshot,
    step_peak,
    tower,
)
from programs import OPS, STEPS, random_planner, run
from torch import nn

import memfit
from memfit.plan import Plan
from memfit.runtime import backward
from memfit.runtime.forward import current_hooks
from memfit.runtime.native.deoptimize import deoptimize

pytestmark = pytest.mark.needs_follower


def mixed():
    return nn.Sequential(nn.BatchNorm1d(64), nn.ReLU(True), nn.Dropout(), nn.ReLU6(), nn.GELU())


@pytest.mark.parametrize("options", [{"budget": "min"}, {"budget": 0.7}, {"recompute": False}])
def test_planned_steps_record_nothing_at_any_size(options):
    model, frames = memfit.optimize(tower(mixed, 3), **options), []
    model[0].register_forward_hook(lambda *_: frames.append(current_hooks().state))
    for count in (1024, 1024, 1000, 900, 950):
        backprop(model, torch.randn(count, 64))
    del frames[2]  # under a share, the first new size shows how sizes follow the inputs
    assert [bool(frame.tape.ops) for frame in frames] == [True, False, False, False]


@pytest.mark.parametrize("exact", [True, False])
def test_a_call_with_tiles_is_followed_to_its_end(exact):
    body, head, states = tower(depth=2), nn.Linear(4, 4000, bias=False), []
    x, labels = torch.randn(1024, 64), torch.randint(4000, (1024,))

    @memfit.optimize(budget="min", exact=exact, max_slowdown=100)
    def loss_of_rows():
        states.append(current_hooks().state)
        return F.cross_entropy(head(body(x)), labels)

    for _ in range(5):
        loss_of_rows().backward()
    assert "tiled" in {row.form for row in memfit.report(loss_of_rows).rows}
    assert not states[-1].tape.ops


@pytest.mark.cpu_only("the simulated device's own kernels run Python")
def test_a_planned_forward_pass_runs_no_python_for_an_op():
    def python_calls(depth):
        model, x, calls = memfit.optimize(tower(depth=depth), budget="min"), rows(), []
        for _ in range(3):
            backprop(model, x)
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        try:
            model(x)
        finally:
            sys.setprofile(None)
        return sum(code.co_filename.startswith(memfit.__path__[0]) for code in calls)

    assert python_calls(20) <= python_calls(5)


def outcomes(function, calls, backward=lambda last, middle: (last + middle).backward()):
    torch.manual_seed(0)
    history = []
    for side, *args in calls:
        x = torch.randn(side, side, requires_grad=True)
        try:
            results = function(*args, x)
            backward(*results)
            history.append([results, x.grad, random_state()])
        except RuntimeError as error:
            history.append("overwritten" if "modified by an inplace" in str(error) else str(error))
    return snapshot(history)


PROGRAMS = st.lists(STEPS, min_size=2, max_size=10)


@settings(max_examples=80)
@given(PROGRAMS, STEPS, st.integers(0, 9), st.booleans(), st.integers(0, 1000))
def test_a_call_may_differ_from_its_trace_at_any_op(program, step, place, is_planned, seed):
    other = [*program[:place], step, *program[place + 1 :]]
    calls = [(16, program), (16, program), (14, program), (16, other), (12, other), (16, program)]
    options = {"planner": random_planner(seed)} if is_planned else {"budget": "min"}
    assert_identical(outcomes(memfit.optimize(run, **options), calls), outcomes(run, calls))


# None of these shows as an op.
MISCHIEF = {
    "write": lambda t, other, kept: outside_view(t).fill(0.5),
    "rebind": lambda t, other, kept: setattr(t, "data", other.detach()),
    "transpose": lambda t, other, kept: setattr(t, "data", t.data.t()),
    "count a version": lambda t, other, kept: torch.autograd.graph.increment_version(t),
    "keep": lambda t, other, kept: kept.append(t),
    "keep an alias": lambda t, other, kept: kept.append(t.detach()),
}


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from([0, 1, 2, 3, 4, 8, 10, 12]), min_size=3, max_size=8),
    st.sampled_from(sorted(MISCHIEF)),
    st.integers(0, 7),
    st.integers(0, 1),
    st.integers(0, 1000),
)
def test_what_no_op_shows_may_begin_in_any_call(ops, name, place, which, seed):
    def program(is_on, x):
        a, b, kept = x * 1, x * 2, []
        for index, op in enumerate(ops):
            a, b = OPS[op](a, b), a
            if is_on and index == place % len(ops):
                MISCHIEF[name](*((a, b) if which else (b, a)), kept)
        results = a.sin().sum(), b.cos().sum()
        for tensor in kept:
            outside_view(tensor).fill(0.25)
        return results

    calls = [(16, False), (16, False), (16, True), (16, False)]
    optimized = memfit.optimize(program, planner=random_planner(seed))
    assert_identical(outcomes(optimized, calls), outcomes(program, calls))


@contextlib.contextmanager
def leaving_at(turn):
    take_turn, left = backward.take_turn, [turn]

    def counted(*args):
        left[0] -= 1
        return take_turn(*args) if left[0] >= 0 else "the test says so"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backward, "take_turn", counted)
        yield


@pytest.mark.parametrize("count", [1024, 1000])
def test_leaving_changes_neither_the_numbers_nor_the_plan(count):
    class Leaving(nn.Module):
        is_on = False

        def forward(self, x):
            if self.is_on:
                deoptimize(current_hooks().state, "the test says so")
            return x

    def gradients():
        torch.manual_seed(1)
        return snapshot(torch.autograd.grad(loss_of(model(x)), list(model.parameters())))

    parts = lambda: [each for part in mixed() for each in (part, Leaving())]  # noqa: E731
    model, x = tower(lambda: nn.Sequential(*parts()), 2), torch.randn(count, 64)
    expected = gradients()
    memfit.optimize(model, budget="min")
    step_peak(model, rows())
    peak = step_peak(model, x)
    for module in (each for each in model.modules() if isinstance(each, Leaving)):
        module.is_on = True
        assert_identical(gradients(), expected)
        assert step_peak(model, x) <= 1.02 * peak
        module.is_on = False
        gradients()
    for turn in range(12):
        with leaving_at(turn):
            assert_identical(gradients(), expected)
    assert memfit.report(model).plans_made == 1


def described(frame):
    """All that the tape and the saved tensors say, apart from how they were recorded."""
    own = {"generator", "arguments"}
    ops = [
        {f.name: getattr(op, f.name) for f in dataclasses.fields(op) if f.name not in own}
        for op in frame.tape.ops
    ]
    values = [dataclasses.astuple(value) for value in frame.tape.values]
    buffers = [(b.nbytes, b.allocated_at, b.value.index) for b in frame.tape.buffers]
    saves = [(s.buffer.value.index, s.layout, s.offset, s.need) for s in frame.live_saves()]
    return ops, values, buffers, saves


@settings(max_examples=40)
@given(PROGRAMS, st.sampled_from([16, 14]))
def test_the_follower_and_the_recorder_reach_the_same_state(program, side):
    def state_after(sides, is_native=True):
        frames = []

        def noting(x):
            frames.append(current_hooks().state)
            return run(program, x)

        optimized = memfit.optimize(noting, budget="min")
        with pytest.MonkeyPatch.context() as patch:
            if not is_native:
                patch.setattr("memfit.runtime.listening.extension", lambda: None)
            for each in sides:
                results = optimized(torch.randn(each, each, requires_grad=True))
                deoptimize(frames[-1], "the test says so")
                found = described(frames[-1])
                with contextlib.suppress(RuntimeError):
                    sum(results).backward()
        return found

    reference = state_after([side], is_native=False)
    assert state_after([side]) == reference
    ops, values, *rest = state_after([16, side])
    assert (ops, len(values), *rest) == (reference[0], len(reference[1]), *reference[2:])


def test_a_trace_that_keeps_missing_is_replaced():
    frames = []

    def program(limit, x):
        frames.append(current_hooks().state)
        return F.hardtanh(x.sin(), 0, limit).exp().sum()

    optimized = memfit.optimize(program, planner=lambda problem: Plan())
    for limit in [0.5] * 2 + [0.25] * 8:
        optimized(limit, rows().requires_grad_()).backward()
    assert [bool(frame.tape.ops) for frame in frames[1:3] + frames[-2:]] == [
        False,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_weight_that_the_plan_does_not_read_is_guarded_for_a_second_pass(is_changed):
    model, x = tower(depth=3), rows()
    loss_of(model(x)).backward()
    expected, bias = snapshot(model[0].first.weight.grad), model[0].first.bias
    memfit.optimize(model, planner=lambda p: Plan(frozenset(v for n in p.nodes for v in n.needs)))
    for _ in range(3):
        backprop(model, x)
    loss = loss_of(model(x))
    loss.backward(retain_graph=True)
    outside_view(bias)[:] += is_changed
    model.zero_grad()
    with pytest.raises(memfit.MemfitError) if is_changed else contextlib.nullcontext():
        loss.backward()
        assert_identical(snapshot(model[0].first.weight.grad), expected)


@torch.library.custom_op("memfit_tests::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halved.register_autograd(lambda ctx, gradient: gradient / 2)


class ThroughPointer(torch.autograd.Function):
    """As a Triton kernel does, it reads and writes where no op shows it."""

    @staticmethod
    def forward(ctx, x):
        y = torch.empty_like(x)
        outside_view(y)[:] = outside_view(x) * 2
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return F.gelu(self.function(x.tanh()))


PYTHON_STEPS = {
    "a custom op": halved,
    "a raw kernel": ThroughPointer.apply,
    "dropout": F.dropout,
    "a constant": lambda x: x * torch.tensor(0.5),
    "out=": lambda x: x * torch.sin(x.detach(), out=torch.empty_like(x)),
}


@pytest.mark.parametrize("name", PYTHON_STEPS)
def test_a_step_that_needs_python_goes_there_alone(name, caplog):
    with caplog.at_level("DEBUG", logger="memfit"):
        same_as_plain("min", lambda: tower(lambda: Applying(PYTHON_STEPS[name])), saves=())
    assert {r.levelname for r in caplog.records if r.name == "memfit"} == {"INFO"}


def test_the_log_says_why_a_call_has_left_the_follower(caplog):
    optimized = memfit.optimize(lambda x, op: op(x.exp()).cos().sum(), budget="min")
    with caplog.at_level("DEBUG", logger="memfit"):
        for op in (torch.sin, torch.sin, torch.tanh):
            optimized(rows().requires_grad_(), op).backward()
    first, left, second = (r.getMessage() for r in caplog.records if r.name == "memfit")
    assert "a new kind of call" in first
    assert "a new kind of call" in second
    assert left == "A call left the follower at step 1 (aten.sin.default): another op runs."


@pytest.mark.cpu_only("it is the CPU's kernels that round differently under a dispatch mode")
def test_composite_ops_take_the_routes_that_they_take_in_plain_pytorch():
    def program(x, matrix):
        product = x.sin()[None] @ matrix[None].expand(1, -1, -1)
        return product.cos().sum() * torch.linalg.svdvals(matrix).sum()

    x, matrix = rows().requires_grad_(), torch.randn(64, 64)
    optimized = memfit.optimize(program, budget="min")
    for _ in range(3):
        actual, expected = (torch.autograd.grad(f(x, matrix), x) for f in (optimized, program))
        assert torch.equal(actual[0], expected[0])


@pytest.mark.parametrize("when", ["before backward", "in backward"])
@pytest.mark.parametrize("writes", [False, True])
def test_a_pointer_to_a_weight_in_a_followed_call(writes, when):
    model, x = tower(), rows()
    weight = model[0].first.weight
    (expected,) = torch.autograd.grad(loss_of(model(x)), weight)
    memfit.optimize(model, planner=lambda problem: Plan())
    for _ in range(3):
        backprop(model, x)

    def touch(_=None):
        outside_view(model[0].first.bias)[:] += writes

    output = model(x)
    touch() if when == "before backward" else output.register_hook(touch)
    with pytest.raises(RuntimeError, match=IN_PLACE) if writes else contextlib.nullcontext():
        assert torch.equal(torch.autograd.grad(loss_of(output), weight)[0], expected)


def test_an_output_that_only_goes_to_a_log_leaves_backward_on_the_follower(caplog):
    model = tower()

    def both(x):
        output = model(x)
        return output.square().mean(), output[:8].tanh().sin()

    optimized, x = memfit.optimize(both, planner=lambda _: memfit.plan.Plan()), rows()
    expected = torch.autograd.grad(both(x)[0], model[0].first.weight)
    with caplog.at_level("DEBUG", logger="memfit"):
        for _ in range(3):
            loss, _logged = optimized(x)
            assert torch.equal(*torch.autograd.grad(loss, model[0].first.weight), *expected)
    assert not [text for text in caplog.messages if "left the follower" in text]

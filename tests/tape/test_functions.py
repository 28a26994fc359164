"""A custom `Function` that hides its work, as one step."""

import random
import weakref

import numpy as np
import pytest
import torch
from oracle import SETTINGS, backprop, device_type, loss_of, op_counts, rows, same_as_plain, tower
from outside import Apply, Scaled, departures, gated, gating, pinned, raw, scaled
from torch import nn

import memfit


def tower_of(function, depth=10):
    def build():
        random.seed(0)
        np.random.seed(0)
        return tower(lambda: Apply(lambda layer, x: function(layer, x).tanh()), depth)

    return build


def with_states(model, x):
    calls = [len(each.calls) for each in model.modules() if isinstance(each, Apply)]
    return backprop(model, x), calls, random.random(), float(np.random.rand())


@pytest.mark.parametrize("setting", SETTINGS)
def test_it_is_replayed_once_somebody_vouches_for_it(setting):
    same_as_plain(setting, tower_of(gating(memfit.replayable(gated()))))


def test_without_a_word_it_runs_once_and_the_refusal_names_the_line():
    function = gated()
    model = memfit.optimize(tower_of(gating(function))(), budget="min")
    backprop(model, rows())
    assert function.runs == 10
    memfit.optimize(model, budget="1MiB")
    with pytest.raises(memfit.BudgetError, match=r"memfit\.replayable\(Gated\)") as before:
        model(rows())
    memfit.replayable(function)
    with pytest.raises(memfit.BudgetError) as after:
        model(rows())
    assert after.value.minimum_bytes < 0.6 * before.value.minimum_bytes
    assert "replayable" not in str(after.value)


def test_only_a_class_can_be_vouched_for():
    with pytest.raises(TypeError, match="not its apply"):
        memfit.replayable(gated().apply)


def test_a_subclass_with_its_own_forward_needs_its_own_word():
    parent = memfit.replayable(gated())

    class Child(parent):
        @staticmethod
        def forward(ctx, gate, up):
            return parent.forward(ctx, gate, up)

    class Twin(parent):
        pass

    for function, is_replayed in ((Child, False), (Twin, True)):
        model = memfit.optimize(tower_of(gating(function))(), budget="min")
        backprop(model, rows())
        assert bool(pinned(model)) != is_replayed
    assert "forward" not in vars(Twin)


@memfit.replayable
class Rotating(torch.autograd.Function):
    """In place and without saying so. Every layer saves the one table."""

    @staticmethod
    def forward(ctx, x, table):
        ctx.save_for_backward(table)
        raw(x)[:] *= raw(table)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(16))

    def forward(self, x):
        table = x.detach().cos()
        for layer in self.layers:
            x = Rotating.apply(layer(x), table).tanh()
        return x


@pytest.mark.parametrize("setting", SETTINGS)
def test_it_may_write_to_the_input_that_it_returns(setting):
    same_as_plain(setting, Rotary)


def test_it_may_write_to_an_input_that_it_does_not_return():
    @memfit.replayable
    class Spoiling(Scaled):
        @staticmethod
        def forward(ctx, x):
            out = scaled(ctx, x, 2)
            raw(x)[:] += 1
            return out

    same_as_plain("min", tower_of(lambda layer, x: Spoiling.apply(x) * x))


@pytest.mark.cpu_only("on an accelerator only a kind's first call compares")
def test_a_write_that_starts_in_a_later_step_is_seen():
    @memfit.replayable
    class Spoiling(Scaled):
        @staticmethod
        def forward(ctx, x, amount):
            out = scaled(ctx, x, 2)
            raw(x)[:] += amount
            return out

    def spoil(layer, x):
        layer.calls.append(None)
        return Spoiling.apply(x, len(layer.calls) // 3) * x

    same_as_plain("min", tower_of(spoil), saves=(), otherwise=None)


def test_it_may_draw_from_any_global_generator():
    @memfit.replayable
    class Drawing(Scaled):
        @staticmethod
        def forward(ctx, x):
            return scaled(ctx, x, random.random() + np.random.rand() + torch.rand(()).item())

    same_as_plain("min", tower_of(lambda layer, x: Drawing.apply(x)), with_states)


def test_it_may_keep_a_statistic():
    @memfit.replayable
    class Tracking(Scaled):
        @staticmethod
        def forward(ctx, x, peak):
            raw(peak)[:] += abs(raw(x)).max()
            return scaled(ctx, x, 1 / raw(peak)[0])

    same_as_plain("min", tower_of(lambda layer, x: Tracking.apply(x, layer.peak)))


def test_a_list_that_it_appends_to_is_a_copy_in_a_replay():
    @memfit.replayable
    class Counting(Scaled):
        @staticmethod
        def forward(ctx, x, calls):
            calls.append(None)
            return scaled(ctx, x, 1 / len(calls))

    same_as_plain("min", tower_of(lambda layer, x: Counting.apply(x, layer.calls)), with_states)


@pytest.mark.parametrize("by_pointer", [False, True])
def test_one_that_writes_to_its_module_is_not_replayed(by_pointer):
    @memfit.replayable
    class Tracking(Scaled):
        @staticmethod
        def forward(ctx, x, layer):
            (raw(layer.peak) if by_pointer else layer.peak)[:] += 1
            return scaled(ctx, x, 2)

    build = tower_of(lambda layer, x: Tracking.apply(x, layer))
    same_as_plain("min", build, saves=(), otherwise=None)


def test_a_replay_with_other_bits_raises_and_the_next_step_keeps_the_tensors():
    temperature = [1.0]

    @memfit.replayable
    class Tempered(Scaled):
        @staticmethod
        def forward(ctx, x):
            return scaled(ctx, x, temperature[0])

    def step(model, x):
        temperature[0] = 1.0
        loss = loss_of(model(x))
        temperature[0] = 2.0
        loss.backward()

    build = tower_of(lambda layer, x: Tempered.apply(x))
    model = memfit.optimize(build(), budget="min")
    with pytest.raises(memfit.MemfitError, match="Tempered gave other bits"):
        step(model, rows())
    assert all(weight.grad is None for weight in model[0].parameters())
    same_as_plain("min", build, step, saves=(), otherwise=None)


def test_a_forward_without_a_ctx_under_autocast():
    @memfit.replayable
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(x, weights):
            return (x @ weights["w"][0].view(64, 64)).float()

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, gradient):
            return gradient, None

    def step(model, x):
        with torch.autocast(device_type(), torch.bfloat16):
            output = model(x)
        loss_of(output).backward()
        return output

    same_as_plain("min", tower_of(lambda layer, x: Product.apply(x, {"w": [layer.angles]})), step)


def test_an_error_in_it_reaches_the_model_which_may_go_on():
    @memfit.replayable
    class Failing(Scaled):
        @staticmethod
        def forward(ctx, x, fails):
            if fails:
                raw(x)[:] += 1
                raise ValueError("no kernel for this")
            return scaled(ctx, x, 2)

    def attempt(layer, x):
        layer.calls.append(None)
        try:
            return Failing.apply(x, int(len(layer.calls) != 2))
        except ValueError:
            return x

    same_as_plain("min", tower_of(attempt), saves=(), otherwise=None)


def test_a_mode_of_the_users_sees_its_own_ops():
    model = memfit.optimize(tower_of(gating(memfit.replayable(gated())), depth=3)(), budget="min")
    model(rows())
    model(rows())
    assert op_counts(lambda: model(rows()))["empty_like"] == 3


@pytest.mark.needs_follower
@pytest.mark.parametrize("build", [Rotary, tower_of(gating(memfit.replayable(gated())))])
def test_it_stays_on_the_follower_at_any_size(build, caplog):
    model, left = memfit.optimize(build(), budget="min"), departures(caplog)
    for count in (1024, 1024, 1024, 1024, 1000, 512):
        backprop(model, rows()[:count])
    assert model.forward.runner._last.resized
    assert not left()


def test_no_trace_keeps_what_it_was_given():
    class Options:
        pass

    @memfit.replayable
    class Configured(Scaled):
        @staticmethod
        def forward(ctx, x, options):
            given.append(weakref.ref(options))
            return scaled(ctx, x, 2)

    given = []
    model = memfit.optimize(tower_of(lambda _, x: Configured.apply(x, Options()))(), budget="min")
    for _ in range(3):
        backprop(model, rows())
    assert given
    assert not any(reference() for reference in given)


@pytest.mark.parametrize("kind", ["torch's", "Python's", "NumPy's", "closed over"])
def test_a_generator_of_its_own_does_not_move_in_a_replay(kind):
    def build():
        own = torch.Generator().manual_seed(0)
        makers = {"torch's": own, "Python's": random.Random(0), "NumPy's": np.random.default_rng(0)}

        @memfit.replayable
        class Drawing(Scaled):
            @staticmethod
            def forward(ctx, x, generator):
                if generator is None or isinstance(generator, torch.Generator):
                    return scaled(ctx, x, torch.rand((), generator=generator or own, device="cpu"))
                return scaled(ctx, x, generator.random())

        return tower_of(lambda layer, x: Drawing.apply(x, makers.get(kind)))()

    same_as_plain("min", build, saves=() if kind == "closed over" else ["min"], otherwise=None)

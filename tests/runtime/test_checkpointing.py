"""Planning through `torch.utils.checkpoint`. The reference is the model with its regions on."""

import contextlib
import random
import warnings
from functools import partial

import pytest
import torch
from oracle import (
    assert_identical,
    backprop,
    device_type,
    loss_of,
    rows,
    snapshot,
    step_peak,
    tower,
    train,
)
from outside import Apply, departures, gated, gating, pinned, raw
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

import memfit


@pytest.fixture(params=[False, True], ids=["not reentrant", "reentrant"])
def region(request):
    return partial(checkpoint, use_reentrant=request.param)


class Regions(nn.Module):
    """`run(block, x)` for each of some blocks."""

    def __init__(self, run, make_middle=nn.GELU, depth=12):
        super().__init__()
        self.run, self.first, self.blocks = run, nn.Linear(64, 64), tower(make_middle, depth)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks[:-1]:
            x = self.run(block, x)
        return self.blocks[-1](x)


def same(build, step=backprop, **options):
    """Returns the optimized model's peak over the plain one's."""

    def seeded():
        random.seed(0)
        return build()

    expected, plain = train(seeded, step)
    actual, peak = train(lambda: memfit.optimize(seeded(), **options or {"budget": "min"}), step)
    assert_identical(actual, expected)
    return peak / plain


def counting(model):
    calls = []
    model.blocks[0].first.register_forward_pre_hook(lambda *_: calls.append(None))
    return calls


@pytest.mark.parametrize("middle", [nn.GELU, nn.Dropout])
def test_the_numbers_are_the_same_in_less_memory(region, middle):
    assert same(lambda: Regions(region, middle, depth=24)) < 0.7


@pytest.mark.parametrize("options", [{"budget": "min"}, {"budget": "4MiB"}, {"budget": 0.6}])
def test_the_plan_is_the_one_without_regions(region, options):
    reports = []
    for run in (region, lambda block, x: block(x)):
        model = memfit.optimize(Regions(run), **options)
        calls, peaks = counting(model), [step_peak(model, rows()) for _ in range(3)]
        assert len(calls) == 3
        reports.append((memfit.report(model).plain_bytes, max(peaks)))
    assert reports[0][0] == pytest.approx(reports[1][0], rel=0.01)
    assert reports[0][1] <= 1.1 * reports[1][1]


@pytest.mark.needs_follower
def test_they_stay_on_the_follower(region, caplog):
    model, left = memfit.optimize(Regions(region, nn.Dropout), budget="min"), departures(caplog)
    for _ in range(4):
        backprop(model, rows())
    assert not left()


def test_without_recomputation_they_stay_as_they_are(region):
    assert same(lambda: Regions(region), recompute=False) <= 1.05


def test_a_profile_shows_the_model_as_it_is_and_as_it_would_be(region):
    model, x = Regions(region, depth=24), rows()
    found = memfit.profile(model, x)
    assert found.plain.peak_bytes == pytest.approx(step_peak(model, x), rel=0.35)
    assert found.minimum_bytes < 0.7 * step_peak(model, x)


def spectral():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64))


def own_generator():
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.rand, 1024, 64, generator=generator, device="cpu")
    return Apply(lambda layer, x: x * draw().to(x.device))


def clamped_weight():
    linear = nn.Linear(64, 64)

    def run(layer, x):
        with torch.no_grad():
            linear.weight.mul_(0.9)
        return linear(x)

    return Apply(run)


EFFECTS = {
    "batch norm": partial(nn.BatchNorm1d, 64),
    "spectral norm": spectral,
    "a generator of its own": own_generator,
    "Python's generator": partial(Apply, lambda layer, x: (x * random.random()).tanh()),
    "a weight that it writes to": clamped_weight,
    "a saved tensor that it overwrites": partial(Apply, lambda layer, x: x.tanh().mul_(2)),
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_one_whose_second_run_shows_stays_a_real_one(region, effect):
    if "overwrites" in effect and region.keywords["use_reentrant"]:
        pytest.skip("plain PyTorch raises")
    assert same(lambda: Regions(region, EFFECTS[effect], depth=4)) <= 1.05


def test_dropout_whose_state_is_not_preserved(region):
    same(lambda: Regions(partial(region, preserve_rng_state=False), nn.Dropout, depth=4))


def test_the_others_are_still_seen_through(region):
    def build():
        model = Regions(region, depth=24)
        model.blocks[5].middle = nn.BatchNorm1d(64)
        return model

    assert same(build) < 0.8


def test_an_effect_may_start_in_a_later_step(region):
    def step(model, x):
        model.blocks[2].middle.train(len(model.blocks[2].steps) == 2)
        model.blocks[2].steps.append(None)
        return backprop(model, x)

    def build():
        model = Regions(region, depth=4)
        model.blocks[2].middle, model.blocks[2].steps = nn.BatchNorm1d(64), []
        return model

    same(build, step)


def test_a_budget_holds_over_regions_that_stay(region):
    model, x = Regions(region, EFFECTS["batch norm"]), rows()
    memfit.optimize(model, budget="64KiB")
    with pytest.raises(memfit.BudgetError) as refusal:
        model(x)
    least = refusal.value.minimum_bytes
    memfit.optimize(model, budget=least)
    assert all(step_peak(model, x) <= 1.02 * least for _ in range(3))


@pytest.mark.parametrize("where", ["in the call", "after it"])
def test_a_saved_output_may_be_overwritten(region, where):
    def run(block, x):
        output = region(lambda x: block(x).tanh(), x)
        return output.mul_(2) if where == "in the call" else output

    def build():
        model = Regions(run, depth=4)
        model.blocks[-1] = nn.Identity()
        return model

    same(build, lambda model, x: loss_of(model(x).add_(1)).backward())


def test_a_region_vouches_for_the_functions_in_it(region):
    def build():
        return Regions(region, partial(Apply, gating(function)), depth=24)

    function = gated()
    assert same(build) < 0.8
    outside = memfit.optimize(tower(partial(Apply, gating(function))), budget="min")
    backprop(outside, rows())
    assert pinned(outside)


def test_one_with_a_function_that_does_not_repeat_itself_still_trains(region):
    noise = random.Random(0)

    class Noisy(gated()):
        @staticmethod
        def forward(ctx, gate, up):
            ctx.save_for_backward(gate, up)
            out = torch.empty_like(gate)
            raw(out)[:] = raw(gate) + 1e-6 * noise.random()
            return out

    model, x = Regions(region, partial(Apply, gating(Noisy))), rows()
    plain = step_peak(model, x)
    memfit.optimize(model, budget="min")
    assert [step_peak(model, x) for _ in range(4)][-1] <= 1.05 * plain


def test_one_that_no_replay_can_bring_back_takes_no_more_than_before(region):
    def through_numpy(layer, x):
        raw(x)[:] *= 2
        return x.tanh().sin()

    model, x = Regions(region, partial(Apply, through_numpy)), rows()
    plain = step_peak(model, x)
    memfit.optimize(model, budget="min")
    assert step_peak(model, x) <= 1.5 * plain
    assert step_peak(model, x) <= 1.05 * plain
    same(lambda: Regions(region, partial(Apply, through_numpy), depth=4))


def test_nested_sequential_and_selective_regions(region):
    def policy(ctx, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if "mm" in str(op) else CheckpointPolicy.PREFER_RECOMPUTE

    def nested(block, x):
        return region(lambda x: region(block, x.sin()).cos(), x)

    def sequential(block, x):
        layers = [block.first, block.middle, block.second]
        return checkpoint_sequential(layers, 3, x, **region.keywords)

    def selective(block, x):
        contexts = partial(create_selective_checkpoint_contexts, policy)
        return checkpoint(block, x, use_reentrant=False, context_fn=contexts)

    for run in (nested, sequential, selective):
        same(partial(Regions, run, depth=4))
    same(partial(Regions, nested, EFFECTS["batch norm"], depth=2))


def test_an_error_inside_leaves_no_region_open(region):
    def run(block, x):
        with contextlib.suppress(IndexError):
            region(lambda x: block(x)[10**6], x)
        return region(block, x)

    assert same(lambda: Regions(run, depth=24)) < 0.8


def test_under_autocast_with_a_shared_block(region):
    def build():
        model = Regions(region, depth=4)
        model.blocks[3] = model.blocks[1]
        return model

    def step(model, x):
        with torch.autocast(device_type(), torch.bfloat16):
            output = model(x)
        loss_of(output).backward()

    same(build, step)


class TestReentrant:
    """Its own backward pass decides how gradients are summed, and which tensors get any."""

    region = staticmethod(partial(checkpoint, use_reentrant=True))

    def test_an_input_that_is_read_inside_and_outside(self):
        def run(block, x):
            return self.region(lambda a, b: block(a) * b.t().sin().t(), x, x) + x.cos() * x

        same(lambda: Regions(run, depth=4))

    def test_an_output_that_nothing_uses_gives_zeros(self):
        def run(block, x):
            return self.region(lambda x: (block.first(x), block.second(x), None), x)[0]

        same(lambda: Regions(run, depth=4))

    def test_without_an_input_that_needs_a_gradient(self):
        def run(block, x):
            with warnings.catch_warnings(action="ignore"):
                return self.region(block, x.detach()) + x

        same(lambda: Regions(run, depth=4))

    def test_a_tensor_that_leaves_through_a_hook_has_no_gradient(self):
        def run(block, x):
            stored = []
            with block.first.register_forward_hook(lambda m, i, output: stored.append(output)):
                output = self.region(block, x)
            return output + stored[0].tanh()

        same(lambda: Regions(run, depth=4))

    @pytest.mark.parametrize("calls", [1, 2])
    def test_shared_weights_under_accumulation(self, calls):
        def build():
            model = Regions(self.region, depth=4)
            if calls == 1:
                model.blocks[3], model.blocks[-1] = model.blocks[0], model.blocks[1].first
            return model

        def step(model, x):
            for _ in range(2):
                sum(loss_of(model(x * (1 + k))) for k in range(calls)).backward()

        same(build, step)

    @pytest.mark.cpu_only("the CPU's kernel depends on the grad mode")
    def test_a_recurrent_layer(self):
        class Recurrent(nn.LSTM):
            def forward(self, x):
                return super().forward(x.view(32, 32, 64))[0].view(-1, 64)

        same(lambda: Regions(self.region, partial(Recurrent, 64, 64), depth=2))


def test_the_default_allows_more_time_where_the_device_is_short(region, monkeypatch):
    def planned():
        model = memfit.optimize(Regions(region, depth=24))
        backprop(model, rows())
        return model.forward.runner.last_decision().planner.max_slowdown

    assert planned() == 1.1
    monkeypatch.setattr(memfit.runner.limits.Situation, "free_bytes", lambda self: 2**24)
    assert planned() > 1.5


@pytest.mark.parametrize("middle", [nn.GELU, EFFECTS["batch norm"]])
def test_an_optimizer_in_backward_waits_for_a_region_that_reads_a_later_weight(region, middle):
    def weights(is_optimized):
        def run(block, x):
            def gated_by_the_head(x):
                with torch.no_grad():
                    gate = model.blocks[-1](x).mean(1, keepdim=True).sigmoid()
                return block(x) * gate

            return region(gated_by_the_head, x)

        torch.manual_seed(0)
        model = Regions(run, middle, depth=2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        if is_optimized:
            memfit.optimize(model, budget="min")
            memfit.optimize_step(optimizer, in_backward=True)
        for _ in range(2):
            loss_of(model(rows())).backward()
            optimizer.step()
            optimizer.zero_grad()
        return snapshot(dict(model.named_parameters()))

    assert_identical(weights(True), weights(False))


@pytest.mark.cpu_only("it compiles")
@pytest.mark.parametrize("middle", [nn.GELU, EFFECTS["batch norm"]])
def test_compiled_blocks_inside(region, middle):
    def build():
        torch.compiler.reset()
        model = Regions(region, middle, depth=3)
        for block in model.blocks[:-1]:
            block.compile(backend="aot_eager")
        return model

    same(build)


def test_wide_tensors_are_tiled_inside(region):
    def least(run, middle):
        def wide():
            return nn.Sequential(nn.Linear(64, 2048), nn.GELU(), nn.Linear(2048, 64), middle())

        torch.manual_seed(0)
        model, x = Regions(run, wide, depth=2), rows()
        plain = step_peak(model, x), model.first.weight.grad
        memfit.optimize(model, budget="min", exact=False)
        for _ in range(3):
            peak = step_peak(model, x)
            torch.testing.assert_close(model.first.weight.grad, plain[1], rtol=1e-3, atol=1e-2)
        return peak / plain[0]

    assert least(region, nn.Identity) < 0.5
    assert least(region, EFFECTS["batch norm"]) <= 1.05

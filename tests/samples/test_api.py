"""Options, memory, and working beside other features."""

import copy

import pytest
import torch
import torch.nn.functional as F
from accelerators import DWARFED, skip_if_real
from couplings import additive
from meter import MIB
from one_by_one import (
    EVERYTHING,
    Net,
    close,
    gradients_of,
    looped,
    norm_of,
    run,
    same_as_loop,
    wavy_loss,
)
from oracle import (
    assert_identical,
    device_type,
    held_bytes,
    measured,
    op_counts,
    rows,
    snapshot,
    tower,
)
from per_sample import backpack_example
from torch import nn
from torch.utils.checkpoint import checkpoint

import memfit


def small():
    layers = nn.Conv1d(4, 20, 3), nn.GroupNorm(2, 20), nn.Tanh(), nn.Flatten(), nn.Linear(40, 30)
    return nn.Sequential(*layers).double(), torch.randn(5, 4, 4).double()


def test_a_summed_loss():
    model, x = small()
    samples = run(model, [x], "grad", loss=lambda m, x: 5 * wavy_loss(m, x), reduction="sum")
    close(dict(samples.grad), looped(model, [x]))


@pytest.mark.parametrize("clip", [None, 0.1])
@pytest.mark.parametrize("wanted", [EVERYTHING, ["norm"]])
@pytest.mark.parametrize("subsample", [[3, 0], torch.tensor([-1, 4, 2]), range(2)], ids=str)
def test_subsample(subsample, wanted, clip):
    model, x = small()
    run(model, [x], "norm", clip=clip)
    whole = gradients_of(model)
    samples = run(model, [x], *wanted, subsample=subsample, clip=clip)
    expected = looped(model, [x[torch.as_tensor(subsample)]])
    close(samples.norm, norm_of(expected))
    close(gradients_of(model), whole)
    if "grad" in wanted:
        close(dict(samples.grad), expected)
        close(samples.variance["0.weight"], expected["0.weight"].var(0, correction=0))


def test_the_batch_gradient_is_the_plain_one_bit_for_bit():
    model, x = small()
    wavy_loss(model, x).backward()
    expected = snapshot(gradients_of(model))
    run(model, [x], *EVERYTHING)
    assert_identical(snapshot(gradients_of(model)), expected)


def test_clipped_gradients_accumulate():
    model, x = small()
    run(model, [x], clip=0.1)
    once = snapshot(gradients_of(model))
    with memfit.per_sample(model, clip=0.1):
        wavy_loss(model, x).backward()
        close(gradients_of(model), {name: 2 * each for name, each in once.items()})


def test_one_sample():
    model, x = small()
    same_as_loop(model, x[:1])


@pytest.mark.parametrize("clip", [None, 1])
def test_an_empty_batch(clip):
    model = nn.Sequential(nn.Conv1d(4, 2, 3), nn.Flatten(), nn.Linear(4, 3))
    samples = run(model, [torch.randn(0, 4, 4)], *EVERYTHING, clip=clip)
    assert (samples.grad["2.weight"].shape, samples.norm.shape) == ((0, 3, 4), (0,))
    assert not samples.variance["2.weight"].any()
    assert not model[2].weight.grad.any()


def test_unused_frozen_and_tied_parameters():
    layer = nn.Linear(3, 3)
    model = Net(
        lambda n, x: n.b(n.a(n.frozen(x))),
        a=layer,
        b=layer,
        unused=(2,),
        frozen=nn.Linear(3, 3).requires_grad_(False),
    )
    same_as_loop(model, x := torch.randn(4, 3).double())
    samples = run(model, [x], "grad")
    assert model.unused.grad is None
    assert samples.grad["b.weight"] is samples.grad["a.weight"]
    with pytest.raises(KeyError, match="requires a gradient"):
        samples.grad["frozen.weight"]


def with_penalty(model, x):
    return wavy_loss(model, x) + 0.1 * sum(p.square().sum() for p in model.parameters())


def with_gradient_penalty(model, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    return slope.square().mean()


LOSSES = {
    "penalty": with_penalty,
    "two calls": lambda model, x: (model(x) * model(x.flip(1))).mean(),
    "forward": lambda model, x: model.forward(x).sin().mean(),
    "parts": lambda model, x: model[4](model[:4](x)).sin().mean(),
    "weight outside": lambda model, x: (model(x) @ model[4].weight).sin().mean(),
    "input gradient": lambda model, x: wavy_loss(model, x.detach().requires_grad_()),
    "gradient penalty": with_gradient_penalty,
    "compiled": lambda model, x: wavy_loss(torch.compile(model, backend="aot_eager"), x),
}


@pytest.mark.parametrize("name", LOSSES)
def test_ways_to_a_loss(name):
    model, x = small()
    loss = LOSSES[name]
    same_as_loop(model, x, loss=loss, expected=looped(model, [x]) if name == "compiled" else None)


def test_a_loss_inside_the_model():
    model = Net(
        lambda n, x, y: F.cross_entropy(n.a(x).flatten(0, 1), y.flatten()), a=nn.Linear(3, 4)
    )
    same_as_loop(model, torch.randn(3, 2, 3), torch.randint(4, (3, 2)), loss=Net.__call__)


def test_shared_inputs_of_the_batchs_size():
    def forward(net, x, positions, mask):
        return net.b(net.a(x + net.e(positions)) @ x.mT + mask / mask.sum(0))

    model = Net(forward, a=nn.Linear(3, 3), b=nn.Linear(4, 2), e=nn.Embedding(4, 3)).double()
    x, shared = torch.randn(4, 4, 3).double(), (torch.arange(4), torch.rand(4, 4).double())
    expected = looped(model, [x], lambda model, x: wavy_loss(model, x, *shared))
    same_as_loop(model, x, *shared, expected=expected)


def test_reentrant_checkpoints():
    def forward(net, x):
        return net.c(checkpoint(net.b, net.a(x), use_reentrant=net.is_reentrant))

    parts = {name: nn.Linear(9, 9) for name in "abc"}
    model, x = Net(forward, is_reentrant=False, **parts).double(), torch.randn(3, 9).double()
    expected, model.is_reentrant = looped(model, [x]), True
    same_as_loop(model, x, expected=expected)


def test_reversible_layers():
    model = additive(4, lambda: nn.Conv2d(2, 2, 3, padding=1))
    same_as_loop(model, torch.randn(3, 4, 4, 4))


def test_complex_weights():
    model = Net(lambda n, x: n.a(x).abs(), a=nn.Linear(9, 9, dtype=torch.complex128))
    same_as_loop(model, torch.randn(3, 9, dtype=torch.complex128))


@pytest.mark.parametrize("method", ["fast", "lean"])
@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-4), (True, 0.05)])
def test_narrower_floats(method, autocast, tolerance):
    def loss(model, x):
        with torch.autocast(device_type(), torch.bfloat16, enabled=autocast):
            return wavy_loss(model, x)

    model = Net(
        lambda n, x: n.rnn(n.front(x)[:, None])[0],
        front=small()[0].float(),
        rnn=nn.LSTM(30, 8, batch_first=True),
    )
    x = torch.randn(5, 4, 4)
    samples, expected = run(model, [x], "grad", loss=loss, method=method), looped(model, [x])
    errors = {name: samples.grad[name] - each for name, each in expected.items()}
    assert (norm_of(errors) < tolerance * norm_of(expected)).all()
    close(run(model, [x], "norm", loss=loss).norm, norm_of(expected), tolerance)


def test_one_nan_stays_with_its_sample():
    model, x = small()
    x[2, 0, 0] = torch.nan
    assert run(model, [x], "norm").norm.isnan().tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("options", [{}, {"budget": "min"}, {"recompute": False}], ids=str)
def test_with_optimize(options):
    model, x = small()
    expected = looped(model, [x])
    memfit.optimize(model, **options)
    same_as_loop(model, x, expected=expected)
    same_as_loop(model, x, expected=expected)


def test_optimize_still_saves():
    model, x = tower(), rows().view(4, -1, rows().shape[1])
    plain, plain_peak = measured(run, model, [x], "norm")
    memfit.optimize(model, budget=0.4)
    for _ in range(2):
        samples, peak = measured(run, model, [x], "norm")
        assert torch.equal(samples.norm, plain.norm)
        assert peak < 0.6 * plain_peak


def test_one_forward_and_one_backward_pass():
    model, x = small()
    counts = op_counts(lambda: run(model, [x], *EVERYTHING, clip=1))
    assert (counts["convolution"], counts["tanh"], counts["tanh_backward"]) == (1, 1, 1)


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_large_convolutions_gradient_comes_from_its_shares(is_hooked, monkeypatch):
    monkeypatch.setattr("memfit.samples.backward.LARGE", 0)
    model = Net(lambda n, x: n.conv(n.conv(x).tanh()), conv=nn.Conv1d(16, 16, 3)).double()
    x, seen = torch.randn(3, 16, 5).double(), []
    expected = looped(model, [x])
    if is_hooked:
        model.conv.weight.register_hook(seen.append)
    same_as_loop(model, x, expected=expected)
    close(seen, [expected["conv.weight"].mean(0)] * 4 * is_hooked)


@pytest.mark.cpu_only("without a budget, an accelerator takes many more samples at a time")
@pytest.mark.parametrize(
    ("wanted", "options", "mebibytes"),
    [(["grad"], {}, 145), (["norm"], {}, 80), (["variance"], {}, 85), ([], {"clip": 1}, 100)],
    ids=str,
)
def test_peaks_on_backpacks_example(wanted, options, mebibytes):
    model, x, _ = backpack_example()
    assert measured(lambda: run(model, [x], *wanted, **options))[1] <= mebibytes * MIB


@pytest.mark.parametrize("wanted", [["norm"], []])
def test_norms_and_clipping_form_no_wide_gradient(wanted):
    model = Net(lambda n, ids: F.linear(n.e(ids), n.e.weight), e=nn.Embedding(2048, 512))
    ids, options = torch.randint(2048, (16, 4)), {} if wanted else {"clip": 1}
    plain = measured(lambda: wavy_loss(model, ids).backward())[1]
    assert measured(lambda: run(model, [ids], *wanted, **options))[1] < 2 * plain


@pytest.mark.parametrize("method", ["auto", "fast", "lean"])
def test_the_least_budget_is_named_and_holds(method):
    skip_if_real(DWARFED)
    model, x = nn.Conv2d(32, 32, 7), torch.randn(8, 32, 16, 16)
    with pytest.raises(memfit.BudgetError) as raised:
        run(model, [x], "grad", budget=1024, method=method)
    assert model.weight.grad is None
    least = raised.value.minimum_bytes
    samples, peak = measured(lambda: run(model, [x], "grad", budget=least, method=method))
    close(dict(samples.grad), looped(model, [x]), 1e-4)
    results = sum(each.nbytes for each in samples.grad.values())
    assert peak <= least + results + model.weight.nbytes + 1.1 * model(x).nbytes
    with pytest.raises(memfit.BudgetError):
        run(model, [x], "grad", budget=least - 1, method=method)


@pytest.mark.parametrize("budget", ["min", "auto", 1.0, "1GiB"])
def test_forms_of_budget(budget):
    same_as_loop(*small(), budget=budget)


def test_nothing_is_left_for_the_collector():
    def step():
        run(model, [x], *EVERYTHING, clip=1)
        model.zero_grad()

    model, x = small()
    assert held_bytes(step) == 0
    assert_identical(snapshot(copy.deepcopy(model)(x)), snapshot(model(x)))

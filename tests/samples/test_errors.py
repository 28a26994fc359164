"""What has no per-sample gradients is refused, and nothing stays behind."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from one_by_one import Net, run, wavy_loss
from oracle import assert_identical, device_type, outside_view, snapshot
from torch import nn

import memfit
from memfit import _torch


@pytest.fixture
def model():
    """Afterwards, checks that it and torch are as they were."""
    net = Net(
        lambda n, x: n.b(n.middle(n.a(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 4), middle=torch.tanh
    )
    yield net
    for module in net.modules():
        assert not _torch.has_forward_hooks(module)
    assert not _torch.dispatch_mode_is_set()
    assert torch.backends.mkldnn.enabled
    net.zero_grad()
    net.a(torch.ones(4)).sum().backward()
    assert torch.equal(net.a.bias.grad, torch.ones(4))


def test_batch_norm_is_refused_by_name(model):
    model.middle = nn.BatchNorm1d(4)
    before = snapshot(model.state_dict())
    with pytest.raises(memfit.MemfitError, match=r"middle \(BatchNorm1d\).*GroupNorm"):
        run(model, [torch.randn(4, 4)], "grad")
    with memfit.per_sample(model.eval(), "grad"):
        with pytest.raises(ValueError, match="BatchNorm1d"):
            model.train()(torch.randn(4, 4))
        wavy_loss(model.eval(), torch.randn(4, 4)).backward()
    assert_identical(snapshot(model.state_dict()), before)


MIXERS = {
    "native_batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "mean": lambda x: x - x.mean(0),
    "sum": lambda x: x / x.sum(),
    "std": lambda x: x / x.detach().std(),
    "softmax": lambda x: x.softmax(0),
    "cumsum": lambda x: x.cumsum(0),
    "sort": lambda x: x.sort(0).values,
    "mm": lambda x: x @ x.T,
    "add": lambda x: x + x.flip(0),
    "layer_norm": lambda x: F.layer_norm(x, x.shape),
    "convolution": lambda x: F.conv1d(x, torch.ones(4, 4, 1)),
    "linalg": lambda x: torch.linalg.qr(x).Q,
    "scaled_dot_product": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0],
}


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("name", MIXERS)
def test_ops_that_mix_samples(model, name, is_last):
    model.middle, model.b = MIXERS[name], nn.Identity() if is_last else model.b
    if name == "scaled_dot_product" and device_type() != "cpu":
        name = f"({name}|bmm)"  # where it has no fused kernel for these sizes
    with pytest.raises(memfit.MemfitError, match=rf"op \w*{name}.* mixes"):
        run(model, [torch.randn(4, 4)], "norm")
    assert model.a.weight.grad is None


def test_the_wrong_batch_dim(model):
    with pytest.raises(memfit.MemfitError, match=r"in a \(Linear\).*batch_dim"):
        run(model, [torch.randn(3, 4)], "grad", batch_dim=1)


def test_a_loss_that_mixes_samples(model):
    def contrastive(model, x):
        return F.cross_entropy(model(x) @ model(2 * x).T, torch.arange(3))

    with pytest.raises(memfit.MemfitError, match="mm in the loss"):
        run(model, [torch.randn(3, 4)], "grad", loss=contrastive)


def test_metrics_may_mix_samples(model):
    def loss(model, x):
        output = model(x)
        assert (output - output.mean(0)).abs().max() > 0
        with torch.no_grad():
            model(x[:2])
        return output.mean()

    assert run(model, [torch.randn(3, 4)], "norm", loss=loss).norm.shape == (3,)


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return x + weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.from_numpy(outside_view(gradient).sum(0)).to(gradient.device)


def test_a_gradient_that_cannot_be_traced_is_not_skipped(model):
    model.middle = lambda x: ThroughNumpy.apply(x, model.b.bias)
    with pytest.raises(memfit.MemfitError, match=r"b\.bias can't be traced"):
        run(model, [torch.randn(3, 4)], "grad")


def test_rows_that_all_samples_share(model):
    def forward(net, x):
        both = net.a(torch.cat([x, torch.ones(1, 4)]))
        return both[:-1] * both[-1]

    model.function = forward
    with pytest.raises(memfit.MemfitError, match="no one sample"):
        run(model, [torch.randn(3, 4)], "grad")


def test_counting_tokens_over_the_batch():
    with pytest.raises(memfit.MemfitError, match="scale_grad_by_freq"):
        run(nn.Embedding(4, 4, scale_grad_by_freq=True), [torch.arange(3)], "grad")


def twice(model, x):
    for _ in range(2):
        model(x).sum().backward()


MISUSES = {
    "No backward pass": lambda model, x: model(x),
    "backward()": lambda model, x: torch.autograd.grad(model(x).sum(), model.a.weight),
    "second gradient": twice,
    "3 samples, and then 2": lambda model, x: (model(x), model(torch.randn(2, 4))),
    "no batch was seen": lambda model, x: model.a.weight.sum().backward(),
    "create_graph": lambda model, x: model(x).sum().backward(create_graph=True),
}


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("advice", MISUSES)
def test_misuse(model, advice):
    with pytest.raises(memfit.MemfitError) as raised, memfit.per_sample(model, "grad"):
        MISUSES[advice](model, torch.randn(3, 4))
    assert advice in str(raised.value)


def test_reading_what_is_not_there(model):
    with memfit.per_sample(model, "norm") as samples:
        with pytest.raises(memfit.MemfitError, match="No backward pass"):
            samples.norm  # noqa: B018
        model(torch.randn(3, 4)).mean().backward()
    with pytest.raises(memfit.MemfitError, match='"grad" was not asked for'):
        samples.grad  # noqa: B018
    assert pickle.loads(pickle.dumps(samples.norms)).keys() == samples.norms.keys()


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_exception_inside_an_rnn(model, error):
    def fail(*_):
        raise error

    model.middle = nn.GRU(4, 4)
    handle = model.middle.register_forward_pre_hook(fail)
    with pytest.raises(error):
        run(model, [torch.randn(3, 2, 4)], "grad", clip=1)
    handle.remove()


@pytest.mark.parametrize(
    ("wanted", "options", "error", "advice"),
    [
        ([], {}, ValueError, "Say what is wanted"),
        (["grads"], {}, ValueError, "none of 'grad'"),
        ([["grad"]], {}, ValueError, "none of 'grad'"),
        (["grad"], {"reduction": "none"}, ValueError, "'mean', 'sum'"),
        (["grad"], {"method": "slow"}, ValueError, "'lean'"),
        (["grad"], {"subsample": 2}, TypeError, "list indices"),
        (["grad"], {"subsample": [True, False]}, TypeError, "list indices"),
        (["grad"], {"subsample": [3]}, ValueError, "batch has 3"),
        (["grad"], {"batch_dim": 0.5}, TypeError, "whole number"),
        (["grad"], {"clip": 0}, ValueError, "above 0"),
        (["grad"], {"clip": float("nan")}, ValueError, "above 0"),
        (["grad"], {"clip": "1"}, TypeError, "a number"),
        (["grad"], {"budget": "much"}, ValueError, "6GiB"),
    ],
    ids=str,
)
def test_bad_arguments(model, wanted, options, error, advice):
    with pytest.raises(error, match=advice):
        run(model, [torch.randn(3, 4)], *wanted, **options)


@pytest.mark.parametrize(
    ("target", "advice"), [(nn.ReLU(), "no parameter"), (nn.LazyLinear(2), "no shape yet")]
)
def test_models_without_weights(target, advice):
    with pytest.raises(ValueError, match=advice):
        run(target, [torch.randn(3, 4)], "grad")

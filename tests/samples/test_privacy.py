"""Under a clip, no other way leads from one sample to the rest, or into the model."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from one_by_one import (
    Net,
    assert_clips_as_loop,
    assert_refused,
    close,
    gradients_of,
    run,
    wavy_loss,
)
from oracle import assert_identical, snapshot
from torch import nn

import memfit


def small(function=lambda net, x: net.b(net.a(x).tanh())):
    return Net(function, a=nn.Linear(3, 3), b=nn.Linear(3, 3)).double()


def batch():
    mask = torch.arange(7) < torch.tensor([[7], [1], [5], [4]])
    return torch.randn(4, 7, 3).double(), mask


def total(model, x, mask):
    return (model(x).sin().sum(2) * mask).sum()


def array(tensor):
    return tensor.detach().cpu().numpy()


def tensor_like(x, values):
    return torch.from_numpy(values).to(x.device)


def mixed_up(x):
    return 0.7 * x + 0.3 * x[torch.tensor([1, 2, 3, 0])]


def standardized_in_place(x):
    x = x.clone()
    x -= x.mean(0)
    return x


EARLY = {
    "standardized": lambda x: (x - x.mean(0)) / x.std(0),
    "by the largest": lambda x: x / x.abs().max(),
    "by the mean": lambda x: x / x.abs().mean(),
    "in place": standardized_in_place,
    "batch norm": lambda x: F.batch_norm(x, None, None, training=True),
    "mixup": mixed_up,
    "neighbour": lambda x: x - x.roll(1, 0),
    "clipped at a quantile": lambda x: x.clamp(max=x.quantile(0.9)),
    "number": lambda x: x / (x.std().item() + 1e-6),
    "numpy": lambda x: tensor_like(x, array(x) - array(x).mean(0)),
    "list": lambda x: x - x.new_tensor(x.mean(0).tolist()),
    "branch": lambda x: x / 10 if x.max() > 1 else x,
}


@pytest.mark.parametrize("name", EARLY)
def test_statistics_before_the_model(name):
    assert_refused(small(), batch()[:1], loss=lambda m, x: wavy_loss(m, EARLY[name](x)))


def test_statistics_of_labels_and_of_other_shapes_before_the_model():
    def with_centred_targets(model, x, y):
        y = y - y.mean(0)
        return F.mse_loss(model(x), y)

    def flattened(model, x):
        return wavy_loss(model, (x - x.mean(0)).flatten(0, 1))

    x = batch()[0]
    assert_refused(small(), [x, x.cos()], "mean before the model", loss=with_centred_targets)
    assert_refused(small(), [x], "mean before the model", loss=flattened)


PREPARED = {
    "each by itself": lambda x: (x - x.mean(1, keepdim=True)) / x.std((1, 2), keepdim=True),
    "logged": lambda x: (x.mean().item(), x.sum(0), x / 3)[2],
    "checked": lambda x: x if x.abs().max() < 1e4 and not (x > 1e4).any() else None,
    "through a list": lambda x: x.new_tensor(x.tolist()),
}


@pytest.mark.parametrize("name", PREPARED)
def test_samples_that_are_prepared_one_by_one(name):
    assert_clips_as_loop(small(), batch()[:1], lambda m, x: wavy_loss(m, PREPARED[name](x)))


def test_fixed_statistics_with_the_batchs_size_and_rows_of_a_data_set():
    mean, data = torch.randn(3).double(), torch.randn(9, 3).double()
    assert_clips_as_loop(small(), [data[:3]], lambda m, x: wavy_loss(m, (x - mean) / mean.exp()))
    assert_clips_as_loop(small(), [torch.tensor([4, 0, 7])], lambda m, i: wavy_loss(m, data[i]))


def test_a_frozen_encoder_before_the_model():
    def loss(model, x):
        mean = x.new_tensor([0.1, 0.2, 0.3])[:, None]
        return wavy_loss(model, encoder(x - mean) @ projection)

    encoder = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.Conv1d(3, 2, 1))
    encoder, projection = encoder.double().eval().requires_grad_(False), torch.randn(3, 3).double()
    assert_clips_as_loop(small(), [torch.randn(3, 3, 3).double()], loss)


def by_length_of_selection(model, x, mask):
    picked = model(x)[mask]
    return picked.sum() / len(picked)


def after_a_branch(model, x, mask):
    loss = total(model, x, mask)
    return loss * 0.5 if loss > -1e3 else loss


THROUGH_PYTHON = {
    "item": lambda m, x, mask: total(m, x, mask) / mask.sum().item(),
    "int": lambda m, x, mask: total(m, x, mask) / max(int(mask.sum()), 1),
    "float": lambda m, x, mask: total(m, x, mask) * (1 / float(mask.sum())),
    "epsilon": lambda m, x, mask: total(m, x, mask) / (mask.sum().item() + 1e-3),
    "arithmetic": lambda m, x, mask: total(m, x, mask) / (3 * mask.sum().item() + 10),
    "root": lambda m, x, mask: total(m, x, mask) / math.sqrt(mask.sum()),
    "list": lambda m, x, mask: total(m, x, mask) / sum(mask.sum(1).tolist()),
    "rows": lambda m, x, mask: total(m, x, mask) / sum(row.sum().item() for row in mask),
    "numpy": lambda m, x, mask: total(m, x, mask) / array(mask).sum(),
    "asarray": lambda m, x, mask: total(m, x, mask) / np.asarray(mask.cpu()).mean(),
    "new tensor": lambda m, x, mask: total(m, x, mask) / torch.tensor(mask.sum().item()),
    "listed tensor": lambda m, x, mask: total(m, x, mask) / torch.tensor([mask.sum()]),
    "filled": lambda m, x, mask: total(m, x, mask) / torch.full((), mask.sum()),
    "length": by_length_of_selection,
    "twice a length": lambda m, x, mask: total(m, x, mask) / (2 * len(x[mask]) + 1),
    "distinct": lambda m, x, mask: total(m, x, mask) / len(x[mask].unique()),
    "text": lambda m, x, mask: total(m, x, mask) / int(f"{mask.sum()}"),
    "places": lambda m, x, mask: total(m, x, mask) / mask.nonzero().shape[0],
    "activations": lambda m, x, mask: (m(x) - 2 * m(x).mean().item()).sin().sum(),
    "branch": after_a_branch,
    "branch on a count": lambda m, x, mask: total(m, x, mask) * (2 if mask.sum() > 9 else 3),
    "branch on any": lambda m, x, mask: total(m, x, mask) * (2 if (x > 1).any() else 3),
}


@pytest.mark.parametrize("is_inside", [False, True], ids=["loss", "model"])
@pytest.mark.parametrize("name", THROUGH_PYTHON)
def test_statistics_that_go_through_python(name, is_inside):
    model, loss = small(), THROUGH_PYTHON[name]
    if is_inside:
        model = Net(lambda net, *inputs: THROUGH_PYTHON[name](net.inner, *inputs), inner=model)
        loss = Net.__call__
    assert_refused(model, batch(), r"after backward\(\)", loss=loss)


def test_a_statistic_that_is_handed_to_a_module():
    def as_argument(model, x):
        return model(x, 1 / x.std().item()).sin().mean()

    def as_attribute(model, x):
        model.scale = 1 / x.std().item()
        return model(x).sin().mean()

    x = batch()[0]
    assert_refused(small(lambda n, x, scale: n.a(x) * scale), [x], loss=as_argument)
    assert_refused(small(lambda n, x: n.a(x) * n.scale), [x], loss=as_attribute)


def test_logs_and_checks():
    def forward(net, x, mask):
        hidden = net.a(x) / math.sqrt(x.shape[2])
        if not mask.all() and mask.sum() != mask.numel():
            hidden = hidden * mask[..., None]
        return net.b(hidden.tanh())

    def loss(model, x, mask):
        log.append(mask.sum().item())
        output = model(x, mask)
        log.extend([(output > 0).sum().item(), array(output).mean(), mask.sum(1).tolist()])
        assert mask.sum() > 0
        assert not output.isnan().any()
        value = (output - tensor_like(x, targets)).sin().sum() / len(x)
        log.extend([value.item(), float(value.detach()), f"{value:.2f}", str(output)])
        assert value.isfinite()
        return value * options.weight / steps * (1 / 3) / x.shape[1]

    log, steps, options, targets = [], 17, SimpleNamespace(weight=math.pi), np.arange(3.0)
    assert_clips_as_loop(small(forward), batch(), loss)
    assert type(log[-7]) is int


def test_a_loop_that_reads_each_samples_length():
    def loss(model, x, mask):
        pairs = zip(model(x), mask.sum(1).tolist(), strict=True)
        return sum(row[:length].sin().sum() / length for row, length in pairs) / len(x)

    assert_clips_as_loop(small(), batch(), loss)


def test_a_count_that_is_the_same_for_all_samples_may_be_a_number():
    x, mask = batch()
    assert_clips_as_loop(small(), [x, mask[2:3].repeat(4, 1)], THROUGH_PYTHON["item"])


def in_place(net, hidden):
    net.kept.lerp_(hidden.detach().mean((0, 1)), 0.1)


def anew(net, hidden):
    net.kept = 0.9 * net.kept + 0.1 * hidden.detach().mean((0, 1))


def as_data(net, hidden):
    net.kept.data = hidden.detach()[0, 0].clone()


def registered(net, hidden):
    net.register_buffer("queue", hidden.detach())


def from_the_gradient(net, hidden):
    def keep(gradient):
        net.kept.copy_(gradient.amax((0, 1)))

    hidden.register_hook(keep)


UPDATES = {
    "in place": in_place,
    "anew": anew,
    "as data": as_data,
    "registered": registered,
    "one row": lambda net, hidden: net.kept[:2].copy_(hidden.detach()[0, 0, :2]),
    "foreach": lambda net, hidden: torch._foreach_add_([net.kept], [hidden.detach()[0, 0]]),
    "counts": lambda net, hidden: net.kept.add_(hidden.argmax(2).flatten().bincount(minlength=3)),
    "parameter": lambda net, hidden: net.a.bias.data.sub_(hidden.detach().mean((0, 1))),
    "gradient": from_the_gradient,
}


@pytest.mark.parametrize("size", [4, 1])
@pytest.mark.parametrize("name", UPDATES)
def test_a_buffer_takes_in_no_sample(name, size):
    def forward(net, x):
        net.steps += 1
        UPDATES[name](net, hidden := net.a(x))
        return net.b(hidden)

    model = small(forward)
    model.register_buffer("kept", torch.zeros(3).double())
    model.register_buffer("steps", torch.zeros(()))
    assert_refused(model, [batch()[0][:size]], r"(kept|queue|a\.bias) takes in")


def test_a_buffer_takes_in_no_number_that_was_read():
    model = small(lambda net, x: net.a(x) * bool(net.kept.fill_(2 * x.mean().item()).numel()))
    model.register_buffer("kept", torch.zeros(3).double())
    assert_refused(model, batch()[:1], "kept takes in")


@pytest.mark.parametrize("size", [4, 1])
def test_torchs_layers_that_keep_statistics(size):
    norm = nn.InstanceNorm1d(7, affine=True, track_running_stats=True).double()
    x = batch()[0][:size]
    assert_refused(norm, [x], "running_mean takes in")
    assert_clips_as_loop(norm.eval(), [x], wavy_loss)
    assert_refused(nn.Embedding(9, 3, max_norm=0.1), [torch.arange(size)], "weight takes in")


def test_a_buffer_that_is_written_before_the_model():
    def loss(model, x):
        model.kept.copy_(x[0, 0])
        return wavy_loss(model, x)

    model = small()
    model.register_buffer("kept", torch.zeros(3).double())
    assert_refused(model, batch()[:1], "kept takes in", loss=loss)


def test_an_attribute_may_log_but_not_feed_the_next_step():
    def forward(net, x):
        hidden = net.a(x)
        output = net.b(hidden - net.centre if net.is_read else hidden)
        net.centre = hidden.detach().mean((0, 1))
        return output

    model, x = small(forward), batch()[0]
    model.centre, model.is_read = torch.zeros(3).double(), True
    assert_refused(model, [x], "centre takes in")
    assert not model.centre.any()
    model.is_read = False
    assert_clips_as_loop(model, [x], wavy_loss)


def test_buffers_that_follow_the_weights_alone():
    model = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)).double()
    with torch.no_grad():
        model.parametrizations.weight.original.normal_()
    before = snapshot(model.state_dict())
    run(model, batch()[:1], clip=1)
    with pytest.raises(AssertionError):
        assert_identical(snapshot(model.state_dict()), before)


@pytest.mark.parametrize("place", ["after", "before", "before the block", "bare", "penalty"])
def test_a_weight_outside_the_model_gets_no_gradient(place):
    model, other, x = small(), nn.Linear(3, 3).double(), batch()[0]
    bare, features = torch.ones(3).double().requires_grad_(), other(x)
    loss = {
        "after": lambda m: other(m(x)).sum(),
        "before": lambda m: m(other(x)).sum(),
        "before the block": lambda m: m(features).sum(),
        "bare": lambda m: (m(x) * bare).sum(),
        "penalty": lambda m: m(x).sum() + (other.bias * m(x).sum(1)).sum(),
    }[place]
    assert_refused(model, [], "no parameter of the model", loss=loss)
    assert other.weight.grad is other.bias.grad is bare.grad is None
    other(x).sum().backward()


def test_frozen_weights_and_inputs_with_a_gradient_are_no_outsiders():
    model, head, x = small(), nn.Linear(3, 3).double().requires_grad_(False), batch()[0]
    assert_clips_as_loop(model, [x], lambda m, x: head(m(x)).sin().mean())
    for loss in wavy_loss, lambda m, x: wavy_loss(m, 2 * x):
        run(model, [x.requires_grad_()], loss=loss, clip=1)
    assert x.grad.any()


class Filtered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient), None


def with_hook(net, x):
    hidden = net.a(x)
    hidden.register_hook(net.change)
    return net.b(hidden)


def filtering(way, change):
    model = small()
    model.change = change
    if way == "module":
        model.b.register_full_backward_hook(lambda _, inputs, outputs: (change(inputs[0]),))
    elif way == "module's output":
        model.b.register_full_backward_pre_hook(lambda _, outputs: (change(outputs[0]),))
    elif way == "function":
        model.function = lambda net, x: net.b(Filtered.apply(net.a(x), change))
    else:
        model.function = with_hook
    return model


@pytest.mark.parametrize("way", ["hook", "module", "module's output", "function"])
def test_code_that_mixes_gradients(way):
    x = batch()[0]
    for change in lambda g: g / g.norm(), lambda g: g - g.mean(0), lambda g: g / g.norm().item():
        assert_refused(filtering(way, change), [x], "backward pass")
    assert_clips_as_loop(filtering(way, lambda g: (g.norm().item(), -2 * g)[1]), [x], wavy_loss)


@pytest.mark.parametrize("offset", [1e2, 1e4, 1e6, 1e8])
def test_terms_that_cancel(offset):
    def loss(model, x):
        scores = model(x) @ direction
        return (scores[:, 0] - scores[:, 1])[0]

    model, direction = nn.Linear(64, 64, bias=False), torch.randn(64)
    x = offset * torch.randn(2, 1, 64) + torch.randn(2, 2, 64)
    expected = direction.double().norm() * (x[0, 0].double() - x[0, 1]).norm() * len(x)
    if offset < 1e8:
        close(run(model, [x], "norm", loss=loss).norm[0].double(), expected, 1e-2)
    run(model, [x], loss=loss, clip=1, reduction="sum")
    assert model.weight.grad.norm() <= 1.001


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e200])
def test_a_sample_without_a_finite_norm(value):
    model, x = nn.Linear(3, 3).double(), batch()[0]
    x[2, 0, 0] = value
    assert_refused(model, [x], r"NaN or infinite for the samples \[2\]")


def test_a_refusal_keeps_earlier_gradients():
    model, x = small(), batch()[0]
    run(model, [x], clip=1)
    before = snapshot(gradients_of(model))
    x[0] = torch.nan
    with pytest.raises(memfit.MemfitError), memfit.per_sample(model, clip=1):
        wavy_loss(model, x).backward()
    assert_identical(snapshot(gradients_of(model)), before)

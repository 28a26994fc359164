"""By default only cross-entropy's own steps run by rows, and every bit stays."""

from functools import partial

import pytest
import torch
from oracle import assert_planned, device_type, forms
from torch.utils._python_dispatch import TorchDispatchMode
from wide import LOGITS, VOCABULARY, LanguageModel, compare, cross_entropy, optimized, text

import memfit

ONCE = 1.5 * LOGITS
"""Plain PyTorch holds the logits three times."""


def with_logits(logits, labels):
    return cross_entropy(logits, labels), logits


@pytest.mark.parametrize(
    "options", [{}, {"reduction": "sum"}, {"label_smoothing": 0.1}], ids=lambda o: "".join(o)
)
def test_the_gradient_is_written_over_the_logits(options):
    build = partial(LanguageModel, partial(cross_entropy, **options), bias=True)
    model, peaks = compare(build, limit=ONCE if device_type() == "cpu" else None)
    assert forms(model)["tiled"]
    if device_type() == "cpu":
        assert_planned(memfit.report(model).planned_bytes, peaks[-1], rel=0.05)


def test_plain_bytes_count_what_was_never_made():
    model, _ = compare(partial(LanguageModel, cross_entropy))
    assert 3 * LOGITS <= memfit.report(model).plain_bytes <= 3.1 * LOGITS


def test_class_weights_and_losses_by_token():
    weight = torch.rand(VOCABULARY)
    compare(partial(LanguageModel, partial(cross_entropy, weight=weight)))

    def by_token(logits, labels):
        return cross_entropy(logits, labels, weight=weight, reduction="none").square().mean()

    compare(partial(LanguageModel, by_token))


def test_capped_logits_in_single_precision_under_autocast():
    def step(model, *batch):
        with torch.autocast(device_type(), torch.bfloat16):
            loss = model(*batch)
        loss.backward()
        return loss

    compare(partial(LanguageModel, cross_entropy), step)
    compare(partial(LanguageModel, lambda z, y: cross_entropy((z / 5).tanh().float() * 5, y)), step)


@pytest.mark.parametrize("cap", [torch.tanh, torch.sigmoid, torch.neg])
def test_the_gradient_of_capped_logits_is_written_over_theirs(cap):
    model, peaks = compare(partial(LanguageModel, lambda z, y: cross_entropy(5 * cap(z / 5), y)))
    assert_planned(memfit.report(model).planned_bytes, peaks[-1], rel=0.05)


@pytest.mark.parametrize("share", ["the tensor", "an array", "its storage"])
def test_logits_that_the_caller_holds_are_not_overwritten(share):
    def step(model, *batch):
        loss, logits = model(*batch)
        layout = logits.shape
        held = logits.detach()
        if share == "an array":
            held = held.cpu().numpy()
        elif share == "its storage":
            held = held.untyped_storage()
        del logits
        loss.backward()
        return (
            torch.empty(0).set_(held, 0, layout)
            if share == "its storage"
            else torch.as_tensor(held)
        )

    compare(partial(LanguageModel, with_logits), step)


@pytest.mark.parametrize("write", [torch.Tensor.zero_, lambda z: z.data.mul_(3)])
@pytest.mark.parametrize("when", ["in the call", "after it", "between two passes"])
def test_the_logits_may_be_written_to_since_plain_pytorch_does_not_save_them(write, when):
    def loss(logits, labels):
        loss = cross_entropy(logits, labels)
        if when == "in the call":
            write(logits.detach())
        return loss, logits

    def step(model, *batch):
        loss, logits = model(*batch)
        if when == "between two passes":
            loss.backward(retain_graph=True)
        if when != "in the call":
            write(logits.detach())
        loss.backward()
        return logits

    compare(partial(LanguageModel, loss), step)


def test_second_derivatives():
    def step(model, *batch):
        (slope,) = torch.autograd.grad(model(*batch), model.body.weight, create_graph=True)
        slope.square().sum().backward()

    compare(partial(LanguageModel, cross_entropy), step)


def test_no_deferred_value_reaches_the_users_code():
    seen = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.update(types)
            return func(*args, **(kwargs or {}))

    def loss(logits, labels):
        logits.register_hook(lambda gradient: seen.add(type(gradient)))
        with Watching():
            watched = cross_entropy(logits, labels)
        return watched + cross_entropy(logits, labels)

    model = optimized(LanguageModel(loss))
    model(*text()).backward()
    assert forms(model)["tiled"]
    assert seen == {torch.Tensor}


def test_a_wrong_label_raises_as_in_plain_pytorch():
    if device_type() != "cpu":
        pytest.skip("there it fails an assertion on the device")
    model, (tokens, labels) = optimized(LanguageModel(cross_entropy)), text()
    with pytest.raises(IndexError, match="out of bounds"):
        model(tokens, labels + 10**6)
    model(tokens, labels).backward()

"""The card computes nothing, so these look at what would make the values wrong on a real one."""

import gc

import nullcard
import pytest
import torch
import torch.nn.functional as F
from accelerators import replaced_kernel
from oracle import IN_PLACE
from torch import nn

import memfit

CUDA = torch.device("cuda")


def layers():
    return nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(512, 512), nn.Tanh()))).cuda()


def batch():
    return torch.randn(4096, 512, device=CUDA)


def tokens():
    return torch.randn(256, 32, device=CUDA), torch.zeros(256, dtype=torch.long, device=CUDA)


UPDATES = {
    "foreach": lambda weights: torch.optim.AdamW(weights, foreach=True).step(),
    "fused": lambda weights: torch.optim.AdamW(weights, fused=True).step(),
    "fused SGD": lambda weights: torch.optim.SGD(weights, fused=True).step(),
    "an average": lambda weights: torch._foreach_mul_([each.data for each in weights], 0.9),
}


@pytest.mark.parametrize("calls_before", [1, 4])
@pytest.mark.parametrize("update", UPDATES)
def test_multi_tensor_kernels_hide_no_write(update, calls_before):
    model = memfit.optimize(layers(), budget="min")
    for _ in range(calls_before):
        model(batch()).sum().backward()
    loss = model(batch()).sum()
    UPDATES[update]([layer.bias for layer in model[::2]])
    with pytest.raises(RuntimeError, match=IN_PLACE):
        loss.backward()


def test_returned_logits_are_not_made_from_updated_weights():
    head, addresses = nn.Linear(32, 8000, bias=False, device=CUDA), []

    @memfit.optimize(budget="min", exact=False)
    def loss_and_logits(hidden, labels):
        return F.cross_entropy(logits := head(hidden), labels), logits

    def product(own, left, right):
        addresses.append(torch._C._data_address(right))
        return own(left, right)

    loss, logits = loss_and_logits(*tokens())
    loss.backward()
    UPDATES["fused"](head.parameters())
    with replaced_kernel("mm", product, CUDA):
        logits.argmax(1).cpu()
    assert addresses
    assert torch._C._data_address(head.weight) not in addresses


def test_a_kernel_that_asserts_is_never_measured_on_the_logits():
    head, logits_at, given = nn.Linear(32, 4000, device=CUDA), [], []

    @memfit.optimize(budget=0.9, strict=False)
    def loss_and_samples(hidden, labels):
        logits = head(hidden)
        logits_at.append(logits.untyped_storage())
        return F.cross_entropy(logits, labels), logits, logits.detach().softmax(1).multinomial(1)

    def sample(own, weights, *args, **kwargs):
        given.append(weights.untyped_storage() is logits_at[0])
        return own(weights, *args, **kwargs)

    with replaced_kernel("multinomial", sample, CUDA):
        loss_and_samples(*tokens())[0].backward()
    assert set(given) == {False}


def test_record_stream_reaches_the_allocator():
    def events_as_they_are_freed():
        ends = [x := batch(), model(x)]
        for tensor in ends:
            tensor.record_stream(side)
        tensor.sum().backward()
        before = nullcard.count("events")
        del ends, x, tensor
        gc.collect()
        return nullcard.count("events") - before

    side, model = torch.cuda.Stream(), layers()
    plain = events_as_they_are_freed()
    memfit.optimize(model, budget="min")
    assert [events_as_they_are_freed() for _ in range(4)] == [plain] * 4 != [0] * 4

"""With `exact=False`, no wide tensor is ever whole."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from oracle import device_type, forms, held_bytes
from torch import nn
from torch.utils.checkpoint import checkpoint
from wide import (
    BATCH,
    IGNORED,
    LENGTH,
    LOGITS,
    VOCABULARY,
    WIDTH,
    LanguageModel,
    assert_near,
    backprop,
    compare,
    cross_entropy,
    optimized,
    text,
)

import memfit

LESS_THAN_ONCE = 0.6 * LOGITS
tiled = partial(compare, exact=False, limit=LESS_THAN_ONCE)


def shifted(logits, labels):
    return cross_entropy(logits[:, :-1].contiguous().float(), labels[:, 1:])


def gathered(logits, labels):
    scores = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1)
    by_sequence = (scores * (labels != IGNORED)).sum(1)
    return -F.logsigmoid(0.01 * (by_sequence[1] - by_sequence[2]))


def scaled_in_place(logits, labels):
    """With a bias the logits are a view, and a write to one takes a whole gradient."""
    logits /= 3
    return cross_entropy(logits, labels)


LOSSES = {
    "mean": cross_entropy,
    "sum over a count": lambda z, y: cross_entropy(z, y, reduction="sum") / (y >= 0).sum(),
    "no labels": lambda z, y: cross_entropy(z, torch.full_like(y, IGNORED), reduction="sum"),
    "smoothed and weighted": lambda z, y: cross_entropy(
        z, y, label_smoothing=0.1, weight=torch.linspace(0.1, 2, VOCABULARY)
    ),
    "weighted": lambda z, y: cross_entropy(z, y, weight=torch.linspace(0.1, 2, VOCABULARY)),
    "by token": lambda z, y: cross_entropy(z, y, reduction="none").square().mean(),
    "a mean of nothing": lambda z, y: cross_entropy(z, torch.full_like(y, IGNORED)),
    "shifted": shifted,
    "classes in the middle": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "capped": lambda z, y: cross_entropy(5 * torch.tanh(z / 5), y),
    "z-loss": lambda z, y: cross_entropy(z, y) + 0.01 * z.logsumexp(-1).square().mean(),
    "preference": gathered,
    "entropy": lambda z, y: (z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean(),
    "in place": scaled_in_place,
    "with accuracy": lambda z, y: cross_entropy(z, y) + (z.argmax(-1) == y).float().mean(),
    "last token": lambda z, y: F.cross_entropy(z[:, -1], y[:, -1]),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    model, peaks = tiled(partial(LanguageModel, LOSSES[name], bias=name != "in place"))
    # The plan has room for a tile that is put together from padded pieces of two sequences.
    rows = 16 if device_type() == "cpu" else 32
    planned, tile = memfit.report(model).planned_bytes, rows * VOCABULARY * 4
    assert peaks[-1] - 1024 <= planned <= peaks[-1] + 2.25 * tile


@pytest.mark.parametrize("name", ["mean", "shifted", "preference"])
def test_a_loss_that_the_caller_takes_of_a_tied_head(name):
    def step(model, tokens, labels):
        loss = LOSSES[name](model(tokens, labels), labels)
        loss.backward()
        return loss

    tiled(partial(LanguageModel, lambda logits, _: logits, tied=True), step)


def test_distillation_from_a_frozen_head():
    class Student(LanguageModel):
        def __init__(self):
            super().__init__(None)
            self.teacher = LanguageModel(lambda logits, _: logits).requires_grad_(False)

        def forward(self, tokens, labels):
            with torch.no_grad():
                target = self.teacher(tokens, labels).log_softmax(-1)
            scores = self.head(self.body(self.embed(tokens))).log_softmax(-1)
            return F.kl_div(scores, target, reduction="batchmean", log_target=True)

    tiled(Student)


class GatedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, VOCABULARY), nn.Linear(WIDTH, VOCABULARY)
        self.down = nn.Linear(VOCABULARY, WIDTH)

    def forward(self, x):
        return x + F.dropout(self.down(F.silu(self.gate(x)) * self.up(x)), 0.1)


class Attention(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.project, self.dropout = nn.Linear(WIDTH, 3 * WIDTH, bias=False), dropout

    def forward(self, x):
        q, k, v = self.project(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        later = torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)
        scores = (q @ k.mT / 2).masked_fill(later, -torch.inf)
        weights = F.dropout(scores.softmax(-1), self.dropout)
        return x + (weights @ v).transpose(1, 2).flatten(2)


def squared(model, x):
    loss = model(x).square().mean()
    loss.backward()
    return loss


def sequences(length):
    return [[torch.randn(BATCH, length, WIDTH)] for _ in range(4)]


def test_wide_mlps():
    tiled(
        lambda: nn.Sequential(GatedBlock(), GatedBlock()),
        squared,
        batches=sequences(LENGTH),
        limit=LOGITS,
    )


def test_written_out_attention():
    scores = BATCH * 4 * 400**2 * 4
    build = lambda: nn.Sequential(Attention(), Attention())  # noqa: E731
    tiled(build, squared, batches=sequences(400), limit=scores / 2)


def test_dropout_of_a_wide_tensor_draws_the_same_mask():
    compare(partial(Attention, 0.2), squared, batches=sequences(200), exact=False)


def test_sums_over_tiles_are_kept_in_single_precision():
    def gradient(model, dtype):
        with torch.autocast(device_type(), torch.bfloat16, enabled=dtype is None):
            loss = model.to(dtype)(*batch)
        loss.backward()
        return model.head.weight.grad.double()

    batch, model = text(4 * LENGTH), LanguageModel(cross_entropy)
    true = gradient(copy.deepcopy(model), torch.float64)
    plain = gradient(copy.deepcopy(model), None)
    own = gradient(optimized(model, exact=False), None)
    assert forms(model)["tiled"]
    assert (own - true).norm() <= 2 * (plain - true).norm()


USES = {
    "index": lambda z: z[1, 5:9],
    "mask": lambda z: z[z.detach().amax(-1) > 1],
    "topk": lambda z: z.topk(3).values,
    "cat": lambda z: torch.cat([z, z])[::2, 0],
    "list": lambda z: torch.tensor(z[0, :2].tolist()),
    "numpy": lambda z: torch.from_numpy(z.detach().cpu().numpy()),
    "item": lambda z: torch.tensor(float(z.detach()[2, 3, 4])),
    "text": lambda z: torch.tensor(float(repr(z.detach()).startswith("tensor("))),
    "copy": lambda z: copy.deepcopy(z.detach()),
    "pickle": lambda z: pickle.loads(pickle.dumps(z.detach())),
    "write through a view": lambda z: (z.detach()[0].zero_(), z.sum(-1))[1],
    "half": lambda z: z.to("cpu", torch.float64).sum(0),
}


@pytest.mark.parametrize("use", USES)
def test_returned_logits_are_a_tensor_and_outlast_the_update(use):
    def step(model, *batch):
        loss, logits = model(*batch)
        loss.backward()
        model.head.weight.data.mul_(2)
        return USES[use](logits).detach() + 0

    build = partial(LanguageModel, lambda z, y: (cross_entropy(z, y), z))
    compare(build, step, batches=[text(), text()], exact=False)


def test_an_operand_may_be_written_to_after_the_product():
    class Overwriting(LanguageModel):
        def forward(self, tokens, labels):
            hidden = self.body(self.embed(tokens))
            logits = self.head(hidden)
            hidden.mul_(2)
            loss = cross_entropy(logits, labels)
            return loss + hidden.add_(1).mean()

    def build():
        model = Overwriting(None)
        model.head.requires_grad_(False)
        return model

    tiled(build)


def test_a_weight_that_changes_before_backward_is_refused():
    model = optimized(LanguageModel(cross_entropy, bias=True), exact=False)
    loss = model(*text())
    model.head.bias.data.add_(1)
    with pytest.raises(memfit.MemfitError, match="modified in place"):
        loss.backward()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.square()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda z: z.cumsum(1) / 100,
        Doubled.apply,
        partial(checkpoint, torch.sin, use_reentrant=False),
        lambda z: (z.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4)), z)[1],
    ],
    ids=["no rule", "a Function", "checkpoint", "a hook"],
)
def test_what_needs_a_whole_tensor_gets_one_and_the_plan_counts_it(change):
    build = partial(LanguageModel, lambda z, y: cross_entropy(change(z), y))
    model, peaks = compare(build, exact=False)
    assert peaks[-1] <= 1.1 * memfit.report(model).planned_bytes


def test_two_passes_and_second_derivatives():
    def step(model, *batch):
        loss = model(*batch)
        loss.backward(retain_graph=True)
        (slope,) = torch.autograd.grad(loss, model.body.weight, create_graph=True)
        slope.square().sum().backward()

    compare(partial(LanguageModel, cross_entropy), step, exact=False)


def test_updates_in_backward_leave_deferred_gradients_their_weights():
    def weights(change, batches=sequences(LENGTH)):  # noqa: B008
        torch.manual_seed(1)
        model = nn.Sequential(GatedBlock(), GatedBlock())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        change(model, optimizer)
        for (x,) in batches:
            squared(model, x)
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict())

    def lean(model, optimizer):
        optimized(model, exact=False)
        memfit.optimize_step(optimizer, in_backward=True)

    assert_near(weights(lean), weights(lambda *_: None), 1e-5)


@pytest.mark.cpu_only("NumPy's arrays are on the host")
@pytest.mark.parametrize("is_mlp", [False, True])
def test_the_plan_holds_for_weights_in_memory_that_torch_does_not_own(is_mlp):
    def build():
        model = GatedBlock() if is_mlp else LanguageModel(cross_entropy)
        for weight in model.parameters():
            weight.data = torch.from_numpy(weight.detach().numpy().copy())
        return model

    if is_mlp:
        model, peaks = compare(build, squared, batches=sequences(LENGTH), exact=False)
    else:
        model, peaks = compare(build, exact=False)
    loss = 2 * BATCH * LENGTH * WIDTH * 4 if is_mlp else 1024  # it is taken outside the call
    assert peaks[-1] <= memfit.report(model).planned_bytes + loss


def test_nothing_waits_for_the_cycle_collector():
    model, batch = optimized(LanguageModel(shifted), exact=False), text()
    for _ in range(3):
        assert held_bytes(lambda: (backprop(model, *batch), model.zero_grad())) <= 8192


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_mode_and_gradients_of_some_weights(exact):
    def step(model, *batch):
        with torch.autograd.detect_anomaly():
            model(*batch).backward(inputs=[model.head.bias])
        return torch.autograd.grad(model(*batch), model.body.weight)

    compare(partial(LanguageModel, cross_entropy, bias=True), step, exact=exact)


@pytest.mark.parametrize("exact", [True, False])
def test_two_calls_before_one_backward_pass(exact):
    def step(model, tokens, labels):
        loss = model(tokens, labels) - model(tokens.flip(0), labels) / 2
        loss.backward()
        return loss

    compare(partial(LanguageModel, cross_entropy, tied=True), step, exact=exact)


def test_logits_go_from_one_optimized_call_into_another():
    loss_of = optimized(cross_entropy.__call__, exact=False)

    def step(model, tokens, labels):
        logits = model(tokens, labels)
        loss = (cross_entropy if type(logits) is torch.Tensor else loss_of)(logits, labels)
        loss.backward()
        return loss

    tiled(partial(LanguageModel, lambda logits, _: logits), step)


def test_a_loss_that_is_in_chunks_already():
    def in_chunks(logits, labels):
        return sum(map(cross_entropy, logits.chunk(4, 1), labels.chunk(4, 1)))

    tiled(partial(LanguageModel, in_chunks))

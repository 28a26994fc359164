"""Small models with one tensor that is far wider than the rest, and comparing their steps."""

import torch
from oracle import assert_bytes, assert_identical, measured, random_state, snapshot
from torch import nn

import memfit

BATCH, LENGTH, WIDTH, VOCABULARY = 3, 171, 16, 2053
"""513 rows, so that tiles lie across sequences, and one row is left over."""
LOGITS = BATCH * LENGTH * VOCABULARY * 4  # bytes
IGNORED = -100


class LanguageModel(nn.Module):
    """`loss(logits, labels)` gives its output."""

    def __init__(self, loss, bias=False, tied=False, vocabulary=VOCABULARY):
        super().__init__()
        self.embed, self.body = nn.Embedding(vocabulary, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head, self.loss = nn.Linear(WIDTH, vocabulary, bias=bias), loss
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens, labels):
        return self.loss(self.head(self.body(self.embed(tokens)).tanh()), labels)


def cross_entropy(logits, labels, **options):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def text(length=LENGTH):
    """The first sequence is nearly all prompt, so some tiles have no label."""
    tokens, labels = torch.randint(VOCABULARY, (2, BATCH, length))
    labels[0, :-10] = IGNORED
    return tokens, labels


def backprop(model, *inputs):
    loss = model(*inputs)
    loss.backward()
    return loss


def optimized(model, **options):
    """Models this small spend their time in Python, so time is not to decide."""
    return memfit.optimize(model, **{"budget": "min", "max_slowdown": 50} | options)


def history(model, step, batches):
    """All that can be seen after each step, and each step's peak."""
    optimizer, seen, peaks = torch.optim.SGD(model.parameters(), lr=0.1), [], []
    for batch in batches:
        result, peak = measured(step, model, *batch)
        gradients = {name: weight.grad for name, weight in model.named_parameters()}
        seen.append(snapshot([result, gradients, random_state()]))
        peaks.append(peak)
        del result
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(seen), peaks


def compare(build, step=backprop, *, batches=None, limit=None, tolerance=1e-4, **options):
    """Four steps: one that discovers, one that may try other tiles, and two that follow a plan.

    Without `exact=False` they must match plain PyTorch bit for bit. Returns the model and peaks.
    """
    batches = batches or [text() for _ in range(4)]
    torch.manual_seed(1)
    expected, _ = history(build(), step, batches)
    torch.manual_seed(1)
    actual, peaks = history(model := optimized(build(), **options), step, batches)
    if options.get("exact", True):
        assert_identical(actual, expected)
    else:
        assert_near(actual, expected, tolerance)
    if limit:
        assert_bytes(max(peaks), limit, f"the peak of {peaks}")
    return model, peaks


def assert_near(actual, expected, tolerance=1e-4, where="run"):
    """A floating-point tensor may be off by a share of its norm."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_near(actual[key], expected[key], tolerance, f"{where} > {key}")
    elif isinstance(expected, torch.Tensor) and expected.is_floating_point():
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        assert torch.equal(actual.isnan(), expected.isnan()), where
        actual, expected = (each.cpu().double().nan_to_num() for each in (actual, expected))
        assert (actual - expected).norm() <= tolerance * expected.norm() + 1e-9, where
    else:
        assert_identical(actual, expected, where)

"""Replays that skip work must give the bits of the op that they stand for."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_identical, op_counts, snapshot
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import memfit
from memfit.plan import Plan


def rebuilt_and_plain(build, x):
    """The gradients and buffers of three steps that replay everything, and of plain ones."""
    histories = []
    for wrap in (lambda model: memfit.optimize(model, planner=lambda _: Plan()), lambda m: m):
        torch.manual_seed(0)
        model, history = wrap(build()), []
        for step in range(3):
            leaf = (x + step).requires_grad_()
            model(leaf).backward()
            history.append(
                snapshot([leaf.grad, [p.grad for p in model.parameters()], list(model.buffers())])
            )
        histories.append(snapshot(history))
    return histories


class Normed(nn.Module):
    def __init__(self, norm, view=lambda x: x):
        super().__init__()
        self.norm, self.view = norm, view
        for parameter in norm.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        return self.norm(self.view(x * 3)).sin().sum()


NORMS = {
    "2d": (lambda: nn.BatchNorm2d(37), (4, 37, 5, 7)),
    "one channel": (lambda: nn.BatchNorm2d(1), (4, 1, 9, 9)),
    "rows": (lambda: nn.BatchNorm1d(19), (100, 19)),
    "one pixel": (lambda: nn.BatchNorm2d(19), (100, 19, 1, 1)),
    "3d": (lambda: nn.BatchNorm3d(9), (2, 9, 3, 5, 7)),
    "no weights": (lambda: nn.BatchNorm2d(9, affine=False), (4, 9, 5, 7)),
    "no statistics": (lambda: nn.BatchNorm2d(9, track_running_stats=False), (4, 9, 5, 7)),
    "instance": (lambda: nn.InstanceNorm2d(9, affine=True), (2, 9, 9, 9)),
}
VIEWS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "with gaps": lambda x: torch.cat([x, x], dim=-1)[..., ::2],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("norm", NORMS)
def test_batch_norm(norm, view):
    make, shape = NORMS[norm]
    assert_identical(*rebuilt_and_plain(lambda: Normed(make(), VIEWS[view]), torch.randn(shape)))


@pytest.mark.parametrize(
    ("data", "weights"),
    [(torch.float64,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, torch.float32)],
    ids=str,
)
def test_batch_norm_in_other_dtypes(data, weights):
    x = torch.randn(4, 37, 5, 7, dtype=data)
    assert_identical(*rebuilt_and_plain(lambda: Normed(nn.BatchNorm2d(37)).to(weights), x))


@pytest.mark.cpu_only("cuDNN has no such shortcut")
def test_batch_norm_takes_its_statistics_once():
    model = memfit.optimize(Normed(nn.BatchNorm2d(8)), planner=lambda _: Plan())
    loss, modes = model(torch.randn(4, 8, 8, 8, requires_grad=True)), []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.native_batch_norm.default:
                modes.append("train" if args[5] else "eval")
            return func(*args, **(kwargs or {}))

    with Watching():
        loss.backward()
    assert modes == ["eval"]


class Attention(nn.Module):
    def __init__(self, blind_rows):
        super().__init__()
        self.mask = torch.ones(12, 12, dtype=torch.bool).tril(-blind_rows)

    def forward(self, x):
        return F.scaled_dot_product_attention(x * 2, x.sin(), x, self.mask, 0.1).square().sum()


@pytest.mark.cpu_only("a card takes a fused kernel")
@pytest.mark.parametrize("blind_rows", [0, 2])
def test_attention_with_and_without_rows_that_are_masked_whole(blind_rows):
    x = torch.randn(2, 3, 12, 8)
    assert_identical(*rebuilt_and_plain(lambda: Attention(blind_rows), x))
    model = memfit.optimize(Attention(blind_rows), planner=lambda _: Plan())
    counts = op_counts(model(x.requires_grad_()).backward)
    assert (counts["_softmax"], counts["_safe_softmax"]) == (1, min(blind_rows, 1))

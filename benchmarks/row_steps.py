"""Steps whose rows are independent, beyond a language model's plain loss.

Each gives a module that holds its data, and whose call returns the loss.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Step(nn.Module):
    def __init__(self, loss: Callable[[Step], Tensor], **members: nn.Module | Tensor) -> None:
        super().__init__()
        self.loss = loss
        for name, member in members.items():
            if isinstance(member, nn.Module | nn.Parameter):
                setattr(self, name, member)
            else:
                self.register_buffer(name, member)

    def forward(self) -> Tensor:
        return self.loss(self)


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = map(nn.Linear, widths, widths[1:])
    return nn.Sequential(*[each for layer in layers for each in (layer, activation())][:-1])


def language(loss: Callable[[Tensor, Tensor], Tensor]) -> Step:
    """The logits take 8 MiB."""
    states, labels = torch.randn(4, 256, 32), torch.randint(2048, (4, 256))
    head = mlp(32, 32, 2048, activation=nn.Tanh)
    return Step(lambda s: loss(s.head(s.states), s.labels), head=head, states=states, labels=labels)


def _scores(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(-1, labels[..., None]).sum((1, 2))


def preference(logits: Tensor, labels: Tensor) -> Tensor:
    chosen, rejected = map(_scores, logits.chunk(2), labels.chunk(2))
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def by_sequence(logits: Tensor, labels: Tensor) -> Tensor:
    logits = logits[:, :-1] / 0.7
    picked = logits.gather(-1, labels[:, 1:, None]).squeeze(-1)
    return (torch.stack([each.logsumexp(-1) for each in logits]) - picked).mean()


def by_index(logits: Tensor, labels: Tensor) -> Tensor:
    return sum(F.cross_entropy(logits[index], labels[index]) for index in range(len(logits)))


def by_mask(logits: Tensor, labels: Tensor) -> Tensor:
    counts = labels[:, 1:] % 3 > 0
    return F.cross_entropy(logits[:, :-1][counts], labels[:, 1:][counts])


def rejoined(logits: Tensor, labels: Tensor) -> Tensor:
    first, second = logits.chunk(2)
    stacked = torch.stack([each.tanh() for each in first])
    return F.cross_entropy(torch.cat([second, stacked]).flatten(0, 1), labels.flatten())


def fused_attention() -> Step:
    """As in SwinUNETR: many windows, and tiny heads."""

    def loss(s: Step) -> Tensor:
        q, k, v = s.qkv(s.x).reshape(27, 343, 3, 3, 4).permute(2, 0, 3, 1, 4)
        return ((q @ k.transpose(-2, -1)).softmax(-1) @ v).square().mean()

    return Step(loss, qkv=nn.Linear(12, 36), x=torch.randn(27, 343, 12))


def contrastive(is_clip: bool, count: int = 2048) -> Step:
    """CLIP's loss over rows and columns, or SimCLR's without the diagonal."""

    def loss(s: Step) -> Tensor:
        left = F.normalize(s.towers[0](s.x))
        right = F.normalize(s.towers[1](s.y)) if is_clip else left
        logits, labels = left @ right.t() * s.scale.exp(), torch.arange(count, device=left.device)
        if is_clip:
            return F.cross_entropy(logits, labels) + F.cross_entropy(logits.t(), labels)
        return F.cross_entropy(logits.fill_diagonal_(-torch.inf), labels.roll(count // 2))

    towers = nn.ModuleList(nn.Linear(32, 32) for _ in range(1 + is_clip))
    x, y = torch.randn(2, count, 32)
    return Step(loss, towers=towers, x=x, y=y, scale=nn.Parameter(torch.tensor(2.0)))


def points(count: int = 32_768) -> Step:
    """An MLP as in NeRF."""
    net, x = mlp(27, *[64] * 6, 4), torch.randn(count, 27)
    return Step(lambda s: s.net(s.x).square().sum(), net=net, x=x)


def points_with_a_skip(count: int = 32_768) -> Step:
    def loss(s: Step) -> Tensor:
        return s.second(torch.cat([s.first(s.x).sin(), s.x], 1)).square().sum()

    first, second = mlp(64, 64, 64, activation=nn.SiLU), mlp(128, 64, 64, 1)
    return Step(loss, first=first, second=second, x=torch.randn(count, 64))


def weighted_messages(x: Tensor, layer: nn.Module, edges: Tensor, weights: Tensor) -> Tensor:
    messages = weights[:, None] * layer(x).index_select(0, edges[0])
    return torch.zeros_like(x).scatter_add_(0, edges[1][:, None].expand_as(messages), messages)


def learnt_messages(x: Tensor, layer: nn.Module, edges: Tensor, weights: Tensor) -> Tensor:
    messages = layer(torch.cat([x[edges[0]], x[edges[1]]], 1)).tanh()
    return x.index_add(0, edges[1], messages / 20)


def graph(convolve: Callable[..., Tensor], depth: int) -> Step:
    """The messages take 14.6 MiB, and the nodes 0.7."""

    def loss(s: Step) -> Tensor:
        x = s.x
        for layer in s.layers:
            x = convolve(x, layer, s.edges, s.weights).relu()
        return x.square().mean()

    layers = nn.ModuleList(nn.Linear(depth, 64) for _ in range(3))
    edges, weights = torch.randint(3000, (2, 60_000)), torch.rand(60_000)
    return Step(loss, layers=layers, x=torch.randn(3000, 64), edges=edges, weights=weights)


STEPS: dict[str, Callable[[], Step]] = {
    "logits split for DPO": partial(language, preference),
    "sequence by sequence": partial(language, by_sequence),
    "sequences by index": partial(language, by_index),
    "logits under a mask": partial(language, by_mask),
    "split and joined": partial(language, rejoined),
    "attention, fused qkv": fused_attention,
    "CLIP": partial(contrastive, is_clip=True),
    "SimCLR": partial(contrastive, is_clip=False),
    "MLP over points": points,
    "MLP with a skip": points_with_a_skip,
    "weighted messages": partial(graph, weighted_messages, 64),
    "learnt messages": partial(graph, learnt_messages, 128),
}

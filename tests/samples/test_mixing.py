"""Mixing is refused by whichever way it comes, and what only looks like it is accepted."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from one_by_one import Net, assert_refused, close, looped, run
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import memfit

SIZE = 4
WIDTHS = pytest.mark.parametrize("width", [3, SIZE], ids=["oblong", "square"])


def towers(function, width):
    parts = {name: nn.Linear(width, width) for name in "fgh"}
    return Net(function, **parts).double()


def pairs(width):
    return torch.randn(SIZE, width).double(), torch.randn(SIZE, width).double()


def assert_as_loop(model, inputs, loss, own_loss=None):
    """`own_loss` is that of one sample, if `loss` does not work for one."""
    expected = looped(model, inputs, own_loss or loss)
    close(dict(run(model, inputs, "grad", loss=loss).grad), expected)


def wavy(model, *inputs):
    return model(*inputs).sin().mean()


def paired_by_copies(u, v):
    return (u[:, None].repeat(1, len(v), 1) * v).sum(1)


MEETINGS = {
    "product": lambda u, v: u @ v.T,
    "product from the left": lambda u, v: (v @ u.T).T,
    "einsum": lambda u, v: torch.einsum("id,jd->ij", u, v),
    "bmm": lambda u, v: torch.bmm(u[:, None], v.T.expand(len(u), -1, -1)),
    "cdist": torch.cdist,
    "cdist by products": lambda u, v: torch.cdist(u, v, compute_mode="use_mm_for_euclid_dist"),
    "broadcast": lambda u, v: (u[:, None] - v).square().sum(2),
    "cosine": lambda u, v: F.cosine_similarity(u[:, None], v[None], dim=2),
    "copies": paired_by_copies,
    "flat copies": lambda u, v: u.repeat_interleave(len(v), 0) * v.repeat(len(u), 1),
    "joined copies": lambda u, v: torch.cat(torch.broadcast_tensors(u[:, None], v), 2).prod(2),
    "row by row": lambda u, v: torch.stack([v @ row for row in u]),
    "outer": lambda u, v: torch.addr(torch.zeros(()).double(), u[:, 0], v[:, 0]),
    "attention": lambda u, v: (u @ v.T).softmax(1) @ v,
    "fused attention": lambda u, v: F.scaled_dot_product_attention(
        u[None, None], v[None, None], v[None, None]
    ),
    "kernels": lambda u, v: F.conv1d(u[:, None], v[:, None]),
    "mean": lambda u, v: u - v.mean(0),
    "centred": lambda u, v: u * (v - v.mean(0)),
    "deviation": lambda u, v: u / v.std(),
    "softmax": lambda u, v: u * v.softmax(0),
    "neighbour": lambda u, v: u + v.roll(1, 0),
    "first": lambda u, v: u * v[0],
    "after agreeing": lambda u, v: (u + v) @ v.T,
    "before agreeing": lambda u, v: (u @ v.T).sum(1, keepdim=True) + v,
}
SOURCES = {
    "tower": lambda net, a, b: net.g(b),
    "raw": lambda net, a, b: b,
    "detached": lambda net, a, b: net.g(b).detach(),
    "itself": lambda net, a, b: net.g(a),
}


@WIDTHS
@pytest.mark.parametrize("meeting", MEETINGS)
def test_mixing_through_a_second_input(meeting, width):
    for source in SOURCES.values():
        model = towers(lambda n, a, b, s=source: MEETINGS[meeting](n.f(a), s(n, a, b)), width)
        assert_refused(model, pairs(width))


@WIDTHS
@pytest.mark.parametrize("meeting", MEETINGS)
def test_mixing_with_what_only_the_loss_reads(meeting, width):
    def loss(model, a, b):
        return MEETINGS[meeting](model(a), b).sin().mean()

    assert_refused(towers(lambda n, a: n.f(a), width), pairs(width), loss=loss)


@pytest.mark.parametrize("meeting", MEETINGS)
def test_mixing_that_does_not_reach_the_loss(meeting):
    def forward(net, a, b):
        u, v = net.f(a), net.g(b)
        unused = MEETINGS[meeting](u, v)
        return u.sin().sum(1) + v.cos().sum(1), unused * net.h.bias[0]

    def loss(model, a, b):
        losses, unused = model(a, b)
        unused.abs().max().item()
        return losses.mean()

    assert_as_loop(towers(forward, 3), pairs(3), loss)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_an_unused_result_of_a_checkpoint(is_reentrant):
    def block(net, u):
        return net.g(u), net.h(u - u.mean(0))

    def forward(net, a):
        return checkpoint(block, net, net.f(a), use_reentrant=is_reentrant)[0]

    model, (a, _) = towers(forward, 3), pairs(3)
    assert_as_loop(model, [a], wavy, lambda net, a: net.g(net.f(a)).sin().mean())


@pytest.mark.parametrize("meeting", ["product", "cdist", "attention", "mean", "neighbour"])
def test_mixing_with_a_closure_and_with_an_input_that_has_its_samples_second(meeting):
    a, b = pairs(3)
    assert_refused(towers(lambda n, a: MEETINGS[meeting](n.f(a), n.g(b)), 3), [a])
    assert_refused(towers(lambda n, a, b: MEETINGS[meeting](n.f(a), n.g(b.T)), 3), [a, b.T])


@pytest.mark.parametrize("meeting", ["product", "cdist", "broadcast", "cosine", "attention"])
def test_a_shared_table_that_is_as_wide_as_the_batch_is_long(meeting):
    table = torch.randn(3, SIZE).double()
    for source in SOURCES["tower"], SOURCES["raw"]:
        model = towers(lambda n, a, b, s=source: MEETINGS[meeting](n.f(a), s(n, a, b)), SIZE)
        assert_as_loop(model, [pairs(SIZE)[0], table], wavy)


def test_two_further_inputs_do_not_vouch_for_each_other():
    model = towers(lambda n, a, b, c: n.f(a) @ n.g(b).T - n.f(a) @ n.g(c).T, 3)
    assert_refused(model, [*pairs(3), pairs(3)[0]])


def test_further_inputs_that_mix_before_they_meet_the_first():
    def forward(net, a, b, c):
        return net.f(a).sum() + (net.g(b) * c.sum(0)).sum()

    assert_refused(towers(forward, 3), [*pairs(3), pairs(3)[0]], loss=Net.__call__)


def test_an_rnn_that_runs_along_the_batch():
    a, b = pairs(3)
    model = Net(lambda n, a: n.rnn(b)[0][:, 1:] * a, rnn=nn.GRU(3, 2, 2, bidirectional=True))
    assert_refused(model.double(), [a])


def test_only_the_diagonal_of_a_similarity_may_be_used():
    model = towers(lambda n, a, b: n.pick(n.f(a) @ n.g(b).T / 2), 3)
    for model.pick in torch.diagonal, torch.diag, lambda s: s[range(len(s)), range(len(s))]:
        assert_as_loop(model, pairs(3), wavy)
    for model.pick in lambda s: s.diagonal(1), lambda s: s[0], lambda s: s.softmax(1).diag():
        assert_refused(model, pairs(3))


def through_data(net, u):
    net.h.bias.data.lerp_(u.detach().mean(0), 0.1)
    return net.h(u)


def by_new_data(net, u):
    net.h.bias.data = u.detach().mean(0)
    return net.h(u)


def through_an_older_view(net, u):
    statistics = u.new_zeros(2, 3)
    mean = statistics[0]
    statistics.copy_(u.detach().mean(0))
    return u - mean


STATISTICS = {
    "no_grad": lambda n, u: u - torch.no_grad()(torch.mean)(u, 0),
    "data": lambda n, u: u / u.data.std(),
    "item": lambda n, u: u / u.std().item(),
    "float": lambda n, u: u - torch.full((3,), float(u.detach().mean())),
    "threshold": lambda n, u: u * (u > u.median()),
    "quantized": lambda n, u: u + (9 * u.mean(0)).long(),
    "hardest": lambda n, u: u[u[:, 0].argsort()[:2]],
    "the hardest": lambda n, u: u[u[:, 0].argmax()],
    "best": lambda n, u: u - u[u[:, :1].argmax(0)],
    "through data": through_data,
    "by new data": by_new_data,
    "through an older view": through_an_older_view,
}


@pytest.mark.parametrize("name", STATISTICS)
def test_statistics_without_a_graph(name):
    assert_refused(towers(lambda n, a: STATISTICS[name](n, n.f(a)), 3), pairs(3)[:1])
    assert_refused(towers(lambda n, a, b: STATISTICS[name](n, n.f(a) * b), 3), pairs(3))


def test_statistics_that_are_only_kept():
    def forward(net, a):
        u = net.f(a)
        net.average.data.lerp_(u.detach().mean(0), 0.1)
        net.largest = u.abs().max().item()
        return net.g(u) / 3

    model = towers(forward, 3)
    model.register_buffer("average", torch.zeros(3).double())
    assert_as_loop(model, pairs(3)[:1], wavy)


def test_a_transposed_twin_is_not_taken_for_a_shared_input():
    assert_refused(towers(lambda n, a, b: n.f(a) + n.g(b).T, SIZE), pairs(SIZE))


def test_the_refusal_names_the_input_and_the_way_out():
    model, (a, table) = towers(lambda n, a, b: n.f(a) @ b.T, 3), pairs(3)
    assert_refused(model, [a, table], r"op mm in the model.*shape \(4, 3\).*buffer")
    model.register_buffer("table", table)
    assert_as_loop(model, [a], lambda model, a: wavy(model, a, model.table))


@dataclass
class Box:
    value: torch.Tensor


class Similarity(nn.Linear):
    def forward(self, a, other, unwrap):
        return super().forward(a) @ unwrap(other).T


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda b: b, lambda b: b),
        (lambda b: {"b": [b]}, lambda b: b["b"][0]),
        (Box, lambda b: b.value),
    ],
    ids=["keyword", "nested", "dataclass"],
)
def test_ways_to_pass_a_second_input(wrap, unwrap):
    def loss(model, a, b):
        return model(a, other=wrap(b), unwrap=unwrap).sin().mean()

    assert_refused(Similarity(3, 3).double(), pairs(3), loss=loss)


def histogram(y):
    return torch.zeros(3).index_put_((y,), torch.ones(()), accumulate=True)


LABELS = {
    "equal labels": lambda out, y: out[:, 0] * (y[:, None] == y).sum(1),
    "frequencies": lambda out, y: out[:, 0] / y.bincount()[y],
    "histogram": lambda out, y: out[:, 0] / histogram(y)[y],
    "one-hot frequencies": lambda out, y: out * F.one_hot(y, 3) / F.one_hot(y, 3).sum(0),
    "largest": lambda out, y: out * y.max(),
    "sum": lambda out, y: (out + y.sum()).sin(),
    "scaled too early": lambda out, y: (out / y.sum()).sin(),
    "running sum": lambda out, y: out[:, 0] * y.cumsum(0),
    "ranks": lambda out, y: out[:, 0] * y.argsort().argsort(),
    "membership": lambda out, y: out[:, 0] * torch.isin(y + 1, y),
    "centred": lambda out, y: out[:, 0] * (y - y.double().mean()),
    "neighbour's": lambda out, y: F.cross_entropy(out, y.roll(1)),
    "neighbour's by index": lambda out, y: out[torch.arange(SIZE), y.roll(1)],
    "everyone's": lambda out, y: out[:, y],
    "another's row": lambda out, y: out[y],
    "another's row, gathered": lambda out, y: out.gather(0, y[:, None]),
    "first come": lambda out, y: out[(y > 0).cumsum(0) < 2],
    "class means": lambda out, y: out - torch.zeros(3, 3).double().index_add(0, y, out)[y],
}


@pytest.mark.parametrize("is_input", [False, True])
@pytest.mark.parametrize("name", LABELS)
def test_mixing_through_labels(name, is_input):
    def loss(model, a, y):
        return model(a, y) if is_input else LABELS[name](model.f(a), y).mean()

    model = towers(lambda n, a, y: LABELS[name](n.f(a), y).mean(), 3)
    assert_refused(model, [pairs(3)[0], torch.tensor([0, 2, 1, 2])], loss=loss)


def with_teacher(model, a, b, is_first):
    student = None if is_first else model(a)
    with torch.no_grad():
        teacher = model(b)
    return ((model(a) if is_first else student) @ teacher.T).logsumexp(1).mean()


MIXING_LOSSES = {
    "second call": lambda m, a, b: (m(a) @ m(b.float().double()).T).logsumexp(1).mean(),
    "teacher first": lambda m, a, b: with_teacher(m, a, b, True),
    "teacher last": lambda m, a, b: with_teacher(m, a, b, False),
    "parts": lambda m, a, b: (m.f(a) @ m.g(b).T).logsumexp(1).mean(),
    "neighbour as target": lambda m, a, b: F.mse_loss(m(a), m(a).flip(0)),
    "neighbour's target": lambda m, a, b: F.mse_loss(m(a), b.flip(0)),
    "root of the mean": lambda m, a, b: F.mse_loss(m(a), b).sqrt(),
    "norm": lambda m, a, b: m(a).norm(),
    "worst": lambda m, a, b: m(a).max(),
    "variance": lambda m, a, b: m(a).var(0).sum(),
    "squared mean": lambda m, a, b: m(a).mean(0).square().sum(),
    "covariance": lambda m, a, b: (m(a).T @ m(a)).square().sum(),
    "product of totals": lambda m, a, b: m(a).sum() * m.g(b).sum(),
    "ratio": lambda m, a, b: m(a).sum() / m(a).detach().exp().sum(),
    "product of rows": lambda m, a, b: m(a)[0].sum() * m(a)[1].sum(),
    "root of rows": lambda m, a, b: sum(row.square().sum() for row in m(a)).sqrt(),
}


@pytest.mark.parametrize("name", MIXING_LOSSES)
def test_losses_that_are_no_sum_over_samples(name):
    assert_refused(towers(lambda n, a: n.f(a), 3), pairs(3), loss=MIXING_LOSSES[name])


def test_mixing_in_the_last_op():
    model, (a, b) = towers(lambda n, a: n.f(a), 3), pairs(3)
    weights = torch.ones(SIZE, SIZE).double()
    with pytest.raises(memfit.MemfitError, match="mixes"), memfit.per_sample(model, "norm"):
        torch.cdist(model(a), b).backward(weights)


def penalty(model):
    return model.f.weight.square().sum()


def accumulated(terms, start):
    for term in terms:
        start += term
    return start


def assigned(terms):
    losses = torch.zeros(len(terms)).double()
    for place, term in enumerate(terms):
        losses[place] = term
    return losses.mean()


TOTALS = {
    "sum": lambda m, terms: sum(terms) / len(terms),
    "in place": lambda m, terms: accumulated(terms, torch.zeros(()).double()) / len(terms),
    "from zero": lambda m, terms: accumulated([t / len(terms) for t in terms], 0),
    "backwards": lambda m, terms: sum(terms[::-1]) / len(terms),
    "stack": lambda m, terms: torch.stack(terms).mean(),
    "cat": lambda m, terms: torch.cat([term[None] for term in terms]).mean(),
    "assigned": lambda m, terms: assigned(terms),
    "penalty last": lambda m, terms: sum(terms) / len(terms) + penalty(m),
    "penalty first": lambda m, terms: sum((t / len(terms) for t in terms), penalty(m)),
    "penalty for each": lambda m, terms: sum(t + penalty(m) for t in terms) / len(terms),
}
TERMS = [
    lambda m, out, b, y: [F.cross_entropy(out[i], y[i]) for i in range(len(out))],
    lambda m, out, b, y: [F.cross_entropy(*x) for x in zip(out.split(1), y.split(1), strict=True)],
    lambda m, out, b, y: [F.mse_loss(u, v) for u, v in zip(out.unbind(), b, strict=True)],
    lambda m, out, b, y: [u.logsumexp(0) - u[k] + u.max() for u, k in zip(out, y, strict=True)],
    lambda m, out, b, y: [m.g(u).norm() * (u @ v) for u, v in zip(out, b, strict=True)],
    lambda m, out, b, y: [(u @ m.g.bias + m.h.bias[0]).sin() for u in out],
]


@WIDTHS
@pytest.mark.parametrize("total", TOTALS)
def test_a_loss_row_by_row(total, width):
    model, inputs = towers(lambda n, a: n.f(a), width), [*pairs(width), torch.tensor([0, 2, 1, 2])]
    for terms in TERMS:
        assert_as_loop(
            model, inputs, lambda m, a, b, y, t=terms: TOTALS[total](m, t(m, m(a), b, y))
        )


def in_order_of_length(model, a, b):
    order = b[:, 0].argsort()
    return F.mse_loss(model(a[order]), b[order])


def masked_mean(model, a, b, is_early):
    mask = (b >= b.amax(1, keepdim=True)).double()
    terms = model(a).sin() * mask
    return (terms / mask.sum()).sum() if is_early else terms.sum() / mask.sum().clamp_min(1)


CLASS_WEIGHTS = torch.arange(1.0, SIZE + 1).double()
SOUND_LOSSES = {
    "target": lambda m, a, b: F.smooth_l1_loss(m(a), b),
    "soft labels": lambda m, a, b: F.cross_entropy(m(a), b.softmax(1)),
    "two towers": lambda m, a, b: m(a).sin().mean() + m.g(b).cos().mean(),
    "squared norm": lambda m, a, b: (m(a) - b).norm() ** 2 / len(a),
    "dot": lambda m, a, b: m(a)[:, 0].sin() @ b[:, 0] / len(a),
    "masked mean": lambda m, a, b: masked_mean(m, a, b, False),
    "scaled terms": lambda m, a, b: masked_mean(m, a, b, True),
    "with a metric": lambda m, a, b: m(a).sin().mean() + b.max(),
    "margin": lambda m, a, b: F.multi_margin_loss(m(a), b.argmax(1)),
    "one-hot": lambda m, a, b: (m(a).sin() * F.one_hot(b.argmax(1), b.shape[1])).mean(),
    "listed columns": lambda m, a, b: m(a)[:, [0, 2, 1, 2]].sin().mean(),
    "listed labels": lambda m, a, b: F.cross_entropy(m(a), torch.tensor(b.argmax(1).tolist())),
    "class weights": lambda m, a, b: (
        m(a)[:, 0].sin() * CLASS_WEIGHTS.to(b.device)[b.argmax(1)]
    ).mean(),
    "repeated": lambda m, a, b: m(a).repeat_interleave(b.argmax(1) + 1, 0).sin().sum() / len(a),
    "nonzero": lambda m, a, b: m(a)[(b > 0).nonzero(as_tuple=True)].sin().sum() / len(a),
    "picked": lambda m, a, b: m(a)[torch.arange(len(a)), b.argmax(1)].sin().mean(),
}


@WIDTHS
@pytest.mark.parametrize("name", SOUND_LOSSES)
def test_losses_that_are_a_sum_over_samples(name, width):
    assert_as_loop(towers(lambda n, a: n.f(a), width), pairs(width), SOUND_LOSSES[name])


def test_inputs_and_targets_that_are_put_in_order():
    model, (a, b) = towers(lambda n, a: n.f(a), 3), pairs(3)
    order = b[:, 0].argsort()
    expected = looped(model, [a[order], b[order]], in_order_of_length)
    close(dict(run(model, [a, b], "grad", loss=in_order_of_length).grad), expected)


def test_terms_that_only_the_labels_pick():
    def at_once(model, a, y):
        return model(a).sin().mean() + model.g.bias[y].mean()

    def one_by_one(model, a, y):
        loss = 0
        for row, label in zip(model(a), y, strict=True):
            loss = loss + row.sin().sum() - model.g.weight[label, 0]
        return loss / len(a)

    for loss in at_once, one_by_one:
        inputs = pairs(3)[0], torch.tensor([0, 2, 1, 2])
        assert_as_loop(towers(lambda n, a: n.f(a), 3), inputs, loss)


def test_a_permutation_that_is_given():
    def forward(net, a):
        moved = torch.empty_like(a)
        moved[order] = net.f(a[order]).gather(0, order[:, None].expand(-1, 3))[order.argsort()]
        return moved * a

    model, order, (a, _) = towers(forward, 3), torch.tensor([2, 0, 3, 1]), pairs(3)
    assert_as_loop(model, [a], wavy, lambda net, a: (net.f(a) * a).sin().mean())


def test_shared_tensors_in_the_loss():
    def loss(model, a):
        terms = F.cross_entropy(model(a) * scales, a.argmax(1), weight=scales, reduction="none")
        return terms.mean() + (model.f.weight - anchor).norm()

    scales, anchor = torch.rand(SIZE).double(), torch.randn(SIZE, SIZE).double()
    assert_as_loop(towers(lambda n, a: n.f(a), SIZE), pairs(SIZE)[:1], loss)


def attend(x, mask):
    return F.scaled_dot_product_attention(*[x[:, None]] * 3, mask)


def with_padding(net, x, mask):
    allowed = (x[:, None, :, 0] > -9) & mask.bool()
    return (net.f(x) @ x.mT).masked_fill(~allowed, -9).softmax(2)


def with_state(net, x, state):
    return net.rnn(x, state[:, : len(x)].contiguous())[0]


SHARED = {
    "table": (lambda n, x, t: n.f(x) + t, (SIZE, 3)),
    "table through a layer": (lambda n, x, t: n.f(x + n.g(t)), (SIZE, 3)),
    "table, joined": (
        lambda n, x, t: n.f(torch.cat([x[..., 1:], t.expand(len(x), -1, -1)], 2)),
        (SIZE, 1),
    ),
    "table, mixed first": (lambda n, x, t: n.f(x * n.g(t).mean(0)) + n.h(t.cumsum(0)), (SIZE, 3)),
    "table, row by row": (lambda n, x, t: torch.stack([n.f(row + t) for row in x]), (SIZE, 3)),
    "distances": (lambda n, x, t: n.f(x) @ x.mT - (t[:, None] - t).abs(), (SIZE,)),
    "mask": (lambda n, x, t: attend(attend(n.f(x), t)[:, 0], t), (SIZE, SIZE)),
    "mask and padding": (with_padding, (SIZE, SIZE)),
    "mask of a module": (lambda n, x, t: n.attention(x, x, x, attn_mask=t)[0], (SIZE, SIZE)),
    "adjacency": (lambda n, x, t: n.g(t @ n.f(x)), (SIZE, SIZE)),
    "mask of a weight": (lambda n, x, t: F.linear(x, n.f.weight[[0, 1, 2, 0]] * t), (SIZE, 3)),
    "projection": (lambda n, x, t: n.f(x).mT @ t, (SIZE, 2)),
}


@pytest.mark.parametrize("name", SHARED)
def test_shared_inputs_whose_size_is_the_batchs_by_chance(name):
    function, shape = SHARED[name]
    model, shared = towers(function, 3), torch.randn(shape).double()
    model.attention = nn.MultiheadAttention(3, 1, batch_first=True).double()
    x = torch.randn(SIZE, SIZE, 3).double()
    assert_as_loop(model, [x], lambda m, x: wavy(m, x, shared))
    model.function = lambda net, x: function(net, x, shared)
    assert_as_loop(model, [x], wavy)


def test_a_first_state_with_as_many_layers_as_samples():
    model = Net(lambda n, x, h: n.rnn(x, h)[0], rnn=nn.GRU(3, 3, 2, batch_first=True)).double()
    x, state = torch.randn(2, 3, 3).double(), torch.randn(2, 2, 3).double()
    expected = looped(
        model,
        [x, state.transpose(0, 1)],
        lambda m, x, h: wavy(m, x, h.transpose(0, 1).contiguous()),
    )
    close(dict(run(model, [x, state], "grad", loss=wavy).grad), expected)


@pytest.mark.parametrize(("size", "count"), [(3, 3), (26, 2), (3, 26)])
@pytest.mark.parametrize(
    "options",
    [{"p": p} for p in (0, 0.5, 1, 2, 3, torch.inf)]
    + [{"compute_mode": f"{use}_mm_for_euclid_dist"} for use in ("use", "donot_use")],
    ids=str,
)
def test_distances_to_prototypes(options, size, count):
    def forward(net, x):
        u = net.f(x)
        return torch.cdist(u, net.centres, **options) + torch.cdist(net.centres, u, **options).T / 2

    model = Net(forward, f=nn.Linear(3, 3), centres=(count, 3)).double()
    assert_as_loop(model, [torch.randn(size, 3).double()], wavy)


@pytest.mark.parametrize("lengths", [[2, 4, 1, 3], [4, 2, 2, 1]], ids=str)
@pytest.mark.parametrize("state", ["none", "learned", "given"])
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_packed_sequences_in_both_directions(kind, state, lengths):
    def forward(net, x, sizes, given):
        packed = rnn.pack_padded_sequence(
            x, sizes.cpu(), batch_first=True, enforce_sorted=is_sorted
        )
        first = {"learned": net.first.repeat(1, len(x), 1), "given": given.transpose(0, 1)}.get(
            state
        )
        output, last = net.rnn(packed, (first, first) if is_lstm and state != "none" else first)
        padded, sizes = rnn.pad_packed_sequence(output, batch_first=True)
        return net.head(
            padded.sum(1) / sizes[:, None].to(x.device)
            + torch.cat([*(last[1] if is_lstm else last)[-2:]], 1)
        )

    is_sorted, is_lstm = lengths == sorted(lengths, reverse=True), kind is nn.LSTM
    parts = {"rnn": kind(3, 2, 2, bidirectional=True), "head": nn.Linear(4, 2), "first": (4, 1, 2)}
    inputs = torch.randn(4, 4, 3).double(), torch.tensor(lengths), torch.randn(4, 4, 2).double()
    assert_as_loop(Net(forward, **parts).double(), inputs, wavy)


class PackingGRU(nn.GRU):
    def forward(self, x, lengths):
        return super().forward(rnn.pack_padded_sequence(x, lengths.cpu(), True, False))[1].sum(0)


def test_an_rnn_that_packs_for_itself():
    inputs = torch.randn(3, 3, 2).double(), torch.tensor([2.0, 3, 1])
    assert_as_loop(PackingGRU(2, 2, bidirectional=True).double(), inputs, wavy)


def test_sequences_that_come_packed():
    def packed(x, lengths):
        return rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)

    model = Net(lambda n, x: n.rnn(x)[1][0].sum(0), rnn=nn.LSTM(2, 2, bidirectional=True)).double()
    inputs = torch.randn(3, 3, 2).double(), torch.tensor([2, 3, 1])
    expected = looped(model, inputs, lambda m, *inputs: wavy(m, packed(*inputs)))
    close(dict(run(model, [packed(*inputs)], "grad", loss=wavy).grad), expected)


def test_sequences_that_the_model_sorts_by_length():
    def forward(net, x, lengths):
        lengths, order = lengths.sort(descending=True)
        output = net.rnn(rnn.pack_padded_sequence(x[order], lengths.cpu(), batch_first=True))[0]
        padded = rnn.pad_packed_sequence(output, batch_first=True)[0]
        last = padded[torch.arange(len(x)), lengths - 1] + padded.sum(1) / lengths[:, None]
        return last[order.argsort()] * x[:, 0, :1]

    model = Net(forward, rnn=nn.LSTM(3, 4, bidirectional=True, proj_size=2)).double()
    assert_as_loop(model, [torch.randn(3, 4, 3).double(), torch.tensor([2, 4, 3])], wavy)

"""Each kind of layer agrees with a loop over single samples."""

import pytest
import torch
import torch.nn.functional as F
from accelerators import skip_if_simulated
from hypothesis import given, settings
from hypothesis import strategies as st
from one_by_one import Net, close, looped, run, same_as_loop, wavy_loss
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint


def randomized(module):
    for tensor in [*module.parameters(), *module.buffers()]:
        if tensor.is_floating_point():
            tensor.data.uniform_(0.5, 1.5)
    return module


def after_linear(module, width=6):
    return nn.Sequential(nn.Linear(width, width), randomized(module), nn.Linear(width, 2))


LAYERS = {
    "linear": lambda: (nn.Linear(30, 20), (4, 30)),
    "linear on sequences": lambda: (nn.Linear(30, 20), (4, 3, 30)),
    "linear on five dimensions": lambda: (nn.Linear(3, 2, bias=False), (4, 4, 2, 4, 3)),
    "in place": lambda: (
        nn.Sequential(nn.Linear(6, 30), nn.ReLU(True), nn.Linear(30, 30)),
        (3, 2, 6),
    ),
    "layer norm": lambda: (after_linear(nn.LayerNorm((3, 6))), (3, 3, 6)),
    "layer norm on sequences": lambda: (after_linear(nn.LayerNorm(6, bias=False)), (3, 3, 6)),
    "rms norm": lambda: (after_linear(nn.RMSNorm(6)), (3, 3, 6)),
    "group norm": lambda: (after_linear(nn.GroupNorm(2, 4)), (4, 4, 5, 6)),
    "instance norm": lambda: (after_linear(nn.InstanceNorm2d(4, affine=True)), (4, 4, 5, 6)),
    "batch norm": lambda: (after_linear(nn.BatchNorm2d(4).eval()), (4, 4, 5, 6)),
    "batch norm on vectors": lambda: (after_linear(nn.BatchNorm1d(6).eval()), (6, 6)),
    "prelu": lambda: (after_linear(nn.PReLU(3)), (3, 3, 6)),
    "weight norm": lambda: (parametrizations.weight_norm(nn.Conv1d(8, 8, 3)), (3, 8, 4)),
    "spectral norm": lambda: (parametrizations.spectral_norm(nn.Linear(9, 9)).eval(), (3, 9)),
    "orthogonal": lambda: (parametrizations.orthogonal(nn.Linear(4, 4)), (3, 4)),
    "same padding": lambda: (nn.Conv2d(2, 3, (2, 4), padding="same"), (3, 2, 5, 5)),
    "wide convolution": lambda: (nn.Conv2d(32, 32, 3, groups=2), (3, 32, 4, 4)),
    "pools and pads": lambda: (
        nn.Sequential(
            nn.Conv2d(2, 4, 1), nn.MaxPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.PixelShuffle(2), nn.ZeroPad2d(1), nn.LocalResponseNorm(1), nn.AdaptiveAvgPool2d(3),
            nn.Unfold(2), nn.GLU(), nn.Softmax(-1), nn.Flatten(), nn.Linear(8, 2),
        ),
        (3, 2, 4, 4),
    ),
    "encoder": lambda: (nn.TransformerEncoderLayer(16, 2, 24, 0, batch_first=True), (3, 3, 16)),
}  # fmt: skip


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    model, shape = LAYERS[name]()
    same_as_loop(model, torch.randn(shape))


def test_an_instance_norm_may_keep_statistics_without_a_clip():
    model = after_linear(nn.InstanceNorm1d(4, affine=True, track_running_stats=True)).double()
    x = torch.randn(3, 4, 6).double()
    close(dict(run(model, [x], "grad").grad), looped(model, [x]))


@settings(max_examples=40)
@given(st.data())
def test_convolutions(data):
    def each(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(rank)]

    rank, groups = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 3))
    options = {"stride": each(1, 3), "dilation": each(1, 2), "padding": each(0, 1)}
    if is_transposed := data.draw(st.booleans()):
        most = map(max, options["stride"], options["dilation"])
        options["output_padding"] = [data.draw(st.integers(0, n - 1)) for n in most]
    else:
        modes = "zeros", "reflect", "replicate", "circular"
        options["padding_mode"] = data.draw(st.sampled_from(modes))
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    layer = kind(4 * groups, 6 * groups, each(1, 3), groups=groups, **options)
    method = data.draw(st.sampled_from(["auto", "fast", "lean"]))
    # So small that the shares are not worked out at once, or so large that they are.
    x = torch.randn(data.draw(st.integers(2, 4)), 4 * groups, *each(5, 6))
    same_as_loop(layer, x, method=method)


@pytest.mark.parametrize("method", ["fast", "lean"])
def test_frames_merged_with_the_batch(method):
    def forward(net, x):
        return net.norm(net.conv(x.transpose(0, 1).flatten(0, 1)))

    model = Net(forward, conv=nn.Conv2d(16, 16, 3), norm=randomized(nn.GroupNorm(2, 16)))
    same_as_loop(model, torch.randn(3, 2, 16, 4, 4), method=method)


@pytest.mark.parametrize("other", [lambda b: b, lambda b: 2 * b], ids=["leaf", "computed"])
def test_one_gradient_that_goes_to_two_parameters(other):
    """As in an accelerator's fused LSTM cell, whose two biases get the same tensor."""
    model = Net(lambda net, x: x + (net.a + other(net.b)), a=(4,), b=(4,))
    same_as_loop(model, torch.randn(3, 4))


EMBEDDINGS = {
    "plain": lambda: nn.Embedding(40, 12),
    "padding": lambda: nn.Embedding(40, 12, padding_idx=0),
    "small": lambda: nn.Embedding(5, 2),
    "sparse": lambda: nn.Embedding(40, 12, sparse=True),
    "max norm": lambda: nn.Embedding(40, 12, max_norm=100),
    "bag": lambda: nn.EmbeddingBag(40, 12),
    "indexed": lambda: Net(lambda net, ids: net.table[ids], table=(40, 12)),
    "tied": lambda: Net(
        lambda net, ids: F.linear(net.e(ids).tanh(), net.e.weight), e=nn.Embedding(40, 30)
    ),
}


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_embeddings(name):
    if name == "sparse":
        skip_if_simulated("sparse tensors")
    same_as_loop(EMBEDDINGS[name](), torch.randint(5, (3, 4)))


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(nn.RNN, {}), (nn.GRU, {}), (nn.LSTM, {}), (nn.LSTM, {"proj_size": 5})],
    ids=str,
)
def test_recurrent_layers(kind, options, batch_first):
    def forward(net, x):
        output, state = net.rnn(x)
        return (
            output.mean(int(batch_first))[:, :5]
            + (state[0] if kind is nn.LSTM else state)[-1, :, :5]
        )

    layer = kind(4, 12, 2, bidirectional=True, batch_first=batch_first, **options)
    same_as_loop(Net(forward, rnn=layer), torch.randn(3, 3, 4), batch_dim=int(not batch_first))


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_packed_sequences(kind):
    def packed(x, lengths):
        return rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)

    def forward(net, x, lengths=None):
        output = net.rnn(x if lengths is None else packed(x, lengths))[0]
        return net.head(rnn.pad_packed_sequence(output, batch_first=True, total_length=5)[0])

    model = Net(forward, rnn=kind(4, 6), head=nn.Linear(6, 2)).double()
    inputs = torch.randn(3, 5, 4).double(), torch.tensor([2, 5, 3])
    same_as_loop(model, *inputs)
    same_as_loop(model, packed(*inputs), expected=looped(model, inputs))


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"add_bias_kv": True, "add_zero_attn": True}, {"kdim": 6, "vdim": 6}], ids=str
)
def test_attention(options, need_weights):
    def forward(net, x, memory):
        memory = memory[..., : net.attention.kdim]
        return net.attention(x, memory, memory, need_weights=need_weights)[0]

    model = Net(forward, attention=nn.MultiheadAttention(12, 3, **options))
    same_as_loop(model, torch.randn(3, 3, 12), torch.randn(4, 3, 12), batch_dim=1)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ (2 * weight)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return 2 * gradient @ weight.T, torch.einsum("bti,bto->io", x, gradient).mul_(2)


def token_by_assignment(net, x):
    tokens = x.new_zeros(len(x), 4, 8)
    tokens[:, 0] = net.v
    tokens[:, 1:] = net.a(x)
    tokens[:, 1] *= net.v
    return net.b(tokens)


def weight_by_assignment(net, x):
    weight = net.w.clone()
    weight[:4] = weight[:4].tanh() * net.v
    weight.diagonal().add_(net.v)
    return x @ weight


def experts(net, x):
    tokens = x.flatten(0, 1)
    result = torch.zeros_like(tokens)
    for number, expert in enumerate((net.a, net.b)):
        (chosen,) = torch.where((tokens[:, 0] > 0) == number)
        result.index_add_(0, chosen, expert(tokens[chosen]))
    return (result * net.v).view(x.shape)


def own_kernels(net, x):
    kernels = (net.w * net.a(x).mean(1, keepdim=True)).reshape(-1, 8, 1)
    return net.b(F.conv1d(x.mT.reshape(1, -1, 3), kernels, groups=len(x)).view(-1, 8, 3).mT)


def masked(net, x):
    result, mask = x.clone(), x[..., 0] > 0
    result[mask] = net.a(x[mask])
    return net.b(result)


PROGRAMS = {
    "class token": lambda n, x: n.a(torch.cat([n.v.expand(len(x), 1, -1), x], 1)).softmax(1) * n.v,
    "repeated queries": lambda n, x: n.b(n.a(n.w.repeat(len(x), 1, 1)).softmax(-1)) @ x.mT,
    "positions": lambda n, x: n.a(x + n.w[None, :3]),
    "scalar": lambda n, x: x * n.v[0].exp() + n.v[1],
    "reused": lambda n, x: n.a(n.a(n.a(x).tanh()).tanh()) + F.linear(x, n.a.weight.T),
    "two views": lambda n, x: n.a(torch.cat([x, x.flip(1)])).view(2, -1, 3, 8).prod(0),
    "from the left": lambda n, x: n.w @ x.mT,
    "vector": lambda n, x: n.a(x) @ n.v,
    "einsum": lambda n, x: torch.einsum(
        "bthi,hio->btho", x.unflatten(2, (2, 4)), n.w.view(2, 4, 8)
    ),
    "bilinear": lambda n, x: F.bilinear(x[..., :4], x[..., 4:], n.w.view(4, 4, 4), n.v[:4]),
    "attention bias": lambda n, x: F.scaled_dot_product_attention(
        *[n.a(x)[:, None]] * 3, n.w[:3, :3]
    ),
    "one by one": lambda n, x: n.b(torch.stack([n.a(sample) for sample in x])),
    "shuffled": lambda n, x: n.b(n.a(x.roll(1, 0)).roll(-1, 0) + x),
    "last token": lambda n, x: n.b(n.a(x)[torch.arange(len(x)), x[..., 0].argmax(1)]),
    "gathered": lambda n, x: n.b(n.a(x).gather(1, x.argsort(1))),
    "fourier": lambda n, x: n.b(torch.fft.irfft(torch.fft.rfft(n.a(x)) * n.v[:5])),
    "distances": lambda n, x: torch.cdist(n.a(x), n.w),
    "custom function": lambda n, x: n.b(Scaled.apply(n.a(x), n.w)),
    "checkpoint": lambda n, x: n.b(
        checkpoint(lambda y: n.a(y).tanh() @ n.w, x, use_reentrant=False)
    ),
    "token by assignment": token_by_assignment,
    "weight by assignment": weight_by_assignment,
    "experts": experts,
    "own kernels": own_kernels,
    "masked": masked,
}


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name, size):
    """The batch's size is also that of other dimensions, which must not mislead."""
    model = Net(PROGRAMS[name], a=nn.Linear(8, 8), b=nn.Linear(8, 8), w=(8, 8), v=(8,))
    same_as_loop(model, torch.randn(size, 3, 8))


def test_bags_whose_offsets_are_the_samples():
    parts = {"bags": nn.EmbeddingBag(9, 4), "head": nn.Linear(4, 2)}
    model = Net(lambda net, offsets, words: net.head(net.bags(words, offsets)), **parts).double()
    offsets, words = torch.tensor([0, 2, 6]), torch.randint(9, (7,))
    alone = [looped(model, [offsets[:1], own[None]], one_bag) for own in words.split([2, 4, 1])]
    expected = {name: torch.cat([each[name] for each in alone]) for name in alone[0]}
    same_as_loop(model, offsets, words, expected=expected)


def one_bag(model, offsets, words):
    return wavy_loss(model, offsets, words[0])

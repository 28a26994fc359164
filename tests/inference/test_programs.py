"""Random models. Splitting and overwriting must change no result, whatever the ops are."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import same_as_no_grad
from torch import nn

import memfit

pytestmark = [pytest.mark.usefixtures("free_calls"), pytest.mark.filterwarnings("ignore")]
quick = settings.get_profile("costly")


class Apply(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def skip(x, down, merge):
    rough = F.interpolate(down(x), size=x.shape[2:])
    return merge(torch.cat([x, rough], 1))


LAYERS = {
    "conv": lambda: nn.Conv2d(4, 4, 3, padding=1),
    "valid": lambda: nn.Conv2d(4, 4, (4, 1)),
    "overpadded": lambda: nn.Conv2d(4, 4, 2, padding=3),
    "same": lambda: nn.Conv2d(4, 4, 4, padding="same"),
    "strided": lambda: nn.Conv2d(4, 4, 3, (2, 1), 1),
    "thirds": lambda: nn.Conv2d(4, 4, (2, 1), (3, 1)),
    "dilated": lambda: nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=2),
    "reflected": lambda: nn.Conv2d(4, 4, (5, 1), padding=(2, 0), padding_mode="reflect"),
    "circular": lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular"),
    "lopsided": lambda: nn.ReflectionPad2d((0, 0, 1, 4)),
    "cropped": lambda: nn.ZeroPad2d((1, 0, -1, 2)),
    "transposed": lambda: nn.ConvTranspose2d(4, 4, 3, (2, 1), 1, output_padding=(1, 0)),
    "gapped": lambda: nn.ConvTranspose2d(4, 4, (2, 1), (3, 1), dilation=(2, 1)),
    "max": lambda: nn.MaxPool2d(3, (2, 1), 1, ceil_mode=True),
    "average": lambda: nn.AvgPool2d(
        (3, 1), (2, 1), (1, 0), ceil_mode=True, count_include_pad=False
    ),
    "nearest": lambda: nn.Upsample(scale_factor=(2, 1)),
    "bilinear": lambda: nn.Upsample(scale_factor=(2, 1), mode="bilinear"),
    "bicubic": lambda: nn.Upsample(scale_factor=(2, 1), mode="bicubic"),
    "corners": lambda: nn.Upsample(scale_factor=(2, 1), mode="bilinear", align_corners=True),
    "uneven": lambda: nn.Upsample(scale_factor=(1.5, 1)),
    "norm": lambda: nn.BatchNorm2d(4),
    "group": lambda: nn.GroupNorm(2, 4),
    "gate": lambda: Apply(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()),
    "columns": lambda: Apply(lambda x: x - x.amax(3, keepdim=True)),
    "flip": lambda: Apply(lambda x: x + x.flip(2)),
    "ramp": lambda: Apply(lambda x: x + torch.linspace(0, 1, x.shape[2])[:, None]),
    "last": lambda: Apply(
        lambda x, f: f(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.Linear(4, 4)
    ),
    "residual": lambda: Apply(lambda x, f: f(x).add_(x).relu_(), nn.Conv2d(4, 4, 5, padding=2)),
    "skip": lambda: Apply(skip, nn.Conv2d(4, 4, 3, 2, 1), nn.Conv2d(8, 4, 3, padding=1)),
}


@quick
@given(
    st.lists(st.sampled_from(sorted(LAYERS)), min_size=1, max_size=4),
    st.sampled_from([160, 173, 192]),
    st.sampled_from([1, 1, 3]),
)
def test_bands_overlap_enough(names, rows, batch):
    torch.manual_seed(0)
    middle = (LAYERS[name]() for name in names)
    model = nn.Sequential(nn.Conv2d(1, 4, 1), *middle, nn.Conv2d(4, 1, 1)).eval()
    x = torch.randn(batch, 1, rows, 8)
    same_as_no_grad(model, memfit.optimize_inference(model, x, budget="min"), x)


def write_through_a_view(a, b):
    a[:, 1] = b[:, 0]
    return a


def write_then_read_a_view(a, b):
    view = a.transpose(0, 2)
    a.mul_(2)
    return view.transpose(0, 2) + b


def fill_a_new_tensor(a, b):
    mask = a.new_zeros(6, 6)
    mask[2:4] = 1
    return a * mask


def halves(a, b):
    one, other = a.chunk(2, 1)
    return torch.cat([other.tanh(), one * b[:, :3]], 1)


# Each takes and gives 6x6x6, so that no dimension can be told from the batch by its size.
OPS = {
    "add": lambda a, b: a + b,
    "add_": lambda a, b: a.add_(b.clone()),
    "relu_": lambda a, b: a.relu_(),
    "gelu": lambda a, b: F.gelu(a),
    "where": lambda a, b: torch.where(a > 0, 2 - a, b),
    "alias": lambda a, b: F.dropout(a.contiguous().float(), training=False),
    "first": lambda a, b: a + b[0],
    "column": lambda a, b: a * b[:, 0],
    "centre": lambda a, b: a - b.mean(0),
    "sum": lambda a, b: a + b.sum(2, keepdim=True),
    "total": lambda a, b: a + b.mean(),
    "softmax0": lambda a, b: a.softmax(0),
    "softmax1": lambda a, b: a.softmax(-2),
    "cumsum": lambda a, b: a.cumsum(0),
    "roll": lambda a, b: a.roll(1, 0) + b.roll(1),
    "transpose": lambda a, b: a.transpose(0, 1),
    "permute": lambda a, b: a.permute(1, 2, 0),
    "matmul": lambda a, b: a @ b / 6,
    "gram": lambda a, b: (a[:, 0] @ b[:, 1].T)[:, None] + a,
    "einsum": lambda a, b: torch.einsum("abc,cbd->abd", a, b),
    "merge": lambda a, b: a.reshape(36, 6).sin().view(6, 6, 6),
    "inner": lambda a, b: a.transpose(0, 1).reshape(36, 6).softmax(1).view(6, 6, 6).transpose(0, 1),
    "regroup": lambda a, b: a.reshape(4, 54).softmax(1).view(6, 6, 6),
    "pairs": lambda a, b: a.reshape(3, 2, 36).flip(1).view(6, 6, 6),
    "stack": lambda a, b: torch.stack([a, b]).amax(0),
    "cat0": lambda a, b: torch.cat([a[3:].relu(), b[:3] * 2]),
    "cat2": lambda a, b: torch.cat([a.relu(), b + a, b.exp()], 2)[..., 3:15:2],
    "index": lambda a, b: a[torch.arange(6).flip(0)],
    "position": lambda a, b: a + torch.arange(len(a))[:, None, None],
    "count": lambda a, b: a / len(a),
    "expand": lambda a, b: a[:, :1].expand(6, 6, 6) + b,
    "strided": lambda a, b: a.contiguous().as_strided((6, 6, 6), (1, 6, 36)) * 1,
    "norm": lambda a, b: F.layer_norm(a, (6, 6)) + F.layer_norm(b, (6, 6, 6)),
    "statistics": lambda a, b: F.batch_norm(a, None, None, training=True),
    "attention": lambda a, b: F.scaled_dot_product_attention(a, b, b, attn_mask=a[0]),
    "random": lambda a, b: a + torch.rand(6, 6, 6),
    "wide": lambda a, b: a.repeat(1, 1, 64).cos().view(6, 6, 64, 6).mean(2),
    "view write": write_through_a_view,
    "stale view": write_then_read_a_view,
    "fill": fill_a_new_tensor,
    "halves": halves,
}


class Program(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.scale = steps, nn.Parameter(torch.randn(6))

    def forward(self, x):
        values = [x, OPS["wide"](x, x) * self.scale]
        for name, first, second in self.steps:
            values.append(
                OPS[name](values[-1 - first % len(values)], values[-1 - second % len(values)])
            )
        return OPS["wide"](values[-1], x), values[-2]


@quick
@given(
    st.lists(
        st.tuples(st.sampled_from(sorted(OPS)), st.integers(0, 2), st.integers(0, 3)),
        min_size=1,
        max_size=7,
    )
)
def test_any_program_gives_the_same(steps):
    torch.manual_seed(0)
    model, x = Program(steps).eval(), torch.randn(6, 6, 6)
    same_as_no_grad(model, memfit.optimize_inference(model, x, budget="min"), x)
    plain, peak = same_as_no_grad(
        model, memfit.optimize_inference(model, x, split=False), x, exactly=True
    )
    assert peak <= plain

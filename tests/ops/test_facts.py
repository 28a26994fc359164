"""What `ops` says of an op is true of this torch."""

import re

import pytest
import torch

from memfit.ops import cuts, kinds, op_info, overloads
from memfit.ops.info import defaults_of, may_alias
from memfit.ops.neighbors import receptive_field

aten = torch.ops.aten
REGISTERED = torch._C._dispatch_get_all_op_names()
NAMES = {name[6:].partition(".")[0] for name in REGISTERED if name.startswith("aten::")}
NAMES |= {name.removesuffix("_") for name in NAMES}


def constants(kind):
    every = vars(kinds) | vars(overloads)
    return {name: value for name, value in every.items() if isinstance(value, kind)}


def test_every_name_is_an_op():
    assert not {name for each in constants(frozenset).values() for name in each} - NAMES
    assert not cuts.RULES.keys() - {re.sub(r"(?<=[a-z])[123]d", "", name) for name in NAMES}
    for prefix in kinds.NEVER_ALIASING_PREFIXES:
        assert any(name.startswith(prefix) for name in NAMES), prefix


def test_every_part_of_a_pattern_finds_an_op():
    for pattern in constants(re.Pattern).values():
        for part in re.split(r"\|(?![^(]*\))", pattern.pattern):
            assert any(map(re.compile(part).search, NAMES)), part


@pytest.mark.parametrize("name", sorted(kinds.ACTIVATIONS))
def test_an_activation_is_pointwise_in_all_its_forms(name):
    info, x = op_info(getattr(aten, name).default), torch.randn(40) * 4
    expected = info.func(x)
    torch.testing.assert_close(torch.cat([info.func(each) for each in x.split(1)]), expected)
    assert torch.equal(overloads.in_place_overload(info)(x.clone()), expected)
    if out := overloads.out_overload(info):
        assert torch.equal(out(x, out=x), expected)


@pytest.mark.parametrize(
    ("func", "args", "shares"),
    [
        (aten._unsafe_view.default, ([6],), True),
        (aten.dropout.default, (0.0, True), True),
        (aten.contiguous.default, (), True),
        (aten.pad.default, ([0, 0],), False),
        (aten.relu6.default, (), False),
        (aten.clone.default, (), False),
    ],
    ids=str,
)
def test_a_result_lies_in_an_operand_only_where_it_may(func, args, shares):
    x = torch.ones(2, 3)
    assert (func(x, *args).data_ptr() == x.data_ptr()) == may_alias(op_info(func)) == shares


def call_of(func, args):
    """A tuple among the arguments stands for a tensor of that shape."""
    args = [torch.randn(arg) if isinstance(arg, tuple) else arg for arg in args]
    named = defaults_of(func) | dict(zip(defaults_of(func), args, strict=False))
    return args, named, [tuple(arg.shape) for arg in args if isinstance(arg, torch.Tensor)]


@pytest.mark.parametrize(
    ("func", "args", "dims"),
    [
        (aten.add.Tensor, [(4, 1, 3), (5, 3)], [0, 1, 2]),
        (aten.matmul.default, [(8, 5, 3), (3, 4)], [0, 1]),
        (aten.baddbmm.default, [(4,), (2, 5, 3), (2, 3, 4)], [0, 1]),
        (aten.linear.default, [(2, 5, 3), (4, 3), (4,)], [0, 1]),
        (aten.conv2d.default, [(2, 3, 5, 5), (4, 3, 3, 3)], [0]),
        (aten.layer_norm.default, [(2, 5, 3), [3], (3,)], [0, 1]),
        (aten.softmax.int, [(2, 5, 3), 1], [0, 2]),
        (aten.sum.dim_IntList, [(2, 5, 3), [-2]], [0, 1]),
        (aten.permute.default, [(2, 5, 3), [2, 0, 1]], [0, 1, 2]),
        (aten.tril.default, [(2, 3, 3)], [0]),
        (aten.scaled_dot_product_attention.default, [(2, 3, 4, 8)] * 3, [0, 1]),
        (aten.linalg_matrix_exp.default, [(2, 3, 3)], []),
    ],
    ids=str,
)
def test_parts_of_the_operands_give_that_part_of_the_result(func, args, dims):
    args, named, shapes = call_of(func, args)
    whole = func(*args)
    for dim, size in enumerate(whole.shape):
        needs = cuts.operand_dims(op_info(func), named, shapes, tuple(whole.shape), dim)
        assert (needs is not None) == (dim in dims)
        if needs:
            along, parts = iter(needs), []
            for arg in args:
                need = next(along) if isinstance(arg, torch.Tensor) else None
                parts.append(arg if need is None else arg.narrow(need, 1, size - 1))
            torch.testing.assert_close(func(*parts), whole.narrow(dim, 1, size - 1))


@pytest.mark.parametrize(
    ("func", "args"),
    [
        (aten.conv2d.default, [(1, 1, 3, 3), None, [2, 2], [1, 1]]),
        (aten.conv2d.default, [(1, 1, 3, 3), None, [1, 1], [0, 0], [2, 2]]),
        (aten.conv_transpose2d.input, [(1, 1, 4, 4), None, [2, 2], [1, 1]]),
        (aten.avg_pool2d.default, [[2, 2]]),
        (aten.upsample_bilinear2d.vec, [None, False, [2.0, 2.0]]),
    ],
    ids=str,
)
def test_a_row_reads_nothing_outside_its_receptive_field(func, args):
    (x, *rest), named, shapes = call_of(func, [(1, 1, 16, 16), *args])
    y = func(x.requires_grad_(), *rest)
    stride, before, extent, scale = receptive_field(op_info(func).name, named, shapes, y.shape)
    (gradient,) = torch.autograd.grad(y[:, :, 5].sum(), x)
    read = set(gradient.nonzero()[:, 2].tolist())
    assert read
    assert read <= {(5 * stride - before + step) // scale for step in range(extent)}

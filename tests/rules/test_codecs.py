import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_identical, measured

from memfit.layout import flat
from memfit.rules import bits
from memfit.rules.bits import Limits
from memfit.rules.masks import DropoutMask, Gate

DTYPES = st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64])
COUNTS = st.one_of(st.integers(1, 40), st.integers(500, 20_000))


def awkward(count, dtype):
    special = torch.tensor([0.0, -0.0, 6.0, torch.inf, -torch.inf, torch.nan, 1e-30])
    picks = special[torch.randint(len(special), (count,))]
    return torch.where(torch.rand(count) < 0.3, picks, 4 * torch.randn(count)).to(dtype)


def round_trip(codec, data):
    code = codec.encode(data.untyped_storage())
    assert code.nbytes == codec.code_bytes(data.nbytes)
    return flat(codec.decode(code, data.nbytes), data.dtype)


@given(COUNTS, DTYPES)
def test_both_packers_agree_and_invert(count, dtype):
    data, pair = awkward(count, dtype), torch.tensor([2, 3], dtype=dtype)
    codes = [data.new_empty((count + 7) // 8, dtype=torch.uint8, device=d) for d in ("cpu", None)]
    bits.pack_with_numpy(data.cpu(), lambda x: x > 0, codes[0])
    bits.pack_with_torch(data, lambda x: x > 0, codes[1])
    assert_identical(codes[0], codes[1].cpu())
    for unpack, code in zip((bits.unpack_with_numpy, bits.unpack_with_torch), codes, strict=True):
        out = torch.empty_like(data, device=code.device)
        unpack(code, pair.to(code.device), out)
        assert_identical(out.cpu(), pair[(data > 0).long()].cpu())


@given(COUNTS, DTYPES)
def test_gates_give_the_kernels_gradients(count, dtype):
    data, gradient, aten = awkward(count, dtype), torch.randn(count).to(dtype), torch.ops.aten
    finite = torch.where(data.isnan(), 1, data)
    for codec, x, backward in [
        (Gate(dtype, Limits(0.0)), data, lambda x: aten.threshold_backward(gradient, x, 0)),
        (Gate(dtype, Limits(-1.5)), data, lambda x: aten.threshold_backward(gradient, x, -1.5)),
        (
            Gate(dtype, Limits(0.0, 6.0)),
            finite,
            lambda x: aten.hardtanh_backward(gradient, x, 0, 6),
        ),
        (
            Gate(dtype, Limits(0.0, nan_passes=False)),
            data,
            lambda x: aten.leaky_relu_backward(gradient, x, 0.1, False),
        ),
    ]:
        assert codec.is_sound
        assert_identical(backward(round_trip(codec, x.clone())), backward(x))


@pytest.mark.cpu_only("only the CPU's `hardtanh` treats NaN unevenly")
def test_a_clipped_gate_refuses_nan():
    data = torch.tensor([1.0, torch.nan])
    assert Gate(torch.float32, Limits(0.0, 6.0)).encode(data.untyped_storage()) is None


def test_limits_that_round_get_no_gate():
    assert not Gate(torch.bfloat16, Limits(0.1)).is_sound
    assert not Gate(torch.float32, Limits(0.0, torch.inf)).is_sound


@given(COUNTS, st.one_of(DTYPES, st.just(torch.bool)), st.floats(0.01, 0.99))
def test_dropout_masks_come_back_exactly(count, dtype, rate):
    mask = torch.empty(count, dtype=dtype).bernoulli_(rate)
    mask = mask if dtype == torch.bool else mask.div_(rate)
    assert_identical(round_trip(DropoutMask(dtype), mask.clone()), mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_masks_take_one_bit_and_little_on_the_way(dtype):
    data, codec = torch.randn(2**20).to(dtype), Gate(dtype, Limits(0.0))
    code, encoding = measured(codec.encode, data.untyped_storage())
    _, decoding = measured(codec.decode, code, data.nbytes)
    assert code.nbytes == data.numel() // 8
    assert encoding <= data.nbytes / 5
    # Without NumPy, up to two sixteenths of the bits are spread to bytes at a time.
    on_the_way = 64 if data.is_cpu else data.numel() // 7
    assert decoding <= data.nbytes + on_the_way

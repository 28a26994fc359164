"""The guard alone: every way to write breaks it, and no way to read does."""

import ctypes
import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from memfit.device import Backend
from memfit.device.fingerprint import _column_sums
from memfit.tape import writes
from memfit.tape.writes import WriteGuard

pytestmark = pytest.mark.cpu_only("NumPy and ctypes reach only the host's memory")


def fused_step(x):
    weight = nn.Parameter(x.data)
    weight.grad = torch.ones_like(x)
    torch.optim.Adam([weight], fused=True).step()


WRITES = {
    "data": lambda x: x.data[3].neg_(),
    "numpy": lambda x: np.random.default_rng(0).shuffle(x.detach().numpy()),
    "dlpack": lambda x: torch.from_dlpack(x.detach()).add_(1),
    "apply_": lambda x: x.data.apply_(abs),
    "pointer": lambda x: ctypes.memset(x.data_ptr(), 1, 1),
    "fused optimizer": fused_step,
    "freed": lambda x: x.untyped_storage().resize_(0),
}
READS = {
    "numpy": lambda x: x.detach().numpy().sum(),
    "dlpack": lambda x: np.from_dlpack(x.detach()).sum(),
    "pointer": lambda x: x.data_ptr(),
    "save": lambda x: torch.save(x, io.BytesIO()),
    "undone": lambda x: x.data.neg_().neg_(),
}
KINDS = {
    "weight": lambda: nn.Parameter(torch.randn(8, 8)),
    "frozen weight": lambda: nn.Parameter(torch.randn(8, 8), requires_grad=False),
    "input": lambda: torch.randn(8, 8),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("read", READS)
def test_reading_breaks_nothing_and_hides_no_later_write(read, kind):
    for write in WRITES.values() if read != "numpy" else [WRITES["data"]]:
        x = KINDS[kind]()
        address, guard = x.data_ptr(), WriteGuard(x)
        READS[read](x)
        assert not guard.is_broken()
        assert x.data_ptr() == address
        write(x)
        assert guard.is_broken()


def test_a_later_guard_does_not_cover_up_a_write():
    x = KINDS["frozen weight"]()
    first = WriteGuard(x)
    x.data.add_(1)
    second = WriteGuard(x)
    assert (first.is_broken(x), second.is_broken(x)) == (True, False)


def test_an_input_is_guarded_against_an_earlier_alias_but_not_in_its_gaps():
    x = torch.randn(8, 8)
    alias, guard = torch.from_dlpack(x), WriteGuard(x[:, :4])
    alias[:, 4:] = 0
    assert not guard.is_broken()
    alias[7, 3] = 0
    assert guard.is_broken()


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    for module in ("tape.writes", "device.fingerprint"):
        monkeypatch.setattr(f"memfit.{module}.backend_of", lambda device: Backend())


def test_on_an_accelerator_a_frozen_weight_is_read_once(as_on_an_accelerator, monkeypatch):
    x, readings, fingerprint = KINDS["frozen weight"](), [], writes.fingerprint_of
    monkeypatch.setattr(writes, "fingerprint_of", lambda *a: readings.append(1) or fingerprint(*a))
    assert not any(WriteGuard(x).is_broken() for _ in range(3))
    assert len(readings) == 1


@given(st.integers(0, 17), st.integers(1, 3000), st.data())
def test_the_accelerators_checksum_covers_just_its_bytes(start, length, data):
    x = torch.randint(256, (start + length + 9,), dtype=torch.uint8)
    before = _column_sums(x.untyped_storage(), start, length)
    place = data.draw(st.integers(0, len(x) - 1))
    x[place] += 1
    after = _column_sums(x.untyped_storage(), start, length)
    assert torch.equal(before, after) != (start <= place < start + length)


def test_on_an_accelerator_a_doubt_can_be_settled_without_a_wait(as_on_an_accelerator, monkeypatch):
    x = torch.randn(300)
    guard = WriteGuard(x)
    x.data_ptr()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "equal", lambda *_: pytest.fail("the host has waited"))
        assert not guard.is_broken(x, may_wait=False)
    x.data.add_(1)
    with pytest.raises(RuntimeError, match="during the backward pass"):
        guard.is_broken(x, may_wait=False)
    x.add_(1)
    assert guard.is_broken(x, may_wait=False)

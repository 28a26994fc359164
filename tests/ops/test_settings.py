"""A replay runs under the switches that its op had, and leaves them as it found them."""

import contextlib

import pytest
import torch
from oracle import loss_of, same_as_plain, tower
from switches import SWITCHED, fp32_precision
from torch import nn

from memfit.ops import settings

pytestmark = pytest.mark.filterwarnings("ignore:TF32")
EVERYTHING = settings.group_for_modules(frozenset({"cpu"}))


@contextlib.contextmanager
def applied(snapshot):
    undo = []
    settings.apply(snapshot, undo)
    yield
    settings.unwind(undo)


@pytest.mark.parametrize("name", SWITCHED)
def test_a_switch_is_applied_and_taken_back_in_both_directions(name):
    usual = settings.current(EVERYTHING)
    with SWITCHED[name]():
        switched = settings.current(EVERYTHING)
        assert switched != usual
        with applied(usual):
            assert settings.current(settings.ANY_OP)[1] == _kernel_values(usual)
        assert settings.still_hold(switched)
    with applied(switched):
        assert settings.current(settings.ANY_OP)[1] == _kernel_values(switched)
        found = zip(switched[1], settings.current(EVERYTHING)[1], strict=True)
        assert all(wanted in (value, None) for wanted, value in found)
    assert settings.still_hold(usual)


def _kernel_values(recorded):
    values = dict(zip(EVERYTHING.members, recorded[1], strict=True))
    return tuple(values[switch] for switch in settings.ANY_OP.members)


def test_an_inherited_precision_is_still_inherited_afterwards():
    matmul = torch.backends.mkldnn.matmul
    with fp32_precision(matmul, "bf16"):
        narrow = settings.current(settings.PRODUCTS)
    with fp32_precision(torch.backends, "ieee"), applied(narrow):
        assert matmul.fp32_precision == "bf16"
    assert matmul.fp32_precision == "none"


@pytest.mark.parametrize("name", ["mkldnn", "generic precision", "flush denormal"])
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_a_switch_set_for_one_pass_alone(name, when):
    class Faint(nn.GELU):
        def forward(self, x):
            return super().forward(x + x * 1e-30 * 1e-9 * 1e30 * 1e9)

    def step(model, x):
        with SWITCHED[name]() if when == "forward" else contextlib.nullcontext():
            loss = loss_of(model(x))
        with SWITCHED[name]() if when == "backward" else contextlib.nullcontext():
            loss.backward()

    same_as_plain("min", lambda: tower(Faint, 3), step, saves=[], otherwise=None)


@pytest.mark.parametrize(
    "name", ["linalg_lu_factor_ex", "mkldnn_rnn_layer", "_trilinear", "affine_grid_generator"]
)
def test_an_op_that_may_multiply_matrices_reads_every_switch(name):
    assert settings.group_of(name, getattr(torch.ops.aten, name).default.tags) is settings.ANY_OP

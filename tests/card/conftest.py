"""These tests run on the null card, where `tests/test_null_card.py` starts them."""

import sys

import nullcard
import pytest
import torch

from memfit.device import backend_of


def pytest_runtest_setup():
    if not nullcard.IS_ACTIVE:
        pytest.skip("`make test-card` runs it, on the null card")


@pytest.fixture(autouse=True, scope="package")
def _workspaces():
    """cuBLAS takes one for good at each thread's first product, whichever test comes first."""
    backend_of(torch.device("cuda")).take_lasting_workspaces(torch.device("cuda"))


@pytest.fixture(autouse=True)
def _empty_card():
    # pytest keeps the last failure for debuggers, and with it that test's tensors.
    for name in ("last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
    with nullcard.card(24):
        yield

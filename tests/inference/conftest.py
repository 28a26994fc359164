import pytest

from memfit.ops import work


@pytest.fixture
def free_calls(monkeypatch):
    """With no cost to a call, even tiny tensors are split as far as they can be."""
    free = work.ONE_CORE._replace(call_seconds=1e-12, weight_bytes=1e20)
    monkeypatch.setattr(work, "ONE_CORE", free)
    monkeypatch.setattr(work, "ACCELERATOR", free)

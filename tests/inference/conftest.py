import pytest

from memfit.inference import costs


@pytest.fixture
def free_calls(monkeypatch):
    """With no cost to a call, even tiny tensors are split as far as they can be."""
    free = costs.ONE_CORE._replace(call_seconds=1e-12, weight_bytes=1e20)
    monkeypatch.setattr(costs, "ONE_CORE", free)
    monkeypatch.setattr(costs, "ACCELERATOR", free)

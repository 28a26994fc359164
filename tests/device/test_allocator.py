"""The allocator's process-wide setting is on only while an optimized model needs it."""

import pytest
from oracle import backprop, rows, tower

import memfit
from memfit.device import allocator

pytestmark = pytest.mark.cpu_only("glibc holds only the host's tensors")

MAPPED, USUAL = 2**17, 2**25


@pytest.fixture
def thresholds(monkeypatch):
    """Those that glibc is given, with memory so short that `"auto"` asks for mapping."""
    given = []

    class Libc:
        def mallopt(self, option, value):
            given.extend([value] if option == -3 else [])

        def malloc_trim(self, _):
            pass

    monkeypatch.setattr(allocator, "_glibc", Libc)
    monkeypatch.setattr(allocator, "_clients", [])
    monkeypatch.setattr(allocator, "_is_mapping", False)
    monkeypatch.setattr("memfit.runner.limits.available_bytes", lambda _: 2**22)
    monkeypatch.delenv("MALLOC_MMAP_THRESHOLD_", raising=False)
    return given


def test_restoring_the_last_model_undoes_the_setting(thresholds):
    model = memfit.optimize(tower(), budget="auto")
    function = memfit.optimize(lambda x: model(x), budget="auto")
    for target in (model, function, model):
        loss = target(rows()).sum()
        loss.backward()
    memfit.restore(model)
    assert thresholds == [MAPPED]
    memfit.restore(function)
    assert thresholds == [MAPPED, USUAL]


def test_the_users_own_threshold_comes_back(thresholds, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    model = memfit.optimize(tower(), budget="auto")
    backprop(model, rows())
    memfit.restore(model)
    assert thresholds == [MAPPED, 65536]


def test_a_model_with_room_changes_nothing(thresholds):
    model = memfit.optimize(tower(), budget="min")
    backprop(model, rows())
    memfit.restore(model)
    assert thresholds == []

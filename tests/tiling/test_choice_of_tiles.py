"""The budget decides what is tiled, and how finely."""

import pickle
from functools import partial

import pytest
import torch
from oracle import forms, measured
from wide import LENGTH, LOGITS, LanguageModel, backprop, compare, cross_entropy, optimized, text

import memfit
from memfit.tiling.sweep import Sweep

build = partial(LanguageModel, cross_entropy)


def rounds_of(model, monkeypatch):
    rounds, run_round = [], Sweep._run_round
    with monkeypatch.context() as patch:
        patch.setattr(Sweep, "_run_round", lambda *args: rounds.append(run_round(*args)))
        backprop(model, *text())
    return len(rounds)


@pytest.mark.cpu_only("the sizes are those of the host's allocator")
def test_more_room_buys_larger_tiles_and_then_none(monkeypatch):
    budgets = [int(share * LOGITS) for share in (0.25, 1, 6)]
    models = [compare(build, exact=False, budget=budget, limit=budget)[0] for budget in budgets]
    small, large, whole = (rounds_of(model, monkeypatch) for model in models)
    assert small > 2 * large > whole == 0
    assert not forms(models[-1])["tiled"]


@pytest.mark.cpu_only("the sizes are those of the host's allocator")
@pytest.mark.parametrize(("exact", "share"), [(False, 0.7), (True, 2.2)])
def test_a_budget_holds_at_every_length(exact, share):
    lengths = 140, 140, 140, LENGTH, 100, 150, 30, LENGTH, 160, 129
    budget = int(share * LOGITS)
    model, _ = compare(
        build, batches=[*map(text, lengths)], exact=exact, budget=budget, limit=budget
    )
    assert {row.shape[0] for row in memfit.report(model).rows if row.form == "tiled"} == {3 * 129}


@pytest.mark.cpu_only("the sizes are those of the host's allocator")
def test_a_refusal_says_what_inexact_tiles_would_reach():
    with pytest.raises(memfit.BudgetError, match="exact=False would need") as refused:
        optimized(build(), budget=LOGITS // 2)(*text())
    assert refused.value.minimum_bytes > LOGITS
    with pytest.raises(memfit.BudgetError) as refused:
        optimized(build(), budget=LOGITS // 100, exact=False)(*text())
    assert "exact=False" not in str(refused.value)
    least = refused.value.minimum_bytes
    compare(build, exact=False, budget=least, limit=least + 64)


@pytest.mark.parametrize("exact", [True, False])
def test_a_profile_shows_plain_pytorch_whole_and_the_plan_in_tiles(exact):
    model, batch = optimized(build(), exact=exact), text()
    _, plain_peak = measured(backprop, build(), *batch)
    profile = memfit.profile(model, batch)
    assert profile.plain.peak_bytes == pytest.approx(plain_peak, rel=0.05)
    assert profile.optimized.peak_bytes < 0.6 * plain_peak
    assert {row.form for row in profile.saved if row.bytes == LOGITS} == {"tiled"}


def test_the_frontier_reaches_what_optimize_does():
    model, _ = compare(build)
    least = memfit.frontier(build(), text())[0].bytes
    assert least == pytest.approx(memfit.report(model).minimum_bytes, rel=0.05)


def test_exact_is_checked_and_pickled():
    with pytest.raises(TypeError, match="exact"):
        memfit.optimize(build(), exact="no")
    model = pickle.loads(pickle.dumps(optimized(build(), exact=False)))
    assert measured(backprop, model, *text())[1] < LOGITS


def test_without_gradients_nothing_is_deferred():
    model = optimized(LanguageModel(lambda logits, _: logits), exact=False)
    with torch.no_grad():
        assert type(model(*text())) is torch.Tensor

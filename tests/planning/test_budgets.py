"""The budget holds, and the planned peak is the measured one."""

import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
import workloads
from meter import peak_bytes
from oracle import (
    assert_identical,
    assert_planned,
    backprop,
    device_type,
    forms,
    loss_bytes,
    op_counts,
    random_state,
    rows,
    same_as_plain,
    snapshot,
    step_peak,
    tower,
)
from torch import nn

import memfit
from memfit.runner import limits
from memfit.runtime.forward import current_hooks

SMALL = {
    "mobilenet-v2": lambda: workloads.vision("mobilenet_v2", 8, side=64),
    "densenet": lambda: workloads.classifier(memfit.models.DenseNet(28, dropout=0.1), 8, 32, 10),
    "input-gradient": lambda: workloads.resnet101_input_gradient(batch=1),
    "gpt2": lambda: workloads.gpt2(batch=1, length=384),
    "llama-lora": lambda: workloads.llama_lora(batch=1, length=128),
    "lstm": lambda: workloads.lstm(batch=128, steps=32),
}
SLOW = {"gpt2", "input-gradient", "mobilenet-v2", "lstm"}


def measured_steps(name, options=None):
    torch.manual_seed(0)
    work = SMALL[name]()
    if options:
        memfit.optimize(work.model, **options)
    peaks, history = [], []
    for _ in range(2):
        work.clear()
        peaks.append(peak_bytes(lambda: history.append(work.step())))
        leaves = [*work.model.parameters(), *work.args]
        state = [t.grad for t in leaves], list(work.model.buffers()), random_state()
        history.append(snapshot(state))
    return work.model, peaks, snapshot(history)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in SMALL]
)
def test_real_models(name):
    _, (_, plain), expected = measured_steps(name)
    for options, limit in [({"budget": 0.6}, 0.61), ({"recompute": False}, 1.0)]:
        if device_type() != "cpu" and "budget" not in options:
            # Measuring kernels takes scratch beside all that is saved, once in a process. On the
            # CPU that is on another thread, where the meter does not look.
            model, peaks, _ = measured_steps(name, options)
            assert peaks[0] <= min(memfit.report(model).planned_bytes, 1.02 * plain)
        model, peaks, actual = measured_steps(name, options)
        assert_identical(actual, expected)
        assert max(peaks) <= limit * plain
        report = memfit.report(model)
        least = 0.99 if device_type() == "cpu" else 0.9  # it counts the allocator's best case
        assert least * plain <= report.plain_bytes <= 1.01 * plain
        assert_planned(report.planned_bytes, peaks[-1])


def test_budget_error_names_a_minimum_that_works():
    model, x = memfit.optimize(tower(), budget=2048), rows()
    with pytest.raises(memfit.BudgetError) as caught:
        model(x)
    least = caught.value.minimum_bytes
    assert f"budget={least}" in str(caught.value)
    assert pickle.loads(pickle.dumps(caught.value)).minimum_bytes == least
    assert all(parameter.grad is None for parameter in model.parameters())
    assert memfit.report(model).minimum_bytes == least

    memfit.optimize(model, budget=least)
    assert max(step_peak(model, x), step_peak(model, x)) <= least + loss_bytes()
    with pytest.raises(memfit.BudgetError):
        memfit.optimize(model, budget=int(0.9 * least))(x)


def test_the_minimum_does_not_depend_on_timings(prices):
    def least():
        model = memfit.optimize(tower(), budget="min")
        model(rows())
        return memfit.report(model).minimum_bytes

    first = least()
    prices.update(dear=9e-10, cheap=0.5e-10)
    assert least() == first


def test_without_strict_it_warns_once_and_uses_the_smallest_plan():
    model, x = memfit.optimize(tower(), budget=2048, strict=False), rows()
    with pytest.warns(UserWarning, match="No plan fits") as caught:
        peaks = [step_peak(model, x) for _ in range(3)]
    assert len(caught) == 1
    assert max(peaks) <= memfit.report(model).minimum_bytes + loss_bytes()


def test_no_recompute_replays_nothing_and_still_checks_the_budget():
    plain, model, x = tower(), memfit.optimize(tower(), recompute=False), rows()
    for _ in range(2):
        counts, expected = (op_counts(m(x).sum().backward) for m in (model, plain))
        assert [counts[op] for op in ("gelu", "addmm", "mm")] == [0, 0, expected["mm"]]
    with pytest.raises(memfit.BudgetError, match="allow recomputation"):
        memfit.optimize(model, recompute=False, budget=0.5)(x)


def test_the_full_budget_keeps_everything():
    model = memfit.optimize(tower(nn.ReLU), budget=1.0)
    backprop(model, rows())
    assert set(forms(model)) == {"kept"}
    assert op_counts(model(rows()).sum().backward)["addmm"] == 0


def test_the_least_memory_replays_ops_more_than_once():
    model = memfit.optimize(tower(depth=24), budget="min")
    backprop(model, rows())
    assert op_counts(model(rows()).sum().backward)["addmm"] > 2 * 24
    report = memfit.report(model)
    assert report.planned_bytes < 0.12 * report.plain_bytes


def test_more_slowdown_buys_less_memory():
    reports = []
    for limit in (1.0, 1.3, 2.0):
        model = memfit.optimize(tower(), max_slowdown=limit)
        model(torch.randn(8192, 64))
        reports.append(memfit.report(model))
        assert limit == 1.0 or reports[-1].slowdown <= limit
    assert reports[0].planned_bytes > reports[1].planned_bytes > reports[2].planned_bytes
    assert reports[0].planned_bytes == reports[0].plain_bytes


def test_auto_follows_free_memory(monkeypatch):
    model, x = memfit.optimize(tower(), budget="auto"), rows()
    for free in (2**30, 5 * 2**20, 3 * 2**20):
        monkeypatch.setattr(limits, "available_bytes", lambda device, free=free: free)
        assert step_peak(model, x) <= free
        assert ("recomputed" in forms(model)) == (free < 2**30)


def test_outputs_count_only_while_the_caller_holds_them():
    body, head, labels = tower()[:-1], nn.Linear(64, 512), torch.randint(512, (1024,))
    both = nn.Sequential(body, head)

    @memfit.optimize(budget="min")
    def with_logits(x):
        logits = both(x)
        return F.cross_entropy(logits, labels), logits

    def step(hold):
        loss, logits = with_logits(x)
        if not hold:
            del logits
        loss.backward()

    x, peaks = rows(), {}
    for hold in (True, False, False, True):
        both.zero_grad()
        peaks[hold] = peak_bytes(lambda hold=hold: step(hold))
        assert_planned(memfit.report(with_logits).planned_bytes, peaks[hold])
    assert peaks[True] - peaks[False] == pytest.approx(1024 * 512 * 4, rel=0.05)


def test_a_plan_with_nothing_to_do_needs_no_tape():
    model, taped = memfit.optimize(tower(), budget=1.0), []
    model[0].register_forward_hook(lambda *_: taped.append(current_hooks() is not None))
    for size in (1024, 1024, 1024, 512):
        backprop(model, torch.randn(size, 64))
    assert taped == [True, False, False, True]


def test_too_many_ops_get_a_clear_error(monkeypatch):
    model = memfit.optimize(tower(), budget="min")
    with monkeypatch.context() as patch:
        patch.setattr("memfit.tape.tape.MAX_OPS", 20)
        with pytest.raises(memfit.MemfitError, match=r"20 ops.*smaller part"):
            model(rows())
    assert backprop(model, rows())


class Switch(nn.Module):
    detour = False

    def forward(self, x):
        return x.repeat(1, 3).tanh()[:, :64] if self.detour else x


def test_a_new_path_midway_changes_no_value():
    def step(model, x):
        model[6].detour = not model[6].detour
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            return backprop(model, x)

    options = {"budget": 4 * 2**20}
    same_as_plain("mid", lambda: tower().insert(6, Switch()), step, options=options)


def test_a_new_path_that_overshoots_warns():
    class Shortcut(nn.Sequential):
        stop = None

        def forward(self, x):
            for layer in list(self)[: self.stop]:
                x = layer(x)
            return x

    dear = [nn.Linear(64, 64) for _ in range(16)]
    cheap = [layer for _ in range(16) for layer in (nn.Linear(64, 64), *[nn.ReLU()] * 4)]
    model = memfit.optimize(Shortcut(*dear, *cheap), budget=0.6)
    backprop(model, rows())
    model.stop = 16
    with pytest.warns(UserWarning, match="new path"):
        backprop(model, rows())
    assert step_peak(model, rows()) <= 0.6 * memfit.report(model).plain_bytes + 64


@pytest.mark.parametrize("hold", [False, True])
def test_a_large_output_counts_only_while_it_is_held(hold):
    def step(model):
        model.zero_grad()
        outputs = [model(x)]
        (outputs[0] if hold else outputs.pop()).mean().backward()

    model, x = nn.Sequential(tower()[:-1], nn.Linear(64, 256)), rows()
    plain = peak_bytes(lambda: step(model))
    memfit.optimize(model, budget=0.6)
    for _ in range(2):
        peak, report = peak_bytes(lambda: step(model)), memfit.report(model)
        assert peak <= 0.6 * plain + 64
        assert report.plain_bytes == pytest.approx(plain, rel=0.01)
    assert_planned(report.planned_bytes, peak)
    step(memfit.optimize(model, budget=report.minimum_bytes))

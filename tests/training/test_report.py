"""What a newcomer reads: the printed report, and what the default says when it saves little."""

import logging
import re

import pytest
import torch
from torch import nn

import memfit
from memfit.reports import Report, Row


def printed(*rows):
    return str(Report(2**30, 2**29, 2**28, 1.1, 1, rows)).splitlines()


@pytest.mark.parametrize("model", [lambda: memfit.models.DenseNet(100), memfit.models.CifarResNet])
def test_a_deep_models_report_starts_with_its_summary_and_fits_on_a_screen(model):
    model = memfit.optimize(model(), budget="min")
    model(torch.randn(2, 3, 32, 32)).sum().backward()
    report = memfit.report(model)
    lines = str(report).splitlines()
    assert lines[0] == repr(report)
    assert len(lines) <= 25 < len(report.rows) / 4
    assert max(map(len, lines[1:])) <= 100
    assert sum(map(int, re.findall(r"(\d+) (?:kept|recomputed|shape|code)", str(report)))) == len(
        report.rows
    )


def test_repeated_layers_share_a_line_and_siblings_do_not():
    rows = [
        Row(f"layers.{i}.{name}", "addmm", (8, 4 + i), 2**20 + i, "kept" if i else "recomputed")
        for i in range(12)
        for name in ("fc1", "fc2")
    ]
    _, _, _, first, second, head = printed(*rows, Row("head.0", "mm", (8, 2), 64, "kept"))
    assert first.split() == "layers.*.fc1 addmm 8x15 12.0 MiB 11 kept, 1 recomputed".split()  # noqa: SIM905
    assert second.startswith("layers.*.fc2")
    assert head.startswith("head.0 ")


def test_what_is_left_out_is_counted_and_its_reasons_are_given():
    rows = [Row("a" * size, "mm", (size,), size, "kept") for size in range(2, 31)]
    lines = printed(*rows, Row("odd\x1b", "mul", (1,), 1, "pinned", "a hook has seen it"))
    assert lines[-3].startswith("... and 14 more tensors of 105 B")
    assert lines[-1] == "odd\\x1b mul, pinned: a hook has seen it"


def wide_products():
    """Only its products can be recomputed, and each costs more than the default may spend."""
    layers = (nn.Linear(1024, 1024).requires_grad_(False) for _ in range(12))
    return nn.Sequential(nn.Linear(8, 1024), *(m for layer in layers for m in (layer, nn.Tanh())))


def steps(model, rows=512):
    for _ in range(3):
        model(torch.randn(rows, 8)).sum().backward()


def advice(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_default_that_saves_little_says_once_what_a_budget_would_reach(caplog, monkeypatch):
    monkeypatch.setattr("memfit.runner.settings.DEFAULT_SLOWDOWN", 1.01)  # whatever the clock says
    steps(model := memfit.optimize(wide_products()))
    (message,) = advice(caplog)
    least, price = re.search(r'"min" would take (.*) MiB, in about (.*) times', message).groups()
    steps(memfit.optimize(model, budget="min"))
    report = memfit.report(model)
    assert float(least) == pytest.approx(report.planned_bytes / 2**20, rel=0.02)
    assert report.planned_bytes < 0.7 * report.plain_bytes
    assert float(price) > 1


@pytest.mark.parametrize(
    ("options", "rows"),
    [({"max_slowdown": 1.01}, 512), ({"budget": 1.0}, 512), ({"recompute": False}, 512), ({}, 8)],
)
def test_it_says_nothing_to_those_who_have_chosen_or_of_a_small_step(options, rows, caplog):
    steps(memfit.optimize(wide_products(), **options), rows)
    assert not advice(caplog)

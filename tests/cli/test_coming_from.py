"""Each recipe of docs/coming_from.md runs as it is written there."""

import copy
import re
import shlex
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import image_files
import pytest
import torch
from oracle import assert_identical, snapshot
from torch import nn

import memfit

PAGE = (Path(__file__).parents[2] / "docs/coming_from.md").read_text().replace("\n  ", " ")
RECIPES = re.findall(r"^- .*?: `((?:print\()?memfit[^`]*)`", PAGE, re.MULTILINE)
COMMANDS = [recipe for recipe in RECIPES if recipe.startswith("memfit ")]


def test_none_is_missed():
    assert len(RECIPES) == PAGE.count("\n- ")


def gradients(model, x, around=None):
    model.zero_grad()
    torch.manual_seed(1)
    with around or nullcontext():
        model(x).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("recipe", [each for each in RECIPES if each not in COMMANDS])
def test_an_expression(recipe):
    model, x = (
        memfit.models.DenseNet(10).train("per_sample" not in recipe),
        torch.randn(4, 3, 16, 16),
    )
    expected = gradients(copy.deepcopy(model), x)
    if "report" in recipe or "restore" in recipe:
        gradients(memfit.optimize(model), x)
    f, g, halves = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1), torch.randn(4, 4, 8, 8)
    names = {"memfit": memfit, "copy": copy, "model": model, "x": x, "f": f, "g": g}
    made = eval(recipe, names | {"blocks": [memfit.nn.AdditiveCoupling(f, g)], "halves": halves})

    if isinstance(made, AbstractContextManager):
        torch.testing.assert_close(gradients(model, x, made), expected)
    elif recipe.startswith(("memfit.optimize(", "memfit.restore(")):
        assert_identical(snapshot(gradients(made, x)), snapshot(expected))
    elif "inference" in recipe:
        torch.testing.assert_close(made(x), model(x))
    elif hasattr(made, "inverse"):
        torch.testing.assert_close(made.inverse(made(halves)), halves, atol=1e-4, rtol=0)
    elif isinstance(made, nn.Module):
        assert made(x).shape == (4, 10)
    else:
        assert made or recipe.startswith("print")


@pytest.mark.parametrize("recipe", COMMANDS)
def test_a_command(recipe, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image_files.write_idx(tmp_path / "data")
    _, name, *options = shlex.split(recipe)
    briefly = ["--epochs", 1, "--limit", 16] if name == "train" else ["--rounds", 1]
    code, output, errors = command(name, *options, *briefly, "--device", "cpu")
    assert code == 0, errors
    assert (tmp_path / "run/best.pt").exists() if name == "train" else "input" in output

import json
import subprocess
import sys

import pytest
import transformers

TINY = ["densenet-bc-16", "--input", "4x3x16x16", "--rounds", "1"]


@pytest.fixture
def compare(command):
    return lambda *arguments: command("compare", *arguments)


def test_as_a_module():
    command = [sys.executable, "-m", "memfit", "compare", *TINY, "--budget", "60%"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "equal" in result.stdout
    assert "planning" in result.stderr


def test_each_case_gets_a_row(compare):
    _, out, _ = compare(*TINY, "--grad", "each", "--no-recompute", "--json")
    rows = {row["grad"]: row for row in json.loads(out)["rows"]}
    assert list(rows) == ["params", "all", "no-conv", "norm", "input", "no_grad"]
    assert rows.pop("no_grad")["plain_bytes"] < rows["params"]["plain_bytes"]
    assert all(row["gradients_equal"] for row in rows.values())
    lean = {name: row["optimized_bytes"] for name, row in rows.items()}
    assert lean["input"] < lean["no-conv"] < lean["all"] <= rows["all"]["plain_bytes"]


def test_inference(compare):
    arguments = "densenet-bc-10", "--input", "8x3x16x16", "--rounds", "1", "--inference"
    (row,) = json.loads(compare(*arguments, "--budget", "30%", "--json")[1])["rows"]
    assert row["optimized_bytes"] <= 0.3 * row["plain_bytes"]
    assert row["difference"] < 1e-5
    assert "no_grad" in compare(*arguments)[1]
    assert compare(*arguments, "--grad", "input")[0] == 2


def test_a_budget_holds(compare):
    _, out, _ = compare(*TINY, "--budget", "0.6", "--json")
    (row,) = json.loads(out)["rows"]
    assert row["optimized_bytes"] <= 0.6 * row["plain_bytes"] + 64


def test_memory_with_an_optimizer(compare):
    arguments = *TINY, "--optimizer", "AdamW", "--json"
    (plain,) = json.loads(compare(*arguments)[1])["rows"]
    memory = int(0.75 * plain["plain_bytes"])
    (row,) = json.loads(compare(*arguments, "--memory", str(memory))[1])["rows"]
    assert row["optimized_bytes"] <= memory
    assert row["weights_equal"]
    assert row["gradients_equal"]


def test_compile(compare, tmp_path):
    layers = "(f for _ in range(8) for f in (nn.Linear(32, 32), nn.GELU(), nn.Dropout()))"
    (tmp_path / "net.py").write_text(
        f"from torch import nn\n\ndef build():\n    return nn.Sequential(*{layers})"
    )
    model = f"{tmp_path / 'net.py'}:build", "--input", "2048x32", "--rounds", "1"
    arguments = *model, "--budget", "50%", "--compile", "--backend", "aot_eager"
    (row,) = json.loads(compare(*arguments, "--json")[1])["rows"]
    assert row["optimized_bytes"] <= row["plain_bytes"] / 2 < row["compiled_bytes"]
    assert row["difference"] < 1e-5


def test_inexact(compare, tmp_path):
    layers = "nn.Linear(16, 4096), nn.GELU(), nn.Linear(4096, 16)"
    (tmp_path / "net.py").write_text(
        f"from torch import nn\n\ndef build():\n    return nn.Sequential({layers})"
    )
    arguments = f"{tmp_path / 'net.py'}:build", "--input", "512x16", "--rounds", "1", "--inexact"
    (row,) = json.loads(compare(*arguments, "--budget", "25%", "--json")[1])["rows"]
    assert row["optimized_bytes"] <= row["plain_bytes"] / 4
    assert row["difference"] < 1e-5


def test_every_kind_of_model_name(compare, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n\ndef build():\n    return nn.Sequential(nn.Linear(8, 8), nn.Tanh())"
    )
    config = transformers.GPT2Config(n_embd=16, n_head=2, n_layer=1, vocab_size=64)
    config.save_pretrained(tmp_path / "gpt")
    for name, shape in [
        (f"{tmp_path / 'net.py'}:build", "4x8"),
        (f"hf:{tmp_path / 'gpt'}", "2x16"),
        ("timm:test_resnet", "2x3x32x32"),
        ("squeezenet1_1", "2x3x32x32"),
    ]:
        _, out, _ = compare(name, "--input", shape, "--rounds", "1", "--no-recompute", "--json")
        assert json.loads(out)["rows"][0]["gradients_equal"]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        *[
            ([*TINY, f"--budget={b}"], "6GiB")
            for b in ("0", "-1", "8", "8.0", "True", "6 bananas", "nan")
        ],
        *[
            ([*TINY, f"--input={s}"], "16x3x224x224")
            for s in ("", "16x", "0x3", "-1x3", "axb", "1.5x2")
        ],
        ([*TINY, "--input", "4x5x16x16"], "--input 16x3x32x32"),
        ([*TINY, "--input", "99999x99999x99999x99999"], "smaller"),
        ([*TINY, "--budget", "2KiB"], "The least that does"),
        ([*TINY, "--memory", "2KiB", "--optimizer", "sgd"], "(memory="),
        ([*TINY, "--memory", "50%"], "24GiB"),
        ([*TINY, "--memory", "1GiB", "--budget", "min"], "either budget"),
        ([*TINY, "--memory", "1GiB", "--inference"], "not for --inference"),
        ([*TINY, "--compile", "--inference"], "not for --inference"),
        ([*TINY, "--compile", "--backend", "abacus"], "aot_eager"),
        ([*TINY, "--backend", "aot_eager"], "--compile"),
        ([*TINY, "--optimizer", "lion"], "adamw"),
        ([*TINY, "--grad", "some"], "no-conv"),
        ([*TINY, "--device", "abacus"], "--device cpu"),
        ([*TINY, "--max-slowdown", "0.5"], "at least 1.0"),
        (["resnet5O"], "resnet50"),
        (["timm:resnet5O"], "resnet50"),
        (["densenet-bc-99"], "94 or 100"),
        (["missing.py:build"], "no file missing.py"),
        (["squeezenet1_1", "--grad", "norm"], "--grad params"),
    ],
    ids=str,
)
def test_bad_input_gets_one_message(compare, arguments, advice):
    code, out, err = compare(*arguments, "--json")
    (message,) = err.splitlines()
    assert code != 0
    assert not out
    assert advice in message


@pytest.mark.parametrize(
    ("name", "package"),
    [("resnet50", "torchvision"), ("timm:resnet50", "timm"), ("hf:gpt2", "transformers")],
)
def test_a_missing_extra_gives_the_install_command(compare, monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert f"pip install {package}" in compare(name)[2]

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import image_files as files
import pytest
import torch
from launching import torchrun
from oracle import assert_identical

import memfit

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint_v1.pt"
SMALL = ["--model", "densenet", "--depth", 10, "--growth-rate", 2, "--batch-size", 24]
NET = """
from torch import nn

def build():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(),
        nn.Linear(400, 2),
    )
"""


class Killed(BaseException):
    pass


@pytest.fixture
def data(tmp_path):
    return files.write_idx(tmp_path / "data")


@pytest.fixture
def net(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    return ["--model", f"{tmp_path / 'net.py'}:build", "--lr", 0.01]


@pytest.fixture
def train(command, data, tmp_path):
    """Later options win. It returns the output, or the message if it `fails`."""

    def run(*options, save="run", model=SMALL, fails=False):
        usual = "--data", data, "--save", tmp_path / save, "--epochs", 2, "--budget", "off"
        code, output, errors = command("train", *model, *usual, "--device", "cpu", *options)
        assert bool(code) == fails, errors
        return errors if fails else output

    return run


def stored(folder, name="last.pt"):
    return torch.load(folder / name, weights_only=True)


def results(folder):
    with (folder / "results.csv").open() as file:
        return list(csv.DictReader(file))


def assert_same_run(one, other):
    for name in "last.pt", "best.pt":
        assert_identical(stored(one, name)["model"], stored(other, name)["model"])
    varying = dict.fromkeys(["seconds", "peak_bytes"])
    assert [row | varying for row in results(one)] == [row | varying for row in results(other)]


def test_it_learns_and_best_has_the_best_epoch(train, tmp_path):
    output, run = train("--epochs", 8), tmp_path / "run"
    assert sorted(path.name for path in run.iterdir()) == ["best.pt", "last.pt", "results.csv"]
    assert "72 training, 8 validation and 20 test images" in output
    assert output.endswith("test accuracy 1.0000\n")
    rows, best = results(run), stored(run, "best.pt")
    assert (len(rows), stored(run)["epoch"], best["version"]) == (8, 8, 1)
    assert rows[best["epoch"] - 1]["validation_accuracy"] == "1.0"
    model = memfit.models.DenseNet(10, growth_rate=2, num_classes=2, in_channels=1).eval()
    model.load_state_dict(best["model"])
    images, labels = files.stripes(10, 12)
    inputs = (torch.tensor(images)[:, None] / 255 - best["input"]["mean"][0]) / best["input"][
        "std"
    ][0]
    assert model(inputs).argmax(1).tolist() == labels.tolist()


def test_the_manuals_way_to_predict_agrees_with_the_run(train, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "train_command.md").read_text()
    exec(page.split("```python\n")[1].split("```")[0], names := {})
    for split in ("train", "val"):
        files.write_classes(tmp_path / "pets" / split)
    train("--data", tmp_path / "pets", "--image-size", 8, model=["--model", "cifar-resnet-8"])
    model = memfit.models.CifarResNet(8, num_classes=2)
    paths = sorted((tmp_path / "pets" / "val").glob("*/*"))
    found = [names["predict"](model, tmp_path / "run" / "last.pt", path) for path in paths]
    chances = torch.tensor([each[p.parent.name] for each, p in zip(found, paths, strict=True)])
    loss = float(results(tmp_path / "run")[-1]["validation_loss"])
    assert -chances.log().mean().item() == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_budget_changes_the_peak_and_no_weight(precision, train, tmp_path):
    options = "--depth", 22, "--precision", precision, "--epochs", 1
    train(*options, save="plain")
    train(*options, "--budget", "60%")
    assert_same_run(tmp_path / "run", tmp_path / "plain")
    [peak], [plain] = (
        [int(r["peak_bytes"]) for r in results(tmp_path / x)] for x in ("run", "plain")
    )
    assert peak <= 0.6 * plain


def test_a_budget_out_of_reach(command, train, data, tmp_path):
    assert "(--budget " in train("--budget", "2KiB", fails=True)
    assert not (tmp_path / "run").exists()
    options = "--data", data, "--save", tmp_path / "run", "--epochs", 1, "--budget", "1%"
    code, _, errors = command("train", *SMALL, *options)
    assert code == 0
    assert "no plan fits a budget of 1%" in errors


def test_the_largest_batch(train):
    summary = json.loads(train("--batch-size", "max", "--budget", "400KiB", "--json"))
    assert 1 < summary["batch_size"] < 72
    assert 0.8 < summary["results"][-1]["peak_bytes"] / (400 * 1024) <= 1
    assert json.loads(train("--batch-size", "max", "--json", save="all"))["batch_size"] == 72


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_run_killed_at_any_write_resumes_to_the_same_end(
    precision, train, net, tmp_path, monkeypatch
):
    monkeypatch.setattr("memfit.cli.train.run.SAVE_SECONDS", 0)
    options, writes = ("--batch-size", 32, "--precision", precision, "--resume"), []

    def fsync(_):
        writes.append(None)
        if len(writes) == fatal:
            raise Killed

    monkeypatch.setattr(os, "fsync", fsync)
    fatal = 0
    train(*options, model=net, save="whole")
    assert len(writes) > 10
    for fatal in range(1, len(writes) + 1, 1 if precision == "fp32" else 4):
        writes.clear()
        with pytest.raises(Killed):
            train(*options, model=net, save=str(fatal))
        train(*options, model=net, save=str(fatal))
        assert_same_run(tmp_path / str(fatal), tmp_path / "whole")


@pytest.mark.slow
def test_a_process_that_is_killed_outright_with_a_progress_bar(train, data, tmp_path):
    options = "--data", data, "--save", tmp_path / "run", "--epochs", 12, "--budget", "off"
    command = [sys.executable, "-m", "memfit", "train", *SMALL, *options, "--device", "cpu"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "FORCE_COLOR": "1", "TERM": "xterm"}
    with subprocess.Popen(
        list(map(str, command)), env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert any(line.startswith(b"epoch 5") for line in process.stdout)
        process.kill()
        assert b" loss " in (bar := process.stderr.read())
        assert b" peak " in bar
    assert "resuming after" in train("--epochs", 12, "--resume")
    train("--epochs", 12, save="whole")
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.slow
def test_under_torchrun_a_resumed_run_under_a_budget_ends_as_a_plain_one(data, tmp_path):
    (script := tmp_path / "runs.py").write_text(RUNS)
    result = torchrun(script, tmp_path, *SMALL, "--batch-size", 12, "--data", data, "--epochs", 2)
    assert result.returncode == 0, result.stderr[-4000:]
    assert result.stdout.count("batch size 12 in each of 2 processes") == 3
    assert result.stdout.count("holds a run already") == 2
    assert stored(tmp_path / "whole")["model"]["features.6.num_batches_tracked"] == 6
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


RUNS = """
import contextlib, gc, sys
import torch.distributed as dist
import torch.distributed.nn
from memfit import MemfitError
from memfit.cli.app import app
from memfit.cli.train.display import Display

dist.init_process_group("gloo")
destroy = dist.destroy_process_group
dist.init_process_group = dist.destroy_process_group = lambda *_: None

def train(name, *options):
    folder = f"{sys.argv[1]}/{name}"
    app(["train", *sys.argv[2:], "--save", folder, *options], standalone_mode=False)

train("whole", "--budget", "off")
shown, Display.epoch = Display.epoch, lambda *_: 1 / 0
with contextlib.suppress(ZeroDivisionError):
    train("broken", "--budget", "min")
Display.epoch = shown
try:
    train("broken")
except MemfitError as error:
    print(error)
train("broken", "--resume")
destroy()
gc.collect()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the threads' names from /proc")
def test_under_torchrun_no_thread_of_gloo_outlives_the_run(data, tmp_path):
    (script := tmp_path / "run.py").write_text(THREADS)
    result = torchrun(script, *SMALL, "--data", data, "--save", tmp_path / "run", "--epochs", 1)
    assert result.returncode == 0, result.stderr[-4000:]
    assert result.stdout.count("threads:") == 2
    assert "gloo" not in result.stdout


THREADS = """
import pathlib, sys
from memfit.cli.app import app

app(["train", *sys.argv[1:]], standalone_mode=False)
print("threads:", [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")])
"""


def test_the_users_own_files_in_the_folder_survive(train, tmp_path):
    own = [tmp_path / "run" / name for name in (".lock", ".last.partial", "notes.txt")]
    own[0].parent.mkdir()
    for path in own:
        path.write_text("mine")
    train("--epochs", 1)
    assert [path.read_text() for path in own] == ["mine"] * 3


def test_a_run_is_not_overwritten_unasked(train, tmp_path):
    train()
    before = (tmp_path / "run" / "last.pt").read_bytes()
    assert "last.pt exists" in train(fails=True)
    assert "one of the two" in train("--resume", "--overwrite", fails=True)
    assert "does not exist" in train("--overwrite", "--data", tmp_path / "typo", fails=True)
    with filelock.FileLock(tmp_path / "run" / ".memfit-train.lock"):
        assert "Another run" in train("--resume", fails=True)
    train("--resume")
    assert (tmp_path / "run" / "last.pt").read_bytes() == before
    train("--overwrite", "--epochs", 1)
    assert len(results(tmp_path / "run")) == 1
    (tmp_path / "run" / "last.pt").unlink()
    assert "best.pt exists" in train("--resume", fails=True)


def test_the_first_format_resumes_with_its_own_options(train, tmp_path):
    (run := tmp_path / "run").mkdir()
    shutil.copy(FIXTURE, run / "last.pt")
    train("--resume", "--epochs", 1, model=["--model", "densenet"])
    assert_identical(stored(run, "best.pt")["model"], stored(FIXTURE.parent, FIXTURE.name)["model"])
    assert "4 parameters; batch size 24" in train("--resume", model=["--model", "densenet"])
    assert [row["epoch"] for row in results(run)] == ["1", "2"]


def flip_a_weight(path):
    raw = bytearray(path.read_bytes())
    raw[raw.index(stored(path.parent)["model"]["features.0.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(raw)


def changed(**entries):
    return lambda path: torch.save(stored(path.parent) | entries, path)


@pytest.mark.parametrize(
    ("damage", "options", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), [], "truncated"),
        (lambda path: path.write_bytes(b""), [], "truncated"),
        (flip_a_weight, [], "wrong checksum"),
        (lambda path: torch.save(torch.ones(2), path), [], "not a checkpoint"),
        (lambda path: torch.save({"version": 1, "model": {}}, path), [], "not a checkpoint"),
        (changed(version=2), [], "newer memfit"),
        (changed(model={"weight": torch.ones(2)}), [], "another model"),
        (changed(fingerprint=0), [], "other data"),
        (changed(pixel_ranges={"float": (0.0, 9.0)}), [], "other data"),
        (changed(), ["--depth", 16], "another model: it has --depth 10, not --depth 16"),
        (changed(), ["--model", "revnet"], "another model"),
        (changed(), ["--limit", 9], "no --limit"),
    ],
)
def test_a_checkpoint_that_can_not_be_resumed_is_named_and_left(
    damage, options, cause, train, tmp_path
):
    (tmp_path / "run").mkdir()
    damage(last := Path(shutil.copy(FIXTURE, tmp_path / "run" / "last.pt")))
    before, message = last.read_bytes(), train("--resume", *options, fails=True)
    assert str(last) in message
    assert cause in message
    assert last.read_bytes() == before


def test_a_full_disk_leaves_the_last_checkpoint(train, tmp_path, monkeypatch):
    train("--epochs", 1)
    monkeypatch.setattr(os, "fsync", lambda _: open(tmp_path / "none" / "x"))  # noqa: PTH123, SIM115
    assert ".pt can't be written" in train("--resume", fails=True)
    assert stored(tmp_path / "run")["epoch"] == 1
    assert len(list((tmp_path / "run").iterdir())) == 3


@pytest.mark.parametrize(
    "model", ["cifar-resnet-8", "revnet", "unrolled-lstm", "resnet18", "timm:test_resnet"]
)
def test_other_models_on_folders_and_on_grey_images(model, train, tmp_path):
    folders = files.write_classes(tmp_path / "pets", ["cat", "dog", "fox"])
    options = "--epochs", 1, "--limit", 4, "--image-size", 16, "--json"
    grey = json.loads(train(*options, model=["--model", model]))
    assert grey["best"]["test_accuracy"] is not None
    train(*options, "--data", folders, model=["--model", model], save="other")
    assert list(stored(tmp_path / "other")["model"].values())[-1].shape == (3,)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("densenet", ["--batch-size", "0"], "neither a number"),
        ("densenet", ["--lr", "nan"], "--lr nan"),
        ("densenet", ["--lr", "inf"], "--lr inf"),
        ("densenet", ["--lr", "1e300"], "fit a float32"),
        ("densenet", ["--epochs", 10**400], "--epochs is too large"),
        ("densenet", ["--depth", 10**20], "--depth is too large"),
        ("densenet", ["--depth", 10, "--lr", 1e38, "--batch-size", 72, "--epochs", 1], "diverged"),
        ("densenet", ["--precision", "int8"], "none of fp32"),
        ("densenet", ["--budget", "lots"], "neither a size"),
        ("densenet", ["--depth", 10, "--budget", 10**400], "--budget is too large"),
        ("densenet", ["--depth", 11], "4 plus a multiple"),
        ("densenet", ["--depth", 10, "--lr", 1e30], "diverged"),
        ("densenet-40", ["--depth", 10], "Leave out --depth"),
        ("revnet", ["--growth-rate", 4], "is for --model densenet"),
        ("densnet", [], "Did you mean"),
        ("squeezenet1_1", [], "--image-size 224"),
        ("densenet", ["--save", os.devnull], "can't be written to"),
    ],
)
def test_wrong_options(model, options, cause, train):
    assert cause in train(*options, model=["--model", model], fails=True)


@pytest.mark.parametrize("flag", ["--growth-rate", "--image-size"])
def test_sizes_beyond_the_memory_are_named(flag, train, monkeypatch):
    monkeypatch.setattr("memfit.cli.train.networks.available_bytes", lambda _: 2**20)
    assert flag in train(flag, 200, fails=True).partition("Give a smaller")[2]


def test_a_model_that_checks_its_own_format_version_resumes(train):
    options = "--limit", 2, "--image-size", 33, "--lr", 1e-4
    train(*options, "--epochs", 1, model=["--model", "mnasnet0_5"])
    assert "epoch 2/2" in train(*options, "--resume", model=["--model", "mnasnet0_5"])


def test_a_model_with_too_few_outputs(train, net, tmp_path):
    folders = files.write_classes(tmp_path / "pets", ["cat", "dog", "fox"])
    assert "3 classes" in train("--data", folders, "--image-size", 12, model=net, fails=True)


@pytest.mark.parametrize(
    ("flags", "budget", "precision"),
    [
        ("--efficient True --fp16 False", "min", "fp32"),
        ("--efficient=False --fp16 True", "off", "fp16"),
        ("--fp16 --efficient", "min", "fp16"),
        ("--efficient true --budget 90%", "90%", "fp32"),
    ],
)
def test_the_command_lines_of_the_densenet_demos(command, data, tmp_path, flags, budget, precision):
    line = f"--depth 10 --growth_rate 2 --n_epochs=1 --batch_size 24 --seed 3 --device cpu {flags}"
    code, _, errors = command("train", "--data", data, "--save", tmp_path / "a_run", *line.split())
    assert code == 0, errors
    expected = {"model": "densenet", "growth_rate": 2, "epochs": 1, "batch_size": 24}
    expected |= {"budget": budget, "precision": precision}
    assert expected.items() <= stored(tmp_path / "a_run")["recipe"].items()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--efficient True", "contradicts --budget off"),
        ("--efficient False --budget 30%", "contradicts --budget 30%"),
        ("--fp16 True --precision bf16", "contradicts --precision bf16"),
        ("--fp16 maybe", "neither True nor False"),
    ],
)
def test_switches_that_are_unclear(train, flags, message):
    assert message in train(*flags.split(), fails=True)


def test_a_resumed_run_needs_no_model_name(train, net, tmp_path):
    train(model=net)
    train("--resume", "--epochs", 3, model=[])
    assert stored(tmp_path / "run")["epoch"] == 3

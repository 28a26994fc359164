import itertools
import json
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cli.kernel_faults import altered, in_backward, shortened, wrong_replay
from launching import python_for_simulation

import memfit
from memfit.cli.check import checks, networks, steps, timing
from memfit.device import HOST, backend_of
from memfit.ops import settings

pytestmark = [
    pytest.mark.cpu_only("it overrides the CPU's kernels, and simulates in another process"),
    pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel"),
]


@pytest.fixture
def check(command):
    """Gives the exit code, and the rows by name."""

    def run(*names):
        with shortened(*names):
            code, out, _ = command("check", "--device", "cpu", "--json")
        result = json.loads(out)
        assert result["passed"] == (code == 0)
        return code, {row["check"]: row for row in result["rows"]}

    return run


def names_with(status, rows):
    return [name for name, row in rows.items() if row["status"] == status]


def state_of_torch():
    switches = settings.current(settings.group_for_modules(frozenset(["cpu"])))
    return switches, torch.get_rng_state().tolist()


def noise(size):
    """Differs from call to call, like a kernel that adds in no fixed order."""
    generator = torch.Generator().manual_seed(0)
    return lambda result: result.mul_(1 + size * torch.rand(result.shape, generator=generator))


def test_all_passes_on_the_cpu_and_leaves_torch_as_it_was(check, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before = state_of_torch()
    code, rows = check()
    assert state_of_torch() == before
    skipped = {name: rows.pop(name) for name in ("offload: activations", "offload: weights")}
    assert names_with("skip", skipped) == list(skipped)
    assert (code, names_with("pass", rows)) == (0, list(rows)), rows
    for name, row in rows.items():
        figures = row["figures"]
        if name.startswith("time"):
            assert figures["optimized_bytes"] <= figures["checkpoint_bytes"]
            continue
        done = {"codec": "encoded", "tiles": "tiled"}.get(name.partition(":")[0], "replayed")
        assert figures[done] > 0
        assert figures["optimized_bytes"] < figures["plain_bytes"]
        assert "budget" not in name or figures["optimized_bytes"] <= figures["budget_bytes"]


def test_a_wrong_replay_fails_the_rows_that_replay_that_op(check):
    with wrong_replay("relu_", factor=1 + 2**-22):
        code, rows = check("conv net: replay", "conv net: least", "codec: ReLU", "dropout")
    assert (code, names_with("fail", rows)) == (1, ["conv net: replay", "conv net: least budget"])
    assert re.match("step 1: the gradient of .* repeats it", rows["conv net: replay"]["detail"])


def test_a_replay_that_goes_wrong_only_in_the_last_step(check, monkeypatch):
    step, taken = steps.Training.step, itertools.count()

    def faulty_at_last(training):
        with wrong_replay("relu_", factor=1.5 if next(taken) % 4 == 3 else 1):
            step(training)

    monkeypatch.setattr(steps.Training, "step", faulty_at_last)
    assert check("conv net: replay")[1]["conv net: replay"]["detail"].startswith("step 4:")


def test_a_replay_that_disturbs_the_random_state(check):
    with altered("relu_", lambda _: in_backward() and torch.rand(1)):
        _, rows = check("conv net: replay")
    assert "the random state of cpu differs" in rows["conv net: replay"]["detail"]


def test_a_replay_that_breaks_the_budget(check):
    with altered("relu_", lambda _: in_backward() and torch.empty(2**20)):
        _, rows = check("conv net: least")
    assert re.match("step 1 took .* of a budget", rows["conv net: least budget"]["detail"])


def test_an_exception_fails_one_row_of_a_table_that_pastes(command):
    def explode(_):
        if in_backward():
            raise RuntimeError("the kernel has exploded\nat length")

    before = state_of_torch()
    with shortened("conv net: replay", "codec: ReLU"), altered("relu_", explode):
        code, out, _ = command("check", "--device", "cpu")
    assert state_of_torch() == before
    assert code == 1
    assert re.search(r"^conv net: replay +fail .*has exploded \(at memfit/.*py:\d+\)$", out, re.M)
    assert re.search(r"^codec: ReLU masks +pass", out, re.M)
    assert "1 passed, 1 failed, 0 skipped" in out
    assert all(text in out for text in (torch.__version__, platform.python_version(), "memfit"))
    assert out.isascii()


def test_doing_nothing_does_not_pass(check, monkeypatch):
    optimize = memfit.optimize
    monkeypatch.setattr(memfit, "optimize", lambda m, **_: optimize(m, recompute=False, rules=()))
    code, rows = check("dropout", "codec: dropout")
    assert code == 1
    assert [row["detail"] for row in rows.values()] == [
        "nothing was replayed",
        "nothing was encoded",
    ]


@pytest.mark.parametrize(
    ("size", "factor", "status"), [(1e-6, 1, "pass"), (1e-6, 1.01, "fail"), (1.0, 1, "skip")]
)
def test_where_plain_pytorch_does_not_repeat_itself(check, size, factor, status):
    with (
        altered("max_pool2d_with_indices_backward", noise(size)),
        wrong_replay("relu_", "CPU", factor),
    ):
        code, rows = check("conv net: replay")
    assert (code, rows["conv net: replay"]["status"]) == (int(status == "fail"), status)
    assert "plain PyTorch" in rows["conv net: replay"]["detail"]


@pytest.mark.parametrize(
    ("message", "kind", "status"),
    [
        ("it has no deterministic implementation", RuntimeError, "pass"),
        ("it is not implemented", NotImplementedError, "skip"),
    ],
)
def test_where_plain_pytorch_lacks_a_kernel(check, message, kind, status):
    def refuse(_):
        if torch.get_deterministic_debug_mode() == 2:
            raise kind(message)

    with altered("relu", refuse):
        assert check("codec: ReLU")[1]["codec: ReLU masks"]["status"] == status


@pytest.mark.filterwarnings("ignore:memfit. on this cpu device")
def test_missing_features_are_skipped_with_the_reason(check, monkeypatch):
    backend = type(backend_of(HOST))
    monkeypatch.setattr(backend, "has_memory_stats", lambda *_: False)
    monkeypatch.setattr(backend, "default_generator", lambda *_: None)
    monkeypatch.setattr(checks.Checks, "_autocasts_to", lambda *_: False)
    code, rows = check("conv net", "dropout", "time: conv")
    assert (code, names_with("pass", rows)) == (0, ["conv net: replay"])
    reasons = "memory statistics", "autocast", "generator", "memory statistics"
    for name, reason in zip(names_with("skip", rows), reasons, strict=True):
        assert f"cpu has no {reason}" in rows[name]["detail"]


def test_the_timed_batch_grows_as_far_as_memory_allows(monkeypatch):
    with shortened():
        network = networks.NETWORKS["ReLU"]
    monkeypatch.setattr(timing, "_LONG_ENOUGH", float("inf"))
    monkeypatch.setattr(timing, "_MOST_BYTES", 5 * steps.Training(network, HOST).peak())
    assert timing._grown(network, HOST).shape[0] == 4 * network.shape[0]


@pytest.mark.parametrize("device", ["abacus", "cuda:99", "meta", "xla", "hpu"])
def test_a_wrong_device_gets_one_line(command, device):
    code, out, err = command("check", "--device", device, "--json")
    (message,) = err.splitlines()
    assert (code, out) == (2, "")
    assert repr(device) in message
    assert message.endswith("--device cpu.")
    assert len(message) < 220


@pytest.mark.slow
def test_on_the_simulated_accelerator():
    process = python_for_simulation(Path(__file__).with_name("kernel_faults.py"))
    assert process.returncode == 0, process.stderr
    sound, sound_code, faulty, faulty_code, _ = re.split(r"^exit (\d)$", process.stdout, flags=re.M)
    sound, faulty = json.loads(sound), json.loads(faulty)
    assert sound["device"] == "sim"
    assert (sound_code, {row["status"] for row in sound["rows"]}) == ("0", {"pass"}), process.stdout
    assert (faulty_code, [row["status"] for row in faulty["rows"]]) == ("1", ["fail", "pass"])
    assert "the gradient of" in faulty["rows"][0]["detail"]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_in_full(device):
    if device == "sim":
        process = python_for_simulation("-m", "simulated", "check")
    else:
        command = [sys.executable, "-m", "memfit", "check", "--device", "cpu"]
        process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    # The CPU has no host to offload to.
    assert f" 0 failed, {2 if device == 'cpu' else 0} skipped" in process.stdout

"""DDP and FSDP2 under torchrun, with two gloo processes on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def torchrun(function, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += [Path(__file__).with_name("ranks.py"), function, folder]
    paths = os.pathsep.join(str(ROOT / name) for name in ("tests", "benchmarks", "examples"))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    changes = {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    environment = os.environ | changes
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def test_every_rank_ends_with_the_plain_weights_in_half_the_memory(tmp_path):
    result = torchrun("all_cases", tmp_path)
    assert result.returncode == 0, result.stderr[-6000:]
    for rank in range(2):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        print(outcomes)
        assert len(outcomes) == 16
        assert not {name: each["fault"] for name, each in outcomes.items() if each["fault"]}
        assert not {name: each["share"] for name, each in outcomes.items() if each["share"] > 0.5}


def test_an_error_on_one_rank_ends_the_others(tmp_path):
    result = torchrun("one_rank_fails", tmp_path)
    assert result.returncode != 0
    assert "BudgetError: No plan fits" in result.stderr
    assert not (tmp_path / "finished").exists()

"""Python in processes of its own: under torchrun, with the simulated device, on the null card."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from nullcard.build import why_unavailable

ROOT = Path(__file__).parents[1]
NO_SIMULATED_DEVICE = "the simulated accelerator is compiled with g++, which is not installed"
QUIETLY = ["-q", "--tb=short", "-p", "no:cacheprovider"]


def torchrun(*arguments):
    """Two gloo processes, on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return python(*launcher, *arguments, GLOO_SOCKET_IFNAME=loopback)


def can_simulate():
    return shutil.which("g++") is not None


def python_for_simulation(*arguments):
    """A Python that can `import simulated`. `"-m", "simulated", ...` is memfit's command line."""
    if not can_simulate():
        pytest.skip(NO_SIMULATED_DEVICE)
    return python(*arguments, timeout=3600)


def python_on_the_card(*arguments):
    """A Python whose "cuda" device is the null card."""
    if reason := why_unavailable():
        pytest.skip(reason)
    return python("-m", "nullcard", *arguments, timeout=3600)


def assert_passed(run, again):
    """For a pytest in a process of its own. `again` is the command that repeats it."""
    if run.returncode:
        pytest.fail(f"{run.stdout}\n{run.stderr}\nTo run it alone: {again}", pytrace=False)
    assert " passed" in run.stdout, f"all were skipped:\n{run.stdout}"


def python(*arguments, timeout=600, **variables):
    paths = [str(ROOT / name) for name in ("src", "tests", "benchmarks", "examples")]
    variables |= {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""}
    command, environment = [sys.executable, *map(str, arguments)], os.environ | variables
    return subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=timeout
    )

"""Two gloo processes under torchrun, on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += map(str, arguments)
    paths = os.pathsep.join(str(ROOT / name) for name in ("tests", "benchmarks", "examples"))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    changes = {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    environment = os.environ | changes
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)

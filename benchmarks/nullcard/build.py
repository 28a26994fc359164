"""Compiles `native/` once for each version of its sources and of torch."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from filelock import FileLock

SOURCES = Path(__file__).with_name("native")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "memfit-tests")
TORCH = Path(torch.__file__).parent
# torch's wheel brings these along. Triton has the headers under `crt/`, which CUDA's wheel lacks.
TRITON = TORCH.parent / "triton/backends/nvidia"
CUDA_HEADERS = [
    TORCH.parent / "nvidia/cu13/include",
    TORCH.parent / "nvidia/cudnn/include",
    TRITON / "include",
]
RUNTIME = "libcuda.so.1"
"""Under the driver's name, since torch and Triton open that by name."""
COSTS = "costs.so"


def why_unavailable() -> str | None:
    if sys.platform != "linux":
        return "the null card needs Linux"
    if shutil.which("g++") is None:
        return "the null card is compiled with g++, which is not installed"
    is_cuda_13 = (torch.version.cuda or "").startswith("13.")
    if not is_cuda_13 or not all(map(Path.is_dir, CUDA_HEADERS)):
        return "the null card needs torch's wheel for CUDA 13, with the wheels that it depends on"
    return None


def built_folder() -> Path:
    """The folder that holds `RUNTIME` and `COSTS`."""
    files = sorted([Path(__file__), *SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")])
    digest = hashlib.sha256(b"".join([bytes(TORCH), *map(Path.read_bytes, files)])).hexdigest()
    folder = CACHE / f"nullcard-{torch.__version__}-{digest[:16]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            # The folder gets its name when it is complete. Each attempt has one of its own, since
            # the compiler of an attempt that was killed may still be writing.
            with tempfile.TemporaryDirectory(prefix="nullcard-unfinished-", dir=CACHE) as scratch:
                unfinished = Path(scratch, "build")
                unfinished.mkdir()
                _compile_runtime(unfinished)
                _compile_costs(unfinished)
                unfinished.rename(folder)
    return folder


def _compile_runtime(folder: Path) -> None:
    # Every function that `native/` doesn't define just succeeds: weak symbols give way to others.
    stubs = folder / "stubs.cpp"
    lines = [f'extern "C" [[gnu::weak]] int {name}() {{ return 0; }}\n' for name in _called_names()]
    stubs.write_text("".join(lines))
    major, minor = map(int, torch.version.cuda.split("."))
    _compile(
        folder / RUNTIME,
        SOURCES / "runtime.cpp",
        stubs,
        f"-DTORCH_CUDA_VERSION={1000 * major + 10 * minor}",
        *(f"-isystem{headers}" for headers in CUDA_HEADERS),
        f"-Wl,-soname,{RUNTIME}",
    )
    (folder / "libcuda.so").symlink_to(RUNTIME)  # Triton links its launchers with -lcuda


def _compile_costs(folder: Path) -> None:
    links = [f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu"]
    _compile(folder / COSTS, SOURCES / "costs.cpp", "-DNDEBUG", f"-isystem{TORCH}/include", *links)


def _compile(target: Path, *arguments: str | Path) -> None:
    options = ["-std=c++20", "-O1", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["g++", *options, *arguments, "-o", target], check=True)


def _called_names() -> list[str]:
    """The functions of CUDA, cuBLAS and cuDNN that torch or Triton calls."""
    callers = ("c10_cuda", "torch_cuda", "torch_python", "caffe2_nvrtc")
    command = ["nm", "-D", "--undefined-only", *(TORCH / f"lib/lib{name}.so" for name in callers)]
    symbols = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    names = set(re.findall(r" U ((?:_*cuda|cu(?!File)[A-Z]|cublas|cudnn)\w*)", symbols))
    for source in ("driver.c", "driver.py"):
        names.update(re.findall(r"\bcu[A-Z]\w+(?= *\()", (TRITON / source).read_text()))
    return sorted(names)

"""Compiles `native/` once for each version of its sources and of torch."""

import hashlib
import os
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

SOURCES = Path(__file__).with_name("native")
TORCH = Path(torch.__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "memfit-tests")


def built_library():
    files = sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")])
    digest = hashlib.sha256(b"".join([bytes(TORCH), *map(Path.read_bytes, files)])).hexdigest()
    library = CACHE / f"sim-{torch.__version__}-{digest[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            # A compiler that is interrupted must not leave half a library under the final name.
            unfinished = library.with_suffix(".part")
            _compile(unfinished)
            unfinished.replace(library)
    return str(library)


def _compile(target):
    compiler = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", f"-I{TORCH}/include"]
    links = [f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{TORCH}/lib"]
    subprocess.run([*compiler, SOURCES / "device.cpp", *links, "-o", target], check=True)

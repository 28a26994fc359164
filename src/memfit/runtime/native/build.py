"""Compiling the follower at first use, and loading it from the cache ever after.

`torch.utils.cpp_extension` has a lock of its own, which a killed build leaves behind for good. So
each build gets a fresh folder, and only a finished library gets its name in the cache. The lock
around that is the operating system's, and ends with its process.
"""

from __future__ import annotations

import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock

from memfit.errors import MemfitError

NAME = "memfit_follower"
SOURCES = Path(__file__).parents[2] / "csrc"
# With per-operator headers, ATen leaves out the thousands of ops that the follower never calls.
FLAGS = ["-std=c++20", "-O1", "-g0", "-DNDEBUG", "-DAT_PER_OPERATOR_HEADERS", "-fvisibility=hidden"]
_BUILD = """
import sys, ninja, os
os.environ["PATH"] += os.pathsep + ninja.BIN_DIR
from torch.utils.cpp_extension import load
name, source, folder, *flags = sys.argv[1:]
load(name, [source], extra_cflags=flags, build_directory=folder)
"""


class BuildError(MemfitError):
    pass


def library_path() -> Path:
    """In torch's own folder for extensions. It is named for all that the build depends on."""
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir())]
    versions = f"{torch.__version__} {torch.version.git_version} {FLAGS}"
    digest = hashlib.sha256(b"".join([*sources, versions.encode()])).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch_extensions")
    folder = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache, "memfit")
    return folder / f"follower-{digest[:16]}{sysconfig.get_config_var('EXT_SUFFIX')}"


def load() -> ModuleType:
    library = library_path()
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():  # another rank may have built it meanwhile
                _compile(library)
    spec = importlib.util.spec_from_file_location(NAME, library)
    assert spec and spec.loader  # noqa: PT018
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _compile(library: Path) -> None:
    """In a process of its own, so that this one's environment and imports stay as they are."""
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=library.parent) as folder:
        arguments = [NAME, str(SOURCES / "module.cpp"), folder, *FLAGS]
        command = [sys.executable, "-c", _BUILD, *arguments]
        build = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if build.returncode:
            raise BuildError(build.stderr)
        (built,) = Path(folder).glob(f"{NAME}.[sp][oy]*")  # .so, or .pyd on Windows
        built.replace(library)

"""Starting a Python on the card. A running one can't move there, as it has loaded the real CUDA."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NoReturn

from nullcard.build import RUNTIME, built_folder, why_unavailable

FOLDER_VARIABLE = "NULLCARD_FOLDER"
IS_ACTIVE = FOLDER_VARIABLE in os.environ
"""Whether this process runs on the card. Those that it starts then do too."""


def restart_on_the_card(arguments: list[str]) -> NoReturn:
    """Replace this process by `python *arguments` on the card, which is compiled if need be."""
    if reason := why_unavailable():
        sys.exit(reason)
    folder = built_folder()
    variables = {
        FOLDER_VARIABLE: str(folder),
        "LD_PRELOAD": _in_front(folder / RUNTIME, "LD_PRELOAD"),
        "PYTHONPATH": _in_front(Path(__file__).parents[1], "PYTHONPATH"),
        # torch asks this variable and NVML how many devices there are, before it asks CUDA.
        "CUDA_VISIBLE_DEVICES": "0",
        "TRITON_LIBCUDA_PATH": str(folder),
        # What is compiled and tuned here must never reach a real card through a cache.
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "USE_PYTORCH_KERNEL_CACHE": "0",
    }
    os.execve(sys.executable, [sys.executable, *arguments], os.environ | variables)


def _in_front(path: Path, variable: str) -> str:
    if others := os.environ.get(variable):
        return f"{path}{os.pathsep}{others}"
    return str(path)

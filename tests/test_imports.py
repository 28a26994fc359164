"""What importing loads. `make lint` holds the layering, by the contracts in pyproject.toml."""

import subprocess
import sys


def test_heavy_and_optional_libraries_wait_until_they_are_used():
    command = [sys.executable, "-c", "import sys, memfit.cli; print(*sys.modules)"]
    loaded = set(subprocess.run(command, capture_output=True, text=True).stdout.split())
    assert "memfit.cli.train" in loaded
    assert not loaded & {"torchvision", "timm", "transformers", "matplotlib", "scipy.io"}

"""The examples, and the Python in the docs."""

import gzip
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda p: p.name)
def test_the_docs_run(page):
    names = {}
    for snippet in snippets(page):
        exec(compile(snippet, page.name, "exec"), names)
    assert "memfit" in names


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))


def finetune(*arguments):
    command = [sys.executable, ROOT / "examples/finetune.py", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_finetune_learns_with_the_plain_runs_losses(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError:
        pytest.skip("the pretrained weights can't be downloaded")
    labels = np.arange(64) % 2
    stripes = np.tile(np.arange(28) // 4 % 2 * 255, (28, 1))
    write_idx(tmp_path / "train-images-idx3-ubyte.gz", np.stack([stripes, stripes.T])[labels])
    write_idx(tmp_path / "train-labels-idx1-ubyte.gz", labels)
    result = finetune("--data", tmp_path, "--steps", 4, "--batch-size", 16, "--budget", "90%")
    assert result.returncode == 0, result.stderr
    losses = re.findall(r"loss (\S+)  plain (\S+)", result.stdout)
    assert [ours == plain for ours, plain in losses] == [True] * 4
    assert float(losses[-1][0]) < float(losses[0][0])

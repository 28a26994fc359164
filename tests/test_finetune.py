import re
import subprocess
import sys
from pathlib import Path

import pytest
from image_files import write_idx

ROOT = Path(__file__).parents[1]


def finetune(*arguments):
    command = [sys.executable, ROOT / "examples/finetune.py", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def require_weights(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "model.safetensors")
    except OSError:
        pytest.skip("the pretrained weights can't be downloaded")


@pytest.mark.slow
def test_long_context_learns_in_tiles(tmp_path):
    require_weights("HuggingFaceTB/SmolLM2-135M-Instruct")
    (text := tmp_path / "text.txt").write_text(" ".join(map(str, range(80))), "utf-8-sig")
    command = [sys.executable, ROOT / "examples/long_context.py", "--text", text]
    command += ["--length", "192", "--steps", "4"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    losses = [*map(float, re.findall(r"loss (\S+)", result.stdout))]
    assert losses[-1] < losses[0]
    assert int(re.search(r"\((\d+)%\)", result.stdout)[1]) < 10


@pytest.mark.slow
def test_finetune_learns_with_the_plain_runs_losses(tmp_path):
    require_weights("timm/resnet18.a1_in1k")
    write_idx(tmp_path, side=28)
    result = finetune("--data", tmp_path, "--steps", 4, "--batch-size", 16, "--budget", "90%")
    assert result.returncode == 0, result.stderr
    losses = re.findall(r"loss (\S+)  plain (\S+)", result.stdout)
    assert [ours == plain for ours, plain in losses] == [True] * 4
    assert float(losses[-1][0]) < float(losses[0][0])

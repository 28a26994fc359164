"""DDP and FSDP2 under torchrun."""

import json
from pathlib import Path

import pytest
from launching import torchrun

RANKS = Path(__file__).with_name("ranks.py")


def test_every_rank_ends_with_the_plain_weights_in_half_the_memory(tmp_path, everything):
    result = torchrun(RANKS, "all_cases" if everything else "usual_cases", tmp_path)
    assert result.returncode == 0, result.stderr[-6000:]
    for rank in range(2):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        print(outcomes)
        assert len(outcomes) == (19 if everything else 4)
        assert not {name: each["fault"] for name, each in outcomes.items() if each["fault"]}
        assert not {name: each["share"] for name, each in outcomes.items() if each["share"] > 0.5}


@pytest.mark.slow
def test_an_error_on_one_rank_ends_the_others(tmp_path):
    result = torchrun(RANKS, "one_rank_fails", tmp_path)
    assert result.returncode != 0
    assert "BudgetError: No plan fits" in result.stderr
    assert not (tmp_path / "finished").exists()

"""Compiling the follower: once, whatever else goes on, and doing without it where that fails."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from launching import QUIETLY, assert_passed, python

from memfit.runtime.native import build

pytestmark = pytest.mark.cpu_only("the follower is the same for all devices")

TRAIN = """
    import warnings, oracle
    from memfit.runtime.native.extension import extension

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for setting in oracle.SETTINGS:
            oracle.same_as_plain(setting, oracle.tower)
    print(extension() is not None, sum("native follower" in str(each.message) for each in seen))
"""


def test_without_a_compiler_it_says_so_once_and_gives_the_same_numbers(tmp_path):
    variables = {"CXX": "no-such-compiler", "TORCH_EXTENSIONS_DIR": str(tmp_path)}
    run = python("-c", textwrap.dedent(TRAIN), MEMFIT_NATIVE="1", **variables)
    assert run.stdout.split() == ["False", "1"], run.stderr
    assert not list(tmp_path.glob("*/unfinished*"))


def test_a_cache_that_can_not_be_written_is_no_error(tmp_path):
    (file := tmp_path / "file").touch()
    run = python("-c", textwrap.dedent(TRAIN), MEMFIT_NATIVE="1", TORCH_EXTENSIONS_DIR=str(file))
    assert run.stdout.split() == ["False", "1"], run.stderr


@pytest.mark.needs_follower
def test_a_killed_build_and_several_ranks_at_once(tmp_path):
    def start():
        code = "from memfit.runtime.native import build; print(build.load().__name__)"
        environment = os.environ | {"TORCH_EXTENSIONS_DIR": str(tmp_path)}
        return subprocess.Popen(
            [sys.executable, "-c", code],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    with start() as killed:
        while not list(tmp_path.glob("*/unfinished*/build.ninja")):
            assert killed.poll() is None
            time.sleep(0.05)
        os.killpg(killed.pid, signal.SIGKILL)
    ranks = [start() for _ in range(2)]
    assert [rank.communicate(timeout=600)[0].strip() for rank in ranks] == [build.NAME] * 2
    assert len(list(tmp_path.glob("*/*.so"))) == 1


WITHOUT_THE_FOLLOWER = "tests/runtime/test_hazards.py tests/runtime/test_overwrites.py tests/tape"
IN_A_SWEEP = "tests/test_invariants.py tests/training tests/planning tests/tiling tests/rules"


@pytest.mark.needs_follower
@pytest.mark.parametrize(
    "selection", [WITHOUT_THE_FOLLOWER, pytest.param(IN_A_SWEEP, marks=pytest.mark.slow)]
)
def test_the_core_through_python_alone(selection):
    run = python("-m", "pytest", *QUIETLY, *selection.split(), MEMFIT_NATIVE="0", timeout=3600)
    assert_passed(run, again=f"MEMFIT_NATIVE=0 pytest {selection}")

"""Other tests again with `--device sim`, in processes of their own since the device is for good."""

import pytest
from launching import QUIETLY, ROOT, assert_passed, python_for_simulation

pytestmark = pytest.mark.cpu_only("this run is on an accelerator already")

HAZARDS = "tests/runtime/test_hazards.py"
ACCELERATOR_TESTS = sorted(ROOT.glob("tests/device/test_accelerator*.py"))
ALWAYS = [
    *(str(path.relative_to(ROOT)) for path in ACCELERATOR_TESTS),
    HAZARDS,
    "tests/runtime/test_follower.py -k (pointer)or(alone)or(leaving)",
    "tests/tape",
    "tests/training/test_api.py -k gradient_penalty_inside",
    "tests/training/test_whole_step.py -k (the_device_has)or(no_gaps)",
    "tests/tiling -k (mean)or(shifted)or(wide_mlps)or(written_over)",
    "tests/rules --ignore=tests/rules/test_triton.py",
]
LEFT_FOR_A_SWEEP = [
    "tests/rules/test_rules.py::test_rule[1-",
    "tests/rules/test_rules.py::test_rule[3-",
    "tests/tape/test_programs.py",
]
"""Of those: layers in one and three dimensions, and random programs."""
IN_A_SWEEP = [
    "tests/device --ignore-glob=*/test_accelerator*.py",
    "tests/training tests/analysis tests/planning",
    f"tests/runtime --ignore={HAZARDS}",
    "tests/tiling",
    "tests/optimizers",
    "tests/nn",
    "tests/samples",
    "tests/inference",
    "tests/profiling",
]


@pytest.mark.parametrize(
    "selection", [*ALWAYS, *(pytest.param(each, marks=pytest.mark.slow) for each in IN_A_SWEEP)]
)
def test_on_the_simulated_device(selection, everything, monkeypatch):
    # Otherwise glibc maps each tensor anew, and page faults take much of the time.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**25))
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", str(2**30))
    fewer = [f"--deselect={prefix}" for prefix in LEFT_FOR_A_SWEEP]
    options = ["--device=sim", *(["--everything"] if everything else fewer)]
    run = python_for_simulation("-m", "pytest", *options, *QUIETLY, *selection.split())
    assert_passed(run, again=f"pytest --device=sim --everything {selection}")

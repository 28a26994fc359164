"""Other tests again with `--device sim`, in processes of their own since the device is for good."""

import pytest
from launching import ROOT, python_for_simulation

pytestmark = pytest.mark.cpu_only("this run is on an accelerator already")

HAZARDS = "tests/training/runtime/test_hazards.py"
ACCELERATOR_TESTS = sorted(ROOT.glob("tests/device/test_accelerator*.py"))
ALWAYS = [
    *(str(path.relative_to(ROOT)) for path in ACCELERATOR_TESTS),
    HAZARDS,
    "tests/tape",
    "tests/rules --ignore=tests/rules/test_triton.py",
]
IN_A_SWEEP = [
    "tests/device --ignore-glob=*/test_accelerator*.py",
    "tests/training --ignore=tests/training/runtime",
    f"tests/training/runtime --ignore={HAZARDS}",
    "tests/nn",
    "tests/samples",
    "tests/inference",
    "tests/profiling",
]


@pytest.mark.parametrize(
    "selection", [*ALWAYS, *(pytest.param(each, marks=pytest.mark.slow) for each in IN_A_SWEEP)]
)
def test_on_the_simulated_device(selection, everything):
    options = ["--device=sim", *(["--everything"] if everything else [])]
    quietly = ["-q", "--tb=short", "-p", "no:cacheprovider"]
    run = python_for_simulation("-m", "pytest", *options, *quietly, *selection.split())
    if run.returncode:
        again = f"To run it alone: pytest {' '.join(options)} {selection}"
        pytest.fail(f"{run.stdout}\n{run.stderr}\n{again}", pytrace=False)
    assert " passed" in run.stdout, f"all were skipped:\n{run.stdout}"

"""The tests of `tests/card/`, in a process of their own, which starts on the null card."""

import pytest
from launching import QUIETLY, assert_passed, python_on_the_card

pytestmark = pytest.mark.cpu_only("the run on the CPU starts them")


def test_on_the_null_card(everything):
    options = ["--everything"] if everything else []
    run = python_on_the_card("-m", "pytest", *QUIETLY, *options, "tests/card")
    assert_passed(run, again="make test-card")

"""Sweeps run a seeded sample of their cases, or all of them with `--everything`."""

import random


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("sweep"):
        cases, sample = mark.args
        if not metafunc.config.getoption("everything"):
            cases = random.Random(0).sample(sorted(cases), sample)
        metafunc.parametrize("case", sorted(cases))

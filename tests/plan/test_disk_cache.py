"""Numba's cache on disk follows the files that compiled code draws on."""

import importlib
import inspect
import sys

from numba.extending import is_jitted

from memfit.nn import fused
from memfit.plan import anneal, goal, memory, schedule

CALLER = """
from memfit.utils._numba import compiled
from cached_loops.callee import step

@compiled
def run(x):
    return step(x)
"""
CALLEE = """
from memfit.utils._numba import compiled_helper

@compiled_helper
def step(x):
    return x + {}
"""


def test_a_change_to_a_called_function_in_another_file_is_seen(tmp_path, monkeypatch):
    (package := tmp_path / "cached_loops").mkdir()
    (package / "caller.py").write_text(CALLER)
    monkeypatch.syspath_prepend(tmp_path)

    def result_and_hits(increment):
        (package / "callee.py").write_text(CALLEE.format(increment))
        run = importlib.import_module("cached_loops.caller").run
        outcome = run(1), run.stats.cache_hits.total()
        for name in [name for name in sys.modules if name.startswith("cached_loops")]:
            del sys.modules[name]
        return outcome

    assert [result_and_hits(n) for n in (1, 1, 100)] == [(2, 0), (2, 1), (101, 0)]


def homes_of(function):
    """Its module, and those of all the functions that it calls."""
    function = getattr(function, "py_func", function)
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    called = [each for each in named if is_jitted(each) or inspect.isfunction(each)]
    return {function.__module__}.union(*map(homes_of, called))


def test_compiled_code_calls_only_into_its_own_folder():
    for module in (anneal, goal, memory, schedule, fused):
        homes = set().union(*(homes_of(each) for each in vars(module).values() if is_jitted(each)))
        assert {home.rpartition(".")[0] for home in homes} == {module.__package__}

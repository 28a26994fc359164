"""Imports point one way."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import memfit

SOURCE = Path(memfit.__file__).parent
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"profiling", "models"},
    {"training", "inference", "samples", "nn", "datasets"},
    {"rules", "plan", "measure"},
    {"tape", "reports", "budgets", "paths"},
    {"_torch", "_torch_contexts", "_torch_events", "_torch_hooks", "_torch_settings", "_numba"},
    {"errors", "text", "units"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def file_of(name):
    path = SOURCE.joinpath(*name.split(".")[1:])
    return next((p for p in (path / "__init__.py", path.with_suffix(".py")) if p.exists()), None)


def imports_of(path):
    """Dotted names, with what is taken from a module after it. Annotations import nothing."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            for statement in node.body:
                statement.names = []
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_of(path):
    return path.relative_to(SOURCE).parts[0].removesuffix(".py")


GRAPH = {
    path: {
        file_of(name) or file_of(name.rpartition(".")[0])
        for name in imports_of(path)
        if name.partition(".")[0] == "memfit"
    }
    for path in SOURCE.rglob("*.py")
}


def test_a_part_imports_only_from_the_layers_below_it():
    assert set(map(part_of, GRAPH)) == set(DEPTH)
    edges = {(part_of(path), part_of(other)) for path in GRAPH for other in GRAPH[path]}
    assert not {(one, other) for one, other in edges if one != other and DEPTH[one] >= DEPTH[other]}


def test_no_modules_import_each_other():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(GRAPH)


def test_the_planner_knows_nothing_of_torch():
    names = {name for path in (SOURCE / "plan").glob("*.py") for name in imports_of(path)}
    assert not {name for name in names if "torch" in name}


def test_heavy_and_optional_libraries_wait_until_they_are_used():
    command = [sys.executable, "-c", "import sys, memfit.cli; print(*sys.modules)"]
    loaded = set(subprocess.run(command, capture_output=True, text=True).stdout.split())
    assert "memfit.cli.train" in loaded
    assert not loaded & {"torchvision", "timm", "transformers", "matplotlib", "scipy.io"}

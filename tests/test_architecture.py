"""Imports point one way, and the planner stays pure."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "shardstate"

# A package may import those on later lines, and none on its own line or above.
LAYERS = [
    {"__main__"},
    {"cli", "zero", "testing", "integrations"},
    {"checkpoint"},
    {"formats"},
    {"live"},
    {"storage"},
    {"engine"},
    {"plan"},
    {"layout", "tree"},
    {"options", "text"},
    {"errors"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imports(part):
    """Each module that a part of the package imports, with the file that does."""
    for file in [*(PACKAGE / part).rglob("*.py"), *PACKAGE.glob(f"{part}.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((alias.name, file.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from ((f"{node.module}.{alias.name}", file.name) for alias in node.names)


def test_every_part_has_a_layer():
    parts = {p.stem for p in PACKAGE.iterdir() if p.suffix == ".py" or (p / "__init__.py").exists()}
    assert parts - {"__init__"} == set(DEPTH)


@pytest.mark.parametrize("part", sorted(DEPTH))
def test_imports_point_down(part):
    ours = [
        (f"{name}.".split(".")[1], file)
        for name, file in imports(part)
        if name.startswith("shardstate")
    ]
    upward = {
        (used, file) for used, file in ours if used != part and DEPTH.get(used, 0) <= DEPTH[part]
    }
    assert not upward


def test_the_planner_touches_no_files_ranks_or_tensors():
    pure = {"__future__", "bisect", "collections", "dataclasses", "functools", "itertools"}
    pure |= {"math", "numpy", "operator", "shardstate", "typing"}
    assert {name.partition(".")[0] for name, _ in imports("plan")} <= pure
    modules = ", ".join(f"shardstate.plan.{file.stem}" for file in PACKAGE.glob("plan/[a-z]*.py"))
    code = f"import sys, {modules}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)

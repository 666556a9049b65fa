"""Imports run one way between packages, and reach only what is declared."""

import ast
import graphlib
import pathlib
import subprocess
import sys

import pytest

import structops as so
from structops.linalg import _protocol

ROOT = pathlib.Path(so.__file__).parent
OPERATORS = {"operators", "kernels", "ragged"}
ROOMS = ["_numerics", "_protocol", "_safeguards", "_structures", "_plan", "_api"]
ALLOWED = {
    "_core": set(),
    "ragged": {"ragged"},
    "kernels": {"kernels"},
    "operators": OPERATORS,
    "linalg": {"linalg", *OPERATORS},
    "stochastic": {"stochastic", "linalg", *OPERATORS},
    "gp": {"gp", "linalg", *OPERATORS},
    "data": {"data", "ragged"},
    "interop": {"interop", "_storage", "linalg", *OPERATORS},
    "_storage": {"_storage", "gp", "linalg", *OPERATORS},
    "testing.py": {"linalg", *OPERATORS},
    "_plot.py": {"gp", *OPERATORS},
}


def imported(path):
    """The full name of everything that a source file imports, anywhere in it."""
    package = path.relative_to(ROOT.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            prefix = [*base, *filter(None, [node.module])]
            yield from (".".join([*prefix, alias.name]) for alias in node.names)


def parts():
    return sorted(
        {path.relative_to(ROOT).parts[0] for path in ROOT.rglob("*.py")} - {"__init__.py"}
    )


@pytest.mark.parametrize("part", parts())
def test_direction(part):
    for path in [ROOT / part] if part.endswith(".py") else (ROOT / part).rglob("*.py"):
        for name in imported(path):
            top, _, rest = name.partition(".")
            allowed = {"_core", *ALLOWED[part]}
            assert top != "structops" or rest.split(".")[0] in allowed, f"{path}: {name}"
            assert not name.startswith("jax._src"), f"{path}: {name}"


def inside_linalg(path):
    """The names that a file imports from `linalg`, as their parts beneath it."""
    names = (name.split(".") for name in imported(path))
    return [name[2:] for name in names if name[:2] == ["structops", "linalg"]]


def test_each_room_of_linalg_imports_only_those_before_it():
    found = {path.stem for path in (ROOT / "linalg").glob("_[a-z]*")}
    assert found == set(ROOMS)
    for path in (ROOT / "linalg").rglob("[!_]*.py"):
        room = path.relative_to(ROOT / "linalg").parts[0]
        for name in inside_linalg(path):
            assert ROOMS.index(name[0]) <= ROOMS.index(room), f"{path}: {name}"
    assert not any(name[0] == "_api" for name in inside_linalg(ROOT / "linalg/_plan.py"))


def test_no_files_or_structures_of_linalg_import_each_other():
    files, structures = {}, {}
    for path in (ROOT / "linalg").rglob("*.py"):
        own, names = path.relative_to(ROOT / "linalg").with_suffix("").parts, inside_linalg(path)
        files[own] = {tuple(name[:end]) for name in names for end in (None, -1)}
        if own[0] == "_structures":
            others = {name[1] for name in names if name[0] == "_structures"} - {own[1]}
            structures.setdefault(own[1], set()).update(others)
    assert "dense" in structures["low_rank"]
    for graph in (files, structures):
        graphlib.TopologicalSorter(graph).prepare()  # It raises on a cycle.


def test_numerical_methods_know_no_operator():
    for path in (ROOT / "linalg/_numerics").rglob("*.py"):
        assert not [name for name in imported(path) if name.startswith("structops.operators")], path


@pytest.mark.parametrize("part", ["gp", "stochastic", "interop"])
def test_other_packages_use_only_the_public_calls_and_the_protocol(part):
    allowed = [[], *([name] for name in [*so.linalg.__all__, "Neighbors"])]
    allowed += [["_protocol", name] for name in _protocol.__all__]
    for path in (ROOT / part).rglob("*.py"):
        assert all(name in allowed for name in inside_linalg(path)), path


def test_importing_needs_no_extra_and_starts_no_backend():
    script = """
import sys, jax, structops
extras = {"matplotlib", "lineax", "numpyro", "torch", "grain", "sklearn", "statsmodels"}
assert not extras & set(sys.modules), extras & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
assert jax.device_count("cpu") == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT.parent)

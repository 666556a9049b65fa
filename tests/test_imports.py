"""Imports run one way between packages, and reach only what is declared."""

import ast
import pathlib
import subprocess
import sys

import pytest

import structops as so

ROOT = pathlib.Path(so.__file__).parent
OPERATORS = {"operators", "kernels", "ragged"}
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
    "_plot.py": OPERATORS,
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


def test_importing_needs_no_extra_and_starts_no_backend():
    script = """
import sys, jax, structops
extras = {"matplotlib", "lineax", "numpyro", "torch", "grain", "sklearn", "statsmodels"}
assert not extras & set(sys.modules), extras & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
assert jax.device_count("cpu") == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT.parent)

"""The time to a first result follows a program's size, so those of nine programs are pinned."""

import importlib
import pathlib

import jax
import pytest

OPERATIONS = {
    "cholesky": 620,
    "cg": 3303,
    "woodbury": 1257,
    "kronecker": 1349,
    "series": 1586,
    "trend": 5603,
    "prediction": 20448,
    "ragged": 4859,
    "logsumexp": 2695,
}


@pytest.mark.full(optimized=False)
@pytest.mark.skipif(jax.__version__ != "0.10.1", reason="each version of JAX lowers in its own way")
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_value_and_gradient_has_as_many_operations_as_before(name, monkeypatch):
    """If a program has shrunk, lower its count here."""
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[1] / "benchmarks")
    loss, *args = importlib.import_module("compile_times").PROGRAMS[name]()
    jax.clear_caches()  # A function that is cached is lowered once for all its calls.
    text = jax.jit(jax.value_and_grad(loss)).lower(*args).as_text()
    assert text.count(" stablehlo.") == pytest.approx(OPERATIONS[name], rel=0.03)

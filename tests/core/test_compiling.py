"""Eager calls on small arrays compile with least effort, until they have been made often."""

import jax
import numpy as np
import pytest

import structops as so
from structops._core import compiling


@pytest.fixture
def quick_calls(monkeypatch):
    calls, usual = [], compiling.with_effort
    monkeypatch.setattr(compiling, "with_effort", lambda *args: calls.append(args) or usual(*args))
    return calls


@pytest.mark.parametrize(("shape", "count"), [((512, 3), 16), ((1000,), 0), ((30, 30, 2), 0)])
def test_only_the_first_calls_on_small_arrays_take_least_effort(quick_calls, shape, count):
    double = compiling.jit(lambda x: 2 * x)
    for _ in range(20):
        np.testing.assert_array_equal(double(np.ones(shape, np.float32)), np.full(shape, 2))
    assert len(quick_calls) == count


def test_a_pullback_that_was_made_eagerly_can_be_compiled(quick_calls):
    d = np.float32([1, 2, 4])
    _, pull_back = jax.vjp(lambda b: so.solve(so.Diagonal(d), b), d)
    np.testing.assert_allclose(jax.jit(pull_back)(np.ones(3, np.float32))[0], 1 / d)
    assert not quick_calls

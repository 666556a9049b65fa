"""The one fallback: when it answers, what `info` says of it, and its budget."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import structops as so
from tests.linalg.routes import quick_jit

pytestmark = pytest.mark.usefixtures("quick_compile")
N = 130


def grid(d):
    """Well conditioned even where `d`, the pivot block, has a zero."""
    eye = so.Identity(N, d.dtype)
    return so.block([[so.Diagonal(d), eye], [eye, 3 * eye]])


def matrix(d):
    return np.block([[np.diag(np.float64(d)), np.eye(N)], [np.eye(N), 3 * np.eye(N)]])


@pytest.mark.full(optimized=False)
def test_info_names_the_members_that_fell_back(rng):
    d, b = np.ones((3, N), "f"), rng.normal(size=2 * N).astype("f")
    d[1, 5] = 0
    assert "if that fails, LU" in so.explain(grid(d[0]))
    x, info = quick_jit(lambda d: so.solve(jax.vmap(grid)(d), b, return_info=True))(d)
    assert info.converged.all() and info.fallback.tolist() == [False, True, False]
    assert_allclose(x, [np.linalg.solve(matrix(row), b) for row in d], atol=1e-5)


@pytest.mark.full(optimized=False)
def test_every_call_reports_it_through_any_nesting(rng):
    b = rng.normal(size=2 * N + 1).astype("f")

    @quick_jit
    def infos(d):
        op = 2 * so.block_diag(grid(d), so.Identity(1))
        f, prepared = so.factorize(op, return_info=True)
        calls = so.logdet(op, return_info=True), f.inv_quad(b, return_info=True)
        return calls, [prepared, so.inv(op, return_info=True)[1], *(info for _, info in calls)]

    for first in (0, 1):
        d = np.float32([first, *[1] * (N - 1)])
        ((logdet, _), (form, _)), found = infos(d)
        assert [bool(info.fallback) for info in found] == [not first] * 4
        assert_allclose(logdet, np.linalg.slogdet(2 * matrix(d))[1] + np.log(2), 1e-5)
        assert_allclose(
            form, b[:-1] @ np.linalg.solve(2 * matrix(d), b[:-1]) + b[-1] ** 2 / 2, 1e-4
        )


def test_a_method_without_a_fallback_never_claims_one():
    mixed = so.stack([so.Diagonal(jnp.ones(2)), so.Dense(jnp.eye(2))])
    assert so.solve(mixed, jnp.ones(2), return_info=True)[1].fallback.tolist() == [False, False]


def test_the_budget_is_the_memory_limit_on_any_host(monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 1)
    build = lambda x: so.Kernel(so.kernels.RBF(), x).add_diagonal(0.1)
    for n, fits in ((23_170, True), (23_171, False)):
        op = jax.eval_shape(build, jax.ShapeDtypeStruct((n, 2), "f"))
        assert ("if that fails, Cholesky" in so.explain(op)) == fits


@pytest.mark.parametrize("solver", [None, so.CG(rank=0)], ids=["direct", "cg"])
@pytest.mark.full(optimized=False)
def test_small_members_and_columns_are_right_on_their_own_scale(solver, rng):
    u, scales = rng.normal(size=(70, 3)).astype("f"), np.float32([1e-8, 1, 1e8])
    b = rng.normal(size=(70, 3)).astype("f") * scales
    member = lambda s: so.LowRank(u * jnp.sqrt(s)).add_diagonal(s)
    x = quick_jit(lambda: so.solve(jax.vmap(member)(scales), b, solver=solver))()
    unit = np.linalg.solve(np.float64(u) @ u.T + np.eye(70), b / scales)
    assert_allclose(np.asarray(x) * scales[:, None, None] / scales, [unit] * 3, atol=1e-4)

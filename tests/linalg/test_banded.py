"""Bands and other sparse matrices, against dense NumPy and SciPy's own solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg

import structops as so
from tests.operators.zoo import Zoo, assert_close

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.mark.full(optimized=False)
def test_sums_and_products_of_bands_are_exact_with_their_derivatives(rng, x64):
    n = 30
    (build, a), y, d = Zoo(rng).banded(n), rng.normal(size=n), rng.uniform(1, 2, n)

    def matrix(t, a, diag):
        return t[0] * (a.T @ diag(d) @ a) + t[1] * (a + a.T) + diag(t[0] * d)

    def lazy(t):
        op = so.psd(matrix(t, build(), so.Diagonal))
        return sum(so.inv_quad_logdet(op, y)) + y @ so.cholesky(op) @ d

    def plain(t):
        k = matrix(t, a, jnp.diag)
        lower = jnp.linalg.cholesky(k)
        return y @ jnp.linalg.inv(k) @ y + jnp.linalg.slogdet(k)[1] + y @ lower @ d

    t = np.array([0.7, 0.3])
    assert "band of width 3" in so.explain(so.psd(matrix(t, build(), so.Diagonal)))
    found, expected = (jax.jit(jax.value_and_grad(f))(t) for f in (lazy, plain))
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-11), found, expected)


@pytest.mark.parametrize("offsets", [(0,), (0, -1, -3), (2, 0)])
def test_a_triangle_is_substituted(offsets, rng, x64):
    (build, a), b = Zoo(rng).banded(9, offsets), rng.normal(size=9)
    assert "substitution in a band" in so.explain(build())
    gradient = jax.grad(lambda v, op: b @ so.solve(op, v))
    found = jax.jit(lambda op: (so.solve(op, b), gradient(b, op), so.logdet(op)))(build())
    expected = np.linalg.solve(a, b), np.linalg.solve(a.T, b), np.linalg.slogdet(a)[1]
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-12), found, expected)


def test_each_member_of_a_batch_fails_alone():
    n = 8
    main, upper = np.full((5, n), 2.0), np.full((5, 1), -1.0)
    main[1, [0, -1]], main[2, 3], main[3, 2], upper[4] = 1, -2, np.nan, 0.5
    op = so.psd(so.Banded([main, upper, -1.0], [0, 1, -1]))
    value, info = so.logdet(op, throw=False, return_info=True)
    assert info.converged.tolist() == [True, False, False, False, False]
    assert_close(value[0], np.log(n + 1), 1e-6)
    with pytest.raises(RuntimeError, match="not symmetric"):
        so.cholesky(so.Banded([main[0], 0.5, -1.0], [0, 1, -1]))


@pytest.mark.full
@pytest.mark.parametrize("width", [1, 20])
def test_a_long_badly_scaled_band(width, rng, dtype):
    n, rtol = 50_000, 2000 * np.finfo(dtype).eps
    scale = 10 ** rng.uniform(-3, 3, n)
    sides = [rng.uniform(-1, 1, n - k) * scale[k:] * scale[:-k] for k in range(1, width + 1)]
    lower = [x.astype(dtype) for x in ((2 * width + 1) * scale**2, *sides)]
    op = so.psd(so.Banded(lower + lower[1:], [*range(width + 1), *range(-1, -width - 1, -1)]))
    stored = np.array([np.pad(x, (0, n - len(x))) for x in lower], float)
    factor, b = scipy.linalg.cholesky_banded(stored, lower=True), scale.astype(dtype)
    x, logdet, root = jax.jit(lambda a: (so.solve(a, b), so.logdet(a), so.cholesky(a)))(op)
    assert isinstance(root, so.Banded) and x.dtype == dtype
    assert_close(x * scale, scipy.linalg.cho_solve_banded((factor, True), b) * scale, rtol)
    assert_close(logdet, 2 * np.log(factor[0]).sum(), rtol)
    assert_close(root.diagonal() / scale, factor[0] / scale, rtol)


def badly_scaled(rng, n, upper):
    scale = scipy.sparse.diags_array(10 ** rng.uniform(-2, 2, n))
    a = scipy.sparse.diags_array([-1.0, 8.0, upper], offsets=[-1, 0, 1], shape=(n, n))
    return (scale @ a @ scale).tocsc()


@pytest.mark.parametrize("upper", [-1.0, 0.5], ids=["CG", "GMRES"])
def test_iterations_are_preconditioned_by_the_diagonal(upper, rng, x64):
    a, b = badly_scaled(rng, 5000, upper), rng.normal(size=5000)
    op, solver = (so.psd(a), so.CG()) if upper < 0 else (a, None)
    x, info = so.solve(op, b, solver=solver, return_info=True)
    assert 0 < info.steps < 40
    assert_close(x, scipy.sparse.linalg.spsolve(a, b), 1e-9)


@pytest.mark.full
def test_a_sparse_matrix_that_defeats_gmres_is_still_solved(rng):
    n = 2100
    shift, b = so.Sparse(np.ones(n), np.arange(n), np.roll(np.arange(n), 1), (n, n)), np.eye(n)[0]
    value, gradient = jax.value_and_grad(lambda v: so.solve(shift, v)[-1])(b)
    assert value == 1
    assert_close(gradient, b, 0)


@pytest.mark.full
def test_normal_equations_are_preconditioned_by_their_diagonal(rng, x64):
    n = 3000
    a = scipy.sparse.random_array((5 * n, n), density=4 / n, rng=rng, data_sampler=rng.normal)
    a, b = a @ scipy.sparse.diags_array(10 ** rng.uniform(-2, 2, n)), rng.normal(size=n)
    op = so.interop.from_scipy(a)
    x, info = so.solve(so.psd(op.T @ op).add_diagonal(1e-4), b, solver=so.CG(), return_info=True)
    assert info.steps < 60
    assert_close(a.T @ (a @ np.asarray(x)) + 1e-4 * x, b, 1e-6)


def test_a_slice_keeps_only_the_diagonals_that_cross_it():
    n = 50
    cycle = so.Banded([np.full(n, 3.0), -1.0, -1.0, -1.0, -1.0], [0, 1, -1, n - 1, 1 - n])
    assert cycle[5:10, 5:10].offsets == (0, 1, -1)

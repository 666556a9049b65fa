"""Products and multiples of sparse matrices keep the methods and the accuracy of their factors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import structops as so
from structops import stochastic as st
from tests.linalg.test_sparse_cholesky import N, laplacian, mesh
from tests.operators.zoo import assert_close

pytestmark = pytest.mark.usefixtures("quick_compile")
small = pytest.mark.full(optimized=False)


def test_the_routes(rng):
    q = so.interop.from_scipy(laplacian(mesh, N, rng))
    line, k = so.Banded([np.full(3, 3.0), -1.0, -1.0], [0, 1, -1]), so.psd(q)
    steps = so.Sparse(
        np.ones(2 * N), np.arange(2 * N) // 2, (np.arange(2 * N) + 1) // 2 % N, q.shape
    )
    assert so.explain(so.psd(2 * so.kron(line, q))).count("sparse Cholesky") == 2
    assert so.explain(so.psd(k @ k)).count("sparse Cholesky") == 4
    assert "formed and refined" in so.explain(so.psd(2 * (q @ q)))
    assert "Woodbury" not in so.explain((steps.T @ steps).add_diagonal(1e-6))


@small
def test_a_random_walk_of_the_second_order_in_float32():
    """Its precision has a condition number of 1e12. Each value is a double sum of the steps."""
    d = so.Banded([np.ones(1000), -2.0, 1.0], [0, -1, -2])
    both = jax.jit(lambda d: (so.logdet(d.T @ d), so.inv(d.T @ d).diagonal()))
    logdet, variances = both(d)
    assert logdet == 0
    np.testing.assert_allclose(variances, np.cumsum(np.arange(1.0, 1001) ** 2), 1e-3)


@pytest.mark.parametrize("side", [-1, 1])
def test_a_random_walk_of_the_third_order_is_right_or_refused(side, rng):
    b, bands = rng.normal(size=6000), [np.ones(6000), -3.0, 3.0, -1.0]
    d = so.Banded(bands, side * np.arange(4))
    x, info = so.solve(d.T @ d, b, throw=False, return_info=True)
    assert not info.converged
    assert np.isnan(x).all()
    assert so.logdet(d.T @ d) == 0
    short = so.Banded([np.ones(100), *bands[1:]], side * np.arange(4))
    expected = np.linalg.solve(np.asarray(short, np.float64), b[:100])
    assert_close(so.solve(short, b[:100]), expected, 1e-3)


@pytest.mark.parametrize("side", [-1, 1])
def test_the_variances_of_a_weighted_triangle(side, rng, x64):
    d = so.Banded([rng.uniform(1, 2, 9), rng.normal(size=9)], [0, side])
    w = rng.uniform(1, 2, 9)
    variances = jax.jit(lambda d: so.inv(so.psd(d.T @ so.Diagonal(w) @ d)).diagonal())(d)
    assert_close(variances, np.diag(np.linalg.inv(np.asarray(d).T * w @ np.asarray(d))), 1e-12)


@small
def test_a_product_that_rounding_spoils_goes_factor_by_factor(rng):
    a = (laplacian(mesh, N, rng) + 1e-3 * scipy.sparse.eye_array(N)).astype("f")
    k = so.interop.from_scipy(a)
    logdet = jax.jit(lambda s: so.logdet(so.psd(s * k @ k), return_info=True, throw=False))
    value, info = logdet(1.0)
    assert info.fallback and abs(value - 2 * np.linalg.slogdet(a.toarray().astype(float))[1]) < 0.01
    assert np.isnan(logdet(-1.0)[0])


@small
def test_the_factors_of_a_definite_kronecker_product_may_be_negative(rng, x64):
    a = np.array([[2.0, 1, 0], [1, 2, 1], [0, 1, 2]])
    line = so.Banded([np.full(3, -2.0), -1.0, -1.0], [0, 1, -1])

    @jax.jit
    def both(s):
        normal = st.MultivariateNormal(0.0, precision=s * so.kron(line, jnp.asarray(a)))
        return so.logdet(normal.precision, throw=False), normal.sample(jax.random.key(0))

    (logdet, x), z = both(-2.0), jax.random.normal(jax.random.key(0), (9,))
    assert_close(logdet, np.linalg.slogdet(2 * np.kron(a, a))[1], 1e-12)
    assert_close(2 * x @ np.kron(a, a) @ x, z @ z, 1e-12)
    with pytest.raises(RuntimeError, match="not positive definite"):
        jax.block_until_ready(both(2.0))


@small
def test_a_singular_system_that_has_a_solution(rng):
    """Each pair of nodes leaves a pivot of exactly zero."""
    a = scipy.sparse.kron(scipy.sparse.eye_array(N), [[1.0, -1], [-1, 1]])
    b, q = a @ rng.normal(size=2 * N), so.psd(a)
    x, info = so.solve(q, b, return_info=True)
    assert info.fallback
    assert_close(a @ np.asarray(x), b, 1e-5)
    with pytest.raises(RuntimeError, match="not positive definite"):
        so.solve(q, b + 1, return_info=True)

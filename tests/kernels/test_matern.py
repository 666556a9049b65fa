"""The Matérn kernel of any smoothness, against SciPy's Bessel function and closed forms."""

import jax
import numpy as np
import pytest
import scipy.special

import structops as so
from structops.kernels import Matern
from tests.linalg.series import likelihood, slope

pytestmark = pytest.mark.usefixtures("quick_compile")


def correlation(nu, r):
    z = np.sqrt(2 * nu) * np.where(r == 0, 1, np.abs(r))
    log = nu * np.log(z / 2) - z - scipy.special.gammaln(nu)
    return np.where(r == 0, 1, 2 * np.exp(log) * scipy.special.kve(nu, z))


def test_values_from_tiny_to_large_smoothness_and_distance(dtype):
    r = np.r_[0, np.geomspace(1e-9, 1, 30), np.linspace(1, 12, 45), 300].astype(dtype)
    row = jax.jit(lambda nu: jax.vmap(Matern(nu), (0, None))(r, dtype.type(0)))
    eps = np.finfo(dtype).eps
    for nu in np.array([1e-4, 0.03, 0.4999, 0.5, 1, 1.0001, 1.5, 2, 2.7, 6.3, 9.5, 17], dtype):
        found, expected = row(nu), correlation(float(nu), r.astype(float))
        assert found.dtype == dtype and found[0] == 1
        np.testing.assert_allclose(found, expected, rtol=max(100 * eps, 3e-13), atol=1e-30)
    # For a large nu, the first correction to the RBF kernel leaves a term in 1 / nu².
    for nu in np.array([1e5, 1e9, 1e30, np.inf], dtype):
        s = r.astype(float) ** 2
        expected = np.exp(-s / 2) * (1 + (s * s / 8 - s / 2) / float(nu))
        np.testing.assert_allclose(row(nu), expected, atol=4 * eps + (1 / float(nu)) ** 2)
    assert np.isnan(row(dtype.type(0))).all() and np.isnan(row(dtype.type(-1))).all()


@pytest.mark.full(optimized=False)
def test_slopes_in_the_smoothness_and_the_points(dtype):
    r = np.r_[0, np.geomspace(1e-8, 1, 20), np.linspace(1, 6, 20)].astype(dtype)
    slopes = jax.grad(lambda nu, a: Matern(nu)(a, dtype.type(0)), (0, 1))
    slopes = jax.jit(jax.vmap(slopes, (None, 0)))
    eps, far = np.finfo(dtype).eps, r[1:].astype(float)
    for nu in np.array([0.05, 0.5, 0.75, 1, 1.5, 2, 3.2, 12], dtype):
        (in_nu, in_r), nu = slopes(nu, r), float(nu)
        assert in_nu[0] == in_r[0] == 0
        expected = slope(lambda nu: correlation(nu, far), nu, nu) / nu
        np.testing.assert_allclose(in_nu[1:], expected, atol=(30 * eps + 1e-8) / nu)
        z = np.sqrt(2 * nu) * far
        ratio = scipy.special.kve(nu - 1, z) / scipy.special.kve(nu, z)
        expected = -np.sqrt(2 * nu) * ratio * correlation(nu, far)
        np.testing.assert_allclose(in_r[1:], expected, rtol=max(100 * eps, 1e-12))


@pytest.mark.full(optimized=False)
def test_curvature_where_points_coincide():
    for nu in (1.2, 2.0, 2.5):
        curvature = jax.jit(_curvature)(np.float32(nu))
        np.testing.assert_allclose(curvature, -nu / (nu - 1), rtol=1e-5)


def _curvature(nu):
    return jax.jacfwd(jax.jacfwd(Matern(nu)))(0.3, 0.3)


@pytest.mark.full(optimized=False)
def test_a_likelihood_and_its_gradient_with_repeated_points(x64, rng):
    x, y, p = rng.normal(size=(30, 2)), rng.normal(size=30), np.array([0.8, 0.7, 1.5, 2.0])
    x[:3] = x[3:6]
    op = lambda p: so.Kernel(Matern(p[0], p[1:3], p[3]), x).add_diagonal(0.1)
    value, gradient = jax.jit(jax.value_and_grad(lambda p: sum(so.inv_quad_logdet(op(p), y))))(p)

    def dense(p):
        r = np.linalg.norm((x[:, None] - x) / p[1:3], axis=-1)
        return sum(likelihood(p[3] * correlation(p[0], r) + 0.1 * np.eye(30), y))

    np.testing.assert_allclose(value, dense(p), rtol=1e-11)
    np.testing.assert_allclose(gradient, [slope(dense, p, e) for e in np.eye(4)], rtol=1e-6)


def test_its_leaves_are_its_arguments_and_nu_is_positive():
    assert [float(leaf) for leaf in jax.tree.leaves(Matern(0.5, 2.0, 3.0))] == [0.5, 2.0, 3.0]
    for nu in (0.0, -1.0, np.nan):
        with pytest.raises(ValueError, match="nu must be above 0"):
            Matern(nu)
    with pytest.raises(ValueError, match=r"nu must have shape \(\)"):
        Matern([1.0, 2.0])

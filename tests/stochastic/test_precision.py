"""A normal distribution that is given by its precision, against the dense covariance."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import structops as so
from structops import stochastic as st
from tests.linalg.test_sparse_cholesky import laplacian, mesh
from tests.operators.zoo import assert_close

pytestmark = pytest.mark.usefixtures("quick_compile")
small = pytest.mark.full(optimized=False)


def band(rng):
    return so.Banded([rng.uniform(3, 4, 6), -1.0, -1.0, 0.5, 0.5], [0, 1, -1, 2, -2])


def sparse(rng):
    return so.interop.from_scipy(laplacian(mesh, 40, rng)).add_diagonal(0.5)


def kronecker(rng):
    return 2 * so.kron(band(rng), np.array([[2.0, 1.0], [1.0, 3.0]]))


@pytest.mark.parametrize(
    "make", [band, *(pytest.param(m, marks=small) for m in (sparse, kronecker))]
)
def test_the_density_the_variance_and_the_draws(make, rng, x64):
    q, key = make(rng), jax.random.key(0)
    (mean, y), solver = (
        rng.normal(size=(2, len(q))),
        so.SparseCholesky(q) if make is sparse else None,
    )

    @jax.jit
    def run(q):
        normal = st.MultivariateNormal(mean, precision=q, solver=solver)
        return normal.log_prob(y), normal.entropy(), normal.variance, normal.sample(key, len(q) + 9)

    *found, draws = run(q)
    oracle = scipy.stats.multivariate_normal(mean, np.linalg.inv(q))
    for a, b in zip(found, [oracle.logpdf(y), oracle.entropy(), np.diag(oracle.cov)], strict=True):
        assert_close(a, b, 1e-12)
    # The draws are linear in the noise, so they show the root itself.
    root = np.linalg.lstsq(jax.random.normal(key, draws.shape), draws - mean)[0]
    assert_close(root.T @ root, oracle.cov, 1e-11)


@small
def test_a_sparse_draw_has_the_derivative_of_its_value(rng, x64):
    q, key = so.interop.from_scipy(laplacian(mesh, 600, rng)), jax.random.key(0)
    y, d, step = rng.normal(size=(2, 600)), rng.uniform(0.5, 1, 600), rng.normal(size=600)
    draw = lambda d: jnp.sum(
        y * st.MultivariateNormal(0.0, precision=q.add_diagonal(d)).sample(key, 2)
    )
    run = jax.jit(lambda d: (*jax.jvp(draw, (d,), (step,)), jax.grad(draw)(d) @ step))
    slope = (run(d + 1e-5 * step)[0] - run(d - 1e-5 * step)[0]) / 2e-5
    assert_close(run(d)[1:], (slope, slope), 1e-7)


@small
def test_divergences_and_batches(rng, x64):
    a, b = so.stack([band(rng), band(rng)]), band(rng)
    by_precision = [st.MultivariateNormal(m, precision=q) for m, q in ((0.0, a), (1.0, b))]
    plain = [st.MultivariateNormal(m, np.linalg.inv(q)) for m, q in ((0.0, a), (1.0, b))]
    pairs = [by_precision, (by_precision[0], plain[1]), (plain[0], by_precision[1]), plain]
    *found, expected = jax.jit(lambda pairs: [st.kl(*pair) for pair in pairs])(pairs)
    assert_close(found, [expected] * 3, 1e-12)
    assert jax.eval_shape(lambda key: by_precision[0].sample(key, 3), jax.random.key(0)).shape == (
        3,
        2,
        6,
    )


def test_one_of_the_two_is_given():
    for given in ({}, {"covariance": np.eye(2), "precision": np.eye(2)}):
        with pytest.raises(TypeError, match="one of `covariance` and `precision`"):
            st.MultivariateNormal(0.0, **given)

import jax
import numpy as np
import numpyro
import pytest
import scipy.stats
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density

import structops as so
from tests.operators.zoo import Zoo, assert_close, rbf


@pytest.mark.full(optimized=False)
def test_log_prob_broadcasts(rng, x64):
    zoo = Zoo(rng)
    (first, a), (second, b) = zoo.kernel(4), zoo.psd(4)
    loc, value = zoo.normal(3, 1, 4), zoo.normal(5, 1, 1, 4)
    gaussian = so.interop.to_numpyro(so.stack([first(), second()]), loc)
    assert (gaussian.batch_shape, gaussian.event_shape) == ((3, 2), (4,))
    exact = [[scipy.stats.multivariate_normal(m, c) for c in (a, b)] for m in loc[:, 0]]
    expected = np.moveaxis([[d.logpdf(value) for d in row] for row in exact], -1, 0)
    found, entropy = jax.jit(lambda d: (d.log_prob(value), d.entropy()))(gaussian)
    assert_close(found, expected, 1e-10)
    assert_close(entropy, [[d.entropy() for d in row] for row in exact], 1e-10)
    assert_close(gaussian.variance[0], [np.diag(a), np.diag(b)], 1e-10)


def test_samples_have_the_mean_and_covariance(rng):
    matrices = np.stack([Zoo(rng, np.float32).psd(3)[1] for _ in range(2)])
    gaussian = so.interop.to_numpyro(matrices, np.arange(3.0))
    assert gaussian.has_rsample and gaussian.sample(jax.random.key(0)).shape == (2, 3)
    draws = np.asarray(gaussian.sample(jax.random.key(0), (200, 100))).reshape(-1, 2, 3)
    assert_close(draws.mean(0), gaussian.mean, 0.03)
    assert_close([np.cov(draws[:, i].T) for i in range(2)], matrices, 0.04)


@pytest.mark.full(optimized=False)
def test_nuts_finds_the_posterior_of_a_lengthscale(rng):
    x = np.linspace(0, 8, 25)
    covariance = lambda log_scale: rbf(x, x, np.exp(log_scale)) + 0.1 * np.eye(25)
    y = rng.multivariate_normal(np.zeros(25), covariance(0.0))

    def model():
        log_scale = numpyro.sample("log_scale", numpyro.distributions.Normal())
        op = so.Kernel(so.kernels.RBF(jax.numpy.exp(log_scale)), x).add_diagonal(0.1)
        numpyro.sample("y", so.interop.to_numpyro(op), obs=y)

    mcmc = MCMC(NUTS(model), num_warmup=150, num_samples=600, progress_bar=False)
    with jax.numpy_dtype_promotion("standard"):  # NumPyro's sampler needs it.
        mcmc.run(jax.random.key(0))
    draws = np.asarray(mcmc.get_samples()["log_scale"])

    grid = np.linspace(-3, 3, 200)
    weights = [scipy.stats.multivariate_normal(cov=covariance(t)).pdf(y) for t in grid]
    weights = weights * scipy.stats.norm.pdf(grid)
    mean = np.average(grid, weights=weights)
    deviation = np.average((grid - mean) ** 2, weights=weights) ** 0.5
    assert abs(draws.mean() - mean) < 0.3 * deviation
    assert 0.7 < draws.std() / deviation < 1.3


def test_failure_is_nan_or_raises():
    op = so.Diagonal([1.0, -1.0])
    assert np.isnan(so.interop.to_numpyro(op).log_prob(np.ones(2)))
    with pytest.raises(RuntimeError, match="not positive definite"):
        so.interop.to_numpyro(op, throw=True).log_prob(np.ones(2))


def test_bad_input():
    with pytest.raises(ValueError, match="square"):
        so.interop.to_numpyro(np.ones((2, 3)))
    with pytest.raises(ValueError, match=r"loc must .* \(3,\)"):
        so.interop.to_numpyro(so.Identity(2), np.ones(3))
    with pytest.raises(ValueError, match=r"value must .* \(1,\)"):
        so.interop.to_numpyro(so.Identity(2)).log_prob(np.ones(1))


@pytest.mark.parametrize("key", [None, jax.random.key(0)], ids=["exact", "keyed"])
def test_a_batched_mean_under_vmap_agrees_with_numpyro(key, rng):
    zoo = Zoo(rng, np.float32)
    matrices, locs = np.stack([zoo.psd(3)[1] for _ in range(2)]), zoo.normal(2, 2, 3)
    ours = jax.vmap(lambda c, m: so.interop.to_numpyro(c, m, key=key))(matrices, locs)
    theirs = numpyro.distributions.MultivariateNormal(locs, matrices[:, None])
    value = zoo.normal(4, 2, 2, 3)
    with jax.numpy_rank_promotion("allow"):  # NumPyro's own distribution needs it.
        expected = theirs.log_prob(value)
    assert_close(jax.jit(lambda d: d.log_prob(value))(ours), expected, 1e-5)
    assert_close(ours.variance, theirs.variance, 1e-5)
    assert_close(ours.covariance_matrix, theirs.covariance_matrix, 1e-5)
    if key is None:
        draws = jax.jit(lambda d: d.sample(jax.random.key(0), (20_000,)))(ours)
        assert_close(np.var(draws, axis=0), theirs.variance, 0.05)


@pytest.mark.parametrize("plated", [False, True])
def test_scan_agrees_with_numpyro(plated, rng):
    zoo = Zoo(rng, np.float32)
    matrices, loc = np.stack([zoo.psd(3)[1] for _ in range(2)]), zoo.normal(2, 3)
    values = zoo.normal(2, 2, 2, 3) if plated else zoo.normal(2, 2, 3)

    def model(gaussian):
        def step(_, inputs):
            d = gaussian(inputs[0])
            numpyro.sample("y", d.expand((2, 2)) if plated else d, obs=inputs[1])
            return None, None

        scan(step, None, (jax.numpy.asarray(matrices), jax.numpy.asarray(values)))

    density = lambda gaussian: jax.jit(lambda: log_density(model, (gaussian,), {}, {})[0])()
    expected = density(lambda c: numpyro.distributions.MultivariateNormal(loc, c))
    assert_close(density(lambda c: so.interop.to_numpyro(c, loc)), expected, 1e-5)

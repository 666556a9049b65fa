"""Samples at more points than an eigendecomposition is worth."""

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import structops as so
from structops.gp import _conditional, _draws

pytestmark = pytest.mark.usefixtures("quick_compile")


def rbf(a, b, lengthscale=1.0):
    return np.exp(-cdist(a, b, "sqeuclidean") / (2 * lengthscale**2))


def test_the_root_by_cholesky_keeps_no_jitter():
    x = np.random.default_rng(0).uniform(0, 10, (600, 1)).astype(np.float32)
    x[:50] = x[50:100]
    for lengthscale, variance in [(0.01, 1.0), (1.0, 1e8), (100.0, 1e-8)]:
        op = so.Kernel(so.kernels.RBF(lengthscale, variance), x)
        root = np.float64(jax.jit(_draws.by_cholesky)(op, np.eye(600, dtype=np.float32)))
        error = root @ root.T / variance - rbf(x, x, lengthscale)
        assert np.abs(error).max() < 2e-5
        # Two equal points must have equal samples, which the jitter would set 5e-5 to 2e-4 apart.
        assert np.mean(np.sum((root[:50] - root[50:100]) ** 2, axis=1)) < 4e-6 * variance


@pytest.mark.full(optimized=False)
def test_samples_by_cholesky_have_the_posterior_s_moments_and_slopes(monkeypatch):
    monkeypatch.setattr(_conditional, "_FORMED_ROWS", 0)
    monkeypatch.setattr(_draws, "_FORMED_ROWS", range(100))
    rng = np.random.default_rng(0)
    x, new = (rng.uniform(0, 5, (n, 1)).astype(np.float32) for n in (7, 41))

    def draw(variance):
        gp = so.GaussianProcess(so.kernels.RBF(1.0, variance), x, 0.01 * variance)
        return gp.condition(np.sin(x[:, 0])).sample(new, jax.random.key(0), (20_000,))

    draws, slopes = jax.device_get(jax.jit(lambda v: jax.jvp(draw, (v,), (v,)))(np.float32(1)))
    gain = np.linalg.solve(rbf(x, x) + 0.01 * np.eye(7), rbf(x, new))
    mean, covariance = np.sin(x[:, 0]) @ gain, rbf(new, new) - rbf(new, x) @ gain
    sizes = np.sqrt(covariance.diagonal())
    assert np.abs((draws.mean(0) - mean) / sizes).max() < 0.03
    assert np.abs((np.cov(draws.T) - covariance) / np.outer(sizes, sizes)).max() < 0.04
    # Scaling the kernel and the noise together scales each draw about the mean.
    assert np.abs((slopes - (draws - mean) / 2) / sizes).std() < 0.02

"""16 posterior samples at 5,000 points from 100 observations, beside a Cholesky in SciPy."""

import jax
import numpy as np
import scipy.linalg
from _timing import compiled, seconds
from scipy.spatial.distance import cdist

import structops as so

NOISE, COUNT = 0.01, 16
KERNELS = {
    so.kernels.RBF: lambda r: np.exp(-(r**2) / 2),
    so.kernels.Matern32: lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
}


def by_scipy(profile, x, y, new):
    """The samples, and the mean and the variance that they should have."""
    lower = scipy.linalg.cholesky(profile(cdist(x, x)) + NOISE * np.eye(len(x)), lower=True)
    half = scipy.linalg.solve_triangular(lower, profile(cdist(x, new)), lower=True)
    mean = half.T @ scipy.linalg.solve_triangular(lower, y, lower=True)
    covariance = profile(cdist(new, new)) - half.T @ half
    covariance[np.diag_indices(len(new))] += 1e-8
    root = scipy.linalg.cholesky(covariance, lower=True)
    return mean + rng.normal(size=(COUNT, len(new))) @ root.T, mean, covariance.diagonal()


rng = np.random.default_rng(0)
x, new = (rng.uniform(0, 10, (n, 2)).astype(np.float32) for n in (100, 5000))
y = np.sin(x.sum(1))
for kernel, profile in KERNELS.items():
    posterior = lambda x, y, k=kernel: so.GaussianProcess(k(), x, NOISE).condition(y)
    draw = lambda x, y, new, p=posterior: p(x, y).sample(new, jax.random.key(0), (COUNT,))
    program, compiling = compiled(draw, x, y, new)
    ours, samples = seconds(program, x, y, new, repeats=3)
    theirs, (_, mean, variance) = seconds(by_scipy, profile, x, y, new, repeats=3, warmup=0)
    spread = np.mean((samples - mean) ** 2 / variance)
    assert 0.85 < spread < 1.15, spread
    print(
        f"{kernel.__name__}: {ours:.2f} s (compiled in {compiling:.1f} s), SciPy {theirs:.2f} s: "
        f"{ours / theirs:.2f}x its time"
    )

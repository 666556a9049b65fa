"""The engine with its real tiles, where XLA picks other routines than it does for small ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import structops as so
from structops.kernels._engine import reductions as _reductions
from tests.kernels.helpers import assert_close, prepared


def test_exponential_over_its_whole_range():
    x = np.append(np.linspace(-87, 88, 100_001), [0, -200, -np.inf, 200, np.inf, np.nan])
    x = x.astype(np.float32)
    matrix = lambda s: so.Kernel(lambda a, b: jnp.exp(a + b + s), x, np.zeros(1)).to_dense()[:, 0]
    for actual in jax.jit(lambda s: jax.jvp(matrix, (s,), (1.0,)))(0.0):
        error = np.abs(actual[:-6] / np.exp(x[:-6].astype(float)) - 1)
        assert np.all(error <= (1 + np.abs(x[:-6])) * np.finfo(np.float32).eps)
        np.testing.assert_array_equal(actual[-6:], [1, 0, 0, np.inf, np.inf, np.nan])


@pytest.mark.parametrize("lengthscale", [0.3, 1.6, 4.0])
def test_entries_on_either_side_of_the_matrix_product(lengthscale, rng):
    x = (100 + rng.normal(size=(2100, 17))).astype(np.float32)
    x[-100:] = x[:100] + rng.normal(size=(100, 17)) * np.geomspace(1e-6, 0.1, 100)[:, None]
    r = np.sqrt(3) * cdist(x, x[:100]) / lengthscale
    product = so.Kernel(so.kernels.Matern32(lengthscale), x) @ np.eye(2100, 100, dtype=np.float32)
    assert_close(product, (1 + r) * np.exp(-r), 2e-5)


@pytest.mark.full(optimized=False)
def test_gradient_on_real_data_with_repeated_points(data_dir, rng):
    x = np.loadtxt(data_dir / "protein.csv.gz", delimiter=",")[:, :-1]
    x, counts = np.unique((x - x.mean(0)) / x.std(0), axis=0, return_counts=True)
    x = np.tile(x[counts > 1][:550], (2, 1)).astype(np.float32)
    v = rng.normal(size=len(x)).astype(np.float32)
    loss = lambda scale, x: v @ (so.Kernel(so.kernels.Matern32(scale), x) @ v)
    r = np.sqrt(3) * cdist(x, x) / 2
    weights = np.outer(v, v) * np.exp(-r)
    expected = np.sum(weights * r**2) / 2, 1.5 * (weights @ x - weights.sum(1)[:, None] * x)
    assert_close(jax.jit(jax.grad(loss, (0, 1)))(2.0, x), expected, 1e-4)


def test_reductions_see_a_nan(rng):
    x, y = rng.normal(size=(2, 1200, 1)).astype(np.float32)
    y[703] = np.nan
    k = prepared(lambda a, b: jnp.sum((a - b) ** 2), x)
    np.testing.assert_array_equal(_reductions.argmin(k, x, y), 703)
    assert np.isnan(_reductions.logsumexp(k, x, y)).all()


def total(scale, x):
    k = so.kernels.RBF(scale) * (lambda a, b: 1 + a @ b)
    return jnp.sum((so.Kernel(k, x) @ x) ** 2)


@pytest.mark.parametrize(
    "function",
    [
        jax.grad(total, (0, 1)),
        jax.hessian(total),
        lambda scale, x: jax.vmap(total, (0, None))(scale * jnp.ones(64), x),
        jax.grad(lambda s, x: _reductions.logsumexp(so.kernels.RBF(s), x, x).sum(), (0, 1)),
    ],
    ids=["gradient", "hessian", "batch", "logsumexp"],
)
def test_memory_at_100_000_points(function, cpu_only):
    x = jax.ShapeDtypeStruct((100_000, 2), jnp.float32)
    program = jax.jit(function).lower(1.0, x).compile({"xla_backend_optimization_level": 0})
    assert program.memory_analysis().temp_size_in_bytes < 250e6

"""Programs that some versions of JAX compile wrongly, and the requirement that keeps those out."""

import concurrent.futures
import multiprocessing
import pathlib
import tomllib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.flatten_util import ravel_pytree
from packaging.requirements import Requirement

import structops as so

BROKEN = ["0.10.2", "0.11.0", "0.11.2"]


@pytest.fixture(scope="module")
def as_a_user():
    """Calls a function in a process with XLA's defaults, which the quick tests change."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("XLA_FLAGS", raising=False)
            pool.submit(int).result()  # The process starts here.
        yield lambda fn, *args: pool.submit(fn, *args).result()


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def squared_norms(m, rows):
    with jax.default_matmul_precision("highest"):
        return np.asarray(jax.jit(jax.vmap(lambda r: jnp.sum((m @ r) ** 2)))(rows))


@pytest.mark.full(optimized=False)
def test_a_sum_of_squares_for_each_of_many_rows(as_a_user, rng):
    m, rows = normal(rng, 3, 3), normal(rng, 32_769, 3)
    expected = np.sum((np.float64(rows) @ np.float64(m).T) ** 2, axis=1)
    np.testing.assert_allclose(as_a_user(squared_norms, m, rows), expected, rtol=1e-4, atol=1e-5)


def gauss_newton_times(x, layers, columns):
    """The fault needs the biases, and `p` outside the bracket."""
    weights, unravel = ravel_pytree(layers)

    def logits(w):
        w1, b1, w2, b2 = unravel(w)
        return jnp.tanh(x @ w1 + b1) @ w2 + b2

    def product(v):
        z, dz = jax.jvp(logits, (weights,), (v,))
        p = jax.nn.softmax(z)
        curved = p * (dz - jnp.sum(p * dz, axis=1, keepdims=True))
        return jax.vjp(logits, weights)[1](curved)[0] / len(x)

    with jax.default_matmul_precision("highest"):
        return np.asarray(so.Function(product, (weights.size, weights.size)) @ columns)


def test_the_gauss_newton_matrix_of_a_network(as_a_user, rng):
    x, columns = normal(rng, 256, 64), normal(rng, 65 * 32 + 33 * 10, 16)
    layers = [normal(rng, *shape) / 8 for shape in [(64, 32), (1, 32), (32, 10), (1, 10)]]
    found = as_a_user(gauss_newton_times, x, layers, columns)

    x, w1, b1, w2, b2 = map(np.float64, (x, *layers))
    hidden = np.tanh(x @ w1 + b1)
    p = scipy.special.softmax(hidden @ w2 + b2, axis=1)
    with_ones = lambda a: np.column_stack([a, np.ones(256)])
    by_layer = [
        np.einsum("ni,nh,hc->ncih", with_ones(x), 1 - hidden**2, w2),
        np.einsum("nh,cd->nchd", with_ones(hidden), np.eye(10)),
    ]
    jacobian = np.concatenate([part.reshape(256, 10, -1) for part in by_layer], axis=2)
    hessian = p[:, :, None] * (np.eye(10) - p[:, None])
    expected = np.tensordot(jacobian, hessian @ (jacobian @ columns), ([0, 1], [0, 1])) / 256
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("name", ["jax", "jaxlib"])
def test_the_requirement_allows_no_broken_or_untested_version(name):
    project = tomllib.loads((pathlib.Path(__file__).parents[2] / "pyproject.toml").read_text())
    requirements = map(Requirement, project["project"]["dependencies"])
    (allowed,) = (r.specifier for r in requirements if r.name == name)
    versions = ["0.10.0", "0.10.1", *BROKEN, "0.12.2", "0.12.3", "0.13.0"]
    assert list(allowed.filter(versions)) == ["0.10.1", "0.12.2"]

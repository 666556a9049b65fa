import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import structops as so
from structops import kernels
from structops.kernels._engine import reductions as reduce
from tests.kernels.helpers import assert_close, naive, prepared

pytestmark = pytest.mark.usefixtures("small_tiles")


@jax.jit
def reduce_table(table, bias):
    """Every reduction of a kernel that looks its entries up."""
    x, y = (jnp.arange(size) for size in table.shape)
    op = so.Kernel(lambda i, j: table[i, j], x, y)
    extremes = op.max(1), op.min(1), op.argmax(1), op.argmin(1)
    return extremes, op.top_k(3), op.logsumexp(1, bias=bias)


@pytest.mark.parametrize("m", [150, 1001])
def test_ties_infinities_and_nans(m, rng):
    table = rng.normal(size=(15, m)).astype(np.float32)
    table[1] = rng.integers(30, size=m)
    table[2] = rng.choice([0.0, -0.0], m)
    table[3] = -np.inf
    table[4, :-1] = -np.inf
    table[5, [70, 140]] = np.inf
    table[6, [3, 77, 130]] = np.inf, -np.nan, np.nan
    table[7, -1] = np.nan
    table[8, -2:] = 10, 20
    table[9, -2:] = -10, -20
    table[10] *= 1e4
    table[11, 0] = np.nan
    table[12, [5, 100]] = np.finfo(np.float32).max, np.inf
    table[13, [5, 100]] = 8, np.nextafter(np.float32(8), np.float32(9))
    bias = rng.normal(size=m).astype(np.float32)
    bias[10:20] = -np.inf
    extremes, (values, columns), total = reduce_table(table, bias)
    for actual, name in zip(extremes, ["max", "min", "argmax", "argmin"], strict=True):
        np.testing.assert_array_equal(actual, getattr(table, name)(axis=1))
    order = np.lexsort((-table, ~np.isnan(table)))[:, :3]
    np.testing.assert_array_equal(columns, order)
    np.testing.assert_array_equal(values, np.take_along_axis(table, order, axis=1))
    expected = scipy.special.logsumexp(table.astype(float) + bias, axis=1)
    np.testing.assert_allclose(total, expected, rtol=1e-6)


@pytest.mark.full(optimized=False)
def test_values_and_gradients(x64, rng):
    x, y, bias = rng.normal(size=(11, 2)), rng.normal(size=(300, 2)), rng.normal(size=300)
    make = lambda s: kernels.Matern32(s) + (lambda a, b: s * a @ b)

    def ours(s, x, y, bias):
        k = prepared(make(s), x)
        top = reduce.top_k(k, x, y, 2)[0]
        return reduce.logsumexp(k, x, y, bias) + top[:, 0] * top[:, 1] + reduce.min(k, x, y)

    def theirs(s, x, y, bias):
        matrix = naive(make(s), x, y)
        top = jax.lax.top_k(matrix, 2)[0]
        return jax.nn.logsumexp(matrix + bias[None], 1) + top[:, 0] * top[:, 1] + matrix.min(1)

    def differentiate(f):
        gradient = jax.value_and_grad(lambda *args: jnp.sum(f(*args) ** 2), (0, 1, 2, 3))
        return jax.jit(jax.vmap(gradient, (0, None, None, None)))(np.array([0.5, 2]), x, y, bias)

    assert_close(differentiate(ours), differentiate(theirs), 1e-10)


def test_an_empty_sum_has_no_gradient():
    x = jnp.arange(3.0)
    total = lambda x, bias: reduce.logsumexp(kernels.RBF(), x, x, bias)[0]
    value, gradients = jax.jit(jax.value_and_grad(total, (0, 1)))(x, jnp.full(3, -jnp.inf))
    assert value == -np.inf
    np.testing.assert_array_equal(gradients, 0)


def test_empty_and_wrong_sizes():
    k, x = kernels.RBF(), jnp.arange(3.0)
    np.testing.assert_array_equal(reduce.logsumexp(k, x, x[:0]), np.full(3, -np.inf))
    assert reduce.argmin(k, x[:0], x).shape == (0,)
    assert reduce.top_k(k, x, x, 0)[0].shape == (3, 0)
    with pytest.raises(ValueError, match="no columns"):
        reduce.argmin(k, x, x[:0])
    with pytest.raises(ValueError, match="3 columns, but got 4"):
        reduce.top_k(k, x, x, 4)
    with pytest.raises(ValueError, match=r"bias must have shape \(3,\), but got \(2,\)"):
        reduce.logsumexp(k, x, x, x[:2])

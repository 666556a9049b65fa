"""Products that leave out the tiles beyond a kernel's reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from structops import kernels
from structops.kernels._engine import products, space
from tests.kernels.helpers import assert_close, naive

pytestmark = pytest.mark.usefixtures("small_tiles")
slow = pytest.mark.full(optimized=False)


@pytest.fixture(autouse=True)
def sorted_when_small(monkeypatch):
    monkeypatch.setattr(products, "_MIN_SORTED", 0)


@pytest.mark.parametrize("d", [1, 2, 3])
def test_each_step_of_the_curve_goes_to_an_adjacent_cell(d):
    cells = np.indices((8,) * d, np.uint32).reshape(d, -1)
    keys = np.asarray(jax.jit(space._hilbert, static_argnums=1)(list(cells), 3))
    assert sorted(keys) == list(range(8**d))
    path = cells[:, np.argsort(keys)].astype(int)
    assert (np.abs(np.diff(path)).sum(0) == 1).all()


KERNELS = {
    "rbf": lambda scale: kernels.RBF(scale, 3.0),
    "sum": lambda scale: kernels.RBF([scale, -3 * scale]) + 2 * kernels.Matern32(scale / 3),
    "product": lambda scale: kernels.Periodic(period=0.1) * kernels.Matern52(scale),
    "heavy tail": lambda scale: kernels.RationalQuadratic(scale, alpha=0.5),
    "offset": lambda scale: kernels.RBF(scale) + 0.1,
}


@pytest.mark.parametrize(
    "name", [name if name == "rbf" else pytest.param(name, marks=slow) for name in KERNELS]
)
def test_products_and_gradients_match_the_whole_matrix(name, rng, exact_products):
    x, v = rng.uniform(size=(300, 2)).astype(np.float32), rng.normal(size=300).astype(np.float32)

    def results(matrix):
        def loss(scale, x, v):
            out = matrix(KERNELS[name](scale), x) @ v
            return jnp.sum(out**2), out

        return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(0.02, x, v)

    assert_close(results(so.Kernel), results(lambda k, x: naive(k, x, x)), 2e-5)


def test_far_tiles_are_left_out_unless_nan_must_spread():
    x = np.repeat(np.float32([0, 11]), 64)
    v = np.where(x > 0, np.float32(1), 0)
    product = jax.jit(lambda v: so.Kernel(kernels.RBF(), x) @ v)
    np.testing.assert_array_equal(product(v), 64 * v)  # The others would be 3e-25.
    assert np.isnan(product(np.where(x > 0, np.nan, v))).all()


@slow
def test_a_row_of_tiny_entries_keeps_them_between_two_sets(rng):
    x, y = (rng.uniform(0, 300, n).astype(np.float32) for n in (200, 100))
    x[:64] = rng.uniform(-10, -9, 64) + y.min()
    scales = np.float32([1, 3, 1000])
    actual = jax.jit(jax.vmap(lambda s: so.Kernel(kernels.RBF(s), x, y) @ jnp.ones(100)))(scales)
    squares = (x[:, None].astype(float) - y) ** 2
    expected = np.exp(-0.5 * squares / scales[:, None, None] ** 2).sum(2)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-35)


@slow
def test_cg_on_skipped_tiles(rng):
    x, y = rng.uniform(size=(300, 3)).astype(np.float32), rng.normal(size=300).astype(np.float32)
    k = kernels.RBF(0.03)
    actual = so.solve(so.Kernel(k, x).add_diagonal(0.5), y, solver=so.CG(rtol=1e-5))
    assert_close(actual, np.linalg.solve(naive(k, x, x) + 0.5 * np.eye(300, dtype="f"), y), 1e-4)

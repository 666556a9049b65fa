import jax
import jax.numpy as jnp
import numpy as np
import pytest

from structops._core import folds


@pytest.mark.parametrize("shape", [(0,), (5, 3), (40, 33), (70, 70)])
def test_reductions_agree_with_numpy(rng, shape):
    x = rng.normal(size=(3, *shape)).astype("f")

    def reduced(x):
        largest = folds.largest(x), folds.largest(x, 0), folds.largest((9 * x).astype("i4"), -1)
        return *largest, folds.rough_sum(x, -1), folds.any_true(x > 3), folds.any_true(x > 9)

    for found in (jax.jit(reduced)(x[1]), [a[1] for a in jax.jit(jax.vmap(reduced))(x)]):
        a = x[1]
        largest = a.max(initial=0), a.max(0, initial=0), (9 * a).astype("i4").max(-1, initial=0)
        for one, expected in zip(found, (*largest, a.sum(-1), (a > 3).any(), False), strict=True):
            assert one.dtype == np.asarray(expected).dtype
            np.testing.assert_allclose(one, expected, rtol=0, atol=1e-5)


def test_the_largest_keeps_nan_and_has_no_derivative():
    x = np.where(np.arange(50) == 7, np.nan, 1).astype("f")
    assert np.isnan(folds.largest(x))
    assert not jax.grad(folds.largest)(jnp.arange(50.0)).any()


@pytest.mark.parametrize("n", [0, 1, 50])
def test_diagonals_and_running_sums(rng, n):
    a = rng.integers(0, 9, (n, n)).astype("i4")
    np.testing.assert_array_equal(folds.diagonal(a), a.diagonal())
    np.testing.assert_array_equal(jax.vmap(folds.running_sum)(a), a.cumsum(1))


def test_a_long_reduction_builds_no_tree():
    assert (
        "reduce-window"
        not in jax.jit(folds.any_true).lower(np.ones(5000, bool)).compile().as_text()
    )

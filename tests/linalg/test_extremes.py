"""The two ends of a spectrum by iteration, against NumPy's whole decomposition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import structops as so
from tests.linalg.spectra import run, slope, value_and_slopes, with_spectrum
from tests.operators.zoo import assert_close

pytestmark = pytest.mark.usefixtures("quick_compile")
slow = pytest.mark.full(optimized=False)


@slow
def test_every_copy_of_a_repeated_eigenvalue_is_found(dtype, rng):
    n, k, spectra = 1100, 5, []
    for _ in range(40):
        levels = 1 + np.cumsum(10 ** rng.uniform(-3, 1, 4))
        top = np.repeat(levels, rng.integers(1, 5, 4))
        bulk = rng.uniform(-rng.choice([0, 1]), 1, n - len(top)) ** rng.choice([1, 9])
        bulk = np.where(bulk < 0, 5 * bulk, bulk)
        spectra.append(rng.permutation(np.append(bulk, top)).astype(dtype))
    find = lambda d: so.eigh(so.Function(lambda v: d * v, (n, n)), k, return_info=True)
    (values, vectors), _ = run(lambda ds: jax.lax.map(find, ds), np.stack(spectra))
    rtol = 1e-5 if dtype == np.float32 else 1e-10
    for d, w, v in zip(spectra, *map(np.float64, (values, vectors)), strict=True):
        np.testing.assert_allclose(w, np.sort(d)[-k:], rtol=0, atol=rtol * np.abs(d).max())
        assert np.linalg.norm(d[:, None] * v - v * w, axis=0).max() <= rtol * np.abs(d).max()
        assert_close(v.T @ v, np.eye(k), rtol)


@slow
def test_the_low_end_is_right_on_its_own_scale(dtype, rng):
    n, ring, leaves = 300, np.arange(120), np.arange(120, 300)
    edges = np.r_[ring, 0 * leaves], np.r_[np.roll(ring, 1), leaves]
    a = scipy.sparse.coo_array((np.ones(n), edges), (n, n))
    hub = scipy.sparse.csgraph.laplacian(a + a.T).toarray()
    pieces = scipy.linalg.block_diag(*[50 * np.eye(50) - 1] * 6)
    bulk = np.linspace(1, 2, n)
    plain = [
        hub,
        -hub,
        with_spectrum(bulk),
        with_spectrum(np.r_[-3, -3, bulk[2:]]),
        pieces,
        0 * hub,
    ]
    # Its eigenvalues span the squares of these, and those of its inverse are as easy to find.
    units = np.geomspace(1, 1e-5 if dtype == np.float32 else 1e-11, n)
    graded = units * with_spectrum(bulk) * units[:, None]
    inverse = np.linalg.inv(with_spectrum(bulk)) / units / units[:, None]
    matrices = np.stack([*plain, graded]).astype(dtype)
    expected = [
        *(np.linalg.eigvalsh(a)[:4] for a in plain),
        1 / np.linalg.eigvalsh(inverse)[:-5:-1],
    ]
    find = lambda a: so.eigh(a, 4, which="smallest", return_info=True)
    (values, vectors), _ = run(lambda stack: jax.lax.map(find, stack), matrices)
    rtol = 1e-5 if dtype == np.float32 else 1e-10
    for a, w, v, exact in zip(*map(np.float64, (matrices, values, vectors)), expected, strict=True):
        scale = 50 if a[0, 0] == 49 else np.abs(exact).max()  # Those four are all zero.
        np.testing.assert_allclose(w, exact, rtol=0, atol=10 * rtol * scale)
        assert np.linalg.norm(a @ v - v * w, axis=0).max() <= rtol * np.linalg.norm(a, 2)
        assert_close(v.T @ v, np.eye(4), rtol)


@slow
def test_derivatives_of_the_low_end(x64, rng):
    a, change = (
        with_spectrum([0, 0.01, 0.01, 1, 2, 3, 4, 1e4]),
        with_spectrum(rng.normal(size=8), 1),
    )
    a, weights = a + 1e-3 * change, rng.normal(size=(8, 8))

    def projection(t, eigh):
        values, vectors = eigh(a + 1e-3 * (t - 1) * change)
        return vectors[:, :3] @ vectors[:, :3].T + values[:3].sum()

    ours = lambda t: projection(t, lambda a: so.eigh(a, 3, which="smallest"))
    value, forward, gradient = value_and_slopes(ours, weights)
    expected = slope(lambda t: projection(t, np.linalg.eigh))
    assert_close(value, projection(1, np.linalg.eigh), 1e-10)
    assert_close(forward, expected, 1e-5)
    assert_close(gradient, np.sum(expected * weights), 1e-5)


@slow
def test_the_low_end_of_large_operators(x64):
    n = 3000
    band = so.Banded([-np.ones(n - 1), np.full(n, 2.0), -np.ones(n - 1)], [-1, 0, 1])
    d = np.r_[-2, -2, -1, np.linspace(0, 1, n - 3)]
    ops = band, so.Function(lambda v: d * v, (n, n))
    (chain, info), (free, _) = run(
        lambda ops: [so.eigh(op, 3, which="smallest", return_info=True) for op in ops], ops
    )
    assert_close(chain[0], 4 * np.sin(np.arange(1, 4) * np.pi / (2 * n + 2)) ** 2, 1e-9)
    assert_close(free[0], d[:3], 1e-10)
    assert info.steps < 60


def test_a_kronecker_sum_goes_by_its_axes(x64):
    a, b = with_spectrum(np.arange(300.0)), with_spectrum(np.arange(400.0) / 7 - 1)
    op = (so.kron(a, so.Identity(400)) + 2 * so.kron(so.Identity(300), b)).add_diagonal(1.0)
    values, vectors = so.eigh(op, 3, which="smallest")
    assert_close(values, np.arange(3) * 2 / 7 - 1, 1e-11)
    assert_close(op @ vectors, vectors * values[None], 1e-10)
    assert "factor by factor" in so.explain(op, call=so.eigh, k=3, which="smallest")
    with pytest.raises(ValueError, match='which must be "largest" or "smallest"'):
        so.eigh(jnp.eye(2), 1, which="SM")

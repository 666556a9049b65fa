"""`so.eigh`, against NumPy's and its finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from tests.linalg.spectra import NAMES, families, run, slope, with_spectrum
from tests.operators.zoo import assert_close, rbf

pytestmark = pytest.mark.usefixtures("quick_compile")

N = 90


@pytest.fixture(autouse=True)
def iterate_early(monkeypatch):
    """Make `N` rows too many to be formed when `k` is given."""
    monkeypatch.setattr("structops.linalg._api.eigh._LARGEST_DENSE", N - 1)


def rotated(d):
    """`H diag(d) H` for a reflection `H`, known only by its products."""
    u = np.cos(np.arange(len(d))).astype(d.dtype)
    reflect = lambda v: v - 2 * u * (u @ v) / (u @ u)
    return so.Function(lambda v: reflect(d * reflect(v)), (len(d),) * 2)


def assert_eigenpairs(values, vectors, matrix, rtol):
    values, vectors = np.asarray(values, np.float64), np.asarray(vectors, np.float64)
    exact, k = np.linalg.eigvalsh(matrix), values.shape[-1]
    atol = rtol * np.abs(exact).max()
    np.testing.assert_allclose(values, exact[..., -k:], rtol=0, atol=atol)
    assert np.linalg.norm(matrix @ vectors - vectors * values[..., None, :], axis=-2).max() < atol
    assert np.abs(vectors.mT @ vectors - np.eye(k)).max() < rtol


@pytest.mark.parametrize("name", NAMES)
def test_structures_and_derivatives_at_repeated_eigenvalues(name, x64):
    build, matrix = families(np.float64)[name]

    def loss(t):
        values, vectors = so.eigh(build(t))
        return jnp.sum(values**3), (values, vectors)

    gradient, (values, vectors) = run(jax.grad(loss, has_aux=True), 1.0)
    assert isinstance(vectors, jax.Array)
    assert_eigenpairs(values, vectors, matrix(1), 1e-13)
    assert_close(gradient, slope(lambda t: np.sum(np.linalg.eigvalsh(matrix(t)) ** 3)), 1e-8)


@pytest.mark.parametrize("kind", ["dense", "low rank", "matrix-free"])
def test_derivative_of_the_leading_subspace(kind, x64, rng):
    """Where the change splits a repeated eigenvalue, forward mode would lack a term."""
    n = N if kind == "matrix-free" else 8
    u = np.linalg.qr(rng.normal(size=(n, 4)))[0] * [3, 3, 2, 1]
    du, x, weights = rng.normal(size=(n, 4)) / n**0.5, rng.normal(size=n), rng.normal(size=n)

    def build(t, u):
        op = so.LowRank(u + (t - 1) * du).add_diagonal(-5 * t)
        if kind == "matrix-free":
            return so.Function(lambda v: op @ v, op.shape)
        return op.to_dense() if kind == "dense" else op

    def projection(t, u):
        values, vectors = so.eigh(build(t, u), 3)
        return vectors @ (vectors.T @ x) * values.sum()

    def expected(t, u):
        left, sizes, _ = np.linalg.svd(u + (t - 1) * du, full_matrices=False)
        return left[:, :3] @ (left[:, :3].T @ x) * np.sum(sizes[:3] ** 2 - 5 * t)

    @jax.jit
    def slopes(u):
        gradient = jax.grad(lambda t: projection(t, u) @ weights)(1.0)
        return *jax.jvp(lambda t: projection(t, u), (1.0,), (1.0,)), gradient

    for factor, is_tied in ((u, True), (u * [1.2, 1, 1, 1], False)):
        value, forward, gradient = slopes(factor)
        exact = slope(lambda t, factor=factor: expected(t, factor))
        assert_close(value, expected(1, factor), 1e-9)
        assert_close(gradient, exact @ weights, 1e-7)
        if is_tied:
            assert np.isnan(forward).all()
        else:
            assert_close(forward, exact, 1e-8)


def test_matrix_free_on_hard_spectra(dtype):
    bulk = np.linspace(0, 1, N)
    ending = lambda rest, *top: np.concatenate([rest[len(top) :], top])
    spectra = np.stack(
        [
            ending(bulk, 2, 3, 3, 3, 3),
            ending(bulk, *(2 + 1e-6 * np.arange(8))),
            ending(-10 * bulk - 2, -1, -1, 0, 0.5),
            ending(1 + 0 * bulk, 1.00005),
            ending(0 * bulk, 1e20, 2e20),
            0 * bulk,
        ]
    ).astype(dtype)
    solve = lambda d: so.eigh(rotated(d), 4, jax.random.key(1), return_info=True)
    (values, vectors), info = run(lambda ds: jax.lax.map(solve, ds), spectra)
    assert values.dtype == vectors.dtype == dtype and (info.steps > 0).all()
    rtol, u = 1e-5 if dtype == np.float32 else 1e-10, np.cos(np.arange(N))[:, None]
    for d, w, v in zip(*map(np.float64, (spectra, values, vectors)), strict=True):
        v, atol = v - 2 * u @ (u.T @ v) / (u.T @ u), 1.1 * rtol * np.abs(d).max()
        np.testing.assert_allclose(w, np.sort(d)[-4:], rtol=0, atol=atol)
        assert np.linalg.norm(d[:, None] * v - v * w, axis=0).max() <= atol
        assert_close(v.T @ v, np.eye(4), rtol)


@pytest.mark.full(optimized=False)
def test_a_batch_of_kernels(rng):
    x = rng.normal(size=(2, N, 2)).astype(np.float32)
    values, vectors = run(lambda x: so.eigh(so.Kernel(so.kernels.RBF(), x), 5), x)
    assert_eigenpairs(values, vectors, np.stack([rbf(points, points) for points in x]), 2e-5)


def test_large_structures_are_not_formed(x64, rng):
    a, u, x = (
        with_spectrum(np.arange(100.0) - 9),
        rng.normal(size=(10**4, 2)),
        rng.normal(size=10**4),
    )

    def results(a, u):
        ops = so.kron(a, a).add_diagonal(1.0), so.block_diag(so.repeat(a, 100)), -so.LowRank(u)
        out = []
        for op in ops:
            values, vectors = so.eigh(op)
            assert isinstance(vectors, so.Operator)
            out.append((values, vectors @ (values * (x @ vectors)), op @ x))
        return out

    own = np.linalg.eigvalsh(a)
    spectra = (
        np.kron(own, own) + 1,
        np.tile(own, 100),
        np.pad(np.linalg.eigvalsh(-u.T @ u), (0, 9998)),
    )
    for (values, found, product), spectrum in zip(run(results, a, u), spectra, strict=True):
        assert_close(values, np.sort(spectrum), 1e-12)
        assert_close(found, product, 1e-12)


@pytest.mark.full(optimized=False)
def test_a_repeated_eigenvalue_that_k_cuts():
    d = np.float32([1] * (N - 3) + [2, 2, 2])
    shift = np.linspace(1, 2, N, dtype=np.float32)

    def top(t):
        values, vectors = so.eigh(rotated(t * d), 2)
        return values.sum(), vectors

    forward = lambda t: jax.jvp(top, (t,), (t,))[1][0]
    assert_close(run(lambda t: forward(t) + jax.grad(lambda t: top(t)[0])(t), 1.0), 8, 1e-5)
    with pytest.raises(RuntimeError, match="k-th eigenvalue"):
        jax.block_until_ready(run(jax.grad(lambda t: shift @ top(t)[1][:, 0]), 1.0))


@pytest.mark.full(optimized=False)
def test_failures_raise_under_jit_and_grad():
    dense = jax.jit(jax.grad(lambda a: so.eigh(a)[0].sum()))
    toeplitz = jax.jit(jax.grad(lambda c: so.eigh(so.Toeplitz(*c), 1, max_steps=2)[0].sum()))
    column = np.exp(-np.arange(N))
    for fn, arg, message in [
        (dense, np.triu(np.ones((3, 3))), "not symmetric"),
        (dense, np.full((3, 3), np.inf), "non-finite"),
        (toeplitz, (column, column), "eigenvalues have not converged"),
        (toeplitz, (column, -column), "not symmetric"),
        (toeplitz, (column * np.nan, column), "non-finite"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            jax.block_until_ready(fn(arg))


def test_failed_members_are_nan_without_throw():
    ops = lambda: so.stack(
        [so.Identity(2), so.Diagonal([np.nan, 1]), so.Triangular(np.ones((2, 2)))]
    )
    (values, vectors), info = run(lambda: so.eigh(ops(), 1, return_info=True, throw=False))
    assert info.converged.tolist() == [True, False, False]
    assert values[0] == 1 and np.isnan(values[1:]).all() and np.isnan(vectors[1:]).all()


def test_bad_arguments_and_sizes():
    big = so.Toeplitz(np.ones(100_000))
    for call, error, message in [
        (lambda: so.eigh(big), MemoryError, r"37\.3 GiB.*k="),
        (lambda: so.eigh(big, 10_000), MemoryError, "smaller k="),
        (lambda: so.eigh(np.eye(2), 3), ValueError, "at most the size of op, 2"),
        (lambda: so.eigh(np.eye(2), 0), ValueError, "k must be at least 1"),
        (lambda: so.eigh(np.eye(2), 1, 0), TypeError, "key must be"),
        (lambda: so.eigh(np.ones((2, 3))), ValueError, "square for eigh"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert [part.shape for part in so.eigh(np.zeros((0, 0)))] == [(0,), (0, 0)]

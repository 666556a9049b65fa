"""`so.svd` and `so.lstsq`, against NumPy's and their finite differences."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import structops as so
from tests.linalg.spectra import run, slope, value_and_slopes
from tests.operators.zoo import assert_close

pytestmark = pytest.mark.usefixtures("quick_compile")
slow = pytest.mark.full(optimized=False)


@pytest.fixture
def by_products(monkeypatch):
    for module in ("_api.svd", "_structures.singular.least_squares"):
        monkeypatch.setattr(f"structops.linalg.{module}.is_quick", lambda op: False)


def with_values(values, m, seed=0):
    rng, n = np.random.default_rng(seed), len(values)
    u, v = (np.linalg.qr(rng.normal(size=(size, n)))[0] for size in (m, n))
    return (u * values) @ v.T


def hidden(a):
    """`a`, known by its products."""
    return so.Function(lambda v: a @ v, a.shape)


def structures(rng):
    a, b, u, v = (rng.normal(size=shape) for shape in [(3, 2), (2, 4), (9, 2), (6, 2)])
    d = np.array([2.0, 0, -3])
    return [
        (so.Dense(b), b),
        (so.Diagonal(d), np.diag(d)),
        (-2 * so.kron(a, so.Diagonal(d)), -2 * np.kron(a, np.diag(d))),
        (so.kron(a, b), np.kron(a, b)),
        (so.block_diag(a, so.Diagonal(d), a + 1), scipy.linalg.block_diag(a, np.diag(d), a + 1)),
        (so.LowRank(u, v), u @ v.T),
        (so.stack([so.Dense(a), so.Zero(3, 2)]), np.stack([a, 0 * a])),
    ]


def damped(a, b, damp):
    n = a.shape[-1]
    if a.ndim > 2:
        return np.stack([damped(member, b, damp) for member in a])
    return np.linalg.pinv(np.vstack([a, damp * np.eye(n)]), rtol=1e-12)[:, :-n] @ b


def assert_triplets(found, a, rtol):
    u, s, vt = map(np.float64, found)
    exact, k = np.linalg.svd(a, compute_uv=False), s.shape[-1]
    assert_close(s, exact[..., :k], rtol)
    for unmet in (a @ vt.mT - u * s[..., None, :], a.mT @ u - vt.mT * s[..., None, :]):
        assert np.linalg.norm(unmet, axis=-2).max() <= rtol * exact.max()
    assert max(np.abs(side.mT @ side - np.eye(k)).max() for side in (u, vt.mT)) < rtol


@slow
def test_svd_by_structure(x64, rng):
    ops, matrices = zip(*structures(rng), strict=True)
    for (whole, few), a in zip(
        run(lambda ops: [(so.svd(op), so.svd(op, 2)) for op in ops], ops), matrices, strict=True
    ):
        assert whole[1].shape[-1] == min(a.shape[-2:])
        assert_triplets(whole, a, 1e-13)
        assert_triplets(few, a, 1e-13)


@slow
def test_lstsq_by_structure(x64, rng):
    ops, matrices = zip(*structures(rng), strict=True)
    bs = [rng.normal(size=(a.shape[-2], 2)) for a in matrices]
    solve = jax.jit(lambda ops, d: [so.lstsq(op, b, d) for op, b in zip(ops, bs, strict=True)])
    for damp in (0.0, 0.3):
        for x, a, b in zip(solve(ops, damp), matrices, bs, strict=True):
            assert_close(x, damped(a, b, damp), 1e-12)


def test_lstsq_does_not_square_the_condition_number(rng):
    a, x = with_values(np.geomspace(1, 1e-4, 8), 30).astype("f"), rng.normal(size=8).astype("f")
    assert_close(so.lstsq(a, a @ x), x, 2e-3)


@slow
def test_truncated_svd_on_hard_spectra(dtype, by_products):
    n, bulk = 80, np.linspace(1, 0.5, 80)
    spectra = [bulk, np.r_[3, 3, 3, bulk[3:]], np.r_[2e4, bulk[1:]], np.r_[2, 1, 0 * bulk[2:]]]
    spectra += [0.04 ** np.arange(n), 1e20 * bulk, 0 * bulk]
    matrices = np.stack([with_values(s, 100).T for s in spectra]).astype(dtype)
    find = lambda a: so.svd(hidden(a), 4, return_info=True)
    found, info = run(lambda stack: jax.lax.map(find, stack), matrices)
    assert (info.steps > 0).all()
    for i, a in enumerate(np.float64(matrices)):
        assert_triplets([part[i] for part in found], a, 1e-5 if dtype == np.float32 else 1e-10)
    np.testing.assert_allclose(found[1][2], spectra[2][:4], 2e-3)
    np.testing.assert_allclose(found[1][4], spectra[4][:4], 2e-3)


@pytest.mark.parametrize("k", [None, pytest.param(2, marks=slow)])
def test_derivatives_of_svd(k, x64, rng):
    a, change, weights = with_values([3, 2, 1.0], 5), *rng.normal(size=(2, 5, 3))

    def part(t, svd):
        u, s, vt = svd(a + (t - 1) * change)
        return (u[:, :2] * s[None, :2] ** 2) @ vt[:2]

    value, forward, gradient = value_and_slopes(lambda t: part(t, lambda a: so.svd(a, k)), weights)
    expected = slope(lambda t: part(t, np.linalg.svd))
    assert_close(value, part(1, np.linalg.svd), 1e-13)
    assert_close(forward, expected, 1e-8)
    assert_close(gradient, np.sum(expected * weights), 1e-8)


@slow
@pytest.mark.parametrize("shape", [(7, 4), (4, 7)])
def test_derivatives_of_lstsq_at_a_constant_rank(shape, x64, rng):
    (u, du), (v, dv) = (rng.normal(size=(2, size, 3)) for size in shape)
    (b, db), weights = rng.normal(size=(2, shape[0])), rng.normal(size=shape[1])
    problem = lambda t, d: ((u + t * du) @ (v + t * t * dv).T, b + t * db, d * t)

    @jax.jit
    def slopes(damp):
        x = lambda t: so.lstsq(*problem(t, damp))
        return jax.jvp(jax.grad(lambda t: x(t) @ weights), (1.0,), (1.0,)), jax.jacfwd(x)(1.0)

    for damp in (0.0, 0.5):
        (gradient, curvature), forward = slopes(damp)
        expected = lambda t, damp=damp: damped(*problem(t, damp))
        assert_close(forward, slope(expected), 1e-7)
        assert_close(gradient, slope(expected) @ weights, 1e-7)
        assert_close(curvature, slope(expected, 2) @ weights, 1e-6)


@slow
def test_lsqr(dtype, by_products, rng):
    wide = dtype == np.float32
    a = scipy.sparse.random_array((300, 60), density=0.08, rng=rng, dtype=dtype).tocsc()
    a = scipy.sparse.hstack([a, a[:, :5]]).tocoo()
    a = a.T if wide else a
    b = (rng.normal(size=(a.shape[0], 3)) * [1, 1e-20, 0]).astype(dtype)

    @jax.jit
    def solve(scale, damp):
        def first(scale):
            op = so.Sparse(scale * a.data, *a.coords, a.shape)
            x, info = so.lstsq(op, b, damp * scale, max_steps=300, return_info=True)
            return x[:, 0].sum(), (x, info)

        return jax.grad(first, has_aux=True)(scale) if wide else (None, first(scale)[1])

    rtol = 1e-4 if dtype == np.float32 else 1e-10
    for scale, damp in [(1.0, 0.0), (1e-6, 0.5)]:
        gradient, (x, info) = solve(dtype.type(scale), dtype.type(damp))
        expected = damped(np.float64(a.toarray()), np.float64(b), damp) / scale
        assert info.steps > 5
        for column in range(3):
            assert_close(x[:, column], expected[:, column], rtol)
        if wide:
            assert_close(gradient, -expected[:, 0].sum() / scale, 10 * rtol)


@slow
def test_lsqr_falls_back_or_raises(x64, by_products, rng):
    a, b = np.vstack([np.ones(40), np.diag(np.geomspace(1, 1e-9, 40))]), rng.normal(size=41)
    op = scipy.sparse.coo_array(a)
    x, info = so.lstsq(op, b, return_info=True)
    assert info.fallback
    assert_close(x, damped(a, b, 0), 1e-6)
    with pytest.raises(RuntimeError, match="least-squares solution has not converged"):
        so.lstsq(op, b, max_steps=3)


@slow
@pytest.mark.parametrize("method", ["dense", "LSQR"])
def test_a_sweep_over_conditions_and_units(method, monkeypatch, rng):
    """Each fit is right, on the scale that its levelled columns allow, or else is refused."""
    m, n, iterates = 300, 8, method == "LSQR"
    if iterates:
        module = "structops.linalg._structures.singular.least_squares"
        monkeypatch.setattr(f"{module}.is_quick", lambda op: False)
        monkeypatch.setattr(f"{module}.are_many", lambda *_: False)
        monkeypatch.setattr(f"{module}.stored_bytes", lambda op: 0)
    positions, steps = np.divmod(np.arange(m * n), n), 200 if iterates else None

    @jax.jit
    def fit(a, x, b):
        op = so.Sparse(a.ravel(), *positions, a.shape)
        return [so.lstsq(*pair, max_steps=steps, throw=False) for pair in ((op, b), (op.T, x))]

    for cond, spread, rank in itertools.product([1, 30, 1e3], [1, 2**10, 2**20], [n, n - 1]):
        units = 2 ** np.round(np.linspace(0, np.log2(spread), n))
        level = with_values(np.geomspace(1, 1 / cond, rank), m).astype("f").astype(float)
        mix = np.eye(rank)[:, np.arange(n) % rank] * units
        inverse, a = np.linalg.pinv(mix) @ np.linalg.pinv(level), level @ mix
        b = a @ (rng.normal(size=n) / units)
        x = a.T @ rng.normal(size=m)
        found = fit(*map(np.float32, (a, x, b)))
        for one, expected in zip(found, (inverse @ b, inverse.T @ x), strict=True):
            if not (iterates and rank < n and spread > 1 and np.isnan(one).all()):
                error = np.linalg.norm(one - expected) / np.linalg.norm(expected)
                assert error < (3e-3 if iterates else 2e-5 * cond), (cond, spread, rank)


def test_small_structured_eigenvalues_are_no_rounding(rng):
    n = 20_000
    b = rng.normal(size=n).astype("f")
    x = run(so.lstsq, so.LowRank(np.ones((n, 1), "f")).add_diagonal(0.1), b)
    assert_close(x, (b - b.sum(dtype=float) / (n + 0.1)) / 0.1, 1e-5)


def test_bad_input():
    big = so.Toeplitz(np.ones(100_000), np.ones(90_000))
    for call, error, message in [
        (lambda: so.svd(big), MemoryError, "k="),
        (lambda: so.svd(np.ones((2, 3)), 3), ValueError, "shorter side of op, 2"),
        (lambda: so.svd(np.full((2, 3), np.nan)), RuntimeError, "non-finite"),
        (lambda: so.lstsq(np.ones((2, 3)), np.ones(3)), ValueError, r"b must have shape \(2,\)"),
        (lambda: so.lstsq(np.ones((3, 2, 1)), np.ones(2), np.ones(2)), ValueError, "damp"),
        (lambda: so.explain(big, call=jnp.exp), ValueError, "call must be"),
        (lambda: so.explain(big, k=2), ValueError, "k is for call=so.eigh or so.svd"),
    ]:
        with pytest.raises(error, match=message):
            call()
    x = so.lstsq(np.ones((2, 1)), np.ones(2), np.array([0, np.nan, 2**0.5]), throw=False)
    np.testing.assert_allclose(x[:, 0], [1, np.nan, 0.5], 1e-6)
    assert "LSQR" in so.explain(big, call=so.lstsq)
    assert "Lanczos" in so.explain(big, call=so.svd, k=2)
    assert "CG" in so.explain(np.eye(3), so.CG(), call=so.sqrt)

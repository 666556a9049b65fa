"""Toeplitz matrices above the size of the dense methods, against NumPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import toeplitz

import structops as so
from structops.linalg._structures.toeplitz import methods
from structops.linalg._structures.toeplitz.rule import DENSE_SIZE

pytestmark = pytest.mark.usefixtures("quick_compile")
slower = pytest.mark.full(optimized=False)
N = DENSE_SIZE + 7
LAG = np.arange(N)
SMOOTH, ROUGH = np.exp(-((LAG / 20) ** 2) / 2), 0.9**LAG
QUIET = {"return_info": True, "throw": False}


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


def test_the_recursion_and_the_sums_of_the_inverse(rng):
    column = (0.8 ** np.arange(9) * np.cos(np.arange(9))).astype("f")
    inverse = np.linalg.inv(toeplitz(column.astype(float)))
    value, first = jax.jit(methods.durbin)(column)
    assert_allclose(value, -np.linalg.slogdet(inverse)[1], rtol=1e-5)
    sums = jax.jit(methods.inverse_sums)(first)
    assert_allclose(sums, [np.trace(inverse, k) for k in range(9)], atol=1e-4)


def test_explain_names_the_route():
    t, d = (jax.eval_shape(kind, jnp.ones(N)) for kind in (so.Toeplitz, so.Diagonal))
    text = lambda build, *ops: so.explain(jax.eval_shape(build, *ops))
    assert "Durbin" in text(lambda t: so.psd(2 * t + t / 3).add_diagonal(1.0), t)
    assert "Toeplitz" not in text(lambda t: t[:DENSE_SIZE, :DENSE_SIZE], t)
    solve, logdet = text(lambda t, d: so.psd(t) + d, t, d).split("logdet:")
    assert "circulant" in solve and "Durbin" not in logdet
    vast = jax.ShapeDtypeStruct((10**5,), jnp.float32)
    assert "refused: a Toeplitz matrix" in text(so.Toeplitz, vast, vast)


@slower
def test_definite_indefinite_and_failing_members_of_one_batch(rng, float64):
    unit, b = LAG == 0, rng.normal(size=N)
    columns = [SMOOTH + 1e-3 * unit, -ROUGH, ROUGH - 2 * unit, 1.0 * (LAG == 2), 0 * ROUGH]
    columns = np.stack([*columns, rng.normal(size=N), np.where(LAG == 5, np.nan, ROUGH)])
    op = so.Toeplitz(columns)
    (x, info), (logdet, second) = so.solve(op, b, **QUIET), so.logdet(op, **QUIET)
    good = [True, True, True, False, False, True, False]
    assert info.converged.tolist() == second.converged.tolist() == good
    assert not info.fallback[:2].any() and not second.fallback[:2].any() and info.steps[0] < 30
    for i in np.flatnonzero(good):
        assert_allclose(toeplitz(columns[i]) @ x[i], b, atol=1e-7)
        assert_allclose(logdet[i], np.linalg.slogdet(toeplitz(columns[i]))[1], rtol=1e-9)


@slower
def test_an_asymmetric_solve_and_its_gradient(rng, float64):
    row, d, b = ROUGH * np.cos(LAG), rng.uniform(5, 6, N), rng.normal(size=(N, 2))
    solved = lambda c, r, d: so.solve(so.Toeplitz(c, r).add_diagonal(d), b[:, 0], return_info=True)
    loss = lambda *args: (lambda x, info: (x @ b[:, 1], info))(*solved(*args))
    found, info = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(ROUGH, row, d)
    a = toeplitz(ROUGH, row) + np.diag(d)
    outer = -np.outer(np.linalg.solve(a.T, b[:, 1]), np.linalg.solve(a, b[:, 0]))
    sums = [[np.trace(outer, sign * k) for k in LAG] for sign in (-1, 1)]
    assert 0 < info.steps < 30 and not info.fallback
    for one, expected in zip(found, [sums[0], [0, *sums[1][1:]], np.diag(outer)], strict=True):
        assert_allclose(one, expected, atol=1e-9)


@slower
def test_a_likelihood_with_a_scale_noise_and_low_rank(rng, float64):
    u, y = rng.normal(size=(N, 2)), rng.normal(size=N)
    column = lambda length: jnp.exp(-1.0 * LAG / length)

    def ours(p):
        op = (p[0] * so.psd(so.Toeplitz(column(p[1]))) + so.LowRank(p[2] * u)).add_diagonal(p[3])
        (form, logdet), info = so.inv_quad_logdet(op, y, return_info=True)
        return form + logdet, info.fallback

    p = np.array([2.0, 30.0, 0.5, 0.1])
    (value, fell_back), gradient = jax.jit(jax.value_and_grad(ours, has_aux=True))(p)
    t = toeplitz(np.asarray(column(p[1])))
    a = p[0] * t + p[2] ** 2 * u @ u.T + p[3] * np.eye(N)
    inverse = np.linalg.inv(a)
    weights = inverse - np.outer(inverse @ y, inverse @ y)
    changes = [t, p[0] * t * toeplitz(LAG) / p[1] ** 2, 2 * p[2] * u @ u.T, np.eye(N)]
    assert not fell_back
    assert_allclose(value, y @ inverse @ y + np.linalg.slogdet(a)[1], rtol=1e-10)
    assert_allclose(gradient, [np.sum(weights * change) for change in changes], rtol=1e-7)


@pytest.mark.full
def test_a_logdet_too_large_to_form_and_two_derivatives(float64):
    """For the column `r ** k`, the determinant is `(1 - r²) ** (n - 1)`."""
    n, r = 17_000, 0.95
    logdet = lambda r: so.logdet(so.psd(so.Toeplitz(r ** jnp.arange(float(n)))))
    both = jax.jit(lambda r: jax.jvp(jax.value_and_grad(logdet), (r,), (1.0,)))
    (value, slope), (_, curvature) = both(r)
    expected = [np.log(1 - r**2), -2 * r / (1 - r**2), -2 * (1 + r**2) / (1 - r**2) ** 2]
    assert_allclose([value, slope, curvature], (n - 1) * np.array(expected), rtol=1e-8)
    with pytest.raises(RuntimeError, match="not positive definite"):
        jax.block_until_ready(both(1.0001))

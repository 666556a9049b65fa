"""Kernels on times, by the Kalman filter, against dense NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import structops as so
from structops import kernels
from structops.kernels._markov.lanes import Lanes
from tests.linalg.series import KERNELS, awkward_times, likelihood, matrix, slope

pytestmark = pytest.mark.usefixtures("unoptimised", "x64")
full = lambda *values: pytest.param(*values, marks=pytest.mark.full)

N, P = 301, np.array([0.7, 1.3])
RNG = np.random.default_rng(0)
T, Y, NOISE = awkward_times(N), RNG.normal(size=N), RNG.uniform(0.05, 0.2, N)


def covariance(name, p, t=T, noise=NOISE):
    return so.Kernel(KERNELS[name][0](*p), t).add_diagonal(noise)


@pytest.mark.parametrize("name", ["52", full("mixed")])
def test_likelihood_and_gradients(name):
    assert "Kalman" in so.explain(covariance(name, P))

    def loss(p, t, noise, y):
        inv_quad, logdet = so.inv_quad_logdet(covariance(name, p, t, noise), y)
        return inv_quad + 2 * logdet

    def dense(p, t, noise, y):
        return np.dot(likelihood(matrix(name, p, t) + np.diag(noise), y), [1, 2])

    args = [P, np.where(np.isin(T, T.round(7)), T, T.round(3)), NOISE, Y]
    value, gradients = jax.jit(jax.value_and_grad(loss, range(4)))(*args)
    np.testing.assert_allclose(value, dense(*args), rtol=1e-10)
    # At equal times a central difference counts a kink's slope as 0, as the kernel does.
    for i, gradient in enumerate(gradients):
        direction = np.random.default_rng(i).normal(size=gradient.shape)
        along = lambda x, i=i: dense(*args[:i], x, *args[i + 1 :])
        np.testing.assert_allclose(
            gradient @ direction, slope(along, args[i], direction, 1e-7), 1e-4
        )


@pytest.mark.full
def test_likelihood_with_a_trend():
    """The value, the gradient and its derivative, where the features are nearly dependent too."""

    def op(p, t):
        k = kernels.Matern32(p[0]) + kernels.Linear(p[1]) + kernels.Constant(p[2])
        return so.Kernel(k, p[3] * t).add_diagonal(p[4] * NOISE)

    def dense(p, t):
        t, y = p[3] * t, Y + p[5] * t
        base, u = matrix("32", (p[0], 1), t) + np.diag(p[4] * NOISE), np.c_[t, t**0]
        left, scales = np.linalg.solve(base, u), p[1:3]
        c = np.eye(2) + u.T @ left * scales
        w = np.linalg.solve(c, left.T @ y)
        added = scales @ w**2 + np.log(np.linalg.det(c))
        return sum(likelihood(base, y - u @ (scales * w))) + added

    @jax.jit
    def results(p, t, direction):
        loss = lambda p: sum(so.inv_quad_logdet(op(p, t), Y + p[5] * t))
        return jax.jvp(jax.value_and_grad(loss), (p,), (direction,))

    for t, constant in (T % 100, 0.5), (T % 30 + 5000, 1e4), (T % 100, 0.0):
        p = np.array([0.7, 1.3, constant, 1.0, 1.2, 0.4])
        assert "Kalman" in so.explain(op(p, t))
        step, at = np.maximum(p, 0.1) * [1, -2, 1, 1e-2, 3, 1], lambda p, t=t: dense(p, t)
        (value, gradient), (along, change) = results(p, t, step)
        np.testing.assert_allclose(value, at(p), rtol=1e-9)
        expected = [slope(at, p, e, 1e-4) for e in np.diag(step)]
        np.testing.assert_allclose(gradient * step, expected, 1e-4, 1e-4)
        np.testing.assert_allclose(along, gradient @ step, 1e-8)
        gradient_at = lambda p, t=t, step=step: np.asarray(results(p, t, step)[0][1])
        np.testing.assert_allclose(change, slope(gradient_at, p, step, 3e-4), 1e-4, 1e-4)


def test_a_product_with_a_trend_takes_linear_time():
    x, y, v = np.random.default_rng(0).uniform(0, 50, (3, 2100))
    product = jax.jit(lambda x: so.Kernel(kernels.Matern12(*P) + kernels.Linear(0.3), x, y) @ v)
    assert "sort" in str(product.trace(x).jaxpr)
    np.testing.assert_allclose(
        product(x), (matrix("12", P, x, y) + 0.3 * np.outer(x, y)) @ v, 1e-10
    )


@pytest.mark.full(optimized=False)
def test_solve_with_its_gradient():
    b = np.stack([Y, np.cos(T)], axis=1)
    loss = lambda p: jnp.sum(so.solve(covariance("32", p, T[:, None]), b) ** 3)
    dense = lambda p: np.sum(np.linalg.solve(matrix("32", p, T) + np.diag(NOISE), b) ** 3)
    value, gradient = jax.jit(jax.value_and_grad(loss))(P)
    np.testing.assert_allclose(value, dense(P), rtol=1e-10)
    np.testing.assert_allclose(gradient, [slope(dense, P, e) for e in np.eye(2)], rtol=1e-6)


@pytest.mark.parametrize("seam", [1, 20, 49])
def test_two_sets_of_times_are_merged_as_a_stable_sort_would(seam, rng):
    lanes_of = jax.jit(lambda times: Lanes.of(times, seam=seam))
    for arrange in (np.sort, np.sort, np.sort, np.asarray):
        times = np.concatenate([*map(arrange, np.split(rng.integers(0, 12, 50) / 2, [seam]))])
        lanes, order = lanes_of(times), np.argsort(times, kind="stable")
        np.testing.assert_array_equal(lanes.order, order)
        np.testing.assert_array_equal(lanes.rank, np.argsort(order))


@pytest.mark.full
def test_products():
    x, y = awkward_times(2100).round(3), awkward_times(2200).round(3)
    y[:50], v = x[:50], np.random.default_rng(0).normal(size=(2200, 2))
    product = lambda x: so.Kernel(KERNELS["mixed"][0](*P), x, y) @ v
    direction = np.random.default_rng(1).normal(size=len(x))
    assert "sort" in str(jax.make_jaxpr(product)(x))
    value, change = jax.jit(lambda: jax.jvp(product, (x,), (direction,)))()
    dense = lambda x: matrix("mixed", P, x, y) @ v
    np.testing.assert_allclose(value, dense(x), atol=1e-9)
    np.testing.assert_allclose(change, slope(dense, x, direction, 1e-7), atol=1e-3)


@pytest.mark.full
def test_inverse_diagonal_and_variances():
    """The new points have a kernel of their own, as when one part of a sum is predicted."""
    t, new = T % 100, np.concatenate([np.linspace(-3, 20, 40), T[:5] % 100])
    line = lambda k: k + kernels.Linear(0.3)
    op = so.Kernel(line(kernels.Matern32(*P)), t).add_diagonal(NOISE)
    inverse = np.linalg.inv(matrix("32", P, t) + 0.3 * np.outer(t, t) + np.diag(NOISE))
    diagonal = jax.jit(lambda op: so.inv(op).diagonal())
    np.testing.assert_allclose(diagonal(op), np.diag(inverse), rtol=1e-9)
    forms = jax.jit(
        lambda x: so.factorize(op).inv_quad(so.Kernel(line(kernels.Matern52(*P)), x, new))
    )
    for x in (t, t[::-1]):  # The second are not the operator's own times.
        b = matrix("52", P, x, new) + 0.3 * np.outer(x, new)
        np.testing.assert_allclose(forms(x), np.sum(b * (inverse @ b), 0), rtol=1e-8, atol=1e-12)


@pytest.mark.full
def test_cholesky_factor():
    t, noise = np.sort(T), NOISE

    @jax.jit
    def results(t):
        lower, info = so.cholesky(
            covariance("32", P, t), max_bytes=1, return_info=True, throw=False
        )
        return (
            lower @ Y,
            Y @ lower,
            so.solve(lower, Y, throw=False),
            so.logdet(lower, throw=False),
            info,
        )

    lower = np.linalg.cholesky(matrix("32", P, t) + np.diag(noise))
    expected = lower @ Y, Y @ lower, np.linalg.solve(lower, Y), np.log(np.diag(lower)).sum()
    for found, right in zip(results(t), expected, strict=False):
        np.testing.assert_allclose(found, right, atol=1e-10)
    assert not results(T)[-1].converged


LENGTHS = np.array([120, 0, 1, 100, 60, 0])


def segments(values, lengths=LENGTHS):
    return so.Ragged.from_lengths(values, lengths)


def pieces(values, lengths=LENGTHS):
    return np.split(np.asarray(values), np.cumsum(lengths))[:-1]


@pytest.mark.full(optimized=False)
def test_ragged_series_without_a_bound_on_their_lengths():
    @jax.jit
    def results(p, t, noise, lengths):
        def each(p):
            op = so.Kernel(kernels.Matern32(*p), segments(t, lengths))
            op = op.add_diagonal(segments(noise, lengths))
            return jnp.stack(so.inv_quad_logdet(op, segments(Y, lengths), throw=False), axis=1)

        return jax.jvp(each, (p,), (jnp.ones(2),))

    def dense(p):
        series = zip(pieces(T), pieces(NOISE), pieces(Y), strict=True)
        return np.array([likelihood(matrix("32", p, t) + np.diag(s), y) for t, s, y in series])

    value, change = results(P, T, NOISE, LENGTHS)
    np.testing.assert_allclose(value, dense(P), rtol=1e-10)
    np.testing.assert_allclose(change, slope(dense, P, 1), rtol=1e-6)
    # One series is indefinite, and another and a spare slot are not finite. The others go on.
    t, noise = (
        np.where(np.isin(np.arange(N), [230, 300]), np.nan, T),
        NOISE - 9 * (np.arange(N) < 99),
    )
    value, _ = results(P, t, noise, LENGTHS)
    assert np.isnan(value[::4]).all()
    np.testing.assert_allclose(value[np.r_[1:4, 5]], dense(P)[np.r_[1:4, 5]], rtol=1e-10)


@pytest.mark.full
def test_ragged_solves_and_variances():
    k, counts, new = kernels.Matern32(*P), np.array([3, 2, 4, 0, 9, 0]), np.linspace(0, 15, 20)

    @jax.jit
    def results(x):
        f = so.factorize(so.Kernel(k, segments(T)).add_diagonal(0.1))
        solution, info = f.solve(segments(Y), return_info=True)
        forms = f.inv_quad(so.Kernel(k, segments(x), segments(new, counts)))
        return solution.values, forms.values, info.residual

    for x in (T, T + 0.5):
        solution, forms, residual = results(x)
        assert np.all(residual < 1e-12)
        by_row = zip(*map(pieces, (T, x, Y, solution)), strict=True)
        by_column = zip(pieces(new, counts), pieces(forms, counts), strict=True)
        for (t, rows, y, solved), (columns, found) in zip(by_row, by_column, strict=True):
            a, b = matrix("32", P, t) + 0.1 * np.eye(len(t)), matrix("32", P, rows, columns)
            np.testing.assert_allclose(solved, np.linalg.solve(a, y), atol=1e-10)
            np.testing.assert_allclose(found, np.sum(b * np.linalg.solve(a, b), 0), atol=1e-10)


@pytest.mark.full
def test_a_ragged_solve_near_a_singular_matrix_is_right_or_fails():
    @jax.jit
    def solved(t, noise):
        op = so.Kernel(kernels.Matern52(), segments(t)).add_diagonal(noise)
        x, info = so.solve(op, segments(Y.astype("f")), return_info=True, throw=False)
        return x.values, info.converged

    outcomes = []
    for span in (0.1, 1, 10, 100):
        t = np.random.default_rng(0).uniform(0, span, N).astype("f")
        for noise in np.geomspace(1e-6, 1e-4, 5, dtype="f"):
            solution, converged = solved(t, noise)
            outcomes += list(converged[LENGTHS > 1])
            for times, y, x, good in zip(*map(pieces, (t, Y, solution)), converged, strict=True):
                if good and len(y):
                    a = matrix("52", (1, 1), times.astype(float)) + noise * np.eye(len(y))
                    rounding = 30 * np.finfo("f").eps * np.linalg.norm(a, 2) * np.linalg.norm(x)
                    assert np.linalg.norm(a @ x - y) <= max(0.02 * np.linalg.norm(y), rounding)
    assert np.mean(outcomes) > 0.6


def root_of(op):
    root, report = so.factorize(op, throw=False)._factor.wide_root()
    return root @ jnp.eye(root.shape[1]), report.status


@pytest.mark.parametrize("name", ["52", full("mixed")])
def test_sampling_root_of_a_singular_matrix(name):
    t = T % 100
    root, status = jax.jit(root_of)(so.Kernel(KERNELS[name][0](*P), t))
    assert status == 0
    np.testing.assert_allclose(root @ root.T, matrix(name, P, t), atol=1e-10)


@pytest.mark.full
def test_ragged_root_and_inverse_diagonal():
    @jax.jit
    def results(lengths):
        op = so.Kernel(kernels.Matern32(*P), segments(T, lengths))
        op = op.add_diagonal(segments(NOISE, lengths))
        whole = so.inv(so.block_diag(op).add_diagonal(1.0)).diagonal()
        return root_of(so.block_diag(op))[0], so.inv(op).diagonal().values, whole

    root, diagonal, whole = results(LENGTHS)
    series = zip(pieces(T), pieces(NOISE), strict=True)
    a = scipy.linalg.block_diag(*(matrix("32", P, t) + np.diag(s) for t, s in series if len(t)))
    np.testing.assert_allclose(diagonal[: len(a)], np.diag(np.linalg.inv(a)), rtol=1e-9)
    a = np.pad(a, (0, N - len(a)))
    np.testing.assert_allclose(root @ root.T, a, atol=1e-10)
    np.testing.assert_allclose(whole, np.diag(np.linalg.inv(a + np.eye(N))), rtol=1e-9)


@pytest.mark.full
def test_huge_noise_hides_a_point():
    dtype = np.float32
    t, new, seen = (T % 100).astype(dtype), np.linspace(-3, 20, 40, dtype=dtype), Y > -0.5
    k = kernels.Matern32(*P.astype(dtype)) + kernels.Linear(dtype(0.3))
    noise = np.where(seen, NOISE, 1 / np.finfo(dtype).eps ** 2).astype(dtype)

    @jax.jit
    def results(op):
        f = so.factorize(op)
        return f.inv_quad(so.Kernel(k, t, new)), so.inv(op).diagonal(), f.solve(Y.astype(dtype))

    forms, diagonal, solution = results(so.Kernel(k, t).add_diagonal(noise))
    dense = lambda x, y: matrix("32", P, x, y) + 0.3 * np.outer(x.astype(float), y)
    inverse = np.linalg.inv(dense(t[seen], t[seen]) + np.diag(NOISE[seen]))
    b, tolerance = dense(t[seen], new), 1e3 * np.finfo(dtype).eps
    assert forms.dtype == dtype
    np.testing.assert_allclose(forms, np.sum(b * (inverse @ b), 0), tolerance, tolerance)
    np.testing.assert_allclose(diagonal[seen], np.diag(inverse), tolerance)
    np.testing.assert_allclose(solution[seen], inverse @ Y[seen], atol=10 * tolerance)


@pytest.mark.full
def test_ragged_products():
    rng, rows, columns = np.random.default_rng(0), [900, 0, 5, 2000, 1], [300, 7, 0, 1500, 1]
    x, y, v = rng.uniform(0, 50, (3, 4500))
    x[-1] = y[-1] = v[-1] = np.nan  # These slots are spare.

    def product(rows, columns):
        op = so.Kernel(kernels.Matern32(*P), segments(x, rows), segments(y, columns))
        return (op @ segments(v, columns)).values

    traced = jax.jit(product).trace(np.array(rows), np.array(columns))
    assert "sort" in str(traced.jaxpr)
    found = traced.lower().compile()(np.array(rows), np.array(columns))
    series = zip(pieces(x, rows), pieces(y, columns), pieces(v, columns), strict=True)
    expected = np.concatenate([matrix("32", P, a, b) @ w for a, b, w in series])
    np.testing.assert_allclose(found[: len(expected)], expected, rtol=1e-10, atol=1e-10)

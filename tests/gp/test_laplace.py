"""`so.laplace` and `GaussianProcess.laplace`, against a dense optimisation by SciPy."""

import io
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special
from numpy.testing import assert_allclose

import structops as so
from tests.gp import oracle
from tests.gp.test_trend import line, lines

pytestmark = pytest.mark.usefixtures("quick_compile")
full = pytest.mark.full(optimized=False)
K, FORMULA = oracle.MATERN


# Each likelihood in JAX, and with its derivatives in NumPy.
def poisson(y):
    return lambda f: y * f - jnp.exp(f), lambda f: (y * f - np.exp(f), y - np.exp(f), np.exp(f))


def bernoulli(y):
    def exact(f):
        p, q = scipy.special.expit(f), scipy.special.expit(-f)
        return y * f - np.logaddexp(0, f), y * q - (1 - y) * p, p * q

    return lambda f: y * f - jnp.logaddexp(0.0, f), exact


def student(y):
    def exact(f):
        s = 0.1 + (y - f) ** 2
        return -2 * np.log(s), 4 * (y - f) / s, 4 * (0.2 - s) / s**2

    return lambda f: -2 * jnp.log(0.1 + (y - f) ** 2), exact


def counts(rng, shape):
    return rng.poisson(2.0, shape).astype(float)


def summary(fit):
    return fit.log_prob, fit.mode, fit.variance()


def assert_matches(found, want, tolerance=1e-7):
    assert_allclose(found[0], want.log_prob, tolerance)
    assert_allclose(found[1], want.mode, tolerance, tolerance)
    assert_allclose(found[2], want.covariance.diagonal(), tolerance)


def slopes(fn, at, h=1e-5):
    return [(fn(at + step) - fn(at - step)) / (2 * h) for step in h * np.eye(len(at))]


def one_hot(levels, count):
    return so.Sparse(np.ones(len(levels)), np.arange(len(levels)), levels, (len(levels), count))


def covariances(route, rng):
    if route == "effects":
        a, b = (one_hot(rng.integers(count, size=100), count) for count in (20, 4))
        return a @ a.T + 0.5 * b @ b.T
    if route == "low rank":
        return so.LowRank(rng.normal(size=(100, 3)))
    return so.Kernel(K, rng.uniform(0, 5, 300) if route == "series" else np.arange(12.0) // 2)


@pytest.mark.parametrize(
    "route", ["dense", *(pytest.param(r, marks=full) for r in ("series", "effects", "low rank"))]
)
def test_a_singular_covariance_on_each_route(route, rng, x64):
    op = covariances(route, rng)
    y, matrix = counts(rng, len(op)), np.asarray(op.to_dense())
    offset = np.where(np.arange(len(y)) == 1, -40.0, 0.0)  # There the curvature vanishes.

    def run(t):
        fit = so.laplace(lambda f: poisson(y)[0](f + t[2] + offset), t[0] * op, mean=t[1])
        return fit.log_prob, fit

    at = np.array([0.8, 0.3, 0.1])
    gradient, fit = jax.jit(jax.grad(run, has_aux=True))(at)
    exact = lambda t: lambda f: poisson(y)[1](f + t[2] + offset)
    want = lambda t: oracle.laplace(exact(t), t[0] * matrix, t[1])
    assert_matches(summary(fit), want(at))
    assert_allclose(gradient, slopes(lambda t: want(t).log_prob, at), 1e-5)


@jax.jit
def hard(are_counts, y, x, variance):
    """One program serves both likelihoods."""
    terms = lambda f: jax.lax.cond(are_counts, poisson(y)[0], bernoulli(y)[0], f)
    return summary(so.laplace(terms, variance * so.Kernel(K, x)))


@full
def test_large_counts_and_separated_classes_converge(dtype, rng):
    x, tolerance = np.linspace(-9, 9, 30), 1e-6 if dtype == np.float64 else 3e-3
    large = rng.poisson(np.exp(5 + 9 * np.sin(x / 2))).astype(float)
    cases = [(poisson, y, v) for y in (large, 0 * x) for v in (1e-3, 1.0, 1e3)]
    cases += [(bernoulli, 1.0 * (x > 0), v) for v in (1.0, 1e3)]
    for family, y, variance in cases:
        want = oracle.laplace(family(y)[1], variance * FORMULA(x, x))
        found = hard(family is poisson, *(np.asarray(a, dtype) for a in (y, x, variance)))
        assert_matches(found, want, tolerance)


@full
def test_negative_curvature_and_second_derivatives(rng, x64):
    x = np.linspace(0, 5, 20)
    y = np.sin(x) + np.where(np.arange(20) % 7 == 3, 1.5, 0.1 * rng.normal(size=20))
    want = lambda t: oracle.laplace(student(y)[1], t * FORMULA(x, x))
    run = lambda t: summary(so.laplace(student(y)[0], t * so.Kernel(K, x)))
    once = lambda t: jax.jvp(lambda t: run(t)[0], (t,), (1.0,))[1]
    assert want(1.0).w.min() < -1
    assert_matches(run(1.0), want(1.0))
    second = np.diff([want(t).log_prob for t in (0.999, 1.0, 1.001)], 2) / 1e-6
    assert_allclose(jax.jit(lambda t: jax.jvp(once, (t,), (1.0,))[1])(1.0), second[0], 1e-4)


@full
def test_an_intrinsic_precision_with_a_design_and_constraints(rng, x64):
    chain = np.diff(np.eye(5), axis=0).T @ np.diff(np.eye(5), axis=0)
    q = scipy.linalg.block_diag(np.eye(2), chain, 2 * chain)
    c, turn = rng.uniform(size=(2, 2, 12))
    a, y = rng.normal(size=(20, 12)) / 2, counts(rng, 20)

    def want(t):
        free = scipy.linalg.null_space(c + t[2] * turn)
        covariance = a @ free @ np.linalg.inv(free.T @ q @ free) @ free.T @ a.T
        return oracle.laplace(poisson(y)[1], t[1] ** 2 / t[0] * covariance, 0.2)

    def run(t):
        given = {"precision": t[0] * q, "design": t[1] * a, "constraint": c + t[2] * turn}
        fit = so.laplace(poisson(y)[0], mean=0.2, **given)
        return fit.log_prob, fit

    at = np.array([1.5, 0.9, 0.1])
    gradient, fit = jax.jit(jax.grad(run, has_aux=True))(at)
    assert_matches(summary(fit), want(at))
    assert_allclose(gradient, slopes(lambda t: want(t).log_prob, at), 1e-5)
    with pytest.raises(RuntimeError, match="not positive definite"):
        so.laplace(poisson(y[:5])[0], precision=chain, constraint=[1, -1, 0, 0, 0])


def predicted(want, x, new, noise=0.0, features=lambda x: np.zeros((len(x), 0))):
    """The regression whose posterior is the approximation."""
    targets = want.mode + want.slopes / want.w
    return oracle.kriged(FORMULA, features, x, noise + 1 / want.w, targets, new)


@full
@pytest.mark.parametrize("has_graph", [False, True])
def test_a_batch_of_processes_with_a_trend(has_graph, rng, x64):
    x, new, y = rng.uniform(0, 3, (14, 2)), rng.uniform(0, 3, (3, 2)), counts(rng, (2, 14))
    graph = so.neighbors(x, m=13) if has_graph else None
    posterior = so.GaussianProcess(K, x, 0.1, graph=graph, trend=line).laplace(poisson(y)[0])
    want = oracle.laplace(poisson(y[1])[1], oracle.noisy(FORMULA, x, 0.1), features=lines(x))
    there = predicted(want, x, new, 0.1, lines)
    assert_allclose(posterior.log_prob[1], want.log_prob, 1e-8)
    assert_allclose(posterior.mode[1], want.mode, atol=1e-8)
    assert_allclose(posterior.mean(new)[1], there.mean, atol=1e-8)
    assert_allclose(posterior.variance(new)[1], there.covariance.diagonal(), 1e-7)
    estimate, covariance = posterior.coefficients()
    assert_allclose(estimate[1], want.coefficients, atol=1e-8)
    assert_allclose(covariance[1], there.their_covariance, atol=1e-8)


@pytest.mark.full
def test_a_large_graph_is_laplaces_method_on_vecchias_matrix(rng, x64, unoptimised):
    x = rng.uniform(0, 5, (520, 2))
    x[-3:] = x[:3]  # Without noise, these have no variance given their neighbours.
    y, graph = rng.poisson(np.exp(4 * np.sin(x[:, 0]))), so.neighbors(x, m=4)
    process = so.GaussianProcess(K, x, 0.0, graph=graph, trend=line)
    value, mode = jax.jit(
        lambda: operator.attrgetter("log_prob", "mode")(process.laplace(poisson(y)[0]))
    )()
    want = oracle.laplace(poisson(y)[1], np.asarray(process.covariance.to_dense()), 0, lines(x))
    assert_allclose(value, want.log_prob, atol=1e-6)
    assert_allclose(mode, want.mode, atol=1e-7)


@full
def test_ragged_processes(rng, x64):
    xs, news = ([rng.uniform(0, 5, n) for n in ns] for ns in ((5, 9), (3, 2)))
    ys = [counts(rng, len(x)) for x in xs]
    x, y, new = (so.Ragged.from_list(a, capacity=16, num_segments=3) for a in (xs, ys, news))

    @jax.jit
    def run(x, y, new):
        posterior = so.GaussianProcess(K, x, 0.0).laplace(lambda f: y * f - f.map(jnp.exp))
        return posterior.log_prob, posterior.mean(new)

    value, mean = jax.device_get(run(x, y, new))
    assert value[2] == 0
    for i in range(2):
        want = oracle.laplace(poisson(ys[i])[1], FORMULA(xs[i], xs[i]))
        assert_allclose(value[i], want.log_prob, 1e-8)
        assert_allclose(mean[i], predicted(want, xs[i], news[i]).mean, atol=1e-8)


@full
def test_a_masked_posterior_predicts_and_is_saved(rng):
    x, y, new = np.linspace(0, 5, 12), counts(rng, 12), np.array([1.1, 6.0])
    mask = np.arange(12) != 4
    build = lambda y: so.GaussianProcess(K, x, 0.0, 0.5, mask).laplace(poisson(y)[0])
    so.save(file := io.BytesIO(), build(np.where(mask, y, np.nan)))
    posterior = so.load(io.BytesIO(file.getvalue()), build(0 * y))
    want = oracle.laplace(poisson(y[mask])[1], FORMULA(x[mask], x[mask]), 0.5)
    there = predicted(want._replace(mode=want.mode - 0.5), x[mask], new)
    assert_allclose(posterior.log_prob, want.log_prob, atol=1e-4)
    assert_allclose(posterior.mean(new), there.mean + 0.5, atol=1e-4)
    assert_allclose(posterior.variance(new), there.covariance.diagonal(), 1e-4)
    targets = want.mode + want.slopes / want.w
    mean, variance = oracle.left_out(FORMULA, x[mask], 1 / want.w, targets, [0], 0.5)[:, 0]
    found = [part[0] for part in posterior.leave_one_out()]
    assert_allclose(found, [mean, variance - 1 / want.w[0]], 1e-3)


@full
def test_masked_targets_leave_the_gradient_whatever_they_hold(rng, x64):
    x, y, mask = np.linspace(0, 5, 12), rng.gamma(2.0, size=12), np.arange(12) % 5 != 0

    def want(shape):
        def gamma(f):
            scaled = y[mask] * np.exp(-f)
            return shape * np.array([np.log(scaled) - scaled, scaled - 1, scaled])

        return oracle.laplace(gamma, FORMULA(x[mask], x[mask])).log_prob

    @jax.jit
    @jax.grad
    def slope(shape, y):
        gamma = lambda f: shape * (jnp.log(y) - f - y * jnp.exp(-f))
        return so.GaussianProcess(K, x, 0.0, mask=mask).laplace(gamma).log_prob

    found = [slope(2.0, np.where(mask, y, gap)) for gap in (np.nan, np.inf, 0.0, -999.0)]
    assert_allclose(found, slopes(want, np.array([2.0]))[0], 1e-6)


@full
def test_many_outliers_converge_to_a_mode(rng, x64):
    x = rng.uniform(0, 3, (250, 2))
    y, k = 5 * np.sin(2 * x[:, 0]) + rng.standard_t(3, 250), FORMULA(2 * x, 2 * x)
    terms = lambda f: -2.5 * jnp.log(1e-4 + (y - f) ** 2)
    mode = np.asarray(so.laplace(terms, precision=np.linalg.inv(25 * k)).mode)
    assert_allclose(5 * (y - mode) / (1e-4 + (y - mode) ** 2), np.linalg.solve(25 * k, mode), 1e-4)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda f: -((f - jnp.roll(f, 1)) ** 2), "couples points"),
        *(
            pytest.param(*case, marks=full)
            for case in [
                (lambda f: jnp.log(f - 1), "non-finite at the prior's mean"),
                (lambda f: -5 * jnp.abs(f - 0.3), "not converged"),
                (lambda f: -((f**2 - 4) ** 2), "indefinite"),
            ]
        ),
    ],
)
def test_a_failed_search_is_refused(fn, message):
    with pytest.raises(RuntimeError, match=message):
        so.laplace(fn, np.eye(4))


def test_an_indefinite_covariance_is_refused_though_the_noise_would_hide_it():
    covariance = np.array([[1.0, 1.2], [1.2, 1.0]])
    with pytest.raises(RuntimeError, match="covariance must be finite, symmetric and positive"):
        so.laplace(jax.nn.log_sigmoid, covariance)


@full
def test_a_trend_that_separates_the_classes_is_refused():
    x = np.linspace(-1, 1, 10)
    with pytest.raises(RuntimeError, match="no mode"):
        so.GaussianProcess(K, x, 0.0, trend=line).laplace(bernoulli(1.0 * (x > 0))[0])


@pytest.mark.parametrize(
    ("fn", "given", "error", "message"),
    [
        (jnp.sin, {}, TypeError, "either covariance or precision"),
        (jnp.sin, {"covariance": np.eye(4), "design": np.eye(4)}, TypeError, "go with precision"),
        (jnp.sin, {"precision": np.eye(4), "design": np.eye(3)}, ValueError, "4 columns"),
        (jnp.sin, {"covariance": np.eye(4), "mean": np.ones((4, 1))}, ValueError, "mean must"),
        (jnp.sum, {"covariance": np.eye(4)}, ValueError, "one term for each"),
        (lambda f: jnp.outer(f, f), {"covariance": np.eye(4)}, ValueError, "one term for each"),
        (np.ones(4), {"covariance": np.eye(4)}, TypeError, "must be a function"),
    ],
)
def test_bad_arguments_are_named(fn, given, error, message):
    with pytest.raises(error, match=message):
        so.laplace(fn, **given)

"""`trend=`, against the bordered system of universal kriging."""

import csv
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import structops as so
from tests.gp import oracle
from tests.gp.test_routes import ROUTES, problem

pytestmark = pytest.mark.usefixtures("quick_compile")
full = pytest.mark.full(optimized=False)
KEY = jax.random.key(0)
K, FORMULA = oracle.MATERN


def line(point):
    return jnp.append(1.0, point)


def lines(x):
    return np.column_stack([np.ones(len(x)), x])


@pytest.mark.parametrize(
    "route", [pytest.param(r, marks=full) for r in ("dense", "filter", "low rank")]
)
def test_methods_match_universal_kriging(route, rng, x64):
    (k, formula), shape, _ = ROUTES[route]
    (x, y, noise), (all_x, all_y, all_noise), mask, new = problem(rng, shape, True)
    want = oracle.kriged(formula, lines, x, noise, y - 0.5, new)
    gp = so.GaussianProcess(k, all_x, all_noise, 0.5, mask, trend=line)
    assert_allclose(gp.log_prob(all_y), want.log_prob, 1e-10)
    posterior = gp.condition(all_y)
    assert_allclose(posterior.mean(new), want.mean + 0.5, atol=1e-8)
    assert_allclose(posterior.variance(new), want.covariance.diagonal(), 1e-7)
    for found, expected in zip(posterior.coefficients(), want[3:], strict=True):
        assert_allclose(found, expected, atol=1e-8)
    if route == "dense":
        covariance = posterior.covariance(new)
        assert_allclose(covariance.to_dense(), want.covariance, atol=1e-8)
        assert_allclose(covariance[:3, :3] @ np.ones(3), want.covariance[:3, :3].sum(1), atol=1e-8)
        draws = posterior.sample(new, KEY, (1000,))
        oracle.assert_distributed(draws, want.mean + 0.5, want.covariance)
        rest = oracle.kriged(formula, lines, x[1:], noise[1:], y[1:] - 0.5, x[:1])
        found = [np.asarray(a)[mask][0] for a in posterior.leave_one_out()]
        assert_allclose(found, [rest.mean[0] + 0.5, rest.covariance[0, 0] + noise[0]], 1e-7)


def test_float32_takes_raw_years_and_an_uncentred_target(rng):
    t = np.sort(rng.uniform(1960, 2020, 60)).astype(np.float32)
    y = (350 + 1.5 * (t - 1990) + rng.normal(size=60)).astype(np.float32)
    new = np.array([1990.5, 2030.0], np.float32)
    want = oracle.kriged(FORMULA, lambda t: lines(t - 1990.0), t, 0.25, y, new)

    @jax.jit
    def run(t, y):
        gp = so.GaussianProcess(K, t, 0.25, trend=lambda t: [1, t])
        posterior = gp.condition(y)
        return gp.log_prob(y), posterior.mean(new), *posterior.coefficients()

    value, mean, estimate, covariance = run(t, y)
    assert_allclose(value, want.log_prob, atol=1e-3)
    assert_allclose(mean, want.mean, atol=1e-3)
    assert_allclose([estimate[1], covariance[1, 1]], [want[3][1], want[4][1, 1]], 1e-4)


@full
def test_a_graph_of_all_neighbours_is_exact_on_raw_longitudes(rng):
    x, new = (np.array([-95.0, 35.0]) + rng.uniform(size=(n, 2)) for n in (20, 3))
    y = 40 + 3 * x[:, 1] + rng.normal(size=20)
    want = oracle.kriged(FORMULA, lambda x: lines(x - [-95, 35]), x, 0.1, y, new)
    gp = so.GaussianProcess(K, x, 0.1, graph=so.neighbors(x, m=19), trend=line)
    posterior = gp.condition(y)
    assert_allclose(gp.log_prob(y), want.log_prob, atol=5e-3)
    assert_allclose(posterior.mean(new), want.mean, atol=1e-3)
    assert_allclose(posterior.variance(new), want.covariance.diagonal(), 1e-3)


@full
def test_each_segment_has_its_own_coefficients(rng, x64):
    xs, ys, news = ([rng.uniform(0, 5, n) for n in ns] for ns in ((5, 9), (5, 9), (3, 2)))
    x, y, new = (so.Ragged.from_list(a, capacity=16, num_segments=3) for a in (xs, ys, news))
    gp = so.GaussianProcess(K, x, 0.1, trend=line)
    posterior, value = gp.condition(y), gp.log_prob(y)
    mean, variance = posterior.mean(new), posterior.variance(new)
    assert value[2] == 0
    for i in range(2):
        want = oracle.kriged(FORMULA, lines, xs[i], 0.1, ys[i], news[i])
        assert_allclose(value[i], want.log_prob, 1e-10)
        assert_allclose([mean[i], variance[i]], [want.mean, want.covariance.diagonal()], 1e-8)
        assert_allclose(posterior.coefficients()[1][i], want.their_covariance, 1e-8)


@full
def test_batches_and_derivatives(rng, x64):
    x, y = rng.uniform(0, 5, (2, 12, 1)), rng.normal(size=(3, 2, 12))
    wave = lambda rate: lambda x: jnp.append(1.0, jnp.sin(rate * x))
    waves = lambda rate: lambda x: lines(np.sin(rate * x))
    want = lambda t: oracle.kriged(FORMULA, waves(t[0]), x[1], t[1], y[2, 1], x[0])
    at = np.array([0.7, 0.2])
    estimate = so.GaussianProcess(K, x, 0.2, trend=wave(0.7)).condition(y).coefficients()[0]
    assert_allclose(estimate[2, 1], want(at).coefficients, 1e-9)
    value = lambda t: so.GaussianProcess(K, x, t[1], trend=wave(t[0])).log_prob(y)[2, 1]
    slopes = [(want(at + h).log_prob - want(at - h).log_prob) / 2e-6 for h in 1e-6 * np.eye(2)]
    assert_allclose(jax.jit(jax.grad(value))(at), slopes, 1e-6)


@full
def test_outputs_have_their_own_coefficients_and_a_file_keeps_them(rng):
    x, y = np.linspace(0, 5, 8), rng.normal(size=(8, 2))
    k = lambda a, b: K(a, b) * jnp.eye(2)
    build = lambda y, trend=line: so.GaussianProcess(k, x, 0.1, trend=trend).condition(y)
    so.save(file := io.BytesIO(), build(y))
    loaded = so.load(io.BytesIO(file.getvalue()), build(0 * y))
    want = [oracle.kriged(FORMULA, lines, x, 0.1, own, x).coefficients for own in y.T]
    assert_allclose(loaded.coefficients()[0], np.ravel(want), atol=1e-5)
    with pytest.raises(ValueError, match="another model"):
        so.load(io.BytesIO(file.getvalue()), build(y, lambda t: line(t**2)))


@full
def test_radon_has_lme4s_criterion(data_dir, x64):
    with open(data_dir / "radon_mn.csv") as file:
        county, floor, activity = np.array(list(csv.reader(file))[1:]).T
    x = {"county": np.unique(county, return_inverse=True)[1], "floor": floor.astype(float)}
    y = np.log(np.maximum(activity.astype(float), 0.1))

    def process(sd):
        k = lambda a, b: jnp.where(a["county"] == b["county"], sd[0] ** 2, 0.0)
        return so.GaussianProcess(k, x, sd[1] ** 2, trend=lambda a: line(a["floor"]))

    criterion = jax.jit(jax.value_and_grad(lambda t: -2 * process(jnp.exp(t)).log_prob(y)))
    found = scipy.optimize.minimize(criterion, [-1.0, -0.3], jac=True, tol=1e-2)
    assert_allclose(found.fun, 2171.305, atol=1e-3)
    assert_allclose(np.exp(found.x), [0.3282, 0.7556], atol=1e-4)
    estimate = process(np.exp(found.x)).condition(y).coefficients()[0]
    assert_allclose(estimate, [1.462, -0.693], atol=1e-3)


def test_bad_trends_are_refused():
    t = np.linspace(1990, 2020, 20, dtype=np.float32)
    build = lambda trend: so.GaussianProcess(K, t, 0.1, trend=trend)
    with pytest.raises(TypeError, match="trend must be a function"):
        build(lines(t))
    for wrong in (lambda t: jnp.eye(2), lambda t: jnp.zeros(0), lambda t: None):
        with pytest.raises(ValueError, match=r"trend must give.*\(p,\)"):
            build(wrong)
    with pytest.raises(RuntimeError, match="linearly dependent"):
        build(lambda t: [1, t / 10, t - 2000]).log_prob(t)
    with pytest.raises(ValueError, match="flat prior"):
        build(line).sample(KEY)

"""Prediction from neighbours, with a graph and without."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import structops as so
from structops.gp._search import nearest
from tests.gp import oracle

pytestmark = pytest.mark.usefixtures("quick_compile")


def local(formula, x, noise, y, new, m):
    found = []
    for point in new:
        near = np.argsort(oracle.distances(point[None], x)[0])[:m]
        one = oracle.exact(formula, x[near], noise, y[near], point[None], 0.5)
        found.append((one.mean[0], one.variance[0]))
    return np.array(found).T


@pytest.mark.parametrize(
    ("kernel", "n", "count"),
    [
        (oracle.TREND, 40, 6),
        pytest.param(oracle.MATERN, 40, 6, marks=pytest.mark.full),
        pytest.param(oracle.MATERN, 5000, 900, marks=pytest.mark.full),
    ],
)
def test_each_point_uses_its_nearest_observations(kernel, n, count, rng, x64):
    x, y, new = rng.normal(size=(n, 2)), rng.normal(size=n), 2 * rng.normal(size=(count, 2))
    mask = rng.random(n) < 0.8
    posterior = so.GaussianProcess(kernel[0], x, 0.1, 0.5, mask).condition(y)
    found = posterior.mean(new, neighbors=5), posterior.variance(new, neighbors=5)
    assert_allclose(found, local(kernel[1], x[mask], 0.1, y[mask], new, 5), 1e-8)
    assert np.all(found[1] >= posterior.variance(new) - 1e-12)


@pytest.mark.full(optimized=False)
def test_gradients_are_those_of_the_local_formulas(rng, x64):
    args = [rng.normal(size=(40, 2)), np.float64(0.1), rng.normal(size=40), rng.normal(size=(6, 2))]

    def ours(x, noise, y, new):
        posterior = so.GaussianProcess(oracle.MATERN[0], x, noise, 0.5).condition(y)
        return (posterior.mean(new, neighbors=5) + posterior.variance(new, neighbors=5)).sum()

    theirs = lambda *args: local(oracle.matern, *args, 5).sum()
    for i, gradient in enumerate(jax.jit(jax.grad(ours, (0, 1, 2, 3)))(*args)):
        step = 1e-6 * rng.normal(size=gradient.shape)
        up, down = (theirs(*args[:i], args[i] + s * step, *args[i + 1 :]) for s in (1, -1))
        assert_allclose(np.vdot(gradient, step), (up - down) / 2, 1e-5)


@pytest.mark.full(optimized=False)
def test_a_graph_gives_vecchias_likelihood_and_local_predictions(rng, x64):
    x, y, new = rng.normal(size=(40, 2)), rng.normal(size=40), rng.normal(size=(6, 2))
    k, key = oracle.MATERN[0], jax.random.key(0)
    gp = so.GaussianProcess(k, x, 0.1, 0.5, graph=so.neighbors(x, 4))
    a = np.asarray(gp.covariance.to_dense())
    formula, index = lambda i, j: a[np.ix_(i, j)], np.arange(40)
    posterior = gp.condition(y)
    assert_allclose(gp.log_prob(y), oracle.exact(formula, index, 0, y, index, 0.5).log_prob, 1e-10)
    found = posterior.mean(new), posterior.variance(new)
    assert_allclose(found, local(oracle.matern, x, 0.1, y, new, 8), 1e-9)
    assert_allclose(posterior.leave_one_out(), oracle.left_out(formula, index, 0, y, index, 0.5))
    oracle.assert_distributed(gp.sample(key, (1000,)), 0.5, a)
    for method in (lambda: posterior.covariance(new), lambda: posterior.sample(new, key)):
        with pytest.raises(ValueError, match="with a graph has no posterior"):
            method()
    with pytest.raises(RuntimeError, match="must be finite"):
        jax.block_until_ready(posterior.mean(new * np.nan))


@pytest.mark.parametrize(
    ("n", "d", "count"), [(700, 1, 3), (1500, 2, 200), (900, 3, 9), (70, 2, 60)]
)
def test_the_search_by_boxes_is_exact(n, d, count, rng):
    points = (rng.normal(size=(n, d)) ** 3).round(1).astype("f")  # Clustered, and with repeats.
    queries, usable = 4 * rng.normal(size=(77, d)).astype("f"), rng.random(n) < 0.7
    scale = rng.uniform(0.2, 5, d).astype("f")
    found = np.asarray(jax.jit(nearest, static_argnums=4)(points, usable, queries, scale, count))
    gaps = np.where(usable, oracle.distances(queries / scale, points / scale), np.inf)
    got = np.where(found >= 0, np.take_along_axis(gaps, found, 1), np.inf)
    assert_allclose(got, np.sort(gaps)[:, :count], 1e-4, 1e-5)
    assert all(len(set(row[row >= 0])) == np.sum(row >= 0) for row in found)


@pytest.mark.full(optimized=False)
def test_a_whole_graph_on_several_outputs_is_exact(rng, x64):
    x, new, y = rng.uniform(0, 3, (12, 2)), rng.uniform(0, 3, (4, 2)), rng.normal(size=(12, 2))
    tasks = np.array([[1, 0.5], [0.5, 2]])
    k = lambda a, b: jax.numpy.exp(-((a - b) ** 2).sum()) * tasks
    dense = lambda a, b: np.kron(np.exp(-((a[:, None] - b) ** 2).sum(-1)), tasks)
    posterior = so.GaussianProcess(k, x, 0.1, graph=so.neighbors(x, 11)).condition(y)
    weights = np.linalg.solve(dense(x, x) + 0.1 * np.eye(24), dense(x, new)).T
    assert_allclose(posterior.mean(new).ravel(), weights @ y.ravel(), 1e-9)
    expected = np.diag(dense(new, new) - weights @ dense(x, new))
    assert_allclose(posterior.variance(new).ravel(), expected, 1e-9)

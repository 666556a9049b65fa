"""Posteriors in float32 against float64, in units of the true standard deviation."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import structops as so
from tests.gp import oracle
from tests.linalg.routes import quick_jit

pytestmark = pytest.mark.usefixtures("quick_compile")
full = pytest.mark.full(optimized=False)
SEED = int(os.environ.get("STRUCTOPS_SEEDS", "0:").split(":")[0])

# A kernel, the number of points, and the features that are used together.
CASES = {
    "dense": (oracle.RBF, 1000, ()),
    "dense, mask": (oracle.RBF, 600, ("mask",)),
    "dense, ragged": (oracle.RBF, 500, ("ragged",)),
    "dense, cg": (oracle.RBF, 300, ("cg",)),
    "rough": (oracle.MATERN, 200, ()),
    "series": (oracle.MATERN, 600, ()),
    "trend, mask": (oracle.TREND, 600, ("mask",)),
    "trend, graph": (oracle.TREND, 24, ("graph",)),
    "features, mask": (oracle.LINEAR, 600, ("mask",)),
}


@pytest.mark.parametrize(
    "name", [n if n == "dense" else pytest.param(n, marks=full) for n in CASES]
)
def test_a_posterior_is_right_in_its_own_units_or_refused(name):
    (k, formula), n, uses = CASES[name]
    rng = np.random.default_rng(SEED)
    x, new = rng.uniform(0, 5, n).astype("f"), rng.uniform(0, 5, 30).astype("f")
    mask = rng.random(n) < (0.7 if "mask" in uses else 1)
    pack = lambda a: so.Ragged.from_lengths(a, [0, len(a)]) if "ragged" in uses else a
    options = {
        "mask": mask if "mask" in uses else None,
        "graph": so.neighbors(x, n // 2) if "graph" in uses else None,
        "solver": so.CG(max_steps=200) if "cg" in uses else None,
    }

    @quick_jit
    @so.unchecked
    def moments(noise, y):
        posterior = so.GaussianProcess(k, pack(x), noise, **options).condition(pack(y))
        found = posterior.mean(pack(new)), posterior.variance(pack(new))
        return [getattr(a, "values", a) for a in found]

    for noise in np.float32([1, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5, 1e-6]):
        y = (np.sin(x) * (k is not oracle.LINEAR[0]) + noise**0.5 * rng.normal(size=n)).astype("f")
        mean, variance = map(np.asarray, moments(noise, y))
        want = oracle.exact(formula, x[mask], noise, y[mask], new)
        errors = (
            np.abs(mean - want.mean) / (0.75 * np.sqrt(want.variance)),
            np.abs(variance - want.variance) / (0.3 * want.variance + 4 * np.finfo("f").eps),
        )
        for error in errors:
            assert error.max() <= 1 or (noise < 1e-3 and np.isnan(error).all()), (noise, error)


def test_a_posterior_that_is_lost_in_rounding_names_the_remedy(rng):
    x = rng.uniform(0, 5, 1000).astype("f")
    y = (np.sin(x) + 0.01 * rng.normal(size=1000)).astype("f")
    with pytest.raises(RuntimeError, match=r"lost in rounding.*float64"):
        so.GaussianProcess(so.kernels.RBF(), x, 1e-4).condition(y)


@pytest.mark.full
def test_many_features_at_small_noise_are_not_refused(rng):
    x, new = (rng.normal(size=(n, 8)).astype("f") / 4 for n in (2000, 20))
    y = np.float32(np.sin(x.sum(1)) + 0.1 * rng.normal(size=2000))
    want = oracle.exact(oracle.matern, x, 1e-4, y, new)
    mean = so.GaussianProcess(oracle.MATERN[0], x, 1e-4).condition(y).mean(new)
    assert_allclose((mean - want.mean) / np.sqrt(want.variance), 0, atol=0.1)


@full
def test_interpolation_without_noise_still_runs():
    x = np.linspace(0, 5, 8, dtype="f")
    posterior = so.GaussianProcess(so.kernels.RBF(), x, 0.0).condition(np.sin(x))
    assert_allclose(posterior.mean(x), np.sin(x), atol=1e-5)
    assert_allclose(posterior.variance(x), 0, atol=1e-6)


@pytest.mark.full
def test_a_variance_by_inv_quad_keeps_its_digits(rng):
    x, new = rng.uniform(0, 5, 3000).astype("f"), np.linspace(0.2, 4.8, 20, dtype="f")
    k = oracle.RBF[0]
    forms = quick_jit(
        lambda: so.factorize(so.Kernel(k, x).add_diagonal(1e-3)).inv_quad(so.Kernel(k, x, new))
    )
    assert_allclose(1 - forms(), oracle.exact(oracle.RBF[1], x, 1e-3, x, new).variance, 0.15)


@full
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_trend_with_a_graph_predicts_from_nearby(by_hand):
    x, new = np.linspace(0, 10, 200, dtype="f"), np.float32([2.6, 9.3])
    k, y = so.kernels.Matern32(0.5) + so.kernels.Linear(), np.sin(3 * x)
    gp = so.GaussianProcess(
        (lambda a, b: k(a, b)) if by_hand else k, x, 0.01, graph=so.neighbors(x)
    )
    r = lambda a, b: 3**0.5 * np.abs(np.subtract.outer(a, b)) / 0.5
    formula = lambda a, b: (1 + r(a, b)) * np.exp(-r(a, b)) + np.outer(a, b)
    want, posterior = oracle.exact(formula, x, 0.01, y, new), gp.condition(y)
    assert_allclose(posterior.mean(new), want.mean, atol=0.005)
    assert_allclose(posterior.variance(new), want.variance, 0.03)


@full
def test_repeated_readings_count_as_one_neighbour(rng, x64):
    x, new = rng.permutation(np.repeat(np.linspace(0, 10, 40), 50)), np.array([2.7, 7.0])
    noise, mask = rng.uniform(0.01, 0.1, 2000), rng.random(2000) < 0.9
    y = np.sin(3 * x) + noise**0.5 * rng.normal(size=2000)
    posterior = so.GaussianProcess(oracle.MATERN[0], x, noise, mask=mask).condition(y)
    want = oracle.exact(oracle.matern, x[mask], noise[mask], y[mask], new)
    found = quick_jit(lambda: (posterior.mean(new, 40), posterior.variance(new, 40)))()
    assert_allclose(found, (want.mean, want.variance), 1e-7)


@pytest.mark.parametrize(
    ("kind", "n", "count"),
    [
        (so.kernels.RBF, 20, None),
        pytest.param(so.kernels.RBF, 20, 5, marks=full),
        pytest.param(so.kernels.Matern32, 300, None, marks=full),
        pytest.param(so.kernels.Linear, 100, None, marks=full),
    ],
)
def test_the_slope_of_a_variance_at_zero(kind, n, count):
    x, new = np.linspace(0, 5, n, dtype="f"), np.float32([1.0])

    def variance(v):
        posterior = so.GaussianProcess(kind(variance=v), x, 0.1).condition(np.sin(x))
        return posterior.variance(new, count)[0]

    assert_allclose(quick_jit(jax.grad(variance))(np.float32(0)), 1, 1e-4)


@full
@pytest.mark.parametrize("name", ["rough", "series", "trend, graph", "features, mask"])
def test_gradients_together_are_those_alone_for_noise_of_either_shape(name, x64):
    (k, _), n, uses = CASES[name]
    rng = np.random.default_rng(SEED)
    x, y = rng.uniform(0, 5, n), rng.normal(size=n)
    graph = so.neighbors(x, 5) if "graph" in uses else None
    args = [np.float64(1.3), x, np.float64(1e-3), y]

    def likelihood(scale, x, noise, y):
        return so.GaussianProcess(scale * k, x, noise, graph=graph).log_prob(y)

    vector = lambda scale, x, noise, y: likelihood(scale, x, jnp.full(n, noise), y)
    together = quick_jit(jax.grad(vector, range(4)))(*args)
    for i in (0, 2):
        assert_allclose(quick_jit(jax.grad(likelihood, i))(*args), together[i], 1e-7)
    value = quick_jit(likelihood)
    for i in (1, 3):
        step = 1e-7 * rng.normal(size=n)
        up, down = (value(*args[:i], args[i] + s * step, *args[i + 1 :]) for s in (1, -1))
        assert_allclose(together[i] @ step, (up - down) / 2, 1e-3)

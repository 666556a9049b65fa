"""What a process refuses, and what it takes without compiling again."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import structops as so
from tests.gp import oracle
from tests.release.helpers import saved, written

pytestmark = pytest.mark.usefixtures("quick_compile")
K, X, Y = oracle.MATERN[0], np.linspace(0, 5, 6, dtype="f"), np.ones(6, "f")
HOLED = np.where(np.arange(6) == 2, np.nan, Y)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"noise": Y[:, None]}, ValueError, r"noise must be a scalar or have shape \(6,\)"),
        ({"noise": np.eye(6)}, ValueError, r"noise .* but got shape \(6, 6\)"),
        ({"noise": Y[:5]}, ValueError, r"noise .* but got shape \(5,\)"),
        ({"noise": -0.1}, ValueError, "noise is a variance"),
        ({"mask": Y}, TypeError, "mask must hold booleans"),
        ({"mask": Y[:, None] > 0}, ValueError, r"mask must have shape \(6,\)"),
        ({"mean": Y}, ValueError, r"mean must .* but got shape \(6,\)"),
        ({"mean": lambda t: t[None]}, ValueError, r"mean must .* but got shape \(1,\)"),
        ({"graph": 20}, TypeError, "graph must come from so.neighbors"),
        ({"solver": "cg"}, TypeError, "solver must be"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        so.GaussianProcess(**{"k": K, "x": X, "noise": 0.1} | changes)


def test_a_graph_must_fit_and_takes_no_mask():
    with pytest.raises(ValueError, match="mask must be None where there is a graph"):
        so.GaussianProcess(K, X, 0.1, mask=Y > 0, graph=so.neighbors(X, 2))
    with pytest.raises(ValueError, match="each of the 6 targets, but has 5"):
        so.GaussianProcess(K, X, 0.1, graph=so.neighbors(X[:5], 2))


def test_bad_targets_and_new_points_are_named():
    gp = so.GaussianProcess(K, X, 0.1)
    for method in (gp.log_prob, gp.condition):
        with pytest.raises(ValueError, match=r"mask=.* got nan at index 2"):
            method(HOLED)
        with pytest.raises(ValueError, match=r"y must have shape \(..., 6\)"):
            method(Y[:, None])
    with pytest.raises(RuntimeError, match="mask="):
        jax.block_until_ready(jax.jit(lambda y: gp.log_prob(y))(HOLED))
    posterior = gp.condition(Y)
    with pytest.raises(ValueError, match=r"new must have shape \(m,\)"):
        posterior.mean(X[:, None])
    with pytest.raises(ValueError, match="neighbors must be at least 1"):
        posterior.variance(X, neighbors=0)
    with pytest.raises(TypeError, match="key must be one key"):
        posterior.sample(X, None)


def test_integer_points_are_never_reached_by_rounding():
    x = np.arange(6)
    posterior = so.GaussianProcess(K, x, 0.1, lambda t: t / 2).condition(Y)
    want = oracle.exact(oracle.matern, x, 0.1, Y - x / 2, X + 0.5).mean + (X + 0.5) / 2
    assert_allclose(posterior.mean(X + 0.5), want, 1e-5)
    posterior = so.GaussianProcess(lambda a, b: jnp.eye(6)[a, b], x, 0.1).condition(Y)
    with pytest.raises(TypeError, match="new must hold integers"):
        posterior.mean(X + 0.5)


def test_data_grows_within_one_compilation():
    traces = []

    @jax.jit
    def predict(count):
        traces.append(count)
        gp = so.GaussianProcess(K, X, 0.1, mask=jnp.arange(6) < count)
        return gp.log_prob(HOLED), gp.condition(HOLED).variance(X)

    for count in range(3):
        want = oracle.exact(oracle.matern, X[:count], 0.1, Y[:count], X)
        log_prob, variance = predict(count)
        assert_allclose([log_prob, *variance], [want.log_prob, *want.variance], 1e-5, 1e-6)
    assert len(traces) == 1


def test_julian_dates_keep_their_digits(rng):
    t = 2459000.5 + np.sort(rng.uniform(0, 3000, 200))
    k, y, new = so.kernels.Periodic(period=0.7), np.sin(2 * np.pi * (t - t[0]) / 0.7), t[:3] + 0.1
    dense = lambda a: np.exp(-2 * np.sin(np.pi * (a[:, None] - t) / 0.7) ** 2)
    a = dense(t) + 0.01 * np.eye(200)
    weights = np.linalg.solve(a, y)
    expected = -(y @ weights + np.linalg.slogdet(2 * np.pi * a)[1]) / 2
    gp = so.GaussianProcess(k, t, 0.01)
    assert_allclose(gp.log_prob(y), expected, atol=0.1)
    posterior = gp.condition(y)
    assert_allclose(posterior.mean(new), dense(new) @ weights, atol=2e-3)
    for refused in (
        lambda: posterior.mean(jnp.asarray(new)),
        lambda: so.GaussianProcess(k, t, 0.01, mean=jnp.sin),
        lambda: so.GaussianProcess(k, t.astype("f"), 0.01).condition(y).mean(new),
    ):
        with pytest.raises(ValueError, match="Subtract an origin"):
            refused()
    seen = np.arange(200) > 0
    masked = so.GaussianProcess(k, np.where(seen, t, 1e60), 0.01, mask=seen)
    assert_allclose(masked.covariance.to_dense()[1:, 1:], a[1:, 1:], atol=2e-3)


@pytest.mark.full(optimized=False)
def test_a_saved_process_reads_new_points_as_it_did():
    build = lambda x: so.GaussianProcess(so.kernels.RBF(), x, 0.1).condition(X)
    t = 2.0**20 + np.arange(6) + 0.01
    a = np.exp(-(np.subtract.outer(t, t) ** 2) / 2)
    expected = a @ np.linalg.solve(a + 0.1 * np.eye(6), X)
    moved, plain = build(t), build(t.astype("f"))  # Which has no origin, as in version 2.
    for x in (t, t + 1000, np.zeros(6)):
        assert_allclose(so.load(written(moved), build(x)).mean(t), expected, atol=1e-4)
    for write in (written, saved):
        assert_allclose(so.load(write(plain), moved).mean(t.astype("f")), expected, atol=1e-4)
    assert_allclose(so.load(saved(moved), moved).mean(t), expected, atol=1e-4)
    with pytest.raises(RuntimeError, match="holds the leaves of one with another"):
        eqx.tree_deserialise_leaves(saved(moved), build(t + 1000)).mean(t)
    with pytest.raises(ValueError, match="file"):
        so.load(saved(moved), build(np.zeros(6)))

    table = pd.DataFrame({"a": X, "b": X**2})
    loaded = so.load(written(build(table)), build(table[["b", "a"]]))
    assert_allclose(loaded.mean(table[["b", "a"]]), build(table).mean(table), atol=1e-5)


def test_new_points_are_matched_by_name_and_must_fit():
    table = pd.DataFrame({"a": X, "b": X**2})
    posterior = so.GaussianProcess(so.kernels.RBF(), table, 1e-5).condition(X)
    assert_allclose(posterior.mean(table[["b", "a"]]), X, atol=1e-3)
    with pytest.raises(ValueError, match="new must have the columns of x"):
        posterior.mean(table.rename(columns={"b": "c"}))
    eye = jnp.eye(256)
    gp = so.GaussianProcess(lambda a, b: eye[a, b], np.arange(6, dtype=np.uint8), 0.1)
    with pytest.raises(ValueError, match="new holds 257, which does not fit uint8"):
        gp.condition(Y).mean(np.array([257]))


@pytest.mark.full(optimized=False)
def test_dates_have_an_origin_only_if_they_need_one():
    days, k = 2459000.5 + np.arange(6), so.kernels.RBF(3.0)
    assert np.array_equal(so.Kernel(k, days).x, days)
    first, second = (so.GaussianProcess(k, days + shift, 0.1).condition(X) for shift in (0, 30))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert_allclose(jax.jit(lambda p, new: p.mean(new))(first, days), second.mean(days + 30), 1e-5)
    years = 2015 + np.arange(1000) / 365.25
    entry = so.Kernel(so.kernels.Matern12(0.02), years)[900, 901]
    assert_allclose(entry, np.exp(-1 / 365.25 / 0.02), 2e-5)


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize(("n", "noise"), [(9, 0.0), (9, 1e-6), (30, 0.01)])
def test_the_unit_of_the_targets_is_no_reason_to_refuse(n, noise):
    x = np.linspace(0, 5, n)
    a = np.exp(-(np.subtract.outer(x, x) ** 2) / 2)
    expected = a @ np.linalg.solve(a + noise * np.eye(n), np.sin(x))
    posterior = so.GaussianProcess(so.kernels.RBF(), x, noise).condition(1e4 * np.sin(x))
    assert_allclose(posterior.mean(x) / 1e4, expected, atol=1e-4)
    assert_allclose(posterior.mean(x, neighbors=n) / 1e4, expected, atol=1e-4)

"""`so.gp.fit`, against the restricted likelihood in NumPy, maximised by SciPy."""

import datetime
import functools
import io
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import structops as so
from structops.gp._fit.ascent import ascend
from structops.gp._fit.fit import Sizes
from structops.gp._fit.graphs import rates_of
from structops.gp._fit.tables import Reader
from structops.kernels import RBF, Constant, Coregion, Cosine, Linear, Matern32, StateSpace

slow = pytest.mark.full(optimized=False)
fit = functools.partial(so.gp.fit, progress=False)


@pytest.fixture
def unpredicted(monkeypatch):
    """Don't compile predictions ahead, for a test that makes none."""
    monkeypatch.setattr("structops.gp._fit.fit._DENSE", Sizes(800, 400, 0))


def matern(a, b, lengthscale, variance):
    a, b = (np.reshape(x, (len(x), -1)) for x in (a, b))
    r = 3**0.5 * np.linalg.norm((a[:, None] - b) / lengthscale, axis=-1)
    return variance * (1 + r) * np.exp(-r)


def restricted(a, y, h=None):
    h = np.ones((len(y), 1)) if h is None else h
    gram = h.T @ np.linalg.solve(a, h)
    left = y - h @ np.linalg.solve(gram, h.T @ np.linalg.solve(a, y))
    logdets = np.linalg.slogdet(a)[1] + np.linalg.slogdet(gram / (2 * np.pi))[1]
    return -(left @ np.linalg.solve(a, left) + logdets + len(y) * np.log(2 * np.pi)) / 2


def maximum(covariance, truth, y, h=None):
    """The most that the likelihood reaches from the true parameters, and where."""
    loss = lambda u: -restricted(covariance(*np.exp(u)), y, h)
    found = scipy.optimize.minimize(loss, np.log(truth), method="BFGS", jac="3-point")
    return -found.fun, np.exp(found.x)


def draw(a, seed=0):
    return np.linalg.cholesky(a) @ np.random.default_rng(seed).normal(size=len(a))


T = np.sort(np.random.default_rng(1).choice(400, 60, replace=False)).astype(float)
SERIES = lambda lengthscale, variance, noise: (
    matern(T, T, lengthscale, variance) + noise * np.eye(60)
)
Y = draw(SERIES(30, 1, 0.04))


@functools.cache
def best():
    return maximum(SERIES, [30, 1, 0.04], Y)


@pytest.mark.parametrize(
    ("unit", "scale", "offset"), [(1, 1, 0), (1e-6, 1e-9, 0), (1e5, 1e7, 3e9), (1, 1e-3, 1e6)]
)
def test_any_scale_gives_the_same_maximum_and_kriging(unit, scale, offset):
    value, (lengthscale, variance, noise) = best()
    x, new = unit * (T + 1e6), np.array([-40.0, 3.5, 200.2])
    fitted = fit(Matern32(), x, offset + scale * Y)
    assert_allclose(fitted.log_prob + 59 * np.log(scale), value, atol=1e-3)
    found = (
        fitted.kernel.lengthscale / unit,
        fitted.kernel.variance / scale**2,
        fitted.noise / scale**2,
    )
    assert_allclose(found, best()[1], rtol=0.02)
    assert fitted.kernel.variance.dtype == np.float32 and not jax.config.jax_enable_x64

    # Ordinary kriging, with its Lagrange multiplier.
    system = np.block([[SERIES(lengthscale, variance, noise), np.ones((60, 1))], [np.ones(60), 0]])
    cross = np.vstack([matern(T, new, lengthscale, variance), np.ones(3)])
    weights = np.linalg.solve(system, cross)
    mean, sd = fitted.predict(unit * (new + 1e6))
    assert_allclose((mean - offset) / scale, Y @ weights[:-1], atol=3e-3)
    assert_allclose(sd / scale, np.sqrt(variance - (weights * cross).sum(0)), rtol=0.01)


def test_a_start_of_no_variance_and_lists_with_gaps():
    fitted = fit(Matern32(-1.0, 0.0), [*T, None, 1.0], [*Y, 1.0, pd.NA])
    assert_allclose([fitted.kernel.lengthscale, fitted.kernel.variance], best()[1][:2], rtol=0.02)
    with pytest.raises(ValueError, match=r"new must .* but got shape \(2, 3\)"):
        fitted.predict(np.ones((2, 3)))


def test_a_graph_measures_only_what_the_kernel_reads(rng):
    points = {"day": T, "height": 100 * Y, "place": rng.uniform(size=(60, 2)), "task": T // 200}
    k = Matern32(0.5).on("place") * RBF(50.0).on("day") * Coregion(np.eye(2)).on("task")
    assert_allclose(rates_of(k + Linear().on("height"), points, True), [0.01, 0, 1, 1, 0])
    own = lambda a, b: jnp.exp(-abs(a["day"] - b["day"]))
    assert rates_of(own, points, True).tolist() == [1, 0, 0, 0, 0]


def test_a_frame_with_dates_and_gaps(capsys):
    days = np.append(T - T[0], [50, np.nan, 70])
    dates = pd.Timestamp("1990-03-01") + pd.to_timedelta(days, "D")
    ppm = pd.Series([*(Y + 300), pd.NA, 5.0, None], dtype="Float64", name="ppm")
    fitted = so.gp.fit(Matern32(), dates, ppm)
    assert "Compiling" in capsys.readouterr().err
    assert_allclose(fitted.log_prob, best()[0], atol=1e-3)
    assert_allclose(fitted.kernel.lengthscale, best()[1][0], rtol=0.02)
    expected = fit(Matern32(), days[:60], Y + 300).predict([1.0, np.nan, 31.0, 2.5])
    written = ["1990-03-02", None, "1990-04-01", "1990-03-03T12"]
    for new in (
        written,
        np.array(written, "datetime64[h]"),
        pd.to_datetime(written, format="ISO8601"),
    ):
        assert_allclose(fitted.predict(new), expected, rtol=1e-9)
    assert_allclose(pickle.loads(pickle.dumps(fitted)).predict(written), expected, rtol=1e-9)
    with pytest.raises(TypeError, match="new must hold dates, as x does, but got numbers"):
        fitted.predict([1990.5])
    for text in (
        "60 observations (3 more missing)",
        "days from 1990-03-01",
        "Matern32  lengthscale  ",
    ):
        assert text in str(fitted)


@pytest.mark.parametrize(
    "x",
    [
        [datetime.date(2001, 1, 1), datetime.date(2001, 2, 1)],
        pd.period_range("2001-01", periods=2, freq="M"),
        pd.Series(pd.to_datetime(["2001-01-01", "2001-02-01"])).dt.tz_localize("Asia/Tokyo"),
        np.array(["2001-01", "2001-02"], "datetime64[M]"),
        np.array(["2001-01-01", "2001-02-01"], ">M8[ns]"),
        pd.to_timedelta([0, 744], "h"),
        pd.DataFrame({"t": pd.to_datetime(["2001-01-01", "2001-02-01"])}),
    ],
)
def test_times_count_days(x):
    assert Reader.choices(x)[0].read(x, "x")[0].ravel().tolist() == [0, 31]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": np.full(60, 0.1)}, "y is constant: all its 60 observed values are 0.1"),
        ({"y": np.full(60, np.nan)}, "y has nothing to fit: it is all missing"),
        ({"y": pd.Series([None] * 60)}, "all missing"),
        ({"y": np.r_[1.0, 2.0, [np.nan] * 58]}, "at least 3 observed values"),
        ({"y": np.r_[Y[:59], np.inf]}, "y must be finite, .* got inf in row 59"),
        ({"y": Y[:59]}, "a row for each of the 60 points"),
        ({"y": np.c_[Y, Y]}, "a column for each of k's outputs, 1 in all"),
        ({"y": ["a"] * 60}, "y must be an array of real numbers"),
        ({"x": np.ones((2, 60, 1))}, r"x must have the shape \(n,\) or \(n, d\)"),
        ({"x": np.ones(60)}, "x must hold points that differ"),
        ({"x": pd.Series(T), "y": pd.Series(Y)[::-1]}, "same labels in different orders"),
        ({"x": ["a", "b"] * 30}, "x holds labels"),
        ({"y": 3 + T / 7, "trend": lambda t: jnp.array([1, t])}, "y less its trend is constant"),
        ({"trend": lambda t: jnp.array([t, 2 * t])}, "must be linearly independent"),
        ({"fixed": "period"}, r"among \['lengthscale', 'variance'\], but got 'period'"),
        ({"graph": "near"}, "graph must be a graph or an integer"),
        ({"max_steps": 1}, "has not converged: within max_steps=1"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        fit(**{"k": Matern32(), "x": T, "y": Y} | changes)


@slow
def test_too_many_points_are_refused(rng):
    with pytest.raises(ValueError, match=r"x has 20,000 points, .* Pass graph=20"):
        fit(RBF(), rng.uniform(size=(20_000, 2)), rng.normal(size=20_000))


def test_it_runs_outside_jit():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda y: fit(Matern32(), T, y).noise)(Y)


def test_the_ascent_avoids_what_is_not_finite_and_knows_when_there_is_no_top():
    def valley(u):
        value = -scipy.optimize.rosen(u) if u[1] > -0.1 else np.nan
        return value, -scipy.optimize.rosen_der(u)

    found = ascend(valley, np.array([-1.2, 1.0]), 100)
    assert found.converged and found.point.value > -1e-4
    wall = lambda u: (u[0] if u[0] < 3 else np.nan, np.ones(1))
    assert not ascend(wall, np.zeros(1), 100).converged


@slow
def test_predictions_compose_and_a_fit_is_saved():
    fitted, new, file = fit(Matern32(), T, Y), np.array([10.0, 55.5]), io.BytesIO()
    assert_allclose(jax.jit(fitted.predict)(new), fitted.predict(new), atol=1e-4)
    slope = (fitted.predict(new + 1e-4)[0] - fitted.predict(new)[0]) / 1e-4
    assert_allclose(jax.vmap(jax.grad(lambda t: fitted.predict(t)[0][0]))(new), slope, atol=1e-4)
    so.save(file, fitted)
    loaded = so.load(io.BytesIO(file.getvalue()), fit(Matern32(), T + 1, Y[::-1]))
    assert_allclose(loaded.predict(new), fitted.predict(new), rtol=1e-12)
    assert str(loaded) == str(fitted)

    ax = so.plot(fitted, ax=Figure().subplots(), new=[500.0], max_size=8)
    t, line = ax.lines[0].get_data()
    assert (t[0], t[-1]) == (T[0], 500) and len(ax.collections) == 2
    assert_allclose(line, fitted.predict(t)[0])


@slow
def test_targets_without_noise_are_interpolated():
    new = T[:-1] + 0.5
    for f in (lambda t: np.sin(t / 40), lambda t: t / 400 + 1):
        assert_allclose(fit(RBF(), T, f(T)).predict(new)[0], f(new), atol=1e-4)


@slow
def test_a_map_with_a_trend_and_a_graph_over_gaps(rng):
    x = rng.uniform(size=(35, 2)) * [3, 1] + [-95, 37]
    covariance = lambda *p: matern(x[5:], x[5:], np.array(p[:2]), p[2]) + p[3] * np.eye(30)
    y = np.r_[[np.nan] * 5, 4 * x[5:, 0] + draw(covariance(0.8, 0.3, 2, 0.05))]
    h = np.c_[np.ones(30), x[5:]]
    value, found = maximum(covariance, [0.8, 0.3, 2, 0.05], y[5:], h)
    frame, plane = pd.DataFrame(x, columns=["lon", "lat"]), lambda p: jnp.append(1.0, p)
    fitted = fit(Matern32([1.0, 1.0]), frame, y, plane, so.neighbors(x, m=29))
    assert_allclose(fitted.log_prob, value, atol=1e-3)
    solved = np.linalg.solve(covariance(*found), h)
    assert_allclose(fitted.coefficients()[1], np.linalg.inv(h.T @ solved), rtol=0.05)
    axes = so.plot(fitted, ax=Figure().subplots(1, 2), max_size=10)
    corner = pd.DataFrame({"lat": [x[5:, 1].min()] * 16, "lon": x[5:, 0].max(), "other": "a"})
    drawn = [ax.collections[0].get_array()[0, -1] for ax in axes]
    assert_allclose(drawn, np.array(fitted.predict(corner))[:, 0])
    assert axes[0].get_xlabel() == "lon"


@slow
def test_neighbours_are_chosen_by_the_fitted_lengthscales(rng, monkeypatch):
    monkeypatch.setattr("structops.gp._fit.fit._GRAPH", Sizes(4000, 2000, 0))
    x = rng.uniform(size=(150, 2)) * [1, 3650]
    covariance = lambda *p: matern(x, x, np.array(p[:2]), p[2]) + p[3] * np.eye(150)
    y = draw(covariance(*(truth := [0.05, 5000, 1, 0.01])))
    fitted = fit(Matern32([1.0, 1.0]), x, y, graph=8)
    assert_allclose(fitted.log_prob, maximum(covariance, truth, y)[0], atol=2)


@slow
def test_a_cycle_is_found_and_terms_that_start_alike_part(unpredicted):
    def covariance(trend, variance, drift, cycle, period, noise):
        wave = np.cos(2 * np.pi * (T[:, None] - T) / period)
        return SERIES(trend, variance, noise) + matern(T, T, drift, cycle) * wave

    truth = [150, 4, 500, 1, 37, 0.01]
    y = draw(covariance(*truth), seed=3)
    fitted = fit(Matern32() + 2.0 * Matern32() * Cosine(), T, y)
    assert fitted.log_prob > maximum(covariance, truth, y)[0] - 1e-2
    spare = fitted.kernel.right.left.right, fitted.kernel.right.right
    assert [factor.variance for factor in spare] == [1, 1]


@slow
def test_a_users_module_with_sizes_and_signed_numbers(unpredicted):
    class Own(eqx.Module):
        log_lengthscale: jax.Array
        variance: float

        def __call__(self, a, b):
            r = 3**0.5 * jnp.abs(a - b) / jnp.exp(self.log_lengthscale)
            return self.variance * (1 + r) * jnp.exp(-r)

    fitted = fit(Own(jnp.array(0.5), 1.0), T / 1000, Y * 1000)
    found = np.exp(fitted.kernel.log_lengthscale) * 1000, fitted.kernel.variance / 1e6
    assert_allclose(found, best()[1][:2], rtol=0.02)


@slow
def test_bands_by_name_may_correlate_negatively(rng):
    band = np.arange(60) % 2

    def covariance(lengthscale, a, b, angle, noise):
        matrix = np.array([[a, (a * b) ** 0.5 * np.cos(angle)], [0, b]])
        matrix[1, 0] = matrix[0, 1]
        return matern(T, T, lengthscale, matrix[np.ix_(band, band)]) + noise * np.eye(60)

    y = draw(covariance(*(truth := [40, 1, 25, 2.8, 0.01])))
    frame = pd.DataFrame({"t": T, "band": np.array(["g", "r"])[band]})
    fitted = fit(Matern32().on("t") * Coregion(np.ones((2, 2))).on("band"), frame, y)
    assert_allclose(fitted.log_prob, maximum(covariance, truth, y)[0], atol=2e-3)
    assert fitted.kernel.right.kernel.matrix[0, 1] < 0
    ax = so.plot(fitted, ax=Figure().subplots(), max_size=8)
    t, line = ax.lines[2].get_data()
    assert_allclose(line, fitted.predict({"t": t, "band": ["r"] * len(t)})[0])


@slow
def test_a_state_space_kernel_fits_its_transition(unpredicted):
    decay = jax.tree_util.Partial(lambda rate, gap: jnp.exp(-rate * gap).reshape(1, 1), 1.0)
    covariance = lambda rate, a, b: a * np.exp(-rate * abs(T[:, None] - T)) + b * np.eye(60)
    y = draw(covariance(0.01, 900, 100))
    fitted = fit(StateSpace(decay, np.eye(1), np.ones(1)), T, y)
    assert_allclose(fitted.log_prob, maximum(covariance, [0.01, 900, 100], y)[0], atol=2e-3)


@slow
def test_outputs_with_gaps_have_a_noise_each():
    mixing = np.array([[1.0, -0.9], [-0.9, 1.0]])
    covariance = lambda s, v, *noise: np.kron(matern(T, T, s, v), mixing) + np.diag(noise * 60)
    y = draw(covariance(30, 4, 0.01, 0.5))
    y[:40:2] = np.nan
    seen = np.isfinite(y)
    observed = lambda *p: covariance(*p)[np.ix_(seen, seen)]
    value, found = maximum(observed, [30, 4, 0.01, 0.5], y[seen], np.tile(np.eye(2), (60, 1))[seen])
    fitted = fit(Matern32() * (lambda a, b: jnp.asarray(mixing)), T, y.reshape(60, 2))
    assert_allclose(fitted.log_prob, value, atol=2e-3)
    assert_allclose(fitted.noise, found[2:], rtol=0.05)
    assert fitted.predict([1.0, 2.0, 3.0])[1].shape == (3, 2)


@slow
def test_starts_are_compared_on_a_part_of_many_points(monkeypatch):
    monkeypatch.setattr("structops.gp._fit.fit._DENSE", Sizes(50, 32, 0))
    assert_allclose(fit(Matern32(), T, Y).log_prob, best()[0], atol=1e-3)


@slow
def test_radon_reaches_the_reml_criterion_of_lme4(data_dir, unpredicted):
    homes = pd.read_csv(data_dir / "radon_mn.csv")
    y = np.log(homes["activity"].replace(0, 0.1))
    k = Constant() * (lambda a, b: jnp.asarray(a["county"] == b["county"], float))
    fitted = fit(k, homes[["county", "floor"]], y, lambda p: [1.0, p["floor"]])
    assert_allclose(-2 * fitted.log_prob, 2171.305, atol=2e-3)

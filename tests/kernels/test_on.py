"""`k.on(...)`, `Coregion` and `StateSpace`: their entries, routes, guards and errors."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import structops as so
from structops.kernels import RBF, Coregion, Linear, Matern12, Matern32, Periodic, StateSpace
from tests.linalg.series import matern

pytestmark = pytest.mark.usefixtures("quick_compile")

RNG = np.random.default_rng(0)
X, BAND = RNG.normal(size=(12, 3)).astype("f"), np.arange(12) % 3
B = np.array([[1.0, 0.5, -0.2], [0.5, 2.0, 0.3], [-0.2, 0.3, 0.7]], "f")
lags = lambda a: a[:, None] - a


def decay(rate):
    return StateSpace(lambda gap: jnp.exp(-rate * gap)[None, None], np.eye(1, dtype="f"), [1.0])


def test_fields_features_and_columns_give_one_matrix():
    radial = np.exp(-(lags(X[:, 0]) ** 2 + lags(X[:, 2]) ** 2 / 4) / 2)
    expected = (2 * radial + np.outer(X[:, 1], X[:, 1])) * B[BAND][:, BAND]
    of = lambda two, one, band: (2 * RBF([1, 2]).on(two) + Linear().on(one)) * Coregion(B).on(band)
    named, fields = of(["a", "c"], "b", "band"), dict(zip("abc", X.T, strict=True), band=BAND)
    nested = (2 * RBF([1, 2]).on([0, -1]) + Linear().on(1)).on("x") * Coregion(B).on("band")
    for k, x in [
        (named, fields),
        (named, pd.DataFrame(fields)),
        (nested, {"x": X, "band": BAND}),
        (of([0, 2], 1, 3), np.c_[X, BAND]),
    ]:
        np.testing.assert_allclose(so.Kernel(k, x).to_dense(), expected, atol=1e-5)
    point = lambda i: {name: field[i] for name, field in fields.items()}
    np.testing.assert_allclose(named(point(1), point(5)), expected[1, 5], rtol=1e-5)


def test_a_function_in_a_sum_gets_the_same_part():
    k = (RBF() + (lambda a, b: a * b)).on("t")
    expected = np.exp(-(lags(X[:, 0]) ** 2) / 2) + np.outer(X[:, 0], X[:, 0])
    found = so.Kernel(k, {"t": X[:, 0], "band": BAND}) @ X[:, 1]
    np.testing.assert_allclose(found, expected @ X[:, 1], atol=1e-5)


def test_many_tasks():
    w, tasks = RNG.normal(size=(70, 2)).astype("f"), np.array([69, 0, 5, 5])
    found = so.Kernel(Coregion(w @ w.T), tasks).to_dense()
    np.testing.assert_allclose(found, w[tasks] @ w[tasks].T, atol=1e-6)


def test_the_fast_routes_are_kept():
    n = 1000
    x = {"t": np.arange(n, dtype="f"), "band": np.arange(n) % 3, "x": np.ones((n, 5), "f")}
    method = lambda k, x=x: so.explain(so.Kernel(k, x).add_diagonal(0.1))
    series = Matern32().on("t") * Coregion(B).on("band")
    assert "state of 7" in method(series + decay(0.5).on("t"))
    assert "state of 2" in method(Matern32().on(3), x["x"])
    assert "rank 5" in method(Linear().on("x"))
    assert all(
        name in method(series + Linear().on([0, 2]).on("x")) for name in ("rank 2", "Kalman")
    )
    assert "Kalman" not in method(Matern32().on("t") + Matern32().on(0).on("x"))
    assert "Kalman" not in method(Matern32().on("x"))


def test_dates_keep_their_digits_beside_features_that_must_not_move():
    hours, large = 2459000.5 + np.arange(12) / 24, 40000.1 + np.arange(12)
    expected = matern(3, lags(hours), 0.1) * B[BAND][:, BAND] + 1e-9 * np.outer(large, large)
    of = lambda t, band, x: Matern32(0.1).on(t) * Coregion(B).on(band) + Linear(1e-9).on(x)
    for k, x in [
        (of("t", "band", "x"), {"t": hours, "band": BAND, "x": large}),
        (of(0, 1, 2), np.c_[hours, BAND, large]),
    ]:
        np.testing.assert_allclose(so.Kernel(k, x).to_dense(), expected, atol=1e-5)
    seconds = 1.7e9 + np.repeat(np.linspace(0, 3e7, 50), 2) + np.tile([0, 0.5], 50)
    for k in (RBF(1.0), Periodic(period=3.0), decay(1.0)):
        with pytest.raises(ValueError, match="more digits"):
            so.Kernel(k.on("t"), {"t": seconds, "band": np.zeros(100, int)})


@pytest.mark.parametrize("wrong", [3, -1, 0.5])
def test_indices_out_of_range_are_refused(wrong):
    band = np.array([0, wrong, 1])
    with pytest.raises(ValueError, match=f"from 0 to 2.*got {wrong}"):
        so.Kernel(Coregion(B), np.zeros(2, band.dtype), band)
    with pytest.raises(ValueError, match="from 0 to 2"):
        Coregion(B)(0, wrong)


def test_traced_indices_are_refused_unless_they_are_unused():
    k, band = Coregion(B), np.array([0, 1, 7])
    diagonal = lambda band: so.Kernel(k, band).diagonal()
    with pytest.raises(RuntimeError, match="from 0 to 2"):
        jax.jit(diagonal)(band).block_until_ready()
    so.Kernel(k, so.Ragged.from_lengths(band, [1, 1]))
    so.GaussianProcess(k, band, 0.1, mask=band < 3)
    with pytest.raises(ValueError, match="from 0 to 2"):
        so.Kernel(k, so.Ragged.from_lengths(band, [1, 2]))


def test_bad_arguments_are_named():
    t, eye = X[:, 0], np.eye(2, dtype="f")
    bell = lambda gap: jnp.exp(-gap * gap) * eye
    for error, words, call in [
        (TypeError, "where must be", lambda: RBF().on(0.5)),
        (TypeError, "where must be", lambda: RBF().on([])),
        (TypeError, "where must be", lambda: RBF().on([True, False])),
        (TypeError, "dict or a DataFrame", lambda: so.Kernel(RBF().on("t"), X)),
        (TypeError, r"k.on\('t'\)", lambda: so.Kernel(RBF(), {"t": t})),
        (ValueError, "out of range", lambda: so.Kernel(RBF().on([0, 3]), X)),
        (ValueError, "must name fields", lambda: so.Kernel(RBF().on("time"), {"t": t})),
        (ValueError, "must name columns", lambda: so.Kernel(RBF().on("a"), pd.DataFrame({"t": t}))),
        (ValueError, "lengthscale must", lambda: so.Kernel(RBF([1, 1, 1]).on([0, 1]), X)),
        (ValueError, r"shape \(p, p\)", lambda: Coregion(X)),
        (ValueError, "symmetric", lambda: so.Kernel(Coregion(np.tril(B)), BAND)),
        (ValueError, "one feature", lambda: so.Kernel(Coregion(B), X)),
        (TypeError, "function of a gap", lambda: StateSpace(eye, eye, eye[0])),
        (ValueError, r"\(d, d\) and \(d,\)", lambda: StateSpace(bell, B, eye[0])),
        (ValueError, "must return", lambda: so.Kernel(StateSpace(bell, B, B[0]), t)),
        (ValueError, "has no state", lambda: so.Kernel(StateSpace(bell, eye, eye[0]), t)),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.full(optimized=False)
def test_a_state_space_kernel_has_the_derivatives_of_the_built_in_one():
    t = np.array([0.0, 0.0, 0.4, 2.0], "f")
    total = lambda k, t: X[:4, 0] @ so.Kernel(k, t).to_dense() @ X[:4, 1]
    slopes = lambda of: jax.jit(jax.grad(lambda p, t: total(of(p), t), (0, 1)))(0.7, t)
    for found, right in zip(slopes(decay), slopes(lambda p: Matern12(1 / p)), strict=True):
        np.testing.assert_allclose(found, right, atol=1e-6)


@pytest.mark.full(optimized=False)
def test_saving_and_loading():
    x = {"t": X[:, 0], "other": X[:, 1], "band": BAND}

    def model(scale, field="t"):
        k = decay(jnp.asarray(scale)).on("t") * Coregion(scale * B).on("band")
        return so.Kernel(k + so.kernels.Matern(scale).on(field), x)

    so.save(file := io.BytesIO(), model(2.0))
    load = lambda like: so.load(io.BytesIO(file.getvalue()), like)
    for found, saved in zip(*map(jax.tree.leaves, (load(model(1.0)), model(2.0))), strict=True):
        np.testing.assert_array_equal(found, saved)
    with pytest.raises(ValueError, match="another model"):
        load(model(1.0, "other"))
    so.save(file := io.BytesIO(), decay(2.0).on("t"))
    with pytest.raises(ValueError, match="another model"):
        load(decay(3.0).on("t"))

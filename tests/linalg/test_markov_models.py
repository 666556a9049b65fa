"""Several bands, and a state-space kernel of one's own, by the Kalman filter, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from structops.kernels import Coregion, Cosine, Linear, Matern12, Matern32, StateSpace
from tests.linalg.series import awkward_times, likelihood, matern, slope

pytestmark = pytest.mark.usefixtures("unoptimised", "x64")
full = pytest.mark.full(optimized=False)

N, RNG = 301, np.random.default_rng(0)
T, BAND, Y = awkward_times(N).round(3) % 100, RNG.integers(0, 3, N), RNG.normal(size=N)
X, NEW = {"t": T, "band": BAND}, {"t": np.r_[T[:4], np.linspace(-1, 16, 9)], "band": BAND[-13:]}
W = RNG.normal(size=(3, 2))
P = {"scale": 0.7, "b": W @ W.T, "h": np.array([0.8, 0.3])}  # The bands have rank 2.


def own(scale, h, xp=jnp):
    """The matrices of a Matérn-3/2 process and its slope."""
    rate = 3**0.5 / scale
    move = lambda g: (
        xp.exp(-rate * g) * xp.array([[1 + rate * g, g], [-(rate**2) * g, 1 - rate * g]])
    )
    return move, xp.diag(xp.array([1, rate**2])), h


def own_matrix(scale, h, lag):
    move, stationary, _ = own(scale, h, np)
    return np.einsum("i,ijab,j->ab", h, move(np.abs(lag)), stationary @ h)


# Each is a function of the parameters: as a kernel, and of the lags and the bands' covariances.
MODELS = {
    "bands": (
        lambda p: Matern32(p["scale"]).on("t") * Coregion(p["b"]).on("band"),
        lambda p, lag, b: matern(3, lag, p["scale"]) * b,
    ),
    "own": (
        lambda p: StateSpace(*own(p["scale"], p["h"])).on("t"),
        lambda p, lag, b: own_matrix(p["scale"], p["h"], lag),
    ),
    "mixed": (
        lambda p: (
            Coregion(p["b"]).on("band") * (Matern12(p["scale"]).on("t") + 0.5)
            + (StateSpace(*own(2 * p["scale"], p["h"])) * Cosine(3.0)).on("t")
        ),
        lambda p, lag, b: (
            b * (matern(1, lag, p["scale"]) + 0.5)
            + own_matrix(2 * p["scale"], p["h"], lag) * np.cos(2 * np.pi * lag / 3)
        ),
    ),
    "own bands": (
        lambda p: StateSpace(*own(p["scale"], p["h"])).on("t") * Coregion(p["b"]).on("band"),
        lambda p, lag, b: own_matrix(p["scale"], p["h"], lag) * b,
    ),
}


def matrix(name, p, x, y):
    return MODELS[name][1](p, x["t"][:, None] - y["t"], p["b"][x["band"]][:, y["band"]])


@pytest.mark.parametrize(
    "name", ["bands", *(pytest.param(n, marks=full) for n in ("own", "mixed"))]
)
def test_likelihood_and_gradients(name):
    op = lambda p: so.Kernel(MODELS[name][0](p), X | {"t": p["t"]}).add_diagonal(0.1)
    p = P | {"t": T}
    value, gradient = jax.jit(jax.value_and_grad(lambda p: sum(so.inv_quad_logdet(op(p), Y))))(p)

    def dense(p):
        x = X | {"t": p["t"]}
        return sum(likelihood(matrix(name, p, x, x) + 0.1 * np.eye(N), Y))

    np.testing.assert_allclose(value, dense(p), rtol=1e-10)
    for key, at in p.items():  # At equal times, a central difference gives a kink the slope 0.
        direction = np.random.default_rng(1).normal(size=np.shape(at))
        direction = direction + direction.T if key == "b" else direction
        expected = slope(lambda a, key=key: dense(p | {key: a}), at, direction, 1e-7)
        np.testing.assert_allclose(np.sum(gradient[key] * direction), expected, 1e-4, 1e-4)


@full
def test_predictions_and_draws():
    name, k = "own bands", MODELS["own bands"][0](P)
    a, cross = matrix(name, P, X, X) + 0.1 * np.eye(N), matrix(name, P, X, NEW)

    @jax.jit
    def results(y):
        posterior = so.GaussianProcess(k, X, 0.1).condition(y)
        f = so.factorize(so.Kernel(k, X).add_diagonal(0.1))
        root = f._factor.wide_root()[0]
        root, forms = root @ jnp.eye(root.shape[1]), f.inv_quad(so.Kernel(k, X, NEW))
        return posterior.mean(NEW), posterior.variance(NEW), forms, root @ root.T

    forms = np.sum(cross * np.linalg.solve(a, cross), 0)
    expected = cross.T @ np.linalg.solve(a, Y), np.diag(matrix(name, P, NEW, NEW)) - forms, forms, a
    for found, right in zip(results(Y), expected, strict=True):
        np.testing.assert_allclose(found, right, atol=1e-9)


@pytest.mark.full
def test_ragged_bands_whose_spare_slots_hold_anything():
    lengths, band = np.array([120, 0, 1, 170]), np.where(np.arange(N) < 291, BAND, -5)
    segments = lambda values: so.Ragged.from_lengths(values, lengths)

    def each(b, band):
        op = so.Kernel(MODELS["bands"][0](P | {"b": b}), {"t": segments(T), "band": segments(band)})
        return sum(so.inv_quad_logdet(op.add_diagonal(0.1), segments(Y)))

    def dense(b):
        a = matrix("bands", P | {"b": b}, X, X) + 0.1 * np.eye(N)
        pieces = np.split(np.arange(N), np.cumsum(lengths))[:-1]
        return np.array([sum(likelihood(a[np.ix_(i, i)], Y[i])) for i in pieces])

    along = lambda band: jax.jvp(lambda b: each(b, band), (P["b"],), (np.ones((3, 3)),))
    value, change = jax.jit(along)(band)
    np.testing.assert_allclose(value, dense(P["b"]), rtol=1e-10)
    np.testing.assert_allclose(change, slope(dense, P["b"], 1), rtol=1e-6)


@pytest.mark.full
def test_products_and_a_trend_in_other_features():
    rng = np.random.default_rng(2)
    x = np.c_[rng.integers(0, 3, 2400), rng.uniform(0, 50, 2400), rng.normal(size=2400)]
    k = Matern32(0.7).on(1) * Coregion(P["b"]).on(0) + Linear(0.3).on(2)
    fields, v = {"t": x[:, 1], "band": x[:, 0].astype(int)}, rng.normal(size=2400)
    a = matrix("bands", P, fields, fields) + 0.3 * np.outer(x[:, 2], x[:, 2])
    product = jax.jit(lambda x: so.Kernel(k, x) @ v)
    assert "sort" in str(product.trace(x).jaxpr)
    np.testing.assert_allclose(product(x), a @ v, atol=1e-9)
    found = jax.jit(lambda x: so.inv_quad_logdet(so.Kernel(k, x).add_diagonal(0.1), Y))(x[:N])
    np.testing.assert_allclose(found, likelihood(a[:N, :N] + 0.1 * np.eye(N), Y), rtol=1e-9)


@pytest.mark.full
def test_awkward_states_in_float32():
    """Unscaled states, a singular covariance, none at all, and a transposed transition."""
    t, f32 = T.astype("f"), lambda a: np.asarray(a, "f")

    def loss(stationary, drift, h, t):
        rate = -jnp.trace(drift) / 2
        move = lambda g: jnp.exp(-rate * g) * (jnp.eye(2, dtype="f") * (1 + rate * g) + drift * g)
        op = so.Kernel(StateSpace(move, stationary, h), t).add_diagonal(f32(0.1))
        return sum(so.inv_quad_logdet(op, f32(Y)))

    def dense(stationary, drift, h, t):
        lag, rate = np.abs(t[:, None] - t.astype(float)), -np.trace(drift) / 2
        terms = h @ stationary @ h * (1 + rate * lag) + h @ drift @ stationary @ h * lag
        return sum(likelihood(np.exp(-rate * lag) * terms + 0.1 * np.eye(N), Y))

    run, drift = jax.jit(jax.value_and_grad(loss)), lambda r: np.array([[0, 1], [-r * r, -2 * r]])
    for stationary, flow, h, times in [
        (np.diag([1, 1e8]), drift(1e4), [1, 3e-5], f32(t / 1e4)),
        (np.diag([1, 1e-8]), drift(1e-4), [1, 0], f32(t * 1e4)),
        (np.ones((2, 2)), -np.eye(2), [1, 0.5], t),
        (np.zeros((2, 2)), drift(1.0), [1, 0], t),
        (np.diag([1, 9.0]), drift(3.0).T, [1, 0], t),
    ]:
        h = np.array(h, float)
        value, gradient = run(f32(stationary), f32(flow), f32(h), times)
        assert value.dtype == np.float32
        at = lambda s, rest=(flow, h, times): dense(s, *rest)
        np.testing.assert_allclose(value, at(stationary), rtol=2e-5)
        sizes = np.sqrt(np.where(np.diag(stationary) > 0, np.diag(stationary), 1))
        direction = np.outer(sizes, sizes) * [[1, 0.3], [-0.1, 0.5]]
        expected = slope(at, stationary, direction, 1e-7)
        np.testing.assert_allclose(np.sum(gradient * direction), expected, rtol=2e-3)


@pytest.mark.full
def test_bands_of_unlike_scales_in_float32():
    units = np.array([1e-4, 1, 1e4])
    p = P | {"b": (P["b"] + 0.1 * np.eye(3)) * np.outer(units, units)}
    x, noise, y = X | {"t": T.astype("f")}, 0.1 * units[BAND] ** 2, Y * units[BAND]
    k = MODELS["bands"][0](p | {"b": p["b"].astype("f")})
    op = so.Kernel(k, x).add_diagonal(noise.astype("f"))
    found = jax.jit(so.inv_quad_logdet)(op, y.astype("f"))
    scaled = (matrix("bands", p, x, x) + np.diag(noise)) / np.outer(units[BAND], units[BAND])
    expected = np.add(likelihood(scaled, Y), [0, 2 * np.log(units[BAND]).sum()])
    np.testing.assert_allclose(found, expected, rtol=2e-5)

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import gamma, kv

import structops as so
from structops import kernels


def matern(nu):
    """The general formula, with its Bessel function."""

    def matrix(x, y):
        t = np.sqrt(2 * nu) * cdist(x / SCALES, y / SCALES)
        return 0.7 * 2 ** (1 - nu) / gamma(nu) * t**nu * kv(nu, t)

    return matrix


def oscillator(x, y):
    """The underdamped case, for a quality of 2."""
    phase, eta = 2 * np.pi / 3 * cdist(x, y), np.sqrt(15 / 16)
    return 0.7 * np.exp(-phase / 4) * (np.cos(eta * phase) + np.sin(eta * phase) / (4 * eta))


SCALES = np.array([0.5, 2.0])
FORMULAS = {
    "RBF": ((SCALES, 0.7), lambda x, y: 0.7 * np.exp(-(cdist(x / SCALES, y / SCALES) ** 2) / 2)),
    "Matern": ((0.8, SCALES, 0.7), matern(0.8)),
    "Matern12": ((SCALES, 0.7), matern(0.5)),
    "Matern32": ((SCALES, 0.7), matern(1.5)),
    "Matern52": ((SCALES, 0.7), matern(2.5)),
    "RationalQuadratic": ((2, 0.7, 3), lambda x, y: 0.7 / (1 + cdist(x, y) ** 2 / 24) ** 3),
    "Periodic": (
        (2, 0.7, SCALES),
        lambda x, y: 0.7 * np.exp(-(np.sin(np.pi * (x[:, None] - y) / SCALES) ** 2).sum(2) / 2),
    ),
    "Linear": ((0.7,), lambda x, y: 0.7 * x @ y.T),
    "Polynomial": ((3, 0.5, 0.7), lambda x, y: 0.7 * (x @ y.T + 0.5) ** 3),
    "Constant": ((0.7,), lambda x, y: np.full((len(x), len(y)), 0.7)),
    "Cosine": ((3, 0.7), lambda x, y: 0.7 * np.cos(2 * np.pi * (x[:, None] - y).sum(2) / 3)),
    "Oscillator": ((3, 2, 0.7), oscillator),
    "Coregion": ((np.eye(3) + 0.5,), lambda x, y: (x == y.T) + 0.5),
    "StateSpace": (
        (lambda gap: jnp.exp(-gap) * jnp.eye(1), [[0.7]], [2.0]),
        lambda x, y: 2.8 * np.exp(-cdist(x, y)),
    ),
}


@pytest.mark.parametrize("name", kernels.__all__)
def test_formula(name, x64, rng):
    arguments, formula = FORMULAS[name]
    k = getattr(kernels, name)(*arguments)
    d = 1 if name in ("Oscillator", "Coregion", "StateSpace") else 2
    x, y = rng.normal(size=(6, d)), rng.normal(size=(10, d))
    if name == "Coregion":
        x, y = x.round() % 3, y.round() % 3
    matrix, entry = jax.jit(lambda k: (so.Kernel(k, x, y).to_dense(), k(x[1], y[2])))(k)
    np.testing.assert_allclose(matrix, formula(x, y), rtol=1e-12)
    np.testing.assert_allclose(entry, formula(x, y)[1, 2], rtol=1e-12)


@pytest.mark.parametrize(
    ("kind", "curvature"), [(kernels.Matern32, -3), (kernels.Matern52, -5 / 3)]
)
def test_curvature_where_points_coincide(kind, curvature):
    hessian = jax.jit(jax.hessian(kind(2.0)))(np.ones(2), np.ones(2))
    np.testing.assert_allclose(hessian, curvature / 4 * np.eye(2), rtol=1e-6)


def test_derivatives_of_matern_kernels_against_differences(x64):
    k = kernels.Matern12(0.7) + 2 * kernels.Matern32(0.9) + 3 * kernels.Matern52(1.1)
    f = lambda t: k(t, 0.2)
    orders = jax.jit(jax.vmap(lambda t: (f(t), jax.grad(f)(t), jax.hessian(f)(t))))
    value, slope, curvature = np.array(orders(0.9 + np.array([-1e-5, 0, 1e-5])))
    assert slope[1] == pytest.approx((value[2] - value[0]) / 2e-5, rel=1e-8)
    assert curvature[1] == pytest.approx((slope[2] - slope[0]) / 2e-5, rel=1e-8)


def test_algebra():
    k, f = kernels.Linear(), lambda a, b: a - b
    combined = [
        k + f,
        f + k,
        f * k,
        k * k,
        np.float32(2) * k,
        jnp.asarray(2) * k,
        k * 2,
        sum([k, k]),
    ]
    values = jax.jit(lambda ks: [k(2.0, 3.0) for k in ks])(combined)
    np.testing.assert_array_equal(values, [5, 5, -6, 36, 12, 12, 12, 12])


def test_leaf_order():
    fields = {name: dataclasses.fields(getattr(kernels, name)) for name in kernels.__all__}
    assert {name: " ".join(f.name for f in fs) for name, fs in fields.items()} == {
        **dict.fromkeys(["RBF", "Matern12", "Matern32", "Matern52"], "lengthscale variance"),
        "RationalQuadratic": "lengthscale variance alpha",
        "Periodic": "lengthscale variance period",
        "Linear": "variance",
        "Polynomial": "degree offset variance",
        "Constant": "variance",
        "Cosine": "period variance",
        "Oscillator": "period quality variance",
        "Matern": "nu lengthscale variance",
        "Coregion": "matrix",
        "StateSpace": "transition stationary observe",
    }
    leaves = jax.tree.leaves(1 * kernels.RBF(2, 3) + kernels.Polynomial(9, 4, 5))
    assert leaves == [1, 2, 3, 4, 5]
    assert all(leaf.weak_type and leaf.dtype == np.float32 for leaf in leaves)


def test_a_subclass_keeps_its_own_call():
    class Doubled(kernels.RBF):
        def __call__(self, x, y):
            return 2 * super().__call__(x, y)

    assert so.Kernel(Doubled(), np.zeros(1)).to_dense() == 2


X = np.zeros((4, 3), np.float32)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: kernels.RBF(np.ones((2, 3))), ValueError, r"lengthscale must .* got \(2, 3\)"),
        (lambda: kernels.RBF(1, np.ones(3)), ValueError, r"variance must have shape \(\)"),
        (lambda: kernels.RBF("1"), TypeError, "lengthscale must be a real number"),
        (lambda: kernels.RBF(np.array(1j)), TypeError, "lengthscale must be a real number"),
        (lambda: kernels.Polynomial(1.5), ValueError, "degree must be a whole number"),
        (lambda: kernels.RBF() * np.ones(3), ValueError, "combines with a scalar"),
        (lambda: kernels.RBF() + "k", TypeError, "unsupported operand"),
        (lambda: kernels.RBF()(X, X), ValueError, "use so.Kernel"),
        (lambda: so.Kernel(kernels.RBF([1, 2]), X), ValueError, r"\(\) or \(3,\).* got \(2,\)"),
        (lambda: so.Kernel(jax.vmap(kernels.RBF)(np.ones(3)), X), ValueError, "never itself a"),
        (lambda: so.Kernel(kernels.RBF, X), TypeError, r"Did you mean RBF\(\)"),
        (lambda: so.Kernel(X, X), TypeError, "k must be a function of two points"),
        (lambda: so.Kernel(lambda a, b: a - b, X), ValueError, r"returned shape \(3,\)"),
        (lambda: so.Kernel(lambda a, b: 1j * a @ b, X), TypeError, "must return a real"),
    ],
)
def test_errors(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_a_number_put_into_a_kernel_becomes_a_leaf():
    k = eqx.tree_at(lambda k: k.variance, kernels.RBF(), 2)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(so.Kernel(k, X)))

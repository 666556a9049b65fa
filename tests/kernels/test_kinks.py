"""Derivatives where points coincide are right, NaN or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import structops as so
from structops.kernels import Matern12, Matern32

pytestmark = pytest.mark.usefixtures("quick_compile")
same = jax.custom_vjp(lambda s: s)
same.defvjp(lambda s: (s, None), lambda _, g: (g,))


def matern(a, b, through=lambda s: s):
    r = jnp.sqrt(5 * through(jnp.sum((a - b) ** 2)))
    return (1 + r + r**2 / 3) * jnp.exp(-r)


def entry(k, a, variance=1.0):
    scaled = lambda a, b: variance * k(a, b)
    return so.Kernel(scaled, jnp.reshape(a, 1), jnp.zeros(1)).to_dense()[0, 0]


def nth(fn, order):
    return nth(jax.grad(fn), order - 1) if order else fn


def test_high_derivatives_of_the_operator_are_refused():
    assert_allclose(nth(lambda a: entry(matern, a), 2)(0.0), -5 / 3, rtol=1e-5)
    beside = lambda a, b: matern(a, b, same)
    for fn in (
        nth(lambda a: entry(matern, a), 4),
        nth(lambda a: entry(beside, a), 2),
        nth(lambda a: entry(nth(matern, 2), a), 2),
        nth(lambda a: jax.grad(entry, 2)(matern, a, 1.0), 2),
    ):
        with pytest.raises(NotImplementedError, match="Matern52"):
            jax.eval_shape(jax.jit(fn), 0.0)


@pytest.mark.full(optimized=False)
def test_high_derivatives_inside_the_function():
    fourth = jax.jit(lambda a: entry(nth(matern, 4), a))
    assert np.isnan(fourth(0.0))
    assert_allclose(fourth(1.0), 25 / 3 * (8 - 5 * 5**0.5) * np.exp(-(5**0.5)), rtol=1e-3)
    assert_allclose(entry(nth(so.kernels.Matern52(), 4), 0.0), 25, rtol=1e-5)
    second = entry(nth(lambda a, b: matern(a, b, same), 2), 0.0)
    assert np.isnan(second) or np.isclose(second, -5 / 3)
    in_variance = jax.grad(lambda v: nth(lambda a: entry(matern, a, v), 2)(0.0))
    assert_allclose(in_variance(2.0), -5 / 3, rtol=1e-5)


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("tied", [False, True])
def test_the_filters_gradient_in_all_arguments_at_once(tied, rng):
    n = 2000
    t = np.sort(rng.uniform(0, 100, n)).astype(np.float32)
    t = np.repeat(t[::2], 2) if tied else t
    step = np.subtract.outer(t.astype(float), t)
    z, kink = 3**0.5 * abs(step) / 5, 0.01 * np.exp(-abs(step))
    a = (1 + z) * np.exp(-z) + kink + 1e-4 * np.eye(n)
    y = (np.linalg.cholesky(a) @ rng.normal(size=n)).astype(np.float32)
    inverse = np.linalg.inv(a)
    g = inverse - np.outer(inverse @ y, inverse @ y)
    slopes = -3 / 25 * step * np.exp(-z) - np.sign(step) * kink
    expected = 1e-4 * np.trace(g), np.sum(g * kink), 2 * np.sum(g * slopes, axis=1)

    def loss(log_noise, log_variance, t):
        k = Matern32(5.0) + Matern12(1.0, jnp.exp(log_variance))
        return sum(so.inv_quad_logdet(so.Kernel(k, t).add_diagonal(jnp.exp(log_noise)), y))

    args = np.float32(np.log(1e-4)), np.float32(np.log(0.01)), t
    together = jax.jit(jax.grad(loss, (0, 1, 2)))(*args)
    alone = jax.jit(jax.grad(loss, (0, 1)))(*args)
    assert_allclose(together[:2], alone, atol=0.2)
    assert_allclose(together[:2], expected[:2], atol=0.5)
    assert_allclose(together[2], expected[2], atol=0.01 * abs(expected[2]).max())

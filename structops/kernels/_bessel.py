"""The Matérn correlation `2 (z / 2)^ν K_ν(z) / Γ(ν)` of any smoothness, with `z² = 2 ν r²`.

All that depends on `ν` alone goes into the coefficients of a few polynomials, so an entry costs the
same for every `ν` and every distance. Below, `c = z² / 4`. A power series serves up to `c = 1`, and
Chebyshev's interpolant of an integral beyond.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from structops._core.arrays import full_precision
from structops.kernels._engine.exp import in_one_piece

_LARGEST = 1e17  # A larger `ν` gives the same values.


def _by_type(x: Array, single: int, double: int) -> int:
    return double if x.dtype == jnp.float64 else single


def _horner(coefficients: Any, x: Array) -> Array:
    """The polynomial whose constant term comes first."""
    return functools.reduce(lambda total, c: total * x + c, coefficients[::-1])


def _exp_tail(y: Array, order: int) -> tuple[Array, Array]:
    """Whether `y` is near 0; and there, `(eʸ - 1) / y`, or `(eʸ - 1 - y) / y²` for order 2."""
    near = jnp.abs(y) < 0.5
    terms = [1 / math.factorial(order + j) for j in range(_by_type(y, 8, 15))]
    return near, _horner(terms, jnp.where(near, y, 0))


def _growth(mu: Array, x: Array) -> Array:
    """`(exp(μ x) - 1) / μ`, which keeps its digits and those of its slopes, even at `μ = 0`."""
    near, series = _exp_tail(mu * x, 1)
    return jnp.where(
        near, x * series, (jnp.exp(mu * x) - 1) * (1 / jnp.where(abs(mu) < 1e-6, 1, mu))
    )


def _excess(t: Array) -> Array:
    """`eᵗ - 1 - t`."""
    near, series = _exp_tail(t, 2)
    return jnp.where(near, t * t * series, jnp.exp(t) - 1 - t)


@functools.cache
def _log_gamma_terms(count: int, terms: int) -> np.ndarray:
    """Column `j` is the series in `μ` of `(log Γ(1 + j + μ) - log Γ(1 + j)) / μ`."""
    start, power = 1.0 + np.arange(count)[:, None], np.arange(2, terms + 1)
    higher = (-1.0) ** power * scipy.special.zeta(power, start) / power
    return np.hstack([scipy.special.digamma(start), higher]).T


def _series(nu: Float[Array, ""]) -> tuple[Float[Array, ""], Array, Array, Array]:
    """`μ`, and the coefficients in `c` of `P` and `Q`, for `P + Q (c^μ - 1) / μ`; and those at 0.

    Here `ν = n + μ` for a whole `n`. The series in `cʲ` and that in `c^(ν + j)` both have poles at
    `μ = 0`, which cancel once their terms are paired, as in Temme (1975).
    """
    count = _by_type(nu, 9, 16)
    j = np.arange(count, dtype=nu.dtype)
    whole = jnp.round(jax.lax.stop_gradient(nu))
    mu, n = nu - whole, jnp.minimum(whole, count).astype(jnp.int32)
    below = (j > 0) & (j < nu)
    ratios = jnp.where(below, -1 / jnp.where(below, j * (nu - j), 1), 0)
    first = jnp.ones_like(nu)  # `cumprod` would compile to many kernels.
    taylor = jnp.stack(
        [*itertools.accumulate(jnp.unstack(ratios)[1:], jnp.multiply, initial=first)]
    )

    terms = _log_gamma_terms(count + 1, _by_type(nu, 24, 52)).astype(nu.dtype)
    rising, falling = _horner(terms[:, None], jnp.stack([mu, -mu])[:, None])
    factorials = jnp.asarray(scipy.special.factorial(np.arange(count + 1)), nu.dtype)
    i = jnp.maximum(jnp.arange(count, dtype=n.dtype) - n, 0)
    exponent = rising[0] - falling[0] - rising[:-1] - rising[n]
    signed = jnp.where(n % 2 == 0, nu, -nu) / factorials[n] / factorials[i] / factorials[:-1]
    weights, both = (
        jnp.where(j < whole, 0, signed * jnp.exp(mu * exponent)),
        falling[i] + rising[:-1],
    )
    return (
        mu,
        jnp.where(j < whole, taylor, weights * _growth(mu, both)),
        -weights,
        taylor,
    )


def _saddle(nu: Array, c: Array) -> tuple[Array, Array, Array]:
    """`q = √(ν² + z²)`; `(q - ν) / 2`; and the logarithm of the correlation's leading term."""
    q = jnp.sqrt(nu * nu + 4 * c)
    half = 2 * c / (q + nu)
    return q, half, nu * jnp.log1p(half / nu) - 2 * half


def _variable(nu: Array, c: Array) -> tuple[Array, Array, Array]:
    """The interpolant's variable, which falls from 1 at `c = 1` to 0; and two factors beside it."""
    (q, _, leading), first = _saddle(nu, c), _saddle(nu, jnp.ones_like(nu))
    return first[0] / q, jnp.sqrt(first[0] / q), jnp.exp(leading - first[2])


def _chebyshev(nu: Float[Array, ""]) -> Float[Array, " terms"]:
    """The coefficients of what the leading term leaves, up to a factor.

    That is the integral of `exp(ν u - eᵘ - c e⁻ᵘ)` over its peak, by the trapezoidal rule.
    """
    count = _by_type(nu, 12, 36)
    angles = np.pi * (np.arange(count) + 0.5) / count
    w = (np.cos(angles / 2) ** 2).astype(nu.dtype)[:, None]
    q = jnp.sqrt(nu * nu + 4) / w
    half = (nu * nu * (1 - w * w) + 4) / (2 * w * w * (q + nu))
    step = jax.lax.stop_gradient(0.2 / jnp.sqrt(1 + q / 8))
    t = step * np.arange(-48, 24, dtype=nu.dtype)[None]
    fall = (nu + half) * _excess(t) + half * _excess(-t)
    values = (jnp.exp(-fall) * (step * jnp.sqrt(q))) @ np.ones(t.shape[1], nu.dtype)
    transform = np.cos(np.arange(count)[:, None] * angles) * 2 / count
    transform[0] /= 2
    # Less one of them, the values leave less rounding in the coefficients, and so in a slope.
    level, first = values[0], (np.arange(count) == 0).astype(nu.dtype)
    return transform.astype(nu.dtype) @ (values - level) + first * level


@jax.jit
@full_precision
def _coefficients(nu: Float[Array, ""]) -> tuple[Array, ...]:
    (mu, p, q, taylor), terms = _series(nu), _chebyshev(nu)
    return mu, p, q, taylor, terms * (p.sum() / terms.sum())  # The two agree at `c = 1`.


@jax.jit
def _correlation(nu: Float[Array, ""], squared: Array) -> Array:
    nu = jnp.where(nu > _LARGEST, _LARGEST, nu * jnp.where(nu > 0, 1.0, jnp.nan))
    mu, p, q, taylor, terms = _coefficients(nu)
    c, most = nu / 2 * squared, 1e6 * (1 + nu)
    near, coincide = c <= 1, c < jnp.finfo(c.dtype).tiny ** 0.75
    small, large = jnp.where(near, c, 1), jnp.where(near, 1, jnp.where(c > most, most, c))

    # Where points coincide, each derivative that exists comes from the terms below `c^ν`.
    log = jnp.log(jnp.where(coincide, 1, small))
    series = _horner(jnp.unstack(p), small) + _horner(jnp.unstack(q), small) * _growth(mu, log)
    series = jnp.where(coincide, _horner(jnp.unstack(taylor), small), series)

    w, root, decay = _variable(nu, large)
    first, *others = jnp.unstack(terms)
    twice, (b, before) = 4 * w - 2, (others.pop(), 0)
    for term in others[::-1]:  # Clenshaw's recurrence.
        b, before = term + twice * b - before, b
    return jnp.where(near, series, (first + twice / 2 * b - before) * root * decay)


@jax.custom_jvp
def matern(nu: Float[Array, ""], squared: Float[Array, "*points"]) -> Float[Array, "*points"]:
    """The correlation at each squared distance `r²`. It is NaN unless `nu` is positive."""
    dtype = squared.dtype
    wide = jnp.float64 if dtype == jnp.float64 else jnp.float32
    return in_one_piece(_correlation(nu.astype(wide), squared.astype(wide))).astype(dtype)


@functools.partial(matern.defjvp, symbolic_zeros=True)
@full_precision
def _matern_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Each slope is found in forward mode. In reverse, each coefficient would take a sum."""
    (nu, squared), terms = primals, []
    partials = (lambda a: matern.fun(a, squared), lambda a: matern.fun(nu, a))  # type: ignore[attr-defined]
    for fn, at, tangent in zip(partials, primals, tangents, strict=True):
        if not isinstance(tangent, SymbolicZero):
            terms.append(jax.jvp(fn, (at,), (jnp.ones_like(at),))[1] * tangent)
    return matern(nu, squared), functools.reduce(jnp.add, terms)

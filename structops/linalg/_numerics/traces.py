"""Unbiased estimates of a trace and a diagonal from products, with their standard errors.

The trace follows XTrace, from Epperly, Tropp and Webber (2024), "XTrace: making the most of every
sample in stochastic trace estimation". For each probe `ω`, the products of all the others span a
space with the projector `P`, and `tr(P A) + vᵀ A v` is unbiased, where `v = ω - P ω`. Each such
space lacks one direction `s` of the whole span, so one more product with that span serves them all.

The spaces are constants. An estimate is then linear in `A`, and its derivatives are unbiased too.

The estimates share probes, so their spread alone understates the error of their mean. What is
missing is their covariance. Let `Δᵢⱼ` be the change in estimate `i` if probe `j` leaves its space.
Without `j` it is independent of that probe, over which estimate `j` is unbiased. So the covariance
is the mean of `Δᵢⱼ Δⱼᵢ`, which needs no further product.

Random signs take a diagonal exactly, and `P` spoils that. So where the diagonal dominates, the
plain `ωᵀ A ω` is better. Each probe gives whichever kind varies less among the others once it has
left their spaces. That choice is independent of the probe, and so adds no bias.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from structops.linalg._numerics import lapack
from structops.linalg._numerics.norms import Map, column_scale

_PAIRED = 32  # So many probes serve to estimate the covariance and the spreads.


def sampling_error(samples: Float[Array, "... p"]) -> Float[Array, "..."]:
    """The standard error of the mean, widened so that two of them cover it.

    A few probes give a noisy variance, for which Student's t would add about `1.2 / (count - 1)`.
    Where a matrix has only a few large directions, the samples are also skewed, at worst as a
    squared normal is. In simulations, 15 probes then cover 93%, and 97% where they are normal.
    """
    count, gaps = samples.shape[-1], samples - samples.mean(axis=-1, keepdims=True)
    scale = column_scale(gaps.T)
    gaps = gaps / scale[..., None]
    spread = jnp.sqrt(jnp.mean(gaps**2, axis=-1))
    skew = jnp.mean((gaps / jnp.where(spread > 0, spread, 1)[..., None]) ** 3, axis=-1)
    widened = 1 + 2.2 / (count - 1) + abs(skew) / math.sqrt(count)
    return scale * spread / math.sqrt(count - 1) * widened


def estimate_diagonal(
    matmul: Map, signs: Float[Array, "n p"]
) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """The mean of `ω * (A ω)`, and each entry's error. It takes a product for each probe.

    This is from Bekas, Kokiopoulou and Saad (2007), "An estimator for the diagonal of a matrix".
    """
    return _mean_and_error(signs * matmul(signs))


def plain_trace(matmul: Map, signs: Float[Array, "n p"]) -> tuple[Array, Array]:
    """Hutchinson's mean of `ωᵀ A ω`, and its error, for probes that are too few to deflate."""
    return _mean_and_error(jnp.sum(signs * matmul(signs), axis=0))


def _mean_and_error(samples: Float[Array, "... p"]) -> tuple[Array, Array]:
    return samples.mean(axis=-1), sampling_error(stop_gradient(samples))


def deflated_trace(matmul: Map, signs: Float[Array, "n p"]) -> tuple[Array, Array]:
    """XTrace's estimate and its error. It takes two products for each probe."""
    y, eps = matmul(signs), jnp.finfo(signs.dtype).eps
    scale = stop_gradient(column_scale(y.reshape(-1, 1)))[0]
    y = y / scale
    q = lapack.orthonormalize(y)
    z = matmul(q) / scale
    # Column i of `R⁻ᵀ` is orthogonal to every column of `R` but the i-th, even if `R` is singular.
    u, values, vh = lapack.svd(q.T @ y)
    floor = jnp.where(values[0] > 0, eps * values[0], 1)
    s = _unit((u * (floor / jnp.maximum(values, floor))) @ vh)
    h, w = q.T @ z, q.T @ signs
    inside = w - s * jnp.sum(s * w, axis=0)
    v, av = signs - q @ inside, y - z @ inside
    lacked, sampled = jnp.sum(s * (h @ s), axis=0), jnp.sum(v * av, axis=0)
    deflated, plain = jnp.trace(h) - lacked + sampled, jnp.sum(signs * y, axis=0)
    changes = _changes(*stop_gradient((s, w, h, q.T @ av + z.T @ v)))
    count = len(changes)
    without = stop_gradient((deflated[:count, None] + changes, plain[:count, None]))
    own, other = (_spread_of_others(a, changes.shape) for a in without)
    deflates = (2 + 64 / count**2) * own < other  # Covariance doubles it, and a few may mislead.
    value, error = _mean_and_error(jnp.where(deflates, deflated, plain))
    paired = jnp.where(deflates[:count, None], changes[:, :count], 0)
    covariance = jnp.maximum((paired * paired.T)[np.triu_indices(count, 1)].mean(), 0)
    # If the rank is just what a space holds, the changes are large, and their mean is all noise.
    covariance = jnp.minimum(covariance, len(s) / 2 * error**2)
    # With one more, they all tend to fall short of what the whole span shows.
    lacked, sampled = (abs(jnp.where(deflates, a, 0).mean()) for a in (lacked, sampled))
    short = stop_gradient(jnp.maximum(lacked - sampled, 0))
    rounding = 4 * eps * stop_gradient(jnp.abs(jnp.diagonal(h)).sum() + jnp.abs(value))
    return scale * value, scale * jnp.sqrt(error**2 + covariance + (short / 2) ** 2 + rounding**2)


def _changes(
    s: Float[Array, "p p"], w: Float[Array, "p p"], h: Float[Array, "p p"], g: Float[Array, "p p"]
) -> Float[Array, "paired p"]:
    """The first rows of `Δ`. A column of `g` is `(A + Aᵀ) v`, and all is in the span's basis."""

    def row(own: tuple[Array, ...]) -> Array:
        first, w, g = own
        u = _unit(s - jnp.outer(first, first @ s))  # Without probe j, it also lacks column j.
        along = w @ u
        return (along**2 - 1) * jnp.sum(u * (h @ u), axis=0) + along * (g @ u)

    return jax.lax.map(row, tuple(a.T[:_PAIRED] for a in (s, w, g)))


def _spread_of_others(values: Float[Array, "paired _"], shape: tuple[int, ...]) -> Array:
    """For each column j, the variance over the rows but j."""
    return jnp.var(
        jnp.broadcast_to(values, shape), axis=0, where=~jnp.eye(shape[0], shape[1], dtype=bool)
    )


def _unit(columns: Float[Array, "p p"]) -> Float[Array, "p p"]:
    lengths = jnp.linalg.norm(columns, axis=0, keepdims=True)
    return columns / jnp.where(lengths > 0, lengths, 1)

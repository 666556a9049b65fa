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
"""

import math

import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from structops.linalg._numerics import lapack
from structops.linalg._numerics.norms import Map, column_scale

_PAIRED = 32  # The pairs among so many probes estimate the covariance.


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
    s = _unit((u * (floor / jnp.maximum(values, floor))) @ vh, axis=0)
    h, w = q.T @ z, q.T @ signs
    inside = w - s * jnp.sum(s * w, axis=0)
    v, av = signs - q @ inside, y - z @ inside
    value, error = _mean_and_error(
        jnp.trace(h) - jnp.sum(s * (h @ s), axis=0) + jnp.sum(v * av, axis=0)
    )
    covariance = _covariance(*stop_gradient((s, w, h, q.T @ av + z.T @ v)))
    # If the rank is just what a space holds, the changes are large, and their mean is all noise.
    covariance = jnp.minimum(covariance, len(s) / 2 * error**2)
    rounding = 4 * eps * stop_gradient(jnp.abs(jnp.diagonal(h)).sum() + jnp.abs(value))
    return scale * value, scale * jnp.sqrt(error**2 + covariance + rounding**2)


def _covariance(
    s: Float[Array, "p p"], w: Float[Array, "p p"], h: Float[Array, "p p"], g: Float[Array, "p p"]
) -> Float[Array, ""]:
    """That of two estimates. A column of `g` is `(A + Aᵀ) v`, and all is in the span's basis."""
    s, w, g = (a.T[:_PAIRED] for a in (s, w, g))
    # Without probe j, the space of probe i also lacks `u[i, j]`.
    u = _unit(s[None] - (s @ s.T)[:, :, None] * s[:, None], axis=2)
    along = jnp.einsum("ijp,ip->ij", u, w)
    changes = (1 - along**2) * jnp.sum((u @ h) * u, axis=2)
    changes -= along * jnp.einsum("ijp,ip->ij", u, g)
    return jnp.maximum((changes * changes.T)[np.triu_indices(len(s), 1)].mean(), 0)


def _unit(vectors: Array, axis: int) -> Array:
    lengths = jnp.linalg.norm(vectors, axis=axis, keepdims=True)
    return vectors / jnp.where(lengths > 0, lengths, 1)

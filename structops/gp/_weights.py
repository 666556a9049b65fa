"""The posterior of a kernel that has a few features, from that of their weights.

A weight's variance falls as 1 / n, and a subtraction from the prior's would lose it.
"""

from collections.abc import Callable
from typing import Any, cast

import jax.numpy as jnp
from jaxtyping import Array, Float

from structops._core.derivatives import constant
from structops._core.errors import guarded
from structops.gp._draws import NEGATIVE
from structops.gp._model import Model, Points
from structops.linalg import cholesky, eigh, solve
from structops.operators import psd
from structops.operators._recognition.low_rank import Thin, as_thin


def root_of_variance(v: Array) -> Array:
    """The root of a trace more than 0, so that its square has the right slope there."""
    return jnp.sqrt(v + jnp.where(v == 0, jnp.finfo(v.dtype).tiny ** 0.5, 0).astype(v.dtype))


def posterior_root(
    model: Model, new: Points, sqrt: Callable[[Array], Array]
) -> Float[Array, "m r"] | None:
    """A root of the posterior covariance at `new`, if the kernel has few enough features.

    `sqrt` takes the roots of their variances.
    """
    thin, dtype = as_thin(model.matrix(model.points, new)), model.dtype
    if thin is None or 2 * thin.rank > len(model.kernel):
        return None
    noise = model.observed(model.positive_noise)
    least = jnp.finfo(dtype).eps * constant(noise).max()
    noise = model.observed(jnp.where(noise > 0, noise, least), 1)
    return root_by_weights(thin, noise, sqrt, model.observed)


def root_by_weights(
    thin: Thin,
    noise: Float[Array, " n"],
    sqrt: Callable[[Array], Array] = root_of_variance,
    observed: Callable[[Array], Array] = lambda rows: rows,
) -> Float[Array, "m r"]:
    """The same at the columns of `thin`, given those of its rows that are `observed`."""
    outer, dtype = thin.outer(noise.dtype), noise.dtype
    prior = sqrt(guarded(outer.each_scale, ~(outer.each_scale >= 0), NEGATIVE))[None]
    seen = observed(outer.u) * prior / jnp.sqrt(noise)[:, None]
    # The precision of the weights is `stackedᵀ stacked`. In the basis `whitening`, it is near the
    # identity, and so forming it loses nothing.
    stacked = jnp.vstack([seen, jnp.eye(thin.rank, dtype=dtype)])
    whitening = jnp.eye(thin.rank, dtype=dtype)
    for _ in range(2):  # A Gram matrix keeps half of the digits, so each pass finds half.
        whitening = whitening @ _whitening(constant(stacked) @ whitening)
    white = stacked @ whitening
    return solve(cholesky(white.T @ white), (outer.right * prior @ whitening).T).T


def _whitening(a: Float[Array, "n r"]) -> Float[Array, "r r"]:
    """What makes the columns of `a` orthonormal, as far as their Gram matrix shows."""
    lengths = jnp.linalg.norm(a, axis=0)
    unit = a / lengths[None]
    values, vectors = cast(Any, eigh(psd(unit.T @ unit), throw=False))
    floor = jnp.finfo(a.dtype).eps * values[-1]
    return vectors / jnp.sqrt(jnp.maximum(values, floor))[None] / lengths[:, None]

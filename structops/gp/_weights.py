"""The posterior of a kernel that has a few features, from that of their weights.

A weight's variance falls as 1 / n, and a subtraction from the prior's would lose it.
"""

from typing import Any, cast

import jax.numpy as jnp
from jaxtyping import Array, Float

from structops._core.derivatives import clipped_sqrt, constant
from structops._core.errors import guarded
from structops.gp._draws import NEGATIVE
from structops.gp._model import Model, Points
from structops.linalg import cholesky, eigh, solve
from structops.operators import psd
from structops.operators._recognition.low_rank import as_thin


def posterior_root(model: Model, new: Points) -> Float[Array, "m r"] | None:
    """A root of the posterior covariance at `new`, if the kernel has few enough features."""
    thin, dtype = as_thin(model.matrix(model.points, new)), model.dtype
    if thin is None or 2 * thin.rank > len(model.kernel):
        return None
    outer = thin.outer(dtype)
    prior = clipped_sqrt(guarded(outer.each_scale, ~(outer.each_scale >= 0), NEGATIVE))[None]
    noise = model.observed(jnp.broadcast_to(model.noise, len(outer.u)).astype(dtype))
    least = jnp.finfo(dtype).eps * constant(noise).max()
    noise = model.observed(jnp.where(noise > 0, noise, least), 1)
    seen = model.observed(outer.u) * prior / jnp.sqrt(noise)[:, None]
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

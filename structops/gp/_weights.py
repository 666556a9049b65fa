"""The posterior of a kernel that has a few features, from that of their weights.

A weight's variance falls as 1 / n, and a subtraction from the prior's would lose it.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from structops._core.errors import guarded
from structops.gp._draws import NEGATIVE
from structops.gp._model import Model, Points
from structops.linalg import _lapack
from structops.linalg._api import solve
from structops.linalg._factors.base import constant
from structops.linalg._functions import cholesky
from structops.linalg._routing.thin import as_thin
from structops.linalg._spectral.symmetric import clipped_sqrt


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
    lengths = jnp.linalg.norm(constant(stacked), axis=0)
    _, values, vectors = _lapack.svd(stacked / lengths[None])
    whitening = vectors.T / values[None] / lengths[:, None]
    white = stacked @ whitening
    return solve(cholesky(white.T @ white), (outer.right * prior @ whitening).T).T

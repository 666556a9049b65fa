"""Whether a float type can hold a posterior, to a fraction of its own standard deviation.

A mean is a sum of weights that grow as the noise shrinks, and a variance is a difference from the
prior's. So a solve that meets its tolerance may still leave both to rounding.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from structops._core.derivatives import constant
from structops._core.errors import any_over_vmap
from structops._core.unchecked import unchecked
from structops.gp._model import Model
from structops.linalg import Factorization
from structops.linalg._protocol import compiled
from structops.operators._recognition.low_rank import split_thin
from structops.operators._structure import take
from structops.ragged._layout import lookup
from structops.ragged._segments import add_up

UNRESOLVED = (
    "The posterior is lost in rounding: the noise is so small beside the kernel's variance that "
    "means would be off by much of a standard deviation, or variances by their own size. Use "
    "float64, by jax.config.update('jax_enable_x64', True) and float64 data, or add to the noise. "
    "Centre and scale the targets, and the points of a Linear term."
)
_SAMPLES = 16  # So many observations of each process are tried.
_SHARE = 0.25  # Of the standard deviation, which the typical error of a mean may reach.
_ROUNDINGS = 3  # Of the prior's variance, which is the typical error of a posterior's.
_JITTER = 10  # Noise up to so many roundings of the prior, as 1e-6 is in float32, is a jitter.


def is_lost(
    error: Array, variance: Array, prior: Array, noise: Array, spread: Array | float
) -> Bool[Array, "..."]:
    """Whether points, along the last axis, have means with too large an `error`, or no variance.

    Noise that is itself lost beside the prior asks for interpolation, and so for no variance. The
    targets' own variance, `spread`, stands in for a smaller prior, so that their unit is no matter.
    """
    eps = jnp.finfo(prior.dtype).eps
    rounding = eps * jnp.where(prior > 0, prior, jnp.inf)
    shares = error**2 / (jnp.maximum(variance, 0) + jnp.maximum(rounding, eps * spread))
    resolved = jnp.where(noise > _JITTER * rounding, variance / rounding, jnp.inf)
    return (shares.mean(-1) > _SHARE**2) | (resolved.mean(-1) < _ROUNDINGS)


def rounding_of_sum(squares: Array, residual: Any, target: Array) -> Array:
    """The error of a mean whose terms have these `squares`, beyond that of its own digits."""
    eps = jnp.finfo(squares.dtype).eps
    return jnp.maximum(jnp.sqrt(residual**2 + 6 * eps**2 * squares) - 8 * eps * jnp.abs(target), 0)


@compiled
def is_unresolved(
    model: Model, f: Factorization, solved: tuple[Array, Array] | None
) -> Bool[Array, "*segments"]:
    """The test at a few observations, where the residual is the error of the mean.

    `solved` has the centred targets and their weights. Without it only variances are tested, on any
    route: the linear routes' means and variances don't cancel, but their covariances do.
    """
    (model, f, solved), layout, dtype = constant((model, f, solved)), model.rows, model.dtype
    op: Any = model.matrix(model.points)
    op, n = split_thin(op)[0] if solved is None else op, len(op)  # Those weights are found apart.
    if not n or op is None or (solved is not None and model.is_linear):
        return jnp.asarray(False)
    seen = model.observed(jnp.ones(n, bool) if layout is None else layout.slot_mask, False)
    total = lambda a: a.sum(0) if layout is None else add_up(a, layout)
    spread = lambda a: a[None] if layout is None else lookup(a, layout.segment_ids)

    counts = total(seen.astype(jnp.int32))
    chosen = _evenly(seen, counts, dtype)
    if layout is None:
        columns = take(op, range(n), chosen)._dense()
    else:
        pairs = jnp.repeat(jnp.arange(n), _SAMPLES), spread(chosen).ravel()
        columns = op._entries(*pairs).reshape(n, _SAMPLES)
    columns = jnp.where(seen[:, None], columns.astype(dtype), 0)
    noise = jnp.broadcast_to(model.noise, n).astype(dtype)
    prior = op._entries(chosen.ravel(), chosen.ravel()).reshape(chosen.shape).astype(dtype)

    error = scatter = jnp.zeros_like(prior)
    if solved is not None and getattr(model.solver, "rtol", None) is None:  # Or the user chose.
        (y, weights), terms = solved, columns * solved[1][:, None]
        # A ragged product adds in a long row, and so rounds more than `total` does.
        means = total(terms) if layout is None else op._matmul(weights[:, None])[chosen, 0]
        residual = (y - noise * weights)[chosen] - means
        error = rounding_of_sum(total(terms**2), residual, y[chosen])
        scatter = y[chosen].var(-1, keepdims=True)
    judged = lambda variance: (counts > 0) & is_lost(error, variance, prior, noise[chosen], scatter)

    # A variance is at least what would remain if all but the noise came from its own point. That
    # bound clears most models, and spares them a solve.
    information = total(jnp.where(columns == 0, 0, (columns / spread(prior)) ** 2 / noise[:, None]))
    least = 1 / (1 / prior + information)
    if solved is None:
        return judged(4 * least)  # The bound is about a quarter of a smooth series' variance.
    forms = lambda: unchecked(f._factor.quadratic)(columns, False).inv_quad
    in_full = lambda: judged(jnp.maximum(prior - forms(), least))
    return jax.lax.cond(any_over_vmap(judged(least)), in_full, lambda: judged(least))


def _evenly(seen: Bool[Array, " n"], counts: Int[Array, "*segments"], dtype: Any) -> Array:
    """Rows that are `seen`, evenly spread over each segment, which has `counts` of them."""
    places = ((np.arange(_SAMPLES) + 0.5) / _SAMPLES).astype(dtype)[(None,) * counts.ndim]
    before = jnp.cumsum(counts).reshape(counts.shape) - counts
    ranks = before[..., None] + (counts[..., None].astype(dtype) * places).astype(counts.dtype)
    return jnp.minimum(
        jnp.searchsorted(jnp.cumsum(seen, dtype=ranks.dtype), ranks, "right"), len(seen) - 1
    )

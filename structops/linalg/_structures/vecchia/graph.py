"""`so.neighbors`: a random order of the points, and each one's nearest among those before it."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from structops._core.arrays import as_size, is_traced
from structops.linalg._numerics.neighbors.search import earlier_neighbors


class Neighbors(eqx.Module):
    """What `so.neighbors` returns."""

    order: Int[Array, "*batch n"]
    """The points, in the order in which they are conditioned."""
    indices: Int[Array, "*batch n m"]
    """Row `i` has the points nearest `x[i]` among those before it, nearest first, and then -1."""


def neighbors(
    x: Float[ArrayLike, "*batch n d"], m: int = 20, key: PRNGKeyArray | None = None
) -> Neighbors:
    """A random order of the points, and for each the `m` nearest among those before it.

    The result is a pytree for `so.vecchia`. The search is exact, and runs outside `jit`.

    Args:
        x: Points of shape `(n,)` or `(..., n, d)`, whose leading axes make a batch of graphs.
            Distances are Euclidean, so divide each feature by its rough lengthscale first.
        m: How many neighbours a point has. One with fewer points before it has -1 for the rest.
        key: Draws the order. Without a key, it is the same on every call.

    Example:
        >>> import structops as so
        >>> graph = so.neighbors([0.0, 1.0, 3.0, 7.0], m=2)
        >>> print(graph.order, graph.indices[3])
        [2 0 1 3] [2 1]
    """
    if is_traced(x, key):
        raise TypeError(
            "x and key must be concrete, but got a traced array. Call so.neighbors outside jit, "
            "vmap and grad, and pass the graph in."
        )
    m, points = as_size(m, "m"), _as_points(x)
    *batch, n, _ = points.shape
    order = np.random.default_rng(_seed(key)).permutation(n).astype(np.int32)
    names = np.append(order, np.int32(-1))
    indices = np.full((*batch, n, m), -1, np.int32)
    if width := min(m, max(n - 1, 0)):
        for member in np.ndindex(*batch):
            indices[member][order, :width] = names[earlier_neighbors(points[member][order], width)]
    return Neighbors(jnp.asarray(np.broadcast_to(order, (*batch, n))), jnp.asarray(indices))


def _as_points(x: Any) -> np.ndarray:
    points = np.asarray(x) if isinstance(x, list | tuple) or hasattr(x, "__array__") else None
    if points is None or not np.can_cast(points.dtype, np.float64, "same_kind"):
        found = type(x).__name__ if points is None else f"dtype {points.dtype}"
        raise TypeError(f"x must be an array of real points, but got {found}.")
    if not points.ndim:
        raise ValueError("x must have shape (n,) or (..., n, d), but got shape ().")
    points = points.astype(np.float64)
    if not np.isfinite(points).all():
        where = tuple(map(int, np.argwhere(~np.isfinite(points))[0]))
        raise ValueError(f"x must be finite, but got {points[where]} at {where}.")
    # Dividing by a power of two is exact, and keeps squares from overflowing or vanishing.
    points = np.ldexp(points, -np.frexp(np.abs(points).max(initial=0))[1])
    return points[:, None] if points.ndim == 1 else points


def _seed(key: Any) -> Any:
    if key is None:
        return 0
    try:
        with jax.ensure_compile_time_eval():
            return np.asarray(jax.random.bits(key, (4,), jnp.uint32))
    except (TypeError, ValueError) as error:
        raise TypeError(f"key must be one JAX random key or None, but got {key!r}.") from error

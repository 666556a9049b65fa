"""Readings at one point as a single observation: their weighted mean, with its smaller noise.

That loses nothing, and keeps one point's repeats from using up all of a new point's neighbours.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32

from structops._core.arrays import promoted
from structops._core.derivatives import constant
from structops.gp._model import Model
from structops.operators._matrices.sparse import Sparse, unchecked_sparse


def pooled(
    model: Model, y: Float[Array, " n"], noise: Float[Array, " n"]
) -> tuple[Bool[Array, " n"], Float[Array, " n"], Float[Array, " n"], Sparse]:
    """Which rows stand for their point, their targets and noise, and the matrix that pools."""
    n, p = len(y), model.outputs or 1
    index = jnp.arange(n, dtype=jnp.int32)
    seen = model.observed(jnp.ones(n, bool), False)
    fields = [
        x.reshape(len(x), -1).repeat(p, axis=0) for x in jax.tree.leaves(constant(model.kernel.x))
    ]
    fields += [
        index[:, None] % p,
        *([] if model.rows is None else [model.rows.segment_ids[:, None]]),
    ]

    # Sorting by a hash brings equal points together. A collision would only leave some apart.
    order = jax.lax.sort((jnp.where(seen, _hashes(fields) | 1, 0), index), num_keys=1)[1]
    before = jnp.roll(order, 1)
    equal = jnp.stack([(x[order] == x[before]).all(axis=1) for x in fields]).all(axis=0)
    starts = jax.lax.cummax(jnp.where(equal & seen[order] & seen[before], 0, index))
    first = jnp.zeros_like(index).at[order].set(order[starts], unique_indices=True)

    least = jax.ops.segment_min(constant(noise), first, n)[first]
    weights = jnp.where(
        least > 0, least / jnp.where(least > 0, noise, 1), (noise <= 0).astype(y.dtype)
    )
    totals, sums = (jax.ops.segment_sum(a, first, n) for a in (weights, weights * y))
    is_shared = jax.ops.segment_sum(jnp.ones_like(first), first, n) > 1
    totals = jnp.where(is_shared, totals, 1)
    y, noise = jnp.where(is_shared, sums / totals, y), jnp.where(is_shared, least / totals, noise)
    shares = jnp.where(is_shared[first], weights / totals[first], 1)
    return seen & (first == index), y, noise, unchecked_sparse(shares, first, index, (n, n))


def _hashes(fields: list[Array]) -> UInt32[Array, " n"]:
    def bits(x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x.astype(jnp.uint32)
        words = jax.lax.bitcast_convert_type(x.astype(promoted(x.dtype, jnp.float32)), jnp.uint32)
        return words.reshape(len(x), -1)

    words = jnp.hstack(list(map(bits, fields)))
    odd = np.random.default_rng(0).integers(2**32, size=(1, words.shape[1]), dtype=np.uint32) | 1
    mixed = (words ^ (words >> 15)) * odd
    return jnp.sum(mixed ^ (mixed >> 13), axis=1, dtype=jnp.uint32)

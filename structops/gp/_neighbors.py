"""Prediction of each new value from the few observed points that correlate most with it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from structops._core.derivatives import positive_part, reciprocal
from structops._core.errors import guarded
from structops.gp._model import Model, Points
from structops.gp._repeats import pooled
from structops.gp._resolution import UNRESOLVED, is_lost, rounding_of_sum
from structops.gp._search import closeness, nearest
from structops.kernels._base import Combination, Constant
from structops.kernels._features import split_finite
from structops.kernels._stationary import Radial
from structops.linalg import Cholesky, factorize
from structops.operators._base import Operator, Symmetry, with_symmetry
from structops.operators._composites.product import Product
from structops.operators._indexing.selection import Positions, map_chunks
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.kernel import Kernel
from structops.operators._matrices.sparse import unchecked_sparse
from structops.operators._matrices.zero import Zero
from structops.operators._structure import take
from structops.ragged._layout import lookup
from structops.ragged._segments import longest

# Boxes prune well in this many dimensions, and pay for their sorting from this many pairs on.
_FEW_FEATURES, _MANY_PAIRS = 3, 2**22
_UNROLLED_FEATURES = 32
_NOT_FINITE = "x and new must be finite for prediction from neighbours, but one of them is not."


class Kriged(NamedTuple):
    """The centred mean, the variance, and the matrix that takes any targets to their mean."""

    mean: Float[Array, " m"]
    variance: Float[Array, " m"]
    weights: Operator


def from_neighbors(model: Model, centred: Float[Array, " n"], new: Points, count: int) -> Kriged:
    """The prediction at `new`, each point's from at most `count` observed points."""
    dtype, kernel = model.dtype, model.kernel
    cross = Kernel._of(kernel.k, new.values, kernel.x)
    prior = Kernel._of(kernel.k, new.values)._diagonal().astype(dtype)
    count = min(count, len(kernel) if model.rows is None else longest(model.rows))
    if not count or not len(prior):
        return Kriged(jnp.zeros_like(prior), prior, Zero((len(prior), len(kernel))))
    broken = _is_broken(model.points) | _is_broken(new)
    noise = guarded(jnp.broadcast_to(model.noise, len(kernel)).astype(dtype), broken, _NOT_FINITE)
    usable, centred, noise, pool = pooled(model, centred, noise)
    chosen = _chosen(*jax.lax.stop_gradient((model, cross)), usable, new, count)

    def one(row: Int[Array, ""]) -> tuple[Array, ...]:
        real, index = chosen[row] >= 0, jnp.maximum(chosen[row], 0)
        local = take(kernel, index, index)._dense().astype(dtype)
        local = jnp.where(real[:, None] & real[None], local, 0)
        local += jnp.diag(jnp.where(real, noise[index], 1))
        column = jnp.where(real, take(cross, row[None], index)._dense()[0].astype(dtype), 0)
        y, each = jnp.where(real, centred[index], 0), noise[index]
        op = with_symmetry(Dense(local), Symmetry.PSD)
        solved: Any = factorize(op, solver=Cholesky()).solve(jnp.stack([column, y], axis=1))
        weights, x = jnp.unstack(solved, axis=1)
        explained, own = weights @ column, prior[row][None]
        # The solve rounds about as much as the sum does.
        error = rounding_of_sum(2 * jnp.sum((column * x) ** 2), 0, jnp.abs(y).max())
        # The noise's share of the variance doesn't cancel, and is most of a small one.
        variance = jnp.maximum(own - explained, jnp.sum(each * weights**2))
        lost = is_lost(error[None], variance, own, each[:1], jnp.nan_to_num(y.var(where=real)))
        return weights @ y, explained, weights, lost

    m = len(prior)
    mean, explained, weights, lost = map_chunks(jax.vmap(one), np.arange(m), width=16 * count**2)
    found = guarded((mean, positive_part(prior - explained)), lost, UNRESOLVED)
    places = jnp.arange(m * count) // count, jnp.maximum(chosen, 0).ravel()
    local = unchecked_sparse(weights.ravel(), *places, (m, len(kernel)))
    return Kriged(*found, Product([local, pool]))


def _is_broken(points: Points) -> Array:
    leaves = jax.tree.leaves(points.values)
    broken = jnp.stack([~jnp.isfinite(x).all(axis=tuple(range(1, x.ndim))) for x in leaves]).any(0)
    if points.rows is not None and len(broken):
        broken &= points.rows.slot_mask.reshape(len(broken), -1)[:, 0]
    return jnp.any(broken)


def _radials(k: Any) -> list[Any] | None:
    """The radial kernels in `k`, if nothing but constants, sums and products joins them."""
    if isinstance(k, Combination):
        left, right = _radials(k.left), _radials(k.right)
        return None if left is None or right is None else left + right
    is_radial = isinstance(k, Radial) and type(k).__module__ == Radial.__module__
    return [k] if is_radial else [] if type(k) is Constant else None


def _metric(k: Any, x: Any) -> Float[Array, " d"] | None:
    """The unit of each feature, if `k` falls with the distance in those units.

    Distances rank points even where the covariances round to one value.
    """
    radials = _radials(k)
    if not radials or (len(radials) > 1 and any(part.lengthscale.size > 1 for part in radials)):
        return None
    return jnp.broadcast_to(radials[0].lengthscale.astype(x.dtype), x[0].size)


def _chosen(
    model: Model, cross: Kernel, usable: Bool[Array, " n"], new: Points, count: int
) -> Int[Array, "m count"]:
    """The `usable` rows that correlate most with each new value, or -1 where there are too few.

    A term of finite rank, such as a trend, is left out: any points tell of it alike.
    """
    if not isinstance(cross.y, dict) and cross._block is None:
        rest, _ = split_finite(cross.k, cross._y[0].size, len(usable))
        cross = cross if rest is None else Kernel._of(rest, cross.x, cross.y)
    m, n = cross.matrix_shape
    scale = None if model.rows is not None else _metric(cross.k, cross.y)
    if scale is not None:
        queries, points = cross.x.reshape(m, -1), cross._y.reshape(n, -1)
        if len(scale) <= _FEW_FEATURES and m * n >= _MANY_PAIRS:
            return nearest(points, usable, queries, scale, count)
    width = n if model.rows is None else longest(model.rows)

    roots = [jnp.sqrt(Kernel._of(cross.k, x)._diagonal()) for x in (cross.x, cross.y)]

    def strength(entries: Array, own: Array, others: Array) -> Array:
        """The logit of the correlation, which keeps its digits near 0 and near 1."""
        sizes = jnp.abs(entries) * reciprocal(own[:, None] * others)
        logits = jnp.log(sizes) - jnp.log(jnp.maximum(1 - sizes, jnp.finfo(sizes.dtype).tiny))
        return jnp.fmax(logits.astype(jnp.float32), jnp.finfo(jnp.float32).min)

    def some(rows: Positions) -> Int[Array, "k count"]:
        first, real = jnp.zeros((len(rows), 1), int), usable[None]
        if model.rows is not None and new.rows is not None:
            ids, positions = new.rows.segment_ids[rows, None], jnp.arange(width)[None]
            first = lookup(model.rows._starts, ids).astype(int)
            slots = jnp.minimum(first + positions, n - 1)
            real = usable[slots] & (positions < lookup(model.rows.lengths, ids).astype(int))
            entries = cross._entries(jnp.repeat(rows, width), slots.ravel()).reshape(slots.shape)
            scores = strength(jnp.where(real, entries, 0), roots[0][rows], roots[1][slots])
        elif scale is not None and len(scale) <= _UNROLLED_FEATURES:
            scores = closeness(queries[rows], points.T, scale)
        else:
            scores = strength(take(cross, rows, range(n))._dense(), roots[0][rows], roots[1][None])
        best, at = jax.lax.top_k(jnp.where(real, scores, -jnp.inf), count)
        return jnp.where(best > -jnp.inf, first + at.astype(int), -1)

    return map_chunks(some, np.arange(m), width=width)

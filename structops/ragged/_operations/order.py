"""Sorting within segments, and the statistics that are read from it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from structops._core.arrays import as_size
from structops.ragged._checks import check, known, operation, spoil, where_else
from structops.ragged._layout import lookup, rows
from structops.ragged._ragged import Ragged, expect_ragged
from structops.ragged._segments import (
    at_least_float32,
    finite_if_spare,
    float_type,
    is_wide_integer,
    or_empty,
)


def _sorted(r: Ragged, tiebreak: Int[Array, "capacity"]) -> tuple[Array, ...]:
    """The values in ascending order within each segment, and `tiebreak` in the same order."""
    values = r._filled()
    ids, ties = (jnp.broadcast_to(rows(x, values), values.shape) for x in (r.segment_ids, tiebreak))
    return jax.lax.sort((ids, values, ties), dimension=0, is_stable=False, num_keys=3)[1:]


@operation
def sort(r: Ragged, *, descending: bool = False) -> Ragged:
    """Sort each segment, every feature on its own. NaN counts as largest.

    >>> from structops import ragged
    >>> ragged.sort(ragged.Ragged.from_list([[9, 5], [3, 1, 2]])).values.tolist()
    [5, 9, 1, 2, 3]
    """
    values, _ = _sorted(expect_ragged(r), r._positions)
    return r._replace(values=r._spoil(lookup(values, r._mirrored) if descending else values))


@operation
def top_k(
    r: Ragged, k: int, *, empty: ArrayLike | None = None
) -> tuple[Shaped[Array, "segments k *element"], Int[Array, "segments k *element"]]:
    """The `k` largest values of each segment, largest first, and their indices within it.

    A segment of fewer than `k` is filled up at index -1, with `empty`, or else with -inf or the
    least integer. A spare segment has 0 in place of -inf.

    >>> from structops import ragged
    >>> values, indices = ragged.top_k(ragged.Ragged.from_list([[1.0, 7.0, 4.0], [2.0]]), 2)
    >>> values.tolist(), indices.tolist()
    ([[7.0, 4.0], [2.0, -inf]], [[1, 2], [0, -1]])
    """
    values, negated = _sorted(expect_ragged(r), -r._positions)
    rank = r.lengths[:, None] - 1 - jnp.arange(as_size(k, "`k`"))
    slots = jnp.where(rank >= 0, r._starts[:, None] + rank, r.capacity)
    least = jax.ops.segment_max(jnp.zeros(0, values.dtype), jnp.zeros(0, int), 1)[0]
    best = finite_if_spare(lookup(values, slots, least), r)
    if empty is not None:
        best = where_else(rows(rank >= 0, best), best, empty, "empty", values.shape[1:])
    return r._spoil((best, lookup(-negated, slots, -1)))


@operation
def quantile(
    r: Ragged, q: ArrayLike, *, empty: ArrayLike | None = None
) -> Float[Array, "segments ..."]:
    """Quantiles of each segment, interpolated linearly as by `np.quantile`; 0 for an empty one.

    The result has shape `(num_segments, *q.shape, *element)`. `empty` replaces that 0.

    >>> from structops import ragged
    >>> ragged.quantile(ragged.Ragged.from_list([[4, 1, 2], [10, 20]]), 0.5).tolist()
    [2.0, 15.0]
    """
    levels = known(q)
    failed = check((levels >= 0) & (levels <= 1), "`q` must lie in [0, 1]", levels)
    values = sort(r).values
    if is_wide_integer(values.dtype):
        # Floats hold both parts exactly, so that large neighbours of opposite signs cancel.
        rest = jax.lax.rem(values, jnp.full_like(values, 4096))
        result = _interpolated(values - rest, r, levels) + _interpolated(rest, r, levels)
    else:
        result = _interpolated(values, r, levels)
    return spoil(or_empty(result.astype(float_type(r.dtype)), r, empty), failed)


def _interpolated(ordered: Array, r: Ragged, levels: Array) -> Float[Array, "segments ..."]:
    values = at_least_float32(ordered)
    last, starts = (x.reshape(-1, *[1] * levels.ndim) for x in (r.lengths - 1, r._starts))
    rank = last * jnp.asarray(levels, values.dtype)
    below = jnp.minimum(jnp.floor(rank).astype(jnp.int32), last)
    low, high, top = (
        lookup(values, jnp.where(last >= 0, starts + index, r.capacity))
        for index in (below, jnp.minimum(below + 1, last), last)
    )
    weight = rows(rank - below, low)
    finite = jnp.isfinite(high - low)
    between = low + weight * jnp.where(finite, high - low, 0)
    result = jnp.where(finite | (weight == 0), between, (low + high) / 2)
    return jnp.where(jnp.isnan(top), jnp.nan, result)

"""Accumulation within segments, shared by the reductions and the transforms.

The order of every sum depends on positions within a segment alone, so neither another segment's
values nor its length can change a result's rounding.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact, Shaped

from structops._core.arrays import promoted
from structops.ragged._checks import where_else
from structops.ragged._layout import ids_from_lengths, lookup, rows
from structops.ragged._ragged import Ragged

# The most terms that are added one after another: it bounds the rounding error of a long sum.
_RUN = 128


def longest(r: Ragged) -> int:
    """A static bound on every length."""
    return r.capacity if r.max_length is None else min(r.max_length, r.capacity)


def float_type(dtype: Any) -> Any:
    """The type of a mean of `dtype`."""
    return promoted(jax.dtypes.canonicalize_dtype(dtype), float)


def at_least_float32(values: Array) -> Array:
    dtype = float_type(values.dtype)
    return jnp.asarray(values, dtype if dtype.itemsize >= 4 else jnp.float32)


def widened(values: Array) -> tuple[Array, Any]:
    """`values` in a type that is wide enough to accumulate in, and the type of the result."""
    values = jnp.asarray(values)
    if jnp.issubdtype(values.dtype, jnp.inexact):
        return at_least_float32(values), values.dtype
    dtype = jax.eval_shape(jnp.sum, values).dtype
    return values.astype(dtype), dtype


@jax.jit
def add_up(values: Shaped[Array, "capacity ..."], r: Ragged) -> Shaped[Array, "segments ..."]:
    """Sum runs of each segment, then runs of those sums, until each segment has one."""
    n, bound = r.num_segments, longest(r)
    while bound > _RUN and jnp.issubdtype(values.dtype, jnp.inexact):
        lengths, capacity = -(-r.lengths // _RUN), min(r.capacity, n + r.capacity // _RUN)
        runs = r._replace(lengths=lengths, segment_ids=ids_from_lengths(lengths, capacity))
        run_ids = lookup(runs._starts, r.segment_ids, capacity) + r._positions // _RUN
        values = jax.ops.segment_sum(values, run_ids, capacity, indices_are_sorted=True)
        r, bound = runs, -(-bound // _RUN)
    return jax.ops.segment_sum(values, r.segment_ids, n, indices_are_sorted=True)


@jax.jit
def spread(table: Inexact[Array, "segments ..."], r: Ragged) -> Inexact[Array, "capacity ..."]:
    """Give each slot its segment's row of `table`.

    This is written as the transpose of `add_up`, so that its gradient is summed as accurately.
    """
    # The next two lines only set types. Inside `shard_map`, `table` and `slots` must vary over the
    # same mesh axes as the layout.
    table = jnp.where(rows(r.lengths > 0, table), table, 0)
    slots = lookup(table, r.segment_ids)
    return jax.linear_transpose(lambda values: add_up(values, r), slots)(table)[0]


def or_empty(result: Shaped[Array, "segments ..."], r: Ragged, empty: Any) -> Array:
    """`result`, with `empty` for the segments that have no elements, unless that is `None`."""
    if empty is not None:
        result = where_else(rows(r.lengths > 0, result), result, empty, "empty", result.shape[1:])
    return r._spoil(result)


def extreme(segment_op: Callable, values: Array, r: Ragged) -> Shaped[Array, "segments ..."]:
    return segment_op(values, r.segment_ids, r.num_segments + 1, indices_are_sorted=True)[:-1]


@jax.jit
def shifted_by_max(r: Ragged) -> tuple[Array, Array]:
    """Each value less its segment's maximum (-inf in spare slots), and the amounts taken off."""
    values = at_least_float32(r.values)
    top = extreme(jax.ops.segment_max, jax.lax.stop_gradient(values), r)
    shift = jnp.where(jnp.isfinite(top), top, 0)
    return r._replace(values=values - lookup(shift, r.segment_ids))._filled(-jnp.inf), shift


def prefix(op: Any, values: Shaped[Array, "capacity ..."], r: Ragged) -> Array:
    """Running totals of the ufunc `op` in each segment, by doubling the reach of each slot."""
    steps = max(longest(r) - 1, 0).bit_length()
    return _prefix(op, steps, values, rows(r._positions, values)) if steps else values


@jax.jit(static_argnums=(0, 1))
def _prefix(op: Any, steps: int, values: Array, positions: Array) -> Array:
    def step(totals: Array, reach: Array) -> tuple[Array, None]:
        earlier = jnp.where(positions >= reach, jnp.roll(totals, reach, axis=0), op.identity)
        return op(earlier, totals), None

    return jax.lax.scan(step, values, 2 ** jnp.arange(steps))[0]

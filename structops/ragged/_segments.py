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
from structops.ragged._checks import check, where_else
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


def is_wide_integer(dtype: Any) -> bool:
    """Whether `dtype` has integers that a float of its size cannot tell apart."""
    return jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize >= 4


def difference(a: Array, b: Array) -> Inexact[Array, "..."]:
    """`a - b` in floats of at least 32 bits. Integers are subtracted before they are rounded."""
    if not is_wide_integer(a.dtype):
        return at_least_float32(a) - at_least_float32(b)
    unsigned = f"uint{8 * a.dtype.itemsize}"
    size = jnp.maximum(a, b).astype(unsigned) - jnp.minimum(a, b).astype(unsigned)
    return jnp.where(a < b, -1, 1) * size.astype(float_type(a.dtype))


def integer_mean(
    total: Callable[[Array], Array], terms: Array, each: Array, counts: Array
) -> Inexact[Array, "..."]:
    """`total(terms) / counts`, in which nothing wraps and large terms cancel exactly.

    `each` has the count that belongs to each term.
    """
    dtype, each = float_type(terms.dtype), rows(jnp.maximum(each, 1), terms).astype(terms.dtype)
    each = jnp.broadcast_to(each, terms.shape)
    whole, rest = total(jax.lax.div(terms, each)), total(jax.lax.rem(terms, each).astype(dtype))
    return whole.astype(dtype) + rest / rows(jnp.maximum(counts, 1), rest).astype(dtype)


def wraps(accumulate: Callable[[Array], Array], values: Array, result: Array, what: str) -> Any:
    """Check that `result`, which is `accumulate(values)`, has not wrapped; return whether it has.

    The same in floats is rough, but a wrap is far larger than its error.
    """
    if not jnp.issubdtype(result.dtype, jnp.integer):
        return False
    rough = accumulate(at_least_float32(values))
    off = jnp.abs(rough - result.astype(rough.dtype)) > 2.0 ** (8 * result.dtype.itemsize - 1)
    expected = (
        f"{what} must fit its type, {result.dtype}, but wraps around. Convert the values with "
        "`astype(float)`, or to 64-bit integers under `jax_enable_x64`"
    )
    return check(~jnp.any(off), expected)


def sum_wraps(add: Callable[[Array], Array], values: Array, result: Array) -> Any:
    """`wraps` for sums, with no check where the values are too few or too narrow for that."""
    if not is_wide_integer(result.dtype):
        return False
    largest = 1 if values.dtype == bool else 1 << 8 * values.dtype.itemsize
    safe = len(values) * largest <= jnp.iinfo(result.dtype).max
    return False if safe else wraps(add, values, result, "A sum of integers")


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


def or_empty(
    result: Shaped[Array, "segments ..."], r: Ragged, empty: Any, failed: Any = False
) -> Array:
    """`result`, with `empty` for the segments that have no elements, unless that is `None`."""
    if empty is not None:
        result = where_else(rows(r.lengths > 0, result), result, empty, "empty", result.shape[1:])
    return r._spoil(result, failed)


def finite_if_spare(result: Shaped[Array, "segments ..."], r: Ragged) -> Array:
    """Floats with 0 for the spare segments. An infinity would make gradients NaN despite a mask."""
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return result
    return jnp.where(rows(jnp.asarray(r.segment_mask), result), result, 0)


def extreme(segment_op: Callable, values: Array, r: Ragged) -> Shaped[Array, "segments ..."]:
    return segment_op(values, r.segment_ids, r.num_segments + 1, indices_are_sorted=True)[:-1]


@jax.jit
def shifted_by_max(r: Ragged) -> tuple[Array, Array]:
    """Each value less its segment's maximum (-inf in spare slots), and the amounts taken off."""
    if is_wide_integer(r.dtype):
        values = jnp.asarray(r.values)
        top = extreme(jax.ops.segment_max, values, r)
        shifted = difference(values, lookup(top, r.segment_ids))
        return r._replace(values=shifted)._filled(-jnp.inf), at_least_float32(top)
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

"""Reading and writing at positions within each segment, as a graph network does along its edges."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from structops._core.arrays import full_precision
from structops._core.errors import any_over_vmap
from structops._core.meshes import varying_axes, varying_over
from structops.ragged._checks import check, clipped, operation, spoil, to_jax, where_else
from structops.ragged._layout import gather, lookup, rows
from structops.ragged._ragged import Ragged, expect_ragged
from structops.ragged._segments import (
    at_least_float32,
    float_type,
    integer_mean,
    is_wide_integer,
    longest,
    sum_wraps,
    widened,
)

_REDUCTIONS = ("sum", "mean", "max", "min", "logsumexp")
# The most terms that one element adds up without a second pass to correct the rounding.
_MANY = 4096


@operation
def take(r: Ragged, indices: Ragged) -> Ragged:
    """`segment[index]` for each segment of `r`, and each index in that segment of `indices`.

    The result has the layout of `indices`, whose elements may be arrays of positions. A position
    that is negative, or past the end of its own segment, raises.

    >>> from structops import ragged
    >>> r = ragged.Ragged.from_list([[10, 20], [30, 40, 50]])
    >>> ragged.take(r, ragged.Ragged.from_list([[1, 1, 0], [2]])).values.tolist()
    [20, 20, 10, 50]
    """
    slots, failed = _slots(expect_ragged(indices, "indices"), expect_ragged(r), "r")
    values = to_jax(r.values)
    # The gradient is a sum, so half-precision floats are widened for it.
    wide = at_least_float32(values) if jnp.issubdtype(values.dtype, jnp.floating) else values
    taken = (_gathered if wide.size and slots.size else gather)(wide, slots)
    taken = taken if wide.dtype == values.dtype else taken.astype(r.dtype)
    return indices._replace(values=spoil(taken, failed))


@operation
def scatter(
    values: Ragged,
    indices: Ragged,
    like: Ragged,
    reduce: Literal["sum", "mean", "max", "min", "logsumexp"] = "sum",
    empty: ArrayLike | None = None,
) -> Ragged:
    """Send each of `values` to its position in its segment of `like`, and reduce what arrives.

    `values` has the layout of `indices`, and the result that of `like`, whose own values are not
    read. An element to which nothing is sent gets `empty`, or else what that reduction gives for an
    empty segment. With `"sum"`, this is the transpose of `take`.

    >>> from structops import ragged
    >>> like = ragged.Ragged.from_list([[0, 0], [0, 0, 0]])
    >>> indices = ragged.Ragged.from_list([[1, 1, 0], [2]])
    >>> ragged.scatter(indices.with_values([1, 2, 4, 8]), indices, like).values.tolist()
    [4, 3, 0, 0, 8]
    """
    if reduce not in _REDUCTIONS:
        raise ValueError(f"`reduce` must be one of {_REDUCTIONS}, got {reduce!r}.")
    what = "`values` and `indices`"
    failed = expect_ragged(indices, "indices")._mismatch(expect_ragged(values, "values"), what)
    slots, failed = _slots(indices, expect_ragged(like, "like"), "like", failed)
    if values.values.shape[: slots.ndim] != slots.shape:
        raise ValueError(
            f"The shape of an element of `values` must start with that of `indices`, "
            f"{slots.shape[1:]}, got {values.values.shape[1:]}."
        )
    sent = to_jax(values.values) if reduce in ("sum", "mean") else values._filled()
    sent, flat = sent.reshape(slots.size, *sent.shape[slots.ndim :]), slots.ravel()
    crowded = longest(indices) * slots.size > _MANY * indices.capacity
    result, counts = _reduced(sent, flat, like.capacity, reduce, crowded)
    if reduce == "sum":
        failed |= sum_wraps(lambda x: jax.ops.segment_sum(x, flat, like.capacity), sent, result)
    if empty is not None:
        result = where_else(rows(counts > 0, result), result, empty, "empty", result.shape[1:])
    if empty is not None or reduce not in ("sum", "mean"):
        result = like._replace(values=result)._filled()
    return like._replace(values=spoil(result, failed))


@jax.custom_jvp
def _gathered(values: Array, slots: Int[Array, "..."]) -> Array:
    return gather(values, slots)


@_gathered.defjvp
@full_precision
def _gathered_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The transpose adds to zeros. Outside a branch, XLA allocates every layer's at the start."""
    values, slots = primals
    change, real = varying_over(tangents[0], varying_axes(slots)), slots < len(values)
    read = lambda: change.at[slots].get(mode="clip", wrap_negative_indices=False)
    zeros = lambda: jnp.zeros_like(change, shape=slots.shape + change.shape[1:])
    moved = jax.lax.cond(any_over_vmap(real), read, zeros)
    return _gathered(values, slots), jnp.where(rows(real, moved), moved, 0)


def _slots(
    indices: Ragged, target: Ragged, name: str, failed: Any = False
) -> tuple[Int[Array, "slots ..."], Any]:
    """The slot of `target` that each index names, and whether this or an earlier check failed.

    A spare slot of `indices` gets the capacity of `target`.
    """
    if indices.num_segments != target.num_segments:
        raise ValueError(
            f"`indices` and `{name}` must have the same `num_segments`, got "
            f"{indices.num_segments} and {target.num_segments}."
        )
    given = to_jax(indices.values, "indices")
    if given.size and not jnp.issubdtype(given.dtype, jnp.integer):
        raise TypeError(f"`indices` must hold integers, got dtype {given.dtype}.")
    slots, ok = _locate(indices._replace(values=given), target._replace(values=None))
    expected = f"Each of `indices` must be at least 0, and below its segment's length in `{name}`"
    return slots, check(ok, expected, given, after=failed | indices._failed | target._failed)


@jax.jit
def _locate(indices: Ragged, target: Ragged) -> tuple[Array, Array]:
    given = indices.values
    given = clipped(
        given if given.dtype.itemsize > 2 else given.astype(jnp.int32), target.capacity + 1
    )
    starts, lengths = (
        rows(lookup(x, indices.segment_ids), given) for x in (target._starts, target.lengths)
    )
    inside = (given >= 0) & (given < lengths)
    spare = rows(~indices.slot_mask, given)
    return jnp.where(inside, starts + given, target.capacity), inside | spare


@jax.jit(static_argnums=(2, 3, 4))
def _reduced(
    sent: Array, slots: Int[Array, "n"], capacity: int, reduce: str, crowded: bool
) -> tuple[Array, Int[Array, "capacity"]]:
    """The reduction of what each slot is sent, and how many values that is."""
    counts = jax.ops.segment_sum(jnp.ones_like(slots), slots, capacity)

    def total(terms: Array) -> Array:
        sums = jax.ops.segment_sum(terms, slots, capacity)
        if not crowded or not jnp.issubdtype(terms.dtype, jnp.inexact):
            return sums
        args = jax.lax.stop_gradient((sums, terms, slots, counts))
        nothing = lambda sums, *_: jnp.zeros_like(sums)
        return sums + jax.lax.cond(any_over_vmap(counts > _MANY), _rounding, nothing, *args)

    if reduce == "sum":
        terms, dtype = widened(sent)
        return total(terms).astype(dtype), counts
    if reduce in ("max", "min"):
        extreme = jax.ops.segment_max if reduce == "max" else jax.ops.segment_min
        return extreme(sent, slots, capacity + 1)[:-1], counts
    if reduce == "mean" and is_wide_integer(sent.dtype):
        return integer_mean(total, sent, lookup(counts, slots), counts), counts
    terms = at_least_float32(sent)
    if reduce == "mean":
        result = total(terms) / rows(jnp.maximum(counts, 1), terms).astype(terms.dtype)
    else:
        top = jax.ops.segment_max(jax.lax.stop_gradient(terms), slots, capacity)
        top = jnp.where(jnp.isfinite(top), top, 0)
        sums = total(jnp.exp(terms - gather(top, slots)))
        result = jnp.where(sums == 0, -jnp.inf, top + jnp.log(jnp.where(sums == 0, 1, sums)))
    return result.astype(float_type(sent.dtype)), counts


def _rounding(sums: Array, terms: Array, slots: Array, counts: Array) -> Array:
    """What `sums` lost to rounding. Terms less their mean have small running totals."""
    means = sums / rows(jnp.maximum(counts, 1), sums).astype(sums.dtype)
    lost = jax.ops.segment_sum(terms - gather(means, slots), slots, len(sums))
    return jnp.where(jnp.isfinite(lost) & rows(counts > _MANY, lost), lost, 0)

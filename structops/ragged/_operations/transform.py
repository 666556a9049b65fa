"""Transforms that give one value for each element, and the joining of batches."""

import functools
import operator
from collections.abc import Iterable
from typing import Any, Literal

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from structops._core.arrays import as_size, promoted
from structops.ragged._checks import clipped, integers, operation, to_jax, where_else
from structops.ragged._layout import gather, ids_from_lengths, lookup, rows
from structops.ragged._ragged import Ragged, expect_ragged
from structops.ragged._segments import (
    add_up,
    float_type,
    prefix,
    shifted_by_max,
    spread,
    sum_wraps,
    widened,
)


@operation
def broadcast(per_segment: ArrayLike, r: Ragged) -> Ragged:
    """Give every element of segment `i` the value `per_segment[i]`.

    >>> from structops import ragged
    >>> r = ragged.Ragged.from_list([[1.0, 3.0], [7.0]])
    >>> (r - ragged.broadcast(ragged.mean(r), r)).values.tolist()
    [-1.0, 1.0, 0.0]
    """
    table = to_jax(per_segment, "per_segment")
    if table.shape[:1] != (expect_ragged(r).num_segments,):
        raise ValueError(
            f"`per_segment` must have one row for each of the {r.num_segments} segments, spare "
            f"ones included, got shape {table.shape}."
        )
    if jnp.issubdtype(table.dtype, jnp.inexact):
        return r.with_values(spread(widened(table)[0], r).astype(table.dtype))
    return r.with_values(lookup(table, r.segment_ids))


@operation
def equal(r: Ragged, s: Ragged | ArrayLike) -> Ragged:
    """Whether each element of `r` equals that of `s`, which has the same layout.

    >>> from structops import ragged
    >>> r = ragged.Ragged.from_list([[1, 2], [3]])
    >>> ragged.equal(r, r.with_values([1, 0, 3])).values.tolist()
    [True, False, True]
    """
    result = expect_ragged(r)._combine(operator.eq, s)
    if result is NotImplemented:
        raise TypeError(f"`s` must be a Ragged, a number or an array, got {type(s).__name__}.")
    return result


@operation
def shift(r: Ragged, steps: int | Int[Array, ""], fill: ArrayLike = 0) -> Ragged:
    """Move each segment along: element `i` becomes the old `i - steps`, or `fill` if there is none.

    `steps` may be negative, and traced. Lengths don't change.

    >>> from structops import ragged
    >>> r = ragged.Ragged.from_list([[1, 2, 3], [4, 5]])
    >>> ragged.shift(r, 1).values.tolist(), ragged.shift(r, -1, fill=9).values.tolist()
    ([0, 1, 2, 0, 4], [2, 3, 9, 5, 9])
    """
    expect_ragged(r)._expect_one_axis("`r`")
    steps = clipped(integers(steps, "steps", (0,)), r.capacity)
    source = r._positions - steps
    inside = (source >= 0) & (source < lookup(r.lengths, r.segment_ids))
    slots = jnp.arange(r.capacity, dtype=jnp.int32) - steps
    moved = gather(r.values, jnp.where(inside, slots, r.capacity))
    return r._with(where_else(rows(inside, moved), moved, fill, "fill", moved.shape[1:]))


@operation
def softmax(r: Ragged) -> Ragged:
    """The softmax over each segment's elements. A segment that is all -inf gives zeros.

    >>> from structops import ragged
    >>> ragged.softmax(ragged.Ragged.from_list([[3.0, 3.0], [7.0]])).values.tolist()
    [0.5, 0.5, 1.0]
    """
    weights = jnp.exp(shifted_by_max(expect_ragged(r))[0])
    total = add_up(weights, r)
    weights *= spread(1 / jnp.where(total == 0, 1, total), r)
    return r.with_values(weights.astype(float_type(r.dtype)))


@operation
def log_softmax(r: Ragged) -> Ragged:
    """The log of `softmax`. A segment that is all -inf stays so, with a zero gradient.

    >>> from structops import ragged
    >>> ragged.log_softmax(ragged.Ragged.from_list([[0.0, 200.0], [7.0]])).values.tolist()
    [-200.0, 0.0, 0.0]
    """
    shifted, _ = shifted_by_max(expect_ragged(r))
    total = add_up(jnp.exp(shifted), r)
    shifted -= spread(jnp.log(jnp.where(total == 0, 1, total)), r)
    result = jnp.where(lookup(total == 0, r.segment_ids), -jnp.inf, shifted)
    return r._with(result.astype(float_type(r.dtype)))


@operation
def cumsum(r: Ragged) -> Ragged:
    """Running sums that start again at each segment, with the types of `sum`.

    >>> from structops import ragged
    >>> ragged.cumsum(ragged.Ragged.from_list([[1, 2], [3, 4]])).values.tolist()
    [1, 3, 3, 7]
    """
    given = expect_ragged(r)._filled()
    values, dtype = widened(given)
    totals = prefix(jnp.add, values, r).astype(dtype)
    failed = sum_wraps(lambda x: prefix(jnp.add, x, r), given, totals)
    return r._replace(values=r._spoil(totals, failed))


@operation
def convolve(
    r: Ragged,
    weights: ArrayLike,
    *,
    padding: Literal["same", "causal"] = "same",
    dilation: int = 1,
) -> Ragged:
    """Slide a filter along each segment, which is taken to be zero beyond its own ends.

    `y[t] = sum(weights[j] * x[t + j * dilation - left] for j in range(taps))`. As in neural
    networks, the filter is not flipped. With `span = (taps - 1) * dilation`, `left` is
    `span // 2` for `"same"` and `span` for `"causal"`. Lengths don't change.

    `weights` is `(taps,)`; or `(taps, *element)`, a filter for each feature; or
    `(taps, inputs, outputs)`, which mixes elements of shape `(inputs,)`.

    >>> from structops import ragged
    >>> r = ragged.Ragged.from_list([[1, 4, 9], [10, 30]])
    >>> ragged.convolve(r, [-1, 1], padding="causal").values.tolist()
    [1, 3, 5, 10, 20]
    """
    element, w = expect_ragged(r).values.shape[1:], to_jax(weights, "weights")
    mixes = w.ndim == 3 and w.shape[1:2] == element
    if not w.size or not w.ndim or not (mixes or w.shape[1:] in ((), element)):
        raise ValueError(
            "`weights` must be (taps,), (taps, *element) or (taps, inputs, outputs), for "
            f"elements of shape {element}, got shape {w.shape}."
        )
    if padding not in ("same", "causal"):
        raise ValueError(f"`padding` must be 'same' or 'causal', got {padding!r}.")
    r._expect_one_axis("`r`")
    offsets = as_size(dilation, "`dilation`", 1) * jnp.arange(len(w))
    offsets -= offsets[-1] if padding == "causal" else offsets[-1] // 2
    source = r._positions[:, None] + offsets
    inside = (source >= 0) & (source < lookup(r.lengths, r.segment_ids)[:, None])
    values, dtype = widened(jnp.asarray(r.values, promoted(r.values, w)))
    slots = jnp.where(inside, jnp.arange(r.capacity)[:, None] + offsets, r.capacity)
    windows = lookup(values, slots)
    w = w.astype(values.dtype)
    if mixes:
        return r._with(jnp.tensordot(windows, w, 2, precision="highest").astype(dtype))
    return r._with((windows * rows(w, values)).sum(1).astype(dtype))


@operation
def concatenate(batches: Iterable[Ragged]) -> Ragged:
    """One batch with the real segments of each in turn. Lengths may be traced.

    `capacity` and `num_segments` are the sums of the batches'; whatever is spare moves to the end.

    >>> from structops import ragged
    >>> a = ragged.Ragged.from_list([[1, 2]], capacity=4, num_segments=2)
    >>> ragged.concatenate([a, ragged.Ragged.from_list([[3]])])
    Ragged(int32[], lengths=[2, 1], capacity=5, num_segments=3, max_length=2)
    [1, 2]
    [3]
    """
    if isinstance(batches, Ragged):
        raise TypeError("`batches` must be a list of Ragged, got one Ragged.")
    parts = [expect_ragged(r, "batches") for r in batches]
    kinds = {(r.values.shape[1:], 1 if r.shapes is None else r.shapes.shape[1]) for r in parts}
    if len(kinds) != 1:
        raise ValueError(
            "`batches` must be one or more batches with the same element shape and number of "
            f"ragged axes, got {sorted(kinds)}."
        )

    def joined(name: str) -> Any:
        return jnp.concatenate([getattr(r, name) for r in parts])

    def real_first(name: str, real: Array) -> Array:
        place = jnp.where(real, jnp.cumsum(real) - 1, len(real))
        return jnp.zeros_like(x := joined(name)).at[place].set(x, mode="drop")

    segments, slots = joined("segment_mask"), joined("slot_mask")
    lengths = real_first("lengths", segments)
    bounds = [r.max_length for r in parts if r.max_length is not None]
    return Ragged._from_parts(
        values=real_first("values", slots),
        segment_ids=jnp.asarray(ids_from_lengths(lengths, len(slots))),
        lengths=lengths,
        segment_mask=real_first("segment_mask", segments),
        shapes=None if parts[0].shapes is None else real_first("shapes", segments),
        max_length=max(bounds) if len(bounds) == len(parts) else None,
    )._unless(functools.reduce(operator.or_, (r._failed for r in parts)))

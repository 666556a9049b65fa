"""Reductions: one value for each segment, with the shape of an element.

Each takes `empty`, which replaces its own result for an empty or spare segment. Without it, no
float of a spare segment is infinite.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Inexact, Int, Shaped

from structops._core.arrays import as_size
from structops.ragged._checks import operation
from structops.ragged._layout import lookup, rows
from structops.ragged._ragged import Ragged, expect_ragged
from structops.ragged._segments import (
    add_up,
    at_least_float32,
    difference,
    extreme,
    finite_if_spare,
    float_type,
    integer_mean,
    is_wide_integer,
    or_empty,
    prefix,
    shifted_by_max,
    spread,
    sum_wraps,
    widened,
    wraps,
)


@operation
def sum(r: Ragged, *, empty: ArrayLike | None = None) -> Shaped[Array, "segments *element"]:
    """The sum of each segment; `empty`, or else 0, for an empty one.

    Floats are added in a tree, in at least 32 bits, and keep their type. Small integers and
    booleans are promoted, as by `jnp.sum`, and a sum of integers that would wrap around raises.

    >>> from structops import ragged
    >>> ragged.sum(ragged.Ragged.from_list([[], [4, 5], []])).tolist()
    [0, 9, 0]
    """
    values, dtype = widened(expect_ragged(r).values)
    total = add_up(values, r).astype(dtype)
    return or_empty(total, r, empty, sum_wraps(lambda x: add_up(x, r), r.values, total))


@operation
def prod(r: Ragged, *, empty: ArrayLike | None = None) -> Shaped[Array, "segments *element"]:
    """The product of each segment; `empty`, or else 1, for an empty one.

    Derivatives are exact at zeros too.

    >>> from structops import ragged
    >>> ragged.prod(ragged.Ragged.from_list([[], [4, 5]])).tolist()
    [1, 20]
    """
    values, dtype = widened(expect_ragged(r)._filled(1))
    last = jnp.where(r.lengths > 0, r._starts + r.lengths - 1, r.capacity)
    multiply = lambda x: lookup(prefix(jnp.multiply, x, r), last, 1)
    result = multiply(values).astype(dtype)
    failed = r.dtype != bool and wraps(multiply, values, result, "A product of integers")
    return or_empty(result, r, empty, failed)


def _average(values: Array, r: Ragged, ddof: int = 0) -> Array:
    total = add_up(values, r)
    n = rows(jnp.asarray(r.lengths), total) - ddof
    return jnp.where(n > 0, total, 0) / jnp.maximum(n, 1).astype(total.dtype)


@operation
def mean(r: Ragged, *, empty: ArrayLike | None = None) -> Inexact[Array, "segments *element"]:
    """The mean of each segment; `empty`, or else 0, for an empty one.

    >>> from structops import ragged
    >>> ragged.mean(ragged.Ragged.from_list([[], [4, 5]])).tolist()
    [0.0, 4.5]
    """
    if is_wide_integer(expect_ragged(r).dtype):
        each = lookup(r.lengths, r.segment_ids)
        result = integer_mean(lambda x: add_up(x, r), jnp.asarray(r.values), each, r.lengths)
    else:
        result = _average(at_least_float32(r.values), r)
    return or_empty(result.astype(float_type(r.dtype)), r, empty)


def _variance(r: Ragged, ddof: int) -> Array:
    values = expect_ragged(r)._filled()
    # Measured from its first element, a constant segment has a variance of exactly 0.
    first = jax.lax.stop_gradient(lookup(lookup(values, r._starts), r.segment_ids))
    values = difference(values, first)
    values -= spread(_average(values, r), r)
    return _average((values * values.conj()).real, r, as_size(ddof, "`ddof`"))


@operation
def var(
    r: Ragged, *, ddof: int = 0, empty: ArrayLike | None = None
) -> Inexact[Array, "segments *element"]:
    """The variance of each segment, with divisor `length - ddof`; 0 unless that is positive.

    `empty` replaces the result for an empty segment.

    >>> from structops import ragged
    >>> ragged.var(ragged.Ragged.from_list([[], [1, 5]])).tolist()
    [0.0, 4.0]
    """
    return or_empty(_variance(r, ddof).astype(jnp.finfo(float_type(r.dtype)).dtype), r, empty)


@operation
def std(
    r: Ragged, *, ddof: int = 0, empty: ArrayLike | None = None
) -> Inexact[Array, "segments *element"]:
    """The square root of `var`. Its gradient is 0 on a constant segment.

    `empty` replaces the result for an empty segment.

    >>> from structops import ragged
    >>> ragged.std(ragged.Ragged.from_list([[], [1, 5]])).tolist()
    [0.0, 2.0]
    """
    variance = _variance(r, ddof)
    root = jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))
    return or_empty(root.astype(jnp.finfo(float_type(r.dtype)).dtype), r, empty)


@operation
def max(r: Ragged, *, empty: ArrayLike | None = None) -> Shaped[Array, "segments *element"]:
    """The largest value of each segment; if it has none, `empty`, -inf or the least integer.

    A spare segment gives 0 in place of -inf, so that it affects no gradient once it is masked.

    >>> from structops import ragged
    >>> ragged.max(ragged.Ragged.from_list([[], [4.0, 5.0]])).tolist()
    [-inf, 5.0]
    >>> ragged.max(ragged.Ragged.from_list([[], [4.0, 5.0]]), empty=0).tolist()
    [0.0, 5.0]
    """
    result = extreme(jax.ops.segment_max, expect_ragged(r)._filled(), r)
    return or_empty(finite_if_spare(result, r), r, empty)


@operation
def min(r: Ragged, *, empty: ArrayLike | None = None) -> Shaped[Array, "segments *element"]:
    """The smallest value of each segment; if it has none, `empty`, inf or the greatest integer.

    A spare segment gives 0 in place of inf, so that it affects no gradient once it is masked.

    >>> from structops import ragged
    >>> ragged.min(ragged.Ragged.from_list([[], [4.0, 5.0]])).tolist()
    [inf, 4.0]
    """
    result = extreme(jax.ops.segment_min, expect_ragged(r)._filled(), r)
    return or_empty(finite_if_spare(result, r), r, empty)


def _first_index(best: Array, r: Ragged) -> Int[Array, "segments *element"]:
    hit = (r.values == lookup(best, r.segment_ids)) | jnp.isnan(r.values)
    first = extreme(jax.ops.segment_min, jnp.where(hit, rows(r._positions, hit), r.capacity), r)
    return jnp.where(rows(r.lengths > 0, first), first, -1)


@operation
def argmax(r: Ragged, *, empty: ArrayLike | None = None) -> Int[Array, "segments *element"]:
    """The index within each segment of its first largest value, or first NaN; -1 if it is empty.

    `empty` replaces the result for an empty segment.

    >>> from structops import ragged
    >>> ragged.argmax(ragged.Ragged.from_list([[], [9], [4, 5, 5]])).tolist()
    [-1, 0, 1]
    """
    return or_empty(_first_index(max(r), r), r, empty)


@operation
def argmin(r: Ragged, *, empty: ArrayLike | None = None) -> Int[Array, "segments *element"]:
    """The index within each segment of its first smallest value, or first NaN; -1 if it is empty.

    `empty` replaces the result for an empty segment.

    >>> from structops import ragged
    >>> ragged.argmin(ragged.Ragged.from_list([[], [9], [5, 4, 4]])).tolist()
    [-1, 0, 1]
    """
    return or_empty(_first_index(min(r), r), r, empty)


@operation
def logsumexp(r: Ragged, *, empty: ArrayLike | None = None) -> Inexact[Array, "segments *element"]:
    """`log(sum(exp(x)))` of each segment; -inf, with a zero gradient, if it is empty or all -inf.

    A spare segment gives 0. `empty` replaces the result for an empty or spare segment.

    >>> from structops import ragged
    >>> ragged.logsumexp(ragged.Ragged.from_list([[], [-1000.0, 1000.0]])).tolist()
    [-inf, 1000.0]
    """
    shifted, shift = shifted_by_max(expect_ragged(r))
    total = add_up(jnp.exp(shifted), r)
    result = jnp.where(total == 0, -jnp.inf, shift + jnp.log(jnp.where(total == 0, 1, total)))
    return or_empty(finite_if_spare(result.astype(float_type(r.dtype)), r), r, empty)

"""Reductions along the rows of a kernel matrix, in memory linear in the number of points.

`k` is a kernel from `prepare`. As in NumPy, the first of equal entries wins, and a NaN beats all.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Float, Int

from structops._core.arrays import promoted
from structops._core.tiles import Bound, jvp_in
from structops.kernels import _points as points
from structops.kernels._engine.exp import exp, in_one_piece
from structops.kernels._engine.loop import Axes
from structops.kernels._engine.matrix import describe, sum_tiles
from structops.kernels._engine.prepare import result_dtype
from structops.kernels._engine.products import pairs, working_dtype
from structops.kernels._points import Points

_MIN_GROUP = 16


@jax.jit
def logsumexp(k: Any, x: Points, y: Points, bias: ArrayLike | None = None) -> Float[Array, " n"]:
    """`log(sum(exp(k(x[i], y[j]) + bias[j]) for j))`: -inf, with no gradient, for an empty sum."""
    out_dtype, weights = result_dtype(k, x, y), []
    if bias is not None:
        if jnp.shape(bias) not in ((), (points.count(y),)):
            raise ValueError(
                f"bias must have shape ({points.count(y)},), but got {jnp.shape(bias)}."
            )
        out_dtype = promoted(out_dtype, bias)
        weights = [(jnp.broadcast_to(bias, points.count(y)), Axes(column=-1))]
    dtype = promoted(out_dtype, jnp.float32)
    matrix = describe(k, x, y, dtype, exact=False)
    result = jax.ShapeDtypeStruct((points.count(x),), dtype), Axes(row=-1)
    return sum_tiles(matrix, _logsumexp, weights, [result], "rows")[0].astype(out_dtype)


def _logsumexp(tile: Array, *bias: Array) -> list[Array]:
    tile = in_one_piece(sum((b[None] for b in bias), tile))
    peak = jnp.max(lax.stop_gradient(tile), axis=1, initial=-jnp.inf)
    peak = jnp.where(jnp.isfinite(peak), peak, 0)
    total = jnp.sum(exp(tile - peak[:, None]), axis=1)
    return [jnp.where(total == 0, -jnp.inf, jnp.log(jnp.where(total == 0, 1, total)) + peak)]


def argmin(k: Any, x: Points, y: Points) -> Int[Array, " n"]:
    """The column of each row's smallest entry."""
    return _best(k, x, y, 1, -1)[1][:, 0]


def min(k: Any, x: Points, y: Points) -> Float[Array, " n"]:
    """Each row's smallest entry."""
    return _differentiable(k, x, y, *_best(k, x, y, 1, -1))[:, 0]


def top_k(
    k: Any, x: Points, y: Points, count: int
) -> tuple[Float[Array, "n count"], Int[Array, "n count"]]:
    """Each row's `count` largest entries, largest first, and their columns."""
    if not 0 <= count <= points.count(y):
        raise ValueError(
            f"top_k's k must be from 0 to the {points.count(y)} columns, but got {count}."
        )
    values, columns = _best(k, x, y, count, 1)
    return _differentiable(k, x, y, values, columns), columns


@jax.custom_jvp
def _differentiable(k: Any, x: Points, y: Points, values: Array, columns: Array) -> Array:
    """`values`, with the derivatives of the entries in `columns`."""
    return values


@functools.partial(_differentiable.defjvp, symbolic_zeros=True)
def _differentiable_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    leaves, tree = jax.tree.flatten(primals[:3])
    tangents = jax.tree.leaves(tangents[:3])
    varied = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]

    def chosen(*leaves: Array) -> Array:
        k, x, y = jax.tree.unflatten(tree, leaves)
        return jax.vmap(lambda column: pairs(k, x, points.at(y, column)), 1, 1)(primals[4])

    moved = jvp_in(chosen, varied, leaves, [tangents[i] for i in varied])
    return _differentiable(*primals), moved


@functools.partial(jax.jit, static_argnums=(3, 4))
def _best(k: Any, x: Points, y: Points, count: int, sign: int) -> tuple[Array, Array]:
    """The entries whose product with `sign` is largest, and their columns."""
    n, m = points.count(x), points.count(y)
    if count > m:
        raise ValueError("A matrix with no columns has no largest or smallest entry in a row.")
    k, x, y = lax.stop_gradient((k, x, y))
    group = 2 ** round(math.log2(max(m, 1) / max(count, 1)) / 2)
    group = group if group >= _MIN_GROUP else 1
    y = points.at(y, jnp.minimum(jnp.arange(m + -m % group), m - 1)) if m % group else y
    dtype = working_dtype(k, x, y)
    results = [(jax.ShapeDtypeStruct((n, count), t), Axes(row=-2)) for t in (dtype, jnp.int32)]
    matrix = describe(k, x, y, dtype, exact=True)
    select = Bound(_best_of_tile, count, sign, group, m)
    values, columns = sum_tiles(matrix, select, [], results, "rows")
    return values.astype(result_dtype(k, x, y)), columns.astype(int)


def _best_of_tile(count: int, sign: int, group: int, m: int, tile: Array) -> list[Array]:
    """Selecting is slow and a maximum is fast, so select among groups of columns first.

    The best `count` entries lie in the `count` groups that have the best maxima.
    """
    tile = tile if sign > 0 else -tile
    if group == 1:
        values, columns = _select(tile, count)
        return [sign * values, columns]
    rows, width = tile.shape
    groups = _without_nan(tile).reshape(rows, width // group, group)
    maxima, chosen = _select(groups.max(axis=2), count)
    chosen = jnp.sort(chosen, axis=1)
    candidates = jax.vmap(lambda row, i: row.at[i].get(mode="promise_in_bounds"))(groups, chosen)
    columns = chosen[:, :, None] * group + lax.broadcasted_iota(jnp.int32, candidates.shape, 2)
    # An entry below every chosen maximum can't win, and selecting is faster without it. The least
    # maximum is found by `min`, since slicing it out would make XLA sort them all.
    contends = (columns < m) & (candidates >= maxima.min(axis=1)[:, None, None])
    candidates = jnp.where(contends, candidates, -jnp.inf)
    keys, at = _select(candidates.reshape(rows, count * group), count)
    columns = jnp.take_along_axis(chosen, at // group, axis=1) * group + at % group
    return [sign * jnp.where(keys == jnp.inf, jnp.nan, _step_positive(keys, 1)), columns]


def _without_nan(values: Array) -> Array:
    """Keys in the order of `values`, with NaN on top: on a CPU, a large `max` passes over NaN.

    Each positive number steps down to the float below it, which frees infinity to stand for NaN.
    """
    return jnp.where(jnp.isnan(values), jnp.inf, _step_positive(values, -1))


def _step_positive(values: Array, step: int) -> Array:
    bits = lax.bitcast_convert_type(values, f"int{8 * values.dtype.itemsize}")
    return lax.bitcast_convert_type(jnp.where(bits > 0, bits + step, bits), values.dtype)


def _select(values: Array, count: int) -> tuple[Array, Array]:
    # `lax.top_k` orders by bits: it would put -0 below 0, and a NaN with its sign set below all.
    values = jnp.where(jnp.isnan(values), jnp.nan, jnp.where(values == 0, 0, values))
    return lax.top_k(values, count)

"""`logsumexp`, extrema and `top_k` of any batch, with NumPy's meaning of `axis`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from structops._core.arrays import (
    TooLargeError,
    as_axis,
    as_float,
    as_size,
    broadcast_batches,
    full_precision,
    promoted,
    result_dtype,
    size_excess,
    stored_bytes,
)
from structops.operators._base import Operator
from structops.operators._batching.mapping import broadcast_map
from structops.operators._eager import jitted
from structops.operators._indexing.selection import map_chunks
from structops.operators._ragged.kernel import RaggedKernel
from structops.operators._reductions import ragged_rows
from structops.operators._reductions import rows as _rows

Axes = tuple[int, ...]


def logsumexp(op: Operator, axis: Any, bias: Any) -> Array:
    if isinstance(op, RaggedKernel):
        return ragged_rows.logsumexp(op, axis, bias)
    axes = _as_axes(axis, op.ndim)
    if bias is not None:
        bias = as_float(bias, "bias")
        if len(axes) != 1:
            raise ValueError(f"With a bias, axis must be one integer, but got {axis}.")
        size, in_batch = op.shape[axes[0]], axes[0] < op.ndim - 2
        if bias.shape[-1:] not in ((), (1,), (size,)) or (in_batch and bias.ndim > 1):
            raise ValueError(
                f"bias must be a scalar or have shape ({'' if in_batch else '..., '}{size},) for "
                f"axis {axis} of shape {op.shape}, but got shape {bias.shape}."
            )
        broadcast_batches(op=op.batch_shape, bias=bias.shape[:-1])
    return _logsumexp(op, axes, bias)


@jitted
def _logsumexp(op: Operator, axes: Axes, bias: Array | None) -> Array:
    dtype = result_dtype(op) if bias is None else result_dtype(op, bias)
    wide = promoted(dtype, jnp.float32)
    if bias is not None:
        bias = jnp.broadcast_to(bias, (*bias.shape[:-1], op.shape[axes[0]]))
    if not axes or axes[-1] < op.ndim - 2:
        term = 0 if bias is None else bias.reshape(-1, *(1,) * (op.ndim - 1 - axes[0]))
        reduce = full_precision(lambda a: _rows.array_logsumexp(a.astype(wide) + term, axes))
        return _over_members(reduce, op, axes).astype(dtype)
    one = lambda member, bias=None: _rows.logsumexp(member, bias, wide)
    out = broadcast_map(one, _along(op, axes), *([] if bias is None else [bias]), core_ndim=1)
    return (_rows.array_logsumexp(out, axes[:-1]) if axes[:-1] else out).astype(dtype)


def extremum(op: Operator, axis: Any, sign: int) -> Array:
    """The maximum if `sign` is 1, and the minimum if it is -1."""
    if isinstance(op, RaggedKernel):
        return ragged_rows.extremum(op, axis, sign, False)
    return _extremum(op, _not_empty(op, _as_axes(axis, op.ndim)), sign, False)


def arg_extremum(op: Operator, axis: Any, sign: int) -> Array:
    if isinstance(op, RaggedKernel):
        return ragged_rows.extremum(op, axis, sign, True)
    axes = _as_axes(axis if axis is None else as_axis(axis, op.ndim), op.ndim)
    if math.prod(op.shape[a] for a in axes) - 1 > jnp.iinfo(jnp.result_type(int)).max:
        raise ValueError(
            f"A flat index into shape {op.shape} does not fit in {jnp.result_type(int)}. Give an "
            "axis, or turn 64-bit types on."
        )
    return _extremum(op, _not_empty(op, axes), sign, True)


@jitted
def _extremum(op: Operator, axes: Axes, sign: int, index: bool) -> Array:
    if not axes or axes[-1] < op.ndim - 2:
        out = _over_members(lambda a: _array_extremum(a, axes, sign)[index], op, axes)
        return out if index else out.astype(op.dtype)
    values, columns = (part[..., 0] for part in _best(_along(op, axes), 1, sign))
    if len(axes) == 1:
        return columns if index else values
    values, row = _array_extremum(values, axes[:-1], sign)
    return row * op.shape[-1] + columns.ravel()[row] if index else values


def top_k(op: Operator, k: Any) -> tuple[Array, Array]:
    k = as_size(k, "k")
    if isinstance(op, RaggedKernel):
        return ragged_rows.top_k(op, k)
    if k > op.shape[-1]:
        raise ValueError(f"k must be at most the {op.shape[-1]} columns of op, but got {k}.")
    return _best(op, k, 1)


@jitted
def _best(op: Operator, count: int, sign: int) -> tuple[Array, Array]:
    values, columns = broadcast_map(lambda member: _rows.best(member, count, sign), op)
    return values.astype(op.dtype), columns


def _as_axes(axis: Any, ndim: int) -> Axes:
    listed = range(ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    axes = tuple(sorted(as_axis(a, ndim) for a in listed))
    if len(set(axes)) != len(axes):
        raise ValueError(f"axis must name each axis once, but got {axis}.")
    return axes


def _not_empty(op: Operator, axes: Axes) -> Axes:
    for axis in axes:
        if not op.shape[axis]:
            raise ValueError(
                f"axis must have an entry to choose, but axis {axis} of shape {op.shape} is empty."
            )
    return axes


def _along(op: Operator, axes: Axes) -> Operator:
    """`op` or its transpose, whichever has the last of `axes` as its own last axis."""
    return op if axes[-1] == op.ndim - 1 else op.mT


def _array_extremum(a: Array, axes: Axes, sign: int) -> tuple[Array, Array]:
    """The extremum and its flat index. On a CPU, `jnp.max` of a large array can miss a NaN."""
    kept = a.ndim - len(axes)
    a = jnp.moveaxis(a, axes, range(kept, a.ndim))
    values, at = _rows.array_best(a.reshape(*a.shape[:kept], math.prod(a.shape[kept:])), 1, sign)
    return values[..., 0], at[..., 0]


def _over_members(reduce: Callable[[Array], Array], op: Operator, axes: Axes) -> Array:
    """A reduction over batch axes alone. Its result is dense, but the batch is never formed."""
    shape = tuple(size for axis, size in enumerate(op.shape) if axis not in axes)
    excess = size_excess(shape, np.dtype(op.dtype), None, stored_bytes(op))
    if excess:
        raise TooLargeError(f"A reduction over batch axes is refused: {excess}. Slice op first.")
    if 0 in op.shape:
        return reduce(jnp.zeros(op.shape, op.dtype))

    def chunk(index: Array) -> Array:
        rows = broadcast_map(lambda member: _rows.some_rows(member, index), op)
        return jnp.moveaxis(reduce(rows), -2, 0)

    *batch, m, n = op.shape
    return jnp.moveaxis(map_chunks(chunk, np.arange(m), width=math.prod(batch) * n), 0, -2)

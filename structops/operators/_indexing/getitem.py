"""NumPy's indexing, on the batch axes and the matrix axes at once."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from structops._core.arrays import TooLargeError, check_fixed, is_traced, size_excess, stored_bytes
from structops._core.errors import check, spoiled
from structops.operators._base import Operator
from structops.operators._batching.gather import gather
from structops.operators._batching.mapping import broadcast_map
from structops.operators._eager import as_one_program
from structops.operators._indexing.selection import check_indexable, is_whole, positions
from structops.operators._matrices.diagonal import Identity
from structops.operators._matrices.zero import Zero
from structops.operators._sharding.devices import mesh_of
from structops.operators._spoiling import spoiled_operator
from structops.operators._structure import take

# Besides the number of an axis that a slice keeps, a result axis can be one of these.
_NEW, _ARRAYS = "new", "arrays"
_INDEX = "index"  # The place of an index in a key.


def getitem(op: Operator, key: Any) -> Any:
    """`op[key]`: an operator if the result ends in both matrix axes, else an array."""
    check_fixed(op.shape, "An operator", "indexing")
    key, failures = _expand(key, op.shape, mesh_of(op))
    part = _part(op, key)
    if not failures:
        return part
    failed = functools.reduce(jnp.logical_or, failures)
    return spoiled_operator(part, failed) if isinstance(part, Operator) else spoiled(part, failed)


def _part(op: Operator, key: list[Any]) -> Any:
    indices = [k for k in key if k is not None and k is not Ellipsis]
    arrays = {axis: index for axis, index in enumerate(indices) if not isinstance(index, range)}
    try:
        paired = np.broadcast_shapes(*(index.shape for index in arrays.values()))
    except ValueError:
        shapes = [index.shape for index in arrays.values()]
        raise IndexError(
            f"Index arrays must broadcast together, but got shapes {shapes}."
        ) from None

    layout = _layout(key) if paired else [axis for axis in _layout(key) if axis != _ARRAYS]
    vectors = [axis for axis, index in arrays.items() if index.ndim]
    if len(paired) == len(vectors) == 1:  # One vector alone keeps its axis, as a slice does.
        layout[layout.index(_ARRAYS)] = vectors[0]

    row, column = op.ndim - 2, op.ndim - 1
    if layout[-2:] not in ([row, column], [column, row]):
        return _array(op, key, indices)
    dtype, op = op.dtype, _members(op, indices[:-2], layout[:-2], paired)
    op = broadcast_map(lambda one: take(one, indices[row], indices[column]), op)
    if op._strong_dtype is None and op.dtype != dtype:
        op = broadcast_map(lambda one: _typed(one, dtype), op)
    return op if layout[-1] == column else op.mT


def _typed(op: Operator, dtype: np.dtype) -> Operator:
    """The weakly typed submatrix `op`, in the `dtype` that it had within the whole matrix."""
    if isinstance(op, Identity):
        return Identity(len(op), dtype)
    return Zero(*op.matrix_shape, dtype) if isinstance(op, Zero) else op * jnp.ones((), dtype)


def _expand(key: Any, shape: tuple[int, ...], mesh: Mesh | None) -> tuple[list[Any], list[Array]]:
    """`key`, with a range or integers in bounds for every axis, and whether each traced one failed.

    `None` stays in the key. So does `...`, which no longer stands for any axis, but still separates
    index arrays as it does in NumPy.
    """
    items = [_as_index(k) for k in (key if isinstance(key, tuple) else (key,))]
    is_mask = lambda k: getattr(k, "dtype", None) == np.bool_
    used = sum(k.ndim if is_mask(k) else 1 for k in items if k is not None and k is not Ellipsis)
    if used > len(shape):
        raise IndexError(
            f"An operator of shape {shape} takes {len(shape)} indices, but got {used}."
        )
    ellipses = sum(k is Ellipsis for k in items)
    if ellipses > 1:
        raise IndexError(f"An index can have one ellipsis (...), but got {ellipses}.")

    out: list[Any] = []
    failures: list[Array] = []
    axis = 0
    for k in items if ellipses else [*items, Ellipsis]:
        if k is None:
            found: list[Any] = []
        elif k is Ellipsis:
            found = [range(size) for size in shape[axis : axis + len(shape) - used]]
        elif isinstance(k, slice):
            found = [_as_range(k, shape[axis])]
        elif is_mask(k):
            if k.shape != shape[axis : axis + k.ndim]:
                raise IndexError(
                    f"A boolean mask on axis {axis} must have shape "
                    f"{shape[axis : axis + k.ndim]}, but got {k.shape}."
                )
            found = list(np.nonzero(k))
        elif isinstance(k, np.ndarray):
            found = [_in_bounds(k, shape[axis], axis)]
        else:
            size, k = shape[axis], k.astype(int)
            message = f"A traced index is out of range for axis {axis} of size {size}."
            failures.append(check((k < -size) | (k >= size), message, mesh=mesh))
            found = [spoiled(jnp.where(k < 0, k + size, k), failures[-1])]
        out += [k, *found] if k is None or k is Ellipsis else found
        axis += len(found)
    return out, failures


def _as_index(k: Any) -> Any:
    if k is None or k is Ellipsis or isinstance(k, slice):
        return k
    traced = is_traced(k)
    index = jnp.asarray(k) if traced else np.asarray(k)
    if index.size == 0 and isinstance(k, list | tuple):
        return index.astype(int)
    if traced and index.dtype == np.bool_:
        raise TypeError(
            "A boolean mask must be concrete, since it decides the result's shape, but got a "
            "traced one. Use an integer array."
        )
    if index.dtype.kind not in "iub" or (index.dtype == np.bool_ and not index.ndim):
        raise IndexError(
            "An index must be an integer, a slice, None, ... or an array of integers or "
            f"booleans, but got {k!r}."
        )
    return index


def _as_range(k: slice, size: int) -> range:
    if is_traced(k.start, k.stop, k.step):
        raise TypeError(
            "A slice must have concrete bounds, but got a traced one. Index with "
            "start + jnp.arange(size) instead."
        )
    return range(size)[k] or range(0)


def _in_bounds(index: np.ndarray, size: int, axis: int) -> np.ndarray:
    outside = (index < -size) | (index >= size)
    if outside.any():
        raise IndexError(
            f"Index {index[outside].flat[0]} is out of range for axis {axis} of size {size}."
        )
    index = index.astype(int)
    return np.where(index < 0, index + size, index)


def _layout(key: list[Any]) -> list[int | str]:
    """Where the result's axes come from. Index arrays come first unless they are adjacent."""
    layout: list[int | str] = []
    places, axis, start = [], 0, 0
    for place, k in enumerate(key):
        if k is None:
            layout.append(_NEW)
        elif isinstance(k, range):
            layout.append(axis)
        elif k is not Ellipsis:
            start = len(layout)
            places.append(place)
        axis += k is not None and k is not Ellipsis
    if places:
        layout.insert(start if places[-1] - places[0] == len(places) - 1 else 0, _ARRAYS)
    return layout


def _members(
    op: Operator, indices: list[Any], layout: list[int | str], paired: tuple[int, ...]
) -> Operator:
    """The batch that `indices`, one for each batch axis, choose."""
    while indices and layout[-1:] == [len(indices) - 1]:
        if not is_whole(indices[-1], op.batch_shape[len(indices) - 1]):
            break
        indices, layout = indices[:-1], layout[:-1]

    shape: tuple[int, ...] = ()
    ends = {}
    for source in layout:
        if isinstance(source, int):
            shape += (len(indices[source]),)
        else:
            shape += (1,) if source == _NEW else paired
        ends[source] = len(shape)

    grids = []
    for axis, index in enumerate(map(positions, indices)):
        end = ends.get(axis, ends.get(_ARRAYS, 0))
        grids.append(
            index.reshape((1,) * (end - index.ndim) + index.shape + (1,) * (len(shape) - end))
        )
    return gather(op, grids, shape)


def _array(op: Operator, key: list[Any], indices: list[Any]) -> Array:
    """Form just the part that holds the result, and let `jnp` arrange it."""
    check_indexable(op.matrix_shape)
    dtype = op.dtype
    narrowed = list(map(_narrow, indices[:-2], op.shape))
    op = _members(op, [kept for kept, _ in narrowed], list(range(op.ndim - 2)), ())
    layout = [k if k is None or k is Ellipsis else _INDEX for k in key]
    arrays = [None if isinstance(rest, slice) else rest for _, rest in narrowed]
    return _formed(op, layout, arrays, *indices[-2:], dtype)


@as_one_program
def _formed(
    op: Operator, layout: list[Any], members: list[Any], rows: Any, columns: Any, dtype: np.dtype
) -> Array:
    """The entries of `op` that `rows` and `columns` choose, indexed as `layout` says.

    `members` has an index for each batch axis, or `None` where the whole axis is kept.
    """
    part_shape: tuple[int, ...]
    kept, rest = map(list, zip(*map(_narrow, (rows, columns), op.matrix_shape), strict=True))
    rest = [slice(None) if index is None else index for index in members] + rest
    both_arrays = not isinstance(rows, range) and not isinstance(columns, range)
    shape = np.broadcast_shapes(rows.shape, columns.shape) if both_arrays else ()
    if both_arrays and math.prod(shape) <= len(kept[-2]) * len(kept[-1]) // 2:
        i, j = (jnp.broadcast_to(index, shape).ravel() for index in (rows, columns))
        rest[-2:] = np.arange(len(i)).reshape(shape), 0
        part, part_shape = lambda one: one._entries(i, j)[:, None], (len(i), 1)
    else:
        part, part_shape = lambda one: take(one, *kept[-2:])._dense(), tuple(map(len, kept[-2:]))

    part_shape = op.batch_shape + part_shape
    excess = size_excess(part_shape, np.dtype(dtype), None, stored_bytes(op))
    if excess:
        raise TooLargeError(
            f"Indexing refused: {excess}. Use slices, or op[rows][:, columns], which stay lazy."
        )
    values = broadcast_map(part, op) if math.prod(part_shape) else jnp.zeros(part_shape)
    remaining = iter(rest)
    arrange = tuple(next(remaining) if k == _INDEX else k for k in layout)
    return values.astype(dtype)[arrange]


def _narrow(index: Any, size: int) -> tuple[Any, Any]:
    """Split an index into the positions to keep along its axis, and an index into those."""
    if isinstance(index, range):
        return index, slice(None)
    if index.size > size:
        return range(size), index
    if isinstance(index, np.ndarray) and not index.ndim:
        return range(int(index), int(index) + 1), 0
    return index.ravel(), np.arange(index.size).reshape(index.shape)

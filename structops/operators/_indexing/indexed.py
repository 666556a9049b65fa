"""Some rows and columns of a matrix that has no cheaper submatrix."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from structops._core.arrays import is_traced
from structops.operators._base import Operator, from_fields, transpose
from structops.operators._indexing.known import Located
from structops.operators._indexing.selection import (
    Positions,
    Selection,
    check_indexable,
    compose,
    map_chunks,
    positions,
    scatter,
    select,
)
from structops.operators._structure import take

_LONG = 64  # A shorter selection is gathered, whatever its order.


class Indexed(Located):
    """`op[rows][:, columns]`. Each selection is a static range, or else a leaf."""

    op: Operator
    arrays: tuple[Int[Array, " k"] | None, ...]
    ranges: tuple[range | None, ...] = eqx.field(static=True)
    # A hint that a selection reads a table of this width by columns, as a Monarch matrix's shuffle
    # does, or else 0. Loading can change the selection, so a product checks it.
    _strides: tuple[int, ...] = eqx.field(static=True, default=(0, 0), kw_only=True, repr=False)

    def __init__(self, op: Operator, rows: Selection, columns: Selection) -> None:
        check_indexable(op.matrix_shape)
        self.op = op
        index_type = jnp.int32 if max(op.matrix_shape) < 2**31 else jnp.int64
        held = lambda s: (jnp.asarray if is_traced(s) else _concrete)(s, index_type)
        self.arrays = tuple(None if isinstance(s, range) else held(s) for s in (rows, columns))
        self.ranges = tuple(s if isinstance(s, range) else None for s in (rows, columns))
        self._strides = tuple(map(_stride, (rows, columns), op.matrix_shape))

    @property
    def _selections(self) -> list[Selection]:
        return [a if r is None else r for a, r in zip(self.arrays, self.ranges, strict=True)]  # type: ignore[misc]

    @property
    def _positions(self) -> tuple[Array | None, ...]:
        return self.arrays

    @property
    def matrix_shape(self) -> tuple[int, int]:
        rows, columns = self._selections
        return len(rows), len(columns)

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        rows, columns = self._selections
        (down, across), n = self._strides, self.op.matrix_shape[1]
        x = _shuffled(x, columns, across, True, lambda x: scatter(x, columns, n))
        return _shuffled(self.op._matmul(x), rows, down, False, lambda x: select(x, rows))

    def _dense(self) -> Float[Array, "m n"]:
        m, n = self.matrix_shape
        if m * n == 0:
            return jnp.zeros((m, n), self.dtype)
        rows, columns = map(positions, self._selections)
        if self.op._has_cheap_entries:

            def by_entries(i: Positions) -> Array:
                return self.op._entries(jnp.repeat(i, n), jnp.tile(columns, len(i))).reshape(-1, n)

            return map_chunks(by_entries, rows, width=8 * n)
        width = sum(self.op.matrix_shape)
        if m < n:
            return map_chunks(lambda i: self.op._rows(i)[:, columns], rows, width=width)
        return map_chunks(lambda j: self.op._columns(j)[rows].T, columns, width=width).T

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        i, j = map(compose, self._selections, (rows, columns))
        return self.op._entries(positions(i), positions(j))

    def _transpose(self) -> Operator:
        rows, columns = self._selections
        flipped = Indexed(transpose(self.op), columns, rows)
        hints = {"_strides": self._strides[::-1], "_known": self._known and self._known[::-1]}
        return from_fields(Indexed, vars(flipped) | hints)

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        i, j = map(compose, self._selections, (rows, columns))
        return take(self.op, i, j)


def _concrete(index: Any, dtype: Any) -> Array:
    """An array that stays concrete under `jit`, so that its hint is checked only once."""
    with jax.ensure_compile_time_eval():
        return jnp.asarray(index, dtype)


def _stride(selection: Selection, size: int) -> int:
    if isinstance(selection, range) or is_traced(selection) or not len(selection) == size >= _LONG:
        return 0
    index = np.asarray(selection)
    width = int(index[1])
    fits = width > 1 and size % width == 0
    return width if fits and (index == np.arange(size).reshape(-1, width).T.ravel()).all() else 0


def _shuffled(x: Array, index: Any, width: int, back: bool, general: Callable[..., Array]) -> Array:
    """`general(x)`, by a transposition if `index` has this stride: XLA's scatter is far slower."""
    if not width:
        return general(x)
    size = len(index)
    turned = lambda x, rows: (
        x.reshape(rows, size // rows, *x.shape[1:]).swapaxes(0, 1).reshape(x.shape)
    )
    quick = lambda x: turned(x, width if back else size // width)
    if not is_traced(index):
        return quick(x) if _stride(index, size) == width else general(x)
    holds = jnp.all(index == turned(jnp.arange(size, dtype=index.dtype), size // width))
    return jax.lax.cond(holds, quick, general, x)

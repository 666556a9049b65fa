"""Some rows and columns of a matrix that has no cheaper submatrix."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops.operators._base import Operator, transpose
from structops.operators._indexing.known import Located, with_known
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


class Indexed(Located):
    """`op[rows][:, columns]`. Each selection is a static range, or else a leaf."""

    op: Operator
    arrays: tuple[Int[Array, " k"] | None, ...]
    ranges: tuple[range | None, ...] = eqx.field(static=True)

    def __init__(self, op: Operator, rows: Selection, columns: Selection) -> None:
        check_indexable(op.matrix_shape)
        self.op = op
        index_type = jnp.int32 if max(op.matrix_shape) < 2**31 else jnp.int64
        self.arrays = tuple(
            None if isinstance(s, range) else jnp.asarray(s, index_type) for s in (rows, columns)
        )
        self.ranges = tuple(s if isinstance(s, range) else None for s in (rows, columns))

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
        return select(self.op._matmul(scatter(x, columns, self.op.matrix_shape[1])), rows)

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
        return with_known(
            Indexed(transpose(self.op), columns, rows), self._known and self._known[::-1]
        )

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        i, j = map(compose, self._selections, (rows, columns))
        return take(self.op, i, j)

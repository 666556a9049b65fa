"""Matrices that are constant along each diagonal, multiplied by FFT."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Inexact

from structops._core.arrays import as_float, broadcast_batches, promoted, with_batch
from structops.operators._base import Operator, Symmetry, batch_marker
from structops.operators._indexing.selection import Positions, Selection, are_equal, positions
from structops.operators._structure import Structure

_DIRECT_ENTRIES = 32 * 32  # Up to this size, a plain product compiles and runs faster than an FFT.


class Toeplitz(Structure):
    """The matrix with this first column and first row, and constant diagonals.

    Without `row` it is symmetric. As in SciPy, `row[0]` is not read: the corner is `column[0]`.

    Example:
        >>> import structops as so
        >>> print(so.Toeplitz([1.0, 2.0], [1.0, 3.0, 4.0]).to_dense())
        [[1. 3. 4.]
         [2. 1. 3.]]
    """

    column: Float[Array, "*batch m"]
    row: Float[Array, "*batch n"] | None

    def __init__(
        self, column: Float[ArrayLike, "*batch m"], row: Float[ArrayLike, "*batch n"] | None = None
    ) -> None:
        column = as_float(column, "column", 1)
        if row is None:
            self.column, self.row = column, None
            self._symmetry = Symmetry.SYMMETRIC
        else:
            row = as_float(row, "row", 1)
            batch = broadcast_batches(column=column.shape[:-1], row=row.shape[:-1])
            self.column, self.row = with_batch(column, batch, 1), with_batch(row, batch, 1)
        self._marker = batch_marker(self.column.shape[:-1])

    @property
    def _row(self) -> Float[Array, " n"]:
        return self.column if self.row is None else self.row

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.column.shape[0], self._row.shape[0]

    @property
    def _diagonals(self) -> Float[Array, " m+n-1"]:
        """Each diagonal's value, from the top right corner to the bottom left."""
        return jnp.concatenate([self._row[:0:-1], self.column])

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        m, n = self.matrix_shape
        if m * n <= _DIRECT_ENTRIES:
            return self._dense() @ x
        size = fft_size(m + n - 1)
        wide = promoted(x.dtype, jnp.float32)
        spectrum = jnp.fft.rfft(self._diagonals.astype(wide), size)
        return convolved(spectrum, x.astype(wide), size, slice(n - 1, n - 1 + m)).astype(x.dtype)

    def _dense(self) -> Float[Array, "m n"]:
        m, n = self.matrix_shape
        if m * n == 0:
            return jnp.zeros((m, n), self.dtype)
        return self._entries(jnp.arange(m)[:, None], jnp.arange(n))

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        return self._diagonals[rows - columns + self.matrix_shape[1] - 1]

    def _transpose(self) -> Operator:
        if self.row is None:
            return self
        corner = self.column[:1] if self.column.size and self.row.size else self.row[:1]
        return Toeplitz(jnp.concatenate([corner, self.row[1:]]), self.column)

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        both_ranges = isinstance(rows, range) and isinstance(columns, range)
        if not (both_ranges and len(rows) and len(columns) and rows.step == columns.step):  # type: ignore[union-attr]
            return super()._take(rows, columns)
        i, j = positions(rows), positions(columns)
        column = self._entries(i, j[:1])
        if self.row is None and are_equal(rows, columns):
            return Toeplitz(column)
        return Toeplitz(column, self._entries(i[:1], j))


def fft_size(least: int) -> int:
    """The smallest power of two times 1, 3, 5, 9 or 15 that is at least `least`."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15))


def convolved(
    spectrum: Inexact[Array, " _"], x: Float[Array, "n k"], size: int, rows: slice
) -> Float[Array, "m k"]:
    """Some `rows` of a circulant of this `size` and `spectrum` times `x`, padded with zeros."""
    product = jnp.fft.irfft(spectrum * jnp.fft.rfft(_row_major(x.T), size), size)
    return _row_major(product[:, rows]).T


def _row_major(a: Array) -> Array:
    """`a`, cut off from the layouts around it. XLA's FFT on a CPU fails on a column-major array."""
    return a if len(a) == 1 else jax.lax.optimization_barrier(a.ravel()).reshape(a.shape)

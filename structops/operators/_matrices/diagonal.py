"""Diagonal matrices."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from structops._core.arrays import as_dtype, as_float, as_size
from structops.operators._base import Operator, OperatorT, Symmetry, batch_marker, from_fields
from structops.operators._indexing.indexed import Indexed
from structops.operators._indexing.known import forgotten
from structops.operators._indexing.selection import Positions, Selection, are_equal, select
from structops.operators._matrices.sparse import Sparse, with_pattern
from structops.operators._structure import Structure

# The size of each factor of a Kronecker product of diagonals, and whether its entries differ.
Axes = tuple[tuple[int, bool], ...]


class Diagonal(Structure):
    """The matrix with `d` on its diagonal, or a batch if `d` has more than one axis.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> print(so.solve(so.Diagonal([2.0, 4.0]), jnp.ones(2)))
        [0.5  0.25]
    """

    d: Float[Array, "*batch n"]
    # A hint that `d` was made as such a product. Training or loading can change `d`, so a solver
    # that uses the hint checks it.
    _axes: Axes | None = eqx.field(static=True, default=None, kw_only=True, repr=False)

    def __init__(self, d: Float[ArrayLike, "*batch n"]) -> None:
        self.d, self._axes = as_float(d, "d", 1), None
        self._marker = batch_marker(self.d.shape[:-1])
        self._symmetry = Symmetry.SYMMETRIC

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.d.shape[0], self.d.shape[0]

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self.d[:, None] * x

    def _dense(self) -> Float[Array, "n n"]:
        return jnp.diag(self.d)

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        return jnp.where(rows == columns, self.d[rows], 0)

    def _diagonal(self) -> Float[Array, " n"]:
        return self.d

    def _transpose(self) -> Operator:
        return self

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        if isinstance(rows, range) and are_equal(rows, columns):
            return Diagonal(select(self.d, rows))
        return super()._take(rows, columns)


def kronecker_axes(op: Operator) -> Axes | None:
    """The hint of a diagonal that was made as a Kronecker product."""
    return op._axes if isinstance(op, Diagonal) else None


def with_axes(op: OperatorT, axes: Axes | None) -> OperatorT:
    """`op` with this hint, if it is a `Diagonal`."""
    return from_fields(type(op), vars(op) | {"_axes": axes}) if isinstance(op, Diagonal) else op


def without_hints(tree: Any) -> Any:
    """`tree`, with no hint on any `Diagonal`, `Sparse` or `Indexed` in it."""

    def plain(x: Any) -> Any:
        if isinstance(x, Indexed):
            return from_fields(type(x), vars(x) | {"op": without_hints(x.op), "_strides": (0, 0)})
        return with_pattern(x, None) if isinstance(x, Sparse) else with_axes(x, None)

    has_hint = lambda x: isinstance(x, Diagonal | Sparse | Indexed)
    return jax.tree.map(plain, forgotten(tree), is_leaf=has_hint)


class Identity(Structure):
    """The `n` by `n` identity. Without a `dtype`, it takes that of whatever it meets.

    Example:
        >>> import structops as so
        >>> print(round(float(so.logdet(2 * so.Identity(5))), 4))
        3.4657
    """

    _size: int = eqx.field(static=True)
    _dtype: np.dtype | None = eqx.field(static=True)

    def __init__(self, n: int, dtype: Any = None) -> None:
        self._size = as_size(n, "n")
        self._dtype = as_dtype(dtype)
        self._symmetry = Symmetry.PSD

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self._size, self._size

    @property
    def _strong_dtype(self) -> np.dtype | None:
        return self._dtype

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return x

    def _dense(self) -> Float[Array, "n n"]:
        return jnp.eye(self._size, dtype=self.dtype)

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        return jnp.asarray(rows == columns, self.dtype)

    def _diagonal(self) -> Float[Array, " n"]:
        return jnp.ones(self._size, self.dtype)

    def _transpose(self) -> Operator:
        return self

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        if isinstance(rows, range) and are_equal(rows, columns):
            return Identity(len(rows), self._dtype)
        return super()._take(rows, columns)

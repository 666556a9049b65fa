"""A matrix stored entry by entry."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from structops._core.arrays import (
    TooLargeError,
    size_excess,
    stored_bytes,
    transposed_times,
)
from structops.operators._base import Operator, batch_marker
from structops.operators._batching.joining import as_stored
from structops.operators._indexing.selection import Positions, Selection, select
from structops.operators._matrices.sparse import from_foreign, is_foreign
from structops.operators._structure import Structure


class Dense(Structure):
    """The matrix `a`, or a batch if `a` has more than two axes.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> print(so.Dense([[1.0, 2.0], [3.0, 4.0]]) @ jnp.ones(2))
        [3. 7.]
    """

    a: Float[Array, "*batch m n"]

    def __init__(self, a: Float[ArrayLike, "*batch m n"]) -> None:
        self.a = as_matrix(a, "a", "Use it as an operator, without so.Dense.")
        self._marker = batch_marker(self.a.shape[:-2])

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.a.shape[0], self.a.shape[1]

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        return self.a @ x

    def _rmatmul(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        return transposed_times(self.a, x)

    def _dense(self) -> Float[Array, "m n"]:
        return self.a

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        return self.a[rows, columns]

    def _diagonal(self) -> Float[Array, " k"]:
        return jnp.diagonal(self.a)

    def _transpose(self) -> Operator:
        return Dense(self.a.T)

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        return Dense(select(select(self.a, rows).T, columns).T)


def adopted(value: Any, name: str) -> Any:
    """`value`, or its operator if it is a sparse matrix of SciPy's or of JAX's."""
    return from_foreign(value, name) if is_foreign(value) else value


def as_matrix(value: Any, name: str, remedy: str) -> Float[Array, "*batch m n"]:
    """`value` as an array. An operator is formed, or else refused with this `remedy`."""
    value = adopted(value, name)
    if not isinstance(value, Operator):
        return as_stored(value, name, 2)
    if excess := size_excess(value.shape, np.dtype(value.dtype), None, stored_bytes(value)):
        raise TooLargeError(f"Forming {name} is refused: {excess}. {remedy}")
    return value.to_dense()


def as_operator(value: Any, name: str) -> Operator:
    """`value` as an operator; a plain matrix becomes `Dense`, and a sparse one `Sparse`."""
    value = adopted(value, name)
    return value if isinstance(value, Operator) else Dense(as_stored(value, name, 2))

"""A multiple of a matrix."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from structops.operators._base import Operator, part_of, symmetry, transpose
from structops.operators._indexing.selection import Positions, Selection
from structops.operators._matrices.diagonal import Diagonal, Identity
from structops.operators._structure import Structure, take


class Scaled(Structure):
    """`scale * op`. The scale is presumed positive, so a PSD operator stays PSD."""

    op: Operator
    scale: Float[Array, ""]
    _passes_symmetry: ClassVar[bool] = True

    def __init__(self, op: Operator, scale: Float[Array, ""]) -> None:
        self.op, self.scale = op, scale
        self._symmetry = symmetry(op)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.op.matrix_shape

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        return self.scale * self.op._matmul(x)

    def _dense(self) -> Float[Array, "m n"]:
        return self.scale * self.op._dense().astype(self.dtype)

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        return self.scale * self.op._entries(rows, columns)

    def _diagonal(self) -> Float[Array, " k"]:
        return self.scale * self.op._diagonal()

    def _transpose(self) -> Operator:
        return Scaled(transpose(self.op), self.scale)

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        return part_of(self, Scaled(take(self.op, rows, columns), self.scale))


def unscale(op: Operator) -> tuple[Float[Array, ""], Operator]:
    """`op` as a scale and the operator that it multiplies."""
    return (op.scale, op.op) if isinstance(op, Scaled) else (jnp.asarray(1.0), op)


def unscaled(op: Operator) -> Any:
    """`op` without its scale."""
    return op.op if isinstance(op, Scaled) else op


def is_diagonal(op: Operator) -> bool:
    return isinstance(unscaled(op), Diagonal | Identity)


def diagonal_values(op: Operator) -> Float[Array, "*n"]:
    """The diagonal of an operator that `is_diagonal`; a scalar where it is constant."""
    scale, inner = unscale(op)
    if isinstance(inner, Diagonal):
        return inner.d if inner is op else scale * inner.d
    return scale if op._strong_dtype is None else scale.astype(op.dtype)


def diagonal_operator(values: Float[Array, "*n"], size: int) -> Operator:
    """The inverse of `diagonal_values`."""
    return Diagonal(values) if values.ndim else Scaled(Identity(size), values)

"""A multiple of a matrix: by an array, which is a leaf, or by a constant, which is not."""

import dataclasses
import itertools
import operator
from collections.abc import Container
from typing import Any, ClassVar, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structops._core.arrays import is_traced, strong_dtype
from structops._core.meshes import cut_like
from structops.operators._base import Operator, from_fields, part_of, symmetry, transpose
from structops.operators._indexing.selection import Positions, Selection
from structops.operators._matrices.diagonal import Diagonal, Identity
from structops.operators._structure import Structure, take


@dataclasses.dataclass(frozen=True)
class Number:
    """A constant of a formula, such as the -1 in `a - b`. With an array it gives an array."""

    value: float
    strong: np.dtype | None = None  # Its type, unless that is weak.

    ndim: ClassVar[int] = 0
    __array_ufunc__: ClassVar[None] = None

    @property
    def _strong_dtype(self) -> np.dtype | None:
        return self.strong

    @property
    def array(self) -> Float[Array, ""]:
        return jnp.asarray(self.value, self.strong)

    def _with(self, fn: Any, other: Any) -> Any:
        if not isinstance(other, Number):
            return fn(self.array, other)
        return Number(fn(self.value, other.value), strong_dtype(self, other))

    def __add__(self, other: Any) -> Any:
        return self._with(operator.add, other)

    def __mul__(self, other: Any) -> Any:
        return self._with(operator.mul, other)

    __radd__, __rmul__ = __add__, __mul__


Scale: TypeAlias = Float[Array, ""] | Number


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
        return scaled(transpose(self.op), scale_of(self))

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        return part_of(self, scaled(take(self.op, rows, columns), scale_of(self)))


class Multiple(Scaled):
    """A constant times `op`. The constant is static, so no optimiser moves it."""

    number: Number = eqx.field(static=True)

    def __init__(self, op: Operator, number: Number) -> None:
        self.op, self.number = op, number
        self._symmetry = symmetry(op)

    def _scale(self) -> Float[Array, "*mapped"]:
        array, batch = self.number.array, self._mapped_shape
        return cut_like(jnp.broadcast_to(array, batch), self._marker) if batch else array

    scale: ClassVar[Any] = property(_scale)  # type: ignore[misc]

    @property
    def _strong_dtype(self) -> np.dtype | None:
        return strong_dtype(self.op, self.number)


def scaled(op: Operator, scale: Scale) -> Scaled:
    return Multiple(op, scale) if isinstance(scale, Number) else Scaled(op, scale)


def scale_of(op: Operator) -> Scale:
    """The scale of `op`, which is a constant if it is no leaf."""
    if isinstance(op, Multiple):
        return op.number
    return op.scale if isinstance(op, Scaled) else Number(1.0)


def is_negative(value: Any) -> bool:
    """Whether an array, or an operator's constants and leaves, are known to hold a value < 0."""
    constants = [number.value for number in numbers_in(value) if number is not None]
    is_here = lambda a: getattr(a, "is_fully_addressable", True) or a.is_fully_replicated
    known = [leaf for leaf in jax.tree.leaves(value) if not is_traced(leaf) and is_here(leaf)]
    return any(np.any(np.asarray(entries) < 0) for entries in (*constants, *known))


def _is_scaled(part: Any) -> bool:
    return isinstance(part, Scaled)


def numbers_in(tree: Any) -> list[Number | None]:
    """For each scale in `tree`, outermost first, its constant if it is one."""
    found: list[Number | None] = []
    for part in filter(_is_scaled, jax.tree.leaves(tree, is_leaf=_is_scaled)):
        found += [getattr(part, "number", None), *numbers_in(part.op)]
    return found


def with_leaves(tree: Any, chosen: Container[int] | None = None) -> Any:
    """`tree` with its constants as leaves, so that one program or one batch serves any values.

    `chosen` limits that to these places in `numbers_in`.
    """
    places = itertools.count()

    def change(part: Any) -> Any:
        if not _is_scaled(part):
            return part
        place, fields = next(places), vars(part) | {"op": inside(part.op)}
        if isinstance(part, Multiple) and (chosen is None or place in chosen):
            del fields["number"]
            return from_fields(Scaled, fields | {"scale": part.scale})
        return from_fields(type(part), fields)

    inside = lambda tree: jax.tree.map(change, tree, is_leaf=_is_scaled)
    return inside(tree) if any(numbers_in(tree)) else tree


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


def diagonal_or_number(op: Operator) -> Any:
    """`diagonal_values`, or a `Number` where they come from no leaf."""
    if isinstance(unscaled(op), Identity) and isinstance(number := scale_of(op), Number):
        return Number(number.value, op._strong_dtype)
    return diagonal_values(op)


def diagonal_operator(values: Any, size: int) -> Operator:
    """The inverse of `diagonal_values` and of `diagonal_or_number`."""
    return Diagonal(values) if values.ndim else scaled(Identity(size), values)

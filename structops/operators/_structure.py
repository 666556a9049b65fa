"""What the built-in operators share: a dtype that follows from their parts, and submatrices."""

import dataclasses
import operator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structops._core.arrays import default_if_none, strong_dtype
from structops.operators._base import Operator, at_least, symmetry
from structops.operators._indexing.selection import Selection, are_equal, is_whole

_MAX_DEPTH = 100  # Every method recurses, and must stay within Python's limit.


def is_operator(value: Any) -> bool:
    return isinstance(value, Operator)


class Structure(Operator):
    """An operator made of arrays and other operators, whose types decide its own."""

    _levels: ClassVar[int] = 1  # What it adds to the depth of its parts.
    _passes_symmetry: ClassVar[bool] = False  # Whether its symmetry may come from a product in it.

    def __check_init__(self) -> None:
        if _depth(self, {}) > _MAX_DEPTH:
            raise ValueError(
                f"Operators may nest {_MAX_DEPTH} deep, where a level of blocks counts as 5, but "
                f"this {type(self).__name__} goes deeper. Form a part with so.Dense(op), or write "
                "the recurrence as a loop in a so.Function."
            )

    def _tied(self, is_symmetric: bool = False) -> Operator:
        """This operator, with ties in each product that is symmetric, or in a sum that is."""
        is_symmetric = self._passes_symmetry and (is_symmetric or self.is_symmetric)
        fields, tree = jax.tree.flatten(self, is_leaf=lambda a: a is not self and is_operator(a))
        new = [a._tied(is_symmetric) if isinstance(a, Structure) else a for a in fields]
        return jax.tree.unflatten(tree, new) if any(map(operator.is_not, new, fields)) else self

    @property
    def _parts(self) -> list[Any]:
        fields = [f for f in dataclasses.fields(self) if not f.metadata.get("static")]
        values = [
            getattr(self, f.name)
            for f in fields
            if f.name not in ("_marker", "_map_this_with_so_vmap")
        ]
        return jax.tree.leaves(values, is_leaf=is_operator)

    @property
    def _strong_dtype(self) -> np.dtype | None:
        real = [p for p in self._parts if is_operator(p) or jnp.issubdtype(p.dtype, jnp.floating)]
        return strong_dtype(*real)

    @property
    def dtype(self) -> np.dtype:
        """The type of the entries."""
        return default_if_none(self._strong_dtype)

    @property
    def _has_cheap_entries(self) -> bool:
        operators = filter(is_operator, self._parts)
        return super()._has_cheap_entries and all(op._has_cheap_entries for op in operators)

    @property
    def _may_solve(self) -> bool:
        return any(op._may_solve for op in filter(is_operator, self._parts))

    def _rmatmul(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        return self._transpose()._matmul(x)


def _depth(op: Structure, seen: dict[int, int]) -> int:
    if id(op) not in seen:
        inner = [_depth(part, seen) for part in op._parts if isinstance(part, Structure)]
        seen[id(op)] = op._levels + max(inner, default=0)
    return seen[id(op)]


def take(op: Operator, rows: Selection, columns: Selection) -> Operator:
    """A submatrix of one matrix. Equal rows and columns keep its symmetry."""
    m, n = op.matrix_shape
    if is_whole(rows, m) and is_whole(columns, n):
        return op
    part = op._take(rows, columns)
    return at_least(part, symmetry(op)) if are_equal(rows, columns) else part

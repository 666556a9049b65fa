"""Positions that stay known where their arrays are traced, as a static hint.

A program that has a hint is compiled for those positions alone. So an operator gets one only as it
enters a solver, or a `vmap` that would hide its positions. A solver checks the hint as it runs.
"""

import abc
import hashlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from structops._core.arrays import is_traced
from structops.operators._base import batch_marker, from_fields
from structops.operators._structure import Structure, is_operator

_SMALL = 256  # No method wants the positions in a matrix of this size.


class Known:
    """An array of integers that compares by its contents, without the batch axes that repeat it."""

    def __init__(self, array: Any) -> None:
        array = np.asarray(array)
        while array.ndim > 1 and len(array) and (array == array[0]).all():
            array = array[0]
        self.array = np.array(array, np.int32, order="C")
        self.key = self.array.shape, hashlib.sha256(self.array).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Known) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"Known({self.key[1][:4].hex()})"


Hint = tuple[Known | None, ...]


class Located(Structure):
    """An operator that holds an array of rows, or of columns, or both."""

    _known: Hint | None = eqx.field(static=True, default=None, kw_only=True, repr=False)

    @property
    @abc.abstractmethod
    def _positions(self) -> tuple[Any, ...]:
        """The two arrays. One that it lacks is `None`."""


def with_known(op: Any, hint: Hint | None) -> Any:
    return from_fields(type(op), vars(op) | {"_known": hint})


def _is_located(part: Any) -> bool:
    return isinstance(part, Located)


def parts_with_positions(tree: Any) -> list[Any]:
    """The operators in `tree` that hold positions, each after those inside it."""
    found = []
    for op in filter(_is_located, jax.tree.leaves(tree, is_leaf=_is_located)):
        found += parts_with_positions(getattr(op, "op", None))
        found += [op] if jax.tree.leaves(op._positions) else []
    return found


def with_hints(tree: Any, hint: Callable[[Any], Hint | None]) -> Any:
    """`tree`, with the `hint` of each of its `parts_with_positions`, asked for in that order."""

    def one(op: Any) -> Any:
        if not _is_located(op):
            return op
        if hasattr(op, "op"):
            op = from_fields(type(op), vars(op) | {"op": with_hints(op.op, hint)})
        return with_known(op, hint(op)) if jax.tree.leaves(op._positions) else op

    return jax.tree.map(one, tree, is_leaf=_is_located) if parts_with_positions(tree) else tree


def forgotten(tree: Any) -> Any:
    return with_hints(tree, lambda _: None)


def as_read(op: Any) -> Hint | None:
    """The hint that the positions give if they are concrete, or else the one that `op` has."""
    arrays = jax.tree.leaves(op._positions)
    if is_traced(arrays) or not all(map(eqx.is_array, arrays)):
        return op._known
    return tuple(None if array is None else Known(array) for array in op._positions)


def is_worth_knowing(op: Any) -> bool:
    parts = parts_with_positions(op) if is_operator(op) else []
    return bool(parts) and max(max(part.matrix_shape) for part in (op, *parts)) > _SMALL


def before_mapping(op: Any) -> Any:
    """`op`, for a `vmap` whose results are traced because it is under `jit`."""
    return with_hints(op, as_read) if is_worth_knowing(op) and is_traced(batch_marker()) else op

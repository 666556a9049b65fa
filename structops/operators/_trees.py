"""A pytree as one vector: its float arrays, in the order of `jax.flatten_util.ravel_pytree`."""

import enum
import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from structops._core.arrays import as_float, strong_dtype
from structops._core.meshes import replicated
from structops.ragged._ragged import Ragged


class _Place(enum.Enum):
    FLOAT = 0
    OTHER = 1


class Flat(eqx.Module):
    """A pytree, as its float arrays, its other arrays, and the rest, which is static."""

    floats: tuple[Array, ...]
    others: tuple[Any, ...]
    structure: Any = eqx.field(static=True)
    places: tuple[Any, ...] = eqx.field(static=True)  # A `_Place`, or a leaf that is no array.

    @staticmethod
    def of(tree: Any, name: str) -> "Flat":
        leaves, structure = jax.tree.flatten_with_path(tree)
        floats, others, places = [], [], []
        for path, leaf in leaves:
            if eqx.is_inexact_array(leaf):
                floats.append(as_float(leaf, name + jax.tree_util.keystr(path)))
                leaf = _Place.FLOAT
            elif eqx.is_array(leaf):
                others.append(leaf)
                leaf = _Place.OTHER
            places.append(leaf)
        return Flat(tuple(floats), tuple(others), structure, tuple(places))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [leaf.shape for leaf in self.floats]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def tree(self) -> Any:
        arrays = {_Place.FLOAT: iter(self.floats), _Place.OTHER: iter(self.others)}
        leaves = [next(arrays[p]) if isinstance(p, _Place) else p for p in self.places]
        return jax.tree.unflatten(self.structure, leaves)

    def vector(self, batch: tuple[int, ...] = ()) -> Float[Array, "*batch n"]:
        """The floats in a row. With a `batch`, each array has those leading axes."""
        return _joined(replicated(self.floats), batch)

    def holding(self, vector: Float[Array, "*batch n"]) -> "Flat":
        """The same form with these floats. Arrays of several types get their own types back."""
        return Flat(_split(vector, self.floats), self.others, self.structure, self.places)


@eqx.filter_jit
def _joined(floats: tuple[Array, ...], batch: tuple[int, ...]) -> Float[Array, "*batch n"]:
    rows = [a.reshape(*batch, math.prod(a.shape[len(batch) :])) for a in floats]
    dtype = strong_dtype(*(row for row in rows if row.size))
    rows = [row if dtype is None else row.astype(dtype) for row in rows if row.size]
    return jnp.concatenate(rows, axis=-1) if rows else jnp.zeros((*batch, 0))


@jax.jit
def _split(vector: Float[Array, "*batch n"], like: tuple[Array, ...]) -> tuple[Array, ...]:
    ends = list(itertools.accumulate(a.size for a in like))
    is_mixed = len({a.dtype for a in like if a.size}) > 1
    pieces = (
        vector[..., end - a.size : end].reshape(vector.shape[:-1] + a.shape)
        for a, end in zip(like, ends, strict=True)
    )
    return tuple(
        piece.astype(a.dtype) if is_mixed or not a.size else piece
        for piece, a in zip(pieces, like, strict=True)
    )


def as_flat(value: Any, name: str, size: int, axis: int = -2) -> Flat | None:
    """`value` as a pytree of `size` floats, or `None` if it is to be read as an array.

    A list or a tuple is an array if it holds only numbers, or if its arrays stack to one that has
    `size` entries along `axis`.
    """
    is_array = any(hasattr(type(value), hook) for hook in ("__array__", "__jax_array__"))
    if is_array or value is None or isinstance(value, Ragged) or jax.tree_util.all_leaves([value]):
        return None
    if isinstance(value, list | tuple) and (shape := _stacked_shape(value)) is not None:
        is_record = hasattr(value, "_fields") and all(map(eqx.is_inexact_array, value))
        if len(shape) == 1 and not is_record:
            return None
        if len(shape) > 1 and (shape[axis] == size or not _holds_arrays(value)):
            return None
    elif isinstance(value, list | tuple) and not _holds_arrays(value):
        return None
    flat = Flat.of(value, name)
    if flat.size != size:
        raise ValueError(
            f"{name} must hold {size} floats to match the operator, but this "
            f"{type(value).__name__} holds {flat.size}, in arrays of shapes {flat.shapes}. Leaves "
            "that are not float arrays don't count."
        )
    return flat


def _stacked_shape(value: Any) -> tuple[int, ...] | None:
    """The shape that nested lists have as an array, if they are one."""
    if not isinstance(value, list | tuple):
        is_plain = hasattr(value, "shape") or jax.tree_util.all_leaves([value])
        return tuple(getattr(value, "shape", ())) if is_plain else None
    if all(type(item) in (int, float) for item in value):
        return (len(value),)
    shape, *others = set(map(_stacked_shape, value))
    return None if others or shape is None else (len(value), *shape)


def _holds_arrays(value: Any) -> bool:
    return any(map(eqx.is_inexact_array, jax.tree.leaves(value)))

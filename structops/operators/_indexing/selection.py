"""Selections: the positions kept along one axis, all in range and none negative.

A `range` is static, so structure can follow it. An integer array may be traced.
"""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from structops._core.chunks import in_chunks

Positions: TypeAlias = Int[Array, " k"] | Int[np.ndarray, " k"]
Selection: TypeAlias = range | Positions

_Tree = TypeVar("_Tree")
_CHUNK_ENTRIES = 2**20


def positions(selection: Selection) -> Positions:
    if isinstance(selection, range):
        return np.arange(selection.start, selection.stop, selection.step)
    return selection


def as_slice(selection: range) -> slice:
    if not selection:
        return slice(0, 0)
    return slice(selection.start, selection.stop if selection.stop >= 0 else None, selection.step)


def select(array: Array, selection: Selection) -> Array:
    """The selected part of `array`'s first axis."""
    return array[as_slice(selection) if isinstance(selection, range) else selection]


def scatter(array: Array, selection: Selection, size: int) -> Array:
    """The transpose of `select`: `array`'s rows added into `size` rows of zeros."""
    if is_whole(selection, size):
        return array
    index = as_slice(selection) if isinstance(selection, range) else selection
    return jnp.zeros((size, *array.shape[1:]), array.dtype).at[index].add(array)


def compose(first: Selection, second: Selection) -> Selection:
    """The one selection that `first` and then `second` make."""
    if isinstance(second, range):
        return first[as_slice(second)]
    if isinstance(first, range):
        return first.start + first.step * second
    return jnp.asarray(first)[second]


def check_indexable(shape: tuple[int, ...]) -> None:
    """Refuse a shape whose positions would wrap around in JAX's integers."""
    if max(shape) > jnp.iinfo(jnp.result_type(int)).max:
        raise ValueError(
            f"Positions in an operator of shape {shape} need 64-bit integers. Turn on "
            "jax_enable_x64, or index its parts."
        )


def is_whole(selection: Selection, size: int) -> bool:
    return isinstance(selection, range) and selection == range(size)


def are_equal(rows: Selection, columns: Selection) -> bool:
    """Whether two selections are known to be the same."""
    if isinstance(rows, range) and isinstance(columns, range):
        return rows == columns
    return rows is columns


def map_chunks(fn: Callable[..., _Tree], *indices: Positions, width: int, least: int = 16) -> _Tree:
    """`fn(*indices)`, a few positions at a time. One position takes `width` numbers of memory."""
    most = max(_CHUNK_ENTRIES // max(width, 1), least)
    if len(indices[0]) <= most:
        return fn(*indices)
    return in_chunks(jax.checkpoint(fn, prevent_cse=False), indices, most, "edge")

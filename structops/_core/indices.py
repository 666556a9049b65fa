"""Gathers and sums at positions that are known to be in range, and are often constants."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array

LONG = 2**12  # XLA may compute with so many constants as it compiles.
_IN_RANGE: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def unfolded(array: Any) -> Array:
    """`array`, with which XLA won't compute as it compiles. That is far slower than the program."""
    return jax.lax.optimization_barrier(array)


def _positions(index: Any) -> Array:
    return unfolded(index.astype(np.int32, copy=False)) if isinstance(index, np.ndarray) else index


def picked(array: Array, index: Any) -> Array:
    """`array[index]`."""
    return array.at[_positions(index)].get(**_IN_RANGE)


def added_at(array: Array, index: Any, values: Array) -> Array:
    """`array.at[index].add(values)`."""
    return array.at[_positions(index)].add(values, **_IN_RANGE)

"""Indexing by a loop's counter. It is in range, so these compile to less than NumPy's spelling."""

from jax import lax
from jaxtyping import Array, Int


def at(a: Array, index: Int[Array, ""], axis: int = 0) -> Array:
    return lax.dynamic_index_in_dim(a, index, axis, keepdims=False, allow_negative_indices=False)


def put(a: Array, index: Int[Array, ""], part: Array, axis: int = 0) -> Array:
    return lax.dynamic_update_index_in_dim(a, part, index, axis, allow_negative_indices=False)

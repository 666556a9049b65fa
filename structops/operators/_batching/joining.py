"""Many small arrays, and one made of them, without a program to compile for each shape."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from structops._core.arrays import as_float, is_traced
from structops._core.narrowing import check_narrowing
from structops.operators._base import batch_marker

_FAN_IN = 10
_HOST_BYTES = 2**26  # More than this is quicker to join where it lies, compiling included.


def are_for_host(arrays: Sequence[Any]) -> bool:
    """Whether NumPy can handle these and lose nothing: no trace, weak type or placement."""

    def is_plain(a: Any) -> bool:
        if isinstance(a, jax.core.Tracer) or not jnp.issubdtype(a.dtype, jnp.number):
            return False
        return not isinstance(a, jax.Array) or not (a.weak_type or a.committed)

    if not all(map(is_plain, arrays)) or sum(a.nbytes for a in arrays) > _HOST_BYTES:
        return False
    return jax.sharding.get_abstract_mesh().empty and not is_traced(batch_marker())


def as_stored(value: Any, name: str, min_ndim: int = 0) -> Array:
    """`as_float`, whose `jnp.asarray` would compile a program for the shape of a NumPy array."""
    is_float = type(value) is np.ndarray and value.dtype in (np.float32, np.float64)
    if is_float and value.ndim and are_for_host([value]):
        check_narrowing(value, name)
        value = jax.device_put(np.array(value, jax.dtypes.canonicalize_dtype(value.dtype)))
    return as_float(value, name, min_ndim)


def joined(arrays: Sequence[Array], axis: int = 0) -> Array:
    """`jnp.concatenate`. XLA takes seconds to compile one of a thousand, so this makes a tree."""
    while len(arrays) > _FAN_IN:
        starts = range(0, len(arrays), _FAN_IN)
        parts = [jnp.concatenate(arrays[i : i + _FAN_IN], axis) for i in starts]
        arrays = jax.lax.optimization_barrier(parts)  # Or it would merge them again.
    return jnp.concatenate(arrays, axis)


def stacked(*arrays: Array) -> Array:
    """`jnp.stack`, for arrays of one type. It keeps a weak type."""
    first = arrays[0]
    if are_for_host(arrays):
        return jax.device_put(np.stack(arrays))
    if first.size == 0 or all(a is first for a in arrays):
        return jnp.broadcast_to(first, (len(arrays), *first.shape))
    return joined([a if a.ndim else a[None] for a in arrays]).reshape(len(arrays), *first.shape)

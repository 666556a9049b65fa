"""Memory that no shape shows: that of `vmap`'s axes."""

import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from structops._core.arrays import MAX_BYTES, format_bytes


def watch(tree: Any, size: float, what: str, limit: float | None = None) -> Int[Array, ""]:
    """Zero. If `vmap` maps `tree` so that `size` bytes a member pass the limit, it also warns.

    Add the result to a status, so that it is not dropped before `vmap` sees it.
    """
    arrays = [leaf for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf)]
    return _watch(size, 1, what, limit or MAX_BYTES, *jax.lax.stop_gradient(arrays))


def _watch(size: float, count: int, what: str, limit: float, *arrays: Array) -> Int[Array, ""]:
    zero = jax.custom_batching.custom_vmap(lambda *_: jnp.zeros((), jnp.int32))

    @zero.def_vmap
    def batch(members: int, batched: Any, *arrays: Array) -> tuple[Array, bool]:
        total = members * count
        if not any(batched):
            return _watch(size, count, what, limit, *arrays), False
        if total * size <= limit:
            return _watch(size, total, what, limit, *arrays), False
        warnings.warn(
            f"A batch of {total:,} would take at least {format_bytes(total * size)} of memory for "
            f"{what}, above the limit of {format_bytes(limit)}. Work in chunks, with "
            f"jax.lax.map(f, members, batch_size={max(int(limit / size / count), 1)}).",
            stacklevel=2,
        )
        return jnp.zeros((), jnp.int32), False

    return zero(*arrays)

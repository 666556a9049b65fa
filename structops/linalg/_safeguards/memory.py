"""Memory that no shape shows: that of `vmap`'s axes."""

import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from structops._core.arrays import MAX_BYTES, format_bytes, is_traced
from structops.linalg._safeguards.fallback import if_needed


def count_members(tree: Any) -> int:
    """How many members the `vmap`s that map `tree` have. One outside a `jit` does not show yet."""
    counts = [1]
    if is_traced(tree):
        _each_vmap(counts.append, tree)
    return counts[-1]


def in_turn_under_vmap(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, for one member of any `vmap` at a time. A derivative runs it again."""
    zeros = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), eqx.filter_eval_shape(fn, *args))
    return if_needed(jnp.asarray(True), zeros, fn, *args)


def watch(tree: Any, size: float, what: str, limit: float | None = None) -> Int[Array, ""]:
    """Zero. If `vmap` maps `tree` so that `size` bytes a member pass the limit, it also warns.

    That happens only where members can't take turns. Add the result to a status, so that it is not
    dropped before `vmap` sees it.
    """
    most = int((limit or MAX_BYTES) // max(size, 1))

    def warn(count: int) -> None:
        if count > most:
            warnings.warn(
                f"A batch of {count:,} takes at least {format_bytes(count * size)} of memory for "
                f"{what}, above the limit of {format_bytes(limit or MAX_BYTES)}. Work in chunks, "
                f"with jax.lax.map(f, members, batch_size={max(most, 1)}).",
                stacklevel=2,
            )

    return _each_vmap(warn, tree)


def _each_vmap(notice: Callable[[int], None], tree: Any, count: int = 1) -> Int[Array, ""]:
    """Zero. Each `vmap` that maps `tree` calls `notice` with the number of members so far."""
    zero = jax.custom_batching.custom_vmap(lambda *_: jnp.zeros((), jnp.int32))

    @zero.def_vmap
    def batch(members: int, batched: Any, *arrays: Array) -> tuple[Array, bool]:
        is_mapped = any(batched) and not jax.export.is_symbolic_dim(members)
        if is_mapped:
            notice(count * members)
        return _each_vmap(notice, arrays, count * members if is_mapped else count), False

    return zero(*jax.lax.stop_gradient(list(filter(eqx.is_array, jax.tree.leaves(tree)))))

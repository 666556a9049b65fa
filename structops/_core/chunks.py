"""The loop that keeps a computation on many rows or columns within bounded memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def in_chunks(fn: Callable[..., Any], arrays: Sequence[Any], most: int, mode: str) -> Any:
    """`fn(*arrays)`, on at most `most` rows at a time. `jnp.pad`'s `mode` fills the last chunk.

    A result has a row for each row. One that is a scalar comes back with an entry for each chunk.
    """
    count = len(arrays[0])
    size = -(-count // -(-count // most))  # As many chunks, with the least padding.
    edges = lambda a: [(0, -count % size)] + [(0, 0)] * (a.ndim - 1)
    chunks = [jnp.pad(a, edges(a), mode).reshape(-1, size, *a.shape[1:]) for a in arrays]
    out = jax.lax.map(lambda chunk: fn(*chunk), chunks)
    return jax.tree.map(lambda a: a if a.ndim == 1 else jax.lax.collapse(a, 0, 2)[:count], out)


def by_columns(fn: Callable[[Array], Any], b: Float[Array, "n k"], most: int) -> Any:
    """`fn(b)`, on at most `most` columns at a time."""
    if jax.export.is_symbolic_dim(b.shape[1]) or b.shape[1] <= most:
        return fn(b)
    flip = functools.partial(jax.tree.map, jnp.transpose)
    return flip(in_chunks(lambda rows: flip(fn(rows.T)), [b.T], most, "constant"))

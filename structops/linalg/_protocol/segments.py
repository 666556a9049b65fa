"""Tests and norms of a whole matrix's columns, or with ragged `rows`, of each segment's."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from structops import ragged
from structops.linalg._numerics.norms import non_finite, relative_norm
from structops.ragged._layout import lookup
from structops.ragged._ragged import Ragged


def norm_in(rows: Ragged | None, r: Array, b: Float[Array, "n k"]) -> Float[Array, "*segments k"]:
    """`relative_norm`, in the one matrix or in each segment."""
    if rows is None:
        return relative_norm(r, b)
    largest = ragged.max(rows._replace(values=jnp.abs(b)))
    scale = lookup(jnp.where(largest > 0, largest, 1), rows.segment_ids, 1)
    squares = lambda v: ragged.sum(rows._replace(values=(v / scale) ** 2))
    return jnp.sqrt(squares(r) / jnp.maximum(squares(b), 1))


def any_in(rows: Ragged | None, flags: Bool[Array, "*n"]) -> Bool[Array, "*segments"]:
    """Whether any row is flagged, in the one matrix or in each segment."""
    if rows is None:
        return flags.any()
    return ragged.max(rows._replace(values=jnp.broadcast_to(flags, rows.capacity)))


def non_finite_in(rows: Ragged | None, values: Array) -> Bool[Array, "*segments"]:
    """Whether any of `values`, which have a row for each slot, is not finite."""
    if rows is None:
        return non_finite(values)
    return any_in(rows, ~jnp.isfinite(values).all(axis=tuple(range(1, values.ndim))))

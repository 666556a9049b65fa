"""Cholesky's method and substitution within a band, in `n b²` and `n b` work.

Each is a scan over the rows, which carries what the rows so far contribute to the next `b`. A
triangle is held as its `columns`: `columns[j, k]` is the entry `k` places below `(j, j)`.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def factorise(triangle: Float[Array, "n b+1"]) -> Float[Array, "n b+1"]:
    """The `columns` of the lower factor. That of a pivot which is lost in rounding is zero."""
    width, dtype = triangle.shape[1] - 1, triangle.dtype
    eps = float(jnp.finfo(dtype).eps)

    def step(taken: Array, given: Array) -> tuple[Array, Array]:
        column = given - jnp.pad(taken[:1].ravel(), (0, 1))
        good = column[0] > eps / 4 * jnp.abs(given[0])
        column = jnp.where(good, column / jnp.sqrt(jnp.where(good, column[0], 1)), 0)
        taken = jax.lax.pad(taken, jnp.zeros((), dtype), [(-1, 1, 0)] * 2) if width else taken
        return taken + jnp.outer(column[1:], column[1:]), column

    return jax.lax.scan(step, jnp.zeros((width, width), dtype), triangle)[1]


def _divided(row: Float[Array, " k"], pivot: Float[Array, ""]) -> Float[Array, " k"]:
    """XLA would multiply by the reciprocal, whose rounding is the same in every row and adds up."""
    return row / jax.lax.optimization_barrier(jnp.broadcast_to(pivot, row.shape))


def forward(columns: Float[Array, "n b+1"], b: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """`L⁻¹ b`."""

    def step(taken: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        column, given = row
        x = _divided(given - taken[0], column[0])
        return jnp.pad((taken + column[:, None] * x)[1:], [(0, 1), (0, 0)]), x

    start = jnp.zeros_like(b, shape=(columns.shape[1], b.shape[1]))
    return jax.lax.scan(step, start, (columns, b))[1]


def backward(columns: Float[Array, "n b+1"], b: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """`L⁻ᵀ b`."""

    def step(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        column, given = row
        x = _divided(given - jnp.sum(column[1:, None] * later, axis=0), column[0])
        return jnp.concatenate([x[None], later])[:-1], x

    start = jnp.zeros_like(b, shape=(columns.shape[1] - 1, b.shape[1]))
    return jax.lax.scan(step, start, (columns, b), reverse=True)[1]


def inverse_diagonal(columns: Float[Array, "n b+1"]) -> Float[Array, " n"]:
    """That of `(L Lᵀ)⁻¹`. From the last row up, each needs only the inverse's next `b` rows."""

    def step(later: Array, column: Array) -> tuple[Array, Array]:
        gains = column[1:] / column[0]
        side = -jnp.sum(later * gains[None], axis=1)
        own = 1 / column[0] ** 2 - jnp.sum(gains * side)
        rows = jnp.append(own, side)[None], jnp.column_stack([side, later])
        return jnp.concatenate(rows)[:-1, :-1], own

    start = jnp.zeros_like(columns, shape=(columns.shape[1] - 1,) * 2)
    return jax.lax.scan(step, start, columns, reverse=True)[1]

"""The pseudo-inverse of a stored matrix whose columns are in unlike units.

LAPACK's singular values all have the rounding of the largest, which hides the small columns. So the
columns are first brought to one length, and the rank is judged there.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from structops._core.derivatives import reciprocal
from structops._core.errors import any_over_vmap
from structops.linalg._numerics import lapack
from structops.linalg._numerics.norms import column_scale, rounding_level


def column_lengths(a: Float[Array, "m n"]) -> Float[Array, " n"]:
    scale = column_scale(a)
    return scale * jnp.linalg.norm(a / scale, axis=0)


def column_gains(
    lengths: Float[Array, " n"], rows: int, spread: float
) -> tuple[Float[Array, " n"], Bool[Array, ""]]:
    """What levels the columns, and whether they differ by more than `spread`. If not, it is 1.

    It is 0 for a column that even float64 could not tell from the rounding of the longest.
    """
    top = lengths.max()
    gains = reciprocal(lengths, rounding_level(rows, jnp.float64) * top)
    is_spread = gains.max() * top > spread
    return jnp.where(is_spread, gains, 1), is_spread


def without_rounding(values: Float[Array, " r"], size: int) -> Float[Array, " r"]:
    return jnp.where(values <= rounding_level(size, values.dtype) * values.max(), 0, values)


def graded_svd(a: Float[Array, "m n"], orthogonal: bool) -> tuple[Array, Array, Array, Array]:
    """`(u, turn, values, v)` with `pinv(a) = (v / values) @ (u @ turn).T`, for a tall `a`.

    The columns of `v` whose values are not 0 project onto the row space. Only if `orthogonal` is
    that sure to be a singular value decomposition, which is slower to find.
    """
    m, eps, eye = len(a), float(jnp.finfo(a.dtype).eps), jnp.eye(a.shape[1], dtype=a.dtype)
    lengths = column_lengths(a)
    gains, is_spread = column_gains(lengths, m, eps**-0.25)
    u, values, vh = lapack.svd(a * gains)
    values, v = without_rounding(values, m), vh.T

    def unscaled() -> tuple[Array, Array, Array]:
        # Rounding alone must not bring a column into a dependence, since its gain may be huge.
        null = jnp.where(values > 0, 0, v)
        noise = 4 * rounding_level(m, a.dtype) * values[0] * reciprocal(values).max()
        is_tied = jnp.linalg.norm(null, axis=1) > jnp.minimum(noise, eps**0.5)
        weights = jnp.where(gains > 0, gains * lengths.max(), 1) * is_tied
        basis, sizes, _ = lapack.svd(weights[:, None] * null)
        is_null = sizes > 100 * eps * sizes[0]
        basis = basis * is_tied[:, None] * is_null
        if not orthogonal:
            turn = reciprocal(values)[:, None] * vh * gains
            return turn, jnp.ones_like(values), eye - basis @ basis.T
        # These axes begin with the null space, and mix only columns that depend on each other.
        pivots = lapack.lu(basis)[1]
        axes = lapack.orthonormalize(basis[pivots])[jnp.argsort(pivots)]
        rest = ~is_null[:, None] * (axes.T @ (reciprocal(gains)[:, None] * v * values))
        order = jnp.argsort(-jnp.max(jnp.abs(rest), axis=1))
        right, sizes, turn = lapack.graded_svd(rest[order])
        return turn.T, sizes * (values > 0), axes[:, order] @ right

    usual = eye, values, v
    found = jax.lax.cond(any_over_vmap(is_spread), unscaled, lambda: usual)
    turn, sizes, right = (jnp.where(is_spread, *pair) for pair in zip(found, usual, strict=True))
    return u, turn, sizes, right

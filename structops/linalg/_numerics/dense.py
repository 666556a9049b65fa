"""Tests of a stored matrix, and the derivatives of its Cholesky factor and its root."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from structops._core.arrays import full_precision, own_settings
from structops._core.derivatives import clipped_sqrt, constant, reciprocal
from structops._core.folds import diagonal, largest
from structops.linalg._numerics import lapack
from structops.linalg._numerics.eigenvectors import lacking
from structops.linalg._numerics.norms import non_finite, probe, rounding_level

_AMPLIFICATION = 100  # The roundings that the terms of a difference may have gathered.


def flaws(
    a: Float[Array, "n n"], declared_symmetric: bool, *, lenient: bool = False
) -> tuple[Bool[Array, ""], Bool[Array, ""]]:
    """Whether `a` is not finite, and whether it is not symmetric, from two products.

    Where symmetry was declared, only a gross violation counts. Where it was not, or if `lenient`,
    the rounding of larger terms that cancelled in `a` does not count.
    """
    scale = unit_scale(a)
    z = probe(len(a), a.dtype) / scale
    left, right = (z @ a) / scale, (a @ z) / scale
    tolerance = 1e-2 if declared_symmetric else 100 * rounding_level(len(a), a.dtype)
    gap, size = jnp.abs(left - right), largest(jnp.where(jnp.isnan(left), jnp.inf, jnp.abs(left)))
    differs = largest(gap) > tolerance * size
    if lenient or not declared_symmetric:
        explained = _AMPLIFICATION * grain(a) * jnp.linalg.norm(z)
        differs &= largest(gap * scale) > jnp.minimum(explained, largest(jnp.abs(left * scale)) / 4)
    return size == jnp.inf, differs


def grain(a: Float[Array, "n n"]) -> Float[Array, ""]:
    """The rounding unit of the terms whose difference `a` is, or else of its own entries.

    A difference is a multiple of its terms' rounding unit, so after cancellation its last bits are
    zero. This is a typical value of the last bit that is set, in a few rows and off the diagonal,
    where jitter may have been added. Entries with a coarse grain, such as integers, count as exact.
    """
    rows = np.arange(0, len(a), -(-len(a) // 16))
    size = jnp.where(rows[:, None] == jnp.arange(len(a)), 0, jnp.abs(a[rows]))
    bits = jax.lax.bitcast_convert_type(size, jnp.dtype(f"int{8 * a.dtype.itemsize}"))
    last = size - jax.lax.bitcast_convert_type(bits & (bits - 1), a.dtype)
    weights = jnp.where(last > 0, size, 0)
    typical = jnp.exp(jnp.sum(weights / weights.sum() * jnp.log(jnp.where(last > 0, last, 1))))
    return jnp.where(typical < jnp.finfo(a.dtype).eps ** 0.5, typical, 0)


@jax.jit
def unit_scale(a: Float[Array, "n n"]) -> Float[Array, " n"]:
    own = diagonal(a)
    return jnp.sqrt(jnp.where((own > 0) & jnp.isfinite(own), own, 1))


@jax.custom_jvp
def known_cholesky(a: Array, lower: Array) -> Array:
    """`lower`, with the derivatives of the Cholesky factor of `a`."""
    return lower


@known_cholesky.defjvp
def _known_cholesky_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """`L⁻¹ dA L⁻ᵀ` is the sum of the triangle `L⁻¹ dL` and its transpose."""
    lower, d_a = known_cholesky(*primals), tangents[0]
    solve = lambda b: jax.lax.custom_linear_solve(
        lambda x: lower @ x,
        b,
        lambda _, v: lapack.solve_triangular(lower, v),
        lambda _, v: lapack.solve_triangular(lower, v, transposed=True),
    )
    with own_settings():
        change = solve(solve((d_a + d_a.T) / 2).T)
        return lower, lower @ (jnp.tril(change, -1) + jnp.diag(jnp.diagonal(change)) / 2)


@jax.custom_jvp
def known_root(a: Array, root: Array, vectors: Array, roots: Array, null: Array) -> Array:
    """`root`, whose eigenvalues are `roots`, with the derivatives of the root of `a`.

    They solve `root @ d + d @ root = da`, which divides by sums of eigenvalues, not differences.
    Forward mode gives NaN for a change within the span of the `null` vectors.
    """
    return root


@known_root.defjvp
@full_precision
def _known_root_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    root, (vectors, roots, null), d_a = known_root(*primals), constant(primals[2:]), tangents[0]
    weights = reciprocal(roots[:, None] + roots[None])

    def solve(null: Array, _: Any, b: Array) -> Array:
        inner = vectors.T @ b @ vectors
        steep = _is_steep(jnp.stack([jnp.where(null[:, None] & null, inner, 0), inner]))
        return vectors @ (jnp.where(steep, jnp.nan, weights) * inner) @ vectors.T

    forward, backward = (functools.partial(solve, mask) for mask in (null, jnp.zeros_like(null)))
    sylvester = lambda d: root @ d + d @ root
    return root, jax.lax.custom_linear_solve(sylvester, (d_a + d_a.T) / 2, forward, backward)


def _is_steep(changes: Float[Array, "2 n k"]) -> Bool[Array, ""]:
    part, whole = jnp.max(jnp.abs(changes), axis=(1, 2), initial=0)
    return part > jnp.finfo(changes.dtype).eps ** 0.25 * whole


def rank_change(changes: Float[Array, "2 n k"]) -> Float[Array, "n k"]:
    """Zero, or NaN in forward mode where a root has no derivative.

    That is so if the first, a change's part within a null space, is a fair share of the second.
    """
    return lacking(changes, _is_steep)[0]


@jax.custom_jvp
def steep_sqrt(x: Array) -> Array:
    """The root of the positive part of `x`. At 0, forward mode gives NaN for any change.

    Reverse mode can't see whether `x` changes. It takes the slope at the least positive number,
    which unlike infinity still gives zero for an entry that stays 0.
    """
    return clipped_sqrt(x)


@steep_sqrt.defjvp
@full_precision
def _steep_sqrt_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x,), (d_x,) = primals, tangents
    slope, is_zero = 0.5 / jnp.sqrt(jnp.where(x > 0, x, float(jnp.finfo(x.dtype).tiny))), x <= 0
    return steep_sqrt(x), slope * d_x + lacking(d_x, lambda d: is_zero & (d != 0))


def whitening_pair(a: Array, rows: Array, columns: Array) -> tuple[Array, Array, Array]:
    """Two matrices that make `before @ a @ after` the identity, as far as rounding lets them.

    `rows` and `columns` are the scales of `a`. The third result is `-log|det(before @ after)|`.
    """
    p, values, q = lapack.svd(a / rows[:, None] / columns)
    floor = rounding_level(len(a), a.dtype) * jnp.maximum(values[0], jnp.finfo(a.dtype).eps)
    roots = jnp.sqrt(jnp.maximum(values, floor))
    offset = jnp.sum(2 * jnp.log(roots) + jnp.log(rows) + jnp.log(columns))
    return (p / roots).T / rows, (q.T / roots) / columns[:, None], offset


def outweighs(gram: Float[Array, "r r"], g: Float[Array, "r *r"], lengths: Array) -> Array:
    """Whether `I + Lᵀ G L` is indefinite, for `L Lᵀ = gram`, whose rounding `lengths` set.

    Then a term `U G Uᵀ` outweighs the `B` of `gram = Uᵀ B⁻¹ U`. `g` may be the diagonal of `G`.
    """
    margin = rounding_level(len(gram), gram.dtype) * jnp.where(lengths > 0, lengths, 1)
    lower = lapack.cholesky(gram + jnp.diag(margin))
    scaled = lower.T * g if g.ndim == 1 else lower.T @ g
    return non_finite(lapack.cholesky(jnp.eye(len(g), dtype=g.dtype) + scaled @ lower))

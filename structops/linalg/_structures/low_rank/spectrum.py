"""The eigendecomposition and the square root of a low-rank matrix, from small dense ones."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from structops._core.arrays import own_settings
from structops._core.derivatives import clipped_sqrt, constant, reciprocal
from structops.linalg._numerics import lapack
from structops.linalg._numerics.dense import known_root
from structops.linalg._numerics.eigenvectors import Ties, undefined, watched
from structops.linalg._numerics.norms import non_finite, rounding_level
from structops.linalg._protocol.plan import Spectrum
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._safeguards.verdicts import if_symmetric, root_status
from structops.linalg._structures.dense.factor import LUFactor
from structops.linalg._structures.dense.spectrum import Eigen, dense_spectrum
from structops.operators._base import Operator
from structops.operators._composites.block_diagonal import block_diag
from structops.operators._composites.product import Product
from structops.operators._composites.sum import Sum
from structops.operators._matrices.diagonal import Identity
from structops.operators._matrices.low_rank import LowRank
from structops.operators._recognition.low_rank import Outer


def low_rank_spectrum(op: Operator, u: Float[Array, "n r"], ties: Ties) -> Spectrum:
    """`op`'s range lies in that of `u`, so after a reflection it is zero but for one corner.

    For orthonormal columns `B` with top square `B₁ = O P`, and `Y = B + [O; 0]`, the matrix
    `I - Y (I + B₁ᵀ O)⁻¹ Yᵀ` is orthogonal, and its first columns span `B`.
    """
    n, r = u.shape
    basis, sizes, right = lapack.svd(jnp.where(non_finite(u), 0, u))
    gains = reciprocal(sizes, rounding_level(r, u.dtype) * sizes[0])
    basis = _span(u, basis, right.T * gains)
    left, _, right = lapack.svd(basis[:r])
    rotation, eye = left @ right, jnp.eye(n, r, dtype=u.dtype)
    y = basis + eye @ rotation
    solved = LUFactor(eye[:r] + basis[:r].T @ rotation).solve_unjudged(y.T)
    reflection = Sum([LowRank(-y, solved.T), Identity(n)])

    first = reflection._matmul(eye)
    corner = first.T @ op._matmul(first)
    values, vectors, report = dense_spectrum(
        (corner + corner.T) / 2, True, ties._replace(roundings=4)
    )
    report = if_symmetric(op, report, u.dtype)
    vectors = Product([reflection, block_diag(vectors, Identity(n - r))])
    return Spectrum(jnp.pad(values, (0, n - r)), vectors, report)


@jax.custom_jvp
def _span(u: Array, basis: Array, inverse: Array) -> Array:
    """`basis`, which follows the range of `u`. `inverse` is the pseudo-inverse of `basisᵀ u`."""
    return basis


@_span.defjvp
def _span_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (u, _, inverse), d_u, basis = primals, tangents[0], _span(*primals)
    inverse = constant(inverse)
    with own_settings():
        return basis, jax.lax.custom_linear_solve(
            lambda x: x @ (basis.T @ u),
            d_u - basis @ (basis.T @ d_u),
            lambda _, x: x @ inverse,
            lambda _, x: x @ inverse.T,
        )


def low_rank_root(outer: Outer, shift: Array | None) -> tuple[Operator, Report]:
    """`sqrt(s + c U Uᵀ) = √s + c U (√s + sqrt(s + c UᵀU))⁻¹ Uᵀ`.

    Where each column has a scale of its own, none may be negative.
    """
    (u, scale, _), dtype, negative = outer, outer.u.dtype, jnp.asarray(False)
    if scale.ndim:
        u, scale, negative = u * clipped_sqrt(scale), jnp.ones((), dtype), scale.min() < 0
    s = jnp.asarray(0 if shift is None else shift, dtype)

    # In the Gram matrix's eigenbasis the small matrices are diagonal, though their changes aren't.
    eigen = Eigen.of(u.T @ u, True)
    u = u @ eigen.vectors
    eye = jnp.eye(u.shape[1], dtype=dtype)
    inner = s * eye + scale * (u.T @ u)
    values = constant(jnp.diagonal(inner))
    status = root_status(jnp.append(values, s), len(eye))
    roots = jnp.sqrt(jnp.maximum(values, jnp.finfo(dtype).eps ** 2 * values.max()))
    middle = clipped_sqrt(s) * eye + known_root(inner, jnp.diag(roots), eye, roots, roots < 0)
    gains = reciprocal(constant(jnp.diagonal(middle)))
    left = jax.lax.custom_linear_solve(
        lambda x: x @ middle, scale * u, lambda _, x: x * gains, symmetric=True
    )
    root = LowRank(left, u)
    report = Report.exact(status, dtype).after(first_failure((negative, Status.NOT_POSITIVE)))
    level = clipped_sqrt(s) + watched(undefined, s, s == 0)  # At 0 the matrix is singular.
    return root if shift is None else root.add_diagonal(level), report.after(eigen.status)

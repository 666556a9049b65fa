"""The largest eigenvalues of a symmetric operator, from its products alone.

The method is LOBPCG without a preconditioner, from Knyazev (2001), "Toward the optimal
preconditioned eigensolver: locally optimal block preconditioned conjugate gradient method".

Each step finds the best block of vectors in the span of the last block, its residuals and its last
move. The block has more vectors than were asked for, so that it holds every wanted copy of a
repeated eigenvalue. The span is orthonormalised by Householder's QR, which tolerates dependent
columns. It is multiplied by the operator afresh at each step, so the residuals do not drift.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structops._core.derivatives import reciprocal
from structops.linalg._numerics import lapack
from structops.linalg._numerics.norms import Map, non_finite


class Search(NamedTuple):
    span: Float[Array, "n 3*b"]  # It starts with the vectors, largest eigenvalue first.
    values: Float[Array, " b"]
    norm: Float[Array, ""]  # The largest eigenvalue in size that has been seen.
    residual: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    non_finite: Bool[Array, ""]
    asymmetric: Bool[Array, ""]


def span_width(k: int) -> int:
    """How many vectors the search for `k` eigenvalues holds."""
    return 3 * (k + max(k // 2, 8))


def lobpcg(
    matmul: Map,
    span: Float[Array, "n 3*b"],
    k: int,
    rtol: float,
    max_steps: int,
    asymmetric: Bool[Array, ""] | bool,
) -> Search:
    """From a random `span`, until each of the `k` largest has `|A v - λ v| <= rtol |A|`.

    A matrix that is known to be `asymmetric` takes no step.
    """
    dtype, width = span.dtype, span.shape[1] // 3

    def step(s: Search) -> Search:
        basis = lapack.orthonormalize(s.span)
        product = matmul(basis)
        small = basis.T @ product
        lopsided = jnp.max(jnp.abs(small - small.T)) > 1e-2 * jnp.max(jnp.abs(small))
        broken = non_finite(small)
        values, weights = lapack.eigh(jnp.where(broken | lopsided, 0, small))
        norm = jnp.maximum(s.norm, jnp.max(jnp.abs(values)))
        values, weights = values[::-1][:width], weights[:, ::-1][:, :width]
        vectors, move = basis @ weights, basis[:, width:] @ weights[width:]
        residuals = (product @ weights - vectors * values) * reciprocal(norm)
        residual = jnp.max(jnp.linalg.norm(residuals[:, :k], axis=0))
        # A small residual alone would pass a random vector where nearly all eigenvalues are equal.
        settled = jnp.max(jnp.abs(values - s.values)[:k]) <= rtol * norm
        converged = settled & (residual <= rtol)
        span = jnp.hstack([vectors, residuals, move])
        return Search(span, values, norm, residual, s.steps + 1, converged, broken, lopsided)

    zero = jnp.zeros((), dtype)
    start = Search(
        span=span,
        values=jnp.full(width, jnp.inf, dtype),
        norm=zero,
        residual=zero,
        steps=jnp.zeros((), jnp.int32),
        converged=jnp.zeros((), bool),
        non_finite=jnp.zeros((), bool),
        asymmetric=jnp.asarray(asymmetric),
    )
    going = lambda s: ~(s.converged | s.non_finite | s.asymmetric) & (s.steps < max_steps)
    return jax.lax.while_loop(going, step, start)

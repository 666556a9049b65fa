"""What CG's pass for a likelihood gives, from Cholesky's method instead.

Every default likelihood compiles this branch, and few run it. XLA makes several kernels of each
solve and of each sum, so all columns share one pair of substitutions, and all checks one sum.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from structops._core.folds import diagonal
from structops.linalg._numerics import lapack
from structops.linalg._numerics.norms import column_scale, probe, rounding_level
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._safeguards.check import check_likelihood
from structops.linalg._safeguards.verdicts import definiteness, logdet_rounding
from structops.operators._base import Operator

_ASYMMETRY = 1e-2  # A residual this large beside the equilibrated solution is not rounding.


def dense_pass(
    op: Operator, y: Float[Array, "n k"], signs: Float[Array, "n p"]
) -> tuple[tuple[Array, Array, Array], Report]:
    """The solutions for `y` and for the probes `L signs`, twice, and the logdet.

    The second copy stands for CG's preconditioned columns, since the preconditioner here is exact.
    """
    (n, k), a = y.shape, op._dense().astype(y.dtype)
    lower = lapack.cholesky_triangle(a)
    roots, units = diagonal(lower)[None], jnp.sqrt(diagonal(a))[None]
    z, scale = probe(n, y.dtype)[None], column_scale(y)[None]
    b = jnp.vstack([z * units, (y / scale).T])  # Vectors are rows, which is LAPACK's order.
    half = jnp.hstack([lapack.solve_triangular(lower, b.T), signs])
    x = lapack.solve_triangular(lower, half, transposed=True)

    r, w = b - (a @ x[:, : 1 + k]).T, x[:, :1].T * units
    terms = [jnp.log(roots), (units / roots) ** 2, z * w, w**2, (r[:1] / units) ** 2, r**2, b**2]
    sums = jnp.vstack(terms).sum(axis=1)
    (logs, inverse_pivots, zw, ww, unmet), (rr, bb) = sums[:5], jnp.split(sums[5:], 2)
    verdict = first_failure(
        (unmet > _ASYMMETRY**2 * ww, Status.NOT_SYMMETRIC),
        *definiteness(zw / ww, rounding_level(n, y.dtype)),
    )
    residuals = jnp.sqrt(rr[1:] / jnp.where(bb[1:] > 0, bb[1:], 1))
    status, residual = check_likelihood(verdict, residuals), jnp.max(residuals, initial=0)
    stderr = logdet_rounding(verdict, inverse_pivots, zw)
    report = Report.exact(status, y.dtype)._replace(residual=residual, stderr=stderr)
    x = x[:, 1:] * jnp.hstack([scale, jnp.ones_like(signs[:1])])
    return (x, x, 2 * logs), report

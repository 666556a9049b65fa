"""The largest eigenpairs by LOBPCG, with the derivatives of `A v = λ v`, not of the iteration."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from structops._core.arrays import full_precision, own_settings
from structops._core.derivatives import constant, reciprocal
from structops._core.unchecked import unchecked
from structops.linalg._numerics.krylov.cg import conjugate_gradients
from structops.linalg._numerics.krylov.lobpcg import lobpcg, span_width
from structops.linalg._numerics.norms import Tolerance
from structops.linalg._protocol.report import Report, Status, checked, first_failure
from structops.linalg._safeguards.check import check_iteration
from structops.linalg._safeguards.verdicts import is_asymmetric
from structops.operators._base import Operator


class Settings(NamedTuple):
    rtol: float
    max_steps: int


def largest_eigenpairs(
    op: Operator, k: int, key: PRNGKeyArray, settings: Settings
) -> tuple[Float[Array, " k"], Float[Array, "n k"], Report]:
    """The `k` largest eigenvalues, ascending, each with `|A v - λ v| <= rtol |A|`."""
    fixed, start = constant(op), jax.random.normal(key, (len(op), span_width(k)), op.dtype)
    asymmetric = False if op.is_symmetric else is_asymmetric(fixed, op.dtype)
    end = lobpcg(fixed._matmul, start, k, *settings, asymmetric)
    status = first_failure(
        (end.non_finite, Status.NON_FINITE),
        (end.asymmetric, Status.NOT_SYMMETRIC),
        (~end.converged, Status.NOT_CONVERGED),
    )
    report = Report.exact(status, op.dtype)._replace(steps=end.steps, residual=end.residual)
    values, vectors = end.values[:k][::-1], end.span[:, :k][:, ::-1]
    cut = values - end.values[k] <= settings.rtol * end.norm
    values, vectors = _eigenpairs(op, values, vectors, end.norm, cut, settings=settings)
    return values, vectors, report


@eqx.filter_custom_jvp
def _eigenpairs(
    op: Operator, values: Array, vectors: Array, norm: Array, cut: Array, *, settings: Settings
) -> tuple[Array, Array]:
    """`values` and `vectors` unchanged, with their derivatives in `op` attached.

    `cut` marks the eigenvalues that equal the first one left out, to within the tolerance. Only a
    part of their eigenspace was returned, so their vectors have no derivative.
    """
    return values, vectors


@_eigenpairs.def_jvp
@full_precision
def _eigenpairs_jvp(primals: Any, tangents: Any, *, settings: Settings) -> Any:
    """Each vector's derivative has one part inside the span of `vectors`, and one outside it.

    The first follows the rule for a dense `eigh`. The second solves `(λ - A) dv = dA v` by CG.
    Outside the span that system is positive definite, since `λ` exceeds every eigenvalue there.
    """
    (op, _, _, norm, cut), d_op = primals, tangents[0]
    values, vectors = _eigenpairs(*primals, settings=settings)

    def product(op: Operator, values: Array, vectors: Array, x: Array) -> Array:
        outside = lambda x: x - vectors @ (vectors.T @ x)
        part = outside(x)
        return values * part - outside(op._matmul(part)) + constant(norm) * (x - part)

    def solve(b: Array) -> Array:
        usual = Tolerance.of(None, b.dtype)
        tolerance = Tolerance(*(max(level, settings.rtol) for level in usual))
        matmul: Any = functools.partial(product, *constant((op, values, vectors)))
        # Where an eigenspace is cut, the gap is only rounding, yet CG could converge on it.
        regular = jnp.where(cut, 0, b)
        found, _ = conjugate_gradients(
            lambda x, _: matmul(x), lambda x: x, regular, tolerance.aim, settings.max_steps
        )
        report = check_iteration(found, tolerance)
        failed = (report.status != 0) | jnp.any(cut & (b != 0))
        cause = first_failure((failed, Status.NOT_CONVERGED))
        return checked(found.x, report.after(cause), "turn", member=op)

    with own_settings():
        change = None
        if jax.tree.leaves(d_op):
            change = eqx.filter_jvp(lambda op: op._matmul(vectors), (op,), (d_op,))[1]
        if change is None:
            return (values, vectors), (None, None)
        inside = vectors.T @ change
        gaps = reciprocal(values - values[:, None], settings.rtol * norm)
        # Forward mode cannot tell whether the vectors are used, so it gives NaN and does not raise.
        outward = jax.lax.custom_linear_solve(
            lambda x: product(op, values, vectors, x),
            change - vectors @ inside,
            lambda _, b: unchecked(solve)(b),
            lambda _, b: solve(b),
        )
        turn = vectors @ (gaps * (inside + inside.T) / 2)
    return (values, vectors), (jnp.diagonal(inside), turn + outward)

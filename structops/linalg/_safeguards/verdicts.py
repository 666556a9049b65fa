"""Verdicts on a matrix, as it is prepared. One near to singular must earn each result's trust."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structops._core.derivatives import constant
from structops._core.folds import any_true
from structops.kernels._engine.matrix import is_symmetric
from structops.linalg._numerics.norms import non_finite, rounding_level
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.operators._base import Operator
from structops.operators._composites.scaled import Scaled, is_diagonal
from structops.operators._composites.sum import Sum
from structops.operators._indexing.selection import Positions
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.kernel import Kernel
from structops.operators._structure import is_operator

# These numbers are stored where a `Status` would be.
DOUBTFUL = -1  # A solve must have a small residual, and a log-determinant has an error bar.
SOLVES_ONLY = -2  # A solve must have a small residual, and all else fails.

_SLIGHT_A_ROW = 0.005


def verdicts(least: Array, levels: tuple[Any, Any, Any], cause: Status) -> list[Any]:
    """The checks of a least singular value, against the levels at which each verdict begins."""
    doubt, pairs = ~(least > levels[2]), zip(levels, (cause, SOLVES_ONLY), strict=False)
    return [*((doubt & ~(least > level), verdict) for level, verdict in pairs), (doubt, DOUBTFUL)]


def definiteness(least: Float[Array, ""], level: Any) -> list[Any]:
    """The checks of a Cholesky factor, which is in doubt if `least` is below `level`.

    `least` bounds the least eigenvalue of the matrix scaled to a unit diagonal. One inverse
    iteration gives it as `zᵀx / xᵀx`, where `x` solves for `z`.
    """
    levels = 0, 4 * float(jnp.finfo(least.dtype).eps), level
    return verdicts(least, levels, Status.NOT_POSITIVE)


def status_of(verdict: Int[Array, ""], cause: Any) -> Int[Array, ""]:
    """The status of a factor, which fails with `cause` if it serves solves only."""
    return jnp.where(verdict == SOLVES_ONLY, cause, jnp.maximum(verdict, 0)).astype(jnp.int32)


def logdet_rounding(
    verdict: Int[Array, ""], inverse_pivots: Float[Array, ""], trace: Float[Array, ""]
) -> Float[Array, ""]:
    """The error of a log-determinant, to second order, from two sums for the equilibrated matrix.

    A probe's estimate of the inverse's `trace` is noisy. The sum of `1 / pivot` is a lower bound on
    it, but far too low where the rows predict each other with large weights, as on a regular grid.
    """
    eps = jnp.finfo(trace.dtype).eps
    pivots, trace = jax.lax.stop_gradient((eps * inverse_pivots, eps * jnp.abs(trace)))
    doubt = (verdict == DOUBTFUL).astype(trace.dtype)
    return jnp.maximum(2 * pivots, trace) + pivots**2 / 4 + doubt


def error_bar(verdict: Any, rounding: Float[Array, ""], size: Any) -> Float[Array, ""]:
    """The standard error of a direct log-determinant: its `rounding`, or 0 if that is slight."""
    shown = (verdict == DOUBTFUL) | ((verdict == 0) & (rounding > _SLIGHT_A_ROW * size))
    return jnp.where(shown, rounding, 0)


def divisor_status(d: Float[Array, "..."], positive: bool) -> Int[Array, ""]:
    """Whether one can divide by `d`, and it is `positive` if it must be."""
    invalid, cause = (d <= 0, Status.NOT_POSITIVE) if positive else (d == 0, Status.SINGULAR)
    return first_failure((non_finite(d), Status.NON_FINITE), (any_true(invalid), cause))


def root_status(values: Float[Array, "..."], size: int) -> Int[Array, ""]:
    """Whether a matrix of this size, with these eigenvalues, has a real root but for rounding."""
    floor = -10 * rounding_level(size, values.dtype) * jnp.max(jnp.abs(values))
    return first_failure(
        (non_finite(values), Status.NON_FINITE), (jnp.min(values) < floor, Status.NOT_POSITIVE)
    )


def is_asymmetric(op: Operator, dtype: Any) -> Bool[Array, ""]:
    """Whether two random products show that `op`, a constant, is not symmetric."""
    pair = jax.random.normal(jax.random.key(0), (op.matrix_shape[0], 2), dtype)
    products = op._matmul(pair)
    gram = pair.T @ products
    return jnp.abs(gram[0, 1] - gram[1, 0]) > jnp.finfo(dtype).eps ** 0.5 * jnp.linalg.norm(
        products
    )


def is_only_declared(op: Operator) -> bool:
    """Whether the symmetry of `op` rests on a user's word, for an array or a function in it."""
    if isinstance(op, Kernel):
        return not is_symmetric(op.k)
    parts = filter(is_operator, getattr(op, "_parts", []))
    return isinstance(op, Dense) or any(map(is_only_declared, parts))


def is_mirrored(op: Operator) -> bool:
    """Whether `op` is made of kernels and diagonals, whose symmetry needs no test."""
    if isinstance(op, Sum | Scaled):
        return all(map(is_mirrored, op.terms if isinstance(op, Sum) else [op.op]))
    return is_diagonal(op) or (type(op) is Kernel and op.y is None and is_symmetric(op.k))


def entries_differ(op: Operator, rows: Positions, columns: Positions) -> Bool[Array, ""]:
    """Whether these entries of `op` differ from their mirror images by more than rounding."""
    op = constant(op)
    i, j = (
        jnp.concatenate([rows, columns, rows, columns]),
        jnp.concatenate([columns, rows, rows, columns]),
    )
    upper, lower, own, other = jnp.split(op._entries(i, j), 4)
    return any_true(
        jnp.abs(upper - lower) > 1e-2 * jnp.sqrt(jnp.abs(own)) * jnp.sqrt(jnp.abs(other))
    )


def if_symmetric(op: Operator, report: Report, dtype: Any) -> Report:
    """`report`, unless `op` turns out not to be symmetric."""
    if op.is_symmetric:
        return report
    return report.after(first_failure((is_asymmetric(constant(op), dtype), Status.NOT_SYMMETRIC)))

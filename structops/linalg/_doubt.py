"""Verdicts on a matrix so near to singular that a direct method's result must earn its trust."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops.linalg._krylov.tolerance import relative_norm
from structops.linalg._report import Report, Status

# These numbers are stored where a `Status` would be.
DOUBTFUL = -1  # A solve must have a small residual, and a log-determinant has an error bar.
SOLVES_ONLY = -2  # A solve must have a small residual, and all else fails.

DOUBTFUL_RESIDUAL = 0.05
_SLIGHT_A_ROW = 0.005


def verdicts(least: Array, levels: tuple[float, float, float], cause: Status) -> list[Any]:
    """The checks of a least singular value, against the levels at which each verdict begins."""
    pairs = zip(levels, (cause, SOLVES_ONLY, DOUBTFUL), strict=True)
    return [(~(least > min(level, levels[2])), verdict) for level, verdict in pairs]


def definiteness(least: Float[Array, ""], level: float) -> list[Any]:
    """The checks of a Cholesky factor, which is in doubt if `least` is below `level`.

    `least` bounds the least eigenvalue of the matrix scaled to a unit diagonal. One inverse
    iteration gives it as `zᵀx / xᵀx`, where `x` solves for `z`.
    """
    levels = 0, 4 * float(jnp.finfo(least.dtype).eps), level
    return verdicts(least, levels, Status.NOT_POSITIVE)


def status_of(verdict: Int[Array, ""], cause: Any) -> Int[Array, ""]:
    """The status of a factor, which fails with `cause` if it serves solves only."""
    return jnp.where(verdict == SOLVES_ONLY, cause, jnp.maximum(verdict, 0)).astype(jnp.int32)


def judged(
    verdict: Int[Array, ""],
    cause: Any,
    b: Float[Array, "n k"],
    product: Callable[[], Float[Array, "n k"]],
    units: Float[Array, "n 1"] | None = None,
    terms: Callable[[], Float[Array, "n k"]] | None = None,
) -> Report:
    """The report on a solve. Only if it is in doubt is the solution's `product` computed.

    It then fails with `cause` unless the residual is small as it is, or in the rows' own `units`.
    A row with few terms can round to a residual of zero by chance, so none counts as less than the
    rounding of its entry of `terms`, which has one term of each sum in the product.
    """

    def is_large() -> Array:
        r = b - product()
        if terms is not None:
            r = jnp.maximum(jnp.abs(r), jnp.finfo(b.dtype).eps / 2 * jnp.abs(terms()))
        residual = relative_norm(r, b)
        if units is not None:
            residual = jnp.minimum(residual, relative_norm(r / units, b / units))
        return (verdict < 0) & ~jnp.all(residual <= DOUBTFUL_RESIDUAL)

    # Both branches read `b` and the verdict, so that under `shard_map` they have one type.
    fails = jax.lax.cond(verdict < 0, is_large, lambda: (verdict < 0) & b[:0].any())
    return Report.exact(jnp.where(fails, cause, jnp.maximum(verdict, 0)), b.dtype)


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

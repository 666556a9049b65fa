"""Refine and check: the one loop that improves a result, and the one test that accepts it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from structops._core.derivatives import constant
from structops._core.errors import any_over_vmap
from structops._core.unchecked import unchecked
from structops.linalg._numerics.krylov.iterated import Iterated
from structops.linalg._numerics.norms import Tolerance, column_scale, probe, relative_norm
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._protocol.segments import norm_in
from structops.linalg._safeguards.verdicts import status_of
from structops.operators._base import Operator
from structops.operators._exact import exact
from structops.ragged._ragged import Ragged

DOUBTFUL_RESIDUAL = 0.05  # What a solve must show where the matrix may be singular.
MOST_REFINEMENTS = 8

_State = TypeVar("_State")


class Residual(NamedTuple):
    """That of a solve in doubt. It passes up to what is `allowed`, as it is or in `units`."""

    values: Float[Array, "n k"]
    allowed: Float[ArrayLike, "..."] = DOUBTFUL_RESIDUAL
    units: Float[Array, "n 1"] | None = None


class Rounding(NamedTuple):
    """What a method knows of its own rounding.

    Attributes:
        verdict: A `Status`, or one of the verdicts of doubt.
        cause: What it means if a solve in doubt fails. It is `None` if there is never doubt.
    """

    verdict: Int[Array, "*segments"]
    cause: int | None = None


def refine(
    step: Callable[[_State], tuple[_State, Array]],
    state: _State,
    change: Float[Array, " k"],
    *,
    always: int = 0,
    at_most: int = 0,
) -> tuple[_State, Float[Array, " k"]]:
    """`state` after some of `step`, and the last relative change that it gave, or else `change`.

    So many steps are `always` taken, and have derivatives. Then `at_most` so many follow, on
    constants, while a change is above the aim and the changes halve.
    """
    for _ in range(always):
        state, change = step(state)
    if not at_most:
        return state, change
    aim, worst = Tolerance.of(None, change.dtype).aim, functools.partial(jnp.max, initial=0)

    def goes_on(carry: Any) -> Bool[Array, ""]:
        count, _, change, before = carry
        halves = (count < 2) | (worst(change) < worst(before) / 2)
        return (count < at_most) & jnp.any(change > aim) & halves

    again = lambda carry: (carry[0] + 1, *step(carry[1]), carry[2])
    start: Any = 0, state, change, change
    return jax.lax.while_loop(goes_on, again, start)[1:3]


def accepts(
    *,
    residual: Float[Array, "*segments k"] | None = None,
    allowed: Float[ArrayLike, "..."] | None = None,
    change: Float[Array, " k"] | None = None,
    cancelled: Float[Array, " k"] | None = None,
) -> Bool[Array, "*segments"]:
    """Whether each column has a `residual` within what is `allowed`, or else has settled.

    All are relative sizes. A result has settled if its last `change` is within the limit, which
    is also what is allowed by default. But one that is below the rounding of the terms that
    `cancelled` in it is noise, even then.
    """
    dtype = jnp.result_type(change if residual is None else residual)
    limit, good = Tolerance.of(None, dtype).limit, []
    if residual is not None:
        good.append(residual <= (limit if allowed is None else allowed))
    if change is not None:
        is_signal = True if cancelled is None else jnp.finfo(dtype).eps * cancelled <= 0.5
        good.append((change <= limit) & is_signal)
    return functools.reduce(jnp.logical_or, good).all(axis=-1)


def fraction(error: Array, value: Array) -> Array:
    """`|error / value|`, as a constant. It is 0 where either is NaN, which a later check finds."""
    ratio = jnp.abs(constant(error) / constant(value))
    return jnp.where(jnp.isnan(ratio), 0, ratio)


def explained(gain: Array, size: Array) -> Array:
    """The relative residual that rounding explains, for a matrix and a solution of these sizes."""
    return 16 * jnp.finfo(size.dtype).eps * gain * size


def check(
    b: Float[Array, "n k"],
    residual: Callable[[], Residual],
    known: Rounding,
    layout: Ragged | None = None,
) -> Report:
    """The report on a direct solve for `b`. Only if it is in doubt is its `residual` computed."""
    verdict, cause = known
    if cause is None:
        return Report.exact(verdict, b.dtype)

    def is_large() -> Array:
        r, allowed, units = residual()
        size = norm_in(layout, r, b)
        if units is not None:
            size = jnp.minimum(size, norm_in(layout, r / units, b / units))
        return (verdict < 0) & ~accepts(residual=size, allowed=allowed)

    # Both branches read `b` and the verdict, so that under `shard_map` they have one type.
    fails = jax.lax.cond(any_over_vmap(verdict < 0), is_large, lambda: (verdict < 0) & b[:0].any())
    return Report.exact(jnp.where(fails, cause, jnp.maximum(verdict, 0)), b.dtype)


def check_likelihood(verdict: Array, residual: Float[Array, "*segments k"]) -> Array:
    """The status of a solve and a logdet from Cholesky's method, whose `residual` is at hand."""
    unearned = (verdict < 0) & ~accepts(residual=residual, allowed=DOUBTFUL_RESIDUAL)
    return jnp.where(
        unearned, int(Status.NOT_POSITIVE), status_of(verdict, int(Status.NOT_POSITIVE))
    )


def check_iteration(found: Iterated, tolerance: Tolerance, truncate: bool = False) -> Report:
    """The report on an iteration. A column that rounding has stalled may stop at the limit.

    If it may `truncate`, then stopping short is noted, and is no failure.
    """
    allowed = jnp.where(found.stalled, tolerance.limit, tolerance.aim)
    short = ~accepts(residual=found.residual, allowed=allowed)
    checks = [(found.non_finite, Status.NON_FINITE)]
    if not truncate:
        checks += [(found.not_positive, Status.NOT_POSITIVE), (short, Status.NOT_CONVERGED)]  # type: ignore[list-item]
    report = Report.exact(first_failure(*checks), found.x.dtype)
    report = report._replace(truncated=short | found.not_positive if truncate else None)
    return report._replace(steps=found.steps, residual=jnp.max(found.residual, initial=0))


def is_unstable(
    op: Operator, solve: Callable[[Array], Array], dtype: Any, *, strict: bool = False
) -> Bool[Array, ""]:
    """Whether `solve` does worse on a fixed right-hand side than a stable method would.

    It passes with a residual that rounding in `op` explains, or unless `strict` with a small one.
    It fails in any case if refining would change the solution much, as where `op` is singular.
    """
    op, b, eps = exact(constant(op)), probe(len(op), dtype)[:, None], float(jnp.finfo(dtype).eps)
    solve = unchecked(solve)
    x = solve(b)
    residual = b - op._matmul(x)
    once = op._matmul(b)
    once = once / column_scale(once)
    size = relative_norm(op._matmul(once), once)
    allowed = jnp.maximum(
        30 * eps if strict else 3 * eps**0.5, explained(size, relative_norm(x, b))
    )
    fits = accepts(residual=relative_norm(residual, b), allowed=allowed)
    return ~(fits & (relative_norm(solve(residual), x)[0] < 0.1))

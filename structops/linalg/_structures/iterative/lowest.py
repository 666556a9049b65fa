"""The smallest eigenpairs, as the largest of `(A - σ)⁻¹`, where `A - σ` has a direct factor.

This is the spectral transformation of Ericsson and Ruhe (1980). The factor exists only if `σ` lies
below the whole spectrum, so nothing lower is passed over. The first `σ` is just under zero. Where
that is too high, too near or too far, another attempt follows with a better one.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from structops._core.derivatives import constant
from structops._core.unchecked import unchecked
from structops.linalg._numerics import lapack
from structops.linalg._numerics.krylov.ritz import Ritz, basis_rows, best_in_span, largest_pairs
from structops.linalg._numerics.norms import Map, largest_gain, non_finite
from structops.linalg._protocol.factor import Factor
from structops.linalg._protocol.plan import Plan
from structops.linalg._protocol.report import Report, Status, first_failure, nan_if_failed
from structops.linalg._protocol.solvers import Cholesky
from structops.linalg._protocol.view import read
from structops.linalg._safeguards.verdicts import if_symmetric
from structops.linalg._structures.iterative.eigenpairs import (
    Known,
    Settings,
    eigenpairs,
    largest_eigenpairs,
    own_scale,
)
from structops.operators import _simplify
from structops.operators._base import Operator, Symmetry, with_symmetry

_MOST_ATTEMPTS = 24
_SOLVES = 50  # About how many one factor serves.


def shifted_factor(op: Operator, shift: Float[Array, ""], plan: Plan) -> Factor | None:
    """A quick, direct factor of `op - shift`, if any. It fails unless that is definite."""
    shifted = with_symmetry(_simplify.shift(op, -shift), Symmetry.PSD)
    if all(term.op.is_psd for term in read(shifted).low_rank):  # Woodbury's checks no other sign.
        found = plan.replace(columns=_SOLVES).structured_factor(shifted)
        if found is not None and not found.is_iterative:
            return found
    if isinstance(plan.replace(kept=True).general_solver(shifted), Cholesky):
        return plan.replace(solver=Cholesky()).factor(shifted)
    return None


class _Inverse(eqx.Module):
    """`(op - shift)⁻¹`, which is factorised when it is called. Its failures are NaN."""

    op: Operator
    shift: Float[Array, ""]
    plan: Plan = eqx.field(static=True)

    def __call__(self) -> Map:
        factor: Any = unchecked(shifted_factor)(self.op, self.shift, self.plan)

        def solve(b: Array) -> Array:
            x, report = unchecked(factor.solve)(b)
            return nan_if_failed(x, report.after(factor.status()).status)

        return solve


class _Attempt(NamedTuple):
    shift: Float[Array, ""]  # That of the next attempt, or of the one that passed.
    good: Float[Array, ""]  # The last shift that had a factor.
    bad: Float[Array, ""]  # The last that had none.
    values: Float[Array, " k"]
    vectors: Float[Array, "n k"]
    noise: Float[Array, ""]
    residual: Float[Array, ""]
    steps: Int[Array, ""]
    tried: Int[Array, ""]
    converged: Bool[Array, ""]


def smallest_eigenpairs(
    op: Operator, k: int, key: PRNGKeyArray, settings: Settings, plan: Plan
) -> tuple[Float[Array, " k"], Float[Array, "n k"], Report]:
    """The `k` smallest eigenvalues, ascending. Without a factor they come from products alone."""
    negated = _simplify.scale(op, jnp.asarray(-1.0), Symmetry.SYMMETRIC)
    if eqx.filter_eval_shape(shifted_factor, op, jnp.zeros((), plan.dtype), plan) is None:
        values, vectors, report = largest_eigenpairs(negated, k, key, settings)
        return -values[::-1], vectors[:, ::-1], report
    fixed, dtype, eps = constant(op), plan.dtype, float(jnp.finfo(plan.dtype).eps)
    norm, diagonal = largest_gain(fixed._matmul, len(op), dtype), jnp.abs(fixed._diagonal())
    report = Report.exact(first_failure((non_finite(norm), Status.NON_FINITE)), dtype)
    report, norm = if_symmetric(op, report, dtype), jnp.where(norm > 0, norm, 1)
    most = settings.steps(1)

    def allowed(values: Array, top: Array) -> Array:
        return jnp.maximum(settings.rtol * values[:k], 4 * eps * top)

    def attempt(s: _Attempt) -> _Attempt:
        solve, like = _Inverse(fixed, s.shift, plan)(), jnp.zeros(len(op), dtype)
        if len(op) <= 4 * basis_rows(k, 1):
            end = _by_forming(solve, like, k)
        else:
            budget = jnp.minimum(50 * (k + 2), most - s.steps)
            end = largest_pairs(solve, like, k, 1, key, allowed, budget, verify=False)
        # One more solve damps what is left of the large eigenvalues, which `op` would magnify.
        span = solve(end.vectors) / end.norm
        values, vectors, residuals = best_in_span(lambda x: _split_product(fixed, x), span)
        residual = jnp.max(jnp.linalg.norm(residuals / norm, axis=0))
        failed = end.non_finite | non_finite(residual)

        distances = 1 / jnp.maximum(end.values, eps * end.norm)
        beyond = jnp.append(values, jnp.maximum(distances[k] + s.shift, values[-1]))
        error = allowed(end.values, end.norm)[-1] * distances[k - 1] * distances[k - 1]
        rounding = eps * jnp.maximum(jnp.max(diagonal @ vectors**2), eps * norm)
        resolved = error <= jnp.maximum(settings.own * own_scale(beyond), rounding)
        converged = ~failed & end.converged & resolved & (residual <= settings.rtol)

        good, bad = jnp.where(failed, s.good, s.shift), jnp.where(failed, s.shift, s.bad)
        doubt = jnp.maximum(4 * end.residual * distances[0], 1000 * rounding)
        aim = values[0] - jnp.maximum((beyond[k] - values[0]) / 4, doubt)
        lower = jnp.where(jnp.isfinite(good), bad - (bad - good) / 4, 32 * bad)
        shift = jnp.where(converged, s.shift, jnp.where(failed | (aim >= bad), lower, aim))
        facts = jnp.maximum(error, 4 * rounding), residual, s.steps + end.steps, s.tried + 1
        return _Attempt(shift, good, bad, values, vectors, *facts, converged)

    def goes_on(s: _Attempt) -> Bool[Array, ""]:
        return ~s.converged & (report.status == 0) & (s.tried < _MOST_ATTEMPTS) & (s.steps < most)

    zero, far = jnp.zeros((), jnp.int32), jnp.full((), jnp.inf, dtype)
    shift, pairs = -norm * (1e-7 if dtype == jnp.float64 else 3e-5), jnp.zeros((len(op), k), dtype)
    start = _Attempt(shift, -far, far, pairs[0], pairs, far, far, zero, zero, jnp.zeros((), bool))
    end = jax.lax.while_loop(goes_on, attempt, start)
    report = report.unless(~end.converged, Status.NOT_CONVERGED)
    order, known = jnp.argsort(end.values), Known(norm, end.noise, _Inverse(fixed, end.shift, plan))
    values, vectors = eigenpairs(
        negated, -end.values[order], end.vectors[:, order], known, settings
    )
    return -values, vectors, report._replace(steps=end.steps, residual=end.residual)


def _split_product(op: Operator, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """`op @ x`. The like terms in the row of a graph's hub round alike, unless they are short."""
    limits = jnp.finfo(x.dtype)
    short = jax.lax.reduce_precision(x, limits.nexp, limits.nmant // 3)
    leading, rest = jnp.split(op._matmul(jnp.hstack([short, x - short])), 2, axis=1)
    return leading + rest


def _by_forming(solve: Map, like: Float[Array, " n"], k: int) -> Ritz:
    inverse = solve(jnp.eye(len(like), dtype=like.dtype))
    broken = non_finite(inverse)
    values, vectors = (a[..., ::-1] for a in lapack.eigh(jnp.where(broken, 0, inverse)))
    facts = jnp.zeros((), like.dtype), jnp.zeros((), jnp.int32), ~broken, broken, jnp.asarray(False)
    return Ritz(values[: k + 1], vectors[:, :k], values[0], *facts)

"""A structured matrix plus a low-rank one.

With a diagonal `S` of scales, and `C = I + Vᵀ B⁻¹ U S`:

    (B + U S Vᵀ)⁻¹ = B⁻¹ - B⁻¹ U S C⁻¹ Vᵀ B⁻¹        det(B + U S Vᵀ) = det B det C

See Hager (1989), "Updating the inverse of a matrix", who calls `C` the capacitance matrix. Below,
`x` is the solution, and its weights are `w = Vᵀ x`.

A diagonal `B` may have entries at or near zero while the sum is well conditioned, but no more of
them than the rank. So up to that many rows, the smallest beside the low-rank part, are set aside.
Their unknowns join the weights in the small system, and nothing divides by their entries.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structops._core.arrays import full_precision, transposed_times
from structops._core.derivatives import constant
from structops._core.folds import any_true
from structops._core.unchecked import unchecked
from structops.linalg._numerics import lapack
from structops.linalg._numerics.dense import outweighs
from structops.linalg._numerics.norms import non_finite, probe, relative_norm
from structops.linalg._protocol.factor import Factor, Method, Quadratic
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._safeguards.check import Rounding, accepts, fraction, refine
from structops.linalg._safeguards.guarded import Guarded, backed
from structops.linalg._structures.diagonal import DiagonalFactor
from structops.linalg._structures.low_rank.capacitance import Capacitance, trusted_growth
from structops.linalg._structures.low_rank.system import Aside, System, rows_of
from structops.operators._base import Operator, transpose
from structops.operators._recognition.low_rank import Outer, split_thin

_MAX_REFINEMENTS = 4
# A row is set aside only if it is this much smaller than those that stay, since that costs digits.
_MUCH_SMALLER = 8


class WoodburyFactor(Guarded):
    """The identities cancel where `B` is small beside the low-rank part.

    So a solve is refined, and fails if it has neither settled nor reached a small residual. Its
    derivatives go through the identities, since those of `op @ x` would cancel too.
    """

    base: Factor  # It has ones in the rows that are set aside.
    left: Float[Array, "n r"]  # With `scales`, this is `B⁻¹ U S`, but zero in those rows.
    scales: Float[Array, " r"]
    v: Float[Array, "n r"]
    aside: Aside | None
    capacitance: Capacitance
    report: Report
    is_gram: bool = eqx.field(static=True)  # Whether `V` is `U`.

    def __init__(self, op: Operator, base: Factor, outer: Outer, presumed: bool) -> None:
        """`op` is the matrix of `base` plus `outer`. If `presumed`, it must be definite."""
        u, scales, v, dtype = outer.u, outer.each_scale, outer.right, outer.u.dtype
        self.size, self.op, self.v, self.is_gram = base.size, op, v, outer.v is None
        self.base, self.aside, self.scales, border = base, None, scales, None
        if not isinstance(base, DiagonalFactor):
            solved, report = base.solve(jnp.column_stack([u, probe(self.size, dtype)]))
            self.left, start = solved[:, :-1], constant(solved[:, -1:])
            inner = v.T @ self.left
        elif not base.d.ndim:
            self.left, self.scales = u, scales / base.divisor
            report, inner = (
                Report.exact(base.status(), dtype),
                _gram(u) if self.is_gram else v.T @ u,
            )
        else:
            rows = _smallest_rows(base, constant(outer))
            self.aside = Aside(rows, rows_of(u, rows) * scales, rows_of(base.d, rows, 1))
            self.base = DiagonalFactor(base.size, base.d.at[rows].set(1), base.positive)
            self.left = u * (1 / self.base.divisor).at[rows].set(0)[:, None]
            border = -rows_of(v, rows).T, self.aside.u, jnp.diag(self.aside.d)
            report, inner = Report.exact(self.base.status(), dtype), v.T @ self.left
        c = jnp.eye(len(inner), dtype=dtype) + inner * self.scales
        self.capacitance = Capacitance(c, v, self.left, self.scales, border)
        report = report.then(Report.exact(self.capacitance.outcome, dtype))

        fixed = constant((self.base, self.left, self.scales, v, self.aside, self.capacitance))
        checks = []
        # A presumed `B` has checked its own sign, so then only a scale can be negative.
        if presumed and self.is_gram and not outer.is_unscaled:
            gram, g = constant((inner, self.scales))
            indefinite = any_true(g < 0) & outweighs(gram, g, jnp.diagonal(gram))
            checks.append((indefinite, Status.NOT_POSITIVE))
        if presumed and border is not None:
            checks.append((_aside_outweighs(constant(border[2]), fixed[-1]), Status.NOT_POSITIVE))
        if not isinstance(base, DiagonalFactor):  # Then `B` can be singular where the sum is not.
            x = start + System(*fixed).through(transposed_times(constant(v), start))[0]
            cancels = relative_norm(start, x)[0] > trusted_growth(dtype)
            report = report.after(
                first_failure((report.status == Status.SINGULAR, Status.UNSTABLE))
            )
            checks.append((cancels, Status.UNSTABLE))
        self.report = report.then(Report.exact(first_failure(*checks), dtype))

    @property
    def _system(self) -> System:
        return System(self.base, self.left, self.scales, self.v, self.aside, self.capacitance)

    def method(self) -> Method:
        rank = self.left.shape[-1]
        return Method(f"Woodbury, rank {rank:,}", 2 * self.size * rank * (rank + 8))

    def _rounding(self) -> Rounding:
        return Rounding(self.report.status)

    @backed
    def solve(self, b: Float[Array, "n k"]) -> tuple[Float[Array, "n k"], Report]:
        return self._finished(b, *self._first(b))

    def _first(self, b: Float[Array, "n k"]) -> tuple[Array, Array, Array, Report]:
        """A base that has failed gets zeros, so that its derivatives don't fail a fallback's."""
        if not isinstance(self.base, DiagonalFactor):
            b = b * (self.report.status == 0).astype(b.dtype)
        return self._system.first(b)

    def weights(self, b: Float[Array, "n k"]) -> Float[Array, "r k"]:
        """`Vᵀ x` for the `x` that solves for `b`, without the cancellation of that product."""
        state = self._system.refined_anew(b, *unchecked(self._system.first)(b)[:3])
        return self._system.refined(state)[0][1]

    def _finished(
        self, b: Array, start: Array, x: Array, w: Array, report: Report
    ) -> tuple[Float[Array, "n k"], Report]:
        """The solution from the first one, refined and checked."""
        state, unknown = self._system.refined_anew(b, start, x, w), jnp.zeros(b.shape[1], b.dtype)
        if self.aside is not None:  # Those rows still have the rounding of the first weights.
            state = self._system.refined_anew(b, start, *state)
        (x, _), change = refine(self._system.refined, state, unknown, always=2)
        op, b, start, fixed = constant((self.op, b, start, x))
        # Past this gain the diagonal vanishes in the matrix's own entries, and any `x` would fit.
        product, gain = jnp.split(op._matmul(jnp.hstack([fixed, start])), 2, axis=1)
        resolved = jnp.finfo(b.dtype).eps * relative_norm(gain, b) <= self.size / 4
        residual = jnp.where(resolved, relative_norm(b - product, b), jnp.inf)
        good = accepts(residual=residual, change=change, cancelled=relative_norm(start, fixed))
        return x, self.report.then(report).unless(~good, Status.UNSTABLE)

    @backed
    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        """`(y - V z)ᵀ x + zᵀ w` equals `yᵀ x` for any `z`.

        With the weights of the transposed system for `z`, it has no cancellation, and its error is
        the product of the errors of `z` and `w`.
        """
        start, x, w, report = self._first(y)
        (fixed, plain), eps = constant((self, y)), jnp.finfo(y.dtype).eps
        is_plain = self.is_gram and isinstance(self.base, DiagonalFactor)
        z = None if is_plain else fixed._system.dual(plain, constant(w))

        def form(f: Any, y: Array, x: Array, w: Array) -> Array:
            if z is None:  # Here `z` is `S w`, and `y - V z` is `B x`.
                return f._system.squares(y, x, w)
            return jnp.sum((y - f.v @ z) * x, axis=0) + jnp.sum(z * w, axis=0)

        # The weights of a well-conditioned system need no refinement, unless the form is tiny.
        rounding = (4 * eps) ** 2 * jnp.abs(jnp.sum(plain * constant(start), axis=0))
        bound = rounding / (eps * trusted_growth(y.dtype))
        bound = jnp.where(fixed.capacitance.offset == 0, bound, jnp.inf)
        found = constant((y, start, x, w))

        def step(state: tuple[Array, ...]) -> tuple[tuple[Array, ...], Array]:
            x, w = fixed._system.refined_anew(*found[:2], *state[:2])
            value = form(fixed, plain, x, w)
            return (x, w, value), fraction(value - state[2], value)

        first = *found[2:], form(fixed, plain, *found[2:])
        better, change = refine(step, first, fraction(bound, first[2]), at_most=_MAX_REFINEMENTS)
        x, w = (new + (a - old) for a, new, old in zip((x, w), better, found[2:], strict=False))
        inv_quad = form(self, y, x, w)
        good = accepts(change=change + fraction(rounding, inv_quad))
        solution = fixed._finished(*found, report)[0]
        report = self.report.then(report).unless(~good, Status.UNSTABLE)
        return self._with_logdet(inv_quad, solution, report, logdet)

    @backed
    def logdet(self) -> tuple[Float[Array, ""], Report]:
        value, report = self.base.logdet()
        return value + self.capacitance.logdet(), self.report.then(report)

    def conditional_mean(
        self, cross: Operator, b: Float[Array, "n k"], solved: Callable[[], Array]
    ) -> tuple[Array, Report | None]:
        """The weights of the low-rank term come from the small system.

        The usual formula reaches them as a difference of terms that have the size of the prior's
        variance, which is vast for a line through the year 2000. See section 2.7 of Rasmussen and
        Williams (2006).
        """
        rest, thin = split_thin(cross)
        if thin is None:
            return super().conditional_mean(cross, b, solved)
        x, outer = solved(), thin.outer(b.dtype)
        w = jnp.where(self.report.status == 0, self.weights(b), self.v.T @ x)
        w = outer.each_scale[:, None] * w
        mean = outer.right @ w
        if rest is not None:
            added, report = self.base.conditional_mean(rest, b - outer.u @ w, lambda: x)
            plain = lambda: transpose(rest)._matmul(x)
            mean += added if report is None else jnp.where(report.status == 0, added, plain())
        return mean, None


def _smallest_rows(base: DiagonalFactor, outer: Outer) -> Int[Array, " r"]:
    """The rows whose diagonal entry is far the smallest beside the low-rank part's, or else n."""
    level, d = jnp.abs(outer.u * outer.right) @ jnp.abs(outer.each_scale), constant(base.d)
    ratio = jnp.where(d == 0, 0, (d if base.positive else jnp.abs(d)) / level)
    rows = jax.lax.top_k(-ratio.astype(jnp.float32), outer.u.shape[1] + 1)[1]
    stays = (_MUCH_SMALLER * ratio[rows[:-1]] > ratio[rows[-1]]) & (ratio[rows[:-1]] > 0)
    return jnp.where(stays, len(d), rows[:-1])


def _aside_outweighs(d: Float[Array, "r r"], capacitance: Capacitance) -> Bool[Array, ""]:
    """Whether negative entries among those set aside make the whole indefinite."""
    r = len(d)
    corner = capacitance.solve(jnp.eye(2 * r, r, -r, dtype=d.dtype))[r:]  # That of the inverse.
    return any_true(d < 0) & non_finite(lapack.cholesky(corner))


@jax.custom_jvp
def _gram(u: Float[Array, "n r"]) -> Float[Array, "r r"]:
    """`uᵀ u`, whose derivative takes one product instead of two."""
    return u.T @ u


@_gram.defjvp
@full_precision
def _gram_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    half = primals[0].T @ tangents[0]
    return _gram(*primals), half + half.T

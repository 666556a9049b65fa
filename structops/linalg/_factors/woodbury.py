"""A structured matrix plus a low-rank one.

With a diagonal `S` of scales, and `C = I + Vᵀ B⁻¹ U S`:

    (B + U S Vᵀ)⁻¹ = B⁻¹ - B⁻¹ U S C⁻¹ Vᵀ B⁻¹        det(B + U S Vᵀ) = det B det C

See Hager (1989), "Updating the inverse of a matrix", who calls `C` the capacitance matrix. Below,
`x` is the solution, and its weights are `w = Vᵀ x`.

A diagonal `B` may have entries at or near zero while the sum is well conditioned, but no more of
them than the rank. So that many rows, the smallest beside the low-rank part, are set aside. Their
unknowns join the weights in the small system, and nothing divides by their entries.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structops._core.arrays import full_precision, transposed_times
from structops._core.folds import any_true
from structops.linalg import _lapack
from structops.linalg._factors.base import Factor, Method, Quadratic, constant
from structops.linalg._factors.capacitance import Capacitance, trusted_growth
from structops.linalg._factors.direct import DiagonalFactor, probe, rounding_level
from structops.linalg._krylov.tolerance import Tolerance, relative_norm
from structops.linalg._report import Report, Status, first_failure, non_finite
from structops.linalg._routing.thin import Outer
from structops.operators._base import Operator

_MAX_REFINEMENTS = 4


class _Aside(NamedTuple):
    """The rows that are set aside, with their parts of `U S` and of the diagonal."""

    rows: Int[Array, " r"]
    u: Float[Array, "r r"]
    d: Float[Array, " r"]


class WoodburyFactor(Factor):
    """The identities cancel where `B` is small beside the low-rank part.

    So a solve is refined, and fails if it has neither settled nor reached a small residual.
    """

    op: Operator
    base: Factor  # It has ones in the rows that are set aside.
    left: Float[Array, "n r"]  # With `scales`, this is `B⁻¹ U S`, but zero in those rows.
    scales: Float[Array, " r"]
    v: Float[Array, "n r"]
    aside: _Aside | None
    capacitance: Capacitance
    report: Report
    is_gram: bool = eqx.field(static=True)  # Whether `V` is `U`.

    def __init__(
        self, op: Operator, base: Factor, outer: Outer, presumed: bool, throw: bool
    ) -> None:
        """`op` is the matrix of `base` plus `outer`. If `presumed`, it must be definite."""
        u, scales, v, dtype = outer.u, outer.each_scale, outer.right, outer.u.dtype
        self.size, self.op, self.v, self.is_gram = base.size, op, v, outer.v is None
        self.base, self.aside, self.scales, border = base, None, scales, None
        if not isinstance(base, DiagonalFactor):
            solved, report = base.solve(jnp.column_stack([u, probe(self.size, dtype)]), throw)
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
            self.aside = _Aside(rows, u[rows] * scales, base.d[rows])
            self.base = DiagonalFactor(base.size, base.d.at[rows].set(1), base.positive)
            self.left = u * (1 / self.base.divisor).at[rows].set(0)[:, None]
            border = -v[rows].T, self.aside.u, jnp.diag(self.aside.d)
            report, inner = Report.exact(self.base.status(), dtype), v.T @ self.left
        c = jnp.eye(len(inner), dtype=dtype) + inner * self.scales
        self.capacitance = Capacitance(c, v, self.left, self.scales, border)
        report = report.then(Report.exact(self.capacitance.outcome, dtype))

        fixed = constant((self.base, self.left, self.scales, v, self.aside, self.capacitance))
        checks = []
        # A presumed `B` has checked its own sign, so then only a scale can be negative.
        if presumed and self.is_gram and not outer.is_unscaled:
            checks.append((_is_indefinite(*constant((inner, self.scales))), Status.NOT_POSITIVE))
        if presumed and border is not None:
            checks.append((_outweighs(constant(border[2]), fixed[-1]), Status.NOT_POSITIVE))
        if not isinstance(base, DiagonalFactor):  # Then `B` can be singular where the sum is not.
            x = start + _System(*fixed)._through(transposed_times(constant(v), start))[0]
            cancels = relative_norm(start, x)[0] > trusted_growth(dtype)
            report = report.after(
                first_failure((report.status == Status.SINGULAR, Status.UNSTABLE))
            )
            checks.append((cancels, Status.UNSTABLE))
        self.report = report.then(Report.exact(first_failure(*checks), dtype))

    @property
    def _system(self) -> "_System":
        return _System(self.base, self.left, self.scales, self.v, self.aside, self.capacitance)

    def method(self) -> Method:
        rank = self.left.shape[-1]
        return Method(f"Woodbury, rank {rank:,}", 2 * self.size * rank * (rank + 8))

    def status(self) -> Int[Array, ""]:
        return self.report.status

    def solve(self, b: Float[Array, "n k"], throw: bool) -> tuple[Float[Array, "n k"], Report]:
        return self._finished(b, *self._first(b, throw))

    def _first(self, b: Float[Array, "n k"], throw: bool) -> tuple[Array, Array, Array, Report]:
        """A base that has failed gets zeros, so that its derivatives don't fail a fallback's."""
        if not isinstance(self.base, DiagonalFactor):
            b = b * (self.report.status == 0).astype(b.dtype)
        return self._system.first(b, throw)

    def weights(self, b: Float[Array, "n k"]) -> Float[Array, "r k"]:
        """`Vᵀ x` for the `x` that solves for `b`, without the cancellation of that product."""
        x, w = self._system.refined_anew(b, *self._system.first(b, False)[:3])
        return self._system.refined(x, w)[2]

    def _finished(
        self, b: Array, start: Array, x: Array, w: Array, report: Report
    ) -> tuple[Float[Array, "n k"], Report]:
        """The solution from the first one, refined and checked."""
        x, w = self._system.refined_anew(b, start, x, w)
        for _refinement in range(2):
            correction, x, w = self._system.refined(x, w)

        op, b, start, correction, fixed = constant((self.op, b, start, correction, x))
        limit = Tolerance.of(None, b.dtype).limit
        lost = jnp.finfo(b.dtype).eps * relative_norm(start, fixed)
        settled = (relative_norm(correction, fixed) <= limit) & (lost <= 0.5)
        # Past this gain the diagonal vanishes in the matrix's own entries, and any `x` would fit.
        product, gain = jnp.split(op._matmul(jnp.hstack([fixed, start])), 2, axis=1)
        resolved = jnp.finfo(b.dtype).eps * relative_norm(gain, b) <= self.size / 4
        fits = (relative_norm(b - product, b) <= limit) & resolved
        return x, self.report.then(report).then(verdict(settled | fits, b.dtype))

    def quadratic(self, y: Float[Array, "n k"], logdet: bool, throw: bool) -> Quadratic:
        """`(y - V z)ᵀ x + zᵀ w` equals `yᵀ x` for any `z`.

        With the weights of the transposed system for `z`, it has no cancellation, and its error is
        the product of the errors of `z` and `w`.
        """
        start, x, w, report = self._first(y, throw)
        eps, limit = jnp.finfo(y.dtype).eps, Tolerance.of(None, y.dtype).limit
        fixed, plain = constant((self, y))
        uniform = self.is_gram and isinstance(self.base, DiagonalFactor) and self.aside is None
        z = None if uniform else fixed._system.dual(plain, constant(w))

        def form(f: Any, y: Array, x: Array, w: Array) -> Array:
            if z is None:  # Here `z` is `S w`, and `y - V z` is `B x`.
                return f.base.divisor * (jnp.sum(x * x, axis=0) + f.scales @ w**2)
            return jnp.sum((y - f.v @ z) * x, axis=0) + jnp.sum(z * w, axis=0)

        # The weights of a well-conditioned system need no refinement, unless the form is tiny.
        rounding = (4 * eps) ** 2 * jnp.abs(jnp.sum(plain * constant(start), axis=0))
        bound = rounding / (eps * trusted_growth(y.dtype))
        bound = jnp.where(fixed.capacitance.offset == 0, bound, jnp.inf)
        found = constant((y, start, x, w))
        *better, error = fixed._system.settled(functools.partial(form, fixed, plain), found, bound)
        x, w = (a + (new - old) for a, new, old in zip((x, w), better, found[2:], strict=True))
        inv_quad = form(self, y, x, w)
        good = ~(error + rounding > limit * jnp.abs(constant(inv_quad)))
        solution = fixed._finished(*found, report)[0]
        report = self.report.then(report).then(verdict(good, y.dtype))
        return self._with_logdet(inv_quad, solution, report, logdet, throw)

    def logdet(self, throw: bool) -> tuple[Float[Array, ""], Report]:
        value, report = self.base.logdet(throw)
        return value + self.capacitance.logdet(), self.report.then(report)


class _System(NamedTuple):
    """The equations `B x + U S w = b` and `w = Vᵀ x`."""

    base: Factor
    left: Array
    scales: Array
    v: Array
    aside: _Aside | None
    capacitance: Capacitance

    def _through(self, e: Float[Array, "r k"], b: Array | None = None) -> tuple[Array, Array]:
        """The changes of `x` and `w` that add `e` to `w - Vᵀ x`, and `b` to the rows set aside."""
        if self.aside is None:
            w = self.capacitance.solve(e)
            return -(self.left @ (self.scales[:, None] * w)), w
        both = self.capacitance.solve(jnp.concatenate([e, jnp.zeros_like(e) if b is None else b]))
        w, own = jnp.split(both, 2)
        return (-(self.left @ (self.scales[:, None] * w))).at[self.aside.rows].add(own), w

    def first(self, b: Float[Array, "n k"], throw: bool) -> tuple[Array, Array, Array, Report]:
        """`B⁻¹ b`, and `x` and `w` by the identity."""
        start, report = self.base.solve(b, throw)
        start, own = (
            (start, None)
            if self.aside is None
            else (start.at[self.aside.rows].set(0), b[self.aside.rows])
        )
        change, w = self._through(transposed_times(self.v, start), own)
        return start, start + change, w, report

    def refined(self, x: Array, w: Array) -> tuple[Array, Array, Array]:
        """A correction, and `x` and `w` after it. Only the second equation has a residual."""
        correction, step = self._through(transposed_times(self.v, x) - w)
        return correction, x + correction, w + step

    def refined_anew(self, b: Array, start: Array, x: Array, w: Array) -> tuple[Array, Array]:
        """Better weights, and `x` from them, without the rounding that worse ones left in it."""
        if self.aside is None:
            w = self.refined(x, w)[2]
            return start - self.left @ (self.scales[:, None] * w), w
        rows, u, d = self.aside
        unmet = b[rows] - d[:, None] * x[rows] - u @ w
        change, step = self._through(transposed_times(self.v, x) - w, unmet)
        anew = start - self.left @ (self.scales[:, None] * (w + step))
        return anew.at[rows].set(x[rows] + change[rows]), w + step

    def dual(self, y: Float[Array, "n k"], like: Float[Array, "r k"]) -> Float[Array, "r k"]:
        """`S Uᵀ x` for the `x` that solves the transposed system."""
        return -jax.vjp(lambda e: self._through(e)[0], like)[1](y)[0]

    def settled(self, form: Callable[..., Array], found: Sequence[Array], error: Array) -> Any:
        """`x` and `w`, refined until `form` of them stays, and its last change or else `error`."""
        y, start, *first = found
        aim = Tolerance.of(None, error.dtype).aim

        def step(state: Any) -> Any:
            count, x, w, value, _ = state
            x, w = self.refined_anew(y, start, x, w)
            return count + 1, x, w, form(x, w), jnp.abs(form(x, w) - value)

        goes_on = lambda s: (s[0] < _MAX_REFINEMENTS) & jnp.any(s[4] > aim * jnp.abs(s[3]))
        state: Any = (0, *first, form(*first), error)
        _, x, w, _, error = jax.lax.while_loop(goes_on, step, state)
        return x, w, error


def _smallest_rows(base: DiagonalFactor, outer: Outer) -> Int[Array, " r"]:
    """The rows whose diagonal entry is smallest beside the low-rank part's."""
    level, d = jnp.abs(outer.u * outer.right) @ jnp.abs(outer.each_scale), constant(base.d)
    ratio = jnp.where(d == 0, 0, (d if base.positive else jnp.abs(d)) / level)
    return jax.lax.top_k(-ratio.astype(jnp.float32), outer.u.shape[1])[1]


def _outweighs(d: Float[Array, "r r"], capacitance: Capacitance) -> Bool[Array, ""]:
    """Whether negative entries among those set aside make the whole indefinite."""
    r = len(d)
    corner = capacitance.solve(jnp.eye(2 * r, r, -r, dtype=d.dtype))[r:]  # That of the inverse.
    return any_true(d < 0) & non_finite(_lapack.cholesky(corner))


def verdict(good: Bool[Array, " k"], dtype: Any) -> Report:
    return Report.exact(first_failure((~good.all(), Status.UNSTABLE)), dtype)


def _is_indefinite(gram: Float[Array, "r r"], scales: Float[Array, " r"]) -> Bool[Array, ""]:
    """Whether negative scales outweigh `B`: then `I + Lᵀ S L` is indefinite, for `L Lᵀ = gram`."""
    eye, lengths = jnp.eye(len(gram), dtype=gram.dtype), jnp.diagonal(gram)
    margin = rounding_level(len(gram), gram.dtype) * jnp.where(lengths > 0, lengths, 1)
    lower = _lapack.cholesky(gram + jnp.diag(margin))
    return any_true(scales < 0) & non_finite(_lapack.cholesky(eye + (lower.T * scales) @ lower))


@jax.custom_jvp
def _gram(u: Float[Array, "n r"]) -> Float[Array, "r r"]:
    """`uᵀ u`, whose derivative takes one product instead of two."""
    return u.T @ u


@_gram.defjvp
@full_precision
def _gram_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    half = primals[0].T @ tangents[0]
    return _gram(*primals), half + half.T

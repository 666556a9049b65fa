"""A series plus a low-rank term `U S Uᵀ`, such as a trend, with one more pass of the filter.

With the weights `w = Uᵀ x` of Woodbury's identity, the quadratic form is that of `y - U S w` under
the series' own matrix `B`, plus `wᵀ S w`. It is stationary in `w`, so its derivative needs none of
`w`. The log-determinant's needs that of `Uᵀ B⁻¹ U`, which is made of quadratic forms too.
"""

import functools
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from structops._core.arrays import full_precision, transposed_times
from structops._core.derivatives import constant
from structops.linalg._protocol.factor import Quadratic
from structops.linalg._protocol.report import Report, Status
from structops.linalg._safeguards.check import accepts, fraction, refine
from structops.linalg._safeguards.guarded import backed
from structops.linalg._structures.low_rank.updated import UpdatedFactor
from structops.linalg._structures.series.factor import FilterFactor

_STEPS = 3


class TrendFactor(UpdatedFactor):
    """`V` is `U`, and the base is a filter."""

    base: FilterFactor

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)

    def _detrended(self, y: Float[Array, "n k"], w: Float[Array, "r k"]) -> Float[Array, "n k"]:
        return y - self.v @ (self.scales[:, None] * w)

    def _better(self, y: Array, w: Float[Array, "r k"]) -> tuple[Array, Float[Array, " k"]]:
        """Better weights, and how far they move the quadratic form."""
        unmet = transposed_times(self.left, self._detrended(y, w)) - w
        step = self.capacitance.solve(unmet)
        return w + step, jnp.abs(self.scales @ (step * unmet))

    def _settled(self, y: Float[Array, "n k"]) -> tuple[Array, Float[Array, " k"]]:
        w = jnp.zeros((len(self.scales), y.shape[1]), y.dtype)
        fixed, plain = constant((self, y))
        w, _ = refine(functools.partial(fixed._better, plain), w, w.sum(0), always=_STEPS - 1)
        return self._better(y, w)  # The equation is linear, so one step has every derivative.

    def weights(self, b: Float[Array, "n k"]) -> Float[Array, "r k"]:
        return self._settled(b)[0]

    @backed
    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        (fixed, plain), (w, error) = constant((self, y)), self._settled(y)
        inv_quad, value, stderr = _likelihood(self, y, w, None, logdet=logdet)
        x = fixed.base.line.solve(fixed._detrended(plain, constant(w)))[0]
        good = accepts(change=fraction(error, inv_quad))
        report = self.report.unless(~good, Status.UNSTABLE)._replace(stderr=stderr)
        return Quadratic(inv_quad, value, x, report)

    @backed
    def logdet(self) -> tuple[Float[Array, ""], Report]:
        y, w = (jnp.zeros((size, 0), self.v.dtype) for size in self.v.shape)
        _, value, stderr = _likelihood(self, y, w, None, logdet=True)
        return value, self.report._replace(stderr=stderr)


def _forms(f: TrendFactor, y: Array, w: Array, held: Array, more: Array) -> tuple[Any, ...]:
    """The forms of `y` and, under `B`, of `U @ more`; its logdet and error. `held` is `S`."""
    z = held[:, None] * w
    forms, logdet, report = f.base.line.sums(jnp.hstack([y - f.v @ z, f.v @ more]))
    return (
        forms[: y.shape[1]] + (2 * held - f.scales) @ w**2,
        forms[y.shape[1] :],
        (logdet, report.stderr),
    )


def _totals(f: TrendFactor, forms: Array, of_base: Any, logdet: bool) -> tuple[Array, Array, Array]:
    (value, stderr), zero = of_base, jnp.zeros((), forms.dtype)
    return (forms, value + f.capacitance.logdet(), stderr) if logdet else (forms, zero, zero)


@eqx.filter_custom_jvp
def _likelihood(f: TrendFactor, y: Array, w: Array, known: Any, *, logdet: bool) -> Any:
    """The quadratic forms, the log-determinant and its error, which may be `known` already."""
    if known is not None:
        return known
    forms, _, of_base = _forms(f, y, w, f.scales, w[:, :0])
    return _totals(f, forms, of_base, logdet)


@_likelihood.def_jvp
@full_precision
def _likelihood_jvp(primals: Any, tangents: Any, *, logdet: bool) -> Any:
    f, y, w, _ = primals
    more, weights = _squares(f) if logdet else (w[:, :0], f.scales[:0])
    traces = jnp.diagonal(f.capacitance.solve(f.v.T @ f.left))

    def moved(moving: TrendFactor, y: Array) -> tuple[Array, Any, Array]:
        forms, others, of_base = _forms(moving, y, w, f.scales, more)
        return forms, of_base, of_base[0] + weights @ others + traces @ moving.scales

    (forms, of_base, _), (d_forms, _, d_logdet) = eqx.filter_jvp(moved, (f, y), tangents[:2])
    found = _likelihood(f, y, w, constant(_totals(f, forms, of_base, logdet)), logdet=logdet)
    return found, (d_forms, d_logdet if logdet else None, None)


def _squares(f: TrendFactor) -> tuple[Float[Array, "r 2r"], Float[Array, " 2r"]]:
    """Vectors `m` and weights, whose sum of `weight * m mᵀ` is `S C⁻¹`.

    The halves of `S C⁻¹ = b aᵀ` are in the capacitance's own basis, and a pair of their columns
    gives `4 a b = (a + b)² - (a - b)²`, once the two have the same size under `B⁻¹`.
    """
    before, after = constant((f.capacitance.before, f.capacitance.after))
    inverse = f.capacitance.factor.solve_unjudged(jnp.eye(len(after), dtype=after.dtype))
    halves = before.T, f.scales[:, None] * (after @ inverse)
    forms = (jnp.abs(jnp.sum((f.v @ half) * (f.left @ half), axis=0)) for half in halves)
    sizes = [jnp.sqrt(constant(form) + jnp.finfo(form.dtype).tiny) for form in forms]
    a, b = (half / size[None] for half, size in zip(halves, sizes, strict=True))
    weights = sizes[0] * sizes[1] / 4
    return jnp.hstack([a + b, a - b]), jnp.concatenate([weights, -weights])

"""The equations of Woodbury's identity, which `woodbury.py` sets out, and their solution."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops._core.arrays import transposed_times
from structops._core.derivatives import constant
from structops.linalg._numerics.norms import relative_norm
from structops.linalg._protocol.factor import Factor
from structops.linalg._protocol.report import Report
from structops.linalg._structures.diagonal import DiagonalFactor
from structops.linalg._structures.low_rank.capacitance import Capacitance


class Aside(NamedTuple):
    """The rows that are set aside, with their parts of `U S` and of the diagonal.

    A place that is not needed has the row past the last, and an equation that gives zero.
    """

    rows: Int[Array, " r"]
    u: Float[Array, "r r"]
    d: Float[Array, " r"]

    def unmet(self, b: Array, x: Array, w: Array) -> Float[Array, "r k"]:
        """The residual of these rows."""
        return rows_of(b, self.rows) - self.d[:, None] * rows_of(x, self.rows) - self.u @ w


def rows_of(a: Array, rows: Int[Array, " r"], fill: int = 0) -> Array:
    return a.at[rows].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


class System(NamedTuple):
    """The equations `B x + U S w = b` and `w = Vᵀ x`."""

    base: Factor
    left: Array
    scales: Array
    v: Array
    aside: Aside | None
    capacitance: Capacitance

    def through(self, e: Float[Array, "r k"], b: Array | None = None) -> tuple[Array, Array]:
        """The changes of `x` and `w` that add `e` to `w - Vᵀ x`, and `b` to the rows set aside."""
        if self.aside is None:
            w = self.capacitance.solve(e)
            return -(self.left @ (self.scales[:, None] * w)), w
        both = self.capacitance.solve(jnp.concatenate([e, jnp.zeros_like(e) if b is None else b]))
        w, own = jnp.split(both, 2)
        return (-(self.left @ (self.scales[:, None] * w))).at[self.aside.rows].add(own), w

    def first(self, b: Float[Array, "n k"]) -> tuple[Array, Array, Array, Report]:
        """`B⁻¹ b`, and `x` and `w` by the identity."""
        start, report = self.base.solve(b)
        start, own = (
            (start, None)
            if self.aside is None
            else (start.at[self.aside.rows].set(0), rows_of(b, self.aside.rows))
        )
        change, w = self.through(transposed_times(self.v, start), own)
        return start, start + change, w, report

    def refined(self, state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        """Better `x` and `w`, and the change in `x`. Only the second equation has a residual."""
        x, w = state
        correction, step = self.through(transposed_times(self.v, x) - w)
        return (x + correction, w + step), relative_norm(*constant((correction, x + correction)))

    def refined_anew(self, b: Array, start: Array, x: Array, w: Array) -> tuple[Array, Array]:
        """Better weights, and `x` from them, without the rounding that worse ones left in it."""
        if self.aside is None:
            w = w + self.through(transposed_times(self.v, x) - w)[1]
            return start - self.left @ (self.scales[:, None] * w), w
        rows = self.aside.rows
        change, step = self.through(transposed_times(self.v, x) - w, self.aside.unmet(b, x, w))
        anew = start - self.left @ (self.scales[:, None] * (w + step))
        return anew.at[rows].set(rows_of(x + change, rows)), w + step

    def squares(self, y: Array, x: Array, w: Array) -> Float[Array, " k"]:
        """`yᵀ x` as `xᵀ B x + wᵀ S w`, for a diagonal `B` and `V = U`. It is stationary too."""
        d = cast(DiagonalFactor, self.base).divisor
        if self.aside is None:
            return d * (jnp.sum(x * x, axis=0) + self.scales @ w**2)
        own = 2 * rows_of(x, self.aside.rows) * self.aside.unmet(y, x, w)
        d = d.at[self.aside.rows].set(self.aside.d)
        return jnp.sum(d[:, None] * x * x, axis=0) + self.scales @ w**2 + own.sum(axis=0)

    def dual(self, y: Float[Array, "n k"], like: Float[Array, "r k"]) -> Float[Array, "r k"]:
        """`S Uᵀ x` for the `x` that solves the transposed system."""
        return -jax.vjp(lambda e: self.through(e)[0], like)[1](y)[0]

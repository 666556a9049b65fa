"""The equations of Woodbury's identity, which `woodbury.py` sets out, and their solution."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops._core.arrays import transposed_times
from structops._core.derivatives import constant
from structops.linalg._numerics.norms import relative_norm
from structops.linalg._protocol.factor import Factor
from structops.linalg._protocol.report import Report
from structops.linalg._structures.low_rank.capacitance import Capacitance


class Aside(NamedTuple):
    """The rows that are set aside, with their parts of `U S` and of the diagonal."""

    rows: Int[Array, " r"]
    u: Float[Array, "r r"]
    d: Float[Array, " r"]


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
            else (start.at[self.aside.rows].set(0), b[self.aside.rows])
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
        rows, u, d = self.aside
        unmet = b[rows] - d[:, None] * x[rows] - u @ w
        change, step = self.through(transposed_times(self.v, x) - w, unmet)
        anew = start - self.left @ (self.scales[:, None] * (w + step))
        return anew.at[rows].set(x[rows] + change[rows]), w + step

    def dual(self, y: Float[Array, "n k"], like: Float[Array, "r k"]) -> Float[Array, "r k"]:
        """`S Uᵀ x` for the `x` that solves the transposed system."""
        return -jax.vjp(lambda e: self.through(e)[0], like)[1](y)[0]

"""A prior that is given by its precision, perhaps with a design and linear constraints.

A precision that is definite only under `c u = 0` has no factor, and adding `cᵀ c` would fill it. So
as many unknowns as there are constraints are pinned, by adding to the diagonal. One small system
then takes the pins out again, and imposes the constraints as in Rue and Held (2005), section 2.3.3.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from structops._core.derivatives import constant, reciprocal
from structops._core.errors import guarded
from structops.gp._laplace.likelihood import Column
from structops.gp._laplace.priors import Prior, State, System, prepared, times
from structops.gp._trend import eliminated
from structops.linalg import LU, Cholesky, factorize
from structops.linalg._protocol import Solver, compiled
from structops.operators import Diagonal, psd
from structops.operators._base import Operator

_IMPROPER = (
    "The precision is not positive definite to working precision, under any constraint @ u = 0, or "
    "rows of constraint are linearly dependent. An intrinsic model needs constraint=, with a row "
    "for each direction that it leaves free, such as one for each connected part of a CAR graph."
)
_SADDLE = (
    "The posterior's precision is not positive definite, to working precision. So the prior's is "
    "not, or rows of constraint are linearly dependent; or the search has ended where there is no "
    "mode, as it does at a mean about which the likelihood is symmetric. In float32, use float64."
)


class Precision(Prior):
    """`f = design @ u`, where `u` has the precision `op`. The state adds Lagrange multipliers."""

    op: Operator
    design: Operator | None
    constraint: Float[Array, "*batch c q"]
    pins: Float[Array, "*batch q c"]  # Each column has one entry, whose square joins the diagonal.
    solver: Solver | None
    own_logdet: Float[Array, "*batch"] | None = None  # Where it is known.

    def zero(self, f: Column) -> tuple[Array, ...]:
        return tuple(jnp.zeros((*f.shape[:-2], n, 1), f.dtype) for n in self.pins.shape[-2:])

    def _times(self, x: Array, transposed: bool = False) -> Array:
        if self.design is None:
            return x
        return times(self.design.mT if transposed else self.design, x)

    def unmet(self, state: State) -> tuple[Array, ...]:
        (u, multipliers), c = state.u, self.constraint
        pull = self._times(state.a, True) - self.op @ u - c.mT @ multipliers
        return state.f - self._times(u), pull, c @ u

    def shifted(self, mean: Array) -> tuple[Array, ...]:
        """With no design. Through the precision, its effect doesn't cancel where `w` is large."""
        return jnp.zeros_like(mean), self.op @ mean, mean[..., :0, :]

    def system(self, w: Column, is_final: bool) -> System:
        if self.design is None:
            whole = self.op.add_diagonal(w[..., 0])
        else:
            whole = psd(self.op + self.design.mT @ Diagonal(w[..., 0]) @ self.design)
        solve, logdet = self._constrained(whole, _SADDLE)

        def step(r: Array, unmet: Any) -> State:
            apart, pull, off = (0, 0, 0) if unmet is None else unmet
            u = solve(self._times(r + w * apart, True) + pull, off)
            f = self._times(u[0]) - apart
            return State(f, r - w * f, u)

        known = self.own_logdet
        own = lambda: self._constrained(self.op, _IMPROPER)[1]() if known is None else known
        return System(step, lambda: logdet() - own())

    def _constrained(self, op: Operator, why: str) -> tuple[Callable[..., Any], Callable[[], Any]]:
        """The solve of `op x + cᵀ z = b` with `c x = -off`, and the logdet where `c x = 0`.

        The latter has `log det(c cᵀ)` besides, which cancels between the prior and the posterior.
        """
        size, count = self.pins.shape[-2:]
        op = op.add_diagonal(jnp.sum(self.pins**2, axis=-1)) if count else op
        # LU would not notice a matrix that is indefinite.
        f, solve = prepared(op, Cholesky() if isinstance(self.solver, LU) else self.solver)

        def logdet() -> Array:
            value = f.logdet(throw=False)
            return guarded(value, ~jnp.isfinite(value), why)

        if not count:
            return lambda b, _: (solve(b), b[..., :0, :]), logdet
        border = jnp.concatenate(jnp.broadcast_arrays(self.constraint.mT, self.pins), axis=-1)
        border = jnp.broadcast_to(border, (*f._op.batch_shape, size, 2 * count))
        solved, is_pin = solve(border), jnp.arange(2 * count) >= count
        small = jnp.diag(is_pin).astype(border.dtype) - border.mT @ solved
        t, pivots = eliminated(small)
        eps, own = jnp.finfo(small.dtype).eps, jnp.diagonal(small, 0, -2, -1)
        good = jnp.where(is_pin, pivots > 4 * eps * size, pivots < 64 * eps * own)
        pivots = guarded(pivots, ~good, why)

        def constrained(b: Array, off: Any) -> tuple[Array, Array]:
            x = solve(b)
            unmet = (border.mT @ x).at[..., :count, :].add(off)
            z = -t @ (t.mT @ unmet / pivots[..., None])
            return x - solved @ z, z[..., :count, :]

        return constrained, lambda: logdet() + jnp.log(jnp.abs(pivots)).sum(axis=-1)


@compiled
def pins_for(
    op: Operator, c: Float[Array, "*batch c q"], solver: Any
) -> Float[Array, "*batch q c"]:
    """Pins that make `op` definite, if the constraints `c` do.

    One inverse iteration turns those toward the null space, and elimination with pivoting picks the
    unknowns that tell its directions apart best.
    """
    op, c = constant((op, c))
    d = op.diagonal().astype(c.dtype)
    typical = d.mean(axis=-1, keepdims=True)
    d = jnp.where(d > 0, d, jnp.where(typical > 0, typical, 1))
    f: Any = factorize(
        op.add_diagonal(d * jnp.finfo(d.dtype).eps ** 0.5), solver=solver, throw=False
    )
    roots = jnp.sqrt(d)[..., None]

    def step(x: Array, j: Array) -> tuple[Array, Array]:
        column = x[..., j]
        pin = jax.nn.one_hot(jnp.argmax(jnp.abs(column), axis=-1), x.shape[-2], dtype=x.dtype)
        row = jnp.sum(pin[..., None] * x, axis=-2, keepdims=True)
        return x - column[..., None] * row * reciprocal(row[..., j, None]), pin

    pins = jax.lax.scan(step, roots * f.solve(c.mT, throw=True), jnp.arange(c.shape[-2]))[1]
    return roots * jnp.moveaxis(pins, 0, -1)

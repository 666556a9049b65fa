"""Generalised least squares, for a trend whose coefficients have a flat prior.

See section 2.7 of Rasmussen and Williams (2006), and for the restricted likelihood Harville (1974),
"Bayesian inference for variance components using only error contrasts".

Raw years or longitudes make features that are nearly parallel. So all work is done in a basis in
which they are orthogonal. It is a constant, since no result depends on it.

Arrays may have batch axes. If there are ragged `rows`, each segment has coefficients of its own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from structops import ragged
from structops._core.derivatives import constant, reciprocal
from structops.gp._model import Model, Points
from structops.ragged._layout import lookup
from structops.ragged._ragged import Ragged
from structops.ragged._segments import add_up

UNDETERMINED = (
    "The observations don't determine the trend's coefficients: at those points its features are "
    "linearly dependent to working precision, or are not finite. Drop a feature, give each process "
    "at least as many observations as features, centre the points inside trend, or use float64."
)
_MOST_ROUNDING = 1 / 8  # Of what a feature adds to those before it.


def total(rows: Ragged | None, a: Float[Array, "... n k"]) -> Float[Array, "... k"]:
    return a.sum(axis=-2) if rows is None else add_up(a, rows)


def spread(rows: Ragged | None, table: Float[Array, "... k"]) -> Float[Array, "... #n k"]:
    return table[..., None, :] if rows is None else lookup(table, rows.segment_ids)


def inner(rows: Ragged | None, a: Array, b: Array) -> Float[Array, "... p k"]:
    """`aᵀ b`."""
    return a.mT @ b if rows is None else add_up(a[:, :, None] * b[:, None], rows)


def combined(rows: Ragged | None, a: Array, table: Array) -> Float[Array, "... n k"]:
    """`a @ table`."""
    if rows is None:
        return a @ table
    return jnp.sum(a[:, :, None] * lookup(table, rows.segment_ids), axis=1)


def eliminated(g: Float[Array, "... p p"]) -> tuple[Float[Array, "... p p"], Float[Array, "... p"]]:
    """The unit upper triangle `t`, and the pivots, with `tᵀ g t = diag(pivots)`."""
    index = jnp.arange(g.shape[-1])

    def step(state: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], Array]:
        row = state[0][..., j, :]
        shares = (
            jnp.where(index > j, row, 0) / jnp.where(row[..., j] == 0, 1, row[..., j])[..., None]
        )
        g, t = (a - a[..., j, None] * shares[..., None, :] for a in state)
        return (g, t), row[..., j]

    start = (g + g.mT) / 2, jnp.zeros_like(g) + jnp.eye(len(index), dtype=g.dtype)
    (_, t), pivots = jax.lax.scan(step, start, index)
    return t, jnp.moveaxis(pivots, 0, -1)


class Basis(NamedTuple):
    """The steps of Gram and Schmidt's method, twice over, between two scalings."""

    before: Float[Array, "*segments p"]
    steps: Float[Array, "2p *segments p"]
    after: Float[Array, "*segments p"]

    def of(self, h: Float[Array, "... m p"], rows: Ragged | None) -> Float[Array, "... m p"]:
        """The features `h` in this basis. One matrix product would round far more."""

        def step(h: Array, given: tuple[Array, Array]) -> tuple[Array, None]:
            return h - h[..., given[0], None] * spread(rows, given[1]), None

        order = np.tile(np.arange(h.shape[-1]), 2)
        h = jax.lax.scan(step, h * spread(rows, self.before), (order, self.steps))[0]
        return h * spread(rows, self.after)

    @property
    def matrix(self) -> Float[Array, "*segments p p"]:
        """What takes coefficients in this basis to those of the features."""
        return self.of(jnp.eye(self.before.shape[-1], dtype=self.before.dtype), None)


class Design(NamedTuple):
    """The features at the observations: columns of length 1, which are 0 in the other rows."""

    basis: Basis
    columns: Float[Array, "n p"]
    is_dependent: Bool[Array, "*segments"]

    @staticmethod
    def of(model: Model) -> "Design":
        rows, h = model.rows, model.observed(model.features_at(model.points))
        fixed, index = constant(h), jnp.arange(h.shape[1])
        size = jnp.abs(fixed)
        size = (
            size.max(axis=0, initial=0) if rows is None else ragged.max(rows._with(size), empty=0)
        )
        before = jnp.ldexp(jnp.ones_like(size), -jnp.frexp(size)[1])  # It rounds nothing.

        def step(h: Array, j: Array) -> tuple[Array, Array]:
            products = total(rows, h[:, j, None] * h)
            shares = jnp.where(index > j, products, 0) * reciprocal(products[..., j, None])
            return h - h[:, j, None] * spread(rows, shares), shares

        scaled = fixed * spread(rows, before)
        apart, steps = jax.lax.scan(step, scaled, jnp.tile(index, 2))
        lengths, left = (jnp.sqrt(total(rows, a**2)) for a in (scaled, apart))
        basis = Basis(before, steps, 1 / jnp.where(left > 0, left, 1))
        gain = jnp.linalg.norm(basis.matrix * (lengths / before)[..., None], axis=-2)
        good = jnp.all((left > 0) & (jnp.finfo(h.dtype).eps * gain < _MOST_ROUNDING), axis=-1)
        return Design(
            basis, basis.of(h, rows), ~good if rows is None else ~good & rows.segment_mask
        )

    @property
    def logdet(self) -> Float[Array, "*segments"]:
        """What the features' Gram matrix has beyond that of the columns, in any inner product."""
        return -2 * jnp.sum(jnp.log(self.basis.before) + jnp.log(self.basis.after), axis=-1)

    def fitted(self, rows: Ragged | None, y: Float[Array, "n k"]) -> tuple[Array, Array]:
        """The coefficients of ordinary least squares, as constants, and what they leave of `y`."""
        found = constant(inner(rows, self.columns, y))
        return found, y - combined(rows, self.columns, found)


def information(rows: Ragged | None, gram: Array) -> tuple[Array, Array, Bool[Array, "*segments"]]:
    """A root of the inverse of `gram`, its log-determinant, and whether it is not definite."""
    if rows is not None:  # A spare segment has no coefficients.
        gram = jnp.where(rows.segment_mask[:, None, None], gram, jnp.eye(gram.shape[-1]))
    t, pivots = eliminated(gram)
    good = pivots > 8 * jnp.finfo(gram.dtype).eps * jnp.abs(jnp.diagonal(gram, 0, -2, -1))
    pivots = jnp.where(good, pivots, 1)
    return t / jnp.sqrt(pivots)[..., None, :], jnp.log(pivots).sum(axis=-1), ~good.all(axis=-1)


class Trend(NamedTuple):
    """What a posterior keeps, whatever its targets. `A` is their covariance."""

    design: Design
    solved: Float[Array, "n p"]  # A⁻¹ columns.
    root: Float[Array, "*segments p p"]  # Of the coefficients' covariance, in the design's basis.

    def estimate(self, rows: Ragged | None, y: Float[Array, "n k"]) -> Float[Array, "... p k"]:
        first, left = self.design.fitted(rows, y)
        return first + self.root @ (self.root.mT @ inner(rows, self.solved, left))

    def at(self, model: Model, new: Points) -> Float[Array, "m p"]:
        return self.design.basis.of(model.features_at(new), new.rows)

    def uncertainty(self, model: Model, new: Points, explained: Callable[..., Any]) -> Array:
        """A root of what the coefficients add to the covariance at `new`.

        It comes from the part of the features that `explained(b, A⁻¹ b)` fails to predict.
        """
        unmet = self.at(model, new) - explained(self.design.columns, self.solved)
        return combined(new.rows, unmet, self.root)

"""A wide root that simulates the state. It divides by no pivot, so the matrix may be singular."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from structops.kernels._markov.lanes import Lanes, Small, dot, flip, identity, linearly, recur
from structops.kernels._markov.model import Model
from structops.kernels._markov.process import finite, model_of
from structops.linalg._protocol.segments import any_in
from structops.linalg._structures.series.series import Timeline
from structops.operators._base import Operator
from structops.operators._structure import Structure

# Rounding can leave a step's covariance indefinite. It gains this many roundings of `A - I`.
_ROUNDINGS = 8


class StateRoot(Structure):
    """Each point has a column for each entry of the state, and one for its noise."""

    model: Model
    lanes: Lanes
    deviation: Float[Array, " n"]
    real: Bool[Array, " n"]  # False in a spare slot, which has nothing but its noise.

    @property
    def matrix_shape(self) -> tuple[int, int]:
        n = self.lanes.order.shape[-1]
        return n, n * (self.model.size + 1)

    _rmatmul = Operator._rmatmul

    def _matmul(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        model, lanes, n = self.model, self.lanes, len(self.deviation)

        def move(point: tuple) -> tuple[Small, None, Small]:
            return model.at(point[0]).change, None, point[1]

        def read(point: tuple, state: Small) -> Small:
            at = model.at(point[0])
            return at.observe(state + dot(at.change, state) + point[1])

        # Here the steps are further lanes, since no point depends on another.
        flat = lambda a: jnp.moveaxis(a, 0, -2).reshape(*a.shape[1:-1], lanes.fresh.size)
        lower = _step_root(model.at(jax.tree.map(flat, model.points)), lanes.fresh.ravel())

        def product(x: Array) -> Array:
            *shocks, own = x.reshape(model.size + 1, n, x.shape[1])
            spread = jnp.concatenate([lanes.spread(shock) for shock in shocks], axis=1)
            flat = jnp.moveaxis(spread, 0, 2).reshape(*spread.shape[1:3], lower.shape[2])
            added = jnp.moveaxis(dot(lower, flat).reshape(*flat.shape[:2], *lanes.shape), 2, 0)
            states = recur(move, read, (model.points, added), lanes)
            return (
                jnp.where(self.real[:, None], lanes.collect(states), 0)
                + self.deviation[:, None] * own
            )

        return linearly(product, x.astype(self.dtype)).astype(x.dtype)


def _root(variance: Array) -> Array:
    """The square root, whose slope at 0 counts as 0."""
    return jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)


def _step_root(model: Model, fresh: Array) -> Small:
    """A root of `W - A W Aᵀ`, by elimination from the roughest entry of each state."""
    change, d, blocks = model.change, model.size, model.form.blocks
    size = jnp.abs(change).sum(axis=1, keepdims=True) + flip(jnp.abs(change).sum(0, keepdims=True))
    rest = _ROUNDINGS * jnp.finfo(model.dtype).eps * size * identity(d, model.dtype)
    rest -= change + flip(change) + dot(change, flip(change))
    # A term that never decays is drawn once, at the first point.
    decays = [any(kind.decays for kind in term) for term in model.kinds]
    decays = np.repeat(decays, [block.stop - block.start for block in blocks])[:, None, None]
    roots = [_root_of_tasks(w) if w.ndim else _root(w) for w in model.weights]
    return dot(model.spread(roots), _triangle(jnp.where(decays | fresh[None, None], rest, 0)))


def _root_of_tasks(matrix: Float[Array, "p p"]) -> Float[Array, "p p"]:
    added = _ROUNDINGS * jnp.finfo(matrix.dtype).eps * jnp.diag(matrix.diagonal())
    return _triangle((matrix + added)[..., None])[..., 0]


def _triangle(rest: Small) -> Small:
    """An upper-triangular root, which passes over any pivot that is not positive."""
    columns, d = [], len(rest)
    for j in reversed(range(d)):
        pivot = rest[j : j + 1, j : j + 1]
        usable = (pivot > 0) & (np.arange(d) <= j)[:, None, None]
        columns.append(
            jnp.where(usable, rest[:, j : j + 1] / _root(jnp.where(usable, pivot, 1)), 0)
        )
        rest -= columns[-1] * flip(columns[-1])
    return jnp.hstack(columns[::-1])


def state_root(line: Timeline) -> tuple[StateRoot, Int[Array, "*segments"]]:
    """The root of a matrix none of whose terms is negative, with its status."""
    model, noise = model_of(line.parts, line.lanes), line.given_noise
    negative = any_in(line.rows, noise < 0) | model.is_improper
    deviation = jnp.broadcast_to(_root(finite(noise)), line.size)
    real = jnp.ones(line.size, bool) if line.rows is None else line.rows.slot_mask
    return StateRoot(model, line.lanes, deviation, real), line.verdict(negative)

"""The factorisation, the substitutions and the selected inverse, each as one sweep over the fronts.

For a front `[[A, Bᵀ], [B, C]]` with `A = L Lᵀ`, the factor holds the panel `[W; G]`, where `W` is
`L⁻¹` and `G` is `-B A⁻¹`. So all that follows the factorisation is products. The inverse on the
pattern is that of Takahashi, Fagan and Chen (1973). These loops have only forward derivatives.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from structops._core.indices import added_at, picked, unfolded
from structops.linalg._numerics.sparse.fronts import Schedule, Shape

Panels = Float[Array, " stored"]


class _Step:
    """Some fronts of one shape."""

    def __init__(self, shape: Shape, i: Array) -> None:
        at = lambda table: lax.dynamic_index_in_dim(
            table, i, 0, False, allow_negative_indices=False
        )
        self.panel, self.slot, self.block = at(shape.starts)
        self.real, (self.border, *self.above) = at(shape.real), at(shape.border)
        (self.width, self.b), self.p = self.border.shape, shape.pivots

    def panels(self, factor: Panels) -> Float[Array, "width p+b p"]:
        return _read(factor, self.panel, self.width, self.p + self.b, self.p)

    def pivots(self, x: Float[Array, "slots k"]) -> Float[Array, "width p k"]:
        return _read(x, self.slot, self.width, self.p)

    def in_parent(self, mirrored: bool) -> Int[Array, "width b b"]:
        """Where the parent has the lower triangle. The upper one is `mirrored`, or else nowhere."""
        row, start, stride = (table[:, None] for table in self.above)
        i, j = (lax.broadcasted_iota(jnp.int32, (1, self.b, self.b), axis) for axis in (1, 2))
        upper = start.mT + row * stride.mT if mirrored else -1
        return jnp.where(i >= j, start + row.mT * stride, upper)


def _read(array: Array, start: Array, *shape: int) -> Array:
    found = lax.dynamic_slice_in_dim(array, start, math.prod(shape), allow_negative_indices=False)
    return found.reshape(*shape, *array.shape[1:])


def _write(array: Array, start: Array, part: Array) -> Array:
    part = part.reshape(-1, *array.shape[1:])
    return lax.dynamic_update_slice_in_dim(array, part, start, 0, allow_negative_indices=False)


def _sweep(
    plan: Schedule,
    step: Callable[[_Step, Array], Array],
    state: Array,
    upwards: bool,
    runs: Any = 1,
) -> Array:
    """`state` after each `step`, from the leaves to the roots or back, if it `runs` at all."""
    shapes = [Shape(s.pivots, *map(unfolded, s[1:])) for s in plan.shapes]
    count = len(shapes[0].rounds) - 1

    def one_round(i: Array, state: Any) -> Any:
        for shape in shapes:
            bounds = _read(shape.rounds, i if upwards else count - 1 - i, 2)
            body = lambda j, state, shape=shape: step(_Step(shape, j), state)
            state = lax.fori_loop(bounds[0], bounds[1], body, state)
        return state

    return lax.fori_loop(np.int32(0), np.int32(count) * runs, one_round, state)


def _times(a: Float[Array, "w i j"], b: Float[Array, "w j k"]) -> Float[Array, "w i k"]:
    """XLA makes a call for each product in a batch, which the thinnest don't repay."""
    if b.shape[2] == 1 or a.shape[1] * a.shape[2] * b.shape[2] <= 512 or a.shape[2] == 1:
        return jnp.sum(a[..., None] * b[:, None], axis=2)
    return a @ b


def _inverse_root(a: Float[Array, "w p p"], one: Array) -> Float[Array, "w p p"]:
    """`L⁻¹` from the lower triangle of `L Lᵀ`, by row operations that it takes the place of.

    LAPACK would need a call for each matrix, and its threads would fight XLA's.
    """
    grid = lambda shape, axis: lax.broadcasted_iota(jnp.int32, shape, axis)

    def eliminate(state: tuple[Array, Array]) -> tuple[Array, Array]:
        (k, a), i, j = state, grid(state[1].shape, 1), grid(state[1].shape, 2)
        row = lax.dynamic_slice_in_dim(a, k, 1, 1, allow_negative_indices=False)
        pivot = lax.dynamic_slice_in_dim(row, k, 1, 2, allow_negative_indices=False)
        row = jnp.where(j[:, :1] == k, 1, row) * lax.rsqrt(pivot) / one
        below = jnp.where(j == k, 0, a) - row.mT * row
        return k + 1, jnp.where(i > k, below, jnp.where(i < k, a, jnp.where(j > k, 0, row)))

    a = jnp.where(grid(a.shape, 1) >= grid(a.shape, 2), a, a.mT)
    return lax.while_loop(lambda state: state[0] < a.shape[1], eliminate, (np.int32(0), a))[1]


def factorise(plan: Schedule, values: Float[Array, " entries"]) -> Panels:
    """The factor of the matrix with this diagonal and these edges; NaN if it is not definite."""

    def step(s: _Step, factor: Array) -> Array:
        panels, p = s.panels(factor), s.p
        is_padding = jnp.eye(p, dtype=bool) & (jnp.arange(p) >= s.real[:, None, None])
        w = _inverse_root(jnp.where(is_padding, 1, panels[:, :p]), one)
        if not s.b:
            return _write(factor, s.panel, w)
        lower = _times(panels[:, p:], w.mT)
        update = (_read(factor, s.block, s.width * s.b**2) - _times(lower, lower.mT).ravel()) / one
        # XLA copies the whole factor unless each write depends on all that is read from it.
        factor = _write(factor, s.block, update - update)
        factor = _write(factor, s.panel, jnp.concatenate([w, -_times(lower, w)], axis=1))
        places = s.in_parent(False).ravel()
        return factor.at[places].add(update, mode="drop", wrap_negative_indices=False)

    one = unfolded(jnp.ones((), values.dtype))  # XLA computes a quotient once, for all its readers.
    return _sweep(
        plan, step, added_at(jnp.zeros(plan.stored, one.dtype), plan.places, values), True
    )


def inverse_pivots(plan: Schedule, factor: Panels) -> Float[Array, " n"]:
    """The diagonal of `L⁻¹`."""
    return picked(factor, plan.places[: len(plan.slots)])


def to_slots(plan: Schedule, b: Float[Array, "n k"]) -> Float[Array, "slots k"]:
    return added_at(jnp.zeros((plan.slot_count, b.shape[1]), b.dtype), plan.slots, b)


def forward(plan: Schedule, factor: Panels, b: Float[Array, "slots k"]) -> Float[Array, "slots k"]:
    """`L⁻¹ b`."""

    def step(s: _Step, x: Array) -> Array:
        found = _times(s.panels(factor), s.pivots(x))
        x = _write(x, s.slot, found[:, : s.p])
        return added_at(x, s.border, found[:, s.p :]) if s.b else x

    return _sweep(plan, step, b, True)


def backward(plan: Schedule, factor: Panels, b: Float[Array, "slots k"]) -> Float[Array, "slots k"]:
    """`L⁻ᵀ b`."""

    def step(s: _Step, x: Array) -> Array:
        known = jnp.concatenate([s.pivots(x), picked(x, s.border)], axis=1)
        return _write(x, s.slot, _times(known.mT, s.panels(factor)).mT)

    return _sweep(plan, step, b, False)


def solve(plan: Schedule, factor: Panels, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
    if not b.size:
        return b
    return picked(backward(plan, factor, forward(plan, factor, to_slots(plan, b))), plan.slots)


def selected(
    plan: Schedule, factor: Panels, good: Any, *vectors: Array
) -> Float[Array, " entries"]:
    """`L⁻ᵀ N L⁻¹` on the diagonal and the edges. `N` is the identity, so that this is the inverse.

    With the `vectors` `z`, `u` and `L⁻ᵀ z`, it is symmetric with the lower triangle of `z uᵀ`. It
    takes the place of the factor, so it waits to hear that the factor is `good`, or XLA would copy.
    """

    def step(s: _Step, out: Array) -> Array:
        panels, known = s.panels(out), picked(out, s.in_parent(True))
        w, g = panels[:, : s.p], panels[:, s.p :]
        inner, side, extra = w, _times(known, g), 0
        if vectors:
            z, u, x = vectors
            n = jnp.tril(_times(s.pivots(z), s.pivots(u).mT))
            more = _times(picked(x, s.border), _times(s.pivots(u).mT, w))
            inner, side, extra = _times(n + jnp.tril(n, -1).mT, w), side + more, _times(more.mT, g)
        corner = _times(panels.mT, jnp.concatenate([inner, side], axis=1)) + extra
        return _write(_write(out, s.panel, jnp.concatenate([corner, side], axis=1)), s.block, known)

    return jnp.where(good, picked(_sweep(plan, step, factor, False, good), plan.places), 0)

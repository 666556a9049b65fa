"""Points in order of time, cut into stretches that advance side by side.

A recurrence over n points would be n tiny steps. Here each lane holds one stretch, and a step is
arithmetic on whole vectors of lanes. A first pass finds what each stretch does to any state that
enters it, a short scan joins those, and a second pass starts each lane from its true state.

A small matrix has its lanes last, as `(rows, columns, lanes)`, and a step axis before all others.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structops._core.folds import any_true, kept, running_sum

_MOST_LANES = 504  # More would leave the cache. A power of two would crowd a few of its sets.

Small = Float[Array, "rows columns lanes"]


class Lanes(eqx.Module):
    """`order` lists the points by segment and time, and `rank` is its inverse."""

    order: Int[Array, " n"]
    rank: Int[Array, " n"]
    segments: Int[Array, " n"] | None

    @staticmethod
    def of(
        times: Float[Array, " n"], segments: Int[Array, " n"] | None = None, seam: int = 0
    ) -> "Lanes":
        """Points that are in order already are not sorted. Equal times keep their order.

        If two sets meet at the index `seam`, and each is in order, they are merged.
        """
        times, index = jax.lax.stop_gradient(times), jnp.arange(len(times), dtype=jnp.int32)
        rising, keys = times[1:] >= times[:-1], [times]
        if segments is not None:
            rising = jnp.where(segments[1:] == segments[:-1], rising, segments[1:] > segments[:-1])
            keys = [segments, times]

        def sort() -> tuple[Array, Array]:
            order = jax.lax.sort([*keys, index], num_keys=len(keys))[-1]
            return order, jnp.zeros_like(order).at[order].set(index, unique_indices=True)

        def merge() -> tuple[Array, Array]:
            at = jnp.searchsorted(times[:seam], times[seam:], side="right").astype(jnp.int32)
            passed = jnp.zeros(seam, jnp.int32).at[at].add(1, mode="drop")
            rank = jnp.concatenate([index[:seam] + running_sum(passed), index[:-seam] + at])
            return jnp.zeros_like(rank).at[rank].set(index, unique_indices=True), rank

        if segments is None and 0 < seam < len(times):
            order, rank = jax.lax.cond(any_true(~rising & (index[1:] != seam)), sort, merge)
        else:
            order, rank = jax.lax.cond(any_true(~rising), sort, lambda: (index, index))
        return Lanes(order, rank, segments)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of steps and of lanes."""
        n = self.order.shape[-1]
        lanes = min(8 * math.ceil(math.sqrt(n) / 16), _MOST_LANES)
        return -(-n // lanes), lanes

    @property
    def _places(self) -> Int[Array, "steps lanes"]:
        step, lane = (jax.lax.broadcasted_iota(jnp.int32, self.shape, axis) for axis in (0, 1))
        return lane * self.shape[0] + step

    @property
    def real(self) -> Bool[Array, "steps lanes"]:
        """False for the padding, which repeats the last point."""
        return self._places < len(self.order)

    def _take(self, values: Array, back: int = 0) -> Array:
        index = jnp.take(self.order, self._places - back, mode="clip")
        return jnp.take(values, index, axis=0, mode="clip")

    def spread(self, values: Array, fill: Any = 0) -> Array:
        """A scalar or `(n,)` as `(steps, lanes)`; `(n, k)` as `(steps, 1, k, lanes)`."""
        if values.ndim < 2:
            return jnp.where(self.real, self._take(values) if values.ndim else values, fill)
        return jnp.where(self.real[:, None], self._take(values).swapaxes(1, 2), fill)[:, None]

    def collect(self, values: Array) -> Array:
        """The inverse of `spread`."""
        values = values if values.ndim == 2 else values[:, 0]
        listed = jnp.moveaxis(values, -1, 0).reshape(math.prod(self.shape), *values.shape[1:-1])
        return jnp.take(listed, self.rank, axis=0, mode="clip")

    @property
    def fresh(self) -> Bool[Array, "steps lanes"]:
        """Whether each point is the first of its series."""
        first = self._places == 0
        if self.segments is None:
            return first
        return first | (self._take(self.segments) != self._take(self.segments, 1))

    @property
    def edges(self) -> Bool[Array, "steps lanes"] | None:
        """`fresh`, if there are several series."""
        return None if self.segments is None else self.fresh

    def gaps(self, times: Float[Array, " n"]) -> Float[Array, "steps lanes"]:
        """The time since the point before, or 0 if there is none."""
        return jnp.where(self.fresh, 0, self._take(times) - self._take(times, 1))


def times_of(points: Array, dtype: Any) -> Float[Array, " n"]:
    """The times, which XLA must not see as constants: it would take seconds to fold them."""
    return jax.lax.optimization_barrier(points).reshape(len(points)).astype(dtype)


def flip(a: Small) -> Small:
    return a.swapaxes(0, 1)


@functools.partial(jax.jit, inline=True)  # So that it is traced once for each shape.
def dot(a: Small, b: Small) -> Small:
    """The product in each lane, written out so that it is one loop over lanes."""
    terms = (a[:, j : j + 1] * b[j : j + 1] for j in range(len(b)))
    return functools.reduce(jnp.add, terms)


class Blocks(NamedTuple):
    """A matrix with blocks of one size on its diagonal, which are stored one below another."""

    values: Float[Array, "d size lanes"]

    @property
    def _each(self) -> Float[Array, "count size size lanes"]:
        d, size, lanes = self.values.shape
        return self.values.reshape(d // size, size, size, lanes)

    def left_of(self, x: Small, flipped: bool = False) -> Small:
        """This matrix, or its transpose, times `x`."""
        if len(self._each) == 1:
            return dot(flip(self.values) if flipped else self.values, x)
        a = self._each.swapaxes(1, 2) if flipped else self._each
        b = x.reshape(*a.shape[:2], *x.shape[1:])
        terms = (a[:, :, j, None] * b[:, None, j] for j in range(a.shape[1]))
        return functools.reduce(jnp.add, terms).reshape(x.shape)

    def right_of(self, x: Small, flipped: bool = False) -> Small:
        """`x` times this matrix, or its transpose."""
        if len(self._each) == 1:
            return dot(x, flip(self.values) if flipped else self.values)
        a = self._each.swapaxes(1, 2) if flipped else self._each
        b = x.reshape(len(x), *a.shape[:2], x.shape[2])
        terms = (b[:, :, j, None] * a[None, :, j] for j in range(a.shape[1]))
        return functools.reduce(jnp.add, terms).reshape(x.shape)


class Packed(eqx.Module):
    """Some small matrices in one array. XLA compiles a kernel for each array that a loop stores."""

    values: Float[Array, "*steps rows lanes"]
    tree: Any = eqx.field(static=True)
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    @staticmethod
    def of(matrices: Any) -> "Packed":
        leaves, tree = jax.tree.flatten(matrices)
        rows = [a.reshape(len(a) * a.shape[1], a.shape[2]) for a in leaves]
        return Packed(jnp.concatenate(rows), tree, tuple(a.shape[:2] for a in leaves))

    def open(self) -> Any:
        *steps, _, lanes = self.values.shape
        parts = jax.lax.split(self.values, list(map(math.prod, self.shapes)), len(steps))
        pairs = zip(parts, self.shapes, strict=True)
        return self.tree.unflatten([a.reshape(*steps, *shape, lanes) for a, shape in pairs])


def identity(size: int, dtype: Any) -> Small:
    return jnp.eye(size, dtype=dtype)[..., None]


def by_lane(tree: Any) -> Any:
    """Small matrices with the lanes as steps, for a scan that joins them."""
    return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0)[..., None], tree)


def abreast(tree: Any) -> Any:
    """The inverse of `by_lane`."""
    return jax.tree.map(lambda a: jnp.moveaxis(a[..., 0], 0, -1), tree)


def unless(fresh: Bool[Array, " lanes"] | None, tree: Any) -> Any:
    """Zeros at the start of a series, so that not even a NaN passes from one to the next."""
    return tree if fresh is None else jax.tree.map(lambda a: jnp.where(fresh, 0, a), tree)


def recur(
    move: Callable[[Any], tuple[Small, Small | None, Small]],
    read: Callable[[Any, Small], Any],
    inputs: Any,
    lanes: Lanes,
    reverse: bool = False,
) -> Any:
    """`read(input, Z)` at each point, of the `Z` that reaches it. In each series the first is 0.

    A point turns `Z` into `(I + L) Z (I + R)ᵀ + E`, where `move(input)` gives `L`, `R` and `E`.
    `R` may be `None`, for zero.
    """
    edges = lanes.edges

    def advance(z: Small, point: Any) -> tuple[Small, Any]:
        (left, right, added), fresh = move(point[0]), point[1]
        entering = z if reverse else unless(fresh, z)
        z = kept(entering + dot(left, entering))
        z = (z if right is None else z + dot(z, flip(right))) + added
        return unless(fresh, z) if reverse else z, read(point[0], entering)

    def compose(so_far: Any, point: Any) -> tuple[Any, None]:
        moves = move(point[0])[:2]
        left, right = jax.tree.map(lambda a, b: b + dot(a, b), moves, so_far[:2])
        right, cut = left if moves[1] is moves[0] else right, so_far[3]
        return (
            left,
            right,
            advance(so_far[2], point)[0],
            cut if cut is None else cut | point[1],
        ), None

    def join(z: Small, lane: Any) -> tuple[Small, Small]:
        left, right, added, cut = lane
        return unless(cut, dot(left, z if right is None else dot(z, flip(right)))) + added, z

    def over_points(step: Any, start: Any) -> Any:
        step = jax.checkpoint(step, prevent_cse=False)
        return jax.lax.scan(step, start, (inputs, edges), reverse=reverse)

    *sides, added = jax.eval_shape(lambda: move(jax.tree.map(lambda a: a[0], inputs)))
    ones = jax.tree.map(lambda a: jnp.broadcast_to(identity(len(a), a.dtype), a.shape), sides)
    zero, cuts = jnp.zeros(added.shape, added.dtype), None if edges is None else edges[0]
    whole, _ = over_points(compose, (*ones, zero, cuts))
    _, starts = jax.lax.scan(join, zero[..., :1], by_lane(whole), reverse=reverse)
    return over_points(advance, abreast(starts))[1]


def linearly(fn: Callable[[Array], Array], v: Array) -> Array:
    """`fn(v)` for a linear `fn` that has loops, in a form that `jax.linear_transpose` accepts."""
    return jax.linearize(fn, jnp.zeros_like(v))[1](v)

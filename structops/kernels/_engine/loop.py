"""The loop that applies a function to every tile of a matrix, and adds up what it returns."""

import contextvars
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim
from jaxtyping import Array

from structops._core.folds import any_true
from structops._core.tiles import Tiling, Types, pick
from structops._core.tracing.jaxprs import equations_within
from structops.kernels._engine.matvec import with_quick_matvecs

# Entries in a tile. On a CPU it stays in cache; an accelerator needs more work for each launch.
CPU_AREA = 2**19
ACCELERATOR_AREA = 2**24
_ALIGNMENT = 16
_SYMBOLIC_CHUNK = 128  # The rows of one step, where their number is symbolic.

# The platform that a tile is being lowered for, which sizes the loops inside it too.
lowers_for_cpu = contextvars.ContextVar("lowers_for_cpu", default=True)


class Axes(NamedTuple):
    """Which axes of an array, counted from its end, run over the matrix's rows and columns."""

    row: int | None = None
    column: int | None = None


@dataclasses.dataclass(frozen=True)
class MatrixTiling(Tiling):
    """A sum over the tiles of a matrix of this `shape`. The place of an array is its `Axes`.

    The last tile along an axis overlaps the one before it, so there is no padding. In the overlap,
    the outputs and the inputs marked in `weights` count as zero.

    `cover` is "grid" for all tiles, "rows" for tiles of whole rows, and "triangle" for those on
    and above the diagonal, where the ones on it count half.

    With a `stride`, the rows are every `stride`-th row of a taller matrix, and each tile holds
    every `stride`-th row of one of that matrix's tiles.
    """

    shape: tuple[int, int]
    weights: tuple[bool, ...]
    cover: Literal["grid", "rows", "triangle"] = "grid"
    stride: int = 1

    def run(self, on_cpu: bool, *args: Array) -> list[Array]:
        token = lowers_for_cpu.set(on_cpu)
        try:
            return _run(self, CPU_AREA if on_cpu else ACCELERATOR_AREA, *args)
        finally:
            lowers_for_cpu.reset(token)

    def share_types(self, parts: Sequence[Array]) -> Types:
        tile = list(self.shape)
        for part, axes in zip(parts, self.inputs, strict=True):
            tile = [n if a is None else part.shape[a] for n, a in zip(tile, axes, strict=True)]
        return tuple(_part_type(*x, tile) for x in zip(self.results, self.outputs, strict=True))

    def derived(self, kept: Sequence[int], linear: tuple[Axes, ...], **changes: Any) -> Self:
        weights = pick(self.weights, kept) + (True,) * len(linear)
        return super().derived(kept, linear, weights=weights, **changes)


class NearTiling(MatrixTiling):
    """Only the tiles that may hold a row and a column within reach of each other.

    The first inputs are the `(d, n)` places of the rows, those of the columns, and the inverse of
    the reach along each axis. If any input is not finite, no tile is left out, so that NaN spreads.
    """

    layout_inputs: ClassVar[int] = 3

    def columns_of(self, tile: tuple[int, int], args: Sequence[Array]) -> Callable[[Array], Array]:
        """A function that says which tiles to visit, in one row of tiles."""

        def box(places: Array, size: int) -> tuple[Array, Array]:
            n = places.shape[1]
            starts = np.minimum(np.arange(0, n, size, dtype=np.int32), n - size)
            parts = jax.vmap(lambda at: lax.dynamic_slice_in_dim(places, at, size, 1))(starts)
            ends = tuple(np.array([np.inf, -np.inf], parts.dtype))
            both = lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1]))
            return lax.reduce((parts, parts), ends, both, [2])

        (low, high), (first, last) = map(box, args[:2], tile)
        broken = any_true(jnp.concatenate([~jnp.isfinite(arg).ravel() for arg in args]))

        def near(row: Array) -> Array:
            gaps = jnp.maximum(jnp.maximum(first - high[row][None], low[row][None] - last), 0)
            return broken | (jnp.sum((gaps * args[2][None]) ** 2, axis=1) <= 1)

        return near


def _run(tiling: MatrixTiling, area: int, *args: Array) -> list[Array]:
    """Carry out `tiling`, in tiles of about `area` entries."""
    for side, size in enumerate(tiling.shape):
        if is_symbolic_dim(size):
            return _by_chunks(tiling, area, side, args)
    # Tiles save nothing where a result is itself as large as the matrix.
    outputs = zip(tiling.results, tiling.outputs, strict=True)
    area = max([area, *(_size(result) for result, axes in outputs if None not in axes)])
    function = jax.jit(lambda *parts: tiling.function(*parts), inline=True)
    tile = _tile_shape(tiling, area)
    if 0 not in tile:
        # A batch, or a user's function, may hold many numbers for each entry.
        parts = [_part_type(arg, axes, tile) for arg, axes in zip(args, tiling.inputs, strict=True)]
        eqns = equations_within(function.trace(*parts).jaxpr)
        largest = max((_size(v.aval) for eqn in eqns for v in eqn.outvars), default=0)
        if largest > 4 * max([area, *map(_size, parts)]):
            tile = _tile_shape(tiling, 2 * area * math.prod(tile) // largest)
    if tile != tiling.shape:
        parts = [_part_type(arg, axes, tile) for arg, axes in zip(args, tiling.inputs, strict=True)]
        quick = with_quick_matvecs(function, *parts) if lowers_for_cpu.get() else function
        return _loop(tiling, quick, tile, args)
    return [out / 2 if tiling.cover == "triangle" else out for out in function(*args)]


def _size(array: Any) -> int:
    """How many numbers `array` holds, where a symbolic axis counts as one."""
    return math.prod(1 if is_symbolic_dim(n) else n for n in getattr(array, "shape", (0,)))


def _by_chunks(tiling: MatrixTiling, area: int, side: int, args: Sequence[Array]) -> list[Array]:
    """`_run`, on a fixed number of the rows or columns at a time, where their count is symbolic."""
    if side == 1 and tiling.cover == "rows":
        raise NotImplementedError(
            "A kernel's logsumexp, max or top_k needs a concrete number of entries to reduce, but "
            f"got the symbolic size {tiling.shape[1]}. Export it for a fixed size."
        )
    size, shape = tiling.shape[side], [*tiling.shape]
    shape[side] = _SYMBOLIC_CHUNK
    results = tuple(_part_type(*x, shape) for x in zip(tiling.results, tiling.outputs, strict=True))
    chunk = dataclasses.replace(tiling, shape=(shape[0], shape[1]), results=results)

    def step(number: Array, totals: list[Array]) -> list[Array]:
        index = number * _SYMBOLIC_CHUNK + jnp.arange(_SYMBOLIC_CHUNK, dtype=number.dtype)

        def part_of(arg: Array, axes: Axes, weight: bool) -> Array:
            edge: Any = {"mode": "fill", "fill_value": 0} if weight else {"mode": "clip"}
            return arg if axes[side] is None else jnp.take(arg, index, axes[side], **edge)

        def add(total: Array, share: Array, axes: Axes) -> Array:
            if (axis := axes[side]) is None:
                return total + share
            return total.at[(slice(None),) * (total.ndim + axis) + (index,)].add(share, mode="drop")

        shares = _run(chunk, area, *map(part_of, args, tiling.inputs, tiling.weights))
        return list(map(add, totals, shares, tiling.outputs))

    zeros = [jnp.zeros(result.shape, result.dtype) for result in tiling.results]
    return lax.fori_loop(0, jnp.asarray((size - 1) // _SYMBOLIC_CHUNK + 1), step, zeros)


def _tile_shape(tiling: MatrixTiling, area: int) -> tuple[int, int]:
    (n, m), stride = tiling.shape, tiling.stride
    # With a stride, tiles grow so that a device's rows of one are still worth a step.
    area *= max(stride // 4, 1)
    if n * stride * m <= area:
        return n, m
    if tiling.cover == "rows":
        return min(n, max(area // m // stride, 1)), m
    side = math.isqrt(area)
    rows = math.ceil(_even_part(n * stride, max(side, area // m)) / stride)
    if tiling.cover == "triangle":
        return rows, rows * stride
    return rows, _even_part(m, max(side, area // n // stride))


def _even_part(size: int, about: int) -> int:
    """The aligned length that covers `size` in equal parts, none much over `about`."""
    parts = math.ceil(size / max(about, _ALIGNMENT))
    return min(size, _ALIGNMENT * math.ceil(size / parts / _ALIGNMENT))


def _part_type(arg: Any, axes: Axes, tile: Sequence[int]) -> jax.ShapeDtypeStruct:
    """The type of the part of `arg` that belongs to one tile."""
    shape = list(arg.shape)
    for axis, size in zip(axes, tile, strict=True):
        if axis is not None:
            shape[axis] = size
    return jax.ShapeDtypeStruct(shape, arg.dtype)


def _loop(
    tiling: MatrixTiling, function: Callable[..., Any], tile: tuple[int, int], args: Sequence[Array]
) -> list[Array]:
    counts = [math.ceil(size / part) for size, part in zip(tiling.shape, tile, strict=True)]
    triangle = tiling.cover == "triangle"

    def cuts(axes: Axes) -> list[tuple[int, int]]:
        return [(side, a) for side, a in enumerate(axes) if a is not None and counts[side] > 1]

    def start(side: int, at: Any) -> Array:
        return jnp.minimum(at[side] * tile[side], tiling.shape[side] - tile[side])

    def part_of(array: Array, axes: Axes, at: Any) -> Array:
        for side, axis in cuts(axes):
            array = lax.dynamic_slice_in_dim(
                array, start(side, at), tile[side], array.ndim + axis, allow_negative_indices=False
            )
        return array

    def drop_overlap(part: Array, axes: Axes, at: Any) -> Array:
        for side, axis in cuts(axes):
            if tiling.shape[side] % tile[side]:
                index = lax.broadcasted_iota(jnp.int32, part.shape, part.ndim + axis)
                fresh = index >= at[side] * tile[side] - start(side, at)
                part = lax.select(fresh, part, jnp.zeros_like(part))
        return part

    def fetch(at: Any) -> list[Array | None]:
        return [
            (drop_overlap(part_of(arg, axes, at), axes, at) if weight else part_of(arg, axes, at))
            if cuts(axes)
            else None
            for arg, axes, weight in zip(args, tiling.inputs, tiling.weights, strict=True)
        ]

    def add(total: Array, share: Array, axes: Axes, at: Any) -> Array:
        if triangle:
            share = jnp.where(at[0] == at[1], share / 2, share)
        if not total.ndim:  # On an Explicit mesh, JAX refuses to update a slice of a scalar.
            return total + share
        corner: list[Any] = [jnp.int32(0)] * total.ndim
        for side, axis in cuts(axes):
            corner[axis] = start(side, at)
        share = part_of(total, axes, at) + drop_overlap(share, axes, at)
        return lax.dynamic_update_slice(total, share, corner, allow_negative_indices=False)

    near = tiling.columns_of(tile, args) if isinstance(tiling, NearTiling) else None

    def after(row: Array, column: Array) -> tuple[Array, Array]:
        if near is None:
            ended, column, first = column + 1 == counts[1], column + 1, jnp.int32(0)
        else:
            later = near(row) & (jnp.arange(counts[1], dtype=jnp.int32) > column)
            column, first = (lax.argmax(live, 0, jnp.int32) for live in (later, near(row + 1)))
            ended = column == 0
        row += ended.astype(jnp.int32)
        return row, jnp.where(ended, row if triangle else first, column)

    # Each step slices the next one's inputs. A slice made in the same step would be fused into the
    # tile's arithmetic, which XLA's CPU compiler then fails to vectorise: ten times slower.
    def step(state: Any) -> Any:
        at, parts, totals = state
        shares = function(*(a if p is None else p for a, p in zip(args, parts, strict=True)))
        totals = [add(*each, at) for each in zip(totals, shares, tiling.outputs, strict=True)]
        at = after(*at)
        return at, fetch(at), totals

    first = jnp.int32(0), jnp.int32(0)
    state = first, fetch(first), [jnp.zeros(r.shape, r.dtype) for r in tiling.results]
    if near is not None:
        return lax.while_loop(lambda state: state[0][0] < counts[0], step, state)[2]
    steps = counts[0] * (counts[0] + 1) // 2 if triangle else counts[0] * counts[1]
    return lax.fori_loop(0, steps, lambda _, state: step(state), state)[2]

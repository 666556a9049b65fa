"""The loop for a function that must see all the rows of a segment at once, as a factorisation must.

On a CPU, one loop visits the segments in turn and branches on their size. Reading and writing is
outside the branches, so each further size compiles only the function itself. An accelerator needs
more work for each launch, so there a step takes many segments of one size side by side.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from structops._core.folds import rough_sum, running_sum
from structops.ragged._layout import rows
from structops.ragged._tile_loop import TILED_AXES, By, Place, SegmentTiling, Tile, window_types

# Sizes share a loop while the windows of the largest hold no more numbers than this, or than the
# matrix of the smallest.
_SHARED_WINDOWS = 2**13

# The entries of the matrices that one step takes on an accelerator.
_ACCELERATOR_AREA = 2**22


@dataclasses.dataclass(frozen=True)
class WholeTiling(SegmentTiling):
    """A segment takes the smallest size that holds its rows. Its columns may take several tiles."""

    def run(self, on_cpu: bool, *args: Array) -> list[Array]:
        totals = [jnp.zeros(x.shape, x.dtype) for x in self.results]
        if not len(args[0]):
            return totals
        segments, totals = _Segments(self, *args), list(map(self.with_room, totals, self.outputs))
        if on_cpu:
            for indices in _sharing(self, args[2:]):
                totals = _in_turn(segments, indices, totals)
        else:
            for index in range(len(self.sizes)):
                totals = _side_by_side(segments, index, totals)
        return self.without_room(totals)


class _Segments:
    """The segments in order of size, with the inputs that they read."""

    def __init__(self, loop: WholeTiling, heights: Array, widths: Array, *args: Array) -> None:
        self.loop, self.heights, self.widths = loop, heights, widths
        self.inputs = [
            (loop.with_room(x, by), by) for x, by in zip(args, loop.inputs[2:], strict=True)
        ]
        self.tops, self.lefts = (running_sum(n) - n for n in (heights, widths))
        choice = sum((heights > size).astype(jnp.int32) for size in loop.sizes)
        self.choice = jnp.where((heights > 0) & (widths > 0), choice, len(loop.sizes))
        self.order = jnp.argsort(self.choice).astype(jnp.int32)

    def count_below(self, index: int) -> Array:
        """How many segments take a size before the one numbered `index`."""
        return rough_sum((self.choice < index).astype(jnp.int32)) if index else jnp.int32(0)

    def place(self, i: Array, left: Array, size: int, stop: Array) -> Place:
        """The tile of segment `i` whose columns start at `left`, and exist up to `stop`."""
        tile = _tile(size, _at(self.heights, i), left, stop)
        return Place(tile, i, _at(self.tops, i), _at(self.lefts, i) + left)

    def windows(self, at: Place) -> list[Array]:
        return [x if by is By.NOTHING else at.read(x, by) for x, by in self.inputs]

    def shares(self, tile: Tile, windows: Sequence[Array]) -> list[Array]:
        sides = (tile.rows, tile.row_mask), (tile.columns, tile.column_mask)
        return list(self.loop.function(*sides, *windows))


def _at(x: Array, i: Array) -> Array:
    return lax.dynamic_index_in_dim(x, i, keepdims=False, allow_negative_indices=False)


def _tile(size: int, height: Array, left: Array, stop: Array) -> Tile:
    down = lax.iota(jnp.int32, size)
    return Tile(down, left + down, down < height, left + down < stop)


def _resized(x: Array, by: By, size: int) -> Array:
    """A window, cut down or padded to that of another size of tile."""
    changes = [size - n if axis < TILED_AXES[by] else 0 for axis, n in enumerate(x.shape)]
    if not any(changes):
        return x
    if min(changes) < 0:
        return lax.slice(x, [0] * x.ndim, np.add(x.shape, changes).tolist())
    return lax.pad(x, np.zeros((), x.dtype), [(0, change, 0) for change in changes])


def _sharing(loop: WholeTiling, args: Sequence[Array]) -> list[list[int]]:
    """The numbers of the sizes, in runs that share a loop."""
    pairs = zip((*args, *loop.results), (*loop.inputs[2:], *loop.outputs), strict=True)
    cut = [(x, by) for x, by in pairs if TILED_AXES[by]]
    runs: list[list[int]] = []
    for index, size in enumerate(loop.sizes):
        windows = window_types([x for x, _ in cut], [by for _, by in cut], size, size)
        numbers = sum(math.prod(window.shape) for window in windows)
        if not runs or numbers > max(_SHARED_WINDOWS, loop.sizes[runs[-1][0]] ** 2):
            runs.append([])
        runs[-1].append(index)
    return runs


def _in_turn(segments: _Segments, indices: list[int], totals: list[Array]) -> list[Array]:
    """`totals`, plus the shares of the segments that take the sizes numbered in `indices`."""
    loop = segments.loop
    sizes = [loop.sizes[index] for index in indices]

    def branch(size: int, edges: tuple[Array, ...], *windows: Array) -> list[Array]:
        own = [_resized(x, by, size) for x, by in zip(windows, loop.inputs[2:], strict=True)]
        shares = segments.shares(_tile(size, *edges), own)
        return [_resized(x, by, sizes[-1]) for x, by in zip(shares, loop.outputs, strict=True)]

    branches: list[Any] = [functools.partial(branch, size) for size in sizes]
    if len(sizes) == 1:
        # Without a branch, XLA would fuse the reads into arithmetic that it then doesn't vectorise.
        types = window_types(loop.results, loop.outputs, sizes[0], sizes[0])
        branches.append(lambda *_: [jnp.zeros(x.shape, x.dtype) for x in types])

    def step(state: tuple) -> tuple:
        turn, left, totals = state
        i = _at(segments.order, turn)
        which, width = _at(segments.choice, i) - indices[0], _at(segments.widths, i)
        stop = jnp.minimum(left + _at(jnp.asarray(sizes, jnp.int32), which), width)
        at = segments.place(i, left, sizes[-1], stop)
        edges = _at(segments.heights, i), left, stop
        shares = lax.switch(which, branches, edges, *segments.windows(at))
        olds = list(map(at.so_far, totals, loop.outputs))
        news = loop.merge.combine(olds, shares)
        totals = list(map(at.write, totals, olds, news, loop.outputs))
        return jnp.where(stop == width, turn + 1, turn), jnp.where(stop == width, 0, stop), totals

    start, end = segments.count_below(indices[0]), segments.count_below(indices[-1] + 1)
    return lax.while_loop(lambda state: state[0] < end, step, (start, jnp.int32(0), totals))[2]


def _side_by_side(segments: _Segments, index: int, totals: list[Array]) -> list[Array]:
    """`totals`, plus the shares of the segments that take the size numbered `index`."""
    loop, size = segments.loop, segments.loop.sizes[index]
    lanes = min(max(_ACCELERATOR_AREA // size**2, 1), len(segments.heights))
    start, end = segments.count_below(index), segments.count_below(index + 1)

    def one(i: Array, left: Array) -> tuple[Place, list[Array]]:
        at = segments.place(i, left, size, segments.widths[i])
        return at, segments.shares(at.tile, segments.windows(at))

    def step(state: tuple) -> tuple:
        turn, left, totals = state
        turns = turn + lax.iota(jnp.int32, lanes)
        i = segments.order[jnp.minimum(turns, end - 1)]
        # A lane with nothing to do computes a tile that exists, and its shares are dropped.
        busy = (turns < end) & (left < segments.widths[i])
        at, shares = jax.vmap(one)(i, jnp.where(busy, left, 0))
        totals = list(map(functools.partial(_add, at, busy), totals, shares, loop.outputs))
        done = left + size >= segments.widths[i].max()
        return jnp.where(done, turn + lanes, turn), jnp.where(done, 0, left + size), totals

    return lax.while_loop(lambda state: state[0] < end, step, (start, jnp.int32(0), totals))[2]


def _add(at: Place, busy: Array, total: Array, shares: Array, by: By) -> Array:
    """`total`, plus the shares of the tiles that are `busy`. Those and `at` have a leading axis."""
    masked = lambda mask, x: jnp.where(rows(mask, x), x, jnp.zeros_like(x))
    shares, tile = masked(busy, shares), at.tile
    if by is By.NOTHING:
        return total + shares.sum(0, dtype=total.dtype)
    if by is By.SEGMENT:
        return total.at[at.segment].add(shares)
    if by is By.COLUMN:
        return total.at[at.column_slot[:, None] + tile.rows].add(masked(tile.column_mask, shares))
    slots = at.row_slot[:, None] + tile.rows
    if by is By.ROW:
        return total.at[slots].add(masked(tile.row_mask, shares))
    square = tile.row_mask[:, :, None] & tile.row_mask[:, None]
    return total.at[slots, : slots.shape[1]].add(masked(square, shares))

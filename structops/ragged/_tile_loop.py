"""The loop that visits each tile of each segment's matrix, and adds up what a function returns."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from structops._core.folds import kept, running_sum
from structops._core.tiles import Tiling, Types
from structops.ragged._layout import rows

# What visiting a tile costs beyond its entries, counted in entries.
_OVERHEAD = 1000


class By(enum.Enum):
    """What an array's leading axes run over, and so which part of it a tile sees."""

    ROW = "the slots of the rows' layout"
    COLUMN = "the slots of the columns' layout"
    SQUARE = "the slots of the rows' layout and a tile's room, then positions in the segment"
    SEGMENT = "the segments"
    NOTHING = "nothing: every tile sees, or adds to, the whole array"


TILED_AXES = {By.ROW: 1, By.COLUMN: 1, By.SQUARE: 2, By.SEGMENT: 0, By.NOTHING: 0}
_SLOTS = (By.ROW, By.COLUMN)


class Tile(NamedTuple):
    """A tile's positions within its segment, and masks that say which of them exist.

    The first row and the first column always exist.
    """

    rows: Int[Array, "height"]
    columns: Int[Array, "width"]
    row_mask: Bool[Array, "height"]
    column_mask: Bool[Array, "width"]

    @property
    def mask(self) -> Bool[Array, "height width"]:
        return self.row_mask[:, None] & self.column_mask[None]


class Band(NamedTuple):
    """The entries that matter: those from `before` columns left of the diagonal to `after` right.

    `None` is no limit. With `from_end`, the diagonal ends in the last entry of the matrix, instead
    of starting in its first. Tiles that hold no entry of the band are never visited.
    """

    before: int | None = None
    after: int | None = None
    from_end: bool = False

    def offset(self, heights: Array, widths: Array) -> Array:
        """The diagonal's column in row 0."""
        return widths - heights if self.from_end else jnp.zeros_like(heights)

    def rows(self, heights: Array, widths: Array) -> tuple[Array, Array]:
        """The start and the stop of the rows that have entries in the band."""
        offset = self.offset(heights, widths)
        start = jnp.zeros_like(offset) if self.after is None else -offset - self.after
        stop = heights if self.before is None else widths - offset + self.before
        return jnp.maximum(start, 0), jnp.minimum(stop, heights)

    def columns(
        self, first: Array, last: Array, height: Array, width: Array
    ) -> tuple[Array, Array]:
        """The start and the stop of the band's columns in rows `first` to `last`."""
        offset = self.offset(height, width)
        start = jnp.zeros_like(offset) if self.before is None else first + offset - self.before
        stop = width if self.after is None else last + offset + self.after + 1
        return jnp.maximum(start, 0), jnp.minimum(stop, width)


class Merge(NamedTuple):
    """How tiles' results are joined: `combine(so far, one tile's)`, on lists of all the outputs.

    Each output starts full of `start`. Within a row, tiles come from left to right.
    """

    start: float
    combine: Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]


SUM = Merge(0, lambda olds, parts: list(map(jnp.add, olds, parts)))
MAXIMUM = Merge(-np.inf, lambda olds, parts: list(map(jnp.maximum, olds, parts)))


@dataclasses.dataclass(frozen=True)
class SegmentTiling(Tiling):
    """A sum over the tiles of every segment. The place of an array is a `By`.

    The first two inputs are the segments' heights and widths. A tile's part of each is a pair: its
    positions along that side, and which of them exist. `over_tiles` explains the other fields.
    """

    sizes: tuple[int, ...]
    band: Band
    merge: Merge
    tallest: int

    batch_axis: ClassVar[int] = -1
    layout_inputs: ClassVar[int] = 2

    def run(self, on_cpu: bool, *args: Array) -> list[Array]:
        return _run(self, *args)

    def share_types(self, parts: Sequence[Any]) -> Types:
        return window_types(self.results, self.outputs, len(parts[0][0]), len(parts[1][0]))

    def with_room(self, x: Array, by: By) -> Array:
        """`x` with a tile's worth of zeros appended, so that no window is shifted to fit."""
        return jnp.pad(x, [(0, self.sizes[-1])] + [(0, 0)] * (x.ndim - 1)) if by in _SLOTS else x

    def without_room(self, totals: Sequence[Array]) -> list[Array]:
        return [
            total[: x.shape[0]] if by in _SLOTS else total
            for total, x, by in zip(totals, self.results, self.outputs, strict=True)
        ]


def window_types(arrays: Sequence[Any], places: Sequence[By], height: int, width: int) -> Types:
    """The types of the windows that a tile of this size has on `arrays`."""

    def window(x: Any, by: By) -> jax.ShapeDtypeStruct:
        rest = x.shape if by is By.NOTHING else x.shape[TILED_AXES[by] or 1 :]
        size = width if by is By.COLUMN else height
        return jax.ShapeDtypeStruct((size,) * TILED_AXES[by] + rest, x.dtype)

    return tuple(map(window, arrays, places))


class Place(NamedTuple):
    """A tile, and where its windows start along each kind of axis."""

    tile: Tile
    segment: Array
    row_slot: Array
    column_slot: Array

    def window(self, by: By, shape: tuple[int, ...]) -> tuple[tuple, tuple, Any]:
        """The corner, the shape and the mask of the part of an array that the tile sees."""
        tile, size = self.tile, len(self.tile.rows)
        corner, sizes, mask = {
            By.ROW: ((self.row_slot,), (size,), tile.row_mask),
            By.COLUMN: ((self.column_slot,), (len(tile.columns),), tile.column_mask),
            By.SQUARE: (
                (self.row_slot, np.int32(0)),
                (size, size),
                tile.row_mask[:, None] & tile.row_mask,
            ),
            By.SEGMENT: ((self.segment,), (1,), np.ones(1, bool)),
        }[by]
        rest = shape[len(sizes) :]
        return corner + (np.int32(0),) * len(rest), sizes + rest, mask

    def read(self, x: Array, by: By) -> Array:
        corner, shape, mask = self.window(by, x.shape)
        part = jax.lax.dynamic_slice(x, corner, shape, allow_negative_indices=False)
        return part[0] if by is By.SEGMENT else jnp.where(rows(mask, x), part, jnp.zeros_like(part))

    def so_far(self, total: Array, by: By) -> Array:
        if by is By.NOTHING:
            return total
        corner, shape, _ = self.window(by, total.shape)
        return jax.lax.dynamic_slice(total, corner, shape, allow_negative_indices=False)

    def write(self, total: Array, old: Array, new: Array, by: By) -> Array:
        if by is By.NOTHING:
            return new
        corner, _, mask = self.window(by, total.shape)
        new = jnp.where(rows(mask, old), new, old)
        return jax.lax.dynamic_update_slice(total, new, corner, allow_negative_indices=False)


class _Cursor(NamedTuple):
    """A tile and its segment, as numbers that the loops of all sizes advance by one kernel."""

    turn: Array
    top: Array
    left: Array
    choice: Array  # The number of the segment's size of tile.
    segment: Array
    first_row: Array
    row_stop: Array
    height: Array
    width: Array
    row_slot: Array
    column_slot: Array

    def place(self, height: int, width: int) -> Place:
        down = self.top + jax.lax.iota(jnp.int32, height)
        across = self.left + jax.lax.iota(jnp.int32, width)
        tile = Tile(down, across, down < self.height, across < self.width)
        return Place(tile, self.segment, self.row_slot + self.top, self.column_slot + self.left)


def _run(loop: SegmentTiling, heights: Array, widths: Array, *args: Array) -> list[Array]:
    """Carry out `loop`, on segments whose matrices have these numbers of rows and columns."""
    totals = [jnp.full(x.shape, _start(loop.merge, x.dtype), x.dtype) for x in loop.results]
    if not len(heights):
        return totals

    inputs = [(loop.with_room(x, by), by) for x, by in zip(args, loop.inputs[2:], strict=True)]
    shapes = [(min(size, loop.tallest), size) for size in loop.sizes]
    first_rows, row_stops = loop.band.rows(heights, widths)
    choice = _choose_sizes(row_stops - first_rows, widths, loop).astype(jnp.int32)
    facts = [choice, jax.lax.iota(jnp.int32, len(choice)), first_rows, row_stops, heights, widths]
    table = jnp.stack([*facts, *(running_sum(n) - n for n in (heights, widths))], axis=1)
    last = np.eye(1, table.shape[1], dtype=np.int32) * len(shapes)  # No loop takes this segment.
    table = jnp.vstack([table[jnp.argsort(choice)], last])

    def cursor(turn: Any, top: Any, left: Any) -> Int[Array, " numbers"]:
        """A `top` or a `left` of 0 moves on to where the band starts."""
        row = jax.lax.dynamic_index_in_dim(
            table, turn, keepdims=False, allow_negative_indices=False
        )
        at = _Cursor(turn, top, left, *jnp.unstack(row))
        top = jnp.maximum(top, at.first_row)
        left = jnp.maximum(left, loop.band.columns(top, top, at.height, at.width)[0])
        return kept(jnp.concatenate([jnp.stack([turn, top, left]), row]))

    @jax.jit
    def advance(numbers: Array) -> Array:
        at = _Cursor(*jnp.unstack(numbers))
        height, width = jnp.unstack(jnp.asarray(shapes, jnp.int32).at[at.choice].get(mode="clip"))
        below = jnp.minimum(at.top + height, at.row_stop)
        row_done = at.left + width >= loop.band.columns(at.top, below - 1, at.height, at.width)[1]
        done = row_done & (below >= at.row_stop)
        top = jnp.where(done, 0, jnp.where(row_done, below, at.top))
        return cursor(at.turn + done, top, jnp.where(row_done, 0, at.left + width))

    # Each step reads the windows of the next. XLA would fuse a read into the arithmetic of the
    # same step, which its CPU compiler then does not vectorise.
    def fetch(shape: tuple[int, int], numbers: Array) -> tuple[Array, list]:
        at = _Cursor(*jnp.unstack(numbers)).place(*shape)
        return numbers, [None if by is By.NOTHING else at.read(x, by) for x, by in inputs]

    def visit(shape: tuple[int, int], state: tuple) -> tuple:
        numbers, windows, totals = state
        at = _Cursor(*jnp.unstack(numbers)).place(*shape)
        shown = [x if w is None else w for x, w in zip(args, windows, strict=True)]
        sides = (at.tile.rows, at.tile.row_mask), (at.tile.columns, at.tile.column_mask)
        olds = list(map(at.so_far, totals, loop.outputs))
        news = loop.merge.combine(olds, loop.function(*sides, *shown))
        totals = list(map(at.write, totals, olds, news, loop.outputs))
        return *fetch(shape, advance(numbers)), totals

    numbers = cursor(*np.zeros(3, np.int32))
    totals = list(map(loop.with_room, totals, loop.outputs))
    for index, shape in enumerate(shapes):
        numbers, _, totals = jax.lax.while_loop(
            functools.partial(lambda i, state: _Cursor(*jnp.unstack(state[0])).choice == i, index),
            functools.partial(visit, shape),
            (*fetch(shape, numbers), totals),
        )
    return loop.without_room(totals)


def _start(merge: Merge, dtype: Any) -> float:
    """An output of integers starts at -1 where one of floats starts at -inf."""
    return merge.start if jnp.issubdtype(dtype, jnp.inexact) else max(merge.start, -1)


def _choose_sizes(heights: Array, widths: Array, loop: SegmentTiling) -> Int[Array, "segments"]:
    """The index of each segment's cheapest tile size; past the last for an empty matrix."""
    sizes = np.array(loop.sizes, np.int32)[:, None]
    tall, (before, after, _) = np.minimum(sizes, loop.tallest), loop.band
    span = widths if before is None or after is None else jnp.minimum(widths, tall + before + after)
    tiles = jnp.ceil(heights / tall) * jnp.ceil(span / sizes)
    choice = jnp.argmin(tiles * (tall * sizes + _OVERHEAD), axis=0)
    return jnp.where((heights > 0) & (widths > 0), choice, len(sizes))

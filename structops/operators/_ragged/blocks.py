"""The block-diagonal matrix of a ragged kernel, over all its slots."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from structops._core.arrays import promoted
from structops.kernels._engine import products
from structops.kernels._markov import process
from structops.operators._base import Operator, Symmetry, symmetry, transpose, with_symmetry
from structops.operators._indexing.selection import Positions, map_chunks
from structops.operators._structure import Structure
from structops.ragged._layout import rows as by_row
from structops.ragged._ragged import Ragged
from structops.ragged._segments import longest
from structops.ragged._tile_loop import By, Tile
from structops.ragged._tiles import over_tiles, tile_sizes

_SIZES = (16, 64, 256)

Reader = Callable[..., Float[Array, "size size"]]


class RaggedBlocks(Structure):
    """A weighted sum of kernels between slots of the same segment, plus the diagonal `shift`.

    Each of `kernels` is a `Kernel` over all slots. `rows` and `columns` are layouts, with no
    values; `columns` is `None` where it is that of `rows`, as it must be to have a `shift`. The
    rows and columns of spare slots hold nothing but their part of `shift`.
    """

    kernels: tuple[Any, ...]
    scales: tuple[Float[Array, ""], ...]
    shift: Float[Array, " slots"] | None
    rows: Ragged
    columns: Ragged | None

    def __init__(
        self,
        kernels: Iterable[Any],
        scales: Iterable[Float[Array, ""]],
        shift: Float[Array, " slots"] | None,
        rows: Ragged,
        columns: Ragged | None,
        symmetry: Symmetry,
    ) -> None:
        self.kernels, self.scales, self.shift = tuple(kernels), tuple(scales), shift
        self.rows = rows._replace(values=None)
        self.columns = None if columns is None else columns._replace(values=None)
        self._symmetry = symmetry

    def replace(self, **changes: Any) -> "RaggedBlocks":
        names = ("kernels", "scales", "shift", "rows", "columns")
        fields: dict[str, Any] = {name: getattr(self, name) for name in names} | {
            "symmetry": self._symmetry
        }
        return RaggedBlocks(**(fields | changes))

    def scaled(self, factor: Float[Array, ""]) -> "RaggedBlocks":
        scales, shift = jax.tree.map(lambda x: x * factor, (self.scales, self.shift))
        return self.replace(scales=scales, shift=shift)

    def shifted(self, values: Float[Array, "*slots"]) -> "RaggedBlocks":
        values = jnp.broadcast_to(values, self.rows.capacity)
        return self.replace(shift=values if self.shift is None else self.shift + values)

    @property
    def layouts(self) -> tuple[Ragged, Ragged]:
        return self.rows, self.rows if self.columns is None else self.columns

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.layouts[0].capacity, self.layouts[1].capacity

    def spoil(self, result: Any) -> Any:
        """`result`, spoiled if a check of either layout has failed."""
        return self.rows._spoil(result, self.columns is not None and self.columns._failed)

    def tile_inputs(self, columns: By = By.COLUMN) -> list[tuple[By, Any]]:
        """What `tile_entries` takes windows on."""
        return [
            (By.NOTHING, ([op.k for op in self.kernels], self.spoil(self.scales))),
            (By.ROW, ([op.x for op in self.kernels], self.shift)),
            (columns, [op._y for op in self.kernels]),
        ]

    def tile_reader(self) -> Reader:
        """What gives a tile's entries from the windows on `tile_inputs`. It holds no array."""
        return tile_entries

    @property
    def spare_diagonal(self) -> Float[Array, " n"]:
        """The diagonal in the spare slots, each of which is a block of its own; 0 in the others."""
        shift = 0 if self.shift is None else self.shift
        return jnp.where(self.rows.slot_mask, 0, shift).astype(self.dtype)

    def member(self, index: int) -> Operator:
        """The matrix of one segment. Its lengths must be concrete."""
        ends = (np.cumsum([0, *np.asarray(r.lengths)]) for r in self.layouts)
        rows, columns = (slice(*edges[index : index + 2].tolist()) for edges in ends)
        terms = (s * op[rows, columns] for s, op in zip(self.scales, self.kernels, strict=True))
        member = functools.reduce(operator.add, terms)
        member = member if self.shift is None else member.add_diagonal(self.shift[rows])
        return with_symmetry(member, symmetry(self))

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        # A typical segment is well below the bound on their lengths.
        width = longest(self.layouts[1]) // 4
        filters = all(process.is_quicker(op.k, op.x, op.y, width) for op in self.kernels)
        product = (_filtered_product if filters else _product)(self.replace(shift=None), x)
        return product if self.shift is None else product + self.shift[:, None] * x

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        if not len(rows):
            return jnp.zeros(0, self.dtype)
        rows, columns = jnp.asarray(rows), jnp.asarray(columns)
        ids = self.rows.segment_ids[rows]
        inside = (ids == self.layouts[1].segment_ids[columns]) & (ids < self.rows.num_segments)
        # The kernel sees only pairs that exist. If there are none, no gradient comes back from it.
        i, j = (jnp.where(inside, index, index[jnp.argmax(inside)]) for index in (rows, columns))
        gate = lambda leaf: jnp.where(inside.any(), leaf, jax.lax.stop_gradient(leaf))
        kernels, scales = jax.tree.map(gate, (self.kernels, self.scales))
        values = sum(s * op._entries(i, j) for s, op in zip(scales, kernels, strict=True))
        values = jnp.where(inside, values, 0)
        if self.shift is not None:
            values += jnp.where(rows == columns, self.shift[rows], 0)
        return self.spoil(values.astype(self.dtype))

    def _dense(self) -> Float[Array, "m n"]:
        m, n = self.matrix_shape

        def some_rows(index: Positions) -> Float[Array, "k n"]:
            pairs = jnp.repeat(index, n), jnp.tile(jnp.arange(n), len(index))
            return self._entries(*pairs).reshape(len(index), n)

        return map_chunks(some_rows, np.arange(m), width=16 * n)

    def _transpose(self) -> Operator:
        flipped = self.replace(kernels=map(transpose, self.kernels))
        return (
            flipped
            if self.columns is None
            else flipped.replace(rows=self.columns, columns=self.rows)
        )


def tile_entries(tile: Tile, shared: Any, of_rows: Any, ys: Any) -> Float[Array, "size size"]:
    """One tile of a segment's block, given windows on `tile_inputs`; zero beyond its edges."""
    (ks, scales), (xs, shift) = shared, of_rows

    def points(x: Any, real: Bool[Array, " size"]) -> Any:
        # Beyond the edge a kernel sees the first point, where it is known to be defined.
        first = lambda a: jax.lax.stop_gradient(a[:1])
        return jax.tree.map(lambda a: jnp.where(by_row(real, a), a, first(a)), x)

    entries: Any = sum(
        scale * products.dense(k, points(x, tile.row_mask), points(y, tile.column_mask))
        for k, scale, x, y in zip(ks, scales, xs, ys, strict=True)
    )
    if shift is not None:
        entries += jnp.where(tile.rows[:, None] == tile.columns[None], shift[:, None], 0)
    return jnp.where(tile.mask, entries, 0)


@jax.jit
def _product(op: RaggedBlocks, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
    wide = promoted(x.dtype, jnp.float32)

    def product(tile: Tile, *windows: Any) -> list[Array]:
        entries = tile_entries(tile, *windows[:-1]).astype(wide)
        return [jnp.matmul(entries, windows[-1], precision="highest")]

    inputs = [*op.tile_inputs(), (By.COLUMN, x.astype(wide))]
    sizes = tile_sizes(_SIZES, *op.layouts)
    return over_tiles(product, op.layouts, inputs, [By.ROW], sizes)[0].astype(x.dtype)


def _filtered_product(op: RaggedBlocks, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
    """The product for state-space kernels, whose cost has nothing to do with the lengths."""
    rows, columns = op.layouts
    segments = process.Segments(rows.segment_ids, columns.segment_ids, rows.num_segments)
    real: Any = lambda r, x: jax.tree.map(lambda a: jnp.where(by_row(r.slot_mask, a), a, 0), x)
    product: Any = sum(
        scale * process.matmul(k.k, real(rows, k.x), real(columns, k.y), real(columns, x), segments)
        for scale, k in zip(op.spoil(op.scales), op.kernels, strict=True)
    )
    return product.astype(x.dtype)

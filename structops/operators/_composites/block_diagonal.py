"""Blocks along a diagonal."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structops._core.meshes import on_any_mesh
from structops.operators._base import Operator, symmetry, transpose
from structops.operators._batching.mapping import broadcast_map, map_last_axes, vmap
from structops.operators._batching.members import Members, pick
from structops.operators._batching.repeat import as_repeat
from structops.operators._batching.stack import as_operators, members_of
from structops.operators._indexing.selection import Positions, Selection, map_chunks
from structops.operators._matrices.dense import as_operator
from structops.operators._matrices.zero import Zero
from structops.operators._ragged.kernel import RaggedKernel
from structops.operators._structure import Structure, take


class BlockDiagonal(Structure):
    """`blocks` along the diagonal. They may be rectangular."""

    _levels: ClassVar[int] = 5
    blocks: Members

    def __init__(self, blocks: Members) -> None:
        self.blocks = blocks
        self._symmetry = symmetry(*blocks.groups)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        shapes = [group.matrix_shape for group in self.blocks.groups]
        return self.blocks.extent(0, shapes), self.blocks.extent(1, shapes)

    @property
    def has_square_blocks(self) -> bool:
        return self.blocks.widths(0) == self.blocks.widths(1)

    def map_blocks(self, fn: Callable[..., Operator], *others: Any) -> "BlockDiagonal":
        """Apply `fn` to each block. Each of `others` holds a further argument for each group."""
        return BlockDiagonal(
            self.blocks.with_groups(list(map(vmap(fn), self.blocks.groups, *others)))
        )

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        product = vmap(lambda block, part: block._matmul(part))
        return self.blocks.merge(list(map(product, self.blocks.groups, self.blocks.split(x, 1))), 0)

    def _dense(self) -> Float[Array, "m n"]:
        out = jnp.zeros(self.matrix_shape, self.dtype)
        slots = zip(self.blocks.groups, self.blocks.slots(0), self.blocks.slots(1), strict=True)
        for group, rows, columns in slots:
            values = vmap(lambda block: block._dense())(group).astype(out.dtype)
            out = out.at[jnp.asarray(rows)[:, :, None], jnp.asarray(columns)[:, None, :]].set(
                values
            )
        return out

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        out = jnp.zeros(len(rows), self.dtype)
        if not len(rows):
            return out
        found = zip(
            self.blocks.groups,
            self.blocks.locate(rows, 0),
            self.blocks.locate(columns, 1),
            strict=True,
        )
        for group, (row_inside, rank, i), (column_inside, column_rank, j) in found:
            inside = row_inside & column_inside & (rank == column_rank)
            out = jnp.where(inside, group_entries(group, rank, i, j), out)
        return out

    def _diagonal(self) -> Float[Array, " k"]:
        if not self.has_square_blocks:
            return super()._diagonal()
        diagonals = map(vmap(lambda block: block._diagonal()), self.blocks.groups)
        return self.blocks.merge(list(diagonals), 0)

    def _transpose(self) -> Operator:
        return self.map_blocks(transpose)

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        if not (is_span(rows) and is_span(columns)):
            return super()._take(rows, columns)
        row_cuts, column_cuts = cuts(self.blocks, rows, 0), cuts(self.blocks, columns, 1)
        met = np.flatnonzero((np.diff(row_cuts) > 0) & (np.diff(column_cuts) > 0))
        if not len(met):
            return Zero(len(rows), len(columns), self._strong_dtype)
        first, last = int(met[0]), int(met[-1])

        def cut(index: int) -> Operator:
            kept = within(self.blocks, index, rows, 0), within(self.blocks, index, columns, 1)
            return take(self.blocks.member(index), *kept)

        before = Zero(row_cuts[first], column_cuts[first])
        after = Zero(len(rows) - row_cuts[last + 1], len(columns) - column_cuts[last + 1])
        parts = [Members.of([op]) for op in (before, cut(first)) if any(op.matrix_shape)]
        if last > first:
            parts += [self.blocks.select(np.arange(first + 1, last)), Members.of([cut(last)])]
        if any(after.matrix_shape):
            parts.append(Members.of([after]))
        return _block_diagonal(Members.join(parts))


def is_span(selection: Selection) -> bool:
    """Whether a selection is one ascending stretch."""
    return isinstance(selection, range) and (selection.step == 1 or len(selection) == 1)


def cuts(blocks: Members, span: Any, axis: int) -> np.ndarray:
    """The offsets of the blocks along `axis`, after everything outside `span` is dropped."""
    return np.clip(blocks.offsets(axis) - span.start, 0, len(span))


def within(blocks: Members, index: int, span: Any, axis: int) -> range:
    """The part of one block that `span` keeps."""
    start, stop = blocks.offsets(axis)[index : index + 2].tolist()
    return range(max(span.start, start) - start, min(span.start + len(span), stop) - start)


def group_entries(group: Operator, rank: Array, rows: Array, columns: Array) -> Array:
    """Entry `(rows[i], columns[i])` of member `rank[i]` of a group."""
    if 0 in group.shape:
        return jnp.zeros(len(rank), group.dtype)
    if len(group) == 1 or as_repeat(group) is not None:
        return pick(group, 0)._entries(rows, columns)
    # Either compute every entry in every member, or copy out one member for each entry. The test
    # picks the one that takes less memory.
    if len(group) ** 2 <= sum(leaf.size for leaf in jax.tree.leaves(group)):
        every = lambda r, i, j: jax.vmap(lambda op: op._entries(i, j))(group)[r, jnp.arange(len(r))]
        return map_chunks(every, rank, rows, columns, width=len(group))
    one = jax.vmap(lambda r, i, j: pick(group, r)._entries(i[None], j[None])[0])
    return map_chunks(one, rank, rows, columns, width=len(group))


def _block_diagonal(blocks: Members) -> Operator:
    return blocks.member(0) if blocks.count == 1 else BlockDiagonal(blocks)


@on_any_mesh
def block_diag(*blocks: Any) -> Operator:
    """The operator with these blocks on its diagonal, and zeros elsewhere.

    Give the blocks as arguments or as one list: of any type and size, rectangular too. Or give
    one batch alone, and its last batch axis becomes the blocks. Solves and log-determinants go
    block by block, with one `vmap` for each kind of block.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> print(so.block_diag(so.Identity(1), jnp.ones((1, 2))).to_dense())
        [[1. 0. 0.]
         [0. 1. 1.]]
        >>> so.block_diag(so.Dense(jnp.ones((10, 3, 3)))).shape
        (30, 30)
    """
    if len(blocks) == 1 and isinstance(blocks[0], RaggedKernel):
        return blocks[0]._blocks
    if len(blocks) == 1 and not isinstance(blocks[0], list | tuple | Iterator):
        batch = as_operator(blocks[0], "blocks[0]")
        if not batch.batch_shape:
            return batch
        return map_last_axes(lambda last: BlockDiagonal(members_of(last)), batch, keep=1)
    ops = as_operators(blocks[0] if len(blocks) == 1 else blocks, "blocks")
    return broadcast_map(lambda *one: _block_diagonal(Members.of(one)), *ops)

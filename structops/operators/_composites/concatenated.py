"""Blocks side by side, or one above another."""

import functools
from collections.abc import Iterable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structops._core.arrays import as_axis, strong_dtype
from structops._core.meshes import on_any_mesh
from structops.operators._base import Operator, transpose
from structops.operators._batching.mapping import broadcast_map, map_last_axes, vmap
from structops.operators._batching.members import Members
from structops.operators._batching.stack import as_operators, batch_of, members_of
from structops.operators._composites.block_diagonal import (
    block_diag,
    cuts,
    group_entries,
    is_span,
    within,
)
from structops.operators._indexing.selection import Positions, Selection
from structops.operators._matrices.zero import Zero
from structops.operators._structure import Structure, take


class Concatenated(Structure):
    """`blocks` joined along matrix axis `axis`: 0 for rows, 1 for columns."""

    _levels: ClassVar[int] = 5
    blocks: Members
    axis: int = eqx.field(static=True)

    def __init__(self, blocks: Members, axis: int) -> None:
        self.blocks, self.axis = blocks, axis

    @property
    def matrix_shape(self) -> tuple[int, int]:
        shapes = [group.matrix_shape for group in self.blocks.groups]
        (m, n), extent = shapes[0], self.blocks.extent(self.axis, shapes)
        return (m, extent) if self.axis else (extent, n)

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        groups = self.blocks.groups
        if self.axis == 0:
            return self.blocks.merge([vmap(lambda op: op._matmul(x))(g) for g in groups], 0)
        parts = map(vmap(lambda op, part: op._matmul(part)), groups, self.blocks.split(x, 1))
        return functools.reduce(jnp.add, (part.sum(0) for part in parts))

    def _dense(self) -> Float[Array, "m n"]:
        dense = vmap(lambda op: op._dense().astype(self.dtype).swapaxes(0, self.axis))
        return self.blocks.merge(list(map(dense, self.blocks.groups)), self.axis).swapaxes(
            0, self.axis
        )

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        out = jnp.zeros(len(rows), self.dtype)
        found = self.blocks.locate(columns if self.axis else rows, self.axis)
        for group, (inside, rank, offset) in zip(self.blocks.groups, found, strict=True):
            i, j = (jnp.asarray(rows), offset) if self.axis else (offset, jnp.asarray(columns))
            out = jnp.where(inside, group_entries(group, rank, i, j), out)
        return out

    def _transpose(self) -> Operator:
        groups = list(map(vmap(transpose), self.blocks.groups))
        return Concatenated(self.blocks.with_groups(groups), 1 - self.axis)

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        along, across = (columns, rows) if self.axis else (rows, columns)

        def cut(op: Operator, kept: Selection | None = None) -> Operator:
            kept = range(op.matrix_shape[self.axis]) if kept is None else kept
            return take(op, across, kept) if self.axis else take(op, kept, across)

        def narrow(blocks: Members) -> Members:
            return blocks.with_groups(list(map(vmap(cut), blocks.groups)))

        if not is_span(along):
            whole = range(len(across))
            kept = (whole, along) if self.axis else (along, whole)
            return Operator._take(Concatenated(narrow(self.blocks), self.axis), *kept)
        met = np.flatnonzero(np.diff(cuts(self.blocks, along, self.axis))).tolist()
        if not met:
            return Zero(len(rows), len(columns), self._strong_dtype)
        edge = lambda i: cut(self.blocks.member(i), within(self.blocks, i, along, self.axis))
        if len(met) == 1:
            return edge(met[0])
        inner = narrow(self.blocks.select(np.arange(met[0] + 1, met[-1])))
        parts = [Members.of([edge(met[0])]), inner, Members.of([edge(met[-1])])]
        return Concatenated(Members.join(parts), self.axis)


def _join(ops: list[Operator], axis: int) -> Operator:
    if len(ops) == 1:
        return ops[0]
    return broadcast_map(lambda *one: Concatenated(Members.of(one), axis), *ops)


def _check_fit(ops: list[Operator], names: list[str], axis: int) -> None:
    """Blocks joined along matrix axis `axis` must agree on the other."""
    size = ops[0].matrix_shape[1 - axis]
    for op, name in zip(ops, names, strict=True):
        if op.matrix_shape[1 - axis] != size:
            raise ValueError(
                f"{name} must have as many {'rows' if axis else 'columns'} as {names[0]}, of shape "
                f"{ops[0].shape}, but got shape {op.shape}."
            )


@on_any_mesh
def concatenate(ops: Iterable[Any], axis: int = 0) -> Operator:
    """Join operators along rows, columns or a batch axis, numbered as in NumPy.

    When rows or columns are joined, the batch axes broadcast.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> print(so.concatenate([so.Identity(2), jnp.ones((2, 1))], axis=1).to_dense())
        [[1. 0. 1.]
         [0. 1. 1.]]
        >>> so.concatenate([so.Identity(2)[None], so.Diagonal([1.0, 2.0])[None]], axis=0).shape
        (2, 2, 2)
    """
    ops = as_operators(ops, "ops")
    ndim = max(op.ndim for op in ops)
    axis = as_axis(axis, ndim)
    if axis >= ndim - 2:
        _check_fit(ops, [f"ops[{i}]" for i in range(len(ops))], axis - ndim + 2)
        return _join(ops, axis - ndim + 2)
    others = lambda op: (op.ndim, op.shape[:axis], op.shape[axis + 1 :])
    for i, op in enumerate(ops):
        if others(op) != others(ops[0]):
            raise ValueError(
                f"ops[{i}] must have the shape of ops[0], {ops[0].shape}, on every axis but "
                f"{axis}, but got {op.shape}."
            )
    join = lambda *batches: batch_of(Members.join([members_of(batch) for batch in batches]))
    return map_last_axes(join, *ops, keep=ndim - 2 - axis)


@on_any_mesh
def block(blocks: Iterable[Iterable[Any]]) -> Operator:
    """The operator assembled from a list of rows of blocks, as in `np.block`.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> eye, ones = so.Identity(2), jnp.ones((2, 1))
        >>> print(so.block([[eye, ones], [ones.T, so.Zero(1, 1)]]).to_dense())
        [[1. 0. 1.]
         [0. 1. 1.]
         [1. 1. 0.]]
    """
    grid = list(blocks)
    nested = [isinstance(row, list | tuple) for row in grid]
    if any(nested) and not all(nested):
        i = nested.index(False)
        raise TypeError(f"blocks[{i}] must be a list of blocks, but got {type(grid[i]).__name__}.")
    rows, cells = [], []
    for i, row in enumerate(grid if any(nested) else [grid]):
        ops = as_operators(row, f"blocks[{i}]")
        _check_fit(ops, [f"blocks[{i}][{j}]" for j in range(len(ops))], 1)
        rows.append(_join(ops, 1))
        cells.append(ops)
    _check_fit(rows, [f"the row blocks[{i}]" for i in range(len(rows))], 0)
    if _is_block_diagonal(cells):
        return block_diag([row[i] for i, row in enumerate(cells)])
    return _join(rows, 0)


def _is_block_diagonal(cells: list[list[Operator]]) -> bool:
    """Whether a square grid has only zeros off its diagonal, and they add no type or batch."""
    if any(len(row) != len(cells) for row in cells):
        return False
    diagonal = [row[i] for i, row in enumerate(cells)]
    return all(
        isinstance(op, Zero)
        and op.shape == (diagonal[i].shape[-2], diagonal[j].shape[-1])
        and str(strong_dtype(op, *diagonal)) == str(strong_dtype(*diagonal))
        for i, row in enumerate(cells)
        for j, op in enumerate(row)
        if i != j
    )

"""The sum of a batch's members."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from structops.operators._base import Operator, symmetry, transpose, with_symmetry
from structops.operators._batching.gather import move_to_front
from structops.operators._batching.mapping import vmap
from structops.operators._batching.repeat import as_repeat
from structops.operators._batching.stack import members_of
from structops.operators._composites.block_diagonal import BlockDiagonal
from structops.operators._composites.scaled import (
    Number,
    Scaled,
    diagonal_operator,
    diagonal_or_number,
    diagonal_values,
    is_diagonal,
    unscaled,
)
from structops.operators._composites.sum import Sum, total
from structops.operators._indexing.selection import Positions, Selection
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.diagonal import Diagonal, Identity
from structops.operators._matrices.low_rank import LowRank
from structops.operators._matrices.toeplitz import Toeplitz
from structops.operators._matrices.triangular import Triangular
from structops.operators._structure import Structure, take


class BatchSum(Structure):
    """The sum over the one axis of a batch of like operators."""

    batch: Operator

    def __init__(self, batch: Operator) -> None:
        self.batch = batch
        self._symmetry = symmetry(batch)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.batch.matrix_shape

    def _total(self, fn: Callable[[Operator], Array]) -> Array:
        return jax.vmap(fn)(self.batch).sum(0)

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        return self._total(lambda op: op._matmul(x))

    def _dense(self) -> Float[Array, "m n"]:
        step = lambda out, op: (out + op._dense().astype(out.dtype), None)
        return jax.lax.scan(step, jnp.zeros(self.matrix_shape, self.dtype), self.batch)[0]

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        return self._total(lambda op: op._entries(rows, columns))

    def _diagonal(self) -> Float[Array, " k"]:
        return self._total(lambda op: op._diagonal())

    def _transpose(self) -> Operator:
        return BatchSum(jax.vmap(transpose)(self.batch))

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        return sum_members(jax.vmap(lambda op: take(op, rows, columns))(self.batch))


def sum_members(batch: Operator, axis: int = 0) -> Operator:
    """The cheapest description of the sum over one batch axis."""
    rank = len(batch.batch_shape)
    if rank > 1:
        other = 0 if axis else 1
        return vmap(lambda b: sum_members(b, max(axis - 1, 0)))(move_to_front(batch, other))
    return with_symmetry(total(map(_sum_group, members_of(batch).groups)), symmetry(batch))


def _sum_group(group: Operator) -> Operator:
    repeated = as_repeat(group)
    if repeated is not None:
        return repeated.op * repeated.count
    if isinstance(group, Dense | Diagonal | Toeplitz | Triangular):
        return jax.tree.map(lambda leaf: leaf.sum(0), group)
    if isinstance(unscaled(group), Identity) and type(group) is not Scaled:
        number = diagonal_or_number(group) * Number(float(len(group)))
        return diagonal_operator(number, group.matrix_shape[0])
    if is_diagonal(group):
        values = jax.vmap(diagonal_values)(group)
        summed = jax.lax.reduce_sum(values, (0,))  # Unlike `jnp.sum`, this sum keeps a weak type.
        return diagonal_operator(summed, group.matrix_shape[0])
    if isinstance(group, LowRank):
        side_by_side = lambda a: a.swapaxes(0, 1).reshape(a.shape[1], a.shape[0] * a.shape[2])
        return LowRank(*jax.tree.map(side_by_side, (group.u, group.v)))
    if isinstance(group, Sum):
        return total(map(_sum_group, group.terms))
    if isinstance(group, BlockDiagonal):
        return BlockDiagonal(group.blocks.with_groups(list(map(sum_members, group.blocks.groups))))
    return BatchSum(group)

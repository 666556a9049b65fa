"""A matrix times its own transpose, which is stored once."""

from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
from jaxtyping import Array, Float

from structops.operators._base import Operator, Symmetry, symmetry, transpose
from structops.operators._composites.product import Product, chained, links_of
from structops.operators._indexing.selection import Selection, are_equal
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.low_rank import LowRank
from structops.operators._mirrors import noted
from structops.operators._structure import Structure, take


class Gram(Product):
    """`op @ middle @ op.T`, or if it is `flipped`, `op.T @ middle @ op`.

    `middle` is symmetric, or `None` for the identity. Solvers read it as the product of its
    `factors`. One that was written as such a product `is_inferred`, and merges into a longer one.
    """

    op: Operator
    middle: Operator | None
    flipped: bool = eqx.field(static=True)
    is_inferred: bool = eqx.field(static=True)

    def __init__(
        self, op: Operator, middle: Operator | None, flipped: bool, is_inferred: bool
    ) -> None:
        self.op, self.middle = chained(links_of(op)), middle
        self.flipped, self.is_inferred = flipped, is_inferred
        self._symmetry = Symmetry.PSD if middle is None else symmetry(middle)

    def _factors(self) -> tuple[Operator, ...]:
        own = links_of(self.op)
        mirrored = [noted(_each_transposed(link), link) for link in reversed(own)]
        left, right = (mirrored, own) if self.flipped else (own, mirrored)
        return (*left, *([] if self.middle is None else [self.middle]), *right)

    factors: ClassVar[Any] = property(_factors)  # type: ignore[misc]

    @property
    def _links(self) -> Sequence[Operator]:
        return self.factors if self.is_inferred else (self,)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        size = self.op.matrix_shape[self.flipped]
        return size, size

    _tied = Structure._tied

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        if isinstance(self.op, LowRank):
            # A function that closed over this product once held two other arrays of these shapes.
            # With the marker among its leaves, a file of bare leaves shows which it has.
            x = x + self._marker.sum().astype(x.dtype)
        inner, outer = self.op._rmatmul, self.op._matmul
        inner, outer = (outer, inner) if self.flipped else (inner, outer)
        return outer(inner(x) if self.middle is None else self.middle._matmul(inner(x)))

    def _dense(self) -> Float[Array, "n n"]:
        if not isinstance(self.op, Dense):
            return super()._dense()
        right = (self.op.a if self.flipped else self.op.a.T).astype(self.dtype)
        return right.T @ (right if self.middle is None else self.middle._matmul(right))

    def _transpose(self) -> Operator:
        return self

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        if not are_equal(rows, columns):
            return super()._take(rows, columns)
        links = list(links_of(self.op))
        if self.flipped:
            links[-1] = take(links[-1], range(links[-1].matrix_shape[0]), rows)
        else:
            links[0] = take(links[0], rows, range(links[0].matrix_shape[1]))
        return Gram(chained(links), self.middle, self.flipped, self.is_inferred)


def _each_transposed(op: Operator) -> Operator:
    return jax.vmap(_each_transposed)(op) if op._mapped_shape else transpose(op)

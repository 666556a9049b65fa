"""A product of matrices."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from structops.operators._base import Operator, transpose
from structops.operators._composites.scaled import Scaled, is_diagonal
from structops.operators._indexing.selection import Positions, Selection, map_chunks
from structops.operators._matrices.sparse import Sparse, summed_at
from structops.operators._structure import Structure, take
from structops.operators._ties import tied


class Product(Structure):
    """`factors[0] @ factors[1] @ ...`, with at least two factors."""

    factors: tuple[Operator, ...]

    def __init__(self, factors: Iterable[Operator]) -> None:
        self.factors = tuple(factors)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.factors[0].matrix_shape[0], self.factors[-1].matrix_shape[1]

    @property
    def _links(self) -> Sequence[Operator]:
        """What it adds to the factors of a longer product."""
        return self.factors

    @property
    def _has_cheap_entries(self) -> bool:
        return False

    def _tied(self, is_symmetric: bool = False) -> Operator:
        op = super()._tied()
        return tied(op) if is_symmetric or self.is_symmetric else op

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        for factor in reversed(self.factors):
            x = factor._matmul(x)
        return x

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        first, *middle, last = self.factors

        def entries(i: Positions, j: Positions) -> Array:
            right = take(last, range(last.matrix_shape[0]), j)._dense().astype(self.dtype)
            for factor in reversed(middle):
                right = factor._matmul(right)
            return jnp.sum(take(first, i, range(first.matrix_shape[1]))._dense() * right.T, axis=1)

        width = max(factor.matrix_shape[0] for factor in self.factors[1:])
        return map_chunks(entries, rows, columns, width=width)

    def _diagonal(self) -> Float[Array, " k"]:
        """Each entry `(i, j)` of a sparse factor meets only entry `(j, i)` of the rest."""
        if not (links := sparse_links(self)):
            return super()._diagonal()
        (scales, chain), dtype, first = unbracketed(self), self.dtype, links[0]
        values, passed = first.values.astype(dtype), 0
        for link in chain:
            if is_diagonal(link):
                at = first.columns if passed == 1 else first.rows
                values *= link._diagonal().astype(dtype)[at]
            elif (passed := passed + 1) == 2:
                values *= link._entries(first.columns, first.rows).astype(dtype)
        if passed == 1:
            values = jnp.where(first.rows == first.columns, values, 0)
        sums = summed_at((min(self.matrix_shape),), values, first.rows)
        return sums * math.prod(scale.astype(dtype) for scale in scales)

    def _transpose(self) -> Operator:
        return Product(map(transpose, reversed(self.factors)))

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        first, *middle, last = self.factors
        first = take(first, rows, range(first.matrix_shape[1]))
        return Product([first, *middle, take(last, range(last.matrix_shape[0]), columns)])


def links_of(op: Operator) -> Sequence[Operator]:
    return op._links if isinstance(op, Product) else (op,)


def chained(links: Sequence[Operator]) -> Operator:
    """The product of one or more matrices, as they are."""
    return links[0] if len(links) == 1 else Product(links)


def unbracketed(op: Operator) -> tuple[list[Array], list[Operator]]:
    """The scales and the matrices whose product is `op`."""
    if isinstance(op, Scaled):
        scales, chain = unbracketed(op.op)
        return [op.scale, *scales], chain
    if not isinstance(op, Product):
        return [], [op]
    parts = [unbracketed(factor) for factor in op.factors]
    return [s for scales, _ in parts for s in scales], [f for _, chain in parts for f in chain]


def sparse_links(op: Operator) -> list[Any]:
    """The sparse factors of `op`, if it has one or two and all its others are diagonal."""
    links = [link for link in unbracketed(op)[1] if not is_diagonal(link)]
    fits = len(links) <= 2 and all(isinstance(x, Sparse) and all(x.matrix_shape) for x in links)
    return links if fits else []

"""A sum of matrices."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import ClassVar

from jaxtyping import Array, Float

from structops.operators._base import Operator, part_of, symmetry, transpose
from structops.operators._composites.scaled import is_diagonal
from structops.operators._indexing.selection import Positions, Selection
from structops.operators._structure import Structure, take


class Sum(Structure):
    """The sum of `terms`. None of them is a sum, and at most one, the last, is diagonal."""

    terms: tuple[Operator, ...]
    _passes_symmetry: ClassVar[bool] = True

    def __init__(self, terms: Iterable[Operator]) -> None:
        self.terms = tuple(terms)
        self._symmetry = symmetry(*self.terms)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.terms[0].matrix_shape

    def _total(self, fn: Callable[[Operator], Array]) -> Array:
        return functools.reduce(operator.add, map(fn, self.terms))

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        return self._total(lambda term: term._matmul(x))

    def _dense(self) -> Float[Array, "m n"]:
        dtype = self.dtype
        return self._total(lambda term: term._dense().astype(dtype))

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        return self._total(lambda term: term._entries(rows, columns))

    def _diagonal(self) -> Float[Array, " k"]:
        return self._total(lambda term: term._diagonal())

    def _transpose(self) -> Operator:
        return Sum(map(transpose, self.terms))

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        return part_of(self, total(take(term, rows, columns) for term in self.terms))


def total(terms: Iterable[Operator]) -> Operator:
    """The cheapest description of the sum of one or more terms."""
    return functools.reduce(operator.add, terms)


def terms_of(op: Operator) -> tuple[Operator, ...]:
    return op.terms if isinstance(op, Sum) else (op,)


def split_diagonal(op: Operator) -> tuple[list[Operator], Operator | None]:
    """The terms of `op` that are not diagonal, and the one that is."""
    terms = terms_of(op)
    return (list(terms[:-1]), terms[-1]) if is_diagonal(terms[-1]) else (list(terms), None)

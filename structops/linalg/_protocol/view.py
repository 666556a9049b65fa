"""The one way in which an operator is read: as `scale * core + low rank + diagonal`."""

import abc
import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from structops.kernels._markov.model import is_markov
from structops.operators._base import Operator
from structops.operators._composites.kronecker import Kronecker
from structops.operators._composites.scaled import (
    Scaled,
    diagonal_values,
    is_diagonal,
    unscale,
    unscaled,
)
from structops.operators._composites.sum import Sum, split_diagonal, total
from structops.operators._matrices.diagonal import Diagonal, kronecker_axes
from structops.operators._matrices.kernel import Kernel
from structops.operators._matrices.low_rank import LowRank
from structops.operators._recognition.low_rank import Thin, as_thin, split_thin
from structops.operators._structure import Structure

# Up to this size a dense factorisation is as quick as Woodbury's identity, and never cancels.
WOODBURY_SIZE = 64


@dataclasses.dataclass(frozen=True)
class View:
    """The terms of one square matrix, by kind. Making it reads types and shapes, and no values.

    Attributes:
        op: The whole matrix.
        terms: Those of its terms that are neither of low rank nor diagonal, with their scales.
        low_rank: The terms of low rank, whose factors are computed only when asked for.
        diagonal: The diagonal term, if there is one.
    """

    op: Operator
    terms: tuple[Operator, ...]
    low_rank: tuple[Thin, ...]
    diagonal: Operator | None

    @property
    def scale(self) -> Float[Array, ""]:
        return unscale(self.terms[0])[0] if len(self.terms) == 1 else jnp.asarray(1.0)

    @property
    def core(self) -> Any:
        """The one term without its scale, a `Sum` of several, or `None`."""
        if len(self.terms) != 1:
            return Sum(self.terms) if self.terms else None
        (term,) = self.terms
        return unscaled(term)

    def is_a(self, kind: Any) -> bool:
        """Whether the core is of this type, and no term has low rank."""
        return not self.low_rank and isinstance(self.core, kind)

    @property
    def is_bare(self) -> bool:
        """Whether the core is the whole matrix."""
        return self.core is self.op

    @property
    def is_multiple(self) -> bool:
        """Whether the matrix is `scale * core` and no more."""
        return isinstance(self.op, Scaled) and self.core is self.op.op

    @property
    def rank(self) -> int:
        """The total rank of the low-rank terms."""
        return sum(term.rank for term in self.low_rank)

    @property
    def shift(self) -> Float[Array, ""] | None:
        """The one value of the diagonal term, if it is a multiple of the identity."""
        values = None if self.diagonal is None else diagonal_values(self.diagonal)
        return None if values is None or values.ndim else values

    def without_diagonal(self) -> Operator:
        terms = split_diagonal(self.op)[0]
        return terms[0] if len(terms) == 1 else Sum(terms)

    def without_low_rank(self) -> Operator | None:
        terms = [*self.terms, *([] if self.diagonal is None else [self.diagonal])]
        return total(terms) if terms else None


def read(op: Operator) -> View:
    """The view of one square matrix."""
    others, diagonal = split_diagonal(op)
    terms, low_rank = [], []
    for term in others:
        rest: Operator | None = term
        thin = None
        if isinstance(unscaled(term), LowRank):
            rest, thin = None, as_thin(term)
        elif len(op) > WOODBURY_SIZE and not _is_better_whole(term, op):
            rest, thin = split_thin(term)
        terms += [] if rest is None else [rest]
        low_rank += [] if thin is None else [thin]
    return View(op, tuple(terms), tuple(low_rank), diagonal)


def _is_better_whole(term: Operator, op: Operator) -> bool:
    """Whether the rule of `term` serves `op` with its low rank left in, and costs little more."""
    core = unscaled(term)
    if isinstance(core, Kernel):  # A constant is one more entry of a state-space model's state.
        return is_markov(core.k, core.x) and as_thin(core) is None
    if not isinstance(core, Kronecker) or core.sizes(0) != core.sizes(1):
        return False
    others, diagonal = split_diagonal(op)
    if (
        diagonal is not None
        and isinstance(unscaled(diagonal), Diagonal)
        and not kronecker_axes(diagonal)
    ):
        return False
    if not all(isinstance(unscaled(other), Kronecker) or as_thin(other) for other in others):
        return False
    eigenvectors = sum(len(factor) ** 3 for factor in core.factors if not is_diagonal(factor))
    rank = as_thin(core).rank  # type: ignore[union-attr]
    return term is op or eigenvectors <= max(len(op) * rank**2, WOODBURY_SIZE**4)


class Difference(Structure):
    """A PSD matrix that is computed by subtraction, and has the rounding of the larger term."""

    _may_solve = Operator._may_solve

    @property
    @abc.abstractmethod
    def cancelled(self) -> Float[Array, ""]:
        """A bound on the norm of that term."""

    @property
    def is_formed(self) -> bool:
        """Whether its root is best found from the dense matrix."""
        return True

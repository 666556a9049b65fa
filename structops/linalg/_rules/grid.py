"""A 2 × 2 grid of blocks, by the Schur complement of a diagonal block that has structure."""

from typing import TypeGuard

import jax.numpy as jnp

from structops.linalg._factors.base import Factor, is_iterative, parts_of
from structops.linalg._factors.composite import TransposedFactor
from structops.linalg._factors.direct import DiagonalFactor, SingularFactor, quotient
from structops.linalg._factors.schur import Grid, SchurFactor
from structops.linalg._plan import CROSSOVER, Plan
from structops.linalg._routing import dispatch, general
from structops.linalg._routing.dispatch import Made, Rule
from structops.linalg._routing.thin import as_thin
from structops.linalg._routing.view import View
from structops.linalg._rules import triangular
from structops.operators._base import Operator, Symmetry, at_least, transpose
from structops.operators._composites.scaled import diagonal_operator, diagonal_values, is_diagonal
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.low_rank import LowRank
from structops.operators._matrices.zero import Zero

# Up to this size the dense fallback takes a second or less, so it is preferred to lost digits.
_STRICT_SIZE = 2 * CROSSOVER


def grids(view: View) -> list[Grid]:
    """The matrix with each of its two diagonal blocks as the pivot, the larger first."""
    op, blocks = view.op, view.core.blocks
    if blocks.count != 2 or len(op) <= general.FALLBACK_SIZE:
        return []
    cut = int(blocks.offsets(view.core.axis)[1])
    first, last = range(cut), range(cut, len(op))
    both = [Grid(op, first, last), Grid(op, last, first)] if first and last else []
    return sorted(both, key=lambda grid: -len(grid.own))


def _factor(view: View, plan: Plan) -> Factor | None:
    if plan.solver is not None:
        return None
    for grid in grids(view):
        inner = plan.replace(columns=plan.columns + len(grid.rest), key=None)
        pivot = dispatch.structured_factor(grid.blocks()[0], inner)
        if not _is_exact(pivot):
            continue
        found = complement(grid, pivot, plan)
        rest = None if found is None else dispatch.factor(found, plan.replace(key=None))
        if _is_exact(rest):
            fast = SchurFactor(grid, pivot, rest, plan.dtype, len(view.op) <= _STRICT_SIZE)
            return general.with_fallback(fast, plan, iterate=True)
    return None


def _is_exact(factor: Factor | None) -> TypeGuard[Factor]:
    """Whether there is a factor, and no part of it iterates or is singular by its structure."""
    if factor is None or is_iterative(factor) or isinstance(factor, SingularFactor):
        return False
    return all(map(_is_exact, parts_of(factor)))


def complement(grid: Grid, pivot: Factor, plan: Plan) -> Operator | None:
    """`D - C A⁻¹ B`, by structure, or else formed if that is much less work than the whole."""
    (_, upper, lower, last), dtype = grid.blocks(), plan.dtype
    coupling = _coupling(upper, lower, pivot, plan)
    if coupling is None:
        size = len(grid.rest)
        iterates = plan.excess(last) or (
            grid.op.is_psd and size > CROSSOVER and not plan.logdet and size > len(grid.own) // 4
        )
        if iterates or 4 * len(grid.own) < size or plan.excess(upper):
            return None
        solved, _ = pivot.solve(upper._dense().astype(dtype), False)
        found: Operator = Dense(last._dense().astype(dtype) - lower._matmul(solved))
    else:
        found = last if isinstance(coupling, Zero) else last - coupling
    return at_least(found, Symmetry.PSD) if grid.op.is_psd else found


def _coupling(upper: Operator, lower: Operator, pivot: Factor, plan: Plan) -> Operator | None:
    """`C A⁻¹ B`, if it is zero, diagonal or of low rank."""
    (p, q), dtype = upper.matrix_shape, plan.dtype
    if isinstance(upper, Zero) or isinstance(lower, Zero):
        return Zero(q, q)
    if isinstance(pivot, DiagonalFactor) and is_diagonal(upper) and is_diagonal(lower):
        both = (diagonal_values(lower) * diagonal_values(upper)).astype(dtype)
        return diagonal_operator(quotient(*jnp.broadcast_arrays(both, pivot.divisor)), q)
    for side, other, factor in ((upper, lower, pivot), (lower, upper, TransposedFactor(p, pivot))):
        thin = as_thin(side if side is upper else transpose(side))
        if thin is not None and 2 * thin.rank <= min(p, q):
            outer, times = thin.outer(dtype), other._matmul if side is upper else other._rmatmul
            found = times(factor.solve(outer.u * outer.each_scale, False)[0]), outer.right
            return LowRank(*(found if side is upper else found[::-1]))
    return None


def _cholesky(view: View, plan: Plan) -> Made | None:
    leading = [grid for grid in grids(view) if grid.own.start == 0]
    return triangular.of_grid(leading[0], complement, plan) if leading else None


RULE = Rule(_factor, cholesky=_cholesky)

"""A 2 × 2 grid of blocks, by the Schur complement of a diagonal block that has structure."""

from typing import TypeGuard

import jax.numpy as jnp

from structops._core.derivatives import quotient
from structops._core.unchecked import unchecked
from structops.linalg._protocol.factor import Factor
from structops.linalg._protocol.plan import CROSSOVER, DENSE_ROWS, Made, Plan, Rule, of_type
from structops.linalg._protocol.report import Status
from structops.linalg._protocol.view import View
from structops.linalg._safeguards.verdicts import if_symmetric
from structops.linalg._structures.diagonal import DiagonalFactor, SingularFactor
from structops.linalg._structures.grid.schur import Grid, SchurFactor
from structops.linalg._structures.grid.triangle import TriangularGrid, TriangularGridFactor
from structops.linalg._structures.low_rank.cholesky import are_positive
from structops.linalg._structures.products import ProductFactor, TransposedFactor
from structops.linalg._structures.triangular import substitutes
from structops.operators import _simplify
from structops.operators._base import Operator, Symmetry, at_least, transpose
from structops.operators._composites.concatenated import Concatenated
from structops.operators._composites.scaled import diagonal_operator, diagonal_values, is_diagonal
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.low_rank import LowRank
from structops.operators._matrices.zero import Zero
from structops.operators._recognition.low_rank import as_thin

# Up to this size the dense fallback takes a second or less, so it is preferred to lost digits.
_STRICT_SIZE = 2 * CROSSOVER


def grids(view: View) -> list[Grid]:
    """The matrix with each of its two diagonal blocks as the pivot, the larger first."""
    op, blocks = view.op, view.core.blocks
    if blocks.count != 2 or len(op) <= DENSE_ROWS:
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
        pivot = inner.structured_factor(grid.blocks()[0])
        if not _is_exact(pivot):
            continue
        found = complement(grid, pivot, plan)
        rest = None if found is None else plan.replace(key=None).factor(found)
        if _is_exact(rest):
            fast = SchurFactor(grid, pivot, rest, plan.dtype, len(view.op) <= _STRICT_SIZE)
            return fast.with_fallback(plan.fallback(view.op, whole=True, iterate=True))
    return None


def _is_exact(factor: Factor | None) -> TypeGuard[Factor]:
    """Whether there is a factor, and no part of it iterates or is singular by its structure."""
    if factor is None or factor.is_iterative or isinstance(factor, SingularFactor):
        return False
    return all(map(_is_exact, factor.parts))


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
        solved, _ = unchecked(pivot.solve)(upper._dense().astype(dtype))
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
            found = times(unchecked(factor.solve)(outer.u * outer.each_scale)[0]), outer.right
            return LowRank(*(found if side is upper else found[::-1]))
    return None


def _cholesky(view: View, plan: Plan) -> Made | None:
    """`[[L, 0], [C L⁻ᵀ, cholesky(D - C A⁻¹ Cᵀ)]]`, if `L = cholesky(A)` follows structure."""
    leading = [grid for grid in grids(view) if grid.own.start == 0]
    if not leading:
        return None
    op, plan = view.op, plan.replace(throw=False, logdet=True)
    grid = leading[0]._replace(op=at_least(op, Symmetry.PSD))
    own, upper, lower, rest = grid.blocks()
    if (found := plan.structured_cholesky(own)) is None:
        return None
    first, report = found
    half = plan.factor(first)
    pivot: Factor = ProductFactor(len(own), (half, TransposedFactor(len(own), half)))
    schur = complement(grid, plan.factor(own) if is_diagonal(own) else pivot, plan)
    if schur is None:
        return None
    corner: Operator
    if isinstance(schur, Dense) and not plan.excess(upper):
        # As a Gram matrix, what is subtracted is symmetric and is free of `A`'s condition number.
        solved, _ = unchecked(half.solve)(upper._dense().astype(plan.dtype))
        corner, schur = Dense(solved.T), Dense(rest._dense() - solved.T @ solved)
    else:
        corner = _simplify.matmul(lower, transpose(plan.inverse(first)[0]))
    last, second = plan.cholesky(at_least(schur, Symmetry.PSD))
    if rest._has_cheap_entries:  # The complement alone can't tell that it is all rounding.
        lost = ~are_positive(last._diagonal().astype(plan.dtype), rest._diagonal())
        second = second.unless(lost, Status.NOT_POSITIVE)
    return TriangularGrid(first, corner, last, True), if_symmetric(
        op, report.then(second), plan.dtype
    )


def _factor_of_triangle(view: View, plan: Plan) -> Factor | None:
    op = view.core
    if not substitutes(view, plan):
        return None
    first, last = plan.factor(op.first), plan.factor(op.last)
    return TriangularGridFactor(len(op), first, op.corner, last, op.lower)


RULE = Rule(of_type(Concatenated), _factor, cholesky=_cholesky)
TRIANGLE_RULE = Rule(of_type(TriangularGrid), _factor_of_triangle)

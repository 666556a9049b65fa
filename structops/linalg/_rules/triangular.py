"""The Cholesky factors of low rank plus a diagonal and of a grid, and solves with those factors."""

from collections.abc import Callable

import jax.numpy as jnp

from structops.linalg._factors.base import Factor, constant
from structops.linalg._factors.composite import ProductFactor, TransposedFactor
from structops.linalg._factors.schur import Grid
from structops.linalg._krylov.factors import _is_asymmetric
from structops.linalg._plan import Plan
from structops.linalg._report import Report, Status, first_failure
from structops.linalg._routing import dispatch
from structops.linalg._routing.dispatch import Made, Rule
from structops.linalg._routing.thin import Outer
from structops.linalg._routing.view import View
from structops.linalg._solvers import Cholesky
from structops.linalg._triangular.grid import TriangularGrid, TriangularGridFactor
from structops.linalg._triangular.low_rank import (
    SemiseparableFactor,
    are_positive,
    low_rank_cholesky,
)
from structops.operators import _simplify
from structops.operators._base import Operator, Symmetry, at_least, transpose
from structops.operators._composites.scaled import is_diagonal
from structops.operators._matrices.dense import Dense


def of_low_rank(view: View, outer: Outer, plan: Plan) -> Made:
    """The factor of a matrix whose only terms are `outer` and the diagonal."""
    d = jnp.zeros(len(view.op)) if view.diagonal is None else view.diagonal._diagonal()
    lower, status = low_rank_cholesky(outer, d.astype(plan.dtype))
    report = Report.exact(status, plan.dtype)
    return lower, report if outer.v is None else _if_symmetric(view.op, report, plan)


def of_grid(
    grid: Grid, complement: Callable[[Grid, Factor, Plan], Operator | None], plan: Plan
) -> Made | None:
    """`[[L, 0], [C L⁻ᵀ, cholesky(D - C A⁻¹ Cᵀ)]]`, if `L = cholesky(A)` follows structure."""
    op, plan = grid.op, plan.replace(throw=False, logdet=True)
    grid = grid._replace(op=at_least(op, Symmetry.PSD))
    own, upper, lower, rest = grid.blocks()
    if (found := dispatch.structured_cholesky(own, plan)) is None:
        return None
    first, report = found
    half = dispatch.factor(first, plan)
    pivot: Factor = ProductFactor(len(own), (half, TransposedFactor(len(own), half)))
    schur = complement(grid, dispatch.factor(own, plan) if is_diagonal(own) else pivot, plan)
    if schur is None:
        return None
    corner: Operator
    if isinstance(schur, Dense) and not plan.excess(upper):
        # As a Gram matrix, what is subtracted is symmetric and is free of `A`'s condition number.
        solved, _ = half.solve(upper._dense().astype(plan.dtype), False)
        corner, schur = Dense(solved.T), Dense(rest._dense() - solved.T @ solved)
    else:
        corner = _simplify.matmul(lower, transpose(dispatch.inverse(first, plan)[0]))
    last, second = dispatch.cholesky(at_least(schur, Symmetry.PSD), plan)
    if rest._has_cheap_entries:  # The complement alone can't tell that it is all rounding.
        lost = ~are_positive(last._diagonal().astype(plan.dtype), rest._diagonal())
        second = second.then(Report.exact(first_failure((lost, Status.NOT_POSITIVE)), plan.dtype))
    return TriangularGrid(first, corner, last, True), _if_symmetric(op, report.then(second), plan)


def _if_symmetric(op: Operator, report: Report, plan: Plan) -> Report:
    if op.is_symmetric:
        return report
    asymmetric = _is_asymmetric(constant(op), plan.dtype)
    return report.after(first_failure((asymmetric, Status.NOT_SYMMETRIC)))


def _substitutes(view: View, plan: Plan) -> bool:
    return view.is_bare and not isinstance(plan.solver, Cholesky)


def _semiseparable(view: View, plan: Plan) -> Factor | None:
    return SemiseparableFactor(len(view.op), view.core) if _substitutes(view, plan) else None


def _grid(view: View, plan: Plan) -> Factor | None:
    op = view.core
    if not _substitutes(view, plan):
        return None
    first, last = dispatch.factor(op.first, plan), dispatch.factor(op.last, plan)
    return TriangularGridFactor(len(op), first, op.corner, last, op.lower)


SEMISEPARABLE_RULE = Rule(_semiseparable)
GRID_RULE = Rule(_grid)

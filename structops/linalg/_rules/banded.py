"""Sums and products of bands and diagonals: Cholesky's method or substitution, within the band."""

from structops.linalg._factors.base import Factor
from structops.linalg._plan import Plan
from structops.linalg._report import Report
from structops.linalg._routing import dispatch, general
from structops.linalg._routing.dispatch import Made, Rule
from structops.linalg._routing.view import View
from structops.linalg._sparse.band import (
    BandCholeskyFactor,
    BandTriangleFactor,
    as_triangle,
    band_cholesky,
    reach,
)
from structops.operators._base import Operator
from structops.operators._composites.product import Product


def _is_narrow(op: Operator, plan: Plan) -> bool:
    """Whether the band fits in memory, and leaves out enough to beat a dense method."""
    n, width = len(op), max(reach(op))
    pays = n <= general.FALLBACK_SIZE or 8 * width <= n or bool(plan.excess(op))
    return pays and not plan.excess(op, (n, width + 1))


def _factor(view: View, plan: Plan) -> Factor | None:
    op = view.op
    if _is_narrow(op, plan):
        if plan.needs_positive(op) or (plan.solver is None and op.is_psd):
            return BandCholeskyFactor(op, plan.dtype)
        if 0 in reach(op):
            return BandTriangleFactor(op, plan.dtype)
    by_factors = dispatch.row(Product).factor
    return by_factors(view, plan) if by_factors and isinstance(op, Product) else None


def _cholesky(view: View, plan: Plan) -> Made | None:
    if not _is_narrow(view.op, plan):
        return None
    columns, status = band_cholesky(view.op, plan.dtype)
    return as_triangle(columns), Report.exact(status, plan.dtype)


RULE = Rule(_factor, cholesky=_cholesky)

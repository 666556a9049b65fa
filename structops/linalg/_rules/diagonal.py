"""Diagonal matrices, and zero."""

from structops.linalg._factors.base import Factor
from structops.linalg._factors.direct import DiagonalFactor, divisor_status
from structops.linalg._plan import Plan
from structops.linalg._report import Report
from structops.linalg._routing import general
from structops.linalg._routing.dispatch import Made, Rule
from structops.linalg._routing.view import View
from structops.linalg._spectral.symmetric import Spectrum, clipped_sqrt, root_status
from structops.operators._base import symmetry, with_symmetry
from structops.operators._composites.scaled import diagonal_operator, diagonal_values
from structops.operators._matrices.diagonal import Identity


def _factor(view: View, plan: Plan) -> Factor:
    op = view.op
    return DiagonalFactor(len(op), diagonal_values(op).astype(plan.dtype), plan.needs_positive(op))


def _inverse(view: View, plan: Plan) -> Made:
    op, values = view.op, diagonal_values(view.op)
    report = Report.exact(divisor_status(values, plan.needs_positive(op)), plan.dtype)
    return with_symmetry(diagonal_operator(1 / values, len(op)), symmetry(op)), report


def _root(view: View, plan: Plan) -> Made:
    values = diagonal_values(view.op)
    report = Report.exact(root_status(values.astype(plan.dtype), 1), plan.dtype)
    return diagonal_operator(clipped_sqrt(values), len(view.op)), report


def _cholesky(view: View, plan: Plan) -> Made:
    values = diagonal_values(view.op)
    report = Report.exact(divisor_status(values, positive=True), plan.dtype)
    return diagonal_operator(clipped_sqrt(values), len(view.op)), report


def _spectrum(view: View, plan: Plan) -> Spectrum:
    values, vectors = view.op._diagonal().astype(plan.dtype), Identity(len(view.op), plan.dtype)
    return Spectrum(values, vectors, Report.exact(0, plan.dtype))


def _singular(view: View, plan: Plan) -> Factor | None:
    return general.singular(view.op, plan) if view.is_bare else None


RULE = Rule(_factor, _inverse, _root, _cholesky, _spectrum)
ZERO_RULE = Rule(_singular, spectrum=_spectrum)

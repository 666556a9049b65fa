"""A matrix with terms of low rank: Woodbury's identity, and decompositions within their range."""

import jax.numpy as jnp

from structops._core.derivatives import constant
from structops.linalg._numerics.eigenvectors import Ties
from structops.linalg._protocol.factor import Factor
from structops.linalg._protocol.plan import DENSE_ROWS, Made, Plan, Rule, Spectrum, of_type
from structops.linalg._protocol.report import Report
from structops.linalg._protocol.view import WOODBURY_SIZE, View
from structops.linalg._safeguards.verdicts import if_symmetric, root_status
from structops.linalg._structures.diagonal import singular
from structops.linalg._structures.low_rank.cholesky import (
    Semiseparable,
    SemiseparableFactor,
    low_rank_cholesky,
)
from structops.linalg._structures.low_rank.spectrum import low_rank_root, low_rank_spectrum
from structops.linalg._structures.low_rank.trend import TrendFactor
from structops.linalg._structures.low_rank.updated import UpdatedFactor
from structops.linalg._structures.low_rank.woodbury import WoodburyFactor
from structops.linalg._structures.roots import SpectralRoot, StructuredRoot
from structops.linalg._structures.series.factor import FilterFactor
from structops.linalg._structures.triangular import substitutes
from structops.operators._base import Symmetry, at_least, with_symmetry
from structops.operators._composites.scaled import is_diagonal
from structops.operators._recognition.low_rank import Outer, side_by_side
from structops.operators._recognition.series import has_one_time
from structops.operators._recognition.sparse import is_sparse


def _outer(view: View, plan: Plan) -> Outer:
    return side_by_side([term.outer(plan.dtype) for term in view.low_rank])


def _factor(view: View, plan: Plan) -> Factor | None:
    op, rest = view.op, view.without_low_rank()
    if rest is None:
        return singular(op, plan) if view.rank < len(op) else None
    if plan.solver is not None or len(op) <= WOODBURY_SIZE or not _is_worth_forming(view, plan):
        return None
    presumed = plan.needs_positive(op) and _all_presumed(view)
    if presumed:
        rest = at_least(rest, Symmetry.PSD)
    elif is_diagonal(rest):
        rest = with_symmetry(rest, Symmetry.SYMMETRIC)
    base = plan.replace(columns=plan.columns + view.rank).structured_factor(rest)
    if base is None or not view.rank:
        return base
    outer = _outer(view, plan)
    is_symmetric = outer.v is None and rest.is_symmetric
    kind = UpdatedFactor if is_symmetric and base.has_diagonal else WoodburyFactor
    if isinstance(base, FilterFactor) and has_one_time(base.op):
        base = base.with_fallback(None)  # The whole has one.
        kind = TrendFactor if outer.v is None else kind
    fast = kind(op, base, outer, presumed)
    # A sparse part is often singular by itself, as a Laplacian is, and its products are quick.
    iterate = is_sparse(rest)
    return fast.with_fallback(
        plan.fallback(op, whole=True, iterate=iterate) if view.terms else None
    )


def _all_presumed(view: View) -> bool:
    """Whether each term is taken to be PSD. A term is not if it was subtracted."""
    return all(term.op.is_psd for term in view.low_rank)


def _is_worth_forming(view: View, plan: Plan) -> bool:
    """Whether the factors are thin, and are stored already or fit in memory."""
    n, stored = len(view.op), all(term.is_stored for term in view.low_rank)
    return 2 * view.rank <= n and (stored or not plan.excess(view.op, (n, view.rank)))


def _root(view: View, plan: Plan) -> Made | None:
    op, shift = view.op, view.shift
    varying = view.diagonal is not None and shift is None
    if view.terms or varying or not view.rank or not _is_worth_forming(view, plan):
        return None
    stored = all(term.is_stored for term in view.low_rank)
    outer = _outer(view, plan)
    if outer.v is None and (not outer.scales.ndim or (stored and op.is_psd)):
        root, report = low_rank_root(outer, shift)
        return root if stored else StructuredRoot(op, root), report
    if len(op) <= DENSE_ROWS:
        return None
    values, vectors, report = plan.spectrum(constant(op))
    status = root_status(values, view.rank)
    return SpectralRoot(op, values, vectors), report.then(Report.exact(status, plan.dtype))


def _spectrum(view: View, plan: Plan) -> Spectrum | None:
    if view.terms or view.diagonal is not None or not view.rank:
        return None
    if not _is_worth_forming(view, plan):
        return None
    return low_rank_spectrum(view.op, _outer(view, plan).u, Ties(plan.all_vectors, view.op.is_psd))


def _cholesky(view: View, plan: Plan) -> Made | None:
    if view.terms or len(view.op) <= WOODBURY_SIZE or not _is_worth_forming(view, plan):
        return None
    if not view.rank:
        return None if view.diagonal is None else plan.cholesky(view.diagonal)
    outer = _outer(view, plan)
    d = jnp.zeros(len(view.op)) if view.diagonal is None else view.diagonal._diagonal()
    lower, status = low_rank_cholesky(outer, d.astype(plan.dtype))
    report = Report.exact(status, plan.dtype)
    return lower, report if outer.v is None else if_symmetric(view.op, report, plan.dtype)


def _factor_of_triangle(view: View, plan: Plan) -> Factor | None:
    return SemiseparableFactor(len(view.op), view.core) if substitutes(view, plan) else None


RULE = Rule(lambda view: bool(view.low_rank), _factor, None, _root, _cholesky, _spectrum)
TRIANGLE_RULE = Rule(of_type(Semiseparable), _factor_of_triangle)

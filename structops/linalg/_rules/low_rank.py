"""A matrix with terms of low rank: Woodbury's identity, and decompositions within their range."""

from structops.linalg._factors.base import Factor, constant
from structops.linalg._factors.woodbury import WoodburyFactor
from structops.linalg._markov.factor import MarkovFactor
from structops.linalg._markov.trend import TrendFactor
from structops.linalg._plan import Plan
from structops.linalg._report import Report
from structops.linalg._routing import dispatch, general
from structops.linalg._routing.dispatch import Made, Rule
from structops.linalg._routing.thin import Outer, side_by_side
from structops.linalg._routing.view import WOODBURY_SIZE, View
from structops.linalg._rules import triangular
from structops.linalg._spectral.low_rank import low_rank_root, low_rank_spectrum
from structops.linalg._spectral.root import SpectralRoot, StructuredRoot
from structops.linalg._spectral.symmetric import Spectrum, root_status
from structops.operators._base import Symmetry, at_least, with_symmetry
from structops.operators._composites.scaled import is_diagonal


def _outer(view: View, plan: Plan) -> Outer:
    return side_by_side([term.outer(plan.dtype) for term in view.low_rank])


def _factor(view: View, plan: Plan) -> Factor | None:
    op, rest = view.op, view.without_low_rank()
    if rest is None:
        return general.singular(op, plan) if view.rank < len(op) else None
    if plan.solver is not None or len(op) <= WOODBURY_SIZE or not _is_worth_forming(view, plan):
        return None
    presumed = plan.needs_positive(op) and _all_presumed(view)
    if presumed:
        rest = at_least(rest, Symmetry.PSD)
    elif is_diagonal(rest):
        rest = with_symmetry(rest, Symmetry.SYMMETRIC)
    base = dispatch.structured_factor(rest, plan.replace(columns=plan.columns + view.rank))
    if base is None or not view.rank:
        return base
    outer = _outer(view, plan)
    kind: type[WoodburyFactor] = WoodburyFactor
    if isinstance(base, MarkovFactor):  # It needs no fallback, since the whole has one.
        base = MarkovFactor(base.op, plan.dtype)
        kind = TrendFactor if outer.v is None else kind
    fast = kind(op, base, outer, presumed, plan.throw)
    return general.with_fallback(fast, plan, iterate=False) if view.terms else fast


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
    if len(op) <= general.FALLBACK_SIZE:
        return None
    values, vectors, report, _ = dispatch.spectrum(constant(op), plan)
    status = root_status(values, view.rank)
    return SpectralRoot(op, values, vectors), report.then(Report.exact(status, plan.dtype))


def _spectrum(view: View, plan: Plan) -> Spectrum | None:
    if view.terms or view.diagonal is not None or not view.rank:
        return None
    if not _is_worth_forming(view, plan):
        return None
    found = low_rank_spectrum(view.op, _outer(view, plan).u)
    return found._replace(as_array=not all(term.is_stored for term in view.low_rank))


def _cholesky(view: View, plan: Plan) -> Made | None:
    if view.terms or len(view.op) <= WOODBURY_SIZE or not _is_worth_forming(view, plan):
        return None
    if not view.rank:
        return None if view.diagonal is None else dispatch.cholesky(view.diagonal, plan)
    return triangular.of_low_rank(view, _outer(view, plan), plan)


RULE = Rule(_factor, root=_root, cholesky=_cholesky, spectrum=_spectrum)

"""When a sparse matrix is factorised as one: where the factor fits, and nothing else is quicker."""

import math

import numpy as np

from structops._core.arrays import MAX_BYTES, TooLargeError, format_bytes
from structops._core.tiles import Bound
from structops.linalg._numerics.sparse.graph import Graph
from structops.linalg._protocol.factor import Factor
from structops.linalg._protocol.plan import CROSSOVER, Plan, Rule
from structops.linalg._protocol.solvers import CG
from structops.linalg._protocol.view import View
from structops.linalg._safeguards.fallback import Fallback
from structops.linalg._structures.sparse.factor import OnlyDiagonalFactor, SparseFactor, pattern_of
from structops.operators._base import Operator
from structops.operators._composites.kronecker import Kronecker
from structops.operators._composites.product import Product, unbracketed
from structops.operators._composites.scaled import is_diagonal, unscaled
from structops.operators._matrices.sparse import Sparse
from structops.operators._recognition.sparse import has_one_design, has_sparse_part, is_band, reach

SPARSE_ROWS = 512  # Up to this size a dense method has finished before this one is compiled.
_NARROW = 32  # A band of this half-width is quicker row by row.
_LARGEST_EIGH = 1024  # Up to this size of its factors, a Kronecker sum is quicker by eigenvectors.
# The most flops for each entry of the matrix that are spent where CG could serve.
_FOR_A_SOLVE, _FOR_AN_ESTIMATE = 2e4, 2e5
_QUICK_ORDERING = 20_000  # Past this many rows, a hopeless pattern is found without ordering it.


def excess(graph: Graph, plan: Plan) -> str | None:
    """Why the factor is too large, if it is. Only the pattern is read."""
    limit, each = plan.max_bytes or MAX_BYTES, math.prod(plan.batch) * plan.dtype.itemsize
    size = graph.fill * each
    if size <= limit:
        layout = graph.layout
        size = layout.stored * each + 4 * layout.largest * plan.dtype.itemsize
        if size <= limit and layout.stored < 2**31:
            return None
    return (
        f"the sparse factor has {graph.fill:,} entries, and would take at least "
        f"{format_bytes(size)} of memory, above the limit of {format_bytes(limit)} or 2³¹ numbers"
    )


def is_worthwhile(graph: Graph, plan: Plan) -> bool:
    """Whether the factor fits, and does not cost far more than CG where that would serve."""
    if plan.sparse is not None:
        if why := excess(graph, plan):
            raise TooLargeError(
                f"Sparse Cholesky is refused: {why}. Raise it with "
                "so.SparseCholesky(op, max_bytes=...), or use CG; for a logdet, CG with key=."
            )
        return True
    budget: float = (graph.n + 2 * len(graph.edges)) * max(plan.columns, 1)
    if plan.logdet and plan.key is not None:
        budget *= _FOR_AN_ESTIMATE
    else:
        budget *= math.inf if plan.logdet or plan.kept else _FOR_A_SOLVE
    is_slow = graph.n > _QUICK_ORDERING and len(graph.edges) > 1.25 * graph.n  # Not nearly a tree.
    if budget < math.inf and is_slow and graph.breadth**3 / 3 > budget:
        return False
    return graph.flops <= budget and not excess(graph, plan)


def _may_be_diagonal(term: Operator) -> bool:
    """Whether it is a product like `Z.T @ W @ Z`, where no row of `Z` need have two entries."""
    first, *rest = unbracketed(term)[1]
    return bool(rest) and not (isinstance(first, Sparse) and len(first.values) > first.shape[1])


def _is_worth_a_guess(view: View, plan: Plan) -> bool:
    """Whether to try a symmetric matrix that is not declared PSD, with a fallback.

    `Q + A.T @ W @ A` nearly always is. For others the try must be cheap beside what it may spare,
    and a wrong one must not cost an LU for each solve.
    """
    op, others = view.op, [term for term in view.terms if not term.is_psd]
    if len(op) <= CROSSOVER:
        return False
    is_like_gram = lambda term: term.is_symmetric or (term is not op and has_one_design(term))
    if others and all(isinstance(unscaled(x), Product) and is_like_gram(x) for x in others):
        return True
    return op.is_symmetric and ((plan.logdet and not plan.kept) or bool(plan.excess(op)))


def factor(view: View, plan: Plan) -> Factor | None:
    op, n, is_asked = view.op, len(view.op), plan.sparse is not None
    if plan.solver is not None or not _applies(view):
        return None
    is_tried = is_asked or (n > SPARSE_ROWS if op.is_psd else _is_worth_a_guess(view, plan))
    if not (is_tried or all(map(_may_be_diagonal, view.terms))):
        return None
    if (pattern := pattern_of(op)) is None:
        return None
    if not len(pattern.graph.edges):
        return OnlyDiagonalFactor(op, pattern, plan.dtype, plan.needs_positive(op))
    if not (is_tried and is_worthwhile(pattern.graph, plan)):
        return None
    if not is_asked and pattern.graph.flops > n**3 / 12 and not plan.excess(op):
        return None  # The factor is nearly full, and LAPACK is quicker.
    found = SparseFactor(op, pattern, plan.dtype)
    if not (is_asked or op.is_psd):
        return found.with_fallback(plan.fallback(op, whole=True, iterate=True))
    if is_asked or plan.logdet or plan.kept:
        return found
    return found.with_fallback(
        Fallback("CG", Bound(_by_cg, type(plan), plan.dtype), None, False, True)
    )


def _by_cg(planner: type[Plan], dtype: np.dtype, op: Operator, key: None) -> Factor:
    """It solves a singular system that has a solution, as one with a Laplacian often is."""
    return planner.of(dtype, False, CG()).factor(op)


def _applies(view: View) -> bool:
    return view.is_a(Operator) and any(map(has_sparse_part, view.terms))


def _early(view: View, plan: Plan) -> Factor | None:
    cores = list(map(unscaled, view.terms))
    if all(map(is_band, cores)):
        width = max(reach(view.op))
        if width <= _NARROW or not (plan.sparse or view.op.is_psd) or plan.solver is not None:
            return None
        pattern = pattern_of(view.op)
        is_quicker = pattern is not None and 4 * len(pattern.graph.edges) < width * len(view.op)
    else:
        is_sum = not isinstance(view.op, Kronecker) and all(isinstance(x, Kronecker) for x in cores)
        sizes = (max(f.shape) for core in cores for f in core.factors if not is_diagonal(f))
        is_quicker = is_sum and (plan.sparse is not None or max(sizes, default=0) > _LARGEST_EIGH)
    return factor(view, plan) if is_quicker else None


EARLY_RULE, RULE = Rule(_applies, _early), Rule(_applies, factor)

"""When a sparse matrix is factorised as one: where the factor fits, and nothing else is quicker."""

import math

from structops._core.arrays import MAX_BYTES, TooLargeError, format_bytes
from structops.linalg._numerics.sparse.graph import Graph
from structops.linalg._protocol.factor import Factor
from structops.linalg._protocol.plan import Plan, Rule
from structops.linalg._protocol.view import View
from structops.linalg._structures.sparse.factor import OnlyDiagonalFactor, SparseFactor, pattern_of
from structops.operators._base import Operator
from structops.operators._composites.kronecker import Kronecker
from structops.operators._composites.product import Product
from structops.operators._composites.scaled import is_diagonal, unscaled
from structops.operators._recognition.sparse import has_sparse_part, is_band, reach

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
    budget = (graph.n + 2 * len(graph.edges)) * max(plan.columns, 1)
    if plan.logdet and plan.key is not None:
        budget *= _FOR_AN_ESTIMATE
    else:
        budget *= math.inf if plan.logdet or plan.kept else _FOR_A_SOLVE
    is_slow = graph.n > _QUICK_ORDERING and len(graph.edges) > 1.25 * graph.n  # Not nearly a tree.
    if budget < math.inf and is_slow and graph.breadth**3 / 3 > budget:
        return False
    return graph.flops <= budget and not excess(graph, plan)


def factor(view: View, plan: Plan) -> Factor | None:
    op, n = view.op, len(view.op)
    definite, is_asked = plan.sparse is not None or op.is_psd, plan.sparse is not None
    may_be_diagonal = all(isinstance(unscaled(term), Product) for term in view.terms)
    is_tried = may_be_diagonal or (definite and (is_asked or n > SPARSE_ROWS))
    if plan.solver is not None or not is_tried or not _applies(view):
        return None
    if (pattern := pattern_of(op)) is None:
        return None
    graph = pattern.graph
    if not len(graph.edges):
        return OnlyDiagonalFactor(op, pattern, plan.dtype, plan.needs_positive(op))
    if not is_asked and (not definite or n <= SPARSE_ROWS):
        return None
    if not is_worthwhile(graph, plan):
        return None
    if not is_asked and graph.flops > n**3 / 12 and not plan.excess(op):
        return None  # The factor is nearly full, and LAPACK is quicker.
    return SparseFactor(op, pattern, plan.dtype)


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

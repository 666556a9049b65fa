"""Products of square matrices, transposes, and the triangles that products are often made of."""

from jaxtyping import Array

from structops.linalg._factors.base import Factor
from structops.linalg._factors.composite import ProductFactor, TransposedFactor
from structops.linalg._factors.direct import TriangularFactor
from structops.linalg._plan import Plan
from structops.linalg._routing import dispatch
from structops.linalg._routing.dispatch import Rule
from structops.linalg._routing.view import View
from structops.linalg._solvers import Cholesky
from structops.operators._base import Operator, transpose
from structops.operators._composites.transposed import Transposed
from structops.operators._matrices.triangular import Triangular


def _triangular(view: View, plan: Plan) -> Factor | None:
    op = view.core
    if not view.is_bare or isinstance(plan.solver, Cholesky):
        return None
    return TriangularFactor(len(op), Triangular(op.a.astype(plan.dtype), op.lower))


def _product(view: View, plan: Plan) -> Factor | None:
    op = view.core
    if not view.is_bare or plan.solver is not None or any(f.shape != op.shape for f in op.factors):
        return None
    plan = plan.replace(chained=True)
    factors = (dispatch.factor(f, plan.part(i)) for i, f in enumerate(op.factors))
    return ProductFactor(len(op), tuple(factors))


def _transposed(view: View, plan: Plan) -> Factor | None:
    inner = dispatch.structured_factor(view.core.op, plan) if view.is_bare else None
    return None if inner is None else TransposedFactor(len(view.op), inner)


def _equal_transposed(op: Transposed, plan: Plan) -> tuple[Operator, Array] | None:
    found = dispatch.equal(op.op, plan)
    return None if found is None else (transpose(found[0]), found[1])


RULE = Rule(_product)
TRIANGULAR_RULE = Rule(_triangular)
TRANSPOSED_RULE = Rule(_transposed, equal=_equal_transposed)

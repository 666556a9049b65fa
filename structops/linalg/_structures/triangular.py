"""A stored triangle, by substitution."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops.linalg._numerics import lapack
from structops.linalg._numerics.norms import non_finite
from structops.linalg._protocol.factor import Factor, Method
from structops.linalg._protocol.plan import Plan, Rule, of_type
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._protocol.solvers import Cholesky
from structops.linalg._protocol.view import View
from structops.linalg._safeguards.check import Rounding
from structops.linalg._safeguards.guarded import Guarded
from structops.linalg._structures.diagonal import DiagonalFactor
from structops.operators._matrices.triangular import Triangular


class TriangularFactor(Guarded):
    op: Triangular

    def method(self) -> Method:
        return Method("triangular substitution", self.size**2)

    def _raw(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        return lapack.solve_triangular(self.op.a, b, lower=self.op.lower, transposed=transposed)

    def _rounding(self) -> Rounding:
        return Rounding(
            first_failure(
                (non_finite(self.op._dense()), Status.NON_FINITE),
                (jnp.any(jnp.diagonal(self.op.a) == 0), Status.SINGULAR),
            )
        )

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        return triangle_logdet(jnp.diagonal(self.op.a), self.status())


def triangle_logdet(d: Float[Array, " n"], status: Int[Array, ""]) -> tuple[Array, Report]:
    """That of any triangle with the diagonal `d`."""
    return DiagonalFactor(len(d), d, False).logdet()[0], Report.exact(status, d.dtype)


def substitutes(view: View, plan: Plan) -> bool:
    """Whether a triangular core is solved as one."""
    return view.is_bare and not isinstance(plan.solver, Cholesky)


def _factor(view: View, plan: Plan) -> Factor | None:
    op = view.core
    if not substitutes(view, plan):
        return None
    return TriangularFactor(len(op), Triangular(op.a.astype(plan.dtype), op.lower))


RULE = Rule(of_type(Triangular), _factor)

"""Vecchia's approximation and its inverse, each of which solves by the other's product."""

import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from structops._core.derivatives import constant
from structops.linalg._numerics.neighbors.conditionals import errors
from structops.linalg._protocol.factor import Factor, Method, Quadratic
from structops.linalg._protocol.plan import Made, Plan, Rule, of_type
from structops.linalg._protocol.report import Report
from structops.linalg._protocol.view import View
from structops.linalg._safeguards.verdicts import divisor_status, error_bar
from structops.linalg._structures.vecchia.entries import triangles
from structops.linalg._structures.vecchia.matrix import Conditioned, Covariance, Precision, Vecchia
from structops.operators._base import symmetry, with_symmetry
from structops.operators._composites.scaled import Scaled
from structops.operators._composites.sum import Sum

_FEW_COLUMNS = 2  # With more, it is quicker to store the weights.


class VecchiaFactor(Factor):
    op: Conditioned
    prior: Float[Array, " n"] | None  # The approximated diagonal, where `op` was made from one.

    @property
    def inverse(self) -> Conditioned:
        """The inverse of `op`, with 1 in place of a variance of 0."""
        kind = Precision if isinstance(self.op, Covariance) else Covariance
        return kind(self.op.innovations, jnp.where(self.op.variances == 0, 1, self.op.variances))

    def method(self) -> Method:
        m = self.op.innovations.weights.shape[-2]
        return Method(f"Vecchia's sparse factor, with {m:,} neighbours", 4 * m * self.size)

    def status(self) -> Int[Array, ""]:
        return divisor_status(self.op.variances, True)

    def solve(self, b: Float[Array, "n k"]) -> tuple[Float[Array, "n k"], Report]:
        return self.inverse._matmul(b), Report.exact(self.status(), b.dtype)

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        value = jnp.sum(jnp.log(jnp.abs(self.inverse.variances)))
        sign = 1 if isinstance(self.op, Covariance) else -1
        report = Report.exact(self.status(), value.dtype)
        if self.prior is not None:
            b, own = self.op.innovations, self.prior
            sizes = own + jnp.sum(b.weights**2 * own[b.indices], axis=0)
            report = report._replace(stderr=_error_bar(sizes, self.inverse.variances))
        return sign * value, report

    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        """As a sum of squares, which can't cancel and takes half a solve."""
        b, variances = self.op.innovations, self.inverse.variances[:, None]
        if isinstance(self.op, Covariance):
            squares = b.times(y) ** 2 / variances
        else:
            squares = b.solve(y, transposed=True) ** 2 * variances
        return self._with_logdet(squares.sum(axis=0), *self.solve(y), logdet)


class LikelihoodFactor(VecchiaFactor):
    """For one call, which computes the weights in `op` only if it needs more than a likelihood."""

    source: Vecchia

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        found = self.quadratic(jnp.zeros((self.size, 0), self.op.dtype), True)
        return found.logdet, found.report

    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        if y.shape[1] > _FEW_COLUMNS or y.dtype != self.op.dtype:
            return VecchiaFactor(self.size, self.op, self.prior).quadratic(y, logdet)
        missed, variances, sizes = errors(
            Partial(triangles, self.source.op), self.source.indices, y
        )
        report = Report.exact(divisor_status(variances, True), y.dtype)
        variances = jnp.where(variances == 0, 1, jnp.abs(variances))
        value = jnp.sum(jnp.log(variances)) if logdet else jnp.zeros((), y.dtype)
        report = report._replace(stderr=_error_bar(sizes, variances)) if logdet else report
        inv_quad = jnp.sum(missed**2 / variances[:, None], axis=0)
        return Quadratic(inv_quad, value, self.solve(y)[0], report)


def _error_bar(sizes: Float[Array, " n"], variances: Float[Array, " n"]) -> Float[Array, ""]:
    """On a regular grid every variance is rounded alike, so the errors add up."""
    rounding = jnp.finfo(variances.dtype).eps * jnp.sum(constant(sizes) / constant(variances))
    return error_bar(0, rounding, len(sizes))


def _stored(view: View) -> Conditioned:
    return view.core._stored() if isinstance(view.core, Vecchia) else view.core


def _factor(view: View, plan: Plan) -> Factor | None:
    if plan.solver is not None or view.is_multiple:
        return None
    if view.diagonal is not None and not isinstance(view.core, Vecchia):
        return None
    if view.diagonal is not None:  # Otherwise each step of CG would compute the weights again.
        term = _stored(view) if view.terms[0] is view.core else Scaled(_stored(view), view.scale)
        whole = with_symmetry(Sum([term, view.diagonal]), symmetry(view.op))
        return plan.factor(whole)
    if not isinstance(view.core, Vecchia):
        return VecchiaFactor(len(view.op), view.core, None)
    parts = len(view.op), _stored(view), view.core.op._diagonal()
    return VecchiaFactor(*parts) if plan.kept else LikelihoodFactor(*parts, view.core)


def _inverse(view: View, plan: Plan) -> Made | None:
    if not view.is_bare or plan.solver is not None:
        return None
    found = VecchiaFactor(len(view.op), _stored(view), None)
    return found.inverse, Report.exact(found.status(), plan.dtype)


RULE = Rule(of_type(Vecchia | Conditioned), _factor, _inverse)

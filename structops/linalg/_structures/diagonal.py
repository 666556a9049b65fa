"""Diagonal matrices, and zero."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops._core.derivatives import clipped_sqrt, quotient
from structops.linalg._numerics.dense import steep_sqrt
from structops.linalg._protocol.factor import Factor, Method
from structops.linalg._protocol.plan import Made, Plan, Rule, Spectrum, of_type
from structops.linalg._protocol.report import Report
from structops.linalg._protocol.view import View
from structops.linalg._safeguards.verdicts import divisor_status, root_status
from structops.operators._base import Operator, symmetry, with_symmetry
from structops.operators._composites.scaled import diagonal_operator, diagonal_values
from structops.operators._matrices.diagonal import Identity
from structops.operators._matrices.zero import Zero


class DiagonalFactor(Factor):
    """`d` is the diagonal, or its one value."""

    d: Float[Array, "*n"]
    positive: bool = eqx.field(static=True)

    @property
    def divisor(self) -> Float[Array, "*n"]:
        """With 1 for 0. It is a sum, so that a failure's gradient of NaN reaches `d`."""
        return self.d + (self.d == 0).astype(self.d.dtype)

    def method(self) -> Method:
        return Method("diagonal", self.size)

    def status(self) -> Int[Array, ""]:
        return divisor_status(self.d, self.positive)

    def solve(self, b: Float[Array, "n k"]) -> tuple[Float[Array, "n k"], Report]:
        x = quotient(b, self.divisor[..., None].astype(b.dtype))
        return x, Report.exact(self.status(), b.dtype)

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        logs = jnp.log(jnp.abs(self.divisor))
        value = logs.sum() if logs.ndim else float(self.size) * logs
        return value, Report.exact(self.status(), value.dtype)


class SingularFactor(DiagonalFactor):
    """The factor of a matrix whose structure makes it singular."""

    def __init__(self, size: int, dtype: Any, positive: bool) -> None:
        self.size, self.d, self.positive = size, jnp.zeros((), dtype), positive

    def method(self) -> Method:
        return Method("none: singular by its structure", 0)


def singular(op: Operator, plan: Plan) -> Factor:
    return SingularFactor(len(op), plan.dtype, plan.needs_positive(op))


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
    return diagonal_operator(steep_sqrt(values), len(view.op)), report


def _cholesky(view: View, plan: Plan) -> Made:
    values = diagonal_values(view.op)
    report = Report.exact(divisor_status(values, positive=True), plan.dtype)
    return diagonal_operator(clipped_sqrt(values), len(view.op)), report


def _spectrum(view: View, plan: Plan) -> Spectrum:
    values, vectors = view.op._diagonal().astype(plan.dtype), Identity(len(view.op), plan.dtype)
    return Spectrum(values, vectors, Report.exact(0, plan.dtype))


def _singular(view: View, plan: Plan) -> Factor | None:
    return singular(view.op, plan) if view.is_bare else None


RULE = Rule(
    lambda view: not (view.terms or view.low_rank),
    _factor,
    _inverse,
    _root,
    _cholesky,
    _spectrum,
)
ZERO_RULE = Rule(of_type(Zero), _singular, spectrum=_spectrum)

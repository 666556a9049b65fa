"""Products of square matrices, scales and transposes, and what all composites share."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from structops._core.derivatives import constant
from structops.linalg._protocol.factor import Factor, Found, Method
from structops.linalg._protocol.plan import Plan, Rule, of_type
from structops.linalg._protocol.report import Report, first_failure
from structops.linalg._protocol.view import View
from structops.linalg._safeguards.check import Residual, Rounding, check
from structops.linalg._safeguards.guarded import Guarded
from structops.linalg._safeguards.verdicts import SOLVES_ONLY
from structops.linalg._structures.diagonal import DiagonalFactor
from structops.operators import _simplify
from structops.operators._base import Operator, transpose
from structops.operators._composites.gram import Gram
from structops.operators._composites.product import Product
from structops.operators._composites.scaled import is_diagonal
from structops.operators._composites.transposed import Transposed


class Composite(Factor):
    """A factor that hands each solve on to its parts."""


def solve_from(
    factor: Factor, b: Float[Array, "n k"], guess: Float[Array, "n k"] | None = None
) -> Found:
    """`factor.solve(b)`. It starts from `guess` if its `solve` has a use for one."""
    takes_guess = guess is not None and getattr(factor, "takes_guess", False)
    return factor.solve(b, guess) if takes_guess else factor.solve(b)  # type: ignore[call-arg]


class Chain(Composite):
    """Its `factors` solve one after another."""

    factors: tuple[Factor, ...]

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        """Each factor's counts once for each time that its size goes into the whole's."""
        values, reports = [], []
        for factor in self.factors:
            value, report = factor.logdet()
            values.append(value * float(self.size // factor.size))
            reports.append(report.times(self.size // factor.size))
        return functools.reduce(jnp.add, values), in_turn(reports)


class ProductFactor(Chain):
    """`(A B)⁻¹ = B⁻¹ A⁻¹`, for square factors."""

    takes_guess: ClassVar[bool] = True

    def method(self) -> Method:
        return Method("product, factor by factor", 0)

    def solve(self, b: Float[Array, "n k"], guess: Float[Array, "n k"] | None = None) -> Found:
        reports = []
        for i, factor in enumerate(self.factors, 1):
            b, report = solve_from(factor, b, guess if i == len(self.factors) else None)
            reports.append(report)
        return b, in_turn(reports)


class ScaledFactor(ProductFactor):
    """The first of its two factors is a number."""

    @property
    def has_diagonal(self) -> bool:
        return self.factors[1].has_diagonal

    def inverse_diagonal(self) -> Found:
        return self._divided(*self.factors[1].inverse_diagonal())

    def has_forms(self, cross: Operator) -> bool:
        return self.factors[1].has_forms(cross)

    def column_forms(self, cross: Operator) -> Found:
        return self._divided(*self.factors[1].column_forms(cross))

    def inverse_root(self, z: Float[Array, "n k"]) -> Found | None:
        scale: Any = self.factors[0]
        if (found := self.factors[1].inverse_root(z)) is None:
            return None
        return found[0] / jnp.sqrt(scale.divisor), found[1].after(scale.status())

    def _divided(self, forms: Array, report: Report) -> Found:
        scale: Any = self.factors[0]
        return forms / scale.divisor, report.after(scale.status())


class TransposedFactor(Composite):
    """The transpose of `factor`'s matrix. Its solve is the pullback of `factor`'s."""

    factor: Factor

    def method(self) -> Method:
        return Method("transposed", 0)

    def solve(self, b: Float[Array, "n k"]) -> tuple[Float[Array, "n k"], Report]:
        # An iteration checks its own pullback. A direct method that is in doubt is judged on `b`.
        at = jnp.zeros_like(b) if self.factor.is_iterative else constant(b)
        _, pullback, report = jax.vjp(self.factor.solve, at, has_aux=True)
        return pullback(b)[0], report

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        return self.factor.logdet()


def in_turn(reports: Iterable[Report]) -> Report:
    return functools.reduce(Report.then, reports)


def check_whole(factor: Factor, report: Report, b: Array, product: Callable[[], Array]) -> Report:
    """`report` on a solve, which with a singular factor must show the whole matrix's residual.

    Each factor's own may be small, and still be magnified without bound by the others.
    """
    if not (statuses := _chained_statuses(factor, False)):
        return report
    cause: Any = functools.reduce(jnp.maximum, (jnp.max(status, initial=0) for status in statuses))
    known = Rounding(jnp.where(cause != 0, SOLVES_ONLY, 0), cause)
    return report.then(check(b, lambda: Residual(b - product()), known))


def _chained_statuses(factor: Factor, chained: bool) -> list[Array]:
    """Those of the parts that solve though singular, and do so in turn with another part."""
    if not isinstance(factor, Composite):
        is_lenient = isinstance(factor, Guarded) and factor.serves_singular
        return [factor.status()] if chained and is_lenient else []
    if isinstance(factor, Chain):
        chained |= sum(not isinstance(part, DiagonalFactor) for part in factor.factors) > 1
    return [status for part in factor.parts for status in _chained_statuses(part, chained)]


def _product(view: View, plan: Plan) -> Factor | None:
    op = view.core
    if not view.is_bare or plan.solver is not None or any(f.shape != op.shape for f in op.factors):
        return None
    plan = plan.replace(chained=True)
    factors = (plan.part(i).factor(f) for i, f in enumerate(op.factors))
    return ProductFactor(len(op), tuple(factors))


def _equal_product(op: Product, plan: Plan) -> tuple[Operator, Array] | None:
    """`so.gram` keeps the root of a diagonal."""
    if not (isinstance(op, Gram) and op.middle is None and is_diagonal(op.op)):
        return None
    return _simplify.matmul(op.op, op.op), first_failure()


def _transposed(view: View, plan: Plan) -> Factor | None:
    inner = plan.structured_factor(view.core.op) if view.is_bare else None
    return None if inner is None else TransposedFactor(len(view.op), inner)


def _equal_transposed(op: Transposed, plan: Plan) -> tuple[Operator, Array] | None:
    found = plan.equal(op.op)
    return None if found is None else (transpose(found[0]), found[1])


RULE = Rule(of_type(Product), _product, equal=_equal_product)
TRANSPOSED_RULE = Rule(of_type(Transposed), _transposed, equal=_equal_transposed)

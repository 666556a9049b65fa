"""Factors that rest on a user's rule, and so are checked against the operator's own products."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from structops._core.derivatives import constant
from structops.linalg._numerics.norms import non_finite, probe, relative_norm, rounding_level
from structops.linalg._protocol.factor import Factor, Method, Quadratic, product_flops
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._safeguards.check import accepts
from structops.operators._base import Operator


def agreement(op: Operator, equal: Operator, dtype: Any) -> Int[Array, ""]:
    """The status of the claim that two operators are one matrix, from a product with each."""
    z = probe(len(op), dtype)[:, None]
    expected, found = (constant(one)._matmul(z) for one in (op, equal))
    differs = ~(relative_norm(found - expected, expected)[0] <= 3 * jnp.finfo(dtype).eps ** 0.5)
    return first_failure((non_finite(expected), Status.NON_FINITE), (differs, Status.WRONG_RULE))


class VerifiedFactor(Factor):
    """The factor of an equal operator. `outcome` is the status of the claim that it is equal."""

    factor: Factor
    outcome: Int[Array, ""]

    def method(self) -> Method:
        return Method("a registered rule", 0)

    def status(self) -> Int[Array, ""]:
        return jnp.where(self.outcome != 0, self.outcome, self.factor.status())

    def solve(self, b: Float[Array, "n k"]) -> tuple[Float[Array, "n k"], Report]:
        x, report = self.factor.solve(b)
        return x, report.after(self.outcome)

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        value, report = self.factor.logdet()
        return value, report.after(self.outcome)

    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        found = self.factor.quadratic(y, logdet)
        return found._replace(report=found.report.after(self.outcome))


class CustomFactor(Factor):
    """A user's own object with `solve` and `logdet`, for the matrix `op`.

    Every solve is checked by its residual. Nothing can check the log-determinant itself, so that
    is accepted if a solve is right.
    """

    custom: Any
    op: Operator

    def method(self) -> Method:
        name = f"a registered rule, by {type(self.custom).__name__}.solve, of unknown cost"
        return Method(name, product_flops(self.op))

    def status(self) -> Int[Array, ""]:
        return constant(self).solve(probe(self.size, self.op.dtype)[:, None])[1].status

    def solve(self, b: Float[Array, "n k"]) -> tuple[Float[Array, "n k"], Report]:
        x = self._shaped("solve", self.custom.solve(b), b.shape).astype(b.dtype)
        op, fixed, b = constant((self.op, x, b))
        residual = relative_norm(b - op._matmul(fixed), b)
        # Products with the solution's entries, in other signs, show how large its rounding is.
        rounding = relative_norm(op._matmul(fixed * probe(self.size, b.dtype)[:, None]), b)
        eps = float(jnp.finfo(b.dtype).eps)
        allowed = jnp.maximum(
            min(30 * eps**0.5, 1e-3), 10 * rounding_level(self.size, b.dtype) * rounding
        )
        report = Report.exact(first_failure((non_finite(fixed), Status.OVERFLOW)), b.dtype)
        return x, report.unless(~accepts(residual=residual, allowed=allowed), Status.WRONG_RULE)

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        value = self._shaped("logdet", self.custom.logdet(), ())
        return value, Report.exact(self.status(), value.dtype)

    def _shaped(self, method: str, value: Any, shape: tuple[int, ...]) -> Array:
        value = jnp.asarray(value)
        if value.shape != shape:
            raise ValueError(
                f"{type(self.custom).__name__}.{method} must return shape {shape}, but returned "
                f"{value.shape}."
            )
        return value

    @property
    def _strong_dtype(self) -> np.dtype | None:
        return self.op._strong_dtype

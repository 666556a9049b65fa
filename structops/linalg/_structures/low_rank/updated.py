"""The inverse's diagonal and a kernel's moments, where the base of Woodbury's identity has them."""

from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from structops.kernels._choice import one_of
from structops.kernels._features import split_finite
from structops.linalg._protocol.factor import Factor, Found
from structops.linalg._safeguards.guarded import backed
from structops.linalg._structures.low_rank.woodbury import WoodburyFactor
from structops.operators._base import Operator, transpose
from structops.operators._composites.scaled import unscaled
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.kernel import Kernel
from structops.operators._recognition.low_rank import split_thin


class UpdatedFactor(WoodburyFactor):
    """`V` is `U`, and the base is quicker with each of these than solves are."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)

    @property
    def has_diagonal(self) -> bool:
        return True

    @backed
    def inverse_diagonal(self) -> Found:
        found, report = self.base.inverse_diagonal()
        return found - self._correction(self.left), self.report.then(report)

    def has_forms(self, cross: Operator) -> bool:
        if type(kernel := unscaled(cross)) is not Kernel:
            return False
        rest, _ = split_finite(kernel.k, one_of(kernel.x), self.size // 2)
        return rest is not None and self.base.has_forms(eqx.tree_at(lambda c: c.k, kernel, rest))

    @backed
    def column_forms(self, cross: Operator) -> Found:
        rest: Any
        rest, thin = split_thin(cross)
        found, report = self.base.column_forms(rest)
        found -= self._correction(transpose(rest)._matmul(self.left))
        if thin is not None:
            outer = thin.outer(found.dtype)
            (solved, second), weights = self.solve(outer.u), outer.right * outer.each_scale
            partners = 2 * transpose(rest)._matmul(solved) + weights @ (outer.u.T @ solved)
            found, report = found + jnp.sum(weights * partners, axis=1), report.then(second)
        return found, self.report.then(report)

    def _correction(self, seen: Float[Array, "m r"]) -> Float[Array, " m"]:
        """What the low-rank term takes from the forms of columns `b`, given `bᵀ B⁻¹ U`."""
        return jnp.sum(seen * self.scales * self.capacitance.solve(seen.T).T, axis=1)

    def _parts_of(self, cross: Operator) -> tuple[Any, Operator, Float[Array, "m r"]]:
        """The rest of `cross` and of the prior, and what that fails to predict of the features."""
        rest, thin = cast(Any, split_thin(cross))
        unmet = thin.outer(self.dtype).right - transpose(rest)._matmul(self.left)
        return rest, Kernel._of(rest.k, rest._y), unmet

    @backed
    def conditional_variance(self, cross: Operator, prior: Float[Array, " m"]) -> Found:
        """Those of the base, plus what the weights of the low-rank term leave uncertain."""
        rest, own, unmet = self._parts_of(cross)
        found, report = self.base.conditional_variance(rest, own._diagonal().astype(prior.dtype))
        return found + self._correction(unmet), self.report.then(report)

    def conditional_product(
        self, cross: Operator, prior: Operator, apply: Callable[[Operator], Array]
    ) -> Found | None:
        if not self.has_forms(cross):
            return None
        rest, own, unmet = self._parts_of(cross)
        b = apply(rest)
        x, report = self.base.solve(b)
        mean, smoothed = self.base.conditional_mean(rest, b, lambda: x)
        weights = self.scales[:, None] * self.capacitance.solve(apply(Dense(unmet.T)))

        def instead(factor: Factor, cross: Operator, b: Array, prior: Array) -> Found:
            x, report = factor.solve(b)
            return prior - transpose(cross)._matmul(x), report

        found = apply(own) - mean + unmet @ weights, self.report.then(smoothed or report)
        return self._or_else(*found, instead, cross, apply(cross), apply(prior))

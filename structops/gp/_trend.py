"""Predictions in which the weights of a low-rank term come from Woodbury's small system.

The usual formulas reach them as a difference of terms that have the size of the prior's variance,
which is vast for a line through the year 2000. See section 2.7 of Rasmussen and Williams (2006).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from structops.gp._series import filter_of, smooths_means
from structops.linalg._factorization import Factorization
from structops.linalg._factors.base import checked
from structops.linalg._factors.fallback import FallbackFactor
from structops.linalg._factors.woodbury import WoodburyFactor
from structops.linalg._markov.latent import latent
from structops.linalg._report import Report
from structops.linalg._thin import split_thin
from structops.operators._base import Operator, transpose


class Trend(NamedTuple):
    """The cross-covariance `cross`, as `rest + U S featuresᵀ`, where `U` is that of `fast`."""

    factor: Any
    fast: WoodburyFactor
    cross: Operator
    rest: Any
    known: Float[Array, "n r"]  # `U`.
    features: Float[Array, "m r"]
    scales: Float[Array, " r"]

    @staticmethod
    def of(f: Factorization, cross: Operator) -> "Trend | None":
        fast = f._factor.fast if isinstance(f._factor, FallbackFactor) else f._factor
        rest, thin = split_thin(cross)
        if not isinstance(fast, WoodburyFactor) or thin is None:
            return None
        outer = thin.outer(f._dtype)
        return Trend(f._factor, fast, cross, rest, outer.u, outer.right, outer.each_scale)

    def explained(self, b: Float[Array, "n k"], x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        """`crossᵀ x`, where `x` solves for `b`."""
        w = jnp.where(self.fast.status() == 0, self.fast.weights(b), self.fast.v.T @ x)
        w = self.scales[:, None] * w
        if self.rest is None:
            return self.features @ w
        added = transpose(self.rest)._matmul(x)
        base = filter_of(self.fast.base, self.rest)
        if base is not None and smooths_means(base):
            mean, _, status = latent(base, self.rest, b - self.known @ w)
            added = jnp.where(status == 0, mean, added)
        return self.features @ w + added

    def variances(self, prior: Float[Array, " m"]) -> Float[Array, " m"]:
        """Those of a series without its trend, plus what the trend's weights leave uncertain."""
        fast, rest = self.fast, self.rest
        base: Any = fast.base
        _, own, status = latent(base, rest)
        unmet = (self.features - transpose(rest)._matmul(fast.left)).T
        added = self.scales @ (unmet * fast.capacitance.solve(unmet))
        found = own + added, fast.report.then(Report.exact(status, own.dtype))

        def densely(backup: Any, cross: Operator, prior: Array) -> Any:
            forms = backup.quadratic(cross._dense().astype(prior.dtype), False, False)
            return prior - forms.inv_quad, forms.report

        if self.factor is not fast:
            found = self.factor._or_else(*found, densely, self.cross, prior)
        return checked(*found, True)

"""Predictions in which the weights of a low-rank term come from Woodbury's small system.

The usual formulas reach them as a difference of terms that have the size of the prior's variance,
which is vast for a line through the year 2000. See section 2.7 of Rasmussen and Williams (2006).
"""

from collections.abc import Callable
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
from structops.linalg._routing.thin import split_thin
from structops.operators._base import Operator, transpose
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.kernel import Kernel

Apply = Callable[[Operator], Array]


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
        (_, own, status), unmet = latent(self._series, self.rest), self._unmet
        added = self.scales @ (unmet * self.fast.capacitance.solve(unmet))

        def densely(backup: Any, cross: Operator, prior: Array) -> Any:
            forms = backup.quadratic(cross._dense().astype(prior.dtype), False, False)
            return prior - forms.inv_quad, forms.report

        return self._checked(own + added, status, densely, self.cross, prior)

    def covariances(self, prior: Operator, apply: Apply) -> Float[Array, "m k"]:
        """The same for the whole matrix, times the `x` by which `apply` multiplies."""
        rest, unmet = self.rest, self._unmet
        explained, _, status = latent(self._series, rest, apply(rest))
        own = apply(Kernel._of(rest.k, rest._y)) - explained
        weights = self.scales[:, None] * self.fast.capacitance.solve(apply(Dense(unmet)))

        def densely(backup: Any, cross: Operator, b: Array, prior: Array) -> Any:
            x, report = backup.solve(b, False)
            return prior - transpose(cross)._matmul(x), report

        given = self.cross, apply(self.cross), apply(prior)
        return self._checked(own + unmet.T @ weights, status, densely, *given)

    @property
    def _series(self) -> Any:
        return self.fast.base

    @property
    def _unmet(self) -> Float[Array, "r m"]:
        """What the series alone would fail to predict of the features."""
        return (self.features - transpose(self.rest)._matmul(self.fast.left)).T

    def _checked(self, value: Array, status: Array, densely: Any, *args: Any) -> Array:
        found = value, self.fast.report.then(Report.exact(status, value.dtype))
        if self.factor is not self.fast:
            found = self.factor._or_else(*found, densely, *args)
        return checked(*found, True)

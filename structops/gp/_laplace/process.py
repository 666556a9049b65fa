"""`GaussianProcess.laplace`: the prior that a process gives, and a posterior that predicts.

The approximation is the posterior of a regression, whose targets are `f + slopes / w` and whose
noise is `1 / w`. With a graph it is Vecchia's approximation of the latent values themselves. A new
point then depends on the latent values of its neighbours, and takes on their uncertainty.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structops._core.errors import raise_if
from structops._core.meshes import on_any_mesh
from structops._core.unchecked import unchecked
from structops.gp._arguments import as_new
from structops.gp._laplace.fit import Laplace, by_covariance
from structops.gp._laplace.graph import by_graph
from structops.gp._laplace.likelihood import Likelihood, as_likelihood
from structops.gp._laplace.priors import Prior, Trended
from structops.gp._model import Model, Points, flat, over_batches
from structops.gp._neighbors import from_neighbors
from structops.gp._posterior import Posterior, less_trend, shaped
from structops.gp._resolution import UNRESOLVED
from structops.gp._trend import checked_design
from structops.linalg._protocol import compiled
from structops.operators._indexing.selection import map_chunks
from structops.ragged._ragged import Ragged

_WIDER = 8  # A solve is quick only on many columns at once.


class LaplacePosterior(Posterior):
    """What `GaussianProcess.laplace` returns: a `Posterior`, with `log_prob` and `mode` besides."""

    _fit: Laplace

    def __repr__(self) -> str:
        own = ("noise", "solver")  # They are those of the regression.
        return self._model.summary(self, own, log_prob=self.log_prob, mode=self._fit.mode)

    @property
    def log_prob(self) -> Float[Array, "*batch"]:
        """The approximate log marginal likelihood, for each member or for each segment."""
        return self._fit.log_prob

    @property
    def mode(self) -> Float[Array, "*batch n"] | Ragged:
        """The most probable values at `x`, which include the noise; 0 where masked."""
        return self._at_points(flat(self._fit.mode), 0)

    @on_any_mesh
    def variance(self, new: Any, neighbors: int | None = None) -> Float[Array, "*batch m"] | Ragged:
        found = super().variance(new, neighbors)
        if self._model.graph is None:
            return found
        return found + self._shaped(
            _spread(self, *as_new(self._model, new), self._count(neighbors))
        )

    @on_any_mesh
    def coefficients(self) -> tuple[Float[Array, "*batch p"], Float[Array, "*batch p p"]]:
        estimate, covariance = super().coefficients()
        raise_if(jnp.isnan(estimate), UNRESOLVED)
        if self._model.graph is None:
            return estimate, covariance
        return estimate, covariance + _spread(self, None, (), None)

    @on_any_mesh
    def leave_one_out(self) -> tuple[Any, Any]:
        """The mean and the variance of each latent value at `x`, without its own term.

        See Vehtari et al. (2016), arXiv:1412.7461. A masked point gets 0 and 1.
        """
        fit = self._fit
        variance = flat(fit.variance())
        variance = variance / (1 - variance * fit._curvatures[..., 0])
        mean = flat(fit.mode) - variance * fit._slopes[..., 0]
        return self._at_points(mean, 0), self._at_points(variance, 1)

    def _at_points(self, values: Array, masked: float) -> Any:
        if (mask := self._model.mask) is not None:
            values = jnp.where(jnp.broadcast_to(mask, values.shape), values, masked)
        return self._shaped(self._model.points.wrap(values))

    def _points(self, new: Any) -> tuple[Points, tuple[int, ...]]:
        if self._weights is not None:  # They were found unchecked.
            raise_if(jnp.isnan(self._weights), UNRESOLVED)
        return super()._points(new)


@compiled
def _spread(p: LaplacePosterior, new: Points | None, batch: Any, count: int | None) -> Array:
    """What the uncertainty of the latent values adds to variances, or else to the coefficients'."""

    def one(shared: Any, own: Any, new: Points | None) -> Array:
        (model, trend, prior), (centred, coefficients, w) = shared, own
        system = prior.system(w, True)
        covariance = lambda b: system.step(b, None).f
        if new is None:
            b = trend.solved @ trend.root @ (trend.design.basis.matrix @ trend.root).T
            return b.T @ covariance(b)
        residual = less_trend(model, centred, trend, coefficients)
        kriged = from_neighbors(model, residual, new, count or 0)
        if trend is not None:
            unmet = trend.uncertainty(model, new, lambda b, _: kriged.times(b)) @ trend.root.T

        def some(index: Array) -> Array:
            b = kriged.columns(index)
            b = b if trend is None else b + trend.solved @ unmet[index].T
            return jnp.sum(b * covariance(b), axis=0)

        return map_chunks(some, np.arange(len(kriged.mean)), width=len(w) // _WIDER)

    shared = (p._model, p._trend, p._fit._prior), p._model.batch
    own = (p._centred, p._coefficients, p._fit._curvatures), p._centred.shape[:-1]
    return over_batches(one, shared, own, (new, batch))


def approximate(
    model: Model, log_likelihood: Any, condition: Callable[..., Any]
) -> LaplacePosterior:
    """`condition(model, centred, by_output)` gives the posterior of a regression."""
    prior: Prior
    prior, model = by_graph(model) if model.graph is not None else (_by_kernel(model), model)
    if model.trend is not None:
        design = over_batches(checked_design, (model, model.batch))
        prior = Trended(prior.rows, prior.scale, prior, design.columns, design.logdet)
    likelihood, by_output = _likelihood(model, log_likelihood)
    fit = Laplace.of(prior, likelihood)
    centred = flat(fit.mode) - likelihood.mean[..., 0]
    if model.graph is None:
        base: Any = getattr(prior, "base", prior)
        model, centred = _regression(
            model, centred, fit._slopes, fit._curvatures, base.solver_for(True)
        )
    # Without checks, none of this is left in a program that uses only `log_prob`.
    posterior = unchecked(condition)(model, centred, by_output)
    return LaplacePosterior(**vars(posterior), _fit=fit)


def _likelihood(model: Model, fn: Any) -> tuple[Likelihood, bool]:
    """Several outputs come flat, or if `fn` refuses that, with an axis of their own."""
    seen = model.mask
    if model.rows is not None:
        seen = model.rows.slot_mask if seen is None else seen & model.rows.slot_mask
    mean, wrap = _mean(model), model.points.wrap
    try:
        return as_likelihood(fn, mean, seen, wrap), False
    except (TypeError, ValueError, IndexError):
        if model.outputs is None:
            raise
        return as_likelihood(fn, mean, seen, lambda f: shaped(wrap(f), model.outputs)), True


@compiled
def _mean(model: Model) -> Float[Array, "*batch n"]:
    mean = over_batches(lambda one: one.mean_at(one.points), (model, model.batch))
    return flat(model.points.wrap(mean))


def _noise(model: Model) -> Float[Array, " n"]:
    return model.observed(jnp.broadcast_to(model.noise, len(model.kernel)).astype(model.dtype))


def _by_kernel(model: Model) -> Prior:
    return by_covariance(_unmasked(model), model.rows, model.dtype, model.solver)


@compiled
def _unmasked(model: Model) -> Any:
    """The covariance of the latent values. A masked point has no term, so it can stay in."""
    one = lambda m: dataclasses.replace(
        m, noise=m.noise if m.mask is None else _noise(m), mask=None
    )
    return over_batches(lambda m: one(m).covariance(), (model, model.batch))


@compiled
def _regression(
    model: Model, f: Array, slopes: Array, w: Array, solver: Any
) -> tuple[Model, Array]:
    def one(model: Model, own: Any) -> tuple[Model, Array]:
        f, slopes, w = own
        model = dataclasses.replace(model, noise=_noise(model) + 1 / w[:, 0], solver=solver)
        return model, model.observed(f + (slopes / w)[:, 0])

    return over_batches(one, (model, model.batch), ((f, slopes, w), f.shape[:-1]))

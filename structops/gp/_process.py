"""The prior of a Gaussian process, and the likelihood of its targets."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from structops._core.errors import check, spoiled
from structops._core.meshes import on_any_mesh
from structops.gp._arguments import as_keys, as_model, as_shape, as_targets
from structops.gp._draws import as_samples, prior_draws
from structops.gp._model import Model, over_batches
from structops.gp._posterior import Posterior
from structops.gp._resolution import UNRESOLVED, is_unresolved
from structops.linalg import Neighbors, factorize, inv_quad_logdet
from structops.linalg._protocol import Solver, compiled, nan_if_failed
from structops.operators._base import Operator
from structops.operators._spoiling import spoiled_operator
from structops.ragged._ragged import Ragged
from structops.ragged._segments import add_up


class GaussianProcess(eqx.Module):
    """The model `y = f(x) + noise`, where `f` has the kernel `k` and the mean `mean`.

    It has no solver of its own. Each method takes the route that `covariance` has, such as the
    Kalman filter for a Matérn kernel on times.

    Args:
        k: A kernel, as in `so.Kernel`. One that returns a `(p, p)` matrix gives `p` outputs.
        x: Points, as in `so.Kernel`: an array, a dict of arrays, a batch or a `Ragged`.
        noise: A variance: a scalar, or one for each point.
        mean: A scalar, or a function of one point.
        mask: True for each target that is observed. It may be traced. The other points and their
            targets affect no value or gradient, whatever they hold.
        graph: From `so.neighbors(x)`. The covariance is then `so.vecchia`'s approximation, and
            predictions use the nearest observations.
        solver: As in `so.solve`.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> x = jnp.linspace(0.0, 5.0, 50)
        >>> gp = so.GaussianProcess(so.kernels.Matern52(), x, noise=0.01)
        >>> print(f"{gp.log_prob(jnp.sin(x)):.0f}")
        40
        >>> print(gp.condition(jnp.sin(x)).mean(jnp.array([1.0])).round(2))
        [0.84]
    """

    _model: Model

    def __init__(
        self,
        k: Callable[..., ArrayLike],
        x: Any,
        noise: Float[ArrayLike, "*n"] | Ragged,
        mean: Float[ArrayLike, ""] | Callable[..., ArrayLike] = 0.0,
        mask: Bool[ArrayLike, "*batch n"] | Ragged | None = None,
        graph: Neighbors | None = None,
        solver: Solver | None = None,
    ) -> None:
        self._model = as_model(k, x, noise, mean, mask, graph, solver)

    def __repr__(self) -> str:
        return self._model.summary(self)

    @property
    @on_any_mesh
    def covariance(self) -> Operator:
        """The covariance of the targets. A masked one has no covariance, or a vast noise."""
        return over_batches(Model.covariance, (self._model, self._model.batch))

    @on_any_mesh
    def log_prob(
        self, y: Float[ArrayLike, "*batch n"] | Ragged, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch"]:
        """The log marginal likelihood of `y`: a number for each member, or for each segment.

        It is exact without a `key`. With one, a large process that has no structure to follow gets
        a stochastic estimate, as in `so.logdet`.
        """
        model = self._model
        y = as_targets(model, y)[0]
        keys = as_keys(key, model.batch, optional=True)
        return over_batches(_log_prob, (model, model.batch), (y, y.shape[:-1]), keys)

    @on_any_mesh
    def sample(
        self, key: PRNGKeyArray, shape: Sequence[int] = ()
    ) -> Float[Array, "*shape n"] | Ragged:
        """Samples of the targets, noise included, of shape `(*shape, *batch, n)`; 0 where masked.

        For ragged points the result is a `Ragged` whose elements have `shape`.
        """
        model, shape = self._model, as_shape(shape)
        draws = _samples(model, *as_keys(key, model.batch), math.prod(shape))
        return as_samples(draws, shape, model.points)

    @on_any_mesh
    def condition(self, y: Float[ArrayLike, "*batch n"] | Ragged) -> Posterior:
        """The posterior, given the targets `y`. It factorises the covariance once."""
        model = self._model
        y, by_output = as_targets(model, y)
        centred = over_batches(_centred, (model, model.batch), (y, y.shape[:-1]))
        if model.graph is not None:
            return Posterior(model, None, centred, None, by_output)
        prepare = lambda model: factorize(_covariance(model), solver=model.solver)
        f = over_batches(prepare, (model, model.batch))
        solve = lambda shared, b: shared[0].solve(shared[1], b)
        weights = over_batches(solve, ((model, f), model.batch), (centred, centred.shape[:-1]))
        test = lambda shared, solved: is_unresolved(*shared, solved)
        given = ((model, f), model.batch), ((centred, weights), centred.shape[:-1])
        lost = check(over_batches(test, *given), UNRESOLVED)
        model = eqx.tree_at(lambda m: m.kernel, model, spoiled_operator(model.kernel, lost))
        return Posterior(model, f, centred, spoiled(weights, lost), by_output)


_covariance = compiled(Model.covariance)


@compiled
def _centred(model: Model, y: Float[Array, " n"]) -> Float[Array, " n"]:
    return model.observed(y.astype(model.dtype) - model.mean_at(model.points))


def _log_prob(model: Model, y: Float[Array, " n"], key: Any) -> Float[Array, "*segments"]:
    # The solver is called outside any `jit` of ours, so that an eager failure raises at once.
    centred = model.points.wrap(_centred(model, y))
    terms = inv_quad_logdet(_covariance(model), centred, key=key, solver=model.solver)
    return _density(model, *terms)


@compiled
def _density(model: Model, inv_quad: Array, logdet: Array) -> Float[Array, "*segments"]:
    count = len(model.kernel) if model.rows is None else model.rows.lengths.astype(model.dtype)
    if model.mask is not None:
        hidden: Any = (~model.mask).astype(model.dtype)
        hidden = hidden.sum() if model.rows is None else add_up(hidden, model.rows)
        count -= hidden
        if (idle := model.idle_noise) is not None:
            logdet -= hidden * jnp.log(idle)
    return -(inv_quad + logdet + count * math.log(2 * math.pi)) / 2


@compiled
def _samples(model: Model, keys: Any, batch: Any, count: int) -> Float[Array, "*batch n count"]:
    def one(model: Model, key: PRNGKeyArray) -> Float[Array, "n count"]:
        if model.graph is not None:
            draws = model.covariance().sample(key, (count,)).T  # type: ignore[attr-defined]
        else:
            noise = model.noise if model.mask is None else jnp.where(model.mask, model.noise, 1)
            draws = prior_draws(model, model.points, noise, key, count)
        draws = model.observed(model.mean_at(model.points)[:, None] + draws)
        return nan_if_failed(draws, jnp.isnan(draws).astype(int))  # Or a sum's gradient is finite.

    return over_batches(one, (model, model.batch), (keys, batch))

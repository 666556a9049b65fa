"""The prior of a Gaussian process, and the likelihood of its targets."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from structops._core.derivatives import constant
from structops._core.errors import check, spoiled
from structops._core.meshes import on_any_mesh
from structops.gp._arguments import as_keys, as_model, as_shape, as_targets
from structops.gp._draws import as_samples, prior_draws
from structops.gp._model import Model, flat, over_batches
from structops.gp._posterior import Posterior, less_trend
from structops.gp._resolution import UNRESOLVED, is_unresolved
from structops.gp._trend import UNDETERMINED, Design, Trend, combined, information, inner, total
from structops.linalg import Neighbors, factorize, inv_quad_logdet
from structops.linalg._protocol import Solver, compiled, nan_if_failed
from structops.operators._base import Operator
from structops.operators._spoiling import spoiled_operator
from structops.ragged._ragged import Ragged
from structops.ragged._segments import add_up

_FEW_FEATURES = 2  # Up to this many, their products come from quadratic forms.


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
        trend: A function that gives the `(p,)` features of one point. The mean gains their sum
            with unknown coefficients, which have a flat prior, as in universal kriging.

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
        trend: Callable[..., ArrayLike] | None = None,
    ) -> None:
        self._model = as_model(k, x, noise, mean, mask, graph, solver, trend)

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
        a stochastic estimate, as in `so.logdet`. With a trend it is the restricted likelihood,
        which is -1/2 of the REML criterion (Harville, 1974).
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
        if model.trend is not None:
            raise ValueError(
                "A process with a trend has no samples, since its coefficients have a flat prior. "
                "Sample its posterior, or give the trend with known coefficients as mean=."
            )
        draws = _samples(model, *as_keys(key, model.batch), math.prod(shape))
        return as_samples(draws, shape, model.points)

    @on_any_mesh
    def condition(self, y: Float[ArrayLike, "*batch n"] | Ragged) -> Posterior:
        """The posterior, given the targets `y`. It factorises the covariance once."""
        model = self._model
        y, by_output = as_targets(model, y)
        centred = over_batches(_centred, (model, model.batch), (y, y.shape[:-1]))
        if model.graph is not None and model.trend is None:
            return Posterior(model, None, centred, None, None, None, by_output)
        prepare = lambda model: factorize(_covariance(model), solver=model.solver)
        f = over_batches(prepare, (model, model.batch))
        batch, trend, coefficients, residual = centred.shape[:-1], None, None, centred
        if model.trend is not None:
            trend = over_batches(lambda both: _trend(*both), ((model, f), model.batch))
            given = ((model, trend), model.batch), (centred, batch)
            coefficients, residual = over_batches(_estimate, *given)
        solve = lambda shared, b: shared[0].solve(shared[1], b)
        weights = over_batches(solve, ((model, f), model.batch), (residual, batch))
        if model.graph is not None:
            return Posterior(model, None, centred, trend, coefficients, weights, by_output)
        test = lambda shared, solved: is_unresolved(*shared, solved)
        given = ((model, f), model.batch), ((residual, weights), batch)
        lost = check(over_batches(test, *given), UNRESOLVED)
        model = eqx.tree_at(lambda m: m.kernel, model, spoiled_operator(model.kernel, lost))
        return Posterior(model, f, centred, trend, coefficients, spoiled(weights, lost), by_output)


_covariance = compiled(Model.covariance)


@compiled
def _centred(model: Model, y: Float[Array, " n"]) -> Float[Array, " n"]:
    return model.observed(y.astype(model.dtype) - model.mean_at(model.points))


_design, _information = compiled(Design.of), compiled(information)


def checked_design(model: Model) -> Design:
    design = _design(model)
    lost = check(design.is_dependent, UNDETERMINED)
    return design._replace(columns=spoiled(design.columns, lost))


def _trend(model: Model, f: Any) -> Trend:
    design = checked_design(model)
    solved = model.solve(f, design.columns)
    root, _, failed = _information(model.rows, _inner(model.rows, design.columns, solved))
    return Trend(design, solved, spoiled(root, check(failed, UNDETERMINED)))


_inner = compiled(inner)


@compiled
def _estimate(shared: tuple[Model, Trend], centred: Float[Array, " n"]) -> tuple[Array, Array]:
    model, trend = shared
    coefficients = trend.estimate(model.rows, centred[:, None])
    return coefficients, less_trend(model, centred, trend, coefficients)


def _restricted(model: Model, y: Float[Array, " n"], key: Any) -> Float[Array, "*segments"]:
    """The likelihood with the trend's coefficients integrated out."""
    design, op, wrap = checked_design(model), _covariance(model), model.points.wrap
    columns, unit = _columns(model, design, y)
    if design.columns.shape[1] <= _FEW_FEATURES:
        found, logdet = inv_quad_logdet(op, wrap(columns), key=key, solver=model.solver)
    else:
        f: Any = factorize(op, key=key, solver=model.solver)
        found, logdet = _inner(model.rows, columns, flat(f.solve(wrap(columns)))), f.logdet()
    value, failed = _integrated(model, design, unit, found, logdet)
    return spoiled(value, check(failed, UNDETERMINED))


@compiled
def _columns(model: Model, design: Design, y: Float[Array, " n"]) -> tuple[Array, Array]:
    """The features and the targets, which are divided by a unit; and the sums of pairs, if few.

    Quadratic forms of those sums give their products, and compile far sooner than a solve does.
    """
    rows, p = model.rows, design.columns.shape[1]
    left = design.fitted(rows, _centred(model, y)[:, None])[1]
    unit = jnp.sqrt(total(rows, constant(left) ** 2))[..., None]
    unit = jnp.where(unit > 0, unit, 1)
    columns = jnp.hstack([design.columns, combined(rows, left, 1 / unit)])
    if p <= _FEW_FEATURES:
        i, j = np.triu_indices(p + 1, 1)
        columns = jnp.hstack([columns, columns[:, i] + columns[:, j]])
    return columns, unit[..., 0, 0]


@compiled
def _integrated(
    model: Model, design: Design, unit: Array, gram: Array, logdet: Array
) -> tuple[Array, Array]:
    """`gram` has the products of `_columns` through the inverse covariance, or else their forms."""
    if (p := design.columns.shape[1]) <= _FEW_FEATURES:
        (i, j), own = np.triu_indices(p + 1, 1), gram[..., : p + 1]
        pairs = (gram[..., p + 1 :] - own[..., i] - own[..., j]) / 2
        gram = own[..., None] * jnp.eye(p + 1, dtype=own.dtype)
        gram = gram.at[..., i, j].set(pairs).at[..., j, i].set(pairs)
    root, more, failed = information(model.rows, gram[..., :p, :p])
    inv_quad = gram[..., p, p] - jnp.sum((gram[..., p:, :p] @ root) ** 2, axis=(-2, -1))
    more += design.logdet - p * math.log(2 * math.pi)
    more = more if model.rows is None else jnp.where(model.rows.segment_mask, more, 0)
    return _density(model, inv_quad * unit * unit, logdet + more), failed


def _log_prob(model: Model, y: Float[Array, " n"], key: Any) -> Float[Array, "*segments"]:
    if model.trend is not None:
        return _restricted(model, y, key)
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

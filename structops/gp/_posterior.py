"""A Gaussian process that has seen its targets."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from structops._core.arrays import as_size, broadcast_batches, check_fixed
from structops._core.derivatives import clipped_sqrt
from structops._core.errors import guarded, raise_if
from structops._core.meshes import on_any_mesh
from structops.gp import _conditional
from structops.gp._arguments import as_keys, as_new, as_shape
from structops.gp._conditional import Block, Conditional, by_segment, widened
from structops.gp._draws import as_samples, colored, joint_draws
from structops.gp._model import Model, Points, over_batches
from structops.gp._neighbors import from_neighbors
from structops.gp._resolution import UNRESOLVED, is_unresolved
from structops.gp._trend import Trend, combined
from structops.gp._weights import posterior_root
from structops.linalg import Factorization, inv, sqrt
from structops.linalg._protocol import checked, compiled
from structops.operators._base import Operator
from structops.operators._matrices.dense import Dense
from structops.operators._ragged.function import each_matrix
from structops.ragged._ragged import Ragged
from structops.ragged._tile_loop import By

_SYMBOLIC_CHUNK = 256
_NO_ROOT = (
    "A posterior covariance is non-finite or not positive semidefinite, so it has no samples. "
    "Check the points and the parameters, add to the noise, or use float64."
)


class Posterior(eqx.Module):
    """What `GaussianProcess.condition` returns: a pytree that serves many predictions.

    `new` holds points like those of `x`, and may be a batch. Results describe the latent function,
    without noise. Where `k` returns a matrix they are flat if `y` was, and else `(m, p)`.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> x, new = jnp.linspace(0.0, 5.0, 20), jnp.array([1.5, 50.0])
        >>> posterior = so.GaussianProcess(so.kernels.RBF(), x, 0.01).condition(jnp.sin(x))
        >>> print(abs(posterior.mean(new)).round(1), posterior.variance(new).round(2))
        [1. 0.] [0. 1.]
    """

    _model: Model
    _factorization: Factorization | None  # A process with a graph needs none.
    _centred: Float[Array, "*batch n"]
    _trend: Trend | None
    _coefficients: Float[Array, "*batch p 1"] | None  # In the trend's basis.
    _weights: Float[Array, "*batch n"] | None
    _by_output: bool = eqx.field(static=True)

    @on_any_mesh
    def mean(self, new: Any, neighbors: int | None = None) -> Float[Array, "*batch m"] | Ragged:
        """The mean at each point of `new`.

        With `neighbors=m`, each comes from the `m` observed points that correlate most with it.
        That is an approximation, and is the default only for a process that has a graph.
        """
        return self._at(_mean, new, self._count(neighbors))

    @on_any_mesh
    def variance(self, new: Any, neighbors: int | None = None) -> Float[Array, "*batch m"] | Ragged:
        """The variance at each point of `new`, which is never negative.

        `neighbors` is as in `mean`, and without a trend gives a variance never below the exact one.
        """
        return self._at(_variance, new, self._count(neighbors))

    @on_any_mesh
    def covariance(self, new: Any) -> Operator:
        """The covariance between the points of `new`, as a PSD operator."""
        self._refuse_graph("covariance")
        return _each(_covariance, self, *self._fixed(new, "a covariance"), None, (), None)

    @on_any_mesh
    def sample(
        self, new: Any, key: PRNGKeyArray, shape: Sequence[int] = ()
    ) -> Float[Array, "*shape m"] | Ragged:
        """Joint samples at `new`, of shape `(*shape, *batch, m)`. They need no jitter.

        For ragged points the result is a `Ragged` whose elements have `shape`.
        """
        self._refuse_graph("sample")
        (points, own), shape = self._fixed(new, "joint samples"), as_shape(shape)
        keys = as_keys(key, broadcast_batches(y=self._centred.shape[:-1], new=own))
        draws = _each(_sample, self, points, own, *keys, math.prod(shape))
        return self._shaped(as_samples(draws, shape, points))

    @on_any_mesh
    def leave_one_out(self) -> tuple[Any, Any]:
        """The mean and the variance of each target, given all the others. It includes the noise.

        A masked target gets 0 and 1. One that alone determines a coefficient has infinite variance.
        """
        mean, variance = _each(_leave_one_out, self, None, (), None, (), None)
        wrap = self._model.points.wrap
        return self._shaped(wrap(mean)), self._shaped(wrap(variance))

    @on_any_mesh
    def coefficients(self) -> tuple[Float[Array, "*batch p"], Float[Array, "*batch p p"]]:
        """The trend's coefficients by generalised least squares, and their covariance.

        With features `H` and targets of covariance `A`, these are `C Hᵀ A⁻¹ y` and
        `C = (Hᵀ A⁻¹ H)⁻¹`. Ragged points have a row for each segment.

        Example:
            >>> import jax.numpy as jnp, structops as so
            >>> t, line = jnp.arange(20.0), lambda t: jnp.array([1.0, t])
            >>> gp = so.GaussianProcess(so.kernels.Matern32(), t, 0.1, trend=line)
            >>> print(gp.condition(3 + t / 2).coefficients()[0].round(2))
            [3.  0.5]
        """
        if self._trend is None:
            raise ValueError(
                "A process without a trend has no coefficients. Pass trend= to so.GaussianProcess."
            )
        return _each(_coefficients, self, None, (), None, (), None)

    @property
    def _residual(self) -> Float[Array, " n"]:
        """One member's targets, less their mean and their trend."""
        return less_trend(self._model, self._centred, self._trend, self._coefficients)

    def _count(self, neighbors: Any) -> int | None:
        if neighbors is not None:
            return as_size(neighbors, "neighbors", 1, "a concrete integer or None")
        # A new point in a gap has all its neighbours on the edge, so it needs more of them.
        if (graph := self._model.graph) is None:
            return None
        *_, points, m = graph.indices.shape
        return max(2 * m * (self._model.kernel.shape[-1] // max(points, 1)), 1)

    def _at(self, task: Callable[..., Array], new: Any, count: int | None) -> Any:
        points, batch = as_new(self._model, new)
        at = lambda values: _each(task, self, Points(values, points.rows), batch, None, (), count)
        return self._shaped(points.wrap(_for_any_count(at, points.values, len(batch))))

    def _fixed(self, new: Any, purpose: str) -> tuple[Points, tuple[int, ...]]:
        points, batch = as_new(self._model, new)
        check_fixed(jax.tree.leaves(points.values)[0].shape, "new", purpose)
        return points, batch

    def _shaped(self, result: Any) -> Any:
        p = self._model.outputs
        if not self._by_output or p is None:
            return result
        if isinstance(result, Ragged):
            values = result.values.reshape(result.capacity // p, p, *result.values.shape[1:])
            return result._replace(
                values=jnp.moveaxis(values, 1, -1),
                lengths=result.lengths // p,
                segment_ids=result.segment_ids[p - 1 :: p],
                max_length=result.max_length and result.max_length // p,
            )
        return result.reshape(*result.shape[:-1], result.shape[-1] // p, p)

    def _refuse_graph(self, method: str) -> None:
        if self._model.graph is not None:
            raise ValueError(
                f"A process with a graph has no posterior {method}, since it predicts each point "
                "from its own neighbours. Use mean and variance, or condition a process without "
                "graph= on the observations near the new points."
            )


def less_trend(model: Model, centred: Array, trend: Trend | None, coefficients: Any) -> Array:
    if trend is None:
        return centred
    return centred - combined(model.rows, trend.design.columns, coefficients)[:, 0]


def _for_any_count(fn: Callable[[Any], Array], values: Any, axis: int) -> Array:
    """`fn(values)`, a chunk at a time if the number of points along `axis` is symbolic."""
    m = jax.tree.leaves(values)[0].shape[axis]
    if not jax.export.is_symbolic_dim(m):
        return fn(values)
    chunks = (m + _SYMBOLIC_CHUNK - 1) // _SYMBOLIC_CHUNK
    index = jnp.arange(chunks * _SYMBOLIC_CHUNK).reshape(chunks, _SYMBOLIC_CHUNK)
    some = lambda i: fn(jax.tree.map(lambda x: jnp.take(x, i, axis, mode="clip"), values))
    found = jnp.moveaxis(jax.lax.map(some, index), 0, -2)
    size = found.shape[-1]
    found = found.reshape(*found.shape[:-2], chunks * size)
    return jnp.take(found, jnp.arange(m * (size // _SYMBOLIC_CHUNK)), -1, mode="clip")


@compiled
def _each(
    task: Any, p: Posterior, new: Any, batch: Any, keys: Any, key_batch: Any, option: Any
) -> Any:
    """`task(posterior, new, key, option)` for each member."""

    def one(shared: Any, targets: Any, new: Any, key: Any) -> Any:
        (model, f, trend), (centred, *solved) = shared, targets
        return task(Posterior(model, f, centred, trend, *solved, False), new, key, option)

    broadcast_batches(y=p._centred.shape[:-1], new=batch)
    shared = (p._model, p._factorization, p._trend), p._model.batch
    targets = (p._centred, p._coefficients, p._weights), p._centred.shape[:-1]
    return over_batches(one, shared, targets, (new, batch), (keys, key_batch))


def _mean(p: Any, new: Points, key: None, count: int | None) -> Float[Array, " m"]:
    model = p._model
    if count is not None:
        found = from_neighbors(model, p._residual, new, count).mean
    else:
        op = Conditional.of(model, p._factorization, new)
        found = op.explained(p._residual[:, None], p._weights[:, None])[:, 0]
    if p._trend is not None:
        found += combined(new.rows, p._trend.at(model, new), p._coefficients)[:, 0]
    return model.mean_at(new) + found


def _uncertainty(p: Any, new: Points, weights: Operator | None = None) -> Float[Array, "m p"]:
    """A root of the trend's share of the covariance. `weights` are those of neighbours."""
    if weights is not None:
        return p._trend.uncertainty(p._model, new, lambda b, _: weights._matmul(b))
    explained = Conditional.of(p._model, p._factorization, new).explained
    return p._trend.uncertainty(p._model, new, explained)


def _coefficients(p: Any, new: None, key: None, option: None) -> tuple[Array, Array]:
    matrix, rows = p._trend.design.basis.matrix, p._model.rows
    root = matrix @ p._trend.root
    root = root if rows is None else jnp.where(rows.segment_mask[:, None, None], root, 0)
    return (matrix @ p._coefficients)[..., 0], root @ root.mT


def _variance(p: Any, new: Points, key: None, count: int | None) -> Float[Array, " m"]:
    if count is not None:
        _, found, weights = from_neighbors(p._model, p._residual, new, count)
    else:
        found, weights = _conditional.covariance(p._model, p._factorization, new)._diagonal(), None
    return found if p._trend is None else found + jnp.sum(_uncertainty(p, new, weights) ** 2, 1)


def _covariance(p: Any, new: Points, key: None, option: None) -> Operator:
    if p._model.is_linear:
        lost = is_unresolved(p._model, p._factorization, None)
        new = new._replace(values=guarded(new.values, lost, UNRESOLVED))
    op: Any = _conditional.covariance(p._model, p._factorization, new)
    root = None if p._trend is None else _uncertainty(p, new)
    if new.rows is not None:
        return by_segment(op, new, root)
    return op if root is None else widened(op, root)


def _sample(p: Any, new: Points, key: PRNGKeyArray, count: int) -> Float[Array, "m count"]:
    model, op = p._model, Conditional.of(p._model, p._factorization, new)
    mean = _mean(p, new, None, None)[:, None]
    if not len(op):
        return jnp.zeros((0, count), op.dtype)
    if p._trend is not None:
        key, own = jax.random.split(key)
        white = jax.random.normal(own, (*p._trend.root.shape[:-1], count), op.dtype)
        mean += combined(new.rows, _uncertainty(p, new), white)
    if (root := posterior_root(model, new, clipped_sqrt)) is not None:
        return mean + colored(Dense(root), key, count)
    if model.is_linear or (new.rows is None and not op.is_formed):
        # Matheron's rule: a joint sample of the prior, less what its own targets explain.
        targets, latent = joint_draws(model, new, key, count)
        return mean + latent - op.explained(targets)
    if new.rows is None:
        return mean + colored(sqrt(op), key, count)

    def segment(tile: Any, a: Array, white: Array, prior: Array) -> list[Array]:
        block = Block(a, jnp.sum(prior, where=tile.row_mask))
        root, info = sqrt(block, return_info=True, throw=False)
        return [root @ jnp.where(tile.row_mask[:, None], white, 0), (~info.converged).astype(int)]

    white = jax.random.normal(key, (len(op), count), op.dtype)
    inputs = [(By.ROW, white), (By.ROW, op.prior._diagonal().astype(op.dtype))]
    draws, failed = each_matrix(by_segment(op, new)._one, segment, inputs, [By.ROW, By.SEGMENT])
    raise_if(failed > 0, _NO_ROOT)
    return mean + draws


def _leave_one_out(p: Any, new: None, key: None, option: None) -> tuple[Array, Array]:
    """Section 5.4.2 of Rasmussen and Williams (2006)."""
    model, weights = p._model, p._weights
    if p._factorization is None:
        inverse = inv(model.covariance(), solver=model.solver)
        weights, precisions = inverse @ p._residual, inverse.diagonal()
    else:
        precisions = checked(*p._factorization._factor.inverse_diagonal(), rows=model.rows)
    alone = None
    if p._trend is not None:  # The coefficients are estimated again without each target.
        lost = jnp.sum(combined(model.rows, p._trend.solved, p._trend.root) ** 2, axis=1)
        alone = lost > precisions * (1 - 64 * jnp.finfo(lost.dtype).eps)
        precisions = jnp.where(alone, 1, precisions - lost)
    precisions = model.observed(precisions, 1)
    if model.rows is not None:
        precisions = jnp.where(model.rows.slot_mask, precisions, 1)
    mean = model.mean_at(model.points) + p._centred - weights / precisions
    return model.observed(mean), 1 / precisions if alone is None else jnp.where(
        alone, jnp.inf, 1 / precisions
    )

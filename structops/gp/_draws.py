"""Samples of the prior, by the cheapest root that the kernel has."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from structops._core.derivatives import clipped_sqrt
from structops._core.errors import guarded
from structops._core.meshes import varying_axes, varying_over
from structops.gp._model import Model, Points
from structops.kernels import _points
from structops.linalg import cholesky, factorize, solve, sqrt
from structops.linalg._protocol import checked
from structops.operators._base import Operator, Symmetry, at_least
from structops.operators._matrices.dense import Dense
from structops.operators._recognition.series import is_long_series, split_linear
from structops.ragged._ragged import Ragged
from structops.ragged._segments import longest

NEGATIVE = "A kernel with a negative variance has no samples or variances. Check its parameters."

_FORMED_ROWS = range(4097, 10_001)  # Where a kernel without noise is formed, and not iterated on.


def colored(root: Operator, key: PRNGKeyArray, count: int) -> Float[Array, "n count"]:
    """Samples whose covariance is `root @ root.T`."""
    return root._matmul(jax.random.normal(key, (root.matrix_shape[1], count), root.dtype))


def by_cholesky(op: Operator, white: Float[Array, "n count"]) -> Float[Array, "n count"]:
    """Samples of a matrix `A` that may be singular, from the factor `L` of `A + δ I`.

    `δ` outweighs rounding. With `M = δ L⁻¹ L⁻ᵀ`, a root of `A` itself is `L √(I - M)`. A polynomial
    stands for that root, and leaves about a hundredth of `δ`, which is as little as rounding does.
    """
    own = op._diagonal()
    units = jnp.sqrt(jnp.where(own > 0, own, 1))[:, None]
    a = (op._dense() / (units * units.T)).astype(white.dtype)
    shift = jnp.finfo(a.dtype).eps * (8 * len(a) ** 0.5 + jnp.abs(a).sum(1).max())
    lower = cholesky(at_least(Dense(a + shift * jnp.eye(len(a), dtype=a.dtype)), Symmetry.PSD))
    # Rounding takes some eigenvalues of M past 1, where the root is to stay near 0.
    slope = lambda m: (np.sqrt(np.maximum(1 - m, 0)) - 1) / m
    fit = np.polynomial.Chebyshev.interpolate(slope, 6, [0, 1.5])
    terms = fit.convert(kind=np.polynomial.Polynomial).coef[::-1].astype(a.dtype)
    step = lambda x, term: (shift * solve(lower, solve(lower.T, x + term * white)), None)
    start = varying_over(jnp.zeros_like(white), varying_axes(a))
    rest, _ = jax.lax.scan(step, start, terms[:-1])
    change = shift * solve(lower.T, rest + terms[-1] * white)  # L M is δ L⁻ᵀ.
    return jnp.where(own[:, None] == 0, 0, units) * (lower._matmul(white) + change)


def prior_draws(
    model: Model,
    points: Points,
    noise: Float[Array, "*n"],
    key: PRNGKeyArray,
    count: int,
    singular: bool = False,
) -> Float[Array, "n count"]:
    """Samples of mean 0, whose covariance is the kernel's on `points` plus the diagonal `noise`.

    An iteration is slow on a matrix that may be `singular`.
    """
    op, dtype = model.matrix(points), model.dtype
    noise = noise.astype(dtype)
    parts = split_linear(op)
    if parts is None and singular and len(op) in _FORMED_ROWS:
        return by_cholesky(op.add_diagonal(noise), jax.random.normal(key, (len(op), count), dtype))
    if parts is None:
        return colored(sqrt(op.add_diagonal(noise)), key, count)
    (rest, thin), keys = parts, jax.random.split(key, 3)
    white = jax.random.normal(keys[0], (len(op), count), dtype)
    draws = jnp.broadcast_to(clipped_sqrt(noise), len(op))[:, None] * white
    if thin is not None:
        outer = thin.outer(dtype)
        scales = guarded(outer.each_scale, ~(outer.each_scale >= 0), NEGATIVE)
        weights = jax.random.normal(keys[1], (thin.rank, count), dtype)
        draws += outer.u @ (clipped_sqrt(scales)[:, None] * weights)
    if rest is not None:
        draws += _colored_by_state(rest, keys[2], count).astype(dtype)
    return draws


def _colored_by_state(op: Operator, key: PRNGKeyArray, count: int) -> Float[Array, "n count"]:
    """Samples of a state-space kernel, which has no noise and may be singular."""
    made = factorize(op, throw=False)._factor.wide_root() if is_long_series(op) else None
    return (
        colored(sqrt(op), key, count)
        if made is None
        else checked(colored(made[0], key, count), made[1])
    )


def joint_draws(
    model: Model, new: Points, key: PRNGKeyArray, count: int
) -> tuple[Float[Array, "n count"], Float[Array, "m count"]]:
    """Samples of the centred targets, and of the centred latent function at `new` with them."""
    join = lambda a, b: jnp.concatenate([a, b])
    values, n = jax.tree.map(join, model.kernel.x, new.values), len(model.kernel)
    noise = model.observed(model.positive_noise, 1)
    p = model.outputs or 1
    noise = jnp.pad(noise, (0, _points.count(values) * p - n))
    if model.rows is None or new.rows is None:
        draws = prior_draws(model, Points(values, None), noise, key, count, singular=True)
        return draws[:n], draws[n:]
    order = jnp.argsort(join(model.rows.segment_ids, new.rows.segment_ids))
    bound, lengths = longest(model.rows) + longest(new.rows), model.rows.lengths + new.rows.lengths
    rows: Any = Ragged.from_lengths(order, lengths, max_length=bound)._replace(values=None)
    points = Points(_points.at(values, order[::p] // p), rows)
    draws = prior_draws(model, points, noise[order], key, count)
    draws = jnp.zeros_like(draws).at[order].set(draws)
    return draws[:n], draws[n:]


def as_samples(
    draws: Float[Array, "*batch n count"], shape: tuple[int, ...], points: Points
) -> Any:
    """`(*shape, *batch, n)`, or else a `Ragged` whose elements have `shape`."""
    if points.rows is not None:
        return points.wrap(draws.reshape(len(draws), *shape))
    return jnp.moveaxis(draws, -1, 0).reshape(*shape, *draws.shape[:-1])

"""The Kalman filter, and the pass back over it that gives solves and derivatives.

The filter is the factorisation `L S Lᵀ` of the matrix in order of time: its innovations are
`L⁻¹ y`, and their variances are the pivots `S`. An infinite noise makes a point unobserved.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structops.kernels._markov.lanes import (
    Small,
    abreast,
    by_lane,
    dot,
    flip,
    identity,
    kept,
    unless,
)
from structops.kernels._markov.model import Model
from structops.kernels._markov.process import finite

# A pivot below this many roundings of the kernel's variance counts as zero.
_ROUNDINGS = 8

# The first pass gives each lane this share of the prior as its covariance. With none, a point
# without noise could have a zero pivot there; with all, joining the lanes would cancel.
_SHARE = 2.0**-10


class Series(NamedTuple):
    """A matrix and right-hand sides, in lanes. Without `fresh` there is one series."""

    model: Model
    noise: Float[Array, "steps lanes"]
    y: Float[Array, "steps 1 k lanes"]
    fresh: Bool[Array, "steps lanes"] | None


class Step(NamedTuple):
    """What the filter finds at a point. `P` and `mean` describe the state at the point before."""

    pivot: Float[Array, "1 1 lanes"]
    innovation: Float[Array, "1 k lanes"]
    gain: Float[Array, "d 1 lanes"]
    moved: Float[Array, "d d lanes"]  # `A (P - W)`.
    mean: Float[Array, "d k lanes"]
    column: Float[Array, "d 1 lanes"]  # The state's covariance with the point, given earlier ones.


def pivot_rounding(model: Model) -> Float[Array, ""]:
    return jnp.finfo(model.dtype).eps * sum(map(jnp.abs, model.weights))


def least_pivot(model: Model) -> Float[Array, ""]:
    return _ROUNDINGS * pivot_rounding(model)


def precision(pivot: Array, least: Array) -> Array:
    """`1 / pivot`. A point whose pivot fails is passed over, so that results stay finite."""
    return 1 / jnp.where(pivot > least, pivot, jnp.inf)


def _advance(model: Model, prior: Small, least: Array, state: Any, point: Any) -> tuple[Any, Step]:
    """One step of the filter, from the covariance and the mean at the point before."""
    coefficients, noise, y, fresh = point
    (covariance, mean), change = unless(fresh, state), model.at(coefficients).change
    shift = kept(dot(change, covariance - prior))
    moved = covariance - prior + shift
    ahead = kept(covariance + shift + dot(moved, flip(change)))
    expected = kept(mean + dot(change, mean))
    # Taking both a row and a column damps whatever asymmetry rounding leaves.
    row, column = model.observe(ahead), flip(model.observe(flip(ahead)))
    pivot, innovation = model.observe(column) + noise[None, None], y - model.observe(expected)
    gain = column * precision(pivot, least)
    state = ahead - gain * row, expected + gain * innovation
    return state, Step(pivot, innovation, gain, moved, mean, column)


def _points(series: Series) -> Any:
    return series.model.coefficients, series.noise, series.y, series.fresh


def _stretches(series: Series, share: Array) -> tuple[Small, Small, Small]:
    """Filter each lane from an unknown mean `m`, and the covariance `share * W`.

    It gives the last covariance; `[b, F]`, where the last mean is `b + F m`; and `[e, -J]`, where
    the lane's quadratic form is `mᵀ J m - 2 eᵀ m` and a constant.
    """
    model, (k, lanes), d = series.model, series.y.shape[2:], series.model.size
    prior, least = model.prior, share * least_pivot(model)

    def step(carry: Any, point: Any) -> tuple[Any, None]:
        coefficients, noise, y, fresh = point
        y = jnp.pad(y, [(0, 0), (0, d), (0, 0)])
        state, found = _advance(model, prior, least, carry[:2], (coefficients, noise, y, fresh))
        weighted = flip(found.innovation[:, k:]) * precision(found.pivot, least)
        return (*state, carry[2] - weighted * found.innovation), None

    mean = jnp.broadcast_to(jnp.eye(d, k + d, k, model.dtype)[..., None], (d, k + d, lanes))
    start = jnp.broadcast_to(share * prior, (d, d, lanes)), mean, jnp.zeros_like(mean)
    return jax.lax.scan(step, start, _points(series))[0]


def _solve(a: Float[Array, "d d 1"], b: Float[Array, "d k 1"]) -> Float[Array, "d k 1"]:
    """Gauss-Jordan elimination with partial pivoting. A singular matrix gives finite numbers."""
    index = jnp.arange(len(a))

    def eliminate(rows: Array, j: Int[Array, ""]) -> tuple[Array, None]:
        best = jnp.argmax(jnp.where(index >= j, jnp.abs(rows[:, j]), -1))
        row = rows[best] / jnp.where(rows[best, j] == 0, 1, rows[best, j])
        rows = jnp.where((index == best)[:, None], rows[j][None], rows)
        return jnp.where((index == j)[:, None], row[None], rows - jnp.outer(rows[:, j], row)), None

    rows, _ = jax.lax.scan(eliminate, jnp.hstack([a, b])[..., 0], index)
    return rows[:, len(a) :, None]


def _joined(series: Series) -> tuple[Any, Any]:
    """The state that enters each lane, and what each does to the pass back."""
    model, k, d = series.model, series.y.shape[2], series.model.size
    # With a negative part, only the whole prior is sure to keep a lane's own pivots positive.
    negative = jnp.any(series.noise < 0) | jnp.any(jnp.stack(model.weights) < 0)
    share = jnp.where(negative, 1, _SHARE).astype(model.dtype)
    assumed = share * model.prior

    def join(state: Any, lane: Any) -> tuple[Any, Any]:
        (covariance, mean), (last, affine, form) = state, lane
        excess, transfer, information = covariance - assumed, affine[:, k:], -form[:, k:]
        given = jnp.hstack([flip(transfer), information, form[:, :k] - dot(information, mean)])
        found = _solve(identity(d, model.dtype) + dot(information, excess), given)
        found = found if series.fresh is None else jnp.where(jnp.isfinite(found), found, 0)
        back, curvature, slope = jnp.split(found, [d, 2 * d], axis=1)
        covariance = last + dot(transfer, dot(excess, back))
        mean = affine[:, :k] + dot(transfer, mean + dot(excess, slope))
        return (covariance, mean), (state, (back, curvature, slope))

    start = model.prior, jnp.zeros((d, k, 1), model.dtype)
    starts, returns = jax.lax.scan(join, start, by_lane(_stretches(series, share)))[1]
    return abreast(starts), returns


def run_filter(series: Series) -> tuple[Step, Any]:
    """The filter's findings at every point, and what `run_back` needs besides."""
    starts, returns = _joined(series)
    step = functools.partial(_advance, series.model, series.model.prior, least_pivot(series.model))
    return jax.lax.scan(step, starts, _points(series))[1], returns


class Smoothed(NamedTuple):
    """The solution and the inverse's diagonal, and each point's share of some derivatives.

    Those are of the quadratic forms and of the log-determinant, in each coefficient and weight.
    """

    x: Float[Array, "1 k lanes"]
    diagonal: Float[Array, "1 1 lanes"]
    mean: Float[Array, "1 k lanes"]  # Of the point without its noise, given all points; less `y`.
    variance: Float[Array, "1 1 lanes"]  # Of the same.
    of_forms: list[Float[Array, "1 k lanes"]]
    of_logdet: list[Float[Array, "1 1 lanes"]]


def run_back(series: Series, steps: Step, returns: Any, careful: bool = False) -> Smoothed:
    """The pass from the last point to the first.

    It carries `N`, the derivative of the later points' log-determinant in the state's covariance,
    and `r`, where `-2 r` is that of their quadratic form in the state's mean. Only a gradient can
    do without `careful`, which keeps more digits where the noise is small, and takes longer.
    """
    model, least = series.model, least_pivot(series.model)
    h, (basis, blocks) = model.observed, model.form

    def join(later: Any, lane: Any) -> tuple[Any, Any]:
        (n, r), (back, curvature, slope) = later, lane
        return (curvature + dot(dot(back, n), flip(back)), slope + dot(back, r)), later

    def step(later: Any, point: Any) -> tuple[Any, Smoothed]:
        (n, r), (coefficients, fresh, found) = later, point
        change, weight = model.at(coefficients).change, precision(found.pivot, least)
        x = kept(found.innovation * weight - dot(flip(found.gain), r))
        column, row = kept(dot(n, found.gain)), kept(dot(flip(found.gain), n))
        diagonal = weight + dot(row, found.gain)
        if careful:  # After a gap `N` shrinks by about the noise, and the sum below would cancel.
            left = kept(identity(len(h), model.dtype) - found.gain * flip(h))
            n = dot(flip(left), kept(dot(n, left))) + h * weight * flip(h)
        else:
            n = n - column * flip(h) + h * (diagonal * flip(h) - row)
        n, r = kept(n), r + h * x
        mean = dot(flip(found.column), r) - found.innovation
        variance = model.observe(found.column) - dot(flip(found.column), dot(n, found.column))
        half = kept(dot(n, change))
        n_change, r_change = kept(half + dot(flip(change), n + half)), kept(dot(flip(change), r))

        state, by_move = found.mean + dot(flip(found.moved), r), dot(n, found.moved)
        of_forms = [_paired(m, lambda i, j: -2 * r[i] * state[j])[None] for m in basis]
        of_logdet = [_paired(m, lambda i, j: 2 * by_move[i, j])[None, None] for m in basis]
        for block in blocks:
            of_forms.append(sum(r_change[i] * (2 * r[i] + r_change[i]) for i in block)[None])  # type: ignore[index]
            of_logdet.append(-sum(n_change[i, i] for i in block)[None, None])  # type: ignore[index]
        earlier = unless(fresh, (n + n_change, r + r_change))
        return earlier, Smoothed(x, diagonal, mean, variance, of_forms, of_logdet)

    nothing = tuple(jnp.zeros_like(part[0]) for part in returns[1:])
    ends = abreast(jax.lax.scan(join, nothing, returns, reverse=True)[1])
    points = model.coefficients, series.fresh, steps
    (_, reached), found = jax.lax.scan(step, ends, points, reverse=True)
    if not careful or not series.y.size:
        return found
    seams = finite(reached - jnp.roll(ends[1], 1, axis=2))
    x, mean = _closing(series, steps, returns[0], seams)
    return found._replace(x=found.x + x, mean=found.mean + mean)


def _closing(series: Series, steps: Step, backs: Any, seams: Small) -> tuple[Array, Array]:
    """What `x` and the means lack if `r` leaves each lane with `seams` more than enters the next.

    Joining the lanes cancels where the noise is small. The jumps that this leaves in `r` are small
    beside the solution, but the matrix multiplies them by the kernel's whole variance.
    """
    model = series.model

    def join(r: Small, lane: Any) -> tuple[Small, Small]:
        return lane[1] + dot(lane[0], r), r

    def step(r: Small, point: Any) -> tuple[Small, Any]:
        coefficients, fresh, found = point
        x = kept(-dot(flip(found.gain), r))
        r += model.observed * x
        earlier = unless(fresh, r + dot(flip(model.at(coefficients).change), r))
        return earlier, (x, dot(flip(found.column), r))

    lanes = backs, by_lane(seams)
    ends = abreast(jax.lax.scan(join, jnp.zeros_like(lanes[1][0]), lanes, reverse=True)[1])
    return jax.lax.scan(step, ends, (model.coefficients, series.fresh, steps), reverse=True)[1]


def _paired(matrix: Any, entry: Callable[[int, int], Array]) -> Array:
    """The sum of `matrix[i, j] * entry(i, j)`."""
    pairs = zip(*matrix.nonzero(), strict=True)
    return functools.reduce(jnp.add, (float(matrix[i, j]) * entry(i, j) for i, j in pairs))

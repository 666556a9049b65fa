"""The Kalman filter, and the pass back over it that gives solves and derivatives.

The filter is the factorisation `L S Lᵀ` of the matrix in order of time: its innovations are
`L⁻¹ y`, and their variances are the pivots `S`. An infinite noise makes a point unobserved.
"""

import functools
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
from structops.kernels._markov.model import Block, Model, Piece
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


def pivot_rounding(model: Model) -> Array:
    return jnp.finfo(model.dtype).eps * model.magnitude


def least_pivot(model: Model) -> Array:
    return _ROUNDINGS * pivot_rounding(model)


def precision(pivot: Array, least: Array) -> Array:
    """`1 / pivot`. A point whose pivot fails is passed over, so that results stay finite."""
    return 1 / jnp.where(pivot > least, pivot, jnp.inf)


def _advance(model: Model, prior: Small, share: Any, state: Any, point: Any) -> tuple[Any, Step]:
    """One step of the filter, from the covariance and the mean at the point before."""
    own, noise, y, fresh = point
    model = model.at(own)
    (covariance, mean), change = unless(fresh, state), model.change
    shift = kept(dot(change, covariance - prior))
    moved = covariance - prior + shift
    ahead = kept(covariance + shift + dot(moved, flip(change)))
    expected = kept(mean + dot(change, mean))
    # Taking both a row and a column damps whatever asymmetry rounding leaves.
    row, column = model.observe(ahead), flip(model.observe(flip(ahead)))
    pivot, innovation = model.observe(column) + noise[None, None], y - model.observe(expected)
    gain = column * precision(pivot, share * least_pivot(model))
    state = ahead - gain * row, expected + gain * innovation
    return state, Step(pivot, innovation, gain, moved, mean, column)


def _points(series: Series) -> Any:
    return series.model.points, series.noise, series.y, series.fresh


def _stretches(series: Series, share: Array) -> tuple[Small, Small, Small]:
    """Filter each lane from an unknown mean `m`, and the covariance `share * W`.

    It gives the last covariance; `[b, F]`, where the last mean is `b + F m`; and `[e, -J]`, where
    the lane's quadratic form is `mᵀ J m - 2 eᵀ m` and a constant.
    """
    model, (k, lanes), d = series.model, series.y.shape[2:], series.model.size
    prior = model.prior

    def step(carry: Any, point: Any) -> tuple[Any, None]:
        own, noise, y, fresh = point
        y = jnp.pad(y, [(0, 0), (0, d), (0, 0)])
        state, found = _advance(model, prior, share, carry[:2], (own, noise, y, fresh))
        least = share * least_pivot(model.at(own))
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
    negative = jnp.any(series.noise < 0) | model.is_improper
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
    step = functools.partial(_advance, series.model, series.model.prior, 1)
    return jax.lax.scan(step, starts, _points(series))[1], returns


class Smoothed(NamedTuple):
    """The solution and the inverse's diagonal, and each point's share of some derivatives.

    Those are of the quadratic forms and of the log-determinant, in each coefficient and weight.
    """

    x: Float[Array, "1 k lanes"]
    diagonal: Float[Array, "1 1 lanes"]
    mean: Float[Array, "1 k lanes"]  # Of the point without its noise, given all points; less `y`.
    variance: Float[Array, "1 1 lanes"]  # Of the same.
    of_forms: list[Float[Array, "entries k lanes"]]
    of_logdet: list[Float[Array, "entries 1 lanes"]]


def run_back(series: Series, steps: Step, returns: Any, careful: bool = False) -> Smoothed:
    """The pass from the last point to the first.

    It carries `N`, the derivative of the later points' log-determinant in the state's covariance,
    and `r`, where `-2 r` is that of their quadratic form in the state's mean. Only a gradient can
    do without `careful`, which keeps more digits where the noise is small, and takes longer.
    """
    pieces, blocks = series.model.form

    def join(later: Any, lane: Any) -> tuple[Any, Any]:
        (n, r), (back, curvature, slope) = later, lane
        return (curvature + dot(dot(back, n), flip(back)), slope + dot(back, r)), later

    def step(later: Any, point: Any) -> tuple[Any, Smoothed]:
        (n, r), (own, fresh, found) = later, point
        model = series.model.at(own)
        h, change, weight = model.observed, model.change, precision(found.pivot, least_pivot(model))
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
        # A weight's matrix is symmetric, so only the symmetric part of its derivative counts.
        of_move = lambda i, j: -2 * r[i, None] * state[None, j]
        of_weight = lambda i, j: r_change[i, None] * (2 * r[None, j] + r_change[None, j])
        of_forms = _shares(pieces, of_move, blocks, of_weight)
        of_move, of_weight = (
            lambda i, j: 2 * by_move[i, j, None],
            lambda i, j: -n_change[i, j, None],
        )
        of_logdet = _shares(pieces, of_move, blocks, of_weight)
        earlier = unless(fresh, (n + n_change, r + r_change))
        return earlier, Smoothed(x, diagonal, mean, variance, of_forms, of_logdet)

    nothing = tuple(jnp.zeros_like(part[0]) for part in returns[1:])
    ends = abreast(jax.lax.scan(join, nothing, returns, reverse=True)[1])
    points = series.model.points, series.fresh, steps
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
        own, fresh, found = point
        x = kept(-dot(flip(found.gain), r))
        r += model.at(own).observed * x
        earlier = unless(fresh, r + dot(flip(model.at(own).change), r))
        return earlier, (x, dot(flip(found.column), r))

    lanes = backs, by_lane(seams)
    ends = abreast(jax.lax.scan(join, jnp.zeros_like(lanes[1][0]), lanes, reverse=True)[1])
    return jax.lax.scan(step, ends, (model.points, series.fresh, steps), reverse=True)[1]


def _shares(pieces: list[Piece], of_move: Any, blocks: list[Block], of_weight: Any) -> list[Small]:
    """The derivatives in each entry of each coefficient and weight.

    The two functions give those in `A` and in `W`, for a slice of rows and one of columns.
    """
    found = []
    for pattern, start, order in pieces:
        part = [slice(i, i + order) for i in range(start, start + len(pattern) * order, order)]
        pairs = zip(*pattern.nonzero(), strict=True)
        found.append([float(pattern[i, j]) * of_move(part[i], part[j]) for i, j in pairs])
    for block in blocks:
        part = [slice(block.start + i, block.stop, block.size) for i in range(block.size)]
        found.append([of_weight(rows, rows) for rows in part])
    sums = (functools.reduce(jnp.add, terms) for terms in found)
    return [a.reshape(len(a) ** 2, *a.shape[2:]) for a in sums]

"""The Kalman filter, and the pass back over it that gives solves and derivatives.

The filter is the factorisation `L S Lᵀ` of the matrix in order of time: its innovations are
`L⁻¹ y`, and their variances are the pivots `S`. An infinite noise makes a point unobserved.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structops._core.folds import any_true, kept
from structops.kernels._markov.lanes import (
    Packed,
    Small,
    abreast,
    by_lane,
    dot,
    flip,
    identity,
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
    (covariance, mean), change = unless(fresh, state), model.blocks
    shift = kept(change.left_of(covariance - prior))
    moved = covariance - prior + shift
    ahead = kept(covariance + shift + change.right_of(moved, flipped=True))
    expected = kept(mean + change.left_of(mean))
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
    rows, index = jnp.hstack([a, b])[..., 0], jnp.arange(len(a))
    scaled = lambda row, j: row / jnp.where(row[j] == 0, 1, row[j])
    if len(a) == 1:  # The smallest are written out, since a loop takes long to compile.
        return scaled(rows[0], 0)[None, 1:, None]
    if len(a) == 2:
        first, second = jnp.where(abs(rows[1, 0]) > abs(rows[0, 0]), rows[::-1], rows)
        first = scaled(first, 0)
        second = scaled(second - second[0] * first, 1)
        return jnp.stack([first - first[1] * second, second])[:, 2:, None]

    def eliminate(rows: Array, j: Int[Array, ""]) -> tuple[Array, None]:
        best = jnp.argmax(jnp.where(index >= j, jnp.abs(rows[:, j]), -1))
        row = scaled(rows[best], j)
        rows = jnp.where((index == best)[:, None], rows[j][None], rows)
        return jnp.where((index == j)[:, None], row[None], rows - jnp.outer(rows[:, j], row)), None

    rows, _ = jax.lax.scan(eliminate, rows, index)
    return rows[:, len(a) :, None]


@jax.jit
def _joined(series: Series) -> tuple[Small, Float[Array, "lanes d columns 1"]]:
    """The covariance beside the mean that enter each lane, and what each does to a pass back."""
    model, k, d = series.model, series.y.shape[2], series.model.size
    # With a negative part, only the whole prior is sure to keep a lane's own pivots positive.
    negative = any_true(series.noise < 0) | model.is_improper
    share = jnp.where(negative, 1, _SHARE).astype(model.dtype)
    assumed = share * model.prior

    def join(state: Small, lane: Small) -> tuple[Small, tuple[Small, Small]]:
        covariance, mean = _columns(state, d, k)
        last, offset, transfer, linear, square = _columns(lane, d, k, d, k, d)
        excess, information = covariance - assumed, -square
        given = jnp.hstack([flip(transfer), information, linear - dot(information, mean)])
        found = _solve(identity(d, model.dtype) + dot(information, excess), given)
        found = found if series.fresh is None else jnp.where(jnp.isfinite(found), found, 0)
        back, _, slope = _columns(found, d, d, k)
        covariance = last + dot(transfer, dot(excess, back))
        mean = offset + dot(transfer, mean + dot(excess, slope))
        return jnp.hstack([covariance, mean]), (state, found)

    start = jnp.pad(model.prior, [(0, 0), (0, k), (0, 0)])
    starts, returns = jax.lax.scan(join, start, by_lane(jnp.hstack(_stretches(series, share))))[1]
    return abreast(starts), returns


def _columns(a: Small, *sizes: int) -> Any:
    return jax.lax.split(a, sizes, a.ndim - 2)


def run_filter(series: Series, *wanted: str) -> tuple[Packed, Array]:
    """Each point's `Step`, with its pivot and what else is `wanted`; and what a pass back needs."""
    model, (starts, returns) = series.model, _joined(series)
    prior = model.prior
    others: Any = dict.fromkeys(set(Step._fields) - {"pivot", *wanted})

    def step(state: Any, point: Any) -> tuple[Any, Packed]:
        state, found = _advance(model, prior, 1, state, point)
        return state, Packed.of(found._replace(**others))

    start = tuple(_columns(starts, model.size, series.y.shape[2]))
    return jax.lax.scan(step, start, _points(series))[1], returns


class Smoothed(NamedTuple):
    """The solution and the inverse's diagonal, and each point's moments without its noise."""

    x: Float[Array, "1 k lanes"]
    diagonal: Float[Array, "1 1 lanes"]
    mean: Float[Array, "1 k lanes"]  # Given all points; less `y`.
    variance: Float[Array, "1 1 lanes"]


class Slopes(NamedTuple):
    """The solution and the inverse's diagonal, and each point's share of some derivatives.

    Those are of the quadratic forms and of the log-determinant, in each coefficient and weight.
    """

    x: Float[Array, "1 k lanes"]
    diagonal: Float[Array, "1 1 lanes"]
    of_forms: list[Float[Array, "entries k lanes"]]
    of_logdet: list[Float[Array, "entries 1 lanes"]]


def smoothed(series: Series) -> tuple[Float[Array, "steps 1 1 lanes"], Smoothed]:
    """The pivots, and the moments given all points."""
    steps, returns = run_filter(series, "innovation", "gain", "column")
    return steps.open().pivot, _run_back(series, steps, returns, careful=True)


def slopes(series: Series) -> tuple[Step, Slopes]:
    """The filter's steps, and the derivatives of the likelihood."""
    steps, returns = run_filter(series, "innovation", "gain", "moved", "mean")
    return steps.open(), _run_back(series, steps, returns, careful=False).open()


def _run_back(series: Series, steps: Packed, returns: Array, careful: bool) -> Any:
    """The pass from the last point to the first.

    It carries `N`, the derivative of the later points' log-determinant in the state's covariance,
    and `r`, where `-2 r` is that of their quadratic form in the state's mean. Only a gradient can
    do without `careful`, which keeps more digits where the noise is small, and takes longer.
    """
    d, k = series.model.size, series.y.shape[2]

    def join(later: Small, lane: Small) -> tuple[Small, Small]:
        (n, r), (back, curvature, slope) = _columns(later, d, k), _columns(lane, d, d, k)
        return jnp.hstack([curvature + dot(dot(back, n), flip(back)), slope + dot(back, r)]), later

    def step(later: Any, point: Any) -> tuple[Any, Any]:
        (n, r), (own, fresh, found) = later, point
        model, found = series.model.at(own), found.open()
        h, change, weight = model.observed, model.blocks, precision(found.pivot, least_pivot(model))
        x = kept(found.innovation * weight - dot(flip(found.gain), r))
        column, row = kept(dot(n, found.gain)), kept(dot(flip(found.gain), n))
        diagonal = weight + dot(row, found.gain)
        if careful:  # After a gap `N` shrinks by about the noise, and the sum below would cancel.
            left = kept(identity(len(h), model.dtype) - found.gain * flip(h))
            n = dot(flip(left), kept(dot(n, left))) + h * weight * flip(h)
        else:
            n = n - column * flip(h) + h * model.once(diagonal * flip(h) - row)
        n, r = kept(n), r + h * x
        half = kept(change.right_of(n))
        n_change = kept(half + change.left_of(n + half, flipped=True))
        r_change = kept(change.left_of(r, flipped=True))
        earlier = unless(fresh, (n + n_change, r + r_change))
        if careful:
            mean = dot(flip(found.column), r) - found.innovation
            variance = model.observe(found.column) - dot(flip(found.column), dot(n, found.column))
            return earlier, Smoothed(x, diagonal, mean, variance)

        state, by_move = found.mean + dot(flip(found.moved), r), dot(n, found.moved)
        # A weight's matrix is symmetric, so only the symmetric part of its derivative counts.
        of_forms = _shares(
            model,
            lambda i, j: -2 * r[i, None] * state[None, j],
            lambda i, j: r_change[i, None] * (2 * r[None, j] + r_change[None, j]),
        )
        of_logdet = _shares(
            model, lambda i, j: 2 * by_move[i, j, None], lambda i, j: -n_change[i, j, None]
        )
        return earlier, Packed.of(Slopes(x, diagonal, of_forms, of_logdet))

    nothing = jnp.zeros((d, d + k, 1), returns.dtype)
    ends = tuple(_columns(abreast(jax.lax.scan(join, nothing, returns, reverse=True)[1]), d, k))
    points = series.model.points, series.fresh, steps
    (_, reached), found = jax.lax.scan(step, ends, points, reverse=True)
    if not careful or not series.y.size:
        return found
    seams = finite(reached - jnp.roll(ends[1], 1, axis=2))
    x, mean = _closing(series, steps, returns[:, :, :d], seams)
    return found._replace(x=found.x + x, mean=found.mean + mean)


def _closing(series: Series, steps: Packed, backs: Any, seams: Small) -> tuple[Array, Array]:
    """What `x` and the means lack if `r` leaves each lane with `seams` more than enters the next.

    Joining the lanes cancels where the noise is small. The jumps that this leaves in `r` are small
    beside the solution, but the matrix multiplies them by the kernel's whole variance.
    """
    model = series.model

    def join(r: Small, lane: Any) -> tuple[Small, Small]:
        return lane[1] + dot(lane[0], r), r

    def step(r: Small, point: Any) -> tuple[Small, Any]:
        own, fresh, found = point[0], point[1], point[2].open()
        x = kept(-dot(flip(found.gain), r))
        r += model.at(own).observed * x
        earlier = unless(fresh, r + model.at(own).blocks.left_of(r, flipped=True))
        return earlier, (x, dot(flip(found.column), r))

    lanes = backs, by_lane(seams)
    ends = abreast(jax.lax.scan(join, jnp.zeros_like(lanes[1][0]), lanes, reverse=True)[1])
    return jax.lax.scan(step, ends, (model.points, series.fresh, steps), reverse=True)[1]


def _shares(model: Model, of_move: Any, of_weight: Any) -> list[Small]:
    """The derivatives in each entry of each coefficient and weight.

    The two functions give those in `A` and in `W`, for a slice of rows and one of columns.
    """
    found = []
    for pattern, start, order in model.form.pieces:
        part = [slice(i, i + order) for i in range(start, start + len(pattern) * order, order)]
        pairs = zip(*pattern.nonzero(), strict=True)
        found.append([float(pattern[i, j]) * of_move(part[i], part[j]) for i, j in pairs])
    for block in model.form.blocks:
        part = [slice(block.start + i, block.stop, block.size) for i in range(block.size)]
        found.append([of_weight(rows, rows) for rows in part])
    sums = (functools.reduce(jnp.add, terms) for terms in found)
    return [a.reshape(len(a) ** 2, *a.shape[2:]) for a in sums]

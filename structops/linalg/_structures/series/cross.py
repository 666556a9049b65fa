"""The quadratic forms of the columns of a second kernel, which is never formed.

The new times join the old as unobserved points. The second kernel has moves `B`, weights `V` and
observed entries `G`. Seen from a new time, its column is `Gᵀ c` at each earlier point, where `c` is
`V G` carried back by `Bᵀ`, and `Gᵀ u` at each later one, where `u` is `V G` carried on by `B`. The
filter's innovations for that column are linear in `c` and in `u`, so each side's sum of squares is
a quadratic form, whose matrix obeys a recurrence that serves all new times at once.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structops.kernels._markov.lanes import Lanes, dot, flip, recur
from structops.kernels._markov.process import finite, model_of
from structops.kernels._markov.terms import Part
from structops.linalg._numerics.kalman import least_pivot, precision, run_filter
from structops.linalg._protocol.report import Status
from structops.linalg._protocol.segments import any_in
from structops.linalg._safeguards.fallback import if_needed
from structops.linalg._structures.series.series import Timeline, kernel_parts, series_of
from structops.operators._recognition.series import kernels_of
from structops.ragged._layout import lookup
from structops.ragged._segments import longest


def cross_forms(line: Timeline, cross: Any) -> tuple[Float[Array, " m"], Int[Array, "*segments"]]:
    """`diag(crossᵀ A⁻¹ cross)` and its status, where `cross` is one state-space kernel."""
    rows, (second,) = line.rows, kernel_parts(cross, line.working)
    (new, parts, lanes, noise), old = with_columns(line, cross), second.times
    differs = old != line.parts[0].times
    if rows is not None:
        differs &= rows.slot_mask
    second = second.then(_columns(cross, line.working))
    times = jnp.where(differs.any(), parts[0].times, second.times)
    forms, failed = _forms(parts, second._replace(times=times), noise, lanes)
    forms = if_needed(differs.any(), forms[len(old) :], _by_column, line, cross)

    columns = None if rows is None else cross.layouts[1]
    spoilt = any_in(columns, ~jnp.isfinite(new)) | any_in(rows, ~jnp.isfinite(old))
    status = line.verdict(any_in(rows, failed[: len(old)]))
    return forms, jnp.where(spoilt, int(Status.NON_FINITE), status)


def _columns(cross: Any, dtype: Any) -> Part:
    (kernel,) = kernels_of(cross)
    return Part.of(kernel.k, kernel._y, dtype)


def with_columns(
    line: Timeline, cross: Any, alike: bool = False
) -> tuple[Array, list[Part], Lanes, Array]:
    """The times of the columns of `cross`; and the line's parts, lanes and noise with them.

    If the two kernels are `alike`, the line has the columns' tasks too.
    """
    columns, ids = _columns(cross, line.working), None
    new, columns = columns.times, columns if alike else columns._replace(terms=[])
    if line.rows is not None:
        ids = jnp.concatenate([layout.segment_ids for layout in cross.layouts])
    parts = [part.then(columns) for part in line.parts]
    noise = jnp.broadcast_to(line.noise, line.size)
    noise = jnp.pad(noise, (0, len(new)), constant_values=jnp.inf)
    return new, parts, Lanes.of(finite(parts[0].times), ids, line.size), noise


@eqx.filter_jit
def _forms(
    parts: list[Part], second: Part, noise: Array, lanes: Lanes
) -> tuple[Float[Array, " n"], Bool[Array, " n"]]:
    """The form at each point, and whether its pivot has failed."""
    model, other = model_of(parts, lanes), model_of([second], lanes)
    steps, _ = run_filter(series_of(model, lanes, noise, jnp.zeros((len(noise), 0), noise.dtype)))
    weights = precision(steps.pivot, least_pivot(model))
    moves = model.points, other.points
    marks = lambda point: other.at(point[0][1]).observed
    start = lambda point: dot(other.prior, marks(point))
    form = lambda column, matrix: dot(flip(column), dot(matrix, column))

    def changes(point: Any) -> tuple[Array, Array, Array]:
        """`B - I`; `Hᵀ A`; and what the filter does to its mean, less the identity."""
        (own, theirs), gain = point[:2]
        at = model.at(own)
        change = at.change
        seen = flip(at.observed) + at.observe(change)
        return other.at(theirs).change, seen, change - gain * seen

    # The filter's mean is `X c`, where `X` follows from the points so far.
    def follow(point: Any) -> Any:
        b, _, closed = changes(point)
        return closed, b, point[1] * flip(marks(point))

    means = recur(follow, lambda _, x: x, (moves, steps.gain), lanes)
    inputs = moves, steps.gain, weights, means

    def before(point: Any) -> Any:
        b, seen, _ = changes(point)
        expected = flip(dot(seen, point[3]))
        innovation = marks(point) - expected - dot(b, expected)
        return b, b, innovation * flip(innovation) * point[2]

    # Later the state is `u` and the mean less `X u`. The mean itself would cancel against `u`.
    def after(point: Any) -> Any:
        (b, seen, closed), x = changes(point), point[3]
        ahead = flip(marks(point)) + other.at(point[0][1]).observe(b)
        innovation = jnp.hstack([ahead - dot(seen, x), -seen])
        drift = -dot(x + dot(closed, x), b + flip(b) + dot(flip(b), b))
        top = jnp.pad(b, [(0, 0), (0, model.size), (0, 0)])
        back = flip(jnp.vstack([top, jnp.hstack([drift, closed])]))
        return back, back, flip(innovation) * innovation * point[2]

    def so_far(point: Any, matrix: Array) -> Array:
        return form(start(point) + dot(flip(changes(point)[0]), start(point)), matrix)

    rest = lambda point, matrix: form(start(point), matrix[: other.size, : other.size])
    both = recur(before, so_far, inputs, lanes) + recur(after, rest, inputs, lanes, reverse=True)
    return lanes.collect(both)[:, 0], ~lanes.collect(steps.pivot > least_pivot(model))[:, 0]


def _by_column(line: Timeline, cross: Any) -> Float[Array, " m"]:
    """The same for rows that are not the line's times: a filter for each column of a series."""
    index = jnp.arange(line.size)
    if line.rows is None:
        first, count = jnp.zeros_like(index), cross.matrix_shape[1]
    else:
        columns = cross.layouts[1]
        starts = jnp.cumsum(columns.lengths) - columns.lengths
        first, count = lookup(starts, line.rows.segment_ids), longest(columns)

    @jax.checkpoint
    def one(j: Int[Array, ""]) -> Array:
        column = cross._entries(index, jnp.minimum(first + j, cross.matrix_shape[1] - 1))
        return line.sums(column.astype(line.working)[:, None])[0][..., 0]

    forms = jax.lax.map(one, jnp.arange(count))
    if line.rows is None:
        return forms
    positions = jnp.arange(columns.capacity) - lookup(starts, columns.segment_ids)
    return forms.at[positions, columns.segment_ids].get(mode="fill", fill_value=0)

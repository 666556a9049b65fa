"""A series without its noise, at new times, from the smoother.

The textbook's mean is a sum of large weights that cancel, and its variance a difference from the
prior's. The smoother has neither, so both keep their digits where the noise is small.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops._core.derivatives import positive_part
from structops.kernels._markov.lanes import Lanes
from structops.kernels._markov.model import Model
from structops.kernels._markov.process import finite, with_model
from structops.linalg._numerics.kalman import least_pivot, run_back, run_filter
from structops.linalg._protocol.report import Status
from structops.linalg._protocol.segments import any_in
from structops.linalg._structures.series.cross import with_columns
from structops.linalg._structures.series.series import Timeline, series_of


class Latent(NamedTuple):
    mean: Float[Array, "m k"]
    variance: Float[Array, " m"]
    status: Int[Array, "*segments"]


def latent(line: Timeline, cross: Any, y: Float[Array, "n k"] | None = None) -> Latent:
    """The moments at the columns of `cross`, which has the line's kernel and times, given `y`."""
    n, (new, parts, lanes, noise) = line.size, with_columns(line, cross, alike=True)
    y = jnp.zeros((n, 0), line.working) if y is None else jax.lax.optimization_barrier(y)
    padded = jnp.pad(finite(y), [(0, len(new)), (0, 0)])
    mean, variance, failed = with_model(_smooth, parts, lanes, noise, padded)
    status = line.verdict(any_in(line.rows, failed[:n] > 0), y)
    spoilt = any_in(None if line.rows is None else cross.layouts[1], ~jnp.isfinite(new))
    status = jnp.where(spoilt, int(Status.NON_FINITE), status)
    return Latent(mean[n:], positive_part(variance[n:]), status)


@jax.jit
def _smooth(model: Model, lanes: Lanes, noise: Array, y: Array) -> tuple[Array, Array, Array]:
    series = series_of(model, lanes, noise, y)
    steps, returns = run_filter(series)
    back = run_back(series, steps, returns, careful=True)
    failed = (~(steps.pivot > least_pivot(model))).astype(model.dtype)
    return lanes.collect(back.mean), lanes.collect(back.variance)[:, 0], lanes.collect(failed)[:, 0]

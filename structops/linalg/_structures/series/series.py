"""A state-space kernel plus noise as the filter reads it: one series, or the segments of many."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from structops import ragged
from structops._core.arrays import full_precision
from structops._core.derivatives import constant
from structops.kernels._markov.lanes import Lanes
from structops.kernels._markov.model import Model
from structops.kernels._markov.process import finite, model_of, with_model
from structops.kernels._markov.terms import Part, times_in
from structops.linalg._numerics.kalman import (
    Series,
    Step,
    least_pivot,
    pivot_rounding,
    precision,
    run_back,
    run_filter,
)
from structops.linalg._numerics.norms import non_finite
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._protocol.segments import any_in, non_finite_in
from structops.linalg._safeguards.verdicts import DOUBTFUL, error_bar
from structops.operators._base import Operator
from structops.operators._composites.scaled import diagonal_values, unscale
from structops.operators._composites.sum import split_diagonal
from structops.operators._ragged.blocks import RaggedBlocks
from structops.operators._recognition.series import kernels_of
from structops.ragged._ragged import Ragged

_DOUBTFUL_PIVOTS = 100  # A solve is checked if a pivot is within this many times the least allowed.


def kernel_parts(op: Operator, dtype: np.dtype) -> list[Part]:
    """The terms of each kernel in `op`, with the times of its rows."""
    if isinstance(op, RaggedBlocks):
        pairs = list(zip(op.scales, op.kernels, strict=True))
    else:
        pairs = list(map(unscale, split_diagonal(op)[0]))
    return [Part.of(one.k, one.x, dtype).scaled(scale.astype(dtype)) for scale, one in pairs]


class Timeline(NamedTuple):
    """`op` in the type `working`, with the order of its times.

    If `op` is ragged, every status and every sum has an entry for each segment.
    """

    op: Operator
    lanes: Lanes
    working: np.dtype

    @staticmethod
    def of(op: Operator, dtype: np.dtype) -> "Timeline":
        segments = op.rows.segment_ids if isinstance(op, RaggedBlocks) else None
        first = kernels_of(op)[0]
        return Timeline(op, Lanes.of(finite(times_in(first.k, first.x, dtype)), segments), dtype)

    @property
    def size(self) -> int:
        return len(self.op)

    @property
    def rows(self) -> Ragged | None:
        return self.op.rows if isinstance(self.op, RaggedBlocks) else None

    @property
    def parts(self) -> list[Part]:
        return kernel_parts(self.op, self.working)

    @property
    def given_noise(self) -> Float[Array, "*n"]:
        if isinstance(self.op, RaggedBlocks):
            noise = self.op.shift
        else:
            diagonal = split_diagonal(self.op)[1]
            noise = None if diagonal is None else diagonal_values(diagonal)
        noise = jnp.zeros((), self.working) if noise is None else noise.astype(self.working)
        return jax.lax.optimization_barrier(noise)  # XLA takes seconds to spread a constant one.

    @property
    def noise(self) -> Float[Array, "*n"]:
        """The noise as the filter takes it: infinite in a spare slot."""
        noise = finite(self.given_noise)
        return noise if self.rows is None else jnp.where(self.rows.slot_mask, noise, jnp.inf)

    def verdict(self, failed: Bool[Array, "*segments"], *b: Array) -> Int[Array, "*segments"]:
        """The status, given whether a pivot has failed, and the right-hand side if there is one."""
        parts, zero = constant(self.parts), jnp.zeros(1, self.working)
        at_zero = Model.of([(part.terms, zero) for part in parts], jnp.zeros(1, bool))
        bad = non_finite(*at_zero.coefficients, *at_zero.weights)
        for values in (*(part.times for part in parts), self.given_noise, *b):
            bad |= non_finite_in(self.rows, values)
        differ = any_in(self.rows, jnp.array(False))
        for part in parts[1:]:
            differ |= any_in(self.rows, part.times != parts[0].times)
        return first_failure(
            (bad, Status.NON_FINITE), (differ, Status.OTHER_TIMES), (failed, Status.NOT_POSITIVE)
        )

    def sums(self, y: Float[Array, "n k"]) -> tuple[Array, Array, Report]:
        """The quadratic forms and the log-determinant."""
        y = jax.lax.optimization_barrier(y)  # XLA takes seconds to compute with a constant one.
        given = self.noise, finite(y), self.rows
        inv_quad, logdet, failures, rounding = with_model(_sums, self.parts, self.lanes, *given)
        size = self.size if self.rows is None else self.rows.lengths.astype(self.working)
        stderr = error_bar(0, constant(rounding), size)
        report = Report.exact(self.verdict(failures > 0, y), self.working)
        return inv_quad, logdet, report._replace(stderr=stderr)

    def solve(self, b: Float[Array, "n k"]) -> tuple[Array, Int[Array, "*segments"]]:
        """The solution, on constants, and a verdict: it is in doubt if a pivot is near rounding."""
        model, b = model_of(self.parts, self.lanes), jax.lax.optimization_barrier(b)
        x, _, failures, doubt = _smooth(model, self.lanes, self.noise, finite(b), self.rows)
        # A derivative's solve has no report, so what is not finite must show in its result.
        x = jnp.where(jnp.isfinite(b), x, b)
        status = self.verdict(failures > 0, b)
        return x, jnp.where(doubt & (status == 0), DOUBTFUL, status)

    def inverse_diagonal(self) -> tuple[Float[Array, " n"], Report]:
        given = self.noise, jnp.zeros((self.size, 0), self.working), self.rows
        _, diagonal, failures, _ = with_model(_smooth, self.parts, self.lanes, *given)
        diagonal = diagonal if self.rows is None else jnp.where(self.rows.slot_mask, diagonal, 0)
        return diagonal, Report.exact(self.verdict(failures > 0), self.working)


def series_of(model: Model, lanes: Lanes, noise: Array, y: Float[Array, "n k"]) -> Series:
    return Series(model, lanes.spread(noise, jnp.inf), lanes.spread(y), lanes.edges)


def _total(values: Float[Array, "steps 1 k lanes"], lanes: Lanes, rows: Ragged | None) -> Array:
    if rows is None:
        return values.sum(axis=0).sum(axis=(0, 2))
    return ragged.sum(rows._replace(values=lanes.collect(values)))


def failed_pivots(model: Model, steps: Step, lanes: Lanes, rows: Ragged | None) -> Array:
    failed = ~(steps.pivot > least_pivot(model))
    return _total(failed.astype(model.dtype), lanes, rows)[..., 0]


@jax.jit
def _smooth(model: Model, lanes: Lanes, noise: Array, y: Array, rows: Ragged | None) -> Any:
    """The solution, the inverse's diagonal, how many pivots failed, and whether any is in doubt."""
    series = series_of(model, lanes, noise, y)
    steps, returns = run_filter(series)
    x, diagonal, *_ = run_back(series, steps, returns, careful=True)
    doubt = ~jnp.all(steps.pivot > _DOUBTFUL_PIVOTS * least_pivot(model))
    failures = failed_pivots(model, steps, lanes, rows)
    return lanes.collect(x), lanes.collect(diagonal)[:, 0], failures, doubt


@jax.jit
def _sums(model: Model, lanes: Lanes, noise: Array, y: Array, rows: Ragged | None) -> Any:
    """The quadratic forms, the log-determinant, how many pivots failed, and the logdet's error."""
    return _likelihood(series_of(model, lanes, noise, y), lanes, rows)


def _values(model: Model, steps: Step, lanes: Lanes, rows: Ragged | None) -> Any:
    weight = precision(steps.pivot, least_pivot(model))
    logs = jnp.log(jnp.where(weight > 0, steps.pivot, 1))
    forms = _total(steps.innovation**2 * weight, lanes, rows)
    # Whole numbers add up exactly, which in float32 keeps the digits beside many vast noises.
    parts = [jnp.round(logs), logs - jnp.round(logs)] if logs.dtype == jnp.float32 else [logs]
    logdet = functools.reduce(jnp.add, (_total(part, lanes, rows)[..., 0] for part in parts))
    rounding = 2 * _total(pivot_rounding(model) * weight, lanes, rows)[..., 0]
    return forms, logdet, failed_pivots(model, steps, lanes, rows), rounding


@eqx.filter_custom_jvp
def _likelihood(series: Series, lanes: Lanes, rows: Ragged | None) -> Any:
    return _values(series.model, run_filter(series)[0], lanes, rows)


@_likelihood.def_jvp
@full_precision
def _likelihood_jvp(primals: Any, tangents: Any) -> Any:
    """One pass back gives the whole gradient, and nothing is differentiated through a loop."""
    (series, lanes, rows), change = primals, tangents[0]
    steps, returns = run_filter(series)
    back = run_back(series, steps, returns)
    steps_of = lambda c: c if c is None else c.reshape(len(c), -1, 1, c.shape[-1])
    weights = (
        c if c is None or not c.ndim else c.reshape(1, -1, 1, 1) for c in change.model.weights
    )
    changes = (*map(steps_of, change.model.coefficients), *weights, steps_of(change.noise))
    added = functools.partial(_total, lanes=lanes, rows=rows)

    def along(slopes: list[Array]) -> Array:
        pairs = [(s, c) for s, c in zip(slopes, changes, strict=True) if c is not None]
        each = [(s * c).sum(axis=1, keepdims=True) for s, c in pairs if c.ndim]
        whole = added(functools.reduce(jnp.add, each) if each else jnp.zeros_like(slopes[-1]))
        return sum((added(s) * c for s, c in pairs if not c.ndim), whole)

    d_forms = along([*back.of_forms, -(back.x**2)])
    if change.y is not None:
        d_forms += added(2 * back.x * change.y)
    d_logdet = along([*back.of_logdet, back.diagonal])[..., 0]
    zero = jnp.zeros_like(d_logdet)
    return _values(series.model, steps, lanes, rows), (d_forms, d_logdet, zero, zero)

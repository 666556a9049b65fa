"""The factor of a state-space kernel plus noise, for one series or for the segments of many."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from structops import ragged
from structops._core.arrays import full_precision
from structops.kernels._markov.lanes import Lanes, times_of
from structops.kernels._markov.model import LARGEST_STATE, Model, is_markov, state_size, terms_of
from structops.kernels._markov.process import Part, finite, model_of, with_model
from structops.linalg._doubt import error_bar
from structops.linalg._factors.base import Implicit, Method, Quadratic, constant
from structops.linalg._factors.direct import by_cholesky, probe
from structops.linalg._factors.fallback import if_needed
from structops.linalg._krylov.tolerance import Tolerance, relative_norm
from structops.linalg._markov.filter import (
    Series,
    Step,
    least_pivot,
    pivot_rounding,
    precision,
    run_back,
    run_filter,
)
from structops.linalg._report import Report, Status, first_failure
from structops.linalg._segments.factor import by_segments
from structops.operators._base import Operator
from structops.operators._composites.scaled import diagonal_values, unscale, unscaled
from structops.operators._composites.sum import split_diagonal, total
from structops.operators._matrices.kernel import Kernel
from structops.operators._ragged.blocks import RaggedBlocks
from structops.ragged._layout import lookup
from structops.ragged._ragged import Ragged

_DOUBTFUL_PIVOTS = 100  # A solve is checked if a pivot is within this many times the least allowed.


def kernels_of(op: Operator) -> list[Any]:
    """The terms of `op` but its diagonal, without their scales."""
    if isinstance(op, RaggedBlocks):
        return list(op.kernels)
    return list(map(unscaled, split_diagonal(op)[0]))


def total_state(op: Operator) -> float:
    """The size of the state of `op`; infinity unless it is made of state-space kernels."""
    kernels = kernels_of(op)
    if not all(
        type(k) is Kernel and k._mesh is None and is_markov(k.k, k.x, len(k._mapped_shape))
        for k in kernels
    ):
        return np.inf
    size = sum(state_size(kernel.k) for kernel in kernels)
    return size if 0 < size <= LARGEST_STATE else np.inf


def parts_of(op: Operator, dtype: np.dtype) -> list[Part]:
    """The terms of each kernel in `op`, with the times of its rows."""
    if isinstance(op, RaggedBlocks):
        pairs = list(zip(op.scales, op.kernels, strict=True))
    else:
        pairs = list(map(unscale, split_diagonal(op)[0]))
    return [
        Part(
            [t._replace(weight=scale.astype(dtype) * t.weight) for t in terms_of(kernel.k, dtype)],
            times_of(kernel.x, dtype),
        )
        for scale, kernel in pairs
    ]


def filter_method(op: Operator, points: int, dtype: np.dtype) -> Method:
    d = int(total_state(op))
    memory = points * (d * d + 3 * d + 4) * dtype.itemsize
    return Method(f"Kalman filter, with a state of {d}", points * (16 * d**3 + 60), memory)


class MarkovFactor(Implicit):
    """It keeps only the order of the times. A filter costs little more than to read its results.

    If `op` is ragged, every status and every sum has an entry for each segment. A solve with a
    pivot near rounding is checked by its residual, and may fall back to Cholesky.
    """

    lanes: Lanes
    working: np.dtype = eqx.field(static=True)
    falls_back: bool = eqx.field(static=True)

    def __init__(self, op: Operator, dtype: np.dtype, falls_back: bool = False) -> None:
        self.size, self.op, self.working, self.falls_back = len(op), op, dtype, falls_back
        segments = op.rows.segment_ids if isinstance(op, RaggedBlocks) else None
        self.lanes = Lanes.of(finite(times_of(kernels_of(op)[0].x, dtype)), segments)

    @property
    def _strong_dtype(self) -> np.dtype:
        return self.working

    def method(self) -> Method:
        return filter_method(self.op, self.size, self.working)

    @property
    def rows(self) -> Ragged | None:
        return self.op.rows if isinstance(self.op, RaggedBlocks) else None

    @property
    def parts(self) -> list[Part]:
        return parts_of(self.op, self.working)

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
        parts, zero = constant(self.parts), jnp.zeros((), self.working)
        at_zero = Model.of([(part.terms, zero) for part in parts], jnp.array(False))
        bad = ~jnp.isfinite(jnp.stack(jax.tree.leaves(at_zero))).all()
        for values in (*(part.times for part in parts), self.given_noise, *b):
            flags = ~jnp.isfinite(values).all(axis=tuple(range(1, values.ndim)))
            bad |= any_in(self.rows, flags)
        differ = any_in(self.rows, jnp.array(False))
        for part in parts[1:]:
            differ |= any_in(self.rows, part.times != parts[0].times)
        return first_failure(
            (bad, Status.NON_FINITE), (differ, Status.OTHER_TIMES), (failed, Status.NOT_POSITIVE)
        )

    def sums(self, y: Float[Array, "n k"]) -> tuple[Array, Array, Int[Array, "*segments"], Array]:
        """The quadratic forms, the log-determinant, the status and the logdet's error bar."""
        y = jax.lax.optimization_barrier(y)  # XLA takes seconds to compute with a constant one.
        given = self.noise, finite(y), self.rows
        inv_quad, logdet, failures, rounding = with_model(_sums, self.parts, self.lanes, *given)
        size = self.size if self.rows is None else self.rows.lengths.astype(self.working)
        stderr = error_bar(0, constant(rounding), size)
        return inv_quad, logdet, self.verdict(failures > 0, y), stderr

    def status(self) -> Int[Array, ""]:
        return constant(self).logdet(False)[1].status

    def logdet(self, throw: bool) -> tuple[Float[Array, ""], Report]:
        _, value, status, stderr = self.sums(jnp.zeros((self.size, 0), self.working))
        return value, Report.exact(status, self.working)._replace(stderr=stderr)

    def quadratic(self, y: Float[Array, "n k"], logdet: bool, throw: bool) -> Quadratic:
        inv_quad, value, status, stderr = self.sums(y)
        value, stderr = (a if logdet else jnp.zeros_like(a) for a in (value, stderr))
        x = constant(self)._filtered(constant(y))[0]
        return Quadratic(inv_quad, value, x, Report.exact(status, y.dtype)._replace(stderr=stderr))

    def run(self, b: Float[Array, "n k"], transposed: bool) -> tuple[Float[Array, "n k"], Report]:
        x, report, doubt = self._filtered(b)
        doubt &= jnp.any((report.status == 0) | (report.status == Status.NOT_POSITIVE))
        passed = jnp.zeros(report.status.shape, bool)
        unstable = if_needed(doubt, passed, _is_unstable, self, b, x)
        report = report.after(first_failure((unstable, Status.NOT_POSITIVE)))
        if not self.falls_back:
            return x, report
        failed = report.status == Status.NOT_POSITIVE
        if self.rows is None:
            return if_needed(failed, (x, report), by_cholesky, self.op, b)
        x, status = if_needed(
            failed.any(), (x, report.status), _mended, self.op, b, x, report.status
        )
        return x, report._replace(status=status)

    def _filtered(self, b: Float[Array, "n k"]) -> tuple[Array, Report, Bool[Array, ""]]:
        model, b = model_of(self.parts, self.lanes), jax.lax.optimization_barrier(b)
        x, _, failures, doubt = _smooth(model, self.lanes, self.noise, finite(b), self.rows)
        # A derivative's solve has no report, so what is not finite must show in its result.
        x = jnp.where(jnp.isfinite(b), x, b)
        return x, Report.exact(self.verdict(failures > 0, b), b.dtype), doubt

    def inverse_diagonal(self) -> tuple[Float[Array, " n"], Report]:
        given = self.noise, jnp.zeros((self.size, 0), self.working), self.rows
        _, diagonal, failures, _ = with_model(_smooth, self.parts, self.lanes, *given)
        return diagonal, Report.exact(self.verdict(failures > 0), self.working)


def _mended(op: RaggedBlocks, b: Array, x: Array, status: Array) -> tuple[Array, Array]:
    """`x` and its status, with Cholesky's in each segment where the filter has failed."""
    failed, (dense, outcome) = status == Status.NOT_POSITIVE, by_segments(op, b)
    replaced = lookup(failed, op.rows.segment_ids)[:, None]
    return jnp.where(replaced, dense, x), jnp.where(failed, outcome, status)


def _is_unstable(factor: MarkovFactor, b: Array, x: Array) -> Bool[Array, "*segments"]:
    """Whether the residual of `x` is neither small nor explained by the rounding of the kernels.

    The noise stays out of that rounding, since one vast entry would excuse any residual.
    """
    op, norm = factor.op, functools.partial(norm_in, factor.rows)
    bare = op.replace(shift=None) if isinstance(op, RaggedBlocks) else total(split_diagonal(op)[0])
    sides = jnp.column_stack([jnp.ones(len(b), b.dtype), probe(len(b), b.dtype)])
    sides = jax.lax.optimization_barrier(sides)  # XLA is slow to compute with constants.
    gains, product = jnp.split(bare._matmul(jnp.hstack([sides, finite(x)])), [2], axis=1)
    residual = b - product - factor.given_noise.reshape(-1, 1) * x
    gain = norm(gains, sides).max(axis=-1, keepdims=True)
    rounding = 16 * jnp.finfo(b.dtype).eps * gain * norm(x, b)
    allowed = jnp.maximum(Tolerance.of(None, b.dtype).limit, rounding)
    return ~jnp.all(norm(residual, b) <= allowed, axis=-1)


def norm_in(rows: Ragged | None, r: Array, b: Float[Array, "n k"]) -> Float[Array, "*segments k"]:
    """`relative_norm`, in the one series or in each segment."""
    if rows is None:
        return relative_norm(r, b)
    largest = ragged.max(rows._replace(values=jnp.abs(b)))
    scale = lookup(jnp.where(largest > 0, largest, 1), rows.segment_ids, 1)
    squares = lambda v: ragged.sum(rows._replace(values=(v / scale) ** 2))
    return jnp.sqrt(squares(r) / jnp.maximum(squares(b), 1))


def any_in(rows: Ragged | None, flags: Bool[Array, "*n"]) -> Bool[Array, "*segments"]:
    """Whether any point is flagged, in the one series or in each segment."""
    if rows is None:
        return flags.any()
    return ragged.max(rows._replace(values=jnp.broadcast_to(flags, rows.capacity)))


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
    rounding = 2 * pivot_rounding(model) * _total(weight, lanes, rows)[..., 0]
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
    changes = (*change.model.coefficients, *change.model.weights, change.noise)
    added = functools.partial(_total, lanes=lanes, rows=rows)

    def along(slopes: list[Array]) -> Array:
        pairs = [(s, c) for s, c in zip(slopes, changes, strict=True) if c is not None]
        each = [s * c[:, None, None] for s, c in pairs if c.ndim]
        whole = added(functools.reduce(jnp.add, each) if each else jnp.zeros_like(slopes[0]))
        return sum((added(s) * c for s, c in pairs if not c.ndim), whole)

    d_forms = along([*back.of_forms, -(back.x**2)])
    if change.y is not None:
        d_forms += added(2 * back.x * change.y)
    d_logdet = along([*back.of_logdet, back.diagonal])[..., 0]
    zero = jnp.zeros_like(d_logdet)
    return _values(series.model, steps, lanes, rows), (d_forms, d_logdet, zero, zero)

"""What a call does with factors: its result, NaN for the failed members, and a report on each.

A ragged kernel comes as its blocks. Its members are the segments of its factor's `layout`.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from structops._core.arrays import result_dtype
from structops._core.derivatives import constant
from structops._core.folds import kept
from structops._core.unchecked import unchecked
from structops.linalg._protocol.factor import Factor
from structops.linalg._protocol.report import Report, Status, first_failure, nan_if_failed
from structops.linalg._protocol.segments import non_finite_in, norm_in
from structops.linalg._structures.products import check_whole, solve_from
from structops.operators._base import Operator
from structops.operators._batching.mapping import broadcast_map
from structops.operators._exact import exact
from structops.ragged._ragged import Ragged


class Prepared(NamedTuple):
    """A batch, its factors and their type, and whether to measure the residual of each solve."""

    op: Operator
    factors: Any
    dtype: np.dtype
    measure: bool
    was_kept: bool = False

    @property
    def layout(self) -> Ragged | None:
        return self.factors.layout if isinstance(self.factors, Factor) else None

    def report(self, factor: Factor, own: Report) -> Report:
        return factor.unless_edited(own) if self.was_kept else own


def preparation(f: Prepared, b: None) -> tuple[None, Report]:
    return None, broadcast_map(lambda factor: factor.preparation(f.dtype).filled(), f.factors)


def logdet(f: Prepared, b: None) -> tuple[Array, Report]:
    def one(factor: Factor) -> tuple[Array, Report]:
        value, report = factor.logdet()
        return _settle(value, f.report(factor, report), f.dtype, f.layout)

    return broadcast_map(one, f.factors)


def solve(f: Prepared, b: Array, guess: Array | None = None) -> tuple[Array, Report]:
    """`guess` is `(..., n, k)`. Only an iteration has a use for it."""

    def task(factor: Factor, columns: Array, *start: Array) -> tuple[Any, Array, Report]:
        x, report = solve_from(factor, columns, *start)
        return x, x, report

    start = () if guess is None else (guess.astype(f.dtype),)
    x, report = _on_columns(task, f, b, False, f.layout, *start)
    return _shaped(x, f, b), report


def inv_quad(f: Prepared, b: Array) -> tuple[Array, Report]:
    (forms, _), report = inv_quad_logdet(f, b, logdet=False)
    return forms, report


def column_forms(f: Prepared, b: Any) -> tuple[Array, Report]:
    slots = None if f.layout is None else b.layouts[1]

    def one(factor: Factor, b: Any) -> tuple[Array, Report]:
        forms, report = factor.column_forms(b)
        forms = forms if slots is None else b.spoil(forms)
        return _settle(forms, f.report(factor, report), f.dtype, f.layout, slots)

    return broadcast_map(one, f.factors, b)


def inv_quad_logdet(
    f: Prepared, b: Array, logdet: bool = True
) -> tuple[tuple[Array, Array], Report]:
    def task(factor: Factor, columns: Array) -> tuple[Any, Array, Report]:
        forms, value, x, report = factor.quadratic(columns, logdet)
        return (forms, value), x, report

    (forms, value), report = _on_columns(task, f, b, logdet, None)
    if f.layout is None:
        # The log-determinant keeps the operator's batch shape, even where `b`'s is larger.
        batch = f.op.batch_shape
        own = (1,) * (value.ndim - len(batch)) + batch
        spread = tuple(axis for axis, size in enumerate(own) if size != value.shape[axis])
        value = (jnp.nanmean(value, spread) if spread else value).reshape(batch)
    return (_shaped(forms, f, b), value), report


def _shaped(result: Array, f: Prepared, b: Array) -> Array:
    """`result`, whose last axis is the columns, with the shape that those have in `b`."""
    is_matrix = f.layout is None and b.ndim > 1
    return result if is_matrix else result.reshape(*result.shape[:-1], *b.shape[1:])


def _on_columns(
    task: Any, f: Prepared, b: Array, logdet: bool, slots: Ragged | None, *others: Array
) -> tuple[Any, Report]:
    # A float32 factor can't give a float64 answer, and its type must not claim one.
    dtype = min(result_dtype(f.op, b), f.dtype, key=lambda dtype: dtype.itemsize)

    def one(factor: Factor, op: Operator, columns: Array, *others: Array) -> tuple[Any, Report]:
        (result, x, report), fixed = task(factor, columns, *others), constant(columns)

        def product() -> Array:  # A failure is the report's to raise.
            return unchecked(exact(constant(op))._matmul)(constant(x))

        if not logdet:  # A singular factor has failed that already.
            report = check_whole(factor, report, fixed, product)
        if f.measure and (not factor.iterates or factor.is_direct_for(columns.shape[1])):
            residuals = norm_in(f.layout, fixed - product(), fixed)
            report = report._replace(residual=jnp.max(residuals, axis=-1, initial=0))
        report = report.after(first_failure((non_finite_in(f.layout, fixed), Status.NON_FINITE)))
        return _settle(result, f.report(factor, report), dtype, f.layout, slots)

    is_matrix = f.layout is None and b.ndim > 1
    columns = b if is_matrix else b.reshape(len(b), math.prod(b.shape[1:]))
    return broadcast_map(one, f.factors, f.op, columns.astype(f.dtype), *others, core_ndim=2)


def _settle(
    result: Any, report: Report, dtype: Any, layout: Ragged | None, slots: Ragged | None = None
) -> tuple[Any, Report]:
    """With a `layout`, `result` has a row for each segment, or else for each of `slots`."""
    result = jax.tree.map(lambda x: x.astype(dtype), result)
    if layout is None or slots is not None:
        is_broken = functools.partial(non_finite_in, slots)
    else:
        is_broken = lambda x: ~jnp.isfinite(x).all(axis=tuple(range(1, x.ndim)))  # type: ignore[assignment]
    result = result if layout is None else layout._spoil(result)
    overflow = functools.reduce(jnp.logical_or, map(is_broken, jax.tree.leaves(result)))
    report = constant(report.unless(overflow, Status.OVERFLOW)).filled()
    report = report._replace(
        status=kept(report.status),
        residual=report.residual.astype(dtype),
        stderr=report.stderr.astype(dtype),
    )
    return jax.tree.map(lambda x: nan_if_failed(x, report.status, slots), result), report

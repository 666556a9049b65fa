"""The filter over all the series of a ragged kernel, in one pass."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops.linalg._factors.base import Method, constant
from structops.linalg._markov.cross import cross_forms
from structops.linalg._markov.factor import (
    MarkovFactor,
    any_in,
    filter_method,
    norm_in,
    total_state,
)
from structops.linalg._memory import can_reserve
from structops.linalg._plan import Plan
from structops.linalg._report import Report, Status
from structops.linalg._segments.factor import RaggedFactor, SegmentFactor
from structops.operators._ragged.blocks import RaggedBlocks
from structops.ragged._segments import longest


class FilteredSegments(RaggedFactor):
    """It keeps nothing but its matrix, whose layout an entry point may replace."""

    falls_back: bool = eqx.field(static=True)

    def __init__(self, op: RaggedBlocks, plan: Plan) -> None:
        self.size, self.op, self.positive, self.working = op.rows.capacity, op, True, plan.dtype
        width = longest(op.rows)
        fits = not plan.replace(batch=()).excess(op, (width, width))
        self.falls_back = fits and can_reserve(width**2 * plan.dtype.itemsize)

    @property
    def filter(self) -> MarkovFactor:
        return MarkovFactor(self.op, self.working, self.falls_back)

    def method(self) -> Method:
        return filter_method(self.op, self.size, self.working)

    def each_logdet(self) -> list[Array]:
        return list(self.filter.sums(jnp.zeros((self.size, 0), self.working))[1:])

    def each_solve(self, b: Float[Array, "n k"], measure: bool) -> list[Array]:
        x, report = self.filter.solve(b, False)
        status = _or_overflow(report.status, any_in(self.op.rows, ~jnp.isfinite(x).all(axis=1)))
        return [x, status, self._residual(b, measure)]

    def each_quadratic(self, y: Float[Array, "n k"], logdet: bool, measure: bool) -> list[Array]:
        inv_quad, value, status, stderr = self.filter.sums(y)
        status = _or_overflow(status, ~jnp.isfinite(inv_quad).all(axis=1))
        return [inv_quad, value * logdet, status, self._residual(y, measure), stderr * logdet]

    def each_cross_quadratic(self, cross: RaggedBlocks, measure: bool) -> list[Array]:
        if len(cross.kernels) > 1 or cross.shift is not None or total_state(cross) == jnp.inf:
            dense = SegmentFactor(self.op, Plan.of(self.working, False))
            return dense.each_cross_quadratic(cross, measure)
        forms, status = cross_forms(self.filter, cross)
        columns = cross.layouts[1]
        status = _or_overflow(status, any_in(columns, ~jnp.isfinite(forms)))
        return [
            jnp.where(columns.slot_mask, forms, 0),
            status,
            jnp.zeros_like(status, forms.dtype),
        ]

    def each_inverse_diagonal(self) -> tuple[Float[Array, " n"], Int[Array, " segments"]]:
        """The inverse's diagonal, with zeros in the spare slots, and each segment's status."""
        diagonal, report = self.filter.inverse_diagonal()
        return jnp.where(self.op.rows.slot_mask, diagonal, 0), report.status

    def inverse_diagonal(self) -> tuple[Float[Array, " n"], Report]:
        diagonal, status = self.each_inverse_diagonal()
        spare = jnp.where(self.op.rows.slot_mask, 0, 1 / self._spare_diagonal)
        return diagonal + spare, self._report(status)

    def _residual(self, b: Float[Array, "n k"], measure: bool) -> Float[Array, " segments"]:
        rows = self.op.rows
        if not measure:
            return jnp.zeros(rows.num_segments, self.working)
        factor, b = constant((self.filter, b))
        unmet = b - factor.op._matmul(factor.run(b, False)[0])
        return jnp.max(norm_in(rows, unmet, b), axis=1, initial=0)


def _or_overflow(status: Array, overflowed: Array) -> Array:
    return jnp.where((status == 0) & overflowed, int(Status.OVERFLOW), status)

"""The Kalman filter as a factor, for one series or for the segments of many."""

from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structops._core.derivatives import constant
from structops.kernels._markov.lanes import Lanes
from structops.kernels._markov.process import finite
from structops.linalg._numerics.norms import Tolerance, probe
from structops.linalg._protocol.factor import Found, Method, Quadratic
from structops.linalg._protocol.plan import Plan
from structops.linalg._protocol.report import Report, Status
from structops.linalg._protocol.segments import norm_in
from structops.linalg._safeguards.check import Residual, Rounding, check, explained
from structops.linalg._safeguards.guarded import Guarded, backed
from structops.linalg._structures.ragged.factor import SegmentFactor
from structops.linalg._structures.series.cross import cross_forms
from structops.linalg._structures.series.draws import state_root
from structops.linalg._structures.series.latent import latent
from structops.linalg._structures.series.series import Timeline
from structops.operators._base import Operator
from structops.operators._composites.scaled import unscaled
from structops.operators._matrices.kernel import Kernel
from structops.operators._ragged.blocks import RaggedBlocks
from structops.operators._recognition.series import total_state
from structops.ragged._layout import rows
from structops.ragged._ragged import Ragged


class FilterFactor(Guarded):
    """It keeps only the order of the times. A filter costs little more than to read its results."""

    lanes: Lanes
    working: np.dtype = eqx.field(static=True)
    planner: type[Plan] = eqx.field(static=True)

    def __init__(self, op: Operator, plan: Plan) -> None:
        self.size, self.planner = len(op), type(plan)
        self.op, self.lanes, self.working = Timeline.of(op, plan.dtype)

    @property
    def _strong_dtype(self) -> np.dtype:
        return self.working

    @property
    def line(self) -> Timeline:
        return Timeline(self.op, self.lanes, self.working)

    @property
    def layout(self) -> Ragged | None:
        return self.line.rows

    def method(self) -> Method:
        d, n = int(total_state(self.op)), self.size
        memory = n * (d * d + 3 * d + 4) * self.working.itemsize
        return Method(f"Kalman filter, with a state of {d}", n * (16 * d**3 + 60), memory)

    def edits(self) -> list[Array]:
        """Other times are another matrix, which it serves if their order is the same."""
        return [self.lanes.gaps(finite(self.line.parts[0].times)) < 0]

    def _sums(self) -> tuple[Array, Report]:
        return self.line.sums(jnp.zeros((self.size, 0), self.working))[1:]

    def _rounding(self) -> Rounding:
        return Rounding(constant(self)._sums()[1].status)

    @backed
    def logdet(self) -> Found:
        return self._sums()

    @backed
    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        inv_quad, value, report = self.line.sums(y)
        value, stderr = (a if logdet else jnp.zeros_like(a) for a in (value, report.stderr))
        x, _ = constant(self).line.solve(constant(y))
        return Quadratic(inv_quad, value, x, report._replace(stderr=stderr))

    # Only the pass that solves finds the pivots, and with them the verdict.

    def _refined(self, b: Float[Array, "n k"], transposed: bool) -> tuple[Array, Array]:
        return self.line.solve(b)

    def _attempt(self, b: Float[Array, "n k"], transposed: bool) -> Found:
        x, verdict = self.line.solve(b)
        known = Rounding(verdict, int(Status.NOT_POSITIVE))
        return x, check(b, lambda: self._residual(b, x, transposed), known, self.layout)

    def _residual(self, b: Array, x: Array, transposed: bool) -> Residual:
        """It passes if it is small, or explained by the rounding of the kernels.

        The noise stays out of that rounding, since one vast entry would excuse any residual.
        """
        sides = jnp.column_stack([jnp.ones(len(b), b.dtype), probe(len(b), b.dtype)])
        sides = jax.lax.optimization_barrier(sides)  # XLA is slow to compute with constants.
        gains, product = jnp.split(self.line.product(jnp.hstack([sides, finite(x)])), [2], axis=1)
        sizes = norm_in(self.layout, jnp.hstack([gains, x]), jnp.hstack([sides, b]))
        rounding = explained(sizes[..., :2].max(axis=-1, keepdims=True), sizes[..., 2:])
        allowed = jnp.maximum(Tolerance.of(None, b.dtype).limit, rounding)
        return Residual(b - product - self.line.given_noise.reshape(-1, 1) * x, allowed)

    # What the filter adds to the protocol.

    @property
    def has_diagonal(self) -> bool:
        # An iterative fallback is for a matrix that can't be formed, so it can't serve here.
        return self.fallback is None or not self.fallback.iterates

    @backed
    def inverse_diagonal(self) -> Found:
        return self.line.inverse_diagonal()

    def _filters(self, cross: Operator) -> bool:
        """Whether `cross` is one state-space kernel, and no more."""
        if isinstance(cross, RaggedBlocks):
            is_one = len(cross.kernels) == 1 and cross.shift is None
        else:
            is_one = type(unscaled(cross)) is Kernel
        return is_one and self.has_diagonal and total_state(cross) < np.inf

    def has_forms(self, cross: Operator) -> bool:
        return self.layout is not None or self._filters(cross)

    @backed
    def column_forms(self, cross: Any) -> Found:
        if not self._filters(cross):
            dense = SegmentFactor(cast(RaggedBlocks, self.op), self.planner.of(self.working, False))
            return dense.column_forms(cross)
        return self._at_columns(cross, *cross_forms(self.line, cross))

    def conditional_mean(
        self, cross: Operator, b: Float[Array, "n k"], solved: Callable[[], Array]
    ) -> tuple[Array, Report | None]:
        # In float64, a product with the weights has digits to spare, and is quicker.
        if self.working != jnp.float32 or not self._filters(cross):
            return super().conditional_mean(cross, b, solved)
        return self._at_columns(cross, *latent(self.line, cross, b)[::2])

    def conditional_variance(self, cross: Operator, prior: Float[Array, " m"]) -> Found:
        if not self._filters(cross):
            return super().conditional_variance(cross, prior)
        return self._at_columns(cross, *latent(self.line, cross)[1:])

    def _at_columns(self, cross: Any, values: Array, status: Array) -> Found:
        if self.layout is not None:
            real = rows(cross.layouts[1].slot_mask, values)
            values = self.layout._spoil(jnp.where(real, values, 0))
        return values, Report.exact(status, self.working)

    def wide_root(self) -> tuple[Operator, Report]:
        """Times may be in any order, or repeated, and there need be no noise."""
        root, status = state_root(self.line)
        return root, Report.exact(jnp.max(status, initial=0), self.working)

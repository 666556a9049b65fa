"""The root `L √S` that the filter finds. It is lower-triangular in order of time."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops.kernels._markov.lanes import Lanes, dot, flip, linearly, recur
from structops.kernels._markov.model import Model
from structops.kernels._markov.process import model_of
from structops.linalg._numerics.kalman import run_filter
from structops.linalg._numerics.norms import non_finite
from structops.linalg._protocol.factor import Method
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._safeguards.check import Rounding
from structops.linalg._safeguards.guarded import Guarded
from structops.linalg._structures.series.series import Timeline, failed_pivots, series_of
from structops.operators._base import Operator
from structops.operators._structure import Structure


class FilterRoot(Structure):
    """The matrix that turns unit innovations into observations."""

    model: Model
    lanes: Lanes
    gain: Float[Array, "steps d 1 lanes"]
    deviation: Float[Array, "steps 1 1 lanes"]

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return len(self.lanes.order), len(self.lanes.order)

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self.apply(x, inverse=False)

    _rmatmul = Operator._rmatmul

    def _diagonal(self) -> Float[Array, " n"]:
        return self.lanes.collect(self.deviation)[:, 0]

    def apply(self, x: Float[Array, "n k"], inverse: bool) -> Float[Array, "n k"]:
        """The product with this matrix or with its inverse."""
        model, lanes = self.model, self.lanes
        ahead = lambda at, change: flip(at.observed) + at.observe(change)

        def move(point: tuple) -> tuple[Array, None, Array]:
            at, gain, given = model.at(point[0]), *point[1:]
            change = at.change
            return change - gain * ahead(at, change) if inverse else change, None, gain * given

        def read(point: tuple, mean: Array) -> Array:
            at = model.at(point[0])
            return dot(ahead(at, at.change), mean)

        def product(x: Array) -> Array:
            given = lanes.spread(x) if inverse else lanes.spread(x) * self.deviation
            expected = recur(move, read, (model.points, self.gain, given), lanes)
            return lanes.collect(
                (given - expected) / self.deviation if inverse else given + expected
            )

        return linearly(product, x.astype(self.dtype)).astype(x.dtype)


def filter_root(line: Timeline) -> tuple[FilterRoot, Int[Array, ""]]:
    """The root of one series' matrix, with its status."""
    lanes, nothing = line.lanes, jnp.zeros((line.size, 0), line.working)
    model = model_of(line.parts, lanes)
    steps, _ = run_filter(series_of(model, lanes, line.noise, nothing))
    usable = lanes.real[:, None, None] & (steps.pivot > 0)
    root = FilterRoot(model, lanes, steps.gain, jnp.sqrt(jnp.where(usable, steps.pivot, 1)))
    return root, line.verdict(failed_pivots(model, steps, lanes, None) > 0)


class FilterRootFactor(Guarded):
    op: FilterRoot

    def method(self) -> Method:
        return Method("a Kalman filter with known gains", 6 * self.size * self.op.model.size**3)

    def _rounding(self) -> Rounding:
        broken = non_finite(self.op.gain, self.op.deviation)
        return Rounding(first_failure((broken, Status.NON_FINITE)))

    def _raw(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        whiten = lambda b: self.op.apply(b, inverse=True)
        return jax.linear_transpose(whiten, b)(b)[0] if transposed else whiten(b)

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        return jnp.log(self.op.deviation).sum(), Report.exact(self.status(), self.op.dtype)

"""A 2 × 2 grid of blocks that is triangular, as the Cholesky factor of a grid is."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from structops.linalg._protocol.factor import Factor, Method, product_flops
from structops.linalg._protocol.report import Report
from structops.operators._base import Operator, transpose
from structops.operators._composites.concatenated import block
from structops.operators._indexing.selection import Positions, Selection
from structops.operators._matrices.zero import Zero
from structops.operators._structure import Structure, take


class TriangularGrid(Structure):
    """`[[first, 0], [corner, last]]`; or if it is not `lower`, `[[first, corner], [0, last]]`."""

    first: Operator
    corner: Operator
    last: Operator
    lower: bool = eqx.field(static=True)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        size = self.first.matrix_shape[0] + self.last.matrix_shape[0]
        return size, size

    @property
    def _grid(self) -> Operator:
        zero = Zero(*self.corner.matrix_shape[::-1])
        above, below = (zero, self.corner) if self.lower else (self.corner, zero)
        return block([[self.first, above], [below, self.last]])

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self._grid._matmul(x)

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        return self._grid._entries(rows, columns)

    def _diagonal(self) -> Float[Array, " n"]:
        return jnp.concatenate([self.first._diagonal(), self.last._diagonal()])

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        return take(self._grid, rows, columns)

    def _transpose(self) -> Operator:
        first, corner, last = map(transpose, (self.first, self.corner, self.last))
        return TriangularGrid(first, corner, last, not self.lower)


class TriangularGridFactor(Factor):
    first: Factor
    corner: Operator
    last: Factor
    lower: bool = eqx.field(static=True)

    def method(self) -> Method:
        return Method("substitution by blocks", product_flops(self.corner))

    def solve(self, b: Float[Array, "n k"]) -> tuple[Float[Array, "n k"], Report]:
        order = 1 if self.lower else -1
        early, late = (self.first, self.last)[::order]
        own, rest = jnp.split(b, [self.first.size])[::order]
        x, report = early.solve(own)
        y, second = late.solve(rest - self.corner._matmul(x))
        return jnp.concatenate([x, y][::order]), report.then(second)

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        (first, report), (last, second) = self.first.logdet(), self.last.logdet()
        return first + last, report.then(second)

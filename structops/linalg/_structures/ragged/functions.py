"""The inverse, the two roots and the eigenvectors of each segment of a ragged kernel."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops._core.derivatives import clipped_sqrt, constant, reciprocal
from structops._core.unchecked import unchecked
from structops.linalg._numerics.eigenvectors import Ties
from structops.linalg._protocol.compiled import compiled
from structops.linalg._protocol.plan import Plan
from structops.linalg._protocol.report import Report, nan_if_failed
from structops.linalg._protocol.solvers import Solver
from structops.linalg._safeguards.verdicts import root_status
from structops.linalg._structures.dense.factor import CholeskyFactor, LUFactor, dense_cholesky
from structops.linalg._structures.dense.spectrum import Eigen, dense_root, dense_spectrum, padded
from structops.linalg._structures.roots import Root
from structops.operators._base import Operator, Symmetry, symmetry, transpose
from structops.operators._matrices.triangular import Triangular
from structops.operators._ragged.function import Blocks, SegmentFunction, each_matrix
from structops.ragged._tile_loop import By, Tile


class SegmentInverse(SegmentFunction):
    """Its products are solves, which are quicker and more accurate than those of a formed one."""

    solver: Solver | None = eqx.field(static=True)
    planner: type[Plan] = eqx.field(static=True, repr=False)

    def __init__(self, op: Blocks, solver: Solver | None, planner: type[Plan]) -> None:
        self.op, self.solver, self.planner, self._symmetry = op, solver, planner, symmetry(op)

    def function(self) -> Callable[..., Any]:
        positive = self.planner.of(self.dtype, False, self.solver).needs_positive(self.op)
        declared = self.op.is_symmetric

        def invert(a: Array, real: Array) -> tuple[Array, Array]:
            a = a + jnp.diag(~real)
            factor = CholeskyFactor(a, declared) if positive else LUFactor(a)
            inverse, report = unchecked(factor.solve)(jnp.eye(len(a), dtype=a.dtype))
            return (inverse + inverse.T) / 2 if declared else inverse, report.status

        return invert

    @property
    def spare_diagonal(self) -> Float[Array, " n"]:
        return reciprocal(self.op.spare_diagonal)

    def _factor(self, dtype: Any) -> Any:
        return self.planner.of(dtype, False, self.solver).factor_segments(self.op)

    def each_status(self) -> Int[Array, " segments"]:
        return constant(self)._factor(self.dtype).status()

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return _solve(self, x)

    def _diagonal(self) -> Float[Array, " n"]:
        return _diagonal(self)

    def _transpose(self) -> Operator:
        return SegmentInverse(transpose(self.op), self.solver, self.planner)  # type: ignore[arg-type]


@compiled
def _solve(inverse: SegmentInverse, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
    x, report = unchecked(inverse._factor(b.dtype).solve)(b)
    return nan_if_failed(x, report.status, inverse.rows) + inverse.spare_diagonal[:, None] * b


@compiled
def _diagonal(inverse: SegmentInverse) -> Float[Array, " n"]:
    values, report = inverse._factor(inverse.dtype).inverse_diagonal()
    return nan_if_failed(values, report.status, inverse.rows) + inverse.spare_diagonal


class SegmentCholesky(SegmentFunction):
    def function(self) -> Callable[..., Any]:
        declared = self.op.is_symmetric
        return lambda a, real: dense_cholesky(a + jnp.diag(~real), declared)

    @property
    def spare_diagonal(self) -> Float[Array, " n"]:
        return clipped_sqrt(self.op.spare_diagonal)

    def member(self, index: int) -> Operator:
        return Triangular(super().member(index)._dense())


class SegmentSqrt(SegmentFunction):
    def __init__(self, op: Blocks) -> None:
        self.op, self._symmetry = op, Symmetry.PSD

    def function(self) -> Callable[..., Any]:
        declared = self.op.is_symmetric

        def root(a: Array, real: Array) -> tuple[Array, Array]:
            eigen = Eigen.of(a, declared)
            report = Report.exact(root_status(eigen.values, len(a)), a.dtype).after(eigen.status)
            return dense_root(a, eigen), report.status

        return root

    @property
    def spare_diagonal(self) -> Float[Array, " n"]:
        return clipped_sqrt(self.op.spare_diagonal)


class SegmentRoot(Root, SegmentSqrt):
    """The root of a ragged kernel's block-diagonal matrix."""

    op: Blocks

    def __init__(self, op: Blocks) -> None:
        SegmentSqrt.__init__(self, op)


class SegmentVectors(SegmentFunction):
    """Eigenvectors are kept: another decomposition might choose other signs, or another basis."""

    vectors: Float[Array, "slots+width width"]

    @property
    def arguments(self) -> list[tuple[By, Any]]:
        return [(By.SQUARE, self.vectors)]

    def function(self) -> Callable[..., Any]:
        return lambda a, real, vectors: (vectors, 0)

    @property
    def spare_diagonal(self) -> Float[Array, " n"]:
        return (~self.rows.slot_mask).astype(self.dtype)


def segment_spectra(op: Blocks) -> tuple[Float[Array, " n"], SegmentVectors, Int[Array, " s"]]:
    """Each segment's ascending eigenvalues in its slots, the vectors, and each segment's status."""
    declared, dtype, ties = op.is_symmetric, op.dtype, Ties(True, op.is_psd)

    def task(tile: Tile, a: Array) -> list[Array]:
        a = padded(a, tile.row_mask).astype(dtype)
        values, vectors, report = dense_spectrum(a, declared, ties)
        return [*(nan_if_failed(x, report.status) for x in (values, vectors._dense())), report[0]]

    values, vectors, status = each_matrix(op, task, [], [By.ROW, By.SQUARE, By.SEGMENT])
    return values + op.spare_diagonal, SegmentVectors(op, vectors), status

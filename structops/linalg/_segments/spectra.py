"""The inverse, the two roots and the eigenvectors of each segment of a ragged kernel."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops.linalg._compile import compiled
from structops.linalg._factors.base import constant
from structops.linalg._factors.direct import CholeskyFactor, LUFactor, dense_cholesky
from structops.linalg._plan import Plan
from structops.linalg._report import Report, nan_if_failed
from structops.linalg._routing import dispatch
from structops.linalg._rules import markov
from structops.linalg._solvers import Solver
from structops.linalg._spectral.root import Root
from structops.linalg._spectral.symmetric import (
    Eigen,
    clipped_sqrt,
    dense_root,
    dense_spectrum,
    reciprocal,
    root_status,
)
from structops.operators._base import Operator, Symmetry, symmetry, transpose
from structops.operators._matrices.triangular import Triangular
from structops.operators._ragged.function import Blocks, SegmentFunction, each_matrix
from structops.ragged._layout import lookup
from structops.ragged._tile_loop import By, Tile


class SegmentInverse(SegmentFunction):
    """Its products are solves, which are quicker and more accurate than those of a formed one."""

    solver: Solver | None = eqx.field(static=True)

    def __init__(self, op: Blocks, solver: Solver | None) -> None:
        self.op, self.solver, self._symmetry = op, solver, symmetry(op)

    def function(self) -> Callable[..., Any]:
        positive = Plan.of(self.dtype, False, self.solver).needs_positive(self.op)
        declared = self.op.is_symmetric

        def invert(a: Array, real: Array) -> tuple[Array, Array]:
            a = a + jnp.diag(~real)
            factor = CholeskyFactor(a, declared) if positive else LUFactor(a)
            inverse, report = factor.solve(jnp.eye(len(a), dtype=a.dtype), False)
            return (inverse + inverse.T) / 2 if declared else inverse, report.status

        return invert

    @property
    def spare_diagonal(self) -> Float[Array, " n"]:
        return reciprocal(self.op.spare_diagonal)

    def _factor(self, dtype: Any) -> Any:
        return dispatch.structured_factor(self.op, Plan.of(dtype, False, self.solver))

    def each_status(self) -> Int[Array, " segments"]:
        return constant(self)._factor(self.dtype).each_logdet()[1]

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return _solve(self, x)

    @property
    def is_filtered(self) -> bool:
        """Whether the segments are series, for which no matrix is formed."""
        return markov.serves_segments(self.op, Plan.of(self.dtype, False, self.solver))

    def _diagonal(self) -> Float[Array, " n"]:
        return _filtered_diagonal(self) if self.is_filtered else super()._diagonal()

    def _transpose(self) -> Operator:
        return SegmentInverse(transpose(self.op), self.solver)  # type: ignore[arg-type]


@compiled
def _solve(inverse: SegmentInverse, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
    x, status, _ = inverse._factor(b.dtype).each_solve(b, False)
    x = nan_if_failed(x, lookup(status, inverse.rows.segment_ids))
    return x + inverse.spare_diagonal[:, None] * b


@compiled
def _filtered_diagonal(inverse: SegmentInverse) -> Float[Array, " n"]:
    diagonal, status = inverse._factor(inverse.dtype).each_inverse_diagonal()
    diagonal = nan_if_failed(diagonal, lookup(status, inverse.rows.segment_ids))
    return diagonal + inverse.spare_diagonal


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
    """The root of a ragged kernel's block-diagonal matrix. Its leaves are a stored format."""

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
    declared, dtype = op.is_symmetric, op.dtype

    def task(tile: Tile, a: Array) -> list[Array]:
        # The padding's eigenvalues lie above Gershgorin's bound, so they come last.
        bound = 2 * jnp.abs(constant(a)).sum(1).max()
        padding = jnp.where(tile.row_mask, 0, jnp.where(bound > 0, bound, 1))
        values, vectors, report, _ = dense_spectrum((a + jnp.diag(padding)).astype(dtype), declared)
        return [*(nan_if_failed(x, report.status) for x in (values, vectors._dense())), report[0]]

    values, vectors, status = each_matrix(op, task, [], [By.ROW, By.SQUARE, By.SEGMENT])
    return values + op.spare_diagonal, SegmentVectors(op, vectors), status

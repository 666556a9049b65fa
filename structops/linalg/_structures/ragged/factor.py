"""A dense factorisation for each segment of a ragged kernel.

Each segment's matrix is padded with the identity to the smallest of a few static sizes, and goes
through the same Cholesky or LU factor as any dense matrix, with its guards and its derivatives.
A derivative factorises again, so that memory holds one segment's matrix at a time.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from structops import ragged
from structops._core.arrays import TooLargeError, size_excess
from structops._core.derivatives import constant
from structops._core.unchecked import unchecked
from structops.linalg._numerics import lapack
from structops.linalg._numerics.norms import non_finite
from structops.linalg._protocol.factor import Factor, Found, Method, Quadratic
from structops.linalg._protocol.plan import Plan
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._protocol.segments import non_finite_in
from structops.linalg._safeguards.verdicts import is_mirrored
from structops.linalg._structures.dense.factor import CholeskyFactor, LUFactor
from structops.linalg._structures.ragged.likelihoods import SIZES, likelihoods
from structops.operators._base import Operator
from structops.operators._matrices.dense import Dense
from structops.operators._ragged.blocks import RaggedBlocks
from structops.operators._ragged.function import Blocks, each_matrix
from structops.ragged._ragged import Ragged
from structops.ragged._segments import longest
from structops.ragged._tile_loop import By, Tile

# Kept factors take a row of `max_length` for each slot. Above this, each solve factorises anew.
_KEPT_BYTES = 2**28
FEW_SIZES = tuple(4**power for power in range(4, 12))  # A fallback seldom runs, but must compile.

# The arrays of a dense factor: how each is kept, and its value on the padding, where that isn't 0.
_SHARED = {"verdict": (By.SEGMENT, None), "value": (By.SEGMENT, None)}
_identity = lambda tile: jnp.diag(~tile.row_mask)
_ones = lambda tile: ~tile.row_mask[:, None]
_CHOLESKY: dict[str, tuple[By, Any]] = _SHARED | {"lower": (By.SQUARE, _identity)}
_LU: dict[str, tuple[By, Any]] = _SHARED | {
    "factors": (By.SQUARE, _identity),
    "order": (By.ROW, lambda tile: tile.rows * ~tile.row_mask),
    "rows": (By.ROW, _ones),
    "columns": (By.ROW, _ones),
}


class _SmallCholesky(CholeskyFactor):
    """Solves a small matrix's columns a few at a time, so OpenBLAS stays on one thread."""

    def __init__(self, a: Float[Array, "n n"], declared_symmetric: bool) -> None:
        super().__init__(a, declared_symmetric)

    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        quadratic = self._symmetric_quadratic if lapack.goes_in_parts(y) else super().quadratic
        return quadratic(y, logdet)

    def _raw(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        return lapack.on_one_thread(functools.partial(lapack.cholesky_solve, self.lower), b)


class _SymmetricCholesky(_SmallCholesky):
    """For a matrix that is symmetric by construction. It leaves out the check for NaN.

    Unless it is in doubt, only LAPACK reads the matrix: XLA would compute the kernel again for
    every other reader.
    """

    def __init__(self, a: Float[Array, "n n"]) -> None:
        self.size, self.op = len(a), Dense(a)
        self.lower = lapack.cholesky(a, symmetric=True)
        self.value = 2 * jnp.sum(jnp.log(jnp.diagonal(self.lower)))
        self.verdict = first_failure(*self._definiteness())

    @property
    def _scale(self) -> Float[Array, "n 1"]:
        return jnp.linalg.norm(self.lower, axis=1, keepdims=True)


def check_longest(op: Blocks, plan: Plan) -> None:
    """Refuse blocks whose longest segment is too large to form."""
    excess = size_excess(plan.batch + (longest(op.rows),) * 2, plan.dtype, plan.max_bytes, 0)
    if excess:
        raise TooLargeError(
            f"An exact factorisation of the longest segment is refused: {excess}. Lower "
            "max_length, raise max_bytes, as in solver=so.Cholesky(max_bytes=...), or pass "
            "so.block_diag(op) with solver=so.CG(), and key= for a logdet."
        )


class SegmentFactor(Factor):
    """Cholesky or LU of each segment. Its arrays have a row for each slot, and zeros if spare."""

    op: Blocks
    kept: tuple[Array, ...]
    positive: bool = eqx.field(static=True)
    chained: bool = eqx.field(static=True)
    working: np.dtype = eqx.field(static=True)
    sizes: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, op: Blocks, plan: Plan, sizes: tuple[int, ...] = SIZES) -> None:
        check_longest(op, plan)
        self.size, self.op, self.kept, self.sizes = op.rows.capacity, op, (), sizes
        self.positive, self.chained, self.working = (
            plan.needs_positive(op),
            plan.chained,
            plan.dtype,
        )

    @property
    def _strong_dtype(self) -> np.dtype:
        return self.working

    @property
    def layout(self) -> Ragged:
        return self.op.rows

    def method(self) -> Method:
        name, width = "Cholesky" if self.positive else "LU", longest(self.op.rows)
        flops = self.size * width**2 * (1 if self.positive else 2) / 3
        text = f"{name} for each segment, of up to {width:,} rows"
        return Method(text, flops, 2 * width**2 * self.working.itemsize)

    @property
    def _arrays(self) -> dict[str, tuple[By, Any]]:
        return _CHOLESKY if self.positive else _LU

    def keeping_factors(self) -> "SegmentFactor":
        """This factor with its triangles computed now, if they are small enough to keep."""
        width, names = longest(self.op.rows), list(self._arrays)
        if self.size * width * self.working.itemsize > _KEPT_BYTES and self.size > 4 * width:
            return self
        arrays = lambda tile, factor: [getattr(factor, name) for name in names]
        kept = constant(self)._each(arrays, [], [by for by, _ in self._arrays.values()])
        return eqx.tree_at(lambda f: f.kept, self, tuple(kept))

    def _each(
        self,
        task: Callable[..., Sequence[Array]],
        inputs: Sequence[tuple[By, Any]],
        outputs: Sequence[By],
        columns: Ragged | None = None,
    ) -> list[Array]:
        """`task(tile, dense factor, *windows on inputs)` for each segment."""
        arrays, dtype, count = self._arrays, self.working, len(self.kept)
        make: Any = functools.partial(LUFactor, whole=not self.chained)
        if self.positive and _is_symmetric_by_construction(self.op):
            make = _SymmetricCholesky
        elif self.positive:
            make = functools.partial(_SmallCholesky, declared_symmetric=self.op.is_symmetric)

        def on_matrix(tile: Tile, a: Array, *windows: Any) -> Sequence[Array]:
            a, kept = a.astype(dtype) + _identity(tile), windows[:count]
            factor = _restored(make, a, tile, arrays, kept) if kept else make(a)
            return unchecked(task)(tile, factor, *windows[count:])

        kept = [(by, x) for (by, _), x in zip(arrays.values(), constant(self.kept), strict=False)]
        return each_matrix(self.op, on_matrix, [*kept, *inputs], outputs, self.sizes, columns)

    def _report(self, outcome: Array, stderr: Array | None = None) -> Report:
        """Each segment's, given the status of its factor."""
        op = constant(self.op)  # A function's diagonal is dear, and its factor has checked it.
        own = op._diagonal() if isinstance(op, RaggedBlocks) else op.spare_diagonal
        report = Report.exact(outcome, self.working)
        report = report if stderr is None else report._replace(stderr=constant(stderr))
        return report.after(first_failure((non_finite_in(op.rows, own), Status.NON_FINITE)))

    @property
    def _has_likelihoods(self) -> bool:
        return self.positive and not self.kept and _is_symmetric_by_construction(self.op)

    def status(self) -> Int[Array, " segments"]:
        return constant(self).logdet()[1].status

    def logdet(self) -> Found:
        if self._has_likelihoods:
            return likelihoods(self.op, jnp.zeros((self.size, 0), self.working))[1::2]
        task = lambda tile, f: [f.logdet()[0], f.status(), _stderr(tile, f)]
        value, outcome, stderr = self._each(task, [], [By.SEGMENT] * 3)
        return value, self._report(outcome, stderr)

    def solve(self, b: Float[Array, "n k"]) -> Found:
        def task(tile: Tile, factor: Any, b: Array) -> list[Array]:
            x, report = factor.solve(b)
            return [x, report.status]

        x, outcome = self._each(task, [(By.ROW, b)], [By.ROW, By.SEGMENT])
        return x, self._report(outcome)

    def run(self, b: Float[Array, "n k"], transposed: bool) -> Found:
        """As the fallback of symmetric blocks."""
        return self.solve(b)

    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        if self._has_likelihoods and logdet:
            return likelihoods(self.op, y)

        def task(tile: Tile, factor: Any, y: Array) -> list[Array]:
            inv_quad, value, _, report = factor.quadratic(y, logdet)
            return [inv_quad, value, report.status, _stderr(tile, factor) if logdet else value]

        inv_quad, value, outcome, stderr = self._each(task, [(By.ROW, y)], [By.SEGMENT] * 4)
        x, _ = constant(self).solve(constant(y))  # XLA drops it unless it is read.
        return Quadratic(inv_quad, value, x, self._report(outcome, stderr))

    def inverse_diagonal(self) -> Found:
        def task(tile: Tile, factor: Any) -> list[Array]:
            found = factor.quadratic(jnp.eye(factor.size, dtype=factor.dtype), False)
            return [found.inv_quad, found.report.status]

        values, outcome = self._each(task, [], [By.ROW, By.SEGMENT])
        return values, self._report(outcome)

    def has_forms(self, cross: Operator) -> bool:
        return True

    def column_forms(self, cross: Any) -> Found:
        dtype, columns, read = self.working, cross.layouts[1], cross.tile_reader()

        def task(tile: Tile, factor: Any, *windows: Any) -> list[Array]:
            y = read(tile, *windows).astype(dtype)
            found = factor.quadratic(y, False)
            outcome = jnp.where(non_finite(y), int(Status.NON_FINITE), found.report.status)
            return [found.inv_quad, jnp.full(len(y), outcome)]

        inv_quad, outcome = self._each(task, cross.tile_inputs(), [By.COLUMN] * 2, columns)
        return inv_quad, self._report(jnp.maximum(ragged.max(columns._replace(values=outcome)), 0))


def _is_symmetric_by_construction(op: Blocks) -> bool:
    return isinstance(op, RaggedBlocks) and all(map(is_mirrored, op.kernels))


def _restored(make: Any, a: Array, tile: Tile, arrays: dict, kept: Sequence[Array]) -> Factor:
    """The factor `make(a)`, put together from windows on the arrays that were kept."""
    pads = (pad for _, pad in arrays.values())
    parts = [x if pad is None else x + pad(tile) for x, pad in zip(kept, pads, strict=True)]
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(make, a))
    where = lambda f: [f.op.a, *(getattr(f, name) for name in arrays)]
    return eqx.tree_at(where, blank, [a, *parts])


def _stderr(tile: Tile, factor: Any) -> Float[Array, ""]:
    return factor.stderr(tile.row_mask.sum().astype(factor.dtype))

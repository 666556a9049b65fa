"""A dense factorisation for each segment of a ragged kernel.

Each segment's matrix is padded with the identity to the smallest of a few static sizes, and goes
through the same Cholesky or LU factor as any dense matrix, with its guards and its derivatives.
A derivative factorises again, so that memory holds one segment's matrix at a time.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from structops import ragged
from structops._core.arrays import TooLargeError, size_excess
from structops.kernels._engine.matrix import is_symmetric
from structops.linalg import _lapack
from structops.linalg._doubt import error_bar
from structops.linalg._factors.base import Factor, Method, Quadratic, SymmetricImplicit, constant
from structops.linalg._factors.direct import (
    CholeskyFactor,
    LUFactor,
    divisor_status,
)
from structops.linalg._krylov.tolerance import relative_norm
from structops.linalg._plan import Plan
from structops.linalg._report import Report, Status, first_failure, non_finite
from structops.linalg._segments.likelihoods import (
    SIZES,
    goes_in_parts,
    likelihoods,
    on_one_thread,
)
from structops.operators._matrices.dense import Dense
from structops.operators._ragged.blocks import RaggedBlocks
from structops.operators._ragged.function import Blocks, each_matrix
from structops.ragged._ragged import Ragged
from structops.ragged._segments import longest
from structops.ragged._tile_loop import By, Tile

# Kept factors take a row of `max_length` for each slot. Above this, each solve factorises anew.
_KEPT_BYTES = 2**28
_FEW_SIZES = tuple(4**power for power in range(4, 12))  # A fallback seldom runs, but must compile.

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

    def quadratic(self, y: Float[Array, "n k"], logdet: bool, throw: bool) -> Quadratic:
        kind = SymmetricImplicit if goes_in_parts(y) else CholeskyFactor
        return kind.quadratic(self, y, logdet, throw)

    def _substitute(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return on_one_thread(super()._substitute, b)


class _SymmetricCholesky(_SmallCholesky):
    """For a matrix that is symmetric by construction. It leaves out the check for NaN.

    Unless it is in doubt, only LAPACK reads the matrix: XLA would compute the kernel again for
    every other reader.
    """

    def __init__(self, a: Float[Array, "n n"]) -> None:
        self.size, self.op = len(a), Dense(a)
        self.lower = _lapack.cholesky(a, symmetric=True)
        self.value = 2 * jnp.sum(jnp.log(jnp.diagonal(self.lower)))
        self.verdict = first_failure(*self._definiteness())

    @property
    def _units(self) -> Float[Array, "n 1"]:
        return jnp.linalg.norm(self.lower, axis=1, keepdims=True)


class RaggedFactor(Factor):
    """What the table must give for square ragged blocks. Methods `each_...` report by segment.

    Their arrays have the type `working`, and one row for each slot, with zeros in the spare ones.
    """

    op: Blocks
    positive: bool = eqx.field(static=True)
    working: np.dtype = eqx.field(static=True)

    @property
    def _strong_dtype(self) -> np.dtype:
        return self.working

    def keeping_factors(self) -> "RaggedFactor":
        """This factor with the work done that later solves can share."""
        return self

    @abc.abstractmethod
    def each_logdet(self) -> list[Array]:
        """Each segment's log-determinant, status and standard error."""

    @abc.abstractmethod
    def each_solve(self, b: Float[Array, "n k"], measure: bool) -> list[Array]:
        """The solution, and each segment's status and residual, which is 0 unless `measure`."""

    @abc.abstractmethod
    def each_quadratic(self, y: Float[Array, "n k"], logdet: bool, measure: bool) -> list[Array]:
        """Each segment's quadratic forms, log-determinant, status, residual and standard error."""

    @abc.abstractmethod
    def each_cross_quadratic(self, cross: RaggedBlocks, measure: bool) -> list[Array]:
        """The quadratic form of each column of `cross`, and each segment's status and residual."""

    # As the factor of one matrix, in which each spare slot is a block of its own.

    @property
    def _spare_diagonal(self) -> Float[Array, " n"]:
        return jnp.where(self.op.rows.slot_mask, 1, self.op.spare_diagonal).astype(self.working)

    def _report(self, status: Int[Array, " segments"]) -> Report:
        spare = divisor_status(self._spare_diagonal, self.positive)
        return Report.exact(jnp.maximum(jnp.max(status, initial=0), spare), self.working)

    def status(self) -> Int[Array, ""]:
        return constant(self).logdet(False)[1].status

    def solve(self, b: Float[Array, "n k"], throw: bool) -> tuple[Float[Array, "n k"], Report]:
        x, status, _ = self.each_solve(b, False)
        x = jnp.where(self.op.rows.slot_mask[:, None], x, b / self._spare_diagonal[:, None])
        return x, self._report(status)

    def logdet(self, throw: bool) -> tuple[Float[Array, ""], Report]:
        values, status, stderr = self.each_logdet()
        report = self._report(status)._replace(stderr=constant(stderr).sum())
        return values.sum() + jnp.log(jnp.abs(self._spare_diagonal)).sum(), report


def check_longest(op: Blocks, plan: Plan) -> None:
    """Refuse blocks whose longest segment is too large to form."""
    excess = size_excess(plan.batch + (longest(op.rows),) * 2, plan.dtype, plan.max_bytes, 0)
    if excess:
        raise TooLargeError(
            f"An exact factorisation of the longest segment is refused: {excess}. Lower "
            "max_length, raise max_bytes, as in solver=so.Cholesky(max_bytes=...), or pass "
            "so.block_diag(op) with solver=so.CG(), and key= for a logdet."
        )


class SegmentFactor(RaggedFactor):
    """Cholesky or LU of each segment."""

    kept: tuple[Array, ...]

    def __init__(self, op: Blocks, plan: Plan) -> None:
        check_longest(op, plan)
        self.size, self.op, self.kept = op.rows.capacity, op, ()
        self.positive, self.working = plan.needs_positive(op), plan.dtype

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
        make: Any = functools.partial(LUFactor, whole=True)
        if self.positive and _is_symmetric_by_construction(self.op):
            make = _SymmetricCholesky
        elif self.positive:
            make = functools.partial(_SmallCholesky, declared_symmetric=self.op.is_symmetric)

        def on_matrix(tile: Tile, a: Array, *windows: Any) -> Sequence[Array]:
            a, kept = a.astype(dtype) + _identity(tile), windows[:count]
            factor = _restored(make, a, tile, arrays, kept) if kept else make(a)
            return task(tile, factor, *windows[count:])

        kept = [(by, x) for (by, _), x in zip(arrays.values(), constant(self.kept), strict=False)]
        return each_matrix(self.op, on_matrix, [*kept, *inputs], outputs, SIZES, columns)

    def _status(self, outcome: Array, finite_result: Any = True, *b: Array) -> Array:
        """Each segment's status, given its factor's, and the right-hand side if there is one."""
        op = constant(self.op)  # A function's diagonal is dear, and its factor has checked it.
        own = op._diagonal() if isinstance(op, RaggedBlocks) else op.spare_diagonal
        inputs = jnp.column_stack([own, *b])
        status = jnp.where((outcome != 0) | finite_result, outcome, int(Status.OVERFLOW))
        return jnp.where(_all_finite(inputs, self.op.rows), status, int(Status.NON_FINITE))

    @property
    def _has_likelihoods(self) -> bool:
        return self.positive and not self.kept and _is_symmetric_by_construction(self.op)

    def each_logdet(self) -> list[Array]:
        if self._has_likelihoods:
            found = likelihoods(self.op, jnp.zeros((self.size, 0), self.working))
            return [found.logdet, found.status, found.stderr]
        task = lambda tile, f: [f.logdet(False)[0], f.status(), _stderr(tile, f)]
        value, outcome, stderr = self._each(task, [], [By.SEGMENT] * 3)
        return [value, self._status(outcome), stderr]

    def each_solve(self, b: Float[Array, "n k"], measure: bool) -> list[Array]:
        def task(tile: Tile, factor: Any, b: Array) -> list[Array]:
            x, report = factor.solve(b, False)
            return [x, report.status, _residual(factor, b, x, measure)]

        x, outcome, residual = self._each(task, [(By.ROW, b)], [By.ROW, By.SEGMENT, By.SEGMENT])
        return [x, self._status(outcome, _all_finite(x, self.op.rows), b), residual]

    def each_quadratic(self, y: Float[Array, "n k"], logdet: bool, measure: bool) -> list[Array]:
        if self._has_likelihoods and logdet and not measure:
            inv_quad, value, status, stderr = likelihoods(self.op, y)
            return [inv_quad, value, status, jnp.zeros_like(value), stderr]

        def task(tile: Tile, factor: Any, y: Array) -> list[Array]:
            inv_quad, value, x, report = factor.quadratic(y, logdet, False)
            residual, stderr = _residual(factor, y, x, measure), _stderr(tile, factor)
            return [inv_quad, value, report.status, residual, stderr if logdet else report.stderr]

        inv_quad, value, outcome, *errors = self._each(task, [(By.ROW, y)], [By.SEGMENT] * 5)
        return [inv_quad, value, self._status(outcome, _all_finite(inv_quad), y), *errors]

    def each_cross_quadratic(self, cross: RaggedBlocks, measure: bool) -> list[Array]:
        dtype, columns, read = self.working, cross.layouts[1], cross.tile_reader()

        def task(tile: Tile, factor: Any, *windows: Any) -> list[Array]:
            y = read(tile, *windows).astype(dtype)
            inv_quad, _, x, report = factor.quadratic(y, False, False)
            outcome = jnp.where(non_finite(y), int(Status.NON_FINITE), report.status)
            verdict = outcome, _residual(factor, y, x, measure)
            return [inv_quad, *(jnp.full(len(y), part) for part in verdict)]

        inv_quad, *verdict = self._each(task, cross.tile_inputs(), [By.COLUMN] * 3, columns)
        outcome, residual = (
            jnp.maximum(ragged.max(columns._replace(values=v)), 0) for v in constant(verdict)
        )
        return [inv_quad, self._status(outcome, _all_finite(inv_quad, columns)), residual]


def by_segments(op: RaggedBlocks, b: Float[Array, "n k"]) -> list[Array]:
    """Cholesky's solution and each segment's status, as a fallback that has no derivatives."""

    def task(tile: Tile, a: Array, b: Array) -> list[Array]:
        x, report = _SymmetricCholesky(a.astype(b.dtype) + _identity(tile)).run(b, False)
        return [x, report.status]

    return each_matrix(op, task, [(By.ROW, b)], [By.ROW, By.SEGMENT], _FEW_SIZES)


def _is_symmetric_by_construction(op: Blocks) -> bool:
    return isinstance(op, RaggedBlocks) and all(
        kernel.y is None and is_symmetric(kernel.k) for kernel in op.kernels
    )


def _restored(make: Any, a: Array, tile: Tile, arrays: dict, kept: Sequence[Array]) -> Factor:
    """The factor `make(a)`, put together from windows on the arrays that were kept."""
    pads = (pad for _, pad in arrays.values())
    parts = [x if pad is None else x + pad(tile) for x, pad in zip(kept, pads, strict=True)]
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(make, a))
    where = lambda f: [f.op.a, *(getattr(f, name) for name in arrays)]
    return eqx.tree_at(where, blank, [a, *parts])


def _stderr(tile: Tile, factor: Any) -> Float[Array, ""]:
    return error_bar(factor.verdict, factor.rounding(), tile.row_mask.sum().astype(factor.dtype))


def _residual(factor: Any, b: Array, x: Array, measure: bool) -> Float[Array, ""]:
    a, b, x = constant((factor.op.a, b, x))
    return jnp.max(relative_norm(b - a @ x, b), initial=0) if measure else jnp.zeros((), b.dtype)


def _all_finite(values: Array, layout: Ragged | None = None) -> Bool[Array, " segments"]:
    """Whether each segment's values are finite. Without a layout, they have one row a segment."""
    finite = jnp.isfinite(values).all(axis=tuple(range(1, values.ndim)))
    return finite if layout is None else ragged.min(layout._replace(values=finite))

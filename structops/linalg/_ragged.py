"""The tasks of `_factorization.py` for a ragged kernel: a result and a report for each segment."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from structops._core.arrays import result_dtype
from structops.linalg._compile import compiled
from structops.linalg._factorization import Factorization, finish
from structops.linalg._factors.base import constant
from structops.linalg._plan import Plan
from structops.linalg._report import Report, nan_if_failed
from structops.linalg._routing import dispatch
from structops.linalg._segments.factor import RaggedFactor
from structops.linalg._solvers import Direct, Solver
from structops.operators._ragged.blocks import RaggedBlocks
from structops.operators._ragged.kernel import RaggedKernel, flat_columns
from structops.ragged._layout import compare, lookup
from structops.ragged._ragged import Ragged


class RaggedFactorization(Factorization):
    """The `Factorization` of a ragged kernel. Its methods take a `Ragged`."""

    _factor: RaggedFactor

    def solve(self, b: Any, *, return_info: bool = False, throw: bool | None = None) -> Any:
        """The solution for each segment of `b`, as a `Ragged`."""
        return self._call(solve_with, b, return_info, throw)

    def logdet(self, *, return_info: bool = False, throw: bool | None = None) -> Any:
        """`log|det|` of each member; 0 for an empty one."""
        return self._call(logdet_with, None, return_info, throw)

    def inv_quad(self, b: Any, *, return_info: bool = False, throw: bool | None = None) -> Any:
        """`b @ inv(op) @ b` for each segment and column of `b`.

        If `b` is a ragged cross-kernel, the result is a `Ragged` in the layout of its `y`.
        """
        return self._call(inv_quad_with, b, return_info, throw)

    def _call(self, task: Any, b: Any, return_info: bool, throw: bool | None) -> Any:
        throw = self._throw if throw is None else throw
        return finish(task(self, b, return_info, throw), return_info, throw)


def check_direct(solver: Solver | None) -> None:
    if not isinstance(solver, Direct | None):
        raise ValueError(
            f"solver must be so.Cholesky(), so.LU() or None for a ragged kernel, but got "
            f"{solver!r}. An iterative solver takes op[i], or so.block_diag(op)."
        )


def prepare(
    op: RaggedKernel, action: str, b: Any, solver: Solver | None, throw: bool
) -> RaggedFactorization:
    """`op` with the factor that the table has for its blocks. It is exact, and needs no key."""
    check_direct(solver)
    blocks = op._square(action)
    floats = isinstance(b, Ragged) and jnp.issubdtype(b.dtype, jnp.floating)
    dtype = result_dtype(blocks, jnp.asarray(b.values)) if floats else result_dtype(blocks)
    factor: Any = dispatch.structured_factor(blocks, Plan.of(dtype, throw, solver, logdet=True))
    return RaggedFactorization(op, factor, dtype, throw, solver)


def status_with(f: RaggedFactorization, b: None, measure: bool, throw: bool) -> tuple[Any, Report]:
    factor, report = _factorize(f._factor)
    return RaggedFactorization(f._op, factor, f._dtype, f._throw, f._solver), report


def logdet_with(
    f: RaggedFactorization, b: None, measure: bool, throw: bool
) -> tuple[Array, Report]:
    return _logdet(f._factor)


def solve_with(f: RaggedFactorization, b: Any, measure: bool, throw: bool) -> tuple[Ragged, Report]:
    rows, columns = flat_columns(f._factor.op.rows, b, "b", throw)
    x, report = _solve_columns(_on(f._factor, rows), columns, measure)
    return rows._replace(values=x.reshape(b.values.shape), shapes=b.shapes), report


def inv_quad_with(f: RaggedFactorization, b: Any, measure: bool, throw: bool) -> tuple[Any, Report]:
    if not isinstance(b, RaggedKernel):
        (inv_quad, _), report = inv_quad_logdet_with(f, b, measure, throw, logdet=False)
        return inv_quad, report
    factor, cross, what = f._factor, b._one, "The rows of b and the kernel's points"
    if throw:
        factor = _on(factor, factor.op.rows._matched(cross.rows, what))
    else:
        cross = cross.scaled(jnp.where(compare(factor.op.rows, cross.rows, what), 1.0, jnp.nan))
    return _cross_quadratic(factor, cross, measure)


def inv_quad_logdet_with(
    f: RaggedFactorization, y: Any, measure: bool, throw: bool, logdet: bool = True
) -> tuple[tuple[Array, Array], Report]:
    rows, columns = flat_columns(f._factor.op.rows, y, "y" if logdet else "b", throw)
    inv_quad, value, report = _quadratic_columns(_on(f._factor, rows), columns, logdet, measure)
    return (inv_quad.reshape(len(value), *y.values.shape[1:]), value), report


def _on(factor: RaggedFactor, rows: Ragged) -> RaggedFactor:
    """`factor` with a layout that has been checked against an argument's."""
    return eqx.tree_at(lambda f: f.op.rows, factor, rows)


def each_report(status: Array, residual: Array, stderr: Array | None = None) -> Report:
    stderr = jnp.zeros_like(residual) if stderr is None else stderr
    return Report(status, jnp.zeros_like(status), *constant((residual, stderr)))


@compiled
def _logdet(factor: RaggedFactor) -> tuple[Array, Report]:
    value, status, stderr = factor.each_logdet()
    value = factor.op.rows._spoil(value)
    return nan_if_failed(value, status), each_report(status, jnp.zeros_like(value), stderr)


@compiled
def _factorize(factor: RaggedFactor) -> tuple[RaggedFactor, Report]:
    factor = factor.keeping_factors()
    return factor, _logdet(constant(factor))[1]


@compiled
def _solve_columns(factor: RaggedFactor, b: Array, measure: bool) -> tuple[Array, Report]:
    x, status, residual = factor.each_solve(b.astype(factor.working), measure)
    x = nan_if_failed(factor.op.rows._spoil(x), lookup(status, factor.op.rows.segment_ids))
    return x.astype(result_dtype(factor, b)), each_report(status, residual)


@compiled
def _quadratic_columns(
    factor: RaggedFactor, y: Array, logdet: bool, measure: bool
) -> tuple[Array, Array, Report]:
    results = factor.each_quadratic(y.astype(factor.working), logdet, measure)
    inv_quad, value, status, residual, stderr = results
    inv_quad, value = factor.op.rows._spoil((inv_quad, value))
    inv_quad = inv_quad.astype(result_dtype(factor, y))
    return (
        nan_if_failed(inv_quad, status),
        nan_if_failed(value, status),
        each_report(status, residual, stderr),
    )


@compiled
def _cross_quadratic(
    factor: RaggedFactor, cross: RaggedBlocks, measure: bool
) -> tuple[Ragged, Report]:
    inv_quad, status, residual = factor.each_cross_quadratic(cross, measure)
    columns = cross.layouts[1]
    inv_quad = nan_if_failed(inv_quad, lookup(status, columns.segment_ids))
    inv_quad = factor.op.rows._spoil(inv_quad, columns._failed)
    return columns._replace(values=inv_quad), each_report(status, residual)

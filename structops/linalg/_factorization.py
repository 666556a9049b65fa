"""A factorised batch, and the shapes, checks and failures that every entry point shares."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from structops._core.arrays import as_float, broadcast_batches, result_dtype
from structops._core.unchecked import unchecked
from structops.linalg._compile import compiled
from structops.linalg._factors.base import Factor, constant
from structops.linalg._factors.composite import judged_whole
from structops.linalg._krylov.exact import exact
from structops.linalg._krylov.tolerance import relative_norm
from structops.linalg._markov.forms import column_forms, has_forms
from structops.linalg._report import (
    Info,
    Report,
    Status,
    first_failure,
    nan_if_failed,
    non_finite,
    raise_if_failed,
)
from structops.linalg._solvers import Solver
from structops.operators._base import Operator
from structops.operators._batching.mapping import broadcast_map
from structops.operators._matrices.dense import adopted
from structops.ragged._ragged import Ragged


class Factorization(eqx.Module):
    """What `so.factorize` returns: a pytree that serves many solves.

    Its methods take `return_info` and `throw` as `so.solve` does; `throw` defaults to the value
    given to `factorize`. Gradients reach the operator that was factorised.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> f = so.factorize(so.Diagonal([1.0, 4.0]))
        >>> print(f.solve(jnp.ones(2)), f.inv_quad(jnp.eye(2)), round(float(f.logdet()), 3))
        [1.   0.25] [1.   0.25] 1.386
    """

    _op: Operator
    _factor: Operator
    _dtype: Any = eqx.field(static=True)
    _throw: bool = eqx.field(static=True)
    _solver: Solver | None = eqx.field(static=True, default=None)

    def solve(
        self, b: Float[ArrayLike, "..."], *, return_info: bool = False, throw: bool | None = None
    ) -> Array | Ragged | tuple[Array | Ragged, Info]:
        """`inv(op) @ b`, with `b` as in `so.solve`."""
        return self._call(solve_with, right_side(self._op, b, "b"), return_info, throw)

    def logdet(
        self, *, return_info: bool = False, throw: bool | None = None
    ) -> Array | tuple[Array, Info]:
        """`log|det op|`: an estimate if `factorize` had a `key` and chose CG, else exact."""
        return self._call(logdet_with, None, return_info, throw)

    def inv_quad(
        self, b: Float[ArrayLike, "..."], *, return_info: bool = False, throw: bool | None = None
    ) -> Array | Ragged | tuple[Array | Ragged, Info]:
        """`b @ inv(op) @ b` for each column of `b`, or for the vector `b`.

        If `op` and `b` are state-space kernels on times, `b` is not formed.
        """
        if isinstance(b, Operator) and has_forms(self._factor, b) and _fits(self._op, b):
            return self._call(column_forms_with, b, return_info, throw)
        return self._call(inv_quad_with, right_side(self._op, b, "b"), return_info, throw)

    def _call(self, task: Any, b: Any, return_info: bool, throw: bool | None) -> Any:
        throw = self._throw if throw is None else throw
        return finish(_run(task, self, b, return_info, throw), return_info, throw)


_run = compiled(lambda task, *args: task(*args))


def right_side(op: Operator, b: Any, name: str) -> Array:
    """A vector or a batch of matrices that fits `op`. An operator is formed."""
    b = adopted(b, name)
    b = b.to_dense() if isinstance(b, Operator) else as_float(b, name, 1)
    n = op.matrix_shape[0]
    if b.shape[0 if b.ndim == 1 else -2] != n:
        hint = f" For one vector a member, pass {name}[..., None]." if b.shape[-1] == n else ""
        raise ValueError(
            f"{name} must have shape ({n},) or (..., {n}, k) for an operator of shape {op.shape}, "
            f"but got {b.shape}.{hint}"
        )
    broadcast_batches(**{"op": op.batch_shape, name: b.shape[:-2]})
    return b


def finish(outcome: tuple[Any, Report], return_info: bool, throw: bool) -> Any:
    result, report = outcome
    if throw:
        raise_if_failed(report)
    return (result, report.info()) if return_info else result


# The tasks. Each returns its result, NaN for the failed members, and a report on each member.


def status_with(f: Factorization, b: None, measure: bool, throw: bool) -> tuple[Any, Report]:
    return f, broadcast_map(lambda factor: Report.exact(factor.status(), f._dtype), f._factor)


def logdet_with(f: Factorization, b: None, measure: bool, throw: bool) -> tuple[Array, Report]:
    def one(factor: Factor) -> tuple[Array, Report]:
        value, report = factor.logdet(throw)
        return _settle(value, report, f._dtype)

    return broadcast_map(one, f._factor)


def solve_with(f: Factorization, b: Array, measure: bool, throw: bool) -> tuple[Array, Report]:
    def task(factor: Factor, columns: Array) -> tuple[Any, Array, Report]:
        x, report = factor.solve(columns, throw)
        return x, x, report

    x, report = _on_columns(task, f, b, measure)
    return x[..., 0] if b.ndim == 1 else x, report


def inv_quad_with(f: Factorization, b: Array, measure: bool, throw: bool) -> tuple[Array, Report]:
    (inv_quad, _), report = inv_quad_logdet_with(f, b, measure, throw, logdet=False)
    return inv_quad, report


def _fits(op: Operator, b: Operator) -> bool:
    broadcast_batches(op=op.batch_shape, b=b.batch_shape)
    return b.shape[-2] == op.shape[-1]


def column_forms_with(f: Factorization, b: Any, measure: bool, throw: bool) -> tuple[Array, Report]:
    one = lambda factor, b: _settle(*column_forms(factor, b, throw), f._dtype)
    return broadcast_map(one, f._factor, b)


def inv_quad_logdet_with(
    f: Factorization, b: Array, measure: bool, throw: bool, logdet: bool = True
) -> tuple[tuple[Array, Array], Report]:
    def task(factor: Factor, columns: Array) -> tuple[Any, Array, Report]:
        inv_quad, value, x, report = factor.quadratic(columns, logdet, throw)
        return (inv_quad, value), x, report

    (inv_quad, value), report = _on_columns(task, f, b, measure, logdet)
    # The log-determinant keeps the operator's batch shape, even where `b`'s is larger.
    batch = f._op.batch_shape
    own = (1,) * (value.ndim - len(batch)) + batch
    spread = tuple(axis for axis, size in enumerate(own) if size != value.shape[axis])
    value = (jnp.nanmean(value, spread) if spread else value).reshape(batch)
    return (inv_quad[..., 0] if b.ndim == 1 else inv_quad, value), report


def _on_columns(
    task: Any, f: Factorization, b: Array, measure: bool, logdet: bool = False
) -> tuple[Any, Report]:
    # A float32 factor can't give a float64 answer, and its type must not claim one.
    dtype = min(result_dtype(f._op, b), f._dtype, key=lambda dtype: dtype.itemsize)

    def one(factor: Factor, op: Operator, columns: Array) -> tuple[Any, Report]:
        result, x, report = task(factor, columns)
        iterates = getattr(factor, "is_iterative", False)

        def product() -> Array:  # A failure is the report's to raise.
            return unchecked(exact(constant(op))._matmul)(constant(x))

        if not logdet:  # A singular factor has failed that already.
            report = judged_whole(factor, report, constant(columns), product)
        if measure and (not iterates or factor.is_direct_for(columns.shape[1])):
            fixed = constant(columns)
            residuals = relative_norm(fixed - product(), fixed)
            report = report._replace(residual=jnp.max(residuals, initial=0))
        report = report.after(first_failure((non_finite(columns), Status.NON_FINITE)))
        return _settle(result, report, dtype)

    columns = (b[:, None] if b.ndim == 1 else b).astype(f._dtype)
    return broadcast_map(one, f._factor, f._op, columns, core_ndim=2)


def _settle(result: Any, report: Report, dtype: Any) -> tuple[Any, Report]:
    result = jax.tree.map(lambda x: x.astype(dtype), result)
    overflow = first_failure((non_finite(*jax.tree.leaves(result)), Status.OVERFLOW))
    status, steps, residual, stderr = constant(report.then(Report.exact(overflow, dtype)))
    report = Report(status, steps, residual.astype(dtype), stderr.astype(dtype))
    return jax.tree.map(lambda x: nan_if_failed(x, status), result), report

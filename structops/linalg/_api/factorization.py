"""A factorised batch, and the right-hand sides that it takes."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from structops._core.arrays import as_float, broadcast_batches
from structops.linalg._api import tasks
from structops.linalg._api.entry import finish
from structops.linalg._api.tasks import Prepared
from structops.linalg._protocol.compiled import compiled
from structops.linalg._protocol.factor import Factor
from structops.linalg._protocol.report import Info, Report, raising
from structops.linalg._protocol.solvers import Solver
from structops.operators._base import Operator
from structops.operators._matrices.dense import adopted
from structops.operators._ragged.kernel import RaggedKernel, flat_columns
from structops.ragged._ragged import Ragged


class Factorization(eqx.Module):
    """What `so.factorize` returns: a pytree that serves many solves.

    Its methods take `return_info` and `throw` as `so.solve` does; `throw` defaults to the value
    given to `factorize`. Gradients reach the operator that was factorised. For a ragged kernel,
    `b` is a `Ragged`, and each segment is a member.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> f = so.factorize(so.Diagonal([1.0, 4.0]))
        >>> print(f.solve(jnp.ones(2)), f.inv_quad(jnp.eye(2)), round(float(f.logdet()), 3))
        [1.   0.25] [1.   0.25] 1.386
    """

    _op: Operator
    _factor: Any
    _dtype: Any = eqx.field(static=True)
    _throw: bool = eqx.field(static=True)
    _solver: Solver | None = eqx.field(static=True, default=None)

    def solve(
        self, b: Float[ArrayLike, "..."], *, return_info: bool = False, throw: bool | None = None
    ) -> Array | Ragged | tuple[Array | Ragged, Info]:
        """`inv(op) @ b`, with `b` as in `so.solve`."""
        b, wrap = right_side(self._op, b, "b", self._throws(throw))
        return self._call(tasks.solve, b, return_info, throw, wrap)

    def logdet(
        self, *, return_info: bool = False, throw: bool | None = None
    ) -> Array | tuple[Array, Info]:
        """`log|det op|`: an estimate if `factorize` had a `key` and chose CG, else exact."""
        return self._call(tasks.logdet, None, return_info, throw)

    def inv_quad(
        self, b: Float[ArrayLike, "..."], *, return_info: bool = False, throw: bool | None = None
    ) -> Array | Ragged | tuple[Array | Ragged, Info]:
        """`b @ inv(op) @ b` for each column of `b`, or for the vector `b`.

        If `op` and `b` are state-space kernels on times, `b` is not formed. If both are ragged
        kernels, the result is a `Ragged` in the layout of the columns of `b`.
        """
        if isinstance(self._op, RaggedKernel) and isinstance(b, RaggedKernel):
            cross, what = b._one, "The rows of b and the kernel's points"
            matched = raising(self._throws(throw), cross.rows._matched)(self._op._one.rows, what)
            wrap = lambda forms: cross.layouts[1]._replace(values=forms)
            cross = cross.scaled(matched._spoil(jnp.asarray(1.0)))
            return self._call(tasks.column_forms, cross, return_info, throw, wrap)
        if self._has_forms(b):
            return self._call(tasks.column_forms, b, return_info, throw)
        b, _ = right_side(self._op, b, "b", self._throws(throw))
        return self._call(tasks.inv_quad, b, return_info, throw)

    def _has_forms(self, b: Any) -> bool:
        factor, op = self._factor, self._op
        if isinstance(op, RaggedKernel) or not isinstance(b, Operator):
            return False
        broadcast_batches(op=op.batch_shape, b=b.batch_shape)
        return isinstance(factor, Factor) and factor.has_forms(b) and b.shape[-2] == op.shape[-1]

    @property
    def _matrix(self) -> Operator:
        """What the factors are those of."""
        return self._factor.op if isinstance(self._op, RaggedKernel) else self._op

    def _throws(self, throw: bool | None) -> bool:
        return self._throw if throw is None else throw

    def _call(
        self, task: Any, b: Any, return_info: bool, throw: bool | None, wrap: Any = lambda x: x
    ) -> Any:
        result, report = _run(task, self, b, return_info, self._throws(throw))
        return finish((wrap(result), report), return_info, self._throws(throw))


@compiled
def _run(task: Any, f: Factorization, b: Any, measure: bool, throw: bool) -> tuple[Any, Report]:
    return raising(throw, task)(Prepared(f._matrix, f._factor, f._dtype, measure), b)


def right_side(op: Operator, b: Any, name: str, throw: bool) -> tuple[Array, Callable[..., Any]]:
    """`b` as an array that fits `op`, and what gives a solution the form of `b`.

    That is a vector or a batch of matrices, and an operator is formed. For ragged blocks it is the
    values of a `Ragged`.
    """
    if isinstance(op, RaggedKernel):
        slots, columns = flat_columns(op._one.rows, b, name, throw)
        wrap = lambda x: slots._replace(values=x, shapes=b.shapes)
        return columns.reshape(b.values.shape), wrap
    array = adopted(b, name)
    array = array.to_dense() if isinstance(array, Operator) else as_float(array, name, 1)
    n, shape = op.matrix_shape[0], array.shape
    if shape[0 if array.ndim == 1 else -2] != n:
        hint = f" For one vector a member, pass {name}[..., None]." if shape[-1] == n else ""
        raise ValueError(
            f"{name} must have shape ({n},) or (..., {n}, k) for an operator of shape {op.shape}, "
            f"but got {shape}.{hint}"
        )
    broadcast_batches(**{"op": op.batch_shape, name: shape[:-2]})
    return array, lambda x: x

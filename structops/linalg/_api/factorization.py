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
from structops.operators._trees import Flat, as_flat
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
    _solver: Solver | None = None

    def __repr__(self) -> str:
        return f"Factorization of {self._op!r}"

    def solve(
        self, b: Any, *, guess: Any = None, return_info: bool = False, throw: bool | None = None
    ) -> Any:
        """`inv(op) @ b`, with `b` and `guess` as in `so.solve`."""
        array, wrap = right_side(self._op, b, "b", self._throws(throw))
        start = first_iterate(self._op, b, array, guess)
        return self._call(tasks.solve, array, return_info, throw, wrap, *start)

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
        self,
        task: Any,
        b: Any,
        return_info: bool,
        throw: bool | None,
        wrap: Any = lambda x: x,
        *start: Array,
    ) -> Any:
        result, report = _run(task, self, b, return_info, self._throws(throw), *start)
        return finish((wrap(result), report), return_info, self._throws(throw))


@compiled
def _run(
    task: Any, f: Factorization, b: Any, measure: bool, throw: bool, *start: Array
) -> tuple[Any, Report]:
    return raising(throw, task)(Prepared(f._matrix, f._factor, f._dtype, measure, True), b, *start)


def right_side(op: Operator, b: Any, name: str, throw: bool) -> tuple[Array, Callable[..., Any]]:
    """`b` as an array that fits `op`, and what gives a solution the form of `b`.

    That is a vector or a batch of matrices, and an operator is formed. A pytree is the vector of
    its floats. For ragged blocks it is the values of a `Ragged`.
    """
    if isinstance(op, RaggedKernel):
        slots, columns = flat_columns(op._one.rows, b, name, throw)
        wrap = lambda x: slots._replace(values=x, shapes=b.shapes)
        return columns.reshape(b.values.shape), wrap
    array = adopted(b, name)
    if (flat := as_flat(array, name, op.matrix_shape[0])) is not None:
        return flat.vector(), lambda x: flat.holding(x).tree()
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


def first_iterate(op: Operator, b: Any, array: Array, guess: Any) -> tuple[Array, ...]:
    """`guess` as `(..., n, k)`, in a tuple that is empty without one. `array` stands for `b`.

    It has the form of `b`, or that of the solution, which also has the batch axes of `op`.
    """
    if guess is None or isinstance(op, RaggedKernel):  # Ragged blocks are solved directly.
        return ()
    batch = jnp.broadcast_shapes(op.batch_shape, array.shape[:-2])
    if (form := as_flat(adopted(b, "b"), "b", op.matrix_shape[0])) is not None:
        flat = Flat.of(guess, "guess")
        for axes in ((), batch):
            if flat.shapes in ([axes + shape for shape in form.shapes], [axes + array.shape]):
                return (flat.vector(axes)[..., None],)
        raise ValueError(
            f"guess must have the form of b, with {form.size} floats in arrays of shapes "
            f"{form.shapes}, but holds {flat.size} in {flat.shapes}."
        )
    start, solution = as_float(guess, "guess"), batch + array.shape[-2:]
    if start.shape not in (array.shape, solution):
        raise ValueError(
            f"guess must have the solution's shape, {solution}, but got {start.shape}."
        )
    return (start[..., None] if array.ndim == 1 else start,)

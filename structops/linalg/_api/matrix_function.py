"""Any function of a symmetric operator, and the exponential of a square one: the entry points."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from structops._core.arrays import result_dtype
from structops._core.derivatives import constant
from structops._core.tracing.closure import hoist
from structops.linalg._api.entry import Square, as_square, finish, unless_failed
from structops.linalg._api.functions import by_segment
from structops.linalg._plan import Planner
from structops.linalg._protocol.compiled import compiled
from structops.linalg._protocol.plan import Made, Plan
from structops.linalg._protocol.report import raising
from structops.linalg._protocol.solvers import as_positive
from structops.linalg._structures.functions.choice import SegmentMatrixFunction, Task, function_of
from structops.linalg._structures.functions.lazy import Elementwise
from structops.operators._base import Operator
from structops.operators._ragged.kernel import RaggedKernel


def matrix_function(
    f: Callable[[Array], Array],
    op: Square,
    *,
    rtol: float | None = None,
    max_bytes: float | None = None,
    return_info: bool = False,
    throw: bool = True,
) -> Any:
    """The operator `V @ diag(f(λ)) @ V.T`, where `λ` and `V` are the eigenpairs of `op`.

    It follows structure, and is dense for a small matrix. Otherwise it is never formed: a product
    sums the Chebyshev series of `f`, to an error of `rtol * |f(op)| * |x|`. Derivatives reach `op`
    and the arrays that `f` closes over. They follow the formula of Daleckii and Krein (1965), and
    so are right at repeated eigenvalues.

    Args:
        f: A JAX function from one real number to another.
        op: A symmetric operator, a batch, or a ragged kernel. It may be indefinite.
        rtol: By default 1e-5 in float32 and 1e-10 in float64.
        max_bytes: The largest dense matrix to form where the series fails, as in `Cholesky`.
        return_info: Whether to return `(result, info)`. It does not cover later products.
        throw: As in `solve`, here and in later products. If not, failed members are NaN.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> print(so.matrix_function(jnp.abs, [[1.0, 2.0], [2.0, 1.0]]).to_dense().round(4))
        [[2. 1.]
         [1. 2.]]
    """
    if not callable(f) or isinstance(f, Operator):
        raise TypeError(f"f must be a function, but got {type(f).__name__}. It comes before op.")
    return _call("matrix_function", f, op, rtol, max_bytes, return_info, throw)


def expm(
    op: Square,
    *,
    max_bytes: float | None = None,
    return_info: bool = False,
    throw: bool = True,
) -> Any:
    """The operator `exp(op) = Σ opʲ / j!`, so that `expm(t * op) @ x` solves `x' = op @ x`.

    It follows structure, and is dense for a small matrix. Otherwise it is never formed. A product
    is then that of `matrix_function` if `op` is known to be symmetric, and else takes short Taylor
    steps, as in Al-Mohy and Higham (2011), "Computing the action of the matrix exponential".

    Args:
        op: A square operator, a batch, or a ragged kernel.
        max_bytes: As in `matrix_function`.
        return_info: As in `matrix_function`.
        throw: As in `matrix_function`.

    Example:
        >>> import structops as so
        >>> print(so.expm([[0.0, 3.0], [0.0, 0.0]]).to_dense())
        [[1. 3.]
         [0. 1.]]
    """
    return _call("expm", jnp.exp, op, None, max_bytes, return_info, throw)


def _call(
    name: str, f: Any, op: Any, rtol: Any, max_bytes: Any, return_info: bool, throw: bool
) -> Any:
    rtol, max_bytes = as_positive(rtol, "rtol", below=1), as_positive(max_bytes, "max_bytes")
    is_ragged = isinstance(op, RaggedKernel)
    op = op._square(name) if is_ragged else as_square(op, name)
    try:
        one = hoist(f, jax.ShapeDtypeStruct((), result_dtype(op)))
    except (TypeError, ValueError, IndexError) as error:
        error.add_note("f was called on one traced eigenvalue, so it must be written in JAX.")
        raise
    result = one.result
    if getattr(result, "shape", None) != () or jnp.issubdtype(result.dtype, jnp.complexfloating):
        raise ValueError(
            f"f must map one real number to another, but returned {result}. For several "
            "functions, use jax.vmap."
        )
    task = Task(Elementwise(one), name == "expm", rtol)
    if is_ragged:
        function = SegmentMatrixFunction(op, task)
        return by_segment("function", function, max_bytes, return_info, throw)
    return finish(_run(task, op, max_bytes, throw), return_info, throw, "function")


@compiled
def _run(task: Task, op: Operator, max_bytes: float | None, throw: bool) -> Made:
    def one(member: Operator, plan: Plan) -> Made:
        result, report = raising(throw, function_of)(task, member, plan)
        return unless_failed(result, report, throw), constant(report).filled()

    return Planner.of(result_dtype(op), throw, max_bytes=max_bytes).each_member(one, op)

"""Solves and log-determinants: the entry points."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from structops._core.arrays import check_fixed, result_dtype
from structops.linalg import _factorization, _ragged
from structops.linalg._compile import compiled
from structops.linalg._factorization import Factorization, finish, right_side
from structops.linalg._plan import Plan
from structops.linalg._report import Info, Report
from structops.linalg._routing import dispatch
from structops.linalg._solvers import Solver
from structops.operators._algebra import check_square
from structops.operators._base import Operator
from structops.operators._matrices.dense import as_operator
from structops.operators._ragged.kernel import RaggedKernel
from structops.ragged._ragged import Ragged

Square: TypeAlias = Operator | Float[ArrayLike, "*batch n n"]


class Options(TypedDict, total=False):
    """The keywords that have no bearing on a result's type."""

    solver: Solver | None
    throw: bool


class _Keyed(Options, total=False):
    key: PRNGKeyArray | None


class _Task(NamedTuple):
    """An entry point: its name and its right-hand side's, and what it does with a factorisation."""

    name: str
    operand: str | None
    on_batch: Callable[..., tuple[Any, Report]]
    on_segments: Callable[..., tuple[Any, Report]]


_SOLVE = _Task("solve", "b", _factorization.solve_with, _ragged.solve_with)
_LOGDET = _Task("logdet", None, _factorization.logdet_with, _ragged.logdet_with)
_BOTH = _Task(
    "inv_quad_logdet", "y", _factorization.inv_quad_logdet_with, _ragged.inv_quad_logdet_with
)
_FACTORIZE = _Task("factorize", None, _factorization.status_with, _ragged.status_with)


@overload
def solve(
    op: Square, b: ArrayLike, *, return_info: Literal[False] = False, **options: Unpack[Options]
) -> Array: ...
@overload
def solve(
    op: Square, b: ArrayLike, *, return_info: Literal[True], **options: Unpack[Options]
) -> tuple[Array, Info]: ...
@overload
def solve(
    op: Square, b: Ragged, *, return_info: Literal[False] = False, **options: Unpack[Options]
) -> Ragged: ...
@overload
def solve(
    op: Square, b: Ragged, *, return_info: Literal[True], **options: Unpack[Options]
) -> tuple[Ragged, Info]: ...
def solve(
    op: Square,
    b: Float[ArrayLike, "..."] | Ragged,
    *,
    solver: Solver | None = None,
    return_info: bool = False,
    throw: bool = True,
) -> Any:
    """The `x` with `op @ x = b`.

    Args:
        op: A square operator, or a batch.
        b: As in `np.linalg.solve`: a vector if it has one axis, else `(..., n, k)`.
        solver: `Cholesky()`, `LU()`, `CG()` or `GMRES()`. By default the structure decides.
        return_info: Whether to return `(x, info)`: see `so.linalg.Info`.
        throw: Whether a failure raises a `RuntimeError` that names the cause and the remedy,
            under `jit` and `grad` too. If not, failed members are NaN, and there is no callback.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> op = so.block_diag(2 * so.Identity(1), so.Triangular([[1.0, 0.0], [1.0, 1.0]]))
        >>> print(so.solve(op, jnp.array([1.0, 1.0, 3.0])))
        [0.5 1.  2. ]
    """
    return _call(_SOLVE, op, b, None, solver, return_info, throw)


@overload
def logdet(
    op: Square, *, return_info: Literal[False] = False, **options: Unpack[_Keyed]
) -> Array: ...
@overload
def logdet(
    op: Square, *, return_info: Literal[True], **options: Unpack[_Keyed]
) -> tuple[Array, Info]: ...
def logdet(
    op: Square,
    *,
    key: PRNGKeyArray | None = None,
    solver: Solver | None = None,
    return_info: bool = False,
    throw: bool = True,
) -> Any:
    """`log|det op|`, for each member.

    Without a `key` the result is exact, or the call refuses before any work if that would take
    too much memory. With one, a large PSD operator that has no structure to follow gets a
    stochastic estimate, whose standard error is `info.stderr` and whose gradient is unbiased. The
    other arguments are those of `solve`.

    Example:
        >>> import structops as so
        >>> print(round(float(so.logdet(so.kron(so.Diagonal([1.0, 2.0]), so.Identity(1000)))), 1))
        693.1
    """
    return _call(_LOGDET, op, None, key, solver, return_info, throw)


@overload
def inv_quad_logdet(
    op: Square,
    y: ArrayLike | Ragged,
    *,
    return_info: Literal[False] = False,
    **options: Unpack[_Keyed],
) -> tuple[Array, Array]: ...
@overload
def inv_quad_logdet(
    op: Square, y: ArrayLike | Ragged, *, return_info: Literal[True], **options: Unpack[_Keyed]
) -> tuple[tuple[Array, Array], Info]: ...
def inv_quad_logdet(
    op: Square,
    y: Float[ArrayLike, "..."] | Ragged,
    *,
    key: PRNGKeyArray | None = None,
    solver: Solver | None = None,
    return_info: bool = False,
    throw: bool = True,
) -> Any:
    """`(y @ inv(op) @ y, log|det op|)` from one pass: the two terms of a Gaussian likelihood.

    If `y` is `(..., n, k)`, the first has one number a column. The other arguments are those of
    `solve` and `logdet`.

    Example:
        >>> import jax, jax.numpy as jnp, structops as so
        >>> x = jnp.linspace(0, 5, 50)
        >>> def loss(lengthscale):
        ...     op = so.Kernel(so.kernels.RBF(lengthscale), x).add_diagonal(0.1)
        ...     return sum(so.inv_quad_logdet(op, jnp.sin(x))) / 2
        >>> print(round(float(jax.grad(loss)(1.0)), 1))
        -6.9
    """
    return _call(_BOTH, op, y, key, solver, return_info, throw)


@overload
def factorize(
    op: Square, *, return_info: Literal[False] = False, **options: Unpack[_Keyed]
) -> Factorization: ...
@overload
def factorize(
    op: Square, *, return_info: Literal[True], **options: Unpack[_Keyed]
) -> tuple[Factorization, Info]: ...
def factorize(
    op: Square,
    *,
    key: PRNGKeyArray | None = None,
    solver: Solver | None = None,
    return_info: bool = False,
    throw: bool = True,
) -> Any:
    """Prepare `op` once for many solves: a `Factorization`, with `solve`, `inv_quad` and `logdet`.

    It chooses the method as `logdet` does, so without a `key` it is exact if memory allows. For
    CG, what it keeps is the preconditioner.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> k, x, new = so.kernels.RBF(), jnp.linspace(0, 5, 20), jnp.array([2.5, 50.0])
        >>> f = so.factorize(so.Kernel(k, x).add_diagonal(0.01))
        >>> mean = so.Kernel(k, new, x) @ f.solve(jnp.sin(x))
        >>> variance = so.Kernel(k, new).diagonal() - f.inv_quad(so.Kernel(k, x, new))
        >>> print(abs(mean).round(1), variance.round(2))
        [0.6 0. ] [0. 1.]
    """
    return _call(_FACTORIZE, op, None, key, solver, return_info, throw)


def as_square(op: Any, action: str) -> Operator:
    op = as_operator(op, "op")
    check_square(op, action)
    check_fixed(op.shape, "op", action)
    return op


def check_options(key: Any, solver: Any) -> None:
    if solver is not None and not isinstance(solver, Solver):
        raise TypeError(
            f"solver must be so.Cholesky(), so.LU(), so.CG(), so.GMRES() or None, but got "
            f"{solver!r}."
        )
    if key is not None:
        dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
        typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
        if not (shape == () if typed else dtype == jnp.uint32 and len(key.shape) == 1):
            raise TypeError(f"key must be one key from jax.random.key, but got {key!r}.")


def _call(
    task: _Task, op: Any, b: Any, key: Any, solver: Any, return_info: bool, throw: bool
) -> Any:
    check_options(key, solver)
    if isinstance(op, RaggedKernel):
        f = _ragged.prepare(op, task.name, b, solver, throw)
        return finish(task.on_segments(f, b, return_info, throw), return_info, throw)
    op = as_square(op, task.name)
    b = None if task.operand is None else right_side(op, b, task.operand)
    return finish(_run(task.on_batch, op, b, key, solver, return_info, throw), return_info, throw)


@compiled
def _run(
    task: Any, op: Operator, b: Any, key: Any, solver: Any, measure: bool, throw: bool
) -> tuple[Any, Report]:
    dtype = result_dtype(op) if b is None else result_dtype(op, b)
    columns = 0 if b is None else 1 if b.ndim == 1 else b.shape[-1]
    plan = Plan.of(
        dtype,
        throw,
        solver,
        key=key,
        columns=op.shape[-1] if jax.export.is_symbolic_dim(columns) else columns,
        logdet=task is not _SOLVE.on_batch,
        kept=task is _FACTORIZE.on_batch,
    )
    factors = dispatch.factor_batch(op, plan)
    return task(Factorization(op, factors, dtype, throw, solver), b, measure, throw)

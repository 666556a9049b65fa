"""Solves and log-determinants: the entry points."""

import functools
import math
from typing import Any, Literal, TypeVar, Unpack, overload

import jax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from structops._core.arrays import MAX_BYTES, result_dtype, stored_bytes
from structops.linalg._api import tasks
from structops.linalg._api.entry import Options, Square, as_square, finish
from structops.linalg._api.explain import working_bytes
from structops.linalg._api.factorization import Factorization, first_iterate, right_side
from structops.linalg._api.tasks import Prepared
from structops.linalg._plan import Planner
from structops.linalg._protocol.compiled import compiled
from structops.linalg._protocol.report import Info, Report, raising
from structops.linalg._protocol.solvers import Solver, check_direct, check_options
from structops.linalg._safeguards.memory import count_members, in_turn_under_vmap
from structops.linalg._structures.ragged.factor import SegmentFactor
from structops.operators._base import Operator
from structops.operators._ragged.kernel import RaggedKernel
from structops.ragged._ragged import Ragged

_Tree = TypeVar("_Tree")


class _Keyed(Options, total=False):
    key: PRNGKeyArray | None


class _Started(Options, total=False):
    guess: Any


@overload
def solve(
    op: Square, b: ArrayLike, *, return_info: Literal[False] = False, **options: Unpack[_Started]
) -> Array: ...
@overload
def solve(
    op: Square, b: ArrayLike, *, return_info: Literal[True], **options: Unpack[_Started]
) -> tuple[Array, Info]: ...
@overload
def solve(
    op: Square, b: _Tree, *, return_info: Literal[False] = False, **options: Unpack[_Started]
) -> _Tree: ...
@overload
def solve(
    op: Square, b: _Tree, *, return_info: Literal[True], **options: Unpack[_Started]
) -> tuple[_Tree, Info]: ...
def solve(
    op: Square,
    b: Any,
    *,
    guess: Any = None,
    solver: Solver | None = None,
    return_info: bool = False,
    throw: bool = True,
) -> Any:
    """The `x` with `op @ x = b`.

    Args:
        op: A square operator, or a batch.
        b: As in `np.linalg.solve`: a vector if it has one axis, else `(..., n, k)`. Or a
            pytree, such as a dict or a module, whose float arrays hold n numbers in all. `x` then
            has its form.
        guess: Where an iteration starts, in the form of `x`, such as the last step's solution. It
            has no derivative, and a direct method has no use for it.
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
    return _call("solve", op, b, None, solver, return_info, throw, guess)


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
    return _call("logdet", op, None, key, solver, return_info, throw)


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
    return _call("inv_quad_logdet", op, y, key, solver, return_info, throw)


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
    return _call("factorize", op, None, key, solver, return_info, throw)


def _call(
    name: str,
    op: Any,
    b: Any,
    key: Any,
    solver: Any,
    return_info: bool,
    throw: bool,
    guess: Any = None,
) -> Any:
    check_options(key, solver)
    blocks, wrap = None, None
    if isinstance(op, RaggedKernel):
        check_direct(solver)
        blocks = op._square(name)
    else:
        op = as_square(op, name)
    task, operand = _TASKS[name]
    start: tuple[Array, ...] = ()
    if operand is not None:
        given, (b, wrap) = b, right_side(op, b, operand, throw)
        start = first_iterate(op, given, b, guess)
    run = _run
    if (
        blocks is None
        and name != "factorize"
        and _passes_memory(op, b, key, solver, name != "solve")
    ):
        run = functools.partial(in_turn_under_vmap, _run)
    result, report = run(task, op, blocks, b, key, solver, return_info, throw, *start)
    return finish(
        (wrap(result) if wrap and name == "solve" else result, report), return_info, throw
    )


def _passes_memory(op: Operator, b: Any, key: Any, solver: Any, logdet: bool) -> bool:
    """Whether the members of the caller's `vmap` would pass the memory limit, side by side."""
    limit, members = getattr(solver, "max_bytes", None) or MAX_BYTES, count_members(op)
    if members == 1 or members * 3 * math.prod(op.shape) * result_dtype(op).itemsize <= limit:
        return False
    size = working_bytes(op, solver, key, _columns(op, b), logdet)
    return members * size > limit and size > 4 * stored_bytes(op)  # Or it is stored already.


def _columns(op: Operator, b: Any) -> int:
    columns = 0 if b is None else 1 if b.ndim == 1 else b.shape[-1]
    return op.shape[-1] if jax.export.is_symbolic_dim(columns) else columns


# What each call does with the factors, and the name of its right-hand side.
_TASKS = {
    "solve": (tasks.solve, "b"),
    "logdet": (tasks.logdet, None),
    "inv_quad_logdet": (tasks.inv_quad_logdet, "y"),
    "factorize": (tasks.preparation, None),
}


@compiled
def _run(
    task: Any,
    op: Operator,
    blocks: Any,
    b: Any,
    key: Any,
    solver: Any,
    measure: bool,
    throw: bool,
    *start: Array,
) -> tuple[Any, Report]:
    """`blocks` are those of a ragged kernel, which are solved exactly and need no key."""
    matrix, kept = op if blocks is None else blocks, task is tasks.preparation
    dtype = result_dtype(matrix) if b is None else result_dtype(matrix, b)
    options = {"columns": _columns(matrix, b), "logdet": task is not tasks.solve, "kept": kept}
    plan = Planner.of(dtype, throw, solver, key=key, **options)

    def run() -> tuple[Any, Report]:
        factors = plan.factor_batch(op) if blocks is None else plan.factor_segments(blocks)
        if kept and isinstance(factors, SegmentFactor):
            factors = factors.keeping_factors()
        result, report = task(Prepared(matrix, factors, dtype, measure), b, *start)
        return Factorization(op, factors, dtype, throw, solver) if kept else result, report

    return raising(throw, run)()

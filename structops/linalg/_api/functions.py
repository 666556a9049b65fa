"""Operators that are functions of an operator: the inverse and the two square roots."""

from typing import Any, Literal, Unpack, overload

from structops._core.arrays import result_dtype
from structops._core.derivatives import constant
from structops.linalg._api.entry import Options, Square, as_square, finish, unless_failed
from structops.linalg._plan import Planner
from structops.linalg._protocol.compiled import compiled
from structops.linalg._protocol.plan import Made, Plan
from structops.linalg._protocol.report import Info, Report, raising
from structops.linalg._protocol.solvers import CG, Solver, as_positive, check_direct, check_options
from structops.linalg._structures.ragged.factor import check_longest
from structops.linalg._structures.ragged.functions import (
    SegmentCholesky,
    SegmentInverse,
    SegmentSqrt,
)
from structops.operators._base import Operator
from structops.operators._ragged.function import RaggedFunction, SegmentFunction
from structops.operators._ragged.kernel import RaggedKernel
from structops.operators._recognition.series import has_one_time, is_long_series


@overload
def inv(
    op: Square, *, return_info: Literal[False] = False, **options: Unpack[Options]
) -> Operator: ...
@overload
def inv(
    op: Square, *, return_info: Literal[True], **options: Unpack[Options]
) -> tuple[Operator, Info]: ...
def inv(
    op: Square,
    *,
    solver: Solver | None = None,
    return_info: bool = False,
    throw: bool = True,
) -> Any:
    """The inverse of `op`, as an operator that is never formed.

    `op` is factorised once, as by `solve`, and each product is a solve with that factor. The
    inverse of a diagonal, a block-diagonal or a Kronecker product has the same structure.

    Args:
        op: A square operator, a batch, or a ragged kernel.
        solver: As in `solve`.
        return_info: Whether to return `(inverse, info)`. It covers the factorisation, not the
            iterations of later products.
        throw: As in `solve`, here and in later products. If not, failed members are NaN.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> inverse = so.inv(so.kron(so.Identity(100_000), so.Triangular([[2.0, 0.0], [1.0, 1.0]])))
        >>> print(inverse[:2, :2].to_dense())
        [[ 0.5  0. ]
         [-0.5  1. ]]
    """
    check_options(None, solver)
    if isinstance(op, RaggedKernel):
        check_direct(solver)
        inverse = SegmentInverse(op._square("inv"), solver, Planner)
        return by_segment("inverse", inverse, None, return_info, throw)
    return _call("inverse", as_square(op, "inv"), solver, None, return_info, throw)


@overload
def sqrt(
    op: Square, *, return_info: Literal[False] = False, solver: CG | None = None, throw: bool = True
) -> Operator: ...
@overload
def sqrt(
    op: Square, *, return_info: Literal[True], solver: CG | None = None, throw: bool = True
) -> tuple[Operator, Info]: ...
def sqrt(
    op: Square,
    *,
    solver: CG | None = None,
    return_info: bool = False,
    throw: bool = True,
) -> Any:
    """The symmetric positive semidefinite operator `root` with `root @ root = op`.

    So `sqrt(op) @ normal` is a Gaussian sample of covariance `op`. The root follows structure, is
    dense for a small or stored matrix, and otherwise is never formed: each product runs CG on a
    few shifts of `op`, in linear memory, to an error of about `rtol * |root| * |x|`.

    Args:
        op: A symmetric positive semidefinite operator, or a batch. It may be singular.
        solver: `CG(...)` asks for the matrix-free root, and sets its `rtol` (by default 1e-5 in
            float32 and 1e-10 in float64), `max_steps` and preconditioner's `rank`.
        return_info: Whether to return `(root, info)`. It covers the work done here, not that of
            later matrix-free products.
        throw: As in `solve`, here and in later products. If not, failed members are NaN.

    Example:
        >>> import jax, jax.numpy as jnp, structops as so
        >>> print(so.sqrt([[5.0, 4.0], [4.0, 5.0]]).to_dense().round(4))
        [[2. 1.]
         [1. 2.]]
        >>> covariance = so.LowRank(jnp.ones((100_000, 1))).add_diagonal(0.1)
        >>> (so.sqrt(covariance) @ jax.random.normal(jax.random.key(0), (100_000,))).shape
        (100000,)
    """
    if solver is not None and not isinstance(solver, CG):
        raise TypeError(
            f"solver must be so.CG() or None for sqrt, but got {solver!r}. For the dense root of "
            "a large operator, pass op.to_dense()."
        )
    if isinstance(op, RaggedKernel):
        if solver is not None:
            raise ValueError(
                f"solver must be None for sqrt of a ragged kernel, but got {solver!r}. An "
                "iterative solver takes op[i], or so.block_diag(op)."
            )
        return by_segment("root", SegmentSqrt(op._square("sqrt")), None, return_info, throw)
    return _call("root", as_square(op, "sqrt"), solver, None, return_info, throw)


@overload
def cholesky(
    op: Square,
    *,
    return_info: Literal[False] = False,
    max_bytes: float | None = None,
    throw: bool = True,
) -> Operator: ...
@overload
def cholesky(
    op: Square, *, return_info: Literal[True], max_bytes: float | None = None, throw: bool = True
) -> tuple[Operator, Info]: ...
def cholesky(
    op: Square,
    *,
    max_bytes: float | None = None,
    return_info: bool = False,
    throw: bool = True,
) -> Any:
    """The lower-triangular operator `lower` with `lower @ lower.T = op` and a positive diagonal.

    So `lower @ normal` is a Gaussian sample of covariance `op`, and `so.solve(lower, y)` whitens
    `y`. It follows structure, such as low rank plus a diagonal or the segments of a ragged kernel,
    and is a dense `Triangular` where there is none.

    Args:
        op: A symmetric positive definite operator, or a batch. It need not be declared so.
        max_bytes: The largest dense matrix to form, as in `Cholesky`.
        return_info: Whether to return `(lower, info)`.
        throw: As in `solve`. If not, failed members are NaN.

    Example:
        >>> import structops as so
        >>> lower = so.cholesky(so.kron(so.Identity(100_000), [[4.0, 2.0], [2.0, 2.0]]))
        >>> print(lower[:2, :2].to_dense())
        [[2. 0.]
         [1. 1.]]
    """
    max_bytes = as_positive(max_bytes, "max_bytes")
    if isinstance(op, RaggedKernel):
        return by_segment(
            "cholesky", SegmentCholesky(op._square("cholesky")), max_bytes, return_info, throw
        )
    return _call("cholesky", as_square(op, "cholesky"), None, max_bytes, return_info, throw)


def by_segment(
    task: str, function: SegmentFunction, max_bytes: float | None, return_info: bool, throw: bool
) -> Any:
    """A function of a ragged kernel. A segment that fails is NaN in every later result."""
    plan = Planner.of(
        result_dtype(function), throw, getattr(function, "solver", None), max_bytes=max_bytes
    )
    if not (
        task == "inverse"
        and plan.solver is None
        and is_long_series(function.op)
        and has_one_time(function.op)
    ):
        check_longest(function, plan)
    result = RaggedFunction(function)
    if not (throw or return_info):
        return result
    return finish((result, _check(function)), return_info, throw, _WORDING[task])


@compiled
def _check(function: SegmentFunction) -> Report:
    return Report.exact(function.each_status(), function.dtype)


_WORDING = {"inverse": "solve", "cholesky": "solve", "root": "sqrt", "function": "function"}


def _call(
    task: str, op: Operator, solver: Any, max_bytes: float | None, return_info: bool, throw: bool
) -> Any:
    return finish(_run(task, op, solver, max_bytes, throw), return_info, throw, _WORDING[task])


@compiled
def _run(task: str, op: Operator, solver: Any, max_bytes: float | None, throw: bool) -> Made:
    def one(member: Operator, plan: Plan) -> Made:
        result, report = raising(throw, getattr(plan, task))(member)
        return unless_failed(result, report, throw), constant(report).filled()

    plan = Planner.of(result_dtype(op), throw, solver, max_bytes=max_bytes, kept=True)
    return plan.each_member(one, op)

"""Singular values and least squares: the entry points for matrices of any shape."""

import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from structops._core.arrays import (
    TooLargeError,
    as_float,
    broadcast_batches,
    check_fixed,
    result_dtype,
)
from structops._core.derivatives import constant
from structops.linalg._api.eigh import ARRAY_ENTRIES, as_count, as_limits, check_size, settled
from structops.linalg._api.entry import finish
from structops.linalg._api.factorization import right_side
from structops.linalg._numerics.eigenvectors import dense_noise
from structops.linalg._numerics.krylov.ritz import basis_rows
from structops.linalg._plan import Planner
from structops.linalg._protocol.compiled import compiled
from structops.linalg._protocol.plan import Plan
from structops.linalg._protocol.report import Info, Report, nan_if_failed, raising
from structops.linalg._protocol.solvers import as_positive, check_options
from structops.linalg._structures.iterative.eigenpairs import Settings, block_width
from structops.linalg._structures.singular.least_squares import Method, least_squares
from structops.linalg._structures.singular.triplets import (
    Triplets,
    Use,
    dense_triplets,
    is_quick,
    structured_triplets,
)
from structops.linalg._structures.singular.truncated import largest_triplets, with_derivatives
from structops.operators._base import Operator, transpose
from structops.operators._batching.mapping import broadcast_map
from structops.operators._matrices.dense import Dense, as_operator
from structops.operators._ragged.kernel import RaggedKernel
from structops.operators._structure import take

Matrix: TypeAlias = Operator | Float[ArrayLike, "*batch m n"]
Factors: TypeAlias = tuple[Array | Operator, Array, Array | Operator]


def as_rectangle(op: Any, action: str) -> Operator:
    if isinstance(op, RaggedKernel):
        raise TypeError(
            f"op must have one shape for {action}, but got a ragged kernel. Pass op[i], or "
            "so.block_diag(op)."
        )
    op = as_operator(op, "op")
    check_fixed(op.shape, "op", action)
    return op


def svd(
    op: Matrix,
    k: int | None = None,
    key: PRNGKeyArray | None = None,
    *,
    rtol: float | None = None,
    max_steps: int | None = None,
    max_bytes: float | None = None,
    return_info: bool = False,
    throw: bool = True,
) -> Factors | tuple[Factors, Info]:
    """`(u, s, vt)` with `op = u @ diag(s) @ vt`, as `np.linalg.svd(op, full_matrices=False)`.

    The singular values descend. `u` and `vt` are arrays, but for all the vectors of a large
    structured operator (over 2²² entries), which are operators. With `k`, a large operator that has
    no structure is used only through its products, by the thick-restart Lanczos method of Wu and
    Simon (2000).

    Args:
        op: An operator of any shape, or a batch.
        k: How many of the largest singular values to return; by default all.
        key: The seed of the iteration's start. The default is a fixed one.
        rtol: It must reach `|op.T @ u - s * v| <= rtol * |op|` for each pair of vectors; by default
            1e-5 in float32 and 1e-10 in float64.
        max_steps: As in `eigh`.
        max_bytes: The largest dense matrix to form, as in `Cholesky`.
        return_info: Whether to return `((u, s, vt), info)`.
        throw: As in `solve`.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> u, s, vt = so.svd(so.kron(so.Diagonal([1.0, -2.0]), jnp.array([[3.0], [4.0]])))
        >>> print(u.shape, s.round(4), vt.shape)
        (4, 2) [10.  5.] (2, 2)
    """
    check_options(key, None)
    limits, max_bytes = as_limits(rtol, max_steps), as_positive(max_bytes, "max_bytes")
    op = as_rectangle(op, "svd")
    found = _decompose(op, as_count(k, op), key, *limits, max_bytes, throw)
    return finish(found, return_info, throw, "svd")


@compiled
def _decompose(
    op: Operator, k: int | None, key: Any, rtol: Any, max_steps: Any, max_bytes: Any, throw: bool
) -> tuple[Any, Report]:
    plan = Planner.of(result_dtype(op), throw, max_bytes=max_bytes)
    settings = Settings.of(rtol, max_steps, plan.dtype)
    key = jax.random.key(0) if key is None else key
    formed = math.prod(op.shape) <= ARRAY_ENTRIES

    def one(member: Operator, plan: Plan) -> tuple[Any, Report]:
        if k is None:
            u, values, vt, report = raising(throw, _all)(member, plan, formed)
        else:
            u, values, vt, report = raising(throw, _leading)(member, plan, k, key, settings)
        (values, u, vt), report = settled(values, [u, vt], report, throw)
        return (u, values, vt), report

    found, report = plan.each_member(one, op)
    return tuple(part.a if isinstance(part, Dense) else part for part in found), report


def direct_triplets(op: Operator, plan: Plan, k: int | None) -> Triplets | None:
    """Enough singular values by structure or densely, or `None` if an iteration is to find them."""
    short = min(op.matrix_shape)
    use: Use = "leading" if k else "whole"
    found = structured_triplets(op, plan.replace(max_rows=0) if k else plan, use)
    if found is not None and len(found.values) >= (k or short):
        return found
    rows = short if k is None else basis_rows(k, block_width(op, k))
    if not (excess := plan.excess(op)) and (is_quick(op) or 2 * short <= 3 * rows):
        return dense_triplets(op, plan.dtype, use)
    if rows >= short:
        raise TooLargeError(
            f"A full singular value decomposition is refused: {excess}. Pass a small k= for the "
            "largest singular values, or a larger max_bytes=."
        )
    return None


def _all(op: Operator, plan: Plan, formed: bool) -> tuple[Any, Array, Any, Report]:
    u, values, v, report = direct_triplets(op, plan, None)  # type: ignore[misc]
    order = jnp.argsort(-values)
    if formed:
        u, v = (side._dense().astype(plan.dtype)[:, order] for side in (u, v))
        return u, values[order], v.T, report
    u, v = (take(side, range(len(side)), order) for side in (u, v))
    return u, values[order], transpose(v), report


def _leading(
    op: Operator, plan: Plan, k: int, key: Any, settings: Settings
) -> tuple[Array, Array, Array, Report]:
    check_size(op, plan, max(op.matrix_shape), k)
    if (direct := direct_triplets(constant(op), plan, k)) is None:
        check_size(op, plan, min(op.matrix_shape), basis_rows(k, block_width(op, k)))
        (u, values, v), report = largest_triplets(op, k, key, settings)
        own = jnp.minimum(settings.rtol * values[0], settings.own * values[-1])
        noise = jnp.maximum(own, dense_noise(values))
    else:
        values, chosen = jax.lax.top_k(jnp.nan_to_num(direct.values, nan=jnp.inf), k)
        units = jax.nn.one_hot(chosen, len(direct.values), dtype=plan.dtype, axis=0)
        u, v, report = direct.u._matmul(units), direct.v._matmul(units), direct.report
        values, noise = direct.values[chosen], dense_noise(values)
    u, values, v = with_derivatives(op, (u, values, v), noise, settings)
    return u, values, v.T, report


def lstsq(
    op: Matrix,
    b: Any,
    damp: Float[ArrayLike, "*batch"] = 0.0,
    *,
    rtol: float | None = None,
    max_steps: int | None = None,
    max_bytes: float | None = None,
    return_info: bool = False,
    throw: bool = True,
) -> Any:
    """The shortest `x` that minimises `|op @ x - b|² + damp² |x|²`.

    `op` may be tall, wide or of deficient rank. It goes by singular values where `op` has structure
    or is small or stored, and otherwise by the LSQR of Paige and Saunders (1982). Neither squares
    the condition number, and the columns of a tall `op` may be in any units.

    Args:
        op: An operator of any shape, or a batch.
        b: As in `solve`: a vector if it has one axis, else `(..., m, k)`. Or a pytree, whose
            form `x` has if `op` is square.
        damp: A number, or one for each member. It may be traced.
        rtol: LSQR's answer is the exact one to a problem that is this near; by default 1e-6 in
            float32 and 1e-12 in float64.
        max_steps: The most iterations before it fails. By default they are up to 20,000, and the
            dense method then takes over if the matrix fits.
        max_bytes: The largest dense matrix to form, as in `Cholesky`.
        return_info: Whether to return `(x, info)`.
        throw: As in `solve`.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> print(so.lstsq(jnp.ones((3, 2)), jnp.array([1.0, 2.0, 3.0])).round(4))
        [1. 1.]
    """
    limits, max_bytes = as_limits(rtol, max_steps), as_positive(max_bytes, "max_bytes")
    op = as_rectangle(op, "lstsq")
    b, wrap = right_side(op, b, "b", throw)
    damping = None if type(damp) in (int, float) and not damp else as_float(damp, "damp")
    if damping is not None:
        broadcast_batches(op=op.batch_shape, b=b.shape[:-2], damp=damping.shape)
    x, report = _solve(op, b, damping, *limits, max_bytes, throw)
    is_square = op.shape[-2] == op.shape[-1]
    return finish((wrap(x) if is_square else x, report), return_info, throw, "lstsq")


@compiled
def _solve(
    op: Operator, b: Array, damp: Any, rtol: Any, max_steps: Any, max_bytes: Any, throw: bool
) -> tuple[Array, Report]:
    dtype, columns = result_dtype(op, b), b if b.ndim > 1 else b[:, None]
    options = {"max_bytes": max_bytes, "batch": op.batch_shape, "columns": columns.shape[-1]}
    plan = Planner.of(dtype, throw, **options)

    def one(member: Operator, b: Array, damp: Array | None = None) -> tuple[Array, Report]:
        damp = damp if damp is None else damp[0, 0]
        x, report = least_squares(member, b, damp, Method.of(member, plan, damp, rtol, max_steps))
        return nan_if_failed(x, report.status), constant(report).filled()

    arrays = [columns, *([] if damp is None else [damp[..., None, None]])]
    run = raising(throw, broadcast_map)
    x, report = run(one, op, *(array.astype(dtype) for array in arrays), core_ndim=2)
    return x if b.ndim > 1 else x[..., 0], report

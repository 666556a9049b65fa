"""Eigenvalues and eigenvectors of a symmetric operator: the entry point."""

import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from structops._core.arrays import TooLargeError, as_size, result_dtype
from structops._core.derivatives import constant
from structops.linalg._api.entry import as_square, finish, unless_failed
from structops.linalg._numerics.eigenvectors import dense_noise, splitting, tied_with, watched
from structops.linalg._numerics.krylov.ritz import basis_rows
from structops.linalg._numerics.norms import non_finite
from structops.linalg._plan import Planner
from structops.linalg._protocol.compiled import compiled
from structops.linalg._protocol.plan import Plan
from structops.linalg._protocol.report import (
    Info,
    Report,
    Status,
    first_failure,
    nan_if_failed,
    raising,
)
from structops.linalg._protocol.solvers import as_positive, check_options
from structops.linalg._structures.iterative.eigenpairs import (
    Settings,
    block_width,
    largest_eigenpairs,
)
from structops.linalg._structures.ragged.functions import segment_spectra
from structops.linalg._structures.ragged.rule import check_vectors
from structops.operators._base import Operator, transpose
from structops.operators._matrices.dense import Dense
from structops.operators._ragged.function import Blocks, RaggedFunction
from structops.operators._ragged.kernel import RaggedKernel
from structops.operators._structure import take
from structops.ragged._ragged import Ragged

Pairs: TypeAlias = tuple[Array | Ragged, Array | Operator]

_LARGEST_DENSE = 1024  # With `k`, the size up to which a full decomposition is as quick.
_ARRAY_ENTRIES = 2**22  # Structured eigenvectors are formed if they have no more entries.


def eigh(
    op: Operator | Float[ArrayLike, "*batch n n"],
    k: int | None = None,
    key: PRNGKeyArray | None = None,
    *,
    rtol: float | None = None,
    max_steps: int | None = None,
    max_bytes: float | None = None,
    return_info: bool = False,
    throw: bool = True,
) -> Pairs | tuple[Pairs, Info]:
    """`(values, vectors)` of a symmetric operator: ascending, with the vectors as columns.

    The vectors are an array, but for all those of a large structured operator (over 2²² entries),
    which are an operator. The eigenvectors of a repeated eigenvalue are any orthonormal basis, and
    do not turn among themselves in derivatives. A ragged kernel gives a `Ragged` of values and a
    ragged operator of vectors, and takes no `k`.

    Args:
        op: A symmetric operator, or a batch. It may be indefinite.
        k: How many of the largest eigenvalues to return; by default all. With `k`, a large
            operator that has no structure to follow is used only through its products.
        key: The seed of that iteration's start. The default is a fixed one.
        rtol: It must reach `|op @ v - value * v| <= rtol * |op|` for each vector; by default 1e-5
            in float32 and 1e-10 in float64.
        max_steps: The most products before it fails; by default enough for 100,000 vectors.
        max_bytes: The largest dense matrix to form, as in `Cholesky`.
        return_info: Whether to return `((values, vectors), info)`.
        throw: As in `solve`.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> values, vectors = so.eigh(so.block_diag(so.Diagonal([2.0]), so.Toeplitz([2.0, 1.0])))
        >>> print(values.round(4), abs(vectors[:, 1]))
        [1. 2. 3.] [1. 0. 0.]
        >>> op = so.Kernel(so.kernels.RBF(0.3), jnp.linspace(0, 1, 2000))
        >>> print(so.eigh(op, k=2)[0].round())
        [ 580. 1180.]
    """
    check_options(key, None)
    limits = as_limits(rtol, max_steps)
    max_bytes = as_positive(max_bytes, "max_bytes")
    if isinstance(op, RaggedKernel):
        if k is not None:
            raise ValueError(
                f"k must be None for a ragged kernel, whose members differ in size, but got {k!r}. "
                "Pass op[i], or so.block_diag(op)."
            )
        return finish(_by_segment(op._square("eigh"), max_bytes), return_info, throw, "eigh")
    op = as_square(op, "eigh")
    if k is not None and (k := as_size(k, "k", 1)) > op.shape[-1]:
        raise ValueError(f"k must be at most the size of op, {op.shape[-1]}, but got {k}.")
    return finish(_run(op, k, key, *limits, max_bytes, throw), return_info, throw, "eigh")


def as_limits(rtol: Any, max_steps: Any) -> tuple[float | None, int | None]:
    steps = None if max_steps is None else as_size(max_steps, "max_steps", 1)
    return as_positive(rtol, "rtol", below=1), steps


@compiled
def _by_segment(op: Blocks, max_bytes: Any) -> tuple[tuple[Ragged, RaggedFunction], Report]:
    check_vectors(op, Planner.of(result_dtype(op), False, max_bytes=max_bytes))
    values, vectors, status = segment_spectra(op)
    report = Report.exact(status, values.dtype)
    return (op.rows._with(values), RaggedFunction(vectors)), report


@compiled
def _run(
    op: Operator, k: int | None, key: Any, rtol: Any, max_steps: Any, max_bytes: Any, throw: bool
) -> tuple[tuple[Array, Any], Report]:
    plan = Planner.of(result_dtype(op), throw, max_bytes=max_bytes)
    settings = Settings.of(rtol, max_steps, plan.dtype)
    key = jax.random.key(0) if key is None else key

    def one(member: Operator, plan: Plan) -> tuple[tuple[Array, Any], Report]:
        if k is None:
            values, vectors, report = raising(throw, _all)(
                member, plan, math.prod(op.shape) <= _ARRAY_ENTRIES
            )
        else:
            values, vectors, report = raising(throw, _largest)(member, plan, k, key, settings)
        report = constant(report.unless(non_finite(values), Status.NON_FINITE)).filled()
        if not isinstance(vectors, Operator):
            # XLA turns a product with zeros and ones into a selection, which would drop the NaN.
            vectors = nan_if_failed(vectors, report.status) + jnp.where(report.status, jnp.nan, 0)
        else:
            vectors = unless_failed(vectors, report, throw)
        return (nan_if_failed(values, report.status), vectors), report

    (values, vectors), report = plan.each_member(one, op)
    return (values, vectors.a if isinstance(vectors, Dense) else vectors), report


def _all(op: Operator, plan: Plan, formed: bool) -> tuple[Array, Any, Report]:
    values, vectors, report = plan.spectrum(op)
    order = jnp.argsort(values)
    vectors = vectors._dense()[:, order] if formed else take(vectors, range(len(op)), order)  # type: ignore[assignment]
    return values[order], vectors, report


def _largest(
    op: Operator, plan: Plan, k: int, key: Any, settings: Settings
) -> tuple[Array, Array, Report]:
    width = basis_rows(k, block_width(op, k))
    try:
        modest = plan.replace(max_rows=max(_LARGEST_DENSE, 3 * width // 2), all_vectors=False)
        values, vectors, report = modest.spectrum(op)
    except TooLargeError:
        if width >= len(op):
            raise
    else:
        _check_size(op, plan, k)
        chosen = jnp.argsort(values)[-k:]
        report = report.after(first_failure((non_finite(values), Status.NON_FINITE)))
        units = jax.nn.one_hot(chosen, len(op), dtype=plan.dtype, axis=0)
        found, tied = (
            vectors._matmul(units),
            tied_with(values, chosen, dense_noise(values), op.is_psd),
        )
        change = transpose(constant(vectors))._matmul(op._matmul(constant(found)))
        return values[chosen], found + watched(splitting, change, tied), report
    _check_size(op, plan, width)
    return largest_eigenpairs(op, k, key, settings)


def _check_size(op: Operator, plan: Plan, columns: int) -> None:
    if excess := plan.excess(op, (len(op), columns)):
        raise TooLargeError(
            f"So many eigenvectors are refused: {excess}. Pass a smaller k= or a larger max_bytes=."
        )

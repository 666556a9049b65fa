"""Eigenvalues and eigenvectors of a symmetric operator: the entry point."""

import math
from typing import Any, Literal, TypeAlias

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
from structops.linalg._protocol.plan import CROSSOVER, Plan, Spectrum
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
from structops.linalg._structures.iterative.lowest import smallest_eigenpairs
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
ARRAY_ENTRIES = 2**22  # Structured eigenvectors are formed if they have no more entries.


def eigh(
    op: Operator | Float[ArrayLike, "*batch n n"],
    k: int | None = None,
    key: PRNGKeyArray | None = None,
    *,
    which: Literal["largest", "smallest"] = "largest",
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
        k: How many eigenvalues to return; by default all. With `k`, a large operator that has no
            structure to follow takes the thick-restart Lanczos method of Wu and Simon (2000).
        key: The seed of that iteration's start. The default is a fixed one.
        which: Whether those are the `"largest"` or the `"smallest"`, with sign. The smallest come
            from a shifted inverse where `op` has a quick factor, and are right on their own scale.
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
    smallest, limits = is_smallest(which), as_limits(rtol, max_steps)
    max_bytes = as_positive(max_bytes, "max_bytes")
    if isinstance(op, RaggedKernel):
        if k is not None:
            raise ValueError(
                f"k must be None for a ragged kernel, whose members differ in size, but got {k!r}. "
                "Pass op[i], or so.block_diag(op)."
            )
        return finish(_by_segment(op._square("eigh"), max_bytes), return_info, throw, "eigh")
    op = as_square(op, "eigh")
    found = _run(op, as_count(k, op), smallest, key, limits, max_bytes, throw)
    return finish(found, return_info, throw, "eigh")


def is_smallest(which: Any) -> bool:
    if which not in ("largest", "smallest"):
        raise ValueError(f'which must be "largest" or "smallest", but got {which!r}.')
    return which == "smallest"


def as_count(k: Any, op: Operator) -> int | None:
    m, n = op.matrix_shape
    if k is not None and (k := as_size(k, "k", 1)) > min(m, n):
        side = "size" if m == n else "shorter side"
        raise ValueError(f"k must be at most the {side} of op, {min(m, n)}, but got {k}.")
    return k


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
    op: Operator, k: Any, smallest: bool, key: Any, limits: Any, max_bytes: Any, throw: bool
) -> tuple[tuple[Array, Any], Report]:
    plan = Planner.of(result_dtype(op), throw, max_bytes=max_bytes)
    settings = Settings.of(limits[0], limits[1], plan.dtype)
    key = jax.random.key(0) if key is None else key

    def one(member: Operator, plan: Plan) -> tuple[Any, Report]:
        if k is None:
            formed = math.prod(op.shape) <= ARRAY_ENTRIES
            values, vectors, report = raising(throw, _all)(member, plan, formed)
        else:
            values, vectors, report = raising(throw, _some)(
                member, plan, k, smallest, key, settings
            )
        return settled(values, [vectors], report, throw)

    (values, vectors), report = plan.each_member(one, op)
    return (values, vectors.a if isinstance(vectors, Dense) else vectors), report


def settled(values: Array, sides: list[Any], report: Report, throw: bool) -> tuple[Any, Report]:
    """The values and each matrix of vectors, which are NaN if they have failed, and the report."""
    report = constant(report.unless(non_finite(values), Status.NON_FINITE)).filled()

    def spoiled(vectors: Any) -> Any:
        if isinstance(vectors, Operator):
            return unless_failed(vectors, report, throw)
        # XLA turns a product with zeros and ones into a selection, which would drop the NaN.
        return nan_if_failed(vectors, report.status) + jnp.where(report.status, jnp.nan, 0)

    return (nan_if_failed(values, report.status), *map(spoiled, sides)), report


def direct_spectrum(op: Operator, plan: Plan, k: int | None, smallest: bool) -> Spectrum | None:
    """All eigenpairs by structure or densely, or `None` if an iteration is to find `k` of them."""
    if k is None:
        return plan.spectrum(op)
    n, rows = len(op), basis_rows(k, block_width(op, k))
    most = max(_LARGEST_DENSE, 3 * rows // 2)
    if smallest and 2 * k <= n <= min(most, CROSSOVER) and not plan.excess(op):
        most = 0  # A dense decomposition gives the smallest the rounding of the largest.
    try:
        return plan.replace(max_rows=most, all_vectors=False).spectrum(op)
    except TooLargeError:
        if most and rows >= n:
            raise
    return None


def _all(op: Operator, plan: Plan, formed: bool) -> tuple[Array, Any, Report]:
    values, vectors, report = plan.spectrum(op)
    order = jnp.argsort(values)
    vectors = vectors._dense()[:, order] if formed else take(vectors, range(len(op)), order)  # type: ignore[assignment]
    return values[order], vectors, report


def _some(
    op: Operator, plan: Plan, k: int, smallest: bool, key: Any, settings: Settings
) -> tuple[Array, Array, Report]:
    if (direct := direct_spectrum(op, plan, k, smallest)) is None:
        check_size(op, plan, len(op), min(basis_rows(k, block_width(op, k)), len(op)))
        if smallest:
            return smallest_eigenpairs(op, k, key, settings, plan)
        return largest_eigenpairs(op, k, key, settings)
    check_size(op, plan, len(op), k)
    values, vectors, report = direct
    chosen = jnp.argsort(values)[:k] if smallest else jnp.argsort(values)[-k:]
    report = report.after(first_failure((non_finite(values), Status.NON_FINITE)))
    found = vectors._matmul(jax.nn.one_hot(chosen, len(op), dtype=plan.dtype, axis=0))
    # A structure's eigenvalues also keep the rounding of forming them, from before any shift.
    formed = 48 * jnp.finfo(values.dtype).eps * jnp.maximum(jnp.abs(values).max(), jnp.ptp(values))
    tied = tied_with(values, chosen, dense_noise(values) + formed, op.is_psd and not smallest)
    change = transpose(constant(vectors))._matmul(op._matmul(constant(found)))
    return values[chosen], found + watched(splitting, change, tied), report


def check_size(op: Operator, plan: Plan, length: int, count: int) -> None:
    if excess := plan.excess(op, (length, count)):
        raise TooLargeError(
            f"So many vectors are refused: {excess}. Pass a smaller k= or a larger max_bytes=."
        )

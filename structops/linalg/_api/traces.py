"""The trace and the diagonal: exact by structure, or else estimated from products."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from structops._core.arrays import as_size, check_fixed, promoted
from structops.linalg._api.entry import finish
from structops.linalg._numerics.norms import non_finite
from structops.linalg._numerics.traces import deflated_trace, estimate_diagonal, plain_trace
from structops.linalg._protocol.compiled import compiled
from structops.linalg._protocol.report import Report, Status, first_failure, nan_if_failed, raising
from structops.linalg._protocol.segments import non_finite_in
from structops.linalg._protocol.solvers import check_options
from structops.linalg._safeguards.fallback import stored_key, typed_key
from structops.linalg._structures.inverse import Inverse
from structops.operators._base import Operator
from structops.operators._batching.mapping import broadcast_map
from structops.operators._batching.repeat import BatchAxis
from structops.operators._composites.kronecker import Kronecker
from structops.operators._composites.product import Product, sparse_links, unbracketed
from structops.operators._composites.scaled import Scaled, is_diagonal
from structops.operators._composites.sum import Sum, terms_of
from structops.operators._matrices.dense import as_operator
from structops.operators._matrices.derivative import linearized
from structops.operators._ragged.kernel import RaggedKernel
from structops.operators._structure import is_operator, take

_LEAST_TO_DEFLATE = 12  # With fewer products, halving the probes costs more than deflation gains.


def trace(
    op: Operator | Float[ArrayLike, "*batch m n"],
    key: PRNGKeyArray | None = None,
    probes: int = 32,
    *,
    return_info: bool = False,
    throw: bool = True,
) -> Any:
    """The sum of the diagonal, for each member.

    It is exact without a `key`, and for each term whose structure makes that cheap. The rest gets
    an unbiased estimate, with unbiased derivatives. That takes the largest directions exactly and
    samples only the others, as in Epperly, Tropp and Webber (2024), "XTrace: making the most of
    every sample in stochastic trace estimation".

    Args:
        op: An operator, or a batch.
        key: A random key, which allows an estimate. Give each training step a new one.
        probes: How many products an estimate takes. It holds a few arrays of that many columns.
        return_info: Whether to return `(trace, info)`, where `info.stderr` is the standard error.
        throw: Whether a NaN or an infinity raises, as in `solve`.

    Example:
        >>> import jax, jax.numpy as jnp, structops as so
        >>> h = so.hessian(lambda x: jnp.sum(jnp.cumsum(x) ** 2) / 2, jnp.zeros(200))
        >>> value, info = so.trace(h, jax.random.key(0), return_info=True)
        >>> print(so.trace(h), bool(abs(value - 20100) < 3 * info.stderr < 1000))
        20100.0 True
    """
    return _call(True, op, key, probes, return_info, throw)


def diagonal(
    op: Operator | Float[ArrayLike, "*batch m n"],
    key: PRNGKeyArray | None = None,
    probes: int = 32,
    *,
    return_info: bool = False,
    throw: bool = True,
) -> Any:
    """The main diagonal, for each member. The arguments are those of `trace`.

    An estimate is the mean of `z * (op @ z)` over vectors `z` of random signs, from Bekas,
    Kokiopoulou and Saad (2007), "An estimator for the diagonal of a matrix". `info.stderr` has
    an entry for each of its entries.

    Example:
        >>> import jax, jax.numpy as jnp, structops as so
        >>> h = so.hessian(lambda x: jnp.sum(x**3), jnp.arange(100_000.0))
        >>> print(so.diagonal(h, jax.random.key(0), probes=4)[:3])
        [ 0.  6. 12.]
    """
    return _call(False, op, key, probes, return_info, throw)


def _call(summed: bool, op: Any, key: Any, probes: Any, return_info: bool, throw: bool) -> Any:
    check_options(key, None)
    probes = as_size(probes, "probes", 2)
    if isinstance(op, RaggedKernel):
        return finish(_by_segment(summed, op, throw), return_info, throw)
    op = as_operator(op, "op")
    check_fixed(op.shape, "op", "trace" if summed else "diagonal")
    return finish(_run(summed, op, key, probes, throw), return_info, throw)


@compiled
def _by_segment(summed: bool, op: RaggedKernel, throw: bool) -> tuple[Any, Report]:
    found = raising(throw, op.diagonal)()
    broken = non_finite_in(found, found.values[:, None])
    report = Report.exact(jnp.where(broken, int(Status.NON_FINITE), 0), found.values.dtype)
    return raising(throw, op.trace)() if summed else found, report


@compiled
def _run(summed: bool, op: Operator, key: Any, probes: int, throw: bool) -> tuple[Array, Report]:
    data, kind = stored_key(key)

    def one(member: Operator, data: Any = None) -> tuple[Array, Report]:
        value, error = _of_matrix(summed, member, typed_key(data, kind), probes)
        value, error = value.astype(op.dtype), error.astype(op.dtype)
        status = first_failure((non_finite(value), Status.NON_FINITE))
        return nan_if_failed(value, status), Report.exact(status, op.dtype)._replace(stderr=error)

    if key is not None and op.batch_shape:
        data = jax.random.key_data(jax.random.split(typed_key(data, kind), op.batch_shape))
    return raising(throw, broadcast_map)(one, op, *([] if key is None else [data]), core_ndim=1)


def _of_matrix(summed: bool, op: Operator, key: Any, probes: int) -> tuple[Array, Array]:
    """The result for one matrix, and its standard error."""
    n, dtype = min(op.matrix_shape), promoted(op.dtype, jnp.float32)
    terms = [(term, key is None or _is_cheap(term, probes)) for term in terms_of(op)]
    exact = _exact_trace if summed else lambda term: term._diagonal()
    parts = [exact(linearized(term)).astype(dtype) for term, is_exact in terms if is_exact]
    error = jnp.zeros(() if summed else n, dtype)
    if rest := [term for term, is_exact in terms if not is_exact]:
        square = linearized(take(Sum(rest) if len(rest) > 1 else rest[0], range(n), range(n)))
        deflates = summed and probes >= _LEAST_TO_DEFLATE
        count = probes // 2 if deflates else probes
        signs = jax.random.rademacher(key, (n * count,), dtype).reshape(n, count)
        estimate = deflated_trace if deflates else plain_trace if summed else estimate_diagonal
        value, error = estimate(square._matmul, signs)
        parts.append(value)
    return functools.reduce(operator.add, parts), error


def _exact_trace(op: Operator) -> Float[Array, ""]:
    """That of a Kronecker product is found without its diagonal, which may be too long to form."""
    if isinstance(op, Scaled):
        return op.scale * _exact_trace(op.op)
    if isinstance(op, Kronecker) and op.sizes(0) == op.sizes(1):
        return math.prod(map(_exact_trace, op.factors))  # type: ignore[return-value]
    return op._diagonal().sum()


def _is_cheap(op: Operator, probes: int) -> bool:
    """Whether the exact diagonal takes no more work than about so many products."""
    if min(op.matrix_shape) <= probes or op._has_cheap_entries:
        return True
    if isinstance(op, Inverse):
        return op.factor.has_diagonal
    if isinstance(op, Product):
        links = [link for link in unbracketed(op)[1] if not is_diagonal(link)]
        is_short = len(links) <= 2 and all(link._has_cheap_entries for link in links)
        return is_short or bool(sparse_links(op))
    has_own = isinstance(op, BatchAxis) or type(op)._diagonal is not Operator._diagonal
    parts = filter(is_operator, getattr(op, "_parts", []))
    return has_own and all(_is_cheap(part, probes) for part in parts)

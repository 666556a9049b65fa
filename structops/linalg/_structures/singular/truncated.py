"""The largest singular values and their vectors by products, and the derivatives of any such few.

Lanczos's method runs on the smaller of `AᵀA` and `AAᵀ`, and a decomposition of `A` within the span
that it finds gives the values. The square hides values that are far below the largest. So those
that were resolved are then taken out of `A`, and it runs again, on the scale of the rest.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from structops._core.derivatives import constant
from structops.linalg._numerics import lapack
from structops.linalg._numerics.krylov.ritz import largest_pairs
from structops.linalg._numerics.norms import column_scale, non_finite, probe
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._structures.iterative.eigenpairs import (
    Known,
    Settings,
    block_width,
    eigenpairs,
)
from structops.linalg._structures.iterative.products import for_many_products
from structops.operators._base import Operator, transpose
from structops.operators._structure import Structure

Leading = tuple[Float[Array, "m k"], Float[Array, " k"], Float[Array, "n k"]]


class _Stage(NamedTuple):
    u: Float[Array, "m k"]
    values: Float[Array, " k"]
    v: Float[Array, "n k"]
    finished: Int[Array, ""]  # So many of the first are done.
    residual: Float[Array, ""]
    steps: Int[Array, ""]
    stuck: Bool[Array, ""]


def largest_triplets(
    op: Operator, k: int, key: PRNGKeyArray, settings: Settings
) -> tuple[Leading, Report]:
    """Descending constants, with `A v = s u` and `|Aᵀ u - s v| <= rtol |A|`."""
    (m, n), dtype, eps = op.matrix_shape, op.dtype, float(jnp.finfo(op.dtype).eps)
    if m < n:
        (v, values, u), report = largest_triplets(transpose(op), k, key, settings)
        return (u, values, v), report
    op, width = for_many_products(constant(op)), block_width(op, k)
    first = op._matmul(probe(n, dtype)[:, None])
    unit, most = column_scale(first)[0], settings.steps(width)
    forth, back = (lambda x, fn=fn: fn(x) / unit for fn in (op._matmul, op._rmatmul))

    def stage(s: _Stage) -> _Stage:
        is_done = jnp.arange(k) < s.finished
        done = jnp.where(is_done, s.v, 0)

        def gram(x: Array) -> Array:
            y = back(forth(x - done @ (done.T @ x)))
            return y - done @ (done.T @ y)

        def allowed(squares: Array, norm: Array) -> Array:
            sizes = jnp.sqrt(jnp.maximum(squares[:k], 0))
            top = jnp.maximum(s.values[0], sizes[0])
            own = jnp.minimum(settings.rtol * top, settings.own * sizes) * sizes
            return jnp.maximum(own, jnp.maximum(4 * eps * norm, (4 * eps * top) ** 2))

        start, budget = jax.random.fold_in(key, s.finished), most - s.steps
        end = largest_pairs(gram, s.v[:, 0], k, width, start, allowed, budget, verify=False)
        span = lapack.orthonormalize(jnp.hstack([end.vectors, done]))
        images = forth(span)
        u, values, turn = lapack.svd(jnp.where(non_finite(images), 0, images))
        u, values, v = u[:, :k], values[:k], span @ turn[:k].T
        top = jnp.where(values[0] > 0, values[0], 1)
        residuals = jnp.linalg.norm(back(u) - v * values, axis=0) / top
        is_noise = end.norm <= (32 * eps * top) ** 2
        resolved = is_done | is_noise | (settings.own * values**2 >= 4 * eps * end.norm)
        good = end.converged & resolved & (residuals <= settings.rtol)
        count = jnp.argmin(jnp.append(good, False)).astype(jnp.int32)
        return _Stage(
            u, values, v, count, residuals.max(), s.steps + end.steps, count <= s.finished
        )

    zero, broken = jnp.zeros((), jnp.int32), non_finite(first)
    empty: Any = [jnp.zeros(shape, dtype) for shape in ((m, k), (k,), (n, k))]
    start = _Stage(empty[0], empty[1], empty[2], zero, jnp.zeros((), dtype), zero, broken)
    end = jax.lax.while_loop(lambda s: (s.finished < k) & ~s.stuck, stage, start)
    status = first_failure((broken, Status.NON_FINITE), (end.finished < k, Status.NOT_CONVERGED))
    report = Report.exact(status, dtype)._replace(steps=end.steps, residual=end.residual)
    return (end.u, end.values * unit, end.v), report


class _Dilation(Structure):
    """`[[0, op], [opᵀ, 0]]`, whose largest eigenvalues are `s`, with the vectors `[u; v] / √2`."""

    op: Operator

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return sum(self.op.matrix_shape), sum(self.op.matrix_shape)

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        m = self.op.matrix_shape[0]
        return jnp.concatenate([self.op._matmul(x[m:]), self.op._rmatmul(x[:m])])


def with_derivatives(op: Operator, found: Leading, noise: Array, settings: Settings) -> Leading:
    """The largest triplets of `op`. Values within `noise` of each other count as one."""
    u, values, v = found
    known = Known(jnp.where(values[0] > 0, values[0], 1), noise)
    both = jnp.concatenate([u, v]) * 0.5**0.5
    values, both = eigenpairs(_Dilation(op), values, both, known, settings)
    return both[: len(u)] * 2**0.5, values, both[len(u) :] * 2**0.5

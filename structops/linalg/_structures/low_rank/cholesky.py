"""The Cholesky factor of low rank plus a diagonal, in `n r²` work and linear memory.

Eliminating rows of `D + U M Vᵀ` leaves a matrix of the same form, with another small `M`. So a scan
over chunks of rows carries `M`, and below its diagonal blocks the factor is `U Wᵀ`. For rank one,
see Gill, Golub, Murray and Saunders (1974), "Methods for modifying matrix factorizations".
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structops._core.arrays import own_settings
from structops._core.derivatives import constant
from structops.linalg._numerics import lapack
from structops.linalg._numerics.dense import known_cholesky
from structops.linalg._numerics.norms import non_finite
from structops.linalg._protocol.factor import Method
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._safeguards.check import Rounding
from structops.linalg._safeguards.derivatives import solution
from structops.linalg._safeguards.guarded import Guarded
from structops.linalg._safeguards.verdicts import divisor_status
from structops.linalg._structures.triangular import TriangularFactor, triangle_logdet
from structops.operators._indexing.selection import Positions, map_chunks
from structops.operators._matrices.triangular import Triangular
from structops.operators._recognition.low_rank import Outer
from structops.operators._structure import Structure

# A chunk has as many rows as the rank, which balances the work, but never fewer than this.
_LEAST_CHUNK = 32

# A squared pivot within this many roundings of its diagonal entry may be nothing but rounding.
PIVOT_ROUNDINGS = 8


class Semiseparable(Structure):
    """A triangle: `blocks` on the diagonal, and `left[i] @ right[j].T` in the other blocks.

    The last chunk is filled up with rows of the identity.
    """

    blocks: Float[Array, "chunks c c"]
    left: Float[Array, "chunks c r"]
    right: Float[Array, "chunks c r"]
    size: int = eqx.field(static=True)
    lower: bool = eqx.field(static=True)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.size, self.size

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        parts = _chunked(x, self.blocks.shape[1])
        with own_settings():
            sums = jax.lax.cumsum(self.right.mT @ parts, reverse=not self.lower)
            edges = [(1, -1, 0) if self.lower else (-1, 1, 0), (0, 0, 0), (0, 0, 0)]
            others = jax.lax.pad(sums, jnp.zeros((), sums.dtype), edges)
            return _joined(self.blocks @ parts + self.left @ others, self.size)

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        _, width, rank = self.left.shape

        def entries(rows: Positions, columns: Positions) -> Array:
            (i, a), (j, b) = divmod(rows, width), divmod(columns, width)
            far = jnp.sum(self.left[i, a] * self.right[j, b], axis=1)
            far = jnp.where(i > j if self.lower else i < j, far, 0)
            return jnp.where(i == j, self.blocks[i, a, b], far)

        return map_chunks(entries, rows, columns, width=rank)

    def _diagonal(self) -> Float[Array, " n"]:
        return _joined(jnp.diagonal(self.blocks, axis1=1, axis2=2), self.size)

    def _transpose(self) -> "Semiseparable":
        return Semiseparable(self.blocks.mT, self.right, self.left, self.size, not self.lower)


class SemiseparableFactor(Guarded):
    op: Semiseparable

    def method(self) -> Method:
        width, rank = self.op.left.shape[-2:]
        return Method(f"substitution by chunks, rank {rank:,}", self.size * (width + 4 * rank))

    def _rounding(self) -> Rounding:
        invalid = non_finite(self.op.blocks, self.op.left, self.op.right)
        status = divisor_status(self.op._diagonal(), positive=False)
        return Rounding(jnp.where(invalid, int(Status.NON_FINITE), status))

    def _raw(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        op = self.op._transpose() if transposed else self.op

        def step(total: Array, chunk: list[Array]) -> tuple[Array, Array]:
            block, left, right, part = chunk
            x = lapack.solve_triangular(block, part - left @ total, lower=op.lower)
            return total + right.T @ x, x

        chunks = [op.blocks, op.left, op.right, _chunked(b, op.blocks.shape[1])]
        start = jnp.zeros_like(b, shape=(op.left.shape[2], b.shape[1]))
        _, x = jax.lax.scan(step, start, [c.astype(b.dtype) for c in chunks], reverse=not op.lower)
        return _joined(x, self.size)

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        return triangle_logdet(self.op._diagonal(), self.status())


def low_rank_cholesky(outer: Outer, d: Float[Array, " n"]) -> tuple[Semiseparable, Int[Array, ""]]:
    """The lower factor of the symmetric matrix `outer + diag(d)`, and its status.

    Where no term is negative, each chunk comes from a QR decomposition of square roots, so that a
    small `d` is never rounded away in a sum. Otherwise it is as accurate as dense Cholesky.
    """
    (n, rank), scales = outer.u.shape, outer.each_scale
    width = max(rank, _LEAST_CHUNK)
    by_roots = jnp.all(d >= 0) & jnp.all(scales >= 0) & (outer.v is None)

    def step(state: tuple[Array, Array], chunk: tuple[Array, ...]) -> tuple[tuple, tuple]:
        (middle, root), (d, u, v) = state, chunk
        block, coupling = jnp.diag(d) + u @ middle @ v.T, v @ middle.T
        known = constant((block, coupling, d, u, root))
        lower, w, root = jax.lax.cond(by_roots, _from_roots, _from_block, *known)
        lower = known_cholesky(block, lower)
        triangle = TriangularFactor(width, Triangular(lower))
        w = solution(triangle, coupling, w, None)

        # `middle - M Vᵀ block⁻¹ U M`, as a sum in which nothing cancels when it becomes small.
        upper = TriangularFactor(width, Triangular(lower.T, lower=False))
        gain = upper.solve(w)[0]
        other = gain
        if outer.v is not None:
            other = upper.solve(triangle.solve(u @ middle)[0])[0]
        eye = jnp.eye(rank, dtype=d.dtype)
        middle = (eye - gain.T @ u) @ middle @ (eye - v.T @ other) + (gain.T * d) @ other
        return (middle, root), (lower, w)

    u = _chunked(outer.u, width)
    start = jnp.diag(scales), jnp.diag(jnp.sqrt(jnp.abs(constant(scales))))
    chunks = _chunked(d, width, fill=1), u, _chunked(outer.right, width)
    _, (blocks, w) = jax.lax.scan(step, start, chunks)
    lower = Semiseparable(blocks, u, w, n, True)
    diagonal = d + (outer.u * outer.right) @ scales
    positive = are_positive(lower._diagonal(), diagonal, by_roots & (d > 0))
    return lower, first_failure(
        (non_finite(diagonal), Status.NON_FINITE), (~positive, Status.NOT_POSITIVE)
    )


def are_positive(
    pivots: Float[Array, " n"], diagonal: Float[Array, " n"], unsquared: Array | bool = False
) -> Bool[Array, ""]:
    """Whether pivots stand clear of the rounding in their squares, or if `unsquared` their own."""
    level = PIVOT_ROUNDINGS * float(jnp.finfo(pivots.dtype).eps)
    return jnp.all(pivots > jnp.where(unsquared, level, level**0.5) * jnp.sqrt(diagonal))


def _from_block(
    block: Array, coupling: Array, d: Array, u: Array, root: Array
) -> tuple[Array, Array, Array]:
    lower = lapack.cholesky(block)
    return lower, lapack.solve_triangular(lower, coupling), root


def _from_roots(
    block: Array, coupling: Array, d: Array, u: Array, root: Array
) -> tuple[Array, Array, Array]:
    """With `M = root.T @ root`, one triangle holds the chunk's factor, `W` and the next root."""
    c = len(d)
    stacked = jnp.block([[root @ u.T, root], [jnp.diag(jnp.sqrt(d)), jnp.zeros_like(u)]])
    upper = jnp.triu(lapack.orthonormalize(stacked).T @ stacked)
    upper = jnp.where(jnp.diagonal(upper)[:, None] < 0, -upper, upper)
    return upper[:c, :c].T, upper[:c, c:], upper[c:, c:]


def _chunked(x: Array, width: int, fill: int = 0) -> Array:
    x = jnp.pad(x, [(0, -len(x) % width)] + [(0, 0)] * (x.ndim - 1), constant_values=fill)
    return x.reshape(len(x) // width, width, *x.shape[1:])


def _joined(chunks: Array, size: int) -> Array:
    return jax.lax.collapse(chunks, 0, 2)[:size]

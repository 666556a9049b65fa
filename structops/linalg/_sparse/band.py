"""Cholesky's method and substitution within a band, in `n b²` and `n b` work.

Each is a scan over the rows, which carries what the rows so far contribute to the next `b`. A
triangle is held as its `columns`: `columns[j, k]` is the entry `k` places below `(j, j)`.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from structops.linalg._doubt import DOUBTFUL, definiteness, error_bar, judged, status_of
from structops.linalg._factors.base import (
    Implicit,
    Method,
    SymmetricImplicit,
    constant,
    unless_failed,
)
from structops.linalg._factors.direct import DiagonalFactor, probe, rounding_level
from structops.linalg._report import Report, Status, first_failure, non_finite
from structops.operators._base import Operator
from structops.operators._composites.product import Product
from structops.operators._composites.scaled import Scaled, is_diagonal
from structops.operators._composites.sum import Sum
from structops.operators._matrices.banded import Banded, from_bands


def reach(op: Any) -> tuple[int, int]:
    """How far a matrix that `is_band` extends below its diagonal, and how far above."""
    if is_diagonal(op):
        return 0, 0
    if isinstance(op, Scaled):
        return reach(op.op)
    if isinstance(op, Banded):
        return max(-min(op.offsets), 0), max(max(op.offsets), 0)
    combine, parts = (max, op.terms) if isinstance(op, Sum) else (sum, op.factors)
    below, above = zip(*map(reach, parts), strict=True)
    return combine(below), combine(above)  # type: ignore[operator]


def _table(op: Any, dtype: np.dtype) -> Float[Array, "below+1+above n"]:
    """Every diagonal within `op`'s reach, lowest first, with each entry at its row."""
    below, above = reach(op)
    if is_diagonal(op):
        return op._diagonal().astype(dtype)[None]
    if isinstance(op, Scaled):
        return op.scale.astype(dtype) * _table(op.op, dtype)
    out = jnp.zeros((below + 1 + above, len(op)), dtype)
    if isinstance(op, Banded):
        return out.at[below + np.array(op.offsets)].set(op._inside.astype(dtype))
    if isinstance(op, Sum):
        edges = lambda term: [(below - reach(term)[0], above - reach(term)[1]), (0, 0)]
        return sum((jnp.pad(_table(term, dtype), edges(term)) for term in op.terms), out)
    first, *rest = op.factors
    right = _table(rest[0] if len(rest) == 1 else Product(rest), dtype)

    def add(out: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        k, band = pair
        term = band * jnp.roll(right, reach(first)[0] - k, axis=1)
        return out.at[k + jnp.arange(len(right))].add(term), None

    left = _table(first, dtype)
    return jax.lax.scan(jax.checkpoint(add), out, (jnp.arange(len(left)), left))[0]


def triangles(op: Operator, dtype: np.dtype) -> tuple[Array, Array]:
    """The `columns` of `op`'s lower triangle, and those of its transpose's."""
    # XLA would take far longer to compute with constant bands than the program does.
    below, table = reach(op)[0], _table(jax.lax.optimization_barrier(op), dtype)
    lower = jax.vmap(jnp.roll)(table[below::-1], -np.arange(below + 1))
    return lower.T, table[below:].T


def as_triangle(columns: Float[Array, "n b+1"]) -> Banded:
    steps = np.arange(columns.shape[1])
    return from_bands(jax.vmap(jnp.roll)(columns.T, steps), (-steps).tolist())


def band_cholesky(op: Operator, dtype: np.dtype) -> tuple[Float[Array, "n b+1"], Int[Array, ""]]:
    """The `columns` of the lower factor, with derivatives, and its status."""
    columns, verdict, *_ = _factorise(op, dtype)
    return columns, status_of(verdict, int(Status.NOT_POSITIVE))


def _factorise(op: Operator, dtype: np.dtype) -> tuple[Array, Array, Array, Array]:
    """The `columns`, the verdict, the roots of the diagonal, and the logdet's standard error."""
    n, width = len(op), max(reach(op))
    lower, upper = (jnp.pad(t, [(0, 0), (0, width + 1 - t.shape[1])]) for t in triangles(op, dtype))
    level, eps = rounding_level(width + 1, dtype), float(jnp.finfo(dtype).eps)

    def step(taken: Array, given: Array) -> tuple[Array, Array]:
        column = given - jnp.pad(taken[:1].ravel(), (0, 1))
        good = column[0] > eps / 4 * jnp.abs(given[0])
        column = jnp.where(good, column / jnp.sqrt(jnp.where(good, column[0], 1)), 0)
        taken = jax.lax.pad(taken, jnp.zeros((), dtype), [(-1, 1, 0)] * 2) if width else taken
        return taken + jnp.outer(column[1:], column[1:]), column

    columns = jax.lax.scan(step, jnp.zeros((width, width), dtype), lower / 2 + upper / 2)[1]

    # What stands in for a failed factor moves with the matrix, so that derivatives are spoiled too.
    stand_in = jnp.eye(1, width + 1, dtype=dtype) + (lower - constant(lower))
    lower, upper, fixed = constant((lower, upper, columns))
    scale = jnp.sqrt(jnp.where(lower[:, :1] > 0, lower[:, :1], 1))
    z = probe(n, dtype)[:, None]
    x = _backward(fixed, _forward(fixed, z * scale)) * scale
    others = jnp.pad(scale[:, 0], (0, width))[jnp.arange(n)[:, None] + jnp.arange(width + 1)]
    slack = (1e-2 if op.is_symmetric else 100 * level) * scale * others
    verdict = first_failure(
        (non_finite(lower, upper), Status.NON_FINITE),
        (jnp.any(jnp.abs(lower - upper) > slack), Status.NOT_SYMMETRIC),
        (~jnp.all(fixed[:, 0] > 0), Status.NOT_POSITIVE),
        *definiteness(jnp.sum(z * x) / jnp.sum(x * x), level),
    )
    # Rounding moves the logdet by up to `eps` times the trace of the equilibrated inverse.
    stderr = error_bar(verdict, eps * jnp.sum(z * x) + (verdict == DOUBTFUL).astype(dtype), n)
    columns = jnp.where(verdict <= 0, columns, stand_in)
    return columns, verdict, scale, stderr


def _forward(columns: Float[Array, "n b+1"], b: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """`L⁻¹ b`."""

    def step(taken: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        column, given = row
        x = (given - taken[0]) / column[0]
        return jnp.pad((taken + column[:, None] * x)[1:], [(0, 1), (0, 0)]), x

    start = jnp.zeros_like(b, shape=(columns.shape[1], b.shape[1]))
    return jax.lax.scan(step, start, (columns, b))[1]


def _backward(columns: Float[Array, "n b+1"], b: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """`L⁻ᵀ b`."""

    def step(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        column, given = row
        x = (given - jnp.sum(column[1:, None] * later, axis=0)) / column[0]
        return jnp.concatenate([x[None], later])[:-1], x

    start = jnp.zeros_like(b, shape=(columns.shape[1] - 1, b.shape[1]))
    return jax.lax.scan(step, start, (columns, b), reverse=True)[1]


class _BandFactor(Implicit):
    columns: Float[Array, "n b+1"]
    outcome: Int[Array, ""]

    def status(self) -> Int[Array, ""]:
        return status_of(self.outcome, int(Status.NOT_POSITIVE))

    def _reported(self, x: Array) -> tuple[Array, Report]:
        return unless_failed(x, self.status()), Report.exact(self.status(), x.dtype)

    def _triangle_logdet(self) -> Float[Array, ""]:
        return DiagonalFactor(self.size, self.columns[:, 0], False).logdet(False)[0]


class BandCholeskyFactor(_BandFactor, SymmetricImplicit):
    units: Float[Array, "n 1"]
    stderr: Float[Array, ""]
    serves_singular: ClassVar[bool] = True

    def __init__(self, op: Operator, dtype: np.dtype) -> None:
        self.size, self.op = len(op), op
        self.columns, self.outcome, self.units, self.stderr = _factorise(op, dtype)

    def method(self) -> Method:
        width = self.columns.shape[-1] - 1
        return Method(f"Cholesky in a band of width {width:,}", 2 * self.size * (width + 2) ** 2)

    def run(self, b: Float[Array, "n k"], transposed: bool) -> tuple[Float[Array, "n k"], Report]:
        x = jnp.where(self.outcome > 0, 0, _backward(self.columns, _forward(self.columns, b)))
        product = lambda: self.op._matmul(x)
        return x, judged(self.outcome, int(Status.NOT_POSITIVE), b, product, self.units)

    def logdet(self, throw: bool) -> tuple[Float[Array, ""], Report]:
        value = 2 * self._triangle_logdet()
        report = Report.exact(self.status(), value.dtype)
        return value, report._replace(stderr=constant(self.stderr))


class BandTriangleFactor(_BandFactor):
    """For an upper triangle, `columns` are those of its transpose."""

    def __init__(self, op: Operator, dtype: np.dtype) -> None:
        self.size, self.op = len(op), op
        self.columns = triangles(op, dtype)[reach(op)[1] > 0]
        self.outcome = first_failure(
            (non_finite(self.columns), Status.NON_FINITE),
            (jnp.any(self.columns[:, 0] == 0), Status.SINGULAR),
        )

    def method(self) -> Method:
        width = self.columns.shape[-1] - 1
        return Method(f"substitution in a band of width {width:,}", 2 * self.size * (width + 1))

    def run(self, b: Float[Array, "n k"], transposed: bool) -> tuple[Float[Array, "n k"], Report]:
        substitute = _forward if transposed == (reach(self.op)[1] > 0) else _backward
        return self._reported(substitute(self.columns, b))

    def logdet(self, throw: bool) -> tuple[Float[Array, ""], Report]:
        return self._reported(self._triangle_logdet())

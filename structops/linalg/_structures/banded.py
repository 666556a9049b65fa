"""Sums and products of bands and diagonals: Cholesky's method or substitution, within the band."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from structops._core.derivatives import constant
from structops.linalg._numerics import band
from structops.linalg._numerics.norms import (
    Tolerance,
    non_finite,
    probe,
    relative_norm,
    rounding_level,
)
from structops.linalg._protocol.factor import Factor, Found, Method, Quadratic
from structops.linalg._protocol.plan import DENSE_ROWS, Made, Plan, Rule
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._protocol.view import View
from structops.linalg._safeguards.check import Rounding
from structops.linalg._safeguards.guarded import Guarded
from structops.linalg._safeguards.verdicts import definiteness, error_bar, logdet_rounding
from structops.linalg._structures.triangular import triangle_logdet
from structops.operators._base import Operator
from structops.operators._composites.product import Product
from structops.operators._composites.scaled import Scaled, is_diagonal
from structops.operators._composites.sum import Sum
from structops.operators._matrices.banded import Banded, from_bands
from structops.operators._recognition.sparse import is_band, reach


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


def _triangles(op: Operator, dtype: np.dtype) -> tuple[Array, Array]:
    """The `columns` of `op`'s lower triangle, and those of its transpose's."""
    # XLA would take far longer to compute with constant bands than the program does.
    below, table = reach(op)[0], _table(jax.lax.optimization_barrier(op), dtype)
    lower = jax.vmap(jnp.roll)(table[below::-1], -np.arange(below + 1))
    return lower.T, table[below:].T


def _factorise(op: Operator, dtype: np.dtype) -> tuple[Array, Array, Array, Array]:
    """The `columns`, the verdict, the roots of the diagonal, and the logdet's standard error."""
    n, width = len(op), max(reach(op))
    lower, upper = (
        jnp.pad(t, [(0, 0), (0, width + 1 - t.shape[1])]) for t in _triangles(op, dtype)
    )
    level, columns = rounding_level(width + 1, dtype), band.factorise(lower / 2 + upper / 2)

    # What stands in for a failed factor moves with the matrix, so that derivatives are spoiled too.
    stand_in = jnp.eye(1, width + 1, dtype=dtype) + (lower - constant(lower))
    lower, upper, fixed = constant((lower, upper, columns))
    scale = jnp.sqrt(jnp.where(lower[:, :1] > 0, lower[:, :1], 1))
    z = probe(n, dtype)[:, None]
    x = band.backward(fixed, band.forward(fixed, z * scale)) * scale
    others = jnp.pad(scale[:, 0], (0, width))[jnp.arange(n)[:, None] + jnp.arange(width + 1)]
    slack = (1e-2 if op.is_symmetric else 100 * level) * scale * others
    verdict = first_failure(
        (non_finite(lower, upper), Status.NON_FINITE),
        (jnp.any(jnp.abs(lower - upper) > slack), Status.NOT_SYMMETRIC),
        (~jnp.all(fixed[:, 0] > 0), Status.NOT_POSITIVE),
        *definiteness(jnp.sum(z * x) / jnp.sum(x * x), level),
    )
    stderr = error_bar(verdict, logdet_rounding(verdict, jnp.zeros((), dtype), jnp.sum(z * x)), n)
    columns = jnp.where(verdict <= 0, columns, stand_in)
    return columns, verdict, scale, stderr


class BandCholeskyFactor(Guarded):
    columns: Float[Array, "n b+1"]
    verdict: Int[Array, ""]
    units: Float[Array, "n 1"]
    stderr: Float[Array, ""]
    serves_singular: ClassVar[bool] = True

    def __init__(self, op: Operator, dtype: np.dtype) -> None:
        self.size, self.op = len(op), op
        self.columns, self.verdict, self.units, self.stderr = _factorise(op, dtype)

    def method(self) -> Method:
        width = self.columns.shape[-1] - 1
        return Method(f"Cholesky in a band of width {width:,}", 2 * self.size * (width + 2) ** 2)

    def _raw(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        return band.backward(self.columns, band.forward(self.columns, b))

    def _rounding(self) -> Rounding:
        return Rounding(self.verdict, int(Status.NOT_POSITIVE))

    def edits(self) -> list[Array]:
        first = jnp.zeros(1, jnp.int32)
        own = self.op._entries(first, first)[0].astype(self.columns.dtype)
        return [(self.verdict <= 0) & (jnp.abs(self.columns[0, 0] ** 2 - own) > 1e-3 * own)]

    def _units(self, transposed: bool) -> Float[Array, "n 1"]:
        return self.units

    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        return self._symmetric_quadratic(y, logdet)

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        value, report = triangle_logdet(self.columns[:, 0], self.status())
        return 2 * value, report._replace(stderr=constant(self.stderr))

    def inverse_root(self, z: Float[Array, "n k"]) -> Found:
        return band.backward(self.columns, z), self.preparation(z.dtype)

    @property
    def has_diagonal(self) -> bool:
        return True

    def inverse_diagonal(self) -> Found:
        return band.inverse_diagonal(self.columns), self.preparation(self.columns.dtype)


class BandTriangleFactor(Guarded):
    """For an upper triangle, `columns` are those of its transpose."""

    columns: Float[Array, "n b+1"]
    outcome: Int[Array, ""]

    def __init__(self, op: Operator, dtype: np.dtype) -> None:
        self.size, self.op = len(op), op
        self.columns = _triangles(op, dtype)[reach(op)[1] > 0]
        self.outcome = first_failure(
            (non_finite(self.columns), Status.NON_FINITE),
            (jnp.any(self.columns[:, 0] == 0), Status.SINGULAR),
        )

    def method(self) -> Method:
        width = self.columns.shape[-1] - 1
        return Method(f"substitution in a band of width {width:,}", 2 * self.size * (width + 1))

    def _raw(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        substitute = band.forward if transposed == (reach(self.op)[1] > 0) else band.backward
        return substitute(self.columns, b)

    def _rounding(self) -> Rounding:
        return Rounding(self.outcome)

    def _attempt(self, b: Float[Array, "n k"], transposed: bool) -> Found:
        """From three diagonals on, rounding may grow like a power of n, and no residual shows it.

        So the first and the last column are solved again at another scale, which rounds otherwise.
        """
        if max(reach(self.op)) < 2 or b.shape[1] == 0:
            return super()._attempt(b, transposed)
        ends = lambda a: jnp.hstack([a[:, :1], a[:, -1:]])
        x, report = super()._attempt(jnp.hstack([b, 0.75 * ends(b)]), transposed)
        x, again = x[:, :-2], x[:, -2:] / 0.75
        lost = relative_norm(again - ends(x), ends(x)) > Tolerance.of(None, b.dtype).limit
        return x, report.unless(lost.any(), Status.SINGULAR)

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        return triangle_logdet(self.columns[:, 0], self.outcome)


def _is_narrow(op: Operator, plan: Plan) -> bool:
    """Whether the band fits in memory, and leaves out enough to beat a dense method."""
    n, width = len(op), max(reach(op))
    pays = n <= DENSE_ROWS or 8 * width <= n or bool(plan.excess(op))
    return pays and not plan.excess(op, (n, width + 1))


def _factor(view: View, plan: Plan) -> Factor | None:
    op = view.op
    if not _is_narrow(op, plan):
        return None
    if plan.needs_positive(op) or (plan.solver is None and op.is_psd):
        return BandCholeskyFactor(op, plan.dtype)
    return BandTriangleFactor(op, plan.dtype) if 0 in reach(op) else None


def _cholesky(view: View, plan: Plan) -> Made | None:
    if not _is_narrow(view.op, plan):
        return None
    factor = BandCholeskyFactor(view.op, plan.dtype)
    steps = np.arange(factor.columns.shape[1])
    lower = from_bands(jax.vmap(jnp.roll)(factor.columns.T, steps), (-steps).tolist())
    return lower, factor.preparation(plan.dtype)


RULE = Rule(
    lambda view: view.is_a(Operator) and all(map(is_band, view.terms)), _factor, cholesky=_cholesky
)

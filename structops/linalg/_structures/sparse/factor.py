"""The factor of a sparse matrix, and the pattern that it is made from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from structops._core.derivatives import constant
from structops._core.indices import picked
from structops.linalg._numerics.norms import non_finite, probe, rounding_level
from structops.linalg._numerics.sparse import graph as on_graph
from structops.linalg._numerics.sparse.graph import Graph, shared
from structops.linalg._protocol.factor import Factor, Found, Method, Quadratic
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._safeguards.check import Rounding
from structops.linalg._safeguards.guarded import Guarded, backed
from structops.linalg._safeguards.verdicts import definiteness, error_bar, logdet_rounding
from structops.linalg._structures.diagonal import DiagonalFactor
from structops.operators._base import Operator
from structops.operators._indexing.known import as_read, is_worth_knowing, with_hints
from structops.operators._recognition.entries import (
    by_form,
    distinct,
    entries_of,
    has_moved,
    matches,
    summing,
)
from structops.operators._recognition.sparse import has_sparse_part


class Pattern(NamedTuple):
    """`values(op, dtype)` gives the diagonal, then the edges below it, and then those above."""

    graph: Graph
    values: Callable[[Any, np.dtype], Array]


@by_form
def pattern_of(op: Operator) -> Pattern | None:
    if (found := entries_of(op)) is None:
        return None
    (rows, columns, values), n = found, len(op)
    off = np.flatnonzero(rows != columns)
    i, j, places = rows[off], columns[off], rows.copy()
    edges, own = distinct(np.maximum(i, j) * n + np.minimum(i, j))
    places[off] = n + own + len(edges) * (i < j)
    add = summing(places, n + 2 * len(edges))
    return Pattern(shared(Graph(n, edges)), lambda op, dtype: add(values(op, dtype)))


class SparseFactor(Guarded):
    """`values` are those of the symmetric part of `op`, and `panels` their constant factor."""

    graph: Graph = eqx.field(static=True, repr=False)
    values: Float[Array, " n+edges"]
    panels: Float[Array, " stored"]
    verdict: Int[Array, ""]
    value: Float[Array, ""]
    rounding: Float[Array, ""]  # The error that the log-determinant is likely to have.

    def __init__(self, op: Operator, pattern: Pattern, dtype: np.dtype) -> None:
        self.size, self.op, self.graph = n, _, graph = len(op), op, pattern.graph
        d, lower, upper = jnp.split(pattern.values(op, dtype), [n, n + len(graph.edges)])
        self.values = jnp.concatenate([d, lower / 2 + upper / 2])
        self.panels = on_graph.factorise(graph, self.values)
        self.value = on_graph.pivot_logs(graph, self.panels)

        scale, z = self._units(False), probe(n, dtype)[:, None]
        x = on_graph.solve(graph, self.panels, z * scale) * scale
        level = rounding_level(int(graph.tree.below.max()) + 1, dtype)
        rows, columns = (picked(scale[:, 0], ends) for ends in graph.ends)
        slack = (1e-2 if op.is_symmetric else 100 * level) * rows * columns
        self.verdict = first_failure(
            (has_moved(op), Status.WRONG_PATTERN),
            (non_finite(constant(self.values)), Status.NON_FINITE),
            (jnp.any(jnp.abs(constant(lower - upper)) > slack), Status.NOT_SYMMETRIC),
            (~jnp.isfinite(self.value), Status.NOT_POSITIVE),
            *definiteness(jnp.sum(z * x) / jnp.sum(x * x), level),
        )
        self.rounding = logdet_rounding(self.verdict, jnp.zeros((), dtype), jnp.sum(z * x))

    @property
    def serves_singular(self) -> bool:  # type: ignore[override]
        return self.fallback is None or not self.fallback.whole

    def run(self, b: Float[Array, "n k"], transposed: bool) -> Found:
        """If CG fails too, the cause is what the factorisation found."""
        x, report = super().run(b, transposed)
        if self.fallback is None or self.fallback.whole:
            return x, report
        return x, report.after(jnp.where(report.status != 0, self._own_status(), 0))

    def method(self) -> Method:
        graph, size = self.graph, self.values.dtype.itemsize
        name = f"sparse Cholesky, with {graph.fill:,} entries"
        return Method(name, graph.flops + 4 * graph.fill, 4 * graph.layout.largest * size)

    def _raw(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        return on_graph.solve(self.graph, self.panels, b)

    def _rounding(self) -> Rounding:
        return Rounding(self.verdict, int(Status.NOT_POSITIVE))

    def _units(self, transposed: bool) -> Float[Array, "n 1"]:
        d = constant(self.values[: self.size, None])
        return jnp.sqrt(jnp.where(d > 0, d, 1))

    def edits(self) -> list[Array]:
        change = jnp.abs(on_graph.pivot_logs(self.graph, self.panels) - self.value)
        return [change > 1e-4 * (self.size + jnp.abs(self.value))]

    def _of_values(self, fn: Callable[..., Array], *args: Array) -> Found:
        status = self._own_status()
        found = fn(self.graph, self.values, constant(self.panels), status == 0, *args)
        return found, Report.exact(status, found.dtype)

    @backed
    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        return self._symmetric_quadratic(y, logdet)

    @backed
    def logdet(self) -> tuple[Float[Array, ""], Report]:
        value, report = self._of_values(on_graph.logdet)
        return value, report._replace(stderr=error_bar(self.verdict, self.rounding, self.size))

    def inverse_root(self, z: Float[Array, "n k"]) -> Found:
        return self._of_values(on_graph.draws, z)

    @property
    def has_diagonal(self) -> bool:
        return True

    @backed
    def inverse_diagonal(self) -> Found:
        found, report = self._of_values(on_graph.inverse)
        return found[: self.size], report

    def _pairs(self, cross: Operator) -> Any:
        """The entries of `cross`, those that share a column, and each pair's place in `values`."""
        found = entries_of(cross) if has_sparse_part(cross) and not cross.batch_shape else None
        if found is None or (pairs := matches(found.columns, found.columns)) is None:
            return None
        places = self.graph.find(found.rows[pairs[0]], found.rows[pairs[1]])
        return None if places is None else (found, *pairs, places)

    def has_forms(self, cross: Operator) -> bool:
        """So it is for `A.T`, if the matrix has a term `A.T @ W @ A`."""
        cross = with_hints(cross, as_read) if is_worth_knowing(cross) else cross
        return self._pairs(cross) is not None

    @backed
    def column_forms(self, cross: Operator) -> Found:
        if (pairs := self._pairs(cross)) is None:
            return super().column_forms(cross)
        (found, i, j, places), (inverse, report) = pairs, self._of_values(on_graph.inverse)
        values = found.values(cross, inverse.dtype)
        terms = picked(values, i) * picked(values, j) * picked(inverse, places)
        moved = first_failure((has_moved(cross), Status.WRONG_PATTERN))
        return summing(found.columns[i], cross.shape[1])(terms), report.after(moved)


class OnlyDiagonalFactor(Factor):
    """For a matrix whose entries all lie on the diagonal, as `Z.T @ W @ Z` has for one grouping."""

    inner: DiagonalFactor
    outcome: Int[Array, ""]

    def __init__(self, op: Operator, pattern: Pattern, dtype: np.dtype, positive: bool) -> None:
        self.size = len(op)
        self.inner = DiagonalFactor(len(op), pattern.values(op, dtype), positive)
        self.outcome = first_failure((has_moved(op), Status.WRONG_PATTERN))

    def method(self) -> Method:
        return Method("the sums of sparse entries, which all lie on the diagonal", 0)

    def status(self) -> Int[Array, ""]:
        return jnp.maximum(self.outcome, self.inner.status())

    def _checked(self, value: Array) -> Found:
        return value, Report.exact(self.status(), value.dtype)

    def solve(self, b: Float[Array, "n k"]) -> Found:
        return self._checked(self.inner.solve(b)[0])

    def logdet(self) -> Found:
        return self._checked(self.inner.logdet()[0])

    def inverse_root(self, z: Float[Array, "n k"]) -> Found:
        return self._checked(z / jnp.sqrt(self.inner.divisor)[:, None])

    @property
    def has_diagonal(self) -> bool:
        return True

    def inverse_diagonal(self) -> Found:
        return self._checked(1 / self.inner.divisor)

    def has_forms(self, cross: Operator) -> bool:
        cross = with_hints(cross, as_read) if is_worth_knowing(cross) else cross
        return has_sparse_part(cross) and not cross.batch_shape and entries_of(cross) is not None

    def column_forms(self, cross: Operator) -> Found:
        if (found := entries_of(cross)) is None:
            return super().column_forms(cross)
        (rows, columns, values), d = found.merged(), self.inner.divisor
        terms = values(cross, d.dtype) ** 2 / picked(d, rows)
        forms, report = self._checked(summing(columns, cross.shape[1])(terms))
        return forms, report.after(first_failure((has_moved(cross), Status.WRONG_PATTERN)))

"""The posterior covariance as an operator, with its variances and its square root."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from structops._core.arrays import own_settings
from structops._core.derivatives import positive_part
from structops.gp._model import Model, Points
from structops.gp._weights import posterior_root
from structops.linalg import Factorization
from structops.linalg._protocol import Difference, Factor, checked
from structops.operators._base import Operator, Symmetry
from structops.operators._exact import exact, exact_product
from structops.operators._indexing.selection import Selection, are_equal, map_chunks, select
from structops.operators._matrices.kernel import Kernel
from structops.operators._matrices.low_rank import LowRank
from structops.operators._ragged.blocks import RaggedBlocks
from structops.operators._ragged.kernel import RaggedKernel, ragged_kernel
from structops.operators._structure import take
from structops.ragged._segments import longest

# A solve is quick only on many columns at once, so its chunks are this much wider than usual.
_WIDER = 32
_FORMED_ROWS = 4096  # Up to this many new points, a root is found from the dense matrix.
_WHOLE_ENTRIES = 2**27  # A cross-covariance up to this size may be formed whole.


class Conditional(Difference):
    """`prior - crossᵀ A⁻¹ cross`, where `A` is the covariance of the observed targets."""

    model: Model
    factorization: Factorization
    prior: Operator
    cross: Operator

    @staticmethod
    def of(model: Model, f: Factorization, new: Points) -> "Conditional":
        prior, cross = model.matrix(new), model.matrix(model.points, new)
        return Conditional(model, f, prior, cross, _symmetry=Symmetry.PSD)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.prior.matrix_shape

    @property
    def _strong_dtype(self) -> np.dtype:
        return self.model.dtype

    @property
    def is_formed(self) -> bool:
        m, n = self.cross.matrix_shape
        return n <= _FORMED_ROWS and (not self._factor.is_iterative or m * n <= _WHOLE_ENTRIES)

    @property
    def cancelled(self) -> Float[Array, ""]:
        return self.prior._diagonal().sum()

    @property
    def _factor(self) -> Factor:
        return self.factorization._factor

    def _checked(self, found: tuple[Array, Any]) -> Array:
        """A result of the factor's, with a row for each new point."""
        slots = self.cross.layouts[1] if isinstance(self.cross, RaggedBlocks) else None
        return checked(*found, rows=slots)

    def explained(self, b: Float[Array, "n k"], x: Array | None = None) -> Float[Array, "m k"]:
        """`crossᵀ A⁻¹ b`, where `A⁻¹ b` may be known as `x`."""
        solved = lambda: self.model.solve(self.factorization, b) if x is None else x
        mean, report = self._factor.conditional_mean(self.cross, self.model.observed(b), solved)
        return mean if report is None else self._checked((mean, report))

    def _cross(self, index: Selection) -> Float[Array, "n k"]:
        columns = take(self.cross, range(len(self.cross)), index)._dense()
        return self.model.observed(columns.astype(self.dtype))

    def _matmul(self, x: Float[Array, "m k"]) -> Float[Array, "m k"]:
        with own_settings():
            return self._applied(lambda op: exact_product(op, x.astype(self.dtype))).astype(x.dtype)

    def _applied(self, apply: Callable[[Operator], Array]) -> Float[Array, "m k"]:
        """This matrix times some `x`, where `apply` multiplies any operator by that `x`."""
        if (found := self._factor.conditional_product(self.cross, self.prior, apply)) is not None:
            return self._checked(found)
        return apply(self.prior) - self.explained(apply(self.cross))

    def _dense(self) -> Float[Array, "m m"]:
        (n, m), f = self.cross.matrix_shape, self.factorization

        def some(index: Selection) -> Float[Array, "k m"]:
            columns = lambda op: take(op, range(len(op)), index)._dense().astype(self.dtype)
            return self._applied(columns).T

        with own_settings():
            if m * n > _WHOLE_ENTRIES or self._factor.has_forms(self.cross):
                matrix = map_chunks(some, np.arange(m), width=n // _WIDER)
            else:
                cross = self._cross(range(m))
                weights = self.model.solve(f, cross)
                if self._factor.is_iterative:  # This leaves an error of second order, and no less.
                    cross = 2 * cross - exact(f._op)._matmul(weights)
                matrix = self.prior._dense().astype(self.dtype) - cross.T @ weights
        own = jnp.diagonal(matrix)
        return (matrix + matrix.T) / 2 + jnp.diag(positive_part(own) - own)

    def _diagonal(self) -> Float[Array, " m"]:
        factor, prior = self._factor, self.prior._diagonal().astype(self.dtype)
        with own_settings():
            if factor.has_forms(self.cross):
                found = factor.conditional_variance(self.cross, prior)
            else:
                explained, report = factor.forms_by_chunks(self._cross, len(self))
                found = prior - explained, report
        return positive_part(self._checked(found))

    def _transpose(self) -> Operator:
        return self

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        if not are_equal(rows, columns):
            return super()._take(rows, columns)
        cross = take(self.cross, range(len(self.cross)), rows)
        return Conditional(self.model, self.factorization, take(self.prior, rows, rows), cross)


def _root_of_variance(v: Array) -> Array:
    """The root of a trace more than 0, so that its square has the right slope there."""
    return jnp.sqrt(v + jnp.where(v == 0, jnp.finfo(v.dtype).tiny ** 0.5, 0).astype(v.dtype))


def covariance(model: Model, f: Factorization, new: Points) -> Operator:
    """The posterior covariance over the flat rows of `new`."""
    root = posterior_root(model, new, _root_of_variance)
    return Conditional.of(model, f, new) if root is None else LowRank(root)


class Widened(Difference):
    """`op + root rootᵀ`: a posterior covariance, and what the coefficients of a trend add."""

    op: Conditional
    root: Float[Array, "m p"]

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.op.matrix_shape

    @property
    def is_formed(self) -> bool:
        return self.op.is_formed

    @property
    def cancelled(self) -> Float[Array, ""]:
        return self.op.cancelled + jnp.sum(self.root**2)

    def _matmul(self, x: Float[Array, "m k"]) -> Float[Array, "m k"]:
        return self.op._matmul(x) + LowRank(self.root)._matmul(x)

    def _dense(self) -> Float[Array, "m m"]:
        return self.op._dense() + LowRank(self.root)._dense()

    def _diagonal(self) -> Float[Array, " m"]:
        return self.op._diagonal() + jnp.sum(self.root**2, axis=1)

    def _transpose(self) -> Operator:
        return self

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        if not are_equal(rows, columns):
            return super()._take(rows, columns)
        return widened(take(self.op, rows, rows), select(self.root, rows))


def widened(op: Any, root: Float[Array, "m p"]) -> Operator:
    if isinstance(op, LowRank):
        return LowRank(jnp.hstack([op.u, root]))
    return Widened(op, root, _symmetry=Symmetry.PSD)


def by_segment(op: Conditional, new: Points, root: Array | None = None) -> RaggedKernel:
    """The blocks of a ragged posterior covariance, plus `root rootᵀ`, computed once, as a batch."""
    rows: Any = new.rows
    positions = rows._positions
    table = op._matmul(jax.nn.one_hot(positions, max(longest(rows), 1), dtype=op.dtype))

    def entry(i: Int[Array, ""], j: Int[Array, ""]) -> Float[Array, ""]:
        value = (table[i, positions[j]] + table[j, positions[i]]) / 2
        value = jnp.where(i == j, positive_part(value), value)
        return value if root is None else value + jnp.sum(root[i] * root[j])

    slots = rows._replace(values=jnp.arange(rows.capacity))
    return ragged_kernel(lambda x: Kernel._of(entry, x), slots, None)


class Block(Difference):
    """One segment's posterior covariance, and the trace of its prior."""

    a: Float[Array, "m m"]
    prior: Float[Array, ""]

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return len(self.a), len(self.a)

    @property
    def cancelled(self) -> Float[Array, ""]:
        return self.prior

    def _matmul(self, x: Float[Array, "m k"]) -> Float[Array, "m k"]:
        return self.a @ x

    def _dense(self) -> Float[Array, "m m"]:
        return self.a

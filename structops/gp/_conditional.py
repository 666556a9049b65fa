"""The posterior covariance as an operator, with its variances and its square root."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from structops._core.arrays import own_settings
from structops.gp._model import Model, Points, split_linear
from structops.gp._series import filter_of, moments, smooths_means
from structops.gp._trend import Apply, Trend
from structops.gp._weights import posterior_root
from structops.linalg._factorization import Factorization
from structops.linalg._factors.base import is_iterative
from structops.linalg._krylov.exact import exact
from structops.linalg._markov.forms import has_forms
from structops.linalg._plan import Plan
from structops.linalg._report import Report
from structops.linalg._routing.dispatch import TABLE, Made, Rule
from structops.linalg._routing.general import LARGEST_PART
from structops.linalg._routing.view import View
from structops.linalg._spectral.symmetric import Eigen, known_root, root_status
from structops.operators._base import Operator, Symmetry, transpose
from structops.operators._indexing.selection import Selection, are_equal, map_chunks
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.kernel import Kernel
from structops.operators._matrices.low_rank import LowRank
from structops.operators._ragged.blocks import RaggedBlocks
from structops.operators._ragged.kernel import RaggedKernel, ragged_kernel
from structops.operators._structure import Structure, take
from structops.ragged._segments import longest

# A solve is quick only on many columns at once, so its chunks are this much wider than usual.
_WIDER = 32
_WHOLE_ENTRIES = 2**27  # A cross-covariance up to this size may be formed whole.


def times(op: Operator, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
    """A kernel times `x`, in linear time if it can. Large weights cancel, so entries are exact."""
    rest, thin = split_linear(op) or (op, None)
    product = 0 if rest is None else exact(rest)._matmul(x)
    if thin is None:
        return product  # type: ignore[return-value]
    outer = thin.outer(x.dtype)
    return product + outer.u @ (outer.each_scale[:, None] * (outer.right.T @ x))


class Conditional(Structure):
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
        """Whether its root is found from the dense matrix."""
        m, n = self.cross.matrix_shape
        return n <= LARGEST_PART and (not self._iterates or m * n <= _WHOLE_ENTRIES)

    @property
    def _iterates(self) -> bool:
        return is_iterative(self.factorization._factor)  # type: ignore[arg-type]

    @property
    def _series_trend(self) -> Trend | None:
        f = self.factorization
        return Trend.of(f, self.cross) if has_forms(f._factor, self.cross) else None

    def explained(self, b: Float[Array, "n k"], x: Array | None = None) -> Float[Array, "m k"]:
        """`crossᵀ A⁻¹ b`, where `A⁻¹ b` may be known as `x`."""
        factor = filter_of(self.factorization._factor, self.cross)
        if factor is not None and smooths_means(factor):
            return moments(factor, self.cross, self.model.observed(b))[0]
        x = self.model.solve(self.factorization, b) if x is None else x
        if (trend := Trend.of(self.factorization, self.cross)) is not None:
            return trend.explained(self.model.observed(b), x)
        return times(transpose(self.cross), x)

    def _cross(self, index: Selection) -> Float[Array, "n k"]:
        columns = take(self.cross, range(len(self.cross)), index)._dense()
        return self.model.observed(columns.astype(self.dtype))

    def _matmul(self, x: Float[Array, "m k"]) -> Float[Array, "m k"]:
        with own_settings():
            return self._applied(lambda op: times(op, x.astype(self.dtype))).astype(x.dtype)

    def _applied(self, apply: Apply) -> Float[Array, "m k"]:
        """This matrix times some `x`, where `apply` multiplies any operator by that `x`."""
        if (trend := self._series_trend) is not None:
            return trend.covariances(self.prior, apply)
        return apply(self.prior) - self.explained(apply(self.cross))

    def _dense(self) -> Float[Array, "m m"]:
        (n, m), f = self.cross.matrix_shape, self.factorization

        def some(index: Selection) -> Float[Array, "k m"]:
            columns = lambda op: take(op, range(len(op)), index)._dense().astype(self.dtype)
            return self._applied(columns).T

        with own_settings():
            if m * n > _WHOLE_ENTRIES or has_forms(f._factor, self.cross):
                matrix = map_chunks(some, np.arange(m), width=n // _WIDER)
            else:
                cross = self._cross(range(m))
                weights = self.model.solve(f, cross)
                if self._iterates:  # This leaves an error of second order, and no less.
                    cross = 2 * cross - exact(f._op)._matmul(weights)
                matrix = self.prior._dense().astype(self.dtype) - cross.T @ weights
        return (matrix + matrix.T) / 2 - jnp.diag(jnp.minimum(jnp.diagonal(matrix), 0))

    def _diagonal(self) -> Float[Array, " m"]:
        f: Any = self.factorization
        if (factor := filter_of(f._factor, self.cross)) is not None:
            return moments(factor, self.cross)[1]
        cross, prior = self.cross, self.prior._diagonal().astype(self.dtype)
        if isinstance(cross, RaggedBlocks):
            explained = f.inv_quad(RaggedKernel(cross)).values
        elif (trend := self._series_trend) is not None:
            with own_settings():
                return jnp.maximum(trend.variances(prior), 0)
        elif has_forms(f._factor, cross):
            explained = f.inv_quad(cross)
        else:
            some, (n, m) = lambda index: f.inv_quad(self._cross(index)), cross.matrix_shape
            # A direct method factorises for each chunk, which may then be as large as the matrix.
            least = n if f._factor.is_direct_for(m) else 16
            explained = map_chunks(some, np.arange(m), width=n // _WIDER, least=least)
        return jnp.maximum(prior - explained, 0)

    def _transpose(self) -> Operator:
        return self

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        if not are_equal(rows, columns):
            return super()._take(rows, columns)
        cross = take(self.cross, range(len(self.cross)), rows)
        return Conditional(self.model, self.factorization, take(self.prior, rows, rows), cross)


def covariance(model: Model, f: Factorization, new: Points) -> Operator:
    """The posterior covariance over the flat rows of `new`."""
    root = posterior_root(model, new)
    return Conditional.of(model, f, new) if root is None else LowRank(root)


def by_segment(op: Conditional, new: Points) -> RaggedKernel:
    """The blocks of a ragged posterior covariance, computed once, as a batch."""
    rows: Any = new.rows
    positions = rows._positions
    table = op._matmul(jax.nn.one_hot(positions, max(longest(rows), 1), dtype=op.dtype))

    def entry(i: Int[Array, ""], j: Int[Array, ""]) -> Float[Array, ""]:
        value = (table[i, positions[j]] + table[j, positions[i]]) / 2
        return jnp.where(i == j, jnp.maximum(value, 0), value)

    slots = rows._replace(values=jnp.arange(rows.capacity))
    return ragged_kernel(lambda x: Kernel._of(entry, x), slots, None)


def floored_root(a: Float[Array, "m m"], scale: Float[Array, ""]) -> tuple[Array, Int[Array, ""]]:
    """The root of a matrix that has the rounding errors of one of norm `scale`, and its status.

    The errors move eigenvalues both ways. The most negative one shows how far, and positive ones
    as small are left out too, since they would add to every variance.
    """
    values, vectors, status = Eigen.of(a, True)
    floor = jnp.maximum(-values[0], jnp.finfo(a.dtype).eps * jnp.abs(values[-1]) / len(a))
    root = (vectors * jnp.sqrt(jnp.where(values > floor, values, 0))[None]) @ vectors.T
    root = known_root(a, (root + root.T) / 2, vectors, jnp.sqrt(jnp.maximum(values, floor)))
    indefinite = root_status(jnp.append(values, jax.lax.stop_gradient(scale)), len(a))
    return root, jnp.where(status == 0, indefinite, status)


def _root(view: View, plan: Plan) -> Made | None:
    if plan.solver is not None or not view.core.is_formed:
        return None
    scale = jnp.abs(view.scale * view.core.prior._diagonal().sum()).astype(plan.dtype)
    root, status = floored_root(view.op._dense().astype(plan.dtype), scale)
    return Dense(root), Report.exact(status, plan.dtype)


TABLE[Conditional] = Rule(root=_root)

"""Square roots that are applied and never formed.

They rest on the rule `A^-½ ≈ Σ wⱼ (A + tⱼ)⁻¹`. The iterative root computes its products by it. One
that knows its eigenvectors needs the rule only for derivatives, which so never divide by a
difference of eigenvalues.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from structops._core.arrays import full_precision, own_settings
from structops._core.derivatives import clipped_sqrt, constant
from structops.linalg._numerics.dense import rank_change
from structops.linalg._numerics.rational import inverse_root_rule
from structops.linalg._protocol.factor import Factor, Method
from structops.linalg._protocol.plan import Plan, Rule, of_type
from structops.linalg._protocol.report import Report
from structops.linalg._protocol.view import View
from structops.linalg._structures.dense.spectrum import unless_shift_varies
from structops.linalg._structures.inverse import spectrum_through
from structops.operators._base import Operator, Symmetry, at_least, transpose
from structops.operators._indexing.selection import Positions
from structops.operators._structure import Structure


class Applied(Structure):
    """A function of `op` that is known by its products. Unless it says so, it is symmetric."""

    op: Operator

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.op.matrix_shape

    @property
    def _strong_dtype(self) -> np.dtype:
        return self.op.dtype

    def _transpose(self) -> Operator:
        return self


class Formable(Applied):
    """One that iterates, but forms the matrix for many columns, and so must take them at once."""

    falls_back: eqx.AbstractVar[bool]

    def _is_direct_for(self, columns: int) -> bool:
        return self.falls_back and 16 * columns >= len(self)

    def _columns(self, index: Positions) -> Float[Array, "n k"]:
        if not self._is_direct_for(len(index)):
            return super()._columns(index)
        return self._matmul(jax.nn.one_hot(index, len(self), dtype=self.dtype, axis=0))

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        if not self._is_direct_for(len(columns)):
            return super()._entries(rows, columns)
        return self._dense()[rows, columns]

    @property
    def _has_cheap_entries(self) -> bool:
        return False


class Root(Applied):
    """The PSD root of `op`. Any other leaves are derived from `op`."""


class StructuredRoot(Root):
    """The root of `op`, as an operator of its own structure. Derivatives pass through `root`.

    `op` is kept for solves, and so that `so.load` can make the root again.
    """

    root: Operator

    def __init__(self, op: Operator, root: Operator) -> None:
        self.op, self.root, self._symmetry = op, root, Symmetry.PSD

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self.root._matmul(x)

    def _dense(self) -> Float[Array, "n n"]:
        return self.root._dense()

    def _diagonal(self) -> Float[Array, " n"]:
        return self.root._diagonal()


class SpectralRoot(Root):
    """`op` is `vectors @ diag(values) @ vectors.T`."""

    values: Float[Array, " n"]
    vectors: Operator

    def __init__(self, op: Operator, values: Float[Array, " n"], vectors: Operator) -> None:
        self.op, self._symmetry = op, Symmetry.PSD
        self.values, self.vectors = constant((jnp.maximum(values, 0), vectors))

    def _scale_by(self, gains: Float[Array, " n"], x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        vectors = constant(self.vectors)
        with own_settings():
            return vectors._matmul(gains[:, None] * transpose(vectors)._matmul(x))

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        singular = _is_null(constant(self.values)).any()
        return _spectral_product(self, x) * (1 + unless_shift_varies(self.op, singular, x.dtype))


def _is_null(values: Float[Array, " n"]) -> Bool[Array, " n"]:
    return values <= jnp.finfo(values.dtype).eps * values.max()


@eqx.filter_custom_jvp
def _spectral_product(root: SpectralRoot, x: Array) -> Array:
    return root._scale_by(clipped_sqrt(root.values), x)


@_spectral_product.def_jvp
@full_precision
def _spectral_product_jvp(primals: Any, tangents: Any) -> tuple[Array, Array | None]:
    """The derivative of `Σ wⱼ (x - tⱼ (A + tⱼ)⁻¹ x)`, a term at a time.

    The exact product would serve for `x`'s change, but reverse mode drops a custom rule from what
    it transposes, and with it that term's own derivative.
    """
    (root, x), (d_root, d_x) = primals, tangents
    varies = bool(jax.tree.leaves(d_root.op))
    values, eps = constant(root.values), float(jnp.finfo(root.dtype).eps)
    top = jnp.where(values.max() > 0, values.max(), 1)

    @jax.checkpoint
    def add_term(total: Array, node: tuple[Array, Array]) -> tuple[Array, None]:
        shift, weight = top * node[0], jnp.sqrt(values.max()) * node[1]
        resolve = shifted_solver(
            root.op, shift, functools.partial(root._scale_by, 1 / (values + shift))
        )
        own = jnp.zeros_like(x) if d_x is None else d_x
        moved = None
        if varies:
            solved = resolve(x)
            moved = eqx.filter_jvp(lambda op: op._matmul(solved), (root.op,), (d_root.op,))[1]
        change = -own if moved is None else moved - own
        return total + weight * (own + resolve(shift * change)), None

    nodes = tuple(part.astype(x.dtype) for part in inverse_root_rule(eps, eps))
    change = jax.lax.scan(add_term, jnp.zeros_like(x), nodes)[0]
    if varies:
        null = functools.partial(root._scale_by, _is_null(values).astype(x.dtype))
        both = jnp.hstack([null(x), x])
        moved = eqx.filter_jvp(lambda op: op._matmul(both), (root.op,), (d_root.op,))[1]
        if moved is not None:
            inner, whole = jnp.split(moved, 2, axis=1)
            change += rank_change(jnp.stack([null(inner), whole]))
    return _spectral_product(root, x), change


def shifted_solver(op: Operator, shifts: Array, solve: Callable[[Array], Array]) -> Any:
    """`solve`, for `op` plus a shift for each column, with implicit derivatives."""
    product = lambda v: op._matmul(v) + shifts * v
    return lambda b: jax.lax.custom_linear_solve(product, b, lambda _, v: solve(v), symmetric=True)


class RootFactor(Factor):
    """`sqrt(A)⁻¹ = sqrt(A) A⁻¹`."""

    root: Root
    square: Factor

    def method(self) -> Method:
        return Method("a product with the root, after a solve with its square", 0)

    def solve(self, b: Float[Array, "n k"]) -> tuple[Float[Array, "n k"], Report]:
        x, report = self.square.solve(b)
        return self.root._matmul(jnp.where(report.status == 0, x, 0)), report

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        value, report = self.square.logdet()
        return value / 2, report._replace(stderr=report.stderr / 2)


def _root_factor(view: View, plan: Plan) -> Factor | None:
    op = view.core
    if not view.is_bare or plan.solver is not None:
        return None
    return RootFactor(len(op), op, plan.factor(at_least(op.op, Symmetry.PSD)))


RULE = Rule(of_type(Root), _root_factor, spectrum=functools.partial(spectrum_through, clipped_sqrt))

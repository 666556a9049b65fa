"""The inverse as an operator: its products are solves, and its solves are products."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from structops._core.arrays import own_settings
from structops._core.derivatives import constant
from structops.linalg._numerics.dense import whitening_pair
from structops.linalg._numerics.norms import column_scale, non_finite
from structops.linalg._protocol.factor import Factor, Method, product_flops
from structops.linalg._protocol.plan import LARGEST_PART, Made, Plan, Rule, Spectrum, of_type
from structops.linalg._protocol.report import (
    Report,
    Status,
    checked,
    first_failure,
    nan_if_failed,
    raising,
)
from structops.linalg._protocol.solvers import Solver
from structops.linalg._protocol.view import View
from structops.linalg._safeguards.derivatives import linear_product
from structops.linalg._structures.dense.factor import CholeskyFactor, LUFactor, dense_cholesky
from structops.linalg._structures.products import TransposedFactor
from structops.linalg._structures.triangular import TriangularFactor
from structops.operators._base import Operator, symmetry, transpose
from structops.operators._indexing.selection import Positions
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.triangular import Triangular
from structops.operators._recognition.low_rank import Divisible


class Inverse(Divisible):
    """The inverse of `op`. Derivatives reach `op`; its `factor` is a constant."""

    op: Operator
    factor: Factor
    solver: Solver | None
    throw: bool = eqx.field(static=True)
    planner: type[Plan] = eqx.field(static=True, repr=False)

    def __init__(self, op: Operator, factor: Factor, plan: Plan) -> None:
        self.op, self.factor, self._symmetry = op, factor, symmetry(op)
        self.solver, self.throw, self.planner = plan.sparse or plan.solver, plan.throw, type(plan)

    @property
    def plan(self) -> Plan:
        return self.planner.of(self.dtype, self.throw, self.solver)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.op.matrix_shape

    @property
    def _strong_dtype(self) -> Any:
        return self.op.dtype

    def _diagonal(self) -> Float[Array, " n"]:
        if not self.factor.has_diagonal:
            return super()._diagonal()
        with own_settings():  # It is factorised anew, for its derivatives.
            anew = lambda: checked(*self.plan.replace(kept=True).factor(self.op).inverse_diagonal())
            return raising(self.throw, anew)()

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        if not self.factor.is_direct_for(len(columns)):
            return super()._entries(rows, columns)
        if len(columns) > len(self):
            return self._dense()[rows, columns]
        return self._columns(columns)[rows, jnp.arange(len(columns))]

    def _columns(self, index: Positions) -> Float[Array, "n k"]:
        if not self.factor.is_direct_for(len(index)):
            return super()._columns(index)
        # In chunks, each would pay for a factorisation of its own.
        return self._matmul(jax.nn.one_hot(index, len(self), dtype=self.dtype, axis=0))

    def _rows(self, index: Positions) -> Float[Array, "k n"]:
        return self._transpose()._columns(index).T

    @eqx.filter_jit
    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        def solve(prepared: Factor) -> Any:
            def run(_: Any, b: Array) -> Array:
                x, report = prepared.solve(b)
                return checked(x, prepared.unless_edited(report))

            return raising(self.throw, run)

        forward, backward = constant((self.factor, self._transposed_factor))
        with own_settings():
            return jax.lax.custom_linear_solve(
                linear_product(self.op), x.astype(self.dtype), solve(forward), solve(backward)
            ).astype(x.dtype)

    @property
    def _transposed_factor(self) -> Factor:
        if isinstance(self.factor, TransposedFactor):
            return self.factor.factor
        return self.factor if self.op.is_symmetric else TransposedFactor(len(self), self.factor)

    def _transpose(self) -> Operator:
        return Inverse(transpose(self.op), self._transposed_factor, self.plan)

    @property
    def _has_mirrored_halves(self) -> bool:
        return isinstance(self.factor, CholeskyFactor)

    def _halves(self, dtype: np.dtype) -> list[Operator]:
        """Giving each side half of an inverse keeps its condition number out of both."""
        if self.factor.is_iterative:
            return [self]
        a = self.op._dense().astype(dtype)
        if not self._has_mirrored_halves:
            return list(map(Dense, _halved_inverse(a)))
        (lower, status), eye = dense_cholesky(a, True), jnp.eye(len(a), dtype=dtype)
        whitening = TriangularFactor(len(a), Triangular(lower)).solve_unjudged(eye)
        whitening = nan_if_failed(whitening, status)
        return [Dense(whitening.T), Dense(whitening)]


class InverseFactor(Factor):
    """`original` is the factor of `inverse.op` that gives the log-determinant."""

    inverse: Inverse
    original: Factor

    def method(self) -> Method:
        return Method("a product, since this is an inverse", product_flops(self.inverse.op))

    def status(self) -> Int[Array, ""]:
        return self.inverse.factor.status()

    def solve(self, b: Float[Array, "n k"]) -> tuple[Float[Array, "n k"], Report]:
        x = self.inverse.op._matmul(b)
        overflow = first_failure((non_finite(x), Status.OVERFLOW))
        return x, Report.exact(overflow, b.dtype).after(self.status())

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        value, report = self.original.logdet()
        return -value, report


def _halved_inverse(a: Float[Array, "r r"]) -> tuple[Array, Array]:
    """`a⁻¹ = after @ inv(before @ a @ after) @ before`, where the inner matrix is near `I`."""
    fixed = constant(a)
    rows = jnp.sqrt(column_scale(fixed.T))
    before, after, _ = whitening_pair(fixed, rows, jnp.sqrt(column_scale(fixed)))
    inner = LUFactor(before @ a @ after)
    return after, nan_if_failed(inner.solve_unjudged(before), inner.outcome)


def _inverse_factor(view: View, plan: Plan) -> Factor | None:
    op = view.core
    if not view.is_bare or plan.solver is not None:
        return None
    # The kept factor has neither derivatives nor the caller's key.
    again = op.plan
    plan = plan.replace(solver=again.solver, sparse=again.sparse, max_bytes=again.max_bytes)
    return InverseFactor(len(op), op, plan.factor(op.op) if plan.logdet else op.factor)


def _inverse_of_inverse(view: View, plan: Plan) -> Made | None:
    op = view.core
    return (op.op, op.factor.preparation(plan.dtype)) if view.is_bare else None


def _root_of_inverse(view: View, plan: Plan) -> Made | None:
    if not view.is_bare or plan.forms_root(view.op):
        return None
    root, report = plan.root(view.core.op)
    inverse, second = plan.inverse(root)
    return inverse, report.then(second)


def spectrum_through(fn: Callable[[Array], Array], view: View, plan: Plan) -> Spectrum | None:
    """That of a large inverse or root, whose eigenvalues are `fn` of those of its `op`."""
    if not view.is_bare or len(view.op) <= LARGEST_PART:
        return None
    return plan.mapped_spectrum(view.op, view.core.op, fn)


RULE = Rule(
    of_type(Inverse),
    _inverse_factor,
    _inverse_of_inverse,
    _root_of_inverse,
    spectrum=functools.partial(spectrum_through, jnp.reciprocal),
)

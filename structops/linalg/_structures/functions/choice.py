"""How a function of one matrix is found: by its structure, or densely, or by products."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from structops._core.arrays import TooLargeError
from structops._core.derivatives import constant
from structops.linalg._numerics.functions import (
    dense_exponential,
    divided_differences,
    known_function,
)
from structops.linalg._numerics.norms import non_finite
from structops.linalg._protocol.plan import CROSSOVER, DENSE_ROWS, Made, Plan
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._protocol.view import View, read
from structops.linalg._structures.dense.spectrum import Eigen
from structops.linalg._structures.functions.lazy import (
    Elementwise,
    Exponential,
    MatrixFunction,
    SeriesFunction,
    SpectralFunction,
    formed_function,
)
from structops.linalg._structures.iterative.products import has_full_products
from structops.linalg._structures.kronecker.axes import along_each_axis
from structops.operators import _simplify
from structops.operators._base import Operator, Symmetry, at_least, symmetry, with_symmetry
from structops.operators._composites.block_diagonal import BlockDiagonal
from structops.operators._composites.kronecker import Kronecker
from structops.operators._composites.scaled import diagonal_operator, diagonal_values, is_diagonal
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.diagonal import Identity
from structops.operators._matrices.low_rank import LowRank
from structops.operators._matrices.zero import Zero
from structops.operators._ragged.function import Blocks, SegmentFunction
from structops.operators._recognition.low_rank import side_by_side
from structops.ragged._tile_loop import By


class Task(eqx.Module):
    """The function `f`. If it `is_exponential`, the matrix need not be symmetric."""

    f: Elementwise
    is_exponential: bool = eqx.field(static=True)
    rtol: float | None = eqx.field(static=True)

    def symmetry_for(self, op: Operator) -> Symmetry:
        if not self.is_exponential:
            return Symmetry.SYMMETRIC
        return Symmetry.PSD if op.is_symmetric else Symmetry.NONE


def function_of(task: Task, op: Operator, plan: Plan) -> Made:
    if not len(op):
        return op, Report.exact(0, plan.dtype)
    view = read(op)
    rules = (rule(task, view, plan) for rule in (_diagonal, _blocks, _axes, _low_rank, _general))
    found, report = next(filter(None, rules))
    return with_symmetry(found, task.symmetry_for(op)), report


class SegmentMatrixFunction(SegmentFunction):
    """The task's function of each block of a ragged kernel."""

    task: Task

    def __init__(self, op: Blocks, task: Task) -> None:
        self.op, self.task, self._symmetry = op, task, task.symmetry_for(op)

    @property
    def arguments(self) -> list[tuple[By, Any]]:
        return [(By.NOTHING, self.task)]

    def function(self) -> Callable[..., Any]:
        level = symmetry(self.op)

        def one(a: Array, real: Array, task: Task) -> tuple[Array, Array]:
            f = None if task.is_exponential else task.f
            found, report = formed_function(with_symmetry(Dense(a), level), f, real)
            return found, report.status

        return one


def _finite(given: list[Array], found: list[Array], plan: Plan) -> Report:
    checks = (non_finite(*given), Status.NON_FINITE), (non_finite(*found), Status.OVERFLOW)
    return Report.exact(first_failure(*checks), plan.dtype)


def _diagonal(task: Task, view: View, plan: Plan) -> Made | None:
    op = view.op
    if not (is_diagonal(op) or isinstance(op, Zero)):
        return None
    values = jnp.asarray(0 if isinstance(op, Zero) else diagonal_values(op), plan.dtype)
    found = task.f(values)
    return diagonal_operator(found, len(op)), _finite([values], [found], plan)


def _blocks(task: Task, view: View, plan: Plan) -> Made | None:
    op = view.op
    if not (isinstance(op, BlockDiagonal) and op.has_square_blocks):
        return None
    one = lambda block, plan: function_of(task, at_least(block, symmetry(op)), plan)
    groups, reports = zip(*(plan.each_member(one, g) for g in op.blocks.groups), strict=True)
    return BlockDiagonal(op.blocks.with_groups(groups)), Report.together(reports)


def _axes(task: Task, view: View, plan: Plan) -> Made | None:
    """`exp(A ⊗ I + I ⊗ B) = exp(A) ⊗ exp(B)`, and for any function, `f(A ⊗ I) = f(A) ⊗ I`."""
    axes = along_each_axis(view)
    if axes is None or (view.diagonal is not None and view.shift is None):
        return None
    acting = [i for i, part in enumerate(axes) if not isinstance(part, Zero)]
    if not acting or (len(acting) > 1 and not task.is_exponential):
        return None
    if view.shift is not None:
        axes[acting[0]] = _simplify.shift(axes[acting[0]], view.shift, symmetry(view.op))
    found = {i: function_of(task, axes[i], plan) for i in acting}
    factors = [found[i][0] if i in found else Identity(len(a)) for i, a in enumerate(axes)]
    return Kronecker(factors), Report.together([report for _, report in found.values()])


class _Slope(eqx.Module):
    """`(f(start + z) - f(start)) / z`."""

    f: Elementwise
    start: Float[Array, ""]

    def __call__(self, z: Array) -> Array:
        return divided_differences(self.f, self.start + z, self.start)


def _low_rank(task: Task, view: View, plan: Plan) -> Made | None:
    """`f(s + U Vᵀ) = f(s) + U g(Vᵀ U) Vᵀ`, where `g` is the mean slope of `f` from `s`."""
    n, r, varying = len(view.op), view.rank, view.diagonal is not None and view.shift is None
    if view.terms or varying or not 0 < 2 * r <= n or plan.excess(view.op, (n, r)):
        return None
    outer = side_by_side([term.outer(plan.dtype) for term in view.low_rank])
    u, scale, eye = outer.u, outer.scales, jnp.eye(r, dtype=plan.dtype)
    s = jnp.asarray(0 if view.shift is None else view.shift, plan.dtype)
    if outer.v is None and not scale.ndim:
        # In the Gram matrix's eigenbasis the small matrices are diagonal, but not their changes.
        u = v = u @ Eigen.of(u.T @ u, True).vectors
        inner = scale * (u.T @ u)
        slopes = known_function(_Slope(task.f, s), inner, constant(jnp.diagonal(inner)), eye)
    elif task.is_exponential:
        v, inner = outer.right, outer.right.T @ (u * scale)
        slopes = dense_exponential(jnp.block([[inner + s * eye, eye], [0 * eye, s * eye]]))[:r, r:]
    else:
        return None
    level = task.f(s)
    found = LowRank((u * scale) @ slopes, v).add_diagonal(level)
    return found, _finite([inner, s], [slopes, level], plan)


def _general(task: Task, view: View, plan: Plan) -> Made:
    op, n = view.op, len(view.op)
    is_symmetric = op.is_symmetric or not task.is_exponential
    if n > DENSE_ROWS and is_symmetric:
        try:
            spectrum = plan.replace(max_rows=0).spectrum(constant(op))
        except TooLargeError:
            pass
        else:
            lazy = SpectralFunction(op, task.f, plan, task.rtol, spectrum)
            return lazy, Report.exact(lazy.outcome, plan.dtype)
    if n <= (CROSSOVER // 2 if has_full_products(op) else DENSE_ROWS) and not plan.excess(op):
        found, report = formed_function(op, None if task.is_exponential else task.f)
        return Dense(found), report
    other: MatrixFunction = (
        SeriesFunction(op, task.f, plan, task.rtol) if is_symmetric else Exponential(op, plan)
    )
    return other, Report.exact(other.outcome, plan.dtype)

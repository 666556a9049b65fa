"""All singular values and vectors of one matrix: by its structure, or else densely."""

import contextlib
import functools
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from structops._core.arrays import TooLargeError
from structops.linalg._numerics import lapack
from structops.linalg._numerics.eigenvectors import dense_svd
from structops.linalg._numerics.graded import graded_svd, without_rounding
from structops.linalg._numerics.norms import non_finite
from structops.linalg._protocol.plan import Plan
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._protocol.view import read
from structops.operators import _simplify
from structops.operators._base import Operator
from structops.operators._composites.block_diagonal import BlockDiagonal
from structops.operators._composites.kronecker import Kronecker
from structops.operators._composites.product import Product
from structops.operators._composites.scaled import Scaled, is_diagonal
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.diagonal import Diagonal, Identity
from structops.operators._matrices.zero import Zero
from structops.operators._recognition.low_rank import as_thin

_QUICK_WORK = 2**26  # Up to this `m * n * min(m, n)`, a dense decomposition beats an iteration.
_LEAST_PART = 64  # Smaller parts are taken to round as one of this size does.

# All values, with derivatives; the largest; or those of a solve, in which a value within rounding
# is zero. Those for "undamped" need only give the pseudo-inverse, and with `v` the row space.
Use = Literal["whole", "leading", "damped", "undamped"]
_SOLVES = "damped", "undamped"


class Triplets(NamedTuple):
    """`u @ diag(values) @ v.T`, in any order. It may leave out values that structure makes 0."""

    u: Operator
    values: Float[Array, " r"]
    v: Operator
    report: Report


def is_quick(op: Operator) -> bool:
    m, n = op.matrix_shape
    return m * n * min(m, n) <= _QUICK_WORK


def structured_triplets(op: Operator, plan: Plan, use: Use) -> Triplets | None:
    """`None` if `op` has no structure, or a part that is too large to form."""
    try:
        return _by_structure(op, plan, use)
    except TooLargeError:
        return None


def _of_part(use: Use, op: Operator, plan: Plan) -> Triplets:
    if (found := structured_triplets(op, plan, use)) is not None:
        return found
    if plan.excess(op) or min(op.matrix_shape) > plan.for_parts().max_rows:
        raise TooLargeError("A part is too large to form.")
    return dense_triplets(op, plan.dtype, use)


def _by_structure(op: Operator, plan: Plan, use: Use) -> Triplets | None:
    part, whole, cut = functools.partial(_of_part, use), use == "whole", use in _SOLVES
    (m, n), dtype, fine = op.matrix_shape, plan.dtype, Report.exact(0, plan.dtype)
    if not m * n or (isinstance(op, Zero) and not whole):
        return Triplets(Zero(m, 0), jnp.zeros(0, dtype), Zero(n, 0), fine)
    if is_diagonal(op):
        d = op._diagonal().astype(dtype)
        return Triplets(Diagonal(_sign(d)), jnp.abs(d), Identity(n, dtype), fine)
    if isinstance(op, Scaled) and (inner := _by_structure(op.op, plan, use)):
        scale = op.scale.astype(dtype)
        u = _simplify.scale(inner.u, _sign(scale))
        return inner._replace(u=u, values=jnp.abs(scale) * inner.values)
    if isinstance(op, Kronecker):
        us, spectra, vs, reports = zip(*(part(f, plan) for f in op.factors), strict=True)
        products = functools.reduce(jnp.kron, spectra)
        return Triplets(Kronecker(us), products, Kronecker(vs), Report.together(reports))
    if isinstance(op, BlockDiagonal):
        each = (plan.each_member(part, group) for group in op.blocks.groups)
        us, spectra, vs, reports = zip(*each, strict=True)
        rows, columns = (BlockDiagonal(op.blocks.with_groups(side)) for side in (us, vs))
        return Triplets(rows, rows.blocks.merge(spectra, 1), columns, Report.together(reports))
    thin = None if whole else as_thin(op)
    if thin and 0 < 2 * thin.rank <= min(m, n) and not plan.excess(op, (m + n, thin.rank)):
        outer = thin.outer(dtype)
        left, right = map(lapack.orthonormalize, (outer.u, outer.right))
        core = (left.T @ outer.u * outer.each_scale) @ (outer.right.T @ right)
        u, values, v, report = dense_triplets(Dense(core), dtype, "leading")
        values = without_rounding(values, max(m, n)) if cut else values
        return Triplets(Dense(left @ u._dense()), values, Dense(right @ v._dense()), report)
    if op.is_symmetric and not is_quick(op):
        with contextlib.suppress(TooLargeError):
            values, v, report = plan.replace(max_rows=0).spectrum(op)
            sizes = _resolved(op, values, v) if cut else jnp.abs(values)
            return Triplets(Product([v, Diagonal(_sign(values))]), sizes, v, report)
    return None


def _resolved(op: Operator, values: Float[Array, " n"], vectors: Operator) -> Float[Array, " n"]:
    """The sizes of structured eigenvalues, or 0 within the rounding of the largest dense part.

    None is rounding if all keep half of a constant that was added to the diagonal.
    """
    longest = max(max(a.shape, default=0) for a in jax.tree.leaves(vectors) if eqx.is_array(a))
    sizes, shift = without_rounding(jnp.abs(values), max(longest, _LEAST_PART)), read(op).shift
    is_definite = shift is not None and (shift > 0) & (values.min() > shift / 2)
    return jnp.where(is_definite, values, sizes)


def dense_triplets(op: Operator, dtype: jnp.dtype, use: Use) -> Triplets:
    a, (m, n) = op._dense().astype(dtype), op.matrix_shape
    broken = non_finite(a)
    report = Report.exact(first_failure((broken, Status.NON_FINITE)), dtype)
    finite = jnp.where(broken, 0, a)
    if use not in _SOLVES:
        u, values, vh = lapack.svd(finite)
        u, values, v = dense_svd(a, u, values, vh.T)
        return Triplets(Dense(u), values, Dense(v), report)
    u, turn, values, v = graded_svd(finite.T if m < n else finite, use == "damped" or m < n)
    sides: list[Operator] = [Product([Dense(u), Dense(turn)]), Dense(v)]
    return Triplets(sides[m < n], values, sides[m >= n], report)


def _sign(x: Array) -> Array:
    return jnp.where(x < 0, -1, 1).astype(x.dtype)

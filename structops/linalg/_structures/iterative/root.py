"""The square root by CG, on the shifts of the rule `A^-½ ≈ Σ wⱼ (A + tⱼ)⁻¹`."""

import functools
from typing import Any, cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from structops._core.arrays import own_settings
from structops._core.chunks import by_columns
from structops._core.derivatives import constant
from structops.linalg._numerics import lapack
from structops.linalg._numerics.dense import rank_change
from structops.linalg._numerics.eigenvectors import watched
from structops.linalg._numerics.krylov.cg import conjugate_gradients
from structops.linalg._numerics.norms import Tolerance, largest_gain, non_finite
from structops.linalg._numerics.rational import inverse_root_rule
from structops.linalg._protocol.plan import Plan
from structops.linalg._protocol.report import Report, Status, checked, first_failure, raising
from structops.linalg._protocol.solvers import CG
from structops.linalg._safeguards.check import check_iteration
from structops.linalg._safeguards.fallback import at_once, or_else
from structops.linalg._safeguards.verdicts import is_asymmetric, root_status
from structops.linalg._structures.dense.spectrum import Eigen, formed_root
from structops.linalg._structures.iterative.cg import step_limit
from structops.linalg._structures.iterative.preconditioner import preconditioner_for
from structops.linalg._structures.roots import Formable, Root, shifted_solver
from structops.operators._base import Operator, Symmetry
from structops.operators._composites.sum import split_diagonal
from structops.operators._exact import exact
from structops.operators._matrices.derivative import linearized

_MARGIN = 4  # What `largest_gain` finds is this near the largest eigenvalue, from almost any start.
_CHUNK_ENTRIES = 2**24


class IterativeRoot(Root, Formable):
    """One CG serves all shifts, each with its own columns and its own preconditioner.

    With `A ≈ D^½ (I + WᵀW) D^½`, that of `A + t` is `D^½ (c I + WᵀW) D^½`, for `c D ≈ D + t`. One
    eigendecomposition of `W Wᵀ` gives the inverse roots of them all.
    """

    top: Float[Array, ""]  # Nearly the largest eigenvalue.
    scales: Float[Array, "n 1"]  # D^½
    w: Float[Array, "r n"]
    strengths: Float[Array, " r"]
    directions: Float[Array, "r r"]
    outcome: Int[Array, ""]
    solver: CG = eqx.field(static=True)
    throw: bool = eqx.field(static=True)
    falls_back: bool = eqx.field(static=True)  # Whether it may use the dense matrix's eigenvectors.

    def __init__(self, op: Operator, plan: Plan) -> None:
        self.op, self._symmetry, self.throw = op, Symmetry.PSD, plan.throw
        self.solver = solver = cast(CG, plan.solver or CG()).settings(truncate=False)
        self.falls_back = plan.fallback(op) is not None
        op = linearized(constant(op))
        self.top = largest_gain(op._matmul, len(op), op.dtype)
        preconditioner = preconditioner_for(op, solver.rank, op.dtype, neighbors=False)
        self.scales, self.w = preconditioner.root, preconditioner.w
        strengths, self.directions = lapack.eigh(self.w @ self.w.T)
        self.strengths = jnp.maximum(strengths, 0)
        checks = [(non_finite(self.top), Status.NON_FINITE)]
        if not op.is_symmetric:
            checks.append((is_asymmetric(op, op.dtype), Status.NOT_SYMMETRIC))
        self.outcome = first_failure(*checks)
        if op._has_cheap_entries:
            diagonal = root_status(op._diagonal(), 1)
            self.outcome = jnp.where(self.outcome != 0, self.outcome, diagonal)

    def _rule(self) -> tuple[np.ndarray, np.ndarray]:
        """The shifts and weights, for a largest eigenvalue near 1."""
        # Without a diagonal term it may be singular, and the shifts must outweigh rounding.
        lowest = float(jnp.finfo(self.dtype).eps) * (
            64 if split_diagonal(self.op)[1] is None else 1
        )
        shifts, weights = inverse_root_rule(lowest / _MARGIN, self._tolerance.aim)
        return shifts * _MARGIN, weights * _MARGIN**0.5

    @property
    def _tolerance(self) -> Tolerance:
        usual = Tolerance.of(self.solver.rtol, self.dtype)
        # The shifts grow in number with the digits, so the default asks for fewer than a solve's.
        return usual if self.solver.rtol else usual._replace(aim=max(usual.aim, 1e-10))

    @eqx.filter_jit
    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        (n, k), b = x.shape, x.astype(self.dtype)
        if self._is_direct_for(k):
            direct = lambda: checked(*at_once(b, b.dtype, _by_dense_root, self.op, b), "sqrt")
            return raising(self.throw, direct)().astype(x.dtype)
        most = max(_CHUNK_ENTRIES // (n * len(self._rule()[0])), 1)
        with own_settings():
            return (
                by_columns(raising(self.throw, self._product), b, most).astype(x.dtype) if k else x
            )

    def _product(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """`Σ wⱼ A xⱼ`, where `(A + tⱼ) xⱼ = b`.

        For a small shift `A xⱼ` is taken as `b - tⱼ xⱼ`, which keeps the errors of `xⱼ` and of its
        derivatives from being multiplied by `A`.
        """
        (n, k), fixed = b.shape, constant(self)
        nodes, weights = self._rule()
        small = int(np.sum(nodes < 0.01))
        top = jnp.where(fixed.top > 0, fixed.top, 1)
        shifts = top * nodes.astype(b.dtype)
        w = jnp.sqrt(fixed.top) * weights.astype(b.dtype)
        each = jnp.tile(shifts, k)
        x = shifted_solver(self.op, each, functools.partial(fixed._solve, each))(
            jnp.repeat(b, len(nodes), axis=1)
        ).reshape(n, k, len(nodes))
        near = (b[:, :, None] - shifts[:small] * x[:, :, :small]) @ w[:small]
        # These two change as the part of `op` within its null space does, and as the whole does.
        ends = jnp.stack([shifts[j] * (nodes[j].item() * x[:, :, j]) for j in (0, -1)])
        return near + self.op._matmul(x[:, :, small:] @ w[small:]) + watched(rank_change, ends)

    def _solve(self, shifts: Float[Array, " k"], b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        growth = 1 + shifts / jnp.mean(self.scales**2)
        ratio = jnp.sqrt(1 + self.strengths[:, None] / growth)
        gains = 1 / (growth * ratio * (1 + ratio))

        def half(v: Array) -> Array:
            return v - self.w.T @ (self.directions @ (gains * (self.directions.T @ (self.w @ v))))

        # Rounding stops the small shifts early, but their errors count only by their weights.
        aim, limit = self._tolerance
        allowed = np.clip(max(aim, limit / 100) / self._rule()[1], limit, max(limit, 0.25))
        limits: Any = np.resize(allowed, len(shifts)).astype(b.dtype)
        op = linearized(self.op)
        found, _ = conjugate_gradients(
            lambda v, when: exact(op, when)._matmul(v) + shifts * v,
            lambda v: half(half(v / self.scales)) / (self.scales * growth),
            b,
            aim,
            step_limit(self.op, self.solver, self.falls_back),
        )
        x, report = found.x, check_iteration(found, Tolerance(aim, limits))
        if self.falls_back:
            failed = (report.status != 0) & (self.outcome == 0) & ~non_finite(b)
            x, report = or_else(failed, x, report, _by_eigenvectors, self.op, shifts, b)
        return checked(x, report.after(self.outcome), "sqrt")


def _by_dense_root(op: Operator, x: Float[Array, "n k"]) -> tuple[Array, Report]:
    root, report = formed_root(op, op.dtype)
    return root @ x.astype(root.dtype), report


def _by_eigenvectors(op: Operator, shifts: Array, b: Float[Array, "n k"]) -> tuple[Array, Report]:
    a = op._dense().astype(op.dtype)
    values, vectors, _ = eigen = Eigen.of(a, op.is_symmetric)
    x = vectors @ (vectors.T @ b / (jnp.maximum(values, 0)[:, None] + shifts))
    return x, Report.exact(eigen.root_status(a), a.dtype)

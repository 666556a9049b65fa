"""The methods for a matrix that has no structure to follow."""

import math
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Int

from structops._core.arrays import TooLargeError, format_bytes, stored_bytes
from structops._core.tiles import Bound
from structops.linalg._factors.base import Factor, Implicit
from structops.linalg._factors.direct import (
    CholeskyFactor,
    LUFactor,
    SingularFactor,
    dense_cholesky,
)
from structops.linalg._factors.fallback import Backup, FallbackFactor
from structops.linalg._factors.woodbury import WoodburyFactor
from structops.linalg._krylov.factors import CGFactor, GMRESFactor, are_many
from structops.linalg._memory import can_reserve, watch
from structops.linalg._plan import CROSSOVER, Plan
from structops.linalg._report import Report
from structops.linalg._solvers import CG, GMRES, LU, Cholesky, Direct, Solver
from structops.linalg._sparse.kinds import is_sparse
from structops.linalg._spectral.root import IterativeRoot
from structops.linalg._spectral.symmetric import (
    Eigen,
    Spectrum,
    dense_root,
    dense_spectrum,
)
from structops.operators._base import Operator
from structops.operators._composites.sum import split_diagonal
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.triangular import Triangular

# An operator without a diagonal term may be singular, which only the dense root is good at.
_DENSE_IF_NO_NOISE = 2 * CROSSOVER

# A block or a Kronecker factor of this size is worth forming, to spare iterations on the whole.
LARGEST_PART = 4096

# Up to this size a dense factorisation is quicker than a method that needs a fallback.
FALLBACK_SIZE = 256


def factor(op: Operator, plan: Plan) -> Factor:
    """A factor by the caller's solver, or else by the best one for `op`'s size and symmetry."""
    excess = plan.excess(op)
    solver = plan.solver or choose(op, plan)
    one_solve = not (plan.solver or plan.logdet or plan.kept) and 16 * plan.columns < len(op)
    if isinstance(solver, LU) and one_solve and len(op) > CROSSOVER and is_sparse(op):
        return with_fallback(GMRESFactor(len(op), op, GMRES(), ""), plan, iterate=False)
    if isinstance(solver, Direct):
        if excess:
            name = type(solver).__name__
            raise TooLargeError(
                f"An exact factorisation is refused: {excess}. Raise it with "
                f"solver=so.{name}(max_bytes=...), or use CG or GMRES; for a logdet, CG with key=."
            )
        a = op._dense().astype(plan.dtype)
        positive, whole = isinstance(solver, Cholesky), not plan.chained
        found = CholeskyFactor(a, op.is_symmetric) if positive else LUFactor(a, whole=whole)
        return eqx.tree_at(lambda f: f.verdict, found, found.verdict + _watch(op, plan))

    size = format_bytes(math.prod(plan.batch + op.shape) * plan.dtype.itemsize)
    if isinstance(solver, CG):
        why = excess or f"CG only estimates it, and Cholesky would take {size} of memory"
        refusal = (
            f"An exact logdet is refused: {why}. Pass key= for a stochastic estimate, or "
            "solver=so.Cholesky(max_bytes=...) for the exact one."
        )
        return CGFactor(op, solver, plan.key, plan.dtype, refusal, falls_back(op, plan))
    why = excess or f"GMRES gives none, and LU would take {size} of memory"
    refusal = (
        f"An exact logdet is refused: {why}. Pass solver=so.LU(max_bytes=...) for it. If the "
        "operator is positive definite, wrap it in so.psd and pass key= for a stochastic estimate."
    )
    return GMRESFactor(op.matrix_shape[0], op, solver, refusal, falls_back=falls_back(op, plan))


def falls_back(op: Operator, plan: Plan) -> bool:
    """Whether a dense method can back another. Members are formed one at a time."""
    if plan.solver is not None or plan.replace(batch=()).excess(op):
        return False
    return can_reserve(len(op) ** 2 * plan.dtype.itemsize)


def _watch(op: Operator, plan: Plan) -> Int[Array, ""] | int:
    """Zero, with a warning if the caller's `vmap` forms `op` more often than memory allows."""
    size = len(op) ** 2 * plan.dtype.itemsize
    return 0 if size <= 2 * stored_bytes(op) else watch(op, size, "dense matrices", plan.max_bytes)


def choose(op: Operator, plan: Plan) -> Solver:
    """The default solver."""
    fits = not plan.excess(op)
    if not op.is_psd:
        return LU() if fits else GMRES()
    n = op.matrix_shape[0]
    exact = (
        n <= CROSSOVER
        or (plan.logdet and plan.key is None)
        or are_many(plan.columns, n)
        or stored_bytes(op) >= 4 * n * n  # It is stored already.
    )
    return Cholesky() if fits and exact else CG()


def with_fallback(fast: Implicit | WoodburyFactor, plan: Plan, *, iterate: bool) -> Factor:
    """`fast`, backed by a direct method if that fits in memory, or else if asked by CG or GMRES."""
    op = fast.op
    solver: Solver = Cholesky() if op.is_psd else LU()
    if plan.replace(batch=()).excess(op):  # The members that fail are formed one at a time.
        if not iterate:
            return fast
        solver = CG() if op.is_psd else GMRES()
    key = plan.key if isinstance(solver, CG) else None
    has_logdet = isinstance(solver, Direct) or key is not None
    make = Bound(_by_solver, solver, plan.dtype)
    return FallbackFactor(fast, key, Backup(type(solver).__name__, make, has_logdet))


def _by_solver(solver: Solver, dtype: np.dtype, op: Operator, key: Any) -> Factor:
    return factor(op, Plan.of(dtype, False, solver, key=key))


def is_small(op: Operator, plan: Plan) -> bool:
    """Whether the dense root is the better one."""
    n, limit = len(op), _DENSE_IF_NO_NOISE if split_diagonal(op)[1] is None else CROSSOVER
    return not plan.excess(op) and (n <= limit or stored_bytes(op) >= 4 * n * n)


def root(op: Operator, plan: Plan) -> tuple[Operator, Report]:
    if plan.solver is None and is_small(op, plan):
        a = op._dense().astype(plan.dtype)
        eigen = Eigen.of(a, op.is_symmetric)
        report = Report.exact(eigen.root_status(a) + _watch(op, plan), plan.dtype)
        return Dense(dense_root(a, eigen)), report
    found = IterativeRoot(op, plan.solver or CG(), plan.throw, falls_back(op, plan))  # type: ignore[arg-type]
    return found, Report.exact(found.outcome, plan.dtype)


def cholesky(op: Operator, plan: Plan) -> tuple[Operator, Report]:
    if excess := plan.excess(op):
        raise TooLargeError(
            f"A Cholesky factor is refused: {excess}. Pass a larger max_bytes=, or use so.sqrt, "
            "which forms nothing."
        )
    lower, status = dense_cholesky(op._dense().astype(plan.dtype), op.is_symmetric)
    return Triangular(lower), Report.exact(status + _watch(op, plan), plan.dtype)


def spectrum(op: Operator, plan: Plan) -> Spectrum:
    if (excess := plan.excess(op)) or len(op) > plan.max_rows:
        raise TooLargeError(
            f"A full eigendecomposition is refused: {excess}. Pass a small k= for the largest "
            "eigenvalues, or a larger max_bytes=."
        )
    found = dense_spectrum(op._dense().astype(plan.dtype), op.is_symmetric)
    return found._replace(report=found.report.after(_watch(op, plan)))


def for_parts(plan: Plan) -> Plan:
    """The plan for the eigenvectors of a block or a Kronecker factor."""
    return plan.replace(max_rows=max(plan.max_rows, LARGEST_PART))


def singular(op: Operator, plan: Plan) -> Factor:
    return SingularFactor(len(op), plan.dtype, plan.needs_positive(op))

"""The planner: the ordered list of rules, and the general methods for a matrix that none serves.

What holds for every structure is done here: a scale comes out, a constant diagonal shifts the
eigenvalues, and an operator that has an equal one is replaced by it.
"""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from structops._core.arrays import TooLargeError, format_bytes, stored_bytes
from structops._core.derivatives import constant
from structops._core.tiles import Bound
from structops.linalg._numerics.eigenvectors import Ties
from structops.linalg._protocol.factor import Factor
from structops.linalg._protocol.plan import CROSSOVER, DENSE_ROWS, REGISTERED, Made, Plan, Spectrum
from structops.linalg._protocol.report import Report
from structops.linalg._protocol.solvers import CG, GMRES, LU, Cholesky, Direct, Solver
from structops.linalg._protocol.view import View, read
from structops.linalg._safeguards.fallback import Fallback
from structops.linalg._safeguards.memory import watch
from structops.linalg._safeguards.verdicts import divisor_status
from structops.linalg._structures import banded, diagonal, inverse, products, roots, triangular
from structops.linalg._structures.blocks import rule as blocks
from structops.linalg._structures.dense.factor import dense_cholesky, dense_factor
from structops.linalg._structures.dense.spectrum import DIFFERENCE_RULE, dense_spectrum, formed_root
from structops.linalg._structures.diagonal import DiagonalFactor
from structops.linalg._structures.effects import rule as effects
from structops.linalg._structures.grid import rule as grid
from structops.linalg._structures.inverse import Inverse
from structops.linalg._structures.iterative.cg import CGFactor
from structops.linalg._structures.iterative.factor import GMRESFactor, are_many
from structops.linalg._structures.iterative.root import IterativeRoot
from structops.linalg._structures.kronecker import axes
from structops.linalg._structures.kronecker import rule as kronecker
from structops.linalg._structures.low_rank import rule as low_rank
from structops.linalg._structures.products import ScaledFactor
from structops.linalg._structures.ragged import rule as ragged
from structops.linalg._structures.ragged.factor import FEW_SIZES, SegmentFactor
from structops.linalg._structures.registered import VerifiedFactor
from structops.linalg._structures.roots import StructuredRoot
from structops.linalg._structures.series import rule as series
from structops.linalg._structures.sparse import rule as sparse
from structops.linalg._structures.sparse import squares
from structops.linalg._structures.toeplitz import rule as toeplitz
from structops.linalg._structures.vecchia import rule as vecchia
from structops.operators import _simplify
from structops.operators._base import Operator, Symmetry, at_least, symmetry, with_symmetry
from structops.operators._composites.scaled import unscaled
from structops.operators._composites.sum import terms_of, total
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.derivative import has_derivative
from structops.operators._matrices.diagonal import Identity
from structops.operators._matrices.triangular import Triangular
from structops.operators._matrices.zero import Zero
from structops.operators._ragged.blocks import RaggedBlocks
from structops.operators._recognition.definite import with_definite_factors
from structops.operators._recognition.sparse import has_sparse_part, is_sparse
from structops.ragged._segments import longest

RULES = (
    low_rank.RULE,  # Any matrix that has a term of low rank.
    diagonal.RULE,
    diagonal.ZERO_RULE,
    squares.RULE,
    sparse.EARLY_RULE,  # Where a band or a Kronecker sum would cost more than its entries do.
    banded.RULE,  # Any sum or product of bands and diagonals.
    effects.RULE,
    toeplitz.RULE,
    series.RULE,  # Before the other sums, and before the other ragged blocks.
    series.SEGMENTS_RULE,
    ragged.RULE,
    kronecker.RULE,
    kronecker.SUM_RULE,
    axes.RULE,
    blocks.RULE,
    sparse.RULE,
    grid.RULE,
    products.RULE,
    products.TRANSPOSED_RULE,
    vecchia.RULE,
    # What `inv`, `sqrt` and `cholesky` return.
    inverse.RULE,
    roots.RULE,
    triangular.RULE,
    low_rank.TRIANGLE_RULE,
    grid.TRIANGLE_RULE,
    series.ROOT_RULE,
    DIFFERENCE_RULE,
)
# These need to know that a matrix is PSD. If only its multiple is declared so, they take that.
_WITH_A_SCALE = squares.RULE, sparse.EARLY_RULE, banded.RULE, toeplitz.RULE, sparse.RULE


class Planner(Plan):
    """The plan that the entry points make. `Plan` says what each method gives."""

    def _ask(self, task: str, view: View, subject: Any = None) -> Any:
        """The answer of the first rule that has one. A user's own rule comes first."""
        own = [REGISTERED[kind] for kind in type(view.core).__mro__ if kind in REGISTERED]
        return self.ask(task, view, (*own[:1], *RULES), subject)

    def equal(self, op: Operator) -> tuple[Operator, Array] | None:
        terms, statuses = [], []
        for term in terms_of(op):
            core = unscaled(term)
            if (found := self._ask("equal", View(core, (core,), (), None), core)) is not None:
                other = at_least(found[0], symmetry(core))
                term = other if core is term else _simplify.scale(other, term.scale, symmetry(term))  # type: ignore[attr-defined]
                statuses.append(found[1])
            terms.append(term)
        if not statuses:
            return None
        return with_symmetry(total(terms), symmetry(op)), jnp.max(jnp.stack(statuses))

    # Solves and log-determinants.

    def factor(self, op: Operator) -> Factor:
        if not len(op):
            return DiagonalFactor(0, jnp.ones((), self.dtype), False)
        plan = self.replace(definite=self.definite and op.is_psd)
        found = None if isinstance(plan.solver, CG | GMRES) else plan.structured_factor(op)
        return plan._general_factor(op) if found is None else found

    def structured_factor(self, op: Operator) -> Factor | None:
        view = read(op := self._declared(op))
        if view.is_multiple:
            return self._factor_of_multiple(view)
        found = self._ask("factor", view)
        if found is None and (other := self.equal(op)) is not None:
            found = self.structured_factor(other[0])
            return None if found is None else VerifiedFactor(len(op), found, other[1])
        return found

    def _factor_of_multiple(self, view: View) -> Factor | None:
        op, core = view.op, view.core
        rules = _WITH_A_SCALE if op.is_psd and not core.is_psd else ()
        if (found := self.ask("factor", view, rules)) is not None:
            return found
        negated_psd = self.solver is None and core.is_psd and not self.needs_positive(op)
        inner = (self.factor if negated_psd else self.structured_factor)(core)
        if inner is None:
            return None
        scale = DiagonalFactor(len(op), view.scale.astype(self.dtype), self._is_positive(view))
        return ScaledFactor(len(op), (scale, inner))

    def _declared(self, op: Operator) -> Operator:
        """`op`, where each sparse Kronecker factor must be known to be PSD to get its method."""
        return with_definite_factors(op) if self.solver is None and has_sparse_part(op) else op

    def _is_positive(self, view: View) -> bool:
        """Whether the scale of a multiple must be."""
        return self.needs_positive(view.op) and self.needs_positive(view.core)

    def general_solver(self, op: Operator) -> Solver:
        if self.solver is not None:
            return self.solver
        if self.sparse is not None:
            return Cholesky()
        n, fits = op.matrix_shape[0], not self.excess(op)
        one_solve = not (self.logdet or self.kept or are_many(self.columns, n))
        if one_solve and n > 2 * DENSE_ROWS and has_derivative(op):  # Forming it takes n products.
            return CG() if op.is_psd else GMRES()
        if not op.is_psd:
            return LU() if fits and not (one_solve and n > CROSSOVER and is_sparse(op)) else GMRES()
        exact = (
            n <= CROSSOVER
            or (self.logdet and self.key is None)
            or are_many(self.columns, n)
            or stored_bytes(op) >= 4 * n * n  # It is stored already.
        )
        return Cholesky() if fits and exact else CG()

    def _general_factor(self, op: Operator) -> Factor:
        excess, solver = self.excess(op), self.general_solver(op)
        if isinstance(solver, Direct):
            if excess:
                raise TooLargeError(
                    f"An exact factorisation is refused: {excess}. Raise it with "
                    f"solver=so.{type(solver).__name__}(max_bytes=...), or use CG or GMRES; for a "
                    "logdet, CG with key=."
                )
            found = dense_factor(op, solver, self.dtype, self.chained)
            return eqx.tree_at(lambda f: f.verdict, found, found.verdict + self._watch(op))

        size = format_bytes(math.prod(self.batch + op.shape) * self.dtype.itemsize)
        if isinstance(solver, CG):
            why = excess or f"CG only estimates it, and Cholesky would take {size} of memory"
            refusal = (
                f"An exact logdet is refused: {why}. Pass key= for a stochastic estimate, or "
                "solver=so.Cholesky(max_bytes=...) for the exact one."
            )
            if is_sparse(op):
                refusal += (
                    " If the positions are traced or the sparse factor is too large, pass "
                    "solver=so.SparseCholesky(op, max_bytes=...)."
                )
            found = CGFactor(op, solver, self, refusal)
        else:
            why = excess or f"GMRES gives none, and LU would take {size} of memory"
            refusal = (
                f"An exact logdet is refused: {why}. Pass solver=so.LU(max_bytes=...) for it. If "
                "the operator is positive definite, wrap it in so.psd and pass key= for a "
                "stochastic estimate."
            )
            found = GMRESFactor(op, solver, self, refusal)
        return found.with_fallback(self.fallback(op))

    def fallback(self, op: Operator, *, whole: bool = False, iterate: bool = False) -> Any:
        """The budget is one matrix within the memory limit, since members take turns."""
        shape = (longest(op.rows),) * 2 if isinstance(op, RaggedBlocks) else None
        fits = not self.replace(batch=()).excess(op, shape)
        if self.solver is not None or not (fits or iterate):
            return None
        solver: Solver = (Cholesky if fits else CG)() if op.is_psd else (LU if fits else GMRES)()
        make = Bound(_by_solver, solver, self.dtype, self.chained)
        key = self.key if isinstance(solver, CG) else None
        return Fallback(type(solver).__name__, make, key, whole, iterates=not fits)

    def _watch(self, op: Operator) -> Int[Array, ""] | int:
        """Zero, with a warning if the caller's `vmap` forms `op` more often than memory allows."""
        size = len(op) ** 2 * self.dtype.itemsize
        return (
            0 if size <= 2 * stored_bytes(op) else watch(op, size, "dense matrices", self.max_bytes)
        )

    # Inverses, roots and eigenvalues.

    def inverse(self, op: Operator) -> Made:
        if not len(op) or isinstance(op, Identity):
            return op, Report.exact(0, self.dtype)
        found = None if isinstance(self.solver, CG | GMRES) else self._structured_inverse(op)
        if found is None:
            prepared = self.factor(constant(op))
            found = Inverse(op, prepared, self), prepared.preparation(self.dtype)
        return at_least(found[0], symmetry(op)), found[1]

    def _structured_inverse(self, op: Operator) -> Made | None:
        view = read(op := self._declared(op))
        if not view.is_multiple:
            return self._ask("inverse", view)
        if (inner := self._structured_inverse(view.core)) is None:
            return None
        report = inner[1].after(divisor_status(view.scale, self._is_positive(view)))
        return _simplify.scale(inner[0], 1 / view.scale, symmetry(op)), report

    def root(self, op: Operator) -> Made:
        if not len(op) or isinstance(op, Zero | Identity):
            return at_least(op, Symmetry.PSD), Report.exact(0, self.dtype)
        found = (None if self.solver else self._structured_root(op)) or self._general_root(op)
        return at_least(found[0], Symmetry.PSD), found[1]

    def _structured_root(self, op: Operator) -> Made | None:
        found = self._ask("root", read(op))
        other = None if found else self.equal(op)
        if other is not None and (found := self._structured_root(other[0])) is not None:
            return StructuredRoot(op, found[0]), found[1].after(other[1])
        return found

    def _general_root(self, op: Operator) -> Made:
        if self.solver is None and self.forms_root(op):
            root, report = formed_root(op, self.dtype)
            return Dense(root), report.after(self._watch(op))
        found = IterativeRoot(op, self)
        return found, Report.exact(found.outcome, self.dtype)

    def cholesky(self, op: Operator) -> Made:
        if not len(op) or isinstance(op, Identity):
            return op, Report.exact(0, self.dtype)
        if (found := self.structured_cholesky(op)) is not None:
            return found
        if excess := self.excess(op):
            raise TooLargeError(
                f"A Cholesky factor is refused: {excess}. Pass a larger max_bytes=, or use "
                "so.sqrt, which forms nothing."
            )
        lower, status = dense_cholesky(op._dense().astype(self.dtype), op.is_symmetric)
        return Triangular(lower), Report.exact(status + self._watch(op), self.dtype)

    def structured_cholesky(self, op: Operator) -> Made | None:
        found = self._ask("cholesky", read(op))
        other = None if found else self.equal(op)
        if other is not None and (found := self.structured_cholesky(other[0])) is not None:
            return found[0], found[1].after(other[1])
        return found

    def spectrum(self, op: Operator) -> Spectrum:
        if not len(op):
            return Spectrum(jnp.zeros(0, self.dtype), op, Report.exact(0, self.dtype))
        view = read(op)
        if (found := self._ask("spectrum", view)) is not None:
            return found
        if (shift := view.shift) is not None:
            return self.mapped_spectrum(op, view.without_diagonal(), lambda values: values + shift)
        if view.is_multiple:
            return self.mapped_spectrum(op, view.core, lambda values: view.scale * values)
        if (other := self.equal(op)) is not None:
            found = self.spectrum(other[0])
            return found._replace(report=found.report.after(other[1]))
        if (excess := self.excess(op)) or len(op) > self.max_rows:
            raise TooLargeError(
                f"A full eigendecomposition is refused: {excess}. Pass a small k= for the largest "
                "eigenvalues, or a larger max_bytes=."
            )
        ties = Ties(self.all_vectors, op.is_psd)
        found = dense_spectrum(op._dense().astype(self.dtype), op.is_symmetric, ties)
        return found._replace(report=found.report.after(self._watch(op)))


def _by_solver(solver: Solver, dtype: np.dtype, chained: bool, op: Operator, key: Any) -> Factor:
    """The factor that a fallback makes."""
    plan = Planner.of(dtype, False, solver, key=key, chained=chained)
    if isinstance(op, RaggedBlocks):
        return SegmentFactor(op, plan, FEW_SIZES)
    if isinstance(solver, Direct):
        return dense_factor(op, solver, dtype, chained)
    return plan._general_factor(op)

"""What the factors that iterate share, and GMRES."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from structops._core.arrays import MAX_BYTES, TooLargeError
from structops._core.chunks import by_columns
from structops._core.derivatives import constant
from structops.linalg._numerics.krylov.gmres import gmres
from structops.linalg._numerics.norms import Tolerance, non_finite, relative_norm
from structops.linalg._protocol.factor import Found, Method, product_flops
from structops.linalg._protocol.plan import Plan
from structops.linalg._protocol.report import Report, first_failure
from structops.linalg._protocol.solvers import GMRES
from structops.linalg._safeguards.check import Rounding, check_iteration
from structops.linalg._safeguards.derivatives import solution
from structops.linalg._safeguards.guarded import Guarded
from structops.linalg._safeguards.memory import watch
from structops.linalg._structures.iterative.preconditioner import Given
from structops.operators._base import Operator
from structops.operators._exact import exact
from structops.operators._matrices.derivative import linearized
from structops.operators._recognition.sparse import is_sparse

TYPICAL_STEPS = 30  # What `so.explain` assumes, since the steps depend on the values.
WORKING_ARRAYS = 8  # How many arrays like its right-hand sides CG holds.


def are_many(columns: int, size: int) -> bool:
    """Whether an iteration's own vectors would be about as large as the matrix."""
    return 2 * WORKING_ARRAYS * columns >= size


class Iterative(Guarded):
    """A subclass gives `_iterate`. With a fallback, work on many columns goes there at once."""

    iterates: ClassVar[bool] = True
    takes_guess: ClassVar[bool] = True

    @abc.abstractmethod
    def _iterate(
        self, op: Operator, b: Float[Array, "n k"], transposed: bool, guess: Array | None
    ) -> Found:
        """`op` is the factor's own, made ready for many products."""

    @property
    def _arrays(self) -> int:
        """How many arrays like its right-hand sides it holds."""
        return WORKING_ARRAYS

    def is_direct_for(self, columns: int) -> bool:
        return self.fallback is not None and (
            jax.export.is_symbolic_dim(columns) or are_many(columns, self.size)
        )

    def solve(self, b: Float[Array, "n k"], guess: Float[Array, "n k"] | None = None) -> Found:
        x, report = constant(self).run(constant(b), False, constant(guess))
        return solution(self, b, x, None), report

    def _attempt(
        self, b: Float[Array, "n k"], transposed: bool, guess: Array | None = None
    ) -> Found:
        """On as many columns at a time as keep its arrays within the memory limit."""
        k, column = b.shape[1], self._arrays * len(b) * b.dtype.itemsize
        most, op, n = max(MAX_BYTES // column, 1), linearized(self.op), len(b)
        some = lambda b: self._iterate(op, b[:n], transposed, None if guess is None else b[n:])
        x, report = by_columns(some, b if guess is None else jnp.vstack([b, guess]), most)
        if jax.export.is_symbolic_dim(k) or k > most:
            return x, report.worst()
        return x, report.after(watch(b, k * column, "an iteration's vectors"))

    def run(self, b: Float[Array, "n k"], transposed: bool, guess: Array | None = None) -> Found:
        def instead(factor: Guarded, b: Array) -> Found:
            x, report = factor.run(b, transposed)
            residual = relative_norm(b - factor._product(x, transposed), b)
            return x, report._replace(residual=jnp.max(residual, initial=0))

        if self.is_direct_for(b.shape[1]):
            return self._at_once(jnp.zeros_like(b), instead, b)
        x, report = self._attempt(b, transposed, guess)
        return self._or_else(x, report, instead, b, failed=self._has_failed(report, b))

    def _has_failed(self, report: Report, b: Array) -> Bool[Array, ""]:
        """Whether the iteration is what failed, as it is even where it overflowed."""
        return (report.status != 0) & (self.status() == 0) & ~non_finite(b)

    def _at_once(self, like: Any, task: Any, b: Array) -> tuple[Any, Report]:
        return self._or_else(like, Report.exact(0, b.dtype), task, b, failed=jnp.asarray(True))


class GMRESFactor(Iterative):
    """Solves by GMRES. It has no log-determinant, and raises `refusal` if asked for one."""

    preconditioner: Given | None
    solver: GMRES = eqx.field(static=True)
    refusal: str = eqx.field(static=True)

    def __init__(self, op: Operator, solver: GMRES, plan: Plan, refusal: str) -> None:
        self.size, self.op, self.solver, self.refusal = len(op), op, solver.settings(), refusal
        given = solver.preconditioner
        self.preconditioner = None if given is None else Given(given, op, plan, for_cg=False)

    def method(self) -> Method:
        basis = self.size * min(self.solver.restart, self.size)
        flops = TYPICAL_STEPS * (product_flops(self.op) + 8 * basis)
        given = "" if self.preconditioner is None else " with the given preconditioner"
        name = f"GMRES{given}, costed at {TYPICAL_STEPS} steps"
        return Method(name, flops, basis * np.dtype(self.op.dtype).itemsize)

    def _rounding(self) -> Rounding:
        given = self.preconditioner
        return Rounding(first_failure() if given is None else given.outcome)

    @property
    def _arrays(self) -> int:
        return min(self.solver.restart, self.size) + WORKING_ARRAYS

    def _iterate(
        self, op: Operator, b: Float[Array, "n k"], transposed: bool, guess: Array | None
    ) -> Found:
        solver, tolerance = self.solver, Tolerance.of(self.solver.rtol, b.dtype)
        if (given := self.preconditioner) is not None:
            precondition = lambda v: given.solve(v, transposed)
        else:
            d = op._diagonal().astype(b.dtype)[:, None] if is_sparse(op) else 1
            precondition = lambda v: v / jnp.where(d == 0, 1, d)
        product = lambda op: op._rmatmul if transposed else op._matmul
        limits = tolerance.aim, solver.max_steps, solver.restart
        found = gmres(product(op), product(exact(op)), precondition, b, *limits, guess)
        return found.x, check_iteration(found, tolerance, solver.truncate).after(self.status())

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        raise TooLargeError(self.refusal)

"""Factors that use only products: CG with its stochastic log-determinant, and GMRES.

One that was chosen by default `falls_back` to a direct method. That happens on constants, beneath
the implicit derivatives, so the branch is compiled once for each solve and never differentiated.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from structops._core.arrays import MAX_BYTES, TooLargeError, stored_bytes
from structops._core.folds import largest
from structops.linalg._factors.base import (
    Implicit,
    Method,
    Quadratic,
    SymmetricImplicit,
    constant,
    forms,
    product_flops,
)
from structops.linalg._factors.direct import CholeskyFactor, LUFactor, by_cholesky, measured
from structops.linalg._factors.fallback import if_needed, stored_key, typed_key
from structops.linalg._krylov.cg import Solution, conjugate_gradients
from structops.linalg._krylov.dense_pass import dense_pass
from structops.linalg._krylov.exact import exact
from structops.linalg._krylov.gmres import gmres
from structops.linalg._krylov.preconditioner import Preconditioner
from structops.linalg._krylov.tolerance import Tolerance
from structops.linalg._memory import watch
from structops.linalg._report import Report, Status, first_failure, non_finite
from structops.linalg._solvers import CG, GMRES
from structops.linalg._sparse.kinds import is_sparse
from structops.operators._base import Operator

_TYPICAL_STEPS = 30  # What `so.explain` assumes, since the steps depend on the values.
_LEAST_STEPS = 200  # CG gives way to Cholesky no sooner than this.
_WORKING_ARRAYS = 8  # How many arrays like its right-hand sides CG holds.
# An estimate fails where rounding may bias it by more than both its sampling error and this for
# each row. Its gradient, which has no error bar, would then be biased too.
_BIAS_A_ROW = 0.002


def are_many(columns: int, size: int) -> bool:
    """Whether an iteration's own vectors would be about as large as the matrix."""
    return 2 * _WORKING_ARRAYS * columns >= size


def step_limit(op: Operator, solver: CG, falls_back: bool) -> int:
    """Where there is a fallback, CG stops once it has done several times the fallback's work."""
    if not falls_back:
        return solver.max_steps
    steps = int(len(op) ** 3 / (product_flops(op) + len(op)))
    return min(max(steps, _LEAST_STEPS), solver.max_steps)


class _Iterative(Implicit):
    falls_back: bool = eqx.field(static=True, default=False, kw_only=True)
    is_iterative: ClassVar[bool] = True

    def is_direct_for(self, columns: int) -> bool:
        return self.falls_back and (
            jax.export.is_symbolic_dim(columns) or are_many(columns, self.size)
        )

    def _solved(
        self, iterate: Callable[[Array], Any], arrays: int, direct: Any, b: Float[Array, "n k"]
    ) -> tuple[Float[Array, "n k"], Report]:
        """`iterate(b)`, which holds so many `arrays` like `b`, or else `direct(op, b)`."""
        if self.is_direct_for(b.shape[1]):
            nothing = jnp.zeros_like(b), Report.exact(0, b.dtype)
            return if_needed(jnp.asarray(True), nothing, direct, self.op, b)
        return self._or_else(*_in_chunks(iterate, arrays, b), direct, b)

    def _or_else(self, found: Any, report: Report, direct: Any, b: Array, *args: Any) -> Any:
        """`(found, report)`, or if the iteration is what failed, `direct(op, b, *args)`."""
        if not self.falls_back:
            return found, report
        failed = (report.status != 0) & (self.status() == 0) & ~non_finite(b)
        found, last = if_needed(failed, (found, report), direct, constant(self.op), b, *args)
        return found, last._replace(steps=report.steps)


def _in_chunks(iterate: Callable[[Array], Any], arrays: int, b: Array) -> tuple[Array, Report]:
    """`iterate(b)`, on as many columns at a time as keep its `arrays` within the memory limit."""
    (n, k), column = b.shape, arrays * len(b) * b.dtype.itemsize
    if jax.export.is_symbolic_dim(k):
        return iterate(b)
    chunks = -(-k // max(MAX_BYTES // column, 1))
    if chunks <= 1:
        x, report = iterate(b)
        return x, report.after(watch(b, k * column, "an iteration's vectors"))
    parts = jnp.pad(b, ((0, 0), (0, -k % chunks))).reshape(n, chunks, -1).swapaxes(0, 1)
    x, reports = jax.lax.map(iterate, parts)
    return x.swapaxes(0, 1).reshape(n, -1)[:, :k], reports.worst()


def _by_lu(transposed: bool, op: Operator, b: Array) -> tuple[Array, Report]:
    a = op._dense().astype(b.dtype)
    return measured(LUFactor(a.T if transposed else a, whole=True), b)


def _dense_forms(op: Operator, y: Float[Array, "n k"]) -> tuple[Array, Array, Report]:
    """The quadratic forms take one substitution, and XLA drops the solution unless it is read."""
    found = CholeskyFactor(op._dense().astype(y.dtype), True).quadratic(y, False, False)
    return found.inv_quad, found.x, found.report


class CGFactor(_Iterative, SymmetricImplicit):
    """Solves by preconditioned CG, and a stochastic estimate of the log-determinant.

    `refusal` is the message to raise if a log-determinant is asked for without a key.
    """

    preconditioner: Preconditioner
    key: UInt32[Array, " _"] | None
    outcome: Int[Array, ""]
    solver: CG = eqx.field(static=True)
    refusal: str = eqx.field(static=True)
    key_kind: Any = eqx.field(static=True)

    def __init__(
        self,
        op: Operator,
        solver: CG,
        key: PRNGKeyArray | None,
        dtype: Any,
        refusal: str,
        falls_back: bool = False,
    ) -> None:
        self.size, self.op = op.matrix_shape[0], op
        self.solver, self.refusal, self.falls_back = solver, refusal, falls_back
        self.key, self.key_kind = stored_key(key)
        op = constant(op)
        self.preconditioner = Preconditioner(op, solver.rank, dtype, neighbors=solver.rank is None)
        checks = []
        if op._has_cheap_entries:
            diagonal = op._diagonal()
            worst = largest(jnp.where(jnp.isfinite(diagonal), diagonal <= 0, 2))  # In one pass.
            checks += [(worst == 2, Status.NON_FINITE), (worst == 1, Status.NOT_POSITIVE)]
        if not op.is_symmetric:
            checks.append((_is_asymmetric(op, dtype), Status.NOT_SYMMETRIC))
        size = stored_bytes(self.preconditioner) + self.method().working_bytes
        self.outcome = first_failure(*checks) + watch(op, size, "CG and its preconditioner")

    def method(self) -> Method:
        w, columns = self.preconditioner.w, 1 if self.key is None else 1 + self.solver.probes
        rank, step = w.shape[-2], product_flops(self.op) + 8 * w.shape[-2] * self.size * columns
        name = f"CG with a preconditioner of rank {rank:,}, costed at {_TYPICAL_STEPS} steps"
        name += "" if self.key is None else f", and {self.solver.probes} probes for a logdet"
        name += "; if that fails, Cholesky" if self.falls_back else ""
        flops = 2 * self.size * rank**2 + _TYPICAL_STEPS * step
        return Method(name, flops, _WORKING_ARRAYS * self.size * columns * w.dtype.itemsize)

    def status(self) -> Int[Array, ""]:
        return self.outcome

    def _iterate(self, b: Float[Array, "n k"], logdet: bool) -> Solution:
        fixed = constant(self)
        tolerance = Tolerance.of(self.solver.rtol, b.dtype, logdet)
        found = conjugate_gradients(
            lambda v, when: exact(fixed.op, when)._matmul(v),
            fixed.preconditioner.solve,
            constant(b),
            tolerance,
            step_limit(self.op, self.solver, self.falls_back),
        )
        return found._replace(report=found.report.after(self.outcome))

    def run(self, b: Float[Array, "n k"], transposed: bool) -> tuple[Float[Array, "n k"], Report]:
        def iterate(b: Array) -> tuple[Array, Report]:
            found = self._iterate(b, logdet=False)
            return found.x, found.report

        return self._solved(iterate, _WORKING_ARRAYS, by_cholesky, b)

    def logdet(self, throw: bool) -> tuple[Float[Array, ""], Report]:
        found = self.quadratic(jnp.zeros((self.size, 0), self.preconditioner.w.dtype), True, throw)
        return found.logdet, found.report

    def quadratic(self, y: Float[Array, "n k"], logdet: bool, throw: bool) -> Quadratic:
        """Run CG once, on `y` and on random probes together.

        In `log det A = log det P + tr log(P^-½ A P^-½)`, the first term is exact, so the probes
        estimate only the second. The split follows Wenger and others (2022), "Preconditioning for
        scalable Gaussian process hyperparameter optimization".
        """
        if not logdet and self.is_direct_for(y.shape[1]):
            nothing = jnp.zeros(y.shape[1], y.dtype), jnp.zeros_like(y), Report.exact(0, y.dtype)
            given = constant((self.op, y))
            values, x, report = if_needed(jnp.asarray(True), nothing, _dense_forms, *given)
            values = forms(self, y, x, x[:, :0], values, throw=throw)
            return self._with_logdet(values, x, report, logdet, throw)
        if not logdet:
            return super().quadratic(y, logdet, throw)
        if self.key is None:
            raise TooLargeError(self.refusal)
        (n, k), probes = y.shape, self.solver.probes
        if k > probes and _WORKING_ARRAYS * stored_bytes(y) > MAX_BYTES:
            return super().quadratic(y, logdet, throw)  # In chunks, and the probes by themselves.
        preconditioner = constant(self.preconditioner)
        key = typed_key(self.key, self.key_kind)
        # The same signs as in their own shape, whose short rows LLVM would unroll.
        signs = jax.random.rademacher(key, (n * probes,), y.dtype).reshape(n, probes)
        b = jnp.concatenate([y, preconditioner.color(signs)], axis=1)
        x, partners, mean_log, drift, report = self._iterate(b, logdet=True)

        traces = float(n) * mean_log[k:]
        report = report.then(self._error_bar(traces, [part[k:] for part in drift]))
        found = x, partners, preconditioner.logdet + traces.mean()
        (x, partners, value), report = self._or_else(found, report, dense_pass, constant(y), signs)
        values = jnp.concatenate([jnp.sum(constant(y) * x[:, :k], axis=0), jnp.zeros_like(traces)])
        values = forms(self, b, x, partners[:, k:], values, throw=throw)
        return Quadratic(values[:k], value + values[k:].mean(), x[:, :k], report)

    def _error_bar(self, traces: Float[Array, " p"], drift: list[Float[Array, " p"]]) -> Report:
        """The report on an estimate: its sampling error, its bias, and the rounding of `det P`."""
        preconditioner, eps = constant(self.preconditioner), jnp.finfo(traces.dtype).eps
        sampling, (first, second, size) = _sampling_error(traces), map(jnp.mean, drift)
        bias = (jnp.abs(first) + second) / 2
        gram = jnp.sum(preconditioner.w**2)  # Rounding `W Wᵀ` moves its least eigenvalues.
        rounding = eps * (jnp.abs(preconditioner.logdet) + self.size + gram)
        asked_for = Tolerance.of(self.solver.rtol, traces.dtype, True).aim ** 2 * size
        allowed = jnp.maximum(sampling, _BIAS_A_ROW * self.size) + asked_for
        report = Report.exact(first_failure((~(bias <= allowed), Status.BIASED)), traces.dtype)
        return report._replace(stderr=jnp.hypot(sampling, bias + rounding))


def _sampling_error(traces: Float[Array, " p"]) -> Float[Array, ""]:
    """The standard error of the mean, widened so that two of them cover it.

    A few probes give a noisy variance, for which Student's t would add about `1.2 / (count - 1)`.
    Where the preconditioner misses only a few directions, the traces are also skewed, at worst as a
    squared normal is. In simulations, 15 probes then cover 93%, and 97% where they are normal.
    """
    count, gaps = len(traces), traces - traces.mean()
    spread = jnp.sqrt(jnp.mean(gaps**2))
    skew = jnp.mean((gaps / jnp.where(spread > 0, spread, 1)) ** 3)
    return spread / math.sqrt(count - 1) * (1 + 2.2 / (count - 1) + abs(skew) / math.sqrt(count))


def _is_asymmetric(op: Operator, dtype: Any) -> Array:
    pair = jax.random.normal(jax.random.key(0), (op.matrix_shape[0], 2), dtype)
    products = op._matmul(pair)
    gram = pair.T @ products
    return jnp.abs(gram[0, 1] - gram[1, 0]) > jnp.finfo(dtype).eps ** 0.5 * jnp.linalg.norm(
        products
    )


class GMRESFactor(_Iterative):
    """Solves by GMRES. It has no log-determinant, and raises `refusal` if asked for one."""

    solver: GMRES = eqx.field(static=True)
    refusal: str = eqx.field(static=True)

    def method(self) -> Method:
        basis = self.size * min(self.solver.restart, self.size)
        flops = _TYPICAL_STEPS * (product_flops(self.op) + 8 * basis)
        name = f"GMRES, costed at {_TYPICAL_STEPS} steps"
        name += "; if that fails, LU" if self.falls_back else ""
        return Method(name, flops, basis * np.dtype(self.op.dtype).itemsize)

    def status(self) -> Int[Array, ""]:
        return first_failure()

    def run(self, b: Float[Array, "n k"], transposed: bool) -> tuple[Float[Array, "n k"], Report]:
        solver, tolerance = self.solver, Tolerance.of(self.solver.rtol, b.dtype)
        # The diagonal preconditions from the right, which leaves the residual the true one.
        d = self.op._diagonal().astype(b.dtype)[:, None] if is_sparse(self.op) else 1
        d = jnp.where(d == 0, 1, d)

        def product(op: Operator) -> Callable[[Array], Array]:
            return lambda v: (op._rmatmul if transposed else op._matmul)(v / d)

        def iterate(b: Array) -> tuple[Array, Report]:
            limits = tolerance, solver.max_steps, solver.restart
            x, report = gmres(product(self.op), product(exact(self.op)), b, *limits)
            return x / d, report

        arrays = min(solver.restart, self.size) + _WORKING_ARRAYS
        return self._solved(iterate, arrays, functools.partial(_by_lu, transposed), b)

    def logdet(self, throw: bool) -> tuple[Float[Array, ""], Report]:
        raise TooLargeError(self.refusal)

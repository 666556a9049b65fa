"""CG as a factor, with its stochastic log-determinant."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from structops._core.arrays import MAX_BYTES, TooLargeError, stored_bytes
from structops._core.derivatives import constant
from structops._core.errors import any_over_vmap
from structops._core.folds import largest
from structops.linalg._numerics.krylov.cg import Byproducts, conjugate_gradients
from structops.linalg._numerics.krylov.nystrom import Preconditioner
from structops.linalg._numerics.norms import Tolerance
from structops.linalg._numerics.traces import sampling_error
from structops.linalg._protocol.factor import Factor, Found, Method, Quadratic, product_flops
from structops.linalg._protocol.plan import Plan
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._protocol.solvers import CG
from structops.linalg._safeguards.check import Rounding, check_iteration
from structops.linalg._safeguards.derivatives import forms
from structops.linalg._safeguards.fallback import or_else, stored_key, typed_key
from structops.linalg._safeguards.memory import watch
from structops.linalg._safeguards.verdicts import entries_differ, is_asymmetric, is_only_declared
from structops.linalg._structures.iterative.dense_pass import dense_pass
from structops.linalg._structures.iterative.factor import TYPICAL_STEPS, WORKING_ARRAYS, Iterative
from structops.linalg._structures.iterative.preconditioner import (
    Given,
    deferred_rank,
    preconditioner_for,
)
from structops.operators._base import Operator
from structops.operators._exact import exact
from structops.operators._matrices.derivative import linearized
from structops.operators._recognition.sparse import is_sparse

_LEAST_STEPS = 200  # CG gives way to Cholesky no sooner than this.

# An estimate fails where rounding may bias it by more than both its sampling error and this for
# each row. Its gradient, which has no error bar, would then be biased too.
_BIAS_A_ROW = 0.002


def step_limit(op: Operator, solver: CG, falls_back: bool) -> int:
    """Where there is a fallback, CG stops once it has done several times the fallback's work."""
    if not falls_back:
        return solver.max_steps
    steps = int(len(op) ** 3 / (product_flops(op) + len(op)))
    return min(max(steps, _LEAST_STEPS), solver.max_steps)


class CGFactor(Iterative):
    """Solves by preconditioned CG, and a stochastic estimate of the log-determinant.

    `refusal` is the message to raise if a log-determinant is asked for without a key. With a
    `deferred` rank, a solve builds that preconditioner only if it is slow with the plain one.
    """

    preconditioner: Preconditioner | Given
    key: UInt32[Array, " _"] | None
    outcome: Int[Array, ""]
    solver: CG = eqx.field(static=True)
    refusal: str = eqx.field(static=True)
    key_kind: Any = eqx.field(static=True)
    deferred: int = eqx.field(static=True)
    precision: np.dtype = eqx.field(static=True)

    def __init__(self, op: Operator, solver: CG, plan: Plan, refusal: str) -> None:
        self.size, self.op, self.precision = len(op), op, plan.dtype
        self.solver, self.refusal, self.deferred = solver.settings(), refusal, 0
        self.key, self.key_kind = stored_key(plan.key)
        op, dtype, rank, checks = constant(op), plan.dtype, solver.rank, []
        if solver.preconditioner is not None:
            self.preconditioner = Given(solver.preconditioner, op, plan, for_cg=True)
            checks.append((self.preconditioner.outcome != 0, Status.BAD_PRECONDITIONER))
        else:
            later = deferred_rank(op) if rank is None and plan.key is None else 0
            if later and solver.truncate:  # Its few steps would never repay the building.
                rank = 0
            elif later > plan.columns and not plan.logdet:
                rank, self.deferred = 0, later
            self.preconditioner = preconditioner_for(op, rank, dtype, neighbors=rank != 0)
        if op._has_cheap_entries and not (solver.truncate and plan.key is None):
            diagonal = op._diagonal()
            worst = largest(jnp.where(jnp.isfinite(diagonal), diagonal <= 0, 2))  # In one pass.
            checks += [(worst == 2, Status.NON_FINITE), (worst == 1, Status.NOT_POSITIVE)]
        if not op.is_symmetric:
            checks.append((is_asymmetric(op, dtype), Status.NOT_SYMMETRIC))
        elif op._has_cheap_entries and is_only_declared(op):
            rows = np.arange(self.size)  # Each is tried with the next, and with one at random.
            columns = np.append(np.roll(rows, 1), np.random.default_rng(0).permutation(rows))
            checks.append((entries_differ(op, np.tile(rows, 2), columns), Status.NOT_SYMMETRIC))
        size = stored_bytes(self.preconditioner) + self.method().working_bytes
        self.outcome = first_failure(*checks) + watch(op, size, "CG and its preconditioner")

    def method(self) -> Method:
        rank, columns = self._rank, 1 if self.key is None else 1 + self.solver.probes
        step = product_flops(self.op) + 8 * rank * self.size * columns
        name = f"CG with a preconditioner of rank {rank or self.deferred:,}"
        if isinstance(self.preconditioner, Given):
            name = "CG with the given preconditioner"
        name += " only if it is slow without" if self.deferred else ""
        name += f", costed at {TYPICAL_STEPS} steps"
        name += "" if self.key is None else f", and {self.solver.probes} probes for a logdet"
        flops = 2 * self.size * rank**2 + TYPICAL_STEPS * step
        return Method(name, flops, WORKING_ARRAYS * self.size * columns * self.precision.itemsize)

    @property
    def _rank(self) -> int:
        return 0 if isinstance(self.preconditioner, Given) else self.preconditioner.w.shape[-2]

    def _rounding(self) -> Rounding:
        return Rounding(self.outcome)

    def _pass(
        self, op: Operator, preconditioner: Any, b: Array, logdet: bool, **options: Any
    ) -> tuple[Array, Byproducts, Report]:
        """One run, on constants. That for a log-determinant is never truncated."""
        tolerance = Tolerance.of(self.solver.rtol, b.dtype, logdet)
        truncate = self.solver.truncate and not logdet
        found, byproducts = conjugate_gradients(
            lambda v, when: exact(op, when)._matmul(v),
            preconditioner.solve,
            b,
            tolerance.aim,
            step_limit(self.op, self.solver, self.fallback is not None),
            truncate=truncate,
            **options,
        )
        report = check_iteration(found, tolerance, truncate)
        if isinstance(preconditioner, Given):
            misled = found.indefinite_preconditioner
            report = report.after(first_failure((misled, Status.BAD_PRECONDITIONER)))
        return found.x, byproducts, report.after(self.outcome)

    def _iterate(
        self, op: Operator, b: Float[Array, "n k"], transposed: bool, guess: Array | None
    ) -> Found:
        own, k = self.preconditioner, b.shape[1]
        # The user's preconditioner may have any scale, and the identity knows nothing of `op`'s.
        has_scale = not isinstance(own, Given) and bool(
            self._rank or op._has_cheap_entries or is_sparse(op)
        )
        cost = -(-self.deferred // (1 if jax.export.is_symbolic_dim(k) else max(k, 1)))
        options = {"guess": guess, "for_forms": has_scale, "patience": cost or None}
        x, _, report = self._pass(op, own, b, False, **options)
        if not self.deferred:
            return x, report

        def again() -> Found:
            built = preconditioner_for(op, self.deferred, b.dtype, neighbors=False)
            better, _, last = self._pass(op, built, b, False, guess=x)
            last = last._replace(steps=jnp.maximum(last.steps, report.steps))
            return jax.tree.map(lambda *pair: jnp.where(slow, *pair), (better, last), (x, report))

        slow = report.status == Status.NOT_CONVERGED
        return jax.lax.cond(any_over_vmap(slow), again, lambda: (x, report))

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        found = self.quadratic(jnp.zeros((self.size, 0), self.precision), True)
        return found.logdet, found.report

    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        """Run CG once, on `y` and on random probes together.

        In `log det A = log det P + tr log(P^-½ A P^-½)`, the first term is exact, so the probes
        estimate only the second. The split follows Wenger and others (2022), "Preconditioning for
        scalable Gaussian process hyperparameter optimization".
        """
        if not logdet and self.is_direct_for(y.shape[1]):
            like = jnp.zeros(y.shape[1], y.dtype), jnp.zeros(y.shape, y.dtype)
            (values, x), report = constant(self)._at_once(like, _dense_forms, constant(y))
            return self._with_logdet(forms(self, y, x, x[:, :0], values), x, report, logdet)
        if not logdet:
            return self._symmetric_quadratic(y, logdet)
        if self.key is None:
            raise TooLargeError(self.refusal)
        (n, k), probes = y.shape, self.solver.probes
        if k > probes and WORKING_ARRAYS * stored_bytes(y) > MAX_BYTES:
            return self._symmetric_quadratic(y, logdet)  # In chunks, and the probes by themselves.
        preconditioner = constant(self.preconditioner)
        key = typed_key(self.key, self.key_kind)
        # The same signs as in their own shape, whose short rows LLVM would unroll.
        signs = jax.random.rademacher(key, (n * probes,), y.dtype).reshape(n, probes)
        b = jnp.concatenate([y, preconditioner.color(signs)], axis=1)
        ready = linearized(constant(self.op))
        x, (partners, mean_log, drift), report = self._pass(
            ready, preconditioner, constant(b), True
        )

        traces = float(n) * mean_log[k:]
        report = report.then(self._error_bar(traces, [part[k:] for part in drift]))
        found = x, partners, preconditioner.logdet + traces.mean()
        if self.fallback is not None:
            op, fixed = constant((self.op, y))
            failed = self._has_failed(report, fixed)
            found, report = or_else(failed, found, report, dense_pass, op, fixed, signs)
        x, partners, value = found
        values = jnp.concatenate([jnp.sum(constant(y) * x[:, :k], axis=0), jnp.zeros_like(traces)])
        values = forms(self, b, x, partners[:, k:], values)
        return Quadratic(values[:k], value + values[k:].mean(), x[:, :k], report)

    def _error_bar(self, traces: Float[Array, " p"], drift: list[Float[Array, " p"]]) -> Report:
        """The report on an estimate: its sampling error, its bias, and the rounding of `det P`."""
        preconditioner, eps = constant(self.preconditioner), jnp.finfo(traces.dtype).eps
        sampling, (first, second, size) = sampling_error(traces), map(jnp.mean, drift)
        bias = (jnp.abs(first) + second) / 2
        # Rounding `W Wᵀ` moves its least eigenvalues.
        gram = jnp.sum(preconditioner.w**2) if self._rank else 0
        rounding = eps * (jnp.abs(preconditioner.logdet) + self.size + gram)
        asked_for = Tolerance.of(self.solver.rtol, traces.dtype, True).aim ** 2 * size
        allowed = jnp.maximum(sampling, _BIAS_A_ROW * self.size) + asked_for
        report = Report.exact(first_failure((~(bias <= allowed), Status.BIASED)), traces.dtype)
        return report._replace(stderr=jnp.hypot(sampling, bias + rounding))


def _dense_forms(factor: Factor, y: Float[Array, "n k"]) -> tuple[Any, Report]:
    """The quadratic forms take one substitution, and XLA drops the solution unless it is read."""
    found = factor.quadratic(y, False)
    return (found.inv_quad, found.x), found.report

"""CG as a factor, with its stochastic log-determinant."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from structops._core.arrays import MAX_BYTES, TooLargeError, stored_bytes
from structops._core.derivatives import constant
from structops._core.folds import largest
from structops.linalg._numerics.krylov.cg import Byproducts, conjugate_gradients
from structops.linalg._numerics.krylov.nystrom import Preconditioner
from structops.linalg._numerics.norms import Tolerance
from structops.linalg._protocol.factor import Factor, Found, Method, Quadratic, product_flops
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._protocol.solvers import CG
from structops.linalg._safeguards.check import Rounding, check_iteration
from structops.linalg._safeguards.derivatives import forms
from structops.linalg._safeguards.fallback import or_else, stored_key, typed_key
from structops.linalg._safeguards.memory import watch
from structops.linalg._safeguards.verdicts import is_asymmetric
from structops.linalg._structures.iterative.dense_pass import dense_pass
from structops.linalg._structures.iterative.factor import TYPICAL_STEPS, WORKING_ARRAYS, Iterative
from structops.linalg._structures.iterative.preconditioner import preconditioner_for
from structops.operators._base import Operator
from structops.operators._exact import exact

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
    ) -> None:
        self.size, self.op = op.matrix_shape[0], op
        self.solver, self.refusal = solver, refusal
        self.key, self.key_kind = stored_key(key)
        op = constant(op)
        self.preconditioner = preconditioner_for(op, solver.rank, dtype, neighbors=solver.rank != 0)
        checks = []
        if op._has_cheap_entries:
            diagonal = op._diagonal()
            worst = largest(jnp.where(jnp.isfinite(diagonal), diagonal <= 0, 2))  # In one pass.
            checks += [(worst == 2, Status.NON_FINITE), (worst == 1, Status.NOT_POSITIVE)]
        if not op.is_symmetric:
            checks.append((is_asymmetric(op, dtype), Status.NOT_SYMMETRIC))
        size = stored_bytes(self.preconditioner) + self.method().working_bytes
        self.outcome = first_failure(*checks) + watch(op, size, "CG and its preconditioner")

    def method(self) -> Method:
        w, columns = self.preconditioner.w, 1 if self.key is None else 1 + self.solver.probes
        rank, step = w.shape[-2], product_flops(self.op) + 8 * w.shape[-2] * self.size * columns
        name = f"CG with a preconditioner of rank {rank:,}, costed at {TYPICAL_STEPS} steps"
        name += "" if self.key is None else f", and {self.solver.probes} probes for a logdet"
        flops = 2 * self.size * rank**2 + TYPICAL_STEPS * step
        return Method(name, flops, WORKING_ARRAYS * self.size * columns * w.dtype.itemsize)

    def _rounding(self) -> Rounding:
        return Rounding(self.outcome)

    def _pass(self, b: Float[Array, "n k"], logdet: bool) -> tuple[Array, Byproducts, Report]:
        fixed = constant(self)
        tolerance = Tolerance.of(self.solver.rtol, b.dtype, logdet)
        found, byproducts = conjugate_gradients(
            lambda v, when: exact(fixed.op, when)._matmul(v),
            fixed.preconditioner.solve,
            constant(b),
            tolerance.aim,
            step_limit(self.op, self.solver, self.fallback is not None),
        )
        return found.x, byproducts, check_iteration(found, tolerance).after(self.outcome)

    def _iterate(self, b: Float[Array, "n k"], transposed: bool) -> Found:
        return self._pass(b, logdet=False)[::2]

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        found = self.quadratic(jnp.zeros((self.size, 0), self.preconditioner.w.dtype), True)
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
        x, (partners, mean_log, drift), report = self._pass(b, logdet=True)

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


def _dense_forms(factor: Factor, y: Float[Array, "n k"]) -> tuple[Any, Report]:
    """The quadratic forms take one substitution, and XLA drops the solution unless it is read."""
    found = factor.quadratic(y, False)
    return (found.inv_quad, found.x), found.report

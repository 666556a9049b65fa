"""Sums of Toeplitz matrices and a diagonal: iterations on a circulant, and Durbin's logdet."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structops._core.arrays import TooLargeError, full_precision
from structops._core.derivatives import constant
from structops.linalg._numerics.krylov.cg import conjugate_gradients
from structops.linalg._numerics.krylov.gmres import gmres
from structops.linalg._numerics.norms import Tolerance, non_finite
from structops.linalg._protocol.factor import Factor, Found, Method, Quadratic
from structops.linalg._protocol.plan import CROSSOVER, Plan, Rule
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._protocol.view import View
from structops.linalg._safeguards.check import Rounding, check_iteration
from structops.linalg._safeguards.derivatives import solution
from structops.linalg._safeguards.fallback import if_needed, is_curable
from structops.linalg._safeguards.verdicts import error_bar
from structops.linalg._structures.iterative.factor import TYPICAL_STEPS, WORKING_ARRAYS, Iterative
from structops.linalg._structures.toeplitz import methods
from structops.operators._base import Operator
from structops.operators._composites.scaled import diagonal_values, unscale, unscaled
from structops.operators._composites.sum import split_diagonal
from structops.operators._matrices.toeplitz import Toeplitz

DENSE_SIZE = CROSSOVER // 2  # Up to this size a dense method takes a few milliseconds.
_LONGEST = 2**17  # Durbin's recursion is quadratic, so past this a key asks for an estimate.
_STEPS, _RESTART = 300, 40
_DOUBTFUL_A_ROW = 0.05  # A logdet that rounding may move by more than this a row is refused.


def _parts(op: Operator, dtype: np.dtype) -> tuple[Float[Array, " 2n-1"], Float[Array, "*n"]]:
    """The diagonals of the Toeplitz terms together, and the values of the diagonal term."""
    terms, diagonal = split_diagonal(op)
    pairs: Any = map(unscale, terms)
    diagonals = sum(scale.astype(dtype) * core._diagonals.astype(dtype) for scale, core in pairs)
    shift = jnp.zeros(()) if diagonal is None else diagonal_values(diagonal)
    return diagonals, shift.astype(dtype)  # type: ignore[return-value]


def _column(op: Operator, dtype: np.dtype) -> Float[Array, " n"]:
    """The first column of a symmetric `op` whose diagonal is constant."""
    (diagonals, shift), n = _parts(op, dtype), len(op)
    return (diagonals[n - 1 :] / 2 + diagonals[n - 1 :: -1] / 2).at[0].add(shift)


def _iterated(
    op: Operator, b: Array, guess: Array | None, transposed: bool, definite: bool
) -> Found:
    """By CG if the matrix is taken to be `definite`, and else by GMRES."""
    (diagonals, shift), n = _parts(op, b.dtype), len(b)
    diagonals, tolerance = diagonals[::-1] if transposed else diagonals, Tolerance.of(None, b.dtype)
    multiply, shift = methods.product(diagonals), shift[..., None]
    product = lambda x, _=None: multiply(x) + shift * x
    usual, scale = jnp.median(shift) if shift.ndim > 1 else shift[0], jnp.ones((), b.dtype)
    if shift.ndim > 1:  # A row that has far more on its diagonal, as a masked one does, is scaled.
        own = jnp.abs(diagonals[n - 1]) + jnp.abs(usual)
        scale = jnp.sqrt(jnp.where(jnp.abs(shift) > own, own / jnp.abs(shift), 1))
    circulant = methods.preconditioner(diagonals.at[n - 1].add(usual), definite)
    precondition = lambda r: scale * circulant(scale * r)
    if definite:
        found = conjugate_gradients(product, precondition, b, tolerance.aim, _STEPS, guess=guess)[0]
    else:
        found = gmres(product, product, precondition, b, tolerance.aim, _STEPS, _RESTART, guess)
    return found.x, check_iteration(found, tolerance)


class ToeplitzFactor(Iterative):
    """It keeps nothing but `op`, since its preparation is two transforms.

    `refusal` is the message to raise for a log-determinant, if it has none.
    """

    _dtype: np.dtype = eqx.field(static=True)
    with_logdet: bool = eqx.field(static=True)  # Whether the call asks for one.
    refusal: str = eqx.field(static=True)

    @property
    def _strong_dtype(self) -> np.dtype:
        return self._dtype

    @property
    def _has_dense_fallback(self) -> bool:
        return self.fallback is not None and not self.fallback.iterates

    def method(self) -> Method:
        name = "CG" if self.op.is_psd else "CG or GMRES" if self.op.is_symmetric else "GMRES"
        name = f"Toeplitz: {name} on a circulant, costed at {TYPICAL_STEPS} steps"
        flops = TYPICAL_STEPS * 15 * self.size * np.log2(2 * self.size)
        if self.with_logdet:
            name, flops = f"{name}, and Durbin's recursion", flops + 4 * self.size**2
        return Method(name, flops, self._arrays * self.size * self._dtype.itemsize)

    @property
    def _arrays(self) -> int:
        return 2 * WORKING_ARRAYS + (0 if self.op.is_psd else _RESTART)

    def is_direct_for(self, columns: int) -> bool:
        return self._has_dense_fallback and super().is_direct_for(columns)

    def _rounding(self) -> Rounding:
        diagonals, shift = _parts(constant(self.op), self._dtype)
        gaps = jnp.abs(diagonals - diagonals[::-1]) > 1e-3 * jnp.max(jnp.abs(diagonals))
        checks = [(non_finite(diagonals, shift), Status.NON_FINITE)]
        checks += [(gaps.any(), Status.NOT_SYMMETRIC)] if self.op.is_symmetric else []
        return Rounding(first_failure(*checks))

    def _iterate(self, op: Operator, b: Array, transposed: bool, guess: Array | None) -> Found:
        x, report = first = _iterated(op, b, guess, transposed, op.is_symmetric)
        if op.is_symmetric and not op.is_psd:
            again = lambda op, b: _iterated(op, b, None, transposed, False)
            x, report = if_needed(report.status != 0, first, again, op, b)
        return x, report.after(self.status())

    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        return (self._symmetric_quadratic if self.op.is_symmetric else super().quadratic)(y, logdet)

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        if self.refusal:
            raise TooLargeError(self.refusal)
        n, column = self.size, _column(constant(self.op), self._dtype)
        value, first = methods.durbin(column / column[0])
        # The same rounding meets every row, so it adds up to about `eps` times the inverse's trace.
        trace = jnp.sum((n - 2 * jnp.arange(n, dtype=first.dtype)) * first * (first / first[0]))
        stderr = error_bar(0, 2 * jnp.finfo(first.dtype).eps * jnp.abs(trace), n)
        doubt = stderr > (0 if self._has_dense_fallback else _DOUBTFUL_A_ROW * n)
        value += n * jnp.log(column[0] if self.op.is_psd else jnp.abs(column[0]))
        report = Report.exact(self.status(), self._dtype)._replace(stderr=stderr)
        report = report.unless(doubt | non_finite(value, first), Status.NOT_POSITIVE)
        good = report.status == 0
        first = jnp.where(good, first / column[0], jnp.eye(1, n, dtype=first.dtype)[0])
        value = _with_gradient(self, jnp.where(good, value, 0), first)
        if not self._has_dense_fallback:
            return value, report
        return self._or_else(value, report, lambda f: f.logdet(), failed=is_curable(report.status))


@eqx.filter_custom_jvp
def _with_gradient(factor: Any, value: Array, first: Array) -> Array:
    """The log-determinant `value`, with derivatives from the `first` column of the inverse."""
    return value


@_with_gradient.def_jvp
@full_precision
def _with_gradient_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    factor, _, first = primals
    unit = jnp.eye(len(first), 1, dtype=first.dtype)
    first = solution(factor, unit, first[:, None], None)[:, 0]
    sums = methods.inverse_sums(first) * (2 - unit[:, 0])
    column = lambda op: _column(op, first.dtype)
    change = eqx.filter_jvp(column, (factor.op,), (tangents[0].op,))[1]
    return _with_gradient(*primals), jnp.sum(sums * change)


def _factor(view: View, plan: Plan) -> Factor | None:
    op, excess = view.op, plan.excess(view.op)
    if plan.solver is not None or (len(op) <= DENSE_SIZE and not excess):
        return None
    has_logdet = op.is_symmetric and (view.diagonal is None or view.shift is not None)
    estimates = plan.key is not None and op.is_psd and not (has_logdet and len(op) <= _LONGEST)
    if (plan.logdet or plan.kept) and (estimates or not (has_logdet or excess)):
        return None
    remedy = "so.Cholesky(max_bytes=...), or" if op.is_psd else "so.LU(max_bytes=...), or"
    remedy += "" if op.is_psd else " if it is positive definite, wrap it in so.psd and pass"
    refusal = (
        "An exact logdet is refused: a Toeplitz matrix has one in linear memory only if it is "
        f"symmetric with a constant diagonal, and {excess}. Pass solver={remedy} key= for a "
        "stochastic estimate."
    )
    factor = ToeplitzFactor(
        len(op), op, np.dtype(plan.dtype), plan.logdet and has_logdet, "" if has_logdet else refusal
    )
    return factor.with_fallback(plan.fallback(op, iterate=True))


def _applies(view: View) -> bool:
    return view.is_a(Operator) and all(isinstance(unscaled(t), Toeplitz) for t in view.terms)


RULE = Rule(_applies, _factor)

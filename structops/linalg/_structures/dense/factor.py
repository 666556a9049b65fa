"""Cholesky and LU of a stored matrix."""

import abc
import functools
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from structops._core.arrays import full_precision
from structops._core.derivatives import constant
from structops._core.errors import any_over_vmap
from structops._core.folds import any_true, diagonal, largest, rough_sum
from structops.linalg._numerics import lapack
from structops.linalg._numerics.dense import flaws, known_cholesky, unit_scale
from structops.linalg._numerics.norms import non_finite, probe, rounding_level
from structops.linalg._protocol.factor import Method, Quadratic
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._protocol.solvers import Cholesky, Direct
from structops.linalg._safeguards.check import Residual, Rounding, check
from structops.linalg._safeguards.derivatives import forms
from structops.linalg._safeguards.guarded import Guarded
from structops.linalg._safeguards.verdicts import (
    definiteness,
    error_bar,
    is_mirrored,
    logdet_rounding,
    verdicts,
)
from structops.operators._base import Operator
from structops.operators._matrices.dense import Dense

_FINE_PIVOTS = 20  # Roundings for each row, under which a pivot counts as small.


class _Decomposition(Guarded):
    """A dense matrix, with factors that are constants."""

    op: Dense
    verdict: Int[Array, ""]
    value: Float[Array, ""]
    cause: ClassVar[Status]  # What it means to be singular to working precision.
    serves_singular: ClassVar[bool] = True

    @property
    def outcome(self) -> Int[Array, ""]:
        """The status for a caller that reads no report, and so can allow no doubt."""
        return jnp.where(self.verdict < 0, int(self.cause), self.verdict)

    def _rounding(self) -> Rounding:
        return Rounding(self.verdict, int(self.cause))

    @property
    @abc.abstractmethod
    def _pivots(self) -> Float[Array, " n"]:
        """The pivots of the equilibrated matrix."""

    @abc.abstractmethod
    def _probed(self) -> tuple[Float[Array, "n 1"], Float[Array, "n 1"]]:
        """A probe, and the equilibrated matrix's solution for it."""

    @abc.abstractmethod
    def _value(self) -> Float[Array, ""]:
        """The log-determinant, from the factors."""

    def edits(self) -> list[Array]:
        return [jnp.abs(self._value() - self.value) > 1e-4 * (self.size + jnp.abs(self.value))]

    def stderr(self, size: Any) -> Float[Array, ""]:
        """The error bar of the log-determinant, where so many rows are not padding."""
        (z, x), pivots = self._probed(), constant(self._pivots)
        rounding = logdet_rounding(self.verdict, rough_sum(1 / jnp.abs(pivots)), rough_sum(z * x))
        return error_bar(self.verdict, rounding, size)

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        report = Report.exact(self.status(), self.dtype)
        return _dense_logdet(self), report._replace(stderr=self.stderr(self.size))


@eqx.filter_custom_jvp
def _dense_logdet(factor: _Decomposition) -> Float[Array, ""]:
    return jnp.where(factor.status() == 0, factor.value, 0)


@_dense_logdet.def_jvp
@full_precision
def _dense_logdet_jvp(primals: Any, tangents: Any) -> tuple[Array, Array | None]:
    (factor,), d_a = primals, tangents[0].op.a
    if d_a is None:
        return _dense_logdet(factor), None
    eye = jnp.eye(factor.size, dtype=d_a.dtype)
    inverse = factor.solve_unjudged(eye)
    return _dense_logdet(factor), jnp.sum(inverse.T * d_a)


class CholeskyFactor(_Decomposition):
    lower: Float[Array, "n n"]
    cause: ClassVar[Status] = Status.NOT_POSITIVE

    def __init__(
        self, a: Float[Array, "n n"], declared_symmetric: bool, mirrored: bool = False
    ) -> None:
        """If `a` is `mirrored`, it is symmetric by construction."""
        self.size, self.op = len(a), Dense(a)
        a = constant(a)
        self.lower = lapack.cholesky(a, symmetric=mirrored)
        self.value = self._value()

        not_finite, not_symmetric = (
            (non_finite(a), False) if mirrored else flaws(a, declared_symmetric)
        )
        self.verdict = first_failure(
            (not_finite, Status.NON_FINITE),
            (not_symmetric, Status.NOT_SYMMETRIC),
            *self._definiteness(),
        )

    @property
    def _scale(self) -> Float[Array, "n 1"]:
        return unit_scale(constant(self.op.a))[:, None]

    def _probed(self) -> tuple[Float[Array, "n 1"], Float[Array, "n 1"]]:
        units, z = constant(self._scale), probe(self.size, self.lower.dtype)[:, None]
        return z, lapack.cholesky_solve(self.lower, z * units) * units

    def _value(self) -> Float[Array, ""]:
        return 2 * _log_product(diagonal(self.lower))

    def _definiteness(self) -> list[Any]:
        z, x = self._probed()
        return definiteness(rough_sum(z * x) / rough_sum(x * x), rounding_level(self.size, z.dtype))

    @property
    def _pivots(self) -> Float[Array, " n"]:
        return (diagonal(self.lower) / self._scale[:, 0]) ** 2

    def _units(self, transposed: bool) -> Float[Array, "n 1"]:
        return self._scale

    def _raw(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        return lapack.cholesky_solve(self.lower, b)

    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        """As `|L⁻¹ y|²`. The second substitution runs only for a derivative, or in doubt.

        The first one's rounding is biased, and a posterior variance is a difference that shows it
        once the pivots are small. There a form that comes without a logdet is `yᵀ x`.
        """
        fixed, b = constant((self, y))
        half = lapack.solve_triangular(fixed.lower, b)
        back = lambda: lapack.solve_triangular(fixed.lower, half, transposed=True)
        report = check(b, lambda: fixed._residual(b, back(), False), fixed._rounding())
        values = jnp.sum(half**2, axis=0)
        if not logdet:
            is_fine = fixed._pivots.min() < _FINE_PIVOTS * self.size * jnp.finfo(b.dtype).eps
            whole = lambda: jnp.where(is_fine, jnp.sum(b * back(), axis=0), values)
            values = jax.lax.cond(any_over_vmap(is_fine), whole, lambda: values)
        x, values = (jnp.where(self.verdict > 0, 0, v) for v in (back(), values))
        inv_quad = forms(self, y, x, x[:, :0], values)
        return self._with_logdet(inv_quad, x, report, logdet)

    def method(self) -> Method:
        return Method("Cholesky", self.size**3 / 3, self.size**2 * self.lower.dtype.itemsize)


def dense_cholesky(
    a: Float[Array, "n n"], declared_symmetric: bool
) -> tuple[Float[Array, "n n"], Int[Array, ""]]:
    """The lower factor of `a`, with derivatives, and its status. A failure gives the identity."""
    found = CholeskyFactor(a, declared_symmetric)
    lower = jnp.where(found.status() == 0, found.lower, jnp.eye(len(a), dtype=a.dtype))
    return known_cholesky(a, lower), found.status()


class LUFactor(_Decomposition):
    """The factors of `a / rows / columns`, scaled so that units can't pass for singularity."""

    factors: Float[Array, "n n"]
    order: Int[Array, " n"]
    rows: Float[Array, "n 1"]
    columns: Float[Array, "n 1"]
    cause: ClassVar[Status] = Status.SINGULAR

    def __init__(self, a: Float[Array, "n n"], margin: float = 2.0, whole: bool = False) -> None:
        """`a` is in doubt within `margin` times the rounding level.

        If it is a user's `whole` matrix and may be definite, then as with Cholesky only a breakdown
        refuses a solve in advance.
        """
        self.size, self.op = len(a), Dense(a)
        a = constant(a)
        self.rows = _power_of_two(largest(jnp.abs(a), axis=1))[:, None]
        self.columns = _power_of_two(largest(jnp.abs(a / self.rows), axis=0))[:, None]
        self.factors, self.order = lapack.lu(a / self.rows / self.columns.T)
        self.value = self._value()

        # One inverse iteration bounds the least singular value.
        _, x = self._probed()
        x = lapack.lu_solve(self.factors, x / jnp.sqrt(rough_sum(x * x)), True)
        growth = jnp.sqrt(rough_sum(x * x))
        level = rounding_level(len(a), a.dtype)
        least, floor = jnp.where(growth > 0, 1 / growth, 0), float(jnp.finfo(a.dtype).eps) / 2
        if whole:
            is_indefinite = flaws(a, True)[1] | any_true(diagonal(a) <= 0)
            least = jnp.where(is_indefinite | (least == 0), least, jnp.maximum(least, 2 * floor))
        self.verdict = first_failure(
            (non_finite(a), Status.NON_FINITE),
            *verdicts(least, (floor, level, margin * level), self.cause),
        )

    @property
    def _pivots(self) -> Float[Array, " n"]:
        return diagonal(self.factors)

    def _value(self) -> Float[Array, ""]:
        return _log_product(self._pivots, self.rows[:, 0], self.columns[:, 0])

    def _reordered(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return b.at[self.order].get(wrap_negative_indices=False)

    def _probed(self) -> tuple[Float[Array, "n 1"], Float[Array, "n 1"]]:
        z = probe(self.size, self.factors.dtype)[:, None]
        return z, lapack.lu_solve(self.factors, self._reordered(z), False)

    def _raw(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        before, after = (self.columns, self.rows) if transposed else (self.rows, self.columns)
        if transposed:
            x = lapack.lu_solve(self.factors, b / before, True)
            x = x.at[self.order].set(x, unique_indices=True, wrap_negative_indices=False)
        else:
            x = lapack.lu_solve(self.factors, self._reordered(b / before), False)
        return x / after

    def _units(self, transposed: bool) -> Float[Array, "n 1"]:
        return self.columns if transposed else self.rows

    def _residual(self, b: Array, x: Array, transposed: bool) -> Residual:
        """A row with few terms can round to zero by chance, so none is below a term's rounding."""
        found = super()._residual(b, x, transposed)
        floor = jnp.finfo(b.dtype).eps / 2 * jnp.abs(diagonal(self.op.a)[:, None] * x)
        return found._replace(values=jnp.maximum(jnp.abs(found.values), floor))

    def method(self) -> Method:
        return Method("LU", 2 * self.size**3 / 3, self.size**2 * self.factors.dtype.itemsize)


def _power_of_two(x: Array) -> Array:
    """A power of two near `x`, by which division is exact; 1 for 0."""
    info = jnp.finfo(x.dtype)
    bits = jax.lax.bitcast_convert_type(x, jnp.dtype(f"int{info.bits}")) & -(2**info.nmant)
    return jnp.where(x >= info.tiny, jax.lax.bitcast_convert_type(bits, x.dtype), 1)


def _log_product(*vectors: Array) -> Float[Array, ""]:
    return jnp.sum(functools.reduce(jnp.add, (jnp.log(jnp.abs(x)) for x in vectors)))


def dense_factor(op: Operator, solver: Direct, dtype: np.dtype, chained: bool) -> Any:
    """`op` by `solver`. See `Plan` for what it is to be `chained`."""
    a = op._dense().astype(dtype)
    if isinstance(solver, Cholesky):
        return CholeskyFactor(a, op.is_symmetric, is_mirrored(op))
    return LUFactor(a, whole=not chained)

"""Factors of one stored matrix: diagonal, triangular, Cholesky and LU."""

import abc
import functools
import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from structops._core.arrays import full_precision, own_settings
from structops._core.folds import any_true, diagonal, largest, rough_sum
from structops.linalg import _lapack
from structops.linalg._doubt import (
    definiteness,
    error_bar,
    judged,
    logdet_rounding,
    status_of,
    verdicts,
)
from structops.linalg._factors.base import (
    Factor,
    Implicit,
    Method,
    Quadratic,
    SymmetricImplicit,
    constant,
    forms,
    unless_failed,
)
from structops.linalg._krylov.tolerance import relative_norm
from structops.linalg._report import Report, Status, first_failure, non_finite
from structops.operators._base import Operator
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.triangular import Triangular

_AMPLIFICATION = 100  # The roundings that the terms of a difference may have gathered.


@jax.custom_jvp
@full_precision
def quotient(b: Array, d: Array) -> Array:
    """`b / d`, whose derivative does not square `d`, and so overflows only if it must."""
    return b / d


quotient.defjvps(*map(full_precision, (lambda t, x, b, d: t / d, lambda t, x, b, d: -(t * x) / d)))


def divisor_status(d: Float[Array, "..."], positive: bool) -> Int[Array, ""]:
    """Whether one can divide by `d`, and it is `positive` if it must be."""
    invalid, cause = (d <= 0, Status.NOT_POSITIVE) if positive else (d == 0, Status.SINGULAR)
    return first_failure((non_finite(d), Status.NON_FINITE), (any_true(invalid), cause))


class DiagonalFactor(Factor):
    """`d` is the diagonal, or its one value."""

    d: Float[Array, "*n"]
    positive: bool = eqx.field(static=True)

    @property
    def divisor(self) -> Float[Array, "*n"]:
        """With 1 for 0. It is a sum, so that a failure's gradient of NaN reaches `d`."""
        return self.d + (self.d == 0).astype(self.d.dtype)

    def method(self) -> Method:
        return Method("diagonal", self.size)

    def status(self) -> Int[Array, ""]:
        return divisor_status(self.d, self.positive)

    def solve(self, b: Float[Array, "n k"], throw: bool) -> tuple[Float[Array, "n k"], Report]:
        x = quotient(b, self.divisor[..., None].astype(b.dtype))
        return x, Report.exact(self.status(), b.dtype)

    def logdet(self, throw: bool) -> tuple[Float[Array, ""], Report]:
        logs = jnp.log(jnp.abs(self.divisor))
        value = logs.sum() if logs.ndim else float(self.size) * logs
        return value, Report.exact(self.status(), value.dtype)


class SingularFactor(DiagonalFactor):
    """The factor of a matrix whose structure makes it singular."""

    def __init__(self, size: int, dtype: Any, positive: bool) -> None:
        self.size, self.d, self.positive = size, jnp.zeros((), dtype), positive

    def method(self) -> Method:
        return Method("none: singular by its structure", 0)


class TriangularFactor(Implicit):
    op: Triangular

    def method(self) -> Method:
        return Method("triangular substitution", self.size**2)

    def status(self) -> Int[Array, ""]:
        return first_failure(
            (non_finite(self.op._dense()), Status.NON_FINITE),
            (jnp.any(jnp.diagonal(self.op.a) == 0), Status.SINGULAR),
        )

    def run(self, b: Float[Array, "n k"], transposed: bool) -> tuple[Float[Array, "n k"], Report]:
        x = _lapack.solve_triangular(self.op.a, b, lower=self.op.lower, transposed=transposed)
        return unless_failed(x, self.status()), Report.exact(self.status(), b.dtype)

    def logdet(self, throw: bool) -> tuple[Float[Array, ""], Report]:
        d = jnp.diagonal(self.op.a)
        return _log_product(jnp.where(d == 0, 1, d)), Report.exact(self.status(), self.dtype)


class _Decomposition(Implicit):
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

    def status(self) -> Int[Array, ""]:
        return status_of(self.verdict, int(self.cause))

    @property
    @abc.abstractmethod
    def _pivots(self) -> Float[Array, " n"]:
        """The pivots of the equilibrated matrix."""

    @abc.abstractmethod
    def _probed(self) -> tuple[Float[Array, "n 1"], Float[Array, "n 1"]]:
        """A probe, and the equilibrated matrix's solution for it."""

    def rounding(self) -> Float[Array, ""]:
        """The error of the log-determinant."""
        (z, x), pivots = self._probed(), constant(self._pivots)
        return logdet_rounding(self.verdict, jnp.sum(1 / jnp.abs(pivots)), jnp.sum(z * x))

    def logdet(self, throw: bool) -> tuple[Float[Array, ""], Report]:
        stderr = error_bar(self.verdict, self.rounding(), self.size)
        return _dense_logdet(self), Report.exact(self.status(), self.dtype)._replace(stderr=stderr)


@eqx.filter_custom_jvp
def _dense_logdet(factor: _Decomposition) -> Float[Array, ""]:
    return unless_failed(factor.value, factor.status())


@_dense_logdet.def_jvp
@full_precision
def _dense_logdet_jvp(primals: Any, tangents: Any) -> tuple[Array, Array | None]:
    (factor,), d_a = primals, tangents[0].op.a
    if d_a is None:
        return _dense_logdet(factor), None
    eye = jnp.eye(factor.size, dtype=d_a.dtype)
    inverse = factor.solve_unjudged(eye)
    return _dense_logdet(factor), jnp.sum(inverse.T * d_a)


class CholeskyFactor(_Decomposition, SymmetricImplicit):
    lower: Float[Array, "n n"]
    cause: ClassVar[Status] = Status.NOT_POSITIVE

    def __init__(self, a: Float[Array, "n n"], declared_symmetric: bool) -> None:
        self.size, self.op = len(a), Dense(a)
        a = constant(a)
        self.lower = _lapack.cholesky(a)
        self.value = 2 * _log_product(diagonal(self.lower))

        not_finite, not_symmetric = inspect(a, declared_symmetric)
        self.verdict = first_failure(
            (not_finite, Status.NON_FINITE),
            (not_symmetric, Status.NOT_SYMMETRIC),
            *self._definiteness(),
        )

    @property
    def _units(self) -> Float[Array, "n 1"]:
        return _unit_scale(constant(self.op.a))[:, None]

    def _probed(self) -> tuple[Float[Array, "n 1"], Float[Array, "n 1"]]:
        units, z = constant(self._units), probe(self.size, self.lower.dtype)[:, None]
        return z, _lapack.cholesky_solve(self.lower, z * units) * units

    def _definiteness(self) -> list[Any]:
        z, x = self._probed()
        return definiteness(jnp.sum(z * x) / jnp.sum(x * x), rounding_level(self.size, z.dtype))

    @property
    def _pivots(self) -> Float[Array, " n"]:
        return (diagonal(self.lower) / self._units[:, 0]) ** 2

    def run_unjudged(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        return jnp.where(self.verdict > 0, 0, self._substitute(b))

    def run(self, b: Float[Array, "n k"], transposed: bool) -> tuple[Float[Array, "n k"], Report]:
        x = self.run_unjudged(b, transposed)
        return x, judged(self.verdict, int(self.cause), b, lambda: self.op.a @ x, self._units)

    def _substitute(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return _lapack.cholesky_solve(self.lower, b)

    def quadratic(self, y: Float[Array, "n k"], logdet: bool, throw: bool) -> Quadratic:
        """As `|L⁻¹ y|²`. The second substitution runs only for a derivative, or in doubt."""
        fixed, b = constant((self, y))
        half = _lapack.solve_triangular(fixed.lower, b)
        back = lambda: _lapack.solve_triangular(fixed.lower, half, transposed=True)
        report = judged(self.verdict, int(self.cause), b, lambda: fixed.op.a @ back(), fixed._units)
        x, values = (jnp.where(self.verdict > 0, 0, v) for v in (back(), jnp.sum(half**2, axis=0)))
        inv_quad = forms(self, y, x, x[:, :0], values, throw=throw)
        return self._with_logdet(inv_quad, x, report, logdet, throw)

    def method(self) -> Method:
        return Method("Cholesky", self.size**3 / 3, self.size**2 * self.lower.dtype.itemsize)


def dense_cholesky(
    a: Float[Array, "n n"], declared_symmetric: bool
) -> tuple[Float[Array, "n n"], Int[Array, ""]]:
    """The lower factor of `a`, with derivatives, and its status. A failure gives the identity."""
    found = CholeskyFactor(a, declared_symmetric)
    lower = jnp.where(found.status() == 0, found.lower, jnp.eye(len(a), dtype=a.dtype))
    return _known_cholesky(a, lower), found.status()


@jax.custom_jvp
def _known_cholesky(a: Array, lower: Array) -> Array:
    return lower


@_known_cholesky.defjvp
def _known_cholesky_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """`L⁻¹ dA L⁻ᵀ` is the sum of the triangle `L⁻¹ dL` and its transpose."""
    lower, d_a = _known_cholesky(*primals), tangents[0]
    solve = lambda b: jax.lax.custom_linear_solve(
        lambda x: lower @ x,
        b,
        lambda _, v: _lapack.solve_triangular(lower, v),
        lambda _, v: _lapack.solve_triangular(lower, v, transposed=True),
    )
    with own_settings():
        change = solve(solve((d_a + d_a.T) / 2).T)
        return lower, lower @ (jnp.tril(change, -1) + jnp.diag(jnp.diagonal(change)) / 2)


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
        self.factors, self.order = _lapack.lu(a / self.rows / self.columns.T)
        self.value = _log_product(self._pivots, self.rows[:, 0], self.columns[:, 0])

        # One inverse iteration bounds the least singular value.
        _, x = self._probed()
        x = _lapack.lu_solve(self.factors, x / jnp.sqrt(rough_sum(x * x)), True)
        growth = jnp.sqrt(rough_sum(x * x))
        level = rounding_level(len(a), a.dtype)
        least, floor = jnp.where(growth > 0, 1 / growth, 0), float(jnp.finfo(a.dtype).eps) / 2
        if whole:
            is_indefinite = inspect(a, True)[1] | any_true(diagonal(a) <= 0)
            least = jnp.where(is_indefinite | (least == 0), least, jnp.maximum(least, 2 * floor))
        self.verdict = first_failure(
            (non_finite(a), Status.NON_FINITE),
            *verdicts(least, (floor, level, margin * level), self.cause),
        )

    @property
    def _pivots(self) -> Float[Array, " n"]:
        return diagonal(self.factors)

    def _reordered(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return b.at[self.order].get(wrap_negative_indices=False)

    def _probed(self) -> tuple[Float[Array, "n 1"], Float[Array, "n 1"]]:
        z = probe(self.size, self.factors.dtype)[:, None]
        return z, _lapack.lu_solve(self.factors, self._reordered(z), False)

    def run_unjudged(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        before, after = (self.columns, self.rows) if transposed else (self.rows, self.columns)
        if transposed:
            x = _lapack.lu_solve(self.factors, b / before, True)
            x = x.at[self.order].set(x, unique_indices=True, wrap_negative_indices=False)
        else:
            x = _lapack.lu_solve(self.factors, self._reordered(b / before), False)
        return jnp.where(self.verdict > 0, 0, x / after)

    def run(self, b: Float[Array, "n k"], transposed: bool) -> tuple[Float[Array, "n k"], Report]:
        x = self.run_unjudged(b, transposed)
        a, units = (self.op.a.T, self.columns) if transposed else (self.op.a, self.rows)
        terms = lambda: diagonal(a)[:, None] * x
        return x, judged(self.verdict, int(self.cause), b, lambda: a @ x, units, terms)

    def method(self) -> Method:
        return Method("LU", 2 * self.size**3 / 3, self.size**2 * self.factors.dtype.itemsize)


def measured(factor: CholeskyFactor | LUFactor, b: Float[Array, "n k"]) -> tuple[Array, Report]:
    """A solve without derivatives, whose report has its residual."""
    x, report = factor.run(b, False)
    residual = jnp.max(relative_norm(b - factor.op.a @ x, b), initial=0)
    return x, report._replace(residual=residual)


def by_cholesky(op: Operator, b: Float[Array, "n k"]) -> tuple[Array, Report]:
    return measured(CholeskyFactor(op._dense().astype(b.dtype), True), b)


def rounding_level(size: int, dtype: Any) -> float:
    """How far rounding moves the spectrum of a matrix of this size whose entries are about 1."""
    return (1 + math.sqrt(size)) * float(jnp.finfo(dtype).eps)


def probe(size: int, dtype: Any) -> Float[Array, " size"]:
    """A fixed vector that no natural structure is orthogonal to, with entries of about 1."""
    rng = np.random.default_rng(0)
    values = jnp.asarray(rng.uniform(0.5, 1.5, size) * rng.choice([-1, 1], size), dtype)
    # XLA takes seconds to fold the norms of a long constant.
    return jax.lax.optimization_barrier(values) if size > 2**14 else values


def inspect(
    a: Float[Array, "n n"], declared_symmetric: bool, *, lenient: bool = False
) -> tuple[Bool[Array, ""], Bool[Array, ""]]:
    """Whether `a` is not finite, and whether it is not symmetric, from two products.

    Where symmetry was declared, only a gross violation counts. Where it was not, or if `lenient`,
    the rounding of larger terms that cancelled in `a` does not count.
    """
    scale = _unit_scale(a)
    z = probe(len(a), a.dtype) / scale
    left, right = (z @ a) / scale, (a @ z) / scale
    tolerance = 1e-2 if declared_symmetric else 100 * rounding_level(len(a), a.dtype)
    gap = jnp.abs(left - right)
    differs = jnp.max(gap) > tolerance * jnp.max(jnp.abs(left))
    if lenient or not declared_symmetric:
        explained = _AMPLIFICATION * grain(a) * jnp.linalg.norm(z)
        differs &= jnp.max(gap * scale) > jnp.minimum(explained, jnp.max(jnp.abs(left * scale)) / 4)
    return non_finite(left), differs


def grain(a: Float[Array, "n n"]) -> Float[Array, ""]:
    """The rounding unit of the terms whose difference `a` is, or else of its own entries.

    A difference is a multiple of its terms' rounding unit, so after cancellation its last bits are
    zero. This is a typical value of the last bit that is set, in a few rows and off the diagonal,
    where jitter may have been added. Entries with a coarse grain, such as integers, count as exact.
    """
    rows = np.arange(0, len(a), -(-len(a) // 16))
    size = jnp.where(rows[:, None] == jnp.arange(len(a)), 0, jnp.abs(a[rows]))
    bits = jax.lax.bitcast_convert_type(size, jnp.dtype(f"int{8 * a.dtype.itemsize}"))
    last = size - jax.lax.bitcast_convert_type(bits & (bits - 1), a.dtype)
    weights = jnp.where(last > 0, size, 0)
    typical = jnp.exp(jnp.sum(weights / weights.sum() * jnp.log(jnp.where(last > 0, last, 1))))
    return jnp.where(typical < jnp.finfo(a.dtype).eps ** 0.5, typical, 0)


@jax.jit
def _unit_scale(a: Float[Array, "n n"]) -> Float[Array, " n"]:
    own = diagonal(a)
    return jnp.sqrt(jnp.where((own > 0) & jnp.isfinite(own), own, 1))


def _power_of_two(x: Array) -> Array:
    """A power of two near `x`, by which division is exact; 1 for 0."""
    info = jnp.finfo(x.dtype)
    bits = jax.lax.bitcast_convert_type(x, jnp.dtype(f"int{info.bits}")) & -(2**info.nmant)
    return jnp.where(x >= info.tiny, jax.lax.bitcast_convert_type(bits, x.dtype), 1)


def _log_product(*vectors: Array) -> Float[Array, ""]:
    return jnp.sum(functools.reduce(jnp.add, (jnp.log(jnp.abs(x)) for x in vectors)))

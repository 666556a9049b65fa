"""Functions of a matrix that are applied and never formed."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structops._core.arrays import own_settings
from structops._core.chunks import by_columns
from structops._core.derivatives import constant, reciprocal
from structops._core.tracing.closure import Hoisted
from structops.linalg._numerics.functions import (
    dense_exponential,
    exponential_product,
    known_function,
)
from structops.linalg._numerics.krylov.chebyshev import (
    Ends,
    enclose,
    is_falsely_flat,
    series,
    series_product,
    smooth_series,
)
from structops.linalg._numerics.norms import (
    column_scale,
    largest_gain,
    non_finite,
    probe,
    rounding_level,
)
from structops.linalg._protocol.plan import Plan, Spectrum
from structops.linalg._protocol.report import Report, Status, checked, first_failure, raising
from structops.linalg._safeguards.fallback import at_once, or_else
from structops.linalg._safeguards.verdicts import if_symmetric
from structops.linalg._structures.dense.spectrum import Eigen, padded
from structops.linalg._structures.iterative.eigenpairs import Settings
from structops.linalg._structures.iterative.products import for_many_products, gershgorin_ends
from structops.linalg._structures.roots import Formable
from structops.operators._base import Operator, Symmetry, transpose
from structops.operators._exact import exact
from structops.operators._indexing.known import forgotten
from structops.operators._matrices.derivative import linearized

_CHUNK_ENTRIES = 2**22


class Elementwise(eqx.Module):
    """A user's function of one number, applied to each entry."""

    one: Hoisted

    def __call__(self, x: Array) -> Array:
        return jax.vmap(lambda value: self.one(value))(x.ravel()).reshape(x.shape).astype(x.dtype)


def without_negative_rounding(values: Float[Array, " n"], psd: bool) -> Float[Array, " n"]:
    """A PSD matrix's function need not exist below zero."""
    floor = -10 * rounding_level(len(values), values.dtype) * jnp.max(jnp.abs(values))
    return jnp.where((values < 0) & (values >= floor), 0, values) if psd else values


def formed_function(
    op: Operator, f: Elementwise | None, real: Bool[Array, " n"] | None = None
) -> tuple[Float[Array, "n n"], Report]:
    """`f(op)` as an array. Without `f` it is the exponential, of any square matrix.

    Rows that are not `real` are padding of zeros, at which `f` need not exist.
    """
    a = op._dense().astype(op.dtype)
    if f is None:
        found, status = dense_exponential(a), first_failure((non_finite(a), Status.NON_FINITE))
    else:
        values, vectors, status = Eigen.of(a if real is None else padded(a, real), op.is_symmetric)
        if real is not None:
            values = jnp.where(jnp.arange(len(a)) < real.sum(), values, values[0])
        found = known_function(f, a, without_negative_rounding(values, op.is_psd), vectors)
    return found, Report.exact(status, a.dtype).unless(non_finite(found), Status.OVERFLOW)


class MatrixFunction(Formable):
    """`f(op)`, or without `f` the exponential. Its other leaves are derived from those two.

    A subclass gives a product by a polynomial in `op`. The dense matrix takes over if that fails.
    """

    f: Elementwise | None
    outcome: Int[Array, ""]
    rtol: float = eqx.field(static=True)
    throw: bool = eqx.field(static=True)
    falls_back: bool = eqx.field(static=True)

    def _set(self, op: Operator, f: Elementwise | None, plan: Plan, rtol: float | None) -> None:
        self.op, self.f, self.throw = forgotten(op), f, plan.throw  # Loading may move positions.
        self.rtol, self.falls_back = Settings.of(rtol, None, plan.dtype).rtol, not plan.excess(op)
        self._symmetry = Symmetry.NONE if f is None else Symmetry.SYMMETRIC

    @abc.abstractmethod
    def _polynomial(
        self, x: Float[Array, "n k"], differentiable: bool
    ) -> tuple[Float[Array, "n k"], Int[Array, ""], Bool[Array, ""]]:
        """The product, the products with `op` that it took, and whether it is good."""

    def _product(self, x: Float[Array, "n k"], differentiable: bool) -> Float[Array, "n k"]:
        outcome = jnp.where(non_finite(x), int(Status.NON_FINITE), self.outcome)
        y, steps, good = self._polynomial(x, differentiable)
        status = first_failure((~good, Status.NOT_CONVERGED), (non_finite(y), Status.OVERFLOW))
        report = Report.exact(status, x.dtype)._replace(steps=steps)
        if self.falls_back:
            y, report = or_else(~good & (outcome == 0), y, report, _by_forming, self.op, self.f, x)
        return checked(y, report.after(outcome), "function")

    @eqx.filter_jit
    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        (n, k), b = x.shape, x.astype(self.dtype)
        if self._is_direct_for(k):
            found = lambda: at_once(b, b.dtype, _by_forming, self.op, self.f, b)
            return raising(self.throw, lambda: checked(*found(), "function"))().astype(x.dtype)
        with own_settings():
            product = raising(self.throw, self._linear)
            return by_columns(product, b, max(_CHUNK_ENTRIES // n, 1)).astype(x.dtype) if k else x

    def _linear(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """The product `y = F x`, as a part of the solution to `y - F z = 0` and `z = x`.

        A solve runs on constants, and can be transposed although it has loops and checks. Only a
        derivative in `F` runs the system's own product, which is the slower, differentiable one.
        """
        fixed, own = constant(self), lambda z: self._product(z, True)
        if not self.is_symmetric:  # JAX transposes the system, which it can do only to a tangent.
            own = lambda z: jax.jvp(lambda z: self._product(z, True), (jnp.zeros_like(z),), (z,))[1]

        def solver(function: MatrixFunction) -> Callable[..., Any]:
            return lambda _, b: jnp.stack([b[1], b[0] + function._product(b[1], False)])

        return jax.lax.custom_linear_solve(
            lambda v: jnp.stack([v[1] - own(v[0]), v[0]]),
            jnp.stack([jnp.zeros_like(x), x]),
            solver(fixed),
            solver(fixed._transpose()),  # type: ignore[arg-type]
            symmetric=self.is_symmetric,
        )[1]


def _by_forming(op: Operator, f: Elementwise | None, x: Array) -> tuple[Array, Report]:
    found, report = formed_function(op, f)
    return found @ x, report


class SeriesFunction(MatrixFunction):
    """A function of a symmetric matrix, by its Chebyshev series."""

    ends: Ends

    def __init__(self, op: Operator, f: Elementwise, plan: Plan, rtol: float | None) -> None:
        self._set(op, f, plan, rtol)
        fixed = constant(self.op)
        start = jax.random.normal(jax.random.key(0), (len(op), 1), plan.dtype)
        matmul, known = for_many_products(fixed)._matmul, gershgorin_ends(fixed)
        self.ends = enclose(matmul, start, constant(f), self.rtol, op.is_psd, known)
        report = Report.exact(first_failure((non_finite(self.ends), Status.NON_FINITE)), plan.dtype)
        report = if_symmetric(op, report, plan.dtype)
        # Where the dense method can take over, it judges `f` on the eigenvalues themselves.
        absent = non_finite(constant(f)(self.ends[0])) & (not self.falls_back)
        self.outcome = report.unless(absent, Status.OVERFLOW).status

    def _polynomial(self, x: Array, differentiable: bool) -> tuple[Array, Array, Array]:
        f: Any = self.f
        ends, op = constant(self.ends), for_many_products(exact(self.op))
        if differentiable:
            # A change of scale goes through `f`, where it is not the small sum of large terms.
            growth = _growth(op)
            grown, matmul = eqx.Partial(_grown, f, growth), lambda x: op._matmul(x) / growth
            found = smooth_series(grown, _some_change(constant(f)), ends, self.rtol)
        else:
            found, matmul = series(f, ends, self.rtol), op._matmul
        y, good = series_product(matmul, found, ends, x, differentiable)
        return y, found.degree, good & ~is_falsely_flat(constant(f), ends)


def _grown(f: Elementwise, growth: Float[Array, ""], x: Array) -> Array:
    return f(growth * x)


def _growth(op: Operator) -> Float[Array, ""]:
    """1, whose derivative is the share of a change in `op` that lies along `op` itself."""
    y = op._matmul(probe(len(op), op.dtype)[:, None])
    y = y / column_scale(constant(y))
    fixed = constant(y)
    return 1 + jnp.vdot(fixed, y - fixed) * reciprocal(jnp.vdot(fixed, fixed))


def _some_change(f: Elementwise) -> Callable[[Array], Array]:
    """How `f` changes along a fixed direction in the arrays that it holds."""
    arrays, rest = eqx.partition(f, eqx.is_inexact_array)
    direction = jax.tree.map(lambda a: probe(a.size, a.dtype).reshape(a.shape), arrays)
    return lambda x: jax.jvp(lambda a: eqx.combine(a, rest)(x), (arrays,), (direction,))[1]


class SpectralFunction(SeriesFunction):
    """`op` is `vectors @ diag(values) @ vectors.T`. Only its derivatives need the series."""

    values: Float[Array, " n"]
    vectors: Operator

    def __init__(
        self, op: Operator, f: Elementwise, plan: Plan, rtol: float | None, spectrum: Spectrum
    ) -> None:
        self._set(op, f, plan, rtol)
        self.values = values = without_negative_rounding(spectrum.values, op.is_psd)
        self.vectors, low, high = spectrum.vectors, values.min(), values.max()
        margin = 4 * jnp.finfo(plan.dtype).eps * jnp.abs(values).max()
        lower = jnp.where(low >= 0, jnp.maximum(low - margin, low / 2), low - margin)
        self.ends = jnp.array([[low, high], [lower, high + margin]])
        report = spectrum.report.unless(non_finite(values), Status.NON_FINITE)
        self.outcome = report.unless(non_finite(constant(f)(values)), Status.OVERFLOW).status

    def _is_direct_for(self, columns: int) -> bool:
        return False

    def _product(self, x: Float[Array, "n k"], differentiable: bool) -> Float[Array, "n k"]:
        if differentiable:
            return super()._product(x, True)
        gains = self.f(self.values)[:, None]  # type: ignore[misc]
        return self.vectors._matmul(gains * transpose(self.vectors)._matmul(x))


class Exponential(MatrixFunction):
    """The exponential of a matrix that is not known to be symmetric, by Taylor's series."""

    centre: Float[Array, ""]  # Nearly the mean eigenvalue.
    radius: Float[Array, ""]  # Nearly the norm of `op - centre`.

    def __init__(self, op: Operator, plan: Plan) -> None:
        self._set(op, None, plan, None)
        op, z = linearized(constant(op)), probe(len(op), plan.dtype)[:, None]
        self.centre = centre = jnp.vdot(z, op._matmul(z)) / jnp.vdot(z, z)
        forth, back = (lambda v, fn=fn: fn(v) - centre * v for fn in (op._matmul, op._rmatmul))
        self.radius = 1.2 * largest_gain(lambda v: back(forth(v)), len(op), plan.dtype) ** 0.5
        self.outcome = first_failure((non_finite(centre), Status.NON_FINITE))

    def _polynomial(self, x: Array, differentiable: bool) -> tuple[Array, Array, Array]:
        matmul = for_many_products(exact(self.op))._matmul
        centre, radius = constant((self.centre, self.radius))
        return exponential_product(matmul, centre, radius, x, differentiable)

    def _transpose(self) -> Operator:
        return eqx.tree_at(lambda own: own.op, self, transpose(self.op))

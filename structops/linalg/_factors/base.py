"""What a rule returns for one matrix, and the implicit derivatives that the rules share."""

import abc
import math
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops._core.arrays import full_precision, own_settings
from structops.linalg._report import Report, nan_if_failed, non_finite, raise_if_failed
from structops.operators._base import Operator
from structops.operators._batching.repeat import BatchAxis
from structops.operators._composites.kronecker import Kronecker
from structops.operators._matrices.kernel import Kernel
from structops.operators._sharding.devices import largest_among_devices
from structops.operators._structure import Structure, is_operator


class Quadratic(NamedTuple):
    """Each column's `y @ x`, where `x` solves for `y`; and the log-determinant, or 0."""

    inv_quad: Float[Array, " k"]
    logdet: Float[Array, ""]
    x: Float[Array, "n k"]
    report: Report


class Method(NamedTuple):
    """A line of `so.explain`: the rough work for one right-hand side, without that of the parts."""

    name: str
    flops: float
    working_bytes: float = 0  # Memory besides the arrays that the factor keeps.


class Factor(Structure):
    """One square matrix `A`, prepared for solves and log-determinants.

    A factor is an operator, the inverse of `A`, so batches of factors stack, repeat and map like
    any other. A subclass gives `status`, `solve`, `logdet` and `method`, and keeps these rules:

    - Its methods see one matrix, never a batch, and arrays of the type that the plan names.
    - A failure is reported, never raised. The entry points turn a failed report into NaN or an
      error. The result of a failed direct method is finite for finite input, so that a fallback
      can replace it without a NaN in its derivatives.
    - Results have derivatives in the arrays of `A` and in the right-hand side. Reports have none.
    - `throw` concerns only the solves that a derivative makes, which have no report to return: it
      says whether they raise or give NaN.
    - Its leaves are saved with a factorisation or an inverse. `so.load` makes them again from `A`
      when a file has others.
    """

    size: int = eqx.field(static=True)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.size, self.size

    @abc.abstractmethod
    def status(self) -> Int[Array, ""]:
        """The `Status` of the preparation: 0 if it succeeded. Every report includes it."""

    @abc.abstractmethod
    def solve(self, b: Float[Array, "n k"], throw: bool) -> tuple[Float[Array, "n k"], Report]:
        """`A⁻¹ b`, for any number of columns, and one report on them all."""

    @abc.abstractmethod
    def logdet(self, throw: bool) -> tuple[Float[Array, ""], Report]:
        """`log|det A|`. The report on an estimate holds its standard error.

        A method that has none raises a `TooLargeError` that names one which does.
        """

    @abc.abstractmethod
    def method(self) -> Method:
        """What this factor does. It reads only static fields and the last axes of shapes."""

    def quadratic(self, y: Float[Array, "n k"], logdet: bool, throw: bool) -> Quadratic:
        """`yᵀ A⁻¹ y` for each column, with the log-determinant if asked. Override to share work."""
        # A singular part fails the log-determinant, which spares its derivative a callback.
        x, report = self.solve(y, throw and (not logdet or is_iterative(self)))
        return self._with_logdet(jnp.sum(y * x, axis=0), x, report, logdet, throw)

    def is_direct_for(self, columns: int) -> bool:
        """Whether this factor, or a part, stops iterating when given so many columns at once."""
        return any(part.is_direct_for(columns) for part in parts_of(self))

    def _with_logdet(
        self, inv_quad: Array, x: Array, report: Report, logdet: bool, throw: bool
    ) -> Quadratic:
        if not logdet:
            return Quadratic(inv_quad, jnp.zeros((), x.dtype), x, report)
        value, second = self.logdet(throw)
        return Quadratic(inv_quad, value, x, report.then(second))

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return checked(*self.solve(x.astype(self.dtype), True), True).astype(x.dtype)

    _rmatmul = Operator._rmatmul


def checked(value: Array, report: Report, throw: bool, op: Operator | None = None) -> Array:
    """A derivative's solve gives its `op`, so that the devices of a sharded batch all raise."""
    if throw:
        raise_if_failed(largest_among_devices(report, op))
    return nan_if_failed(value, report.status)


class Implicit(Factor):
    """A factor whose method is never differentiated. Derivatives come from `op @ x = b`."""

    op: Operator
    is_iterative: ClassVar[bool] = False
    serves_singular: ClassVar[bool] = False  # Whether a solve can pass though `status` has failed.

    @abc.abstractmethod
    def run(self, b: Float[Array, "n k"], transposed: bool) -> tuple[Float[Array, "n k"], Report]:
        """The method itself, for `op` or its transpose."""

    def run_unjudged(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        """`run` without its report. Override it where that takes long to trace."""
        return self.run(b, transposed)[0]

    def solve(self, b: Float[Array, "n k"], throw: bool) -> tuple[Float[Array, "n k"], Report]:
        x, report = constant(self).run(constant(b), False)
        singular = (report.status == 0) & (self.status() != 0) if self.serves_singular else None
        return _solution(self, b, x, singular, throw=throw), report

    def solve_unjudged(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """A direct solve and its derivatives, for a caller that checks the result itself."""
        x = constant(self).run_unjudged(constant(b), False)
        return _solution(self, b, x, None, throw=False)


class SymmetricImplicit(Implicit):
    """Symmetry gives a quadratic form's derivative without a second solve."""

    def quadratic(self, y: Float[Array, "n k"], logdet: bool, throw: bool) -> Quadratic:
        x, report = constant(self).run(constant(y), False)
        values = jnp.sum(constant(y) * x, axis=0)
        inv_quad = forms(self, y, x, x[:, :0], values, throw=throw)
        return self._with_logdet(inv_quad, x, report, logdet, throw)


def is_iterative(factor: Factor) -> bool:
    """Whether `factor`, or a factor that it is made of, iterates."""
    return getattr(factor, "is_iterative", False) or any(map(is_iterative, parts_of(factor)))


def parts_of(factor: Operator) -> list[Factor]:
    """The factors that `factor` is made of, without those inside the matrices that it holds."""
    is_part = lambda x: x is not factor and is_operator(x)
    found = []
    for part in jax.tree.leaves(factor, is_leaf=is_part):
        if isinstance(part, Factor):
            found.append(part)
        elif isinstance(part, BatchAxis):
            found += parts_of(part)
    return found


def product_flops(op: Any) -> float:
    """Roughly the work of one product: a kernel's entries, or else the numbers that are stored."""
    if isinstance(op, Kernel):
        start = len(op._mapped_shape) + 1
        coordinates = sum(math.prod(field.shape[start:]) for field in jax.tree.leaves(op.x))
        return math.prod(op.matrix_shape) * (10 + 3 * coordinates)
    members, flops = math.prod(op._mapped_shape) or 1, 0.0
    for part in jax.tree.leaves(op, is_leaf=lambda x: x is not op and is_operator(x)):
        if not is_operator(part):
            flops += 2 * math.prod(jnp.shape(part)) / members
        elif isinstance(op, Kronecker):
            flops += product_flops(part) * op.matrix_shape[1] / max(part.matrix_shape[1], 1)
        else:
            flops += product_flops(part) * math.prod(part.batch_shape) / members
    return flops


def unless_failed(value: Array, status: Int[Array, ""]) -> Array:
    """`value`, or zeros if the method that gave it has failed."""
    return jnp.where(status == 0, value, 0)


def constant(tree: Any) -> Any:
    arrays, rest = eqx.partition(tree, eqx.is_inexact_array)
    return eqx.combine(jax.lax.stop_gradient(arrays), rest)


def _change(op: Operator, tangent: Operator, x: Array) -> Array | None:
    """The derivative of `op @ x` along `tangent`; `None` where that is known to be zero."""
    if not jax.tree.leaves(tangent):
        return None
    return eqx.filter_jvp(lambda op: op._matmul(x), (op,), (tangent,))[1]


@eqx.filter_custom_jvp
def _solution(
    factor: Implicit, b: Array, x: Array, singular: Array | None, *, throw: bool
) -> Array:
    """`x`, which solves `factor.op @ x = b`, with its derivatives of every order.

    If the matrix is `singular`, `x` has passed on its residual alone, and so must each derivative.
    """
    return x


@_solution.def_jvp
@full_precision
def _solution_jvp(primals: Any, tangents: Any, *, throw: bool) -> tuple[Array, Array | None]:
    (factor, b, x, singular), (d_factor, d_b, _, _) = primals, tangents
    x = _solution(factor, b, x, singular, throw=throw)
    change = _change(factor.op, d_factor.op, x)
    if change is not None:
        d_b = -change if d_b is None else d_b - change
    if d_b is None:
        return x, None

    def run(v: Array, transposed: bool) -> Array:
        with own_settings():
            if is_iterative(factor):
                x, report = constant(factor).run(v, transposed)
                return checked(x, report, throw, factor)
            if singular is None:
                x = constant(factor).run_unjudged(v, transposed)
            else:
                x, report = constant(factor).run(v, transposed)
                status = jnp.where(singular & ~non_finite(v), report.status, 0)
                x = checked(x, report._replace(status=status), throw, factor)
        # Any other failure of a direct method is that of the forward solve, whose report covers it.
        # It then gives zeros, which must not wipe out the NaN that the report puts in a cotangent.
        return jnp.where(jnp.isnan(v), v, x)

    return x, jax.lax.custom_linear_solve(
        factor.op._matmul, d_b, lambda _, v: run(v, False), lambda _, v: run(v, True)
    )


@eqx.filter_custom_jvp
def forms(
    factor: Implicit,
    b: Float[Array, "n k+p"],
    x: Float[Array, "n k+p"],
    partners: Float[Array, "n p"],
    values: Float[Array, " k+p"],
    *,
    throw: bool,
) -> Float[Array, " k+p"]:
    """`values`, one for each column of `x = inv(A) @ b`, with derivatives from one product.

    The first k are quadratic forms: `d(bᵀ A⁻¹ b) = 2 xᵀ db - xᵀ dA x`. The last p estimate the
    log-determinant: `tr(A⁻¹ dA) = E[xᵀ dA v]` for partners with `E[b vᵀ] = I`.
    """
    return values


@forms.def_jvp
@full_precision
def _forms_jvp(primals: Any, tangents: Any, *, throw: bool) -> tuple[Array, Array | None]:
    (factor, b, x, partners, _), (d_factor, d_b, *_) = primals, tangents
    k = x.shape[1] - partners.shape[1]
    x = _solution(factor, b, x, None, throw=throw)
    change = _change(factor.op, d_factor.op, jnp.concatenate([-x[:, :k], partners], axis=1))
    if d_b is not None:
        change = 2 * d_b if change is None else 2 * d_b + change
    return forms(*primals, throw=throw), None if change is None else jnp.sum(x * change, axis=0)

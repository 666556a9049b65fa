"""A factor that gives only its raw solve and what it knows of its rounding.

Every solve then takes one way: it is refined, it is checked, it falls back if it has failed, and it
gets the derivatives of `A x = b`. The method itself is never differentiated.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structops._core.derivatives import constant
from structops.linalg._numerics.norms import column_scale, relative_norm
from structops.linalg._protocol.factor import Factor, Found, Quadratic
from structops.linalg._protocol.report import Report, Status
from structops.linalg._safeguards.check import (
    MOST_REFINEMENTS,
    Residual,
    Rounding,
    accepts,
    check,
    refine,
)
from structops.linalg._safeguards.derivatives import forms, solution
from structops.linalg._safeguards.fallback import Fallback, is_curable, or_else
from structops.linalg._safeguards.verdicts import status_of
from structops.operators._base import Operator, from_fields
from structops.operators._exact import exact

_Method = TypeVar("_Method", bound=Callable[..., Any])


def backed(method: _Method) -> _Method:
    """Have a fallback for the whole answer this method of the protocol, where it fails."""

    @functools.wraps(method)
    def call(self: "Guarded", *args: Any) -> Any:
        if self.fallback is None or not self.fallback.whole:
            return method(self, *args)
        name = method.__name__
        *values, report = first = method(self.with_fallback(None), *args)
        needs_logdet = name == "logdet" or (name == "quadratic" and args[1])
        if needs_logdet and not self.fallback.has_logdet:
            return first

        def again(factor: Factor, *args: Any) -> Any:
            *values, report = getattr(factor, name)(*args)
            return values, report

        values, report = self._or_else(values, report, again, *args)
        return Quadratic(*values, report) if name == "quadratic" else (*values, report)  # type: ignore[call-arg]

    return cast(_Method, call)


class Guarded(Factor):
    """A subclass gives `_raw` and `_rounding`, and may have its solves refined.

    One that can fail on a good matrix is made `with_fallback`. If it can do so as a whole, it marks
    its other methods as `backed`.
    """

    op: Operator
    fallback: Fallback | None = eqx.field(default=None, kw_only=True)

    refinements: ClassVar[int] = 0
    settles: ClassVar[bool] = False  # Whether a solve is refined until it stays, or else fails.
    serves_singular: ClassVar[bool] = False  # Whether a solve can pass though `status` has failed.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        object.__setattr__(self, "fallback", None)
        return self

    def with_fallback(self, fallback: Fallback | None) -> Self:
        return from_fields(type(self), vars(self) | {"fallback": fallback})

    # What a method gives. All of it is called on constants.

    def _raw(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        """The method itself, for `op` or its transpose. One that judges itself has `_attempt`."""
        raise NotImplementedError

    @abc.abstractmethod
    def _rounding(self) -> Rounding: ...

    def _product(self, x: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        op = exact(self.op)
        return op._rmatmul(x) if transposed and not op.is_symmetric else op._matmul(x)

    def _residual(self, b: Array, x: Array, transposed: bool) -> Residual:
        return Residual(b - self._product(x, transposed), units=self._units(transposed))

    def _units(self, transposed: bool) -> Float[Array, "n 1"] | None:
        """The rows' own scales, if it knows them."""
        return None

    def _cancelled(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """For a method that `settles`, the terms whose difference the solution is."""
        raise NotImplementedError

    # What the core makes of it.

    def _refined(self, b: Float[Array, "n k"], transposed: bool) -> tuple[Array, Array]:
        """The solution, or zeros if the preparation has failed, and its last change."""

        def step(x: Array) -> tuple[Array, Array]:
            correction = self._raw(b - self._product(x, transposed), transposed)
            return x + correction, relative_norm(correction, x + correction)

        unknown = jnp.full(b.shape[1], jnp.inf, b.dtype)
        if self.settles:  # From zero, so that the method is compiled once.
            x, change = refine(step, jnp.zeros_like(b), unknown, at_most=MOST_REFINEMENTS)
        else:
            x, change = refine(step, self._raw(b, transposed), unknown, always=self.refinements)
        return jnp.where(self._rounding().verdict > 0, 0, x), change

    def _attempt(self, b: Float[Array, "n k"], transposed: bool) -> Found:
        """A solve, refined and checked."""
        if not self.settles:
            x, _ = self._refined(b, transposed)
            return x, check(b, lambda: self._residual(b, x, transposed), self._rounding())
        b = jax.lax.optimization_barrier(b)  # XLA takes seconds to compute with a constant one.
        scale = column_scale(b)
        x, change = self._refined(b / scale, transposed)
        good = accepts(change=change, cancelled=relative_norm(self._cancelled(b / scale), x))
        report = Report.exact(self._rounding().verdict, b.dtype).unless(~good, Status.UNSTABLE)
        return jnp.where(report.status == 0, x * scale, 0), report

    def run(self, b: Float[Array, "n k"], transposed: bool) -> Found:
        """A solve on constants: the attempt, and if that fails, the fallback."""
        instead = lambda factor, b: factor.run(b, transposed)
        return self._or_else(*self._attempt(b, transposed), instead, b)

    def run_unjudged(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        """`run` without its report, which takes long to trace."""
        is_plain = self.fallback is None and not self.settles
        return (self._refined if is_plain else self.run)(b, transposed)[0]

    def _or_else(
        self, found: Any, report: Report, task: Any, *args: Any, failed: Array | None = None
    ) -> tuple[Any, Report]:
        """`(found, report)`, or if that has failed, `task(the fallback's factor, *args)`."""
        if self.fallback is None:
            return found, report
        failed = is_curable(report.status) if failed is None else failed
        instead = lambda fallback, op, *args: task(fallback.factor(op), *args)
        given = self.fallback, self.op, *args
        return or_else(failed, found, report, instead, *given, layout=self.layout)

    def _own_status(self) -> Int[Array, ""]:
        verdict, cause = self._rounding()
        return verdict if cause is None else status_of(verdict, cause)

    def status(self) -> Int[Array, ""]:
        if self.fallback is None or not self.fallback.whole:
            return self._own_status()
        instead = lambda factor: ((), Report.exact(factor.status(), self.dtype))
        own = Report.exact(self._own_status(), self.dtype)
        return constant(self)._or_else((), own, instead)[1].status

    def fell_back(self) -> Bool[Array, ""] | None:
        if self.fallback is None or not self.fallback.whole:
            return super().fell_back()
        return is_curable(self._own_status())

    def solve(self, b: Float[Array, "n k"]) -> tuple[Float[Array, "n k"], Report]:
        x, report = constant(self).run(constant(b), False)
        held = None
        if self.serves_singular:
            held = (report.status == 0) & (self.status() != 0)
        elif not self.iterates and self.layout is None and (self.settles or self.fallback):
            held = report.status == 0
        return solution(self, b, x, held), report

    def solve_unjudged(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """A direct solve and its derivatives, for a caller that checks the result itself."""
        return solution(self, b, constant(self).run_unjudged(constant(b), False), None)

    def _symmetric_quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        """`quadratic`, where symmetry gives its derivative without a second solve."""
        x, report = constant(self).run(constant(y), False)
        values = jnp.sum(constant(y) * x, axis=0)
        return self._with_logdet(forms(self, y, x, x[:, :0], values), x, report, logdet)

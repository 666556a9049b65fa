"""The shortest least-squares solution, by singular values or by LSQR, and its derivatives.

Damping stacks `damp * I` beneath a tall matrix, or beside a wide one. So every problem is one
product with a pseudo-inverse, and no method squares the condition number.
"""

from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from structops._core.arrays import full_precision, own_settings, stored_bytes
from structops._core.derivatives import constant, reciprocal
from structops.linalg._numerics.krylov.lsqr import Columns, judge_columns, levelled_lsqr
from structops.linalg._numerics.norms import Tolerance, non_finite
from structops.linalg._protocol.plan import Plan
from structops.linalg._protocol.report import Report, Status, checked, first_failure
from structops.linalg._safeguards.check import check_iteration
from structops.linalg._safeguards.fallback import is_curable, or_else
from structops.linalg._structures.iterative.factor import are_many
from structops.linalg._structures.iterative.products import for_many_products, lengths_of_columns
from structops.linalg._structures.singular.triplets import (
    Triplets,
    Use,
    dense_triplets,
    is_quick,
    structured_triplets,
)
from structops.operators._base import Operator, transpose
from structops.operators._exact import exact

_MOST_STEPS = 20_000


class _Stacked(eqx.Module):
    """`[tall; damp * I]`, or its transpose if it is `flipped`."""

    tall: Operator
    damp: Float[Array, ""] | None
    flipped: bool = eqx.field(static=True)

    @property
    def T(self) -> "_Stacked":
        return _Stacked(self.tall, self.damp, not self.flipped)

    def matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        op, m = self.tall, self.tall.matrix_shape[0]
        if self.damp is None:
            return op._rmatmul(x) if self.flipped else op._matmul(x)
        if self.flipped:
            return op._rmatmul(x[:m]) + self.damp * x[m:]
        return jnp.concatenate([op._matmul(x), self.damp * x])


class Method(eqx.Module):
    """The `triplets` of the tall matrix, or without them, what LSQR needs."""

    triplets: Triplets | None
    ready: Operator | None = None  # The tall matrix, for many products.
    columns: Columns | None = None
    aim: float = eqx.field(static=True, default=0.0)
    max_steps: int = eqx.field(static=True, default=0)
    falls_back: bool = eqx.field(static=True, default=False)

    @staticmethod
    def of(
        op: Operator, plan: Plan, damp: Array | None, rtol: float | None, max_steps: int | None
    ) -> "Method":
        (m, n), fits = sorted(op.matrix_shape, reverse=True), not plan.excess(op)
        op, damp = constant((op if op.matrix_shape[0] == m else transpose(op), damp))
        found = structured_triplets(op, plan.replace(max_rows=0), _use(damp))
        is_direct = is_quick(op) or are_many(plan.columns, n) or stored_bytes(op) >= 4 * m * n
        if found is None and fits and is_direct:
            found = dense_triplets(op, plan.dtype, _use(damp))
        if found is not None:
            return Method(found)
        falls_back, usual = fits and max_steps is None, 1e-12 if plan.dtype == jnp.float64 else 1e-6
        steps = max_steps or (min(4 * n, _MOST_STEPS) if falls_back else _MOST_STEPS)
        ready = for_many_products(exact(op))
        a, lengths = _Stacked(ready, damp, False), lengths_of_columns(ready, plan.dtype)
        lengths = lengths if damp is None else jnp.hypot(lengths, damp)
        columns = judge_columns(a.matmul, a.T.matmul, lengths, m, usual, steps)
        return Method(None, ready, columns, rtol or usual, steps, falls_back)

    @eqx.filter_jit
    def solve(self, a: _Stacked, b: Float[Array, "m k"]) -> tuple[Float[Array, "n k"], Report]:
        """`pinv(a) @ b`, for constants."""
        if self.triplets is not None:
            return _by_triplets(self.triplets, a, b)
        tall, columns = _Stacked(cast(Operator, self.ready), a.damp, False), cast(Any, self.columns)
        found = levelled_lsqr(
            tall.matmul, tall.T.matmul, a.flipped, columns, b, self.aim, self.max_steps
        )
        x, report = found.x, check_iteration(found, Tolerance(self.aim, self.aim))
        if not self.falls_back:
            return x, report
        return or_else(is_curable(report.status), x, report, _by_forming, a, b)

    def unreached(self, a: _Stacked, b: Array, residual: Array) -> Array:
        """The part of `b` outside the range of `a`, which is the `residual` of its fit.

        For a wide matrix that is mostly rounding, which rows of unlike sizes would magnify.
        """
        if not a.flipped:
            return residual
        if self.triplets is None:
            gains, _, are_levelled = cast(Columns, self.columns)
            return jnp.where(are_levelled, jnp.where(gains[:, None] > 0, 0, b), residual)
        _, values, v, _ = self.triplets
        outside = b - v._matmul(jnp.where(values[:, None] > 0, v._rmatmul(b), 0))
        return outside if a.damp is None else jnp.where(a.damp == 0, outside, 0)


def _use(damp: Array | None) -> Use:
    return "undamped" if damp is None else "damped"


def _by_forming(a: _Stacked, b: Array) -> tuple[Array, Report]:
    return _by_triplets(dense_triplets(a.tall, b.dtype, _use(a.damp)), a, b)


def _by_triplets(found: Triplets, a: _Stacked, b: Array) -> tuple[Array, Report]:
    """The stacked matrix has the same `v`, and the singular values `hypot(values, damp)`."""
    (u, values, v, report), (m, n) = found, a.tall.matrix_shape
    report = report.unless(non_finite(values), Status.NON_FINITE)
    if a.damp is None:
        left, right = (v, u) if a.flipped else (u, v)
        return right._matmul(reciprocal(values)[:, None] * left._rmatmul(b)), report
    gains = reciprocal(jnp.hypot(values, a.damp))[:, None]
    upper, lower = values[:, None] * gains * gains, a.damp * gains * gains
    beyond = lambda z: (z - v._matmul(v._rmatmul(z))) * reciprocal(a.damp) if len(values) < n else 0
    if a.flipped:
        own = v._rmatmul(b)
        return jnp.concatenate([u._matmul(upper * own), v._matmul(lower * own) + beyond(b)]), report
    return v._matmul(upper * u._rmatmul(b[:m]) + lower * v._rmatmul(b[m:])) + beyond(b[m:]), report


def least_squares(
    op: Operator, b: Float[Array, "m k"], damp: Float[Array, ""] | None, method: Method
) -> tuple[Float[Array, "n k"], Report]:
    m, n = op.matrix_shape
    a = _Stacked(transpose(op) if m < n else op, damp, m < n)
    if damp is not None and m >= n:
        b = jnp.pad(b, ((0, n), (0, 0)))
    x, report = method.solve(*constant((a, b)))
    given = first_failure((non_finite(b, *jax.tree.leaves(damp)), Status.NON_FINITE))
    report = report.after(given).unless(non_finite(x), Status.OVERFLOW)
    return _solution(a, b, jnp.where(report.status == 0, x, 0), method)[:n], report


@eqx.filter_custom_jvp
def _solution(a: _Stacked, b: Array, x: Array, method: Method) -> Array:
    """`x`, which is `pinv(a) @ b`, with its derivatives of every order at a constant rank."""
    return x


@_solution.def_jvp
@full_precision
def _solution_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The formula of Golub and Pereyra (1973), in two steps.

    The first keeps `Aᵀ (b - A x) = 0`. The second corrects the part in the null space of `A`, so
    that `x` stays of the form `Aᵀ y`.
    """
    (a, b, _, method), (d_a, d_b, _, _) = primals, tangents
    x, method = _solution(*primals), constant(method)
    moved, tilt, turn = jnp.zeros_like(b) if d_b is None else d_b, *[jnp.zeros_like(x)] * 2
    if jax.tree.leaves(d_a):
        r, y = b - a.matmul(x), _solution(a.T, x, _checked(method, a.T, constant(x)), method)
        r += constant(method.unreached(a, b, r) - r)
        products = lambda a: (a.matmul(x), a.T.matmul(r), a.T.matmul(y))
        changes = eqx.filter_jvp(products, (a,), (d_a,))[1]
        if changes[0] is not None:
            moved, tilt, turn = moved - changes[0], -changes[1], changes[2]
    some = _augmented(method, a, moved, tilt)[1]
    return x, some + _augmented(method, a.T, turn - some, jnp.zeros_like(b))[0]


def _checked(method: Method, a: _Stacked, b: Array) -> Array:
    """A NaN in `b` comes from a failure that has its own report."""
    x, report = method.solve(constant(a), b)
    status = jnp.where(non_finite(b), 0, report.status)
    return checked(x, report._replace(status=status), "lstsq", member=a.tall) + 0 * b.sum(0)


def _augmented(method: Method, a: _Stacked, f: Array, g: Array) -> tuple[Array, Array]:
    """The `r` and the shortest `x` with `r + A x = f` and `Aᵀ r = g`."""

    m = len(f)

    def solve(_: Any, sides: Array) -> Array:
        with own_settings():
            f, h, fixed = sides[:m], _checked(method, a.T, sides[m:]), constant(a)
            x = _checked(method, a, f - h)
            return jnp.concatenate([h + method.unreached(fixed, f, f - h - fixed.matmul(x)), x])

    product = lambda v: jnp.concatenate([v[:m] + a.matmul(v[m:]), a.T.matmul(v[:m])])
    found = jax.lax.custom_linear_solve(product, jnp.concatenate([f, g]), solve, symmetric=True)
    return found[:m], found[m:]

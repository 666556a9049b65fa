"""The largest eigenpairs by Lanczos's method, with the derivatives of `A v = λ v`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from structops._core.arrays import full_precision
from structops._core.derivatives import constant, reciprocal
from structops._core.unchecked import unchecked
from structops.linalg._numerics.eigenvectors import Ties, first_order, splitting, tied_with
from structops.linalg._numerics.krylov.cg import conjugate_gradients
from structops.linalg._numerics.krylov.ritz import largest_pairs
from structops.linalg._numerics.norms import Map, Tolerance, column_scale
from structops.linalg._protocol.report import Report, Status, checked, first_failure
from structops.linalg._safeguards.check import check_iteration
from structops.linalg._safeguards.derivatives import linear_product
from structops.linalg._safeguards.verdicts import is_asymmetric
from structops.linalg._structures.iterative.products import for_many_products, has_full_products
from structops.operators._base import Operator
from structops.operators._matrices.derivative import linearized

_MOST_COLUMNS = 100_000  # By default an iteration may multiply so many vectors.
_CG_STEPS = 10_000


class Settings(NamedTuple):
    rtol: float
    max_steps: int | None

    @staticmethod
    def of(rtol: float | None, max_steps: int | None, dtype: Any) -> "Settings":
        return Settings(rtol or (1e-10 if dtype == jnp.float64 else 1e-5), max_steps)

    def steps(self, width: int) -> int:
        return self.max_steps or max(_MOST_COLUMNS // width, 5000)

    @property
    def own(self) -> float:
        """The residual that resolves an eigenvalue on its own scale, as a share of that scale."""
        return (10 * self.rtol) ** 0.5


def block_width(op: Operator, k: int) -> int:
    """How many vectors the search for `k` eigenvalues multiplies at once."""
    return max(k + 3, 8) if has_full_products(op) else 1


def own_scale(values: Float[Array, " k+1"]) -> Float[Array, ""]:
    """The size of the first `k` eigenvalues, or else of the gap that follows them."""
    return jnp.maximum(jnp.max(jnp.abs(values[:-1])), jnp.abs(values[-2] - values[-1]))


def largest_eigenpairs(
    op: Operator, k: int, key: PRNGKeyArray, settings: Settings
) -> tuple[Float[Array, " k"], Float[Array, "n k"], Report]:
    """The `k` largest eigenvalues, ascending, each with `|A v - λ v| <= rtol |A|`.

    They may be far smaller than `|A|`. So the residuals must be small on their own scale too,
    unless all of them are zero to working precision.
    """
    fixed, width = for_many_products(constant(op)), block_width(op, k)
    eps = float(jnp.finfo(op.dtype).eps)

    def allowed(values: Array, norm: Array) -> Array:
        is_zero = jnp.max(jnp.abs(values[:k])) <= 2 * eps * norm
        own = jnp.maximum(settings.own * own_scale(values), jnp.where(is_zero, 32 * eps * norm, 0))
        return jnp.full(k, jnp.minimum(settings.rtol * norm, own))

    asymmetric = jnp.asarray(False) if op.is_symmetric else is_asymmetric(fixed, op.dtype)
    steps = jnp.where(asymmetric, 0, settings.steps(width)).astype(jnp.int32)
    end = largest_pairs(fixed._matmul, jnp.zeros(len(op), op.dtype), k, width, key, allowed, steps)
    status = first_failure(
        (end.non_finite, Status.NON_FINITE),
        (asymmetric | end.asymmetric, Status.NOT_SYMMETRIC),
        (~end.converged, Status.NOT_CONVERGED),
    )
    report = Report.exact(status, op.dtype)._replace(steps=end.steps, residual=end.residual)
    order = jnp.argsort(end.values[:k])
    known = Known(end.norm, allowed(end.values, end.norm)[0])
    return *eigenpairs(op, end.values[order], end.vectors[:, order], known, settings), report


class Known(NamedTuple):
    """What an iteration has learnt that serves the derivatives."""

    norm: Float[Array, ""]
    noise: Float[Array, ""]  # The gap within which eigenvalues count as one.
    preconditioner: Callable[[], Map] | None = None  # A pytree. It makes one for `λ - A`.


@eqx.filter_custom_jvp
def _eigenpairs(
    op: Operator, values: Array, vectors: Array, known: Known, *, settings: Settings
) -> tuple[Array, Array]:
    return values, vectors


def eigenpairs(
    op: Operator, values: Array, vectors: Array, known: Known, settings: Settings
) -> tuple[Array, Array]:
    """The largest eigenvalues of `op` and their vectors, with their derivatives attached."""
    return _eigenpairs(op, *constant((values, vectors, known)), settings=settings)


@_eigenpairs.def_jvp
@full_precision
def _eigenpairs_jvp(primals: Any, tangents: Any, *, settings: Settings) -> Any:
    """Each vector's derivative has one part inside the span of `vectors`, and one outside it.

    The first follows the rule for a dense `eigh`. The second solves `(λ - A) dv = dA v` by CG.
    Outside the span that system is positive definite, since `λ` exceeds every eigenvalue there.
    """
    op, d_op, (norm, noise, preconditioner) = primals[0], tangents[0], constant(primals[3])
    values, vectors = _eigenpairs(*primals, settings=settings)
    if not jax.tree.leaves(d_op):
        return (values, vectors), (None, None)
    change = eqx.filter_jvp(lambda op: op._matmul(vectors), (op,), (d_op,))[1]
    if change is None:
        return (values, vectors), (None, None)

    def product(matmul: Map, values: Array, vectors: Array, x: Array) -> Array:
        part = _outside(vectors, x)
        return values * part - _outside(vectors, matmul(part)) + norm * (x - part)

    def solve(b: Array) -> Array:
        usual, (fixed, *pairs) = Tolerance.of(None, b.dtype), constant((op, values, vectors))
        tolerance = Tolerance(*(max(level, settings.rtol) for level in usual))
        matmul: Any = functools.partial(product, linearized(fixed)._matmul, *pairs)
        inverse = None if preconditioner is None else preconditioner()

        def precondition(r: Array) -> Array:
            if inverse is None:
                return r
            part = _outside(pairs[1], r)
            return _outside(pairs[1], inverse(part)) + (r - part) * reciprocal(norm)

        steps = settings.max_steps or _CG_STEPS
        found, _ = conjugate_gradients(
            lambda x, _: matmul(x), precondition, b, tolerance.aim, steps
        )
        # Where `k` cuts an eigenspace, the gap is only rounding, yet CG could converge on it.
        unit = found.x / column_scale(found.x)
        cut = jnp.sum(unit * b, axis=0) < noise * jnp.sum(unit * found.x, axis=0)
        report = check_iteration(found, tolerance)
        cause = first_failure(((report.status != 0) | cut.any(), Status.NOT_CONVERGED))
        return checked(found.x, report.after(cause), "turn", member=op)

    inside = vectors.T @ change
    even = (inside + inside.T) / 2
    d_values, turn = first_order(values, even, noise, Ties())
    split = splitting(even, tied_with(values, jnp.arange(len(values)), noise, False))
    # Forward mode cannot tell whether the vectors are used, so it gives NaN and does not raise.
    outward = jax.lax.custom_linear_solve(
        functools.partial(product, linear_product(op), values, vectors),
        change - vectors @ inside,
        lambda _, b: unchecked(solve)(b),
        lambda _, b: solve(b),
    )
    return (values, vectors), (d_values, vectors @ turn + outward + split)


def _outside(vectors: Float[Array, "n k"], x: Float[Array, "n c"]) -> Float[Array, "n c"]:
    return x - vectors @ (vectors.T @ x)

"""How a computation went, and how a failure reaches the caller."""

import enum
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from structops._core import printing
from structops._core.errors import has_passed, raise_if
from structops._core.folds import largest
from structops._core.tiles import Bound
from structops._core.unchecked import unchecked
from structops.operators._base import Operator
from structops.operators._sharding.devices import largest_among_devices
from structops.ragged._layout import lookup
from structops.ragged._ragged import Ragged


class Status(enum.IntEnum):
    """One code for each remedy. Of two independent failures, the larger is reported."""

    OK = 0
    NOT_CONVERGED = 1
    OVERFLOW = 2
    UNSTABLE = 3
    SINGULAR = 4
    NOT_POSITIVE = 5
    NOT_SYMMETRIC = 6
    NON_FINITE = 7
    BIASED = 8
    # The values lack the structure that the operator was written with.
    NOT_KRONECKER = 9
    OTHER_TIMES = 10
    NOT_SORTED = 11
    WRONG_PATTERN = 12
    WRONG_RULE = 13
    EDITED = 14
    BAD_PRECONDITIONER = 15


_MESSAGES = {
    Status.NOT_CONVERGED: (
        "The iterative solver has not converged: the relative residual is {residual:.2g} after "
        "{steps} steps. Raise max_steps or rtol in so.CG(...) or so.GMRES(...), add to the "
        "diagonal, use float64, or pass solver=so.Cholesky() or solver=so.LU()."
    ),
    Status.OVERFLOW: (
        "The result overflowed and is non-finite. Rescale the operator or the right-hand side, or "
        "use float64."
    ),
    Status.UNSTABLE: (
        "The operator is singular or not positive definite to working precision, or else a part is "
        "that its method divides by: the rest beside a low-rank part in Woodbury's identity, a "
        "diagonal block of a grid, or a Kronecker product in a sum. Add to the diagonal, use "
        "float64, or pass solver=so.Cholesky(max_bytes=...) or solver=so.LU(max_bytes=...)."
    ),
    Status.SINGULAR: (
        "The operator is singular to working precision. Regularise it with "
        "op.add_diagonal(...), or use float64."
    ),
    Status.NOT_POSITIVE: (
        "The operator is not positive definite: it is indefinite, or singular to working "
        "precision. Add more noise or jitter with op.add_diagonal(...), or use float64. If it is "
        "meant to be indefinite, pass solver=so.LU()."
    ),
    Status.NOT_SYMMETRIC: (
        "The operator is not symmetric, so it is not positive definite as this method needs. Pass "
        "solver=so.LU()."
    ),
    Status.NON_FINITE: (
        "The input is non-finite: the operator or the right-hand side holds a NaN or an infinity. "
        "Check the data and the parameters; a step of training may have diverged."
    ),
    Status.NOT_KRONECKER: (
        "The diagonal term was written as a Kronecker product, but its entries have changed and "
        "are no longer one, and the whole is too large to form. Train the factors and build the "
        "operator from them, or add so.Diagonal(entries) for the general methods."
    ),
    Status.OTHER_TIMES: (
        "The kernels in this sum have different points, so it is no state-space model, and it is "
        "too large to form. Pass key= for a stochastic logdet, or "
        "solver=so.Cholesky(max_bytes=...)."
    ),
    Status.NOT_SORTED: (
        "The kernel is too large to form, and its Cholesky factor has structure only for times in "
        "rising order, which these are not. Sort the times, or use so.sqrt."
    ),
    Status.WRONG_PATTERN: (
        "The positions of sparse entries are traced or have changed, and are not as the method "
        "expected. Close over the matrix, so that they are concrete, or pass "
        "solver=so.SparseCholesky(op), made outside jit from an op of the same form and positions."
    ),
    Status.BIASED: (
        "The stochastic logdet has not converged: rounding would bias it and its "
        "gradient. Add more to the diagonal, use float64, or pass "
        "solver=so.Cholesky(max_bytes=...) for the exact one."
    ),
    Status.EDITED: (
        "The arrays inside a factorisation or an inverse have changed since it was made, as by "
        "jax.tree.map or an optimiser, so its factor fits no matrix. Change the operator, and call "
        "so.factorize or so.inv on it again."
    ),
    Status.BAD_PRECONDITIONER: (
        "The preconditioner is singular or non-finite, or is not symmetric and positive definite "
        "as CG needs. Add to its diagonal with preconditioner.add_diagonal(...), or leave it out."
    ),
    Status.WRONG_RULE: (
        "The rule that was registered for this operator disagrees with the operator's own "
        "products. Mend the rule, or pass solver=so.LU() or another solver to go without it."
    ),
}
_ASYMMETRIC = (
    "The operator is not symmetric, as this call needs. For its symmetric part, pass "
    "(op + op.T) / 2."
)
# Where another task has other remedies than a solve.
_FOR_TASK: dict[str, dict[Status, str]] = {
    "solve": {},
    "sqrt": {
        Status.NOT_SYMMETRIC: _ASYMMETRIC,
        Status.NOT_CONVERGED: (
            "The product with a square root has not converged: the relative residual is "
            "{residual:.2g} after {steps} steps. Raise max_steps or rtol in solver=so.CG(...), add "
            "to the diagonal, use float64, or take the root of op.to_dense()."
        ),
        Status.NOT_POSITIVE: (
            "The operator is not positive semidefinite: an eigenvalue is more negative than "
            "rounding explains, so it has no real square root. If it is not positive definite only "
            "through earlier rounding, add more jitter with op.add_diagonal(...), or use float64."
        ),
    },
    "eigh": {
        Status.NOT_SYMMETRIC: _ASYMMETRIC,
        Status.NOT_CONVERGED: (
            "The eigenvalues have not converged: the relative residual is {residual:.2g} after "
            "{steps} steps. Raise max_steps or rtol in so.eigh, raise k to take in a whole "
            "cluster, or use float64."
        ),
    },
    "svd": {
        Status.NOT_CONVERGED: (
            "The singular values have not converged: the relative residual is {residual:.2g} after "
            "{steps} steps. Raise max_steps or rtol in so.svd, or use float64."
        ),
    },
    "lstsq": {
        Status.NOT_CONVERGED: (
            "The least-squares solution has not converged: the backward error is {residual:.2g} "
            "after {steps} steps. Raise max_steps, rtol or damp in so.lstsq, give the columns like "
            "scales (the rows, if op is wide), or raise max_bytes for the dense method."
        ),
    },
    "function": {
        Status.NOT_SYMMETRIC: _ASYMMETRIC,
        Status.NOT_CONVERGED: (
            "The product with a matrix function has not converged: no polynomial of the degree "
            "allowed is near the function on the whole spectrum. Take a smoother function or a "
            "shorter time, raise rtol, or raise max_bytes for the dense method."
        ),
        Status.OVERFLOW: (
            "The matrix function is non-finite: it overflows, or does not exist at an eigenvalue, "
            "or is an exponential that rounding decides. Rescale or shift the operator, or use "
            "float64."
        ),
    },
    "turn": {
        Status.NOT_CONVERGED: (
            "The eigenvectors' derivative has not converged, and does not exist if the k-th "
            "eigenvalue equals the next. Choose k at a gap in the spectrum, or raise max_steps in "
            "so.eigh or so.svd."
        ),
    },
}


class Info(eqx.Module):
    """What `return_info=True` adds to a result. Each field has one entry a member.

    Attributes:
        converged: Whether the result is good. Where it isn't, the result is NaN, or else the last
            iterate of a solver that may `truncate`.
        steps: The iterations taken; 0 for a direct method.
        residual: The largest `|b - op @ x| / |b|` over the columns that were solved. It is 0
            for `inv_quad` of a ragged cross kernel, whose solutions are never formed.
        stderr: The standard error of a log-determinant or a trace, or of each entry of a diagonal;
            0 where that is exact.
        fallback: Whether the method that `so.explain` names gave way to its fallback.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> batch = so.Diagonal([[2.0], [0.0]])
        >>> x, info = so.solve(batch, jnp.ones(1), return_info=True, throw=False)
        >>> print(x[:, 0], info.converged)
        [0.5 nan] [ True False]
    """

    converged: Bool[Array, "*batch"]
    steps: Int[Array, "*batch"]
    residual: Float[Array, "*batch"]
    stderr: Float[Array, "*batch"]
    fallback: Bool[Array, "*batch"] | bool = False

    def __repr__(self) -> str:
        return printing.call(self)


class Report(NamedTuple):
    """`Info` for one matrix, or for each segment of ragged blocks, with the cause of a failure."""

    status: Int[Array, "*segments"]
    steps: Int[Array, "*segments"]
    residual: Float[Array, "*segments"]
    stderr: Float[Array, "*segments"]
    fallback: Bool[Array, "*segments"] | None = None  # `None` where the program has none.
    truncated: Bool[Array, "*segments"] | None = None  # Whether it stopped short, as was allowed.

    @staticmethod
    def exact(status: Int[ArrayLike, "*segments"], dtype: Any) -> "Report":
        shape = jnp.shape(status)
        zero = jnp.zeros(shape, dtype)
        return Report(jnp.asarray(status, jnp.int32), jnp.zeros(shape, jnp.int32), zero, zero)

    @staticmethod
    def together(reports: Sequence["Report"]) -> "Report":
        """One report for the parts of a matrix, each of which may be a batch."""
        join = lambda *parts: jnp.concatenate([part.ravel() for part in parts])
        return jax.tree.map(join, *(report.filled() for report in reports)).worst()

    @jax.jit
    def then(self, later: "Report") -> "Report":
        """Both reports. An earlier failure is the cause of a later one; errors are independent."""
        return Report(
            jnp.where(self.status != 0, self.status, later.status),
            jnp.maximum(self.steps, later.steps),
            jnp.maximum(self.residual, later.residual),
            jnp.hypot(self.stderr, later.stderr),
            either(self.fallback, later.fallback),
            either(self.truncated, later.truncated),
        )

    def after(self, status: Int[ArrayLike, "*segments"]) -> "Report":
        """This report, unless something failed before it."""
        return self._replace(status=jnp.where(status != 0, status, self.status).astype(jnp.int32))

    def unless(self, failed: Bool[ArrayLike, "*segments"], cause: Status) -> "Report":
        """This report, with a later check."""
        return self._replace(status=first_failure((failed, cause))).after(self.status)

    def worst(self) -> "Report":
        """One report for a batch of independent ones."""
        stderr = jnp.linalg.norm(jnp.ravel(self.stderr))
        return jax.tree.map(largest, self)._replace(stderr=stderr)

    def times(self, count: int) -> "Report":
        """The report for a log-determinant that counts `count` times."""
        return self._replace(stderr=self.stderr * float(count))

    def filled(self) -> "Report":
        """The same, with the leaves that any other report has."""
        never = jnp.zeros(self.status.shape, bool)
        return Report(*self[:4], *(never if flag is None else flag for flag in self[4:]))  # type: ignore[call-arg]

    def info(self) -> Info:
        status, *facts, truncated = self.filled()
        return Info((status == 0) & ~truncated, *facts)  # type: ignore[arg-type,operator]


def either(*flags: Array | None) -> Array | None:
    """Whether any is true; `None` if they all are that."""
    given = [flag for flag in flags if flag is not None]
    return functools.reduce(jnp.logical_or, given) if given else None


def first_failure(*checks: tuple[Bool[ArrayLike, ""], int]) -> Int[Array, ""]:
    """The status of the first `(failed, status)` that did fail."""
    status = jnp.zeros((), jnp.int32)
    for failed, cause in reversed(checks):
        # JAX 0.10.1 can't map a choice between two constants over an Explicit axis.
        status += jnp.asarray(failed, bool).astype(jnp.int32) * (int(cause) - status)
    return status


def one_or_nan(status: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
    """A weakly typed factor that spoils what has failed. See `first_failure` for its spelling."""
    return jnp.where(status == 0, 1 + status, jnp.nan)


def nan_if_failed(value: Array, status: Int[Array, "*batch"], rows: Ragged | None = None) -> Array:
    """`value`, with NaN for the failed members and for their derivatives.

    If `value` has a row for each slot of `rows`, the members are its segments.
    """
    status = status if rows is None else lookup(status, rows.segment_ids)
    scale = one_or_nan(status).astype(value.dtype)
    return value * scale.reshape(scale.shape + (1,) * (value.ndim - scale.ndim))


def raise_if_failed(report: Report, task: str = "solve") -> None:
    """Raise a `RuntimeError` if any member failed: now, or else when the program runs."""
    if not has_passed(report.status):
        raise_if(report.status != 0, Bound(_message, task), *report[:3], by_member=True)


def checked(
    value: Array,
    report: Report,
    task: str = "solve",
    *,
    rows: Ragged | None = None,
    member: Operator | None = None,
) -> Array:
    """`value`, for a caller that has no report to return: a failure raises, and gives NaN.

    A derivative's solve gives its `member`, so that the devices of a sharded batch all raise.
    """
    raise_if_failed(largest_among_devices(report._replace(fallback=None), member), task)
    return nan_if_failed(value, report.status, rows)


def raising(throw: bool, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, or without `throw`, `fn` with NaN for every failure, in its derivatives too."""
    return fn if throw else unchecked(fn)


def _message(task: str, status: Array, steps: Array, residual: Array) -> str:
    text = (_MESSAGES | _FOR_TASK[task])[Status(int(status))]
    text = text.format(steps=int(steps), residual=float(residual))
    return re.sub(r", (or )?use float64", "", text) if residual.dtype == jnp.float64 else text

"""How a computation went, and how a failure reaches the caller."""

import enum
import functools
import re
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from structops._core.errors import raise_if
from structops._core.folds import any_true, largest


class Status(enum.IntEnum):
    """Of two independent failures, the larger is reported."""

    OK = 0
    NOT_CONVERGED = 1
    OVERFLOW = 2
    UNSTABLE = 3
    SINGULAR = 4
    NOT_POSITIVE = 5
    NOT_SYMMETRIC = 6
    NON_FINITE = 7
    # The failures of `sqrt` and `eigh`, whose remedies differ from those of a solve.
    ROOT_NOT_CONVERGED = 8
    EIGH_NOT_CONVERGED = 9
    VECTORS_NOT_CONVERGED = 10
    INDEFINITE = 11
    NO_SYMMETRY = 12
    # The failures of one structure's method, which a general method does not share.
    NO_PIVOT = 13
    NOT_KRONECKER = 14
    NOT_DIAGONALISED = 15
    WRONG_RULE = 16
    OTHER_TIMES = 17
    NOT_SORTED = 18
    WRONG_PATTERN = 19
    BIASED = 20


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
        "Beside its low-rank part, the rest of the operator is singular to working precision, so "
        "Woodbury's identity fails. Add to the diagonal, use float64, or pass "
        "solver=so.Cholesky() or solver=so.LU()."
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
    Status.ROOT_NOT_CONVERGED: (
        "The product with a square root has not converged: the relative residual is {residual:.2g} "
        "after {steps} steps. Raise max_steps or rtol in solver=so.CG(...), add to the diagonal, "
        "use float64, or take the root of op.to_dense()."
    ),
    Status.EIGH_NOT_CONVERGED: (
        "The eigenvalues have not converged: the relative residual is {residual:.2g} after {steps} "
        "steps. Raise max_steps or rtol in so.eigh, or raise k to take in a whole cluster."
    ),
    Status.VECTORS_NOT_CONVERGED: (
        "The eigenvectors' derivative has not converged, and does not exist if the k-th eigenvalue "
        "equals the next. Choose k at a gap in the spectrum, or raise max_steps in so.eigh."
    ),
    Status.INDEFINITE: (
        "The operator is not positive semidefinite: an eigenvalue is more negative than rounding "
        "explains, so it has no real square root. If it is not positive definite only through "
        "earlier rounding, add more jitter with op.add_diagonal(...), or use float64."
    ),
    Status.NO_SYMMETRY: (
        "The operator is not symmetric, as sqrt and eigh need. For its symmetric part, pass "
        "(op + op.T) / 2."
    ),
    Status.NO_PIVOT: (
        "The grid of blocks is singular or not positive definite to working precision, or else its "
        "structured diagonal block is, and the whole is too large to form. Add to the diagonal, "
        "or pass solver=so.LU(max_bytes=...)."
    ),
    Status.NOT_KRONECKER: (
        "The diagonal term was written as a Kronecker product, but its entries have changed and "
        "are no longer one, and the whole is too large to form. Train the factors and build the "
        "operator from them, or add so.Diagonal(entries) for the general methods."
    ),
    Status.NOT_DIAGONALISED: (
        "The sum of two Kronecker products is singular to working precision, or else neither "
        "product is definite, and the whole is too large to form. Add to the diagonal, or pass "
        "solver=so.LU(max_bytes=...)."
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
        "The positions in the sparse Z of Z @ Z.T are traced or have changed, and its rows hold "
        "more entries than was expected; the whole is too large to form. Write the product where "
        "the positions are concrete: outside jit, or in a function that closes over Z."
    ),
    Status.BIASED: (
        "The stochastic logdet has not converged: rounding would bias it and its "
        "gradient. Add more to the diagonal, use float64, or pass "
        "solver=so.Cholesky(max_bytes=...) for the exact one."
    ),
    Status.WRONG_RULE: (
        "The rule that was registered for this operator disagrees with the operator's own "
        "products. Mend the rule, or pass solver=so.LU() or another solver to go without it."
    ),
}


class Info(eqx.Module):
    """What `return_info=True` adds to a result. Each field has one entry a member.

    Attributes:
        converged: Whether the result is good. Where it isn't, the result is NaN.
        steps: The iterations taken; 0 for a direct method.
        residual: The largest `|b - op @ x| / |b|` over the columns that were solved.
        stderr: The standard error of the log-determinant; 0 where that is exact.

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


class Report(NamedTuple):
    """`Info` for one matrix, with the cause of a failure."""

    status: Int[Array, ""]
    steps: Int[Array, ""]
    residual: Float[Array, ""]
    stderr: Float[Array, ""]

    @staticmethod
    def exact(status: Int[ArrayLike, ""], dtype: Any) -> "Report":
        zero = jnp.zeros((), dtype)
        return Report(jnp.asarray(status, jnp.int32), jnp.zeros((), jnp.int32), zero, zero)

    @jax.jit
    def then(self, later: "Report") -> "Report":
        """Both reports. An earlier failure is the cause of a later one; errors are independent."""
        return Report(
            jnp.where(self.status != 0, self.status, later.status),
            jnp.maximum(self.steps, later.steps),
            jnp.maximum(self.residual, later.residual),
            jnp.hypot(self.stderr, later.stderr),
        )

    def after(self, status: Int[ArrayLike, ""]) -> "Report":
        """This report, unless something failed before it."""
        return self._replace(status=jnp.where(status != 0, status, self.status).astype(jnp.int32))

    def worst(self) -> "Report":
        """One report for a batch of independent ones."""
        return Report(*map(largest, self[:3]), jnp.linalg.norm(jnp.ravel(self.stderr)))  # type: ignore[call-arg]

    def times(self, count: int) -> "Report":
        """The report for a log-determinant that counts `count` times."""
        return self._replace(stderr=self.stderr * float(count))

    def info(self) -> Info:
        return Info(self.status == 0, self.steps, self.residual, self.stderr)


def first_failure(*checks: tuple[Bool[ArrayLike, ""], Status]) -> Int[Array, ""]:
    """The status of the first `(failed, status)` that did fail."""
    status = jnp.zeros((), jnp.int32)
    for failed, cause in reversed(checks):
        status = jnp.where(failed, int(cause), status)
    return status


def non_finite(*arrays: Array) -> Bool[Array, ""]:
    return functools.reduce(jnp.logical_or, (any_true(~jnp.isfinite(a)) for a in arrays))


def nan_if_failed(value: Array, status: Int[Array, "*batch"]) -> Array:
    """`value`, with NaN for the failed members and for their derivatives."""
    scale = jnp.where(status == 0, 1, jnp.nan).astype(value.dtype)
    return value * scale.reshape(scale.shape + (1,) * (value.ndim - scale.ndim))


def raise_if_failed(report: Report) -> None:
    """Raise a `RuntimeError` if any member failed: now, or else when the program runs."""
    raise_if(report.status != 0, _message, *report[:3])


def _message(status: Array, steps: Array, residual: Array) -> str:
    text = _MESSAGES[Status(int(status))].format(steps=int(steps), residual=float(residual))
    return re.sub(r", (or )?use float64", "", text) if residual.dtype == jnp.float64 else text

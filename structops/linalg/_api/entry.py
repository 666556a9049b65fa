"""What every entry point does first and last."""

from typing import Any, TypeAlias, TypedDict

from jaxtyping import ArrayLike, Float

from structops._core.arrays import check_fixed
from structops.linalg._protocol.report import Report, one_or_nan, raise_if_failed
from structops.linalg._protocol.solvers import Solver
from structops.operators import _simplify
from structops.operators._algebra import check_square
from structops.operators._base import Operator, at_least, symmetry
from structops.operators._matrices.dense import Dense, as_operator
from structops.operators._spoiling import spoiled_operator

Square: TypeAlias = Operator | Float[ArrayLike, "*batch n n"]


class Options(TypedDict, total=False):
    """The keywords that have no bearing on a result's type."""

    solver: Solver | None
    throw: bool


def as_square(op: Any, action: str) -> Operator:
    op = as_operator(op, "op")
    check_square(op, action)
    check_fixed(op.shape, "op", action)
    return op


def finish(outcome: tuple[Any, Report], return_info: bool, throw: bool, task: str = "solve") -> Any:
    """The result. This is outside our own `jit`, so that an eager failure raises at once."""
    result, report = outcome
    if throw:
        raise_if_failed(report, task)
    return (result, report.info()) if return_info else result


def unless_failed(op: Operator, report: Report, throw: bool) -> Operator:
    """`op`, or an operator of NaN."""
    if throw:
        return spoiled_operator(op, report.status != 0)
    factor = one_or_nan(report.status)
    if isinstance(op, Dense):
        return at_least(Dense(op.a * factor), symmetry(op))
    return _simplify.scale(op, factor)

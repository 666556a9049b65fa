"""A kernel on times that is a state-space model, plus noise: the Kalman filter."""

import jax.numpy as jnp

from structops.linalg._factors.base import Factor
from structops.linalg._markov.draws import state_root
from structops.linalg._markov.factor import MarkovFactor, kernels_of, total_state
from structops.linalg._markov.root import RootFactor, filter_root
from structops.linalg._plan import Plan
from structops.linalg._report import Report, Status, first_failure
from structops.linalg._routing import general
from structops.linalg._routing.dispatch import Made, Rule
from structops.linalg._routing.view import View
from structops.linalg._rules import kronecker
from structops.operators._base import Operator
from structops.operators._ragged.blocks import RaggedBlocks
from structops.ragged._segments import longest

# Cholesky is quicker on a series with fewer points than this for each entry of the state.
_POINTS_A_STATE = 24


def serves(op: Operator, plan: Plan, length: int) -> bool:
    """Whether the filter applies to `op`, and beats Cholesky on series of this `length`."""
    if plan.solver is not None or not op.is_psd or len(op) <= general.FALLBACK_SIZE:
        return False
    return length > _POINTS_A_STATE * total_state(op) and all(k.y is None for k in kernels_of(op))


def has_one_time(op: Operator) -> bool:
    """Whether the kernels in `op` are known to have the same points."""
    first, *others = kernels_of(op)
    return all(kernel.x is first.x for kernel in others)


def serves_segments(op: Operator, plan: Plan) -> bool:
    """Whether `op` is ragged blocks, whose segments are series that the filter serves."""
    return isinstance(op, RaggedBlocks) and serves(op, plan, longest(op.rows)) and has_one_time(op)


def _factor(view: View, plan: Plan) -> Factor | None:
    if not serves(view.op, plan, len(view.op)):
        return None
    fast = MarkovFactor(view.op, plan.dtype, general.falls_back(view.op, plan))
    return fast if has_one_time(view.op) else general.with_fallback(fast, plan, iterate=True)


def sampling_root(op: Operator, plan: Plan) -> Made | None:
    """A wide `R` with `R @ R.T = op`, for one matrix or for ragged blocks, if the filter serves it.

    Times may be in any order, or repeated, and there need be no noise.
    """
    length = longest(op.rows) if isinstance(op, RaggedBlocks) else len(op)
    if not serves(op, plan, length) or not has_one_time(op):
        return None
    root, status = state_root(MarkovFactor(op, plan.dtype))
    return root, Report.exact(jnp.max(status, initial=0), plan.dtype)


def _cholesky(view: View, plan: Plan) -> Made | None:
    """The order of the times is not known until the program runs, so a dense factor comes first."""
    if not plan.excess(view.op) or not serves(view.op, plan, len(view.op)):
        return None
    root, status = filter_root(MarkovFactor(view.op, plan.dtype))
    unsorted = jnp.any(root.lanes.order != jnp.arange(len(root)))
    later = Report.exact(first_failure((unsorted, Status.NOT_SORTED)), plan.dtype)
    return root, later.after(status)


def _factor_of_sum(view: View, plan: Plan) -> Factor | None:
    found = _factor(view, plan)
    return kronecker.SUM_RULE.factor(view, plan) if found is None else found  # type: ignore[misc]


def _factor_of_root(view: View, plan: Plan) -> Factor | None:
    return RootFactor(len(view.op), view.core) if view.is_bare and plan.solver is None else None


RULE = Rule(_factor, cholesky=_cholesky)
SUM_RULE = Rule(_factor_of_sum, cholesky=_cholesky)
ROOT_RULE = Rule(_factor_of_root)

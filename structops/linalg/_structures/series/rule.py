"""A kernel on times that is a state-space model, plus noise: the Kalman filter."""

import jax.numpy as jnp

from structops.linalg._protocol.factor import Factor
from structops.linalg._protocol.plan import Made, Plan, Rule, of_type
from structops.linalg._protocol.report import Report, Status
from structops.linalg._protocol.view import View
from structops.linalg._structures.ragged.joined import JoinedFactor, as_blocks
from structops.linalg._structures.series.factor import FilterFactor
from structops.linalg._structures.series.root import FilterRoot, FilterRootFactor, filter_root
from structops.linalg._structures.series.series import Timeline
from structops.operators._base import Operator
from structops.operators._composites.sum import Sum
from structops.operators._matrices.kernel import Kernel
from structops.operators._ragged.blocks import RaggedBlocks
from structops.operators._recognition.series import has_one_time, is_long_series


def _serves(op: Operator, plan: Plan) -> bool:
    return plan.solver is None and is_long_series(op)


def _factor(view: View, plan: Plan) -> Factor | None:
    op = view.op
    if not _serves(op, plan):
        return None
    may_differ = not has_one_time(op)  # If the times do, it is no state-space model.
    fallback = plan.fallback(op, whole=may_differ, iterate=may_differ)
    return FilterFactor(op, plan).with_fallback(fallback)


def _factor_of_segments(view: View, plan: Plan) -> Factor | None:
    blocks = as_blocks(view)
    if not isinstance(blocks, RaggedBlocks) or not (_serves(blocks, plan) and has_one_time(blocks)):
        return None
    return JoinedFactor(FilterFactor(blocks, plan).with_fallback(plan.fallback(blocks)), True)


def _cholesky(view: View, plan: Plan) -> Made | None:
    """The order of the times is not known until the program runs, so a dense factor comes first."""
    if not plan.excess(view.op) or not _serves(view.op, plan):
        return None
    root, status = filter_root(Timeline.of(view.op, plan.dtype))
    unsorted = jnp.any(root.lanes.order != jnp.arange(len(root)))
    return root, Report.exact(status, plan.dtype).unless(unsorted, Status.NOT_SORTED)


def _factor_of_root(view: View, plan: Plan) -> Factor | None:
    serves = view.is_bare and plan.solver is None
    return FilterRootFactor(len(view.op), view.core) if serves else None


RULE = Rule(of_type(Kernel | Sum), _factor, cholesky=_cholesky)
SEGMENTS_RULE = Rule(of_type(RaggedBlocks), _factor_of_segments)
ROOT_RULE = Rule(of_type(FilterRoot), _factor_of_root)

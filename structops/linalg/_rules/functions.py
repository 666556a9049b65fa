"""An inverse or a square root, through the matrix that it was made of."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array

from structops.linalg._factors.base import Factor
from structops.linalg._factors.inverse import InverseFactor
from structops.linalg._plan import Plan
from structops.linalg._report import Report
from structops.linalg._routing import dispatch, general
from structops.linalg._routing.dispatch import Made, Rule
from structops.linalg._routing.view import View
from structops.linalg._spectral.root import RootFactor
from structops.linalg._spectral.symmetric import Spectrum, clipped_sqrt
from structops.operators._base import Symmetry, at_least


def _inverse_factor(view: View, plan: Plan) -> Factor | None:
    op = view.core
    if not view.is_bare or plan.solver is not None:
        return None
    # The kept factor has neither derivatives nor the caller's key.
    again = Plan.of(plan.dtype, plan.throw, op.solver)
    plan = plan.replace(solver=again.solver, max_bytes=again.max_bytes)
    return InverseFactor(len(op), op, dispatch.factor(op.op, plan) if plan.logdet else op.factor)


def _inverse_of_inverse(view: View, plan: Plan) -> Made | None:
    op = view.core
    return (op.op, Report.exact(op.factor.status(), plan.dtype)) if view.is_bare else None


def _root_of_inverse(view: View, plan: Plan) -> Made | None:
    if not view.is_bare or general.is_small(view.op, plan):
        return None
    root, report = dispatch.root(view.core.op, plan)
    inverse, second = dispatch.inverse(root, plan)
    return inverse, report.then(second)


def _root_factor(view: View, plan: Plan) -> Factor | None:
    op = view.core
    if not view.is_bare or plan.solver is not None:
        return None
    return RootFactor(len(op), op, dispatch.factor(at_least(op.op, Symmetry.PSD), plan))


def _spectrum(fn: Callable[[Array], Array], view: View, plan: Plan) -> Spectrum | None:
    if not view.is_bare or len(view.op) <= general.LARGEST_PART:
        return None
    return dispatch.mapped_spectrum(view.op, view.core.op, fn, plan)


INVERSE_RULE = Rule(
    _inverse_factor,
    _inverse_of_inverse,
    _root_of_inverse,
    spectrum=functools.partial(_spectrum, jnp.reciprocal),
)
ROOT_RULE = Rule(_root_factor, spectrum=functools.partial(_spectrum, clipped_sqrt))

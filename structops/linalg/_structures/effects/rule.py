"""A diagonal plus terms `Z @ G @ Z.T` with a sparse `Z`, by Woodbury's identity."""

import math
from typing import Any, cast

import numpy as np

from structops._core.tiles import Bound
from structops.linalg._protocol.factor import Factor
from structops.linalg._protocol.plan import Plan, Rule
from structops.linalg._protocol.view import WOODBURY_SIZE, View, read
from structops.linalg._safeguards.fallback import Fallback
from structops.linalg._structures.effects.designs import Effect
from structops.linalg._structures.effects.factor import EffectsFactor
from structops.linalg._structures.effects.sparse import is_as_sparse, sparse_effects
from structops.linalg._structures.sparse import rule as sparse
from structops.operators._base import Operator
from structops.operators._composites.scaled import diagonal_values
from structops.operators._recognition.sparse import has_one_design, is_effect

# Up to this many columns a dense capacitance matrix is too cheap for a guess or an analysis.
_FEW_COLUMNS = 256
_FEW_FLOPS = 2e10


def _factor(view: View, plan: Plan, eliminate: bool = True) -> Factor | None:
    op = view.op
    if plan.solver is not None or len(op) <= WOODBURY_SIZE:
        return None
    effects = [Effect.of(term, plan.dtype) for term in view.terms]
    rank = sum(effect.levels for effect in effects)
    is_small = lambda dense: 2 * dense <= len(op) and not plan.excess(op, (dense, rank))
    can_wait = lambda effect: not effect.u.known and rank <= _FEW_COLUMNS and is_small(rank)
    runs = [
        len(e.u.pattern.disjoint) if eliminate and e.is_diagonal and not can_wait(e) else 0
        for e in effects
    ]
    d, dense = diagonal_values(cast(Operator, view.diagonal)).astype(plan.dtype), rank - max(runs)
    is_gram = op.is_symmetric or all(map(has_one_design, view.terms))
    if dense > _FEW_COLUMNS and eliminate and (is_gram or not is_small(dense)):
        if 2 * rank > len(op) and is_as_sparse(view.terms):
            found = sparse.factor(view, plan)
            if found is not None or rank >= len(op):
                return found
        # Crossed groupings fill the dense part in any case, and the dense method compiles sooner.
        is_cheap = is_small(dense) and 2 * rank * dense**2 < _FEW_FLOPS
        found = sparse_effects(op, view.terms, d, plan, dense**2 / 8 if is_cheap else math.inf)
        if found is not None:
            return found.with_fallback(plan.fallback(op, whole=True, iterate=True))
    if not is_small(dense):
        return None
    lead, presumed = runs.index(max(runs)) if max(runs) else None, plan.needs_positive(op)
    fast = EffectsFactor(op, effects, d, lead, presumed)
    if lead is None or effects[lead].u.known or not is_small(rank):
        return fast.with_fallback(plan.fallback(op, whole=True, iterate=True))
    make = Bound(_without_a_guess, type(plan), plan.dtype, presumed)
    return fast.with_fallback(Fallback("all columns at once", make, plan.key, True, False))


def _without_a_guess(
    planner: type[Plan], dtype: np.dtype, presumed: bool, op: Operator, key: Any
) -> Any:
    return _factor(read(op), planner.of(dtype, False, key=key, definite=presumed), eliminate=False)


def _applies(view: View) -> bool:
    return view.is_a(Operator) and view.diagonal is not None and all(map(is_effect, view.terms))


RULE = Rule(_applies, _factor)

"""A diagonal plus terms `Z @ G @ Z.T` with a sparse `Z`, by Woodbury's identity."""

from typing import Any

import numpy as np

from structops._core.tiles import Bound
from structops.linalg._factors.base import Factor
from structops.linalg._factors.fallback import Backup, FallbackFactor
from structops.linalg._plan import Plan
from structops.linalg._routing import general
from structops.linalg._routing.dispatch import Rule
from structops.linalg._routing.view import WOODBURY_SIZE, View, read
from structops.linalg._sparse.designs import Effect
from structops.linalg._sparse.effects import EffectsFactor
from structops.linalg._sparse.kinds import is_effect
from structops.operators._base import Operator
from structops.operators._composites.scaled import diagonal_values

# Up to this many columns a dense capacitance matrix is too cheap to be worth a guess.
_FEW_COLUMNS = 256


def _factor(view: View, plan: Plan, eliminate: bool = True) -> Factor | None:
    op = view.op
    if view.diagonal is None or plan.solver is not None or len(op) <= WOODBURY_SIZE:
        return None
    if not all(map(is_effect, view.terms)):
        return None
    effects = [Effect.of(term, plan.dtype) for term in view.terms]
    rank = sum(effect.levels for effect in effects)
    is_small = lambda dense: 2 * dense <= len(op) and not plan.excess(op, (dense, rank))
    can_wait = lambda effect: not effect.u.known and rank <= _FEW_COLUMNS and is_small(rank)
    runs = [
        len(e.u.pattern.disjoint) if eliminate and e.is_diagonal and not can_wait(e) else 0
        for e in effects
    ]
    if not is_small(rank - max(runs)):
        return None
    lead = runs.index(max(runs)) if max(runs) else None
    d, presumed = diagonal_values(view.diagonal).astype(plan.dtype), plan.needs_positive(op)
    fast = EffectsFactor(op, effects, d, lead, presumed)
    if lead is None or effects[lead].u.known or not is_small(rank):
        return general.with_fallback(fast, plan, iterate=True)
    make = Bound(_without_a_guess, plan.dtype, presumed)
    return FallbackFactor(fast, plan.key, Backup("all columns at once", make, True))


def _without_a_guess(dtype: np.dtype, presumed: bool, op: Operator, key: Any) -> Any:
    return _factor(read(op), Plan.of(dtype, False, key=key, definite=presumed), eliminate=False)


RULE = Rule(_factor)

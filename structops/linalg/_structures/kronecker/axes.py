"""Kronecker sums, `A ⊗ I + I ⊗ B`, in which each term acts along one axis of a grid.

The terms commute. So the eigenvectors are the Kronecker product of theirs, and the eigenvalues are
all sums of theirs.
"""

import functools
import math

import jax.numpy as jnp

from structops._core.derivatives import constant
from structops.linalg._protocol.plan import Made, Plan, Rule, Spectrum, of_type
from structops.linalg._protocol.report import Report
from structops.linalg._protocol.view import View
from structops.linalg._safeguards.verdicts import root_status
from structops.linalg._structures.roots import SpectralRoot
from structops.operators import _simplify
from structops.operators._base import Operator, Symmetry, at_least, symmetry
from structops.operators._composites.kronecker import Kronecker
from structops.operators._composites.scaled import Scaled, unscaled
from structops.operators._composites.sum import Sum
from structops.operators._matrices.diagonal import Identity
from structops.operators._matrices.zero import Zero


def along_each_axis(view: View) -> list[Operator] | None:
    """What the terms do along each axis, which may be `Zero`. The diagonal term is left out."""
    if view.low_rank or not view.terms:
        return None
    parts: dict[tuple[int, int], Operator] = {}
    for term in view.terms:
        core = unscaled(term)
        if not isinstance(core, Kronecker) or core.sizes(0) != core.sizes(1):
            return None
        acts = [i for i, f in enumerate(core.factors) if not isinstance(unscaled(f), Identity)]
        if len(acts) != 1:
            return None
        part, before = core.factors[acts[0]], math.prod(core.sizes(0)[: acts[0]])
        for other in (term, *core.factors[: acts[0]], *core.factors[acts[0] + 1 :]):
            if isinstance(other, Scaled):
                part = _simplify.scale(part, other.scale, symmetry(term))
        span = before, before * len(part)
        parts[span] = _simplify.add(parts[span], part) if span in parts else part
    axes: list[Operator] = []
    done, level = 1, min(symmetry(view.op), Symmetry.SYMMETRIC)
    for start, end in [*sorted(parts), (len(view.op), 0)]:
        if start % done:
            return None
        axes += [Zero(start // done, start // done)] if start > done else []
        axes += [at_least(parts[start, end], level)] if end else []
        done = end
    return axes if len(axes) > 1 else None


def _spectrum(view: View, plan: Plan) -> Spectrum | None:
    if view.diagonal is not None or (axes := along_each_axis(view)) is None:
        return None
    values, vectors, reports = zip(*map(plan.for_parts().spectrum, axes), strict=True)
    sums = functools.reduce(lambda a, b: jnp.ravel(a[:, None] + b[None]), values)
    return Spectrum(sums, Kronecker(vectors), Report.together(reports))


def _root(view: View, plan: Plan) -> Made | None:
    varying, axes = view.diagonal is not None and view.shift is None, along_each_axis(view)
    if varying or axes is None or plan.forms_root(view.op) or not all(map(plan.forms_root, axes)):
        return None
    values, vectors, report = plan.spectrum(constant(view.op))
    status = Report.exact(root_status(values, max(map(len, axes))), plan.dtype)
    return SpectralRoot(view.op, values, vectors), report.then(status)


RULE = Rule(of_type(Sum), root=_root, spectrum=_spectrum)

"""The inverse's diagonal and a kernel's quadratic forms, for a factor that is built on the filter.

Around the filter there may be a scale, a low-rank term such as a trend, and a fallback.
"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from structops.kernels._features import split_finite
from structops.linalg._factors.composite import ProductFactor
from structops.linalg._factors.direct import DiagonalFactor
from structops.linalg._factors.fallback import FallbackFactor
from structops.linalg._factors.woodbury import WoodburyFactor
from structops.linalg._markov.cross import cross_forms
from structops.linalg._markov.factor import MarkovFactor, total_state
from structops.linalg._markov.segments import FilteredSegments
from structops.linalg._report import Report
from structops.linalg._routing.thin import split_thin
from structops.operators._base import Operator, transpose
from structops.operators._composites.scaled import unscaled
from structops.operators._matrices.diagonal import Identity
from structops.operators._matrices.kernel import Kernel

Found = tuple[Float[Array, " m"], Report]


def _inner(factor: Any) -> Any:
    if isinstance(factor, FallbackFactor):
        # An iterative fallback is for a matrix that can't be formed, so it can't serve here.
        return None if factor.backup.name in ("CG", "GMRES") else factor.fast
    if isinstance(factor, ProductFactor) and len(factor.factors) == 2:
        scale, inner = factor.factors
        is_scale = isinstance(scale, DiagonalFactor) and scale.d.shape == scale._mapped_shape
        return inner if is_scale else None
    return factor.base if isinstance(factor, WoodburyFactor) and factor.is_gram else None


def has_filter(factor: Any) -> bool:
    """Whether `inverse_diagonal` serves `factor`, or each member of it."""
    filters = isinstance(factor, MarkovFactor | FilteredSegments)
    return filters or (factor is not None and has_filter(_inner(factor)))


def has_forms(factor: Any, cross: Any) -> bool:
    """Whether `column_forms` serves `factor` and `cross`, or each member of them."""
    if isinstance(factor, MarkovFactor):
        return type(unscaled(cross)) is Kernel and total_state(cross) < jnp.inf
    if not has_filter(factor) or type(kernel := unscaled(cross)) is not Kernel:
        return False
    if isinstance(factor, WoodburyFactor):
        rest, _ = split_finite(kernel.k, 1, factor.size // 2)
        return rest is not None and has_forms(factor.base, eqx.tree_at(lambda c: c.k, kernel, rest))
    return has_forms(_inner(factor), cross)


def inverse_diagonal(factor: Any, throw: bool) -> Found:
    """`diag(A⁻¹)`."""
    if isinstance(factor, MarkovFactor | FilteredSegments):
        return factor.inverse_diagonal()
    found, report = inverse_diagonal(_inner(factor), throw)
    if isinstance(factor, WoodburyFactor):
        return found - _correction(factor, factor.left), factor.report.then(report)
    return _finished(factor, found, report, Identity(factor.size))


def column_forms(factor: Any, cross: Operator, throw: bool) -> Found:
    """`diag(crossᵀ A⁻¹ cross)`."""
    if isinstance(factor, MarkovFactor):
        found, status = cross_forms(factor, cross)
        return found, Report.exact(status, found.dtype)
    if not isinstance(factor, WoodburyFactor):
        return _finished(factor, *column_forms(_inner(factor), cross, throw), cross)
    rest: Any
    rest, thin = split_thin(cross)
    found, report = column_forms(factor.base, rest, throw)
    found -= _correction(factor, transpose(rest)._matmul(factor.left))
    if thin is not None:
        outer = thin.outer(found.dtype)
        (solved, second), weights = factor.solve(outer.u, throw), outer.right * outer.each_scale
        partners = 2 * transpose(rest)._matmul(solved) + weights @ (outer.u.T @ solved)
        found, report = found + jnp.sum(weights * partners, axis=1), report.then(second)
    return found, factor.report.then(report)


def _correction(factor: WoodburyFactor, seen: Float[Array, "m r"]) -> Float[Array, " m"]:
    """What the low-rank term takes from the forms of columns `b`, given `bᵀ B⁻¹ U`."""
    return jnp.sum(seen * factor.scales * factor.capacitance.solve(seen.T).T, axis=1)


def _finished(factor: Any, found: Array, report: Report, columns: Operator) -> Found:
    """The forms of `columns` for a scale or a fallback, given those for the factor inside it."""
    if isinstance(factor, ProductFactor):
        scale: Any = factor.factors[0]
        return found / scale.divisor, report.after(scale.status())

    def densely(backup: Any, columns: Operator) -> Found:
        forms = backup.quadratic(columns._dense().astype(found.dtype), False, False)
        return forms.inv_quad, forms.report

    return factor._or_else(found, report, densely, columns)

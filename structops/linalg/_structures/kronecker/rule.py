"""Kronecker products: factor by factor, or with a second term by their eigenvectors."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structops._core.derivatives import constant, reciprocal
from structops.linalg._numerics.dense import steep_sqrt
from structops.linalg._protocol.factor import Factor, Method
from structops.linalg._protocol.plan import DENSE_ROWS, Made, Plan, Rule, Spectrum, of_type
from structops.linalg._protocol.report import Report
from structops.linalg._protocol.view import View, read
from structops.linalg._safeguards.verdicts import divisor_status, root_status
from structops.linalg._structures.dense.spectrum import Eigen
from structops.linalg._structures.diagonal import singular
from structops.linalg._structures.kronecker.sums import (
    KroneckerPairFactor,
    Scaling,
    ShiftedKroneckerFactor,
)
from structops.linalg._structures.products import Chain, in_turn
from structops.linalg._structures.roots import SpectralRoot
from structops.operators import _simplify
from structops.operators._base import Operator, symmetry, with_symmetry
from structops.operators._composites.kronecker import Kronecker, along_axes
from structops.operators._composites.scaled import diagonal_values, is_diagonal, unscale
from structops.operators._composites.sum import Sum
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.diagonal import Diagonal, Identity, kronecker_axes

_DENSE_SIZE = 1024  # Beyond this, the memory planned for a fallback would slow every call.


class KroneckerFactor(Chain):
    """`(A ⊗ B)⁻¹ = A⁻¹ ⊗ B⁻¹`, for square factors."""

    def method(self) -> Method:
        return Method("Kronecker product, factor by factor", 0)

    def solve(self, b: Float[Array, "n k"]) -> tuple[Float[Array, "n k"], Report]:
        reports = []

        def solve(factor: Factor, columns: Array) -> Array:
            x, report = factor.solve(columns)
            reports.append(report)
            return x

        maps: Any = {a: functools.partial(solve, f) for a, f in enumerate(self.factors)}
        return along_axes(maps, b, [factor.size for factor in self.factors]), in_turn(reports)


def _is_square(op: Any) -> bool:
    return isinstance(op, Kronecker) and op.sizes(0) == op.sizes(1)


def _factor(view: View, plan: Plan) -> Factor | None:
    op = view.core
    if not view.is_bare:
        return _factor_of_sum(view, plan)
    if not _is_square(op):
        return singular(op, plan)
    plan = plan.replace(chained=True)
    factors = (
        plan.part(i).replace(columns=plan.columns * len(op) // len(f)).factor(f)
        for i, f in enumerate(op.factors)
    )
    return KroneckerFactor(len(op), tuple(factors))


def _factor_of_sum(view: View, plan: Plan) -> Factor | None:
    op, dtype, pairs = view.op, plan.dtype, list(map(unscale, view.terms))
    if plan.solver is not None or len(pairs) > 2 or not all(_is_square(k) for _, k in pairs):
        return None
    terms = [Scaling(scale, product.factors) for scale, product in pairs]  # type: ignore[attr-defined]
    positive, shift = plan.needs_positive(op), view.shift
    if len(terms) == 1 and shift is not None and op.is_symmetric:
        if not _fits(terms, plan):
            return None
        shifted = ShiftedKroneckerFactor(terms[0], shift.astype(dtype), positive)
        # Unlike eigenvalues, Cholesky loses nothing where the rows have very different units.
        return shifted.with_fallback(
            plan.fallback(op) if positive and len(op) <= _DENSE_SIZE else None
        )
    # Symmetry that is not declared is a guess, and a wrong one would cost a kept factor every time.
    if len(op) <= DENSE_ROWS or (plan.kept and not op.is_symmetric and not plan.excess(op)):
        return None

    flat = None
    if view.diagonal is not None:
        diagonal = _as_product(view.diagonal, dtype)
        if diagonal is None:
            return None
        if len(terms) == 2:
            return _with_diagonal_absorbed(view, terms, plan)
        terms.append(diagonal)
        flat = None if shift is not None else view.diagonal._diagonal().astype(dtype)
    pair = _aligned(*terms)
    if pair is None or not _fits(pair, plan):
        return None
    fast = KroneckerPairFactor(op, pair[0], pair[1], flat, positive, dtype)
    return fast.with_fallback(plan.fallback(op, whole=True, iterate=True))


def _fits(terms: Sequence[Scaling], plan: Plan) -> bool:
    return not any(plan.excess(f) for term in terms for f in term.factors if not is_diagonal(f))


def _as_product(diagonal: Operator, dtype: np.dtype) -> Scaling | None:
    """A diagonal as the Kronecker product that it was written as. The factor checks that."""
    values = diagonal_values(diagonal).astype(dtype)
    if not values.ndim:
        return Scaling(values, [Identity(len(diagonal))])
    axes = kronecker_axes(diagonal)
    if axes is None:
        return None
    # Each factor is the line through the largest entry, which is not zero unless all are.
    grid = constant(values).reshape([size for size, _ in axes])
    peak = jnp.unravel_index(jnp.argmax(jnp.abs(grid)), grid.shape)
    line = lambda k: grid[(*peak[:k], slice(None), *peak[k + 1 :])] * reciprocal(grid[peak])
    factors = [Diagonal(line(k)) if varies else Identity(n) for k, (n, varies) in enumerate(axes)]
    return Scaling(grid[peak], factors)


def _with_diagonal_absorbed(view: View, terms: list[Scaling], plan: Plan) -> Factor | None:
    """Two products and a constant diagonal, where one product is `I ⊗ B`: `I ⊗ (B + s I)`."""
    for i, (scale, factors) in enumerate(terms):
        full = [k for k, f in enumerate(factors) if not isinstance(f, Identity)]
        if len(full) == 1 and view.shift is not None:
            shifted = list(factors)
            shifted[full[0]] = _simplify.shift(_simplify.scale(factors[full[0]], scale), view.shift)
            equal = with_symmetry(Sum([view.terms[1 - i], Kronecker(shifted)]), symmetry(view.op))
            return _factor_of_sum(read(equal), plan)
    return None


def _aligned(*terms: Scaling) -> list[Scaling] | None:
    """Two products with factors of the same sizes: identities are split, and others are joined."""

    def ends(term: Scaling) -> list[int]:
        return list(itertools.accumulate(map(len, term.factors), operator.mul))

    def allows(term: Scaling, cut: int) -> bool:
        spans = zip(term.factors, ends(term), strict=True)
        within = lambda f, end: end % cut == 0 and cut % (end // len(f)) == 0
        return cut in ends(term) or any(isinstance(f, Identity) and within(f, e) for f, e in spans)

    cuts = sorted({c for t in terms for c in ends(t) if c > 1 and all(allows(u, c) for u in terms)})
    if len(cuts) < 2 or any(b % a for a, b in itertools.pairwise(cuts)):
        return None

    def between(term: Scaling, low: int, high: int) -> Operator:
        parts: list[Operator] = []
        for f, end in zip(term.factors, ends(term), strict=True):
            size = min(end, high) // max(end // len(f), low)
            if isinstance(f, Identity):
                parts += [Identity(size)] if size > 1 else []
            elif low < end <= high or end == low == 1:
                parts.append(f)
        if all(isinstance(part, Identity) for part in parts):
            return Identity(high // low)
        joined = parts[0] if len(parts) == 1 else Kronecker(parts)
        return (
            Diagonal(joined._diagonal())
            if len(parts) > 1 and all(map(is_diagonal, parts))
            else joined
        )

    spans = list(itertools.pairwise([1, *cuts]))
    return [Scaling(term.scale, [between(term, *span) for span in spans]) for term in terms]


def _inverse(view: View, plan: Plan) -> Made | None:
    if not (view.is_bare and _is_square(view.core)):
        return None
    inverses, reports = zip(*(plan.inverse(f) for f in view.core.factors), strict=True)
    return Kronecker(inverses), Report.together(reports)


def _by_factors(task: str, view: View, plan: Plan) -> Made | None:
    """The product of the factors' square roots. Two negative factors also make a PSD product."""
    if view.diagonal is not None or not _is_square(view.core):
        return None
    sign, factors = jnp.where(view.scale < 0, -1.0, 1.0), []
    for factor in view.core.factors[:-1]:
        if not factor.is_psd and factor._has_cheap_entries:
            own = jnp.where(factor._diagonal().sum() < 0, -1.0, 1.0)
            factor, sign = _simplify.scale(factor, own), sign * own
        factors.append(factor)
    factors.append(_simplify.scale(view.core.factors[-1], sign))
    roots, reports = zip(*(getattr(plan, task)(factor) for factor in factors), strict=True)
    size = jnp.abs(view.scale)
    status = (
        divisor_status(size, True)
        if task == "cholesky"
        else root_status(size.astype(plan.dtype), 1)
    )
    report = Report.together(reports).after(status)
    return _simplify.scale(Kronecker(roots), steep_sqrt(size)), report


def _root(view: View, plan: Plan) -> Made | None:
    product, shift = view.core, view.shift
    if shift is None or not _is_square(product):
        return _by_factors("root", view, plan)
    if not all(is_diagonal(f) or plan.forms_root(f) for f in product.factors):
        return None
    values, vectors, reports = [], [], [Report.exact(0, plan.dtype)]
    for factor in product.factors:
        if is_diagonal(factor):
            values.append(factor._diagonal().astype(plan.dtype))
            vectors.append(Identity(len(factor)))
        else:
            eigen = Eigen.of(factor._dense().astype(plan.dtype), factor.is_symmetric)
            values.append(eigen.values)
            vectors.append(Dense(eigen.vectors))  # type: ignore[arg-type]
            reports.append(Report.exact(eigen.status, plan.dtype))
    spectrum = view.scale * functools.reduce(jnp.kron, values) + shift
    report = Report.exact(root_status(spectrum, max(product.sizes(0))), plan.dtype)
    root = SpectralRoot(view.op, spectrum, Kronecker(vectors))
    return root, Report.together(reports).then(report)


def _spectrum(view: View, plan: Plan) -> Spectrum | None:
    if not (view.is_bare and _is_square(view.core)):
        return None
    parts = (plan.for_parts().spectrum(f) for f in view.core.factors)
    values, vectors, reports = zip(*parts, strict=True)
    return Spectrum(
        functools.reduce(jnp.kron, values), Kronecker(vectors), Report.together(reports)
    )


RULE = Rule(
    of_type(Kronecker),
    _factor,
    _inverse,
    _root,
    functools.partial(_by_factors, "cholesky"),
    _spectrum,
)
SUM_RULE = Rule(of_type(Sum), _factor_of_sum)

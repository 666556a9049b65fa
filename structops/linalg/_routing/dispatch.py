"""The five things that are made of one square matrix, each by the row of the table for its view.

What holds for every structure is done here: a scale comes out, a constant diagonal shifts the
eigenvalues, and an operator that has an equal one is replaced by it. Where no rule applies, the
general method runs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from structops._core.arrays import own_settings
from structops.linalg._factors.base import Factor, checked, constant
from structops.linalg._factors.composite import ProductFactor
from structops.linalg._factors.direct import DiagonalFactor, divisor_status
from structops.linalg._factors.inverse import Inverse
from structops.linalg._factors.verified import VerifiedFactor
from structops.linalg._markov.forms import has_filter, inverse_diagonal
from structops.linalg._plan import Plan
from structops.linalg._report import Report
from structops.linalg._routing import general
from structops.linalg._routing.view import View, read
from structops.linalg._solvers import CG, GMRES
from structops.linalg._spectral.root import StructuredRoot
from structops.linalg._spectral.symmetric import Spectrum
from structops.operators import _simplify
from structops.operators._base import Operator, Symmetry, at_least, symmetry, with_symmetry
from structops.operators._batching.mapping import vmap
from structops.operators._batching.members import Members
from structops.operators._batching.repeat import Repeat, as_repeat
from structops.operators._batching.stack import Stack, as_stack
from structops.operators._composites.scaled import unscaled
from structops.operators._composites.sum import terms_of, total
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.diagonal import Identity
from structops.operators._matrices.zero import Zero
from structops.operators._sharding.devices import map_members

Made = tuple[Operator, Report]


class Rule(NamedTuple):
    """A row of the table. Each entry takes a view and a plan, and returns `None` if it is no help.

    The view may have a scale and a diagonal term, which an entry must take into account or decline.
    An entry of `factor` is also asked when the caller chose Cholesky or LU, and should then help
    only by splitting the matrix into independent parts.

    Attributes:
        factor: For solves and log-determinants.
        inverse: An inverse of the same structure. Without one, the inverse holds the factor.
        root: The symmetric square root.
        cholesky: The lower-triangular square root.
        spectrum: All eigenvalues and eigenvectors.
        equal: Takes one term instead of a view. Gives the same matrix in other structures, and the
            status of a check that it is the same.
    """

    factor: Callable[[View, Plan], Factor | None] | None = None
    inverse: Callable[[View, Plan], Made | None] | None = None
    root: Callable[[View, Plan], Made | None] | None = None
    cholesky: Callable[[View, Plan], Made | None] | None = None
    spectrum: Callable[[View, Plan], Spectrum | None] | None = None
    equal: Callable[[Any, Plan], tuple[Operator, Array] | None] | None = None


TABLE: dict[type, Rule] = {}  # `table.py` has the built-in rows, and `register` adds the users'.


def row(kind: type) -> Rule:
    return next((TABLE[base] for base in kind.__mro__ if base in TABLE), Rule())


def _ask(task: str, view: View, plan: Plan) -> Any:
    entry = getattr(row(view.kind), task)
    return None if entry is None else entry(view, plan)


def equal(op: Operator, plan: Plan) -> tuple[Operator, Array] | None:
    """`op` with each term replaced by its equal, if any has one, and the status of the checks."""
    terms, statuses = [], []
    for term in terms_of(op):
        core = unscaled(term)
        entry = row(type(core)).equal
        found = None if entry is None else entry(core, plan)
        if found is not None:
            other = at_least(found[0], symmetry(core))
            term = other if core is term else _simplify.scale(other, term.scale, symmetry(term))  # type: ignore[attr-defined]
            statuses.append(found[1])
        terms.append(term)
    if not statuses:
        return None
    return with_symmetry(total(terms), symmetry(op)), jnp.max(jnp.stack(statuses))


def factor(op: Operator, plan: Plan) -> Factor:
    """The factor of one square matrix."""
    if not len(op):
        return DiagonalFactor(0, jnp.ones((), plan.dtype), False)
    plan = plan.replace(definite=plan.definite and op.is_psd)
    found = None if isinstance(plan.solver, CG | GMRES) else structured_factor(op, plan)
    return general.factor(op, plan) if found is None else found


def structured_factor(op: Operator, plan: Plan) -> Factor | None:
    view = read(op)
    if view.is_multiple:
        negated_psd = plan.solver is None and view.core.is_psd and not plan.needs_positive(op)
        inner = (factor if negated_psd else structured_factor)(view.core, plan)
        if inner is None:
            return None
        scale = DiagonalFactor(len(op), view.scale.astype(plan.dtype), _positive_scale(view, plan))
        return ProductFactor(len(op), (scale, inner))
    found = _ask("factor", view, plan)
    if found is None and (other := equal(op, plan)) is not None:
        found = structured_factor(other[0], plan)
        return None if found is None else VerifiedFactor(len(op), found, other[1])
    return found


def _positive_scale(view: View, plan: Plan) -> bool:
    return plan.needs_positive(view.op) and plan.needs_positive(view.core)


class FilteredInverse(Inverse):
    """An inverse whose diagonal takes linear time. It is factorised anew, for its derivatives."""

    def _diagonal(self) -> Array:
        with own_settings():
            prepared = factor(self.op, Plan.of(self.dtype, self.throw))
            return checked(*inverse_diagonal(prepared, self.throw), self.throw)


def inverse(op: Operator, plan: Plan) -> Made:
    """The inverse of one matrix."""
    if not len(op) or isinstance(op, Identity):
        return op, Report.exact(0, plan.dtype)
    found = None if isinstance(plan.solver, CG | GMRES) else _structured_inverse(op, plan)
    if found is None:
        prepared = factor(constant(op), plan)
        report = Report.exact(prepared.status(), plan.dtype)
        kind = FilteredInverse if has_filter(prepared) else Inverse
        found = kind(op, prepared, plan.solver, plan.throw), report
    return at_least(found[0], symmetry(op)), found[1]


def _structured_inverse(op: Operator, plan: Plan) -> Made | None:
    view = read(op)
    if not view.is_multiple:
        return _ask("inverse", view, plan)
    if (inner := _structured_inverse(view.core, plan)) is None:
        return None
    report = inner[1].after(divisor_status(view.scale, _positive_scale(view, plan)))
    return _simplify.scale(inner[0], 1 / view.scale, symmetry(op)), report


def root(op: Operator, plan: Plan) -> Made:
    """The symmetric square root of one matrix."""
    if not len(op) or isinstance(op, Zero | Identity):
        return at_least(op, Symmetry.PSD), Report.exact(0, plan.dtype)
    found = (None if plan.solver else _structured_root(op, plan)) or general.root(op, plan)
    return at_least(found[0], Symmetry.PSD), found[1]


def _structured_root(op: Operator, plan: Plan) -> Made | None:
    found = _ask("root", read(op), plan)
    other = None if found else equal(op, plan)
    if other is not None and (found := _structured_root(other[0], plan)) is not None:
        return StructuredRoot(op, found[0]), found[1].after(other[1])
    return found


def cholesky(op: Operator, plan: Plan) -> Made:
    """The lower-triangular square root of one matrix."""
    if not len(op) or isinstance(op, Identity):
        return op, Report.exact(0, plan.dtype)
    return structured_cholesky(op, plan) or general.cholesky(op, plan)


def structured_cholesky(op: Operator, plan: Plan) -> Made | None:
    found = _ask("cholesky", read(op), plan)
    other = None if found else equal(op, plan)
    if other is not None and (found := structured_cholesky(other[0], plan)) is not None:
        return found[0], found[1].after(other[1])
    return found


def spectrum(op: Operator, plan: Plan) -> Spectrum:
    """All eigenpairs of one matrix, or a `TooLargeError` if it would have to form too much."""
    if not len(op):
        return Spectrum(jnp.zeros(0, plan.dtype), op, Report.exact(0, plan.dtype))
    view = read(op)
    if (found := _ask("spectrum", view, plan)) is not None:
        return found
    if (shift := view.shift) is not None:
        return mapped_spectrum(op, view.without_diagonal(), lambda values: values + shift, plan)
    if view.is_multiple:
        return mapped_spectrum(op, view.core, lambda values: view.scale * values, plan)
    if (other := equal(op, plan)) is not None:
        found = spectrum(other[0], plan)
        return found._replace(report=found.report.after(other[1]), as_array=True)
    return general.spectrum(op, plan)


def mapped_spectrum(
    op: Operator, inner: Operator, fn: Callable[..., Array], plan: Plan
) -> Spectrum:
    """The spectrum of `op`, whose eigenvalues are `fn` of those of `inner`."""
    found = spectrum(at_least(inner, symmetry(op)), plan)
    return found._replace(values=fn(found.values).astype(plan.dtype))


# Batches.


def factor_batch(op: Operator, plan: Plan) -> Operator:
    """A batch of factors, laid out as `op` is, so that a repeat is factorised once."""
    if not op.batch_shape:
        return factor(op, plan)
    repeated, mixed = as_repeat(op), as_stack(op)
    if repeated is not None:
        return Repeat(factor_batch(repeated.op, plan), repeated.count)
    if mixed is not None:
        return Stack(factor_members(mixed.members, plan))
    plan = plan.replace(batch=(*plan.batch, len(op)))
    one = lambda pair, key: factor_batch(pair[0], plan.replace(key=key).part(pair[1]))
    return map_members(one, (op, jnp.arange(len(op))), plan.key, works=True)


def factor_members(members: Members, plan: Plan) -> Members:
    groups = [factor_batch(group, plan.part(i)) for i, group in enumerate(members.groups)]
    return members.with_groups(groups)


def each_member(fn: Callable[[Operator, Plan], Any], op: Operator, plan: Plan) -> Any:
    """`fn` of every matrix in a batch, with a plan that knows how many are stored."""
    if not op.batch_shape:
        return fn(op, plan)
    if as_repeat(op) is None:
        plan = plan.replace(batch=(*plan.batch, len(op)))
    return vmap(lambda member: each_member(fn, member, plan))(op)


def together(reports: Sequence[Report]) -> Report:
    """One report for the parts of a matrix, each of which may be a batch."""
    joined = jax.tree.map(lambda *parts: jnp.concatenate([p.ravel() for p in parts]), *reports)
    return joined.worst()


def nan_unless(good: Array, op: Operator) -> Operator:
    """`op`, or an operator of NaN."""
    factor = jnp.where(good, 1.0, jnp.nan)
    if isinstance(op, Dense):
        return at_least(Dense(op.a * factor), symmetry(op))
    return _simplify.scale(op, factor)

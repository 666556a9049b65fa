"""Random effects whose capacitance matrix is sparse, as for random slopes and nested groupings.

With `G = Λ Λᵀ` in small blocks, and `U = Z Λ`:

    C = I + Uᵀ D⁻¹ U        (D + U Uᵀ)⁻¹ = D⁻¹ - D⁻¹ U C⁻¹ Uᵀ D⁻¹        det = det D · det C

See Bates, Mächler, Bolker and Walker (2015), "Fitting linear mixed-effects models using lme4". A
root has no slope at zero, so a variance of zero is raised by less than rounding shows.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from structops._core.arrays import full_precision
from structops._core.derivatives import constant
from structops._core.errors import check, spoiled
from structops._core.folds import any_true
from structops._core.indices import picked
from structops.linalg._numerics.norms import Tolerance, non_finite
from structops.linalg._numerics.sparse.tree import Indices, components, places_in
from structops.linalg._protocol.factor import Found, Method
from structops.linalg._protocol.plan import Plan
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._safeguards.guarded import backed
from structops.linalg._structures.diagonal import DiagonalFactor
from structops.linalg._structures.effects.factor import Effects
from structops.linalg._structures.sparse.factor import SparseFactor, pattern_of
from structops.linalg._structures.sparse.rule import is_worthwhile
from structops.operators._base import Operator, Symmetry, transpose, with_symmetry
from structops.operators._composites.product import Product, unbracketed
from structops.operators._composites.sum import Sum
from structops.operators._matrices.diagonal import Diagonal, Identity
from structops.operators._matrices.sparse import Sparse, known_sparse
from structops.operators._recognition.entries import entries_of, has_moved, summing

_LARGEST_BLOCK, _MOST_SIZES = 64, 8  # Of the blocks of one `G`.


class _Listed(NamedTuple):
    rows: Indices
    columns: Indices
    values: Float[Array, " entries"]


def _stacked(parts: Sequence[_Listed], shape: tuple[int, int]) -> Sparse:
    rows, columns, values = zip(*parts, strict=True)
    return known_sparse(
        jnp.concatenate(values), np.concatenate(rows), np.concatenate(columns), shape
    )


@jax.custom_jvp
def _unit_slope(x: Array, is_tiny: Array) -> Array:
    return jnp.ones_like(x)


@_unit_slope.defjvp
@full_precision
def _unit_slope_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    message = (
        "A variance of these random effects is zero to working precision, and there a sparse "
        "capacitance matrix gives no second derivative of the logdet. Keep the variances away from "
        "zero, or pass solver=so.Cholesky(max_bytes=...)."
    )
    return _unit_slope(*primals), spoiled(0 * tangents[0], check(primals[1], message))


@jax.custom_jvp
def _once_if(x: Array, is_tiny: Bool[Array, ""]) -> Array:
    """`x`, with no second derivative if it `is_tiny`, since that of its root would cancel."""
    return x


@_once_if.defjvp
@full_precision
def _once_if_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _once_if(*primals), tangents[0] * _unit_slope(*primals)


def _roots(g: Float[Array, "blocks k k"], gains: Float[Array, "blocks k"]) -> tuple[Array, Array]:
    """The lower roots, and whether a block has none. A variance counts `gains` times in `C`."""
    size, eps = g.shape[1], float(jnp.finfo(g.dtype).eps)
    own = jnp.abs(jnp.diagonal(constant(g), axis1=1, axis2=2))
    floors = eps * jnp.maximum(own, 1 / jnp.where(gains > 0, gains, 1) / 4)
    scale = jnp.sqrt(own + floors)
    is_skew = jnp.abs(constant(g - g.mT)) > 100 * eps * scale[:, None] * scale[:, :, None]

    def eliminate(a: Array, j: Array) -> tuple[Array, tuple[Array, Array]]:
        index, pivot = jnp.arange(size), constant(a[:, j, j])
        raised = (a[:, j, j] - pivot + jnp.maximum(pivot, floors[:, j]))[:, None]
        column = jnp.where(index == j, raised, jnp.where(index > j, a[:, j], 0)) / jnp.sqrt(raised)
        return a - column[:, None] * column[:, :, None], (column, pivot / floors[:, j])

    columns, margins = jax.lax.scan(eliminate, (g + g.mT) / 2, jnp.arange(size))[1]
    lower = _once_if(columns, any_true(margins < eps ** (-1 / 3))).transpose(1, 2, 0)
    return lower, any_true(is_skew) | any_true(margins < -8 * size)


def _term(term: Operator, weights: Array, at: int) -> tuple[_Listed, list[_Listed], Array] | None:
    """`Z` and `Λ` for levels that start `at`, and whether the term is not `Z Λ Λᵀ Zᵀ` after all."""
    (scales, (first, *middle, last)), dtype = unbracketed(term), weights.dtype
    levels = first.matrix_shape[1]
    inner = Product(middle) if len(middle) > 1 else middle[0] if middle else Identity(levels)
    u, v, g = map(entries_of, (first, last, inner))
    if u is None or v is None or g is None:
        return None
    u, v = u.merged(), v.T.merged()
    if not (np.array_equal(u.rows, v.rows) and np.array_equal(u.columns, v.columns)):
        return None
    blocks = components(g.rows, g.columns, levels)
    within, sizes = places_in(blocks), np.bincount(blocks)[blocks]
    if sizes.max() > _LARGEST_BLOCK or len(kinds := np.unique(sizes).tolist()) > _MOST_SIZES:
        return None

    left, right = u.values(first, dtype), v.values(last, dtype)
    z, values = (left + right) / 2, math.prod(scales) * g.values(inner, dtype)
    wrong = any_true(jnp.abs(left - right) > 4 * jnp.finfo(dtype).eps * jnp.abs(z))
    gains = summing(u.columns, levels)(constant(z**2 * picked(weights, u.rows)))
    roots = []
    for size in kinds:
        alike = np.flatnonzero(sizes == size)
        members = alike[np.argsort(blocks[alike], kind="stable")].reshape(-1, size)
        own, rank = np.flatnonzero(sizes[g.rows] == size), np.zeros(levels, int)
        rank[members.ravel()] = np.arange(members.size)
        add = summing(rank[g.rows[own]] * size + within[g.columns[own]], members.size * size)
        stored = add(picked(values, own).astype(dtype)).reshape(-1, size, size)
        lower, has_none = _roots(stored, picked(gains, members))
        (i, j), wrong = np.tril_indices(size), wrong | has_none
        rows, columns = at + members[:, i].ravel(), at + members[:, j].ravel()
        roots.append(_Listed(rows, columns, lower[:, i, j].ravel()))
    return _Listed(u.rows, at + u.columns, z), roots, wrong


class SparseEffectsFactor(Effects):
    u: Operator
    capacitance: SparseFactor

    def __init__(
        self, op: Operator, noise: DiagonalFactor, u: Operator, inner: SparseFactor, wrong: Array
    ) -> None:
        """If `op` is `wrong` for this method, it may still be right for a fallback."""
        self.size, self.op, self.noise, self.u, self.capacitance = len(op), op, noise, u, inner
        value, dtype = noise.logdet()[0] + inner.logdet()[0], noise.d.dtype
        allowed = Tolerance.of(None, dtype).limit + float(jnp.finfo(dtype).eps) * self.size
        wrong |= any_true(noise.d <= 0) | (inner.verdict != 0) | ~(inner.rounding <= allowed)
        floats = (x for x in jax.tree.leaves(constant(op)) if jnp.issubdtype(x.dtype, jnp.floating))
        self.outcome = first_failure(
            (non_finite(*(x for x in floats if x.size)), Status.NON_FINITE),
            (has_moved(op), Status.WRONG_PATTERN),
            (wrong, Status.UNSTABLE),
        )
        self.value = jnp.where(self.outcome == 0, value, 0)

    def method(self) -> Method:
        return Method(f"sparse Woodbury, rank {self.capacitance.size:,}", 30 * self.size)

    def _raw(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        d = self.noise.divisor[..., None]
        return (b - self.u._matmul(self.capacitance._raw(self.u._rmatmul(b / d), False))) / d

    @property
    def has_diagonal(self) -> bool:
        return True

    @backed
    def inverse_diagonal(self) -> Found:
        """It cancels where a row's own noise is small beside what is unknown of its effects."""
        d, dtype = self.noise.divisor, self.value.dtype
        left = 1 - self.capacitance.column_forms(transpose(self.u))[0] / d
        lost = any_true(constant(left) * Tolerance.of(None, dtype).limit < jnp.finfo(dtype).eps)
        return left / d, Report.exact(self.outcome, dtype).unless(lost, Status.UNSTABLE)


def is_as_sparse(terms: Sequence[Operator]) -> bool:
    """Whether the matrix is about as sparse as its capacitance, as `D.T @ D` is for differences.

    It is then better factorised itself, which divides by no diagonal, and does not cancel.
    """
    designs: list[Any] = [entries_of(unbracketed(term)[1][0]) for term in terms]
    if any(z is None for z in designs):
        return False
    pairs = lambda places: np.sum(np.bincount(places) ** 2)
    in_capacitance = pairs(np.concatenate([z.rows for z in designs]))
    return bool(sum(pairs(z.columns) for z in designs) <= 2 * in_capacitance)


def sparse_effects(
    op: Operator, terms: Sequence[Any], d: Array, plan: Plan, most_fill: float
) -> Effects | None:
    """The factor of `op`, the sum of `terms` and the diagonal `d`, if this method suits it."""
    n, noise = len(op), DiagonalFactor(len(op), d, False)
    weights = jnp.broadcast_to(1 / jnp.abs(noise.divisor), n)
    starts = np.cumsum([0, *(unbracketed(x)[1][0].matrix_shape[1] for x in terms)]).tolist()
    found: list[Any] = [_term(term, weights, at) for term, at in zip(terms, starts, strict=False)]
    if any(parts is None for parts in found):
        return None
    (designs, roots, wrong), rank = zip(*found, strict=True), starts[-1]
    z, root = (
        _stacked(designs, (n, rank)),
        _stacked([x for own in roots for x in own], (rank, rank)),
    )
    gram = Product([transpose(z), Diagonal(weights), z])
    c = Sum([Product([transpose(root), gram, root]), Identity(rank)])
    pattern = pattern_of(c := with_symmetry(c, Symmetry.PSD))
    if pattern is None or not is_worthwhile(pattern.graph, plan.replace(kept=True, key=None)):
        return None
    if pattern.graph.fill > most_fill:
        return None
    inner = SparseFactor(c, pattern, plan.dtype)
    return SparseEffectsFactor(
        op, noise, Product([z, root]), inner, functools.reduce(jnp.logical_or, wrong)
    )

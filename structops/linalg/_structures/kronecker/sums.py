"""A Kronecker product of symmetric factors, plus a constant diagonal or a second such product.

With `Aₖ = Qₖ diag(λₖ) Qₖᵀ`, the matrix `c (A₁ ⊗ A₂) + s I` has the eigenvectors `Q₁ ⊗ Q₂` and the
eigenvalues `c (λ₁ ⊗ λ₂) + s`: see Saatçi (2011), "Scalable inference for structured Gaussian
process models". For `A₁ ⊗ A₂ + B₁ ⊗ B₂`, one `Wₖ` makes both `Wₖᵀ Aₖ Wₖ` and `Wₖᵀ Bₖ Wₖ` diagonal:
see Rakitsch, Lippert, Borgwardt and Stegle (2013), "It is all in the noise".
"""

import abc
import functools
import typing
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structops._core.derivatives import constant, reciprocal
from structops._core.errors import any_over_vmap
from structops._core.folds import any_true, largest, rough_sum
from structops.linalg._numerics import lapack
from structops.linalg._numerics.dense import flaws
from structops.linalg._numerics.norms import Tolerance, non_finite, rounding_level
from structops.linalg._protocol.factor import Method, Quadratic
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._safeguards.check import Rounding, is_unstable
from structops.linalg._safeguards.guarded import Guarded, backed
from structops.linalg._safeguards.verdicts import DOUBTFUL, SOLVES_ONLY, error_bar, is_mirrored
from structops.linalg._structures.kronecker.logdet import Basis, kronecker_logdet
from structops.operators._base import Operator, Symmetry, symmetry, with_symmetry
from structops.operators._composites.kronecker import Kronecker
from structops.operators._composites.scaled import Scaled, is_diagonal, unscaled
from structops.operators._composites.sum import Sum
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.diagonal import Diagonal, Identity

_MEAN_ERROR = 0.25  # Past this mean of `_relative_errors`, there is no log-determinant.


class Scaling(NamedTuple):
    """`scale` times the Kronecker product of `factors`."""

    scale: Float[Array, ""]
    factors: Sequence[Operator]

    def stored(self, dtype: Any) -> Operator:
        """The product, with each factor formed unless it is diagonal."""

        def form(f: Operator) -> Operator:
            if is_diagonal(f):
                return Diagonal(f._diagonal().astype(dtype))
            return Dense(f._dense().astype(dtype))

        return Scaled(Kronecker(map(form, self.factors)), self.scale.astype(dtype))


def _arrays(term: Any) -> list[Array]:
    """The scale of a stored term, as a factor of size one, and its factors."""
    return [term.scale[None], *(f.d if isinstance(f, Diagonal) else f.a for f in term.op.factors)]


class _Diagonalised(Guarded):
    """A subclass gives the `_basis` in which its terms are diagonal."""

    @property
    @abc.abstractmethod
    def _basis(self) -> Basis: ...

    def _raw(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        return _solve(self._basis, b)

    def edits(self) -> list[Array]:
        """An eigenvector of each stored factor must still give its eigenvalue."""
        arrays, basis = _arrays(cast(Sum, self.op).terms[0]), self._basis
        triples = zip(arrays, basis.values[0], basis.vectors, strict=True)
        form = lambda a, w: w @ (a @ w if a.ndim == 2 else a * w)
        return [
            jnp.abs(form(a, w[:, -1]) - values[-1]) > 1e-2 * jnp.abs(values).max()
            for a, values, w in triples
            if w is not None
        ]

    def _method(self, name: str, vectors: Sequence[Array | None]) -> Method:
        sizes = [w.shape[-1] for w in vectors if w is not None]
        flops = sum(10 * size**3 + 4 * size * self.size for size in sizes)
        return Method(f"{name}, of {' and '.join(f'{s:,}' for s in sizes) or 'no'} rows", flops)


def _solve(basis: Basis, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
    return basis.apply(basis.apply(b, jnp.transpose) * basis.gains.reshape(-1, 1), lambda w: w)


def _checks(
    terms: Iterable[Scaling], arrays: Iterable[Array], declared_symmetric: bool
) -> list[Any]:
    """`arrays` are those of the `terms`, one after another."""
    mirrored = (known for term in terms for known in (True, *map(is_mirrored, term.factors)))
    checks: list[Any] = []
    for a, known in zip(arrays, mirrored, strict=True):
        found = (non_finite(a), False) if known else flaws(a, declared_symmetric)
        checks += zip(found, (Status.NON_FINITE, Status.NOT_SYMMETRIC), strict=True)
    return checks


def _too_small(spectrum: Array, noise: Any, positive: bool) -> list[tuple[Array, Status]]:
    small = any_true((spectrum if positive else jnp.abs(spectrum)) <= noise)
    cause = Status.NOT_POSITIVE if positive else Status.SINGULAR
    return [(non_finite(spectrum), Status.NON_FINITE), (small, cause)]


class ShiftedKroneckerFactor(_Diagonalised):
    """A diagonal factor is its own decomposition, and has `None` for its eigenvectors.

    Where the constant is below the rounding of the largest eigenvalue, the results are in doubt.
    But that rounding reaches only the few products with a large factor, so most are still good.
    """

    op: Sum
    values: tuple[Float[Array, " size"], ...]
    vectors: tuple[Float[Array, "size size"] | None, ...]
    outcome: Int[Array, ""]  # A status, or one of the verdicts of doubt.
    cause: int = eqx.field(static=True)
    serves_singular: ClassVar[bool] = True

    def __init__(self, product: Scaling, shift: Float[Array, ""], positive: bool) -> None:
        stored = product.stored(shift.dtype)
        self.size = len(stored)
        terms = [stored, Scaled(Identity(self.size), shift)]
        self.op = with_symmetry(Sum(terms), Symmetry.SYMMETRIC)
        scale, *arrays = constant(_arrays(stored))
        pairs = [(a, None) if a.ndim == 1 else lapack.eigh(a) for a in arrays]
        (values, self.vectors), shift = zip(*pairs, strict=True), constant(shift)
        self.cause = int(Status.NOT_POSITIVE if positive else Status.SINGULAR)

        size = lambda spectrum: spectrum if positive else jnp.abs(spectrum)
        spectrum = _shifted_basis(scale, shift, values, self.vectors).spectrum
        noise = jnp.finfo(shift.dtype).eps * largest(jnp.abs(spectrum - shift))
        doubt = any_true(size(spectrum) <= noise * any(a.ndim == 2 for a in arrays))
        self.values = tuple(
            v if w is None else jnp.where(doubt & _is_semidefinite(v), jnp.maximum(v, 0), v)
            for v, w in zip(values, self.vectors, strict=True)
        )
        basis = _shifted_basis(scale, shift, self.values, self.vectors)
        errors = _relative_errors(basis)
        bounded = ~any_true(jnp.hstack([scale, shift, *self.values]) < 0)
        resolved = (bounded | (largest(errors) < 1)) & (rough_sum(errors) < _MEAN_ERROR * self.size)
        self.outcome = first_failure(
            *_checks([product], [scale, *arrays], True),
            *_too_small(basis.spectrum, 0, positive),
            (doubt & ~resolved, SOLVES_ONLY),
            (doubt, DOUBTFUL),
        )

    def _rounding(self) -> Rounding:
        return Rounding(self.outcome, self.cause)

    def _raw(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        """Eigenvectors round a few times worse than Cholesky, which a step of refinement mends.

        It is taken where a float64 solve nears its limit. In float32 such errors are far inside it.
        """
        x = _solve(self._basis, b)
        if b.dtype != jnp.float64:
            return x
        error = largest(_relative_errors(self._basis))
        helps = (error > Tolerance.of(None, b.dtype).limit / 10) & (error < _MEAN_ERROR / 10)
        step = lambda: x + jnp.where(helps, _solve(self._basis, b - self.op._matmul(x)), 0)
        return jax.lax.cond(any_over_vmap(helps), step, lambda: x)

    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        return self._symmetric_quadratic(y, logdet)

    @property
    def _basis(self) -> Basis:
        product, identity = typing.cast(Any, constant(self.op.terms))
        return _shifted_basis(product.scale[None], identity.scale, self.values, self.vectors)

    def method(self) -> Method:
        return self._method("Kronecker product plus a constant, by eigenvectors", self.vectors)

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        product, identity = typing.cast(Any, self.op.terms)
        terms = [_arrays(product), [identity.scale[None], *[None] * len(self.values)]]
        value = kronecker_logdet(terms, None, constant(self._basis))
        error = jnp.log1p(_relative_errors(constant(self._basis)) / 4).sum()
        stderr = error_bar(self.outcome, error, self.size)
        return value, Report.exact(self.status(), value.dtype)._replace(stderr=stderr)


def _is_semidefinite(values: Float[Array, " n"]) -> Bool[Array, ""]:
    """`values` ascend."""
    return values[0] >= -rounding_level(len(values), values.dtype) * values[-1]


def _relative_errors(basis: Basis) -> Float[Array, "*sizes"]:
    """How far the rounding of the factors' eigenvalues may move each of the matrix's own."""
    sizes, eps = [jnp.abs(v) for v in basis.values[0]], jnp.finfo(basis.values[0][0].dtype).eps
    terms = [
        [*sizes[:k], jnp.full_like(v, eps * largest(v) * (w is not None)), *sizes[k + 1 :]]
        for k, (v, w) in enumerate(zip(sizes, basis.vectors, strict=True))
    ]
    return basis._replace(values=terms).spectrum * jnp.abs(basis.gains)


def _shifted_basis(scale: Array, shift: Array, values: Sequence[Array], vectors: Any) -> Basis:
    return Basis([[scale, *values], [shift[None], *map(jnp.ones_like, values)]], [None, *vectors])


class KroneckerPairFactor(_Diagonalised):
    """The sum of two products whose factors have the same sizes, by joint diagonalisation.

    Where `op` has a `diagonal` in place of the second product, `second` is what that is taken to
    be. The solves and the derivatives are those of the diagonal's own entries.
    """

    op: Sum
    basis: Basis
    offset: Float[Array, ""]  # The log-determinant of `op`, less that of its diagonalised form.
    outcome: Int[Array, ""]
    refinements: ClassVar[int] = 1  # The basis is not orthogonal, and loses digits.

    def __init__(
        self,
        op: Operator,
        first: Scaling,
        second: Scaling,
        diagonal: Float[Array, " n"] | None,
        positive: bool,
        dtype: Any,
    ) -> None:
        self.size, terms = len(op), [first.stored(dtype), second.stored(dtype)]
        last = terms[1] if diagonal is None else Diagonal(diagonal)
        self.op = with_symmetry(Sum([terms[0], last]), symmetry(op))
        (scale, *ones), (other_scale, *others) = arrays = constant(list(map(_arrays, terms)))
        pencils = list(map(_diagonalise, first.factors, second.factors, ones, others))
        values = [[scale, *(p.first for p in pencils)], [other_scale, *(p.second for p in pencils)]]
        self.basis = basis = Basis(values, [None, *(p.vectors for p in pencils)])
        self.offset = jnp.stack([p.logdet * (self.size // len(p.first)) for p in pencils]).sum()

        checks = _checks([first, second], [*arrays[0], *arrays[1]], op.is_symmetric)
        eps = float(jnp.finfo(dtype).eps)
        if diagonal is not None:
            d, guess = constant((diagonal, terms[1]._diagonal()))
            differs = jnp.any(jnp.abs(d - guess) > 4 * len(values[0]) * eps * jnp.abs(d))
            checks += [(non_finite(d), Status.NON_FINITE), (differs, Status.NOT_KRONECKER)]
        unstable = is_unstable(self.op, functools.partial(_solve, basis), dtype)
        self.outcome = first_failure(
            *checks,
            (~jnp.stack([p.found for p in pencils]).all(), Status.UNSTABLE),
            *_too_small(basis.spectrum, 0, positive),
            (unstable, Status.UNSTABLE),
        )

    @property
    def _basis(self) -> Basis:
        return self.basis

    def _rounding(self) -> Rounding:
        return Rounding(self.outcome)

    def method(self) -> Method:
        return self._method("two Kronecker products, by joint diagonalisation", self.basis.vectors)

    @backed
    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        # Unless the matrix is declared symmetric, neither are the changes that derivatives take.
        return (self._symmetric_quadratic if self.op.is_symmetric else super().quadratic)(y, logdet)

    @backed
    def logdet(self) -> tuple[Float[Array, ""], Report]:
        first, last = self.op.terms
        flat = last.d if isinstance(last, Diagonal) else None
        terms = [
            _arrays(first),
            _arrays(last) if flat is None else [None] * len(self.basis.vectors),
        ]
        value = kronecker_logdet(terms, flat, constant(self.basis)) + constant(self.offset)
        return value, Report.exact(self.outcome, value.dtype)


class _Pencil(NamedTuple):
    """`Wᵀ A W = diag(first)` and `Wᵀ B W = diag(second)`; `logdet` is that of `(W Wᵀ)⁻¹`."""

    first: Float[Array, " n"]
    second: Float[Array, " n"]
    vectors: Float[Array, "n n"] | None
    logdet: Float[Array, ""]
    found: Bool[Array, ""]


def _diagonalise(one: Operator, other: Operator, a: Array, b: Array) -> _Pencil:
    """The joint eigenvectors of two factors, which are stored as `a` and `b`."""
    zero, yes = jnp.zeros((), a.dtype), jnp.ones((), bool)
    if a.ndim == b.ndim == 1:
        return _Pencil(a, b, None, zero, yes)
    if _is_multiple_of_identity(other):
        values, vectors = lapack.eigh(a)
        return _Pencil(values, b, vectors, zero, yes)
    if _is_multiple_of_identity(one):
        swapped = _diagonalise(other, one, b, a)
        return swapped._replace(first=swapped.second, second=swapped.first)

    # Whiten by a definite combination. For PSD factors their sum is one if the whole is definite,
    # even where neither factor is. Otherwise each factor is a candidate too.
    a, b = (x if x.ndim == 2 else jnp.diag(x) for x in (a, b))
    units = [x * reciprocal(jnp.sum(jnp.abs(jnp.diagonal(x)))) for x in (a, b)]
    units = [x * jnp.where(jnp.trace(x) < 0, -len(x), len(x)) for x in units]
    metrics = [units[0] + units[1], *([] if one.is_psd and other.is_psd else units)]
    lowers = jax.vmap(lapack.cholesky)(jnp.stack(metrics))
    pivots = jnp.diagonal(lowers, axis1=1, axis2=2)
    least = jnp.where(jnp.isfinite(pivots), pivots, 0).min(axis=1)
    best, found = jnp.argmax(least), least.max() > 0
    lower = jnp.where(found, lowers[best], jnp.eye(len(a), dtype=a.dtype))

    # A zero diagonal leaves no unit matrix, so the one to decompose is scaled by its largest entry.
    a_scaled, b_scaled = (x * reciprocal(jnp.max(jnp.abs(x))) for x in (a, b))
    rest = jnp.where(best == 1, b_scaled, a_scaled)
    _, turn = lapack.eigh(lapack.solve_triangular(lower, lapack.solve_triangular(lower, rest).T))
    w = lapack.solve_triangular(lower, turn, transposed=True)
    first, second = (jnp.sum(w * (x @ w), axis=0) for x in (a, b))
    return _Pencil(first, second, w, 2 * jnp.sum(jnp.log(jnp.diagonal(lower))), found)


def _is_multiple_of_identity(op: Operator) -> bool:
    return isinstance(unscaled(op), Identity)

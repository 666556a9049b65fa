"""Arithmetic on single matrices, giving the cheapest description of the result."""

import functools
import operator
from collections.abc import Callable

import jax
from jaxtyping import Array, Float

from structops._core.arrays import result_dtype, strong_dtype
from structops.operators._base import (
    Operator,
    Symmetry,
    at_least,
    symmetry,
    transpose,
    with_symmetry,
)
from structops.operators._composites.block_diagonal import BlockDiagonal
from structops.operators._composites.gram import Gram
from structops.operators._composites.hadamard import Hadamard
from structops.operators._composites.kronecker import Kronecker
from structops.operators._composites.product import Product, links_of
from structops.operators._composites.scaled import (
    Number,
    Scale,
    Scaled,
    diagonal_operator,
    diagonal_or_number,
    is_diagonal,
    scale_of,
    scaled,
    unscaled,
)
from structops.operators._composites.sum import Sum, terms_of
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.diagonal import (
    Axes,
    Diagonal,
    Identity,
    kronecker_axes,
    with_axes,
)
from structops.operators._matrices.low_rank import LowRank
from structops.operators._matrices.sparse import with_patterns
from structops.operators._matrices.toeplitz import Toeplitz
from structops.operators._matrices.triangular import Triangular
from structops.operators._matrices.zero import Zero


def scale(op: Operator, factor: Scale, at_most: Symmetry = Symmetry.PSD) -> Operator:
    """`factor * op`. `at_most` withdraws the presumption of PSD, from its parts too."""
    out: Operator
    if isinstance(op, Scaled):
        out = scaled(op.op, scale_of(op) * factor)
    elif isinstance(op, Diagonal):
        out = with_axes(Diagonal(factor * op.d), op._axes)
    elif isinstance(op, Zero):
        out = Zero(*op.matrix_shape, strong_dtype(op, factor))
    elif isinstance(op, Sum):
        out = Sum(scale(term, factor, at_most) for term in op.terms)
    elif isinstance(op, BlockDiagonal):
        out = op.map_blocks(lambda block: scale(block, factor, at_most))
    else:
        out = scaled(op, factor)
    return with_symmetry(out, min(symmetry(op), at_most))


def add(a: Operator, b: Operator, at_most: Symmetry = Symmetry.PSD) -> Operator:
    """`a + b`. A diagonal added to a PSD matrix is presumed to keep it so, up to `at_most`."""
    a, b = _as_diagonal(a), _as_diagonal(b)
    terms = list(terms_of(a))
    for new in terms_of(b):
        terms = _absorb(terms, new, at_most)
    cores = [unscaled(term) for term in terms if not is_diagonal(term)]
    if not all(isinstance(core, LowRank) for core in cores) and Kronecker not in map(type, cores):
        terms = [with_axes(term, None) for term in terms]  # No solver has a use for the hint.
    out = terms[0] if len(terms) == 1 else Sum(sorted(terms, key=is_diagonal))
    deciding = [op for op in (a, b) if not (is_diagonal(op) or isinstance(op, Zero))] or [a, b]
    return with_symmetry(out, min(symmetry(*deciding), at_most))


def shift(
    op: Operator, values: Float[Array, "*n"] | Number, at_most: Symmetry = Symmetry.PSD
) -> Operator:
    """`op` plus a diagonal, given as a vector or as one number."""
    shifted = add(op, diagonal_operator(values, op.matrix_shape[0]), at_most)
    return with_symmetry(shifted, min(symmetry(op), at_most))


def _as_diagonal(op: Operator) -> Operator:
    """A Kronecker product of diagonals, such as noise by task, as the diagonal that it is."""
    inner = unscaled(op)
    if not (isinstance(inner, Kronecker) and all(map(is_diagonal, inner.factors))):
        return op
    parts = [scale_of(op), *map(diagonal_or_number, inner.factors)]
    if any(part.ndim for part in parts):
        values = op._diagonal()
    else:
        values = functools.reduce(operator.mul, parts)
    axes = tuple(
        (len(f), bool(part.ndim)) for f, part in zip(inner.factors, parts[1:], strict=True)
    )
    out = with_axes(diagonal_operator(values, op.matrix_shape[0]), axes)
    return with_symmetry(out, symmetry(op))


def _axes_of_sum(*diagonals: Operator) -> Axes | None:
    """A sum of diagonals stays a Kronecker product if they all vary along one and the same axis."""
    axes, *others = {kronecker_axes(op) for op in diagonals if diagonal_or_number(op).ndim} or {
        None
    }
    return None if others or axes is None or sum(varies for _, varies in axes) > 1 else axes


def _absorb(terms: list[Operator], new: Operator, at_most: Symmetry) -> list[Operator]:
    for i, term in enumerate(terms):
        merged = _merge(term, new, at_most)
        if merged is None:
            merged = _merge(new, term, at_most)
        if merged is not None:
            return _absorb(
                terms[:i] + terms[i + 1 :], at_least(merged, symmetry(term, new)), at_most
            )
    return [*terms, new]


def _merge(a: Operator, b: Operator, at_most: Symmetry) -> Operator | None:
    """`a + b` as one term, if it is one."""
    if isinstance(b, Zero):
        return _promoted(a, b)
    if is_diagonal(a) and is_diagonal(b):
        out = diagonal_operator(diagonal_or_number(a) + diagonal_or_number(b), a.matrix_shape[0])
        return with_axes(out, _axes_of_sum(a, b))
    if isinstance(a, BlockDiagonal) and a.has_square_blocks and is_diagonal(b):
        values = diagonal_or_number(b)
        if values.ndim:  # Nothing suggests a sign for it, unless the whole is PSD.
            at_most = at_most if a.is_psd else Symmetry.SYMMETRIC
            return a.map_blocks(lambda x, d: shift(x, d, at_most), a.blocks.split(values, 0))
        return a.map_blocks(lambda block: shift(block, values, at_most))
    if isinstance(a, Triangular) and is_diagonal(b):
        return Triangular(a.a + b._dense().astype(result_dtype(a, b)), a.lower)
    if isinstance(a, BlockDiagonal) and isinstance(b, BlockDiagonal) and _aligned(a, b):
        return a.map_blocks(lambda x, y: add(x, y, at_most), b.blocks.groups)
    return _entrywise(operator.add, a, b)


def multiply(a: Operator, b: Operator) -> Operator:
    """The elementwise `a * b`."""
    out = _multiply(a, b)
    if out is None:
        out = _multiply(b, a)
    return at_least(Hadamard(a, b) if out is None else out, symmetry(a, b))


def _multiply(a: Operator, b: Operator) -> Operator | None:
    if isinstance(a, Zero):
        return Zero(*a.matrix_shape, strong_dtype(a, b))
    if is_diagonal(a):
        return Diagonal(diagonal_or_number(a) * b._diagonal().astype(result_dtype(a, b)))
    if isinstance(a, Scaled):
        return scale(multiply(a.op, b), scale_of(a), symmetry(a))
    if isinstance(a, Dense) and not (is_diagonal(b) or isinstance(b, Zero)):
        return Dense(a.a * b._dense().astype(result_dtype(a, b)))
    if isinstance(a, BlockDiagonal) and isinstance(b, BlockDiagonal) and _aligned(a, b):
        return a.map_blocks(multiply, b.blocks.groups)
    both_kronecker = isinstance(a, Kronecker) and isinstance(b, Kronecker)
    if both_kronecker and (a.sizes(0), a.sizes(1)) == (b.sizes(0), b.sizes(1)):  # type: ignore[attr-defined]
        return Kronecker(map(multiply, a.factors, b.factors))  # type: ignore[attr-defined]
    return _entrywise(operator.mul, a, b)


def matmul(a: Operator, b: Operator) -> Operator:
    """`a @ b`."""
    if isinstance(a, Zero) or isinstance(b, Zero):
        return Zero(a.matrix_shape[0], b.matrix_shape[1], strong_dtype(a, b))
    for one, other in ((a, b), (b, a)):
        if isinstance(one, Identity):
            return _promoted(other, one)
    if is_diagonal(a) and is_diagonal(b):
        out = diagonal_operator(diagonal_or_number(a) * diagonal_or_number(b), a.matrix_shape[0])
        return with_symmetry(out, symmetry(a, b))
    for one, other in ((a, b), (b, a)):
        if isinstance(one, Scaled) and isinstance(one.op, Identity):
            return scale(
                other,
                diagonal_or_number(one),
                symmetry(one) if other.is_psd else Symmetry.SYMMETRIC,
            )
    a, b = _multiplied_out(a), _multiplied_out(b)
    if isinstance(a, LowRank):
        return LowRank(a.u, b._rmatmul(a._right.astype(result_dtype(a, b))))
    if isinstance(b, LowRank):
        return LowRank(a._matmul(b.u.astype(result_dtype(a, b))), b._right)
    both_blocks = isinstance(a, BlockDiagonal) and isinstance(b, BlockDiagonal)
    if both_blocks and (a.blocks.runs, a.blocks.widths(1)) == (b.blocks.runs, b.blocks.widths(0)):  # type: ignore[attr-defined]
        return a.map_blocks(matmul, b.blocks.groups)  # type: ignore[attr-defined]
    if isinstance(a, Kronecker) and isinstance(b, Kronecker) and a.sizes(1) == b.sizes(0):
        return Kronecker(map(matmul, a.factors, b.factors))
    first, *rest = *links_of(a), *links_of(b)
    is_square = a.matrix_shape[0] == b.matrix_shape[1]  # No solver has a use for the hint if not.
    return Product([with_patterns(first) if is_square else first, *rest])


def _multiplied_out(op: Operator) -> Operator:
    """`L.T @ L` as the matrix of low rank that it is, where `L` is one."""
    is_thin = isinstance(op, Gram) and op.is_inferred and isinstance(op.op, LowRank)
    return functools.reduce(matmul, links_of(op)) if is_thin else op


def gram(op: Operator, flipped: bool, is_inferred: bool) -> Operator:
    """`op @ op.T`, or if it is `flipped`, `op.T @ op`."""
    part = functools.partial(gram, flipped=flipped, is_inferred=is_inferred)
    if isinstance(op, Kronecker):
        return Kronecker(map(part, op.factors))
    if isinstance(op, BlockDiagonal):
        return op.map_blocks(part)
    is_constant = not any(leaf.size for leaf in jax.tree.leaves(op))
    if isinstance(op, Zero) or (is_diagonal(op) and (is_inferred or is_constant)):
        pair = (transpose(op), op) if flipped else (op, transpose(op))
        return at_least(matmul(*pair), Symmetry.PSD)
    return Gram(op if flipped else with_patterns(op), None, flipped, is_inferred)


def _entrywise(fn: Callable[[Array, Array], Array], a: Operator, b: Operator) -> Operator | None:
    """`fn` of two operators of one type, where their entries are stored alike."""
    if isinstance(a, Dense) and isinstance(b, Dense):
        return Dense(fn(a.a, b.a))
    if isinstance(a, Triangular) and isinstance(b, Triangular) and a.lower == b.lower:
        return Triangular(fn(a._dense(), b._dense()), a.lower)
    if isinstance(a, Toeplitz) and isinstance(b, Toeplitz):
        row = None if a.row is None and b.row is None else fn(a._row, b._row)
        return Toeplitz(fn(a.column, b.column), row)
    return None


def _aligned(a: BlockDiagonal, b: BlockDiagonal) -> bool:
    layout = lambda op: (op.blocks.runs, op.blocks.widths(0), op.blocks.widths(1))
    return layout(a) == layout(b)


def _promoted(op: Operator, other: Operator) -> Operator:
    """`op`, with the type that arithmetic with `other` gives."""
    dtype = strong_dtype(op, other)
    if dtype is None or (op._strong_dtype is not None and dtype == op._strong_dtype):
        return op
    return scale(op, Number(1.0, dtype))

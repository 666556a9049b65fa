"""The kinds of sparse structure that a solver can use. Only types and shapes are read."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from structops.operators._base import Operator
from structops.operators._composites.block_diagonal import BlockDiagonal
from structops.operators._composites.concatenated import Concatenated
from structops.operators._composites.kronecker import Kronecker
from structops.operators._composites.product import Product, sparse_links, unbracketed
from structops.operators._composites.scaled import Scaled, is_diagonal
from structops.operators._composites.sum import Sum
from structops.operators._indexing.indexed import Indexed
from structops.operators._indexing.selection import is_whole
from structops.operators._matrices.banded import Banded
from structops.operators._matrices.sparse import Sparse

_MAX_JOINED = 64  # Each block of a design adds to the program.


def _atoms(op: Any, *through: type) -> Sequence[Operator]:
    """What `op` is made of, beneath its scales and the composites of these types."""
    if not isinstance(op, (Scaled, *through)):
        return [op]
    if isinstance(op, Scaled | Indexed):
        parts = [op.op]
    elif isinstance(op, BlockDiagonal | Concatenated):
        parts = list(op.blocks.groups)
    else:
        parts = list(op.terms if isinstance(op, Sum) else op.factors)  # type: ignore[attr-defined]
    return [atom for part in parts for atom in _atoms(part, *through)]


def _made_of(atoms: Sequence[Operator], fits: Callable[[Operator], bool]) -> bool:
    others = [atom for atom in atoms if not is_diagonal(atom)]
    return bool(others) and all(map(fits, others))


def is_sparse(op: Operator) -> bool:
    """Whether `op` is put together from sparse matrices, with a cheap diagonal and no low rank."""

    def fits(atom: Operator) -> bool:
        if not isinstance(atom, Product):
            return isinstance(atom, Sparse | Banded)
        links = sparse_links(atom)
        return bool(links) and links[0].matrix_shape[1] >= atom.matrix_shape[0]

    return _made_of(_atoms(op, Sum, Kronecker, BlockDiagonal, Concatenated, Indexed), fits)


def has_sparse_part(op: Operator) -> bool:
    """Whether `op` is made with a sparse matrix, a band, or some rows of a diagonal."""

    def is_one(atom: Operator) -> bool:
        if isinstance(atom, Indexed):
            return is_diagonal(atom.op) or has_sparse_part(atom.op)
        return isinstance(atom, Sparse | Banded)

    return any(map(is_one, _atoms(op, Sum, Product, Kronecker, BlockDiagonal, Concatenated)))


def is_band(op: Operator) -> bool:
    """Whether `op` is made of sums and products of bands and diagonals."""
    return _made_of(_atoms(op, Sum, Product), lambda atom: isinstance(atom, Banded))


def has_only_a_diagonal(op: Operator) -> bool:
    """Whether `op` is diagonal, even if it was written in blocks or as a Kronecker product."""
    return all(map(is_diagonal, _atoms(op, Sum, Kronecker, BlockDiagonal)))


def is_effect(op: Operator) -> bool:
    """Whether `op` is a multiple of `U @ G @ V.T`, for sparse `U` and `V` of one shape."""
    chain = unbracketed(op)[1]
    if len(chain) < 2 or chain[0].shape != chain[-1].shape[::-1] or 0 in chain[0].shape:
        return False
    return _is_design(chain[0], 1) and _is_design(chain[-1], 0)


def has_one_design(term: Operator) -> bool:
    """Whether a product's ends look like each other's transposes, as in `s * Z @ G @ Z.T`."""
    first, *_, last = unbracketed(term)[1]
    held = lambda z, kind: [id(x) for x in jax.tree.leaves(z) if x.size and x.dtype.kind == kind]
    is_repeated = first.shape == last.shape and held(first, "i") == held(last, "i")
    return held(first, "f") == held(last, "f") and (first.is_symmetric or not is_repeated)


def _is_design(op: Any, levels: int) -> bool:
    """Whether the entries of `op` can be listed. Its axis `levels` may not be indexed."""
    if isinstance(op, Scaled):
        return _is_design(op.op, levels)
    if isinstance(op, Indexed):
        whole = is_whole(op._selections[levels], op.op.matrix_shape[levels])
        return whole and _is_design(op.op, levels)
    if isinstance(op, Concatenated):
        parts = op.blocks.groups
        return op.blocks.count <= _MAX_JOINED and all(_is_design(p, levels) for p in parts)
    return isinstance(op, Sparse)


def reach(op: Any) -> tuple[int, int]:
    """How far a matrix that `is_band` extends below its diagonal, and how far above."""
    if is_diagonal(op):
        return 0, 0
    if isinstance(op, Scaled):
        return reach(op.op)
    if isinstance(op, Banded):
        return max(-min(op.offsets), 0), max(max(op.offsets), 0)
    combine, parts = (max, op.terms) if isinstance(op, Sum) else (sum, op.factors)
    below, above = zip(*map(reach, parts), strict=True)
    return combine(below), combine(above)  # type: ignore[operator]

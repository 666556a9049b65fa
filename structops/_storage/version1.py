"""The leaves of the factors and roots that version 1 saved, so that a reader can skip them.

Nothing here may follow a change to `linalg`: it describes files that exist. It does not repeat
version 1's choice of method either. It accepts every factor that could belong to an operator.

Each method takes the indices at which something may start, and returns those at which it may end.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from structops._storage.derived import each_mapped
from structops.linalg import GMRES, LU, Cholesky, Factorization
from structops.linalg._protocol import Factor
from structops.linalg._structures.inverse import Inverse
from structops.linalg._structures.roots import Root
from structops.operators import LowRank, Operator, Triangular
from structops.operators._base import transpose
from structops.operators._batching.repeat import Repeat
from structops.operators._batching.stack import Stack
from structops.operators._composites.block_diagonal import BlockDiagonal
from structops.operators._composites.kronecker import Kronecker
from structops.operators._composites.product import Product
from structops.operators._composites.scaled import Scaled, is_diagonal, unscaled
from structops.operators._composites.sum import Sum
from structops.operators._composites.transposed import Transposed
from structops.operators._matrices.zero import Zero
from structops.operators._ragged.blocks import RaggedBlocks
from structops.operators._ragged.kernel import RaggedKernel

Places = set[int]
# A leaf of one matrix: NumPy's letter for its kind, and its shape, in which `None` is any size.
Leaf = tuple[Any, ...]

MARKER, FENCE, NUMBER, STATUS, KEY = ("f", 0), ("f", 1, 0), ("f",), ("i",), ("u", None)
_MAX_DENSE, _MAX_KEPT = 2**31, 2**28  # In bytes: a formed matrix, and a ragged kernel's factors.


def _cholesky(n: int | None) -> list[Leaf]:
    return [MARKER, MARKER, ("f", n, n), STATUS, NUMBER, ("f", n, n)]


def _lu(n: int | None) -> list[Leaf]:
    return [*_cholesky(n), ("i", n), ("f", n, 1), ("f", n, 1)]


def _unscaled(op: Operator) -> Operator:
    return unscaled(op)


class Version1:
    """The derived leaves of `owner`. `read` gives the ends of a pytree that is stored as it is."""

    def __init__(
        self, arrays: Sequence[np.ndarray], read: Callable[[Any, int], Places], owner: Any
    ) -> None:
        self.arrays, self._read, self.owner = arrays, read, owner

    def derived(self, at: Places) -> Places:
        """All that follows the owner's operator."""
        if isinstance(self.owner, Factorization):
            return self._factor(at, self.owner._op)
        if isinstance(self.owner, Inverse):
            return self._inverse_factor(at, self.owner.op)
        return self._root(at, self.owner.op)

    @staticmethod
    def keys(skipped: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The keys among a factor's arrays. Each lies between a number and a status."""
        return [
            key
            for before, key, after in zip(skipped, skipped[1:], skipped[2:], strict=False)
            if key.dtype == np.uint32
            and (before.dtype.kind, after.dtype.kind) == ("f", "i")
            and before.shape == key.shape[:-1] == after.shape
            and key.ndim
        ]

    def _leaves(self, at: Places, op: Operator, *leaves: Leaf) -> Places:
        """`leaves` in turn, each with the axes that lead `op`'s."""
        for kind, *shape in leaves:
            wanted = (*op._mapped_shape, *shape)
            at = {i + 1 for i in at if i < len(self.arrays) and _is(self.arrays[i], kind, wanted)}
        return at

    def _tree(self, at: Places, part: Any) -> Places:
        return {end for start in at for end in self._read(part, start)}

    def _factors(self, at: Places, ops: Sequence[Operator]) -> Places:
        for op in ops:
            at = self._factor(at, op)
        return at

    def _factor(self, at: Places, op: Operator) -> Places:
        inside = self._leaves(at, op, MARKER)
        if not inside:
            return set()
        if isinstance(op, RaggedKernel):
            return self._kept_segments(self._segments(inside, op._blocks), op)
        if isinstance(op, Repeat | Stack):
            members = [op.op] if isinstance(op, Repeat) else op.members.groups
            return self._factors(self._leaves(inside, op, FENCE), members)
        ends = self._unstructured(at, op) | self._structured(at, inside, op)
        if not type(op).__module__.startswith("structops."):
            ends |= self._registered(at, op)
        return ends

    def _unstructured(self, at: Places, op: Operator) -> Places:
        """Cholesky, LU, GMRES and CG."""
        n = op.matrix_shape[0]
        held = self._tree(self._leaves(at, op, MARKER), op)
        preconditioner = [("f", n, 1), ("f", None, n), ("f", n, None), *[("f", None, None)] * 2]
        cg = self._leaves(held, op, *preconditioner, NUMBER)
        cg = self._leaves(cg | self._leaves(cg, op, KEY), op, STATUS)
        # GMRES's leaves begin CG's, and Cholesky's begin LU's. A file that ends there is cut short.
        gmres = held if self._names(GMRES) or math.prod(op.shape) * 8 > _MAX_DENSE else set()
        cholesky = self._triangles(self._leaves(at, op, *_cholesky(n)))
        return cholesky | self._leaves(at, op, *_lu(n)) | gmres | cg

    def _triangles(self, ends: Places) -> Places:
        """Those of `ends` that follow a lower triangle, or the NaN of a failure."""
        return {i for i in ends if not (np.abs(np.triu(self.arrays[i - 1], 1)) > 0).any()}

    def _names(self, solver: type) -> bool:
        """Whether the owner, or anything in it, was given this kind of solver."""
        parts = [self.owner, *_parts(self.owner)]
        given = [getattr(part, name, None) for part in parts for name in ("solver", "_solver")]
        return any(isinstance(value, solver) for value in given)

    def _structured(self, at: Places, inside: Places, op: Any) -> Places:
        """The factor by `op`'s own rule. It starts `at` a marker, which `inside` follows."""
        n, is_square = op.matrix_shape[0], lambda part: len(set(part.matrix_shape)) == 1
        constant = self._leaves(inside, op, NUMBER)  # A multiple of the identity, or singular.
        if not n or is_diagonal(op) or isinstance(op, Zero | LowRank):
            return constant | self._leaves(inside, op, ("f", n))
        if isinstance(op, Triangular):
            return self._leaves(inside, op, MARKER, ("f", n, n))
        if isinstance(op, Scaled):
            return self._factor(self._leaves(inside, op, MARKER, NUMBER), op.op)
        if isinstance(op, BlockDiagonal | Kronecker | Product):
            parts = op.blocks.groups if isinstance(op, BlockDiagonal) else op.factors
            return self._factors(inside, parts) if all(map(is_square, parts)) else constant
        if isinstance(op, Transposed):
            return self._factor(inside, op.op)
        if isinstance(op, Inverse):
            return self._inverse_factor(self._tree(inside, op), op.op)
        if isinstance(op, Root):
            return self._factor(self._tree(inside, op), op.op)
        if isinstance(op, RaggedBlocks):
            return self._segments(inside, op)
        if isinstance(op, Sum):
            return self._woodbury(at, inside, op) | self._shifted(inside, op.terms)
        return set()

    def _inverse_factor(self, at: Places, op: Operator) -> Places:
        """A transposed inverse holds the factor of the transpose."""
        ends = self._factor(at, op)
        if not op.is_symmetric and (inside := self._leaves(at, op, MARKER)):
            ends |= self._factor(inside, eqx.filter_eval_shape(each_mapped(transpose, op), op))
        return ends

    def _woodbury(self, at: Places, inside: Places, op: Sum) -> Places:
        n, rest = op.matrix_shape[0], [t for t in op.terms if not isinstance(_unscaled(t), LowRank)]
        if len(rest) == len(op.terms):
            return set()
        if not rest:
            return self._leaves(inside, op, NUMBER)

        def base(at: Places) -> Places:
            if len(rest) == 1:
                return self._factor(at, rest[0])
            return self._shifted(self._leaves(at, op, MARKER), rest)

        thin = [("f", n, None), ("f", None), ("f", n, None)]
        report = [STATUS, STATUS, NUMBER, NUMBER]
        ends = self._leaves(base(self._tree(inside, op)), op, *thin, *_lu(None), *report)
        rank = sum(t.u.shape[-1] for t in map(_unscaled, op.terms) if isinstance(t, LowRank))
        return ends if rank else base(at)

    def _shifted(self, inside: Places, terms: Sequence[Operator]) -> Places:
        """A Kronecker product or ragged blocks, plus a diagonal."""
        op = _unscaled(terms[0])
        if len(terms) != 2 or not is_diagonal(terms[1]):
            return set()
        if isinstance(op, RaggedBlocks):
            return self._segments(inside, op)
        if not isinstance(op, Kronecker):
            return set()
        sizes = [(f.matrix_shape[0], 1 if is_diagonal(f) else 2) for f in op.factors]
        stored = [leaf for n, ndim in sizes for leaf in (MARKER, ("f", *[n] * ndim))]
        stored = [MARKER, MARKER, MARKER, *stored, NUMBER, MARKER, MARKER, NUMBER]
        values, vectors = [("f", n) for n, _ in sizes], [("f", n, n) for n, d in sizes if d == 2]
        return self._leaves(inside, op, *stored, *values, *vectors, STATUS)

    def _segments(self, inside: Places, op: RaggedBlocks) -> Places:
        """The blocks, into which any scale and diagonal were merged."""
        at = self._tree(self._leaves(inside, op, MARKER), op.kernels)
        at = self._leaves(at, op, *[NUMBER] * len(op.scales))
        return self._tree(at | self._leaves(at, op, ("f", None)), op.rows)

    def _kept_segments(self, at: Places, op: RaggedKernel) -> Places:
        """Cholesky's arrays or LU's, or none if they were too large to keep."""
        shared = self._leaves(at, op, ("i", None), ("f", None), ("f", None, None))
        lu = self._leaves(shared, op, ("i", None), ("f", None, 1), ("f", None, 1))
        slots = op._blocks.matrix_shape[0]
        is_large = slots * (op._blocks.rows.max_length or slots) * 8 > _MAX_KEPT
        is_cholesky = self._names(Cholesky) or (op.is_psd and not self._names(LU))
        return lu | (shared if is_cholesky else set()) | (at if is_large else set())

    def _registered(self, at: Places, op: Operator) -> Places:
        """What a user's rule returned. Today's factor holds it, or holds its factor."""
        ends: Places = set()
        for part in _parts(self.owner):
            if not isinstance(part, Operator):
                if hasattr(part, "solve") and hasattr(part, "logdet"):
                    ends |= self._tree(self._leaves(at, op, MARKER), part)
            elif part._mapped_shape == op._mapped_shape and _is_like(part, op):
                ends |= self._tree(at, part) if isinstance(part, Factor) else self._factor(at, part)
        return ends

    def _root(self, at: Places, op: Operator) -> Places:
        n = op.matrix_shape[0]
        iterative = [NUMBER, ("f", n, 1), ("f", None, n), ("f", None), ("f", None, None), STATUS]
        ends = self._leaves(at, op, *iterative)
        if isinstance(op, RaggedBlocks):
            return ends | at
        product = _unscaled(op.terms[0]) if isinstance(op, Sum) else None
        if isinstance(product, Kronecker):
            vectors = [
                leaf
                for f in product.factors
                for leaf in ([MARKER] if is_diagonal(f) else [MARKER, ("f", *f.matrix_shape)])
            ]
            ends |= self._leaves(at, op, ("f", n), MARKER, *vectors)
        return ends


def _is(array: np.ndarray, kind: str, shape: tuple[int | None, ...]) -> bool:
    if array.dtype.kind != kind or array.ndim != len(shape):
        return False
    return all(wanted in (None, size) for wanted, size in zip(shape, array.shape, strict=True))


def _is_like(part: Operator, op: Operator) -> bool:
    """Whether `part` is a built-in operator that a rule for `op` could have returned."""
    built_in = type(part).__module__.startswith("structops.")
    if not built_in or isinstance(part, RaggedKernel) or part.shape != op.shape:
        return False
    return isinstance(part, Factor) or not any(type(p) is type(op) for p in _parts(part))


def _parts(tree: Any) -> Iterator[Any]:
    """Every node and leaf beneath the root of a pytree."""
    for child in jax.tree.leaves(tree, is_leaf=lambda child: child is not tree):
        if child is not tree:
            yield child
            yield from _parts(child)

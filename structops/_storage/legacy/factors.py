"""The leaves of the factors and roots that versions 1 and 2 saved, so that a reader can skip them.

Nothing here may follow a change to `linalg`. It does not repeat those versions' choice of method
either: it accepts every factor that could belong to an operator.

A run of arrays is a regular expression. `f[n,_]` is an array of floats with a row for each row of
the matrix and any number of columns, after the operator's batch axes. `M` is a marker, and `...`
is the fewest arrays that let the rest match. Each method takes the indices at which something may
start, and returns those at which it may end.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import equinox as eqx
import numpy as np

from structops._storage import parts
from structops._storage.internals import (
    Conditioned,
    FilterRoot,
    Inverse,
    Root,
    Semiseparable,
    TriangularGrid,
    Vecchia,
)
from structops.linalg import GMRES, LU, Cholesky, Factorization
from structops.operators import LowRank, Operator, Triangular
from structops.operators._base import from_fields, transpose
from structops.operators._batching.repeat import Repeat
from structops.operators._batching.stack import Stack
from structops.operators._composites.block_diagonal import BlockDiagonal
from structops.operators._composites.concatenated import Concatenated
from structops.operators._composites.kronecker import Kronecker
from structops.operators._composites.product import Product
from structops.operators._composites.scaled import Scaled, is_diagonal, unscaled
from structops.operators._composites.sum import Sum
from structops.operators._composites.transposed import Transposed
from structops.operators._ragged.blocks import RaggedBlocks
from structops.operators._ragged.function import SegmentFunction
from structops.operators._ragged.kernel import RaggedKernel

Places = set[int]

_MAX_DENSE, _MAX_KEPT = 2**31, 2**28  # In bytes: a formed matrix, and a ragged kernel's factors.

# Whole factors.
_DIAGONAL = "M (f[] | f[n])"
_CHOLESKY = "M M f[n,n] i[] f[] f[n,n]"
_LU = f"{_CHOLESKY} i[n] f[n,1] f[n,1]"
_TERM = "M M (M (f[_] | f[_,_]))+ f[]"
_KRONECKER_SUM = f"M M {_TERM} ({_TERM} | M f[n] | M M f[]) f[_]+ f[_,_]* f[]? i[]"
_VECCHIA = "M M i[n] i[_,n] f[_,n] f[n] f[n]"

# What follows a marker and a copy of the operator.
_SMALL_LU, _STAGE = _LU.replace("n", "_"), "(M f[_] i[_] i[_]){2} (f[_] | f[_,_])"
_CG = "f[n,1] f[_,n] f[n,_] f[_,_] f[_,_] f[] (i[n] i[_,n] f[_,n] b[])? u[_]? i[]"
_FILTER = "i[n] i[n]"
_BAND = "f[n,_] i[] f[n,1] f[]"
_EFFECTS = f"{_DIAGONAL} ({_STAGE})* ({_SMALL_LU})? f[] i[]"
# What follows those and the factor of all but the low-rank terms, by version.
_WOODBURY = {
    1: f"f[n,_] f[_] f[n,_] {_SMALL_LU} i[] i[] f[] f[]",
    2: f"f[n,_] f[_] f[n,_] (i[_] f[_,_] f[_])? {_SMALL_LU} f[_,_] f[_,_] f[] i[] i[] i[] f[] f[]",
}

_ROOTS = (
    "f[] f[n,1] f[_,n] f[_] f[_,_] i[]",  # By CG.
    "M f[n,_] f[n,_]",  # Of low rank; and plus a constant diagonal.
    "M M f[n,_] f[n,_] M M f[]",
    "f[n] M M M f[n,_] f[n,_] M M f[1,0] f[1,_,_] f[1,0]",  # By its eigenvectors.
)


@functools.cache
def _compiled(pattern: str, batch: tuple[int, ...], n: int | None) -> re.Pattern[str]:
    def array(found: re.Match[str]) -> str:
        sizes = [*map(str, batch), *found[2].replace("n", str(n or "_")).split(",")]
        return f"(?:{found[1]}{''.join(size + ',' for size in sizes if size)};)"

    arrays = re.sub(r"(\w)\[(.*?)\]", array, pattern.replace("M", "f[0]"))
    return re.compile(arrays.replace("_", r"\d+").replace("...", "(?:[^;]*;)*?"), re.VERBOSE)


class Factors:
    """The factors in `arrays`. `copy` gives the ends of a pytree that is stored as it is."""

    def __init__(
        self, arrays: Sequence[np.ndarray], version: int, copy: Callable[[Any, int], Places]
    ) -> None:
        self.arrays, self.version, self._copy_at = arrays, version, copy
        words = [f"{a.dtype.kind}{''.join(f'{size},' for size in a.shape)};" for a in arrays]
        self._text, self._starts = "".join(words), [0, *itertools.accumulate(map(len, words))]
        self._indices = {start: i for i, start in enumerate(self._starts)}

    def ends(self, owner: Any, at: int) -> Places:
        """All that follows the operator of a factorisation, an inverse or a root."""
        found = _Owned(self, owner)
        if isinstance(owner, Factorization):
            return found.factor({at}, owner._op)
        return (found.inverse if isinstance(owner, Inverse) else found.root)({at}, owner.op)

    def match(self, at: Places, pattern: str, batch: tuple[int, ...], n: int | None) -> Places:
        found = (_compiled(pattern, batch, n).match(self._text, self._starts[i]) for i in at)
        return {self._indices[match.end()] for match in found if match}

    def copy(self, at: Places, part: Any) -> Places:
        return {end for start in at for end in self._copy_at(part, start)}

    def triangles(self, ends: Places, other: Callable[..., np.ndarray] = np.triu) -> Places:
        """Those of `ends` that follow a matrix with zeros or NaN in its `other` triangle."""
        beyond = lambda a: other(a, 1 if other is np.triu else -1)
        return {i for i in ends if not (np.abs(beyond(self.arrays[i - 1])) > 0).any()}

    def of_unknown(self, at: Places) -> Places:
        """A factor whose operator the skeleton lacks: any factors, and the markers around them."""
        # A Schur complement's factor follows any two arrays but those that precede Woodbury's LU.
        schur = f"(?!f[_] f[_,_] M) ([^;]*;){{2}} ({_DIAGONAL} | {_CHOLESKY} | {_LU}) i[]"
        tails = [_CG, _FILTER, _BAND, _EFFECTS, _WOODBURY[self.version], schur, "i[n] i[_] b[_]"]
        kinds = [_DIAGONAL, _CHOLESKY, _LU, _KRONECKER_SUM, _VECCHIA, "i[]", "u[_]"]
        kinds += [f"M M ... {tail}" for tail in tails]
        ends: Places = set()
        seen, waiting = set(at), list(at)
        while waiting:
            if (i := waiting.pop()) < len(self.arrays):
                shape = self.arrays[i].shape
                batch = shape if self.arrays[i].dtype.kind == "i" else shape[:-1]
                found = _union(self.match({i}, kind, batch, None) for kind in kinds)
                squares = self.match({i}, "M M f[n,n]", batch, None)
                found |= self.triangles(squares, np.triu) | self.triangles(squares, np.tril)
                ends |= found
                new = (found | ({i + 1} if shape[-1:] == (0,) else set())) - seen
                seen, waiting = seen | new, [*waiting, *new]
        return ends


class _Owned:
    """The factors that one owner may hold. Of its derived fields, only users' modules are read."""

    def __init__(self, file: Factors, owner: Any) -> None:
        self.file, self.copy, self.owner = file, file.copy, owner
        every = [part for _, part in parts.walk(owner)]
        solvers = (getattr(part, name, None) for part in every for name in ("solver", "_solver"))
        self.solvers = set(map(type, solvers))

    def run(self, at: Places, op: Operator, *patterns: str) -> Places:
        n = op.matrix_shape[0] if not isinstance(op, RaggedKernel) else None
        return _union(self.file.match(at, pattern, op._mapped_shape, n) for pattern in patterns)

    def factors(self, at: Places, ops: Iterable[Operator]) -> Places:
        return functools.reduce(self.factor, ops, at)

    def factor(self, at: Places, op: Any) -> Places:
        if not (inside := self.run(at, op, "M")):
            return set()
        if isinstance(op, RaggedKernel):
            return self._kept(self._segments(inside, op._blocks), op)
        if isinstance(op, Repeat | Stack):
            members = [op.op] if isinstance(op, Repeat) else op.members.groups
            return self.factors(self.run(inside, op, "f[1,0]"), members)
        ends = self._general(at, op) | self._structured(inside, op) | self._of_terms(at, op)
        held = self.copy(inside, op)
        if self.file.version == 2:
            ends |= self.run(held, op, _FILTER, _BAND, _EFFECTS)
            if not op.is_psd or LU in self.solvers:  # A triangle's leaves begin those of a band.
                ends |= self.run(held, op, "f[n,_] i[]")
        if isinstance(op, Semiseparable | FilterRoot | Conditioned | Triangular):
            ends |= held
        return ends | self.run(ends, op, "u[_]")  # The key of a fallback.

    def _general(self, at: Places, op: Operator) -> Places:
        """A diagonal or singular matrix, Cholesky, LU, CG and GMRES."""
        held = self.copy(self.run(at, op, "M"), op)
        # GMRES's leaves begin CG's, and Cholesky's begin LU's. A file that ends there is cut short.
        iterates = GMRES in self.solvers or math.prod(op.shape) * 8 > _MAX_DENSE
        ends = self.file.triangles(self.run(at, op, _CHOLESKY)) | (held if iterates else set())
        return ends | self.run(at, op, _DIAGONAL, _LU) | self.run(held, op, _CG)

    def _structured(self, inside: Places, op: Any) -> Places:
        """What follows the marker of a factor that is made of those of `op`'s parts."""
        if isinstance(op, Scaled):
            return self.factor(self.run(inside, op, "M f[]"), op.op)
        if isinstance(op, BlockDiagonal | Kronecker | Product):
            own = op.blocks.groups if isinstance(op, BlockDiagonal) else op.factors
            are_square = all(len(set(part.matrix_shape)) == 1 for part in own)
            return self.factors(inside, own) if are_square else set()
        if isinstance(op, Transposed):
            return self.factor(inside, op.op)
        if isinstance(op, Inverse):
            return self.inverse(self.copy(inside, op), op.op)
        if isinstance(op, Root):
            return self.factor(self.copy(inside, op), op.op)
        if isinstance(op, TriangularGrid):
            return self.factor(self.copy(self.factor(inside, op.first), op.corner), op.last)
        return set()

    def _of_terms(self, at: Places, op: Operator) -> Places:
        """The methods that read `op` as scaled terms and a diagonal."""
        terms = list(op.terms) if isinstance(op, Sum) else [op]
        cores, inside = list(map(unscaled, terms)), self.run(at, op, "M")
        held = self.copy(inside, op)
        # The rest's factor may have Woodbury's leaves inside it too, so it is read if it is known.
        bases = _union(self.factor(held, term) for term in terms if term is not op)
        tail = _WOODBURY[self.file.version]
        ends = self.run(bases, op, tail) | self.run(held, op, f"M ... {tail} (i[]? {tail})*")
        rest = [t for t, core in zip(terms, cores, strict=True) if not _has_rank_zero(core)]
        if 0 < len(rest) < len(terms):
            ends |= self.factor(
                at, from_fields(Sum, vars(op) | {"terms": rest}) if rest[1:] else rest[0]
            )
        for core in cores:
            if isinstance(core, Kronecker):
                ends |= self.run(at, op, _KRONECKER_SUM)
            elif isinstance(core, RaggedBlocks | SegmentFunction):
                ends |= self._segments(inside, core)
            elif isinstance(core, Concatenated) and self.file.version == 2:  # A Schur complement.
                ends |= self.run(self.file.of_unknown(self.file.of_unknown(held)), op, "i[]")
            elif isinstance(core, Vecchia):  # With noise, it was stored with its weights.
                gmres = "M M M ... i[n] i[_,n] f[_,n] f[n] f[]? (M M f[] | M M? f[n] f[]?)"
                ends |= self.run(at, op, _VECCHIA if op is core else f"{gmres} ({_CG})?")
            elif _is_users(core) and (core is op or self.file.version == 2):
                ends |= self._registered(at, op)
        return ends

    def inverse(self, at: Places, op: Operator) -> Places:
        """A transposed inverse holds the factor of the transpose, after a marker or alone."""
        flip: Any = transpose
        for _ in op._mapped_shape:
            flip = eqx.filter_vmap(flip)
        flipped = eqx.filter_eval_shape(flip, op)
        return self.factor(at, op) | self.factor(at | self.run(at, op, "M"), flipped)

    def _segments(self, inside: Places, op: Any) -> Places:
        """The blocks, into which any scale and diagonal were merged."""
        if isinstance(op, SegmentFunction):
            once = self.run(inside, op, "M")
            wrapped = self.run(self.copy(once, op), op, "f[] f[n]")
            twice = self.run(self.copy(self.run(once, op, "M"), op), op, "(f[] f[n]){2}")
            return self.copy(inside, op) | wrapped | twice
        at = self.copy(self.run(inside, op, "M"), op.kernels)
        return self.copy(self.run(at, op, "f[] " * len(op.scales) + "f[n]?"), op.rows)

    def _kept(self, at: Places, op: RaggedKernel) -> Places:
        """Cholesky's arrays or LU's; or none if they were too large, or the filter served."""
        blocks = op._blocks
        slots, shared = blocks.matrix_shape[0], self.run(at, op, "i[_] f[_] f[_,_]")
        is_large = slots * (blocks.rows.max_length or slots) * 8 > _MAX_KEPT
        is_series = self.file.version == 2 and slots > 256 and op.is_psd
        is_cholesky = Cholesky in self.solvers or (op.is_psd and LU not in self.solvers)
        ends = self.run(shared, op, "i[_] f[_,1] f[_,1]") | (shared if is_cholesky else set())
        return ends | (at if is_large or is_series else set())

    def _registered(self, at: Places, op: Operator) -> Places:
        """The module that a user's rule returned, or the factor of the operator that it did."""
        inside, every = (
            self.run(at, op, "M"),
            parts.walk(parts.derived(self.owner), everything=True),
        )
        is_module = lambda x: hasattr(x, "solve") and hasattr(x, "logdet") and _is_users(x)
        modules = _union(self.copy(inside, part) for _, part in every if is_module(part))
        if self.file.version == 1:
            return modules or self.file.of_unknown(at)
        return self.copy(modules, op) | self.run(self.file.of_unknown(inside), op, "i[]")

    def root(self, at: Places, op: Any) -> Places:
        terms = op.terms if isinstance(op, Sum) else [op]
        ends, core = self.run(at, op, *_ROOTS), unscaled(terms[0])
        if isinstance(core, RaggedBlocks | SegmentFunction):
            ends |= at if core is op else self._segments(self.run(at, op, "M"), core)
        if isinstance(core, Kronecker):
            vectors = ("M" if is_diagonal(f) else "M f[_,_]" for f in core.factors)
            ends |= self.run(at, op, f"f[n] M {' '.join(vectors)}")
        if any(_is_users(unscaled(term)) for term in terms):
            # The root of the operator that a rule returned is an operator, whose leaves stay.
            ends |= self.copy(at, parts.derived(self.owner))
        return ends


def _union(sets: Iterable[Places]) -> Places:
    return set().union(*sets)


def _is_users(part: Any) -> bool:
    return not parts.is_built_in(part.op if isinstance(part, Transposed) else part)


def _has_rank_zero(op: Operator) -> bool:
    return isinstance(op, LowRank) and not op.u.shape[-1]

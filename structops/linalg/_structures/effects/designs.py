"""The sparse `Z` of `Z @ G @ Z.T` as one list of entries, and products of two such lists.

A list has a static length. So an entry that is left out stays in it, as a zero in the row past the
last.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from structops.linalg._safeguards.fallback import if_needed
from structops.operators._base import Operator, transpose
from structops.operators._composites.concatenated import Concatenated
from structops.operators._composites.product import Product, unbracketed
from structops.operators._composites.scaled import Scaled
from structops.operators._indexing.indexed import Indexed
from structops.operators._indexing.selection import map_chunks, select
from structops.operators._matrices.sparse import Pattern, Sparse, summed_at, unchecked_sparse
from structops.operators._recognition.sparse import has_only_a_diagonal

_MAX_PAIRS = 2**26  # The most products of two entries of a row that are held at once.


class Design(NamedTuple):
    """`pattern` is a hint if it is `known`, and else a guess. `z` is right if it is `complete`."""

    z: Sparse
    pattern: Pattern
    known: bool
    complete: Bool[Array, ""] | bool


class Effect(NamedTuple):
    """`u @ g @ v.T`. `g` is `scale` times the product of `middle`, which is formed on demand."""

    u: Design
    v: Design
    scale: Float[Array, ""]
    middle: Sequence[Operator]

    @staticmethod
    def of(op: Operator, dtype: np.dtype) -> "Effect":
        scales, (first, *middle, last) = unbracketed(op)
        scale = functools.reduce(jnp.multiply, scales, jnp.ones((), dtype)).astype(dtype)
        u = _listed(first, dtype)
        return Effect(u, _listed(transpose(last), dtype, u.pattern.width), scale, middle)

    @property
    def levels(self) -> int:
        return self.u.z.matrix_shape[1]

    @property
    def is_diagonal(self) -> bool:
        return all(map(has_only_a_diagonal, self.middle))

    def g(self) -> Float[Array, "levels *levels"]:
        """The matrix `g`, or its diagonal if it has no more."""
        dtype = self.scale.dtype
        if not self.is_diagonal:
            middle = self.middle[0] if len(self.middle) == 1 else Product(self.middle)
            return self.scale * middle._dense().astype(dtype)
        diagonals = (link._diagonal().astype(dtype) for link in self.middle)
        return functools.reduce(jnp.multiply, diagonals, jnp.full(self.levels, self.scale))


def _listed(op: Any, dtype: np.dtype, width: int = 0) -> Design:
    """Without a hint, a row is guessed to have the mean count of entries, or at least `width`."""
    if isinstance(op, Scaled):
        found = _listed(op.op, dtype, width)
        z, scale = found.z, op.scale.astype(dtype)
        return found._replace(z=unchecked_sparse(scale * z.values, z.rows, z.columns, z.shape))
    if isinstance(op, Concatenated):
        parts = map(op.blocks.member, range(op.blocks.count))
        return _joined([_listed(part, dtype, width) for part in parts], op)
    if isinstance(op, Indexed):
        return _some_rows(_listed(op.op, dtype, width), op._selections[0])
    # XLA would take far longer to compute with constant positions than the program does.
    rows, columns = jax.lax.optimization_barrier((op.rows, op.columns))
    width = max(-(-len(rows) // max(len(op), 1)), width)
    guess = Pattern(width, range(op.shape[1] if width <= 1 else 0))
    z = unchecked_sparse(op.values.astype(dtype), rows, columns, op.shape)
    return Design(z, op._pattern or guess, op._pattern is not None, True)


def _joined(parts: Sequence[Design], op: Concatenated) -> Design:
    widths, runs = zip(*(part.pattern for part in parts), strict=True)
    if op.axis:
        starts = op.blocks.offsets(1).tolist()
        moved = (range(r.start + at, r.stop + at) for r, at in zip(runs, starts, strict=False))
        pattern = Pattern(sum(widths), max(moved, key=len))
    else:
        pattern = Pattern(max(widths), range(max(r.start for r in runs), min(r.stop for r in runs)))
    complete = functools.reduce(jnp.logical_and, (part.complete for part in parts))
    z = joined([part.z for part in parts], op.axis)
    return Design(z, pattern, all(part.known for part in parts), complete)


def joined(parts: Sequence[Sparse], axis: int) -> Sparse:
    """The matrices end to end along `axis`."""
    starts = np.cumsum([0, *(z.shape[axis] for z in parts)]).tolist()
    shape = (len(parts[0]), starts[-1]) if axis else (starts[-1], parts[0].shape[1])
    moved = [
        _kept(z, z.rows < len(z), z.rows + at * (1 - axis), z.columns + at * axis, shape)
        for z, at in zip(parts, starts, strict=False)
    ]
    arrays = zip(*((z.values, z.rows, z.columns) for z in moved), strict=True)
    values, rows, columns = map(jnp.concatenate, arrays)
    return unchecked_sparse(values, rows, columns, shape)


def _kept(z: Sparse, keep: Array, rows: Array, columns: Array, shape: tuple[int, ...]) -> Sparse:
    rows, columns = jnp.where(keep, rows, shape[0]), jnp.where(keep, columns, 0)
    return unchecked_sparse(jnp.where(keep, z.values, 0), rows, columns, shape)


def _some_rows(found: Design, rows: Any) -> Design:
    z, shape = found.z, (len(rows), found.z.shape[1])
    if isinstance(rows, range) and rows.step == 1:
        keep = (z.rows >= rows.start) & (z.rows < rows.stop)
        return found._replace(z=_kept(z, keep, z.rows - rows.start, z.columns, shape))
    values, columns, fits = by_row(z, found.pattern.width)
    values, columns = select(values, rows).ravel(), select(columns, rows).ravel()
    own = jnp.repeat(jnp.arange(len(rows), dtype=jnp.int32), max(found.pattern.width, 1))
    z = _kept(unchecked_sparse(values, own, columns, shape), columns >= 0, own, columns, shape)
    return found._replace(z=z, complete=fits & found.complete)


def split_columns(z: Sparse, run: range) -> tuple[Sparse, Sparse]:
    """The columns in `run`, and the others."""
    (n, count), real = z.shape, z.rows < len(z)
    inside = (z.columns >= run.start) & (z.columns < run.stop)
    others = jnp.where(z.columns < run.start, z.columns, z.columns - len(run))
    return (
        _kept(z, real & inside, z.rows, z.columns - run.start, (n, len(run))),
        _kept(z, real & ~inside, z.rows, others, (n, count - len(run))),
    )


def by_row(z: Sparse, width: int) -> tuple[Float[Array, "n w"], Int[Array, "n w"], Bool[Array, ""]]:
    """Each row's values and columns, filled up with 0 and -1, and whether all found a place."""
    n, slots = len(z), jnp.zeros_like(z.rows)
    counts = jnp.zeros(n, jnp.int32).at[z.rows].add(1, mode="drop")
    if width > 1:
        rows, order = jax.lax.sort_key_val(z.rows, jnp.arange(len(slots), dtype=jnp.int32))
        before = (jnp.cumsum(counts, dtype=jnp.int32) - counts)[rows]
        slots = slots.at[order].set(jnp.arange(len(slots), dtype=jnp.int32) - before)
    shape = n, max(width, 1)
    values = jnp.zeros(shape, z.values.dtype).at[z.rows, slots].add(z.values, mode="drop")
    columns = jnp.full(shape, -1, jnp.int32).at[z.rows, slots].max(z.columns, mode="drop")
    return values, columns, jnp.max(counts) <= shape[1]


def one_a_row(u: Sparse, v: Sparse) -> tuple[Sparse, Sparse, Bool[Array, ""]]:
    """Both with just one entry in each row, and whether each row has only one column in use."""
    (u_values, u_columns, _), (v_values, v_columns, _) = by_row(u, 1), by_row(v, 1)
    columns = jnp.maximum(jnp.maximum(u_columns, v_columns)[:, 0], 0)
    agree = [jnp.all((columns[z.rows] == z.columns) | (z.rows == len(z))) for z in (u, v)]
    rows = jnp.arange(len(u), dtype=jnp.int32)
    u, v = (unchecked_sparse(x[:, 0], rows, columns, u.shape) for x in (u_values, v_values))
    return u, v, agree[0] & agree[1]


def paired(values: Array, columns: Array, count: int, u: Sparse) -> Float[Array, "count q"]:
    """`v.T @ u`, for the `v` of `count` columns that is given `by_row`."""
    places = jnp.maximum(columns, 0)[u.rows], u.columns[:, None]
    return summed_at((count, u.shape[1]), values[u.rows] * u.values[:, None], *places)


def gram(v: Sparse, u: Sparse, width: int) -> Float[Array, "q q"]:
    """`v.T @ u`, from the pairs of entries in each row if no row of `v` has over `width`."""
    count = v.shape[1]
    if width > 1 and (2 * width > count or width * len(u.values) > _MAX_PAIRS):
        return _by_products(v, u)
    values, columns, fits = by_row(v, width)
    return if_needed(~fits, paired(values, columns, count, u), _by_products, v, u)


def _by_products(v: Sparse, u: Sparse) -> Float[Array, "q q"]:
    some = lambda index: v._rmatmul(u._columns(index)).T
    return map_chunks(some, np.arange(u.shape[1]), width=len(u) + len(u.values)).T


def weighted(z: Sparse, weights: Float[Array, " n"] | None) -> Sparse:
    """`z` with each row times its weight."""
    if weights is None:
        return z
    return unchecked_sparse(z.values * weights[z.rows], z.rows, z.columns, z.shape)

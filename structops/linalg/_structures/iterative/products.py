"""What an iteration's products cost, and how to make many of them quicker."""

import functools
import math
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from structops._core.indices import picked, unfolded
from structops.linalg._numerics.graded import column_lengths
from structops.linalg._numerics.norms import column_scale, probe
from structops.linalg._protocol.factor import Factor
from structops.operators._base import Operator, symmetry, with_symmetry
from structops.operators._composites.scaled import unscale
from structops.operators._composites.sum import split_diagonal
from structops.operators._indexing.known import Known
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.derivative import linearized
from structops.operators._matrices.kernel import Kernel
from structops.operators._matrices.sparse import Sparse, summed_at, unchecked_sparse
from structops.operators._recognition.entries import has_moved
from structops.operators._structure import Structure

_HANDS = 8
_PROBES = 8
_MANY_ENTRIES = 1000
_WIDTHS = 1, 2, 4, 8, 16
_SUM = 2  # Adding a chunk to its row costs as much as so many of its slots.


def has_full_products(op: Operator) -> bool:
    """Whether a product computes or reads about all the entries, once for all its columns."""
    is_full = lambda part: isinstance(part, Kernel | Dense)
    parts = filter(is_full, jax.tree.leaves(op, is_leaf=is_full))
    return 16 * sum(math.prod(part.shape) for part in parts) >= math.prod(op.shape)


def gershgorin_ends(op: Operator) -> Float[Array, "2 2"] | None:
    """Two values that a sparse symmetric spectrum reaches, and two that it lies within."""
    pairs = [unscale(term) for term in split_diagonal(op)[0]]
    if not pairs or not all(isinstance(part, Sparse) for _, part in pairs):
        return None
    d, ones = op._diagonal(), jnp.ones((len(op), 1), op.dtype)
    radii = jnp.zeros_like(d)
    for scale, part in cast(Any, pairs):
        sizes = jnp.where(part.rows == part.columns, 0, jnp.abs(scale * part.values))
        radii += summed_at(d.shape, sizes.astype(d.dtype), part.rows)
    quotients = jnp.append(d, op._matmul(ones).mean())
    return jnp.array([[quotients.min(), quotients.max()], [(d - radii).min(), (d + radii).max()]])


class _Chunks(NamedTuple):
    """The entries of each row, in chunks of one width. Without `rows`, each row is one chunk."""

    values: Float[Array, "chunks width"]
    columns: Int[Array, "chunks width"]
    rows: Int[Array, " chunks"] | None

    @staticmethod
    def of(values: Array, layout: tuple[Any, Any, Any]) -> "_Chunks":
        places, columns, rows = layout
        rows = None if rows is None else unfolded(rows)
        return _Chunks(picked(values, unfolded(places)), unfolded(columns), rows)

    def times(self, x: Float[Array, "n k"], m: int) -> Float[Array, "m k"]:
        sums = jnp.sum(self.values.astype(x.dtype)[..., None] * picked(x, self.columns), axis=1)
        return sums if self.rows is None else summed_at((m, x.shape[1]), sums, self.rows)


@functools.lru_cache(4)
def _layout(rows: Known, columns: Known, shape: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """Each slot's entry, or one past the last, then each slot's column and each chunk's row."""
    real = np.flatnonzero((rows.array < shape[0]) & (columns.array < shape[1]))
    order = real[np.argsort(rows.array[real], kind="stable")]
    sizes = np.bincount(rows.array[real], minlength=shape[0])
    width = min(_WIDTHS, key=lambda width: (-(-sizes // width)).sum() * (width + _SUM))
    counts, most = -(-sizes // width), max(sizes.max(), 1)
    owners: Any = np.repeat(np.arange(shape[0], dtype=np.int32), counts)
    if most <= _WIDTHS[-1] and most * shape[0] <= len(owners) * (width + _SUM):
        width, counts, owners = most, np.ones_like(sizes), None
    places = np.full(counts.sum() * width, len(rows.array), np.int32)
    gaps = counts * width - sizes
    places[np.arange(len(order)) + np.repeat(np.cumsum(gaps) - gaps, sizes)] = order
    places = places.reshape(-1, width)
    slots = np.append(columns.array, np.int32(0))[places]
    if owners is None or shape[1] <= shape[0]:
        return places, slots, owners
    # The longer of the two vectors is the one to pass through in order.
    turn = np.argsort(slots[:, 0], kind="stable")
    return places[turn], slots[turn], owners[turn]


class _Chunked(Structure):
    """A sparse matrix whose products are mostly gathers, which unlike scatters use every core."""

    forth: _Chunks
    back: _Chunks
    _shape: tuple[int, int] = eqx.field(static=True)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self._shape

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        return self.forth.times(x, self._shape[0])

    def _transpose(self) -> Operator:
        return _Chunked(self.back, self.forth, self._shape[::-1])


def _chunked(op: Sparse) -> Operator:
    (rows, columns), shape = cast(Any, op._known), op.matrix_shape
    values = jnp.pad(jnp.where(has_moved(op), jnp.nan, op._arrays[0]), (0, 1))
    forth = _Chunks.of(values, _layout(rows, columns, shape))
    back = forth if op.is_symmetric else _Chunks.of(values, _layout(columns, rows, shape[::-1]))
    return _Chunked(forth, back, shape)


def _dealt(op: Sparse) -> Operator:
    """Neighbours now differ in row: on a CPU a sum waits for the last one to the same place.

    The positions become unsigned too, which spares each product a look for negative ones.
    """

    def deal(a: Array) -> Array:
        even = len(a) // _HANDS * _HANDS
        return jnp.concatenate([a[:even].reshape(_HANDS, -1).T.ravel(), a[even:]])

    rows, columns = (deal(a).astype(jnp.uint32) for a in (op.rows, op.columns))
    return unchecked_sparse(deal(op.values), rows, columns, op.matrix_shape)


def lengths_of_columns(op: Operator, dtype: Any) -> Float[Array, " n"]:
    """To within a small factor, for an `op` from `for_many_products`."""
    m, (scale, core) = op.matrix_shape[0], unscale(op)
    if not isinstance(core, Sparse | _Chunked):
        z = jax.random.normal(jax.random.key(0), (m, _PROBES), dtype)
        return column_lengths(op._rmatmul(z).T) / _PROBES**0.5
    unit = column_scale(core._rmatmul(probe(m, dtype)[:, None]))[0]
    square = lambda a: (a.astype(dtype) / unit) ** 2 if eqx.is_inexact_array(a) and a.size else a
    squares = jax.tree.map(square, core)._rmatmul(jnp.ones((m, 1), dtype))[:, 0]
    return jnp.abs(scale) * unit * jnp.sqrt(squares)


def for_many_products(op: Operator) -> Operator:
    """`op`, with its derivatives linearised and the entries of its sparse parts laid out anew."""

    def one(part: Any) -> Any:
        if not isinstance(part, Sparse) or part.batch_shape or len(part.values) < _MANY_ENTRIES:
            return part
        is_known = part._known and all(k and k.array.ndim == 1 for k in part._known)
        return with_symmetry((_chunked if is_known else _dealt)(part), symmetry(part))

    return jax.tree.map(one, linearized(op), is_leaf=lambda part: isinstance(part, Sparse | Factor))

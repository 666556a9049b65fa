"""Any expression in sparse matrices as one list of entries: positions now, and values later."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from structops._core.indices import added_at, picked, unfolded
from structops.operators._base import Operator
from structops.operators._batching.mapping import vmap
from structops.operators._batching.members import pick
from structops.operators._composites.block_diagonal import BlockDiagonal
from structops.operators._composites.concatenated import Concatenated
from structops.operators._composites.kronecker import Kronecker
from structops.operators._composites.product import Product
from structops.operators._composites.scaled import Scaled, is_diagonal
from structops.operators._composites.sum import Sum
from structops.operators._composites.transposed import Transposed
from structops.operators._indexing.indexed import Indexed
from structops.operators._indexing.known import Known, parts_with_positions, with_hints
from structops.operators._indexing.selection import positions
from structops.operators._matrices.banded import Banded
from structops.operators._matrices.sparse import Sparse
from structops.operators._matrices.zero import Zero

Indices = Int[np.ndarray, " entries"]
_Found = TypeVar("_Found")

_MOST = 2**25  # The longest list, repeats included.
_THIN = 64  # Any operator with no more rows, or no more columns, is listed in full.
_MOST_PATTERNS = 64  # Each block that has positions of its own adds to the program.
_RUN = 256  # A sum of more terms is made in two stages, or float32 would lose digits.
_REMEMBERED = 8


class Entries(NamedTuple):
    """Repeated positions add up. `values(op, dtype)` gives them for any `op` of the same form."""

    rows: Indices
    columns: Indices
    values: Callable[[Any, np.dtype], Float[Array, " entries"]]

    @property
    def T(self) -> "Entries":
        return Entries(self.columns, self.rows, self.values)

    def of(self, part: Callable[[Any], Any]) -> "Entries":
        """For an operator of which the listed one is this `part`."""
        return self._replace(values=lambda op, dtype: self.values(part(op), dtype))

    def merged(self) -> "Entries":
        """With each position once."""
        width = self.columns.max(initial=0) + 1
        keys, places = distinct(self.rows * width + self.columns)
        if len(keys) == len(places):
            return self
        add, values = summing(places, len(keys)), self.values
        return Entries(*np.divmod(keys, width), lambda op, dtype: add(values(op, dtype)))


class _Unlisted(Exception):
    """Positions are not known, or there are too many."""


def by_form(fn: Callable[[Any], _Found]) -> Callable[[Any], _Found]:
    """`fn`, which reads only an operator's types, shapes and hints, with its last few results."""
    results: dict[Any, _Found] = {}

    @functools.wraps(fn)
    def call(op: Any) -> _Found:
        leaves, tree = jax.tree.flatten(op)
        key = tree, tuple(map(jnp.shape, leaves))
        found = results[key] = results.pop(key) if key in results else fn(op)
        for old in list(results)[:-_REMEMBERED]:
            results.pop(old, None)
        return found

    return call


def entries_of(op: Operator) -> Entries | None:
    """The entries of one matrix, if their positions are known and they are not too many."""
    try:
        return _listed(op)
    except _Unlisted:
        return None


def has_moved(op: Any) -> Bool[Array, ""]:
    """Whether any positions in `op` are not those of their hint."""
    parts = [part for part in parts_with_positions(op) if part._known]
    pairs = [pair for part in parts for pair in zip(part._positions, part._known, strict=True)]
    pairs = [
        (own, k.array) for own, k in pairs if k and own.shape[-k.array.ndim :] == k.array.shape
    ]
    flags = [jnp.any(own != unfolded(known)) for own, known in pairs]
    return functools.reduce(jnp.logical_or, flags, jnp.asarray(False))


def distinct(keys: Indices) -> tuple[Indices, Indices]:
    """The distinct keys in order, and each key's place among them."""
    order = np.argsort(keys)
    is_new, places = np.diff(keys[order], prepend=-1) > 0, np.empty_like(order)
    places[order] = np.cumsum(is_new) - 1
    return keys[order[is_new]], places


def summing(places: Indices, count: int) -> Callable[[Array], Array]:
    """What adds values up into `count` sums."""
    places, sizes = places.astype(np.int32), np.bincount(places, minlength=count)

    def add(values: Array) -> Array:
        index = places
        if values.dtype == jnp.float32 and sizes.max(initial=0) > _RUN:
            order, runs = np.argsort(places, kind="stable"), -(-sizes // _RUN)
            own = np.empty_like(places)
            own[order] = np.repeat(np.cumsum(runs) - runs, sizes) + _counted(sizes) // _RUN
            values = added_at(jnp.zeros(runs.sum(), values.dtype), own, values)
            index = np.repeat(np.arange(count), runs)
        return added_at(jnp.zeros(count, values.dtype), index, values)

    return add


def _counted(sizes: Indices) -> Indices:
    """A count from zero up to each size."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def matches(left: Indices, right: Indices) -> tuple[Indices, Indices] | None:
    """All `(i, j)` with `left[i] == right[j]`, unless they are too many."""
    sizes = np.bincount(right, minlength=left.max(initial=0) + 1)
    if (each := sizes[left]).sum() > _MOST:
        return None
    within = np.repeat((np.cumsum(sizes) - sizes)[left], each) + _counted(each)
    pairs = np.repeat(np.arange(len(left)), each), np.argsort(right, kind="stable")[within]
    return pairs[0].astype(np.int32), pairs[1].astype(np.int32)


def _some(values: Array, index: Indices) -> Array:
    is_all = len(index) == len(values) and np.array_equal(index, np.arange(len(index)))
    return values if is_all else picked(values, index) if len(index) else values[:0]


def _within_limit(count: int) -> None:
    if count > _MOST:
        raise _Unlisted


def _known(op: Any, axis: int) -> Indices:
    if op._known is None or op._known[axis].array.ndim > 1:
        raise _Unlisted
    return op._known[axis].array.astype(int)


def _listed(op: Any) -> Entries:
    m, n = op.matrix_shape
    if max(m, n) > _MOST:
        raise _Unlisted
    if isinstance(op, Sparse):
        return Entries(_known(op, 0), _known(op, 1), lambda op, dtype: op._arrays[0].astype(dtype))
    if is_diagonal(op) or isinstance(op, Zero):
        index = np.arange(0 if isinstance(op, Zero) else n)
        return Entries(index, index, lambda op, dtype: op._diagonal().astype(dtype)[: len(index)])
    if isinstance(op, Banded):
        _within_limit(n * len(op.offsets))
        columns = (np.array(op.offsets)[:, None] + np.arange(n)).ravel()
        inside = np.flatnonzero((columns >= 0) & (columns < n))
        bands = lambda op, dtype: _some(unfolded(op.bands).ravel(), inside).astype(dtype)
        return Entries(inside % max(n, 1), columns[inside], bands)
    if isinstance(op, Scaled):
        inner = _listed(op.op)
        return inner._replace(values=lambda op, t: op.scale.astype(t) * inner.values(op.op, t))
    if isinstance(op, Transposed):
        return _listed(op.op).T.of(lambda op: op.op)
    if isinstance(op, Sum):
        return _joined([_listed(x).of(lambda op, i=i: op.terms[i]) for i, x in enumerate(op.terms)])  # type: ignore[misc]
    if isinstance(op, Product | Kronecker):
        parts = [_listed(x).of(lambda op, i=i: op.factors[i]) for i, x in enumerate(op.factors)]  # type: ignore[misc]
        found = parts[0]
        for part, factor in zip(parts[1:], op.factors[1:], strict=True):
            found = _product(found, part) if isinstance(op, Product) else _kron(found, part, factor)
        return found
    if isinstance(op, BlockDiagonal | Concatenated):
        return _joined([x for g in range(len(op.blocks.groups)) for x in _blocks(op, g)])
    if isinstance(op, Indexed):
        try:
            return _selected(_selected(_listed(op.op).of(lambda op: op.op), op, 0).T, op, 1).T
        except _Unlisted:
            pass
    if min(m, n) > _THIN:
        raise _Unlisted
    _within_limit(m * n)
    rows, columns = np.divmod(np.arange(m * n), max(n, 1))
    return Entries(rows, columns, lambda op, dtype: unfolded(op._dense()).astype(dtype).ravel())


def _joined(parts: Sequence[Entries]) -> Entries:
    _within_limit(sum(len(part.rows) for part in parts))
    rows, columns, each = zip(*parts, strict=True)
    values = lambda op, dtype: jnp.concatenate([own(op, dtype) for own in each])
    return Entries(np.concatenate(rows), np.concatenate(columns), values)


def _product(a: Entries, b: Entries) -> Entries:
    a, b = a.merged(), b.merged()
    if (pairs := matches(a.columns, b.rows)) is None:
        raise _Unlisted
    (i, j), left, right = pairs, a.values, b.values
    values = lambda op, dtype: _some(left(op, dtype), i) * _some(right(op, dtype), j)
    return Entries(a.rows[i], b.columns[j], values)


def _kron(a: Entries, b: Entries, last: Operator) -> Entries:
    a, b, (m, n) = a.merged(), b.merged(), last.matrix_shape
    _within_limit(len(a.rows) * len(b.rows))
    rows, columns = a.rows[:, None] * m + b.rows, a.columns[:, None] * n + b.columns
    values = lambda op, dtype: jnp.outer(a.values(op, dtype), b.values(op, dtype)).ravel()
    return Entries(rows.ravel(), columns.ravel(), values)


def _selected(found: Entries, op: Indexed, axis: int) -> Entries:
    """The rows of `found` that `op` keeps along `axis`."""
    kept = op.ranges[axis]
    index: Any = _known(op, axis) if kept is None else positions(kept)
    if (pairs := matches(index, found.rows)) is None:
        raise _Unlisted
    (i, j), values = pairs, found.values
    return Entries(i.astype(int), found.columns[j], lambda op, dtype: _some(values(op, dtype), j))


def _blocks(op: Any, g: int) -> list[Entries]:
    """Those of one group of blocks: in one list if its members share their positions."""
    group, places = op.blocks.groups[g], op.blocks.places()[g]
    moves = [isinstance(op, BlockDiagonal) or op.axis == axis for axis in (0, 1)]
    tops, lefts = (op.blocks.offsets(axis)[places] * moves[axis] for axis in (0, 1))
    hints = [k for part in parts_with_positions(group) for k in part._known or () if k is not None]
    if all(known.array.ndim == 1 for known in hints):
        one = _listed(pick(group, 0))
        _within_limit(len(places) * len(one.rows))
        values = lambda op, t: vmap(lambda x: one.values(x, t))(op.blocks.groups[g]).ravel()
        rows, columns = tops[:, None] + one.rows, lefts[:, None] + one.columns
        return [Entries(rows.ravel(), columns.ravel(), values)]
    if len(places) > _MOST_PATTERNS or any(
        k.array.shape[:-1] not in [(), places.shape] for k in hints
    ):
        raise _Unlisted

    def member(i: int) -> Entries:
        own = lambda k: k if k is None or k.array.ndim == 1 else Known(k.array[i])
        one = _listed(with_hints(pick(group, i), lambda x: x._known and tuple(map(own, x._known))))
        moved = Entries(tops[i] + one.rows, lefts[i] + one.columns, one.values)
        return moved.of(lambda op: pick(op.blocks.groups[g], i))

    return list(map(member, range(len(places))))

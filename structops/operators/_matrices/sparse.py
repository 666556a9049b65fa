"""A matrix stored as a list of its entries, and other libraries' sparse matrices as such a list."""

import math
import sys
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from structops._core.arrays import (
    as_float,
    as_size,
    broadcast_batches,
    check_fixed,
    is_traced,
    with_batch,
)
from structops._core.errors import check, spoiled
from structops._core.indices import LONG, unfolded
from structops._core.narrowing import check_narrowing
from structops.operators._base import Operator, Symmetry, batch_marker, from_fields, with_symmetry
from structops.operators._indexing.known import Known, Located, with_known
from structops.operators._indexing.selection import Positions

_RUN = 6  # The entries that a run has for each sum, and the fewest runs that are worth making.


class Pattern(NamedTuple):
    """No row has over `width` entries, and none has two among the `disjoint` columns."""

    width: int
    disjoint: range


class Sparse(Located):
    """The matrix of this `shape` with `values` at `(rows, columns)`, and zeros elsewhere.

    Repeated positions add up. Leading axes of the three arrays broadcast, and make a batch. A
    position that is negative or out of range raises, under `jit` when the program runs.

    Example:
        >>> import structops as so
        >>> print(so.Sparse([1.0, 2.0, 3.0], [0, 1, 1], [2, 0, 0], (2, 3)).to_dense())
        [[0. 0. 1.]
         [5. 0. 0.]]
    """

    values: Float[Array, "*batch entries"]
    rows: Int[Array, "*batch entries"]
    columns: Int[Array, "*batch entries"]
    _shape: tuple[int, int] = eqx.field(static=True)
    # A hint, which only the first factor of a product has. Loading can change the positions, so a
    # solver that uses the hint checks it.
    _pattern: Pattern | None = eqx.field(static=True, default=None, kw_only=True, repr=False)

    def __init__(
        self,
        values: Float[ArrayLike, "*batch entries"],
        rows: Int[ArrayLike, "*batch entries"],
        columns: Int[ArrayLike, "*batch entries"],
        shape: tuple[int, int],
    ) -> None:
        if not isinstance(shape, tuple | list) or len(shape) != 2:
            raise TypeError(f"shape must be a pair of integers, but got {shape!r}.")
        self._shape = as_size(shape[0], "shape[0]"), as_size(shape[1], "shape[1]")
        arrays = {"values": as_float(values, "values", 1)}
        check_fixed(arrays["values"].shape[-1:], "values", "so.Sparse")
        for name, given, size in zip(
            ("rows", "columns"), (rows, columns), self._shape, strict=True
        ):
            arrays[name], failed = _as_positions(given, name, size)
            if failed is not None:
                arrays["values"] = spoiled(arrays["values"], failed)
        if len({array.shape[-1:] for array in arrays.values()}) > 1:
            found = ", ".join(f"{array.shape} for {name}" for name, array in arrays.items())
            raise ValueError(f"values, rows and columns must have one length, but got {found}.")
        batch = broadcast_batches(**{name: array.shape[:-1] for name, array in arrays.items()})
        spread = lambda name: with_batch(arrays[name], batch, 1) if batch else arrays[name]
        self.values = spread("values")
        with jax.ensure_compile_time_eval():  # So that concrete positions stay so.
            self.rows, self.columns = spread("rows"), spread("columns")
        self._marker, self._pattern, self._known = batch_marker(batch), None, None

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def _has_cheap_entries(self) -> bool:
        return False  # Even one entry takes a pass over them all.

    @property
    def _positions(self) -> tuple[Array, Array]:
        return self.rows, self.columns

    @property
    def _arrays(self) -> tuple[Array, ...]:
        """The values, rows and columns, for arithmetic that XLA must leave to the program."""
        arrays = self.values, self.rows, self.columns
        return tuple(map(unfolded, arrays)) if len(self.values) > LONG else arrays

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        shape = self._shape[0], x.shape[1]
        if not self.values.size:
            return jnp.zeros(shape, x.dtype)
        values, rows, columns = self._arrays
        return summed_at(shape, values.astype(x.dtype)[:, None] * x[columns], rows)

    def _dense(self) -> Float[Array, "m n"]:
        values, rows, columns = self._arrays
        return jnp.zeros(self._shape, self.dtype).at[rows, columns].add(values)

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        """Sorting the stored positions together with those asked for brings equal ones together."""
        values, *stored = self._arrays
        i, j = (
            jnp.concatenate([own, jnp.asarray(asked, own.dtype)])
            for own, asked in zip(stored, (rows, columns), strict=True)
        )
        i, j, order = jax.lax.sort((i, j, jnp.arange(len(i))), num_keys=2)
        is_new = (i != jnp.roll(i, 1)) | (j != jnp.roll(j, 1))
        place = jnp.zeros_like(order).at[order].set(jnp.cumsum(is_new, dtype=order.dtype))
        own, asked = jnp.split(place, [len(self.values)])
        return jnp.zeros(len(place) + 1, self.dtype).at[own].add(values)[asked]

    def _diagonal(self) -> Float[Array, " k"]:
        values, rows, columns = self._arrays
        values = jnp.where(rows == columns, values, 0)
        return jnp.zeros(min(self._shape), self.dtype).at[rows].add(values, mode="drop")

    def _transpose(self) -> "Sparse":
        found = unchecked_sparse(self.values, self.columns, self.rows, self._shape[::-1])
        return with_known(found, self._known and self._known[::-1])


def summed_at(shape: tuple[int, ...], values: Array, *index: Array) -> Array:
    """`zeros(shape).at[index].add(values)`, without the positions that are past the end.

    Adding like numbers one by one rounds each the same way, and loses 1% over a million in float32.
    So where sums are long, each run of the entries has sums of its own.
    """
    run = max(_RUN * math.prod(shape[: len(index)]), _RUN**2)
    runs = -(-len(values) // run)
    if runs < _RUN or values.dtype == jnp.float64:
        return jnp.zeros(shape, values.dtype).at[index].add(values, mode="drop")
    own = jax.lax.broadcasted_iota(jnp.int32, index[0].shape, 0) // run
    return jnp.zeros((runs, *shape), values.dtype).at[own, *index].add(values, mode="drop").sum(0)


def unchecked_sparse(
    values: Array, rows: Array, columns: Array, shape: tuple[int, ...], pattern: Any = None
) -> Sparse:
    """One matrix of these very arrays. An entry whose row is past the last counts for nothing."""
    fields = {"_marker": batch_marker(), "_symmetry": Symmetry.NONE, "_mesh": None}
    arrays = {"values": values, "rows": rows, "columns": columns}
    return from_fields(
        Sparse, fields | arrays | {"_shape": shape, "_pattern": pattern, "_known": None}
    )


def known_sparse(values: Array, rows: Any, columns: Any, shape: tuple[int, ...]) -> Sparse:
    """One matrix, with its positions in NumPy's arrays."""
    known = Known(rows), Known(columns)
    return with_known(
        unchecked_sparse(values, unfolded(known[0].array), unfolded(known[1].array), shape), known
    )


def _as_positions(value: Any, name: str, size: int) -> tuple[Int[Array, "..."], Array | None]:
    """The positions, and for traced ones whether their check failed.

    Positions that are concrete stay so under `jit`, so that their pattern can be read.
    """
    array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, but got dtype {array.dtype}.")
    if not array.ndim:
        raise ValueError(f"{name} must have at least 1 axis, but got shape ().")
    last = min(size, 2**31) - 1
    message = f"{name} must be in the range from 0 to {last}, but got"
    if isinstance(array, jax.Array):
        outside = (array < 0) | (array > min(last, jnp.iinfo(array.dtype).max))
        failed = check(outside, f"{message} an index out of range.")
        return jnp.where(failed & outside, 0, array).astype(jnp.int32), failed
    if (wrong := (array < 0) | (array > last)).any():
        raise ValueError(f"{message} {array[wrong][0]}, which is out of range.")
    with jax.ensure_compile_time_eval():
        return jnp.asarray(array.astype(np.int32)), None


def with_pattern(op: Sparse, pattern: Pattern | None) -> Sparse:
    return from_fields(type(op), vars(op) | {"_pattern": pattern})


def with_patterns(op: Operator) -> Operator:
    """`op`, with a hint on each sparse matrix in it whose positions can be read."""
    is_sparse = lambda x: isinstance(x, Sparse)

    def noted(x: Any) -> Any:
        readable = is_sparse(x) and x.rows.ndim == 1 and not is_traced(x.rows, x.columns)
        return with_pattern(x, _read_pattern(x)) if readable else x

    if not any(map(is_sparse, jax.tree.leaves(op, is_leaf=is_sparse))):
        return op
    return jax.tree.map(noted, op, is_leaf=is_sparse)


def _read_pattern(op: Sparse) -> Pattern:
    """The `disjoint` columns are the longest run in which no two share a row."""
    count = op.matrix_shape[1]
    if not op.rows.size:
        return Pattern(0, range(count))
    rows, columns = np.asarray(op.rows, np.int64), np.asarray(op.columns, np.int64)
    width = int(np.bincount(rows).max())
    rows, columns = np.divmod(np.sort(rows * count + columns), count)
    shared = (np.diff(rows) == 0) & (np.diff(columns) > 0)
    starts = np.zeros(count, int)  # Where the longest run that ends at each column starts.
    np.maximum.at(starts, columns[1:][shared], columns[:-1][shared] + 1)
    starts = np.maximum.accumulate(starts)
    last = int(np.argmax(np.arange(count) - starts))
    return Pattern(width, range(int(starts[last]), last + 1))


def is_foreign(value: Any) -> bool:
    """Whether `value` is a sparse matrix of SciPy's or of JAX's. Neither module is imported."""
    scipy, own = sys.modules.get("scipy.sparse"), sys.modules.get("jax.experimental.sparse")
    return bool(
        (scipy and scipy.issparse(value)) or (own and isinstance(value, own.BCOO | own.BCSR))
    )


def from_foreign(a: Any, name: str) -> Sparse:
    """The operator for a matrix that `is_foreign`."""
    is_scipy = hasattr(a, "tocsr")
    if len(a.shape) < 2 or (is_scipy and len(a.shape) > 2):
        raise ValueError(f"{name} must have two axes, but got shape {a.shape}.")
    if jnp.issubdtype(a.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, but got dtype {a.dtype}.")
    return _from_scipy(a) if is_scipy else _from_jax(a)


def _from_scipy(a: Any) -> Sparse:
    import scipy.sparse

    dtype = jax.dtypes.canonicalize_dtype(a.dtype if a.dtype.kind == "f" else float)
    check_narrowing(scipy.sparse.coo_array(a).data, "A sparse matrix", dtype)
    a = scipy.sparse.csr_array(a, dtype=dtype, copy=True)
    a.sum_duplicates()
    symmetric = a.shape[0] == a.shape[1] and not (a != a.T).nnz
    entries = a.tocoo()
    op = Sparse(entries.data, entries.row, entries.col, a.shape)
    return with_symmetry(op, Symmetry(symmetric))


def _from_jax(a: Any) -> Sparse:
    """JAX pads with positions that are out of range, which become zeros here."""
    with jax.ensure_compile_time_eval():
        a = a.to_bcoo() if hasattr(a, "to_bcoo") else a
        if a.n_dense or a.n_batch != a.ndim - 2:
            a = a.update_layout(n_batch=a.ndim - 2, n_dense=0, on_inefficient=None)
        shape = a.shape[-2:]
        rows, columns = (
            jnp.where(i < 0, i + n, i) for i, n in zip(a.indices.T, shape, strict=True)
        )
        real = ((rows < shape[0]) & (columns < shape[1])).T
        rows, columns = jnp.where(real, rows.T, 0), jnp.where(real, columns.T, 0)
    return Sparse(with_batch(jnp.where(real, a.data, 0), a.shape[:-2], 1), rows, columns, shape)

"""A square matrix stored as a few of its diagonals."""

import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from structops._core.arrays import (
    as_float,
    as_size,
    broadcast_batches,
    check_fixed,
    is_traced,
    result_dtype,
    strong_dtype,
    usual_promotion,
    weakly_typed,
    with_batch,
)
from structops._core.meshes import on_any_mesh, replicated
from structops._core.narrowing import is_table, to_numpy
from structops.operators._base import Operator, Symmetry, batch_marker, from_fields
from structops.operators._batching.joining import are_for_host, as_stored, joined
from structops.operators._indexing.selection import Positions, Selection, are_equal, as_slice
from structops.operators._structure import Structure

_UNROLLED = 16  # A product with more diagonals than this is a loop, which compiles sooner.


class Banded(Structure):
    """The square matrix with these `diagonals`, as `scipy.sparse.diags_array` reads them.

    An offset is positive above the main diagonal, and negative below it. The first diagonal sets
    the size; of the others, one number is repeated, and what lies past the edge is not read.
    Leading axes of the diagonals broadcast, and make a batch.

    Example:
        >>> import structops as so
        >>> print(so.Banded([[2.0, 3.0, 4.0], [5.0, 6.0], -1.0], [0, 1, -1]).to_dense())
        [[ 2.  5.  0.]
         [-1.  3.  6.]
         [ 0. -1.  4.]]
    """

    bands: Float[Array, "*batch diagonals n"]  # `bands[k, i]` is entry `(i, i + offsets[k])`.
    offsets: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self, diagonals: Sequence[ArrayLike] | ArrayLike, offsets: Sequence[int] | int
    ) -> None:
        given: Any = to_numpy(diagonals) if is_table(diagonals) else diagonals
        places: Any = offsets
        if not np.iterable(places):
            given, places = [given], [places]
        if not np.iterable(given):
            raise TypeError(f"diagonals must be a sequence of arrays, but got {given!r}.")
        self.offsets = tuple(as_size(k, "Each offset", -(2**31)) for k in places)
        if not self.offsets or len(set(self.offsets)) != len(self.offsets):
            raise ValueError(f"offsets must be one or more distinct integers, but got {offsets}.")
        # Many diagonals in one array stay in it: JAX takes seconds to compile their slices.
        is_whole = isinstance(given, jax.Array) and given.ndim > 1 and len(given) > _UNROLLED
        given = as_float(given, "diagonals") if is_whole else list(given)
        if len(given) != len(self.offsets):
            raise ValueError(
                f"diagonals must hold one array for each of the {len(self.offsets)} offsets, but "
                f"got {len(given)}."
            )
        names = [f"diagonals[{i}]" for i in range(len(given))]
        arrays = given if is_whole else list(map(as_stored, given, names))
        shapes = [given.shape[1:]] * len(given) if is_whole else [d.shape for d in arrays]
        batch = broadcast_batches(**{name: s[:-1] for name, s in zip(names, shapes, strict=True)})
        sizes = [shape[-1] if shape else 1 for shape in shapes]
        n = sizes[0] + abs(self.offsets[0])
        check_fixed((n, n), "The matrix", "so.Banded")
        if not shapes[0] and (longest := max(sizes)) > n:
            raise ValueError(
                f"diagonals[0] sets the size, but got one number, which makes a {n} × {n} matrix "
                f"and leaves out most of a diagonal of {longest} entries. Put an array first."
            )
        for name, size, offset in zip(names, sizes, self.offsets, strict=True):
            _check_length(name, size, offset, n)
        if len(sizes) <= _UNROLLED:
            self.bands = _padded(arrays, self.offsets, n, batch)
        else:
            places = np.cumsum(sizes) - sizes, np.array(sizes), np.array(self.offsets)
            self.bands = _gathered(_end_to_end(arrays, batch), *places, n)
        self._marker = batch_marker(batch)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.bands.shape[1], self.bands.shape[1]

    @property
    def _inside(self) -> Float[Array, "diagonals n"]:
        """`bands` with zeros past the edges, whatever training has put there."""
        n = self.bands.shape[1]
        columns = jnp.arange(n)[None] + np.array(self.offsets)[:, None]
        return jnp.where((columns >= 0) & (columns < n), self.bands, 0)

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        reach = max(map(abs, self.offsets))
        padded = jnp.pad(x, [(reach, reach), (0, 0)])
        bands, starts = self._inside.astype(x.dtype), reach + np.array(self.offsets)
        term = lambda band, at: band[:, None] * jax.lax.dynamic_slice_in_dim(padded, at, len(x))
        if len(starts) <= _UNROLLED:
            return sum(map(term, bands, starts.tolist()), jnp.zeros_like(x))
        step = jax.checkpoint(lambda total, pair: (total + term(*pair), None), prevent_cse=False)
        return jax.lax.scan(step, jnp.zeros_like(x), (bands, starts))[0]

    def _dense(self) -> Float[Array, "n n"]:
        n = len(self)
        rows, out = jnp.arange(n), jnp.zeros((n, n), self.dtype)
        columns = rows + np.array(self.offsets)[:, None]
        return out.at[rows, columns].add(self._inside, mode="drop")

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        order = np.argsort(self.offsets)
        ascending, wanted = jnp.asarray(np.sort(self.offsets)), columns - rows
        place = jnp.minimum(jnp.searchsorted(ascending, wanted), len(order) - 1)
        return jnp.where(ascending[place] == wanted, self.bands[jnp.asarray(order)[place], rows], 0)

    def _diagonal(self) -> Float[Array, " n"]:
        if 0 in self.offsets:
            return self.bands[self.offsets.index(0)]
        return jnp.zeros(len(self), self.dtype)

    def _transpose(self) -> "Banded":
        bands = jax.vmap(jnp.roll)(self.bands, np.array(self.offsets)) if len(self) else self.bands
        return from_bands(bands, [-k for k in self.offsets])

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        kept = [i for i, k in enumerate(self.offsets) if abs(k) < len(rows)]
        if kept and isinstance(rows, range) and rows.step == 1 and are_equal(rows, columns):
            bands = self.bands[:, as_slice(rows)][np.array(kept)]
            return from_bands(bands, [self.offsets[i] for i in kept])
        return super()._take(rows, columns)


def from_bands(bands: Float[Array, "diagonals n"], offsets: Sequence[int]) -> Banded:
    """One matrix, from its leaf."""
    fields = {"_marker": batch_marker(), "_symmetry": Symmetry.NONE, "_mesh": None}
    return from_fields(Banded, fields | {"bands": bands, "offsets": tuple(offsets)})


def _check_length(name: str, size: int, offset: int, n: int) -> None:
    length = n - abs(offset)
    if length < 0:
        raise ValueError(f"offsets must lie within the {n} × {n} matrix, but got {offset}.")
    if size != 1 and size < length:
        raise ValueError(
            f"{name} must have {length} entries, or one, at offset {offset} of a {n} × {n} "
            f"matrix, but got {size}."
        )


def _end_to_end(diagonals: Any, batch: Any) -> Float[Array, "*batch entries"]:
    if isinstance(diagonals, jax.Array):
        return jnp.moveaxis(replicated(diagonals), 0, -2).reshape(*batch, -1)
    if is_traced(diagonals) or not are_for_host([d for d in diagonals if d.size != 1]):
        return _joined(diagonals, batch)
    spread = [np.broadcast_to(d, (*batch, *(d.shape[-1:] or (1,)))) for d in diagonals]
    flat = jax.device_put(np.concatenate(spread, -1).astype(result_dtype(*diagonals)))
    return weakly_typed(flat) if strong_dtype(*diagonals) is None else flat


@on_any_mesh
@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _padded(diagonals: list[Array], offsets: tuple[int, ...], n: int, batch: Any) -> Array:
    """Each diagonal has a shape of its own, so without `jit` each would be compiled."""

    def band(d: Array, k: int) -> Array:
        d = jnp.broadcast_to(jnp.atleast_1d(d)[..., : n - abs(k)], (*batch, n - abs(k)))
        return jnp.pad(d, [(0, 0)] * len(batch) + [(max(-k, 0), max(k, 0))])

    return jnp.stack(list(map(band, diagonals, offsets)), axis=-2)


@on_any_mesh
@functools.partial(jax.jit, static_argnums=1)
def _joined(diagonals: list[Array], batch: Any) -> Array:
    with usual_promotion():
        return joined([with_batch(jnp.atleast_1d(d), batch, 1) for d in diagonals], -1)


@on_any_mesh
@functools.partial(jax.jit, static_argnums=4)
def _gathered(flat: Array, starts: Array, sizes: Array, offsets: Array, n: int) -> Array:
    """The bands of diagonals that lie end to end, by a program that is the same for any number."""
    place = jnp.arange(n)[None] + jnp.minimum(offsets, 0)[:, None]
    inside = (place >= 0) & (place < n - jnp.abs(offsets)[:, None])
    found = flat[..., starts[:, None] + jnp.clip(place, 0, sizes[:, None] - 1)]
    return jnp.where(jnp.broadcast_to(inside, found.shape), found, 0)

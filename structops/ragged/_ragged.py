"""The ragged batch itself."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, overload

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PyTree, Shaped

from structops._core import printing
from structops._core.arrays import as_size, check_fixed, is_traced, promoted
from structops._core.meshes import on_any_mesh, replicated
from structops._core.narrowing import check_narrowing
from structops.ragged import _indexing, _layout, _packing
from structops.ragged._checks import as_fill, as_sample, check, is_key, known, operation, to_jax
from structops.ragged._elementwise import Elementwise
from structops.ragged._labels import as_labels


class Ragged(Elementwise):
    """A batch of samples that differ in length, stored one after another.

    Each sample is a *segment* of `values`. Only the three bounds `capacity`, `num_segments` and
    `max_length` are static, so with those fixed one compilation serves every batch. Slots that
    no segment uses come last, have the id `num_segments`, and affect no value or gradient.

    The constructor takes sorted segment ids, which may be traced if `num_segments` is given.
    Arithmetic, logic and comparisons work on each element, with another `Ragged` of the same
    layout, a number, or an array that broadcasts against one element.

    >>> from structops.ragged import Ragged
    >>> r = Ragged([1.0, 2.0, 3.0, 0.0], segment_ids=[0, 0, 2, 3], num_segments=3)
    >>> r
    Ragged(float32[], lengths=[2, 0, 1], capacity=4, num_segments=3, max_length=2)
    [1, 2]
    []
    [3]
    >>> [segment.tolist() for segment in 10 * r]
    [[10.0, 20.0], [], [30.0]]
    """

    def __init__(
        self,
        values: Any,
        segment_ids: Any,
        num_segments: int | None = None,
        *,
        max_length: int | None = None,
    ) -> None:
        values = _as_rows(values)
        ids = replicated(segment_ids)
        lengths, failed = _layout.lengths_from_ids(ids, num_segments, len(values))
        layout, failed = _layout.from_lengths(lengths, len(values), max_length, failed)
        self._set(**vars(self._from_parts(values=values, **_on_device(layout))._unless(failed)))

    @classmethod
    def _pack(
        cls,
        arrays: list[np.ndarray],
        dtype: Any,
        out: _packing.Allocator = np.empty,
        **options: Any,
    ) -> "Ragged":
        """`from_list` with NumPy leaves from `out(shape, dtype)`; it starts no JAX backend."""
        plan = _packing.plan([array.shape for array in arrays], **options)
        values = _packing.write_values(arrays, plan, dtype, out)
        return cls._from_parts(values=values, **_packing.write_layout(plan, out))

    @classmethod
    def from_list(
        cls,
        arrays: Iterable[Any],
        *,
        capacity: int | None = None,
        num_segments: int | None = None,
        max_length: int | None = None,
        ragged_axes: int | None = None,
    ) -> "Ragged":
        """One segment for each array. A bound of `None` is tight; one that is too small raises.

        The first `ragged_axes` axes of a sample are flattened into its segment, and the rest are
        an element's shape. By default they run up to the last axis in which the samples differ.
        Name their number if one batch's samples might agree by chance.

        >>> from structops.ragged import Ragged
        >>> Ragged.from_list([[1, 2], [3]], capacity=5).segment_ids.tolist()
        [0, 0, 1, 2, 2]
        >>> import numpy as np
        >>> images = Ragged.from_list([np.ones((2, 4, 3)), np.ones((5, 1, 3))])
        >>> images.values.shape, images[1].shape
        ((13, 3), (5, 1, 3))
        """
        samples = list(arrays)
        parts = list(map(as_sample, samples, range(len(samples))))
        plan = _packing.plan(
            [part.shape for part in parts],
            ragged_axes=ragged_axes,
            capacity=capacity,
            num_segments=num_segments,
            max_length=max_length,
        )
        # An empty Python list has no type of its own.
        dtypes = {
            p.dtype for p, s in zip(parts, samples, strict=True) if p.size or hasattr(s, "dtype")
        }
        if any(map(is_key, dtypes)):
            keys = [p.reshape(-1, *plan.element_shape) for p in parts if p.size or is_key(p.dtype)]
            values = _with_room(jnp.concatenate(keys), plan.capacity)
            return cls._from_parts(values=values, **_on_device(_packing.write_layout(plan)))
        if any(dtype.kind in "OSUMm" for dtype in dtypes):
            raise TypeError(f"`arrays` must hold numbers, got dtypes {sorted(map(str, dtypes))}.")
        # Integers stay wide until `to_jax` has checked that they fit.
        whole = dtypes and all(dtype.kind in "iub" for dtype in dtypes)
        narrow = map(jax.dtypes.canonicalize_dtype, dtypes)
        dtype = np.result_type(*dtypes) if whole else promoted(float, *narrow)
        if not whole and (wide := [p for p in parts if _is_wider(p, dtype)]):
            rows = [p.reshape(-1, math.prod(plan.element_shape)) for p in wide]
            check_narrowing(np.concatenate(rows), "`arrays`", dtype, points=True)
        if is_traced(parts):
            parts = [to_jax(p, "arrays") if whole else p.astype(dtype) for p in parts]
            lengths = [*plan.lengths, plan.capacity - plan.lengths.sum()]
            parts.append(np.zeros((lengths[-1], *plan.element_shape), dtype))
            flat = [p.reshape(n, *plan.element_shape) for p, n in zip(parts, lengths, strict=True)]
            values = jnp.concatenate(flat, dtype=jax.dtypes.canonicalize_dtype(dtype))
        else:
            values = to_jax(_packing.write_values(parts, plan, dtype), "arrays")
        return cls._from_parts(values=values, **_on_device(_packing.write_layout(plan)))

    @classmethod
    def from_groups(
        cls,
        values: Any,
        labels: Any,
        *,
        capacity: int | None = None,
        num_segments: int | None = None,
        max_length: int | None = None,
    ) -> tuple["Ragged", np.ndarray]:
        """One segment for each distinct label, and those labels, sorted.

        Rows come in any order, and keep it within their group. `labels` cannot be traced, and none
        may be missing.

        >>> from structops.ragged import Ragged
        >>> r, names = Ragged.from_groups([1, 2, 3], ["b", "a", "b"])
        >>> names.tolist(), r[1].tolist()
        (['a', 'b'], [1, 3])
        """
        if is_traced(labels):
            raise TypeError("`from_groups` works outside `jit` only: `labels` is traced.")
        values, labels = _as_rows(values), as_labels(labels)
        if labels.shape != values.shape[:1]:
            raise ValueError(
                f"`labels` must have shape {values.shape[:1]}, one for each row of `values`, "
                f"got {labels.shape}."
            )
        names, ids, lengths = np.unique(labels, return_inverse=True, return_counts=True)
        plan = _packing.plan(
            [(n,) for n in lengths],
            capacity=capacity,
            num_segments=num_segments,
            max_length=max_length,
        )
        values = _with_room(values[np.argsort(ids, kind="stable")], plan.capacity)
        return cls._from_parts(values=values, **_on_device(_packing.write_layout(plan))), names

    @classmethod
    @operation
    def from_lengths(cls, values: Any, lengths: Any, *, max_length: int | None = None) -> "Ragged":
        """Cut `values` into consecutive segments; any rows left over are spare slots.

        `lengths` may be traced. Kernels and attention then need `max_length`.

        >>> from structops.ragged import Ragged
        >>> Ragged.from_lengths([0, 1, 2, 3], [1, 2])[1].tolist()
        [1, 2]
        """
        values = _as_rows(values)
        layout, failed = _layout.from_lengths(lengths, len(values), max_length)
        return cls._from_parts(values=values, **_on_device(layout))._unless(failed)

    @classmethod
    @operation
    def from_padded(cls, padded: Any, lengths: Any, *, capacity: int | None = None) -> "Ragged":
        """The first `lengths[i]` elements of each `padded[i]`; `max_length` is the padded width.

        For samples that are ragged in several axes, `lengths` is `(segments, axes)`. The default
        capacity is tight, or, where `lengths` is traced, has room for all of `padded`.

        >>> from structops.ragged import Ragged
        >>> Ragged.from_padded([[1, 2], [3, 0]], [2, 1]).values.tolist()
        [1, 2, 3]
        """
        padded = padded if isinstance(padded, jax.Array) else known(padded)
        sizes, failed = _layout.padded_sizes(lengths, padded.shape)
        n, axes = sizes.shape
        on_host = isinstance(padded, np.ndarray)
        padded = to_jax(padded, "padded", _within(sizes, padded.shape) if on_host else ...)
        widths, lengths = padded.shape[1 : 1 + axes], sizes.prod(axis=1)
        width = math.prod(widths)
        if is_traced(lengths):
            capacity = n * width if capacity is None else as_size(capacity, "`capacity`")
        else:
            capacity = _packing.bound(capacity, int(lengths.sum()), "capacity", "{} elements")
        layout, failed = _layout.from_lengths(lengths, capacity, width, failed)
        r = cls._from_parts(
            values=None, **_on_device(layout | {"shapes": sizes if axes > 1 else None})
        )
        flat = padded.reshape(n * width, *padded.shape[1 + axes :])
        return r._replace(values=_layout.gather(flat, r._padded_index(widths)))._unless(failed)

    def _padded_index(self, widths: tuple[int, ...]) -> Int[Array, "capacity"]:
        """Each slot's place in the flattened padded batch; past its end for a spare slot."""
        sizes = self.lengths[:, None] if self.shapes is None else self.shapes
        offsets = _layout.padded_offsets(
            self._positions, _layout.lookup(sizes, self.segment_ids), widths
        )
        return self.segment_ids * math.prod(widths) + offsets

    def with_values(self, values: Any) -> "Ragged":
        """The same layout around other values, one row a slot.

        >>> from structops.ragged import Ragged
        >>> Ragged.from_list([[1, 2], [3]]).with_values([7, 8, 9])[0].tolist()
        [7, 8]
        """
        values = _as_rows(values)
        if len(values) != self.capacity:
            raise ValueError(
                f"`values` must have {self.capacity} rows, one a slot, got shape {values.shape}."
            )
        return self._replace(values=self._spoil(values))

    @operation
    def to_padded(
        self, fill_value: ArrayLike = 0, *, width: int | tuple[int, ...] | None = None
    ) -> Shaped[Array, "segments ..."]:
        """One array of shape `(num_segments, width, ...)`.

        The default width is `max_length`, or `capacity` without one. Samples that are ragged in
        several axes have a width for each: the largest size, or under `jit` the tuple given.
        The result has the type of the values, which must be able to hold `fill_value`.

        >>> from structops.ragged import Ragged
        >>> Ragged.from_list([[1, 2], [3]]).to_padded(-1).tolist()
        [[1, 2], [3, -1]]
        """
        self._expect_types()
        self._expect_fit()
        sizes = known(self.lengths)[:, None] if self.shapes is None else known(self.shapes)
        failed = False
        if width is not None:
            widths = tuple(
                as_size(w, "`width`") for w in (width if isinstance(width, tuple) else [width])
            )
            if len(widths) != sizes.shape[1]:
                raise ValueError(f"`width` must give {sizes.shape[1]} sizes, got {width}.")
            expected = f"`width` is {width}, but must hold every segment"
            failed = check(sizes <= np.array(widths), expected, sizes)
        elif self.shapes is None:
            widths = (self.capacity if self.max_length is None else self.max_length,)
        elif is_traced(sizes):
            raise ValueError("Under `jit`, `to_padded` needs `width`: a size for each ragged axis.")
        else:
            widths = tuple(sizes.max(axis=0, initial=0).tolist())
        values = jnp.asarray(self.values)
        element = values.shape[1:]
        fill, failed = as_fill(fill_value, values.dtype, "fill_value", failed)
        flat = jnp.broadcast_to(fill, (self.num_segments * math.prod(widths), *element))
        flat = flat.at[self._padded_index(widths)].set(values, mode="drop")
        return self._spoil(flat.reshape(self.num_segments, *widths, *element), failed)

    def to_list(self) -> list[Array]:
        """The real segments, each in its sample's shape. Outside `jit` only.

        >>> from structops.ragged import Ragged
        >>> [x.tolist() for x in Ragged.from_list([[], [4, 5]], num_segments=9).to_list()]
        [[], [4, 5]]
        """
        return _indexing.samples(self, range(len(self)))

    def __iter__(self) -> Iterator[Array]:
        return iter(self.to_list())

    def __getitem__(self, index: Any) -> Any:
        """Index the segments, then the positions within each, then the axes of an element.

        A boolean `Ragged` selects elements. Only an index of the segments needs known lengths.

        >>> from structops.ragged import Ragged
        >>> r = Ragged.from_list([[1, 2, 3], [4], [5, 6]])
        >>> [[x.tolist() for x in part] for part in (r[1:], r[:, 1:], r[r != 2])]
        [[[4], [5, 6]], [[2, 3], [], [6]], [[1, 3], [4], [5, 6]]]
        >>> r[:, -1].tolist()
        [3, 4, 6]
        """
        return _indexing.index(_one_batch(self, "r"), index)

    @overload
    def map(self, fn: Callable[..., Array], *others: "Ragged") -> "Ragged": ...
    @overload
    def map(self, fn: Callable[..., PyTree], *others: "Ragged") -> "PyTree[Ragged]": ...
    @on_any_mesh
    def map(self, fn: Callable[..., PyTree], *others: "Ragged") -> "PyTree[Ragged]":
        """Apply `fn` to each element, and to the same element of each of `others`.

        `fn` never sees what a spare slot holds. If it returns a pytree, the result is that pytree
        with a `Ragged` for each leaf.

        >>> from structops.ragged import Ragged
        >>> r = Ragged.from_list([[1, 2], [3]])
        >>> r.map(lambda a, b: a * b + 1, r)[0].tolist()
        [2, 5]
        """
        layout = self
        for other in others:
            layout = layout._matched(expect_ragged(other, "others"), "The arguments of `map`")
        # Spare slots borrow a real element: `fn` may have no finite derivative anywhere else.
        inputs = [layout._replace(values=r.values) for r in (self, *others)]
        args = [r._filled(jax.lax.stop_gradient(r.values[:1])) for r in inputs]
        results = _layout.unless_empty(layout.lengths, lambda: jax.vmap(fn)(*args))
        return jax.tree.map(layout._with, results)

    def __repr__(self) -> str:
        if not self._is_whole:
            return eqx.tree_pformat(self)
        if is_traced(self.lengths, self.segment_mask):
            sizes = "lengths=<traced>"
        elif self.shapes is None:
            sizes = f"lengths={_layout.short(np.asarray(self.lengths)[: len(self)])}"
        else:
            sizes = f"shapes={_layout.short(np.asarray(self.shapes)[: len(self)])}"
        return (
            f"Ragged({self.dtype}{list(self.values.shape[1:])}, {sizes}, capacity={self.capacity}, "
            f"num_segments={self.num_segments}, max_length={self.max_length})"
        ) + printing.segments(self)


def expect_ragged(r: Any, name: str = "r") -> Ragged:
    """`r`, if it is one batch that JAX can compute on."""
    _one_batch(r, name)._expect_fit()
    return r


def _one_batch(r: Any, name: str) -> Ragged:
    if not isinstance(r, Ragged):
        raise TypeError(
            f"`{name}` must be a Ragged, got {type(r).__name__}. `Ragged.from_list` makes one from "
            "arrays, and a `so.ragged.Nested`, for lists of lists, has one as its `inner`."
        )
    if r.lengths.ndim != 1:
        raise ValueError(
            f"`{name}` must be one ragged batch, but its lengths have shape {r.lengths.shape}. "
            "`jax.vmap` maps over a stack of ragged batches, and never over the segments of one."
        )
    r._expect_types()
    return r


def _within(sizes: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Which places of a padded array hold elements; all of them if `sizes` is traced."""
    real = np.ones(shape[: 1 + sizes.shape[1]], bool)
    if not is_traced(sizes):
        segments, *places = np.indices(real.shape, sparse=True)
        for axis, place in enumerate(places):
            real &= place < sizes[segments, axis]
    return real


def _is_wider(part: Any, dtype: np.dtype) -> bool:
    """Whether `part` is known, and may lose digits as the float type `dtype`."""
    if not isinstance(part, np.ndarray) or not part.size:
        return False
    return part.dtype.itemsize > dtype.itemsize - (part.dtype.kind in "iu")


def _as_rows(values: Any) -> Array:
    values = to_jax(values)
    if not values.ndim:
        raise ValueError("`values` must have one row a slot, got a scalar.")
    check_fixed(values.shape[:1], "`values`", "a Ragged")
    return values


def _with_room(values: Array, capacity: int) -> Array:
    spare = jnp.zeros((capacity - len(values), *values.shape[1:]), values.dtype)
    return jnp.concatenate([values, spare])


def _on_device(layout: dict[str, Any]) -> dict[str, Any]:
    return {k: to_jax(v) if isinstance(v, np.ndarray) else v for k, v in layout.items()}

"""`r[...]`: some segments, a slice of each, or the elements that a mask selects."""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from structops._core.arrays import is_traced
from structops.ragged import _packing
from structops.ragged._checks import check, clipped, integers, known, operation, to_jax
from structops.ragged._layout import gather, ids_from_lengths, is_stand_in, lookup
from structops.ragged._slots import Slots

_Batch = TypeVar("_Batch", bound=Slots)


class _Slice(NamedTuple):
    """A slice as a pytree, so that `on_any_mesh` sees its bounds."""

    start: Any
    stop: Any
    step: Any


def index(r: Slots, key: Any) -> Any:
    if isinstance(key, Slots):
        return _select(r, key)
    keys = key if isinstance(key, tuple) else (key,)
    return _index(r, [_Slice(k.start, k.stop, k.step) if isinstance(k, slice) else k for k in keys])


@operation
def _index(r: Slots, keys: list[Any]) -> Any:
    first, *rest = _expanded(r, tuple(slice(*k) if isinstance(k, _Slice) else k for k in keys))
    if not isinstance(first, slice | list) and not np.ndim(first):
        sample = samples(r, [_one_segment(r, first)])[0]
        return _basic(sample.shape, rest)(sample) if rest else sample
    if not _is_all(first):
        r = _segments(r, first)
    within, *inner = rest or [slice(None)]
    if not (_is_all(within) and all(map(_is_all, inner))):
        r._expect_one_axis("A Ragged that is indexed within its segments")
    if not all(map(_is_all, inner)):
        r = r._replace(values=jax.vmap(_basic(r.values.shape[1:], inner))(r._filled()))
    if isinstance(within, slice):
        return r if _is_all(within) else _slice(r, within)
    return _at(r, within)


def _is_all(key: Any) -> bool:
    return isinstance(key, slice) and key.start is key.stop is key.step is None


def _expanded(r: Slots, keys: tuple[Any, ...]) -> list[Any]:
    """`keys`, with whole slices in place of an ellipsis."""
    if any(isinstance(key, Slots) for key in keys):
        raise TypeError(
            "A Ragged must be the only index, as in `r[keep]`, but came among several. For "
            "positions, use `so.ragged.take`."
        )
    ndim = r.values.ndim + (1 if r.shapes is None else r.shapes.shape[1])
    used = sum(key is not None and key is not ... for key in keys)
    dots = [i for i, key in enumerate(keys) if key is ...]
    if used > ndim or len(dots) > 1:
        raise IndexError(f"This Ragged takes {ndim} indices and one ellipsis at most, got {keys}.")
    at = dots[0] if dots else len(keys)
    whole = [slice(None)] * (ndim - used if dots or not keys else 0)
    return [*keys[:at], *whole, *keys[at + 1 :]]


def _basic(shape: tuple[int, ...], keys: list[Any]) -> Any:
    """What applies `keys` to an array. NumPy checks them first, since JAX would clamp them."""
    if is_traced(keys):
        raise TypeError(f"An index into a sample or an element must be known, got {keys}.")
    np.broadcast_to(False, shape)[tuple(keys)]
    return operator.itemgetter(tuple(keys))


def _one_segment(r: Slots, key: Any) -> int:
    n = len(r)
    if is_traced(key) or not hasattr(key, "__index__"):
        raise TypeError(f"The index of a segment must be one known integer, got {key!r}.")
    if not -n <= key < n:
        raise IndexError(f"Index {key} is out of range for a Ragged of {n} real segments.")
    return operator.index(key) % n


def samples(r: Slots, indices: Iterable[int]) -> list[Array]:
    """These segments, each in its sample's shape."""
    lengths = np.asarray(r.lengths)
    if not is_traced(r.segment_ids):
        is_stand_in(np.asarray(r.segment_ids), lengths)  # It refuses an edited layout.
    ends = lengths.cumsum()
    sizes = lengths[:, None] if r.shapes is None else np.asarray(r.shapes)
    # Slicing a JAX array compiles once for each size, so known values are cut by NumPy.
    values = known(r.values)
    parts = [
        values[ends[i] - lengths[i] : ends[i]].reshape(*sizes[i], *values.shape[1:])
        for i in indices
    ]
    return parts if isinstance(r.values, np.ndarray) else jax.device_put(parts)


def _segments(r: _Batch, key: Any) -> _Batch:
    """The real segments that a slice, integers or a mask pick, with tight bounds."""
    n = len(r)
    if is_traced([key.start, key.stop, key.step] if isinstance(key, slice) else key):
        raise TypeError(f"An index of segments must be known, outside `jit`, got {key!r}.")
    chosen = np.arange(n)[key if isinstance(key, slice | list) else np.asarray(key)]
    if chosen.ndim != 1:
        raise IndexError(f"An index of segments must be 1-D, got shape {chosen.shape}.")
    lengths = np.asarray(r.lengths)
    sizes = (lengths[:, None] if r.shapes is None else np.asarray(r.shapes))[chosen]
    starts, lengths = (lengths.cumsum() - lengths)[chosen], lengths[chosen]
    total, longest = int(lengths.sum()), int(lengths.max(initial=0))
    slots = np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(total)
    layout = _packing.write_layout(_packing.Packing(sizes, (), total, len(chosen), longest))
    part = r._replace(values=known(r.values)[slots], **layout)
    part = part if isinstance(r.values, np.ndarray) else jax.tree.map(to_jax, part)
    return part._unless(r._failed)


def _per_segment(r: Slots, value: Any, name: str) -> Any:
    value = integers(value, name, (0, 1))
    if value.ndim and len(value) != r.num_segments:
        raise ValueError(
            f"`{name}` must be one integer, or one for each of the {r.num_segments} segments, got "
            f"shape {value.shape}."
        )
    return clipped(value, r.capacity + 1)


def _at(r: Slots, position: Any) -> Array:
    """One element of each segment; zeros for a spare segment."""
    given, lengths = _per_segment(r, position, "position"), known(r.lengths)
    position = given + lengths * (given < 0)
    inside = (position >= 0) & (position < lengths)
    expected = "A position must lie within every real segment, but one has too small a length"
    failed = check(inside | ~known(r.segment_mask), expected, lengths)
    return r._spoil(gather(r.values, jnp.where(inside, r._starts + position, r.capacity)), failed)


def _span(lengths: Any, start: Any, stop: Any, step: int) -> tuple[Any, Any]:
    """The first position and the size of a slice of sequences with these lengths."""
    xp = jnp if is_traced(lengths, start, stop) else np
    low, high = (0, lengths) if step > 0 else (-1, lengths - 1)

    def resolved(bound: Any, default: Any) -> Any:
        if bound is None:
            return xp.zeros_like(lengths) + default
        return xp.clip(xp.where(bound < 0, bound + lengths, bound), low, high)

    first = resolved(start, low if step > 0 else high)
    last = resolved(stop, high if step > 0 else low)
    return first, xp.maximum(-((first - last) // step), 0).astype(np.int32)


def _slice(r: _Batch, key: slice) -> _Batch:
    """Each segment sliced as Python would. The bounds may be traced, and differ by segment."""
    if is_traced(key.step):
        raise TypeError("The step of a slice must be a known integer, got a traced one.")
    step = 1 if key.step is None else int(clipped(integers(key.step, "step", (0,)), r.capacity + 1))
    if not step:
        raise ValueError("The step of a slice must not be zero.")
    start, stop = (
        None if bound is None else _per_segment(r, bound, name)
        for name, bound in (("start", key.start), ("stop", key.stop))
    )
    first, lengths = _span(known(r.lengths), start, stop, step)
    bound, ends = r.max_length, [end for end in (start, stop) if end is not None]
    if bound is not None and not (is_traced(start, stop) or any(map(np.ndim, ends))):
        bound = int(_span(np.arange(min(bound, r.capacity) + 1), start, stop, step)[1].max())
    part = _with_lengths(r, lengths)._replace(max_length=bound)
    slots = lookup(r._starts + first, part.segment_ids, r.capacity) + step * part._positions
    return part._replace(values=gather(r.values, slots))._unless(r._failed)


@operation
def _select(r: _Batch, keep: Slots) -> _Batch:
    """The elements where `keep` is true. The slots that this frees become spare."""
    if keep.dtype != bool or keep.values.ndim != 1:
        raise TypeError(
            f"A Ragged index must hold one boolean a slot, got {keep!r}. For positions, use "
            "`so.ragged.take`."
        )
    r = r._matched(keep, "A Ragged and its mask")
    flags = jnp.asarray(keep.values) & r.slot_mask
    before = jnp.cumulative_sum(flags, dtype=jnp.int32, include_initial=True)
    slots = jnp.full(r.capacity, r.capacity, jnp.int32)
    places = jnp.where(flags, before[:-1], r.capacity)
    slots = slots.at[places].set(jnp.arange(r.capacity, dtype=jnp.int32), mode="drop")
    part = _with_lengths(r, jnp.diff(before[r.offsets]))
    return part._replace(values=gather(r.values, slots))._unless(r._failed)


def _with_lengths(r: _Batch, lengths: Any) -> _Batch:
    ids = ids_from_lengths(lengths, r.capacity)
    return r._replace(segment_ids=to_jax(ids), lengths=to_jax(lengths), shapes=None)

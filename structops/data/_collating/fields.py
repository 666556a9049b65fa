"""Joining one field's values from all samples: stacked, ragged, nested or padded."""

import copyreg
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from structops.data._collating.arrays import common_dtype, is_numeric
from structops.data._collating.paths import Path, describe
from structops.data._collating.samples import NUMBERS, as_numbers
from structops.data._transport.pickling import reduce_module
from structops.ragged import Nested, Ragged
from structops.ragged._checks import is_uneven
from structops.ragged._nested import as_list, naming_samples
from structops.ragged._packing import Allocator, Packing, write_layout, write_values

# Other libraries' loaders send what `collate` returns through plain pickle.
copyreg.pickle(Ragged, reduce_module)
copyreg.pickle(Nested, reduce_module)

LISTS = "A list of lists that differ in length goes in `nested`, and becomes a `so.ragged.Nested`."


class Padded(NamedTuple):
    """What `collate` makes of a field that is named in `pad`.

    >>> import numpy as np
    >>> from structops.data import collate
    >>> values, lengths = collate([{"x": np.ones(2)}, {"x": np.ones(1)}], pad="x")["x"]
    >>> values.tolist(), lengths.tolist()
    ([[1.0, 1.0], [1.0, 0.0]], [2, 1])
    """

    values: Shaped[Any, "batch width ..."]
    """The samples, each followed by the fill value."""
    lengths: Int[Any, "batch ..."]
    """Each sample's length; with several ragged axes, a row of its sizes along them."""


class Bounds(NamedTuple):
    """The options for one field's shape. `None` is tight."""

    capacity: int | None
    num_segments: int | None
    max_length: int | None
    ragged_axes: int
    inner: tuple[int | None, int | None] = (None, None)
    """The `capacity` and `max_length` of a nested field's inner level."""


def blame(error: Exception, sample: int) -> Exception:
    """Mark the position of the sample at fault, for the Loader to add its index in the dataset."""
    error._sample = sample  # type: ignore[attr-defined]
    return error


def _array(value: Any) -> np.ndarray:
    if is_uneven(value):
        raise ValueError(f"expected one array, got items of several lengths. {LISTS}")
    array = value if isinstance(value, list | tuple) else as_numbers(value)
    array = None if array is None else np.asarray(array)
    if array is None or not (is_numeric(array.dtype) or array.dtype.kind in "mM"):
        if isinstance(value, int):
            raise OverflowError(f"{value} doesn't fit in 64 bits")
        got = type(value).__name__ + ("" if array is None else f" of dtype {array.dtype}")
        raise TypeError(
            f"expected an array of numbers or a number, got {got}. Name the field in `skip` or "
            "`handlers`, or in `defaults` if it may be None"
        )
    return array


def convert(fn: Callable[[Any], Any], values: Sequence[Any], path: Path) -> list[Any]:
    """`fn` of each value, with errors that name the field and the sample."""
    results = []
    for sample, value in enumerate(values):
        try:
            results.append(fn(value))
        except (TypeError, ValueError, OverflowError) as error:
            kind = next(k for k in (TypeError, ValueError, OverflowError) if isinstance(error, k))
            raise blame(kind(f"{describe(path)} of sample {sample}: {error}"), sample) from None
    return results


def _arrays(values: Sequence[Any], path: Path) -> tuple[Sequence[np.ndarray], np.dtype]:
    """The values as NumPy arrays, and the type that they are promoted to."""
    if set(map(type, values)) == {np.ndarray}:
        dtypes = {value.dtype for value in values}
        if len(dtypes) == 1 and is_numeric(values[0].dtype):
            return values, values[0].dtype.newbyteorder("=")
    arrays = convert(_array, values, path)
    # `[]` and `np.array([])` are floats only by default, so they don't decide the type.
    voting = list({array.dtype for array in arrays if array.size} or {a.dtype for a in arrays})
    dtype = common_dtype(voting)
    if dtype.kind == "f" and all(d.kind in "biu" for d in voting):
        raise TypeError(
            f"no integer type holds all of {describe(path)}: {sorted(map(str, voting))}"
        )
    return arrays, dtype


def _mismatch(
    path: Path, arrays: Sequence[np.ndarray], first: int, other: int, advice: str
) -> Exception:
    message = (
        f"{describe(path)} has shape {arrays[other].shape} in sample {other}, but shape "
        f"{arrays[first].shape} in sample {first}. {advice}"
    )
    return blame(ValueError(message), other)


def stack(values: Sequence[Any], path: Path, bounds: Bounds, out: Allocator) -> np.ndarray:
    """The values along a new first axis, then rows of zeros up to `num_segments`."""
    source: Any = None
    types = set(map(type, values))
    if len(types) == 1 and (types <= NUMBERS or isinstance(values[0], np.number | np.bool_)):
        source = np.array(values)
        shape, dtype = (), source.dtype
    if source is None or (types == {int} and dtype.kind != "i"):
        source, dtype = _arrays(values, path)
        shape = source[0].shape
        for sample, array in enumerate(source):
            if array.shape != shape:
                advice = "To collate samples of different lengths, name it in `ragged` or `pad`."
                raise _mismatch(path, source, 0, sample, f"{advice} {LISTS}")
    result = out((bounds.num_segments or len(values), *shape), dtype)
    if result.size:
        result[: len(values)] = source
        result[len(values) :] = 0
    return result


def _sequences(
    values: Sequence[Any], path: Path, axes: int
) -> tuple[Sequence[np.ndarray], np.dtype]:
    """As `_arrays`, for samples that may differ in their first `axes` axes alone."""
    arrays, dtype = _arrays(values, path)
    first = next((i for i, array in enumerate(arrays) if array.shape != (0,)), None)
    if first is None:
        return [array.reshape((0,) * axes) for array in arrays], dtype
    rank, element = arrays[first].ndim, arrays[first].shape[axes:]
    if rank < axes:
        message = (
            f"{describe(path)} needs {axes} or more axes to be ragged or padded, but has shape "
            f"{arrays[first].shape} in sample {first}"
        )
        raise blame(ValueError(message), first)
    fixed = list(arrays)
    for sample in [i for i, a in enumerate(arrays) if a.ndim != rank or a.shape[axes:] != element]:
        if arrays[sample].shape != (0,):
            advice = f"Samples may differ only in their first {axes} axes (see `ragged_axes`)."
            raise _mismatch(path, arrays, first, sample, f"{advice} {LISTS}")
        fixed[sample] = arrays[sample].reshape((0,) * axes + element)
    return fixed, dtype


def _longest(lengths: list[int], path: Path, bound: int | None) -> int:
    longest = max(lengths)
    if bound is not None and longest > bound:
        sample = lengths.index(longest)
        message = f"max_length is {bound}, but {describe(path)} has length {longest} in sample "
        raise blame(ValueError(f"{message}{sample}"), sample)
    return longest if bound is None else bound


def ragged(values: Sequence[Any], path: Path, bounds: Bounds, out: Allocator) -> Ragged:
    """The values one after another."""
    axes = bounds.ragged_axes
    arrays, dtype = _sequences(values, path, axes)
    lengths = list(map(len, arrays)) if axes == 1 else [math.prod(a.shape[:axes]) for a in arrays]
    max_length, total = _longest(lengths, path, bounds.max_length), sum(lengths)
    capacity = total if bounds.capacity is None else bounds.capacity
    if total > capacity:
        raise ValueError(
            f"capacity is {capacity}, but {describe(path)} has {total} elements in this batch. "
            "Raise it, or give the Loader `capacity` and `lengths` to pack by."
        )
    if axes > 1:
        options = {"capacity": capacity, "max_length": max_length, "ragged_axes": axes}
        return Ragged._pack(list(arrays), dtype, out, num_segments=bounds.num_segments, **options)
    # One call writes all samples, which for short ones is many times faster than one call each.
    element, rows = arrays[0].shape[1:], bounds.num_segments or len(arrays)
    flat = out((capacity, *element), dtype)
    np.concatenate(arrays, out=flat[:total], casting="unsafe")
    flat[total:] = 0
    plan = Packing(np.array(lengths)[:, None], element, capacity, rows, max_length)
    return _laid_out(flat, plan, out)


def _laid_out(values: np.ndarray, plan: Packing, out: Allocator) -> Ragged:
    # Binding a method of an equinox Module costs more than copying a batch of short samples.
    result = object.__new__(Ragged)
    Ragged._set(result, values=values, **write_layout(plan, out))
    return result


def nested(values: Sequence[Any], path: Path, bounds: Bounds, out: Allocator) -> Nested:
    """The arrays of each value's list one after another, and which value each came from."""
    lists = convert(lambda value: as_list(value, "a nested field"), values, path)
    counts, axes = list(map(len, lists)), bounds.ragged_axes
    most, total = _longest(counts, path, bounds.max_length), sum(counts)
    room = total if bounds.capacity is None else bounds.capacity
    if total > room:
        raise ValueError(
            f"capacity is {room}, but {describe(path)} has {total} inner segments in this batch. "
            "Raise it, or give the Loader `capacity` and `lengths` as pairs (segments, elements)."
        )
    capacity, max_length = bounds.inner
    if total:
        with naming_samples(counts):
            items = list(itertools.chain.from_iterable(lists))
            inner = ragged(items, path, Bounds(capacity, room, max_length, axes), out)
    else:  # Only an empty array can tell the type and shape of an element.
        like = next((value for value in values if isinstance(value, np.ndarray)), np.zeros(0))
        element, dtype = like.shape[1 + axes :], like.dtype if is_numeric(like.dtype) else float
        plan = Packing(np.zeros((0, axes), int), element, capacity or 0, room, max_length or 0)
        inner = _laid_out(write_values([], plan, dtype, out), plan, out)
    lengths = out((room,), np.dtype(np.int32))
    lengths[:] = inner.lengths
    plan = Packing(np.array(counts)[:, None], (), room, bounds.num_segments or len(counts), most)
    return Nested._from_parts(inner, _laid_out(lengths, plan, out))


def pad(values: Sequence[Any], path: Path, bounds: Bounds, out: Allocator, fill: Any) -> Padded:
    """The values in rows of one width, and their lengths."""
    axes = bounds.ragged_axes
    arrays, dtype = _sequences(values, path, axes)
    with np.errstate(all="ignore"):
        filler = np.asarray(fill).astype(dtype)
    overflows = is_numeric(dtype) and np.any(np.isinf(filler) & (filler != np.asarray(fill)))
    if overflows or (dtype.kind in "biu" and np.any(filler != fill)):
        raise ValueError(f"pad gives {describe(path)} the fill {fill!r}, which {dtype} can't hold")
    sizes = [[array.shape[axis] for array in arrays] for axis in range(axes)]
    widths = [_longest(along, path, bounds.max_length) for along in sizes]
    rows, count = bounds.num_segments or len(arrays), len(arrays)
    padded = out((rows, *widths, *arrays[0].shape[axes:]), dtype)
    for row, array in zip(padded, arrays, strict=False):
        for axis, size in enumerate(array.shape[:axes]):
            inside = (slice(None),) * axis
            row[(*inside, slice(size, None))] = filler
            row = row[(*inside, slice(size))]
        row[...] = array
    padded[count:] = filler
    lengths = out((rows,) if axes == 1 else (rows, axes), np.dtype(np.int32))
    lengths[:count] = sizes[0] if axes == 1 else np.transpose(sizes)
    lengths[count:] = 0
    return Padded(padded, lengths)

"""A user's points in the types that JAX has, with nothing lost that their kernel can tell.

Narrow integers are widened if a function would wrap them. Points that are far from 0 are counted
from an origin among them if the kernel reads only differences. What is still damaged is refused.
"""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from structops._core.arrays import is_traced, promoted
from structops._core.errors import spoiled
from structops._core.narrowing import check_narrowing
from structops._core.tracing.closure import Hoisted
from structops.kernels._base import Constant, factors_of
from structops.kernels._engine import products
from structops.kernels._engine.prepare import Flipped
from structops.kernels._input.faults import by_position, check_values
from structops.kernels._input.integers import find_wrap, makes_floats, type_range, value_range
from structops.kernels._input.origin import (
    find_origin,
    from_origin,
    may_round,
    reads,
    reads_differences,
)
from structops.kernels._input.resolution import Rounded, check_resolved
from structops.kernels._points import Columns, Points, as_points, column_names, layouts

_narrow = jax.dtypes.canonicalize_dtype
_leaves = jax.tree.leaves


class Frame(NamedTuple):
    """How to read more points like some others: by their columns, and each field's origin."""

    columns: Columns = ()
    origins: tuple[tuple[float, ...] | None, ...] = ()

    def mark(self) -> Any:
        """A checksum of the origins, if there are any. Float32 holds it exactly."""
        return zlib.crc32(repr(self.origins).encode()) % 2**20 if self.origins else None


def admit(
    k: Any,
    x: Any,
    y: Any = None,
    origin: Literal["free", "kept", "fixed"] = "free",
    used: Any = None,
    slots: Sequence[Any] = (None, None),
) -> tuple[Any, Points, Points | None, Frame]:
    """The prepared kernel, its points, and how they were read.

    The origin may be moved, unless it is `"fixed"`. If it is `"kept"`, the frame has it, and so it
    never depends on traced points. `used` may be a mask of the points that count. If `x`
    and `y` are the values of ragged points, `slots` has their layouts.
    """
    columns, is_shared = column_names(x), y is x
    given = {"x": _without_unused(as_points(x, "x"), used)}
    if y is not None and not is_shared:
        given["y"] = as_points(y, "y", columns)
    sides = list(given.values())
    _, *types = layouts(sides[0], sides[1] if len(sides) > 1 else None)
    k = by_position(k, columns)
    prepared = products.prepare(k, *types)
    masks = [used, slots[0]], [slots[-1]]
    if all(a.dtype.kind not in "iu" and a.dtype == _narrow(a.dtype) for a in _leaves(sides)):
        if (failed := check_values(prepared, types[0], sides, masks)) is not False:
            prepared = spoiled(prepared, failed)
        return prepared, sides[0], None if y is None else sides[-1], Frame(columns)

    if _wrap(prepared, *([type_range(a) for a in _leaves(one)] for one in types)):
        types = [
            jax.tree.map(_widened, own, one) for own, one in zip(sides * 2, types, strict=False)
        ]
        prepared = products.prepare(k, *types)
    real = products.working_dtype(prepared, *types)
    fields, origins, tree = [], [], jax.tree.structure(types[0])
    for i, (one, *own) in enumerate(zip(_leaves(types[0]), *map(_leaves, sides), strict=True)):
        found = None
        if origin != "fixed" and (movable := _movable(prepared, types[0], i)).any():
            found = find_origin(own, movable, _real(own[0], real))
            if origin == "free" and found is None:
                own = _from_first(own, one, movable, real)
        fields.append(own)
        origins.append(found)
    is_unsigned = lambda one: [
        bool(o) and a.dtype.kind == "u" for a, o in zip(_leaves(one), origins, strict=True)
    ]
    if any(any(is_unsigned(one)) for one in types):  # They lie on both sides of their origin.
        signed = lambda a, changes: a.update(dtype=_narrow(int)) if changes else a
        types = [
            jax.tree.unflatten(tree, map(signed, _leaves(one), is_unsigned(one))) for one in types
        ]
        prepared = products.prepare(k, *types)
    frame = Frame(columns, tuple(origins) if any(origins) else ())
    sides = [jax.tree.unflatten(tree, own) for own in zip(*fields, strict=True)]
    named = dict(zip(given, zip(sides, types, strict=False), strict=True))
    points, failed = _converted(prepared, named, frame, real, is_centred=origin == "free")
    failed |= check_values(prepared, types[0], points, masks)
    if failed is not False:
        prepared, points = spoiled((prepared, points), failed)
    return prepared, points[0], None if y is None else points[-1], frame


def admit_more(
    k: Any, x: Points, point: Any, frame: Frame, new: Points, name: str, slots: Any = None
) -> Points:
    """`new`, from `as_points`, in the type `point` and the `frame` of `x`, which `admit` gave.

    The leaves of `k` may have the batch axes of `x`.
    """
    rank = _leaves(x)[0].ndim - _leaves(point)[0].ndim - 1
    real = products.working_dtype(k, x, x)
    (found,), failed = _converted(k, {name: (new, point)}, frame, real, stored=x, rank=rank)
    failed |= check_values(k, point, [found], [[slots]])
    return jax.tree.map(jnp.asarray, found if failed is False else spoiled(found, failed))


def _converted(
    k: Any,
    named: dict[str, tuple[Points, Any]],
    frame: Frame,
    real: np.dtype,
    is_centred: bool = False,
    stored: Points | None = None,
    rank: int = 0,
) -> tuple[list[Points], Any]:
    """Each set of points in its type, and whether a check failed. They meet `stored`, if any."""
    sides, exacts, suspects = [], [], []
    for side, (name, (given, point)) in enumerate(named.items()):
        paths, fields = zip(*jax.tree.leaves_with_path(given), strict=True)
        labels = [name + jax.tree_util.keystr(path) for path in paths]
        origins = frame.origins or [None] * len(fields)
        exact = list(map(from_origin, fields, origins, _leaves(point)))
        points = jax.tree.unflatten(
            jax.tree.structure(point), map(_cast, exact, _leaves(point), labels)
        )
        for i, (field, origin) in enumerate(zip(fields, origins, strict=True)):
            if may_round(field, own := _real(_leaves(point)[i], real)):
                suspects.append((side, Rounded(labels[i], points, i, exact[i], own, origin)))
            elif origin is not None and field.dtype.kind == "f" and isinstance(field.size, int):
                suspects.append((side, Rounded(labels[i], points, i, None, own, origin)))
        sides.append(points)
        exacts.append(exact)

    both = [sides[0], sides[-1] if stored is None else stored]
    ranges = [list(map(value_range, exacts[0]))]
    ranges.append(list(map(value_range, exacts[-1] if stored is None else _leaves(stored))))
    if found := _wrap(k, *ranges):
        raise ValueError(found)
    failed: Any = False
    for side, rounded in suspects:
        point = list(named.values())[side][1]
        for part, flipped in _parts(k):
            if _leaves(rounded.points)[rounded.field].dtype.kind in "iu":
                if isinstance(part, Hoisted):
                    joined = [own for one in ranges[:: -1 if flipped else 1] for own in one]
                    index = rounded.field + (side != flipped) * len(ranges[0])
                    if is_traced(rounded.exact) or not makes_floats(part, joined, index):
                        continue
                elif (
                    is_centred and is_traced(rounded.exact) and _is_centred(k, part, point, rounded)
                ):
                    continue
            failed |= check_resolved(part, rounded, both[1 - side], point, side != flipped, rank)
    return sides, failed


def _parts(k: Any) -> Iterator[tuple[Any, bool]]:
    """The formulas and functions in `k` that read the points, and whether each exchanges them."""
    for part in factors_of(products.plain(k)):
        if not isinstance(part, Constant):
            yield (part.function, True) if isinstance(part, Flipped) else (part, False)


def _movable(k: Any, point: Any, field: int) -> np.ndarray:
    """Whether `k` reads only the differences of each feature of a field."""
    movable = np.ones(_leaves(point)[field].size, bool)
    for part, _ in _parts(k):
        movable &= reads_differences(part, point, field)
    return movable


def _is_centred(k: Any, part: Any, point: Any, rounded: Rounded) -> bool:
    """Whether each feature that `part` reads of some traced integers is counted from the first."""
    return bool(_movable(k, point, rounded.field)[reads(part, point, rounded.field)].all())


def _wrap(k: Any, x: list[Any], y: list[Any]) -> str | None:
    functions = ((part, flipped) for part, flipped in _parts(k) if isinstance(part, Hoisted))
    return next(
        filter(None, (find_wrap(f, y + x if flip else x + y) for f, flip in functions)), None
    )


def _real(field: Any, real: np.dtype) -> np.dtype:
    """The float type that `field` is rounded to, by a kernel that computes in `real`."""
    return real if field.dtype.kind in "iub" else promoted(_narrow(field.dtype), jnp.float32)


def _widened(field: Any, point: Any) -> Any:
    """The type of a point, with signed integers of the usual width wherever those can hold it."""
    dtype = _narrow(int)
    if field.dtype.kind not in "iu" or point.dtype == np.int32:
        return point
    reach = np.iinfo(point.dtype).max if is_traced(field) else np.asarray(field).max(initial=0)
    return jax.ShapeDtypeStruct(point.shape, dtype) if reach <= np.iinfo(dtype).max else point


def _from_first(fields: list[Any], point: Any, movable: np.ndarray, real: np.dtype) -> list[Any]:
    """Traced integers, less their first point if that is too large to be a float exactly."""
    if not all(a.dtype == point.dtype and a.dtype.kind == "i" for a in fields):
        return fields
    if not (is_traced(fields) and may_round(fields[0], real)):
        return fields
    first = jnp.asarray(fields[0]).reshape(-1, *point.shape)[0]
    is_far = jnp.abs(first) > int(2 / jnp.finfo(real).eps)
    origin = jnp.where(is_far & movable.reshape(point.shape), first, 0)
    return [a - jnp.broadcast_to(origin, a.shape) for a in fields]


def _cast(field: Any, point: Any, name: str) -> Any:
    if field.dtype == point.dtype:
        return field
    if not is_traced(field) and (isinstance(field, np.ndarray) or field.dtype.kind in "iu"):
        field = np.asarray(field)
        is_half = point.dtype.kind not in "iu" and point.dtype.itemsize < 4
        columns = field if point.ndim else field.ravel()
        check_narrowing(columns, name, jnp.float32 if is_half else point.dtype)
    return field.astype(point.dtype)


def _without_unused(x: Points, used: Any) -> Points:
    """Points on the host, with a copy of the first used one for each that is known to be unused."""
    if not isinstance(used, np.ndarray | jax.Array) or is_traced(used) or used.dtype != bool:
        return x
    used = np.asarray(used)
    fits = lambda a: isinstance(a, np.ndarray) and a.ndim < 3 and used.shape == a.shape[:1]
    if not (all(map(fits, _leaves(x))) and used.any()):
        return x
    index = np.where(used, np.arange(len(used)), used.argmax())
    return jax.tree.map(lambda a: a[index], x)

"""Whether a kernel can tell its points from their roundings.

The test is direct: the kernel is computed on some pairs of points, near and far apart, and again
with one point of each pair moved by a step of its type. Ordinary points are spared it by a bound
from the hyperparameters or, where those are not known, by the gaps between the points.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from structops._core.arrays import is_traced, own_settings
from structops._core.errors import check
from structops._core.narrowing import LARGE, NOISE, X64, extremes
from structops._core.tracing.closure import Hoisted
from structops.kernels._base import opened
from structops.kernels._choice import read_by
from structops.kernels._input.origin import reads
from structops.kernels._points import Points

_TOLERANCE = 4e-3  # The share of the largest entry by which one step may change an entry.
_COARSE = 1e-5  # Points are tested if a step is this share of their range,
_CROWDED = 0.1  # or if this share of their gaps is so short that a step may count.
_ROWS, _RUNGS = 64, 16  # So many points are tested, each at so many distances.
_COLUMNS = 8  # The most features of one field that are tested.


class Rounded(NamedTuple):
    """One field of some points, which may have been rounded to the float type `real`."""

    name: str
    points: Points  # All fields, as the kernel gets them.
    field: int
    exact: Any  # This field before it was rounded, or `None` if that is not known.
    real: np.dtype
    origin: tuple[float, ...] | None  # What has been subtracted.


def check_resolved(
    k: Any, rounded: Rounded, other: Points, point: Any, flipped: bool = False, rank: int = 0
) -> Bool[Array, ""] | bool:
    """Raise if the formula or function `k` would show the rounding. Whether that check failed.

    `k` gets a point of `rounded` and one of `other`, in the reverse order if `flipped`. Its leaves
    have `rank` batch axes. The error is raised when the program runs if they are traced.
    """
    failed: Any = False
    k, is_formula = _constant(k), not isinstance(k, Hoisted)
    finest, formula, read = None, opened(k)[0], reads(k, point, rounded.field)
    if not read.any() or (is_formula and not formula._is_stationary):
        return False
    if is_formula and not is_traced(k):
        finest = jax.tree.map(np.asarray, formula)._finest()
    has_period = is_formula and (hasattr(formula, "period") or hasattr(formula, "transition"))
    alone = len(read_by(opened(k)[1], point)) == 1
    for column in _suspects(rounded, point, read, alone, finest, has_period):
        pairs = _pairs(rounded, column, _constant(other), point)
        if pairs is None:
            continue
        message = (
            f"{rounded.name} has more digits than {rounded.real} holds, and the kernel resolves "
            f"them: rounding would change its entries by over {_TOLERANCE:.1%}. Subtract an "
            f"origin near the points while they are still NumPy's float64 or integers, or {X64}."
        )
        if is_traced(k, pairs):
            failed |= check(_changes(k, *pairs, flipped, rank), message)
            continue
        with jax.ensure_compile_time_eval():
            if _changes(k, *pairs, flipped, rank):
                raise ValueError(message)
    return failed


def _constant(tree: Any) -> Any:
    """Without tangents, so that values are known under `jax.grad` alone."""
    return jax.tree.map(lambda a: jax.lax.stop_gradient(a) if is_traced(a) else a, tree)


def _suspects(
    rounded: Rounded, point: Any, read: np.ndarray, alone: bool, finest: Any, has_period: bool
) -> Iterator[int]:
    """The features whose rounding may count, given a bound `finest` on what the kernel resolves.

    The kernel may `read` some features of this field, or one feature `alone` of all fields.
    """
    features = len(read)
    if rounded.exact is None or is_traced(rounded.exact):
        if (
            rounded.exact is not None
            and jax.tree.leaves(point)[rounded.field].dtype.kind not in "iu"
        ):
            return
        moved = read if rounded.origin is None else read & (np.array(rounded.origin) != 0)
        yield from np.flatnonzero(moved)[:_COLUMNS]
        return
    columns = np.asarray(rounded.exact).reshape(-1, features)
    eps = float(jnp.finfo(rounded.real).eps)
    if finest is not None and max(-float(columns.min()), columns.max()) * eps < _TOLERANCE * finest:
        return
    low, high = extremes(columns)
    size, span = np.maximum(-low, high), high - low
    step = size * eps * read
    if columns.dtype.kind in "iu":
        step = np.where(step > 2, step, 0)
    if finest is not None:
        suspect = step > _TOLERANCE * finest
    else:
        suspect = (step > _COARSE * span) & ((span > NOISE * size) | (size > LARGE))
        suspect |= (has_period & (size > LARGE)) | (np.array(rounded.origin or 0) != 0)
        for i in (
            np.flatnonzero(~suspect & (span > 0) & (step > 0)) if read.sum() <= _COLUMNS else ()
        ):
            gaps, short = np.diff(np.sort(columns[:, i])), step[i] / 2 / _TOLERANCE
            gaps = gaps[gaps > NOISE * size[i]]
            # Among several features, points that are close in one by chance are apart in another.
            chance = 0 if alone else 4 * len(gaps) * short / span[i]
            suspect[i] = np.sum(gaps < short) > len(gaps) * max(_CROWDED, chance)
    yield from [i for i in np.argsort(-step) if suspect[i] and step[i]][:_COLUMNS]


def _pairs(rounded: Rounded, column: int, other: Points, point: Any) -> Any:
    """Points `(a, moved, b)`: `moved` is `a` after a step in one feature, and `b` is a partner."""
    tree, types = jax.tree.structure(point), jax.tree.leaves(point)
    own, partners = (_listed(side, types) for side in (_constant(rounded.points), other))
    if not (len(own[0]) and len(partners[0])):
        return None
    field, real = rounded.field, rounded.real
    feature = lambda fields: fields[field].reshape(len(fields[field]), -1)[:, column]
    is_known = rounded.exact is not None and not is_traced(rounded.exact)
    rows = np.linspace(0, len(own[0]) - 1, _ROWS).astype(int)
    if is_known:
        leaves = jax.tree.leaves(rounded.points)
        leaves[field] = np.asarray(rounded.exact)
        exact = feature(_listed(leaves, types))
        inexact = np.flatnonzero(
            np.isfinite(exact) & (exact.astype(real).astype(exact.dtype) != exact)
        )
        if not len(inexact):
            return None
        rows = inexact[np.linspace(0, len(inexact) - 1, _ROWS).astype(int)]
    ranks = None
    if is_known and not is_traced(partners[field]):
        theirs = exact if other is rounded.points else feature(partners)
        rows, ranks = _neighbours(exact, theirs, inexact, rows)
    a = [values[np.repeat(rows, _RUNGS)] for values in own]
    xp: Any = jnp if is_traced(a[field]) else np
    values = feature(a).astype(real)
    # What JAX rounded before the origin was subtracted has the step that it had there.
    start = rounded.origin[column] if rounded.exact is None and rounded.origin else 0.0
    step = xp.abs(xp.spacing(values + start))
    if rounded.exact is not None and not is_known:
        step = xp.where(values.astype(a[field].dtype) == feature(a), 0, step)

    def shifted(distance: Any) -> list[Any]:
        unit = np.eye(math.prod(types[field].shape), dtype=real)[column]
        change = (distance[:, None] * unit[None]).reshape(a[field].shape).astype(a[field].dtype)
        return [*a[:field], a[field] + change, *a[field + 1 :]]

    step = step * np.resize(np.array([1, -1, -1, 1, 1], real), len(step))
    if ranks is None:
        b = shifted(step * np.tile(np.arange(_RUNGS, dtype=real) ** 3, _ROWS))
    else:
        b = [values[ranks.ravel()] for values in partners]
        same = np.isclose(exact[rows][:, None], theirs[ranks], NOISE, 0)  # They round alike.
        step = step * ~same.ravel()
    return tuple(jax.tree.unflatten(tree, fields) for fields in (a, shifted(step), b))


def _neighbours(own: Any, theirs: Any, inexact: Any, rows: Any) -> tuple[Any, Any]:
    """`rows`, half of them now the nearest to a partner; and partners for each, near and far."""
    distinct, first = np.unique(theirs, return_index=True)
    at = lambda places: np.clip(places, 0, len(distinct) - 1)
    after = np.searchsorted(distinct, own[inexact], "right")
    gaps = np.abs(distinct[at(after + np.array([[-2], [-1], [0]]))] - own[inexact]).astype(float)
    gaps = np.where(gaps > NOISE * np.abs(own[inexact]), gaps, np.inf).min(axis=0)
    nearest = np.argsort(gaps / np.abs(own[inexact]))[: _ROWS // 2]
    rows = np.r_[rows[::2], np.resize(inexact[nearest], _ROWS // 2)]
    hops = np.geomspace(1, max(len(distinct) / 2, _RUNGS), _RUNGS // 2).round().astype(int)
    places = np.searchsorted(distinct, own[rows])[:, None] + np.r_[-hops, 0, hops[:-1]]
    return rows, first[at(places)]


def _listed(points: Any, types: Sequence[Any]) -> list[Any]:
    """The fields, each with the points of all members in one list."""
    fields = [a if is_traced(a) else np.asarray(a) for a in jax.tree.leaves(points)]
    pairs = list(zip(fields, types, strict=True))
    shape = np.broadcast_shapes(*(a.shape[: a.ndim - one.ndim] for a, one in pairs))
    whole = lambda a, one: (jnp if is_traced(a) else np).broadcast_to(a, shape + one.shape)
    return [whole(a, one).reshape(math.prod(shape), *one.shape) for a, one in pairs]


@functools.partial(jax.jit, static_argnums=(4, 5))
def _changes(k: Any, a: Any, moved: Any, b: Any, flipped: bool, rank: int) -> Bool[Array, ""]:
    if rank and jax.tree.leaves(k):
        return jax.vmap(lambda k: _changes(k, a, moved, b, flipped, rank - 1))(k).any()

    def entries(a: Any, b: Any) -> Float[Array, "pairs ..."]:
        values = jax.vmap(lambda a, b: k(b, a) if flipped else k(a, b))(a, b).astype(float)
        return jnp.where(jnp.isfinite(values), values, jnp.nan)

    with own_settings():
        before, after = entries(a, b), entries(moved, b)
        scale = jnp.fmax(jnp.nanmax(jnp.abs(before), 0), jnp.nanmax(jnp.abs(entries(a, a)), 0))
        return jnp.any(jnp.abs(after - before) > _TOLERANCE * jnp.nanmax(scale))

"""An origin for points far from 0, such as dates, where a kernel reads only differences."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from structops._core.arrays import is_traced
from structops._core.narrowing import LARGE, NOISE, extremes
from structops._core.tracing.closure import Hoisted, Program
from structops.kernels._base import opened
from structops.kernels._choice import numbered, read_by

_FAR, _FAR_RANGE = 2.0**15, 0.25  # Far values are above this, and span at most this share of it.
_COARSE = 1e-4  # Smaller ones count as far if their type's step is this share of their range.
_CROWDED = 0.02  # Or if they are large, and it is this share of the gap between points.
_SAMPLE = 64
# Each of these moves its result by a constant when its first operand moves by one.
_FOLLOWS = frozenset(
    """broadcast_in_dim convert_element_type copy div dynamic_slice gather mul reshape slice
    squeeze transpose""".split()  # noqa: SIM905
)


def reads(k: Any, point: Any, field: int) -> np.ndarray:
    """Whether a formula or a function may read each feature of this field of a `point`."""
    return np.isin(jax.tree.leaves(numbered(point))[field].ravel(), read_by(opened(k)[1], point))


def reads_differences(k: Any, point: Any, field: int) -> np.ndarray:
    """Whether it is unchanged when each feature of this field moves in both points."""
    if isinstance(k, Hoisted):
        size = math.prod(jax.tree.leaves(point)[field].shape)
        return np.full(size, field not in _absolute(k.program))
    return opened(k)[0]._is_stationary | ~reads(k, point, field)


@functools.lru_cache(maxsize=256)
def _absolute(program: Program) -> set[int]:
    """The fields that reach the result other than by `a - b`, after the same steps on each side."""
    jaxpr, fields = program.jaxpr, program.in_tree.num_leaves // 2
    points = jaxpr.invars[len(jaxpr.invars) - 2 * fields :]
    paths: dict[Any, Any] = {v: (i % fields,) for i, v in enumerate(points)}
    constants: dict[Any, Hashable] = {v: v for v in jaxpr.invars if v not in paths}
    path = lambda atom: None if isinstance(atom, Literal) else paths.get(atom)
    key = lambda atom: repr(atom.val) if isinstance(atom, Literal) else constants.get(atom)
    found: set[int] = set()
    for eqn in jaxpr.eqns:
        name, moved, keys = eqn.primitive.name, [*map(path, eqn.invars)], [*map(key, eqn.invars)]
        if not any(moved):
            if None not in keys:
                constants.update({out: out for out in eqn.outvars})
            continue
        if name == "mul" and moved[1]:
            moved, keys = moved[::-1], keys[::-1]
        is_float = jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating) if eqn.outvars else False
        is_exact = is_float or name not in ("div", "convert_element_type")
        if name in _FOLLOWS and is_exact and moved[0] and None not in keys[1:]:
            paths[eqn.outvars[0]] = (*moved[0], name, str(eqn.params), *keys[1:])
        elif name not in ("sub", "eq", "ne") or moved[0] != moved[1]:
            found.update(own[0] for own in moved if own)
    return found | {own[0] for own in map(path, jaxpr.outvars) if own}


def find_origin(
    fields: Sequence[Any], movable: np.ndarray, real: np.dtype
) -> tuple[Any, ...] | None:
    """An origin for one field of several sets of points, if they are far from 0 for type `real`.

    It depends on the known points alone, and `real` holds it exactly. Floats that `real` holds
    exactly need none, and features that are not `movable` get none.
    """
    known = [a for a in fields if may_round(a, real) and not is_traced(a)]
    if not known or not movable.any():
        return None
    features = len(movable)
    columns = [np.asarray(a).reshape(-1, features) for a in known]
    low, high = extremes(columns[0][:: 1 + len(columns[0]) // _SAMPLE])
    if np.all(high - low > _FAR_RANGE * np.maximum(-low, high)):  # More points only widen it.
        return None
    ends = np.array(list(map(extremes, columns)))
    low, high = ends[:, 0].min(axis=0), ends[:, 1].max(axis=0)
    size, span, eps = np.maximum(-low, high), high - low, float(jnp.finfo(real).eps)
    far = movable & (span < _FAR_RANGE * size)
    if all(a.dtype.kind in "iu" for a in fields):
        far &= (size * eps > 2) & (span < np.iinfo(jnp.result_type(int)).max)
    else:
        gap = span / max(map(len, columns)) ** (1 / features)
        is_coarse = (size * eps > _COARSE * span) | ((size > LARGE) & (size * eps > _CROWDED * gap))
        far &= (size > _FAR) | ((span > NOISE * size) & is_coarse)
        with np.errstate(over="ignore"):
            far &= np.any([(np.isfinite(a) & (a.astype(real) != a)).any(0) for a in columns], 0)
    with np.errstate(over="ignore"):
        middle = (low / 2 + high / 2).astype(real).astype(float)
    if any(a.dtype.kind in "iu" for a in fields):
        middle = np.round(middle)
    origin = np.where(far & np.isfinite(middle), middle, 0)
    return tuple(origin.tolist()) if origin.any() else None


def may_round(field: Any, real: np.dtype) -> bool:
    """Whether the type of `field` has more digits than `real`."""
    if not isinstance(field.size, int) or not field.size:
        return False
    if field.dtype.kind in "iu":
        return field.dtype.itemsize >= real.itemsize
    return field.dtype.kind == "f" and field.dtype.itemsize > real.itemsize


def from_origin(field: Any, origin: tuple[Any, ...] | None, point: Any) -> Any:
    """`field - origin`: exactly, if the field is on the host or holds integers."""
    if origin is None:
        return field
    whole = field.dtype.kind in "iu"
    if not is_traced(field) and (whole or isinstance(field, np.ndarray)):
        field = np.asarray(field)
        if whole and all(o % 1 == 0 and abs(o) < 2**63 for o in origin):
            return field.astype(np.int64) - np.array(origin).astype(np.int64).reshape(point.shape)
        return field.astype(np.promote_types(field.dtype, float)) - np.reshape(origin, point.shape)
    shift = np.reshape(origin, (1,) * (field.ndim - point.ndim) + point.shape)
    if whole and (shift % 1 == 0).all() and np.abs(shift).max() <= np.iinfo(np.int32).max:
        return field.astype(int) - jnp.asarray(shift, int)
    return field.astype(float) - jnp.asarray(shift, float)

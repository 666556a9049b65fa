"""The part of a point that `k.on(...)` chooses."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from structops._core.arrays import is_traced, promoted

# A name or an index, or several of either.
Step: TypeAlias = str | int | tuple[str | int, ...]


def as_step(where: Any) -> Step:
    """The argument of `on`, in a form that can be static."""
    plain = where.tolist() if hasattr(where, "tolist") and not is_traced(where) else where
    is_list = isinstance(plain, list | tuple | range)
    items = list(plain) if is_list else [plain]
    is_index = lambda item: isinstance(item, numbers.Integral) and not isinstance(item, bool)
    if not items or not (all(map(is_index, items)) or all(isinstance(i, str) for i in items)):
        raise TypeError(
            "where must be the name of a field, the index of a feature, or a list of names or of "
            f"indices, all known outside jit, but got {where!r}."
        )
    items = [int(item) if is_index(item) else str(item) for item in items]
    return tuple(items) if is_list else items[0]


def keys_of(step: Step) -> tuple[str | int, ...]:
    return step if isinstance(step, tuple) else (step,)


def choose(x: Any, where: Sequence[Step], rank: int = 0, dtype: Any = None) -> Any:
    """The chosen part of a point, or of points along `rank` axes, in `dtype` if that is given."""
    for step in where:
        x = _fields(x, step, rank, dtype) if isinstance(x, Mapping) else _features(x, step, rank)
    return x if dtype is None or isinstance(x, Mapping) else x.astype(dtype)


def _fields(x: Mapping[Any, Any], step: Step, rank: int, dtype: Any) -> Any:
    if any(key not in x for key in keys_of(step)):
        raise ValueError(f"{_call(step)} must name fields of the points, which are {list(x)}.")
    if not isinstance(step, tuple):
        return x[step]
    xp: Any = jnp if any(isinstance(x[key], jax.Array) for key in step) else np
    fields = [xp.asarray(x[key]) for key in step]
    if dtype is not None or xp is jnp:
        fields = [field.astype(dtype or promoted(*fields)) for field in fields]
    return xp.concatenate([flattened(field, rank) for field in fields], axis=-1)


def _features(x: Any, step: Step, rank: int) -> Any:
    x = x if isinstance(x, jax.Array) else np.asarray(x)
    if x.ndim > rank + 1:
        raise ValueError(
            f"{_call(step)} takes points of shape () or (d,), but got {x.shape[rank:]}. For a "
            "matrix of many points, use so.Kernel(k, x, y)."
        )
    x, keys = flattened(x, rank), keys_of(step)
    if isinstance(keys[0], str):
        raise TypeError(
            f"{_call(step)} needs points with that name, in a dict or a DataFrame, but got an "
            "array. Choose its features by index, as in k.on([0, 2])."
        )
    if not all(-x.shape[-1] <= int(key) < x.shape[-1] for key in keys):
        raise ValueError(f"{_call(step)} is out of range for points of {x.shape[-1]} features.")
    return x[..., np.array(step) % x.shape[-1] if isinstance(step, tuple) else step]


def _call(step: Step) -> str:
    return f"k.on({list(step) if isinstance(step, tuple) else step!r})"


def flattened(x: Any, rank: int) -> Any:
    """Points along `rank` axes, with one axis for their features."""
    return x.reshape(*x.shape[:rank], math.prod(x.shape[rank:]))


def numbered(points: Any, rank: int = 0) -> Any:
    """A point like those along the first `rank` axes, whose features are numbered from 0.

    Choosing from it shows which features a kernel reads. An integer stands for a vector so long.
    """
    fields, tree = jax.tree.flatten(points)
    shapes = [(a,) if isinstance(a, int) else a.shape[rank:] for a in fields]
    starts = np.cumsum([0, *map(math.prod, shapes)])
    each = [np.arange(*starts[i : i + 2]).reshape(shape) for i, shape in enumerate(shapes)]
    return jax.tree.unflatten(tree, each)


def read_by(where: Sequence[Step], point: Any) -> list[int]:
    """The numbers of the features of a `point`, as `numbered` takes it, that are chosen."""
    chosen = jax.tree.leaves(choose(numbered(point), where))
    return [int(number) for field in chosen for number in np.ravel(field)]


def one_of(points: Any, rank: int = 1) -> Any:
    """The type of one of the points along the first `rank` axes."""
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[rank:], a.dtype), points)

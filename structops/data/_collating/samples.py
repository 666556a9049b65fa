"""What a sample may hold, beyond pytrees of arrays, and the pytree or array that stands for it."""

import array
import collections
import dataclasses
import functools
import os
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from structops.data._collating.arrays import as_numpy, is_numeric

# In a worker, the classes that are pytrees in the loop's process but could not be registered here.
UNREGISTERED: weakref.WeakSet[type] = weakref.WeakSet()

NUMBERS = frozenset({bool, int, float, complex})
_FLAT_SEQUENCES = (str, collections.UserString, bytes, bytearray, memoryview, range, array.array)
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")


def as_node(value: Any) -> Any:
    """A pytree node in place of a container that JAX doesn't know. Anything else stays."""
    cls = type(value)
    if isinstance(value, np.ndarray | np.void):
        names = value.dtype.names
        return value if names is None else {name: value[name] for name in names}
    if cls in NUMBERS or isinstance(value, _FLAT_SEQUENCES) or jax.tree_util.is_tree_node(cls):
        return value
    if cls in UNREGISTERED:
        raise TypeError(
            f"a worker can't register {cls.__name__} as a pytree. Register it in a module that can "
            "be imported, or give it the methods tree_flatten and tree_unflatten"
        )
    if isinstance(value, Mapping):
        return dict(value)
    if labels(value) and value.ndim == 1 and value.dtype == object and value.index.is_unique:
        return dict(value.items())
    if any(hasattr(cls, name) for name in _ARRAY_PROTOCOLS):
        return value
    if dataclasses.is_dataclass(cls):
        return _record(cls, [getattr(value, f.name, None) for f in dataclasses.fields(cls)])
    if isinstance(value, Sequence):
        return tuple(value) if isinstance(value, tuple) else list(value)
    return value


def labels(value: Any) -> list[str]:
    """The column names of a DataFrame or of its row, and none for anything else."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(value, pandas.Series | pandas.DataFrame):
        return []
    names = value.axes[-1]
    return names.tolist() if names.inferred_type == "string" else []


@functools.lru_cache(maxsize=1024)
def _pytree_subclass(cls: Any) -> Any:
    """A dataclass as a pytree. To register `cls` itself would change it for the whole program."""
    names = [field.name for field in dataclasses.fields(cls)]
    keys = list(map(jax.tree_util.GetAttrKey, names))
    parts = lambda self: [getattr(self, name) for name in names]
    namespace = {
        "__slots__": (),
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__reduce_ex__": lambda self, _: (_record, (cls, parts(self))),
    }
    subclass = type(cls)(cls.__name__, (cls,), namespace)
    jax.tree_util.register_pytree_with_keys(
        subclass,
        lambda self: (list(zip(keys, parts(self), strict=True)), None),
        lambda _, values: _record(cls, list(values)),
    )
    return subclass


def _record(cls: Any, values: Sequence[Any]) -> Any:
    record = object.__new__(_pytree_subclass(cls))
    for field, value in zip(dataclasses.fields(cls), values, strict=True):
        object.__setattr__(record, field.name, value)
    return record


def as_numbers(value: Any) -> Any:
    """A leaf as something that can be stacked, or `None` if it holds no numbers or dates."""
    if isinstance(value, str | collections.UserString | bytes | os.PathLike):
        return None
    if isinstance(value, int | float | complex):
        return value
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return None
    found = as_numpy(value)
    if found is None:
        try:
            found = np.asarray(value)
        except (TypeError, ValueError, LookupError):
            if any(hasattr(type(value), name) for name in _ARRAY_PROTOCOLS):
                raise
            return None
    numbers = int | float | complex | np.number | np.bool_
    if found.dtype == object and found.size and all(isinstance(x, numbers) for x in found.flat):
        found = np.array(found.tolist())
    return found if is_numeric(found.dtype) or found.dtype.kind in "mM" else None

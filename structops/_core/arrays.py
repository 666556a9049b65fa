"""Checks of integers and floats, type rules for arrays, and the limit on dense ones."""

import contextlib
import datetime
import functools
import math
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structops._core.narrowing import UNEVEN, check_narrowing, to_numpy

MAX_BYTES = 2**31
_COUNT_TIMES = ' Count times in some unit from an origin, as (t - start) / np.timedelta64(1, "D").'

_Function = TypeVar("_Function", bound=Callable[..., Any])


class TooLargeError(ValueError, MemoryError):
    """A dense matrix was refused before anything was allocated."""


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def on_host(value: Any, name: str, expected: str) -> np.ndarray | Array:
    """`value` as an array of numbers: NumPy's, at its full width, unless it is JAX's or traced."""
    if isinstance(value, jax.Array):
        return value
    if type(value) is float and abs(value) > 2.0**127:
        check_narrowing(np.asarray(value), name)
    message = f"{name} must be {expected}, but got {type(value).__name__}"
    try:
        array = jnp.asarray(value) if _is_for_jax(value) else to_numpy(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{message}.{UNEVEN if UNEVEN in str(error) else ''}") from error
    if isinstance(array, np.ndarray) and array.dtype.kind in "OSUMm":
        is_time = lambda item: isinstance(item, datetime.date | datetime.timedelta)
        times = array.dtype.kind in "Mm" or any(map(is_time, array.flat[:64]))
        hint = _COUNT_TIMES if times else ""
        raise TypeError(f"{message}{f' of {array.dtype}' if array.ndim else ''}.{hint}")
    return array


def _is_for_jax(value: Any) -> bool:
    """Whether NumPy would lose something of `value`: a weak type, or the arrays of a trace."""
    if isinstance(value, list | tuple):
        return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    return (
        type(value) is float
        or getattr(value, "weak_type", False) is True
        or hasattr(type(value), "__jax_array__")
    )


def _holds_arrays(value: Any) -> bool:
    """Whether nested lists begin with an array, whose byte order may be one that JAX refuses."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, np.ndarray)


def as_float(value: Any, name: str, min_ndim: int = 0) -> Float[Array, "..."]:
    """`value` as a real array. Numbers and integer arrays become weakly typed floats.

    It raises if JAX's float type cannot hold the values, or cannot tell them apart.
    """
    array: Any = on_host(value, name, "an array of real numbers")
    if isinstance(array, np.ndarray):
        whole = array.dtype.kind in "iu"
        check_narrowing(array, name, jnp.result_type(float) if whole else None)
        if whole and not array.ndim:
            array = jnp.asarray(float(array))
        elif whole and array.dtype != jax.dtypes.canonicalize_dtype(array.dtype):
            array = weakly_typed(jnp.asarray(array.astype(float)))  # As int32 it might wrap.
        else:
            is_plain = isinstance(value, list | tuple) and not _holds_arrays(value)
            array = jnp.asarray(value if is_plain else array)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        if jnp.issubdtype(array.dtype, jnp.complexfloating):
            raise TypeError(f"{name} must be real, but got dtype {array.dtype}.")
        with usual_promotion():
            array = array * 1.0
    if array.ndim < min_ndim:
        axes = "1 axis" if min_ndim == 1 else f"{min_ndim} axes"
        raise ValueError(f"{name} must have at least {axes}, but got shape {array.shape}.")
    return array


def as_size(value: Any, name: str, minimum: int = 0, kind: str = "a concrete integer") -> int:
    """`value` as a Python integer of at least `minimum`. This starts no JAX backend."""
    try:
        size = None if isinstance(value, bool | jax.core.Tracer) else operator.index(value)
    except TypeError:
        size = None
    if size is None:
        raise TypeError(f"{name} must be {kind}, but got {value!r}.")
    if size < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {size}.")
    return size


def check_fixed(shape: Sequence[Any], name: str, purpose: str) -> None:
    """Refuse a shape that `jax.export` has left symbolic."""
    if any(map(jax.export.is_symbolic_dim, shape)):
        raise NotImplementedError(
            f"{name} must have a fixed size for {purpose}, but got the symbolic shape "
            f"{tuple(shape)}. Export each size, or put jax.lax.map around the call."
        )


def as_axis(axis: Any, ndim: int) -> int:
    """`axis`, which may count from the end, as a number from 0 to `ndim - 1`."""
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
        raise TypeError(f"axis must be an integer, but got {axis!r}.")
    return np.lib.array_utils.normalize_axis_index(int(axis), ndim)


def as_dtype(dtype: Any) -> np.dtype | None:
    """A `dtype` argument as a real floating type; `None` stays."""
    if dtype is None:
        return None
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a real floating type, but got {dtype!r}.")
    return jax.dtypes.canonicalize_dtype(dtype)


def promoted(*parts: Any) -> np.dtype:
    """`jnp.result_type` by the standard rules, whatever the caller's are."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*parts)


def strong_dtype(*parts: Any) -> np.dtype | None:
    """The promoted type of arrays and operators, or `None` if all of them are weakly typed."""
    strong = [dtype for dtype in map(_strong_dtype, parts) if dtype is not None]
    return promoted(*strong) if strong else None


def _strong_dtype(part: Any) -> np.dtype | None:
    if hasattr(type(part), "_strong_dtype"):
        return part._strong_dtype
    return None if getattr(part, "weak_type", False) else part.dtype


def result_dtype(*parts: Any) -> np.dtype:
    """The type of a result computed from these arrays and operators."""
    return default_if_none(strong_dtype(*parts))


def default_if_none(dtype: np.dtype | None) -> np.dtype:
    return jnp.result_type(float) if dtype is None else dtype


def broadcast_batches(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The common batch shape of the named arguments."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        found = " and ".join(f"{shape} for {name}" for name, shape in shapes.items())
        raise ValueError(f"Batch shapes must broadcast, but got {found}.") from None


def with_batch(array: Array, batch: tuple[int, ...], core_ndim: int) -> Array:
    """`array` with all but its last `core_ndim` axes broadcast to `batch`."""
    return jnp.broadcast_to(array, batch + array.shape[array.ndim - core_ndim :])


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """NumPy's broadcasting and JAX's standard types. A caller's stricter rules are for its code."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """Matrix products that are TF32 or bfloat16 only if they ask to be, and usual promotion."""
    with jax.default_matmul_precision("highest"), usual_promotion():
        yield


def full_precision(fn: _Function) -> _Function:
    """`fn` under `own_settings`.

    JAX traces a derivative rule after its caller has returned, so each rule needs this itself.
    """

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        with own_settings():
            return fn(*args, **kwargs)

    return call  # type: ignore[return-value]


def transposed_times(a: Float[Array, "n m"], x: Float[Array, "n k"]) -> Float[Array, "m k"]:
    """`a.T @ x`, written so that XLA does not copy `a` when `x` is one column."""
    return (x.T @ a).T if x.shape[1] == 1 else a.T @ x


def stored_bytes(tree: Any) -> int:
    """The size of the arrays in `tree`, or of those that its `ShapeDtypeStruct`s stand for."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.3g} PiB"


def size_excess(
    shape: tuple[int, ...], dtype: np.dtype, max_bytes: float | None, stored: int
) -> str | None:
    """Why a dense array of this shape is too large, or `None` if it isn't.

    The default limit never refuses an array that is no larger than what is `stored` already.
    """
    size = math.prod(shape) * dtype.itemsize
    if any(map(jax.export.is_symbolic_dim, (size, stored))):
        return None
    limit = max(MAX_BYTES, stored) if max_bytes is None else max_bytes
    if size <= limit:
        return None
    return (
        f"a dense {dtype} array of shape {shape} would take {format_bytes(size)} of memory "
        f"({size:,} bytes), above the limit of {format_bytes(limit)}"
    )


def weakly_typed(value: Array) -> Array:
    """`value`, of the default width, with a weak type. Only a Python number starts one."""
    return jnp.full(value.shape, np.zeros((), value.dtype).item()).at[...].set(value)

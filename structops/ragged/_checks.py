"""Checks that raise at once on known values, and at run time on traced ones."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from structops._core import errors
from structops._core.arrays import is_traced, promoted, usual_promotion
from structops._core.meshes import on_any_mesh
from structops._core.narrowing import check_narrowing, to_numpy

_Tree = TypeVar("_Tree")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def operation(fn: _Function) -> _Function:
    """An entry point that takes arrays on any mesh, and combines them by the usual promotion.

    If its first argument is a plate's handle on one segment, that applies it.
    """
    whole = on_any_mesh(usual_promotion()(fn))

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if args and hasattr(type(args[0]), "_apply_to_segment"):
            return args[0]._apply_to_segment(whole, *args[1:], **kwargs)
        return whole(*args, **kwargs)

    return call  # type: ignore[return-value]


def is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def known(x: Any) -> Any:
    """`x` as a NumPy array unless it is traced, so that arithmetic on it stays known in `jit`.

    PRNG keys, which NumPy cannot hold, stay as they are.
    """
    if isinstance(x, jax.Array) and is_key(x.dtype):
        return x
    return jnp.asarray(x) if is_traced(x) else to_numpy(x)


def is_uneven(value: Any) -> bool:
    """Whether `value` is a list of lists or of arrays that differ in length."""
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    if kind != "O" and not isinstance(value, list | tuple):
        return False
    try:
        return len({len(item) for item in value if not isinstance(item, str | bytes)}) > 1
    except TypeError:
        return False


def as_sample(sample: Any, index: int) -> Any:
    """`known(sample)`, for one segment."""
    if is_uneven(sample):
        raise ValueError(
            f"A segment must be one array, but sample {index} holds lists that differ in length. "
            "A Ragged has one level of raggedness, and `so.ragged.Nested.from_list` takes two."
        )
    return known(sample)


def to_jax(x: Any, name: str = "values", real: Any = ...) -> Array:
    """`x` as a JAX array that is traced only if `x` is. An integer that doesn't fit raises.

    So do floats that JAX's type cannot hold, or cannot tell apart. Only `x[real]` counts.
    """
    if is_traced(x) or isinstance(x, jax.Array):
        return jnp.asarray(x)
    x = to_numpy(x)
    if x.dtype.kind in "OSUMm":
        raise TypeError(f"`{name}` must hold numbers, got dtype {x.dtype}.")
    if x.dtype.kind == "f":
        check_narrowing(x[real], f"`{name}`", points=True)
    narrow = x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)
    if x.dtype.kind in "iu" and narrow is not x and np.any(narrow != x):
        raise ValueError(
            f"`{name}` holds {x[narrow != x][0]}, which does not fit {narrow.dtype}. "
            "Turn on `jax_enable_x64`."
        )
    with jax.ensure_compile_time_eval():
        return jnp.array(narrow)


def check(ok: Any, expected: str, got: Any = None, *, after: Any = False) -> Any:
    """Raise unless all of `ok` holds, and return whether it failed, for `spoil`.

    If `ok` is known, the error is a `ValueError` that reports the first offender in `got`. `after`
    is the result of an earlier check, whose failure counts too, and is the only one reported.
    """
    if is_traced(ok):
        return errors.check(~(ok | after), f"{expected}.") | after
    if np.all(ok):
        return after
    if got is not None:
        where = np.argwhere(~np.atleast_1d(ok))[0][0]
        expected += f", got {np.atleast_1d(got)[where]}"
        expected += f" at index {where}" if np.ndim(ok) else ""
    raise ValueError(f"{expected}.")


def spoil(tree: _Tree, failed: Any) -> _Tree:
    """The arrays of `tree`; or if a check failed, NaN with NaN derivatives, or else 0."""
    return tree if failed is False else errors.spoiled(tree, failed)


def require(tree: _Tree, ok: Any, expected: str, got: Any = None) -> _Tree:
    """`tree`, after a `check` that spoils it if it fails."""
    return spoil(tree, check(ok, expected, got))


def integers(x: Any, name: str, ndims: tuple[int, ...] = (1,)) -> Any:
    """`x` as an integer array, NumPy's unless it is traced."""
    x = known(x)
    if x.size and not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"`{name}` must hold integers, got dtype {x.dtype}.")
    if x.ndim not in ndims:
        expected = " or ".join(f"{n}-D" for n in ndims)
        raise ValueError(f"`{name}` must be {expected}, got shape {x.shape}.")
    if is_traced(x):
        return x.astype(np.int32) if not x.size or x.dtype.itemsize < 4 else x
    return x.astype(np.int64)


def clipped(x: Any, limit: int) -> Any:
    """What `integers` returned, as int32, after clipping it to between `-limit` and `limit`."""
    return x.clip(0 if x.dtype.kind == "u" else -limit, limit).astype(np.int32)


def where_else(keep: Any, values: Array, fill: Any, name: str, element: tuple[int, ...]) -> Array:
    """`values` where `keep` holds, and elsewhere the user's `fill`, which stands for one element.

    Floats keep their type. Integers become floats beside a float, and never wrap.
    """
    given, dtype = known(fill), values.dtype
    if not is_key(given.dtype) and given.dtype.kind in "OSUMm":
        raise TypeError(f"`{name}` must be a number or an array, got {type(fill).__name__}.")
    sizes = zip(given.shape[::-1], element[::-1], strict=False)
    if given.ndim > len(element) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"`{name}` must broadcast against one element, of shape {element}, got shape "
            f"{given.shape}."
        )
    if jnp.issubdtype(given.dtype, jnp.complexfloating):
        dtype = promoted(dtype, complex)
    elif jnp.issubdtype(given.dtype, jnp.floating) and not is_key(dtype):
        dtype = promoted(dtype, float)
    given, failed = as_fill(given, dtype, name)
    values = values if is_key(dtype) else values.astype(dtype)
    return spoil(jnp.where(keep, values, jnp.broadcast_to(given, element)), failed)


def as_fill(fill: Any, dtype: Any, name: str, failed: Any = False) -> tuple[Array, Any]:
    """The user's `fill` in this type, and whether this or an earlier check failed.

    It may be rounded to a float, but must neither wrap, nor be cut off, nor become infinite.
    """
    if is_key(dtype):
        return cast(fill, dtype), failed
    given = known(fill)
    if given.dtype.kind in "OSUMm":
        raise TypeError(f"`{name}` must be a number or an array, got {fill!r}.")
    if given.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"`{name}` must be real, as the values are, got {fill!r}.")
    with np.errstate(all="ignore"):
        narrow = given.astype(dtype)
    if given.dtype == dtype or (is_traced(given) and jnp.issubdtype(dtype, jnp.inexact)):
        return jnp.asarray(narrow), failed
    if jnp.issubdtype(dtype, jnp.inexact):
        fits = np.isfinite(narrow) == np.isfinite(given)
    else:
        fits = (narrow == given) & ((narrow < 0) == (given < 0))
    expected = f"`{name}` must fit the type of the result, {dtype} (`astype` gives a wider one)"
    return jnp.asarray(narrow), check(fits, expected, given, after=failed)


def cast(fill: Any, dtype: Any) -> Array:
    """`fill` in this type. Where that is a PRNG key's, a number stands for the key of zeros."""
    if not is_key(dtype):
        return jnp.full(np.shape(fill), fill, dtype)
    return fill if is_key(jnp.asarray(fill).dtype) else jnp.zeros((), dtype)

"""One leaf at a time: whether a saved array fits a leaf of the skeleton, and its value there."""

import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from structops._core.arrays import weakly_typed
from structops._core.narrowing import check_narrowing

# Numbers far from zero are lost if rounding moves them by this much, and by this share of their
# range. Smaller ones keep four decimals, and those of a wide range keep five digits of it.
_MOVE, _SHARE = 1e-4, 1e-5
_FEW = 8  # The range of a column with fewer values says little of its scale.
_X64 = 'call jax.config.update("jax_enable_x64", True) before like is built'


def is_stored(leaf: Any) -> bool:
    """Whether a file holds an array for this leaf. It holds none for a function or a string."""
    return isinstance(leaf, jax.ShapeDtypeStruct) or eqx.is_array_like(leaf)


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def stored_type(leaf: Any) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype of the array that stands for `leaf` in a file."""
    if is_key(leaf):
        leaf = jax.eval_shape(jax.random.key_data, leaf)
    elif not hasattr(leaf, "dtype"):
        leaf = np.asarray(leaf)
    return tuple(leaf.shape), np.dtype(leaf.dtype)


def describe(leaf: Any) -> str:
    shape, dtype = stored_type(leaf)
    return f"{dtype.name}{list(shape)}"


def fits(array: np.ndarray, leaf: Any) -> bool:
    """Whether `array` can be `leaf`'s value.

    The width of a weak type or of an integer depends on whether 64-bit types were on, so it may
    differ. That of any other float is the user's choice, and may not, unless JAX cannot hold it.
    """
    shape, dtype = stored_type(leaf)
    if array.shape != shape:
        return False
    if _is_bytes(array):  # NumPy saves bfloat16 and its like as plain bytes.
        return dtype.kind == "V" and array.dtype.itemsize == dtype.itemsize
    if array.dtype == dtype:
        return True
    if array.dtype.kind != dtype.kind or dtype.kind not in "iufc":
        return False
    if dtype.kind in "iu":
        return np.array_equal(array.astype(dtype), array)
    is_jax = isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
    return _is_weak(leaf) or (is_jax and jax.dtypes.canonicalize_dtype(array.dtype) == dtype)


def convert(array: np.ndarray, leaf: Any, name: str, points: bool = False) -> Any:
    """An array that fits `leaf`, as a value of `leaf`'s type. `points` are those of a kernel."""
    dtype = stored_type(leaf)[1]
    if _is_bytes(array):
        array = array.view(dtype)
    elif array.dtype != dtype:
        if isinstance(array, np.ndarray) and not np.can_cast(array.dtype, dtype):
            _check_rounding(array, leaf, name, points)
        array = array.astype(dtype)
    if isinstance(leaf, np.ndarray):
        return array
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return type(leaf)(array.item())
    value = with_type_of(jnp.asarray(array), leaf)
    sharding = None if isinstance(leaf, jax.core.Tracer) else leaf.sharding
    is_spread = isinstance(sharding, jax.sharding.NamedSharding) and isinstance(
        sharding.mesh, jax.sharding.Mesh
    )
    return jax.device_put(value, sharding) if is_spread else value


def _check_rounding(saved: np.ndarray, leaf: Any, name: str, points: bool) -> None:
    """Refuse floats that `leaf`'s type can't hold. Rounding that leaves their meaning may pass."""
    dtype = stored_type(leaf)[1]
    if dtype.kind not in "fc":
        return
    with np.errstate(all="ignore"):
        narrow = saved.astype(dtype)
    if np.array_equal(saved, narrow, equal_nan=True):
        return
    is_finite, limits = np.isfinite(saved), np.finfo(dtype)
    size = np.abs(saved[is_finite]).max(initial=0)
    if not np.isfinite(narrow[is_finite]).all() or size < limits.tiny:
        raise ValueError(
            f"{name} was saved as {saved.dtype} and reaches {size:.3g}, out of the range of "
            f"{dtype}. To load it, {_X64}."
        )
    if dtype.kind == "f" and _moves_far(saved, narrow):
        raise ValueError(
            f"{name} was saved as {saved.dtype}, and its values are too close for {dtype}, which "
            f"would lose their differences. To load it, {_X64}."
        )
    check_narrowing(saved, name, dtype, points=points)
    if not _is_weak(leaf):
        message = f"Saved {saved.dtype} arrays were rounded to {dtype}. To keep them, {_X64}."
        warnings.warn(message, stacklevel=1)


def _moves_far(saved: np.ndarray, narrow: np.ndarray) -> bool:
    """Whether a column has an offset that takes the digits of its differences, as dates do."""
    has_columns = saved.ndim > 1 and saved.size >= _FEW * saved.shape[-1]
    shape = -1, saved.shape[-1] if has_columns else 1
    columns = np.ma.masked_invalid(saved.reshape(shape))
    moves, spans = abs(columns - narrow.reshape(shape)).max(axis=0), columns.ptp(axis=0)
    return bool(np.ma.filled((spans > 0) & (moves > _MOVE) & (moves > _SHARE * spans), False).any())


def with_type_of(value: jax.Array, leaf: Any) -> jax.Array:
    """`value` with `leaf`'s dtype and weak type. Raw keys and typed keys convert both ways."""
    if is_key(value):
        value = jax.random.key_data(value)
    if is_key(leaf):
        found = []
        jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), leaf)
        return jax.random.wrap_key_data(value, impl=found[0])
    if not _is_weak(leaf):
        return value if value.dtype == leaf.dtype and not value.weak_type else _strong(value, leaf)
    return weakly_typed(value.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)))


def kept(leaf: Any, what: str) -> Any:
    """The skeleton's own value, for a leaf that the file lacks."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise ValueError(
            f"file lacks {what}, so like must give its value, but like is abstract. Build like "
            "without eval_shape."
        )
    return leaf


def _is_bytes(array: np.ndarray) -> bool:
    return array.dtype.type is np.void and array.dtype.names is None


def _strong(value: jax.Array, leaf: Any) -> jax.Array:
    return jax.lax.convert_element_type(value, leaf.dtype)


def _is_weak(leaf: Any) -> bool:
    return getattr(leaf, "weak_type", not hasattr(leaf, "dtype"))

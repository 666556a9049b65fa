"""Other libraries' arrays as NumPy's, and NumPy's types as JAX's."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from structops.ragged._packing import Allocator

# JAX has no long doubles. The keys are NumPy's codes for them.
_LONG = {"g": np.dtype(np.float64), "G": np.dtype(np.complex128)}


def as_numpy(value: Any) -> np.ndarray | None:
    """A NumPy view of an array or a NumPy scalar, or None for anything else."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; store the data and the mask apart")
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return None
    if isinstance(value, np.ndarray | np.generic | jax.Array) and not isinstance(
        value, str | bytes
    ):
        return np.asarray(value)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.device.type != "cpu":
            raise TypeError(f"expected a tensor on the CPU, got one on {value.device}")
        if value.dtype == torch.bfloat16:
            return value.detach().view(torch.int16).numpy().view(jnp.bfloat16)
        return value.numpy(force=True)
    return None


def is_numeric(dtype: np.dtype) -> bool:
    """Whether `dtype` holds numbers or booleans, JAX's small floats included."""
    return dtype.kind in "biufc" or (dtype.kind == "V" and jnp.issubdtype(dtype, jnp.number))


def common_dtype(dtypes: Sequence[np.dtype]) -> np.dtype:
    """NumPy's promotion, with float32 for JAX's small floats where they meet another type."""
    if len(dtypes) > 1:
        dtypes = [np.dtype(np.float32) if d.kind == "V" else d for d in dtypes]
    return np.result_type(*dtypes)


def narrow(array: np.ndarray, out: Allocator) -> np.ndarray:
    """`array` in the type that JAX would give it. Raises `OverflowError` if a value won't fit."""
    if array.dtype.itemsize <= 4 and array.dtype.isnative:
        return array
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(_LONG.get(native.char, native)))
    if dtype == array.dtype:
        return array
    result = out(array.shape, dtype)
    if dtype.kind in "iu":
        result[...] = array
        if np.count_nonzero(wrapped := result != array):
            raise OverflowError(f"holds {array[wrapped][0]}, which doesn't fit in {dtype}")
        return result
    try:
        with np.errstate(all="ignore", over="raise"):
            result[...] = array
    except FloatingPointError:
        extreme = np.abs(array[np.isfinite(array)]).max()
        raise OverflowError(f"holds a value of size {extreme}, too large for {dtype}") from None
    return result

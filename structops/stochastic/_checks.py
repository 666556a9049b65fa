"""Checks on arguments, and conversions that several modules share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Inexact

from structops._core.arrays import as_float, as_size, is_traced, usual_promotion
from structops._core.errors import guarded


@usual_promotion()
def as_real(value: Any, name: str) -> Inexact[Array, "..."]:
    """`value` in a float type of at least 32 bits: fewer would bias samples and sums."""
    if hasattr(type(value), "_apply_to_segment"):
        raise TypeError(f"`{name}` must be an array of real numbers, but got {value!r}.")
    array = as_float(value, f"`{name}`")
    return array.astype(jnp.float32) if array.dtype.itemsize < 4 else array


def as_scalar(value: Any, name: str, hint: str = "") -> Inexact[Array, ""]:
    array = as_real(value, name)
    if array.shape:
        raise ValueError(f"`{name}` must be a scalar, got shape {array.shape}.{hint}")
    return array


def as_shape(shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, tuple | list) else [shape]
    return tuple(as_size(size, "Each size in `shape`") for size in sizes)


@usual_promotion()
def in_range(value: Any, name: str, is_bad: Callable[[Any], Any], expected: str) -> Array:
    """`value` as floats, after a check that `is_bad` holds for none of its entries.

    A known value raises a `ValueError` now, and a traced one a `RuntimeError` when the program
    runs.
    """
    array, message = as_real(value, name), f"`{name}` must be {expected}"
    if is_traced(value):
        return guarded(array, is_bad(array), f"{message}.")
    if np.any(is_bad(np.asarray(value))):
        raise ValueError(f"{message}, got {np.array2string(np.asarray(value), threshold=8)}.")
    return array


def positive_scalar(value: Any, name: str) -> Inexact[Array, ""]:
    return as_scalar(in_range(value, name, lambda x: x <= 0, "positive"), name)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def differentiable_to(order: int, message: str, arrays: list[Array]) -> list[Array]:
    """`arrays`, in which a derivative above this order raises a `TypeError` with `message`."""
    return arrays


@functools.partial(differentiable_to.defjvp, symbolic_zeros=True)
def _differentiable_to_jvp(order: int, message: str, primals: Any, tangents: Any) -> Any:
    moves = not all(isinstance(tangent, SymbolicZero) for tangent in tangents[0])
    if moves and not order:
        raise TypeError(message)
    return differentiable_to(order - moves, message, *primals), tangents[0]

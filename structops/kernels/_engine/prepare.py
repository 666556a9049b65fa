"""The form in which an operator stores its kernel: checked, and with arrays for leaves."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from structops._core.arrays import promoted
from structops._core.tiles import plain_type
from structops._core.tracing.closure import Hoisted, hoist
from structops.kernels._base import Combination, is_formula


class Flipped(eqx.Module):
    """A user's function, with its two points exchanged, and its result transposed."""

    function: Hoisted

    def __call__(self, x: Any, y: Any) -> Array:
        return self.function(y, x).T


def prepare(k: Callable[..., Any], x_point: Any, y_point: Any) -> Any:
    """`k`, checked against the types of its two points, as a pytree of arrays."""
    if isinstance(k, type) or not callable(k):
        hint = f" Did you mean {k.__name__}()?" if isinstance(k, type) else ""
        raise TypeError(f"k must be a function of two points, but got {k!r}.{hint}")
    if isinstance(k, Combination):
        parts = [prepare(part, x_point, y_point) for part in (k.left, k.right)]
        left, right = map(block_shape, parts)
        if left and right and left != right:
            raise ValueError(
                f"Kernels that return matrices combine only if those have one shape, but got "
                f"{left} and {right}."
            )
        return type(k)(*parts)
    if isinstance(k, Flipped):
        return Flipped(prepare(k.function, y_point, x_point))
    if is_formula(k):
        return k._prepared(x_point, y_point)  # type: ignore[attr-defined]
    function = hoist(k, x_point, y_point)
    result = function.result
    if not isinstance(result, jax.ShapeDtypeStruct) or result.ndim not in (0, 2) or not result.size:
        x_shape, y_shape, shape = jax.tree.map(lambda a: a.shape, [x_point, y_point, result])
        raise ValueError(
            f"k must return a scalar for two points, of shapes {x_shape} and {y_shape}, or else a "
            f"(p, q) matrix, but returned shape {shape}. Sum over the features; for a batch of "
            "kernels, build the operator under jax.vmap."
        )
    if jnp.issubdtype(result.dtype, jnp.complexfloating):
        raise TypeError(f"k must return a real number, but returned {result.dtype}.")
    return function


def block_shape(k: Any) -> tuple[int, ...]:
    """The shape of what a prepared kernel returns: `()` or `(p, q)`."""
    if isinstance(k, Combination):
        return block_shape(k.left) or block_shape(k.right)
    if isinstance(k, Flipped):
        return block_shape(k.function)[::-1]
    return k.program.jaxpr.outvars[0].aval.shape if isinstance(k, Hoisted) else ()


def result_dtype(k: Any, x: Any, y: Any) -> np.dtype:
    """The float type of the entries of a prepared kernel, on points `x` and `y`."""
    # Neither a weakly typed result nor an integer one decides the type: the points do then.
    fields = jax.tree.leaves((x, y))
    floats = [plain_type(p).dtype for p in fields if jnp.issubdtype(p.dtype, jnp.floating)]
    return promoted(*floats, *_types(k), float)


def _types(k: Any) -> list[Any]:
    if isinstance(k, Combination):
        return _types(k.left) + _types(k.right)
    if isinstance(k, Flipped):
        return _types(k.function)
    if isinstance(k, Hoisted):
        aval = k.program.jaxpr.outvars[0].aval
        return [] if aval.weak_type else [aval.dtype]
    return jax.tree.leaves(k)


def flip(k: Any) -> Any:
    """The prepared kernel `(a, b) -> k(b, a)`, with the same leaves."""
    if isinstance(k, Combination):
        return type(k)(flip(k.left), flip(k.right))
    if isinstance(k, Flipped):
        return k.function
    return Flipped(k) if isinstance(k, Hoisted) else k

"""Small functions whose derivatives differ from those of their plain spelling."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from structops._core.arrays import full_precision


def constant(tree: Any) -> Any:
    """`tree`, through whose arrays no derivative passes."""
    arrays, rest = eqx.partition(tree, eqx.is_inexact_array)
    return eqx.combine(jax.lax.stop_gradient(arrays), rest)


@jax.custom_jvp
@full_precision
def quotient(b: Array, d: Array) -> Array:
    """`b / d`, whose derivative does not square `d`, and so overflows only if it must."""
    return b / d


quotient.defjvps(*map(full_precision, (lambda t, x, b, d: t / d, lambda t, x, b, d: -(t * x) / d)))


def clipped_sqrt(x: Array) -> Array:
    """The root of the positive part of `x`, whose slope at 0 counts as 0.

    A gradient of NaN, as from a failed check, passes through `x - x` as it would not through 0.
    """
    return jnp.where(x <= 0, x - x, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def reciprocal(x: Array, least: Any = 0) -> Array:
    """`1 / x`, or 0 where `|x|` is not above `least`."""
    small = jnp.abs(x) <= least
    return jnp.where(small, 0, 1 / jnp.where(small, 1, x))

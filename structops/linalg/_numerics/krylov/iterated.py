"""Where an iteration starts, and where it ended."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structops.linalg._numerics.norms import Map, relative_norm


class Iterated(NamedTuple):
    """A solution and the facts about it. Whether it is good enough is for the caller to judge."""

    x: Float[Array, "n k"]
    residual: Float[Array, " k"]  # Relative, and recomputed from `x`.
    stalled: Bool[Array, " k"]  # Whether rounding has stopped all progress.
    steps: Int[Array, ""]
    non_finite: Bool[Array, ""]
    not_positive: Bool[Array, ""] | bool = False
    indefinite_preconditioner: Bool[Array, ""] | bool = False


def start_from(
    matmul: Map, b: Float[Array, "n k"], guess: Float[Array, "n k"] | None
) -> tuple[Float[Array, "n k"], Float[Array, "n k"]]:
    """The first iterate and its product: a column of `guess`, or zeros where that is of no use.

    It is of no use if it is not finite, or if the rounding of its product would swamp `b`.
    """
    if guess is None:
        return jnp.zeros_like(b), jnp.zeros_like(b)
    product = matmul(guess)
    usable = b.any(axis=0) & (relative_norm(product, b) < jnp.finfo(b.dtype).eps ** -0.5)
    usable &= jnp.isfinite(guess).all(axis=0)
    return jnp.where(usable[None], guess, 0), jnp.where(usable[None], product, 0)

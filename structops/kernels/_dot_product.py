"""Kernels that depend on the points through their dot product."""

import numbers

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from structops.kernels._base import Formula, hyperparameter
from structops.kernels._engine.distance import FEW_FEATURES


def dot_products(x: Float[Array, "d r"], y: Float[Array, "d c"]) -> Float[Array, "r c"]:
    if not 0 < len(x) <= FEW_FEATURES:
        return jnp.matmul(x.T, y, precision="highest")
    first, *others = (jnp.outer(a, b) for a, b in zip(x, y, strict=True))
    return sum(others, first)


class Linear(Formula):
    """The kernel `k(x, y) = variance * (x @ y)`: linear functions through the origin.

    >>> from structops.kernels import Linear
    >>> float(Linear(variance=0.5)(2.0, 3.0))
    3.0
    """

    variance: Float[Array, ""]

    def __init__(self, variance: ArrayLike = 1.0) -> None:
        self.variance = hyperparameter("variance", variance)

    def _pair(self, x: Float[Array, " d"], y: Float[Array, " d"]) -> Float[Array, ""]:
        return self.variance * jnp.sum(x * y)

    def _tile(self, x: Float[Array, "d r"], y: Float[Array, "d c"], exact: bool) -> Array:
        return self.variance * dot_products(x, y)


class Polynomial(Formula):
    """The kernel `k(x, y) = variance * (x @ y + offset) ** degree`.

    `degree` is a Python integer, and is not trained.

    >>> from structops.kernels import Polynomial
    >>> float(Polynomial(degree=2, offset=1.0)(2.0, 3.0))
    49.0
    """

    degree: int = eqx.field(static=True)
    offset: Float[Array, ""]
    variance: Float[Array, ""]

    def __init__(self, degree: int = 2, offset: ArrayLike = 1.0, variance: ArrayLike = 1.0) -> None:
        if not isinstance(degree, numbers.Real) or degree < 0 or degree % 1 != 0:
            raise ValueError(f"degree must be a whole number, 0 or more, but got {degree!r}.")
        self.degree = int(degree)
        self.offset = hyperparameter("offset", offset)
        self.variance = hyperparameter("variance", variance)

    def _pair(self, x: Float[Array, " d"], y: Float[Array, " d"]) -> Float[Array, ""]:
        return self.variance * (jnp.sum(x * y) + self.offset) ** self.degree

    def _tile(self, x: Float[Array, "d r"], y: Float[Array, "d c"], exact: bool) -> Array:
        return self.variance * (dot_products(x, y) + self.offset) ** self.degree

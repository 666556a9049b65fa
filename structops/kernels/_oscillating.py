"""Kernels that oscillate."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from structops.kernels._base import hyperparameter
from structops.kernels._markov.protocol import Kind, Markov

# Near critical damping, below this square of the angle, series replace the sine and the cosine.
_SERIES_LIMIT, _SERIES_TERMS = 0.25, 8

_TURN = np.array([[0.0, 1.0], [-1.0, 0.0]])


def turns(distance: Array, period: Array) -> Array:
    """`distance / period` less its whole part. It is exact, however many turns there are."""
    whole = distance / period
    part = jax.lax.stop_gradient(jnp.fmod(distance, period) / period)
    return part + (whole - jax.lax.stop_gradient(whole))


class Cosine(Markov):
    """The kernel `variance * cos(2 * pi * sum((x - y) / period))`: a wave of unknown phase.

    `period` is a scalar, or has one entry a feature. Times a Matérn kernel, it gives a wave whose
    phase and amplitude drift.

    >>> from structops.kernels import Cosine
    >>> print(f"{Cosine(period=6.0)(0.0, 1.0):.4f}")
    0.5000
    """

    period: Float[Array, "*d"]
    variance: Float[Array, ""]

    _per_feature: ClassVar[tuple[str, ...]] = ("period",)
    _kind: ClassVar[Kind] = Kind.of("Cosine", [np.eye(2), _TURN], decays=False)

    def __init__(self, period: ArrayLike = 1.0, variance: ArrayLike = 1.0) -> None:
        self.period = hyperparameter("period", period)
        self.variance = hyperparameter("variance", variance)

    def _finest(self) -> Any:
        return abs(self.period).min() / (2 * math.pi)

    def _pair(self, x: Float[Array, " d"], y: Float[Array, " d"]) -> Float[Array, ""]:
        return self.variance * jnp.cos(2 * jnp.pi * jnp.sum(turns(x - y, self.period)))

    def _features(self, points: Float[Array, "d n"]) -> Float[Array, "f n"]:
        angle = 2 * jnp.pi * jnp.sum(turns(points, self.period.reshape(-1, 1)), axis=0)
        return jnp.stack([jnp.cos(angle), jnp.sin(angle)])

    def _tile(self, x: Float[Array, "f r"], y: Float[Array, "f c"], exact: bool) -> Array:
        return self.variance * (jnp.outer(x[0], y[0]) + jnp.outer(x[1], y[1]))

    def _moves(self, gap: Array) -> list[Array]:
        half = jnp.pi * turns(gap, self.period.reshape(()))
        return [-2 * jnp.sin(half) ** 2, 2 * jnp.sin(half) * jnp.cos(half)]


class Oscillator(Markov):
    """The kernel of a damped harmonic oscillator that white noise drives, for one feature.

    With `z = 2 * pi * |x - y| / period`, `c = 1 / (2 * quality)` and `w = sqrt(1 - c**2)`, it is
    `variance * exp(-c * z) * (cos(w * z) + c * sin(w * z) / w)`. It rings if `quality` is above
    1/2, is a Matérn-3/2 kernel at 1/2, and below that decays without ringing. This is celerite's
    SHO term, with `w0 = 2 * pi / period` and `S0 = variance / (w0 * quality)`.

    >>> from structops.kernels import Oscillator
    >>> print(f"{Oscillator(period=2.0, quality=10.0)(0.0, 1.0):.4f}")
    -0.8545
    """

    period: Float[Array, ""]
    quality: Float[Array, ""]
    variance: Float[Array, ""]

    _kind: ClassVar[Kind] = Kind.of("Oscillator", [np.eye(2), _TURN, np.diag([0.0, -2.0])])

    def __init__(
        self, period: ArrayLike = 1.0, quality: ArrayLike = 1.0, variance: ArrayLike = 1.0
    ) -> None:
        self.period = hyperparameter("period", period)
        self.quality = hyperparameter("quality", quality)
        self.variance = hyperparameter("variance", variance)

    def _finest(self) -> Any:
        return abs(self.period).min() / (2 * math.pi)

    def _check_shapes(self, features: int | None) -> None:
        self._check_one_feature(features)
        super()._check_shapes(features)

    @property
    def _damping(self) -> Float[Array, ""]:
        return 0.5 / jnp.abs(self.quality)

    def _motion(self, distance: Array) -> tuple[Array, Array]:
        """The correlation less 1, and minus its slope in `z`. Neither cancels at short range."""
        c, z = self._damping, 2 * jnp.pi * distance / jnp.abs(self.period)
        square = (1 - c) * (1 + c)
        near = (jnp.abs(square) < 0.5) & (jnp.abs(square) * z * z < _SERIES_LIMIT)
        w = jnp.sqrt(jnp.where(square == 0, 1, jnp.abs(square)))

        u = jnp.where(near, -square * z * z, 0)
        even, odd = (_series(u, first) for first in (2, 3))
        sine, cosine = jnp.sin(w * z / 2), jnp.cos(w * z / 2)
        versine = jnp.where(near, -u * even, 2 * sine**2)
        swing = jnp.where(near, z + z * u * odd, 2 * sine * cosine / w)

        # Past critical damping there are two rates of decay, and the slower is taken out.
        creeps = (square < 0) & ~near
        rate = jnp.where(creeps, 1 / (c + w), c)
        swing = jnp.where(creeps, -jnp.expm1(-2 * w * z) / (2 * w), swing)
        decay = jnp.exp(-rate * z)
        change = jnp.expm1(-rate * z) + decay * (rate * swing - jnp.where(creeps, 0, versine))
        return change, decay * swing

    def _moves(self, gap: Array) -> list[Array]:
        change, swing = self._motion(gap)
        return [change, swing, self._damping * swing]

    def _of_difference(self, difference: Array) -> Array:
        # Unlike that of `abs`, this second derivative is right where the points coincide.
        distance = jnp.where(difference < 0, -difference, difference)
        return self.variance * (1 + self._motion(distance)[0])

    def _pair(self, x: Float[Array, " d"], y: Float[Array, " d"]) -> Float[Array, ""]:
        return self._of_difference(x[0] - y[0])

    def _tile(self, x: Float[Array, "d r"], y: Float[Array, "d c"], exact: bool) -> Array:
        return self._of_difference(x[0][:, None] - y[0])


def _series(u: Array, first: int) -> Array:
    """The sum of `u**j / (first + 2 j)!`."""
    total = jnp.zeros_like(u)
    for j in reversed(range(_SERIES_TERMS)):
        total = total * u + 1 / math.factorial(first + 2 * j)
    return total

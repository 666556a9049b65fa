"""Kernels that depend on the points through their difference."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from structops._core.arrays import is_traced
from structops._core.flax import unboxed
from structops.kernels._base import Formula, hyperparameter
from structops.kernels._bessel import matern
from structops.kernels._engine.distance import factored_distances, squared_distances
from structops.kernels._engine.exp import bell, exp
from structops.kernels._markov.protocol import Kind, Markov

_Elementwise = Callable[[Array], Array]

# After this many lengthscales nothing is left, and a power of the distance is still finite.
_FAR = 1000.0


def _with_derivatives(value: _Elementwise, *derivatives: _Elementwise) -> _Elementwise:
    """`value`, with its first few derivatives given in closed form."""
    if not derivatives:
        return value
    slope = _with_derivatives(*derivatives)
    function = jax.custom_jvp(value)
    function.defjvp(lambda primals, tangents: (function(*primals), slope(*primals) * tangents[0]))
    return function


def _root(s: Array) -> Array:
    return jnp.sqrt(jnp.abs(s))  # A matrix product can round a distance of 0 to just below it.


def _decay(s: Array) -> Array:
    return exp(-_root(s))


def _decay_over_root(s: Array) -> Array:
    """`exp(-√s) / √s`, but 0 at `s = 0`.

    Where points coincide, the chain rule multiplies this pole by a derivative of `s` that
    vanishes faster, in every derivative that the kernel has there.
    """
    coincide = s < jnp.finfo(s.dtype).tiny ** 0.5
    root = jnp.sqrt(jnp.where(coincide, 1, s))
    return jnp.where(coincide, 0, exp(-root) / root)


# The Matérn profiles as functions of s = 2 nu r². Each one's derivative is a multiple of the one
# before it, so none takes the derivative of a square root at 0.
_matern12 = _with_derivatives(_decay, lambda s: -_decay_over_root(s) / 2)
_matern32 = _with_derivatives(lambda s: (1 + _root(s)) * _decay(s), lambda s: -_matern12(s) / 2)
_matern52 = _with_derivatives(
    lambda s: (1 + _root(s) + s / 3) * _decay(s), lambda s: -_matern32(s) / 6
)


class Radial(Formula):
    """`variance * profile(stretch * r²)`, where `r = |(x - y) / lengthscale|`."""

    lengthscale: Float[Array, "*d"]
    variance: Float[Array, ""]

    _per_feature: ClassVar[tuple[str, ...]] = ("lengthscale",)
    _is_stationary: ClassVar[bool] = True
    _stretch: ClassVar[float] = 1.0
    _smooth: ClassVar[bool] = True  # Whether the profile has a finite slope at 0.

    def __init__(self, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0) -> None:
        self.lengthscale = hyperparameter("lengthscale", lengthscale)
        self.variance = hyperparameter("variance", variance)

    def _finest(self) -> Any:
        return abs(self.lengthscale).min()

    @abc.abstractmethod
    def _profile(self, squared: Array) -> Array:
        """The correlation at each squared distance."""

    def _pair(self, x: Float[Array, " d"], y: Float[Array, " d"]) -> Float[Array, ""]:
        squared = jnp.sum(((x - y) / self.lengthscale) ** 2)
        return self.variance * self._profile(self._stretch * squared)

    def _tile(self, x: Float[Array, "d r"], y: Float[Array, "d c"], exact: bool) -> Array:
        scale = self._stretch**0.5 / self.lengthscale
        squared = squared_distances(x, y, scale, exact=exact, smooth=self._smooth)
        return self.variance * self._profile(squared)


class RBF(Radial):
    """The kernel `variance * exp(-r**2 / 2)`, where `r = |(x - y) / lengthscale|`.

    Its samples are infinitely smooth. `lengthscale` is a scalar, or has one entry a feature.

    >>> from structops.kernels import RBF
    >>> print(f"{RBF(lengthscale=2.0)(0.0, 2.0):.4f}")
    0.6065
    """

    def _profile(self, squared: Array) -> Array:
        return exp(-0.5 * squared)

    def _tile(self, x: Float[Array, "d r"], y: Float[Array, "d c"], exact: bool) -> Array:
        if exact:
            return super()._tile(x, y, exact)
        distances = factored_distances(x, y, 1 / self.lengthscale, exact=False, smooth=True)
        return bell(*distances, self.variance)


def _matern_kind(name: str, covariance: Any) -> Kind:
    """The terms of `exp(z (F + I))`, for the `F` of `(d/dz + 1)ⁿ f = noise`, once whitened.

    `covariance` is that of `f` and its derivatives. `F + I` is nilpotent, so the series ends.
    """
    n, lower = len(covariance), np.linalg.cholesky(covariance)
    drift = np.eye(n, k=1)
    drift[-1] = [-math.comb(n, j) for j in range(n)]
    shifted = np.linalg.solve(lower, drift @ lower) + np.eye(n)
    terms = [np.linalg.matrix_power(shifted, j) / math.factorial(j) for j in range(n)]
    return Kind.of(name, [np.where(np.abs(term) < 1e-12, 0, term) for term in terms])


class _HalfInteger(Radial, Markov):
    """A Matérn kernel whose state is the function and its derivatives."""

    def _moves(self, gap: Array) -> list[Array]:
        z = gap * (self._stretch**0.5 / jnp.abs(self.lengthscale.reshape(())))
        z = jnp.where(z > _FAR, _FAR, z)
        return [jnp.expm1(-z), *(jnp.exp(-z) * z**j for j in range(1, self._kind.size))]


class Matern12(_HalfInteger):
    """The kernel `variance * exp(-r)`, where `r = |(x - y) / lengthscale|`.

    Its samples are continuous but rough. It has a kink where two points coincide, and its
    derivative in the points counts as 0 there.

    >>> from structops.kernels import Matern12
    >>> print(f"{Matern12(lengthscale=2.0)(0.0, 2.0):.4f}")
    0.3679
    """

    _smooth: ClassVar[bool] = False
    _kind: ClassVar[Kind] = _matern_kind("Matern12", [[1]])

    def _kink(self) -> Float[Array, ""]:
        return -1 / jnp.abs(self.lengthscale.reshape(()))

    def _profile(self, squared: Array) -> Array:
        return _matern12(squared)


class Matern32(_HalfInteger):
    """The kernel `variance * (1 + √3 r) * exp(-√3 r)`, where `r = |(x - y) / lengthscale|`.

    Its samples have one derivative.

    >>> from structops.kernels import Matern32
    >>> print(f"{Matern32(lengthscale=2.0)(0.0, 2.0):.4f}")
    0.4834
    """

    _stretch: ClassVar[float] = 3.0
    _kind: ClassVar[Kind] = _matern_kind("Matern32", np.eye(2))

    def _profile(self, squared: Array) -> Array:
        return _matern32(squared)


class Matern52(_HalfInteger):
    """The kernel `variance * (1 + √5 r + 5 r**2 / 3) * exp(-√5 r)`, `r = |(x - y) / lengthscale|`.

    Its samples have two derivatives.

    >>> from structops.kernels import Matern52
    >>> print(f"{Matern52(lengthscale=2.0)(0.0, 2.0):.4f}")
    0.5240
    """

    _stretch: ClassVar[float] = 5.0
    _kind: ClassVar[Kind] = _matern_kind(
        "Matern52", [[1, 0, -1 / 3], [0, 1 / 3, 0], [-1 / 3, 0, 1]]
    )

    def _profile(self, squared: Array) -> Array:
        return _matern52(squared)


class _Smoothness(eqx.Module):
    """The field that comes before those of `Radial`."""

    nu: Float[Array, ""]


class Matern(Radial, _Smoothness):
    """The Matérn kernel of any smoothness `nu > 0`, which may be trained.

    With `z = sqrt(2 * nu) * |(x - y) / lengthscale|` and the modified Bessel function `K`, it is
    `variance * 2 ** (1 - nu) / gamma(nu) * z ** nu * K(nu, z)`; see section 4.2 of Rasmussen and
    Williams (2006). Its samples have each derivative of order below `nu`, and it tends to `RBF` as
    `nu` grows. `Matern12`, `Matern32` and `Matern52` are quicker, and get the Kalman filter.

    >>> from structops.kernels import Matern
    >>> print(f"{Matern(1.0, lengthscale=2.0)(0.0, 2.0):.4f}")
    0.4443
    """

    _smooth: ClassVar[bool] = False

    def __init__(
        self, nu: ArrayLike, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0
    ) -> None:
        super().__init__(lengthscale, variance)
        self.nu = hyperparameter("nu", nu)
        if not is_traced(given := unboxed(nu)) and not np.all(np.asarray(given) > 0):
            raise ValueError(f"nu must be above 0, but got {given}.")

    def _finest(self) -> Any:
        return super()._finest() if self.nu >= 0.5 else None  # Or its slope at 0 has no bound.

    def _profile(self, squared: Array) -> Array:
        return matern(self.nu, squared)


class RationalQuadratic(Radial):
    """The kernel `variance * (1 + r**2 / (2 * alpha)) ** -alpha`, `r = |(x - y) / lengthscale|`.

    It mixes RBF kernels of many lengthscales, and tends to `RBF` as `alpha` grows.

    >>> from structops.kernels import RationalQuadratic
    >>> print(f"{RationalQuadratic(lengthscale=2.0, alpha=1.0)(0.0, 2.0):.4f}")
    0.6667
    """

    alpha: Float[Array, ""]

    def __init__(
        self, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0, alpha: ArrayLike = 1.0
    ) -> None:
        super().__init__(lengthscale, variance)
        self.alpha = hyperparameter("alpha", alpha)

    def _profile(self, squared: Array) -> Array:
        return exp(-self.alpha * jnp.log1p(squared * (0.5 / self.alpha)))


class Periodic(Formula):
    """The kernel `variance * exp(-2 * sum((sin(pi * (x - y) / period) / lengthscale) ** 2))`.

    The sum is over the features. `lengthscale` and `period` are scalars, or have one entry a
    feature.

    >>> from structops.kernels import Periodic
    >>> print(f"{Periodic(period=7.0)(1.0, 15.0):.4f}")
    1.0000
    """

    lengthscale: Float[Array, "*d"]
    variance: Float[Array, ""]
    period: Float[Array, "*d"]

    _per_feature: ClassVar[tuple[str, ...]] = ("lengthscale", "period")
    _is_stationary: ClassVar[bool] = True

    def __init__(
        self, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0, period: ArrayLike = 1.0
    ) -> None:
        self.lengthscale = hyperparameter("lengthscale", lengthscale)
        self.variance = hyperparameter("variance", variance)
        self.period = hyperparameter("period", period)

    def _finest(self) -> Any:
        return abs(self.period).min() * abs(self.lengthscale).min() / (2 * jnp.pi)

    def _pair(self, x: Float[Array, " d"], y: Float[Array, " d"]) -> Float[Array, ""]:
        sines = jnp.sin(jnp.pi * (x - y) / self.period) / self.lengthscale
        return self.variance * exp(-2 * jnp.sum(sines**2))

    def _features(self, points: Float[Array, "d n"]) -> Float[Array, "f n"]:
        # On a circle it is the RBF kernel, with no sine for each pair.
        period, lengthscale = self.period.reshape(-1, 1), self.lengthscale.reshape(-1, 1)
        # The remainder is exact, however many turns there are; the derivative is that of `turns`.
        turns = points / period
        phase = jax.lax.stop_gradient(jnp.fmod(points, period) / period)
        angle = 2 * jnp.pi * (phase + (turns - jax.lax.stop_gradient(turns)))
        return jnp.vstack([jnp.cos(angle) / lengthscale, jnp.sin(angle) / lengthscale])

    def _tile(self, x: Float[Array, "f r"], y: Float[Array, "f c"], exact: bool) -> Array:
        squared = squared_distances(x, y, jnp.ones((), x.dtype), exact=exact, smooth=True)
        return self.variance * exp(-0.5 * squared)

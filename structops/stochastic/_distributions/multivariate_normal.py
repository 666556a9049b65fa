"""A normal distribution whose covariance is an operator."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from structops._core.arrays import broadcast_batches, result_dtype, usual_promotion
from structops.linalg import inv_quad_logdet, logdet, sqrt
from structops.operators import Operator, block_diag, psd
from structops.operators._algebra import check_square
from structops.operators._matrices.dense import as_operator
from structops.operators._ragged.kernel import RaggedKernel
from structops.ragged import Ragged
from structops.stochastic._checks import as_real, as_shape

_LOG_TWO_PI = math.log(2 * math.pi)


class MultivariateNormal(eqx.Module):
    """A normal vector whose covariance is any PSD operator or matrix, or a batch of them.

    `mean` is a scalar or `(..., n)`, and its leading axes broadcast against the covariance's batch.
    All methods follow the operator's structure. With a ragged kernel, values are `Ragged`, and
    `mean` is one too or a scalar.

    >>> import jax, jax.numpy as jnp, structops as so
    >>> from structops import stochastic as st
    >>> normal = st.MultivariateNormal(0.0, so.Identity(100_000))
    >>> normal.sample(jax.random.key(0)).shape
    (100000,)
    >>> round(float(normal.log_prob(jnp.zeros(100_000))))
    -91894
    >>> normal.variance.shape
    (100000,)
    """

    mean: Any
    """The mean, with a last axis of n unless the covariance is ragged."""
    covariance: Operator
    """The covariance, as an operator."""
    has_rsample: ClassVar[bool] = True

    def __init__(
        self,
        mean: Float[ArrayLike, "*#batch n"] | Ragged,
        covariance: Operator | Float[ArrayLike, "*#batch n n"],
    ) -> None:
        covariance = as_operator(covariance, "covariance")
        if isinstance(covariance, RaggedKernel):
            if not covariance.is_psd:
                raise ValueError(
                    "A ragged `covariance` must be known to be PSD, as `so.Kernel(k, x)` is, got "
                    f"{covariance!r}."
                )
            self.mean = mean if isinstance(mean, Ragged) else as_real(mean, "mean")
            self.covariance = covariance
            if shape := (
                self.mean.values.shape[1:] if isinstance(mean, Ragged) else self.mean.shape
            ):
                raise ValueError(
                    "With a ragged `covariance`, `mean` must be a scalar or a Ragged of scalars, "
                    f"got the shape {shape}."
                )
            return
        check_square(covariance, "MultivariateNormal")
        self.mean = as_real(mean, "mean")
        self.covariance = covariance if covariance.is_psd else psd(covariance)
        n = self._shape()[-1]
        self.mean = jnp.broadcast_to(self.mean, (*self.mean.shape[:-1], n))

    def _shape(self, y: Array | None = None) -> tuple[int, ...]:
        """The shape of a sample, broadcast against `y`."""
        n = self.covariance.matrix_shape[0]
        if self.mean.shape[-1:] not in [(), (1,), (n,)]:
            raise ValueError(f"`mean` must be a scalar or end in {n}, got shape {self.mean.shape}.")
        if y is not None and y.shape[-1:] != (n,):
            raise ValueError(f"`y` must end in an axis of {n}, got shape {y.shape}.")
        batches = {"mean": self.mean.shape[:-1], "covariance": self.covariance.batch_shape}
        return (*broadcast_batches(**batches, **({} if y is None else {"y": y.shape[:-1]})), n)

    @property
    def variance(self) -> Float[Array, "*batch n"] | Ragged:
        """The variance of each entry, in the shape of a sample: the covariance's diagonal."""
        diagonal = self.covariance.diagonal()
        return (
            diagonal if isinstance(diagonal, Ragged) else jnp.broadcast_to(diagonal, self._shape())
        )

    @usual_promotion()
    def sample(
        self, key: PRNGKeyArray, shape: int | Sequence[int] = ()
    ) -> Float[Array, "... n"] | Ragged:
        """`mean + so.sqrt(covariance) @ noise`, which is differentiable in both.

        The draws have leading axes of `shape`. In a `Ragged`, that is the shape of each element.
        """
        shape = as_shape(shape)
        if isinstance(self.covariance, RaggedKernel):
            layout = self.covariance.diagonal()
            noise = jax.random.normal(key, (layout.capacity, math.prod(shape)), layout.dtype)
            draws = layout.with_values(sqrt(block_diag(self.covariance)) @ noise)
            means = layout.with_values(jnp.zeros_like(layout.values)) + self.mean
            return draws.map(lambda draw, mean: (draw + mean).reshape(shape), means)
        dtype = result_dtype(self.covariance, self.mean)
        noise = jax.random.normal(key, (*shape, *self._shape()), dtype)
        columns = _Columns(noise.shape, self.covariance.batch_shape)
        return self.mean + columns.unpack(sqrt(self.covariance) @ columns.pack(noise))

    @usual_promotion()
    def entropy(self, key: PRNGKeyArray | None = None) -> Float[Array, "*batch"]:
        """The entropy of each vector or segment, in nats. `key` is that of `so.logdet`."""
        value = logdet(self.covariance, key=key)
        if isinstance(self.covariance, RaggedKernel):
            return (value + self.covariance.diagonal().lengths * (1 + _LOG_TWO_PI)) / 2
        *batch, n = self._shape()
        return jnp.broadcast_to((value + n * (1 + _LOG_TWO_PI)) / 2, batch)

    @usual_promotion()
    def log_prob(self, y: Any, key: PRNGKeyArray | None = None) -> Float[Array, "*batch"]:
        """The log-density of each vector of `y`, or of each segment.

        Without a `key` it is exact, or refuses where that would take too much memory. With one, a
        large covariance without structure gets the estimate of `so.inv_quad_logdet`.
        """
        quadratic, log_det, n = self._terms(y, key)
        return -0.5 * (quadratic + log_det + n * _LOG_TWO_PI)

    def _terms(self, y: Any, key: PRNGKeyArray | None) -> tuple[Array, Array, Array | int]:
        """The squared Mahalanobis distance of `y`, the log-determinant, and the dimension."""
        if isinstance(self.covariance, RaggedKernel):
            if not (isinstance(y, Ragged) and y.values.ndim == 1):
                raise TypeError(f"`y` must be a Ragged of scalars, as `covariance` is, got {y!r}.")
            return *inv_quad_logdet(self.covariance, y - self.mean, key=key), y.lengths
        y = as_real(y, "y")
        shape = self._shape(y)
        columns = _Columns(shape, self.covariance.batch_shape)
        residuals = columns.pack(jnp.broadcast_to(y - self.mean, shape))
        quadratic, log_det = inv_quad_logdet(self.covariance, residuals, key=key)
        return columns.unpack(quadratic[..., None, :])[..., 0], log_det, shape[-1]


class _Columns:
    """Vectors that share a covariance as the columns of one matrix, so it is factorised once."""

    def __init__(self, shape: tuple[int, ...], batch: tuple[int, ...]) -> None:
        padded = (1,) * (len(shape) - 1 - len(batch)) + batch
        self._shared = [axis for axis, size in enumerate(padded) if size == 1]
        self._ends = list(range(len(shape) - len(self._shared), len(shape)))
        self._batch, self._own = batch, [size for size in padded if size != 1]
        self._sizes = [shape[axis] for axis in self._shared]

    def pack(self, x: Float[Array, "... n"]) -> Float[Array, "*batch n columns"]:
        shape = (*self._batch, x.shape[-1], math.prod(self._sizes))
        return jnp.moveaxis(x, self._shared, self._ends).reshape(shape)

    def unpack(self, x: Float[Array, "*batch n columns"]) -> Float[Array, "... n"]:
        x = x.reshape(*self._own, x.shape[-2], *self._sizes)
        return jnp.moveaxis(x, self._ends, self._shared)

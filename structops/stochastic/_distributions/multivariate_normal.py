"""A normal distribution whose covariance or precision is an operator."""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from structops._core.arrays import broadcast_batches, result_dtype, usual_promotion
from structops.linalg import cholesky, factorize, inv, inv_quad_logdet, logdet, solve, sqrt
from structops.linalg._protocol import Solver, check_options, checked, compiled
from structops.operators import Operator, block_diag, psd
from structops.operators._algebra import check_square
from structops.operators._base import Symmetry, at_least, transpose
from structops.operators._batching.mapping import broadcast_map
from structops.operators._composites.kronecker import Kronecker, along_axes
from structops.operators._composites.scaled import is_diagonal, unscaled
from structops.operators._matrices.dense import Dense, as_operator
from structops.operators._ragged.kernel import RaggedKernel
from structops.operators._recognition.definite import with_definite_factors
from structops.operators._recognition.sparse import has_sparse_part
from structops.ragged import Ragged
from structops.stochastic._checks import as_real, as_shape

_LOG_TWO_PI = math.log(2 * math.pi)
_DENSE_ROWS = 2048  # Up to this size a draw takes a triangle, even if that must be formed.


class MultivariateNormal(eqx.Module):
    """A normal vector whose covariance or precision is any PSD operator or matrix, or a batch.

    `mean` is a scalar or `(..., n)`, and its leading axes broadcast against the covariance's batch.
    All methods follow the operator's structure. With a ragged kernel, values are `Ragged`, and
    `mean` is one too or a scalar.

    Give `precision`, the inverse of the covariance, for a Gaussian Markov random field (Rue and
    Held 2005). `solver` is that of its `so.logdet`, such as `so.SparseCholesky(precision)`.

    >>> import jax, jax.numpy as jnp, structops as so
    >>> from structops import stochastic as st
    >>> normal = st.MultivariateNormal(0.0, so.Identity(100_000))
    >>> normal.sample(jax.random.key(0)).shape
    (100000,)
    >>> round(float(normal.log_prob(jnp.zeros(100_000))))
    -91894
    >>> normal.variance.shape
    (100000,)
    >>> q = so.Banded([[2.0, 2.0], -1.0, -1.0], [0, 1, -1])
    >>> round(float(st.MultivariateNormal(0.0, precision=q).variance[0]), 3)
    0.667
    """

    mean: Any
    """The mean, with a last axis of n unless the covariance is ragged."""
    covariance: Any
    """The covariance as an operator, or `None` if the precision was given."""
    precision: Any = None
    """The precision as an operator, or `None` if the covariance was given."""
    _solver: Solver | None = eqx.field(static=True, default=None)
    has_rsample: ClassVar[bool] = True

    def __init__(
        self,
        mean: Float[ArrayLike, "*#batch n"] | Ragged,
        covariance: Operator | Float[ArrayLike, "*#batch n n"] | None = None,
        *,
        precision: Operator | Float[ArrayLike, "*#batch n n"] | None = None,
        solver: Solver | None = None,
    ) -> None:
        if (covariance is None) == (precision is None):
            given = "neither" if precision is None else "both"
            raise TypeError(f"Give one of `covariance` and `precision`, got {given}.")
        check_options(None, solver, "a normal distribution")
        if solver is not None and precision is None:
            raise TypeError(
                f"`solver` is only for a `precision`, got {solver!r} with a covariance."
            )
        if isinstance(precision, RaggedKernel):
            raise TypeError("`precision` cannot be a ragged kernel. Pass `so.block_diag` of it.")
        self.covariance, self.precision, self._solver = None, None, solver
        if covariance is not None:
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
        op = as_operator(precision, "precision") if covariance is None else covariance
        check_square(op, "MultivariateNormal")
        self.mean, op = as_real(mean, "mean"), op if op.is_psd else psd(op)
        self.covariance, self.precision = (op, None) if precision is None else (None, op)
        n = self._shape()[-1]
        self.mean = jnp.broadcast_to(self.mean, (*self.mean.shape[:-1], n))

    @property
    def _given(self) -> Operator:
        return self.covariance if self.precision is None else self.precision

    def _covariance(self) -> Operator:
        return (
            self.covariance if self.precision is None else inv(self.precision, solver=self._solver)
        )

    def _logdet(self, key: PRNGKeyArray | None = None) -> Float[Array, "*batch"]:
        """That of the covariance."""
        value = logdet(self._given, key=key, solver=self._solver)
        return value if self.precision is None else -value

    def _shape(self, y: Array | None = None) -> tuple[int, ...]:
        """The shape of a sample, broadcast against `y`."""
        n = self._given.matrix_shape[0]
        if self.mean.shape[-1:] not in [(), (1,), (n,)]:
            raise ValueError(f"`mean` must be a scalar or end in {n}, got shape {self.mean.shape}.")
        if y is not None and y.shape[-1:] != (n,):
            raise ValueError(f"`y` must end in an axis of {n}, got shape {y.shape}.")
        name = "covariance" if self.precision is None else "precision"
        batches = {"mean": self.mean.shape[:-1], name: self._given.batch_shape}
        return (*broadcast_batches(**batches, **({} if y is None else {"y": y.shape[:-1]})), n)

    @property
    def variance(self) -> Float[Array, "*batch n"] | Ragged:
        """The variance of each entry, in the shape of a sample: the covariance's diagonal."""
        diagonal = self._covariance().diagonal()
        return (
            diagonal if isinstance(diagonal, Ragged) else jnp.broadcast_to(diagonal, self._shape())
        )

    @usual_promotion()
    def sample(
        self, key: PRNGKeyArray, shape: int | Sequence[int] = ()
    ) -> Float[Array, "... n"] | Ragged:
        """`mean + so.sqrt(covariance) @ noise`, which is differentiable in both.

        With a precision, the noise is multiplied by the inverse of a root of that.
        The draws have leading axes of `shape`. In a `Ragged`, that is the shape of each element.
        """
        shape = as_shape(shape)
        if isinstance(self.covariance, RaggedKernel):
            layout = self.covariance.diagonal()
            noise = jax.random.normal(key, (layout.capacity, math.prod(shape)), layout.dtype)
            draws = layout.with_values(sqrt(block_diag(self.covariance)) @ noise)
            means = layout.with_values(jnp.zeros_like(layout.values)) + self.mean
            return draws.map(lambda draw, mean: (draw + mean).reshape(shape), means)
        dtype = result_dtype(self._given, self.mean)
        noise = jax.random.normal(key, (*shape, *self._shape()), dtype)
        columns = _Columns(noise.shape, self._given.batch_shape)
        if self.precision is None:
            return self.mean + columns.unpack(sqrt(self.covariance) @ columns.pack(noise))
        return self.mean + columns.unpack(_draws(self.precision, columns.pack(noise), self._solver))

    @usual_promotion()
    def entropy(self, key: PRNGKeyArray | None = None) -> Float[Array, "*batch"]:
        """The entropy of each vector or segment, in nats. `key` is that of `so.logdet`."""
        value = self._logdet(key)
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
        columns = _Columns(shape, self._given.batch_shape)
        residuals = columns.pack(jnp.broadcast_to(y - self.mean, shape))
        if self.precision is None:
            quadratic, log_det = inv_quad_logdet(self.covariance, residuals, key=key)
        else:
            quadratic = jnp.sum(residuals * (self.precision @ residuals), axis=-2)
            log_det = self._logdet(key)
        return columns.unpack(quadratic[..., None, :])[..., 0], log_det, shape[-1]


@compiled
def _draws(q: Operator, noise: Float[Array, "*batch n k"], solver: Solver | None) -> Array:
    return broadcast_map(functools.partial(_by_precision, solver=solver), q, noise, core_ndim=2)


def _by_precision(q: Operator, z: Float[Array, "n k"], solver: Solver | None) -> Array:
    """`R z`, for some `R` with `R Rᵀ = q⁻¹`."""
    core = unscaled(q := with_definite_factors(at_least(q, Symmetry.PSD)))
    if isinstance(core, Kronecker) and core.sizes(0) == core.sizes(1):
        first, *rest = core.factors
        factors = [first if core is q else q.scale * first, *rest]  # type: ignore[attr-defined]
        each = (functools.partial(_by_precision, f, solver=solver) for f in factors)
        return along_axes(dict(enumerate(each)), z, core.sizes(0))
    if has_sparse_part(q):
        factor = factorize(q, solver=solver, throw=False)._factor
        if (found := factor.inverse_root(z.astype(q.dtype))) is not None:
            return checked(*found).astype(z.dtype)
    if len(q) <= _DENSE_ROWS or is_diagonal(q) or isinstance(core, Dense):
        return solve(transpose(cholesky(q)), z)
    return solve(q, sqrt(q) @ z, solver=solver)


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

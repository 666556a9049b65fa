"""A Gaussian over an operator, for NumPyro."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from structops import linalg
from structops._core.arrays import as_float, broadcast_batches, result_dtype, usual_promotion
from structops.linalg._protocol import Solver, check_options
from structops.operators import psd
from structops.operators._algebra import check_square
from structops.operators._matrices.dense import as_operator


class Gaussian(Distribution):
    """See `to_numpyro`."""

    arg_constraints: ClassVar = {"loc": constraints.real_vector}
    support = constraints.real_vector
    reparametrized_params: ClassVar = ["loc"]
    pytree_data_fields = ("loc", "covariance", "_key")
    pytree_aux_fields = ("_solver", "_throw", "_ranks")

    def __init__(
        self, op: Any, loc: ArrayLike, key: PRNGKeyArray | None, solver: Solver | None, throw: bool
    ) -> None:
        op, loc = as_operator(op, "op"), as_float(loc, "loc")
        n = check_square(op, "to_numpyro")
        check_options(key, solver, "to_numpyro")
        if loc.ndim and loc.shape[-1] not in (1, n):
            raise ValueError(
                f"loc must be a scalar or have shape (..., {n}), for an operator of shape "
                f"{op.shape}, but got shape {loc.shape}."
            )
        batch = broadcast_batches(op=op.batch_shape, loc=loc.shape[:-1])
        self.loc = jnp.broadcast_to(loc.astype(result_dtype(op, loc)), (*batch, n))
        self.covariance = psd(op)
        self._key, self._solver, self._throw = key, solver, throw
        self._ranks = len(op.batch_shape), len(batch)
        super().__init__(batch, (n,))

    @property
    def _members(self) -> tuple[int, ...]:
        """The covariance's batch shape, as it lines up with the mean's.

        `vmap` and `scan` put their axes in front of both, and so before those of the mean alone.
        """
        shape, (own, full) = self.covariance.batch_shape, self._ranks
        mapped = max(len(shape) - own, 0)
        return (*shape[:mapped], *(1,) * (full - own), *shape[mapped:])

    def _as_columns(self, vectors: Array) -> tuple[Array, Callable[[Array], Array]]:
        """The axes along which the covariance is shared become columns, which share one pass.

        Also the inverse, for a result of shape `(*covariance.batch_shape, any, columns)`.
        """
        members = (1,) * (vectors.ndim - 1 - len(self._members)) + self._members
        shared = [axis for axis, size in enumerate(members) if size == 1]
        last = range(vectors.ndim - len(shared), vectors.ndim)
        moved = jnp.moveaxis(vectors, shared, last)
        *outer, n = moved.shape[: last.start]
        sizes = moved.shape[last.start :]
        back = lambda a: jnp.moveaxis(a.reshape(*outer, a.shape[-2], *sizes), last, shared)
        return moved.reshape(*self.covariance.batch_shape, n, math.prod(sizes)), back

    @usual_promotion()
    def log_prob(self, value: Float[ArrayLike, "... n"]) -> Float[Array, "..."]:
        value, (n,) = as_float(value, "value", 1), self.event_shape
        if value.shape[-1] != n:
            raise ValueError(f"value must have shape (..., {n}), but got {value.shape}.")
        columns, back = self._as_columns(value - self.loc)
        # Under `vmap` the key has become a batch, of which one serves.
        key = self._key
        if key is not None:
            typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
            key = key[(0,) * (key.ndim - (not typed))]
        inv_quad, logdet = linalg.inv_quad_logdet(
            self.covariance, columns, key=key, solver=self._solver, throw=self._throw
        )
        inv_quad, logdet = back(inv_quad[..., None, :])[..., 0], logdet.reshape(self._members)
        return -(inv_quad + logdet + n * math.log(2 * math.pi)) / 2

    @usual_promotion()
    def sample(
        self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()
    ) -> Float[Array, "... n"]:
        noise = jax.random.normal(key, (*sample_shape, *self.loc.shape), self.loc.dtype)
        solver = self._solver if isinstance(self._solver, linalg.CG) else None
        columns, back = self._as_columns(noise)
        return self.loc + back(linalg.sqrt(self.covariance, solver=solver) @ columns)

    def entropy(self) -> Float[Array, "*batch"]:
        return self.event_shape[0] / 2 - self.log_prob(self.loc)

    @property
    def mean(self) -> Float[Array, "*batch n"]:
        return self.loc

    mode = mean

    @property
    def variance(self) -> Float[Array, "*batch n"]:
        diagonal = self.covariance.diagonal().reshape(*self._members, *self.event_shape)
        return jnp.broadcast_to(diagonal, self.loc.shape)

    @property
    def covariance_matrix(self) -> Float[Array, "*batch n n"]:
        return self.covariance.to_dense().reshape(*self._members, *self.event_shape * 2)

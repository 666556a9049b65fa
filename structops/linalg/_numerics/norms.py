"""Tolerances, norms and levels of rounding."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from structops._core.folds import any_true, largest, rough_sum


class Tolerance(NamedTuple):
    """A solve iterates to the relative residual `aim`. One that stalls may stop at `limit`."""

    aim: float
    limit: float

    @staticmethod
    def of(rtol: float | None, dtype: Any, logdet: bool = False) -> "Tolerance":
        """The tolerance for a given `rtol`, which is strict, or the default for `dtype`.

        The default is looser for a log-determinant, whose error is quadratic in the residual.
        """
        if rtol is not None:
            return Tolerance(rtol, rtol)
        if dtype == jnp.float64:
            return Tolerance(1e-6 if logdet else 1e-12, 1e-4)
        return Tolerance(5e-3 if logdet else 1e-5, 1e-2)


Map = Callable[[Float[Array, "n k"]], Float[Array, "n k"]]


def column_scale(b: Float[Array, "n k"]) -> Float[Array, " k"]:
    """What to divide each column by so that its squares neither overflow nor vanish."""
    top = largest(jnp.abs(b), 0)
    # Division may become a product with the reciprocal, which must not be subnormal.
    return jnp.where(top > 0, jnp.minimum(top, jnp.finfo(b.dtype).max / 16), 1)


@jax.jit
def relative_norm(r: Float[Array, "n k"], b: Float[Array, "n k"]) -> Float[Array, " k"]:
    """`|r| / |b|` for each column, or `|r|` where `b` is zero."""
    scale = column_scale(b)
    unmet, size = (jnp.sqrt(rough_sum(jnp.square(v / scale[None]), 0)) for v in (r, b))
    return unmet / jnp.where(size > 0, size, 1)


def rounding_level(size: int, dtype: Any) -> float:
    """How far rounding moves the spectrum of a matrix of this size whose entries are about 1."""
    return (1 + math.sqrt(size)) * float(jnp.finfo(dtype).eps)


def probe(size: int, dtype: Any) -> Float[Array, " size"]:
    """A fixed vector that no natural structure is orthogonal to, with entries of about 1."""
    rng = np.random.default_rng(0)
    values = jnp.asarray(rng.uniform(0.5, 1.5, size) * rng.choice([-1, 1], size), dtype)
    # XLA takes seconds to fold the norms of a long constant.
    return jax.lax.optimization_barrier(values) if size > 2**14 else values


def non_finite(*arrays: Array) -> Bool[Array, ""]:
    return functools.reduce(jnp.logical_or, (any_true(~jnp.isfinite(a)) for a in arrays))


def largest_gain(matmul: Map, size: int, dtype: Any) -> Float[Array, ""]:
    """A lower bound on a symmetric matrix's norm, from a few steps of the power method."""

    def step(_: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        product = matmul(state[0])
        scale = column_scale(product)
        length = jnp.linalg.norm(product / scale)
        return product / scale / jnp.where(length > 0, length, 1), length * scale[0]

    start = probe(size, dtype)[:, None] + 0.25
    return jax.lax.fori_loop(0, 9, step, (start, jnp.zeros((), dtype)))[1]

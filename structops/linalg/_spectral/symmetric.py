"""The eigendecomposition and the square root of a stored symmetric matrix, with derivatives."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structops._core.arrays import own_settings
from structops.linalg import _lapack
from structops.linalg._factors.base import constant
from structops.linalg._factors.direct import grain, inspect, rounding_level
from structops.linalg._report import Report, Status, first_failure, non_finite
from structops.operators._base import Operator
from structops.operators._matrices.dense import Dense


class Eigen(NamedTuple):
    """Ascending eigenvalues and their vectors, as constants."""

    values: Float[Array, " n"]
    vectors: Float[Array, "n n"]
    status: Int[Array, ""]

    @staticmethod
    def of(a: Float[Array, "n n"], declared_symmetric: bool) -> "Eigen":
        a = constant(a)
        status = first_failure(
            (non_finite(a), Status.NON_FINITE),
            (inspect(a, declared_symmetric, lenient=True)[1], Status.NO_SYMMETRY),
        )
        return Eigen(*_lapack.eigh(jnp.where(status == 0, a, 0)), status)

    def root_status(self, a: Float[Array, "n n"]) -> Int[Array, ""]:
        """Whether `a`, whose decomposition this is, has a real root.

        A difference, such as a posterior covariance, keeps the rounding of its larger terms.
        """
        a, top = constant(a), jnp.max(jnp.abs(self.values))
        inherited = 4 * (
            len(a) * grain(a) + jnp.minimum(jnp.linalg.norm(a - a.T), 100 * len(a) * grain(a))
        )
        status = root_status(self.values + jnp.minimum(inherited, top / 4), len(a))
        return jnp.where(self.status != 0, self.status, status)


class Spectrum(NamedTuple):
    """`vectors @ diag(values) @ vectors.T`, with the values in any order."""

    values: Float[Array, " n"]
    vectors: Operator
    report: Report
    as_array: bool = False  # Whether `so.eigh` returns the vectors as an array whenever they fit.


def dense_spectrum(a: Float[Array, "n n"], declared_symmetric: bool) -> Spectrum:
    eigen = Eigen.of(a, declared_symmetric)
    values, vectors = dense_eigh(a, eigen.values, eigen.vectors)
    return Spectrum(values, Dense(vectors), Report.exact(eigen.status, a.dtype))


def is_indefinite(values: Float[Array, "..."], size: int) -> Bool[Array, ""]:
    """Whether an eigenvalue of a matrix of this size is more negative than rounding explains."""
    return jnp.min(values) < -10 * rounding_level(size, values.dtype) * jnp.max(jnp.abs(values))


def root_status(values: Float[Array, "..."], size: int) -> Int[Array, ""]:
    """Whether a matrix with these eigenvalues has a real root."""
    return first_failure(
        (non_finite(values), Status.NON_FINITE), (is_indefinite(values, size), Status.INDEFINITE)
    )


def clipped_sqrt(x: Array) -> Array:
    """The root of the positive part of `x`, whose slope at 0 counts as 0.

    A gradient of NaN, as from a failed check, passes through `x - x` as it would not through 0.
    """
    return jnp.where(x <= 0, x - x, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def reciprocal(x: Array, least: Any = 0) -> Array:
    """`1 / x`, or 0 where `|x|` is not above `least`."""
    small = jnp.abs(x) <= least
    return jnp.where(small, 0, 1 / jnp.where(small, 1, x))


def dense_root(a: Float[Array, "n n"], eigen: Eigen) -> Float[Array, "n n"]:
    """The PSD root of `a`.

    An eigenvalue within the rounding of the entries that make it up counts as 0 in the root, and
    as that rounding in the derivative, which so stays finite.
    """
    values, vectors, _ = eigen
    noise = jnp.finfo(a.dtype).eps * (jnp.abs(jnp.diagonal(constant(a))) @ vectors**2)
    root = (vectors * jnp.sqrt(jnp.where(values > noise, values, 0))) @ vectors.T
    return known_root(a, (root + root.T) / 2, vectors, jnp.sqrt(jnp.maximum(values, noise)))


@jax.custom_jvp
def known_root(a: Array, root: Array, vectors: Array, roots: Array) -> Array:
    """`root`, whose eigenvalues are `roots`, with the derivatives of the root of `a`.

    They solve `root @ d + d @ root = da`, which divides by sums of eigenvalues, not differences.
    """
    return root


@known_root.defjvp
def _known_root_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    root, (vectors, roots), d_a = known_root(*primals), constant(primals[2:]), tangents[0]
    weights = reciprocal(roots[:, None] + roots[None])

    def solve(_: Any, b: Array) -> Array:
        return vectors @ (weights * (vectors.T @ b @ vectors)) @ vectors.T

    with own_settings():
        sylvester = lambda d: root @ d + d @ root
        return root, jax.lax.custom_linear_solve(
            sylvester, (d_a + d_a.T) / 2, solve, symmetric=True
        )


@jax.custom_jvp
def dense_eigh(a: Array, values: Array, vectors: Array) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of `a`, with their derivatives.

    Eigenvalues that agree to rounding count as one, whose vectors do not turn among themselves.
    """
    return values, vectors


@dense_eigh.defjvp
def _dense_eigh_jvp(primals: Any, tangents: Any) -> Any:
    (values, vectors), d_a = dense_eigh(*primals), tangents[0]
    noise = 4 * rounding_level(len(values), values.dtype) * jnp.max(jnp.abs(values))
    with own_settings():
        change = vectors.T @ ((d_a + d_a.T) / 2) @ vectors
        turn = vectors @ (reciprocal(values - values[:, None], noise) * change)
    return (values, vectors), (jnp.diagonal(change), turn)

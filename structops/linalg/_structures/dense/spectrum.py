"""The eigendecomposition and the square root of a stored symmetric matrix, with derivatives."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from structops._core.derivatives import constant
from structops.linalg._numerics import lapack
from structops.linalg._numerics.dense import flaws, grain, known_root
from structops.linalg._numerics.eigenvectors import Ties, dense_eigh, undefined, watched
from structops.linalg._numerics.norms import non_finite
from structops.linalg._protocol.plan import Made, Plan, Rule, Spectrum, of_type
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._protocol.view import Difference, View
from structops.linalg._safeguards.verdicts import root_status
from structops.operators._base import Operator
from structops.operators._composites.scaled import diagonal_values
from structops.operators._composites.sum import split_diagonal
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
            (flaws(a, declared_symmetric, lenient=True)[1], Status.NOT_SYMMETRIC),
        )
        return Eigen(*lapack.eigh(jnp.where(status == 0, a, 0)), status)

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


def padded(a: Float[Array, "n n"], real: Bool[Array, " n"]) -> Float[Array, "n n"]:
    """The padding's eigenvalues now lie above Gershgorin's bound, so they come last."""
    bound = 2 * jnp.abs(constant(a)).sum(1).max()
    return a + jnp.diag(jnp.where(real, 0, jnp.where(bound > 0, bound, 1)))


def dense_spectrum(a: Float[Array, "n n"], declared_symmetric: bool, ties: Ties) -> Spectrum:
    eigen = Eigen.of(a, declared_symmetric)
    values, vectors = dense_eigh(ties, a, eigen.values, eigen.vectors)
    return Spectrum(values, Dense(vectors), Report.exact(eigen.status, a.dtype))


def dense_root(a: Float[Array, "n n"], eigen: Eigen) -> Float[Array, "n n"]:
    """The PSD root of `a`.

    An eigenvalue within the rounding of the entries that make it up counts as 0 in the root, and
    as that rounding in the derivative, which so stays finite along changes that keep the rank.
    """
    noise = _noise(a, eigen)
    return _root_above(noise, a, eigen.values, eigen.vectors, eigen.values <= noise)


def _noise(a: Float[Array, "n n"], eigen: Eigen) -> Float[Array, " n"]:
    limits = jnp.finfo(a.dtype)
    own = limits.eps * (jnp.abs(jnp.diagonal(constant(a))) @ eigen.vectors**2)
    return jnp.where(own > 0, own, jnp.maximum(limits.eps**2 * eigen.values[-1], limits.tiny))


def _root_above(noise: Array, a: Array, values: Array, vectors: Array, null: Array) -> Array:
    root = (vectors * jnp.sqrt(jnp.where(values > noise, values, 0))[None]) @ vectors.T
    return known_root(a, (root + root.T) / 2, vectors, jnp.sqrt(jnp.maximum(values, noise)), null)


def formed_root(op: Operator, dtype: np.dtype) -> tuple[Float[Array, "n n"], Report]:
    a = op._dense().astype(dtype)
    eigen = Eigen.of(a, op.is_symmetric)
    steep = unless_shift_varies(op, jnp.any(eigen.values <= _noise(a, eigen)), dtype)
    return dense_root(a, eigen) * (1 + steep), Report.exact(eigen.root_status(a), dtype)


def unless_shift_varies(
    op: Operator, singular: Bool[Array, ""], dtype: np.dtype
) -> Float[Array, ""] | int:
    """Zero. Its derivative is NaN in a constant diagonal of 0 on a `singular` matrix."""
    last = split_diagonal(op)[1]
    if last is None or (shift := diagonal_values(last)).ndim:
        return 0
    return watched(undefined, shift.astype(dtype), singular & (shift == 0))


def _root_of_difference(view: View, plan: Plan) -> Made | None:
    """Its rounding moves eigenvalues both ways, and the most negative one shows how far.

    Positive ones as small are left out too, since they would add to every variance.
    """
    if plan.solver is not None or not view.core.is_formed:
        return None
    a = view.op._dense().astype(plan.dtype)
    scale = constant(jnp.abs(view.scale * view.core.cancelled).astype(plan.dtype))
    values, vectors, status = Eigen.of(a, True)
    floor = jnp.maximum(-values[0], jnp.finfo(a.dtype).eps * jnp.abs(values[-1]) / len(a))
    report = Report.exact(root_status(jnp.append(values, scale), len(a)), a.dtype).after(status)
    return Dense(_root_above(floor, a, values, vectors, jnp.zeros(len(a), bool))), report


DIFFERENCE_RULE = Rule(of_type(Difference), root=_root_of_difference)

"""What a kernel gives to get the Kalman filter."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from structops.kernels._base import Formula


@dataclasses.dataclass(frozen=True)
class Kind:
    """All that is known of a kernel's state before its values are.

    `A - I` is the sum of the Kronecker products of each matrix of `basis` with its coefficient,
    which is a scalar or has the shape `(order, order)`. The first matrix is the identity.
    """

    name: str
    basis: tuple[tuple[tuple[float, ...], ...], ...]
    order: int = 1
    decays: bool = True  # Whether any noise enters the state as time passes.

    @staticmethod
    def of(name: str, basis: Any, **options: Any) -> "Kind":
        matrices = (tuple(map(tuple, np.asarray(matrix, float).tolist())) for matrix in basis)
        return Kind(name, tuple(matrices), **options)

    def __repr__(self) -> str:
        return self.name  # A saved file records it.

    @property
    def size(self) -> int:
        return len(self.basis[0]) * self.order


class Markov(Formula):
    """A kernel that on one feature is `variance * A(gap)[0, 0]`, where `A(a + b) = A(a) A(b)`.

    Its state has the covariance `variance * I`, and is multiplied by `A` over a gap. A subclass
    has a `_kind`, and gives the coefficients of `A - I`, which keeps its digits at a short gap.
    """

    _is_stationary: ClassVar[bool] = True

    @abc.abstractmethod
    def _moves(self, gap: Float[Array, "*points"]) -> list[Array]:
        """The coefficients. The two axes of a matrix come before the last axis of `gap`."""

    def _kink(self) -> Float[Array, ""] | None:
        """The correlation's slope just after 0, or `None` if that is known to be 0."""
        return None

    def _whitened(self) -> tuple[Any, Float[Array, ""], tuple[Bool[Array, ""], ...]]:
        """What has `_kind`, `_moves` and `_kink`; the variance; and whether `A` may ever expand."""
        return self, self.variance, ()  # type: ignore[attr-defined]


def eliminated(a: Float[Array, "d d"]) -> tuple[Array, Float[Array, " d"], Array]:
    """`L`, `D` and `L⁻¹`, where a symmetric `a`, with a few roundings added, is `L D Lᵀ`.

    It has no derivative. Where `a` is positive semidefinite, no entry of `D` is negative.
    """
    a, d = jax.lax.stop_gradient(a), len(a)
    index, eye = jnp.arange(d), jnp.eye(d, dtype=a.dtype)
    a += 4 * d * jnp.finfo(a.dtype).eps * jnp.abs(a) * eye

    def step(rows: Array, j: Array) -> tuple[Array, tuple[Array, Array]]:
        pivot, column = rows[j, j], jnp.where(index > j, rows[:, j], 0)
        pivot = jnp.where((pivot == 0) & (column != 0).any(), -jnp.abs(column).max(), pivot)
        column /= jnp.where(pivot == 0, 1, pivot)
        return rows - jnp.outer(column, rows[j]), (column, pivot)

    rows, (columns, pivots) = jax.lax.scan(step, jnp.hstack([a, eye]), index)
    return eye + columns.T, pivots, rows[:, d:]

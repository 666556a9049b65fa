"""The sparse matrix `B` that takes from each variable what its neighbours predict of it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

_Columns = Float[Array, "n k"]


class Innovations(NamedTuple):
    """`(B v)[i] = v[i] - weights[:, i] @ v[indices[:, i]]`, without the indices that are -1.

    Neighbours come before their variable in `order`, so in that order `B` is a unit triangle.
    """

    order: Int[Array, " n"]
    indices: Int[Array, "m n"]
    weights: Float[Array, "m n"]

    def times(self, v: _Columns, transposed: bool = False) -> _Columns:
        """`B v` or `Bᵀ v`, a neighbour at a time, so that nothing of size n m k is held."""

        def step(total: Array, given: tuple[Array, Array]) -> tuple[Array, None]:
            index, weight = given[0], given[1][:, None]
            if transposed:
                return _add(total, index, -weight * v), None
            return total - weight * _get(v, index), None

        given = self.indices, self.weights.astype(v.dtype)
        return lax.scan(jax.checkpoint(step, prevent_cse=False), v, given)[0]

    def solve(self, v: _Columns, transposed: bool = False) -> _Columns:
        """`B⁻¹ v` or `B⁻ᵀ v`, with implicit derivatives."""
        fixed = self._replace(weights=lax.stop_gradient(self.weights))
        return lax.custom_linear_solve(
            lambda x: self.times(x, transposed),
            v,
            lambda _, b: fixed.substitute(b, transposed),
            lambda _, b: fixed.substitute(b, not transposed),
        )

    def substitute(self, v: _Columns, transposed: bool = False) -> _Columns:
        """`solve` for constants: a variable at a time."""
        if not self.indices.size:
            return v

        def step(x: Array, given: tuple[Array, Array, Array]) -> tuple[Array, None]:
            i, index, weight = given
            if transposed:
                return _add(x, index, weight[:, None] * x[i]), None
            row = x[i] + jnp.sum(weight[:, None] * _get(x, index), axis=0)
            return lax.dynamic_update_index_in_dim(x, row, i, 0), None

        given = self.order, self.indices.T[self.order], self.weights.T[self.order].astype(v.dtype)
        return lax.scan(step, v, given, reverse=transposed)[0]


def _get(v: Array, index: Array) -> Array:
    return jnp.where(index[:, None] < 0, 0, v.at[index].get(mode="clip"))


def _add(v: Array, index: Array, rows: Array) -> Array:
    return v.at[index].add(rows, mode="drop", wrap_negative_indices=False)

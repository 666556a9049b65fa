"""A tile's products with single vectors, rewritten in the forms that XLA's CPU compiler does well.

JAX 0.10 computes the tile inside such a product, which is ideal for one product and wasteful for
two. Later versions store the tile, and multiply it in a loop that is not vectorised.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from structops._core.tracing.jaxprs import bind, live_equations
from structops._core.tracing.nested import run_changed
from structops.kernels._engine.exp import in_one_piece

_FUSES = jax.__version_info__ < (0, 11)


def with_quick_matvecs(function: Any, *parts: Any) -> Callable[..., Any]:
    """The jitted `function`, for arguments of the types `parts`."""
    closed = function.trace(*parts).jaxpr
    live = live_equations(closed.jaxpr)
    products = [(eqn, side) for eqn in live if (side := _matrix_side(eqn)) is not None]
    sides = {id(eqn): side for eqn, side in products}
    uses = collections.Counter(eqn.invars[side] for eqn, side in products)

    def apply(eqn: Any, args: Sequence[Array]) -> list[Array]:
        if (side := sides.get(id(eqn))) is None:
            return bind(eqn, args)
        if uses[eqn.invars[side]] > 1:
            return [_with_two_columns(eqn, side, args)]
        return bind(eqn, args) if _FUSES else [_as_sum(eqn, side, args)]

    rewritten = lambda *args: run_changed(closed, args, lambda _: False, apply=apply)
    return rewritten if products else function


def _matrix_side(eqn: Any) -> int | None:
    """Which operand is the matrix, if this is the product of a real matrix and one vector."""
    if eqn.primitive.name != "dot_general":
        return None
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if batch or len(summed) != 1 or any(a.dtype != avals[2].dtype for a in avals):
        return None
    length = avals[0].shape[summed[0]]
    for side in (0, 1):
        if avals[side].ndim == 2 and avals[side].size > avals[1 - side].size == length > 1:
            return side if avals[2].dtype.kind == "f" else None
    return None


def _with_two_columns(eqn: Any, side: int, args: Sequence[Array]) -> Array:
    """A library multiplies two columns, from a tile that is computed once."""
    vector, axis = args[1 - side].ravel(), eqn.params["dimension_numbers"][0][side][0]
    if axis:
        out = jnp.matmul(args[side], jnp.pad(vector[:, None], ((0, 0), (0, 1))))[:, 0]
    else:
        out = jnp.matmul(jnp.pad(vector[None], ((0, 1), (0, 0))), args[side])[0]
    return out.reshape(eqn.outvars[0].aval.shape)


def _as_sum(eqn: Any, side: int, args: Sequence[Array]) -> Array:
    axis = eqn.params["dimension_numbers"][0][side][0]
    terms = args[side] * jnp.expand_dims(args[1 - side].ravel(), 1 - axis)
    return in_one_piece(terms).sum(axis).reshape(eqn.outvars[0].aval.shape)

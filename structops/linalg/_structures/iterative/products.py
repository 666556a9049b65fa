"""What an iteration's products cost, and how to make many of them quicker."""

import math
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from structops.linalg._protocol.factor import Factor
from structops.operators._base import Operator, symmetry, with_symmetry
from structops.operators._composites.scaled import unscale
from structops.operators._composites.sum import split_diagonal
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.derivative import linearized
from structops.operators._matrices.kernel import Kernel
from structops.operators._matrices.sparse import Sparse, summed_at, unchecked_sparse

_HANDS = 8
_MANY_ENTRIES = 1000


def has_full_products(op: Operator) -> bool:
    """Whether a product computes or reads about all the entries, once for all its columns."""
    is_full = lambda part: isinstance(part, Kernel | Dense)
    parts = filter(is_full, jax.tree.leaves(op, is_leaf=is_full))
    return 16 * sum(math.prod(part.shape) for part in parts) >= math.prod(op.shape)


def gershgorin_ends(op: Operator) -> Float[Array, "2 2"] | None:
    """Two values that a sparse symmetric spectrum reaches, and two that it lies within."""
    pairs = [unscale(term) for term in split_diagonal(op)[0]]
    if not pairs or not all(isinstance(part, Sparse) for _, part in pairs):
        return None
    d, ones = op._diagonal(), jnp.ones((len(op), 1), op.dtype)
    radii = jnp.zeros_like(d)
    for scale, part in cast(Any, pairs):
        sizes = jnp.where(part.rows == part.columns, 0, jnp.abs(scale * part.values))
        radii += summed_at(d.shape, sizes.astype(d.dtype), part.rows)
    quotients = jnp.append(d, op._matmul(ones).mean())
    return jnp.array([[quotients.min(), quotients.max()], [(d - radii).min(), (d + radii).max()]])


def for_many_products(op: Operator) -> Operator:
    """`op`, with its derivatives linearised and the entries of its sparse parts dealt out.

    Neighbours then differ in row: on a CPU a sum must wait for the last one that went to the same
    place. The positions become unsigned too, which spares each product a look for negative ones.
    """

    def deal(a: Array) -> Array:
        even = len(a) // _HANDS * _HANDS
        return jnp.concatenate([a[:even].reshape(_HANDS, -1).T.ravel(), a[even:]])

    def dealt(part: Any) -> Any:
        if not isinstance(part, Sparse) or part.batch_shape or len(part.values) < _MANY_ENTRIES:
            return part
        rows, columns = (deal(a).astype(jnp.uint32) for a in (part.rows, part.columns))
        found = unchecked_sparse(deal(part.values), rows, columns, part.matrix_shape)
        return with_symmetry(found, symmetry(part))

    return jax.tree.map(
        dealt, linearized(op), is_leaf=lambda part: isinstance(part, Sparse | Factor)
    )

"""Many small submatrices of a symmetric operator, each as its upper triangle, packed by rows."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from structops._core.arrays import own_settings, promoted, weakly_typed
from structops._core.tiles import Bound, Tiling, tiled
from structops.kernels._engine.distance import FEW_FEATURES
from structops.kernels._engine.exp import in_one_piece
from structops.kernels._engine.products import pairs
from structops.operators._base import Operator
from structops.operators._composites.scaled import Scaled, diagonal_values, is_diagonal
from structops.operators._composites.sum import Sum
from structops.operators._matrices.kernel import Kernel
from structops.operators._sharding.devices import with_mesh

_HYPERPARAMETERS = 32  # A kernel's leaf up to this size is taken for one.


def triangles(op: Operator, index: Int[Array, "s c"]) -> Float[Array, "t c"]:
    """The packed submatrix of the symmetric `op` on each column of distinct positions."""
    (size, count), dtype = index.shape, promoted(op.dtype, jnp.float32)
    # In a loop, reverse mode drops a kernel's own derivative rules. A primitive keeps them.
    leaves, tree = jax.tree.flatten(with_mesh(op, None))
    weak = tuple(getattr(leaf, "weak_type", False) for leaf in leaves)
    result = jax.ShapeDtypeStruct((size * (size + 1) // 2, count), dtype)
    function = Bound(_triangles, tree, weak, dtype)
    tiling = Tiling(function, (None,) * (1 + len(leaves)), (None,), (result,))
    return tiled(tiling, index, *leaves)[0]


def _triangles(tree: Any, weak: Any, dtype: Any, index: Array, *leaves: Array) -> list[Array]:
    typed = [weakly_typed(x) if is_weak else x for x, is_weak in zip(leaves, weak, strict=True)]
    with own_settings():
        return [_packed(jax.tree.unflatten(tree, typed), index).astype(dtype)]


def _spread(part: np.ndarray, points: Shaped[Array, "s ... c"]) -> Shaped[Array, "t 1 ... c"]:
    """`points[part]`, a feature at a time, since JAX 0.12 doesn't vectorise a gather's slices."""
    if points.ndim != 3 or not 1 < points.shape[1] <= FEW_FEATURES:
        return points[part][:, None]
    return jnp.stack([feature[part] for feature in jnp.unstack(points, axis=1)], axis=1)[:, None]


def _packed(op: Operator, index: Int[Array, "s c"]) -> Float[Array, "t c"]:
    """A kernel gathers each point once and not once an entry, which is several times quicker."""
    rows, columns = np.triu_indices(len(index))
    shape = len(rows), index.shape[1]
    if isinstance(op, Sum):
        return jnp.asarray(sum(_packed(term, index) for term in op.terms))
    if is_diagonal(op):
        values = diagonal_values(op)
        values = values[index][rows] if values.ndim else jnp.broadcast_to(values, shape)
        return jnp.where((rows == columns)[:, None], values, 0)
    if isinstance(op, Scaled):
        return op.scale * _packed(op.op, index)
    if type(op) is not Kernel or op.y is not None or op._block is not None:
        return op._entries(index[rows].ravel(), index[columns].ravel()).reshape(shape)

    points = jax.tree.map(lambda x: jnp.moveaxis(x[index], 1, -1), op.x)
    # Only a branch stops XLA from fusing the two gathers, which would leave no vector arithmetic.
    zeros = lambda: jax.tree.map(jnp.zeros_like, points)
    kept = jax.lax.cond(index[-1, 0] >= 0, lambda: points, zeros)
    a, b = (jax.tree.map(functools.partial(_spread, part), kept) for part in (rows, columns))
    # Each entry gets its own copy of a hyperparameter. Otherwise the gradient is a sum over axes
    # of length 1, which XLA runs fifty times slower.
    small = lambda x: eqx.is_inexact_array(x) and 0 < x.size <= _HYPERPARAMETERS
    spread = lambda x: in_one_piece(jnp.broadcast_to(x[..., None, None], x.shape + shape))
    own, shared = eqx.partition(op.k, small)
    entry = lambda own, a, b: pairs(eqx.combine(own, shared), a, b)[0]
    return jax.vmap(jax.vmap(entry, -1), (-2, 0, 0))(jax.tree.map(spread, own), a, b)

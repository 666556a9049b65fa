"""Small blocks of different sizes, padded with the identity so that they share one factorisation.

A program grows with the number of groups in a block-diagonal, and every size is a group. Padding a
kernel's points, and not its matrix, lets the blocks share the code that computes their entries too.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structops.operators._base import Operator, from_fields, symmetry, with_symmetry
from structops.operators._composites.scaled import diagonal_values, unscale
from structops.operators._composites.sum import split_diagonal
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.kernel import Kernel


class _Parts(NamedTuple):
    """One block as the sum of scaled kernels, a matrix and a diagonal, any of which may be absent.

    Only the last three fields have the block's size.
    """

    kernels: list[tuple[Array, Any]]  # Each has its scale, and lacks its points.
    constant: Array | None
    points: list[dict[str, Any]]
    diagonal: Array | None
    matrix: Array | None


def padded_blocks(groups: Sequence[Operator], dtype: np.dtype) -> tuple[Operator, list[int]]:
    """One batch of the members of `groups`, padded to the largest, and the order of the groups."""
    size = max(group.matrix_shape[0] for group in groups)
    parts = [jax.vmap(_parts)(group) for group in groups]
    kinds: dict[Hashable, list[int]] = {}
    for g, part in enumerate(parts):
        kinds.setdefault(_kind(part), []).append(g)
    matrices = [
        _matrices([parts[g] for g in like], [groups[g].shape[:2] for g in like], size, dtype)
        for like in kinds.values()
    ]
    level = symmetry(*groups)
    batch = jax.vmap(lambda a: with_symmetry(Dense(a), level))(jnp.concatenate(matrices))
    return batch, [g for like in kinds.values() for g in like]


def _parts(op: Operator) -> _Parts:
    terms, diagonal = split_diagonal(op)
    kernels, points, matrix = [], [], None
    for term in terms:
        scale, core = unscale(term)
        own = {"x": core.x, "y": core.y} if isinstance(core, Kernel) else None
        if own is not None and all(len(field) == len(op) for field in jax.tree.leaves(own)):
            kernels.append((scale, from_fields(Kernel, vars(core) | dict.fromkeys(own))))
            points.append(own)
        else:
            matrix = term._dense() if matrix is None else matrix + term._dense()
    values = None if diagonal is None else diagonal_values(diagonal)
    if values is not None and values.ndim:
        return _Parts(kernels, None, points, values, matrix)
    return _Parts(kernels, values, points, None, matrix)


def _kind(parts: _Parts) -> Hashable:
    """What the parts of groups must have in common to be stacked, once they are padded."""
    types = lambda tree, axes: tuple((x.shape[axes:], x.dtype) for x in jax.tree.leaves(tree))
    return jax.tree.structure(parts), types(parts[:2], 1), types(parts[2:4], 2), types(parts[4], 3)


def _matrices(
    parts: Sequence[_Parts], shapes: Sequence[tuple[int, ...]], size: int, dtype: np.dtype
) -> Float[Array, "members size size"]:
    """The padded matrices of groups of one kind. `shapes` has their members and their rows."""
    lengths = np.concatenate([np.full(count, n) for count, n in shapes])
    real = np.arange(size) < lengths[:, None]
    # Beyond its edge a block sees its first point, where its kernel is known to be defined.
    index = (np.cumsum(lengths) - lengths)[:, None] + np.arange(size) * real

    def by_row(*leaves: Array) -> Array:
        return jnp.concatenate([jax.lax.collapse(leaf, 0, 2) for leaf in leaves])[index]

    def square(*leaves: Array) -> Array:
        return jnp.concatenate(
            [jnp.pad(a, [(0, 0), *[(0, size - a.shape[1])] * 2]) for a in leaves]
        )

    def join(fn: Any, fields: slice) -> Any:
        return jax.tree.map(fn, *(part[fields] for part in parts))

    def one(block: _Parts, length: Array) -> Array:
        a = jnp.zeros((size, size), dtype) if block.matrix is None else block.matrix.astype(dtype)
        for (scale, kernel), points in zip(block.kernels, block.points, strict=True):
            entries = from_fields(Kernel, vars(kernel) | points)._dense()
            a += scale.astype(dtype) * entries.astype(dtype)
        i, j = (jax.lax.broadcasted_iota(jnp.int32, a.shape, axis) for axis in (0, 1))
        for values in (block.constant, block.diagonal):
            a = a if values is None else a + jnp.where(i == j, values[..., None].astype(dtype), 0)
        return jnp.where((i < length) & (j < length), a, (i == j).astype(dtype))

    shared = join(lambda *leaves: jnp.concatenate(leaves), slice(2))
    stacked = _Parts(*shared, *join(by_row, slice(2, 4)), *join(square, slice(4, 5)))
    return jax.vmap(one)(stacked, jnp.asarray(lengths, jnp.int32))

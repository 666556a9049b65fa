"""A kernel on two sets of points, as arrays and a function that makes a tile of entries of them."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from structops._core.tiles import Bound, sealed, tiled
from structops._core.tracing.closure import Hoisted
from structops.kernels._base import Combination, Constant, On
from structops.kernels._choice import choose
from structops.kernels._engine import function as _function
from structops.kernels._engine.loop import Axes, MatrixTiling, NearTiling
from structops.kernels._engine.prepare import Flipped, block_shape
from structops.kernels._points import Points, count


class Matrix(NamedTuple):
    """`entries(shared, rows, columns)` is a tile, given the same part of `rows` and `columns`.

    All three are pytrees. The last axis of each array in `rows` and `columns` runs over points.
    A tile has the shape `(r, c)`, or `(p, q, r, c)` if the kernel returns a matrix.
    """

    entries: Callable[..., Array]
    shared: Any
    rows: Any
    columns: Any


def describe(k: Any, x: Points, y: Points, dtype: np.dtype, *, exact: bool) -> Matrix:
    """The matrix of a prepared kernel, in `dtype`. With `exact`, no distance may cancel."""
    matrix = _describe(k, x, y, dtype, exact)
    # An array without features still tells each tile its size.
    rows = matrix.rows, jnp.zeros((0, count(x)), bool)
    columns = matrix.columns, jnp.zeros((0, count(y)), bool)
    return Matrix(Bound(_full_tile, matrix.entries, dtype), matrix.shared, rows, columns)


def is_symmetric(k: Any) -> bool:
    """Whether `k(a, b)` is known to equal `k(b, a)`."""
    if block_shape(k):
        return False
    if isinstance(k, Combination):
        return is_symmetric(k.left) and is_symmetric(k.right)
    if isinstance(k, Flipped):
        return is_symmetric(k.function)
    return not isinstance(k, Hoisted) or _function.is_radial(k.program)


def sum_tiles(
    matrix: Matrix,
    function: Callable[..., Sequence[Array]],
    weights: Sequence[tuple[Array, Axes]],
    outputs: Sequence[tuple[jax.ShapeDtypeStruct, Axes]],
    cover: Literal["grid", "rows", "triangle"] = "grid",
    stride: int = 1,
    near: Sequence[Array] = (),
) -> list[Array]:
    """The sums of `function(tile, *parts of the weights)` over the tiles of `matrix`.

    `near` holds the first inputs of a `NearTiling`, if far tiles may be left out.
    """
    leaves, tree = jax.tree.flatten(matrix[1:])
    axes = [
        axes
        for part, axes in zip(matrix[1:], (Axes(), Axes(row=-1), Axes(column=-1)), strict=True)
        for _ in jax.tree.leaves(part)
    ]
    tiling = (NearTiling if near else MatrixTiling)(
        function=Bound(_of_tile, function, matrix.entries, tree, len(near)),
        shape=(matrix.rows[1].shape[1], matrix.columns[1].shape[1]),
        inputs=(*[Axes()] * len(near), *axes, *(axes for _, axes in weights)),
        weights=(False,) * (len(near) + len(leaves)) + (True,) * len(weights),
        outputs=tuple(axes for _, axes in outputs),
        results=tuple(result for result, _ in outputs),
        cover=cover,
        stride=stride,
    )
    return tiled(tiling, *near, *leaves, *(weight for weight, _ in weights))


def diagonal(matrix: Matrix) -> Array:
    """The entries of a square `matrix` whose row and column agree."""
    leaves, tree = jax.tree.flatten(matrix[1:])
    return sealed(Bound(_diagonal, matrix.entries, tree), *leaves)[0]


def _diagonal(entries: Callable[..., Array], tree: Any, *leaves: Array) -> list[Array]:
    shared, rows, columns = jax.tree.unflatten(tree, leaves)
    entry = lambda points: entries(shared, *jax.tree.map(lambda a: a[..., None], points))[..., 0, 0]
    return [jax.vmap(entry, in_axes=-1)((rows, columns))]


def _of_tile(function: Callable[..., Any], entries: Any, tree: Any, skip: int, *args: Array) -> Any:
    args = args[skip:]
    tile = entries(*jax.tree.unflatten(tree, args[: tree.num_leaves]))
    return function(tile, *args[tree.num_leaves :])


def _full_tile(entries: Any, dtype: np.dtype, shared: Any, rows: Any, columns: Any) -> Array:
    tile = entries(shared, rows[0], columns[0])
    shape = *tile.shape[:-2], rows[1].shape[1], columns[1].shape[1]
    return jnp.broadcast_to(tile.astype(dtype), shape)


def _describe(
    k: Any, x: Points, y: Points, dtype: np.dtype, exact: bool, flipped: bool = False
) -> Matrix:
    if isinstance(k, Combination):
        left, right = (_describe(part, x, y, dtype, exact) for part in (k.left, k.right))
        entries = Bound(_joined, k._join, left.entries, right.entries, dtype)
        return Matrix(entries, *zip(left[1:], right[1:], strict=True))
    if isinstance(k, Flipped):
        matrix = _describe(k.function, y, x, dtype, exact, flipped=True)
        return Matrix(matrix.entries, matrix.shared, matrix.columns, matrix.rows)
    if isinstance(k, Hoisted):
        program, fields = k.program, jax.tree.leaves((x, y))
        args = program.conform([*k.arrays, *fields], mapped=len(fields))
        args = _function.with_limit(program, args, len(fields))
        features = iter(program.apply(_function.features, *args))
        parts = ([next(features) for _ in range(count)] for count in _function.counts(program))
        return Matrix(Bound(_function.tile, program, flipped, dtype), *parts)
    if isinstance(k, On):
        x, y = (choose(p, k.where, 1, dtype) for p in (x, y))
        return _describe(k.kernel, x, y, dtype, exact)
    k = k._astype(dtype)
    if isinstance(k, Constant):
        return Matrix(Bound(_formula_tile, exact), k, (), ())
    k._check_points(*jax.tree.map(lambda p: jax.ShapeDtypeStruct(p.shape[1:], p.dtype), (x, y)))
    rows, columns = (k._features(jnp.atleast_2d(p.astype(dtype).T)) for p in (x, y))
    return Matrix(Bound(_formula_tile, exact), k, rows, columns)


def _formula_tile(exact: bool, k: Any, rows: Array, columns: Array) -> Array:
    return k._tile(rows, columns, exact)


def _joined(join: Any, left: Any, right: Any, dtype: np.dtype, *arrays: Any) -> Array:
    of_left, of_right = zip(*arrays, strict=True)
    tiles = left(*of_left).astype(dtype), right(*of_right).astype(dtype)
    return join(*(jax.lax.broadcast_to_rank(tile, max(t.ndim for t in tiles)) for tile in tiles))

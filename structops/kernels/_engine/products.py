"""Products with a kernel matrix, and its entries.

`k` is a kernel from `prepare`. `x` and `y` hold a point in each row, and are never a batch.
"""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact

from structops._core.arrays import promoted
from structops._core.meshes import has_mapped_axis, is_explicit
from structops._core.tiles import Bound
from structops.kernels._engine import prepare as _prepare
from structops.kernels._engine import space
from structops.kernels._engine.distance import exact_if
from structops.kernels._engine.loop import Axes
from structops.kernels._engine.matrix import describe, diagonal, is_symmetric, sum_tiles
from structops.kernels._points import Points
from structops.kernels._points import count as size

_MIN_TRIANGLE = 2048  # Below this many points, symmetry saves too little.
_MIN_SORTED = 20_000**2  # Below this many entries, skipping tiles doesn't repay its compiling.
_MAX_SEPARATE = 16  # Up to this many entries of a kernel's matrix, each has its own product.


class Switched(eqx.Module):
    """A prepared kernel whose products are as accurate as its entries wherever `exact` is true."""

    k: Any
    exact: Bool[Array, ""]


def plain(k: Any) -> Any:
    """`k`, without its switch."""
    return k.k if isinstance(k, Switched) else k


def prepare(k: Any, *points: Any) -> Any:
    return k if isinstance(k, Switched) else _prepare.prepare(k, *points)


def flip(k: Any) -> Any:
    return Switched(flip(k.k), k.exact) if isinstance(k, Switched) else _prepare.flip(k)


def block_shape(k: Any) -> tuple[int, ...]:
    return _prepare.block_shape(plain(k))


def result_dtype(k: Any, x: Any, y: Any) -> np.dtype:
    return _prepare.result_dtype(plain(k), x, y)


def working_dtype(k: Any, x: Points, y: Points) -> np.dtype:
    """The type in which entries are computed and summed: at least float32."""
    return promoted(result_dtype(k, x, y), jnp.float32)


@jax.jit
def pairs(k: Any, x: Points, y: Points) -> Float[Array, "n *block"]:
    """The entries `k(x[i], y[i])`."""
    matrix = describe(plain(k), x, y, working_dtype(k, x, y), exact=True)
    return diagonal(matrix).astype(result_dtype(k, x, y))


@jax.jit
def dense(k: Any, x: Points, y: Points) -> Float[Array, "n ..."]:
    """The entries `k(x[i], y[j])`, each accurate to rounding, as `(n, m)` or `(n, p, m, q)`."""
    dtype = working_dtype(k, x, y)
    result = jax.ShapeDtypeStruct((*block_shape(k), size(x), size(y)), dtype), Axes(-2, -1)
    (entries,) = sum_tiles(describe(plain(k), x, y, dtype, exact=True), _whole, [], [result])
    entries = entries.transpose(2, 0, 3, 1) if block_shape(k) else entries
    return entries.astype(result_dtype(k, x, y))


def matmul(
    k: Any,
    x: Points,
    y: Points,
    v: Inexact[Array, "m c"],
    share: tuple[Array | int, int] = (0, 1),
) -> Inexact[Array, "n c"]:
    """`dense(k, x, y) @ v`, in memory linear in the number of points.

    Where `x` and `y` are the very same array, a symmetric kernel computes only half its tiles.
    A large kernel that decays, in a few dimensions, leaves out the tiles that are negligible.
    `share=(index, count)` gives one of `count` terms that add up to the product, from every
    `count`-th row of each tile. `count` must divide `n`.
    """
    width = size(y) * math.prod(block_shape(k)[1:])
    if v.ndim != 2 or v.shape[0] != width:
        raise ValueError(f"v must have shape ({width}, columns), but got {v.shape}.")
    large = not jax.export.is_symbolic_dim(size(x)) and size(x) >= _MIN_TRIANGLE
    triangle = x is y and large and is_symmetric(plain(k))
    if large and share[1] == 1 and _may_skip(plain(k), x, y):
        return _near_matmul(k, x, None if x is y else y, v)
    return _matmul(k, x, y, v, triangle, *share)


def _may_skip(k: Any, x: Any, y: Any) -> bool:
    if not space.decays(k) or jax.export.is_symbolic_dim(len(y)):
        return False
    if len(x) * len(y) < _MIN_SORTED or not 0 < math.prod(x.shape[1:]) <= space.MAX_FEATURES:
        return False
    # JAX can't type a gather by each member's own order, if the batch is cut along Explicit axes.
    meshes = {jax.typeof(a).sharding.mesh for a in jax.tree.leaves((k, x, y)) if is_explicit(a)}
    return not any(map(has_mapped_axis, meshes))


@jax.jit
def _near_matmul(k: Any, x: Array, y: Array | None, v: Array) -> Array:
    """The product on points ordered in space, without the tiles that are out of reach.

    Each row of a square kernel holds its peak, beside which an entry under `eps²` of it is nothing.
    A row of another may hold only tiny entries, so there a tile is left out only if it underflows.
    """
    sides = [x] if y is None else [x, y]
    info = jnp.finfo(working_dtype(k, x, sides[-1]))
    places = [jax.lax.stop_gradient(p).astype(info.dtype).reshape(len(p), -1) for p in sides]
    floor = float(info.eps**2 if y is None else info.tiny)
    reach = space.reach(jax.lax.stop_gradient(plain(k)), floor, places[0][0])
    orders = [space.together(p, reach) for p in places]
    sides = [_taken(p, order) for p, order in zip(sides, orders, strict=True)]
    places = [_taken(p, order).T for p, order in zip(places, orders, strict=True)]
    near = places[0], places[-1], 1 / reach
    out = _matmul(k, sides[0], sides[-1], _taken(v, orders[-1]), y is None, 0, 1, near)
    return jnp.zeros_like(out).at[orders[0]].set(out, unique_indices=True)


def _taken(a: Array, order: Array) -> Array:
    return a.at[order].get(unique_indices=True, mode="promise_in_bounds")


@functools.partial(jax.jit, static_argnums=(4, 6))
def _matmul(
    k: Any, x: Points, y: Points, v: Array, triangle: bool, index: Any, count: int, near: Any = ()
) -> Array:
    x = jax.tree.map(lambda field: _own_rows(field, index, count), x)
    matrix = describe(plain(k), x, y, working_dtype(k, x, y), exact=False)
    if isinstance(k, Switched):
        shared = matrix.shared, k.exact
        matrix = matrix._replace(entries=Bound(exact_if, matrix.entries), shared=shared)
    out_dtype = promoted(result_dtype(k, x, y), v)
    v = v.astype(promoted(out_dtype, jnp.float32))
    if block := block_shape(k):
        (p, q), c = block, v.shape[1]
        by_output = v.reshape(size(y), q, c).swapaxes(0, 1), Axes(column=-2)
        result = jax.ShapeDtypeStruct((size(x), p * c), v.dtype), Axes(row=-2)
        (rows,) = sum_tiles(matrix, _block_product, [by_output], [result], stride=count)
        return _among_zeros(rows, index, count).reshape(size(x) * count * p, c).astype(out_dtype)
    weights = [(v, Axes(column=-2))]
    outputs = [(jax.ShapeDtypeStruct((size(x), v.shape[1]), v.dtype), Axes(row=-2))]
    if not triangle:
        (rows,) = sum_tiles(matrix, _product, weights, outputs, stride=count, near=near)
        return _among_zeros(rows, index, count).astype(out_dtype)
    weights.append((_own_rows(v, index, count).T, Axes(row=-1)))
    outputs.append((jax.ShapeDtypeStruct(v.shape[::-1], v.dtype), Axes(column=-1)))
    upper, lower = sum_tiles(matrix, _both_products, weights, outputs, "triangle", count, near)
    return (_among_zeros(upper, index, count) + lower.T).astype(out_dtype)


def _own_rows(a: Array, index: Array, count: int) -> Array:
    """`a[index::count]`."""
    return a if count == 1 else a.reshape(len(a) // count, count, *a.shape[1:])[:, index]


def _among_zeros(rows: Array, index: Array, count: int) -> Array:
    """The transpose of `_own_rows`."""
    if count == 1:
        return rows
    n, c = rows.shape
    return jnp.zeros((n, count, c), rows.dtype).at[:, index].set(rows).reshape(n * count, c)


def _whole(tile: Array) -> list[Array]:
    return [tile]


def _product(tile: Array, v: Array) -> list[Array]:
    return [jnp.matmul(tile, v, precision="highest")]


def _block_product(tile: Float[Array, "p q r c"], v: Float[Array, "q c k"]) -> list[Array]:
    if math.prod(tile.shape[:2]) > _MAX_SEPARATE:
        out = jnp.einsum("pqrc,qck->rpk", tile, v, precision="highest")
        return [out.reshape(len(out), math.prod(out.shape[1:]))]
    of_row = lambda row: sum(_product(part, v[b])[0] for b, part in enumerate(row))
    return [jnp.hstack([of_row(row) for row in tile])]


def _both_products(tile: Array, right: Array, left: Array) -> list[Array]:
    return [*_product(tile, right), jnp.matmul(left, tile, precision="highest")]

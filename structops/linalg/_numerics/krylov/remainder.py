"""Vecchia's approximation of what a low-rank part leaves of an operator, for CG's preconditioner.

All of it runs under `jit` and reads only entries, so a variable's neighbours are those that
correlate most with it. The order has a fixed seed: it affects the speed, not the answer.

Every large program that uses CG compiles this, so it is one short loop. It needs neither the
derivatives nor the diagnoses of `conditionals.py`, since any weights would precondition.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from structops._core.errors import any_over_vmap
from structops.linalg._numerics.neighbors.innovations import Innovations
from structops.linalg._numerics.slices import at, put

NEIGHBORS = 15
_TILE = 256  # The side of a tile of the search.

_Reader = Callable[[Array, Array], Array]


class Features(NamedTuple):
    """The `F` of a low-rank part `F Fᵀ`, in blocks of columns. Those past `used` are zero."""

    blocks: Float[Array, "blocks n width"]
    used: Int[Array, ""] | int


def approximate_remainder(
    needed: Bool[Array, ""],
    block: _Reader,
    entries: _Reader,
    gains: Float[Array, " n"],
    features: Features,
    noise: Float[Array, " n"],
) -> tuple[Innovations, Float[Array, " n"]]:
    """`B` and `D`, where `B⁻¹ D B⁻ᵀ` is near `A - F Fᵀ + diag(noise)`.

    Unless they are `needed`, nothing is computed, and `B` is the identity. Given rows and
    columns, `block` is the submatrix of `A`, and `entries` those of the pairs. The `gains` turn
    entries into correlations.
    """
    n = len(noise)
    order = np.random.default_rng(0).permutation(n).astype(np.int32)
    tiles = jnp.asarray(np.pad(order, (0, -n % _TILE), "edge").reshape(-1, _TILE))
    places = jnp.asarray(np.argsort(order).astype(np.int32))
    gains = gains[tiles]

    def add_tile(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        index = jnp.hstack([_search(block, gains, tiles, i), at(tiles, i)[:, None]])
        return put(state[0], i, index), put(state[1], i, _regress(entries, features, noise, index))

    shape = *tiles.shape, NEIGHBORS + 1
    start = jnp.full(shape, -1, jnp.int32), jnp.zeros(shape, noise.dtype)
    count = jnp.where(any_over_vmap(needed), len(tiles), 0)
    index, found = (
        a.reshape(-1, shape[-1])[places].T for a in lax.fori_loop(0, count, add_tile, start)
    )
    found = jnp.where(needed & jnp.isfinite(found), found, 0)
    return Innovations(jnp.asarray(order), index[:-1], found[:-1]), jnp.maximum(found[-1], noise)


def _search(
    block: _Reader, gains: Float[Array, "t c"], tiles: Int[Array, "t c"], i: Int[Array, ""]
) -> Int[Array, "c m"]:
    """For each variable of tile `i`, nearly the earlier ones that correlate most with it, or -1.

    Only the best in each column of the tiles competes, which loses about one neighbour in thirty
    and spares almost all of the sorting. A candidate is one number: its gap to a correlation of 1,
    with its tile in the last bits.
    """
    mask = np.int32(2 ** len(tiles).bit_length() - 1)
    bits = lambda x: lax.bitcast_convert_type(x, jnp.int32)

    def compare(j: Array, best: Array) -> Array:
        entries = block(at(tiles, i), at(tiles, j)).astype(gains.dtype)
        entries *= at(gains, i)[:, None] * at(gains, j)[None]
        gaps = jnp.maximum(1 - jnp.abs(entries), 0).astype(jnp.float32) + 1e-30  # Not subnormal.
        found = lax.bitcast_convert_type(bits(gaps) & ~mask | j.astype(jnp.int32), jnp.float32)
        earlier = np.tri(_TILE, k=-1, dtype=bool) | (j < i)
        return jnp.where(earlier & (-found > best), -found, best)

    best = lax.fori_loop(0, i + 1, compare, jnp.full((_TILE, _TILE), -1, jnp.float32))
    best, columns = lax.top_k(best, NEIGHBORS)
    return jnp.where(best > -1, tiles[bits(best) & mask, columns], -1)


def _regress(
    entries: _Reader, features: Features, noise: Float[Array, " n"], index: Int[Array, "c s"]
) -> Float[Array, "c s"]:
    """The weights of each row's last variable on the others, and then the variance left."""
    eye, real, index = np.eye(NEIGHBORS + 1, dtype=bool), index >= 0, jnp.maximum(index, 0)
    rows, columns = jnp.broadcast_arrays(index[:, :, None], index[:, None, :])
    a = entries(rows.ravel(), columns.ravel()).reshape(rows.shape).astype(noise.dtype)
    a += jnp.where(eye[None], noise[index][:, None], 0)
    # But for rounding, no pivot is below its variable's noise. One that is, is left out.
    least = jnp.where(real, noise[index] / 2, jnp.inf)

    def explain(j: Array, a: Array) -> Array:
        near = features.blocks[j, index]
        return a - near @ near.mT

    def eliminate(j: Array, a: Array) -> Array:
        """A step of Gauss and Jordan's method."""
        row, column = at(a, j, 1), at(a, j, 2)[:, :, None]
        pivot = at(row, j, 1)[:, None]
        row = jnp.where(pivot > at(least, j, 1)[:, None], row / pivot, 0)[:, None]
        return jnp.where(
            np.arange(NEIGHBORS + 1, dtype=np.int32)[None, :, None] == j, row, a - column * row
        )

    a = lax.fori_loop(0, features.used, explain, a)
    return lax.fori_loop(0, NEIGHBORS, eliminate, a)[:, :, -1]

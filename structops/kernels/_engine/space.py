"""How far a kernel reaches, and an order of points in which each tile's points lie together."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from structops._core.errors import any_over_vmap
from structops._core.meshes import varying_axes, varying_over
from structops.kernels._base import Combination, Formula, Product
from structops.kernels._stationary import Radial

MAX_FEATURES = 3  # With more, nearly every pair of tiles touches.


def decays(k: Any) -> bool:
    """Whether the prepared kernel is known to fall to 0 with distance, in every direction."""
    if isinstance(k, Product):
        return (decays(k.left) or decays(k.right)) and _is_bounded(k)
    if isinstance(k, Combination):
        return decays(k.left) and decays(k.right)
    return isinstance(k, Radial)


def _is_bounded(k: Any) -> bool:
    """Whether it is stationary, and so largest where its points coincide."""
    if isinstance(k, Combination):
        return _is_bounded(k.left) and _is_bounded(k.right)
    return isinstance(k, Formula) and k._is_stationary


def reach(k: Any, floor: float, like: Float[Array, " d"]) -> Float[Array, " d"]:
    """The half-axes of an ellipsoid outside which `k` is under `floor` times its peak."""
    if isinstance(k, Combination):
        parts = [reach(part, floor, like) for part in (k.left, k.right) if decays(part)]
        if isinstance(k, Product):
            return jnp.where(parts[0].prod() <= parts[-1].prod(), parts[0], parts[-1])
        return jnp.maximum(*parts)
    k = k._astype(like.dtype)
    distances = 2 ** (jnp.arange(256, dtype=like.dtype) / 16)
    correlations = k._profile(k._stretch * distances**2)
    least = jnp.min(jnp.where(abs(correlations) < floor, distances, jnp.inf))
    return jnp.broadcast_to(least * abs(k.lengthscale), like.shape)


def together(points: Float[Array, "n d"], unit: Float[Array, " d"]) -> Int[Array, " n"]:
    """The points' order along a Hilbert curve; or as they are, if all lie within `unit`."""
    scaled = (points - points.min(axis=0)) / unit
    extent = scaled.max()
    given = varying_over(jnp.arange(len(points), dtype=jnp.int32), varying_axes(scaled))

    def ordered() -> Array:
        bits = min(30 // points.shape[1], 24)
        cells = (scaled / extent * (2**bits - 1)).astype(jnp.uint32)
        return lax.sort((_hilbert(list(cells.T), bits), given), is_stable=False)[1]

    return lax.cond(any_over_vmap(extent > 1), ordered, lambda: given)


def _hilbert(cells: list[UInt32[Array, " n"]], bits: int) -> UInt32[Array, " n"]:
    """Each cell's place on the curve, by reflections and exchanges (Skilling, 2004)."""

    def level(state: Any, bit: Array) -> Any:
        (*cells, key, parity), lower = state, bit - 1
        for axis, cell in enumerate(cells):
            is_set = (cell & bit) != 0
            parity ^= is_set
            key = 2 * key + parity.astype(key.dtype)
            exchanged = jnp.where(is_set, 0, (cells[0] ^ cell) & lower)
            cells[axis] ^= exchanged
            cells[0] ^= jnp.where(is_set, lower, exchanged)
        return [*cells, key, parity], None

    start = [*cells, jnp.zeros_like(cells[0]), jnp.zeros_like(cells[0], bool)]
    return jax.lax.scan(level, start, 1 << jnp.arange(bits, dtype=jnp.uint32)[::-1])[0][-2]

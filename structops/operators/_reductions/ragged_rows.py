"""Reductions along the rows of a ragged kernel's members, a tile at a time.

Columns count from the start of their segment. Where a row has too few, a result is what
`so.ragged` gives for an empty segment: ∓inf, at column -1.
"""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops._core.arrays import as_axis, promoted, result_dtype
from structops.operators._ragged.blocks import _SIZES, RaggedBlocks, tile_entries
from structops.operators._ragged.kernel import RaggedKernel, flat_columns
from structops.operators._reductions.rows import array_best
from structops.ragged._layout import lookup
from structops.ragged._tile_loop import MAXIMUM, By, Merge, Tile
from structops.ragged._tiles import over_tiles, tile_sizes


def logsumexp(op: RaggedKernel, axis: Any, bias: Any) -> Any:
    blocks = _along(op, axis)
    if bias is not None:
        layout, flat = flat_columns(blocks.layouts[1], bias, "bias")
        if bias.values.ndim != 1:
            raise ValueError(f"bias must be a Ragged of scalars, but got {bias!r}.")
        blocks = blocks.replace(**{"rows" if blocks.columns is None else "columns": layout})
        bias = flat[:, 0]
    return blocks.rows._with(_logsumexp(blocks, bias))


@eqx.filter_jit
def _logsumexp(op: RaggedBlocks, bias: Array | None) -> Array:
    dtype = op.dtype if bias is None else result_dtype(op, bias)
    wide = promoted(dtype, jnp.float32)

    def terms(tile: Tile, bias: Array | None, *windows: Any) -> Array:
        entries = tile_entries(tile, *windows).astype(wide)
        entries = entries if bias is None else entries + bias[None].astype(wide)
        return jnp.where(tile.mask, entries, -jnp.inf)

    largest = lambda tile, *windows: [terms(tile, *windows).max(axis=1)]
    sums = lambda tile, top, *windows: [jnp.exp(terms(tile, *windows) - top[:, None]).sum(axis=1)]
    inputs, sizes = [(By.COLUMN, bias), *op.tile_inputs()], tile_sizes(_SIZES, *op.layouts)
    (top,) = over_tiles(largest, op.layouts, inputs, [By.ROW], sizes, merge=MAXIMUM)
    top = jnp.where(jnp.isfinite(top), top, 0)
    (total,) = over_tiles(sums, op.layouts, [(By.ROW, top), *inputs], [By.ROW], sizes)
    log = jnp.log(jnp.where(total == 0, 1, total))
    return jnp.where(total == 0, -jnp.inf, top + log).astype(dtype)


def extremum(op: RaggedKernel, axis: Any, sign: int, index: bool) -> Any:
    blocks = _along(op, axis)
    return blocks.rows._with(_best(blocks, 1, sign)[index][:, 0])


def top_k(op: RaggedKernel, k: int) -> Any:
    return tuple(map(op._one.rows._with, _best(op._one, k, 1)))


@eqx.filter_jit
def _best(op: RaggedBlocks, count: int, sign: int) -> tuple[Array, Array]:
    """Tiles find the columns. The entries there are then computed again, for their derivatives."""
    rows, columns = op.layouts
    shape, wide = (rows.capacity, count), promoted(op.dtype, jnp.float32)
    if not (rows.capacity and columns.capacity and count):
        return jnp.full(shape, -sign * jnp.inf, op.dtype), jnp.full(shape, -1, int)

    def best(tile: Tile, *windows: Any) -> list[Array]:
        # Only a column that doesn't exist has the key -inf, so it loses to all that do.
        keys = jnp.maximum(sign * tile_entries(tile, *windows).astype(wide), jnp.finfo(wide).min)
        keys, at = array_best(jnp.where(tile.mask, keys, -jnp.inf), min(count, keys.shape[1]), 1)
        room = (0, 0), (0, count - keys.shape[1])
        return [jnp.pad(keys, room, constant_values=-jnp.inf), jnp.pad(tile.columns[at], room)]

    sizes = tile_sizes(_SIZES, rows, columns)
    keys, at = over_tiles(best, op.layouts, op.tile_inputs(), [By.ROW] * 2, sizes, merge=_BEST)
    found = keys != -jnp.inf
    slots = lookup(columns._starts, rows.segment_ids)[:, None] + at
    # A missing entry repeats one that was found, so the kernel sees only pairs that it has seen.
    pairs = jnp.repeat(jnp.arange(rows.capacity), count), slots.ravel()
    first = jnp.argmax(found.ravel())
    entries = op._entries(*(jnp.where(found.ravel(), x, x[first]) for x in pairs)).reshape(shape)
    entries, at = jnp.where(found, entries, -sign * jnp.inf), jnp.where(found, at, -1)
    return op.spoil((entries, at.astype(int)))


def _keep_best(
    olds: Sequence[Array], parts: Sequence[Array]
) -> tuple[Float[Array, "rows count ..."], Int[Array, "rows count ..."]]:
    """The best of two lists of keys and their columns. Axes after the second are `vmap`'s."""
    keys, columns = (jnp.concatenate(pair, axis=1) for pair in zip(olds, parts, strict=True))
    at = jnp.moveaxis(array_best(jnp.moveaxis(keys, 1, -1), olds[0].shape[1], 1)[1], -1, 1)
    return jnp.take_along_axis(keys, at, 1), jnp.take_along_axis(columns, at, 1)


_BEST = Merge(-jnp.inf, _keep_best)


def _along(op: RaggedKernel, axis: Any) -> RaggedBlocks:
    if axis is None or as_axis(axis, 3) == 0:
        raise ValueError(
            f"axis must be one of the two matrix axes for a ragged kernel, but got {axis}. Reduce "
            "the result further with so.ragged."
        )
    return (op if as_axis(axis, 3) == 2 else op.mT)._one

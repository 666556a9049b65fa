"""Reductions along the rows of a ragged kernel's members, a tile at a time.

Columns count from the start of their segment. Where a row has too few, a result is what
`so.ragged` gives for an empty segment: ∓inf, at column -1.
"""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops._core.arrays import as_axis, own_settings, promoted, result_dtype
from structops.operators._ragged.blocks import _SIZES, RaggedBlocks, tile_entries
from structops.operators._ragged.kernel import RaggedKernel, flat_columns
from structops.operators._reductions.rows import array_best
from structops.ragged._layout import lookup
from structops.ragged._tile_loop import By, Merge, Tile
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
    """One pass finds each row's largest term, and the logarithm of the sum beside it."""

    def of_tile(tile: Tile, *windows: Any) -> list[Array]:
        terms = _terms(wide, tile, *windows)
        top = terms.max(axis=1)
        return [top, jnp.log(jnp.exp(terms - _finite(top)[:, None]).sum(axis=1))]

    dtype = op.dtype if bias is None else result_dtype(op, bias)
    wide, sizes = promoted(dtype, jnp.float32), tile_sizes(_SIZES, *op.layouts)
    inputs = [(By.COLUMN, bias), *op.tile_inputs()]
    top, rest = over_tiles(of_tile, op.layouts, inputs, [By.ROW] * 2, sizes, merge=_LOGS)
    return (_finite(top) + _rest((op, bias), _finite(top), rest)).astype(dtype)


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _terms(dtype: Any, tile: Tile, bias: Array | None, *windows: Any) -> Array:
    entries = tile_entries(tile, *windows).astype(dtype)
    entries = entries if bias is None else entries + bias[None].astype(dtype)
    return jnp.where(tile.mask, entries, -jnp.inf)


def _add_logs(olds: Sequence[Array], parts: Sequence[Array]) -> list[Array]:
    top = jnp.maximum(olds[0], parts[0])
    moved = (rest + (_finite(own) - _finite(top)) for own, rest in (olds, parts))
    return [top, jnp.logaddexp(*moved)]


_LOGS = Merge(-jnp.inf, _add_logs)


@eqx.filter_custom_jvp
def _rest(given: tuple[RaggedBlocks, Array | None], top: Array, rest: Array) -> Array:
    """`rest`, with the derivatives of the logarithm of each row's sum."""
    return rest


@_rest.def_jvp
def _rest_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    top, rest = primals[1], _rest(*primals)

    def shares(tile: Tile, shifts: tuple[Array, Array], *windows: Any) -> list[Array]:
        terms = _terms(top.dtype, tile, *windows) - shifts[0][:, None]
        return [jnp.exp(terms - shifts[1][:, None]).sum(axis=1)]

    def total(given: tuple[RaggedBlocks, Array | None]) -> Array:
        (op, bias), shifts = given, (top, jnp.where(rest == -jnp.inf, 0, rest))
        inputs = [(By.ROW, shifts), (By.COLUMN, bias), *op.tile_inputs()]
        return over_tiles(shares, op.layouts, inputs, [By.ROW], tile_sizes(_SIZES, *op.layouts))[0]

    with own_settings():
        change = eqx.filter_jvp(total, primals[:1], tangents[:1])[1]
    return rest, change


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

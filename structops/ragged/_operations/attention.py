"""Attention within each segment, in two passes over the tiles of its scores.

The first pass finds each query's largest score. With that taken off, the softmax's numerator and
denominator are plain sums over tiles, so no more than one tile of scores ever exists.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt32

from structops._core.arrays import as_float, as_size, is_traced, promoted
from structops._core.tracing.closure import Hoisted, hoist
from structops.ragged._checks import check, known, operation, spoil
from structops.ragged._ragged import Ragged, expect_ragged
from structops.ragged._segments import at_least_float32, float_type, longest
from structops.ragged._tile_loop import MAXIMUM, Band, By, Tile
from structops.ragged._tiles import expect_bounded, over_tiles, tile_sizes

_SIZES = (32, 128)


class _Dropout(NamedTuple):
    rate: Float[Array, ""]
    key: PRNGKeyArray


@operation
def attention(
    q: Ragged,
    k: Ragged,
    v: Ragged,
    causal: bool | Literal["end"] = False,
    *,
    scale: ArrayLike | None = None,
    window: int | None = None,
    score: Callable[[Array, Array, Array, Array], ArrayLike] | None = None,
    dropout: ArrayLike = 0.0,
    key: PRNGKeyArray | None = None,
) -> Ragged:
    """`softmax(scale * q @ k.T) @ v` within each segment, in the layout of `q`.

    Elements are `(heads, features)`, or `(features,)` for one head. `k` and `v` share a layout,
    whose lengths may differ from those of `q`, and may have fewer heads, each serving a group of
    query heads. A query that sees no key gives zeros.

    Time grows with the number of pairs of a query and a key in one segment that `causal` and
    `window` allow. Memory grows with the capacity.

    Args:
        causal: if true, a query sees the keys up to its own position. With `"end"`, for decoding,
            the last query sees the last key: query `i` has the position `i + len(k) - len(q)`.
        scale: by default `1 / sqrt(features)`.
        window: a query sees only the keys less than this many positions away.
        score: `score(s, head, i, j)` gives the score of the query at position `i` for the key at
            `j`, from the scaled product `s`. All are scalars, and -inf masks the pair. It may close
            over parameters, which get gradients.
        dropout: the chance that a weight is set to 0 after the softmax. The others are divided by
            `1 - dropout`.
        key: a PRNG key, which `dropout` needs.

    >>> from structops import ragged
    >>> k = ragged.Ragged.from_list([[[0.0], [0.0]], [[5.0]]])
    >>> v = k.with_values([[2.0], [4.0], [9.0]])
    >>> ragged.attention(k, k, v, causal=True).values.tolist()
    [[2.0], [3.0], [9.0]]
    >>> ragged.attention(k[:, -1:], k, v, causal="end", window=1)[0].tolist()
    [[4.0]]
    """
    k = expect_ragged(k, "k")._matched(expect_ragged(v, "v"), "`k` and `v`")
    expect_bounded("Attention", q=expect_ragged(q, "q"), k=k)
    a, b, c = (r.values.shape[1:] for r in (q, k, v))
    alike = len(a) == len(b) and len(a) in (1, 2) and a[-1] == b[-1] and b[:-1] == c[:-1]
    if not alike or len(c) != len(a) or 0 in b or (len(a) == 2 and a[0] % b[0]):
        raise ValueError(
            "Elements of `q`, `k` and `v` must be (heads, d), (key heads, d) and (key heads, e), "
            f"where `key heads` divides `heads`, or (d,), (d,) and (e,); got {a}, {b} and {c}."
        )
    if scale is not None and jnp.ndim(scale):
        raise ValueError(f"`scale` must be a scalar, got shape {jnp.shape(scale)}.")
    scale = 1 / math.sqrt(a[-1]) if scale is None else scale
    dtype = promoted(float_type(promoted(q.values, k.values, v.values)), "float32")
    band = _band(causal, window, longest(q) + longest(k))
    options = None if score is None else _hoisted(score, dtype), _dropout(dropout, key)
    return q._replace(values=q._spoil(_attend(q, k, v.values, scale, *options, band), k._failed))


def _band(causal: Any, window: int | None, farthest: int) -> Band:
    if isinstance(causal, str) and causal != "end":
        raise ValueError(f"`causal` must be False, True or 'end', got {causal!r}.")
    reach = None if window is None else min(as_size(window, "`window`", 1) - 1, farthest)
    return Band(reach, 0 if causal else reach, isinstance(causal, str))


def _hoisted(score: Any, dtype: Any) -> Hoisted:
    if not callable(score):
        raise TypeError(
            f"`score` must be a function of (s, head, i, j), got {type(score).__name__}."
        )
    index = jax.ShapeDtypeStruct((), jnp.int32)
    hoisted = hoist(score, jax.ShapeDtypeStruct((), dtype), index, index, index)
    result = hoisted.result
    if getattr(result, "shape", None) != () or not jnp.issubdtype(result.dtype, jnp.floating):
        raise TypeError(
            f"`score` must return one float, got {result}. To mask a pair, return "
            "`jnp.where(allowed, s, -jnp.inf)`."
        )
    return hoisted


def _dropout(rate: Any, key: PRNGKeyArray | None) -> _Dropout | None:
    rate = known(rate)
    if rate.ndim:
        raise ValueError(f"`dropout` must be a scalar, got shape {rate.shape}.")
    failed = check((rate >= 0) & (rate < 1), "`dropout` must be in [0, 1)", rate)
    if not is_traced(rate) and rate == 0:
        return None
    if key is None:
        raise ValueError("`key` must be a PRNG key unless `dropout` is known to be 0, got None.")
    return _Dropout(spoil(as_float(rate, "`dropout`"), failed), key)


@jax.jit(static_argnums=6)
def _attend(
    q: Ragged,
    k: Ragged,
    v: Array,
    scale: Array,
    score: Hoisted | None,
    dropout: _Dropout | None,
    band: Band,
) -> Array:
    dtype = float_type(promoted(q.values, k.values, v))
    heads = math.prod(q.values.shape[1:-1])

    def by_head(x: Array) -> Float[Array, "capacity heads features"]:
        x = at_least_float32(x.astype(dtype))
        x = x[:, None] if x.ndim == 2 else x
        return x if x.shape[1] == heads else jnp.repeat(x, heads // x.shape[1], axis=1)

    def largest(tile: Tile, *shared: Any) -> list[Array]:
        return [_scores(band, tile, *shared).max(axis=-1).T]

    def sums(tile: Tile, *windows: Any) -> list[Array]:
        *shared, values, shift, threshold, of_queries, of_keys = windows
        weights = jnp.exp(_scores(band, tile, *shared) - shift.T[:, :, None])
        total = weights.sum(axis=-1).T
        if threshold is not None:
            weights = jnp.where(_pair_bits(of_queries, of_keys) >= threshold, weights, 0)
        return [(weights @ values.swapaxes(0, 1)).swapaxes(0, 1), total]

    queries, sizes = by_head(q._filled()), tile_sizes(_SIZES, q, k)
    inputs = [
        (By.ROW, queries * scale.astype(queries.dtype)),
        (By.COLUMN, by_head(k.values)),
        (By.SEGMENT, band.offset(q.lengths, k.lengths).astype(jnp.int32)),
        (By.NOTHING, score),
    ]
    (top,) = over_tiles(largest, (q, k), inputs, [By.ROW], sizes, band=band, merge=MAXIMUM)
    inputs += [(By.COLUMN, by_head(v)), (By.ROW, jnp.where(jnp.isfinite(top), top, 0))]
    draws = (None,) * 3 if dropout is None else _draws(dropout, q.capacity, k.capacity, heads)
    inputs += zip((By.NOTHING, By.ROW, By.COLUMN), draws, strict=True)
    weighted, total = over_tiles(sums, (q, k), inputs, [By.ROW, By.ROW], sizes, band=band)
    total = jnp.where(total == 0, 1, total)
    if dropout is not None:
        total *= 1 - dropout.rate.astype(total.dtype)
    result = weighted / total[..., None]
    return result.reshape(*q.values.shape[:-1], v.shape[-1]).astype(dtype)


def _scores(
    band: Band, tile: Tile, queries: Array, keys: Array, offset: Array, score: Hoisted | None
) -> Float[Array, "heads height width"]:
    """A tile's scores; -inf for the pairs that don't exist, or lie outside `band`."""
    s = jnp.einsum("hqd,hdk->hqk", queries.swapaxes(0, 1), keys.transpose(1, 2, 0))
    i, j = (tile.rows + offset)[:, None], tile.columns[None]
    low, high = (
        None if n is None else i + sign * n for sign, n in ((-1, band.before), (1, band.after))
    )
    nearest = jnp.broadcast_to(jnp.clip(j, low, high), s.shape[1:])
    seen: Bool[Array, "height width"] = tile.mask & (nearest == j)
    if score is not None:
        # `score` may be undefined at other pairs, so they borrow one that the first query sees.
        i, j = jnp.where(seen, i, i[0, 0]), jnp.where(seen, j, nearest[0, 0])
        heads: Int[Array, "heads"] = jnp.arange(len(s), dtype=jnp.int32)
        each_pair = jax.vmap(jax.vmap(score, (0, None, 0, 0)), (0, None, 0, 0))
        s = jax.vmap(each_pair, (0, 0, None, None))(s, heads, i, j).astype(s.dtype)
    return jnp.where(seen, s, -jnp.inf)


def _draws(dropout: _Dropout, queries: int, keys: int, heads: int) -> tuple[Array, Array, Array]:
    """The least `_pair_bits` that is kept, and random bits for each query and each key."""
    bits = jax.random.bits(dropout.key, (queries + keys, heads), jnp.uint32)
    threshold = (jax.lax.stop_gradient(dropout.rate).astype(float) * 2.0**32).astype(jnp.uint32)
    return threshold, bits[:queries], bits[queries:]


def _pair_bits(
    of_queries: UInt32[Array, "height heads"], of_keys: UInt32[Array, "width heads"]
) -> UInt32[Array, "heads height width"]:
    """Uniform bits for each pair, which every pass can make again, whatever its tiles.

    The bits of a query and a key are joined, and scrambled as by MurmurHash3's finaliser.
    """
    x = of_queries.T[:, :, None] + of_keys.T[:, None]
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)

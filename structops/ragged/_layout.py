"""Check lengths or ids, traced or not, and derive the rest of a layout from them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jaxtyping import Array, Int

from structops._core.arrays import as_size, is_traced
from structops._core.folds import any_true, running_sum
from structops._core.meshes import varying_axes, varying_over
from structops._core.tracing.jaxprs import equations_within
from structops.ragged._checks import cast, check, integers, is_key
from structops.ragged._packing import bound

# Primitives that might not end, or might raise, on what a spare slot holds.
_UNSAFE_ON_JUNK = ("while", "pure_callback")


def ids_from_lengths(lengths: Int[Array, "segments"], capacity: int) -> Int[Array, "capacity"]:
    if not is_traced(lengths):
        repeats = np.append(lengths, capacity - np.sum(np.asarray(lengths)))
        return np.repeat(np.arange(len(repeats), dtype=np.int32), repeats)  # type: ignore[return-value]
    ends = jnp.zeros(capacity, jnp.int32).at[running_sum(lengths)].add(1, mode="drop")
    return running_sum(ends)


def from_lengths(
    lengths: Any, capacity: int, max_length: int | None, failed: Any = False
) -> tuple[dict[str, Any], Any]:
    """Every field of a `Ragged` except its values, and whether any check has `failed`."""
    lengths = integers(lengths, "lengths")
    failed = check(lengths >= 0, "`lengths` must not be negative", lengths, after=failed)
    # Each length and each running total is compared, so that no overflow hides one.
    fits = ((lengths <= capacity) & (lengths.cumsum() <= capacity)).all()
    expected = f"`lengths` must sum to at most the capacity, which is {capacity} slots of `values`"
    failed = check(fits, expected, lengths.sum(), after=failed)
    lengths = lengths.astype(np.int32)
    if not is_traced(lengths):
        longest = int(lengths.max(initial=0))
        max_length = bound(max_length, longest, "max_length", "a segment of length {}")
    elif max_length is not None:
        max_length = as_size(max_length, "`max_length`")
        expected = f"`max_length` is {max_length}, too small for the longest segment"
        failed = check(lengths <= max_length, expected, after=failed)
    layout = {
        "segment_ids": ids_from_lengths(lengths, capacity),
        "lengths": lengths,
        "segment_mask": np.ones(len(lengths), bool),
        "shapes": None,
        "max_length": max_length,
    }
    return layout, failed


@jax.jit(static_argnums=3)
def stand_in(failed: Array, ids: Array, lengths: Array, room: bool) -> tuple[Array, Array]:
    """These ids and lengths, or if a check failed, those of a spoiled batch.

    That has one element in each segment, as far as they fit and `max_length` leaves `room`, so it
    is safe to loop over and carries NaN into results and gradients. Its spare slots, of which there
    is at least one, have the id `num_segments + 1`, which marks it for every later operation.
    """
    # The zeros bring each array's sharding, which both sides of a `where` must have.
    count = lambda x: jnp.zeros_like(x) + jnp.arange(len(x), dtype=x.dtype)
    slots, segments = count(ids), count(lengths)
    used = min(len(lengths), len(ids) - 1) if room else 0
    return (
        jnp.where(failed, jnp.where(slots < used, slots, len(lengths) + 1), ids),
        jnp.where(failed, (segments < used).astype(lengths.dtype), lengths),
    )


def is_stand_in(ids: np.ndarray, lengths: np.ndarray) -> bool:
    """Whether a known layout is a stand-in. It raises unless the ids change where lengths end."""
    n, (used,) = len(lengths), lengths.nonzero()
    sizes = lengths[used]
    ends, total = sizes.cumsum(), int(sizes.sum())
    if sizes.min(initial=0) >= 0 and total <= len(ids):
        spare = {*ids[total : total + 1].tolist(), *ids[total:][-1:].tolist()}
        agree = ((ids[ends - sizes] == used) & (ids[ends - 1] == used)).all()
        if agree and (spare <= {n} or spare == {n + 1}):
            return n + 1 in spare
    raise edited(f"`lengths`, {short(lengths)}, disagree with its `segment_ids`, {short(ids)}")


def edited(evidence: str) -> ValueError:
    return ValueError(
        f"The layout of a Ragged has been edited: its {evidence}. `jax.tree.map` reaches the "
        "layout as well as the values. Use `r.map` or `r.astype`, and in a larger pytree pass "
        "`is_leaf=lambda x: isinstance(x, so.Ragged)`."
    )


def lengths_from_ids(segment_ids: Any, num_segments: int | None, capacity: int) -> tuple[Any, Any]:
    """The lengths, and whether a check of the ids failed."""
    ids = integers(segment_ids, "segment_ids")
    if len(ids) != capacity:
        raise ValueError(
            f"`segment_ids` must have one entry for each of the {capacity} rows of `values`, "
            f"got {len(ids)}."
        )
    if num_segments is None and is_traced(ids):
        raise ValueError("`num_segments` must be given where `segment_ids` is traced.")
    n = (
        int(ids.max(initial=-1)) + 1
        if num_segments is None
        else as_size(num_segments, "`num_segments`")
    )
    expected = f"`segment_ids` must lie between 0 and `num_segments` ({n}, for spare slots)"
    failed = check((ids >= 0) & (ids <= n), expected, ids)
    expected = "`segment_ids` must be sorted (`Ragged.from_groups` takes rows in any order)"
    failed = check(ids[:-1] <= ids[1:], expected, ids[:-1], after=failed)
    ids = ids.astype(np.int32)
    counts = jnp.bincount(ids, length=n + 1) if is_traced(ids) else np.bincount(ids, minlength=n)
    return counts[:n], failed


def compare(a: Any, b: Any, what: str) -> Any:
    """Whether two layouts are the same. It raises if they are known not to be."""
    expected = f"{what} must have the same layout"
    for name in ("num_segments", "capacity"):
        if getattr(a, name) != getattr(b, name):
            raise ValueError(
                f"{expected} (lengths and bounds), but `{name}` is {getattr(a, name)} in one and "
                f"{getattr(b, name)} in the other."
            )
    name = "lengths" if a.shapes is None or b.shapes is None else "shapes"
    first, second = getattr(a, name), getattr(b, name)
    if first is second:
        return True
    if is_traced(first, second):
        return first.shape == second.shape and ~any_true(first != second)
    first, second = np.asarray(first), np.asarray(second)
    if not np.array_equal(first, second):
        raise ValueError(
            f"{expected}, but their {name} differ: {short(first)} and {short(second)}."
        )
    return True


def short(sizes: np.ndarray) -> str:
    shown = sizes.tolist() if len(sizes) <= 6 else [*sizes[:4].tolist(), "...", sizes[-1].tolist()]
    return f"[{', '.join(map(str, shown))}]"


def padded_sizes(lengths: Any, padded_shape: tuple[int, ...]) -> tuple[Any, Any]:
    """`lengths` as `(segments, ragged axes)`, and whether they failed to fit the padded shape."""
    sizes = integers(lengths, "lengths", (1, 2))
    sizes = sizes[:, None] if sizes.ndim == 1 else sizes
    if not 0 < sizes.shape[1] < len(padded_shape) or len(sizes) != padded_shape[0]:
        raise ValueError(
            "`padded` must be (segments, width, ...), with one entry of `lengths` a segment, "
            f"got shapes {padded_shape} and {np.shape(lengths)}."
        )
    widths = padded_shape[1 : 1 + sizes.shape[1]]
    shown = sizes[:, 0] if len(widths) == 1 else sizes
    failed = check(sizes >= 0, "`lengths` must not be negative", shown)
    expected = f"`lengths` must be at most the padded width, {' x '.join(map(str, widths))}"
    return sizes.astype(np.int32), check(sizes <= np.array(widths), expected, shown, after=failed)


def padded_offsets(
    position: Int[Array, "capacity"], sizes: Int[Array, "capacity axes"], widths: tuple[int, ...]
) -> Int[Array, "capacity"]:
    """Where each element of a sample goes in a flattened padded sample of shape `widths`."""
    offset = jnp.zeros_like(position)
    for axis in range(len(widths) - 1, 0, -1):
        position, index = jnp.divmod(position, jnp.maximum(sizes[:, axis], 1))
        offset += index * math.prod(widths[axis + 1 :])
    return offset + position * math.prod(widths[1:])


def lookup(table: Any, index: Int[Array, "..."], fill: Any = 0) -> Array:
    """`table[index]`, and `fill` where the index is past the end, as a spare slot's id is."""
    table = jnp.asarray(table)
    spare = jnp.broadcast_to(cast(fill, table.dtype), (1, *table.shape[1:]))
    return jnp.take(jnp.concatenate([table, spare]), index, axis=0, mode="clip")


def gather(values: Any, slots: Int[Array, "..."]) -> Array:
    """`lookup(values, slots)` for a large array, which this does not copy."""
    values = jnp.asarray(values)
    if is_key(values.dtype) or not values.size:
        return lookup(values, slots)
    return values.at[slots].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def unless_empty(lengths: Int[Array, "segments"], fn: Callable[[], Any]) -> Any:
    """`fn()`; or if every segment is empty, junk with a zero gradient, for the caller to mask."""
    if not is_traced(lengths) and np.any(np.asarray(lengths)):
        return fn()
    some = jnp.any(lengths > 0)
    traced, types = jax.make_jaxpr(fn, return_shape=True)()
    run = lambda arrays: jax.tree.unflatten(
        jax.tree.structure(types), jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, arrays))()
    )
    names = {eqn.primitive.name for eqn in equations_within(traced.jaxpr)}
    # Inside `shard_map`, a gate must not make an array vary over more axes than it was traced with.
    keeps_types = all(varying_axes(some) <= varying_axes(x) for x in traced.consts if _moves(x))
    if keeps_types and not traced.effects and names.isdisjoint(_UNSAFE_ON_JUNK):
        # A branch would stop XLA from fusing, and would copy all that the gradient keeps. So `fn`
        # runs regardless, and the gradients of the arrays that it uses are cut off instead.
        gate = lambda x: jnp.where(some, x, jax.lax.stop_gradient(x)) if _moves(x) else x
        return run(list(map(gate, traced.consts)))

    def zeros(like: Any) -> Array:
        axes = like.manual_axis_type.varying if like.manual_axis_type else ()
        return varying_over(jnp.zeros(like.shape, like.dtype), axes)

    return jax.lax.cond(some, lambda: run(traced.consts), lambda: jax.tree.map(zeros, types))


def _moves(x: Any) -> bool:
    return is_traced(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def rows(flags: Any, like: Any) -> Any:
    """`flags`, which has one entry for each row of `like`, shaped to broadcast against it."""
    return flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim))

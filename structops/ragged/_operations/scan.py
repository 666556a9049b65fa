"""A scan that starts again at each segment.

The slots are dealt into lanes of whole segments, which advance side by side. So a step of a
recurrent network is a matrix product, and the work is about 1.5 times the capacity.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from structops._core.arrays import is_traced
from structops._core.meshes import on_any_mesh
from structops._core.tracing.closure import hoist
from structops.ragged._layout import lookup, rows, unless_empty
from structops.ragged._ragged import Ragged, expect_ragged
from structops.ragged._segments import longest


@on_any_mesh
def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: PyTree,
    r: "Ragged | PyTree[Ragged]",
    *,
    reverse: bool = False,
    init_per_segment: bool = False,
) -> tuple[PyTree, PyTree]:
    """`jax.lax.scan(step, init, segment)` for each segment.

    Returns each segment's last carry, stacked (`init` for an empty one), and the outputs as a
    `Ragged`, or a pytree of them. With `init_per_segment`, `init` has one row a segment.
    `r` may be a pytree of batches with one layout, and `step` then gets that pytree of elements.

    >>> from structops import ragged
    >>> r = ragged.Ragged.from_list([[1, 2, 3], [], [4]])
    >>> last, before = ragged.scan(lambda carry, x: (10 * carry + x, carry), 0, r)
    >>> last.tolist(), before.values.tolist()
    ([123, 0, 4], [0, 1, 12, 0])
    """
    r, values = _one_layout(r)
    n = r.num_segments
    init = jax.tree.map(jnp.asarray, init)
    if not init_per_segment:
        init = jax.tree.map(lambda x: jnp.broadcast_to(x, (n, *x.shape)), init)
    elif any(x.shape[:1] != (n,) for x in jax.tree.leaves(init)):
        raise ValueError(
            f"With `init_per_segment`, every leaf of `init` must have {n} rows, one a segment, "
            f"got shapes {[x.shape for x in jax.tree.leaves(init)]}."
        )
    one = lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype, weak_type=_weak(x))
    probe = jax.eval_shape(jax.vmap(step), *jax.tree.map(one, (init, values)))
    if not isinstance(probe, tuple | list) or len(probe) != 2 or not _like(probe[0], init):
        raise TypeError(
            f"`step` must return (carry, output), with a carry like `init`, got {probe}."
        )
    # A Python number in `init` takes the type that `step` gives it, as in `lax.scan`.
    init = jax.tree.map(lambda x, y: x.astype(y.dtype) if _weak(x) else x, init, probe[0])

    if not n or not longest(r):
        zeros = lambda y: r.with_values(jnp.zeros((r.capacity, *y.shape[1:]), y.dtype))
        return r._spoil(init), jax.tree.map(zeros, probe[1])

    run = _scan
    if _runs_at_once():
        # A hoisted step compares by what it computes, whichever closure it came from.
        row = lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
        step, run = hoist(step, *jax.tree.map(row, (init, values))), _compiled_scan
    last, ys = unless_empty(r.lengths, lambda: run(step, init, values, r, reverse))
    return r._spoil(_where(jnp.asarray(r.lengths) > 0, last, init)), jax.tree.map(r._with, ys)


def _runs_at_once() -> bool:
    """Whether no `jit` or `shard_map` is around the caller, so that a loop compiles by itself."""
    staged = is_traced(jax.lax.iota(jnp.int32, 1))
    return not staged and not jax.sharding.get_abstract_mesh().manual_axes


def _scan(step: Callable, init: PyTree, values: PyTree, r: Ragged, reverse: bool) -> tuple:
    last, ys = _in_lanes(step, init, _rows(values, r._mirrored) if reverse else values, r)
    return last, _rows(ys, r._mirrored) if reverse else ys


_compiled_scan = jax.jit(_scan, static_argnums=4)


def _one_layout(tree: PyTree) -> tuple[Ragged, PyTree]:
    """The layout that all batches in `tree` must share, and `tree` with their values for them."""
    batches, structure = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, Ragged))
    layout = expect_ragged(batches[0] if batches else tree)
    for other in batches[1:]:
        layout = layout._matched(expect_ragged(other), "The inputs of `scan`")
    return layout, jax.tree.unflatten(structure, [jnp.asarray(r.values) for r in batches])


def _weak(x: Array) -> bool:
    return jax.typeof(x).weak_type


def _like(a: PyTree, b: PyTree) -> bool:
    form = lambda tree: (jax.tree.structure(tree), [x.shape[1:] for x in jax.tree.leaves(tree)])
    return form(a) == form(b)


def _rows(tree: PyTree, index: Array) -> PyTree:
    return jax.tree.map(lambda x: lookup(x, index), tree)


def _where(flags: Bool[Array, "rows"], a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jnp.where(rows(flags, x), x, y), a, b)


def _in_lanes(step: Callable, init: PyTree, values: PyTree, r: Ragged) -> tuple[PyTree, PyTree]:
    # Lane j has the segments that start in slots [j * stride, (j + 1) * stride).
    stride, steps = 2 * longest(r), min(3 * longest(r), r.capacity)
    lanes = -(-r.capacity // stride)
    ids, starts, positions = jnp.asarray(r.segment_ids), r._starts, r._positions
    total, arange = jnp.sum(r.lengths), functools.partial(jnp.arange, dtype=jnp.int32)
    edges = lookup(starts, jnp.searchsorted(starts, stride * arange(lanes + 1)), total)
    slots = edges[None, :-1] + arange(steps)[:, None]
    busy = slots < edges[None, 1:]
    # An idle lane repeats the very first step, where `step` is known to be defined.
    slots = jnp.where(busy, slots, 0)

    def advance(carry: PyTree, inputs: tuple) -> tuple[PyTree, tuple[PyTree, PyTree]]:
        x, segment, first, busy = inputs
        args = _where(first, jax.tree.map(lambda c: c[segment], init), carry), x
        carry, y = jax.vmap(step)(*_where(busy, args, jax.lax.stop_gradient(args)))
        return carry, (carry, y)

    start = _rows(init, ids[slots[0]])
    xs = jax.tree.map(lambda x: x[slots], values)
    _, outputs = jax.lax.scan(advance, start, (xs, ids[slots], positions[slots] == 0, busy))
    carries, ys = jax.tree.map(lambda x: x.reshape(steps * lanes, *x.shape[2:]), outputs)
    lane = lookup(starts, ids) // stride
    place = (arange(r.capacity) - edges[lane]) * lanes + lane
    last = _rows(carries, lookup(place, jnp.maximum(starts + r.lengths - 1, 0)))
    return last, _rows(ys, place)

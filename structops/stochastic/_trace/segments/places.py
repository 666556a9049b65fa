"""Where the elements of all segments are computed, and how values pass between the two levels.

An inner plate has a *place* for each slot of the batch. A scan deals whole segments into lanes that
advance side by side, and has a place for each lane and step. A place that holds no live element
repeats the work of one that does, so it computes nothing that the model couldn't.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from structops import ragged
from structops._core.arrays import usual_promotion
from structops._core.folds import running_sum
from structops.ragged._layout import gather, ids_from_lengths, lookup
from structops.ragged._segments import longest
from structops.stochastic._trace.named import Axes, Named, axes_of, call_named, map_named, select
from structops.stochastic._trace.program import Axis, Kind, ordered

# A step of a loop costs about as much as this many more lanes would.
_LANES_PER_STEP = 12
_LEAST_BLOCK = 128


class Places(eqx.Module):
    """The fields are arrays while a model is traced, and `Named` once they are `bound`."""

    layout: Any
    """The batch, without its values."""
    filled: Any
    """Whether each segment has a live element."""
    live: Any
    """Whether each place holds one."""
    ids: Any
    """The segment of the element that each place holds or repeats."""
    positions: Any
    """Its index in that segment."""
    slots: Any
    """Its slot in the batch."""
    lanes: "Lanes | None" = None
    is_plain: bool = eqx.field(static=True, default=False)
    """Whether the places are the slots, of which all are live but the spare ones."""
    axis: Any = eqx.field(static=True, default=None)
    time: Any = eqx.field(static=True, default=None)

    def bound(self) -> "Places":
        """These `Named` arrays, with names for the axes of the segments, the lanes and time."""
        along = [self.axis] if self.time is None else [self.time, self.axis]
        place = lambda x: x.bind_each(along[: len(x.shape)])
        segment = lambda x: x.bind(self.axis.above[0])
        if lanes := self.lanes:
            named = (
                place(lanes.first),
                place(lanes.last),
                segment(lanes.starts),
                segment(lanes.ends),
            )
            lanes = Lanes(*named, lanes.places, lanes.busiest, lanes.is_one_each)
        each = {name: place(getattr(self, name)) for name in ("live", "ids", "positions", "slots")}
        return dataclasses.replace(self, filled=segment(self.filled), lanes=lanes, **each)

    def lift(self, x: Named) -> Named:
        """A segment's value, at each place of its elements."""
        segments, *phases = self.axis.above
        if phases and phases[0] in x.axes and self.lanes:
            later, first = (x.take(phases[0], Named(i)) for i in range(2))
            x = select(self.lanes.first, first, later)
        return call_named(gather, x.release(segments), self.ids) if segments in x.axes else x

    def flat(self, x: Named, fill: int = 0) -> Named:
        """The value with a leading axis of slots, which the model sees."""
        x = self.lift(x).release(self.axis)
        if self.lanes is None:
            return x
        return call_named(
            functools.partial(pick, fill=fill), x.release(self.time), self.lanes.places
        )

    def sum(self, x: Named) -> Named:
        """The sum over each segment's live elements."""
        return self._reduced(_add_up, x, 0)

    def product(self, x: Named) -> Named:
        multiply = lambda values, r: ragged.prod(r._replace(values=values))
        return self._reduced(multiply, x, 1)

    def _reduced(self, reduce: Any, x: Named, empty: int) -> Named:
        """Other axes go behind that of the slots, so that each slot's entries are adjacent."""
        segments, time = self.axis.above[0], self.time
        x = self.lift(x) if self.is_plain else self.lift(x).where(self.live, empty)
        if self.lanes and self.lanes.is_one_each:
            whole = jnp.prod if empty else jnp.sum
            return x.reduce(whole, [time]).rename({self.axis: segments})
        mapped = axes_of([self.layout.lengths, self.lanes and self.lanes.places])
        others = ordered(set(x.axes) - {self.axis, time, *mapped})
        result = call_named(reduce, self.flat(x.release_each(others), empty), self.layout)
        return result.bind_each([segments, *others])

    def at_ends(self, x: Named, empty: Named) -> Named:
        """The value at each segment's last step, or `empty` if it has none."""
        assert self.lanes is not None
        return self._at(self.lanes.ends, x, empty)

    def at_starts(self, first: Named, x: Named, empty: Named) -> Named:
        """The same at each segment's first step. `first` is the value at the lanes' first."""
        assert self.lanes is not None
        if self.lanes.is_one_each:
            return select(self.filled, first.rename({self.axis: self.axis.above[0]}), empty)
        return self._at(self.lanes.starts, x, empty)

    def _at(self, places: Named, x: Named, empty: Named) -> Named:
        found = call_named(pick, x.release_each([self.time, self.axis]), places)
        return select(self.filled, found, empty)

    def as_ragged(self, x: Named) -> ragged.Ragged:
        """A value along plates and scans. Those around the segments' plate make a stack."""
        outer, inner = self._sides(x.axes)
        # A dense scan inside the segments' plate has recorded the same layout at each step.
        once = lambda y: y.first(axis for axis in inner if axis.kind is Kind.TIME)
        places = map_named(once, self)
        x = places.flat(x.release_each(inner))
        layout = map_named(lambda y: y.spread(outer).array, places.layout)
        return layout._replace(values=x.spread(outer).array)

    def from_flat(self, values: Array, around: Axes) -> Named:
        """The values of such a `Ragged`, at this step's places."""
        outer, inner = self._sides(around)
        x = Named(values).bind_each(outer)
        return call_named(gather, x, self.slots).bind_each(inner)

    def _sides(self, axes: Axes) -> tuple[Axes, Axes]:
        """The axes outside the segments' plate, and those inside it, apart from the elements'."""
        edge = self.axis.above[0].order
        others = [axis for axis in axes if axis not in (self.axis, self.time)]
        return tuple(a for a in others if a.order < edge), tuple(
            a for a in others if a.order > edge
        )


class Lanes(eqx.Module):
    """What a scan's places have besides. A place's number counts the lanes of each step in turn."""

    first: Any
    """Whether each place starts a segment. With one segment a lane, it is the same for all."""
    last: Any
    """Whether it ends one."""
    starts: Any
    """The number of each segment's first place."""
    ends: Any
    places: Any
    """The number of each slot's place."""
    busiest: Any
    """The lane that the idle ones repeat."""
    is_one_each: bool = eqx.field(static=True)


@jax.custom_jvp
def _add_up(values: Array, r: ragged.Ragged) -> Array:
    """Each segment's sum, by way of its sums in blocks of slots, which bounds the rounding.

    `ragged.sum` counts its blocks from each segment's start, and takes longer to find them.
    """
    n = r.num_segments  # A spare slot's id is this, or 1 more in a spoiled batch.
    if longest(r) <= _LEAST_BLOCK:
        return _sorted_sum(values, r.segment_ids, n + 2)[:n]
    bits = max(_LEAST_BLOCK, math.isqrt(longest(r))).bit_length() - 1
    count, slots = n + 2 + (r.capacity >> bits), jnp.arange(r.capacity, dtype=jnp.int32)
    sums = _sorted_sum(values, r.segment_ids + (slots >> bits), count)
    nexts = jnp.arange(1, n + 1, dtype=jnp.int32) + (running_sum(r.lengths) >> bits)
    return _sorted_sum(sums, running_sum(jnp.zeros(count, jnp.int32).at[nexts].set(1)), n + 1)[:n]


@_add_up.defjvp
def _add_up_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _add_up(*primals), _add_up_changes(
        tangents[0], primals[1].segment_ids, primals[1].num_segments
    )


@jax.jit(static_argnums=2)
def _add_up_changes(changes: Array, ids: Array, n: int) -> Array:
    """A gradient has no sums to round, so this needs no blocks, and transposes to one gather."""
    sums = _sorted_sum(changes, ids, n + 2)[:n]
    # Without a branch, XLA would compute a segment's cotangent again for each of its elements.
    return jax.lax.cond((ids[:1] < n).any(), lambda x: x, jnp.zeros_like, sums)


def _sorted_sum(values: Array, ids: Array, count: int) -> Array:
    return jax.ops.segment_sum(
        values, ids, count, indices_are_sorted=True, mode="promise_in_bounds"
    )


def pick(x: Array, places: Array, fill: int = 0) -> Array:
    """The entries at the places with these numbers, of an array of steps and lanes."""
    x = x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
    return lookup(x, places, fill) if fill else gather(x, places)


@usual_promotion()
def of_plate(
    r: ragged.Ragged, live: Bool[Array, "capacity"], filled: Array, is_plain: bool
) -> Places:
    slots = jnp.arange(r.capacity, dtype=jnp.int32)
    donor: Any = jnp.argmax(live).astype(jnp.int32) if r.capacity and not is_plain else 0
    repeated = lambda x: jnp.where(live, x, gather(x, donor))
    ids, positions, slots = map(
        repeated, (jnp.asarray(r.segment_ids, jnp.int32), r._positions, slots)
    )
    return Places(_layout(r), filled, live, ids, positions, slots, is_plain=is_plain)


@usual_promotion()
def of_scan(r: ragged.Ragged, is_live: Bool[Array, "segments"]) -> Places:
    """The places for the live segments. Their number is at most a few times the capacity."""
    n, arange = r.num_segments, lambda size: jnp.arange(size, dtype=jnp.int32)
    lengths = jnp.where(is_live, jnp.asarray(r.lengths, jnp.int32), 0)
    stride, count, steps = _plan(r)
    if stride is None:
        begins, loads = arange(n), lengths
    else:  # A lane has the segments that start in one stride of the live elements.
        offsets = running_sum(lengths) - lengths
        marks, back = np.arange(count + 1, dtype=np.int32), np.zeros(count + 1, np.int32)
        if steps == stride:  # The last of those might not fit, so it has the next lane to itself.
            marks, back[1:-1:2] = (marks + 1) // 2, 1
        cuts = jax.lax.cummax(jnp.searchsorted(offsets, stride * marks) - back)
        edges = jnp.append(offsets, lengths.sum(dtype=jnp.int32))[cuts]
        lane = ids_from_lengths(jnp.diff(cuts), n)
        begins, loads = (offsets - edges[lane]) * count + lane, jnp.diff(edges)
    busiest, times = jnp.argmax(loads).astype(jnp.int32), arange(steps)[:, None]
    live = times < loads
    # Once the busiest lane is idle too, all repeat its first step.
    times = jnp.where(times < loads[busiest], times, 0)
    repeated = jnp.where(live, arange(count), busiest)
    if stride is None:
        ids, positions, first = repeated, jnp.broadcast_to(times, live.shape), times[:, 0] == 0
    else:
        ids = gather(ids_from_lengths(lengths, r.capacity), edges[repeated] + times)
        positions = edges[repeated] + times - gather(offsets, ids)
        first = (positions == 0) | (loads[busiest] == 0)
    last = live & (positions == gather(lengths, ids) - 1)
    has_place = r.slot_mask & gather(is_live, r.segment_ids)
    places = gather(begins, r.segment_ids) + r._positions * count
    places = jnp.where(has_place, places, steps * count)
    ends = begins + jnp.maximum(lengths - 1, 0) * count
    # What follows the scan in a masked segment gets the results of a live one.
    source = jnp.where(is_live, arange(n), jnp.argmax(is_live).astype(jnp.int32) if n else 0)
    lanes = Lanes(first, last, begins[source], ends[source], places, busiest, stride is None)
    slots = gather(r._starts, ids) + positions
    return Places(_layout(r), (lengths > 0)[source], live, ids, positions, slots, lanes)


def _plan(r: ragged.Ragged) -> tuple[int | None, int, int]:
    """The stride, or `None` for one segment a lane; and the numbers of lanes and steps."""
    capacity, length = max(r.capacity, 1), max(longest(r), 1)
    stride = max(math.isqrt(capacity * length // _LANES_PER_STEP), 1)
    plans: list[Any] = [(None, r.num_segments, length)] if r.num_segments else []
    plans += [(capacity, 1, capacity), (length, 2 * -(-capacity // length) - 1, length)]
    if length > 1:
        plans.append((stride, -(-capacity // stride), stride + length - 1))
    return min(plans, key=lambda plan: (plan[1] + _LANES_PER_STEP) * plan[2])


def _layout(r: ragged.Ragged) -> ragged.Ragged:
    return jax.tree.map(jnp.asarray, r._replace(values=None))


def keys_at(
    key: PRNGKeyArray, salt: Any, steps: Mapping[Axis, Named], axes: Axes, places: Places | None
) -> Named:
    """The keys of `fold_keys`, where an element's indices are its segment and its position."""
    indices = {axis: Named(jnp.arange(axis.size), (axis,)) for axis in axes}
    if places is not None:
        indices[places.axis.above[0]] = places.ids
        if places.time is None:
            indices[places.axis] = places.positions
        else:
            steps = {**steps, places.time: places.positions}
            del indices[places.axis]
    keys = Named(jax.random.fold_in(key, salt))
    fold = lambda key, word: jax.random.fold_in(key, word.astype(jnp.uint32))
    for word in [*steps.values(), *(indices[a] for a in sorted(indices, key=lambda a: a.order))]:
        keys = call_named(fold, keys, word)
    return keys.spread(axes)


def places_among(axes: Sequence[Axis] | frozenset[Axis], records: Mapping[Any, Any]) -> Any:
    """The `Places` of the one of these axes that holds elements, or `None`."""
    return next((records[axis, "places"] for axis in axes if axis.above), None)


def as_result(x: Named, records: Mapping[Any, Any]) -> Any:
    """A value along plates and scans as a user gets it: an array, or else a `Ragged`."""
    places = places_among(x.axes, records)
    return x.array if places is None else places.as_ragged(x)

"""Running a scan's steps in turn, for every member and sample at once."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from structops._core.errors import any_over_vmap
from structops._core.tracing.jaxprs import without_side_work
from structops.stochastic._trace import search
from structops.stochastic._trace.masking import fill_masked, shield
from structops.stochastic._trace.named import Named, Stepped, map_named, select
from structops.stochastic._trace.program import Axis, Scan, Site, nodes_within
from structops.stochastic._trace.segments.places import Places
from structops.stochastic._trace.tracing import compiled_once

# For fewer steps, guessing the carry saves less than it takes to compile.
_FEWEST_TO_GUESS = 64


def run_scan(outer: Any, scan: Scan, inputs: list[Named]) -> list[Named]:
    """The scan's outputs. What its steps record goes into `outer`, an `Evaluation`."""
    time, start, end = scan.time, scan.num_closed, scan.num_closed + scan.num_carry
    carried, analysis = scan.body.invars[start:end], outer.analysis
    previous, starts = analysis.links[scan]
    places: Places | None = outer.records[scan.lanes, "places"] if scan.lanes else None
    above = scan.lanes.above if scan.lanes else ()
    keys: list[Any] = []

    def as_carry(x: Named, var: Var, names: Any = None, spread: bool = True) -> Named:
        axes = set(analysis.axes(var)) - set(above)
        if names is None:
            names = {axis: p for p, axis in starts.items() if p in axes and axis not in axes}
        return x.rename(names).spread(axes if spread else ()).placed(var.aval)

    def step(state: Any, now: tuple[Any, list[Any]]) -> Any:
        (carry, beam), (closed, rows, again, here) = state, stepped.at(now[1])
        inner = dataclasses.replace(outer, steps={**outer.steps, time: now[0]}, records={})
        if here is not None:
            inner = inner.among(here)
            again = [*map(as_carry, again, carried)]
            carry = [
                _resumed(*x, here)
                for x in zip(carry, again, map(analysis.axes, carried), strict=True)
            ]
            beam = map_named(lambda x, y: _resumed(x, y, (), here), beam, first_beam)
        inner.beam = beam or outer.beam
        outputs = [*map(inner.lifted, inner.run(scan.body, closed + carry + rows))]
        keys[:] = inner.records
        carry = [as_carry(x, var, previous) for x, var in zip(outputs, carried, strict=False)]
        beam, origins = search.restart(inner.beam) if scan.beam else (None, None)
        kept = None if here is None else (carry, beam)
        return (carry, beam), (outputs[scan.num_carry :], [*inner.records.values()], origins, kept)

    closed, init, rows = inputs[:start], inputs[start:end], [x.bind(time) for x in inputs[end:]]
    again = None
    if places is not None:
        closed, again = ([shield(places.lift(x), places.live) for x in xs] for xs in (closed, init))
        some = places.live.reduce(jnp.any, [time, places.axis])
        rows = [fill_masked(x.bind(places.axis), some, places.axis) for x in rows[:-1]]
        rows.append(places.live)
    stepped = Stepped((closed, rows, again, places), time)
    first_beam = search.start(scan.beam, analysis, scan.body) if scan.beam else None
    first = init if again is None else [x.first([time]) for x in again]
    state = [*map(as_carry, first, carried)], first_beam
    steps = jnp.arange(time.size, dtype=jnp.uint32)
    sites = [node for node in nodes_within(scan.body) if isinstance(node, Site)]
    is_summed = previous and all(site.axis.listed for site in sites)
    loop = _scan_carry_alone if is_summed else jax.lax.scan
    (carry, beam), (ys, records, origins, kept) = compiled_once(
        loop, step, state, (steps, stepped.xs)
    )
    timed = lambda tree: map_named(lambda x: x.bind(time, 0), tree)
    if places is not None:
        carries, beams = timed(kept)
        empty = [as_carry(x, var, spread=False) for x, var in zip(init, carried, strict=True)]
        carry = [*map(places.at_ends, carries, empty)]
        final = lambda x, y: places.at_ends(x, y.first([places.axis]))
        beam = map_named(final, beams, first_beam)
    if beam is not None:
        outer.records[scan.beam] = search.weights(beam)
        last = places.lanes.last.in_front(time) if places and places.lanes else None
        ys = search.trace_back(ys, origins, scan.trajectories, last)
    outer.records.update(zip(keys, timed(records), strict=True))
    own = {before: axis for axis, before in previous.items()}
    ys = [y.release_each([time, *filter(None, [scan.lanes])]) for y in timed(ys)]
    return [*(x.rename(own) for x in carry), *ys]


def _resumed(x: Named, init: Named, axes: tuple[Axis, ...], places: Places) -> Named:
    """The carry that each lane's step starts from, which is to vary over `axes`."""
    assert places.lanes is not None
    for phases in set(places.axis.above[1:]).intersection(axes):
        return select(Named(jnp.arange(2) == 1, (phases,)), init, x)
    if places.axis in x.axes:
        x = select(places.live, x, jax.lax.stop_gradient(x.take(places.axis, places.lanes.busiest)))
    return select(places.lanes.first, init, x)


def _scan_carry_alone(step: Any, init: Any, xs: Any) -> tuple[Any, Any]:
    """`lax.scan`, with only the carry computed in turn, and the outputs of all steps at once."""
    advance = lambda carry, x: without_side_work(lambda: step(carry, x)[0])
    in_turn = lambda: jax.lax.scan(lambda carry, x: (advance(carry, x), carry), init, xs)
    steps, leaves = xs[0], jax.tree.leaves(init)
    if len(steps) > _FEWEST_TO_GUESS and all(jnp.issubdtype(x.dtype, jnp.integer) for x in leaves):
        # Unless some outcomes are impossible, a chain's carry lists them all after one step.
        once = advance(init, jax.tree.map(lambda x: x[0], xs))
        again = jax.vmap(advance, (None, 0))(once, xs)
        moves = jax.tree.leaves(jax.tree.map(lambda x, y: (x[None] != y).any(), once, again))
        later = lambda x, y: jnp.concatenate(
            [x[None], jnp.broadcast_to(y, (len(steps) - 1, *y.shape))]
        )
        steady = lambda: (once, jax.tree.map(later, init, once))
        last, carries = jax.lax.cond(any_over_vmap(jnp.stack(moves)), in_turn, steady)
    else:
        last, carries = in_turn()
    return last, jax.vmap(lambda carry, x: step(carry, x)[1])(carries, xs)

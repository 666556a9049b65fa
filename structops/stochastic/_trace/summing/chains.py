"""The scaled backward algorithm, for a scan whose step has one site, and costs of its outcome.

Every probability is at least `exp(LEAST_LOG_FOR_PRODUCT)`, so the entries of a message are within
that factor of each other. Dividing by any one of them keeps it in range, and a step needs no
maximum or logarithm.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from structops.stochastic._trace.named import Named, Stepped, axes_of, map_named, select
from structops.stochastic._trace.program import Axis
from structops.stochastic._trace.segments.places import Places
from structops.stochastic._trace.summing.factors import Factor, contract, product
from structops.stochastic._trace.tracing import compiled_once


def sum_chain(
    moves: Named, terms: list[Factor], now: Axis, before: Axis, time: Axis, places: Places | None
) -> tuple[Factor, Factor]:
    """The message at the start, along `before`; and a factor for each step, which scales it.

    `moves` are the log-probabilities of the outcomes along `now`, and `terms` their other factors.
    """
    # The loop reads a step at a time, and is quickest with the members of plates adjacent.
    names = {a: dataclasses.replace(a, order=i) for i, a in enumerate([time, before, now], -3)}
    last = places.lanes.last if places and places.lanes else None
    moves, terms, last = map_named(lambda x: x.rename(names), (moves, terms, last))
    chain = _Chain(*names.values())
    time, before, now = names.values()
    restored = lambda x: x.rename({new: old for old, new in names.items()})
    exp, log = (lambda x, fn=fn: Named(fn(x.array), x.axes) for fn in (jnp.exp, jnp.log))
    logs = product(terms).logs
    top = jax.lax.stop_gradient(logs).reduce(jnp.max, [now])
    weights, opening = exp(logs.plus(Named(-top.array, top.axes))), None
    # Only a segment's start reads the table of first steps, so the loop can do without it.
    for phases in set(places.axis.above[1:] if places else ()).intersection(moves.axes):
        moves, opening = moves.first([phases]), moves.first([time]).take(phases, Named(1))
    start, laters = _messages(chain, weights, exp(moves), last)
    scales = chain.scale(laters, last)
    if places is not None:
        ahead = chain.ahead(laters, scales, weights, last)
        each = contract(now, ahead, exp(moves)) if opening is None else ahead
        start = places.at_starts(restored(start), restored(each), Named(1)).rename(names)
        if opening is not None:
            start = contract(now, start, exp(opening)).where(places.filled, 1)
    scale = chain.scale(start, None)  # Or else the logarithm's higher derivatives might overflow.
    start = log(start.times(_inverse(scale))).plus(log(scale))
    return Factor(restored(start)), Factor(restored(log(scales).plus(top)))


def _inverse(x: Named) -> Named:
    return Named(1 / x.array, x.axes)


@dataclasses.dataclass(frozen=True)
class _Chain:
    """The parts of a step, for one step or for all at once. `last` marks the end of a segment."""

    time: Axis
    before: Axis
    now: Axis

    def scale(self, later: Named, last: Named | None) -> Named:
        scale = jax.lax.stop_gradient(later).first([self.before])
        return scale if last is None else select(last, Named(1), scale)

    def ahead(self, later: Named, scale: Named, weights: Named, last: Named | None) -> Named:
        """The weight of this step and all later ones, for each of its outcomes."""
        later = later if last is None else select(last, Named(1), later)
        return weights.times(later.times(_inverse(scale)).rename({self.before: self.now}))

    def loop(self, step: Any, end: Named, tree: Any) -> tuple[Named, Named]:
        """The message at the start, and the one that each step is handed."""
        stepped = Stepped(tree, self.time)
        body = lambda later, rows: (step(later, *stepped.at(rows)).placed(), later)
        xs, length = stepped.xs, self.time.size
        start, laters = compiled_once(jax.lax.scan, body, end, xs, length, reverse=True)
        return start, laters.bind(self.time, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _messages(
    chain: _Chain, weights: Named, chances: Named, last: Named | None
) -> tuple[Named, Named]:
    def step(later: Named, weights: Named, chances: Named, last: Named | None) -> Named:
        ahead = chain.ahead(later, chain.scale(later, last), weights, last)
        return contract(chain.now, ahead, chances)

    axes = frozenset(axes_of([weights, chances, last])) - {chain.time, chain.now}
    end = Named(jnp.ones((), jnp.result_type(weights.array, chances.array))).spread(axes)
    return chain.loop(step, end, (weights, chances, last))


@_messages.defjvp
def _messages_jvp(chain: _Chain, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """What each step adds to the change is found for all at once, so the loop only passes it on.

    XLA's CPU runtime runs a loop of more than eight kernels on several threads, at half the speed.
    """
    start, laters = _messages(chain, *primals)
    # In this order of axes, the gradient's products need no transposes.
    now = dataclasses.replace(chain.now, order=chain.before.order - 0.5)
    flip = lambda x: x.rename({chain.now: now})
    (weights, chances), changes = map_named(flip, (primals[:2], tangents[:2]))
    last, flipped = primals[2], dataclasses.replace(chain, now=now)
    scales = chain.scale(laters, last)
    steps = lambda x, y: contract(now, flipped.ahead(laters, scales, x, last), y)
    added = jax.jvp(steps, (weights, chances), changes)[1]
    shares = _inverse(scales)
    passed = weights.times(shares if last is None else select(last, Named(0), shares))

    def step(later: Named, added: Named, passed: Named, chances: Named) -> Named:
        ahead = passed.times(later.rename({chain.before: now}))
        return contract(now, ahead, chances).plus(added)

    tree = added, passed, chances
    return (start, laters), chain.loop(step, jax.tree.map(jnp.zeros_like, start), tree)

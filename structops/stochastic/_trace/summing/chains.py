"""The scaled backward algorithm, for a scan whose step has one site, and costs of its outcome.

Every probability is at least `exp(LEAST_LOG_FOR_PRODUCT)`, so the entries of a message are within
that factor of each other. Dividing by any one of them keeps it in range, and a step needs no
maximum, exponential or logarithm.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from structops.stochastic._trace.named import Named, Stepped, axes_of, map_named
from structops.stochastic._trace.program import Axis, innermost
from structops.stochastic._trace.segments.places import Places
from structops.stochastic._trace.summing.factors import Factor, contract, product
from structops.stochastic._trace.tracing import compiled_once


def sum_chain(
    moves: Named, terms: list[Factor], now: Axis, before: Axis, time: Axis, places: Places | None
) -> tuple[Factor, Factor]:
    """The message at the start, along `before`; and a factor for each step, which scales it.

    `moves` are the log-probabilities of the outcomes along `now`, and `terms` their other factors.
    """
    # The work before the loop is laid out as the loop reads it.
    early = dataclasses.replace(time, order=0)
    moves, terms, steps = map_named(lambda x: x.rename({time: early}), (moves, terms, places))
    logs = product(terms).logs
    top = jax.lax.stop_gradient(logs).reduce(jnp.max, [now])
    weights = Named(jnp.exp(logs.array - top.aligned(logs.axes)), logs.axes)
    stepped = Stepped((weights, Named(jnp.exp(moves.array), moves.axes), steps), early)

    def scaled(message: Named) -> tuple[Named, Named]:
        scale = jax.lax.stop_gradient(message).first([before])
        return Named(message.array / scale.aligned(message.axes), message.axes), scale

    def step(later: Named, rows: list[Any]) -> tuple[Named, Any]:
        weights, chances, here = stepped.at(rows)
        if here is not None:
            later = later.where(Named(~here.lanes.last.array, here.lanes.last.axes), 1)
        later, scale = scaled(later)
        message = contract(now, weights.times(later.rename({before: now})), chances)
        message = (message if here is None else here.lift(message)).placed()
        return message, (scale, here and message)

    axes = innermost(frozenset(axes_of([logs, moves, places and places.live])) - {time, early, now})
    end = Named(jnp.ones((), jnp.result_type(moves.array, logs.array))).spread(axes)
    again = jax.checkpoint(step, prevent_cse=False)
    start, outputs = compiled_once(jax.lax.scan, again, end, stepped.xs, time.size, reverse=True)
    scales, messages = map_named(lambda x: x.bind(time, 0), outputs)
    if places is not None:
        start = places.at_starts(start, messages, Named(1))
    start, scale = scaled(start)
    log = lambda x: Named(jnp.log(x.array), x.axes)
    return Factor(log(start).plus(log(scale))), Factor(log(scales).plus(top.rename({early: time})))

"""The beam of a scan that samples without replacement, for every member and sample at once.

After each finite site, the beam holds distinct prefixes of trajectories, which are themselves a
sample without replacement. So a cost is weighed by the beam as it stands where the cost is added,
and no later draw adds to its variance.
"""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from structops._core.arrays import promoted
from structops.stochastic._estimators.beams import beam_search, unordered_weights
from structops.stochastic._trace.analysis import Analysis
from structops.stochastic._trace.named import Named, call_mapped, select
from structops.stochastic._trace.program import Axis, Body, Site, nodes_of
from structops.stochastic._trace.tracing import compiled_once


class Beam(eqx.Module):
    """One number of each kind for each prefix, along `axis`."""

    axis: Axis = eqx.field(static=True)
    log_rest: Named
    """The log-probability of all the prefixes that were dropped, which lacks `axis`."""
    log_p: Named
    score: Named
    """The log-probability with Gumbel noise, by which prefixes are ranked."""
    change: Named
    """Zero, with the derivatives of the log-probability."""
    origin: Named
    """The place of the prefix when this step began."""


class Parents(NamedTuple):
    """The place that each prefix had before a site."""

    axis: Axis
    places: Named


def start(trajectories: Site, analysis: Analysis, step: Body) -> Beam:
    """The empty prefix, and places that hold nothing yet."""
    axis, axes = trajectories.axis, analysis.parents[trajectories].axes
    sites = [node for node in nodes_of(step) if isinstance(node, Site) and node.searched]
    dtype = promoted(jnp.float32, *(site.body.outvars[-1].aval.dtype for site in sites))  # type: ignore[attr-defined]
    places = jnp.arange(axis.size, dtype=jnp.int32)
    log_p = jnp.where(places == 0, 0, -jnp.inf).astype(dtype)
    arrays = log_p, log_p, jnp.zeros_like(log_p), places
    log_rest = Named(jnp.full((), -jnp.inf, dtype)).spread(axes - {axis})
    return Beam(axis, log_rest, *(Named(x, (axis,)).spread(axes) for x in arrays))


def restart(beam: Beam) -> tuple[Beam, Named]:
    """The beam for the next step, and where each prefix was when this one began."""
    places = Named(jnp.arange(beam.axis.size, dtype=jnp.int32), (beam.axis,))
    origin = places.spread(beam.origin.axes)
    return dataclasses.replace(beam, origin=origin), beam.origin


def extend(beam: Beam, log_probs: Named, keys: Named) -> tuple[Beam, Parents, Named]:
    """The beam after a site with these log-probabilities, its parents, and its choices there."""

    def one(key: Array, log_rest: Array, log_probs: Array, *state: Array) -> tuple[Array, ...]:
        (log_p, score, change, origin), (n, factors, k) = state, log_probs.shape
        log_probs = log_probs.astype(log_p.dtype)
        noise = jax.random.gumbel(key, (factors, n, k), log_p.dtype)
        parents, (choices, log_p, score, dropped) = beam_search(log_probs, log_p, score, noise)
        chosen = log_probs[parents[:, None], jnp.arange(factors), choices].sum(-1)
        change = change[parents] + (chosen - jax.lax.stop_gradient(chosen))
        change = jnp.where(jnp.isnan(log_probs).any(), jnp.nan, change)
        log_rest = jnp.logaddexp(log_rest, dropped)
        return log_p, score, change, origin[parents], parents, choices, log_rest

    whole = [log_probs, beam.log_p, beam.score, beam.change, beam.origin]
    inputs = [keys, beam.log_rest, *(x.release(beam.axis) for x in whole)]
    *outputs, log_rest = call_mapped(one, inputs, keys.axes, [keys.axes] * 7)
    *state, parents, choices = (x.bind(beam.axis) for x in outputs)
    return Beam(beam.axis, log_rest, *state), Parents(beam.axis, parents), choices


def follow(x: Named, parents: Parents) -> Named:
    """A value of the earlier prefixes, at the places of those that continue them."""
    return x.take(*parents)


def weights(beam: Beam) -> Named:
    inputs = [beam.log_p.release(beam.axis), beam.log_rest, beam.change.release(beam.axis)]
    weigh = lambda log_p, log_rest, change: (unordered_weights(log_p, log_rest, jnp.exp(change)),)
    axes = beam.log_rest.axes
    return call_mapped(weigh, inputs, axes, [axes])[0].bind(beam.axis)


def trace_back(ys: list[Named], origins: Named, axis: Axis, last: Named | None) -> list[Named]:
    """The outputs of each step, for the trajectories that reached the end. Time comes first.

    In lanes of segments, an end is wherever `last` is true.
    """

    def step(places: Named, now: tuple[list[Named], Named, Any]) -> tuple[Named, list[Named]]:
        places = places if last is None else select(now[2], ends, places)
        return now[1].take(axis, places), [y.take(axis, places) for y in now[0]]

    ends = Named(jnp.arange(axis.size, dtype=jnp.int32), (axis,)).spread(origins.axes)
    return (
        compiled_once(jax.lax.scan, step, ends, (ys, origins, last), reverse=True)[1] if ys else []
    )

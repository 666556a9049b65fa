"""A site's work in three stages: its noise, its values and its weight.

Only the values must be computed in the model's order. The noise of like sites is drawn beforehand
in one call, and their weights follow in another. A site in a Python loop then adds a few equations
to the program, and no random number generator of its own.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var
from jaxtyping import Array, PRNGKeyArray

from structops._core.tracing import jaxprs
from structops.stochastic._trace.program import Atom, Body, Call, Kind, Site


class Stages(NamedTuple):
    noise: Body
    """From the key to what depends on nothing else, which may be just the key."""
    values: Body
    """From the closure and the noise to the site's outputs, without a weight that comes later."""
    weight: Body | None
    """From some of the closure and the values to the weight."""


def stages_of(site: Site) -> Stages:
    steps: list[Any] = site.body.steps
    (*closed, key), outvars = site.body.invars, site.body.outvars
    noise, users = Body([key], [], [key]), [eqn for eqn in steps if key in eqn.invars]
    if len(users) == 1 and read_by(users) == [key] and not (users[0].effects or key in outvars):
        noise = Body([key], users, users[0].outvars)
        steps = [eqn for eqn in steps if eqn is not users[0]]
    inputs: list[Any] = [*closed, *noise.outvars]
    if site.has_weight and not site.has_control and site.axis.kind is Kind.DRAWS:
        *values, ratio = outvars
        weight = _needed(steps, [ratio], values)
        if all(var in closed or var in values for var in weight.invars):
            return Stages(noise, _needed(steps, values, [])._replace(invars=inputs), weight)
    return Stages(noise, Body(inputs, steps, outvars), None)


def _needed(eqns: Sequence[JaxprEqn], outvars: list[Atom], known: Sequence[Atom]) -> Body:
    """The equations that have effects, or that give `outvars` from what is `known`."""
    wanted, kept = dict.fromkeys(atom for atom in outvars if isinstance(atom, Var)), []
    for eqn in reversed(eqns):
        if eqn.effects or any(var in wanted and var not in known for var in eqn.outvars):
            kept.append(eqn)
            wanted = {var: None for var in wanted if var not in eqn.outvars}
            wanted.update(dict.fromkeys(read_by([eqn])))
    return Body(list(wanted), [*reversed(kept)], outvars)


def likeness(body: Body) -> Hashable:
    """A key that two bodies share only if they compute the same thing.

    Unlike `jaxpr_key`, it looks into no nested function, which would take longer than it saves.
    """
    eqns: list[Any] = body.steps
    numbers = {
        var: i for i, var in enumerate([*body.invars, *(v for e in eqns for v in e.outvars)])
    }
    name = lambda a: (a.aval, np.asarray(a.val).tobytes()) if isinstance(a, Literal) else numbers[a]
    steps = tuple((e.primitive, *e.params.items(), *map(name, e.invars)) for e in eqns)
    return steps, *map(name, body.outvars)


@functools.partial(jax.jit, static_argnums=2)
def fold_keys(key: PRNGKeyArray, words: tuple[Any, ...], sizes: tuple[int, ...]) -> PRNGKeyArray:
    """A key for each index of `sizes`, which stays the same when the sizes grow."""
    for word in words:
        key = jax.random.fold_in(key, word)
    for depth, size in enumerate(sizes):
        fold = jax.vmap(jax.random.fold_in, (None, 0))
        for _ in range(depth):
            fold = jax.vmap(fold, (0, None))
        key = fold(key, jnp.arange(size, dtype=jnp.uint32))
    return key


def read_by(steps: Sequence[JaxprEqn | Call]) -> list[Var]:
    return list(dict.fromkeys(a for step in steps for a in step.invars if isinstance(a, Var)))


def run_equations(body: Body, bind: Callable[..., Any], *arrays: Array) -> tuple[Any, ...]:
    """The outputs of a body that has no nodes."""
    inputs = dict(zip(body.invars, arrays, strict=True))
    values = jaxprs.run_equations(body.steps, inputs, bind)
    return tuple(jaxprs.read(values, atom) for atom in body.outvars)

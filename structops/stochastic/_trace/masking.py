"""Keeping what masked members hold out of values and derivatives.

Dropping a masked member's cost is not enough: its cotangent is then zero, and zero times NaN is
NaN. So a masked member computes on a copy of a live member's inputs.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from structops.stochastic._trace.named import Named
from structops.stochastic._trace.nested import Rewrite
from structops.stochastic._trace.program import Axis


def fill_masked(x: Named, mask: Named, plate: Axis) -> Named:
    """`x`, with each masked member's value replaced by that of a live member.

    The live member comes from the same plate if that has one.
    """
    array, axes = x.spread(mask.axes)
    if not jnp.size(array):
        return Named(array, axes)
    live = _as_wide(mask.aligned(axes), array)
    for axis in sorted(mask.axes, key=lambda axis: (axis is not plate, -axis.order)):
        position = axes.index(axis)
        first = jnp.argmax(live, position, keepdims=True)
        donor = _member(jax.lax.stop_gradient(array), first, position)
        array, live = jnp.where(live, array, donor), live.any(position, keepdims=True)
    if jnp.issubdtype(array.dtype, jnp.inexact):
        array = jnp.where(live, array, 1)
    return Named(array, axes)


def _member(array: Array, index: Array, axis: int) -> Array:
    """`jnp.take_along_axis` for one index, also where the axis is divided among devices."""
    take, sharding = lambda x, i: jnp.take_along_axis(x, i, axis), jax.typeof(array).sharding
    if not any(sharding.spec):
        return take(array, index)
    spec = jax.P(*(None if i == axis else part for i, part in enumerate(sharding.spec)))
    return jax.sharding.auto_axes(take, out_sharding=sharding.update(spec=spec))(array, index)


def shield(x: Named, mask: Named) -> Named:
    """A value that the plate closes over, with no derivative unless a live member reads it."""
    if not (isinstance(x.array, jax.core.Tracer) and jnp.issubdtype(x.array.dtype, jnp.inexact)):
        return x
    read = mask.reduce(jnp.any, set(mask.axes) - set(x.axes)).aligned(x.axes)
    return Named(
        jnp.where(_as_wide(read, x.array), x.array, jax.lax.stop_gradient(x.array)), x.axes
    )


def with_indices_outside(closed: Any, plates: Sequence[Axis], is_model: bool) -> Any:
    """A traced function whose nested programs are handed the index of each of these plates.

    Only among a model's own equations does `axis_index` give the member that a masked one stands
    for. So a function that is not part of the model, such as a site's, closes over the indices.
    """
    axis_env = [(plate.name, plate.size) for plate in plates]
    names = dict(axis_env)
    is_index = lambda eqn: eqn.primitive.name == "axis_index" and eqn.params["axis_name"] in names
    rewrite = Rewrite(is_index, lambda e, _, at: [at[e.params["axis_name"]]], axis_env=axis_env)
    if not any(rewrite.applies(e) for e in closed.jaxpr.eqns if not (is_model and is_index(e))):
        return closed
    indices = lambda: {name: jax.lax.axis_index(name) for name in names}
    outside = None if is_model else indices()
    run = lambda *args: rewrite.run(closed, outside or indices(), *args)
    try:
        return jax.make_jaxpr(run, axis_env=axis_env)(*closed.in_avals)
    except NotImplementedError as error:
        raise ValueError(
            f"`lax.axis_index` of a masked plate, among {list(names)}, can't be used inside "
            f"`{error}`. Call it in the plate's own function, and pass the index in."
        ) from None


def _as_wide(mask: Array, like: Array) -> Array:
    return mask.reshape(mask.shape + (1,) * (like.ndim - mask.ndim))

"""Equations on elements that read their segments' values.

A segment may hold a large table, such as a distribution over a vocabulary, of which an element
reads one entry. So a lookup goes into the tables of all segments, and none is copied to elements.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Int, Shaped

from structops._core.arrays import promoted
from structops._core.tracing import jaxprs
from structops.ragged._layout import gather
from structops.stochastic._trace.named import Axes, Named, call_mapped
from structops.stochastic._trace.nested import bind_in_context
from structops.stochastic._trace.program import Body
from structops.stochastic._trace.segments.places import Places
from structops.stochastic._trace.stages import run_equations

_LOOKUPS = ("take_along_axis", "_take")


class _Row(NamedTuple):
    table: Shaped[Array, "segments ..."]
    segment: Int[Array, ""]


def run_on_elements(
    body: Body,
    inputs: Sequence[Named],
    axes: Axes,
    results: Sequence[Axes],
    bind: Callable[..., Any],
    places: Places,
) -> list[Named]:
    """Run plain equations for each index of `axes`, which include that of the elements."""
    segments = places.axis.above[0]
    is_row = [segments in x.axes and bool(x.shape and segments.size) for x in inputs]
    arrays = [
        x.release(segments) if row else places.lift(x)
        for x, row in zip(inputs, is_row, strict=True)
    ]

    def one(segment: Array, *arrays: Array) -> tuple[Any, ...]:
        args: list[Any] = [
            _Row(x, segment) if row else x for x, row in zip(arrays, is_row, strict=True)
        ]
        return run_equations(body, functools.partial(_bind, bind), *args)

    return call_mapped(one, [places.ids, *arrays], axes, results)


def _bind(bind: Callable[..., Any], eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    name = eqn.primitive.name
    if args and isinstance(args[0], _Row):
        if name == "jit" and eqn.params["name"] in _LOOKUPS and not eqn.params["jaxpr"].consts:
            jaxpr = eqn.params["jaxpr"].jaxpr
            inputs = dict(zip(jaxpr.invars, args, strict=True))
            apply = functools.partial(_bind, bind_in_context)
            values = jaxprs.run_equations(jaxpr.eqns, inputs, apply)
            return [_copied(jaxprs.read(values, atom)) for atom in jaxpr.outvars]
        if name in ("gather", "dynamic_slice"):
            read = _gather if name == "gather" else _slice
            return [read(args[0], *map(_copied, args[1:]), **eqn.params)]
    return bind(eqn, [*map(_copied, args)])


def _copied(x: Any) -> Any:
    return gather(*x) if isinstance(x, _Row) else x


def _slice(row: _Row, *starts: Array, slice_sizes: tuple[int, ...]) -> Array:
    starts = tuple(jnp.asarray(x, _index_type(starts[0])) for x in (row.segment, *starts))
    sizes = (1, *slice_sizes)
    return jax.lax.dynamic_slice(row.table, starts, sizes, allow_negative_indices=False)[0]


def _gather(row: _Row, indices: Array, **params: Any) -> Array:
    old, shift = params["dimension_numbers"], lambda axes: tuple(axis + 1 for axis in axes)
    numbers = old._replace(
        collapsed_slice_dims=(0, *shift(old.collapsed_slice_dims)),
        start_index_map=(0, *shift(old.start_index_map)),
        operand_batching_dims=shift(old.operand_batching_dims),
    )
    segment = jnp.broadcast_to(row.segment, (*indices.shape[:-1], 1))
    both = jnp.concatenate([x.astype(_index_type(indices)) for x in (segment, indices)], -1)
    options = {name: params[name] for name in ("mode", "fill_value")}
    return jax.lax.gather(row.table, both, numbers, (1, *params["slice_sizes"]), **options)


def _index_type(index: Any) -> Any:
    """A type for this index and for a segment's."""
    dtype = promoted(index)
    return dtype if dtype.itemsize >= 4 else jnp.int32

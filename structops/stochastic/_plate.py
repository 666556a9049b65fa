"""Plates: a `vmap` whose members may sample."""

from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, PyTree

from structops._core.arrays import as_size, usual_promotion
from structops.stochastic._checks import as_scalar, in_range
from structops.stochastic._members import Members
from structops.stochastic._segment import Segment, locate
from structops.stochastic._trace.program import Kind, Plate
from structops.stochastic._trace.tracing import Layout, Mode, current_scope, trace, type_of


def plate(
    name: str,
    fn: Callable[..., Any],
    *,
    total: ArrayLike | None = None,
    mask: Bool[ArrayLike, "members"] | None = None,
    size: int | None = None,
    in_axes: Any = 0,
    over: Literal["elements", "segments"] = "elements",
) -> Callable[..., PyTree]:
    """Like `jax.vmap(fn, in_axes, axis_name=name)`, for a function that samples or adds costs.

    Members draw independently, their costs are summed, and each member's cost is credited to its
    own draws alone. The result returns the stacked outputs. A cost made from those, or through a
    collective over `name`, is credited to the draws of every member.

    Args:
        total: the size of the whole population. The costs added inside are multiplied by `total`
            over the number of live members; the outputs are not.
        mask: false for members to leave out. What they hold, NaN too, reaches no value or
            derivative, and their outputs are zero. Collectives over a masked plate raise.
        size: the number of members, needed only if no argument is mapped.
        in_axes: as in `jax.vmap`. The members of a `Ragged` are its elements, its spare slots are
            masked, and each output is then a `Ragged` of the same layout.
        over: with "segments", the members of a `Ragged` are its real segments, and other mapped
            arrays have a row for each segment. `fn` gets a handle on its segment, for an inner
            plate or `scan` and for `structops.ragged`'s reductions. Those give handles too, and
            one that `fn` returns becomes a `Ragged`.

    >>> import jax, jax.numpy as jnp
    >>> from structops import stochastic as st
    >>> @st.expectation
    ... def loss(logits):
    ...     def one(logit):
    ...         st.add_cost(st.sample("z", st.Bernoulli(logits=logit), st.Enumerate()))
    ...     st.plate("data", one, total=100)(logits)
    >>> float(loss(jnp.zeros(40), key=jax.random.key(0)))
    50.0
    >>> from structops import Ragged
    >>> @st.expectation
    ... def spread(docs):
    ...     def doc(words):
    ...         z = st.sample("z", st.Bernoulli(probs=0.5), st.Enumerate())
    ...         st.plate("words", lambda word: st.add_cost((word - z) ** 2))(words)
    ...     st.plate("docs", doc, over="segments")(docs)
    >>> float(jax.jit(spread)(Ragged.from_list([[0.0, 1.0], [], [1.0]]), key=jax.random.key(0)))
    1.5
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function, got {fn!r}.")
    if over not in ("elements", "segments"):
        raise ValueError(f'`over` must be "elements" or "segments", got {over!r}.')
    total = total.item() if isinstance(total, np.generic) else total
    if isinstance(total, int | float):
        if not 0 < total < float("inf"):
            raise ValueError(f"`total` must be positive and finite, got {total}.")
    elif total is not None:
        # A segment of length 0 stands for a population of 0.
        total = as_scalar(in_range(total, "total", lambda x: x < 0, "at least 0"), "total")
    size = None if size is None else as_size(size, "`size`")

    def mapped(*args: Any, **kwargs: Any) -> Any:
        scope = current_scope("plate")
        scope.names.claim(name, "plate")
        members = Members(name, (args, kwargs), in_axes, size, mask, over == "segments", scope)
        live, segment = members.live, members.segment
        rows = members.arrays + ([] if live is None else [live])
        divided = [jax.typeof(x).sharding.spec[0] for x in rows if not scope.is_divided]
        mesh_axes = next(filter(None, divided), None)
        above = () if segment is None else (segment._axis,)
        axis = scope.names.new_axis(
            name, members.size, Kind.PLATE, mesh_axes=mesh_axes, above=above
        )
        is_segment = lambda x: isinstance(x, Segment)
        inner, outputs = scope.child(), Layout(lambda x: eqx.is_array_like(x) or is_segment(x))
        inner.is_divided |= mesh_axes is not None
        inner.masked += (axis,) * (live is not None)
        if segment is not None:
            inner.elements = axis
            locate(scope, members.places(), axis)
        deferred = []
        if total is not None:
            with usual_promotion():
                scale = total / members.count()
                if scope.mode is Mode.SUM:
                    deferred.append(jnp.asarray(scale))
                else:
                    inner.scale = scale if scope.scale is None else scope.scale * scale
        layouts: list[Any] = []

        def one(*arrays: Array) -> list[Any]:
            if live is not None:
                inner.live = scope.live_inside(arrays[-1], axis)
            args, kwargs = members.arguments(arrays[len(deferred) :], axis, plate)
            results = outputs.split(fn(*args, **kwargs))
            layouts[:] = [x._returned_from(axis) if is_segment(x) else None for x in results]
            masked = lambda x: x if live is None else jnp.where(arrays[-1], x, jnp.zeros_like(x))
            return [x._values() if is_segment(x) else masked(x) for x in results]

        inputs = [*map(type_of, deferred), *(type_of(x, x.shape[1:]) for x in rows)]
        traced = trace(one, inputs, inner, axis)
        shown = total if isinstance(total, int | float | None) else "an array"
        whole = tuple(r is not None for r in layouts) if over == "segments" else None
        closed = traced.closed + deferred
        node = Plate(axis, traced.body, len(closed), live is not None, shown, bool(deferred), whole)
        types = [
            type_of(x, (axis.size, *x.shape), mesh_axes) if r is None else type_of(x)
            for x, r in zip(traced.types, layouts, strict=True)
        ]
        results = scope.emit(node, closed + rows, types)
        return outputs.join([*map(members.result, results, layouts)])

    return mapped

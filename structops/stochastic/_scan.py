"""A `lax.scan` whose steps may sample."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from structops._core.arrays import as_size, usual_promotion
from structops.ragged import Ragged
from structops.ragged._layout import gather
from structops.stochastic._segment import (
    Segment,
    advice_on_lists,
    is_batch,
    locate,
    one_layout,
    refuse_nested,
)
from structops.stochastic._trace.program import Body, Kind, Scan, Site
from structops.stochastic._trace.segments.places import of_scan, pick
from structops.stochastic._trace.tracing import (
    Layout,
    Mode,
    Scope,
    Traced,
    current_scope,
    trace,
    type_of,
)

_Carry = TypeVar("_Carry")
_Output = TypeVar("_Output")


def scan(
    name: str,
    step: Callable[[_Carry, PyTree], tuple[_Carry, _Output]],
    init: _Carry,
    xs: PyTree = None,
    length: int | None = None,
    n: int = 1,
    *,
    replace: bool = True,
) -> tuple[_Carry, _Output]:
    """Like `lax.scan`, for a `step` that samples or adds costs, along `n` trajectories.

    A step's cost is credited to the draws that it descends from, and so never to later ones. With
    `n > 1` each trajectory's baseline is the cost to go of the others. A site with several
    independent draws of its own keeps them apart from step to step, like trajectories. Enumerated
    sites are summed out step by step, if the carry remembers no more than its own step's draws.
    Other sites that weigh outcomes serve only the costs of their own step.

    With `replace=False` the trajectories are distinct: a stochastic beam search chooses the values
    of the step's finite sites, and `UnorderedSet`'s weights keep every derivative unbiased. See
    Kool, van Hoof and Welling (2019), "Stochastic beams and where to find them".

    Inside a plate over segments, `xs` may be the handle on a segment, or a pytree of them. The scan
    then takes that segment's own number of steps, and its stacked outputs are handles too.

    >>> import jax
    >>> from structops import stochastic as st
    >>> @st.expectation
    ... def spread():
    ...     def step(x, _):
    ...         return x + st.sample("move", st.Normal(0.0, 1.0)), None
    ...     x, _ = st.scan("walk", step, 0.0, length=10, n=10_000)
    ...     return x**2
    >>> round(float(spread(key=jax.random.key(0))))
    10
    """
    scope = current_scope("scan")
    scope.names.claim(name, "scan")
    structure: Any
    carry, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, init))
    rows, row_structure = jax.tree.flatten(xs, is_leaf=_is_one_batch)
    places: Any = None
    segment, lanes = None, None
    if any(is_batch(x) or isinstance(x, Segment) for x in rows):
        segment, places, rows = _along_segment(name, rows, length, scope)
        above = [segment._axis]
        if not places.lanes.is_one_each:
            above.append(scope.names.new_axis(f"(phases of {name})", 2, Kind.PLATE))
        size = places.live.shape[1]
        lanes = scope.names.new_axis(name, size, Kind.PLATE, above=tuple(above))
    rows = [jnp.asarray(x) for x in rows]
    time = scope.names.new_axis(name, _length(name, xs, rows, length), Kind.TIME)
    if lanes is not None:
        locate(scope, places, lanes, time)
    n = as_size(n, "`n`", 1)
    if not isinstance(replace, bool):
        raise TypeError(f"`replace` must be True or False, got {replace!r}.")
    if scope.mode is not Mode.ESTIMATE:
        n, replace = 1, True
    if scope.beam is not None and (n > 1 or not replace):
        raise ValueError(
            f"Scan {name!r} is inside scan {scope.beam.name!r}, which samples without replacement, "
            f"so it must have one trajectory, got `n={n}` and `replace={replace}`."
        )
    trajectories = scope.names.new_axis(name, n, Kind.DRAWS if replace else Kind.OUTCOMES)
    scope.names.sample_axes[name] = trajectories
    ys, leading = Layout(lambda _: True), [axis.size for axis in (time, lanes) if axis]

    def one(inner: Scope, *arrays: Array) -> list[Any]:
        state, x = arrays[: len(carry)], arrays[len(carry) :]
        if lanes is not None:
            inner.live, x = scope.live_inside(x[-1], lanes), x[:-1]
        result = step(jax.tree.unflatten(structure, state), jax.tree.unflatten(row_structure, x))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"`step` of scan {name!r} must return `(carry, y)`, got {result!r}.")
        if jax.tree.structure(result[0]) != structure:
            raise TypeError(
                f"`step` of scan {name!r} must return a carry with the structure of `init`, "
                f"{structure}, got {jax.tree.structure(result[0])}."
            )
        return jax.tree.leaves(result[0]) + ys.split(result[1])

    def attempt() -> Traced:
        types = [type_of(x) for x in carry] + [type_of(x, x.shape[len(leading) :]) for x in rows]
        inner = scope.child()
        inner.elements = lanes or scope.elements
        if not replace:
            inner.beam, inner.in_beam_step = trajectories, True
        return trace(functools.partial(one, inner), types, inner)

    forget = scope.names.checkpoint()
    traced = attempt()
    # As in `lax.scan`, a Python number in `init` takes the type that a step gives it.
    promoted = [_promoted(x, new) for x, new in zip(carry, traced.types, strict=False)]
    if any(x is not y for x, y in zip(carry, promoted, strict=True)):
        forget()
        carry = promoted
        traced = attempt()
    for old, new in zip(map(type_of, carry), traced.types, strict=False):
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise TypeError(
                f"`step` of scan {name!r} must keep the shapes and types of `init`, but turned "
                f"{old.str_short()} into {new.str_short()}."
            )
    label = "trajectories without replacement"
    beam = None if replace else Site(name, label, 0, trajectories, Body([], [], []), list, True)
    node = Scan(time, trajectories, traced.body, len(traced.closed), len(carry), beam, lanes)
    types = [type_of(x) for x in traced.types[: len(carry)]]
    types += [type_of(y, (*leading, *y.shape)) for y in traced.types[len(carry) :]]
    outputs = scope.emit(node, traced.closed + carry + rows, types)
    last, stacked = outputs[: len(carry)], outputs[len(carry) :]
    if segment is not None:
        stacked = [segment._around(pick(y, places.lanes.places)) for y in stacked]
    return jax.tree.unflatten(structure, last), ys.join(stacked)


def _is_one_batch(x: Any) -> bool:
    """A scan steps through a stack of batches as through any other pytree."""
    return is_batch(x) and getattr(x, "inner", x).lengths.ndim == 1


def _along_segment(
    name: str, rows: list[Any], length: int | None, scope: Scope
) -> tuple[Segment, Any, list[Array]]:
    """The segment, its scan's places, and the rows and the mask at those."""
    who = f"Scan {name!r}"
    for x in rows:
        refuse_nested(x, who)
        if isinstance(x, Ragged):
            raise TypeError(
                f"{who} runs along one segment, got a whole Ragged. Call it inside "
                '`st.plate(name, fn, over="segments")(ragged)`, on the segment that `fn` is given.'
            )
    if length is not None:
        raise ValueError(
            f"{who} takes its segment's length, so `length` must be None, got {length}."
        )
    segment, values = one_layout(rows, who, scope)
    places = of_scan(segment._whole, segment._live)
    return segment, places, [*(gather(x, places.slots) for x in values), places.live]


@usual_promotion()
def _promoted(x: Array, new: Any) -> Array:
    if type_of(x).weak_type and x.dtype != new.dtype:
        return x.astype(jnp.result_type(x, new.dtype))
    return x


def _length(name: str, xs: PyTree, rows: list[Array], length: int | None) -> int:
    lengths = [x.shape[:1] for x in rows]
    lengths += [] if length is None else [(as_size(length, "`length`"),)]
    if len(set(lengths)) != 1 or not lengths[0]:
        raise ValueError(
            f"Scan {name!r} needs one length, from the leading axes of `xs` or from `length`, got "
            f"`xs` of shapes {[x.shape for x in rows]} and `length` {length}."
            + advice_on_lists([xs])
        )
    return lengths[0][0]

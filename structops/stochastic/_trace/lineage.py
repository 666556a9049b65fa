"""What a value varies over and descends from, and how JAX's equations pass that on.

Claiming too much ancestry adds variance, and claiming too little adds bias. So every output of an
equation inherits from every input, unless the equation is one whose inside is understood.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from structops.stochastic._trace.nested import CALLS, scan_sizes
from structops.stochastic._trace.program import Atom, Axis, Site, innermost


class Source(NamedTuple):
    """Some draws of a site: by default the one at the dependent value's own indices."""

    site: Site
    past: Axis | None = None
    """Instead, the draws at all earlier steps of this scan."""
    across: Axis | None = None
    """The draws at every index of this axis too, if the site has it."""
    link: Axis | None = None
    """The draw came through the carry of this scan, which sums the site out step by step."""


class Credit(NamedTuple):
    """A set of one site's draws. Those of one value never overlap, so none is counted twice."""

    site: Site
    past: Axis | None
    across: frozenset[Axis]
    link: Axis | None = None
    elements: Axis | None = None
    """The axis of elements that the value has, and that the draws' weight must be given."""


class Lineage(NamedTuple):
    axes: frozenset[Axis] = frozenset()
    sources: frozenset[Source] = frozenset()

    def along(self, *axes: Axis) -> "Lineage":
        return self._replace(axes=innermost(self.axes.union(axes)))

    def mixed(self, axis: Axis) -> "Lineage":
        """The lineage of a function of this value at every index of `axis`."""
        sources = {s._replace(past=None) if s.past is axis else s for s in self.sources}
        sources |= {source._replace(across=axis, link=None) for source in sources}
        return Lineage(self.axes - {axis}, frozenset(sources))


CONSTANT = Lineage()


def join(lineages: Iterable[Lineage]) -> Lineage:
    result = CONSTANT
    for lineage in lineages:
        if result is CONSTANT:
            result = lineage
        elif lineage is not result and lineage is not CONSTANT:
            result = Lineage(
                innermost(result.axes | lineage.axes), result.sources | lineage.sources
            )
    return result


def settle(
    step: Callable[[list[Lineage]], Sequence[Lineage]], carry: Sequence[Lineage]
) -> list[Lineage]:
    """The least lineages that contain `carry` and that `step` adds nothing to."""
    carry = list(carry)
    while (grown := [join(pair) for pair in zip(carry, step(carry), strict=False)]) != carry:
        carry = grown
    return carry


class Membership(NamedTuple):
    """A plate, as the equations inside it see it."""

    axis: Axis
    member: Lineage
    """The lineage of a member's index, which includes the mask's."""
    masked: bool


Plates = Mapping[Hashable, Membership]


class Context(NamedTuple):
    """What is around a model's equation."""

    plates: Plates
    times: tuple[Axis, ...] = ()
    member: Lineage = CONSTANT
    """The plates and trajectories around, which every key varies over."""
    elements: Membership | None = None
    """The plate or the lanes around that hold the elements of segments."""

    def inside(self, name: Hashable, plate: Membership) -> "Context":
        plates = {**self.plates, name: plate}
        for segments in plate.axis.above[:1]:
            plates[segments.name] = plates[segments.name]._replace(member=plate.member)
        elements = plate if plate.axis.above else self.elements
        return Context(plates, self.times, join([self.member, plate.member]), elements)

    def lifted(self, lineage: Lineage) -> Lineage:
        """The lineage of a segment's value at each of its elements."""
        if self.elements is None or lineage.axes.isdisjoint(self.elements.axis.above):
            return lineage
        return join([lineage, self.elements.member])

    def level(self, inputs: list[Lineage], outputs: list[Lineage]) -> list[Lineage]:
        """An equation that reads any element runs for each, so all its outputs are elements'."""
        if self.elements and any(self.elements.axis in x.axes for x in inputs + outputs):
            return [*map(self.lifted, outputs)]
        return outputs


def read(lineages: Mapping[Any, Lineage], atoms: Iterable[Atom]) -> list[Lineage]:
    return [CONSTANT if isinstance(a, Literal) else lineages.get(a, CONSTANT) for a in atoms]


def through(eqn: JaxprEqn, inputs: list[Lineage], plates: Plates) -> list[Lineage]:
    """The lineage of each output of `eqn`."""
    name, params = eqn.primitive.name, eqn.params
    if any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in [*eqn.invars, *eqn.outvars]):
        raise _MutableError
    if name in CALLS:
        return _inside(params.get("jaxpr", params.get("call_jaxpr")), inputs, plates)
    if name == "cond":
        branches = [_inside(branch, inputs[1:], plates) for branch in params["branches"]]
        return [join([inputs[0], *options]) for options in zip(*branches, strict=True)]
    if name == "while":
        return _through_while(params, inputs, plates)
    if name == "scan" and ("num_carry" in params or "ft_in" in params):
        return _through_scan(params, inputs, plates)
    # A custom derivative rule may read inputs that its function doesn't. So any other equation is
    # not looked into, and all its outputs descend from all its inputs.
    result = join(inputs)
    if name != "axis_index" and not plates.keys() >= set(_axis_names(eqn)):
        _refuse_outer_collective(eqn, result)
    return [_with_collectives([eqn], result, plates)] * len(eqn.outvars)


class _MutableError(TypeError):
    def __str__(self) -> str:
        return (
            "A model cannot read or write a mutable array reference, which would hide what depends "
            "on what. Use references only inside a function that takes and returns plain arrays, "
            "under its own `jax.jit`."
        )


def _inside(jaxpr: Any, inputs: list[Lineage], plates: Plates) -> list[Lineage]:
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    lineages = dict(zip(jaxpr.invars, inputs, strict=True))
    try:
        for eqn in jaxpr.eqns:
            outputs = through(eqn, read(lineages, eqn.invars), plates)
            lineages.update(zip(eqn.outvars, outputs, strict=True))
    except _MutableError:
        # The references are the function's own: `through` has seen that none was passed in.
        return [_with_collectives(jaxpr.eqns, join(inputs), plates)] * len(jaxpr.outvars)
    return read(lineages, jaxpr.outvars)


def _through_while(params: dict[str, Any], inputs: list[Lineage], plates: Plates) -> list[Lineage]:
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def step(carry: list[Lineage]) -> list[Lineage]:
        (goes_on,) = _inside(params["cond_jaxpr"], inputs[:first] + carry, plates)
        outputs = _inside(params["body_jaxpr"], inputs[first:second] + carry, plates)
        return [join([goes_on, output]) for output in outputs]

    return settle(step, inputs[second:])


def _through_scan(params: dict[str, Any], inputs: list[Lineage], plates: Plates) -> list[Lineage]:
    num_closed, num_carry = scan_sizes(params)
    closed, xs = inputs[:num_closed], inputs[num_closed + num_carry :]
    step = lambda carry: _inside(params["jaxpr"], closed + carry + xs, plates)
    carry = settle(step, inputs[num_closed : num_closed + num_carry])
    return carry + step(carry)[num_carry:]


def _axis_names(eqn: JaxprEqn) -> list[Hashable]:
    """The named axes that `eqn` itself works over."""
    names = eqn.params.get("axis_name", eqn.params.get("axes", ()))
    names = names if isinstance(names, tuple | list | frozenset) else [names]
    return [name for name in names if name is not None and not hasattr(name, "__index__")]


def _with_collectives(eqns: Iterable[JaxprEqn], lineage: Lineage, plates: Plates) -> Lineage:
    """`lineage` after every collective over a plate in these equations, at any depth."""
    if not plates:
        return lineage
    for eqn in eqns:
        for plate in (plates[name] for name in _axis_names(eqn) if name in plates):
            if eqn.primitive.name != "axis_index":
                refuse_masked(eqn.primitive.name, plate.axis, plates)
                lineage = lineage.mixed(plate.axis)
            lineage = join([lineage, plate.member])
        for jaxpr in jaxprs_in_params(eqn.params):
            lineage = _with_collectives(jaxpr.eqns, lineage, plates)
    return lineage


def refuse_masked(operation: str, axis: Axis, plates: Plates) -> None:
    """Masked members compute on borrowed inputs, so nothing may mix them with live ones."""
    for plate in sorted(plates.values(), key=lambda plate: plate.axis is not axis):
        if plate.masked and axis in plate.member.axes:
            raise ValueError(
                f"`{operation}` over {axis.name!r} would count the masked members or spare slots "
                f"of plate {plate.axis.name!r}. Return the values from that plate, where those "
                "are zero, and reduce them outside it."
            )


def _refuse_outer_collective(eqn: JaxprEqn, lineage: Lineage) -> None:
    names = sorted({source.site.name for source in lineage.sources if source.site.has_weight})
    if names and eqn.primitive.name not in ("pvary", "pbroadcast"):
        raise ValueError(
            f"`{eqn.primitive.name}` over {_axis_names(eqn)} mixes samples of {names} between "
            "separate calls of the model, which would bias the gradient. Make that axis a "
            "`st.plate`, or apply the collective to the result of `st.expectation`."
        )

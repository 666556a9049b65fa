"""Which axes each value of a model has, and which draws each cost descends from."""

import dataclasses
import math
from typing import Any, NamedTuple

from jax.extend.core import Var

from structops.stochastic._trace.lineage import (
    CONSTANT,
    Context,
    Credit,
    Lineage,
    Membership,
    Source,
    join,
    read,
    refuse_masked,
    settle,
    through,
)
from structops.stochastic._trace.program import (
    Atom,
    Axis,
    Body,
    Call,
    Cost,
    Gather,
    Kind,
    Locate,
    Noise,
    Plate,
    Report,
    Scan,
    Site,
    innermost,
    nodes_of,
    ordered,
)
from structops.stochastic._trace.refusals import (
    check_budget,
    check_credit,
    coupling_error,
    refuse_drawn_layout,
)


class Links(NamedTuple):
    """How a scan's carry holds listed outcomes. Each is along a new axis, for the step before."""

    previous: dict[Axis, Axis]
    """That axis, for the axis of each site that the carry depends on."""
    starts: dict[Axis, Axis]
    """For some of those new axes, the axis of `init` that it stands for in the first step."""


Term = Site | Cost | Report


@dataclasses.dataclass
class Analysis:
    budget: float
    eliminates: bool = False
    """Whether a listed site's value leaves the listed axes of its parents to its weight alone."""
    follows_scans: bool = False
    """Whether listed sites may reach the next step of a scan."""
    lineages: dict[Var, Lineage] = dataclasses.field(default_factory=dict)
    parents: dict[Term, Lineage] = dataclasses.field(default_factory=dict)
    """What each site, cost and report descends from, in the model's order, with its own axes."""
    times: dict[Term, tuple[Axis, ...]] = dataclasses.field(default_factory=dict)
    """The scans around each. Inside a scan, time is no axis of a value."""
    plates: dict[Term, tuple[Axis, ...]] = dataclasses.field(default_factory=dict)
    """The plates around each."""
    links: dict[Scan, Links] = dataclasses.field(default_factory=dict)
    ungathered: dict[Cost, Lineage] = dataclasses.field(default_factory=dict)
    """The lineage of one draw's log-weight, for each importance-weighted bound."""
    phased: set[Any] = dataclasses.field(default_factory=set)
    """The sites among elements whose inputs are not given to each element."""
    _located: dict[Axis, Lineage] = dataclasses.field(default_factory=dict)
    _made_in: dict[Axis, tuple[Axis, ...]] = dataclasses.field(default_factory=dict)
    """The scans in whose steps each listed axis takes new values."""
    _previous: dict[tuple[Axis, Axis], Axis] = dataclasses.field(default_factory=dict)

    def axes(self, atom: Atom) -> tuple[Axis, ...]:
        return ordered(read(self.lineages, [atom])[0].axes)

    def span(self, node: Term) -> frozenset[Axis]:
        """The axes of all that a site draws, or that a cost adds, in one run of the model."""
        own = node.own if isinstance(node, Site) else ()
        return self.parents[node].axes.union(self.times[node], own)

    def around(self, node: Term) -> tuple[Axis, ...]:
        """The plates and scans around `node`, outermost first."""
        return ordered([*self.plates[node], *self.times[node]])

    def shows_impossible(self, site: Site) -> bool:
        """Whether the model may compute on values of `site` that end up with no weight."""
        return site.has_zeros or (site.axis.listed and self.eliminates)

    def credits(self, node: Term | Lineage) -> list[Credit]:
        """The draws that `node` descends from, earliest site first."""
        across: dict[tuple[Site, Axis | None, Axis | None], set[Axis | None]] = {}
        lineage = node if isinstance(node, Lineage) else self.parents[node]
        for site, past, axis, link in lineage.sources:
            across.setdefault((site, past, link), set()).add(axis)
        position = {site: i for i, site in enumerate(self.parents)}
        elements = next((axis for axis in lineage.axes if axis.above), None)
        reach = lambda span: span.union(*(axis.above[:1] for axis in span))
        credits = [
            Credit(site, past, reach(self.span(site)) & axes, link, elements)
            for (site, past, link), axes in across.items()
        ]
        when = lambda axis: axis.order if axis else 0
        return sorted(credits, key=lambda c: (position[c.site], when(c.past), when(c.link)))

    def weighted_credits(self, node: Term) -> list[Credit]:
        """The credits whose weights multiply `node`, after a check that they can."""
        credits = [credit for credit in self.credits(node) if credit.site.has_weight]
        for credit in credits:
            check_credit(credit, self.span(credit.site), self._made_in)
        return credits

    def _place(self, node: Term, parents: Lineage, context: Context) -> None:
        self.parents[node], self.times[node] = parents, context.times
        self.plates[node] = ordered(innermost(frozenset(p.axis for p in context.plates.values())))

    def _visit(self, body: Body, inputs: list[Lineage], context: Context) -> list[Lineage]:
        self.lineages.update(zip(body.invars, inputs, strict=True))
        for step in body.steps:
            inputs = read(self.lineages, step.invars)
            if isinstance(step, Call):
                outputs = self._call(step, inputs, context)
            else:
                outputs = context.level(inputs, through(step, inputs, context.plates))
            for lineage in outputs:
                check_budget(lineage.axes, self.budget)
            self.lineages.update(zip(step.outvars, outputs, strict=True))
        return read(self.lineages, body.outvars)

    def _call(self, call: Call, inputs: list[Lineage], context: Context) -> list[Lineage]:
        if context.elements and self._takes_phases(call.node, inputs, context.elements.axis):
            self.phased.add(call.node)
        else:
            self.phased.discard(call.node)
            inputs = [*map(context.lifted, inputs)]
        match node := call.node:
            case Site(searched=True):
                drawn = self._visit(node.body, [*inputs, CONSTANT], context)
                parents = join([*inputs, *drawn, context.member])
                self._place(node, parents, context)
                return [parents] * len(call.outvars)
            case Site():
                return self._site(node, inputs, context, len(call.outvars))
            case Plate():
                return self._plate(node, inputs, context)
            case Scan(lanes=Axis() as lanes):
                return self._along_segments(node, lanes, inputs, context)
            case Scan():
                return self._scan(node, inputs, context)
            case Gather():
                refuse_masked("st.gather", node.axis, context.plates)
                return [lineage.mixed(node.axis) for lineage in inputs]
            case Locate():
                self._located[node.axis] = join(inputs)
                refuse_drawn_layout(node, inputs)
                return []
            case Noise():
                return [context.member]
            case Cost() | Report():
                if isinstance(node, Cost) and node.bound:
                    *inputs, self.ungathered[node] = inputs
                lineage = join([*inputs, context.member])
                # An axis can be summed out only if no other kind of weight varies over it.
                weighted = {s.site for s in lineage.sources if s.site.has_weight}
                spans = [self.span(site) for site in weighted if not site.axis.listed]
                lineage = lineage.along(*(axis for span in spans for axis in span if axis.listed))
                check_budget(lineage.axes, self.budget)
                self._place(node, lineage, context)
                return []

    def _takes_phases(self, node: Any, inputs: list[Lineage], lanes: Axis) -> bool:
        """Whether `node` is a site whose probabilities may be shared by all lanes."""
        is_summed = isinstance(node, Site) and node.axis.listed and self.eliminates
        return is_summed and join(inputs).axes.isdisjoint([lanes, lanes.above[0]])

    def _site(
        self, site: Site, inputs: list[Lineage], context: Context, num_outputs: int
    ) -> list[Lineage]:
        key = CONSTANT if site.axis.listed else context.member
        drawn = self._visit(site.body, [*inputs, key], context)
        parents = join([*inputs, *drawn, context.member])
        if site.axis.kind is Kind.DRAWS:
            parents = parents.along(*site.own)
        elif any(source.site is site and source.past for source in parents.sources):
            raise coupling_error(site, f"the next steps of scan {context.times[-1].name!r}")
        self._place(site, parents, context)
        axes = parents.axes.union(site.own)
        if site.axis.listed:
            self._made_in[site.axis] = context.times
            check_budget(axes, self.budget)
        if site.axis.listed and self.eliminates:
            kept = {axis for axis in join([*inputs, *drawn]).axes if not axis.listed}
            kept -= set(context.elements.axis.above if context.elements else ())
            axes = join(drawn[:num_outputs]).axes.union(kept, site.own)
            if context.elements and context.elements.axis in axes:  # A draw may move the places.
                axes |= context.elements.member.axes
        value = Lineage(axes, parents.sources | {Source(site)})
        return [value] * (num_outputs - site.has_control) + [parents] * site.has_control

    def _plate(self, plate: Plate, inputs: list[Lineage], context: Context) -> list[Lineage]:
        axis, closed = plate.axis, inputs[: plate.num_closed]
        index = (inputs[-1] if plate.masked else CONSTANT).along(axis)
        if axis.above:  # Segments without elements take another's values.
            index, located = join([index, self._located[axis]]), self._located[axis].axes
            closed = [x.along(*located) if axis.above[0] in x.axes else x for x in closed]
        mapped = [join([lineage, index]) for lineage in inputs[plate.num_closed :]]
        inner = context.inside(axis.name, Membership(axis, index, plate.masked))
        return [output.mixed(axis) for output in self._visit(plate.body, closed + mapped, inner)]

    def _along_segments(
        self, scan: Scan, lanes: Axis, inputs: list[Lineage], context: Context
    ) -> list[Lineage]:
        located, (segments, *phases) = self._located[lanes], lanes.above
        start, end = scan.num_closed, scan.num_closed + scan.num_carry
        inner = context.inside(lanes, Membership(lanes, located.along(lanes), True))
        closed, init = ([*map(inner.lifted, part)] for part in (inputs[:start], inputs[start:end]))
        init = [join([x, located]).along(*phases) for x in init]
        rows = [join([x, located]).along(lanes) for x in inputs[end:]]
        outputs = self._scan(scan, closed + init + rows, inner)
        outputs = [join([x._replace(axes=x.axes - {lanes, *phases}), located]) for x in outputs]
        return [x.along(segments) for x in outputs[: end - start]] + outputs[end - start :]

    def _scan(self, scan: Scan, inputs: list[Lineage], context: Context) -> list[Lineage]:
        member = context.member.along(*[scan.trajectories] * (scan.trajectories.size > 1))
        if scan.beam is None:
            return self._steps(scan, inputs, context, member)
        # Which trajectories survive depends on all that any of the searched sites depends on.
        beam, outputs = scan.beam, list[Lineage]()
        self._place(beam, context.member, context)
        sites = [node for node in nodes_of(scan.body) if isinstance(node, Site) and node.searched]

        def search(member: list[Lineage]) -> list[Lineage]:
            outputs[:] = self._steps(scan, inputs, context, member[0])
            return [join(self.parents[site] for site in sites)]

        start = Lineage(member.axes | {beam.axis}, member.sources | {Source(beam)})
        (member,) = settle(search, [start])
        self._place(beam, Lineage(member.axes, member.sources - {Source(beam)}), context)
        return outputs

    def _steps(
        self, scan: Scan, inputs: list[Lineage], context: Context, member: Lineage
    ) -> list[Lineage]:
        time, start, end = scan.time, scan.num_closed, scan.num_closed + scan.num_carry
        inner = context._replace(times=(*context.times, time), member=member)
        links = self.links[scan] = Links({}, {})
        remembered: set[Axis] = set()
        phases = scan.lanes.above[1:] if scan.lanes else ()

        def is_linked(axis: Axis) -> bool:
            is_own = time in self._made_in.get(axis, ())
            return self.follows_scans and is_own and axis not in remembered

        def aged(source: Source) -> Source:
            if source.past is not None or time not in self.times[source.site]:
                return source
            if is_linked(source.site.axis):
                return source._replace(link=time)
            return source._replace(past=time, link=None)

        def step(carry: list[Lineage]) -> list[Lineage]:
            outputs = self._visit(scan.body, inputs[:start] + carry + inputs[end:], inner)
            carried = []
            for axes, sources in map(context.lifted, outputs[: scan.num_carry]):
                remembered.update(a for a, before in links.previous.items() if before in axes)
                for axis in filter(is_linked, axes.difference(links.previous.values())):
                    links.previous[axis] = self._axis_before(axis, inner.times)
                axes = frozenset(links.previous.get(axis, axis) for axis in axes)
                carried.append(Lineage(axes, frozenset(map(aged, sources))).along(*phases))
            return carried

        # A site that the carry keeps for longer than a step can't be linked, so try again without.
        while True:
            carry = self._settle_carry(step, inputs[start:end], links, member)
            if remembered.isdisjoint(links.previous):
                break
            links.previous.clear()
            links.starts.clear()
        own = {before: axis for axis, before in links.previous.items()}

        def last(lineage: Lineage) -> Lineage:
            linked = frozenset(source for source in lineage.sources if source.link)
            others = Lineage(lineage.axes, lineage.sources - linked).mixed(time)
            return Lineage(frozenset(own.get(a, a) for a in others.axes), others.sources | linked)

        ys = map(context.lifted, read(self.lineages, scan.body.outvars[scan.num_carry :]))
        return [*map(last, carry), *(lineage.mixed(time) for lineage in ys)]

    def _settle_carry(
        self, step: Any, init: list[Lineage], links: Links, member: Lineage
    ) -> list[Lineage]:
        """The carry's lineages in every step.

        Where `init` holds a listed site, that site takes the place of the step before the first.
        Carrying its own axis along instead would multiply the work of every step by its size. One
        that a mask depends on stays, since it decides where each segment starts.
        """
        if not self.follows_scans:
            return settle(step, init)
        stays = lambda axis: not axis.listed or axis in member.axes
        unlisted = [x._replace(axes=frozenset(filter(stays, x.axes))) for x in init]
        steady, carry = settle(step, unlisted), []
        for first, later in zip(init, steady, strict=True):
            places = ordered(later.axes.intersection(links.previous.values()))
            for axis in ordered(axis for axis in first.axes - later.axes if axis.listed):
                free = (p for p in places if links.starts.get(p, axis) is axis)
                if place := next((p for p in free if p.size == axis.size), None):
                    links.starts[place] = axis
                else:
                    later = later.along(axis)
            carry.append(later)
        return carry if carry == steady else settle(step, carry)

    def _axis_before(self, axis: Axis, times: tuple[Axis, ...]) -> Axis:
        """The axis for the outcomes of `axis` in the previous step of the last of these scans."""
        order = times[-1].order - 1 / (1 + axis.order)
        before = dataclasses.replace(axis, order=order)
        before = self._previous.setdefault((axis, times[-1]), before)
        self._made_in[before] = times
        return before


def analyse(
    body: Body, budget: float = math.inf, *, eliminates: bool = False, follows_scans: bool = False
) -> Analysis:
    analysis = Analysis(budget, eliminates, follows_scans)
    analysis._visit(body, [CONSTANT] * len(body.invars), Context({}))
    return analysis
